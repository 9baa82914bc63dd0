"""metrics.jsonl, with one row for each step, and the clock behind its tokens/s."""

import abc
import collections
import contextlib
import json
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxattn.errors import InputError
from jaxattn.utils.terminal import quoted, say

METRICS_FILE = "metrics.jsonl"
SOURCE_LOSS = "val_loss/"
"""Followed by a --data, it is the key of that source's validation loss."""

Row = dict[str, Any]


def has_rows(folder: Path) -> bool:
    return any(read_rows(folder / METRICS_FILE))


def validations(folder: Path) -> list[tuple[float, int]]:
    """Each validation's loss and step, those before a resume included."""
    losses = [(row.get("val_loss"), step) for step, _, row in read_rows(folder / METRICS_FILE)]
    return [(loss, step) for loss, step in losses if isinstance(loss, float)]


class Mirror(abc.ABC):
    """Copies the rows for another program. Its failure does not stop the run."""

    place: str

    @abc.abstractmethod
    def write(self, row: Row) -> None: ...

    def sync(self) -> None:  # noqa: B027  (not every one needs it)
        """Called before a checkpoint is written."""

    @abc.abstractmethod
    def close(self) -> None: ...


class MetricsLog:
    """Appends to metrics.jsonl, after dropping the rows past `step`, which a resume repeats."""

    def __init__(self, folder: Path, step: int) -> None:
        self._path = folder / METRICS_FILE
        self.mirrors: list[Mirror] = []
        with self._explained():
            keep = max((end for logged, end, _ in read_rows(self._path) if logged <= step), default=0)
            self._file = self._path.open("ab", buffering=0)
            self._file.truncate(keep)

    def write(self, row: Row) -> None:
        # JSON has no NaN or infinity, and strict readers refuse a file that spells them out.
        line = json.dumps({key: value if math.isfinite(value) else None for key, value in row.items()})
        with self._explained():
            unwritten = f"{line}\n".encode()
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        self._tell_mirrors(lambda mirror: mirror.write(row))

    def sync(self) -> None:
        """Called before a checkpoint is written, so that no checkpoint is ahead of its rows."""
        with self._explained():
            os.fsync(self._file.fileno())
        self._tell_mirrors(lambda mirror: mirror.sync())

    def close(self) -> None:
        self._file.close()
        self._tell_mirrors(lambda mirror: mirror.close())

    def _tell_mirrors(self, call: Callable[[Mirror], None]) -> None:
        for mirror in list(self.mirrors):
            try:
                call(mirror)
            except Exception as error:  # beside OSError, each library has classes of its own
                self.mirrors.remove(mirror)
                say(f"Warning: no more events go to {mirror.place}: {error}")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"{quoted(self._path)} cannot be written: {error.strerror}. "
                "Mend that, and run the command again to resume."
            ) from error


def read_rows(path: Path) -> Iterator[tuple[int, int, Row]]:
    """Yield (step, offset of the row's end, row). Half a line, as a kill may leave, is skipped."""
    if not path.is_file():
        return
    end = 0
    with path.open("rb") as file:
        for line in file:
            end += len(line)
            with contextlib.suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
                if line.endswith(b"\n"):
                    row = json.loads(line)
                    yield int(row["step"]), end, row


class Throughput:
    """Tokens a second by the wall clock, data loading and logging included.

    Call `restart` when the device is idle and the next step is about to be sent: whatever came
    before, such as compiling, validating or saving, is then left out.
    """

    def __init__(self, tokens_per_step: int, peak: float | None) -> None:
        """`peak` is the tokens a second at which model FLOP utilisation would be 1, if that is known."""
        self.tokens_per_step, self._peak = tokens_per_step, peak
        self.steps = 0
        self._seconds = 0.0
        self._first_seconds = 0.0
        self._sends: collections.deque[float] = collections.deque()
        self.restart()

    def restart(self) -> None:
        self._since = time.perf_counter()

    @contextlib.contextmanager
    def sending(self) -> Iterator[None]:
        """Count this time for the step that is sent, and not for the one before it, which is read next.

        Dispatch blocks for the whole step where the host drives the program's loops.
        """
        start = time.perf_counter()
        yield
        self._sends.append(seconds := time.perf_counter() - start)
        self._since += seconds

    def step_finished(self) -> Row:
        """Return the speed of the step that has just ended."""
        now = time.perf_counter()
        seconds, self._since = self._sends.popleft() + now - self._since, now
        if self.steps == 0:
            self._first_seconds = seconds
        else:
            self._seconds += seconds
        self.steps += 1
        rate = self.tokens_per_step / seconds
        utilisation = {"mfu": round(rate / self._peak, 4)} if self._peak else {}
        return {"tokens_per_second": round(rate, 1), **utilisation}

    @property
    def seconds_per_step(self) -> float:
        """The mean, without the first step once there is another: it loads the kernels."""
        return self._seconds / (self.steps - 1) if self.steps > 1 else self._first_seconds

    def __str__(self) -> str:
        rate = self.tokens_per_step / self.seconds_per_step
        return f"{rate:,.0f} tokens/s" + (f" ({rate / self._peak:.1%} MFU)" if self._peak else "")
