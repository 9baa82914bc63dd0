"""How the programs share the work and wait for each other.

A barrier for the whole grid would hang if some programs could not start until others had ended, as on a card
that is shared. So each program answers a roll call, which soon closes. Those that made it are running, and
they share all the work; the rest end at once. The results do not depend on how many they are.
"""

import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.masking import Index
from pallas_kernels.persistent import simt
from pallas_kernels.persistent.memory import Array
from pallas_kernels.persistent.simt import LANES, WARPGROUP, Scalar

WARPS = 8  # of the consumers, which are a program's first threads
THREADS = WARPS * LANES
CONTROL_BYTES = 256  # which start as 0: the roll, its final length, and in its own line the barrier's count
PATIENCE = 64  # reads of the roll, of about half a microsecond each


class Grid(NamedTuple):
    control: Array
    scratch: Index  # has the rank and the size. In registers, all that follows from them would spill.

    @property
    def rank(self) -> Index:
        return simt.load(self.scratch, 4)[0]

    @property
    def size(self) -> Index:
        return simt.load(self.scratch + 4, 4)[0]

    def call_roll(self, programs: int) -> None:
        """All of a program's threads do. It takes part if its rank is then below the size."""
        control, is_first = self.control.start(), simt.thread() == 0
        rank = simt.count(control, is_first)
        present = simt.poll(control, programs, is_first, PATIENCE)
        earlier = simt.set_if_zero(control + 4, present, is_first)
        simt.store(self.scratch, 8, [rank, jnp.where(earlier == 0, present, earlier)], is_first)
        simt.sync(THREADS + WARPGROUP)

    def share(self, count: int) -> tuple[Index, Index]:
        """The start and end of this program's part of so many."""
        return lax.div(self.rank * count, self.size), lax.div((self.rank + 1) * count, self.size)

    def barrier(self, earlier: Index) -> None:
        """For the consumers of all programs, which have passed so many before."""
        counter, is_first = self.control.start() + CONTROL_BYTES // 2, simt.thread() == 0
        simt.sync(THREADS)
        simt.publish(counter, is_first)
        simt.poll(counter, (earlier + 1) * self.size, is_first)
        simt.sync(THREADS)


def position() -> tuple[Scalar, Scalar, Scalar]:
    """This thread's warp, and the r and q of its lane 4r + q."""
    thread = simt.thread()
    return thread >> 5, thread >> 2 & 7, thread & 3


def across_lanes(
    x: Scalar, distances: Iterable[int] = (1, 2, 4, 8, 16), join: Callable[..., Scalar] = operator.add
) -> Scalar:
    """Joins the lanes whose numbers differ in those bits. Each gets the result."""
    for distance in distances:
        x = join(x, simt.shuffle(x, simt.thread() ^ distance))
    return x


def reciprocal(x: Scalar) -> Scalar:
    """Of a positive number. A division would call a subroutine."""
    return jnp.square(lax.rsqrt(x))
