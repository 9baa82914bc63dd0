"""Products on the tensor cores, of matrices that lie in shared memory slab by slab.

A slab is 128 bytes of each row: the unit of the swizzle. `plgpu.wgmma` takes only whole slabs that lie
interleaved, so `multiply` writes the instructions itself. It takes any multiple of 16.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common import jax_internals
from pallas_kernels.common.masking import Index
from pallas_kernels.mosaic.fragments import ROWS, STRIP, TILE, strips
from pallas_kernels.mosaic.refs import Ref, swizzled

SLAB, SLAB_BYTES = 64, 128  # columns of 16 bits
DEPTH = 16  # of one instruction
UNIT = 16  # bytes, in which a descriptor counts
# A descriptor's upper word: the distance between groups of 8 rows, and the swizzle of 128 bytes.
DESCRIPTOR_HIGH = 8 * SLAB_BYTES // UNIT | 1 << 30

type Layout = tuple[int, bool]  # the rows of a slab, and whether a product sums over the columns


@dataclasses.dataclass(frozen=True)
class Matrix:
    """16-bit [rows, columns] in shared memory. `buffer` is [slabs x height, 64], one slab below another."""

    buffer: Ref
    height: int
    shape: tuple[int, int]  # as it lies there
    first: Index = 0  # row of `buffer`
    transposed: bool = False
    in_cluster: bool = (
        False  # where an address has the program's rank in its high bits, and a descriptor must not
    )

    @property
    def T(self) -> Self:
        return dataclasses.replace(self, transposed=not self.transposed)

    def rows(self, first: Index, count: int = ROWS) -> Self:
        return dataclasses.replace(self, first=self.first + first, shape=(count, self.shape[1]))

    def columns(self, first_slab: Index, count: int = SLAB) -> Self:
        first = self.first + first_slab * self.height
        return dataclasses.replace(self, first=first, shape=(self.shape[0], count))

    def slab(self, index: Index = 0) -> Ref:
        """With the zeros that fill the last one."""
        first = self.first + index * self.height
        return self.buffer.at[
            pl.ds(first if isinstance(first, int) else pl.multiple_of(first, 8), self.shape[0])
        ]

    def load(self, first: int = 0, count: int | None = None) -> jax.Array:
        """Some columns, or all."""
        end = self.shape[1] if count is None else first + count
        slabs = [plgpu.load(self.slab(i), layout=TILE) for i in range(first // SLAB, pl.cdiv(end, SLAB))]
        return jnp.concatenate(slabs, axis=1)[:, first % SLAB : first % SLAB + end - first]

    def address(self) -> jax.Array:
        """In bytes."""

        def emit(_: Any, buffer: Any) -> Any:
            return mgpu.FragmentedArray.splat(jax_internals.shared_address(buffer), (), is_signed=True)

        buffer_type = plgpu.RefType(swizzled(self.buffer.shape, self.buffer.dtype).transforms)
        result = plgpu.ShapeDtypeStruct((), jnp.int32, layout=plgpu.Layout.WG_SPLAT(()))
        start = plgpu.inline_mgpu(arg_types=(buffer_type,), return_type=result)(emit)(self.buffer)
        return start + self.first * SLAB_BYTES


def multiply(accumulator: Ref, left: Matrix | jax.Array, right: Matrix, codes: str | None = None) -> None:
    """Starts `accumulator += left @ right`, as one group for `wgmma_wait`.

    With `codes`, such as "e4m3.e5m2", each element holds two of 8 bits, and the depth must be contiguous.
    """

    def operand(x: Matrix, sums_columns: bool) -> tuple[jax.Array, Layout]:
        """A descriptor's lower word: the address, and the distance between slabs."""
        between_slabs = x.height * SLAB_BYTES // UNIT
        address = x.address() & 0xFFFFFF if x.in_cluster else x.address()
        word = lax.shift_right_logical(address, np.int32(4)) + (between_slabs << 16)
        return word, (x.height, sums_columns)

    a, a_layout = operand(left, not left.transposed) if isinstance(left, Matrix) else (left, None)
    b, b_layout = operand(right, right.transposed)
    dtype = codes or ("bf16.bf16" if right.buffer.dtype == jnp.bfloat16 else "f16.f16")
    _PRODUCT.bind(
        accumulator, a, b, layouts=(a_layout, b_layout), depth=right.shape[right.transposed], dtype=dtype
    )


def _instructions(
    sums: list[str],
    left: list[str],
    right: list[str],
    *,
    layouts: tuple[Layout | None, Layout],
    depth: int,
    dtype: str,
) -> str:
    """`left` is a descriptor's lower word, or without a layout the registers of a tile."""

    def descriptor(name: str, low: str, layout: Layout, k: int) -> str:
        height, sums_columns = layout
        offset = k // SLAB * height * SLAB_BYTES + k % SLAB * 2 if sums_columns else k * SLAB_BYTES
        return f"add.s32 low, {low}, {offset // UNIT}; mov.b64 {name}, {{low, {DESCRIPTOR_HIGH}}};"

    lines = ["{ .reg .b32 low; .reg .b64 a, b;"] + ["wgmma.fence.sync.aligned;"] * (layouts[0] is None)
    transposes = "".join(f", {int(not x[1])}" for x in layouts if x is not None)
    elements, transposes = (16, transposes) if "16" in dtype else (32, "")
    for step, k in enumerate(range(0, depth, DEPTH)):
        a = "{" + ", ".join(left[4 * step : 4 * step + 4]) + "}" if layouts[0] is None else "a"
        lines += [] if layouts[0] is None else [descriptor("a", left[0], layouts[0], k)]
        lines += [
            descriptor("b", right[0], layouts[1], k),
            f"wgmma.mma_async.sync.aligned.m64n{2 * len(sums)}k{elements}.f32.{dtype}"
            f" {{{', '.join(sums)}}}, {a}, b, 1, 1, 1{transposes};",
        ]
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"])


_PRODUCT = jax_internals.accumulator_primitive("slab_wgmma", _instructions)


def rows_of(warpgroup: Index) -> Index:
    first = warpgroup * ROWS
    return pl.ds(first if isinstance(first, int) else pl.multiple_of(first, ROWS), ROWS)


def opaque(index: Index, turn: Index) -> Index:
    """`index`, but unknown to the compiler, which would hoist its addresses out of loops and spill them."""
    return index + lax.optimization_barrier(turn >> 31)


def fresh_copy(tile: jax.Array, turn: Index) -> jax.Array:
    """A copy that no compiler can remove, for a wgmma operand that stays in registers across steps.

    Up to version 13.0, ptxas can hand such an operand's registers to a later one, and corrupt the next step.
    """
    one = 1 + (lax.optimization_barrier(turn) >> 31)
    return tile * one.astype(jnp.float32).astype(tile.dtype)


def row_of_ones(columns: int, dtype: DTypeLike) -> jax.Array:
    """[8, columns]. A product with its transpose leaves row sums in the first column, and 0 beside it."""
    return jnp.asarray(np.eye(STRIP, 1).repeat(columns, 1).astype(dtype))


def column_sums(tile: Ref, turn: Index) -> jax.Array:
    """float32 [64] of a [64, 64] tile in shared memory.

    The tensor cores add across warps at no cost in barriers. Each row of their product holds all the sums,
    and its diagonal holds them one a row, which is a layout that can be stored.
    """

    def multiply(accumulator: Ref) -> jax.Array:
        ones = fresh_copy(plgpu.layout_cast(jnp.ones(tile.shape, tile.dtype), TILE), turn)
        plgpu.wgmma(accumulator, ones, tile)
        return accumulator[...]

    diagonal, *others = strips(pl.run_scoped(multiply, plgpu.ACC(tile.shape, jnp.float32)))
    row, column = (plgpu.broadcasted_iota(jnp.int32, (ROWS, STRIP), axis, layout=TILE) for axis in (0, 1))
    for first, strip in zip(range(STRIP, ROWS, STRIP), others, strict=True):
        diagonal = jnp.where(row >= first, strip, diagonal)
    return jnp.where(row & (STRIP - 1) == column, diagonal, 0.0).sum(1)
