"""The main loop of the dense and the grouped products: persistent, a producer and two consumer warpgroups.

A step multiplies slabs of 64 x 64: each consumer has one of its own, and they share four. Two programs form a
cluster, and each reads half of those four for both.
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
from jax.typing import DTypeLike

from pallas_kernels.common.masking import Index
from pallas_kernels.hopper import copies, wgmma
from pallas_kernels.hopper.memory import Matrices, views
from pallas_kernels.hopper.pipeline import Ring
from pallas_kernels.hopper.wgmma import SLAB, SLAB_BYTES, Matrix
from pallas_kernels.mosaic.operands import static
from pallas_kernels.mosaic.refs import Ref

OWN, SHARED, STAGES = 2, 4, 4
SLOTS = 2  # slabs, through which a consumer's results leave
BOX_BYTES = SLAB * SLAB_BYTES

type Run = Callable[[Index, Index], None]  # starts a tile's steps from the first up to the second


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MainLoop:
    ring: Ring
    staging: Matrices
    cluster: int = static()

    @classmethod
    def of(cls, dtype: DTypeLike, cluster: int) -> "MainLoop":
        """The scratch types."""
        both = functools.partial(plgpu.ClusterBarrier, collective_axes=("member",))
        freed: Any = both if cluster > 1 else plgpu.Barrier
        stages = Matrices.of((STAGES, (OWN + SHARED) * SLAB, SLAB), dtype)
        ring = Ring(
            [stages], plgpu.Barrier(num_barriers=STAGES), freed(num_arrivals=OWN, num_barriers=STAGES), None
        )
        return cls(ring, Matrices.of((OWN, SLOTS * SLAB, SLAB), dtype), cluster)

    def own_start(self, block: Index, slab: Index) -> Index:
        """Where one of this program's own slabs starts, in a cluster's `block` of that side."""
        member = lax.axis_index("member") if self.cluster > 1 else 0
        return ((block * self.cluster + member) * OWN + slab) * SLAB

    def copy(
        self, turn: Index, array: Ref, corner: Callable[[Index], Any], *, shared: bool, slabs: Index
    ) -> None:
        """`corner` gives each slab's place in `array`."""
        stage, plain = self.ring.stage(turn), views(self.ring.buffers[0].buffer)[1]
        for slab in copies.own_pieces(SHARED if shared else OWN):
            target = plain.at[stage, pl.ds((slab + OWN * shared) * SLAB, SLAB)]
            is_shared = shared and self.cluster > 1
            copies.copy(array, corner(slab), target, self.ring.filled.at[stage], slab < slabs, is_shared)

    def arrive(self, turn: Index, slabs: Index, *, gathered: bool = False) -> None:
        copies.arrive(self.ring.filled.at[self.ring.stage(turn)], slabs * BOX_BYTES, gathered=gathered)

    def drain(self, done: Index) -> None:
        """The producer's last act: a program must outlive the other's arrivals at its barriers."""
        for turn in range(STAGES):
            self.ring.claim(done + turn)

    def sums(
        self,
        done: Index,
        steps: Index,
        width: int,
        operands: Callable[[Matrix, Index], Any],
        interleave: Callable[[Run], None] | None = None,
        codes: str | None = None,
    ) -> jax.Array:
        """[64, width] in 16 bits. `operands` gives a step's two from its stage.

        `interleave` starts all steps in order. What it does between them overlaps the last one started.
        """

        def multiply(accumulator: Ref) -> jax.Array:
            def run(first: Index, end: Index) -> None:
                @pl.loop(first, end)
                def _(step: Index) -> None:
                    left, right = operands(self.ring.wait(done + step)[0], step)
                    wgmma.multiply(accumulator, left, right, codes)
                    plgpu.wgmma_wait(1)
                    pl.when(step > 0)(lambda: self.ring.free(done + step - 1))

            if interleave is None:
                run(np.int32(0), steps)
            else:
                interleave(run)
            return accumulator[...]

        total = pl.run_scoped(multiply, plgpu.ACC((SLAB, width), jnp.float32))
        pl.when(steps > 0)(lambda: self.ring.free(done + steps - 1))
        return total.astype(self.staging.buffer.dtype)

    def slot(self, number: Index) -> tuple[Matrix, Ref]:
        """This consumer's, taken in rotation: as its registers see it, and as TMA does."""
        consumer, own = lax.axis_index("warpgroup"), number & SLOTS - 1
        plain = views(self.staging.buffer)[1].at[consumer, wgmma.rows_of(own)]
        return self.staging.at(consumer).rows(own * SLAB), plain

    def stage(self, number: Index, tile: jax.Array, *, transposed: bool) -> Ref:
        """Puts a tile into a slot that TMA has read, and gives that for TMA to send."""
        slot, plain = self.slot(number)
        if transposed:
            copies.store_transposed(tile, slot)
        else:
            slot.slab()[...] = tile
        plgpu.commit_smem()
        return plain
