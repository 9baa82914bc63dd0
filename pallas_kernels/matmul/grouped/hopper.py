"""Grouped products for capability 9.x, on `matmul.hopper.mainloop`. Rows that are gathered need no cluster.

    product   own: 64 columns of the weights       shared: up to 256 rows of one group
    outer     own: 64 columns of one side          shared: 256 columns of the other; a step is 64 rows

The rows are wgmma's N side, which can be chosen for each tile, so a group is padded only to 32 rows.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.contract import Hardware
from pallas_kernels.common.masking import Index
from pallas_kernels.common.varying import vary_like
from pallas_kernels.hopper import copies, pipeline
from pallas_kernels.hopper.memory import span
from pallas_kernels.hopper.wgmma import SLAB, Matrix
from pallas_kernels.matmul.grouped import Rows, schedule
from pallas_kernels.matmul.grouped.schedule import TALLEST, UNIT, Schedule, Work
from pallas_kernels.matmul.hopper.mainloop import OWN, SHARED, SLOTS, MainLoop
from pallas_kernels.mosaic import launching
from pallas_kernels.mosaic.refs import Ref


def product(x: Rows, weights: jax.Array, sizes: jax.Array, transposed: bool, hardware: Hardware) -> jax.Array:
    outputs, cluster = weights.shape[2 - transposed], 2 if x.sources is None else 1
    work = schedule.of_product(sizes, x.count, pl.cdiv(outputs, cluster * OWN * SLAB))
    codes = None
    if x.array.dtype.itemsize == 1:  # the copies move pairs, and only the tensor cores know
        codes = ".".join("e5m2" if y.dtype == jnp.float8_e5m2 else "e4m3" for y in (weights, x.array))
        weights, x = weights.view(x.result_dtype), x._replace(array=x.array.view(x.result_dtype))
    kernel = functools.partial(_Product, transposed=transposed, codes=codes)
    return _launch("grouped_product", kernel, weights, x, work, (x.count, outputs), cluster, hardware)


def outer(left: Rows, right: Rows, sizes: jax.Array, hardware: Hardware) -> jax.Array:
    flipped = right.sources is not None
    own, shared = (right, left) if flipped else (left, right)
    work = schedule.of_outer(sizes, pl.cdiv(own.width, 2 * OWN * SLAB), pl.cdiv(shared.width, TALLEST))
    kernel, shape = functools.partial(_Outer, flipped=flipped), (len(sizes), left.width, right.width)
    return _launch("grouped_outer", kernel, own, shared, work, shape, 2, hardware)


def _launch(
    name: str,
    kernel: Callable[..., "_Kernel"],
    own: Any,
    shared: Rows,
    work: Schedule,
    shape: tuple[int, ...],
    cluster: int,
    hardware: Hardware,
) -> jax.Array:
    dtype, programs = shared.array.dtype, min(hardware.multiprocessors // cluster, work.most)

    def body(operands: Any, out: Ref, loop: MainLoop) -> None:
        kernel(*operands, out, loop, programs).run()

    body.__name__ = name
    scratch = MainLoop.of(dtype, cluster)
    run = launching.launch(body, jax.ShapeDtypeStruct(shape, dtype), scratch, programs, OWN + 1, cluster)
    return vary_like(run((own, shared, work)), (own, shared, work))


@dataclasses.dataclass
class _Kernel:
    own: Any
    shared: Any  # `Rows` of refs
    schedule: Schedule
    out: Ref
    loop: MainLoop
    programs: int

    def steps(self, work: Work) -> Index:
        raise NotImplementedError

    def load(self, work: Work, done: Index) -> None:
        raise NotImplementedError

    def compute(self, work: Work, done: Index) -> None:
        raise NotImplementedError

    def run(self) -> None:
        def for_each(job: Callable[[Work, Index], None]) -> Index:
            def one(work: Work, done: Index) -> Index:
                job(work, done)
                return done + self.steps(work)

            return self.schedule.for_each(lax.axis_index("program"), self.programs, one)

        consumers = OWN, 224, lambda: for_each(self.compute)
        pipeline.specialise(consumers, (1, 56, lambda: self.loop.drain(for_each(self.load))))

    def own_column(self, work: Work, slab: Index) -> Index:
        return self.loop.own_start(work.own, slab)

    def store(self, sums: jax.Array, send: Callable[[Ref, int], None], *, transposed: bool) -> None:
        """`send` takes each slab's plain view, and its first column of `sums`."""
        for number, first in enumerate(range(0, sums.shape[1], SLAB)):
            plgpu.wait_smem_to_gmem(SLOTS - 1 if number else 0, wait_read_only=True)
            send(self.loop.stage(number, sums[:, first : first + SLAB], transposed=transposed), first)
            plgpu.commit_smem_to_gmem_group()


@dataclasses.dataclass
class _Product(_Kernel):
    transposed: bool
    codes: str | None

    def steps(self, work: Work) -> Index:
        """The rows past the last group take none, and so become 0."""
        return jnp.where(work.group < self.own.shape[0], np.int32(pl.cdiv(self.shared.width, SLAB)), 0)

    def load(self, work: Work, done: Index) -> None:
        x, is_gathered, slabs = self.shared, self.shared.sources is not None, (work.rows + SLAB - 1) >> 6
        sources = copies.look_up(x.sources, work.first, work.rows, TALLEST) if is_gathered else None

        @pl.loop(np.int32(0), self.steps(work))
        def _(step: Index) -> None:
            turn, k = done + step, step * SLAB

            def weights(slab: Index) -> tuple[Index, ...]:
                return work.group, *(k, self.own_column(work, slab))[:: -1 if self.transposed else 1]

            [stage] = self.loop.ring.claim(turn)
            self.loop.copy(turn, self.own, weights, shared=False, slabs=OWN)
            if is_gathered:
                for first in range(0, min(TALLEST, x.count), SLAB):
                    target = stage.rows(OWN * SLAB + first)
                    pl.when(first < work.rows)(
                        functools.partial(copies.gather, x.array, sources, k, target, first)
                    )
            else:
                self.loop.copy(
                    turn, x.array, lambda slab: (work.first + slab * SLAB, k), shared=True, slabs=slabs
                )
            self.loop.arrive(turn, OWN if is_gathered else OWN + slabs, gathered=is_gathered)

    def compute(self, work: Work, done: Index) -> None:
        consumer = lax.axis_index("warpgroup")

        def send(slab: Ref, first: int) -> None:
            """TMA's boxes have fixed sizes, so the last rows go in powers of two."""
            count, columns = jnp.clip(work.rows - first, 0, SLAB), span(self.own_column(work, consumer), SLAB)

            def send_rows(start: Index, size: int) -> None:
                target = self.out.at[pl.ds(work.first + first + start, size), columns]
                plgpu.copy_smem_to_gmem(slab.at[pl.ds(start, size)], target, commit_group=False)

            for size in (SLAB >> i for i in range(SLAB.bit_length()) if SLAB >> i <= self.shared.count):
                pl.when(count & size != 0)(functools.partial(send_rows, count & -2 * size, size))

        def of_height(height: int) -> None:
            def operands(stage: Matrix, _: Index) -> tuple[Matrix, Matrix]:
                if self.shared.sources is not None:
                    copies.see_gathered()
                weights = stage.rows(consumer * SLAB)
                return weights if self.transposed else weights.T, stage.rows(OWN * SLAB, height).T

            sums = self.loop.sums(done, self.steps(work), height, operands, codes=self.codes)
            if self.shared.scale is not None:
                sums *= self.shared.scale[0].astype(sums.dtype)
            self.store(sums, send, transposed=True)

        for height in range(UNIT, min(TALLEST, self.shared.count + UNIT - 1) + 1, UNIT):
            pl.when(work.rows + (-work.rows & UNIT - 1) == height)(functools.partial(of_height, height))


@dataclasses.dataclass
class _Outer(_Kernel):
    flipped: bool  # the result is the shared side's columns by the own side's

    def steps(self, work: Work) -> Index:
        return (work.rows + SLAB - 1) >> 6

    def load(self, work: Work, done: Index) -> None:
        def load_step(step: Index, *, is_whole: bool) -> None:
            """Past a group's end both sides must be 0, which TMA cannot do."""
            turn, first, left = done + step, work.first + step * SLAB, work.rows - step * SLAB
            sides = (self.own, self.own_column(work, 0), OWN), (self.shared, work.shared * TALLEST, SHARED)
            by_tma = [is_whole and x.sources is None for x, _, _ in sides]
            rows = [
                None if is_copied else copies.look_up(x.sources, first, left, SLAB)
                for is_copied, (x, _, _) in zip(by_tma, sides, strict=True)
            ]
            [stage] = self.loop.ring.claim(turn)
            for side, (x, column, slabs) in enumerate(sides):
                if by_tma[side]:
                    corner = functools.partial(lambda start, slab: (first, start + slab * SLAB), column)
                    self.loop.copy(turn, x.array, corner, shared=bool(side), slabs=slabs)
                else:
                    copies.gather(x.array, rows[side], column, _side_by_side(stage, side * OWN, slabs))
            self.loop.arrive(turn, OWN * by_tma[0] + SHARED * by_tma[1], gathered=not all(by_tma))

        pl.loop(np.int32(0), whole := work.rows >> 6)(functools.partial(load_step, is_whole=True))
        pl.when(whole < self.steps(work))(lambda: load_step(whole, is_whole=False))

    def compute(self, work: Work, done: Index) -> None:
        consumer = lax.axis_index("warpgroup")

        def operands(stage: Matrix, step: Index) -> tuple[Matrix, Matrix]:
            pl.when(self.own.sources is not None or step == work.rows >> 6)(copies.see_gathered)
            return _side_by_side(stage, consumer, 1).T, _side_by_side(stage, OWN, SHARED)

        def send(slab: Ref, first: int) -> None:
            starts = self.own_column(work, consumer), work.shared * TALLEST + first
            box = (span(start, SLAB) for start in starts[:: -1 if self.flipped else 1])
            plgpu.copy_smem_to_gmem(slab, self.out.at[work.group, *box], commit_group=False)

        self.store(self.loop.sums(done, self.steps(work), TALLEST, operands), send, transposed=self.flipped)


def _side_by_side(stage: Matrix, first: Index, slabs: int) -> Matrix:
    return Matrix(stage.buffer, SLAB, (SLAB, slabs * SLAB), first * SLAB, in_cluster=True)
