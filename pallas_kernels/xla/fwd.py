"""The forward pass: for each block of queries, an online softmax over its visible blocks of keys."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.common.contract import Inputs, Masks, Options, Outputs, adds_to_logits
from pallas_kernels.common.softmax import lse_and_remainder, out_and_remainder
from pallas_kernels.xla.tiles import Span, Tiles, from_groups, join_heads


class OnlineSoftmax(NamedTuple):
    values: jax.Array  # weighted
    row_max: jax.Array
    row_sum: jax.Array

    @classmethod
    def empty(cls, out: jax.Array) -> "OnlineSoftmax":
        zeros = jnp.zeros_like(out, jnp.float32)  # sharded alike
        return cls(zeros, zeros[..., 0] - jnp.inf, zeros[..., 0])

    def update(self, logits: jax.Array, times_values: Callable[[jax.Array], jax.Array]) -> "OnlineSoftmax":
        row_max = jnp.maximum(self.row_max, logits.max(-1))
        shift = jnp.where(row_max == -jnp.inf, 0.0, row_max)
        weights, rescale = jnp.exp(logits - shift[..., None]), jnp.exp(self.row_max - shift)
        values = self.values * rescale[..., None] + times_values(weights)
        return OnlineSoftmax(values, row_max, self.row_sum * rescale + weights.sum(-1))

    def out(self, dropout_rate: float = 0.0) -> jax.Array:
        return self.values / jnp.where(self.row_sum == 0, 1.0, self.row_sum * (1 - dropout_rate))[..., None]


def forward(
    inputs: Inputs, masks: Masks, options: Options, out_dtype: DTypeLike, with_remainder: bool
) -> Outputs:
    tiles = Tiles(inputs, masks, options)

    def attend(rows: Span, result: Outputs) -> Outputs:
        def accumulate(columns: Span, softmax: OnlineSoftmax) -> OnlineSoftmax:
            value = columns.read(tiles.value)[:, :, 0]
            return softmax.update(
                tiles.scores(rows, columns).logits,
                lambda weights: tiles.product("bhgqk,bhkd->bhgqd", tiles.drop(weights, rows, columns), value),
            )

        softmax = tiles.over_visible_keys(rows, accumulate, OnlineSoftmax.empty(rows.read(result.out)))
        out, remainder = out_and_remainder(softmax.out(options.dropout_rate), out_dtype)
        lse, lse_remainder = lse_and_remainder(softmax.row_max, jnp.log(softmax.row_sum))
        block = out, lse, remainder, lse_remainder
        return Outputs._make(x if x is None else rows.write(x, y) for x, y in zip(result, block, strict=True))

    lse = jnp.zeros_like(tiles.query[..., 0], jnp.float32)  # sharded as the query is
    out = jnp.broadcast_to(lse[..., None].astype(out_dtype), (*lse.shape, inputs.value.shape[3]))
    empty = Outputs(
        out, lse, out if with_remainder else None, lse if adds_to_logits(inputs, options) else None
    )
    return jax.tree.map(
        lambda x: (from_groups if x.ndim == 5 else join_heads)(x), tiles.over_queries(attend, empty)
    )
