"""How the fused passes tile [rows, width]: into blocks of a few rows, and each block into strips.

A strip is one vector load for each of a program's 128 threads, and for each row of the block. A thread so
holds whole columns, and sums them in its registers. Plain loads work on every card from the T4 up.
If the width is no multiple of the strip, the last strip moves back and overlaps its neighbour.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.masking import Index
from pallas_kernels.common.varying import vary_like
from pallas_kernels.mosaic.refs import Ref, store_directly
from pallas_kernels.reductions import THREADS


@dataclasses.dataclass(frozen=True)
class Strips:
    width: int
    vector: int  # neighbouring columns that a thread holds
    rows: int  # of a block

    @staticmethod
    def vector_for(width: int, *, most: int, overlap: float) -> int:
        """The widest aligned loads that read at most `overlap` of a row twice."""
        vector = math.gcd(width, most)
        while vector > 1 and (THREADS * vector > width or -width % (THREADS * vector) > overlap * width):
            vector //= 2
        return vector

    @property
    def size(self) -> int:
        return THREADS * self.vector

    @property
    def count(self) -> int:
        return -(-self.width // self.size)

    @property
    def layout(self) -> Any:
        tiling = plgpu.Tiling(((self.rows, self.size), (32 * self.vector,), (self.vector,)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)

    def start(self, strip: Index) -> Index:
        if isinstance(strip, int):
            return min(strip * self.size, self.width - self.size)
        return pl.multiple_of(jnp.minimum(strip * self.size, self.width - self.size), self.vector)

    def load(self, ref: Ref, block: Index, start: Index) -> jax.Array:
        return plgpu.load(
            ref.at[self._rows(block), self._columns(start)], layout=self.layout, optimized=False
        )

    def store(self, ref: Ref, block: Index, start: Index, value: jax.Array) -> None:
        store_directly(ref.at[self._rows(block), self._columns(start)], value.astype(ref.dtype))

    def load_for_columns(self, ref: Ref, start: Index) -> jax.Array:
        """A vector with an entry for each column, in float32 and repeated for each row."""
        vector = plgpu.load(ref.at[self._columns(start)], layout=self.layout.reduce(0), optimized=False)
        return self._spread(vector.astype(jnp.float32), 1)

    def store_for_columns(self, ref: Ref, start: Index, vector: jax.Array) -> None:
        store_directly(ref.at[self._columns(start)], vector)

    def load_for_rows(self, ref: Ref, block: Index) -> jax.Array:
        return plgpu.load(ref.at[self._rows(block)], layout=self.layout.reduce(1), optimized=False)

    def store_for_rows(self, ref: Ref, block: Index, vector: jax.Array) -> None:
        if self.rows == 1:  # Mosaic stores one element only from a scalar
            ref[block] = vector.sum()
        else:
            store_directly(ref.at[self._rows(block)], vector)

    def each_column(self, vector: jax.Array) -> jax.Array:
        return self._spread(vector, 0)

    def column_zeros(self) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros(self.size, jnp.float32), self.layout.reduce(0))

    def columns(self) -> jax.Array:
        """Each element's column within its strip."""
        return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, (self.rows, self.size), 1), self.layout)

    def row_means(self, strips: list[jax.Array]) -> jax.Array:
        """Over all strips of a block. It synchronises the four warps."""
        *others, last = strips
        if repeated := -self.width % self.size:
            last = jnp.where(self.columns() >= repeated, last, jnp.zeros_like(last))
        return sum(others, last).sum(1) * (1 / self.width)

    def _spread(self, vector: jax.Array, axis: int) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, (self.rows, self.size), [axis]), self.layout)

    def _rows(self, block: Index) -> Any:
        return pl.ds(block * self.rows, self.rows)

    def _columns(self, start: Index) -> Any:
        return pl.ds(start, self.size)


def launch(
    kernel: Callable[..., None], programs: int, out_type: Any, operands: Any, *rest: Any, **options: Any
) -> Any:
    """`launch_unmarked`, with results that vary over the mesh axes that the operands do."""
    return vary_like(launch_unmarked(kernel, programs, out_type, operands, *rest, **options), operands)


def launch_unmarked(
    kernel: Callable[..., None],
    programs: int,
    out_type: Any,
    operands: Any,
    *scratch: Any,
    exact: bool = False,
) -> Any:
    """Runs `kernel(operands, outputs, *scratch)`, whose threads share no memory but in their sums.

    Unless `exact`, exp2 and rsqrt are the card's own, good to two units in the last place.
    """
    call = plgpu.kernel(
        kernel,
        out_type=(out_type,),
        scratch_types=scratch,
        grid=(programs,),
        grid_names=("program",),
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            approx_math=not exact,
            unsafe_no_auto_barriers=True,
        ),
    )
    return call(operands)[0]
