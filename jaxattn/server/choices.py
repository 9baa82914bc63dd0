"""From a request's tokens to text: whole characters, stop strings, echo and log-probabilities.

The engine's thread only appends to a request's lists, the tokens last, and then sets its finish reason. So
they can be read here with no lock, however far behind.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxattn.engine.request import Likeliest, Request
from jaxattn.text.tokenizer import BROKEN, MOST_WAITS, Tokenizer

_LEAST_LOGPROB = -9999.0  # OpenAI's; JSON has no infinity


class Scored(NamedTuple):
    token: bytes
    logprob: float | None
    """None for a prompt's first token."""
    likeliest: list[tuple[bytes, float]]
    start: int
    end: int
    """Its place in the choice's text."""
    is_eos: bool


class Piece(NamedTuple):
    """What a choice has added since it was last read."""

    index: int  # type: ignore[assignment]
    text: str
    scores: list[Scored] | None
    finish_reason: str | None
    is_first: bool


class Choice:
    def __init__(
        self,
        index: int,
        request: Request,
        tokenizer: Tokenizer,
        *,
        stops: Sequence[str] = (),
        scores: bool = False,
        echo: str | None = None,
        continues: bool = True,
        counts_prompt: bool = True,
    ) -> None:
        """`echo` goes before the text. One that `continues` its prompt keeps the space at its start."""
        self.index, self.request, self.counts_prompt = index, request, counts_prompt
        self.length = 0
        """The new tokens read so far, up to the one that completes a stop string."""
        self.finish_reason: str | None = None
        self._tokenizer, self._stops, self._echo = tokenizer, stops, echo
        self._context = tokenizer.context_of(request.tokens) if continues else []
        self._held = ""  # it may turn out to start a stop string
        self._scores: list[Scored] | None = [] if scores else None  # of tokens whose text is held
        self._released = len(echo or "")
        self._is_first = True
        self._searched = 0  # unread tokens of which none ends with a whole character

    def read(self) -> Piece | None:
        """Decodes all tokens that have come in one go, so a reader that lags costs less."""
        request, reason = self.request, self.request.finish_reason
        if self.finish_reason is not None:
            return None
        ids = request.tokens[request.prompt_length + self.length :]
        if not ids and reason is None:
            return None
        spoken = ids[:-1] if reason == "stop" else ids
        if reason is None and ids[-1] in request.settings.eos_ids:  # its reason is about to be set
            return None
        added = self._tokenizer.decode_after(spoken, self._context)
        if reason is None and not _is_whole(added):
            if not (ids := ids[: self._whole_length(ids)]):
                return None
            spoken, added = ids, self._tokenizer.decode_after(ids, self._context)
        if BROKEN in added and self._tokenizer.falls_back_to_bytes:
            added = "".join(self._tokenizer.decode_each(spoken, self._context))
        if self._scores is not None:
            parts = self._tokenizer.decode_each(spoken, self._context)
            added, start = "".join(parts), self._released + len(self._held)
            new = slice(self.length, self.length + len(ids))
            parts += [""] * (len(ids) - len(spoken))
            self._scores += self._scored(ids, parts, start, request.logprobs[new], request.top_logprobs[new])
            if reason == "stop":
                self._scores[-1] = self._scores[-1]._replace(is_eos=True)
        text, count = self._held + added, len(ids)
        if found := self._first_stop(text):
            ends = itertools.accumulate(map(len, self._tokenizer.decode_each(spoken, self._context)))
            count = min(bisect.bisect_left(list(ends), found[0] - len(self._held)) + 1, count)
            text, reason = text[: found[1]], "stop"
        cut = len(text) if reason else self._safe_length(text)
        self.length, self._context, self.finish_reason = self.length + count, ids, reason
        self._held, self._released, self._searched = text[cut:], self._released + cut, 0
        return self._piece(text[:cut], is_cut=bool(found)) if cut or reason else None

    def _whole_length(self, ids: list[int]) -> int:
        """Up to the last that ends with a whole character; or all, after too many that do not."""
        searched, self._searched = self._searched, len(ids)
        for length in range(len(ids) - 1, max(searched, len(ids) - MOST_WAITS), -1):
            if _is_whole(self._tokenizer.decode_after(ids[:length], self._context)):
                return length
        return len(ids) if len(ids) >= MOST_WAITS else 0

    def _first_stop(self, text: str) -> tuple[int, int] | None:
        """The end and start of the one that is complete first, which no later token can change."""
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        return min(found, default=None)

    def _safe_length(self, text: str) -> int:
        """Up to where no stop string can have begun."""
        safe = len(text)
        for stop in self._stops:
            start = text.find(stop[0], max(0, len(text) - len(stop) + 1), safe)
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1, safe)
            safe = safe if start < 0 else start
        return safe

    def _piece(self, text: str, *, is_cut: bool) -> Piece:
        scores = None
        if self._scores is not None:
            ready = len(self._scores)
            if is_cut or not self.finish_reason:  # a token would give away the text that is kept back
                ready = sum(
                    x.start < self._released and (is_cut or x.end <= self._released) for x in self._scores
                )
            scores, self._scores = self._scores[:ready], self._scores[ready:]
        is_first, self._is_first = self._is_first, False
        if is_first and self._echo is not None:
            text = self._echo + text
            scores = None if scores is None else self._prompt_scores(self._echo) + scores
        return Piece(self.index, text, scores, self.finish_reason, is_first)

    def _prompt_scores(self, echo: str) -> list[Scored]:
        request = self.request
        if any(map(math.isnan, request.prompt_logprobs)):
            self.finish_reason = "error"
        ids = request.tokens[: request.prompt_length]
        parts = self._tokenizer.decode_each(ids)
        start = len(echo) - sum(map(len, parts))  # a BOS is among the tokens, and not in the text
        return self._scored(
            ids, parts, start, [None, *request.prompt_logprobs], [[], *request.prompt_top_logprobs]
        )

    def _scored(
        self,
        ids: list[int],
        parts: list[str],
        start: int,
        logprobs: Sequence[float | None],
        likeliest: list[Likeliest],
    ) -> list[Scored]:
        spell = self._tokenizer.token_bytes
        places = itertools.pairwise(itertools.accumulate(map(len, parts), initial=start))
        return [
            Scored(
                spell(token),
                None if logprob is None else max(_LEAST_LOGPROB, logprob),
                [(spell(other), max(_LEAST_LOGPROB, value)) for other, value in others],
                max(first, 0),
                last,
                is_eos=False,
            )
            for token, logprob, others, (first, last) in zip(
                ids, logprobs, likeliest or [[]] * len(ids), places, strict=True
            )
        ]


def _is_whole(text: str) -> bool:
    return bool(text) and not text.endswith(BROKEN)
