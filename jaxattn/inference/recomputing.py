"""Under LongRoPE, computes a row's cache again at the new token with which it passes the original context."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from jaxattn.inference.cache import KVCache
from jaxattn.inference.checks import Ids
from jaxattn.inference.prefilling import prefill_rows
from jaxattn.model.weights import FlatModel


def crossings(switch: int | None, prompts: Sequence[Ids], count: int) -> dict[int, list[int]]:
    """The rows that cross, by the number of their first new token that takes the long factors."""
    rows: dict[int, list[int]] = {}
    for row, prompt in enumerate(prompts):
        if switch and 0 < (number := switch + 1 - len(prompt)) < count:
            rows.setdefault(number, []).append(row)
    return rows


def recompute_row(model: FlatModel, cache: KVCache, row: int, tokens: Ids) -> KVCache:
    """The cache with all but the last of `tokens` in that row. It runs alone, since rows cross one by one."""
    held = tokens[:-1]
    own = KVCache.empty(model.whole(), batch=1, size=len(held))
    _, own = prefill_rows(model, [held], own, np.zeros(1, np.int32), to_come=1)
    return _with_row(cache, jax.tree.leaves(own), np.int32(row))


@functools.partial(jax.jit, donate_argnums=0)
def _with_row(cache: KVCache, own: list[jax.Array], row: jax.Array) -> KVCache:
    pairs = zip(jax.tree.leaves(cache), own, strict=True)
    arrays = [lax.dynamic_update_slice_in_dim(array, new, row, 0) for array, new in pairs]
    return jax.tree.unflatten(jax.tree.structure(cache), arrays)
