"""A bias's gradient, summed over its broadcast axes in registers and in a fixed order.

A program owns a block of the bias. A step is one of the visible blocks of scores that it was added to:

    S = Q K',  dP = dO V',  sum += P (dP - delta)
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pallas_kernels.common.block_map import BlockMap
from pallas_kernels.common.contract import Inputs, Masks, Options
from pallas_kernels.triton.launch import Launch
from pallas_kernels.triton.memory import at_head
from pallas_kernels.triton.operands import (
    head_of,
    load_keys,
    load_queries,
    per_query_pointers,
)
from pallas_kernels.triton.params import Counts, Params
from pallas_kernels.triton.products import row_products
from pallas_kernels.triton.scores import d_logits_of, positions, weights_of
from pallas_kernels.triton.tile_scheduler import listed_visits, read_visits, visible_blocks, visit


def bwd_dbias(
    bias: jax.Array, inputs: Inputs, masks: Masks, options: Options, operands: dict[str, Any]
) -> jax.Array:
    call = Params.of("bwd_dbias", inputs, masks, options)
    # A bias that is no matrix has few blocks. It gets a float32 sum for each head, and XLA adds those up.
    is_matrix = min(bias.shape[2:]) > 1
    shape = bias.shape if is_matrix else (call.batch, call.heads, *bias.shape[2:])
    counts = call.batch, call.heads, call.query_tiles, call.key_tiles
    owned = tuple(count if size > 1 else 1 for count, size in zip(counts, shape, strict=True))
    summed = tuple(count // own for count, own in zip(counts, owned, strict=True))

    def by_owner(x: jax.Array) -> jax.Array:
        """[owned batch or 1, owned heads or 1, owned blocks, steps]."""
        outer = [min(size, own) for size, own in zip(x.shape[:2], owned, strict=False)] + list(owned[2:])
        x = jnp.broadcast_to(x, [own * steps for own, steps in zip(outer, summed, strict=True)])
        x = x.transpose(sorted(range(4), key=lambda axis: summed[axis] > 1))
        return x.reshape(*outer[:2], -1, math.prod(summed))

    visits = listed_visits(BlockMap(*map(by_owner, visible_blocks(masks, options, call))))
    call = dataclasses.replace(call, listed=True, owned=Counts(*owned), summed=Counts(*summed))
    result = {"d_bias": jax.ShapeDtypeStruct(shape, bias.dtype if is_matrix else jnp.float32)}
    launch = Launch(attention_bwd_dbias, call, options.hardware, math.prod(owned), result)
    broadcast = [axis for axis, size in enumerate(bias.shape) if size < shape[axis]]
    d_bias = launch(operands | {"visits": visits})["d_bias"]
    return d_bias.sum(broadcast, keepdims=True).astype(bias.dtype) if broadcast else d_bias.astype(bias.dtype)


@triton.jit
def unravel(index: tensor, counts: constexpr) -> tuple[tensor, tensor, tensor, tensor]:
    """Batch row, head, tile of queries and tile of keys."""
    head = index // (counts.queries * counts.keys)
    return (
        head // counts.heads,
        head % counts.heads,
        index // counts.keys % counts.queries,
        index % counts.keys,
    )


@triton.jit
def attention_bwd_dbias(
    query: tensor,
    key: tensor,
    value: tensor,
    d_out: tensor,
    lse: tensor,
    delta: tensor,
    visits: tensor,
    band: tensor,
    bias: tensor,
    mask: tensor,
    query_segments: tensor,
    key_segments: tensor,
    query_words: tensor,
    key_words: tensor,
    mod_queries: tensor,
    mod_keys: tensor,
    mod_tables: tensor,
    lse_remainder: tensor,
    d_bias: tensor,
    call: constexpr,
) -> None:
    owned: constexpr = call.owned
    summed: constexpr = call.summed
    own_batch, own_head, own_row, own_column = unravel(tl.program_id(0), owned)
    first_batch = own_batch * summed.batch
    steps = read_visits(visits, first_batch, own_head, own_row * owned.keys + own_column, call)
    arrays = band, bias, mask, query_segments, key_segments, query_words, key_words
    arrays += mod_queries, mod_keys, mod_tables, lse_remainder  # type: ignore[assignment]

    total = tl.full((call.tiles.queries, call.tiles.keys), 0, tl.float32)
    for step in tl.range(steps.first, steps.end):
        index, masked = visit(steps, step, call)
        batch, number, row, column = unravel(index, summed)
        head = head_of(arrays, first_batch + batch, own_head + number, call)
        first_query, first_key = (own_row + row) * call.tiles.queries, (own_column + column) * call.tiles.keys
        block = positions(first_query, first_key, call)
        q = load_queries(query, call.layouts.query, head, first_query, call)
        do = load_queries(d_out, call.layouts.d_out, head, first_query, call)
        k = load_keys(key, call.layouts.key, head, first_key, call)
        v = load_keys(value, call.layouts.value, head, first_key, call)
        own_lse = tl.load(per_query_pointers(lse, call.layouts.lse, head, first_query, call))
        own_delta = tl.load(per_query_pointers(delta, call.layouts.delta, head, first_query, call))

        scores, d_weights = row_products(q, k, None, call), row_products(do, v, None, call)
        weights = weights_of(scores, own_lse, masked, head, block, call)[0]
        total += d_logits_of(weights, d_weights, own_delta, head, block, call)

    layout: constexpr = call.layouts.d_bias
    if layout.rows == 1:
        total = tl.sum(total, 0)[None, :]
    if layout.columns == 1:
        total = tl.sum(total, 1)[:, None]
    rows = own_row * call.tiles.queries + tl.arange(0, total.shape[0])[:, None]
    columns = own_column * call.tiles.keys + tl.arange(0, total.shape[1])[None, :]
    pointers = at_head(d_bias, layout, own_batch, own_head) + (rows * layout.row + columns)
    tl.store(pointers, total, (rows < layout.rows) & (columns < layout.columns))
