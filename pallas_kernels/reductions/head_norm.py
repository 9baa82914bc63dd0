"""The RMSNorm of each query and key head and their RoPE, in one pass over a packed QKV projection.

A program takes a few rows of a few neighbouring heads, each as the two halves that RoPE pairs. A head's row
lies within one warp. The values' heads are copied, so that attention finds all three in one array. The
backward forms the norm again, and each program leaves a partial sum of the gain's gradient for XLA to add.
"""

import dataclasses
import math
from collections.abc import Callable
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.masking import Index, divide
from pallas_kernels.mosaic.refs import Ref, store_directly
from pallas_kernels.reductions import THREADS
from pallas_kernels.reductions.strips import launch

VECTOR = 4  # neighbouring columns of a thread
MOST_HEADS = 4  # of a program

type Halves = list[jax.Array]
type Tables = tuple[Any, Any]  # cos and sin, float32 [positions, dim / 2]; the rows go round them


@dataclasses.dataclass(frozen=True)
class Tiles:
    query_heads: int
    kv_heads: int
    eps: float
    half: int

    @property
    def rows(self) -> int:
        return THREADS * VECTOR // self.half

    @property
    def heads(self) -> int:
        return math.gcd(self.query_heads, self.kv_heads, MOST_HEADS)

    @property
    def across(self) -> int:
        return (self.query_heads + 2 * self.kv_heads) // self.heads

    @property
    def layout(self) -> Any:
        tiling = plgpu.Tiling(((self.rows, self.half), (self.rows // 4, VECTOR)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-4,), lane_dims=(-2, -3), vector_dim=-1)

    def place(self) -> tuple[Index, Index]:
        """This program's block of rows, and its first head."""
        block = divide(program := lax.axis_index("program"), self.across)
        return block, (program - block * self.across) * self.heads

    def load(self, ref: Ref) -> list[Halves]:
        return [[self._load(x) for x in halves] for halves in self._windows(ref)]

    def store(self, ref: Ref, heads: list[Halves]) -> None:
        for window, x in zip(chain(*self._windows(ref)), chain(*heads), strict=True):
            store_directly(window, x.astype(ref.dtype))

    def gain(self, gains: Ref) -> Halves:
        own = gains.at[(self.place()[1] >= self.query_heads).astype(jnp.int32)]
        halves = (own.at[pl.ds(start, self.half)] for start in (0, self.half))
        return [self.spread(plgpu.load(x, layout=self.layout.reduce(0), optimized=False), 1) for x in halves]

    def angles(self, tables: Tables) -> Halves:
        block, blocks = self.place()[0], tables[0].shape[0] // self.rows
        rows = pl.ds((block - divide(block, blocks) * blocks) * self.rows, self.rows)
        return [self._load(table.at[rows]) for table in tables]

    def mean_product(self, left: Halves, right: Halves) -> jax.Array:
        return (left[0] * right[0] + left[1] * right[1]).sum(1) * (0.5 / self.half)

    def normed(self, head: Halves) -> tuple[Halves, jax.Array]:
        """And the factor that did it."""
        factor = self.spread(lax.rsqrt(self.mean_product(head, head) + self.eps), 0)
        return [x * factor for x in head], factor

    def spread(self, vector: jax.Array, axis: int) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, (self.rows, self.half), [axis]), self.layout)

    def change_or_copy(
        self, source: Ref, target: Ref, change: Callable[[list[Halves]], list[Halves]]
    ) -> None:
        is_value = self.place()[1] >= self.query_heads + self.kv_heads
        pl.when(is_value)(lambda: self.store(target, self.load(source)))
        pl.when(~is_value)(lambda: self.store(target, change(self.load(source))))

    def _load(self, window: Ref) -> jax.Array:
        return plgpu.load(window, layout=self.layout, optimized=False).astype(jnp.float32)

    def _windows(self, ref: Ref) -> list[list[Ref]]:
        block, first = self.place()
        rows = pl.ds(block * self.rows, self.rows)
        return [
            [ref.at[rows, pl.ds((2 * (first + head) + side) * self.half, self.half)] for side in (0, 1)]
            for head in range(self.heads)
        ]


def forward(
    x: jax.Array, gains: jax.Array, tables: Tables, heads: int, kv_heads: int, eps: float
) -> jax.Array:
    """`x` is [rows, all heads * dim], and `gains` float32 [2, dim]: the queries' and the keys'."""
    tiles = Tiles(heads, kv_heads, eps, tables[0].shape[1])

    def head_norm_forward(operands: tuple[Ref, Ref, Tables], out: Ref) -> None:
        x, gains, tables = operands

        def change(heads: list[Halves]) -> list[Halves]:
            gain, (cos, sin) = tiles.gain(gains), tiles.angles(tables)
            return [_rotated(_times(tiles.normed(head)[0], gain), cos, sin) for head in heads]

        tiles.change_or_copy(x, out, change)

    out_type = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return launch(head_norm_forward, len(x) // tiles.rows * tiles.across, out_type, (x, gains, tables))


def backward(
    x: jax.Array, gains: jax.Array, tables: Tables, d_out: jax.Array, heads: int, kv_heads: int, eps: float
) -> tuple[jax.Array, jax.Array]:
    """The gradients of `x` and of `gains`."""
    tiles = Tiles(heads, kv_heads, eps, tables[0].shape[1])
    blocks, queries, keys = len(x) // tiles.rows, heads // tiles.heads, kv_heads // tiles.heads

    def head_norm_backward(operands: tuple[Ref, Ref, Tables, Ref], outputs: tuple[Ref, Ref]) -> None:
        (x, gains, tables, d_out), (d_x, partial) = operands, outputs

        def change(d_heads: list[Halves]) -> list[Halves]:
            gain, (cos, sin), results, terms = tiles.gain(gains), tiles.angles(tables), [], []
            for head, d_head in zip(tiles.load(x), d_heads, strict=True):
                (unit, factor), d_scaled = tiles.normed(head), _rotated(d_head, cos, -sin)
                d_unit = _times(d_scaled, gain)
                along = tiles.spread(tiles.mean_product(d_unit, unit), 0)
                results.append([(d - u * along) * factor for d, u in zip(d_unit, unit, strict=True)])
                terms.append(_times(d_scaled, unit))
            block, first = tiles.place()
            for side, (term, *others) in enumerate(zip(*terms, strict=True)):
                store_directly(partial.at[block, divide(first, tiles.heads), side], sum(others, term).sum(0))
            return results

        tiles.change_or_copy(d_out, d_x, change)

    partial_type = jax.ShapeDtypeStruct((blocks, queries + keys, 2, tiles.half), jnp.float32)
    out_type = jax.ShapeDtypeStruct(x.shape, x.dtype), partial_type
    d_x, partial = launch(head_norm_backward, blocks * tiles.across, out_type, (x, gains, tables, d_out))
    return d_x, jnp.stack([part.sum(0).ravel() for part in jnp.split(partial.sum(0), [queries])])


def _times(left: Halves, right: Halves) -> Halves:
    return jax.tree.map(jnp.multiply, left, right)


def _rotated(head: Halves, cos: jax.Array, sin: jax.Array) -> Halves:
    return [head[0] * cos - head[1] * sin, head[1] * cos + head[0] * sin]
