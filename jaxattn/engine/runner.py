"""Owns the engine's arrays on the device, and turns a scheduler's step into calls of compiled programs."""

import concurrent.futures
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.engine import programs
from jaxattn.engine.fp8_pages import ScaledPages, calibrated_scales
from jaxattn.engine.programs import Cache, Choices, Habits, Logits, Pool
from jaxattn.engine.request import ON_DEVICE, Request
from jaxattn.engine.scheduler import Step, Work
from jaxattn.inference.cache import cache_sharding, cache_types
from jaxattn.inference.loop import COMPILER_OPTIONS
from jaxattn.inference.sampling import sampling_settings
from jaxattn.model.gpt import GPT
from jaxattn.model.weights import FlatModel

_SCORED_ROWS = 128  # at a time


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizes:
    slots: int
    pools: tuple[Pool, ...]
    """Layers with a window take the last, and the others the first."""
    page_size: int
    most_pages: int  # of a request, with those behind a window
    vocab_size: int
    most_chunks: int
    rows: list[int]
    """The buckets of a step with one token a row, ascending. They hold `slots` and `draft_rows`."""
    tokens: list[int]
    """Those of any other step. The last is the budget."""
    draft_rows: int  # the most of a step with drafted tokens, or 0
    cache_dtype: Any = None  # fp8, or None for the model's


class Scored(NamedTuple):
    """Rows of `programs.score`: each one's work, and the position whose token it scores."""

    rows: list[tuple[Work, int]]
    results: tuple[jax.Array, ...]


class Sent(NamedTuple):
    """A step that the device may still be running."""

    sampled: list[Work]
    choices: jax.Array | None
    scored: list[Scored]


class Runner:
    def __init__(self, model: GPT, sizes: Sizes, device: Any) -> None:
        self._model, self._sizes, config = FlatModel.of(model), sizes, model.config
        self._has_longrope = config.rope_switch is not None
        self._fills = 0, 0, sizes.slots, *(pool.stored for pool in sizes.pools)  # a padding token's

        split = cache_sharding(model)
        whole = device if split is None else split.update(spec=jax.P())

        def zeros(dtype: Any, *shape: int, place: Any = whole) -> jax.Array:
            return jnp.zeros(shape, dtype, device=place)

        scales = calibrated_scales(model) if sizes.cache_dtype else None  # while there is room
        types = [
            cache_types(model, pool.stored, sizes.page_size, dtype=sizes.cache_dtype) for pool in sizes.pools
        ]
        own = [types[-1 if config.window_of(layer) else 0][layer] for layer in range(config.num_layers)]
        layers = jax.tree.map(lambda x: zeros(x.dtype, *x.shape, place=split or whole), own)
        if scales is not None:
            layers = jax.tree.map(ScaledPages, layers, jax.device_put(scales, split or whole))
        self._cache = Cache(layers, [zeros(jnp.int32, sizes.slots, sizes.most_pages) for _ in sizes.pools])
        self._newest = zeros(jnp.int32, sizes.slots)
        self._habits = Habits(
            *(zeros(x, sizes.slots, config.vocab_size) for x in (jnp.int32, jnp.float32, bool))
        )
        # Each slot's row of `Choices`. The last is the padding's.
        blank = Choices(
            sampling_settings([np.zeros(0, np.int32)]),
            np.int32(0),
            np.False_,
            np.float32(0),
            np.float32(0),
            np.int32(0),
        )
        self._choices = jax.tree.map(lambda x: np.tile(x, (sizes.slots + 1, 1)), blank)
        self._is_plain = np.ones(sizes.slots + 1, bool)
        self._programs = self._compile()

    def send(self, step: Step) -> Sent:
        """Returns at once."""
        for request in step.admitted:
            self._admit(request)
        sampled = [work for work in step.work if work.samples]
        ends = list(itertools.accumulate(work.size for work in step.work))
        slots: list[Any] = [work.request.slot for work in sampled]
        if len(sampled) == ends[-1]:
            hidden, logits, result = self._decode(sampled, slots)
        else:
            hidden = self._forward(step.work, ends)
            if not sampled:
                return Sent([], None, self._score(hidden, step.work, ends))
            places = [end - 1 for work, end in zip(step.work, ends, strict=True) if work.samples]
            rows = _padded([places, slots], _bucket(self._sizes.rows, len(slots)), (0, self._sizes.slots))
            logits, (result, self._newest) = self._programs["head", rows.shape[1]](
                self._model, hidden, self._newest, rows
            )
        if not self._is_plain[slots].all():
            result = self._choose(logits, sampled, slots)
        result.copy_to_host_async()
        return Sent(sampled, result, self._score(hidden, step.work, ends))

    def _admit(self, request: Request) -> None:
        settings, sampling, slot = request.settings, request.settings.sampling, np.int32(request.slot or 0)
        penalties = settings.presence_penalty, settings.frequency_penalty
        least = settings.min_new_tokens
        has_habits = bool(any(penalties) or settings.logit_bias or sampling.repetition_penalty != 1 or least)
        row = Choices(sampling, 0, has_habits, *penalties, least)
        for array, value in zip(jax.tree.leaves(self._choices), jax.tree.leaves(row), strict=True):
            array[slot] = value
        self._is_plain[slot] = sampling.is_greedy and not has_habits
        if request.has_shared:  # a step enters only the pages that it writes
            pages = list(_padded(request.pages, self._sizes.most_pages, (0,) * len(request.pages)))
            tables = self._programs["pages"](self._cache.page_tables, slot, pages)
            self._cache = self._cache._replace(page_tables=tables)
        if has_habits:
            vocab = self._habits.bias.shape[1]
            counts, bias = 2 * np.bincount(request.output, minlength=vocab), np.zeros(vocab, np.float32)
            counts[request.tokens[: request.prompt_length]] |= 1
            bias[list(settings.logit_bias)] = list(settings.logit_bias.values())
            is_eos = np.zeros(vocab, bool)
            is_eos[list(settings.eos_ids)] = True
            self._habits = self._programs["habits"](
                self._habits, slot, Habits(counts.astype(np.int32), bias, is_eos)
            )

    def _decode(self, work: list[Work], slots: list[Any]) -> tuple[jax.Array, Logits, jax.Array]:
        """For single tokens that all sample. Also returns the likeliest tokens."""
        sizes, (requests, positions, *_) = self._sizes, zip(*work, strict=True)
        ids = [x.tokens[at] if at < len(x.tokens) else guess for x, at, _, _, _, guess in work]
        pages = [_pages_written(work, pool, sizes.page_size) for pool in range(len(sizes.pools))]
        is_long = [x.is_long for x in requests] if self._has_longrope else []
        bucket = _bucket(sizes.rows, len(work))
        rows = _padded([ids, positions, slots, *pages, is_long], bucket, (*self._fills, 0))
        hidden, self._cache, logits, (result, self._newest) = self._programs["decode", bucket](
            self._model, self._cache, self._newest, rows
        )
        return hidden, logits, result

    def _forward(self, work: list[Work], ends: list[int]) -> jax.Array:
        """`ends` has where each request's tokens end."""
        sizes, ids = self._sizes, []
        for request, start, size, _, _, _ in work:
            if size == 1:
                ids.append(request.tokens[start] if start < len(request.tokens) else ON_DEVICE)
            else:
                ids += request.tokens[start : start + size]
        requests, *columns, _, _, _ = zip(*work, strict=True)
        slots, starts, counts = np.array([[x.slot for x in requests], *columns], np.int32)
        bucket = _bucket(sizes.tokens, len(ids))
        positions = np.arange(len(ids)) + np.repeat(starts + counts - ends, counts)
        pages = [_pages_written(work, pool, sizes.page_size) for pool in range(len(sizes.pools))]
        tokens = _padded([ids, positions, np.repeat(slots, counts), *pages], bucket, self._fills)
        is_long = [x.is_long for x in requests] if self._has_longrope else []
        rows = _padded(
            [slots, starts + counts, counts, is_long], min(bucket, sizes.slots), (sizes.slots, 0, 0, 0)
        )
        program = self._programs["forward", bucket]
        hidden, self._cache = program(self._model, self._cache, self._newest, tokens, rows)
        return hidden

    def _choose(self, logits: Logits, sampled: list[Work], slots: list[Any]) -> jax.Array:
        bucket = len(logits.raw)
        guesses = [x.guess for x in sampled] if bucket <= self._sizes.draft_rows else []
        rows = _padded([slots, guesses], bucket, (self._sizes.slots, ON_DEVICE))
        choices = jax.tree.map(lambda x: x[rows[0]], self._choices)
        choices.index[: len(sampled), 0] = [x.start + x.size - x.request.prompt_length for x in sampled]
        arguments = logits, self._newest, self._habits, rows, choices
        (result, self._newest), self._habits = self._programs["choose", bucket](*arguments)
        return result

    def _score(self, hidden: jax.Array, work: list[Work], ends: list[int]) -> list[Scored]:
        wanted, places = [], []
        for one, end in zip(work, ends, strict=True):
            request, settings, stop = one.request, one.request.settings, one.start + one.size
            if settings.prompt_logprobs or settings.top_logprobs:
                first = max(one.start, len(request.prompt_logprobs)) + 1
                positions = [*range(first, min(stop + 1, request.prompt_length))] * settings.prompt_logprobs
                for position in positions + [stop] * bool(one.samples and settings.top_logprobs):
                    wanted.append((one, position))
                    target = request.tokens[position] if position < len(request.tokens) else 0
                    places.append((end - 1 - (stop - position), target))
        scored = []
        for first in range(0, len(wanted), _SCORED_ROWS):
            rows = _padded(np.transpose(places[first : first + _SCORED_ROWS]), _SCORED_ROWS, (0, 0))
            scored.append(
                Scored(
                    wanted[first : first + _SCORED_ROWS], self._programs["score"](self._model, hidden, rows)
                )
            )
        return scored

    def _compile(self) -> dict[Any, Callable[..., Any]]:
        """Each program is traced here, under the caller's settings, and compiled on a thread of its own."""
        sizes, model = self._sizes, self._model
        jobs: dict[Any, concurrent.futures.Future[Any]] = {}

        def add(name: Any, function: Any, donated: tuple[int, ...], *arguments: Any, **static: Any) -> Any:
            options: Any = {"compiler_options": COMPILER_OPTIONS, "static_argnames": tuple(static)}
            lowered = jax.jit(function, donate_argnums=donated, **options).lower(*arguments, **static)
            jobs[name] = pool.submit(lowered.compile)
            return jax.tree.map(lambda x: x.update(sharding=self._newest.sharding), lowered.out_info)

        integers = functools.partial(np.zeros, dtype=np.int32)
        state, vocab = (model, self._cache, self._newest), {"vocab_size": sizes.vocab_size}
        layout = {"pools": sizes.pools, "budget": sizes.tokens[-1]}
        with concurrent.futures.ThreadPoolExecutor() as pool:
            for size in reversed(sizes.tokens):
                inputs = integers((3 + len(sizes.pools), size)), integers((4, min(size, sizes.slots)))
                static = layout | {"most_chunks": min(sizes.most_chunks, size // 2)}
                hidden, _ = add(("forward", size), programs.forward, (1,), *state, *inputs, **static)
            for size in reversed(sizes.rows):
                rows = integers((4 + len(sizes.pools), size))
                _, _, logits, _ = add(
                    ("decode", size), programs.decode, (1, 2), *state, rows, **layout, **vocab
                )
                if size <= sizes.slots:
                    add(("head", size), programs.head, (2,), model, hidden, self._newest, rows[:2], **vocab)
                choices = jax.tree.map(lambda x: x[rows[0]], self._choices)  # noqa: B023
                arguments = logits, self._newest, self._habits, rows[:2], choices
                add(
                    ("choose", size),
                    programs.choose,
                    (1, 2),
                    *arguments,
                    has_drafts=size <= sizes.draft_rows,
                    **vocab,
                )
            add("score", programs.score, (), model, hidden, integers((2, _SCORED_ROWS)), **vocab)
            for name, arrays in (("pages", self._cache.page_tables), ("habits", self._habits)):
                row = jax.tree.map(lambda x: np.zeros(x.shape[1], x.dtype), arrays)
                add(name, programs.set_rows, (0,), arrays, np.int32(0), row)
        return {name: job.result() for name, job in jobs.items()}


def _pages_written(work: list[Work], pool: int, page_size: int) -> list[int]:
    """The page of each token."""
    pages = []
    for request, start, size, _, _, _ in work:
        if size == 1:
            pages.append(request.pages[pool][start // page_size])
        else:
            pages += np.take(request.pages[pool], np.arange(start, start + size) // page_size).tolist()
    return pages


def _bucket(sizes: list[int], needed: int) -> int:
    return next(size for size in sizes if size >= needed)


def _padded(columns: Any, size: int, fills: tuple[int, ...]) -> np.ndarray:
    padded = np.repeat(np.array(fills, np.int32)[:, None], size, axis=1)
    for row, column in zip(padded, columns, strict=True):
        row[: len(column)] = column
    return padded
