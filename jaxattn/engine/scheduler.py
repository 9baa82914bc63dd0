"""Decides each step: so many tokens of each request, under one budget.

A prompt's chunk and a new token are the same thing, some tokens that the cache lacks. A step is planned while
the one before it runs, so a request's newest token may still be on the device.

Layers with a window have their own pool, to which a request returns each page that falls behind the window.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from jaxattn.engine.pages import PagePool, pages_behind, pages_seen, prefix_key
from jaxattn.engine.request import ON_DEVICE, FinishReason, Request


class Work(NamedTuple):
    request: Request
    start: int
    size: int
    samples: bool
    """It reaches the request's last token, and so gives the next."""
    attempt: int
    guess: int = ON_DEVICE
    """The token at `start`, if it is only drafted."""


class Step(NamedTuple):
    work: list[Work]
    admitted: list[Request]
    """Those that are new to their slots."""
    steps: int = 1
    """Above 1 it is a round: `work` is the first, and each request goes on by a token a step."""


class Scheduler:
    """First come, first served. When pages run out, the youngest gives up its own and starts again later."""

    def __init__(
        self,
        pools: Sequence[PagePool],
        *,
        page_size: int,
        slots: int,
        budget: int,
        most_chunks: int,
        switch: int | None = None,
    ) -> None:
        """A step has at most `budget` tokens, and `most_chunks` requests with more than one.

        Only the last of `pools` may have a window. Past `switch` tokens, LongRoPE changes a request's keys.
        """
        self.pools, self.page_size, self.budget, self.most_chunks = pools, page_size, budget, most_chunks
        self.switch = switch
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
            if start + size > request.room:
                if self._is_long(total) != request.is_long:
                    self._requeue(request)
                    index -= 1
                    continue
                if not self._advance(request, start + size):
                    break
            step.work.append(Work(request, start, size, start + size == total, request.attempt))
            request.computed, budget, chunks = start + size, budget - size, chunks - (size > 1)
            request.pending += start + size == total
            if size > 1 or not request.computed % self.page_size:
                self._publish(request)
        return step

    def extend(self, step: Step, count: int) -> Step:
        """Make a round of up to `count` steps from one that was just scheduled, if it only decodes."""
        if not all(x.samples and x.size == 1 and not x.request.settings.top_logprobs for x in step.work):
            return step
        more = count - 1
        for work in step.work:
            more = more and self.reserve(work.request, more)
        for work in step.work:
            work.request.computed += more
            work.request.pending += more
        return step._replace(steps=1 + more)

    def reserve(self, request: Request, count: int) -> int:
        """How many of `count` more tokens may follow its scheduled one. They take only free pages."""
        end = min(request.computed + count, request.prompt_length + request.settings.max_new_tokens - 1)
        if self.switch and not request.is_long:
            end = min(end, self.switch)
        for pool, pages in zip(self.pools, request.pages, strict=True):
            while len(pages) * self.page_size < end and pool.free:
                pages.append(pool.take())
            end = min(end, len(pages) * self.page_size)
        return max(end - request.computed, 0)

    def accept(self, work: Work) -> bool:
        """Whether a drafted token was right. If so, the cache keeps it, and `record` must follow."""
        if (request := work.request).tokens[work.start :] != [work.guess]:
            return False
        request.computed, request.pending = work.start + 1, request.pending + 1
        if not request.computed % self.page_size:
            self._publish(request)
        return True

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
        for pool in self.pools:
            pool.forget(request.keys)
        if not request.has_shared:
            self.finish(request, "error")
            return
        request.shares = request.has_shared = False
        request.attempt, request.pending, request.cached_tokens = request.attempt + 1, 0, 0
        if request.slot is not None:
            self._requeue(request)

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
        if self._is_long(len(request.tokens)) != request.is_long:
            request.is_long, request.keys = not request.is_long, []
        cached, plans = self._cached_pages(request), []
        for pool in self.pools:
            first, end = (
                self._behind(pool, cached * self.page_size),
                -(-len(request.tokens) // self.page_size),
            )
            if pool.window:
                end = min(end, first + pages_seen(self.budget, pool.window, self.page_size))
            shared = [page for key in request.keys[first:cached] if (page := pool.find(key)) is not None]
            if end - cached + sum(map(pool.is_free, shared)) > pool.free:
                return False
            plans.append((pool, first, shared, end - cached))
        for pool, first, shared, needed in plans:
            for page in shared:
                pool.share(page)
            request.pages.append([0] * first + shared + [pool.take() for _ in range(needed)])
            request.dropped = first
        request.slot, request.computed = self._free_slots.pop(), cached * self.page_size
        request.has_shared |= bool(cached)
        if not request.has_run:  # after a preemption it finds the pages that it computed itself
            request.cached_tokens, request.has_run = request.computed, True
        self.running.append(self.waiting.popleft())
        return True

    def _cached_pages(self, request: Request) -> int:
        """How many it can skip. The last token is always computed, and so is any that is yet to be scored."""
        usable = len(request.tokens) - 1 if request.shares else 0
        if request.settings.prompt_logprobs and len(request.prompt_logprobs) < request.prompt_length - 1:
            usable = min(usable, len(request.prompt_logprobs))
        count = usable // self.page_size
        for pool in self.pools:
            if pool.window is None:
                count = next((i for i in range(count) if pool.find(self._key(request, i)) is None), count)
                continue
            index = count - 1  # it needs only the pages that its first computed token sees
            while index >= self._behind(pool, count * self.page_size):
                if pool.find(self._key(request, index)) is None:
                    count = index
                index -= 1
        return count

    def _publish(self, request: Request) -> None:
        """Offer its full pages to others. One that this step fills serves in the same step."""
        full = min(request.computed, len(request.tokens)) // self.page_size if request.slot is not None else 0
        for index in range(request.published, full):
            key = self._key(request, index)
            for pool, pages in zip(self.pools, request.pages, strict=True):
                if pool.window is None or index >= request.dropped:
                    pool.remember(pages[index], key)
        request.published = full

    def _key(self, request: Request, index: int) -> bytes:
        keys, size = request.keys, self.page_size
        while len(keys) <= index:
            tokens = request.tokens[len(keys) * size : (len(keys) + 1) * size]
            keys.append(prefix_key(keys[-1] if keys else bytes([request.is_long]), tokens))
        return keys[index]

    def _is_long(self, length: int) -> bool:
        return self.switch is not None and length > self.switch

    def _behind(self, pool: PagePool, position: int) -> int:
        return max(pages_behind(position, pool.window, self.page_size), 0) if pool.window else 0

    def _advance(self, request: Request, length: int) -> bool:
        """Give back what its next token does not see, and take pages up to `length`. False if it made way."""
        size = self.page_size
        room = self.switch if self.switch and not request.is_long else 2**31
        for pool, pages in zip(self.pools, request.pages, strict=True):
            if pool.window:
                behind = self._behind(pool, request.computed)
                pool.release(pages[request.dropped : behind])
                request.dropped, room = behind, min(room, (behind + 1) * size + pool.window - 1)
        for pool, pages in zip(self.pools, request.pages, strict=True):
            while len(pages) * size < length:
                if pool.free:
                    pages.append(pool.take())
                    continue
                self._requeue(youngest := self.running[-1])
                self.preemptions += 1
                if youngest is request:
                    return False
            room = min(room, len(pages) * size)
        request.room = room
        return True

    def _requeue(self, request: Request) -> None:
        self._release(request)
        self.waiting.appendleft(request)

    def _release(self, request: Request) -> None:
        assert request.slot is not None
        self.running.remove(request)
        for pool, pages in zip(self.pools, request.pages, strict=True):
            pool.release(pages[request.dropped :] if pool.window else pages)
        self._free_slots.append(request.slot)
        request.slot, request.pages = None, []
        request.computed = request.published = request.room = 0
