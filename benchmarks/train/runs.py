"""Start each side of a case, and turn what it leaves into a result."""

import dataclasses
import json
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import Event
from benchmarks.train import profile
from benchmarks.train.cases import Case
from benchmarks.train.sides import WARM_UP_STEPS, Side
from jaxattn.model.rope import frequencies
from jaxattn_train.data.batches import TrainingBatches
from jaxattn_train.data.corpus import load_corpus
from jaxattn_train.data.windows import TextSequences
from jaxattn_train.optimizer import make_schedule
from jaxattn_train.runs.metrics import METRICS_FILE

type Result = dict[str, Any]
type Measure = Callable[[], Result]

_FIRST_STEP = "step "


@dataclasses.dataclass(frozen=True)
class Runs:
    """`ours` and `peer` return once that side has compiled. What they return needs the card."""

    scratch: Path
    results: Path
    patience: float
    profiled: bool
    peer_python: str
    sides: list[Side] = dataclasses.field(default_factory=list)

    def ours(self, case: Case) -> Measure:
        return self.command(case.name, case.arguments, case.tokens, start_is_timed=case.start_is_timed)

    def command(
        self, case: str, arguments: list[str], tokens: int, *, start_is_timed: bool = False
    ) -> Measure:
        """`jaxattn train` with these arguments, and so many tokens a step."""
        cache = {"XDG_CACHE_HOME": str(self.scratch / f"{case}.cache")}  # empty, so the start is cold

        def start(name: str, profiled_steps: int) -> Side:
            words = [f"{self.scratch / name}.json", str(profiled_steps), *arguments]
            words += ["--out", str(self.scratch / name)]
            return self._compiled(name, [sys.executable, "-m", "benchmarks.train.ours", *words], cache)

        name = f"{case}.ours"
        cold = start(name, profile.STEPS * self.profiled)
        if (
            not start_is_timed
        ):  # tuning leaves much of the card's memory held; a start from the cache does not
            cold.stop()
            cold = start(name, profile.STEPS * self.profiled)
        cached = start(f"{name}-again", 0) if start_is_timed else None

        def measure() -> Result:
            cold.measure(self.patience)
            result = json.loads((self.scratch / f"{name}.json").read_text())
            rows = list(map(json.loads, (self.scratch / name / METRICS_FILE).read_text().splitlines()))
            # The last row is read with no further step to send first, so its time may be too short.
            rates = [row["tokens_per_second"] for row in rows[WARM_UP_STEPS:-1]]
            result["step_seconds"] = tokens / statistics.harmonic_mean(rates)
            result["losses"] = [row["loss"] for row in rows]
            if events := [Event(*event) for event in result.pop("events", ())]:
                result["kinds"] = self._keep_profile(case, events, result["program"])
            result.pop("program", None)
            if cached is not None:
                cached.measure(self.patience, until=_FIRST_STEP)
                cached.stop()
                result["cold_start"] = cold.seconds_to(_FIRST_STEP)
                result["cached_start"] = cached.seconds_to(_FIRST_STEP)
            return result

        return measure

    def peer(self, case: Case) -> Measure:
        name = f"{case.name}.peer"
        return self.module(name, "benchmarks.train.peer", _describe(case, self.scratch / f"{name}.npy"))

    def module(self, name: str, module: str, run: dict[str, Any]) -> Measure:
        """A peer's program, which reads `run` from one file and writes its result to another."""
        description, report = (self.scratch / f"{name}.{kind}" for kind in ("run", "json"))
        description.write_text(json.dumps(run))
        command = [self.peer_python, "-m", module, str(description), str(report)]
        side = self._compiled(name, command, {"TORCHINDUCTOR_COMPILE_THREADS": "4"})

        def measure() -> Result:
            side.measure(self.patience)
            return json.loads(report.read_text())

        return measure

    def stop(self) -> None:
        for side in self.sides:
            side.stop()

    def _compiled(self, name: str, command: list[str], variables: dict[str, str]) -> Side:
        environment = {key: x for key, x in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
        environment |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"} | variables
        self.sides.append(side := Side(command, environment, self.results / f"{name}.log"))
        side.compile(self.patience)
        return side

    def _keep_profile(self, case: str, events: list[Event], program: str) -> dict[str, float]:
        found = profile.kernels(events, program)
        (self.results / f"{case}.kernels.txt").write_text(profile.listing(found))
        (self.results / f"{case}.timeline.txt").write_text(profile.timeline(events))
        return profile.by_kind(found)


def _describe(case: Case, batches_file: Path) -> dict[str, Any]:
    """The peer gets the trainer's own shape, batches and learning rates."""
    config, shape = case.config, case.shape
    shards = load_corpus(config.data, config.tokenizer, config.validation_fraction).train
    batches = TrainingBatches(
        TextSequences(shards, length=case.length, seed=config.seed), batch_size=config.batch_size
    )
    np.save(batches_file, np.array([batches.at(1 + step)[:2] for step in range(config.steps)], np.int64))
    derived = {name: getattr(shape, name) for name in ("kv_heads", "head_size", "inner_width")}
    return {
        "shape": shape.to_dict() | derived | {"frequencies": frequencies(shape).tolist()},
        "optimizer": dataclasses.asdict(config.optimizer),
        "learning_rates": np.asarray(make_schedule(config)(np.arange(config.steps))).tolist(),
        "batches": str(batches_file),
    }
