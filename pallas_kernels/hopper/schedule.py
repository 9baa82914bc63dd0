"""Which tiles each program of a persistent grid works on, and which blocks each tile visits.

A program stays on its multiprocessor, so it loads the next tile while it finishes this one. The tiles
are dealt out while tracing, by the work that the static part of the mask lets one expect.
"""

import dataclasses
import heapq
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import masking
from pallas_kernels.contract import Masks, Options
from pallas_kernels.masking import Band, Blocks, Index, divide

TILE_OVERHEAD = 1.0  # a tile's start and end, in steps of its inner loop
TOLERATED_IMBALANCE = 1.01


class Tile(NamedTuple):
    """One block of rows of one head. Rows are queries in the forward pass and keys in the backward."""

    number: Index  # how many this program has done before it
    batch: Index
    head: Index
    first_row: Index
    band: Band
    segments: Blocks | None
    last_block: Index
    block_count: Index  # at least 1: a tile that sees nothing visits one block, and masks all of it

    def blocks_of(self, first_row: Index, rows: int, block_size: int) -> Blocks:
        blocks = self.band.blocks(first_row, rows, block_size)
        return blocks if self.segments is None else blocks.within(self.segments)


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Schedule:
    """A kernel operand: its arrays become refs inside the kernel."""

    table: Any  # int32 [programs, 1 + most tiles]: each program's count of tiles, then the tiles
    traced_band: dict[str, Any]  # int32 [batch]
    segments: Any  # int32 [batch, tiles of a head, 4], or None
    static_band: tuple[tuple[str, int], ...] = _static()
    shape: tuple[int, int] = _static()  # heads, and tiles of a head
    tile: tuple[int, int] = _static()  # rows of a tile, and columns of a step

    def for_each_tile(self, work: Callable[[Tile, Index], Index]) -> None:
        """Inside a kernel, runs `work` on this program's tiles. It takes and returns a count of steps."""
        program = lax.axis_index("program")

        def one_tile(number: Index, steps: Index) -> Index:
            return work(self._decode(number, self.table[program, 1 + number]), steps)

        lax.fori_loop(np.int32(0), self.table[program, 0], one_tile, np.int32(0))

    def _decode(self, number: Index, code: Index) -> Tile:
        heads, tiles = self.shape
        batch_head = divide(code, tiles)
        batch, index = divide(batch_head, heads), code - batch_head * tiles
        band = Band(**dict(self.static_band), **{name: ref[batch] for name, ref in self.traced_band.items()})
        segments = (
            None if self.segments is None else Blocks(*(self.segments[batch, index, i] for i in range(4)))
        )
        tile = Tile(number, batch, batch_head - batch * heads, index * self.tile[0], band, segments, 0, 0)
        blocks = tile.blocks_of(tile.first_row, *self.tile)
        return tile._replace(
            last_block=masking.maximum(blocks.end - 1, 0),
            block_count=masking.maximum(blocks.end - blocks.first, 1),
        )


def plan(
    masks: Masks,
    options: Options,
    shape: tuple[int, int, int, int],
    tile: tuple[int, int],
    together: int,
    *,
    keys_as_rows: bool = False,
) -> Schedule:
    """`shape` is (batch, heads, queries, keys). `together` heads fit what they stream into L2."""
    batch, heads, queries, keys = shape
    band = masking.band(masks, options, queries, keys)
    # Expect full lengths, and of queries that move, that they end where the keys end.
    offset: Any = None if masks.query_offset is None else max(keys - queries, 0)
    expected = masking.band(Masks(query_offset=offset), options, queries, keys)
    row_ids, column_ids = masks.query_segments, masks.key_segments
    if keys_as_rows:
        band, expected, row_ids, column_ids = band.transposed(), expected.transposed(), column_ids, row_ids
    blocks = expected.blocks(np.arange(0, expected.rows, tile[0]), *tile)
    costs = np.maximum(blocks.end - blocks.first, 1) + TILE_OVERHEAD
    segments = None
    if row_ids is not None and column_ids is not None:
        segments = jnp.stack(masking.segment_blocks(row_ids, column_ids, *tile), axis=-1)
    fields = band._asdict().items()
    return Schedule(
        table=jnp.asarray(deal(costs, batch * heads, together, options.hardware.multiprocessors)),
        traced_band={name: field for name, field in fields if isinstance(field, jax.Array)},
        segments=segments,
        static_band=tuple((name, field) for name, field in fields if not isinstance(field, jax.Array)),
        shape=(heads, len(costs)),
        tile=tile,
    )


def deal(costs: np.ndarray, heads: int, together: int, programs: int) -> np.ndarray:
    """The table of a `Schedule`, for heads whose tiles have these costs.

    The heads go `together` at a time. Among those the dearest tile goes first, to the program that is
    free first. The last group grows until it has enough cheap tiles for the programs to end together.
    """
    programs = min(programs, heads * len(costs))
    dearest_first = np.argsort(-costs, kind="stable")[:, None]
    # Equal tiles leave an imbalance that no order removes.
    least_time = max(costs.sum() * heads / programs, costs.max()) * TOLERATED_IMBALANCE + costs.min()
    last = together
    while True:
        groups = np.split(np.arange(heads), np.arange(heads - last, 0, -together)[::-1])
        order = np.concatenate([(dearest_first + group * len(costs)).ravel() for group in groups])
        hands, time = _hand_out(order.tolist(), costs[order % len(costs)].tolist(), programs)
        if time <= least_time or last >= heads:
            break
        last *= 2
    table = np.zeros((programs, 1 + max(map(len, hands))), np.int32)
    for row, hand in zip(table, hands, strict=True):
        row[: 1 + len(hand)] = [len(hand), *hand]
    return table


def _hand_out(tiles: list[int], costs: list[float], programs: int) -> tuple[list[list[int]], float]:
    free_at = [(0.0, program) for program in range(programs)]
    hands: list[list[int]] = [[] for _ in range(programs)]
    for tile, cost in zip(tiles, costs, strict=True):
        time, program = free_at[0]
        hands[program].append(tile)
        heapq.heapreplace(free_at, (time + cost, program))
    return hands, max(free_at)[0]
