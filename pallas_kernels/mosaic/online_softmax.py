"""FlashAttention's online softmax, for the forward and decoding kernels of `hopper` and `turing`.

A `log2_scale` is the positive factor that makes logits in log2 units of the scores. None means that they
are logits already, in natural units, and may be huge.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.softmax import lse_and_remainder
from pallas_kernels.mosaic.fragments import LOG2E, NO_LOGIT, STRIP, TILE, along_rows, strip_sums, zeros


def _row_max(tile: jax.Array, least: jax.Array, factor: float) -> jax.Array:
    return jnp.maximum(tile.max(1) * factor, least)


class OnlineSoftmax(NamedTuple):
    """The default is for a first step outside a loop, which then has no sum to rescale."""

    row_max: Any = NO_LOGIT  # [rows]; in log2 units with a `log2_scale`
    row_sum: Any = None  # [rows, 8] partial sums of the weights, which cross lanes only at the end

    @classmethod
    def empty(cls, rows: int) -> "OnlineSoftmax":
        return cls(
            plgpu.layout_cast(jnp.full(rows, NO_LOGIT, jnp.float32), TILE.reduce(1)), zeros(rows, STRIP)
        )

    def update(
        self,
        scores: jax.Array,
        log2_scale: float | None,
        *,
        lazy: bool = False,
        find_max: Callable[[jax.Array, jax.Array, float], jax.Array] = _row_max,
        prune: Callable[[jax.Array], jax.Array] = lambda weights: weights,
    ) -> tuple["OnlineSoftmax", jax.Array, jax.Array]:
        """The state after these scores, their weights, and the factor that rescales the earlier output.

        A `lazy` maximum stays until a weight would pass 2. So one that dominates its row is still exactly 1.
        """
        row_max = find_max(scores, self.row_max, log2_scale or 1.0)
        if lazy and self.row_sum is not None:
            slack = 1 / LOG2E if log2_scale is None else 1.0
            row_max = jnp.where(row_max - self.row_max > slack, row_max, self.row_max)
        shift = along_rows(row_max, scores.shape[1])
        if log2_scale is None:
            weights, rescale = jnp.exp2((scores - shift) * LOG2E), jnp.exp2((self.row_max - row_max) * LOG2E)
        else:
            weights, rescale = jnp.exp2(scores * log2_scale - shift), jnp.exp2(self.row_max - row_max)
        row_sum = strip_sums(weights := prune(weights))
        if self.row_sum is not None:
            row_sum = self.row_sum * along_rows(rescale, STRIP) + row_sum
        return OnlineSoftmax(row_max, row_sum), weights, rescale

    def finish(
        self, log2_scale: float | None, dropout_rate: float = 0.0
    ) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        """The factor that normalises the output; and lse, without a `log2_scale` with its remainder."""
        row_sum = self.row_sum.sum(1)
        factor = 1 / jnp.where(row_sum == 0, 1.0, row_sum * (1 - dropout_rate))
        if log2_scale is None:
            return factor, lse_and_remainder(self.row_max, jnp.log2(row_sum) * (1 / LOG2E))
        return factor, ((self.row_max + jnp.log2(row_sum)) * (1 / LOG2E),)
