"""Where drafted tokens come from: a request's own text, or a small model."""

import dataclasses
import sys
from typing import TYPE_CHECKING, Any

from jaxattn.engine.request import Request
from jaxattn.engine.rounds import MOST_STEPS
from jaxattn.engine.speculation import MOST_ROWS
from jaxattn.errors import InputError
from jaxattn.inference import checks
from jaxattn.model.config import GPTConfig
from jaxattn.model.gpt import GPT

if TYPE_CHECKING:
    from jaxattn.engine.engine import Engine

NGRAM = "ngram"
_ENDINGS = (8, 4, 2)  # the lengths that are looked up, the surest first


class NGrams:
    """Prompt lookup: what followed the text's ending when it last occurred."""

    def may_draft(self, request: Request, is_paused: bool) -> bool:
        """A long match ends a pause: copying has most likely begun."""
        return self._sequel(request, _ENDINGS[0 if is_paused else -1]) > 0

    def draft(self, counts: dict[Request, int]) -> list[list[int]]:
        drafts = []
        for request, count in counts.items():
            start = next(at for length in _ENDINGS if (at := self._sequel(request, length)))
            drafts.append((request.tokens[start : start + count] * count)[:count])  # a short one is a cycle
        return drafts

    def _sequel(self, request: Request, length: int) -> int:
        """Where the last `length` tokens ended the time before, or 0. A string is the fastest to search."""
        request.text += "".join(chr(x % sys.maxunicode) for x in request.tokens[len(request.text) :])
        start = request.text.rfind(request.text[-length:], 0, -1)
        return 0 if start < 0 else start + length


class DraftModel:
    """An engine of its own continues each request, with the same settings and so with the same noise.

    Its prefix cache holds all but the last few tokens, and it costs nothing while a request is paused.
    """

    def __init__(self, engine: "Engine", page_size: int) -> None:
        self.engine, self._page_size = engine, page_size

    def may_draft(self, request: Request, is_paused: bool) -> bool:
        return not is_paused and len(request.tokens) < self.engine.max_length

    def draft(self, counts: dict[Request, int]) -> list[list[int]]:
        for request, count in counts.items():
            if request.shadow is not None or self._knows_ids(request):
                request.shadow = self._shadow(request, count)
                self.engine.add(request.shadow)
        while self.engine.is_busy:
            self.engine.step(MOST_STEPS)
        drafts: list[list[int]] = []
        for request in counts:
            drafts.append([] if request.shadow is None else request.shadow.tokens[len(request.tokens) :])
            if request.shadow is not None:  # the others may name tokens that will be rejected
                del request.shadow.keys[len(request.tokens) // self._page_size :]
        return drafts

    def _shadow(self, request: Request, count: int) -> Request:
        """Like the request after a preemption, with `count` tokens to go."""
        most = min(len(request.tokens) + count, self.engine.max_length) - request.prompt_length
        settings = dataclasses.replace(
            request.settings, max_new_tokens=most, top_logprobs=0, prompt_logprobs=False
        )
        shadow = Request(request.tokens.copy(), request.prompt_length, settings)
        if request.shadow is not None:  # which spares hashing the whole text again
            shadow.keys, shadow.is_long = request.shadow.keys, request.shadow.is_long
        return shadow

    def _knows_ids(self, request: Request) -> bool:
        """The other model's vocabulary may be padded further."""
        settings = request.settings
        return max((*request.tokens, *settings.logit_bias, *settings.eos_ids)) < self.engine.config.vocab_size


def checked_draft_tokens(draft: Any, count: Any) -> int:
    """The most drafted tokens of a request in a step."""
    if draft is None:
        if count is not None:
            raise InputError(f"draft_tokens needs a draft; pass draft={NGRAM!r} or a small model.")
        return 0
    if isinstance(draft, GPT):
        checks.check_model(draft)
        checks.refuse_traced("draft", draft)
    elif not (isinstance(draft, str) and draft == NGRAM):
        raise InputError(
            f"draft is {draft!r:.80}; pass {NGRAM!r}, or a small GPT such as jaxattn.load returns."
        )
    if count is None:
        return 3 if isinstance(draft, GPT) else 7
    return checks.whole_number("draft_tokens", count, 1, MOST_ROWS - 1)


def check_vocabulary(config: GPTConfig, draft: GPTConfig, known: int | None) -> None:
    """Beyond the `known` ids of a tokenizer, the two may be padded differently."""
    own = min(config.vocab_size, known or config.vocab_size)
    if draft.vocab_size < own or (known is None and draft.vocab_size > own):
        cure = ", and pass its vocab_size if the two are only padded differently" * (known is None)
        raise InputError(
            f"The draft model has a vocabulary of {draft.vocab_size} tokens, and the model one of {own}. "
            f"Choose a draft model with the same tokenizer{cure}."
        )
