"""Warp specialisation: the warpgroups' roles, the ring buffers between them, and ping-pong barriers."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.masking import Index
from pallas_kernels.hopper import memory
from pallas_kernels.hopper.memory import Matrices, Rows
from pallas_kernels.mosaic.refs import Ref

REGISTERS, WARPGROUP = 65536, 128  # of a multiprocessor; threads


def specialise(*roles: tuple[int, int, Callable[[], None]]) -> None:
    """Runs each (warpgroups, registers a thread, work) on the next warpgroups in order."""
    warpgroup, first = lax.axis_index("warpgroup"), 0
    at_launch = REGISTERS // (WARPGROUP * sum(count for count, _, _ in roles))
    for count, registers, work in roles:

        @pl.when((warpgroup >= first) & (warpgroup < first + count))
        def _(registers: int = registers, work: Callable[[], None] = work) -> None:
            plgpu.set_max_registers(registers, action="increase" if registers > at_launch else "decrease")
            work()
            plgpu.wait_smem_to_gmem(0)

        first += count


class Ring(NamedTuple):
    """Buffers that writers fill and readers free in turn. `turn` counts from the kernel's start."""

    buffers: Sequence[Ref]  # each leads with the stage axis
    filled: Ref
    freed: Ref
    landed: Ref  # for a stage that its writer must mend before it is filled

    @classmethod
    def of(cls, *buffers: Ref, readers: int, writers: int | None = None) -> "Ring":
        """The scratch types. Without `writers`, TMA fills the buffers."""
        stages, arrivals = buffers[0].shape[0], writers or _copies(buffers)
        return cls(
            buffers,
            filled=plgpu.Barrier(num_arrivals=arrivals, num_barriers=stages),
            freed=plgpu.Barrier(num_arrivals=readers, num_barriers=stages),
            landed=None if writers else plgpu.Barrier(num_arrivals=arrivals),
        )

    def load(self, turn: Index, *sources: Rows | Ref) -> None:
        """Rows past a stated length become zeros."""
        self.claim(turn)
        stage, pairs = self.stage(turn), list(zip(sources, self.buffers, strict=True))
        cut = [(x.present, buffer) for x, buffer in pairs if isinstance(x, Rows) and x.present is not None]

        def copy(barrier: Ref) -> None:
            for x, buffer in pairs:
                if isinstance(x, Rows):
                    buffer.load(stage, x, barrier)
                else:
                    memory.load(x, buffer.at[stage], barrier)

        def copy_and_clear() -> None:
            copy(self.landed)
            plgpu.barrier_wait(self.landed)
            for present, buffer in cut:
                memory.clear_from(buffer.at(stage), present)
            plgpu.commit_smem()
            for _ in range(_copies(self.buffers)):
                self.publish(turn)

        if cut:
            is_cut = functools.reduce(jnp.logical_or, (present < x.shape[1] for present, x in cut))
            lax.cond(is_cut, copy_and_clear, lambda: copy(self.filled.at[stage]))
        else:
            copy(self.filled.at[stage])

    def claim(self, turn: Index) -> list[Ref]:
        """Waits until the readers are done with this turn's stage."""
        pl.when(turn >= self._stages)(lambda: plgpu.barrier_wait(self.freed.at[self.stage(turn)]))
        return self.at(turn)

    def publish(self, turn: Index) -> None:
        plgpu.barrier_arrive(self.filled.at[self.stage(turn)])

    def wait(self, turn: Index) -> list[Ref]:
        plgpu.barrier_wait(self.filled.at[self.stage(turn)])
        return self.at(turn)

    def at(self, turn: Index) -> list[Ref]:
        # An opaque address, or the compiler would hoist wgmma's descriptors out of loops and spill them.
        # Nor may it be a constant 0, which ptxas would read from a zeroed accumulator, serialising wgmma.
        stage = lax.optimization_barrier(self.stage(turn) if self._stages > 1 else turn >> 31)
        return [x.at(stage) if isinstance(x, Matrices) else x.at[stage] for x in self.buffers]

    def free(self, turn: Index, *, after_loads: bool = False) -> None:
        """`after_loads`: ordinary loads read the buffers, and need a fence before TMA writes again."""
        if after_loads:
            plgpu.commit_smem()
        plgpu.barrier_arrive(self.freed.at[self.stage(turn)])

    @property
    def _stages(self) -> int:
        return self.buffers[0].shape[0]

    def stage(self, turn: Index) -> Index:
        return lax.rem(turn.astype(jnp.uint32), np.uint32(self._stages)).astype(jnp.int32)


def _copies(buffers: Sequence[Ref]) -> int:
    return sum(x.copies if isinstance(x, Matrices) else 1 for x in buffers)


class PingPong(NamedTuple):
    """Lets warpgroups start their products in rotation, so one's exponentials overlap another's products."""

    barriers: Ref

    @classmethod
    def of(cls, warpgroups: int) -> "PingPong":
        return cls(plgpu.Barrier(num_barriers=warpgroups))

    def open(self, warpgroup: Index) -> None:
        pl.when(warpgroup == 0)(lambda: plgpu.barrier_arrive(self.barriers.at[0]))

    def wait(self, warpgroup: Index) -> None:
        plgpu.barrier_wait(self.barriers.at[warpgroup])

    def pass_on(self, warpgroup: Index) -> None:
        plgpu.barrier_arrive(self.barriers.at[lax.rem(warpgroup + 1, np.int32(self.barriers.shape[0]))])
