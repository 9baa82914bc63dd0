"""The loop that every kernel runs: while one block is multiplied, the next is on its way to registers.

    sync (with one stage)   every warp is done with the buffers
    stash                   registers to shared memory
    fetch the next block    here, since ptxas would put off a load that no barrier follows
    sync                    every warp's part is there
    compute

No barrier is placed for a kernel, so all sharing between threads goes through `Stream`. Programs never wait
for each other.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.masking import Index
from pallas_kernels.turing import copies


class Visit(NamedTuple):
    block: Index
    needs_mask: Index


class Stream(NamedTuple):
    """How a kernel moves its blocks."""

    visit: Callable[[Index], Visit]  # the first block to visit from this one on
    end: Index  # the blocks to visit lie below it
    fetch: Callable[..., Sequence[jax.Array]]  # of a block, which may lie at or past the end
    stash: Callable[[Index, Sequence[jax.Array]], None]  # into a stage
    stages: int
    # What `fetch` takes after its block, loaded a step sooner. Only for a stream that skips no block.
    look_up: Callable[[Index], Sequence[jax.Array]] = lambda _: ()

    def run[State](self, first: Index, step: Callable[[Visit, Index, State], State], state: State) -> State:
        """Folds `step(visit, stage, state)` over the blocks from `first` on."""

        def turn(carry: tuple[Visit, Index, Any, Any, State]) -> tuple[Visit, Index, Any, Any, State]:
            visit, stage, fetched, found, state = carry
            if self.stages == 1:
                copies.sync()
            at = stage if self.stages > 1 else 0
            self.stash(at, fetched)
            following = self.visit(visit.block + 1)
            fetched, found = self.fetch(following.block, *found), self.look_up(following.block + 1)
            copies.sync()
            return following, 1 - stage, fetched, found, step(visit, at, state)

        visit = self.visit(jnp.int32(first))
        fetched = self.fetch(visit.block, *self.look_up(visit.block))
        start = visit, jnp.int32(0), fetched, self.look_up(visit.block + 1), state
        if self.stages > 1:  # an earlier run may still be reading
            copies.sync()
        return lax.while_loop(lambda carry: carry[0].block < self.end, turn, start)[-1]


def coordinates(*sizes: int) -> list[Index]:
    """This program's place in a grid of these sizes, the last varying fastest."""
    number, place = lax.axis_index("program").astype(jnp.uint32), []
    for size in map(jnp.uint32, reversed(sizes)):
        place.append(lax.rem(number, size).astype(jnp.int32))
        number = lax.div(number, size)
    return place[::-1]
