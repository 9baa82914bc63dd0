"""Decoding in `jax.numpy`: an online softmax over blocks of the cache, with a run-time bound.

The loop runs as long as the row with the most visible keys needs, and touches no other part of the cache.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from pallas_kernels.common import masking
from pallas_kernels.common.contract import Options, cache_slots
from pallas_kernels.common.varying import vary_like
from pallas_kernels.xla.fwd import OnlineSoftmax
from pallas_kernels.xla.products import product

CPU_BLOCK = 128
BLOCK = 1024  # each step of a loop costs a GPU several launches and a trip to the host


def decode(
    query: jax.Array,
    key_cache: jax.Array,
    value_cache: jax.Array,
    lengths: jax.Array,
    options: Options,
    page_table: jax.Array | None = None,
    sinks: jax.Array | None = None,
    scales: jax.Array | None = None,
) -> jax.Array:
    def of_rows(query: jax.Array, lengths: jax.Array, table: jax.Array | None) -> jax.Array:
        return _of_rows(query, key_cache, value_cache, lengths, options, table, sinks, scales)

    if page_table is None or options.hardware.platform != "cpu":
        return of_rows(query, lengths, page_table)
    # Paged rows are many, and most are often empty. A CPU loses nothing by giving each its own loop.
    rows = query[:, None], lengths[:, None], page_table[:, None]
    return lax.map(lambda row: of_rows(*row)[0], rows)


def _of_rows(
    query: jax.Array,
    key_cache: jax.Array,
    value_cache: jax.Array,
    lengths: jax.Array,
    options: Options,
    page_table: jax.Array | None,
    sinks: jax.Array | None,
    scales: jax.Array | None,
) -> jax.Array:
    batch, queries, heads, dim = query.shape
    slots, kv_heads = cache_slots(key_cache, page_table), key_cache.shape[2]
    on_cpu = options.hardware.platform == "cpu"
    block = min(CPU_BLOCK if on_cpu else BLOCK, masking.decoding_reach(options, queries, slots))
    lengths = jnp.clip(lengths, 0, slots)
    band = masking.decoding_band(lengths, options, queries, slots)
    band = masking.Band(*(jnp.asarray(field, jnp.int32).reshape(-1, 1, 1) for field in band))
    first_key = jnp.maximum(band.lowest, 0)  # [batch, 1, 1] with a window, else [1, 1, 1]
    grouped = query.reshape(batch, queries, kv_heads, heads // kv_heads, dim)
    scale = options.scale if scales is None else options.scale * scales[0].reshape(1, -1, 1, 1, 1)

    def accumulate(index: jax.Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
        first_new = first_key + index * block
        start = jnp.minimum(first_new, slots - block)  # the last block moves back to fit
        caches = key_cache, value_cache
        if on_cpu and scales is not None:  # or XLA widens all pages, before the loop
            caches, start = lax.optimization_barrier((caches, start))
        key, value = (_read(cache, page_table, start.ravel(), block) for cache in caches)
        if not on_cpu:  # or XLA lays the whole cache out as the products want it, before the loop
            key, value = with_layout_constraint((key, value), Layout(major_to_minor=(0, 1, 2, 3)))
        key, value = key.astype(query.dtype), value.astype(query.dtype)
        column = start + jnp.arange(block, dtype=jnp.int32)
        visible = band.visible(jnp.arange(queries, dtype=jnp.int32)[:, None], column) & (column >= first_new)
        logits = product("bqhgd,bkhd->bhgqk", grouped, key, query.dtype, options) * scale
        if options.soft_cap is not None:
            logits = options.soft_cap * jnp.tanh(logits / options.soft_cap)
        logits = jnp.where(visible[:, None, None], logits, -jnp.inf)
        value = jnp.where(visible.any(1)[:, :, None, None], value, 0)  # a weight of 0 would not stop a NaN
        return softmax.update(logits, lambda x: product("bhgqk,bkhd->bhgqd", x, value, query.dtype, options))

    empty = OnlineSoftmax.empty(grouped.transpose(0, 2, 3, 1, 4))
    if sinks is not None:
        logits = jnp.broadcast_to(sinks.reshape(1, kv_heads, -1, 1, 1), (*empty.row_max.shape, 1))
        empty = empty.update(logits, lambda _: empty.values)
    empty = vary_like(empty, (key_cache, value_cache, lengths))
    steps = (jnp.max(lengths - first_key.ravel()) + block - 1) // block
    out = lax.fori_loop(jnp.int32(0), steps, accumulate, empty).out()
    if scales is not None:
        out *= scales[1].reshape(1, -1, 1, 1, 1)
    return out.astype(query.dtype).transpose(0, 3, 1, 2, 4).reshape(query.shape)


def _read(cache: jax.Array, page_table: jax.Array | None, starts: jax.Array, size: int) -> jax.Array:
    """`size` slots of each row, from one start for all or from one for each."""
    if page_table is not None:
        page, offset = divmod(starts[:, None] + jnp.arange(size, dtype=jnp.int32), cache.shape[1])
        return cache.at[jnp.take_along_axis(page_table, page, axis=1), offset].get(mode="clip")
    if len(starts) == 1:
        return lax.dynamic_slice_in_dim(cache, starts[0], size, axis=1)
    return jax.vmap(lambda row, start: lax.dynamic_slice_in_dim(row, start, size))(cache, starts)
