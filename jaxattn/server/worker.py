"""The one thread that drives the engine, and its hand-over to the event loop.

The two share the GIL. So the loop is called at most once a step, and only for as many followed requests
as the engine leaves time for. They take turns, and each then reads all that it has missed. A first or last
token never waits.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable

from jaxattn.engine.engine import Engine
from jaxattn.engine.request import Request
from jaxattn.server.errors import ApiError, engine_failed, log_fault
from jaxattn.server.metrics import Metrics

_BUSY_SHARE = 0.6  # of a step, for both threads together; beyond it they start to wait for each other
_LEAST_SHARE = 0.1  # for the loop, however busy the engine
_MEMORY = 0.95  # of the running sums, from one hand-over to the next


@dataclasses.dataclass(eq=False)
class Job:
    """An HTTP request's part of the engine's work."""

    requests: list[Request]
    is_followed: bool
    news: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)
    arrived: float = dataclasses.field(default_factory=time.perf_counter)


class Pace:
    """Measures what a wake costs the event loop, which differs severalfold between hosts and requests."""

    def __init__(self) -> None:
        self._seconds, self._wakes, self._clock = 0.001, 10.0, 0.0

    def count(self, wakes: int) -> None:
        """On the loop's thread."""
        before, self._clock = self._clock or time.thread_time(), time.thread_time()
        self._seconds = _MEMORY * self._seconds + min(self._clock - before, 0.01)
        self._wakes = _MEMORY * self._wakes + wakes

    def allowance(self, step_seconds: float, engine_seconds: float) -> int:
        spare = max(_BUSY_SHARE * step_seconds - engine_seconds, _LEAST_SHARE * step_seconds)
        return 1 + int(spare * self._wakes / max(self._seconds, 1e-4))


class Worker:
    """`submit`, `cancel` and `release` belong to the event loop."""

    def __init__(self, engine: Engine, capacity: int) -> None:
        """`capacity` is the most choices, running or waiting, that it holds."""
        self.metrics = Metrics(engine)
        self.has_failed = False
        self._engine, self._capacity = engine, capacity
        self._pace = Pace()
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="jaxattn-engine", daemon=True)
        # The event loop's own.
        self._loop: asyncio.AbstractEventLoop
        self._open: set[Job] = set()
        self._load = 0
        # The thread's own.
        self._jobs: dict[Request, Job] = {}
        self._unstarted: set[Request] = set()
        self._due: dict[Job, None] = {}  # in the order of their waiting

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs) and not self.has_failed

    def check_room(self, choices: int = 1) -> None:
        if self.has_failed:
            raise engine_failed()
        if self._load + choices > self._capacity:
            raise ApiError(429, "The server's queue is full. Try again shortly.", code="queue_full")

    def submit(self, job: Job) -> None:
        self._loop = asyncio.get_running_loop()  # first, so that a failure after the check finds it
        self.check_room(len(job.requests))
        self._load += len(job.requests)
        self._open.add(job)
        self._inbox.put(lambda: self._add(job))

    def cancel(self, requests: Iterable[Request]) -> None:
        if unfinished := [request for request in requests if request.finish_reason is None]:
            self._inbox.put(lambda: self._cancel(unfinished))

    def release(self, job: Job) -> None:
        """Until then it counts against the capacity, which so bounds what slow readers hold."""
        self._open.remove(job)
        self._load -= len(job.requests)
        self.cancel(job.requests)
        self.metrics.duration.observe(time.perf_counter() - job.arrived)

    def _run(self) -> None:
        try:
            while True:
                while not (self._engine.is_busy and self._inbox.empty()):
                    if (task := self._inbox.get()) is None:
                        return
                    task()
                self._step()
        except Exception as error:  # a step donates the cache, so nothing can go on
            self.has_failed = True
            log_fault("The engine", error)
            if hasattr(self, "_loop"):
                self._hand_over(self._open)

    def _add(self, job: Job) -> None:
        for request in job.requests:
            self._jobs[request] = job
            self._unstarted.add(request)
            self._engine.add(request)

    def _cancel(self, requests: list[Request]) -> None:
        for request in requests:
            self._engine.cancel(request)
            self._unstarted.discard(request)
            if (job := self._jobs.pop(request, None)) is not None:
                self._due.pop(job, None)

    def _step(self) -> None:
        metrics, due = self.metrics, self._due
        before, old = time.perf_counter(), self._engine.stats
        clock = time.thread_time()
        progressed = self._engine.step()
        now = time.perf_counter()
        urgent: set[Job] = set()
        for request in progressed:
            job = self._jobs[request]
            if request in self._unstarted:
                self._unstarted.remove(request)
                metrics.first_token.observe(now - job.arrived)
                metrics.prompt_tokens.inc(request.prompt_length)
                metrics.cached_tokens.inc(request.cached_tokens)
                if job.is_followed:
                    urgent.add(job)
            if request.finish_reason is not None:
                del self._jobs[request]
                urgent.add(job)
            elif job.is_followed:
                due[job] = None
        allowance = self._pace.allowance(now - before, time.thread_time() - clock)
        woken = urgent.union(itertools.islice(due, allowance))
        for job in woken:
            due.pop(job, None)
        new = self._engine.stats
        for _ in range(steps := max(new.steps - old.steps, 1)):
            metrics.step.observe((now - before) / steps)
        metrics.new_tokens.inc(new.new_tokens - old.new_tokens)
        metrics.preemptions.inc(new.preemptions - old.preemptions)
        if new.drafted:
            metrics.drafted.inc(new.drafted - old.drafted)
            metrics.accepted.inc(new.accepted - old.accepted)
        if woken:
            self._hand_over(woken)

    def _hand_over(self, jobs: set[Job]) -> None:
        with contextlib.suppress(RuntimeError):  # the server has stopped during the step, and closed its loop
            self._loop.call_soon_threadsafe(self._wake, jobs)

    def _wake(self, jobs: set[Job]) -> None:
        self._pace.count(len(jobs))
        for job in jobs:
            job.news.set()
