"""A dense product whose epilogue runs between the steps of the next tile.

A consumer rounds its finished sums to 16 bits, which fit in its registers beside the next tile's. After each
step that it starts, it does a piece of the epilogue. So the tensor cores never wait for one, and the tile
keeps the size at which they are fastest.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.contract import Hardware
from pallas_kernels.common.masking import Index, divide
from pallas_kernels.common.varying import vary_like
from pallas_kernels.hopper import pipeline
from pallas_kernels.hopper.memory import span
from pallas_kernels.hopper.wgmma import SLAB, Matrix
from pallas_kernels.matmul.hopper import TILE
from pallas_kernels.matmul.hopper.mainloop import OWN, SHARED, SLOTS, MainLoop, Run
from pallas_kernels.mosaic import launching
from pallas_kernels.mosaic.refs import Ref

CLUSTER = 2
BAND_BYTES = 16 * 2**20  # of the shorter side, which stay in L2 while the other passes
PIECE = 32  # columns, whose epilogue is shorter than a step

# The compiler must neither move a piece's arithmetic past a step, nor unroll steps, which spills registers.
pinned = lax.optimization_barrier

type Pause = Callable[..., None]


@dataclasses.dataclass(frozen=True)
class Tile:
    """A consumer's finished sums: 64 of the own side, by a block of the shared side."""

    sums: jax.Array
    own: Index  # the first of the 64
    block: Index
    loop: MainLoop
    landed: Ref  # a barrier for each consumer's slot, for an epilogue that reads through them
    run: Run  # the next tile's steps
    steps: int

    def for_slabs[State](
        self,
        job: Callable[[Index, Sequence[jax.Array], State, Pause], State],
        state: State,
        *,
        pauses: int,
        together: int = 1,
    ) -> State:
        """Calls `job` with a number, that slab of each of `together` parts of the sums, and its state.

        Each call must use up so many `pauses`. The next tile's steps are spread over the pauses.
        """
        count = SHARED // together
        each = self.steps // count

        def one(number: Index, carry: Any) -> Any:
            number = jnp.int32(number)  # with 64-bit types on, a loop of known length counts in those
            (slabs, state), bounds = carry, [pl.cdiv(i * each, pauses) for i in range(pauses + 1)]

            def pause(times: int = 1) -> None:
                if bounds[0] < bounds[times]:
                    self.run(pinned(number * each + bounds[0]), number * each + bounds[times])
                del bounds[:times]

            state = job(number, slabs[::count], state, pause)
            assert len(bounds) == 1, "a step would be left out"
            # Registers have no index, so the slabs move up in their parts.
            return [slabs[i + bool((i + 1) % count)] for i in range(SHARED)], state

        slabs = [self.sums[:, first : first + SLAB] for first in range(0, TILE, SLAB)]
        state = lax.fori_loop(np.int32(0), np.int32(count), one, (slabs, state))[1]
        if count * each < self.steps:
            self.run(pinned(jnp.int32(count * each)), np.int32(self.steps))
        return state

    def store(
        self, slot: Index, slab: jax.Array, out: Ref, start: Index, *, transposed: bool = False
    ) -> None:
        """`start` is on the shared side. Each store must take the next slot."""
        plgpu.wait_smem_to_gmem(SLOTS - 1, wait_read_only=True)
        target = box(out, start, self.own) if transposed else box(out, self.own, start)
        plgpu.copy_smem_to_gmem(self.loop.stage(slot, slab, transposed=transposed), target)


def box(array: Ref, row: Index, column: Index) -> Ref:
    return array.at[span(row, SLAB), span(column, SLAB)]


def product(
    epilogue: Callable[[Tile, Any, Any], None],
    own: jax.Array,
    shared: jax.Array,
    others: Any,
    out_type: Any,
    hardware: Hardware,
    *,
    own_is_transposed: bool = False,
    shared_start: Callable[[Index, Index], Index] = lambda block, slab: block * TILE + slab * SLAB,
) -> Any:
    """Hands each tile of `own @ shared.T` to `epilogue`, with the refs of `others` and of the results.

    `shared_start` gives the first row of a block's slab.
    """
    steps = pl.cdiv(shared.shape[1], SLAB)
    blocks = pl.cdiv(own.shape[own_is_transposed], TILE), pl.cdiv(len(shared), TILE)
    tiles, (height, width) = blocks[0] * blocks[1], sorted(blocks)
    band = pl.cdiv(height, pl.cdiv(height * TILE * shared.shape[1] * shared.dtype.itemsize, BAND_BYTES))
    programs = min(max(hardware.multiprocessors // CLUSTER, 1), tiles)

    def kernel(operands: Any, outputs: Any, scratch: tuple[MainLoop, Ref]) -> None:
        (own, shared, others), (loop, landed), program = operands, scratch, lax.axis_index("program")
        turns = divide(tiles - 1 - program, programs) + 1

        def blocks_of(turn: Index) -> tuple[Index, ...]:
            """Each band is walked column by column."""
            top = divide(tile := program + turn * programs, band * width) * band
            within, rows = tile - top * width, jnp.minimum(height - top, band)
            across = lax.div(within, rows)
            return (top + within - across * rows, across)[:: 1 if blocks[0] == height else -1]

        def load(turn: Index) -> None:
            own_block, block = blocks_of(turn)
            first = loop.own_start(own_block, 0)

            @pl.loop(np.int32(0), np.int32(steps))
            def _(step: Index) -> None:
                loop.ring.claim(at := turn * steps + step)
                k, order = step * SLAB, -1 if own_is_transposed else 1
                loop.copy(at, own, lambda i: (first + i * SLAB, k)[::order], shared=False, slabs=OWN)
                loop.copy(at, shared, lambda i: (shared_start(block, i), k), shared=True, slabs=SHARED)
                loop.arrive(at, np.int32(OWN + SHARED))

        def produce() -> None:
            pl.loop(np.int32(0), turns)(load)
            loop.drain(turns * steps)

        def consume() -> None:
            consumer = lax.axis_index("warpgroup")

            def factors(stage: Matrix, _: Index) -> tuple[Matrix, Matrix]:
                left = stage.rows(consumer * SLAB)
                return left.T if own_is_transposed else left, stage.rows(OWN * SLAB, TILE).T

            def multiply(turn: Index, interleave: Callable[[Run], None]) -> jax.Array:
                return pinned(loop.sums(turn * steps, steps, TILE, factors, interleave))

            def finish(turn: Index, sums: jax.Array, run: Run, steps: int) -> None:
                own_block, block = blocks_of(turn)
                tile = Tile(sums, loop.own_start(own_block, consumer), block, loop, landed, run, steps)
                epilogue(tile, others, outputs)

            def overlap(turn: Index, sums: jax.Array) -> jax.Array:
                return multiply(turn, lambda run: finish(turn - 1, sums, run, steps))

            first = multiply(np.int32(0), lambda run: run(pinned(jnp.int32(0)), np.int32(steps)))
            finish(turns - 1, lax.fori_loop(np.int32(1), turns, overlap, first), lambda *_: None, 0)

        pipeline.specialise((OWN, 240, consume), (1, 24, produce))

    kernel.__name__ = epilogue.__name__
    scratch = MainLoop.of(own.dtype, CLUSTER), plgpu.Barrier(num_barriers=OWN * SLOTS)
    run = launching.launch(kernel, (out_type,), scratch, programs, OWN + 1, CLUSTER)
    return vary_like(run((own, shared, others))[0], (own, shared))
