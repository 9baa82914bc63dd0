"""One pass that writes a matrix in fp8, and its transpose; also with an activation or its gradient fused in.

A program takes a tile of 32 x 128, a warp 32 x 32 of it, so that both stores fill whole sectors of 32 bytes.
A thread holds 4 x 8, and transposes them in its own registers. Where a side is no multiple of the tile, the
last tile moves back and writes some bits again.

A second launch repeats the cast in place if the scale was guessed too small; else it ends at once.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import vector

from pallas_kernels.common import jax_internals
from pallas_kernels.common.contract import Hardware
from pallas_kernels.common.masking import Index, divide
from pallas_kernels.common.varying import vary_like
from pallas_kernels.mosaic.refs import Ref, store_directly, updatable, updated
from pallas_kernels.reductions import fp8
from pallas_kernels.reductions.fp8 import MULTIPLE, TILE, Cast, Scaled, Source
from pallas_kernels.reductions.strips import launch_unmarked

OWN = (4, 8)  # of a thread; with 8 x 8, only two programs with an activation fit a multiprocessor
BAND = 4  # tiles down, which run together and so fill the transpose's cache lines
PROGRAMS_PER_MULTIPROCESSOR = 4  # of the second launch

# Each thread has the same elements in both.
LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling((TILE, (32, 32), OWN)), warp_dims=(-5,), lane_dims=(-4, -3), vector_dim=-1
)
TRANSPOSED = plgpu.Layout.TILED(
    plgpu.Tiling((TILE[::-1], (32, 32), OWN[::-1])), warp_dims=(-6,), lane_dims=(-3, -4), vector_dim=-1
)


def cast_transpose(source: Source, cast: Cast, hardware: Hardware) -> tuple[Scaled, jax.Array | None]:
    """As `fp8.cast_xla`, where `fp8.has_kernel`."""
    tiles = _Tiles(cast, len(source.x), source.x.shape[1] // (1 + cast.gated))
    shape = tiles.rows, tiles.width if source.d_out is None else source.x.shape[1]
    programs = min(tiles.count, hardware.multiprocessors * PROGRAMS_PER_MULTIPROCESSOR)
    # A kernel may not write in place to an array that is marked as varying over a mesh.
    run = functools.partial(launch_unmarked, exact=cast.activation == "tanh")

    def fp8_cast(operands: tuple[Source, Ref], outputs: tuple[list[Ref], Ref, Ref]) -> None:
        (source, scale), (matrices, amaxes, sums) = operands, outputs
        tile = lax.axis_index("program")
        values = tiles.write(tile, source, scale, *matrices)
        if sums is not None:
            rows, places = tiles.place(tile)
            for part, columns in zip(values, places, strict=True):
                store_directly(sums.at[divide(rows.start, TILE[0]), columns], part.sum(0))
        if amaxes is not None:
            amaxes[tile] = functools.reduce(jnp.maximum, map(jnp.abs, values)).max(0).max()

    def fp8_recast(operands: tuple[Source, Ref, Ref, list[Ref]], outputs: None) -> None:
        source, tried, scale, matrices = operands
        program = lax.axis_index("program")
        turns = jnp.where(scale[0] > tried[0], divide(tiles.count - 1 - program, programs) + 1, 0)

        @pl.loop(np.int32(0), turns)
        def _(turn: Index) -> None:
            tiles.write(program + turn * programs, source, scale, *matrices)

    out_type = (
        [jax.ShapeDtypeStruct(sides, cast.dtype) for sides in (shape, shape[::-1])[: 1 + cast.transposes]],
        jax.ShapeDtypeStruct((tiles.count,), jnp.float32) if fp8.is_sampled(source) else None,
        jax.ShapeDtypeStruct((shape[0] // TILE[0], shape[1]), jnp.float32)
        if fp8.sums_columns(source)
        else None,
    )
    scale = first = fp8.first_scale(source, cast)
    matrices, amaxes, sums = run(fp8_cast, tiles.count, out_type, (source, first[None]))
    if amaxes is not None:
        scale, refs = fp8.final_scale(first, vary_like(amaxes, first), cast), updatable(matrices)
        run(fp8_recast, programs, None, (source, first[None], scale[None], refs))
        matrices = updated(refs)
    result = Scaled(matrices[0], matrices[1] if cast.transposes else None, scale)
    return vary_like((result, None if sums is None else sums.sum(0)), source)


@dataclasses.dataclass(frozen=True)
class _Tiles:
    cast: Cast
    rows: int
    width: int  # of each half, if gated

    @property
    def across(self) -> int:
        return pl.cdiv(self.width, TILE[1])

    @property
    def count(self) -> int:
        return pl.cdiv(self.rows, TILE[0]) * self.across

    def place(self, tile: Index) -> tuple[Any, list[Any]]:
        """Its rows, and its columns in each half."""

        def span(index: Index, size: int, end: int, offset: int = 0) -> Any:
            return pl.ds(pl.multiple_of(jnp.minimum(index * size, end - size) + offset, MULTIPLE), size)

        band = math.gcd(pl.cdiv(self.rows, TILE[0]), BAND)
        stack = divide(tile, band)
        above = divide(stack, self.across)
        down, across = tile + (above - stack) * band, stack - above * self.across
        offsets = (0, self.width) if self.cast.gated else (0,)
        columns = [span(across, TILE[1], self.width, offset) for offset in offsets]
        return span(down, TILE[0], self.rows), columns

    def write(self, tile: Index, source: Source, scale: Ref, *matrices: Ref) -> list[jax.Array]:
        """Returns the values before the cast."""
        (rows, places), factor = self.place(tile), 1 / scale[0]

        def load(ref: Ref, columns: Any) -> jax.Array:
            return plgpu.load(ref.at[rows, columns], layout=LAYOUT, optimized=False).astype(jnp.float32)

        def along(axis: int, ref: Ref) -> jax.Array:
            vector = plgpu.load(ref, layout=LAYOUT.reduce(1 - axis), optimized=False)
            return plgpu.layout_cast(lax.broadcast_in_dim(vector, TILE, [axis]), LAYOUT)

        halves = [load(source.x, columns) for columns in places]
        d_out = None if source.d_out is None else load(source.d_out, places[0])
        if source.bias is not None:
            halves = [half + along(1, source.bias.at[at]) for half, at in zip(halves, places, strict=True)]
        if source.lse is not None:
            columns = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, TILE, 1), LAYOUT)
            is_target = columns == along(0, source.targets.at[rows]) - places[0].start
            halves = [fp8.softmax_gradient(halves[0], along(0, source.lse.at[rows]), is_target)]
        values = self.cast.values(halves, d_out)
        for part, columns in zip(values, places, strict=False):
            codes = (part * factor).astype(self.cast.dtype)
            store_directly(matrices[0].at[rows, columns], codes)
            if self.cast.transposes:
                store_directly(matrices[1].at[columns, rows], transpose(codes))
        return values


def transpose(tile: jax.Array) -> jax.Array:
    """From `LAYOUT` to `TRANSPOSED`. A register is a row of the thread's own elements."""

    def emit(_: Any, codes: Any) -> Any:
        row_type, column_type = (ir.VectorType.get((n,), ir.IntegerType.get_signless(8)) for n in OWN[::-1])
        rows = [vector.bitcast(row_type, register) for register in codes.registers.flat]
        layout = TRANSPOSED.to_mgpu()
        columns = np.empty(layout.registers_shape(TILE[::-1]), object)
        for index, place in enumerate(np.ndindex(columns.shape)):
            column = vector.from_elements(column_type, [vector.extract(row, [], [index]) for row in rows])
            columns[place] = vector.bitcast(layout.registers_element_type(codes.mlir_dtype), column)
        return jax_internals.from_registers(columns, layout)

    result = plgpu.ShapeDtypeStruct(TILE[::-1], tile.dtype, layout=TRANSPOSED)
    return plgpu.inline_mgpu(arg_types=(LAYOUT,), return_type=result)(emit)(tile)
