"""The tile scheduler of a persistent grid: which tiles each program takes, and which blocks a tile visits.

A program stays on its multiprocessor, so it loads the next tile while it finishes this one. Where the
tiles' costs are known while tracing, the schedule is static: longest first, to the program that is free.
Under lengths, segment ids or a dense mask it is dynamic: each producer draws a ticket from a global counter.
"""

import dataclasses
import heapq
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import masking
from pallas_kernels.common.block_map import BLOCK, BlockMap, block_map, split_axis
from pallas_kernels.common.contract import Inputs, Masks, Options
from pallas_kernels.common.jax_internals import dtype_to_ir_type, inline_ptx, memref_ptr
from pallas_kernels.common.masking import Band, Index, divide
from pallas_kernels.hopper.pipeline import Ring
from pallas_kernels.mosaic.fragments import ROWS
from pallas_kernels.mosaic.operands import Bands, at_head, static
from pallas_kernels.mosaic.refs import Ref

TOLERATED_IMBALANCE = 1.01
TILE_OVERHEAD = 1.0  # a tile's start and end, in steps of its inner loop
# A row of `TileScheduler.visits` is the tile's index, its count of blocks, and an entry for each block.
# An entry is the block's index above KIND_BITS, and below them two bits of `BlockMap.kinds` for each 64 rows.
HEADER, KIND_BITS = 2, 6


class Visit(NamedTuple):
    """A block of columns, as one warpgroup's 64 rows see it."""

    block: Index
    seen: Index
    needs_mask: Index

    @classmethod
    def of_kind(cls, block: Index, kind: Index) -> Self:
        return cls(block, kind != 0, kind != 3)


class Tile(NamedTuple):
    """One block of rows of one head. Rows are queries, or keys where the schedule is transposed."""

    number: Index  # how many this program has done before it
    batch: Index
    head: Index
    first_row: Index
    band: Band
    columns: int  # of a block
    first_block: Index
    block_count: Index  # at least 1: a tile that sees nothing visits one block, and masks all of it
    visits: Ref | None

    def block(self, index: Index) -> Index:
        return self.first_block + index if self.visits is None else self.visits[HEADER + index] >> KIND_BITS

    def visitor(self, part: Index) -> Callable[[Index], Visit]:
        """For the `part`th 64 rows, a function from the index of a visit."""
        blocks, visits = self.band.blocks(self.first_row + part * ROWS, ROWS, self.columns), self.visits

        def visit(index: Index) -> Visit:
            block = self.block(index)
            if visits is None:
                return Visit(block, blocks.holds(block), blocks.needs_mask(block))
            return Visit.of_kind(block, (visits[HEADER + index] >> 2 * part) & 3)

        return visit


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TileScheduler:
    """A kernel operand: its arrays become refs inside the kernel."""

    table: Any  # from `static_schedule`, or with a counter from `tile_order`
    counter: Any  # int32 [1], or None
    bands: Bands
    visits: Any  # int32 [batch or 1, heads or 1, tiles of a head, HEADER + blocks], longest first; or None
    programs: int = static()
    shape: tuple[int, int] = static()  # heads, and tiles of a head
    tile: tuple[int, int] = static()  # rows of a tile, and columns of a step
    wanted: Any = None  # int32 [1], if only so many tiles of the queue are

    def for_each_tile(
        self, work: Callable[[Tile, Index], Index], tickets: Ring | None, *, draws: bool = False
    ) -> None:
        """Inside a kernel, runs `work` on this program's tiles. It takes and returns a count of steps.

        Every warpgroup calls this, and one of them `draws`.
        """
        program, zero = lax.axis_index("program"), np.int32(0)

        def scheduled(number: Index, steps: Index) -> Index:
            return work(self._decode(number, self.table[program, 1 + number]), steps)

        def ticket(number: Index) -> Index:
            assert tickets is not None
            if draws:
                self.draw(number, *tickets.claim(number))
                tickets.publish(number)
            drawn = tickets.wait(number)[0][0]
            tickets.free(number)
            return drawn

        def queued(state: tuple[Index, Index, Index]) -> tuple[Index, Index, Index]:
            drawn, number, steps = state
            steps = work(self._decode(number, self.table[drawn]), steps)
            return ticket(number + 1), number + 1, steps

        if self.counter is None:
            lax.fori_loop(zero, self.table[program, 0], scheduled, zero)
        else:
            count = self.table.shape[0] if self.wanted is None else self.wanted[0]
            lax.while_loop(lambda state: state[0] < count, queued, (ticket(jnp.int32(0)), zero, zero))

    def draw(self, number: Index, slot: Ref) -> None:
        """Puts the place in the queue of this program's `number`th tile into `slot`."""
        _fetch_and_increment(self.counter, slot)

    def _decode(self, number: Index, code: Index) -> Tile:
        (heads, tiles), (rows, columns) = self.shape, self.tile
        batch_head = divide(code, tiles)
        batch, index = divide(batch_head, heads), code - batch_head * tiles
        head, band, visits = batch_head - batch * heads, self.bands.at(batch), None
        if self.visits is None:
            blocks = band.blocks(index * rows, rows, columns)
            count = masking.maximum(blocks.end - blocks.first, 1)
            first = masking.maximum(blocks.end - count, 0)
        else:
            visits = at_head(self.visits, batch, head, index)
            index, count, first = visits[0], visits[1], 0
        return Tile(number, batch, head, index * rows, band, columns, first, count, visits)


def tickets(masks: Masks, warpgroups: int) -> Ring | None:
    """The scratch types through which a producer tells all warpgroups what it drew."""
    return (
        Ring.of(plgpu.SMEM((2, 1), jnp.int32), writers=1, readers=warpgroups) if _is_queued(masks) else None
    )


def _is_queued(masks: Masks) -> bool:
    """An offset alone moves the costs too little, or all alike."""
    return masks.is_irregular or masks.query_lengths is not None or masks.key_lengths is not None


@plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
def _fetch_and_increment(_: Any, counter: Any, slot: Any) -> None:
    """slot[0] = counter[0]++. Pallas has no atomic that returns a value."""
    with mgpu.single_thread(mgpu.ThreadSubset.WARPGROUP):
        drawn = inline_ptx(
            "atom.relaxed.gpu.add.s32 $0, [$1], 1;",
            memref_ptr(counter),
            result_types=dtype_to_ir_type(jnp.int32),
            has_side_effects=True,
        )
        mgpu.FragmentedArray.splat(drawn, (1,), is_signed=True).store_untiled(slot)


def heads_in_l2(inputs: Inputs, l2_mib: int, columns: int) -> int:
    """How many query heads may run together, if each streams this many columns for each of its keys."""
    _, keys, kv_heads, _ = inputs.key.shape
    streamed = keys * columns * inputs.key.dtype.itemsize
    return max(l2_mib * 2**20 // streamed, 1) * (inputs.query.shape[2] // kv_heads)


def plan(
    inputs: Inputs,
    masks: Masks,
    options: Options,
    tile: tuple[int, int],
    together: int,
    *,
    operands: object,
    transposed: bool = False,
    group: int = 1,
    spare_rows: bool = False,
) -> TileScheduler:
    """A tile serves `group` query heads. `together` such tiles' heads fit what they stream into L2.

    `operands` stands for all that the kernel reads: whenever one of them changes, the counter starts anew.
    With `spare_rows`, the rows past the array's end need no mask: their results are dropped.
    """
    (batch, queries, heads, _), keys = inputs.query.shape, inputs.key.shape[1]
    band, blocks = masking.band(masks, options, queries, keys), block_map(masks, options, queries, keys)
    # Expect full lengths, and of queries that move, that they end where the keys end.
    offset: Any = None if masks.query_offset is None else max(keys - queries, 0)
    expected = masking.band(Masks(query_offset=offset), options, queries, keys)
    if spare_rows and masks.query_lengths is None:
        rows = queries + -queries % tile[0]
        band = band._replace(rows=rows, lowest=-rows if options.left is None else band.lowest)
    if transposed:
        band, expected, blocks = band.transposed(), expected.transposed(), blocks and blocks.transposed()
    ranges = expected.blocks(np.arange(0, expected.rows, tile[0]), *tile)
    costs = np.maximum(ranges.end - ranges.first, 1) * group + TILE_OVERHEAD
    order = np.arange(batch * heads // group).reshape(batch, -1)
    if inputs.bias is not None and inputs.bias.shape[0] == 1 < inputs.bias.shape[1]:
        order = order.T  # the batch rows of a head share its bias through L2
    programs = min(options.hardware.multiprocessors, order.size * len(costs))
    visits = counter = None
    if blocks is not None:
        visits = _visits(blocks if blocks.seen.shape[1] == 1 else blocks.merged(1, group), tile)
        costs = np.ones_like(costs)  # the visits are sorted already
    if not _is_queued(masks):
        table = static_schedule(costs, order.ravel(), together, programs)
    else:
        table = tile_order(costs, order.ravel(), together, max(together, -(-2 * programs // len(costs))))
        # Or JAX would lift the counter out of a loop, as something that does not change.
        _, zero = lax.optimization_barrier((operands, jnp.int32(0)))
        counter = jax.new_ref(jnp.full(1, zero))
    return TileScheduler(
        jnp.asarray(table), counter, Bands.of(band), visits, programs, (heads // group, len(costs)), tile
    )


def _visits(blocks: BlockMap, tile: tuple[int, int]) -> jax.Array:
    parts = split_axis(blocks.merged(3, tile[1] // BLOCK).kinds(), 2, tile[0] // BLOCK)
    kinds = (parts << lax.broadcasted_iota(jnp.int32, parts.shape, 3) * 2).sum(3, jnp.int32)
    column = lax.broadcasted_iota(jnp.int32, kinds.shape, 3)
    hidden = 2**30  # sorts the hidden blocks last
    entries = lax.sort((column << KIND_BITS) + jnp.where(kinds == 0, hidden, kinds), is_stable=False) % hidden
    counts = jnp.maximum((kinds != 0).sum(3, jnp.int32), 1)
    negated, order = lax.sort((-counts, lax.broadcasted_iota(jnp.int32, counts.shape, 2)))
    entries = jnp.take_along_axis(entries, order[..., None], axis=2, mode="promise_in_bounds")
    return jnp.concatenate([order[..., None], -negated[..., None], entries], axis=3)


def tile_order(costs: np.ndarray, heads: np.ndarray, together: int, last: int) -> np.ndarray:
    """All tiles as head x tiles a head + index, longest first within `together` heads (`last` at the end)."""
    longest_first = np.argsort(-costs, kind="stable")[:, None]
    groups = np.split(heads, np.arange(len(heads) - last, 0, -together)[::-1])
    return np.concatenate([(longest_first + group * len(costs)).ravel() for group in groups]).astype(np.int32)


def static_schedule(costs: np.ndarray, heads: np.ndarray, together: int, programs: int) -> np.ndarray:
    """int32 [programs, 1 + most tiles]: each program's count of tiles, then their codes.

    The next tile of the queue goes to the program that is free first. The last group of heads grows until
    it has enough cheap tiles for the programs to end together.
    """
    programs = min(programs, len(heads) * len(costs))
    # Equal tiles leave an imbalance that no order removes.
    least_time = max(costs.sum() * len(heads) / programs, costs.max()) * TOLERATED_IMBALANCE + costs.min()
    last = together
    while True:
        order = tile_order(costs, heads, together, last)
        assigned, time = _assign(order.tolist(), costs[order % len(costs)].tolist(), programs)
        if time <= least_time or last >= len(heads):
            break
        last *= 2
    table = np.zeros((programs, 1 + max(map(len, assigned))), np.int32)
    for row, own in zip(table, assigned, strict=True):
        row[: 1 + len(own)] = [len(own), *own]
    return table


def _assign(tiles: list[int], costs: list[float], programs: int) -> tuple[list[list[int]], float]:
    free_at = [(0.0, program) for program in range(programs)]
    assigned: list[list[int]] = [[] for _ in range(programs)]
    for tile, cost in zip(tiles, costs, strict=True):
        time, program = free_at[0]
        assigned[program].append(tile)
        heapq.heapreplace(free_at, (time + cost, program))
    return assigned, max(free_at)[0]
