"""How the forward kernel reads a paged cache: a block of keys comes in pieces that each lie in one page."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.common.contract import Inputs, cache_slots
from pallas_kernels.common.masking import Index, divide
from pallas_kernels.hopper import decode_memory
from pallas_kernels.hopper.memory import Matrices, Rows
from pallas_kernels.hopper.tile_scheduler import Tile
from pallas_kernels.mosaic.operands import static
from pallas_kernels.mosaic.refs import Ref

QUERIES = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedMatrices(Matrices):
    """Its `Rows.source` is a function from a piece's number."""

    piece: int = static()  # rows

    @property
    def copies(self) -> int:
        return self.slabs * self.shape[1] // self.piece

    def load(self, stage: Index, block: Rows, barrier: Ref) -> None:
        def load_piece(piece: Index) -> None:
            self.load_at(stage, piece * self.piece, Rows(block.source(piece)), barrier)

        decode_memory.for_each_piece(self.shape[1] // self.piece, load_piece)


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
        size = piece_size(cache, tile.columns)

        def source(piece: Index) -> Ref:
            key = first + piece * size
            page = self.table[tile.batch, divide(jnp.minimum(key, last), page_size)]
            start = 0 if size == page_size else key - divide(key, page_size) * page_size
            return cache.at[page, pl.ds(start, size), head]

        return Rows(source, None if isinstance(length, int) else length - first)


def piece_size(cache: Ref, keys: int) -> int:
    return math.gcd(cache.shape[1], keys)
