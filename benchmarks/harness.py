"""Compiles and checks contenders in parallel processes, then times them one at a time."""

import contextlib
import dataclasses
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from benchmarks.timing import Timing

# A job makes one process's contenders. It is a module-level function, or a partial of one.
type Job = Callable[[], Iterable["Contender | Result"]]

TIMING_PATIENCE = 60  # seconds for one contender


@dataclasses.dataclass(frozen=True)
class Contender:
    """A call that is compiled and checked."""

    case: str
    name: str
    backward: bool
    error: float  # the largest relative error of its results
    measure: Callable[[], Timing]
    temporary_bytes: int = 0


@dataclasses.dataclass(frozen=True)
class Result:
    case: str
    name: str
    backward: bool
    error: float | None = None
    timing: Timing | None = None
    failure: str | None = None
    temporary_bytes: int = 0


def failed(case: str, name: str, backward: bool, error: Exception) -> Result:
    return Result(case, name, backward, failure=f"{type(error).__name__}: {str(error)[:300]}")


def run(
    jobs: Mapping[str, Job], patience: float = 600, keep: Callable[[Result], object] = lambda _: None
) -> tuple[list[Result], list[str]]:
    """The results, and the names of the jobs that crashed or were not ready after `patience` seconds.

    `keep` is given each result as it arrives.
    """
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the cores are busy with the other jobs
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + patience
    workers = {}
    results: list[Result] = []
    lost = []
    try:
        for name, job in jobs.items():
            ours, theirs = context.Pipe()
            # A slow job stops early, so that what it has prepared is still timed.
            process = context.Process(target=_work, args=(job, theirs, deadline - 0.15 * patience))
            process.start()
            theirs.close()
            workers[name] = process, ours
        for process, pipe in workers.values():
            if _receive(pipe, deadline - time.monotonic()) is None:
                process.kill()  # or it would disturb the others' times
        for name, (process, pipe) in workers.items():
            with contextlib.suppress(OSError):
                pipe.send("your turn")
            while isinstance(message := _receive(pipe, TIMING_PATIENCE), Result):
                results.append(message)
                keep(message)
            lost += [name] * (message != "done")
            process.kill()  # frees its share of the card
            process.join(TIMING_PATIENCE)
    finally:
        for process, _ in workers.values():
            process.kill()
    return results, lost


def _receive(pipe: Any, seconds: float) -> Any:
    try:
        return pipe.recv() if pipe.poll(max(seconds, 0)) else None
    except (EOFError, OSError):
        return None


def _work(job: Job, pipe: Any, stop: float) -> None:
    start, entries, ending = time.monotonic(), [], "done"
    for entry in job():
        entries.append(entry)
        _log(entry, f"prepared after {time.monotonic() - start:.0f} s")
        if time.monotonic() > stop:
            ending = "cut short"
            break
    pipe.send("ready")
    pipe.recv()
    for entry in entries:
        pipe.send(entry if isinstance(entry, Result) else _time(entry))
    pipe.send(ending)


def _time(contender: Contender) -> Result:
    identity = contender.case, contender.name, contender.backward
    try:
        timing = contender.measure()
    except Exception as error:  # the job's other contenders may still run
        return failed(*identity, error)
    _log(contender, f"{timing.seconds * 1e6:.1f} us, error {contender.error:.1e}")
    return Result(*identity, contender.error, timing, temporary_bytes=contender.temporary_bytes)


def _log(entry: Contender | Result, news: str) -> None:
    print(f"{entry.case}, {entry.name}{', backward' * entry.backward}: {news}", file=sys.stderr, flush=True)
