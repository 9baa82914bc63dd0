"""Compiles and checks contenders in parallel processes, then times them one at a time."""

import concurrent.futures
import dataclasses
import multiprocessing
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from benchmarks.timing import Timing

# A job makes one process's contenders. It is a module-level function, or a partial of one.
type Job = Callable[[], Iterable["Contender | Result"]]


@dataclasses.dataclass(frozen=True)
class Contender:
    """A call that is compiled and checked."""

    case: str
    name: str
    backward: bool
    error: float  # the largest relative error of its results
    measure: Callable[[], Timing]


@dataclasses.dataclass(frozen=True)
class Result:
    case: str
    name: str
    backward: bool
    error: float | None = None
    timing: Timing | None = None
    failure: str | None = None


def failed(case: str, name: str, backward: bool, error: Exception) -> Result:
    return Result(case, name, backward, failure=f"{type(error).__name__}: {str(error)[:300]}")


def run(jobs: Sequence[Job]) -> list[Result]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, concurrent.futures.ProcessPoolExecutor(len(jobs), context) as pool:
        all_ready, card = manager.Barrier(len(jobs)), manager.Lock()
        futures = [pool.submit(_run_job, job, all_ready, card) for job in jobs]
        return [result for future in futures for result in future.result()]


def _run_job(job: Job, all_ready: Any, card: Any) -> list[Result]:
    try:
        entries = list(job())
    finally:
        all_ready.wait()
    with card:
        return [entry if isinstance(entry, Result) else _time(entry) for entry in entries]


def _time(contender: Contender) -> Result:
    identity = contender.case, contender.name, contender.backward
    try:
        return Result(*identity, contender.error, contender.measure())
    except RuntimeError as error:
        return failed(*identity, error)
