"""A step's dK and dV, on their way from the branch that ran its kernel to the pass that packs the buffer.

Branches must give equal shapes, and XLA fuses nothing across their ends. To put the sums in rows and pad them
there would be a pass of its own, so each size of piece has a slot, which holds them as the kernel left them.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

# Hopper's atomic sums lie in strips of this size. Any size gives the same result; this one moves nothing.
ROWS, COLUMNS = 64, 8
TO_STRIPS, TO_ROWS = (0, 3, 1, 4, 2, 5), (0, 2, 4, 1, 3, 5)


class Slot(NamedTuple):
    """The gradient of a block's first keys or values."""

    strips: jax.Array
    is_current: jax.Array  # else it is left from another step, and counts as 0

    @classmethod
    def of(cls, x: jax.Array) -> "Slot":
        batch, length, heads, dim = x.shape
        rows = math.gcd(length, ROWS)
        strips = x.reshape(batch, length // rows, rows, heads, dim // COLUMNS, COLUMNS).transpose(TO_STRIPS)
        return cls(strips.reshape(batch, heads, length, dim), jnp.bool_(True))

    def expired(self) -> "Slot":
        return self._replace(is_current=jnp.bool_(False))

    def added_to(self, sums: jax.Array) -> jax.Array:
        (batch, length, heads, dim), own = sums.shape, self.strips.shape[2]
        rows = math.gcd(own, ROWS)
        blocks = jnp.arange(length // rows, dtype=jnp.int32)
        counts = self.is_current & (blocks < own // rows)
        # What does not count is read from the first block, which stays in the cache.
        strips = self.strips.reshape(batch, heads, own // rows, dim // COLUMNS, rows, COLUMNS)
        strips = jnp.take(strips, jnp.where(counts, blocks, 0), axis=2, mode="clip")
        strips = jnp.where(counts[:, None, None, None], strips, 0)
        return sums + strips.transpose(TO_ROWS).reshape(sums.shape)
