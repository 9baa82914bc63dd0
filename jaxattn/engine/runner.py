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

from jaxattn.engine import programs, rounds
from jaxattn.engine.compiled import Compiled
from jaxattn.engine.fp8_pages import ScaledPages, calibrated_scales
from jaxattn.engine.programs import BLANK_CHOICES, Cache, Choices, Habits, Logits, Pool
from jaxattn.engine.request import ON_DEVICE, Request
from jaxattn.engine.scheduler import Step, Work
from jaxattn.errors import InputError
from jaxattn.inference.cache import cache_sharding, cache_types
from jaxattn.inference.loop import NOT_FINITE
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
    round_rows: int  # the largest bucket that decodes in rounds, or 0
    cache_dtype: Any = None  # fp8, or None for the model's


class Scored(NamedTuple):
    """Rows of `programs.score`: each one's work, and the position whose token it scores."""

    rows: list[tuple[Work, int]]
    results: tuple[jax.Array, ...]


class Sent(NamedTuple):
    """A step that the device may still be running."""

    sampled: list[Work]
    choices: jax.Array | None  # a `Chosen.result`, or one for each step of a round
    scored: list[Scored]
    steps: int = 1


class Runner:
    def __init__(self, model: GPT, sizes: Sizes, device: Any) -> None:
        self._model, self._sizes, config = FlatModel.of(model), sizes, model.config
        self._has_longrope = config.rope_switch is not None
        self._fills = 0, 0, sizes.slots, *(pool.stored for pool in sizes.pools)  # a padding token's

        split = cache_sharding(model)
        whole = device if split is None else split.update(spec=jax.P())

        def zeros(dtype: Any, *shape: int) -> jax.Array:
            return jnp.zeros(shape, dtype, device=whole)

        scales = calibrated_scales(model) if sizes.cache_dtype else None  # while there is room
        layers = functools.partial(_empty_layers, model, sizes, scales, split or whole)
        # They are made twice. A cache that is too large fails at once, but XLA's autotuner needs the room.
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), layers())
        self._cache = Cache(shapes, [zeros(jnp.int32, sizes.slots, sizes.most_pages) for _ in sizes.pools])
        self._newest = zeros(jnp.int32, sizes.slots)
        self._habits = Habits(
            *(zeros(x, sizes.slots, config.vocab_size) for x in (jnp.int32, jnp.float32, bool))
        )
        # A column for each slot. The last is the padding's.
        self._choices = np.tile(BLANK_CHOICES.packed()[:, None], sizes.slots + 1)
        self._stops = np.full((rounds.MOST_STOPS, sizes.slots + 1), NOT_FINITE, np.int32)
        self._is_plain = np.ones(sizes.slots + 1, bool)
        with concurrent.futures.ThreadPoolExecutor() as threads:
            self._run = Compiled(threads, self._newest.sharding)
            self._compile(self._run.add)
        self._run.wait()
        self._cache = self._cache._replace(layers=layers())

    def send(self, step: Step) -> Sent:
        """Returns at once."""
        for request in step.admitted:
            self._admit(request)
        sampled = [work for work in step.work if work.samples]
        ends = list(itertools.accumulate(work.size for work in step.work))
        slots: list[Any] = [work.request.slot for work in sampled]
        if len(sampled) == ends[-1] <= self._sizes.round_rows:
            hidden, result = self._round(sampled, slots, step.steps)
            result.copy_to_host_async()
            return Sent(sampled, result, self._score(hidden, step.work, ends), step.steps)
        if len(sampled) == ends[-1]:
            hidden, logits, result = self._decode(sampled, slots)
        else:
            hidden = self._forward(step.work, ends)
            if not sampled:
                return Sent([], None, self._score(hidden, step.work, ends))
            places = [end - 1 for work, end in zip(step.work, ends, strict=True) if work.samples]
            rows = _padded([places, slots], _bucket(self._sizes.rows, len(slots)), (0, self._sizes.slots))
            logits, (result, self._newest) = self._run(
                ("head", rows.shape[1]), self._model, hidden, self._newest, rows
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
        self._choices[:, slot] = Choices(0, sampling, has_habits, *penalties, least).packed()
        stops = list(settings.eos_ids)[: rounds.MOST_STOPS - 1]
        self._stops[:, slot] = stops + [NOT_FINITE] * (rounds.MOST_STOPS - len(stops))
        self._is_plain[slot] = sampling.is_greedy and not has_habits
        if request.has_shared:  # a step enters only the pages that it writes
            pages = list(_padded(request.pages, self._sizes.most_pages, (0,) * len(request.pages)))
            tables = self._run("pages", self._cache.page_tables, slot, pages)
            self._cache = self._cache._replace(page_tables=tables)
        if has_habits:
            vocab = self._habits.bias.shape[1]
            counts, bias = 2 * np.bincount(request.output, minlength=vocab), np.zeros(vocab, np.float32)
            counts[request.tokens[: request.prompt_length]] |= 1
            bias[list(settings.logit_bias)] = list(settings.logit_bias.values())
            is_eos = np.zeros(vocab, bool)
            is_eos[list(settings.eos_ids)] = True
            self._habits = self._run(
                "habits", self._habits, slot, Habits(counts.astype(np.int32), bias, is_eos)
            )

    def _decode(self, work: list[Work], slots: list[Any]) -> tuple[jax.Array, Logits, jax.Array]:
        """For single tokens that all sample. Also returns the likeliest tokens."""
        rows = self._rows(work, slots)
        hidden, self._cache, logits, (result, self._newest) = self._run(
            ("decode", rows.shape[1]), self._model, self._cache, self._newest, rows
        )
        return hidden, logits, result

    def _round(self, work: list[Work], slots: list[Any], steps: int) -> tuple[jax.Array, jax.Array]:
        """So many of `_decode`, each with its `_choose`."""
        rows, size = self._rows(work, slots), self._sizes.page_size
        bucket, pools = rows.shape[1], len(self._sizes.pools)
        pages = [
            [x.request.pages[pool][(x.start + steps - 1) // size] for x in work] for pool in range(pools)
        ]
        plan = rounds.Plan(
            steps=np.full(bucket, steps, np.int32),
            stops=self._stops[:, rows[2]],
            choices=self._choice_rows(work, slots, bucket),
            last_pages=_padded(pages, bucket, (0,) * pools),
            rows=rows,
        )
        name = "round", bucket, bool(self._is_plain[slots].all())
        hidden, self._cache, self._newest, self._habits, results = self._run(
            name, self._model, self._cache, self._newest, self._habits, np.vstack(plan)
        )
        return hidden, results

    def _rows(self, work: list[Work], slots: list[Any]) -> np.ndarray:
        """Of `programs.decode`."""
        sizes, (requests, positions, *_) = self._sizes, zip(*work, strict=True)
        ids = [x.tokens[at] if at < len(x.tokens) else guess for x, at, _, _, _, guess in work]
        pages = [_pages_written(work, pool, sizes.page_size) for pool in range(len(sizes.pools))]
        is_long = [x.is_long for x in requests] if self._has_longrope else []
        bucket = _bucket(sizes.rows, len(work))
        return _padded([ids, positions, slots, *pages, is_long], bucket, (*self._fills, 0))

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
        hidden, self._cache = self._run(
            ("forward", bucket), self._model, self._cache, self._newest, tokens, rows
        )
        return hidden

    def _choose(self, logits: Logits, sampled: list[Work], slots: list[Any]) -> jax.Array:
        rows = self._choice_rows(sampled, slots, bucket := len(logits.raw))
        arguments = logits, self._newest, self._habits, rows
        (result, self._newest), self._habits = self._run(("choose", bucket), *arguments)
        return result

    def _choice_rows(self, sampled: list[Work], slots: list[Any], bucket: int) -> np.ndarray:
        """Of `programs.choose`."""
        guesses = [x.guess for x in sampled] if bucket <= self._sizes.draft_rows else []
        rows = _padded([slots, guesses], bucket, (self._sizes.slots, ON_DEVICE))
        choices = self._choices[:, rows[0]]
        choices[0, : len(sampled)] = [
            x.start + x.size - x.request.prompt_length for x in sampled
        ]  # the index
        return np.concatenate([rows, choices])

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
                Scored(wanted[first : first + _SCORED_ROWS], self._run("score", self._model, hidden, rows))
            )
        return scored

    def _compile(self, add: Callable[..., Any]) -> None:
        """With `Compiled.add`. What the head reads, and each bucket's logits, have one buffer each."""
        sizes, model, pools = self._sizes, self._model, len(self._sizes.pools)
        state, vocab = (model, self._cache, self._newest), {"vocab_size": sizes.vocab_size}
        layout = {"pools": sizes.pools, "budget": sizes.tokens[-1]}
        integers = functools.partial(np.zeros, dtype=np.int32)
        inputs: tuple[Any, ...]
        options: dict[str, Any]
        for size in reversed(sizes.tokens):
            inputs = *state, integers((3 + pools, size)), integers((4, min(size, sizes.slots)))
            options = layout | {"most_chunks": min(sizes.most_chunks, size // 2), "into": {0: "hidden"}}
            hidden, _ = add(("forward", size), programs.forward, *inputs, donated=(1,), **options)
        for size in reversed(sizes.rows):
            choosing = vocab | {"has_drafts": size <= sizes.draft_rows}
            if size <= sizes.round_rows:
                inputs = *state, self._habits, integers((rounds.plan_fields(pools), size))
                options = choosing | {"pools": sizes.pools, "hidden": hidden, "into": {0: "hidden"}}
                for is_plain in (False, True):
                    name = "round", size, is_plain
                    add(name, rounds.run, *inputs, donated=(1, 2, 3), is_plain=is_plain, **options)
            else:
                inputs, options = (*state, integers((4 + pools, size))), {"into": {0: "hidden", 2: size}}
                logits = add(
                    ("decode", size), programs.decode, *inputs, donated=(1, 2), **options | layout | vocab
                )[2]
            if size <= sizes.slots:
                inputs = model, hidden, self._newest, integers((2, size))
                logits, _ = add(("head", size), programs.head, *inputs, donated=(2,), into={0: size}, **vocab)
            if not sizes.slots < size <= sizes.round_rows:
                inputs = logits, self._newest, self._habits, integers((2 + programs.CHOICE_FIELDS, size))
                add(("choose", size), programs.choose, *inputs, donated=(1, 2), **choosing)
        add("score", programs.score, model, hidden, integers((2, _SCORED_ROWS)), **vocab)
        for kind, arrays in (("pages", self._cache.page_tables), ("habits", self._habits)):
            row = jax.tree.map(lambda x: np.zeros(x.shape[1], x.dtype), arrays)
            add(kind, programs.set_rows, arrays, np.int32(0), row, donated=(0,))


def _empty_layers(model: GPT, sizes: Sizes, scales: Any, place: Any) -> Any:
    """Each array is awaited. On a GPU one that does not fit takes 10 s, and may raise only when used."""
    config = model.config
    types = [
        cache_types(model, pool.stored, sizes.page_size, dtype=sizes.cache_dtype) for pool in sizes.pools
    ]
    own = [types[-1 if config.window_of(layer) else 0][layer] for layer in range(config.num_layers)]
    try:
        layers = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=place).block_until_ready(), own)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise InputError(
            f"A cache of {sizes.pools[0].pages * sizes.page_size:,} tokens does not fit in the device's free "
            "memory. Lower cache_tokens, or free what else is there."
        ) from error
    return layers if scales is None else jax.tree.map(ScaledPages, layers, jax.device_put(scales, place))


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
