"""GPU time of a call: the sum of its kernels, copies and memsets, from CUPTI.

A wall clock would measure the host on the short cases.
"""

import collections
import dataclasses
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import jax

BURSTS, BURST_SECONDS = 5, 0.02
REST_SECONDS = 0.05  # between bursts, so that none inherits the heat of another


@dataclasses.dataclass(frozen=True)
class Timing:
    seconds: float  # of one call, in the median burst
    kernels: dict[str, float]  # the same, by kernel


@dataclasses.dataclass(frozen=True, order=True)
class Event:
    start: float
    seconds: float
    name: str


def run_bursts(call: Callable[[], object], wait: Callable[[object], object], calls: int) -> None:
    for _ in range(BURSTS):
        time.sleep(REST_SECONDS)
        for _ in range(calls):
            result = call()
        wait(result)


def calls_in_a_burst(call: Callable[[], object], wait: Callable[[object], object]) -> int:
    """Also warms the call up."""
    wait(call())
    start = time.perf_counter()
    wait([call() for _ in range(3)])
    return math.ceil(BURST_SECONDS * 3 / (time.perf_counter() - start))


def median_burst(events: Iterable[Event], calls: int, *, count_memsets: bool) -> Timing:
    ordered = sorted(event for event in events if count_memsets or not event.name.startswith("Memset"))
    if not ordered or len(ordered) % (BURSTS * calls):
        raise RuntimeError(f"The profiler saw {len(ordered)} events in {BURSTS * calls} equal calls.")
    size = len(ordered) // BURSTS
    bursts = []
    for first in range(0, len(ordered), size):
        kernels: dict[str, float] = collections.defaultdict(float)
        for event in ordered[first : first + size]:
            kernels[event.name] += event.seconds / calls
        bursts.append(Timing(sum(kernels.values()), dict(kernels)))
    median = statistics.median_low(burst.seconds for burst in bursts)
    return next(burst for burst in bursts if burst.seconds == median)


def time_jax(call: Callable[[], object], *, count_memsets: bool = True) -> Timing:
    return median_burst(*jax_events(call), count_memsets=count_memsets)


def jax_events(call: Callable[[], object]) -> tuple[list[Event], int]:
    """What the GPU ran in all bursts, and the number of calls in each."""
    calls = calls_in_a_burst(call, jax.block_until_ready)
    return jax_trace(lambda: run_bursts(call, jax.block_until_ready, calls)), calls


def jax_trace(run: Callable[[], object]) -> list[Event]:
    """What the GPU ran until the result of `run` was ready."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(run())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    return [
        Event(event.start_ns, event.duration_ns * 1e-9, event.name)
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    ]


def by_kernel(events: Iterable[Event]) -> str:
    """The kernels that take longest, with their launches."""
    kernels = collections.defaultdict(list)
    for event in events:
        kernels[event.name].append(event.seconds)
    lines = [
        f"{sum(each) * 1e3:9.1f} ms {len(each):7} x {statistics.mean(each) * 1e6:7.1f} us  {name[:80]}"
        for name, each in sorted(kernels.items(), key=lambda item: -sum(item[1]))[:40]
    ]
    return "\n".join([f"{math.fsum(map(sum, kernels.values())) * 1e3:9.1f} ms of kernels", *lines])
