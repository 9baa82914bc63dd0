"""Grouped products: consecutive rows form groups, and each group has a matrix of its own.

A family is a module with the two functions of `Family`. Sizes are known only on the device.
"""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from pallas_kernels.common.contract import Hardware

MOST_GROUPS = 4096  # the schedule compares each with each


class Rows(NamedTuple):
    """`array`, or with `sources` the rows `array[sources]`, which the kernel gathers itself."""

    array: jax.Array
    sources: jax.Array | None = None
    scale: jax.Array | None = None
    """float32 [1], a power of two. It goes with 8-bit codes, and multiplies their product."""

    @property
    def count(self) -> int:  # type: ignore[override]
        return (self.array if self.sources is None else self.sources).shape[0]

    @property
    def width(self) -> int:
        return self.array.shape[1]

    @property
    def result_dtype(self) -> jnp.dtype:
        return jnp.dtype(jnp.bfloat16) if self.array.dtype.itemsize == 1 else self.array.dtype


class Family(Protocol):
    """`sizes` is int32 [groups], not negative, and adds up to at most the rows. Later rows reach nothing."""

    def product(
        self, x: Rows, weights: jax.Array, sizes: jax.Array, transposed: bool, hardware: Hardware
    ) -> jax.Array:
        """[rows, n] from weights of [groups, k, n], or if `transposed` [groups, n, k]. Later rows are 0.

        If `transposed`, both sides may be codes in e4m3 or e5m2.
        """

    def outer(self, left: Rows, right: Rows, sizes: jax.Array, hardware: Hardware) -> jax.Array:
        """Each group's `left.T @ right`: the gradient of the weights."""


class Tiles(NamedTuple):
    """Runs of rows that each lie in one group, in order. Entries from `used` on are empty."""

    group: jax.Array
    first: jax.Array
    rows: jax.Array
    used: jax.Array


def cut(sizes: jax.Array, total: int, height: int) -> Tiles:
    """Tiles of up to `height` of the `total` rows."""
    counts = -(-sizes // height)
    tile_ends, ends = jnp.cumsum(counts), jnp.cumsum(sizes)
    tile = jnp.arange(min(total // height + len(sizes), total), dtype=jnp.int32)
    group = jnp.minimum((tile_ends <= tile[:, None]).sum(1, dtype=jnp.int32), len(sizes) - 1)
    first = (ends - sizes)[group] + (tile - (tile_ends - counts)[group]) * height
    return Tiles(group, first, jnp.clip(ends[group] - first, 0, height), tile_ends[-1])
