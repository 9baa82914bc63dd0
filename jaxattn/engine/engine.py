"""`Engine`: many requests at once, each with its own settings."""

import collections
import logging
import signal
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxattn.engine.drafts import DraftModel, NGrams, check_vocabulary, checked_draft_tokens
from jaxattn.engine.fp8_pages import checked_cache_dtype
from jaxattn.engine.interrupts import holding_ctrl_c
from jaxattn.engine.pages import PagePool
from jaxattn.engine.programs import MOST_LIKELIEST
from jaxattn.engine.request import ON_DEVICE, FinishReason, Request, Settings
from jaxattn.engine.rounds import MOST_STEPS
from jaxattn.engine.runner import Runner, Scored, Sent
from jaxattn.engine.scheduler import Scheduler, Step, Work
from jaxattn.engine.sizes import choose_sizes, device_of, draft_sizes
from jaxattn.engine.speculation import Drafter, Speculator
from jaxattn.errors import InputError
from jaxattn.inference import checks
from jaxattn.inference.generation import Prompts, check_room
from jaxattn.inference.loop import NOT_FINITE, STOPPED
from jaxattn.inference.sampling import sampling_settings
from jaxattn.model.gpt import GPT

ROUND_SECONDS = 0.005
"""Of a round of decode steps. A new request waits for up to two."""
_SHORT_ROUND = 4  # steps, while requests wait for one to end


class Completion(NamedTuple):
    """What `Engine.generate` returns for a prompt."""

    tokens: list[int]
    """The new ones, with the EOS that ended them."""
    logprobs: list[float]
    """Of each, under the model itself: before penalties and temperature."""
    finish_reason: FinishReason
    """"stop" at an EOS, "length" at max_new_tokens, or "error" where the logits were not finite."""


class Stats(NamedTuple):
    running: int
    waiting: int
    pages: int
    free_pages: int
    preemptions: int
    drafted: int
    accepted: int
    new_tokens: int
    steps: int


class Engine:
    """Continuous batching over a paged KV cache, with chunked prefill, prefix caching and preemption.

    It takes the cache's memory and compiles all of its programs when it is made. Public is `generate`; the
    other methods serve the commands, and may change. Only `request` is safe beside another thread.

    Args:
        model: The GPT, on one device or split by `load`.
        max_requests: How many run at once. Others wait.
        cache_tokens: The tokens in the cache, of all together. By default most of a GPU's free memory.
            Layers with a window take only as many of them as `max_requests` can use.
        cache_dtype: "fp8" rounds keys and values to 8 bits, so that twice as many fit and are read faster.
        step_tokens: The most tokens of a step. Fewer shorten the pauses that a new prompt causes the others.
        page_size: The tokens of a page, a multiple of 16. Prefixes are shared in whole pages.
        vocab_size: The tokenizer's. Ids from there on only pad the model's, and are never chosen.
        draft: For speculative decoding: "ngram" guesses from a request's own text, or pass a small GPT with
            the same tokenizer. The tokens stay those of `model`.
        draft_tokens: The most guesses for a request in a step. By default 7, or 3 from a GPT.
    """

    def __init__(
        self,
        model: GPT,
        *,
        max_requests: int = 256,
        cache_tokens: int | None = None,
        cache_dtype: Literal["fp8"] | None = None,
        step_tokens: int | None = None,
        page_size: int = 16,
        vocab_size: int | None = None,
        draft: GPT | Literal["ngram"] | None = None,
        draft_tokens: int | None = None,
    ) -> None:
        checks.check_model(model)
        checks.refuse_traced("model", model)
        device, self.config = device_of(model), model.config
        draft_tokens, small = (
            checked_draft_tokens(draft, draft_tokens),
            draft if isinstance(draft, GPT) else None,
        )
        asked = max_requests, cache_tokens, step_tokens, page_size, vocab_size
        sizes = choose_sizes(model, device, *asked, small, draft_tokens, checked_cache_dtype(cache_dtype))
        drafter: Drafter = NGrams()
        if small is not None:
            check_vocabulary(model.config, small.config, vocab_size)
            drafter = DraftModel(
                Engine(small, **draft_sizes(model, small, device, sizes, cache_tokens)), sizes.page_size
            )
        self.max_length = min(model.config.context_length, sizes.most_pages * sizes.page_size)
        """The most tokens of a prompt and its answer together."""
        self._runner = Runner(model, sizes, device)
        limits = {"slots": sizes.slots, "budget": sizes.tokens[-1], "most_chunks": sizes.most_chunks}
        pools, switch = [PagePool(*pool) for pool in sizes.pools], model.config.rope_switch
        self._scheduler = Scheduler(pools, page_size=sizes.page_size, switch=switch, **limits)
        self._speculator = (
            Speculator(drafter, self._scheduler, draft_tokens, sizes.draft_rows) if draft_tokens else None
        )
        self._in_flight: Sent | None = None
        self._round_rows, self._round_steps, self._clock = sizes.round_rows, 1, 0.0
        self._accepted = self._new_tokens = self._steps = 0

    def generate(
        self,
        prompts: Prompts,
        *,
        max_new_tokens: int | Sequence[int],
        temperature: float | Sequence[float] = 0.0,
        top_k: int | Sequence[int | None] | None = None,
        top_p: float | Sequence[float | None] | None = None,
        min_p: float | Sequence[float | None] | None = None,
        repetition_penalty: float | Sequence[float] = 1.0,
        presence_penalty: float | Sequence[float] = 0.0,
        frequency_penalty: float | Sequence[float] = 0.0,
        logit_bias: Mapping[int, float] | Sequence[Mapping[int, float] | None] | None = None,
        eos_id: Any = None,
        min_new_tokens: int | Sequence[int] = 0,
        seed: int | Sequence[int] = 0,
    ) -> list[Completion]:
        """Continue each prompt. Each setting is one value, or a list with one for each prompt.

        The settings that `jaxattn.generate` has too mean the same, and a seed draws the same numbers.

        Args:
            presence_penalty: Is taken from the logit of each token that the answer already holds.
            frequency_penalty: Is taken from it once for each time.
            logit_bias: Is added to the logits of its tokens.
            eos_id: An id, or a tuple or set of ids, for all prompts; or a list with one such for each.

        Raises:
            InputError: an argument is wrong. Nothing has run then.
        """
        settings = {name: value for name, value in locals().items() if name not in ("self", "prompts")}
        rows = checks.prompt_rows(prompts, self.config.vocab_size)
        each = {name: _for_each(name, value, len(rows)) for name, value in settings.items()}
        copies: collections.Counter[tuple[bytes, int]] = collections.Counter()
        requests = []
        for index, row in enumerate(rows):
            own = {name: values[index] for name, values in each.items()}
            alike = row.tobytes(), checks.whole_number("seed", own["seed"])
            requests.append(self.request(row, copy=copies[alike], **own))
            copies[alike] += 1
        try:
            for request in requests:
                self.add(request)
            while self.is_busy:
                with holding_ctrl_c() as is_pressed:
                    # Nothing can arrive meanwhile, and no clock should decide who shares a step.
                    self.step(_SHORT_ROUND if self._scheduler.waiting else MOST_STEPS)
                if is_pressed():
                    signal.raise_signal(signal.SIGINT)
        finally:  # after Ctrl-C, the next call should not wait for these
            for request in requests:
                self.cancel(request)
        for index in (index for index, request in enumerate(requests) if request.finish_reason == "error"):
            logging.getLogger("jaxattn").warning("The model's logits for prompt %d are not finite.", index)
        return [Completion(x.output, x.logprobs, x.finish_reason or "cancelled") for x in requests]

    def request(
        self,
        prompt: Iterable[int],
        *,
        max_new_tokens: int,
        eos_id: int | Iterable[int] | None = None,
        min_new_tokens: int = 0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        top_logprobs: int = 0,
        prompt_logprobs: bool = False,
        copy: int = 0,
        **sampling: Any,
    ) -> Request:
        """Check a request, for `add`. Another `copy` of a prompt draws other numbers from the same seed."""
        vocab = self.config.vocab_size
        if not (ids := checks.token_ids("The prompt", prompt, vocab)).size:
            raise InputError("The prompt is empty; give it at least one token, such as the BOS id.")
        count = checks.whole_number("max_new_tokens", max_new_tokens, 0)
        check_room(len(ids), count, self.config.context_length, "the model's context_length", "")
        check_room(len(ids), count, self.max_length, "the engine's cache_tokens", ", or raise cache_tokens")
        if not isinstance(biases := {} if logit_bias is None else logit_bias, Mapping):
            raise InputError(f"logit_bias is {logit_bias!r:.80}; pass a dict from token ids to numbers.")
        biased = checks.token_ids("logit_bias", list(biases), vocab).tolist()
        settings = Settings(
            max_new_tokens=count,
            eos_ids=frozenset(checks.eos_ids(eos_id, vocab).tolist()),
            min_new_tokens=min(checks.whole_number("min_new_tokens", min_new_tokens, 0), count),
            sampling=sampling_settings([ids], first_copy=copy, **sampling),
            presence_penalty=_moderate("presence_penalty", presence_penalty),
            frequency_penalty=_moderate("frequency_penalty", frequency_penalty),
            logit_bias={
                x: _moderate("A logit_bias", bias) for x, bias in zip(biased, biases.values(), strict=True)
            },
            top_logprobs=checks.whole_number("top_logprobs", top_logprobs, 0, MOST_LIKELIEST),
            prompt_logprobs=bool(prompt_logprobs),
        )
        return Request(ids.tolist(), len(ids), settings)

    def add(self, request: Request) -> None:
        self._scheduler.add(request)

    def cancel(self, request: Request) -> None:
        """Its pages are free at once. A finished request stays as it is."""
        self._scheduler.finish(request, "cancelled")

    @property
    def is_busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting or self._in_flight)

    @property
    def stats(self) -> Stats:
        scheduler = self._scheduler
        pages, free = sum(x.size for x in scheduler.pools), sum(x.free for x in scheduler.pools)
        counts = scheduler.preemptions, self._speculator.drafted if self._speculator else 0, self._accepted
        return Stats(
            len(scheduler.running),
            len(scheduler.waiting),
            pages,
            free,
            *counts,
            self._new_tokens,
            self._steps,
        )

    def step(self, count: int | None = None) -> list[Request]:
        """Send the next step, and then wait for the one before. Returns those that got tokens or ended.

        A few requests that only decode may get a round: up to `count` steps, or else `ROUND_SECONDS`.
        """
        sent = self._in_flight
        if self._speculator is not None and self._speculator.must_wait(sent.steps if sent else 1):
            progressed = self._receive(sent)
            self._send(self._speculator.schedule())
            return progressed
        step = self._scheduler.schedule()
        if len(step.work) <= self._round_rows:
            longest = self._speculator.longest_round if self._speculator else MOST_STEPS
            step = self._scheduler.extend(step, min(count or self._round_steps, longest))
        self._send(step)
        return self._receive(sent)

    def _send(self, step: Step) -> None:
        self._in_flight = self._runner.send(step) if step.work else None

    def _receive(self, sent: Sent | None) -> list[Request]:
        if sent is None:
            return []
        for scored in sent.scored:
            _keep_scores(scored)
        if sent.choices is None:
            return []
        results = np.asarray(sent.choices).reshape(-1, *sent.choices.shape[-2:])
        results = results[results[:, 0, 0] != STOPPED]  # a round may end early, even before its first step
        self._count(len(results))
        # The server reads these from another thread, so a token comes after its scores.
        progressed = [x for result in results for x in self._keep_tokens(sent.sampled, *result)]
        for scored in sent.scored:  # those of a failure, and those after a wrong draft or the end
            for request in {work.request for work, _ in scored.rows}:
                del request.top_logprobs[len(request.logprobs) :]
        return list(dict.fromkeys(progressed))

    def _count(self, steps: int) -> None:
        """They have just come back. Their time sizes the next rounds."""
        before, self._clock = self._clock, time.perf_counter()
        if not steps:
            return
        fitting = round(steps * ROUND_SECONDS / (self._clock - before + 1e-9))
        self._round_steps = max(min(fitting, 2 * self._round_steps, MOST_STEPS), 1)
        self._steps += steps

    def _keep_tokens(self, sampled: list[Work], tokens: np.ndarray, bits: np.ndarray) -> list[Request]:
        progressed = []
        for work, token, logprob in zip(
            sampled, tokens.tolist(), bits.view(np.float32).tolist(), strict=False
        ):
            if (request := work.request).attempt != work.attempt:
                continue
            if work.guess != ON_DEVICE:  # a failure here comes again in the next step, with no draft
                if token != NOT_FINITE and self._scheduler.accept(work):
                    request.logprobs.append(logprob)
                    self._scheduler.record(request, token)
                    self._accepted, self._new_tokens = self._accepted + 1, self._new_tokens + 1
                continue
            if token == NOT_FINITE:
                self._scheduler.fail(request)
                if request.finish_reason is None:  # it starts again
                    continue
            else:
                if request.settings.max_new_tokens:
                    request.logprobs.append(logprob)
                    self._new_tokens += 1
                self._scheduler.record(request, token)
            progressed.append(request)
        return progressed


def _keep_scores(scored: Scored) -> None:
    for (work, position), logprob, tokens, values in zip(
        scored.rows, *(x.tolist() for x in jax.device_get(scored.results)), strict=False
    ):
        if (request := work.request).attempt != work.attempt:
            continue
        likeliest = list(zip(tokens, values, strict=True))[: request.settings.top_logprobs]
        if position >= request.prompt_length:
            request.top_logprobs += [likeliest] * bool(request.settings.max_new_tokens)
        elif position == len(request.prompt_logprobs) + 1:  # after a preemption, some come twice
            request.prompt_logprobs.append(logprob)
            request.prompt_top_logprobs.append(likeliest)


def _for_each(name: str, value: Any, count: int) -> Sequence[Any]:
    several = (list,) if name == "eos_id" else (list, tuple)
    if not (isinstance(value, several) or getattr(value, "ndim", 0) > 0):
        return [value] * count
    if len(value) != count:
        cure = " For several ids that end every prompt, pass a tuple." * (name == "eos_id")
        raise InputError(
            f"{name} has {len(value)} values; pass one, or one for each of the {count} prompts.{cure}"
        )
    return value


def _moderate(name: str, value: Any) -> float:
    """Times a count of tokens, it stays within float32."""
    return float(np.clip(checks.real_number(name, value), -1e20, 1e20))
