"""The splits of split-K decoding, balanced over all rows from lengths that only the device knows.

A row's visible keys are cut into blocks from its end, so that no block reaches into unused slots. The
blocks of all rows are laid end to end, and each split takes an equal range, as in Stream-K. A split has one
program for each key/value head, and as they move in step, the memory sees whole slots being read.

    blocks     | row 0                     | row 1 | row 2     |
    splits     | 0          | 1          | 2          | 3      |
    partials   | 0          | 1          |2| 3     | 4| 5      |      numbered split + row
"""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.common.contract import Options
from pallas_kernels.common.masking import Index, decoding_reach, divide
from pallas_kernels.mosaic.refs import Ref

SEARCHED_ROWS = 64  # up to which each program finds its start itself, and spares a launch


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
        cls, query: jax.Array, slots: int, options: Options, block: int, most: int, piece: int
    ) -> "Splits":
        """`most` is how many splits the card runs at once."""
        batch, queries = query.shape[:2]
        reach = min(decoding_reach(options, queries, slots) + piece - 1, slots)
        return cls(batch, slots, reach, block, max(min(most, batch * -(-reach // block)), 1), piece)

    @property
    def may_split_a_row(self) -> bool:
        return self.count > 1 and self.reach > self.block

    def blocks(self, length: Index) -> Index:
        """An empty row has one too, which lies before slot 0 and costs no read."""
        return divide(jnp.clip(self.end(length), 1, self.reach) + (self.block - 1), self.block)

    def end(self, length: Index) -> Index:
        return length + (-length & (self.piece - 1))

    def with_starts(self, lengths: jax.Array) -> jax.Array:
        """What the kernels take as `lengths`. Many rows are searched here, once for all layers."""
        if self.batch <= SEARCHED_ROWS:
            return lengths
        ends = jnp.cumsum(self.blocks(jnp.clip(lengths, 0, self.slots)))
        passed = ends <= self._share(ends[-1]) * jnp.arange(self.count, dtype=jnp.int32)[:, None]
        rows, row_starts = passed.sum(1, dtype=jnp.int32), jnp.where(passed, ends, 0).max(1)
        return jnp.concatenate([lengths, rows, row_starts, ends[-1:]])

    def range_of(self, lengths: Ref, split: Index) -> tuple[Cursor, Index, Index]:
        """Where a split starts, its number of blocks (0 or less for none), and that of a full split."""
        if self.batch > SEARCHED_ROWS:
            # In `shard_map` only a bare load is marked as varying, and no loop could carry that type.
            row, row_start = lengths[self.batch + split] + 0, lengths[self.batch + self.count + split]
            first = split * (share := self._share(total := lengths[self.batch + 2 * self.count]))
        else:
            counts = (self.blocks(jnp.clip(lengths[row], 0, self.slots)) for row in range(self.batch))
            ends = list(itertools.accumulate(counts))
            first = split * (share := self._share(total := ends[-1]))
            row = row_start = np.int32(0)
            for end in ends:
                row, row_start = (
                    row + (end <= first).astype(jnp.int32),
                    jnp.where(end <= first, end, row_start),
                )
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

    def _share(self, total: Index) -> Index:
        return divide(total + (self.count - 1), self.count)
