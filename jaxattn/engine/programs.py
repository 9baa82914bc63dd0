"""What the engine runs on the device. Each function compiles for a few sizes, and serves all traffic."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxattn.attention.fp8_cache import round_for_cache
from jaxattn.attention.paged import Requests, attend_pages
from jaxattn.engine.fp8_pages import ScaledPages
from jaxattn.engine.pages import pages_behind
from jaxattn.engine.request import ON_DEVICE
from jaxattn.inference.cache import KeysAndValues
from jaxattn.inference.decoding import FusedStep
from jaxattn.inference.loop import NOT_FINITE
from jaxattn.inference.sampling import Sampling, logit_of, penalised, sample, sampling_settings
from jaxattn.model.backends import AttentionBackend, Heads
from jaxattn.model.gpt import GPT
from jaxattn.model.weights import FlatModel

MOST_LIKELIEST = 20


class Cache(NamedTuple):
    layers: list[KeysAndValues]  # each [pages, page_size, kv_heads, dim], or `ScaledPages`
    page_tables: list[Int[Array, "slots most_pages"]]  # one for each pool

    @property
    def page_size(self) -> int:
        return jax.tree.leaves(self.layers)[0].shape[1]


class Pool(NamedTuple):
    """The pages of the layers with this window, or with none."""

    pages: int
    window: int | None

    @property
    def stored(self) -> int:
        """A window's arrays end in one more page, which stays 0."""
        return self.pages + bool(self.window)


class Habits(NamedTuple):
    """What a request's penalties and biases need, for each slot and token. Stale in a slot that has none."""

    counts: Int[
        Array | np.ndarray, "slots vocab"
    ]  # twice its count among the new tokens, plus 1 if the prompt has it
    bias: Float[Array | np.ndarray, "slots vocab"]
    is_eos: Bool[Array | np.ndarray, "slots vocab"]


class Choices(NamedTuple):
    """How each row's token is chosen."""

    index: Any  # of the token among the request's new ones
    sampling: Sampling
    has_habits: Any
    presence_penalty: Any
    frequency_penalty: Any
    min_new_tokens: Any

    def packed(self) -> Int[np.ndarray, "fields"]:
        """One row's, as the bits of its values. Each array would cost a transfer to the device."""
        pairs = zip(jax.tree.leaves(self), jax.tree.leaves(BLANK_CHOICES), strict=True)
        values = (np.ravel(x).astype(like.dtype) for x, like in pairs)
        return np.concatenate([x.astype(np.int32) if x.dtype == bool else x.view(np.int32) for x in values])

    @staticmethod
    def unpacked(fields: Int[Array, "fields rows"]) -> "Choices":
        blanks, structure = jax.tree.flatten(BLANK_CHOICES)
        parts = zip(lax.split(fields.T, [x.size for x in blanks], axis=1), blanks, strict=True)
        values = [x > 0 if like.dtype == bool else x.view(like.dtype) for x, like in parts]
        return jax.tree.unflatten(structure, values)


_NO_SAMPLING = sampling_settings([np.zeros(0, np.int32)])
BLANK_CHOICES = Choices(np.int32(0), _NO_SAMPLING, np.False_, np.float32(0), np.float32(0), np.int32(0))
CHOICE_FIELDS = len(BLANK_CHOICES.packed())


class Logits(NamedTuple):
    raw: Float[Array, "rows vocab"]
    log_sum: Float[Array, "rows"]


class Chosen(NamedTuple):
    result: Int[Array, "2 rows"]  # each row's token, and the bits of its log-probability
    newest: Int[Array, "slots"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedAttention(AttentionBackend):
    """Writes a step's tokens to their pages, and attends to those. The batch is one row, or one column."""

    pages: list[Int[Array, "tokens"]]
    requests: list[Requests]
    """Both have an entry for each pool. Layers with a window take the last, and the others the first."""
    offsets: Int[Array, "tokens"]
    lasts: Int[Array, "tokens"]

    fuses_norms = False

    def present(self, length: int) -> Array:
        return (jnp.arange(len(self.offsets)) < self.requests[0].query_lengths.sum()).reshape(-1, length)

    def last_positions(self, positions: Array) -> Array:
        return self.lasts.reshape(positions.shape)

    def attend(
        self, query: Heads, key: Heads | None, value: Heads | None, cache: KeysAndValues, **options: Any
    ) -> tuple[Heads, KeysAndValues]:
        pool = 0 if options["local_window_size"] is None else -1

        def written(old: Any, new: Array) -> Any:
            if isinstance(old, ScaledPages):
                codes = round_for_cache(new, old.codes.dtype, old.scales.ravel())
                return old._replace(codes=written(old.codes, codes))
            at = old.at[self.pages[pool], self.offsets]
            return at.set(lax.collapse(new, 0, 2), mode="drop", unique_indices=True)

        pairs = zip(cache, (key, value), strict=False)
        cache = tuple(old if new is None else written(old, new) for old, new in pairs)
        return self.read(query, cache[0], cache[-1], **options), cache

    def attend_shared(self, query: Heads, cache: KeysAndValues, **options: Any) -> Heads:
        if isinstance(cache[0], ScaledPages):  # which suit a query of any dtype
            return self.read(query, cache[0], cache[-1], **options)
        return super().attend_shared(query, cache, **options)

    def places(self, window: int | None) -> tuple[Array, Array]:
        """Where each request has one token, or none."""
        return (self.offsets + 1) * self.requests[0].query_lengths, self.pages[0 if window is None else -1]

    def after(self, steps: Array, page_size: int) -> "PagedAttention":
        """So many steps of one token a row later. The tables must hold their pages already."""
        counts = self.requests[0].query_lengths
        lengths = self.requests[0].lengths + steps * counts
        index, offsets = (f(jnp.maximum(lengths - 1, 0), np.int32(page_size)) for f in (lax.div, lax.rem))
        pages = [
            jnp.where(counts > 0, x.page_table.at[np.arange(len(index)), index].get(mode="clip"), padding)
            for x, padding in zip(self.requests, self.pages, strict=True)
        ]
        requests = [dataclasses.replace(x, lengths=lengths) for x in self.requests]
        return PagedAttention(pages, requests, offsets, self.lasts)

    def row_pages(self, window: int | None) -> tuple[Array, Array]:
        requests = self.requests[0 if window is None else -1]
        return requests.lengths, requests.page_table

    def read(self, query: Heads, keys: Any, values: Any, **options: Any) -> Heads:
        """Attention to pages that already hold the new tokens."""
        requests = self.requests[0 if options["local_window_size"] is None else -1]
        if isinstance(keys, ScaledPages):
            options |= {"key_scale": keys.scales.ravel(), "value_scale": values.scales.ravel()}
            keys, values = keys.codes, values.codes
        out = attend_pages(lax.collapse(query, 0, 2), keys, values, requests, **options)
        return out.reshape(*query.shape[:2], *out.shape[1:])


def forward(
    model: FlatModel,
    cache: Cache,
    newest: Int[Array, "slots"],
    tokens: Int[Array, "3+pools tokens"],
    rows: Int[Array, "4 rows"],
    *,
    pools: tuple[Pool, ...],
    most_chunks: int,
    budget: int,
) -> tuple[Float[Array, "budget width"], Cache]:
    """What the head reads, for each token; and the cache with them.

    `tokens` has each one's id, position, slot and page in each pool. `rows` has each request's slot, length
    and new tokens, and whether it takes LongRoPE's long factors. Padding has a page and a slot past the last,
    and no new tokens.
    """
    gpt = model.whole()
    ids, backend, tables = _prepare(gpt, cache, newest, tokens, rows, pools, most_chunks)
    x, kept = gpt.forward(ids[None], tokens[1][None], backend, cache=cache.layers)
    return to_budget(gpt.normalise(x)[0], budget), Cache([layer.cache for layer in kept], tables)


def decode(
    model: FlatModel,
    cache: Cache,
    newest: Int[Array, "slots"],
    rows: Int[Array, "4+pools rows"],
    *,
    pools: tuple[Pool, ...],
    budget: int,
    vocab_size: int,
) -> tuple[Float[Array, "budget width"], Cache, Logits, Chosen]:
    """`forward` and `head` in one launch, for one token a row. A few rows run on the fused step.

    `rows` is the `tokens` of `forward`, and then whether each takes LongRoPE's long factors.
    """
    _, positions, slots = rows[:3]
    ids, backend, tables = prepare_rows(model.whole(), cache, newest, rows, pools)
    hidden, raw, layers = decode_rows(model, ids, positions, backend, cache.layers)
    return to_budget(hidden, budget), Cache(layers, tables), *likeliest(raw, newest, slots, vocab_size)


def prepare_rows(
    gpt: GPT, cache: Cache, newest: Array, rows: Array, pools: tuple[Pool, ...]
) -> tuple[Array, PagedAttention, list[Array]]:
    """`_prepare` for the `rows` of `decode`."""
    (_, positions, slots), is_long = rows[:3], rows[-1]
    counts = (slots < len(newest)).astype(jnp.int32)
    requests = slots, positions + counts, counts, is_long
    return _prepare(gpt, cache, newest, rows[:-1], requests, pools, most_chunks=0)


def decode_rows(
    model: FlatModel, ids: Array, positions: Array, backend: PagedAttention, layers: list[KeysAndValues]
) -> tuple[Float[Array, "rows width"], Float[Array, "rows vocab"], list[KeysAndValues]]:
    """What the head reads, the logits, and the cache's layers with the new tokens."""
    step = FusedStep(model.whole(), backend, ids)
    x, kept = step.forward(ids[:, None], positions[:, None], backend, cache=layers)
    return *step.hidden_and_logits(x), [layer.cache for layer in kept]


def head(
    model: FlatModel,
    hidden: Array,
    newest: Int[Array, "slots"],
    rows: Int[Array, "2 rows"],
    *,
    vocab_size: int,
) -> tuple[Logits, Chosen]:
    """Each row's logits and its likeliest token. `rows` has each one's place in `hidden`, and its slot."""
    return likeliest(model.whole().logits(hidden[rows[0]]), newest, rows[1], vocab_size)


def choose(
    logits: Logits,
    newest: Int[Array, "slots"],
    habits: Habits,
    rows: Int[Array, "2+fields rows"],
    *,
    vocab_size: int,
    has_drafts: bool,
    later: Array | int = 0,
) -> tuple[Chosen, Habits]:
    """Each row's token under all of its settings.

    `rows` has each one's slot, `Work.guess` and packed `Choices`, as they were `later` tokens ago.
    """
    (slots, guesses), choices = rows[:2], Choices.unpacked(rows[2:])
    choices = choices._replace(index=choices.index + later)
    own = jax.tree.map(
        lambda x: jnp.where(choices.has_habits, x.at[slots].get(mode="clip"), x.dtype.type(0)), habits
    )
    if has_drafts:  # a row's penalties count the drafts that it `follows`, its own included
        follows = jnp.tril((slots[:, None] == slots) & (guesses != ON_DEVICE))
        own = own._replace(
            counts=own.counts.at[jnp.arange(len(slots))[:, None], guesses].add(2 * follows.astype(jnp.int32))
        )
    counts, scores = (own.counts >> 1).astype(jnp.float32), _known(logits.raw, vocab_size)
    scores = penalised(scores, own.counts > 0, choices.sampling.repetition_penalty) + own.bias
    scores -= counts * choices.frequency_penalty + jnp.minimum(counts, 1) * choices.presence_penalty
    scores = jnp.where(own.is_eos & (choices.index < choices.min_new_tokens), -jnp.inf, scores)
    token = sample(scores, choices.sampling, choices.index)
    chosen = _chosen(token, logits, newest, slots)
    is_kept = chosen.result[0] != NOT_FINITE
    if has_drafts:
        is_kept &= ~(follows & (guesses != jnp.roll(chosen.result[0], 1))).any(1)
    counts = jnp.asarray(habits.counts).at[slots, token].add(2 * is_kept.astype(jnp.int32), mode="drop")
    return chosen, habits._replace(counts=counts)


def score(
    model: FlatModel, hidden: Array, rows: Int[Array, "2 rows"], *, vocab_size: int
) -> tuple[Array, ...]:
    """The log-probability of each row's target, and its likeliest tokens with theirs.

    `rows` has each one's place in `hidden`, and its target.
    """
    logprobs = jax.nn.log_softmax(model.whole().logits(hidden[rows[0]]))
    values, tokens = lax.top_k(logprobs[:, :vocab_size], min(MOST_LIKELIEST, vocab_size))
    return logit_of(rows[1], logprobs), tokens, values


def set_rows[T](arrays: T, slot: Array, rows: T) -> T:
    return jax.tree.map(lambda array, row: array.at[slot].set(row), arrays, rows)


def _prepare(
    gpt: GPT, cache: Cache, newest: Array, tokens: Array, rows: Any, pools: tuple[Pool, ...], most_chunks: int
) -> tuple[Array, PagedAttention, list[Array]]:
    """The tokens' ids, their backend, and the page tables with their pages."""
    (ids, positions, slots, *pages), page_size = tokens, cache.page_size
    ids = jnp.where(ids == ON_DEVICE, newest.at[slots].get(mode="clip"), ids)
    row_slots, lengths, counts, is_long = rows
    tables, requests = [], []
    for pool, table, written in zip(pools, cache.page_tables, pages, strict=True):
        tables.append(table.at[slots, positions // page_size].set(written, mode="drop"))
        own = tables[-1].at[row_slots].get(mode="clip")
        if pool.window:  # kernels read a little behind it, where a page may now hold another request's NaN
            behind = pages_behind(lengths - counts, pool.window, page_size)
            own = jnp.where(jnp.arange(own.shape[1], dtype=jnp.int32) < behind[:, None], pool.pages, own)
        requests.append(Requests(own, lengths, counts, most_chunks))
    lasts = jnp.zeros_like(newest).at[row_slots].set(is_long * (gpt.config.rope_switch or 0), mode="drop")
    backend = PagedAttention(pages, requests, positions % page_size, lasts.at[slots].get(mode="clip"))
    return ids, backend, tables


def to_budget(hidden: Array, budget: int) -> Array:
    """To one shape, so that its readers compile once."""
    return jnp.pad(hidden, ((0, budget - len(hidden)), (0, 0)))


def _known(raw: Array, vocab_size: int) -> Array:
    return jnp.where(jnp.arange(raw.shape[1]) < vocab_size, raw, -jnp.inf)


def likeliest(raw: Array, newest: Array, slots: Array, vocab_size: int) -> tuple[Logits, Chosen]:
    logits = Logits(raw, jax.nn.logsumexp(raw, axis=1))
    return logits, _chosen(lax.argmax(_known(raw, vocab_size), 1, jnp.int32), logits, newest, slots)


def _chosen(token: Array, logits: Logits, newest: Array, slots: Array) -> Chosen:
    logprob = logit_of(token, logits.raw) - logits.log_sum
    reported = jnp.where(jnp.isfinite(logprob), token, NOT_FINITE)
    result = jnp.stack([reported, lax.bitcast_convert_type(logprob, jnp.int32)])
    return Chosen(result, newest.at[slots].set(token, mode="drop"))
