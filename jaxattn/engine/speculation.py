"""Speculative decoding: which requests get drafted tokens in a step, and when to stop trying.

Each drafted token is one more row of a decode step, where the model draws its own next token as always. That
one counts if every draft before it was the model's own draw. So drafts decide only how soon tokens come.
"""

from collections.abc import Sequence
from typing import Protocol

from jaxattn.engine.request import Request
from jaxattn.engine.scheduler import Scheduler, Step, Work

MOST_ROWS = 32
"""Of a step with drafts. Up to here a GPU waits for the weights anyway."""
MOST_REQUESTS = MOST_ROWS // 2
_PAUSES = (1, 8, 32, 128)  # in steps, after so many tries in a row of which nothing was accepted
_ALERT_STEPS = 16  # after a gain, in which the next draft is likely


class Drafter(Protocol):
    def may_draft(self, request: Request, is_paused: bool) -> bool:
        """A cheap forecast. The request may lack its newest token."""

    def draft(self, counts: dict[Request, int]) -> list[list[int]]:
        """Up to so many guesses at the next tokens of each."""


class Speculator:
    """A draft follows the newest token, so the host cannot plan ahead. It must be likely to pay for that."""

    def __init__(self, drafter: Drafter, scheduler: Scheduler, most_tokens: int, rows: int) -> None:
        self._drafter, self._scheduler, self._most_tokens, self._rows = drafter, scheduler, most_tokens, rows
        self._steps = self._alert_until = 0
        self._tried: dict[Request, int] = {}  # with the length that each then had
        self.drafted = 0

    @property
    def longest_round(self) -> int:
        """Of steps with no draft. A chance for one is seen only between rounds."""
        return 2 if self._steps < self._alert_until else 4

    def must_wait(self, steps: int) -> bool:
        """Asked once a launch: whether to wait for the `steps` in flight, and then to call `schedule`."""
        self._steps += steps
        if self._tried:
            return True
        self._tried = dict.fromkeys(self._hopeful(self._scheduler.running), 0)
        return bool(self._tried)

    def schedule(self) -> Step:
        """The next step, with any drafts right after their request's own token."""
        tried, self._tried = self._tried, {}
        for request, length in tried.items():
            if length:
                self._judge(request, len(request.tokens) > length + 1)
        step = self._scheduler.schedule()
        if step.admitted or not all(work.samples and work.size == 1 for work in step.work):
            return step
        hopeful, spare, counts = (
            self._hopeful([x.request for x in step.work]),
            self._rows - len(step.work),
            {},
        )
        for index, request in enumerate(hopeful):
            share = min(spare // (len(hopeful) - index), self._most_tokens)
            if count := self._scheduler.reserve(request, share):
                counts[request], spare = count, spare - count
        drafts, work = dict(zip(counts, self._drafter.draft(counts), strict=True)), []
        for own in step.work:
            work.append(own)
            if guesses := drafts.get(request := own.request):
                work += [
                    Work(request, at, 1, True, own.attempt, x) for at, x in enumerate(guesses, own.start + 1)
                ]
                self._tried[request] = len(request.tokens)
                self.drafted += len(guesses)
            elif tried.get(request) == 0 or guesses is not None:  # it made the host wait for nothing
                self._judge(request, False)
        return step._replace(work=work)

    def _hopeful(self, requests: Sequence[Request]) -> list[Request]:
        """None while a prompt is being read, or among many requests."""
        if len(requests) > min(MOST_REQUESTS, self._rows - 1) or any(
            x.computed + 1 < len(x.tokens) for x in requests
        ):
            return []
        return [x for x in requests if self._drafter.may_draft(x, is_paused=self._steps < x.resumes)]

    def _judge(self, request: Request, has_gained: bool) -> None:
        if has_gained:
            request.misses = request.resumes = 0
            self._alert_until = self._steps + _ALERT_STEPS
            return
        pause, request.misses = _PAUSES[min(request.misses, len(_PAUSES) - 1)], request.misses + 1
        request.resumes = (self._steps // pause + 1) * pause  # paused requests try again in the same step
