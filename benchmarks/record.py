"""A run of the benchmarks, and its JSON file."""

import dataclasses
import json
from pathlib import Path
from typing import Self

from benchmarks.harness import Result
from benchmarks.timing import Timing


@dataclasses.dataclass
class Record:
    heading: str  # the card and the libraries' versions
    names: list[str]  # the attention cases and other groups that were asked for
    peers: list[str]
    results: list[Result] = dataclasses.field(default_factory=list)
    lost: list[str] = dataclasses.field(default_factory=list)  # jobs that crashed or took too long
    finished: bool = False

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1), encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> Self:
        saved = json.loads(path.read_text(encoding="utf-8"))
        results = [Result(**x | {"timing": x["timing"] and Timing(**x["timing"])}) for x in saved["results"]]
        return cls(**saved | {"results": results})
