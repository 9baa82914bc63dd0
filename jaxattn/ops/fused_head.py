"""The cross-entropy on Hopper: the head's product writes the softmax's numerators, and no pass follows.

Each row's denominator scales the narrow side of the gradients' products instead.
"""

import functools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from pallas_kernels.common.contract import Hardware
from pallas_kernels.matmul.hopper import TILE

_HIGHEST_FLOOR = 256.0  # above it, most rows would overflow float16 and need a second pass
_IGNORED = 1e30  # a shift that leaves nothing


class FusedHead(NamedTuple):
    """What all chunks of rows share."""

    hardware: Hardware
    matrix: jax.Array
    vocab: int
    factor: jax.Array
    floor: jax.Array
    """Of the denominators. It follows the loss scale, which is what keeps small probabilities in float16."""
    unit: jax.Array | None
    """In float16, what the head's gradient is counted in. Divided by a denominator, a row might underflow."""
    mean: jax.Array | None
    """In float16, of the tokens' rows. It gives a bound on a denominator that spares most rows the pass."""

    @classmethod
    def of(
        cls, hardware: Hardware, hidden: jax.Array, head: jax.Array, targets: jax.Array, factor: jax.Array
    ) -> Self:
        # As `mode="edge"`, which XLA runs at less than half the speed.
        matrix = jnp.pad(head, ((0, -len(head) % TILE), (0, 0)))
        is_token = jnp.arange(len(matrix))[:, None] < len(head)
        matrix = jnp.where(is_token, matrix, head[-1:]).astype(hidden.dtype)
        floor, unit, mean = jnp.clip(jnp.abs(factor), 1, _HIGHEST_FLOOR), None, None
        if hidden.dtype == jnp.float16:
            largest = jnp.abs(hidden).max(where=targets[:, None] >= 0, initial=2.0**-14)
            largest = largest.astype(jnp.float32) * jnp.abs(factor) / floor
            unit = jnp.maximum(largest * 2.0**-15, jnp.finfo(jnp.float32).tiny)
            mean = matrix[: len(head)].mean(0, jnp.float32)
        return cls(hardware, matrix, len(head), factor, floor, unit, mean)

    def __call__(self, hidden: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Each row's loss, and the gradients of `hidden` and, in `unit`s, of the matrix."""
        losses, d_logits, scales = self._numerators(hidden, targets)
        wide = hidden.dtype if self.unit is None else jnp.float32  # the unscaled sums overflow float16
        d_hidden = jnp.matmul(d_logits, self.matrix, preferred_element_type=wide).astype(jnp.float32) * scales
        scaled = hidden.astype(jnp.float32) * (scales if self.unit is None else scales / self.unit)
        d_head = jnp.matmul(d_logits.T, scaled.astype(hidden.dtype), preferred_element_type=jnp.float32)
        return losses, d_hidden.astype(hidden.dtype), d_head

    def _numerators(self, hidden: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Each row's loss, the logits' gradient but for a scale on each row, and those scales."""
        from pallas_kernels.matmul.hopper.head import exponentials  # not every platform has Mosaic GPU

        column, counted = jnp.clip(targets, 0, self.vocab - 1).astype(jnp.int32), targets >= 0
        least = chosen = _log2_numerators(hidden, self.matrix[column])
        if self.mean is not None:  # by Jensen's inequality
            least = jnp.maximum(chosen, _log2_numerators(hidden, self.mean[None]) + math.log2(self.vocab))
        kernel = sequential_vmap(functools.partial(exponentials, vocab=self.vocab, hardware=self.hardware))
        shifts = jnp.where(counted, least - jnp.log2(self.floor), _IGNORED)
        powers, others, shifts = kernel(hidden, self.matrix, column, shifts)
        places = powers.at[jnp.arange(len(hidden), dtype=jnp.int32), column]
        d_logits = places.set(-others.astype(powers.dtype), unique_indices=True, mode="promise_in_bounds")
        losses = jax.nn.softplus(jnp.log(others) + (shifts - chosen) * math.log(2))
        scales = jnp.where(counted, self.factor / (others + jnp.exp2(chosen - shifts)), 0)
        return jnp.where(targets < self.vocab, losses, jnp.nan), d_logits, scales[:, None]


def _log2_numerators(hidden: jax.Array, rows: jax.Array) -> jax.Array:
    return (hidden.astype(jnp.float32) * rows.astype(jnp.float32)).sum(1) / math.log(2)
