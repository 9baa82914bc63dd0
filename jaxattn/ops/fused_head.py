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

_MOST_NUMERATOR = 256.0  # of a target. Above it, most rows would overflow float16 and need a second pass.
_IGNORED = 1e30  # a shift that leaves nothing


class FusedHead(NamedTuple):
    """What all chunks of rows share."""

    hardware: Hardware
    matrix: jax.Array
    vocab: int
    factor: jax.Array
    numerator: jax.Array
    """A target's. It follows the loss scale, so that float16 keeps the small probabilities that it would."""
    unit: jax.Array | None
    """In float16, what the head's gradient is counted in. Divided by a denominator, a row might underflow."""

    @classmethod
    def of(
        cls, hardware: Hardware, hidden: jax.Array, head: jax.Array, targets: jax.Array, factor: jax.Array
    ) -> Self:
        # As `mode="edge"`, which XLA runs at less than half the speed.
        matrix = jnp.pad(head, ((0, -len(head) % TILE), (0, 0)))
        is_token = jnp.arange(len(matrix))[:, None] < len(head)
        matrix = jnp.where(is_token, matrix, head[-1:]).astype(hidden.dtype)
        numerator, unit = jnp.clip(jnp.abs(factor), 1, _MOST_NUMERATOR), None
        if hidden.dtype == jnp.float16:
            largest = jnp.abs(hidden).max(where=targets[:, None] >= 0, initial=2.0**-14)
            largest = largest.astype(jnp.float32) * jnp.abs(factor) / numerator
            unit = jnp.maximum(largest * 2.0**-15, jnp.finfo(jnp.float32).tiny)
        return cls(hardware, matrix, len(head), factor, numerator, unit)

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
        chosen = (hidden.astype(jnp.float32) * self.matrix[column].astype(jnp.float32)).sum(1) / math.log(2)
        kernel = sequential_vmap(functools.partial(exponentials, vocab=self.vocab, hardware=self.hardware))
        shifts = jnp.where(counted, chosen - jnp.log2(self.numerator), _IGNORED)
        powers, others, shifts = kernel(hidden, self.matrix, column, shifts)
        places = powers.at[jnp.arange(len(hidden), dtype=jnp.int32), column]
        d_logits = places.set(-others.astype(powers.dtype), unique_indices=True, mode="promise_in_bounds")
        losses = jax.nn.softplus(jnp.log(others) + (shifts - chosen) * math.log(2))
        scales = jnp.where(counted, self.factor / (others + jnp.exp2(chosen - shifts)), 0)
        return jnp.where(targets < self.vocab, losses, jnp.nan), d_logits, scales[:, None]
