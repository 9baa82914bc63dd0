"""Shared memory, and the copies between it and global memory.

TMA reads zeros past an array's ends and drops writes there. A copy of one slab does so at any size, while
a wider one needs whole tiles of 8 rows. So query, key and value move slab by slab, and need no padding.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common.jax_internals import inline_ptx
from pallas_kernels.common.masking import Index, divide
from pallas_kernels.hopper.wgmma import DEPTH, SLAB, SLAB_BYTES, Matrix, column_sums, rows_of
from pallas_kernels.mosaic.fragments import ROWS, TILE, zeros
from pallas_kernels.mosaic.operands import static
from pallas_kernels.mosaic.refs import Ref, store_directly, swizzled

SHARED_BYTES = 227 * 1024
BARRIER_BYTES = 512  # room for all of a kernel's barriers
ALIGNMENT = 1024
TMA_ROWS = 8


def slab_columns(dtype: DTypeLike) -> int:
    return SLAB_BYTES // jnp.dtype(dtype).itemsize


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Slab:
    """A swizzled buffer one slab wide. Its tiles lie exactly as plain rows do, so it has both views."""

    views: Any
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: DTypeLike = dataclasses.field(metadata={"static": True})


def rows_buffer(shape: Sequence[int], dtype: DTypeLike) -> Ref:
    """A swizzled buffer for rows of a [batch, length, heads, dim] array. Use it through `views`."""
    if shape[-1] != slab_columns(dtype):
        return swizzled(shape, dtype)
    plain = plgpu.SMEM(shape, dtype, transforms=(plgpu.SwizzleTransform(SLAB_BYTES),))  # type: ignore[abstract]
    return _Slab(plgpu.RefUnion(swizzled(shape, dtype), plain), tuple(shape), dtype)


def views(buffer: Ref) -> Sequence[Ref]:
    """Any buffer as the tensor cores and registers see it, and as TMA does."""
    return tuple(buffer.views) if isinstance(buffer, _Slab) else (buffer, buffer)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrices:
    """A `Matrix` for each stage of a ring."""

    buffer: Ref
    shape: tuple[int, int, int] = static()  # stages, rows, columns

    @classmethod
    def of(cls, shape: tuple[int, int, int], dtype: DTypeLike) -> "Matrices":
        """The scratch type."""
        stages, rows, columns = shape
        return cls(rows_buffer((stages, pl.cdiv(columns, SLAB) * rows, SLAB), dtype), shape)

    @property
    def slabs(self) -> int:
        return pl.cdiv(self.shape[2], SLAB)

    @property
    def copies(self) -> int:
        """That fill a stage."""
        return self.slabs

    def at(self, stage: Index) -> Matrix:
        return Matrix(views(self.buffer)[0].at[stage], self.shape[1], self.shape[1:])

    def load(self, stage: Index, block: "Rows", barrier: Ref) -> None:
        """Starts a copy for each slab."""
        for slab in range(self.slabs):
            rows = pl.ds(slab * self.shape[1], block.source.shape[0])
            target = views(self.buffer)[1].at[stage, rows]
            plgpu.copy_gmem_to_smem(
                block.source.at[:, span(block.first_column + slab * SLAB, SLAB)], target, barrier
            )


class Rows(NamedTuple):
    """What fills a `Matrix`: a block of one head of a [batch, length, heads, dim] array."""

    source: Ref
    present: Index | None = None  # how many lie before a stated length; a weight of 0 would not stop a NaN
    first_column: int = 0

    @classmethod
    def of(cls, array: Ref, at: tuple[Index, Index, Index], count: int, length: Index = 0) -> "Rows":
        """`length` is a band's. It is an int unless the call states it."""
        batch, first, head = at
        return cls(
            array.at[batch, pl.ds(first, count), head], None if isinstance(length, int) else length - first
        )


def clear_from(matrix: Matrix, first: Index) -> None:
    """Zeroes the rows from `first` on. The swizzle moves nothing between rows."""
    rows, slabs = matrix.shape[0], pl.cdiv(matrix.shape[1], SLAB)
    stores = (
        f"@inside st.shared.v4.b32 [at + {i * matrix.height * SLAB_BYTES}], {{0, 0, 0, 0}};"
        for i in range(slabs)
    )
    code = f"""{{ .reg .b32 at, end; .reg .pred inside;
        mov.u32 at, %tid.x; and.b32 at, at, 127; mad.lo.s32 at, at, 16, $0;
        mad.lo.s32 at, $1, {SLAB_BYTES}, at;
        add.s32 end, $0, {rows * SLAB_BYTES}; setp.lt.s32 inside, at, end; {" ".join(stores)} }}"""

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WG_SPLAT(()),) * 2)
    def sixteen_rows(_: Any, *scalars: mgpu.FragmentedArray) -> None:
        inline_ptx(code, *(x.registers.item() for x in scalars))

    pl.loop(jnp.maximum(first, 0), np.int32(rows), step=16)(functools.partial(sixteen_rows, matrix.address()))


def staging(warpgroups: int, slabs: int, dim: int, dtype: DTypeLike) -> Ref | None:
    """Buffers for `store`."""
    slabs = min(slabs, pl.cdiv(dim, slab_columns(dtype)))
    return rows_buffer((warpgroups, slabs * ROWS, slab_columns(dtype)), dtype) if slabs else None


def shared_bytes(scratch_types: Any) -> int:
    leaves = jax.tree.leaves(scratch_types, lambda x: isinstance(x, _Slab))
    buffers = [x for x in leaves if not isinstance(x, plgpu.Barrier)]
    sizes = [math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in buffers]
    return sum(size + -size % ALIGNMENT for size in sizes) + BARRIER_BYTES


def first_that_fits[T](candidates: Iterable[T], shared: Callable[[T], Any]) -> T:
    """`shared` gives a candidate's scratch types."""
    return next(candidate for candidate in candidates if shared_bytes(shared(candidate)) <= SHARED_BYTES)


def span(first: Index, size: int) -> Index:
    """A slice that may reach past an array's end, which Pallas allows only from a traced start."""
    return pl.ds(lax.optimization_barrier(np.int32(first)) if isinstance(first, int) else first, size)


def load(source: Ref, buffer: Ref, barrier: Ref) -> None:
    """`source` may have fewer columns than `buffer`."""
    if source.shape[1] < buffer.shape[1]:
        source = source.at[:, span(0, buffer.shape[1])]
    plgpu.copy_gmem_to_smem(source, buffer, barrier)


def store(
    tiles: Sequence[tuple[jax.Array, Ref]],
    buffers: Ref | None,
    warpgroup: Index,
    at: tuple[Index, Index, Index],
    *,
    first_column: Index = 0,
) -> None:
    """Sends each [64, n] tile to its [batch, length, heads, dim] array, from the (batch, row, head) `at`.

    They go through this warpgroup's `staging` buffers. Without any, the arrays must hold whole tiles.
    """
    batch, first_row, head = at
    rows = pl.ds(first_row, ROWS)
    if buffers is None:
        for tile, array in tiles:
            assert array.shape == stored_shape(array.shape, slabs=0), "nothing would clip the stores"
            target = array.at[batch, rows, head, pl.ds(first_column, tile.shape[1])]
            pl.when(first_row < array.shape[1])(
                functools.partial(store_directly, target, tile.astype(array.dtype))
            )
        return
    (_, buffer_rows, columns), (tiled, for_tma) = buffers.shape, views(buffers)
    pieces = [(x, array, i) for x, array in tiles for i in range(0, min(x.shape[1], array.shape[3]), columns)]
    for chunk in itertools.batched(pieces, buffer_rows // ROWS):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for slab, (tile, _, start) in enumerate(chunk):
            tiled[warpgroup, rows_of(slab)] = as_slab(tile[:, start : start + columns], buffers.dtype)
        plgpu.commit_smem()
        for slab, (_, array, start) in enumerate(chunk):
            plgpu.copy_smem_to_gmem(
                for_tma.at[warpgroup, rows_of(slab)],
                array.at[batch, rows, head, span(first_column + start, columns)],
                commit_group=slab == len(chunk) - 1,
            )


def store_column_sums(buffers: Ref, warpgroup: Index, sums: Ref, at: tuple[Index, Index, Index]) -> None:
    """Of the one slab that `store` has just sent to `at`. `sums` is [batch, tiles of 64 rows, heads, 64]."""
    (batch, first_row, head), numbers = at, column_sums(views(buffers)[0].at[warpgroup, rows_of(0)], at[1])

    @pl.when(first_row < sums.shape[1] * ROWS)
    def _() -> None:
        sums.at[batch, divide(first_row, ROWS), head][...] = numbers


def stored_shape(shape: Sequence[int], slabs: int) -> tuple[int, ...]:
    """The shape that `store` needs of its array."""
    batch, length, heads, dim = shape
    return tuple(shape) if slabs else (batch, length + -length % ROWS, heads, dim + -dim % DEPTH)


def store_strips(buffer: Ref, parts: Sequence[jax.Array]) -> None:
    """Into float32 [strips x 64, 8]. A warp's part of a strip is contiguous, so no banks conflict."""
    for i, strip in enumerate(parts):
        store_directly(buffer.at[rows_of(i)], strip)


def load_strips(buffer: Ref) -> jax.Array:
    parts = [
        plgpu.load(buffer.at[rows_of(i)], layout=TILE, optimized=False)
        for i in range(buffer.shape[0] // ROWS)
    ]
    return jnp.concatenate(parts, axis=1)


def as_slab(tile: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Filled up with zeros."""
    if missing := slab_columns(dtype) - tile.shape[1]:
        tile = jnp.concatenate([tile, zeros(ROWS, missing).astype(tile.dtype)], axis=1)
    return tile.astype(dtype)
