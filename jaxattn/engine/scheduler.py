"""Decides each step: so many tokens of each request, under one budget.

A prompt's chunk and a new token are the same thing, some tokens that the cache lacks. A step is planned while
the one before it runs, so a request's newest token may still be on the device.
"""

import collections
from typing import NamedTuple

from jaxattn.engine.pages import PagePool, prefix_key
from jaxattn.engine.request import FinishReason, Request


class Work(NamedTuple):
    request: Request
    start: int
    size: int
    samples: bool
    """It reaches the request's last token, and so gives the next."""
    attempt: int


class Step(NamedTuple):
    work: list[Work]
    admitted: list[Request]
    """Those that are new to their slots."""


class Scheduler:
    """First come, first served. When pages run out, the youngest gives up its own and starts again later."""

    def __init__(self, pool: PagePool, *, page_size: int, slots: int, budget: int, most_chunks: int) -> None:
        """A step has at most `budget` tokens, and `most_chunks` requests with more than one."""
        self.pool, self.page_size, self.budget, self.most_chunks = pool, page_size, budget, most_chunks
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []
        self.preemptions = 0
        self._free_slots = list(reversed(range(slots)))

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def schedule(self) -> Step:
        step, budget, chunks = Step([], []), self.budget, self.most_chunks
        preemptions, index = self.preemptions, 0
        while budget:
            if index == len(self.running):
                if self.preemptions > preemptions or not chunks or not self._admit():
                    break
                step.admitted.append(self.running[-1])
            request, index = self.running[index], index + 1
            total, start = len(request.tokens) + request.pending, request.computed
            if total - request.prompt_length >= (request.settings.max_new_tokens or 1):
                continue  # its last token is on the way
            size = min(total - start, budget if chunks else 1)
            if len(request.pages) * self.page_size < start + size and not self._grow(request, start + size):
                break
            step.work.append(Work(request, start, size, start + size == total, request.attempt))
            request.computed, budget, chunks = start + size, budget - size, chunks - (size > 1)
            request.pending += start + size == total
            if size > 1 or not request.computed % self.page_size:
                self._publish(request)
        return step

    def record(self, request: Request, token: int) -> None:
        """A new token has come back."""
        request.pending -= 1
        if limit := request.settings.max_new_tokens:
            request.tokens.append(token)
        if limit and token in request.settings.eos_ids:
            self.finish(request, "stop")
        elif len(request.tokens) - request.prompt_length >= limit:
            self.finish(request, "length")
        elif not len(request.tokens) % self.page_size:
            self._publish(request)

    def fail(self, request: Request) -> None:
        """Its logits are not finite. A NaN spreads within a chunk, so another's page may be the cause."""
        self.pool.forget(request.pages)
        if not request.has_shared:
            self.finish(request, "error")
            return
        request.shares = request.has_shared = False
        request.attempt, request.pending, request.cached_tokens = request.attempt + 1, 0, 0
        if request.slot is not None:
            self._release(request)
            self.waiting.appendleft(request)

    def finish(self, request: Request, reason: FinishReason) -> None:
        """Its pages are free at once. Steps run in order, so one in flight cannot harm their next holder."""
        if request.finish_reason is None:
            request.finish_reason, request.attempt = reason, request.attempt + 1
            if request.slot is not None:
                self._release(request)
            elif request in self.waiting:
                self.waiting.remove(request)

    def _admit(self) -> bool:
        """Only with room for all of its tokens so far. A preempted one waits until those have come back."""
        if not (self.waiting and self._free_slots) or self.waiting[0].pending:
            return False
        request = self.waiting[0]
        shared = self._cached_pages(request)
        needed = -(-len(request.tokens) // self.page_size) - len(shared)
        if needed + sum(map(self.pool.is_free, shared)) > self.pool.free:
            return False
        for page in shared:
            self.pool.share(page)
        request.pages = shared + [self.pool.take() for _ in range(needed)]
        request.slot, request.computed = self._free_slots.pop(), len(shared) * self.page_size
        request.has_shared |= bool(shared)
        if not request.has_run:  # after a preemption it finds the pages that it computed itself
            request.cached_tokens, request.has_run = request.computed, True
        self.running.append(self.waiting.popleft())
        return True

    def _cached_pages(self, request: Request) -> list[int]:
        """The last token is always computed, for its logits. So is any that is yet to be scored."""
        usable = len(request.tokens) - 1 if request.shares else 0
        if request.settings.prompt_logprobs and len(request.prompt_logprobs) < request.prompt_length - 1:
            usable = min(usable, len(request.prompt_logprobs))
        pages: list[int] = []
        while (len(pages) + 1) * self.page_size <= usable:
            if (page := self.pool.find(self._key(request, len(pages)))) is None:
                break
            pages.append(page)
        return pages

    def _publish(self, request: Request) -> None:
        """Offer its full pages to others. One that this step fills serves in the same step."""
        full = min(request.computed, len(request.tokens)) // self.page_size if request.slot is not None else 0
        for index in range(request.published, full):
            self.pool.remember(request.pages[index], self._key(request, index))
        request.published = full

    def _key(self, request: Request, index: int) -> bytes:
        keys, size = request.keys, self.page_size
        while len(keys) <= index:
            tokens = request.tokens[len(keys) * size : (len(keys) + 1) * size]
            keys.append(prefix_key(keys[-1] if keys else b"", tokens))
        return keys[index]

    def _grow(self, request: Request, length: int) -> bool:
        """False if it had to make way itself."""
        while len(request.pages) * self.page_size < length:
            if self.pool.free:
                request.pages.append(self.pool.take())
                continue
            self._release(youngest := self.running[-1])
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is request:
                return False
        return True

    def _release(self, request: Request) -> None:
        assert request.slot is not None
        self.running.remove(request)
        self.pool.release(request.pages)
        self._free_slots.append(request.slot)
        request.slot, request.pages, request.computed, request.published = None, [], 0, 0
