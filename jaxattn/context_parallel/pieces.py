"""Cuts attention of a shard of queries over a block of keys into kernel calls, and skips hidden ones.

A kernel takes one band of diagonals and one run of dropout indices. In general that means a call for each
pair of chunks, at a traced offset. Full and causal masks do with one call whose mask is static:

                      own block    from an earlier rank         from a later rank
    full              unmasked     unmasked                     unmasked
    causal            causal       unmasked                     nothing
    causal, zigzag    causal       all queries, first chunk     second chunk, all keys
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn.context_parallel.layouts import Shard, Span
from pallas_kernels.common import dropout, masking, mods
from pallas_kernels.common.contract import Masks, Options
from pallas_kernels.common.masking import MAX_POSITION, Index


class Piece(NamedTuple):
    """One kernel call. Its masks count from its own first query and key."""

    rows: Span
    columns: Span
    masks: Masks
    options: Options

    def is_visible(self) -> jax.Array:
        """False only if no query of any batch row sees a key."""
        size = self.rows.length, self.columns.length
        blocks = masking.band(self.masks, self.options, *size).blocks(0, *size)
        visible = jnp.asarray(blocks.first < blocks.end)
        query_ids, key_ids = self.masks.query_segments, self.masks.key_segments
        if query_ids is not None and key_ids is not None:
            visible &= (query_ids.min(1) <= key_ids.max(1)) & (key_ids.min(1) <= query_ids.max(1))
        return visible.any()

    def is_inside_band(self) -> jax.Array:
        size = self.rows.length, self.columns.length
        band = masking.band(Masks(query_offset=self.masks.query_offset), self.options, *size)
        return ~jnp.asarray(band.blocks(0, *size).needs_mask(0)).any()

    def without_band(self) -> "Piece":
        return self._replace(
            masks=self.masks._replace(query_offset=None),
            options=dataclasses.replace(self.options, left=None, right=None),
        )


@dataclasses.dataclass(frozen=True)
class ShardPair:
    """`masks` holds these two shards' segment ids; its offset, lengths and dropout seeds are global."""

    queries: Shard
    keys: Shard
    masks: Masks
    options: Options

    def own_piece(self) -> Piece | None:
        """For keys of the queries' own rank: one call that covers both shards, if there is one."""
        if not (self._is_regular() or (self._is_aligned() and not self.queries.zigzag)):
            return None
        piece = self._piece(self.queries.whole(), self.keys.whole())
        return piece._replace(masks=piece.masks._replace(query_offset=None))

    def by_query_chunk(self) -> list[Piece]:
        """For keys that are one chunk: pieces that cover the queries in order, hidden or not."""
        return [self._piece(self.queries.chunk(i), self.keys.whole()) for i in range(self.queries.chunks)]

    def regular_pieces(self) -> list[Piece]:
        """Those of the table at the top for another rank's block, if it applies. Their rows are static."""
        queries, keys = self.queries, self.keys
        spans = [(queries.whole(), keys.whole())]
        if self.options.right is not None and queries.zigzag:
            spans = [(queries.whole(), keys.chunk(0)), (queries.chunk(1), keys.whole())]
        return [self._piece(*pair).without_band() for pair in spans] if self._is_regular() else []

    def for_each_piece[T](self, work: Callable[[Piece, T], T], state: T) -> T:
        """Runs `work` on the pieces that may be visible. Not where there is an `own_piece`."""
        if not self._is_regular():
            return self._for_each_chunk_pair(work, state)
        pieces, masks = self.regular_pieces(), self.masks
        choice: Index = 1
        if self.options.right is not None:
            choice = masking.select(self.keys.rank < self.queries.rank, 1, 2 if self.queries.zigzag else 0)
        if any(x is not None for x in (masks.query_lengths, masks.key_lengths, masks.query_segments)):
            for number, piece in enumerate(pieces, 1):
                choice = jnp.where((choice == number) & ~piece.is_visible(), 0, choice)
        return _run_one(choice, pieces, work, state)

    def _for_each_chunk_pair[T](self, work: Callable[[Piece, T], T], state: T) -> T:
        def one_pair(pair: Index, state: T) -> T:
            row, column = divmod(pair, self.keys.chunks)
            piece = self._piece(self.queries.chunk(row), self.keys.chunk(column))
            pieces, choice = [piece], jnp.int32(1)
            left, right = self.options.left, self.options.right
            if left is None or right is None or left + right + 2 >= piece.rows.length + piece.columns.length:
                # A kernel balances its work by the static mask, so tell it when there is none.
                pieces, choice = [piece, piece.without_band()], jnp.where(piece.is_inside_band(), 2, 1)
            if left is None and right is None:
                pieces, choice = [piece.without_band()], jnp.int32(1)
            return _run_one(jnp.where(piece.is_visible(), choice, 0), pieces, work, state)

        pairs = self.queries.chunks * self.keys.chunks
        if pairs == 1:
            return one_pair(0, state)
        return lax.fori_loop(jnp.int32(0), jnp.int32(pairs), one_pair, state)

    def _is_aligned(self) -> bool:
        return self.masks.query_offset is None and all(
            getattr(self.queries, name) == getattr(self.keys, name) for name in ("length", "count")
        )

    def _is_regular(self) -> bool:
        """Whether the table at the top applies."""
        if self.options.left is not None or (self.queries.zigzag and self.options.dropout_rate):
            return False
        return self.options.right is None or (self.options.right == 0 and self._is_aligned())

    def _piece(self, rows: Span, columns: Span) -> Piece:
        masks = self.masks
        offset = jnp.zeros((), jnp.int32) if masks.query_offset is None else masks.query_offset
        offset = jnp.clip(offset, -MAX_POSITION, MAX_POSITION) + (rows.position - columns.position)
        local = Masks(
            query_offset=offset,
            query_lengths=jax.tree.map(rows.count_below, masks.query_lengths),
            key_lengths=jax.tree.map(columns.count_below, masks.key_lengths),
            query_segments=jax.tree.map(rows.read, masks.query_segments),
            key_segments=jax.tree.map(columns.read, masks.key_segments),
            dropout_seeds=jax.tree.map(
                lambda seeds: dropout.shifted(seeds, rows.position, columns.position), masks.dropout_seeds
            ),
            mods=masks.mods and own_operands(masks.mods, rows, columns),
        )
        return Piece(rows, columns, local, self.options)


def own_operands(operands: dict[str, jax.Array], rows: Span, columns: Span) -> dict[str, jax.Array]:
    """A piece's part of the mods' operands, which are for the whole sequence but its padding."""
    own = dict(operands)
    for kind, span in (("query", rows), ("key", columns)):
        own |= {
            name: jnp.take(x, span.positions(), 2, mode="clip")
            for name, x in mods.named(operands, kind).items()
            if x.shape[2] > 1
        }
    return own


def _run_one[T](choice: Index, pieces: list[Piece], work: Callable[[Piece, T], T], state: T) -> T:
    """Runs the piece that `choice` counts to from 1, or none for 0."""
    branches: list[Callable[[T], T]] = [lambda state: state]
    branches += [functools.partial(work, piece) for piece in pieces]
    return branches[choice](state) if isinstance(choice, int) else lax.switch(choice, branches, state)
