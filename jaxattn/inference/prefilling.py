"""Chunked prefill: prompts go into the cache in chunks of a few fixed widths, so few programs compile."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxattn.inference.cache import CachedAttention, KVCache, lengthened, power_of_two, run_cached
from jaxattn.inference.checks import Ids
from jaxattn.model.gpt import GPT
from jaxattn.model.layers import Residual
from jaxattn.model.weights import FlatModel

type Logits = Float[Array, "batch vocab"]

NARROWEST, WIDEST = 64, 2048
_TOKENS_A_CHUNK = 2**15  # of all rows together, which bounds the activations' memory


def prefill_rows(
    model: FlatModel, rows: Sequence[Ids], cache: KVCache, held: Ids, to_come: int = 0
) -> tuple[Logits, KVCache]:
    """Append `rows`, which are known to fit, to a cache whose lengths are `held`.

    LongRoPE counts `to_come` more tokens in each.
    """
    counts = np.array([len(row) for row in rows], np.int32)
    longest, slots = int(counts.max()), cache.keys[0].shape[1]
    widest = min(WIDEST, power_of_two(_TOKENS_A_CHUNK // len(rows) + 1) // 2)
    width = min(max(NARROWEST, min(power_of_two(longest), widest)), slots)
    logits, ends = None, None if cache.is_long is None else held + counts + to_come
    for start in range(0, longest, width):
        tokens = np.zeros((len(rows), width), np.int32)
        taken = np.clip(counts - start, 0, width)
        for padded, row, count in zip(tokens, rows, taken, strict=True):
            padded[:count] = row[start : start + count]
        held = held + taken
        span = min(max(width, power_of_two(int(held[taken > 0].max()))), slots)
        latest, cache = _run_chunk(model, tokens, taken, cache, span, ends)
        logits = latest if logits is None else _newer_logits(logits, latest, taken)
    assert logits is not None
    return logits, cache


@functools.partial(jax.jit, static_argnums=4, donate_argnums=3)
def _run_chunk(
    model: FlatModel, tokens: Array, counts: Array, cache: KVCache, span: int, ends: Array | None = None
) -> tuple[Logits, KVCache]:
    return append_chunk(model.whole(), tokens, counts, cache, span, ends)


@jax.jit
def _newer_logits(earlier: Logits, latest: Logits, counts: Array) -> Logits:
    return jnp.where(counts[:, None] > 0, latest, earlier)


def append_chunk(
    model: GPT,
    tokens: Int[Array, "batch width"],
    counts: Int[Array, "batch"],
    cache: KVCache,
    span: int,
    ends: Int[Array, "batch"] | None = None,
) -> tuple[Logits, KVCache]:
    """Append each row's first `counts` tokens, and return the logits after the last of them.

    Attention reads the first `span` slots alone, so its cost does not follow the cache's size. A row that
    does not fit writes nothing and gives NaN. `ends` is as in `lengthened`.
    """
    after, fits = lengthened(model, cache, counts, ends)
    counts = jnp.where(fits, counts, 0)
    steps = jnp.arange(tokens.shape[1], dtype=jnp.int32)
    is_token = steps < counts[:, None]
    tokens, positions = jnp.where(is_token, tokens, 0), jnp.where(is_token, cache.lengths[:, None] + steps, 0)
    lasts = None if ends is None else ends - 1
    backend = CachedAttention(jnp.where(counts > 0, after["lengths"], 0), counts, span, lasts)
    x, cache = run_cached(model.forward, tokens, positions, cache, backend)
    last = jnp.take_along_axis(x.added(), jnp.maximum(counts - 1, 0)[:, None, None], axis=1)
    logits = model.logits(model.normalise(Residual(last)))[:, 0]
    return jnp.where(counts[:, None] > 0, logits, jnp.nan), dataclasses.replace(cache, **after)
