"""The split-K matrix-vector kernel: a few rows times a transposed weight, with an epilogue for each tile.

A program is one warpgroup. It streams a tile of weight rows through a ring buffer, with the input's matching
columns, and sums in float32 with the weights as wgmma's M side. Programs that split a tile's columns form a
cluster, whose first adds their partial sums in a fixed order and runs the epilogue.

Memory would idle while one kernel ends and the next starts, so a program's last request brings a part of the
next product's weights into L2. Programmatic dependent launch is no help: XLA's command buffers drop it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.masking import Index, divide
from pallas_kernels.matmul.matvec import quantized, strips
from pallas_kernels.matmul.matvec.strips import STRIP, Strips
from pallas_kernels.matmul.matvec.tiles import PREFETCH_BYTES, ROW_TILE, UNIT, Matrix, Tiles
from pallas_kernels.matmul.quantized import Quantized
from pallas_kernels.mosaic import fragments
from pallas_kernels.mosaic.refs import Ref, swizzled

_MAX_BOX = 256  # of one TMA request, along each axis


class Rows(NamedTuple):
    """A product's input. It may have padding rows after the real ones, which reach no real row.

    With `squares`, it is an RMSNorm that is not yet divided: the product divides its results instead.
    """

    values: jax.Array  # [rows, columns], in 16 bits
    squares: jax.Array | None = None  # float32 [padded rows, 32n]: sums of squares, one for 64 columns


class Weights(NamedTuple):
    matrix: Matrix  # [outputs, columns]
    bias: jax.Array | None = None
    prefetched: Matrix | None = None  # the next product's matrix, which is only prefetched
    experts: jax.Array | None = None  # int32 [n]: `matrix` is [all experts, ...], and these count

    def shape(self, along: int) -> tuple[int, ...]:
        """Of the matrix that the experts make, side by side `along` an axis."""
        times = 1 if self.experts is None else self.experts.shape[0]
        return tuple(
            size * (times if axis == along else 1) for axis, size in enumerate(self.matrix.shape[-2:])
        )


# Takes the tile's number, then the refs of its operands, outputs and scratch. It starts the loads that it
# needs, and returns what finishes the tile from its sums.
type Epilogue = Callable[[Index, Any, Any, Any], Callable[[Strips], None]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Product:
    name: str
    tiles: Tiles
    eps: float = 0.0  # of the norm that `Rows.squares` belongs to
    halves: bool = False  # a tile takes half its rows from each half of the weight
    experts_along: int = 0  # see `Weights.shape`

    def __call__(
        self, x: Rows, weights: Weights, epilogue: Epilogue, operands: Any, out_type: Any, scratch: Any = ()
    ) -> Any:
        tiles, dtype, matrix = self.tiles, x.values.dtype, weights.matrix
        width, line = tiles.chunk, 128
        if isinstance(matrix, Quantized):
            width, line = tiles.chunk // matrix.codes_an_element, quantized.line_bytes(matrix, tiles.chunk)
        weights = weights._replace(prefetched=_stored(weights.prefetched))
        if len(x.values) > ROW_TILE:  # TMA pads only what is less than one tile
            x = x._replace(values=jnp.pad(x.values, ((0, tiles.rows - len(x.values)), (0, 0))))
        partials = (tiles.split - 1, tiles.outputs, tiles.rows)
        shared = _Shared(
            weights=swizzled((tiles.stages, tiles.outputs, width), _stored(matrix).dtype, line),
            x=swizzled((tiles.stages, tiles.rows, tiles.chunk), dtype),
            partials=swizzled(partials, jnp.float32, 32) if tiles.split > 1 else None,
            transposed=swizzled((tiles.rows, tiles.outputs), jnp.float32),
            full=plgpu.Barrier(num_arrivals=2 + self.halves, num_barriers=tiles.stages),
            summed=plgpu.Barrier(num_arrivals=tiles.split - 1) if tiles.split > 1 else None,
        )

        def body(x: Rows, weights: Weights, operands: Any, out: Any, shared: _Shared, scratch: Any) -> None:
            program = _Program(self, x, weights, shared)
            program.run(functools.partial(epilogue, program.tile, operands, out, scratch))

        cluster: Any = {"cluster": (tiles.split,), "cluster_names": ("part",)} if tiles.split > 1 else {}
        [out] = plgpu.kernel(
            body,
            out_type=[out_type],
            scratch_types=[shared, scratch],
            grid=(tiles.count,),
            grid_names=("tile",),
            kernel_name=self.name,
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane,
                unsafe_no_auto_barriers=True,  # the warps synchronise only where they exchange data
                reduction_scratch_bytes=0,
            ),
            **cluster,
        )(x, weights, operands)
        return out


class _Shared(NamedTuple):
    weights: Ref
    x: Ref
    partials: Ref  # the sums of the cluster's other programs
    transposed: Ref  # the total, as [rows, outputs]
    full: Ref
    summed: Ref


class _Program:
    def __init__(self, product: Product, x: Ref, weights: Ref, shared: _Shared) -> None:
        self.product, self.tiles, self.shared = product, product.tiles, shared
        self.x, self.weights = x, weights  # a `Rows` and a `Weights` of refs
        self.tile = lax.axis_index("tile")
        self.part = lax.axis_index("part") if self.tiles.split > 1 else 0
        self.height = self.tiles.outputs // (1 + product.halves)
        (outputs, columns), tile = weights.matrix.shape[-2:], self.tile
        self.experts: list[Index] = []  # of each step, all read before the first is needed
        if weights.experts is not None and product.experts_along == 0:
            slot, tile = (f(tile, np.int32(outputs // self.tiles.outputs)) for f in (lax.div, lax.rem))
            self.experts = [weights.experts[slot]]
        elif weights.experts is not None:
            slots = (divide(self.first_column(step), columns) for step in range(self.tiles.steps))
            self.experts = [weights.experts[slot] for slot in slots]
        offsets = (0, outputs // 2) if product.halves else (0,)
        self.first_rows = [offset + tile * self.height for offset in offsets]

    def first_column(self, step: Index) -> Index:
        """A cluster's programs interleave their columns, so their first loads lie in the first columns."""
        return (step * self.tiles.split + self.part) * self.tiles.chunk

    def run(self, start_epilogue: Callable[[], Callable[[Strips], None]]) -> None:
        tiles = self.tiles
        for step in range(tiles.stages):
            self.load(step, step)
        squares = None if self.x.squares is None else strips.load(self.x.squares)
        bias = self.load_bias()
        finish = start_epilogue()
        if isinstance(self.weights.matrix, Quantized):
            mine = self.multiply_codes()
        else:
            mine = pl.run_scoped(self.multiply, plgpu.ACC((tiles.outputs, tiles.rows), jnp.float32))
        if self.weights.prefetched is not None:
            self.prefetch(self.weights.prefetched)

        def run_epilogue() -> None:
            sums = self.reduce_splits(mine)
            if squares is not None:
                factor = self.inverse_rms(squares)
                sums = [strip * factor for strip in sums]
            if bias is not None:
                sums = [strip + strips.each_row(b, tiles.rows) for strip, b in zip(sums, bias, strict=True)]
            finish(sums)

        if tiles.split == 1:
            run_epilogue()
        else:
            lax.cond(self.part == 0, run_epilogue, lambda: self.send(mine))

    def locate(self, step: Index) -> tuple[tuple[Index, ...], Index]:
        """A step's expert, if there are any, and its first column in that matrix."""
        if not self.experts:
            return (), self.first_column(step)
        expert = self.experts[0]
        for later, its in enumerate(self.experts[1:], 1):
            expert = jnp.where(step == later, its, expert)
        first, columns = self.first_column(step), self.weights.matrix.shape[2]
        return (expert,), first - divide(first, columns) * columns

    def load(self, step: Index, stage: Index) -> None:
        tiles, shared, (expert, start) = self.tiles, self.shared, self.locate(step)
        width, columns = shared.weights.shape[2], pl.ds(self.first_column(step), tiles.chunk)
        own = pl.ds(divide(start, tiles.chunk) * width, width)
        for half, first in enumerate(self.first_rows):
            source = _stored(self.weights.matrix).at[*expert, pl.ds(first, self.height), own]
            target = shared.weights.at[stage, pl.ds(half * self.height, self.height)]
            plgpu.copy_gmem_to_smem(source, target, shared.full.at[stage])
        # TMA gives zeros for absent rows. The start is traced, or the slice would be refused as too long.
        rows = pl.ds(pl.multiple_of(self.tile * 0, ROW_TILE), tiles.rows)
        plgpu.copy_gmem_to_smem(self.x.values.at[rows, columns], shared.x.at[stage], shared.full.at[stage])

    def load_bias(self) -> Strips | None:
        if (bias := self.weights.bias) is None:
            return None
        return [b for first in self.first_rows for b in strips.load_vector(bias, first, self.height)]

    def for_each_step[T](self, work: Callable[[Index, Ref, Ref, T], T], state: T) -> T:
        """`work` takes the step, its weights and its part of the input, and is then done with them."""
        tiles, shared = self.tiles, self.shared

        def one_step(step: Index, state: T, *, refill: bool) -> T:
            stage = lax.rem(step, np.int32(tiles.stages))
            plgpu.barrier_wait(shared.full.at[stage])
            state = work(step, shared.weights.at[stage], shared.x.at[stage], state)
            if refill:
                strips.sync_warps()
                self.load(step + tiles.stages, stage)
            return state

        if refills := np.int32(tiles.steps - tiles.stages):
            state = lax.fori_loop(np.int32(0), refills, functools.partial(one_step, refill=True), state)
        return lax.fori_loop(refills, np.int32(tiles.steps), functools.partial(one_step, refill=False), state)

    def multiply(self, acc: Ref) -> jax.Array:
        def work(_: Index, weights: Ref, x: Ref, __: None) -> None:
            plgpu.wgmma(acc, weights, x.T)
            plgpu.wgmma_wait(0)

        self.for_each_step(work, None)
        return acc[...]

    def multiply_codes(self) -> jax.Array:
        tiles, matrix = self.tiles, self.weights.matrix
        rows = [first + i for first in self.first_rows for i in range(0, self.height, UNIT)]

        def factors(step: Index) -> Any:
            expert, first = self.locate(step)
            return quantized.load_factors(matrix, expert, rows, first, tiles.chunk)

        def work(step: Index, codes: Ref, x: Ref, state: Any) -> Any:
            following, (totals, own) = factors(jnp.minimum(step + 1, np.int32(tiles.steps - 1))), state
            return quantized.add_step(totals, matrix, codes, x, own), following

        start = [fragments.zeros(UNIT, tiles.rows)] * len(rows), factors(0)
        return jnp.concatenate(self.for_each_step(work, start)[0])

    def prefetch(self, matrix: Ref) -> None:
        (outputs, columns), tiles = matrix.shape, self.tiles
        height = min(pl.cdiv(outputs, tiles.count * tiles.split), _MAX_BOX)
        rows = pl.ds((self.tile * tiles.split + self.part) * height, height)
        wanted = min(max(round(PREFETCH_BYTES / (matrix.dtype.itemsize * outputs * UNIT)), 1) * UNIT, columns)
        width = min(wanted, _MAX_BOX)
        for box in range(wanted // width):
            plgpu.async_prefetch(matrix.at[rows, pl.ds(box * width, width)])

    def send(self, sums: jax.Array) -> None:
        target = self.shared.partials.at[self.part - 1]
        plgpu.async_store_smem(
            sums, target, self.shared.summed, cluster_idx=jnp.int32(0), cluster_dim="part", optimized=False
        )

    def reduce_splits(self, total: jax.Array) -> Strips:
        shared = self.shared
        if self.tiles.split > 1:
            plgpu.barrier_wait(shared.summed)
        for other in range(self.tiles.split - 1):
            total += plgpu.load(shared.partials.at[other], layout=plgpu.Layout.WGMMA, optimized=False)
        shared.transposed.T[...] = plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED)
        strips.sync_warps()
        return strips.load(shared.transposed)

    def inverse_rms(self, squares: Strips) -> jax.Array:
        columns = self.weights.matrix.shape[-1]
        index = plgpu.broadcasted_iota(jnp.int32, squares[0].shape, 1, layout=strips.LAYOUT)
        written = [jnp.where(index < columns // UNIT - n * STRIP, x, 0.0) for n, x in enumerate(squares)]
        return strips.each_column(lax.rsqrt(strips.row_sums(written) * (1 / columns) + self.product.eps))


def _stored(matrix: Any) -> Any:
    return matrix.codes if isinstance(matrix, Quantized) else matrix
