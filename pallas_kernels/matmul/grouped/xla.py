"""Grouped products in plain JAX: a loop over the tiles in use. `lax.ragged_dot` costs rows x groups."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.contract import Hardware
from pallas_kernels.common.varying import vary_like
from pallas_kernels.matmul.grouped import Rows, Tiles, cut
from pallas_kernels.matmul.quantized import Quantized

MOST_ROWS = 512


def product(
    x: Rows, weights: jax.Array | Quantized, sizes: jax.Array, transposed: bool, hardware: Hardware
) -> jax.Array:
    """Quantised weights are widened one matrix at a time."""
    height = _height(x, sizes)
    tiles = cut(sizes, x.count, height)

    def one_tile(tile: jax.Array, out: jax.Array) -> jax.Array:
        matrix = jax.tree.map(lambda a: a[tiles.group[tile]], weights)
        matrix = matrix.dequantize(out.dtype) if isinstance(matrix, Quantized) else matrix
        rows, matrix = _read(x, tiles, tile, height).astype(out.dtype), matrix.astype(out.dtype)
        result = _dot(rows, matrix.T if transposed else matrix)
        result = (result if x.scale is None else result * x.scale).astype(out.dtype)
        return out.at[_rows(x, tiles, tile, height)].set(result, mode="drop")

    out = jnp.zeros((x.count, weights.shape[2 - transposed]), x.result_dtype)
    return lax.fori_loop(jnp.int32(0), tiles.used, one_tile, vary_like(out, (x, weights, sizes)))


def outer(left: Rows, right: Rows, sizes: jax.Array, hardware: Hardware) -> jax.Array:
    height = _height(left, sizes)
    tiles = cut(sizes, left.count, height)

    def one_tile(tile: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (out, total), group = state, tiles.group[tile]
        a, b = (_read(x, tiles, tile, height) for x in (left, right))
        total = jnp.where((tile > 0) & (tiles.group[tile - 1] == group), total, 0) + _dot(a.T, b)
        return out.at[group].set(total.astype(out.dtype)), total

    shape = left.width, right.width
    start = jnp.zeros((len(sizes), *shape), left.array.dtype), jnp.zeros(shape, jnp.float32)
    return lax.fori_loop(jnp.int32(0), tiles.used, one_tile, vary_like(start, (left, right, sizes)))[0]


def _height(x: Rows, sizes: jax.Array) -> int:
    """That of a usual group, so padding at most doubles the work."""
    return min(-(-x.count // len(sizes)), MOST_ROWS)


def _rows(x: Rows, tiles: Tiles, tile: jax.Array, height: int) -> jax.Array:
    """Those that the tile lacks lie past the last."""
    steps = jnp.arange(height, dtype=jnp.int32)
    return jnp.where(steps < tiles.rows[tile], tiles.first[tile] + steps, x.count)


def _read(x: Rows, tiles: Tiles, tile: jax.Array, height: int) -> jax.Array:
    rows = _rows(x, tiles, tile, height)
    if x.sources is not None:
        rows = x.sources.at[rows].get(mode="fill", fill_value=len(x.array))
    return x.array.at[rows].get(mode="fill", fill_value=0)


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.dot(a, b, preferred_element_type=jnp.float32)
