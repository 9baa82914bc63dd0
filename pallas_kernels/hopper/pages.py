"""How the kernels read a paged cache: a block of keys comes in pieces that each lie in one page."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.common.contract import Inputs, cache_slots
from pallas_kernels.common.masking import Index, divide
from pallas_kernels.hopper import copies
from pallas_kernels.hopper.memory import Matrices, Rows, views
from pallas_kernels.hopper.tile_scheduler import Tile
from pallas_kernels.mosaic.refs import Ref

QUERIES = 128


class Pieces(NamedTuple):
    """Where this warp's pieces of a block lie. They are looked up early, so that no copy waits for that."""

    cache: Ref
    head: Index
    size: int
    places: list[tuple[Index, Index, Index]]  # each one's number, page and first slot

    @classmethod
    def of(
        cls, cache: Ref, head: Index, keys: int, locate: Callable[[Index], tuple[Index, Index]]
    ) -> "Pieces":
        """`locate` gives the page and the slot for a piece that starts at a key of the block."""
        size = math.gcd(cache.shape[1], keys)
        own = copies.own_pieces(keys // size)
        return cls(cache, head, size, [(i, *locate(jnp.minimum(i * size, keys - size))) for i in own])

    def copy(self, slabs: Sequence[Ref], barrier: Ref, *, swizzled: bool = True) -> None:
        """Into plain views, with one arrival."""
        keys, width = slabs[0].shape
        for piece, page, slot in self.places:
            for i, slab in enumerate(slabs):
                corner, target = (
                    (page, slot, self.head, i * width),
                    slab.at[pl.ds(piece * self.size, self.size)],
                )
                copies.copy(self.cache, corner, target, barrier, piece * self.size < keys, swizzled=swizzled)
        copies.arrive(barrier, len(slabs) * keys * width * self.cache.dtype.itemsize)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedMatrices(Matrices):
    """Its `Rows.source` is `Pieces`."""

    @property
    def copies(self) -> int:
        return 1

    def load(self, stage: Index, block: Rows, barrier: Ref) -> None:
        plain, height = views(self.buffer)[1], self.shape[1]
        block.source.copy([plain.at[stage, pl.ds(i * height, height)] for i in range(self.slabs)], barrier)


class Pages(NamedTuple):
    """Makes a batch of rows of `QUERIES` queries out of one row of all tokens, and a cache in pages."""

    table: Any  # int32 [rows, most pages]
    first_tokens: Any  # int32 [rows]
    used: Any  # int32 [1]: later rows are skipped, and their results hold anything

    def shapes(self, inputs: Inputs) -> Inputs:
        """Of that batch."""
        lengths = QUERIES, *[cache_slots(inputs.key, self.table)] * 2
        shapes: Any = (
            jax.ShapeDtypeStruct((len(self.table), length, *x.shape[2:]), x.dtype)
            for length, x in zip(lengths, inputs[:3], strict=True)
        )
        return Inputs(*shapes)

    def block(self, cache: Ref, tile: Tile, first: Index, head: Index, length: Index = 0) -> Rows:
        """As `Rows.of`. Past the row's last page, the table holds anything, so that page comes again."""
        page_size, last = cache.shape[1], jnp.maximum(tile.band.columns - 1, 0)

        def locate(offset: Index) -> tuple[Index, Index]:
            key = first + offset
            page = self.table[tile.batch, divide(jnp.minimum(key, last), page_size)]
            return page, key - divide(key, page_size) * page_size

        pieces = Pieces.of(cache, head, tile.columns, locate)
        return Rows(pieces, None if isinstance(length, int) else length - first)
