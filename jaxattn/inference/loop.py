"""The decode loop. It runs on the device, and comes back to the host only between rounds of tokens."""

import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxattn.inference.cache import KVCache
from jaxattn.inference.checks import Ids
from jaxattn.inference.decoding import decode_token
from jaxattn.inference.sampling import Sampling, logit_of, penalised, sample
from jaxattn.model.weights import FlatModel

# What a round reports in place of a token.
STOPPED = -1  # the row ended earlier
NOT_FINITE = -2  # its logits held NaN or infinity

ROUND = 256
"""The most tokens of one call, and so the size of its output. Ctrl-C acts between calls."""

STREAM_SECONDS = 0.01
"""Of a round whose tokens are awaited. A call costs the host more than a small model's token costs a GPU."""

# XLA's default kinds and WHILE: the whole loop is one CUDA graph, and the host never reads its condition.
COMPILER_OPTIONS = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
    ),
    "xla_gpu_graph_min_graph_size": 1,  # a loop counts as one operation, and XLA wants five
}


class Rules(NamedTuple):
    """How tokens are chosen, and when a row ends."""

    sampling: Sampling
    is_eos: Any  # bool [vocab], so that the number of EOS ids is no shape
    is_padding: Any  # bool [vocab]: the ids that are never chosen
    min_new_tokens: Any  # no EOS is chosen before a row has so many
    seen: Any  # bool [batch, vocab]: each row's tokens so far, kept up to date under a repetition penalty


class Rows(NamedTuple):
    token: Int[Array, "batch"]  # the newest, which the model has yet to read
    active: Bool[Array, "batch"]


class _Round(NamedTuple):
    number: Array  # of the next new token
    tokens: Int[Array, "round batch"]
    rows: Rows
    cache: KVCache
    logits: Float[Array, "batch vocab"]  # of the latest step


def _report(token: Array, logits: Array, active: Array, rules: Rules) -> tuple[Array, Rows]:
    """Each row's token, or STOPPED or NOT_FINITE in its place, and which rows stay active."""
    is_finite = jnp.isfinite(logit_of(token, logits))
    is_eos = rules.is_eos.at[token].get(mode="promise_in_bounds")
    reported = jnp.where(active, jnp.where(is_finite, token, NOT_FINITE), STOPPED)
    return reported, Rows(token, active & is_finite & ~is_eos)


def _choose(logits: Float[Array, "batch vocab"], rules: Rules, index: Array) -> tuple[Array, Rules]:
    """Each row's new token number `index` under all the rules, and the rules for the next one."""
    is_barred = rules.is_padding | (rules.is_eos & (index < rules.min_new_tokens))
    logits = penalised(logits, rules.seen, rules.sampling.repetition_penalty)
    token = sample(jnp.where(is_barred, -jnp.inf, logits), rules.sampling, index)
    is_token = token[:, None] == jnp.arange(logits.shape[1], dtype=token.dtype)
    return token, rules._replace(seen=rules.seen | is_token)


@jax.jit
def _first_token(logits: Float[Array, "batch vocab"], rules: Rules) -> tuple[Array, Rows, Rules]:
    """Also returns the rules, which then lie on the model's devices for every round."""
    token, rules = _choose(logits, rules, jnp.int32(0))
    reported, rows = _report(token, logits, jnp.ones(len(logits), bool), rules)
    return reported[None], rows, rules


@functools.partial(jax.jit, donate_argnums=(1, 2), compiler_options=COMPILER_OPTIONS)
def run_round(
    model: FlatModel, rows: Rows, cache: KVCache, rules: Rules, first: Array, end: Array
) -> tuple[Int[Array, "round batch"], Rows, Bool[Array, "batch vocab"], KVCache]:
    """Make the new tokens numbered from `first` to before `end`, unless all rows end sooner.

    A branch inside a CUDA graph is slow, so the inner loop has none: it takes the likeliest token. Greedy
    decoding stays in it until that is a padding id. Sampling and penalties leave it after each step. The
    outer loop then chooses the last token again, under all the rules.
    """
    gpt, batch = model.whole(), len(rows.token)

    def goes_on(state: _Round, stop: Array) -> Array:
        return (state.number < stop) & state.rows.active.any()

    def took_padding(rows: Rows) -> Array:
        return (rows.active & rules.is_padding.at[rows.token].get(mode="promise_in_bounds")).any()

    def record(state: _Round, token: Array, active: Array) -> _Round:
        reported, rows = _report(token, state.logits, active, rules)
        tokens = lax.dynamic_update_index_in_dim(state.tokens, reported, state.number - 1 - first, 0)
        return state._replace(tokens=tokens, rows=rows)

    def step(state: _Round) -> _Round:
        token, active = state.rows
        logits, cache = decode_token(gpt, token, state.cache, active)
        cache = dataclasses.replace(cache, lengths=cache.lengths + active.astype(jnp.int32))
        state = state._replace(number=state.number + 1, cache=cache, logits=logits)
        return record(state, lax.argmax(logits, 1, jnp.int32), active)

    def steps_and_draw(carry: tuple[_Round, Array]) -> tuple[_Round, Array]:
        state, seen = carry
        is_plain = rules.sampling.is_greedy & (rules.sampling.repetition_penalty == 1)
        stop = jnp.where(is_plain & (state.number >= rules.min_new_tokens), end, state.number + 1)
        state = lax.while_loop(lambda state: goes_on(state, stop) & ~took_padding(state.rows), step, state)
        was_active = state.tokens[state.number - 1 - first] != STOPPED
        token, following = _choose(state.logits, rules._replace(seen=seen), state.number - 1)
        return record(state, token, was_active), following.seen

    blank = jnp.full((ROUND, batch), STOPPED, jnp.int32)
    logits = jnp.zeros((batch, gpt.config.vocab_size), jnp.float32)
    start = _Round(first, blank, rows, cache, logits), rules.seen
    state, seen = lax.while_loop(lambda carry: goes_on(carry[0], end), steps_and_draw, start)
    return state.tokens, state.rows, seen, state.cache


def rounds(
    model: FlatModel,
    logits: Array,
    cache: KVCache,
    rules: Rules,
    count: int,
    is_streamed: bool,
    pauses: Collection[int],
    renew: Callable[[int, KVCache], KVCache],
) -> Iterator[Ids]:
    """Yield `count` new tokens as [steps, batch] arrays, with negative values where there is no token.

    Before a token whose number is in `pauses`, all earlier ones are yielded, and `renew` replaces the cache.
    """
    pending, rows, rules = _first_token(logits, rules)
    first, steps, size, clock = 1, 1, 1 if is_streamed else ROUND, time.perf_counter()
    while first < count:
        end = min(first + size, count, *(pause for pause in pauses if pause > first))
        if first in pauses:
            yield np.asarray(pending)[:steps]
            cache = renew(first, cache)
        # The device starts the next round before the host waits for this one.
        following, rows, seen, cache = run_round(model, rows, cache, rules, np.int32(first), np.int32(end))
        following.copy_to_host_async()
        rules = rules._replace(seen=seen)
        if first not in pauses:
            yield np.asarray(pending)[:steps]
        if is_streamed:  # the reader's time counts too, so the device stays close to a slow one
            before, clock = clock, time.perf_counter()
            size = min(1 + int(steps * STREAM_SECONDS / (clock - before + 1e-9)), 2 * size, ROUND)
        pending, steps, first = following, end - first, end
    yield np.asarray(pending)[:steps]
