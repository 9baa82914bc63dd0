"""`x @ W.T` for a quantised W and many rows, on capability 9.x: persistent, with a producer and consumers.

The weights are wgmma's left operand, so a tile is 64 outputs for each consumer by up to 256 rows. A step
takes a slab of codes, 128 bytes of each output, and the slabs of x that it spans. Each has a ring of its own.

    x in 16 bits   Codes are widened in registers, while the last slab's product runs. A group's scale
                   multiplies the weights, which rounds them. A channel's multiplies the sums.
    x in fp8       The tensor cores read the codes. They add in 14 bits, so each step's sums start from 0.

Where the inputs are split to fill the card, XLA adds the parts, in a fixed order. Sharing x within a cluster
did not help.

The interpreter runs neither `write_transposed` nor `fp8_multiply`; tests/kernels/quantized_twins.py has them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir.dialects import arith, vector
from jax.typing import DTypeLike

from pallas_kernels.common import jax_internals
from pallas_kernels.common.contract import FP8, Hardware
from pallas_kernels.common.masking import Index, divide
from pallas_kernels.common.varying import vary_like
from pallas_kernels.hopper import copies, memory, pipeline, wgmma
from pallas_kernels.hopper.memory import Matrices, slab_columns, span, views
from pallas_kernels.hopper.pipeline import Ring
from pallas_kernels.hopper.wgmma import SLAB, Matrix
from pallas_kernels.matmul.grouped import cut
from pallas_kernels.matmul.quantized import Quantized, hopper_plan, widening
from pallas_kernels.matmul.quantized.hopper_plan import Plan, step_inputs
from pallas_kernels.matmul.quantized.row_rounding import round_rows
from pallas_kernels.mosaic import launching
from pallas_kernels.mosaic.fragments import ROWS, STRIP, TILE, along_rows, load_centre, load_per_row, zeros
from pallas_kernels.mosaic.refs import Ref

# By the consumers: the registers of a consumer's thread, and of the producer's.
REGISTERS = {2: (232, 40), 3: (152, 40), 4: (112, 32)}
BAND = 8  # tiles of rows that a wave covers, so that its operands meet in L2
SLOTS = 2  # slabs, through which a consumer's results leave


class _Operands(NamedTuple):
    x: Any
    codes: Any
    by_group: Sequence[Any]  # the scales and any zeros, which come with each step's codes
    by_output: Any  # otherwise float32 [experts..., outputs]. This and the next are padded.
    by_row: Any  # float32 [rows], for x in fp8
    tiles: Any  # for experts, int32 [3, tiles]: the expert, the first row and the end of each


class _Work(NamedTuple):
    expert: tuple[Index, ...]  # or nothing
    first: Index  # row
    end: Index
    output: Index
    split: Index
    steps: Index


def product(
    x: jax.Array,
    weights: Quantized,
    out_dtype: DTypeLike,
    hardware: Hardware,
    in_fp8: bool = False,
    gate: str | None = None,
) -> jax.Array:
    """[rows, outputs], for a call that `hopper_plan.refusal` lets through. `in_fp8` runs `round_rows`."""
    plan = hopper_plan.plan(len(x), weights, hardware, in_fp8=in_fp8)
    x, by_row = round_rows(x, gate) if in_fp8 else (x, None)
    return _launch(x, weights, by_row, None, plan, out_dtype)


def grouped_product(x: jax.Array, weights: Quantized, sizes: jax.Array, hardware: Hardware) -> jax.Array:
    """Each group of rows with its own matrix, and no other is read. Later rows are 0."""
    plan = hopper_plan.plan(len(x), weights, hardware)
    tiles = cut(sizes, len(x), plan.rows)
    table = jnp.stack([tiles.group, tiles.first, tiles.first + tiles.rows])
    out = _launch(x, weights, None, table, plan, x.dtype)
    return jnp.where(jnp.arange(len(x), dtype=jnp.int32)[:, None] < sizes.sum(), out, 0)


def _launch(
    x: jax.Array, weights: Quantized, by_row: Any, tiles: Any, plan: Plan, out_dtype: DTypeLike
) -> jax.Array:
    def padded(scales: jax.Array, tile: int) -> jax.Array:
        widths = [(0, 0)] * (scales.ndim - 1) + [(0, -scales.shape[-1] % tile)]
        return jnp.pad(scales.astype(jnp.float32), widths)

    by_group, by_output = [a for a in (weights.scales, weights.zeros) if a is not None], None
    if not hopper_plan.has_groups(weights):
        by_group, by_output = [], padded(weights.scales[..., 0, :], ROWS)
    by_row = None if by_row is None else padded(by_row, plan.rows)
    operands = _Operands(x, weights.codes, by_group, by_output, by_row, tiles)
    dtype = jnp.dtype(jnp.float32 if plan.splits > 1 else out_dtype)

    def slabs(stages: int, rows: int, like: jax.Array) -> Matrices:
        shape = stages, rows, slab_columns(like.dtype)
        return Matrices(memory.rows_buffer(shape, like.dtype), shape)

    lines = hopper_plan.step_lines(weights)
    vectors = [plgpu.SMEM((plan.code_stages, lines, plan.outputs), a.dtype) for a in by_group]
    ring = functools.partial(Ring.of, readers=plan.consumers, writers=1)  # one arrival is for all copies
    # TMA cannot stop at a group's end, and float32 fills whole sectors straight from the registers.
    is_staged = tiles is None and dtype.itemsize == 2
    scratch = (
        ring(slabs(plan.code_stages, plan.outputs, weights.codes), *vectors),
        ring(slabs(plan.x_stages, plan.slab_rows, x)),
        Matrices.of((plan.consumers, SLOTS * SLAB, SLAB), dtype) if is_staged else None,
    )

    def hopper_quantized(refs: _Operands, out: Ref, scratch: tuple[Ring, Ring, Matrices | None]) -> None:
        _Kernel(refs, out, *scratch, weights, plan).run()

    result = jax.ShapeDtypeStruct((plan.splits, len(x), weights.shape[-2]), dtype)
    run = launching.launch(hopper_quantized, result, scratch, plan.programs, plan.consumers + 1)
    parts = vary_like(run(operands), operands)
    return parts.sum(0).astype(out_dtype) if plan.splits > 1 else parts[0]


@dataclasses.dataclass
class _Kernel:
    refs: _Operands
    out: Ref
    codes: Ring
    x: Ring
    staging: Matrices | None
    like: Quantized
    plan: Plan

    def __post_init__(self) -> None:
        self.dtype, self.inputs = self.refs.x.dtype, step_inputs(self.like)
        _, height, width = self.x.buffers[0].shape
        self.slabs = list(itertools.product(range(0, self.plan.rows, height), range(0, self.inputs, width)))

    def run(self) -> None:
        consumer, producer = REGISTERS[self.plan.consumers]
        pipeline.specialise(
            (self.plan.consumers, consumer, lambda: self.for_each(self.compute)),
            (1, producer, lambda: self.for_each(self.load)),
        )

    def for_each(self, job: Callable[[_Work, Index], None]) -> None:
        """`job` also takes the count of earlier steps."""
        plan, tiles, (*_, outputs, inputs) = self.plan, self.refs.tiles, self.like.shape
        height = pl.cdiv(self.out.shape[1], plan.rows) if tiles is None else tiles.shape[1]
        width, program = pl.cdiv(outputs, plan.outputs) * plan.splits, lax.axis_index("program")

        def one(turn: Index, done: Index) -> Index:
            number = program + turn * plan.programs
            top = divide(number, BAND * width) * BAND
            within, rows = number - top * width, jnp.minimum(height - top, BAND)
            across = lax.div(within, rows)
            down, block = top + within - across * rows, divide(across, plan.splits)
            split, output = across - block * plan.splits, block * plan.outputs
            steps = jnp.minimum(pl.cdiv(inputs, self.inputs) - split * plan.steps, plan.steps)
            steps = lax.optimization_barrier(steps)  # or a short loop is unrolled, and the producer spills
            if tiles is None:
                job(_Work((), down * plan.rows, self.out.shape[1], output, split, steps), done)
                return done + steps
            work = _Work((tiles[0, down],), tiles[1, down], tiles[2, down], output, split, steps)
            pl.when(work.first < work.end)(lambda: job(work, done))
            return done + jnp.where(work.first < work.end, steps, 0)

        turns = divide(height * width + (plan.programs - 1) - program, plan.programs)
        lax.fori_loop(np.int32(0), turns, one, np.int32(0))

    def load(self, work: _Work, done: Index) -> None:
        def fill(ring: Ring, turn: Index, *sources: tuple[Ref, tuple[Index, ...]]) -> None:
            _, *vectors = ring.claim(turn)
            barrier = ring.filled.at[ring.stage(turn)]
            targets = [views(ring.buffers[0].buffer)[1].at[ring.stage(turn)], *vectors]
            for i, ((array, corner), target) in enumerate(zip(sources, targets, strict=True)):
                copies.copy(array, corner, target, barrier, warp == 0, swizzled=i == 0)
            copies.arrive(barrier, sum(x.size * x.dtype.itemsize for x in targets))

        refs, [warp] = self.refs, copies.own_pieces(1)

        @pl.loop(np.int32(0), work.steps)
        def _(step: Index) -> None:
            at = (work.split * self.plan.steps + step) * self.inputs
            fill(
                self.codes,
                done + step,
                (refs.codes, (*work.expert, work.output, divide(at, self.like.codes_an_element))),
                *((a, (*work.expert, divide(at, self.like.group), work.output)) for a in refs.by_group),
            )
            for i, (row, column) in enumerate(self.slabs):
                fill(self.x, (done + step) * len(self.slabs) + i, (refs.x, (work.first + row, at + column)))

    def wait(self, ring: Ring, turn: Index) -> list[Ref]:
        slab, *vectors = ring.wait(turn)
        return [slab.buffer, *vectors]

    def compute(self, work: _Work, done: Index) -> None:
        refs, consumer = self.refs, lax.axis_index("warpgroup")
        output = work.output + consumer * ROWS
        scale = None
        if refs.by_output is not None:
            start = jnp.minimum(output, refs.by_output.shape[-1] - ROWS)  # a tile may reach past the last
            scale = load_per_row(refs.by_output.at[*work.expert, pl.ds(start, ROWS)])
        sums = (self.fp8_sums if self.dtype == FP8 else self.widened_sums)(work.steps, done)
        for number, first in enumerate(range(0, self.plan.rows, SLAB)):
            tile, row = sums[:, first : first + SLAB], work.first + first
            if scale is not None:
                tile *= along_rows(scale, tile.shape[1])
            if refs.by_row is not None:
                tile *= load_centre(refs.by_row.at[pl.ds(row, tile.shape[1])])
            if self.staging is None:
                write_transposed(self.out.at[work.split], (row, output), work.end, tile)
                continue
            slot = number % SLOTS * SLAB
            plgpu.wait_smem_to_gmem(SLOTS - 1 if number else 0, wait_read_only=True)
            copies.store_transposed(tile.astype(self.out.dtype), self.staging.at(consumer).rows(slot))
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(
                views(self.staging.buffer)[1].at[consumer, pl.ds(slot, tile.shape[1])],
                self.out.at[0, span(row, tile.shape[1]), span(output, ROWS)],
            )

    def fp8_sums(self, steps: Index, done: Index) -> jax.Array:
        own, shape = wgmma.rows_of(lax.axis_index("warpgroup")), (ROWS, self.plan.slab_rows)

        def step(turn: Index, totals: list[jax.Array]) -> list[jax.Array]:
            def multiply(x: Ref, sums: Ref) -> jax.Array:
                fp8_multiply(sums, codes.at[own], x)
                return sums[...]

            [codes], added = self.wait(self.codes, turn), []
            for i, total in enumerate(totals):
                # This wait also keeps ptxas from starting the product before the last one's sums are added.
                [x] = self.wait(self.x, x_turn := turn * len(totals) + i)
                sums = pl.run_scoped(functools.partial(multiply, x), plgpu.ACC(shape, jnp.float32))
                self.x.free(x_turn)
                if i == len(totals) - 1:
                    self.codes.free(turn)
                added.append(lax.optimization_barrier(total + sums))
            return added

        empty = [zeros(*shape)] * len(self.slabs)
        return jnp.concatenate(lax.fori_loop(done, done + steps, step, empty), axis=1)

    def widened_sums(self, steps: Index, done: Index) -> jax.Array:
        own, like = wgmma.rows_of(lax.axis_index("warpgroup")), self.like
        columns = SLAB // like.codes_an_element

        def multiply(sums: Ref) -> jax.Array:
            @pl.loop(done, done + steps)
            def _(turn: Index) -> None:
                slab, *vectors = self.wait(self.codes, turn)
                codes = plgpu.load(slab.at[own], layout=TILE)
                lines = range(pl.cdiv(self.inputs, like.group))
                groups = [self.group(*(load_per_row(a.at[line, own]) for a in vectors)) for line in lines]
                for i, (_, first) in enumerate(self.slabs):
                    strips = widening.widen(codes[:, i * columns : (i + 1) * columns], like.kind, self.dtype)
                    left = [groups[(first + j * STRIP) // like.group](x) for j, x in enumerate(strips)]
                    [x] = self.wait(self.x, x_turn := turn * len(self.slabs) + i)
                    plgpu.wgmma(sums, jnp.concatenate(left, axis=1), x.T)
                    plgpu.wgmma_wait(1)
                    pl.when(i > 0 or turn > done)(functools.partial(self.x.free, x_turn - 1))
                self.codes.free(turn)  # with no fence: products have started on all that was loaded

            return sums[...]

        total = pl.run_scoped(multiply, plgpu.ACC((ROWS, self.plan.rows), jnp.float32))
        self.x.free((done + steps) * len(self.slabs) - 1)
        return total

    def group(self, scale: Any = None, zero: Any = None) -> Callable[[jax.Array], jax.Array]:
        """What makes weights of the widened strips that have this scale and zero point."""
        point = 8 if zero is None else along_rows(zero.astype(jnp.float32), STRIP).astype(self.dtype)
        excess = widening.offset(self.like.kind, self.dtype) + point
        # Rounded to x's dtype, a scale would bias its whole group.
        wide = self.dtype if scale is None or scale.dtype == self.dtype else jnp.float32

        def weights(strip: jax.Array) -> jax.Array:
            strip = strip - excess if self.like.kind == "int4" else strip
            if scale is None:
                return strip
            return (strip.astype(wide) * along_rows(scale.astype(wide), STRIP)).astype(self.dtype)

        return weights


def write_transposed(target: Ref, corner: tuple[Index, Index], end: Index, tile: jax.Array) -> None:
    """Rounds `tile.T` and stores it at `corner`, without rows from `end` on or columns past the last."""
    width, size = target.shape[1], target.dtype.itemsize
    column, row = (
        corner[1 - i] + plgpu.broadcasted_iota(jnp.int32, (ROWS, STRIP), i, layout=TILE) for i in (0, 1)
    )

    def emit(_: Any, memory: Any, *tiles: Any) -> None:
        places, rooms, values = (
            [vector.extract(x, [], [i]) for x in a.registers.flat for i in (0, 1)] for a in tiles
        )
        start, kind = jax_internals.memref_ptr(memory), memory.type.element_type
        addresses = [jax_internals.getelementptr(start, [place], kind) for place in places]
        for number, value in enumerate(values):
            below, own = number // len(places) * STRIP, number % len(places)
            wanted = arith.cmpi(arith.CmpIPredicate.sgt, rooms[own], mgpu.c(below, rooms[own].type))
            code = f"st.global.b{8 * size} [$0 + {below * width * size}], $1;"
            jax_internals.inline_ptx(code, addresses[own], value, predicate=wanted)

    bits = lax.bitcast_convert_type(tile.astype(target.dtype), f"uint{8 * size}")
    inlined = plgpu.inline_mgpu(arg_types=(plgpu.RefType(), TILE, TILE, TILE))(emit)
    inlined(target, row * width + column, jnp.where(column < width, end - row, 0), bits)


def fp8_multiply(sums: Ref, left: Ref, right: Ref) -> None:
    """Starts `sums = left @ right.T` of two slabs. `plgpu.wgmma` can only add, so it needs `sums` zeroed."""
    addresses = (Matrix(x, x.shape[0], x.shape).address() for x in (left, right))
    _FP8_PRODUCT.bind(sums, *(lax.shift_right_logical(x, np.int32(4)) for x in addresses))


def _fp8_instructions(sums: list[str], left: list[str], right: list[str]) -> str:
    lines = ["{ .reg .b32 low; .reg .b64 a, b;"]
    for k in range(0, wgmma.SLAB_BYTES, 32):
        for name, [low] in (("a", left), ("b", right)):
            lines += [
                f"add.s32 low, {low}, {k // wgmma.UNIT}; mov.b64 {name}, {{low, {wgmma.DESCRIPTOR_HIGH}}};"
            ]
        lines += [
            f"wgmma.mma_async.sync.aligned.m64n{2 * len(sums)}k32.f32.e4m3.e4m3"
            f" {{{', '.join(sums)}}}, a, b, {int(k > 0)}, 1, 1;"
        ]
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"])


_FP8_PRODUCT = jax_internals.accumulator_primitive("fp8_wgmma", _fp8_instructions)
