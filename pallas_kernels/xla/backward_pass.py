"""The backward pass: one sweep over the visible tiles, which recomputes each and sums in float32."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels import masking, softmax
from pallas_kernels.contract import Inputs, Masks, Options
from pallas_kernels.xla.tiles import Span, Tiles, from_groups, join_heads


def backward(
    inputs: Inputs,
    masks: Masks,
    options: Options,
    out: jax.Array,
    lse: jax.Array,
    d_out: jax.Array,
    d_lse: jax.Array,
    out_dtype: DTypeLike,
) -> Inputs:
    tiles = Tiles(inputs, masks, options)
    d_out = masking.zero_past(d_out, masks.query_lengths)
    lse, delta = (tiles.split_heads(x)[..., None] for x in softmax.backward_rows(out, lse, d_out, d_lse))
    d_out = tiles.to_groups(d_out)
    boost = 1 / (1 - options.dropout_rate)

    def sweep(rows: Span, sums: Inputs) -> Inputs:
        query, d_rows = rows.read(tiles.query), rows.read(d_out)

        def accumulate(columns: Span, sums: Inputs) -> Inputs:
            key, value = columns.read(tiles.key)[:, :, 0], columns.read(tiles.value)[:, :, 0]
            logits, cap_slope = tiles.scores(rows, columns)
            weights = jnp.exp(logits - rows.read(lse))
            d_weights = tiles.drop(tiles.product("bhgqd,bhkd->bhgqk", d_rows, value), rows, columns)
            d_logits = weights * (d_weights * boost - rows.read(delta))
            d_scores = d_logits if cap_slope is None else d_logits * cap_slope
            d_key = tiles.product("bhgqk,bhgqd->bhkd", d_scores, query)
            d_value = tiles.product("bhgqk,bhgqd->bhkd", tiles.drop(weights, rows, columns), d_rows)
            return Inputs(
                query=sums.query + tiles.product("bhgqk,bhkd->bhgqd", d_scores, key),
                key=columns.add(sums.key, d_key[:, :, None]),
                value=columns.add(sums.value, d_value[:, :, None]),
                bias=None if sums.bias is None else _add_to_bias(sums.bias, d_logits, rows, columns),
            )

        block = tiles.over_visible_keys(rows, accumulate, sums._replace(query=rows.read(sums.query)))
        return block._replace(query=rows.write(sums.query, block.query))

    operands = Inputs(tiles.query, tiles.key, tiles.value, tiles.bias)
    sums = tiles.over_queries(sweep, jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), operands))
    return Inputs(
        query=from_groups(sums.query * options.scale).astype(out_dtype),
        key=from_groups(sums.key * options.scale).astype(out_dtype),
        value=from_groups(sums.value * boost).astype(out_dtype),
        bias=jax.tree.map(lambda total, bias: join_heads(total).astype(bias.dtype), sums.bias, inputs.bias),
    )


def _add_to_bias(total: jax.Array, tile: jax.Array, rows: Span, columns: Span) -> jax.Array:
    """Adds a tile into the bias's gradient, summed over the axes along which the bias is broadcast."""
    tile = tile.sum([axis for axis, size in enumerate(total.shape) if size == 1], keepdims=True)
    # A start on a broadcast axis is clamped to 0.
    start = [jnp.asarray(index, jnp.int32) for index in (0, 0, 0, rows.start, columns.start)]
    return lax.dynamic_update_slice(total, lax.dynamic_slice(total, start, tile.shape) + tile, start)
