"""What the engine runs on the device. Each function compiles for a few sizes, and serves all traffic."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxattn.attention.paged import Requests, attend_pages
from jaxattn.inference.cache import KeysAndValues
from jaxattn.inference.loop import NOT_FINITE
from jaxattn.inference.sampling import Sampling, logit_of, penalised, sample
from jaxattn.model.backends import AttentionBackend, Heads
from jaxattn.model.weights import FlatModel

ON_DEVICE = -1
"""In place of a token that the step before is still choosing."""
MOST_LIKELIEST = 20


class Cache(NamedTuple):
    layers: list[KeysAndValues]  # each [pages, page_size, kv_heads, dim]
    page_table: Int[Array, "slots most_pages"]


class Habits(NamedTuple):
    """What a request's penalties and biases need, for each slot and token. Stale in a slot that has none."""

    counts: Int[
        Array | np.ndarray, "slots vocab"
    ]  # twice its count among the new tokens, plus 1 if the prompt has it
    bias: Float[Array | np.ndarray, "slots vocab"]


class Choices(NamedTuple):
    """How each row's token is chosen."""

    sampling: Sampling
    index: Any  # of the token among the request's new ones
    has_habits: Any
    presence_penalty: Any
    frequency_penalty: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedAttention(AttentionBackend):
    """Writes a step's tokens to their pages, and attends to those. The batch is one row of all tokens."""

    pages: Int[Array, "tokens"]
    offsets: Int[Array, "tokens"]
    requests: Requests

    fuses_norms = False

    def present(self, length: int) -> Array:
        return (jnp.arange(length, dtype=jnp.int32) < self.requests.query_lengths.sum())[None]

    def attend(
        self, query: Heads, key: Heads | None, value: Heads | None, cache: KeysAndValues, **options: Any
    ) -> tuple[Heads, KeysAndValues]:
        at = self.pages, self.offsets
        cache = tuple(
            old if new is None else old.at[at].set(new[0], mode="drop", unique_indices=True)
            for old, new in zip(cache, (key, value), strict=False)
        )
        return attend_pages(query[0], cache[0], cache[-1], self.requests, **options)[None], cache


def forward(
    model: FlatModel,
    cache: Cache,
    newest: Int[Array, "slots"],
    tokens: Int[Array, "4 tokens"],
    rows: Int[Array, "3 rows"],
    *,
    most_chunks: int,
    budget: int,
) -> tuple[Float[Array, "budget width"], Cache]:
    """What the head reads, for each token; and the cache with them.

    `tokens` has each one's id, position, page and slot, and `rows` each request's slot, length and new
    tokens. Padding has a page and a slot past the last, and no new tokens.
    """
    gpt, (ids, positions, pages, slots), page_size = model.whole(), tokens, cache.layers[0][0].shape[1]
    ids = jnp.where(ids == ON_DEVICE, newest.at[slots].get(mode="clip"), ids)
    table = cache.page_table.at[slots, positions // page_size].set(pages, mode="drop")
    requests = Requests(table.at[rows[0]].get(mode="clip"), rows[1], rows[2], most_chunks)
    backend = PagedAttention(pages, positions % page_size, requests)
    x, kept = gpt.forward(ids[None], positions[None], backend, cache=cache.layers)
    layers = [layer.cache for layer in kept]
    return jnp.pad(gpt.normalise(x)[0], ((0, budget - len(ids)), (0, 0))), Cache(layers, table)


def choose(
    model: FlatModel,
    hidden: Array,
    newest: Int[Array, "slots"],
    habits: Habits | None,
    rows: Int[Array, "2 rows"],
    choices: Choices | None,
    *,
    vocab_size: int,
) -> tuple[Int[Array, "2 rows"], Array, Habits | None]:
    """Each row's token and the bits of its log-probability, in one array. With no `choices`, the likeliest.

    `rows` has each one's place in `hidden`, and its slot.
    """
    places, slots = rows
    raw = model.whole().logits(hidden[places])
    logits = jnp.where(jnp.arange(raw.shape[1]) < vocab_size, raw, -jnp.inf)
    if choices is None or habits is None:
        token = lax.argmax(logits, 1, jnp.int32)
    else:
        own = jax.tree.map(lambda x: jnp.where(choices.has_habits, x.at[slots].get(mode="clip"), 0), habits)
        counts = (own.counts >> 1).astype(jnp.float32)
        logits = penalised(logits, own.counts > 0, choices.sampling.repetition_penalty) + own.bias
        logits -= counts * choices.frequency_penalty + jnp.minimum(counts, 1) * choices.presence_penalty
        token = sample(logits, choices.sampling, choices.index)
        habits = habits._replace(counts=jnp.asarray(habits.counts).at[slots, token].add(2, mode="drop"))
    logprob = logit_of(token, raw) - jax.nn.logsumexp(raw, axis=1)
    reported = jnp.where(jnp.isfinite(logprob), token, NOT_FINITE)
    result = jnp.stack([reported, lax.bitcast_convert_type(logprob, jnp.int32)])
    return result, newest.at[slots].set(token, mode="drop"), habits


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
