"""The splits of split-K decoding, balanced over all rows from lengths that only the device knows.

A row's visible keys are cut into blocks from its end, so that no block reaches into unused slots. The
blocks of all rows are laid end to end, and each split takes an equal range, as in Stream-K. A split has one
program for each key/value head, and as they move in step, the memory sees whole slots being read.

    blocks     | row 0                     | row 1 | row 2     |
    splits     | 0          | 1          | 2          | 3      |
    partials   | 0          | 1          |2| 3     | 4| 5      |      numbered split + row
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.common.contract import Options
from pallas_kernels.common.masking import Index, decoding_reach, divide
from pallas_kernels.mosaic.refs import Ref

UNROLL = 16  # lengths in flight


class Cursor(NamedTuple):
    """A block of the line."""

    row: Index
    length: Index  # of that row
    remaining: Index  # blocks of the row from this one on


@dataclasses.dataclass(frozen=True)
class Splits:
    batch: int
    slots: int
    reach: int  # the most keys that a row's queries see between them
    block: int
    count: int
    piece: int  # blocks end at a multiple of it, so that no piece lies in two pages; 1 without pages

    @classmethod
    def of(
        cls, query: jax.Array, slots: int, options: Options, block: int, split_size: int, piece: int
    ) -> "Splits":
        batch, queries = query.shape[:2]
        reach = min(decoding_reach(options, queries, slots) + piece - 1, slots)
        count = min(options.hardware.multiprocessors // split_size, batch * -(-reach // block))
        return cls(batch, slots, reach, block, max(count, 1), piece)

    @property
    def may_split_a_row(self) -> bool:
        return self.count > 1 and self.reach > self.block

    def blocks(self, length: Index) -> Index:
        """An empty row has one too, which lies before slot 0 and costs no read."""
        return divide(jnp.clip(self.end(length), 1, self.reach) + (self.block - 1), self.block)

    def end(self, length: Index) -> Index:
        return length + (-length & (self.piece - 1))

    def range_of(self, lengths: Ref, split: Index) -> tuple[Cursor, Index, Index]:
        """Where a split starts, its number of blocks (0 or less for none), and that of a full split."""
        total = self._fold(lengths, lambda total, blocks: total + blocks, np.int32(0))
        share = divide(total + (self.count - 1), self.count)
        first = split * share

        def search(state: tuple[Index, ...], blocks: Index) -> tuple[Index, ...]:
            end, row, row_start = state
            passed = end + blocks <= first
            return end + blocks, row + passed.astype(jnp.int32), jnp.where(passed, end + blocks, row_start)

        _, row, row_start = self._fold(lengths, search, (np.int32(0),) * 3)
        start = self._start(lengths, row)
        place = start._replace(remaining=start.remaining - (first - row_start))
        return place, jnp.minimum(share, total - first), share

    def after(self, lengths: Ref, place: Cursor, blocks: Index) -> Cursor:
        """The place `blocks` further on, which is at most the next row's start."""
        ends = blocks == place.remaining
        moved = self._start(lengths, place.row + ends.astype(jnp.int32))
        return moved._replace(remaining=jnp.where(ends, moved.remaining, place.remaining - blocks))

    def first_key(self, place: Cursor) -> Index:
        """Negative for a row's first block, unless the length is a whole number of blocks."""
        return self.end(place.length) - place.remaining * self.block

    def _start(self, lengths: Ref, row: Index) -> Cursor:
        length = jnp.clip(lengths[jnp.minimum(row, self.batch - 1)], 0, self.slots)
        return Cursor(row, length, self.blocks(length))

    def _fold[T](self, lengths: Ref, step: Callable[[T, Index], T], state: T) -> T:
        """Runs `step` on each row's number of blocks."""

        def some_rows(first: Index, count: int, state: T) -> T:
            for offset in range(count):
                state = step(state, self.blocks(lengths[first + offset]))
            return state

        rounds = (self.batch - 1) // UNROLL
        if rounds:
            state = lax.fori_loop(
                np.int32(0), np.int32(rounds), lambda i, x: some_rows(i * UNROLL, UNROLL, x), state
            )
        return some_rows(rounds * UNROLL, self.batch - rounds * UNROLL, state)
