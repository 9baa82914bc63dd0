"""A bias's gradient, summed over its broadcast axes in registers and in a fixed order.

A tile is a block of the bias, 128 queries tall. A step is one of the blocks of scores that it was added to.

    producer      the bias's block, then Q, dO, K, V and the mods' operands step by step, through rings
    2 consumers   of 64 queries each: S = Q K', dP = dO V', sum += dS, which leaves in the bias's buffer

Forming S and dP again costs less than adding each dS to a float32 array in global memory.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import masking
from pallas_kernels.common.block_map import BLOCK, block_map
from pallas_kernels.common.masking import Index
from pallas_kernels.hopper import memory, pipeline
from pallas_kernels.hopper.bwd_dq import d_scores
from pallas_kernels.hopper.bwd_operands import Arrays, BackwardCall
from pallas_kernels.hopper.pipeline import Ring
from pallas_kernels.hopper.scores import StagedMods
from pallas_kernels.hopper.tile_scheduler import Visit
from pallas_kernels.hopper.tiles import BiasTiles, bias_tiles
from pallas_kernels.hopper.wgmma import rows_of
from pallas_kernels.mosaic import fragments, launching
from pallas_kernels.mosaic.fragments import ROWS
from pallas_kernels.mosaic.operands import Bands, at_head, pad
from pallas_kernels.mosaic.refs import Ref

CONSUMERS = 2
TILE_ROWS = CONSUMERS * ROWS


class Place(NamedTuple):
    """A block of scores, or the counts of such blocks."""

    batch: Index
    head: Index
    row: Index
    column: Index


class Global(NamedTuple):
    arrays: Arrays
    mods: StagedMods
    bands: Bands
    kinds: Any  # from `BlockMap.kinds`, for 64 queries by a step's keys; or None


class Shared(NamedTuple):
    bias: Ring
    steps: Ring  # Q, dO, K, V and the mods' operands but the bias


def bwd_dbias(call: BackwardCall, bias: jax.Array) -> jax.Array:
    (batch, queries, heads, _), keys = call.inputs.query.shape, call.inputs.key.shape[1]
    # A bias that is no matrix has few blocks. It gets a float32 sum for each head, and XLA adds those up.
    is_matrix = min(bias.shape[2:]) > 1
    call = call._replace(inputs=call.inputs._replace(bias=bias if is_matrix else bias.astype(jnp.float32)))

    def shared(tiles: BiasTiles) -> Shared:
        mods = call.mods((TILE_ROWS, tiles.keys))
        buffers = call.buffers(tiles.stages, TILE_ROWS) + call.buffers(tiles.stages, tiles.keys)
        return Shared(
            bias=Ring.of(mods.buffers(tiles.bias_stages)[-1], readers=CONSUMERS),
            steps=Ring.of(*buffers, *mods.buffers(tiles.stages)[:-1], readers=CONSUMERS),
        )

    tiles = memory.first_that_fits(bias_tiles(call.dims), shared)
    blocks, kinds = block_map(call.masks, call.options, queries, keys), None
    if blocks is not None:
        kinds = pad(blocks.merged(3, tiles.keys // BLOCK).kinds(), 2, CONSUMERS)
    band = masking.band(call.masks, call.options, queries, keys)
    refs = Global(call.arrays, call.mods((TILE_ROWS, tiles.keys)), Bands.of(band), kinds)
    scores = Place(batch, heads, pl.cdiv(queries, TILE_ROWS), pl.cdiv(keys, tiles.keys))
    kept = Place(*(count if size > 1 else 1 for count, size in zip(scores, bias.shape, strict=True)))
    if not is_matrix:
        kept = kept._replace(batch=batch, head=heads)
    summed = Place(*(count // kept_count for count, kept_count in zip(scores, kept, strict=True)))
    programs = min(call.options.hardware.multiprocessors, math.prod(kept))

    def attention_bwd_dbias(refs: Global, sums: Ref, shared: Shared) -> None:
        kernel = _Kernel(refs, sums, shared, kept, summed, programs)
        pipeline.specialise(
            (CONSUMERS, 240, lambda: kernel.for_each_tile(kernel.compute)),
            (1, 24, lambda: kernel.for_each_tile(kernel.load)),
        )

    out_type = jax.ShapeDtypeStruct((*kept[:2], *refs.mods.bias.shape[2:]), refs.mods.bias.dtype)
    sums = launching.launch(attention_bwd_dbias, out_type, shared(tiles), programs, CONSUMERS + 1)(refs)
    broadcast = [axis for axis, size in enumerate(bias.shape) if size == 1]
    return sums[:, :, :queries, :keys].sum(broadcast, keepdims=True).astype(bias.dtype)


def _unravel(index: Index, counts: Place) -> Place:
    indices = []
    for count in reversed(counts):
        rest = masking.divide(index, count)
        index, remainder = rest, index - rest * count
        indices.append(remainder)
    return Place(*reversed(indices))


@dataclasses.dataclass
class _Kernel:
    refs: Global
    sums: Ref
    shared: Shared
    kept: Place  # tiles
    summed: Place  # steps of a tile
    programs: int

    def for_each_tile(self, work: Callable[[Index, Place, Index], Index]) -> None:
        """`work` takes the tile's number and place, and takes and returns a count of steps."""
        program = lax.axis_index("program")

        def one_tile(number: Index, done: Index) -> Index:
            return work(number, _unravel(program + number * self.programs, self.kept), done)

        count = masking.divide(math.prod(self.kept) - program + (self.programs - 1), self.programs)
        lax.fori_loop(np.int32(0), count, one_tile, np.int32(0))

    def for_each_step[T](
        self, tile: Place, work: Callable[[Place, Index, T], T], done: Index, state: T
    ) -> tuple[Index, T]:
        """Skips the blocks that nothing sees. `work` takes the block, its turn and the state."""

        def one_step(index: Index, carried: tuple[Index, T]) -> tuple[Index, T]:
            place, (turn, state) = Place(*map(jnp.add, tile, _unravel(index, self.summed))), carried
            seen = functools.reduce(
                jnp.logical_or, (self.visit(place, part).seen for part in range(CONSUMERS))
            )
            return lax.cond(seen, lambda: (turn + 1, work(place, turn, state)), lambda: carried)

        return lax.fori_loop(np.int32(0), np.int32(math.prod(self.summed)), one_step, (done, state))

    def visit(self, place: Place, part: Index) -> Visit:
        row = place.row * CONSUMERS + part
        if self.refs.kinds is not None:
            return Visit.of_kind(place.column, at_head(self.refs.kinds, *place[:2])[row, place.column])
        blocks = self.refs.bands.at(place.batch).blocks(row * ROWS, ROWS, self.refs.mods.tile[1])
        return Visit(place.column, blocks.holds(place.column), blocks.needs_mask(place.column))

    def load(self, number: Index, tile: Place, done: Index) -> Index:
        arrays, columns = self.refs.arrays, self.refs.mods.tile[1]

        def sources(place: Place) -> list[Ref]:
            return self.refs.mods.sources(place.batch, place.head, place.row * TILE_ROWS, place.column)

        def load_step(place: Place, turn: Index, _: None) -> None:
            band = self.refs.bands.at(place.batch)
            queries = arrays.of_queries(
                (place.batch, place.row * TILE_ROWS, place.head), TILE_ROWS, band.rows
            )
            keys = arrays.of_keys((place.batch, place.column * columns, place.head), columns, band.columns)
            self.shared.steps.load(turn, *queries, *keys, *sources(place)[:-1])

        self.shared.bias.load(number, sources(tile)[-1])
        return self.for_each_step(tile, load_step, done, None)[0]

    def compute(self, number: Index, tile: Place, done: Index) -> Index:
        mods, shared, warpgroup = self.refs.mods, self.shared, lax.axis_index("warpgroup")
        mine, columns = rows_of(warpgroup), mods.tile[1]

        def add_step(place: Place, turn: Index, total: jax.Array) -> jax.Array:
            first_row = place.row * TILE_ROWS + warpgroup * ROWS
            per_row = mods.per_row.load_rows(place.batch, place.head, first_row)
            visit = self.visit(place, warpgroup)
            query, d_out, key, value, *buffers = shared.steps.wait(turn)
            staged, band = [*buffers, *shared.bias.at(number)], self.refs.bands.at(place.batch)
            block = mods.score_tile(
                staged, warpgroup, per_row, band, (place.batch, place.head), first_row, visit
            )
            query, d_out = (x.rows(warpgroup * ROWS) for x in (query, d_out))
            [d_logits] = d_scores(block, query, d_out, key, value, sloped=False)
            total += d_logits
            shared.steps.free(turn, after_loads=bool(buffers))
            return total

        [buffer] = shared.bias.wait(number)
        done, total = self.for_each_step(tile, add_step, done, fragments.zeros(ROWS, columns))
        buffer[mine] = total.astype(buffer.dtype)
        plgpu.commit_smem()
        window = pl.ds(tile.row * TILE_ROWS + warpgroup * ROWS, ROWS), pl.ds(tile.column * columns, columns)
        plgpu.copy_smem_to_gmem(buffer.at[mine], self.sums.at[tile.batch, tile.head, *window])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        shared.bias.free(number)
        return done
