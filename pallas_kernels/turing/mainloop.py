"""What the attention kernels share: a program keeps some rows, and loops over the blocks of columns they see.

Rows are queries and columns keys, except in a `transposed` loop. Two arrays stream through shared memory
(K and V, or Q and dO), along with a few numbers for each column. Of such a pair, kept or streamed, the first
has the key's head dim and the second the value's.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import block_map, masking
from pallas_kernels.common.block_map import BLOCK, WORD
from pallas_kernels.common.contract import Inputs, Masks, Options
from pallas_kernels.common.masking import Band, Index
from pallas_kernels.mosaic import launching
from pallas_kernels.mosaic.operands import Bands, PerPosition, at_head, static
from pallas_kernels.mosaic.refs import Ref
from pallas_kernels.mosaic.scores import ScoreMods, ScoreTile
from pallas_kernels.turing import copies, pipeline
from pallas_kernels.turing.pipeline import Stream, Visit
from pallas_kernels.turing.products import Operand
from pallas_kernels.turing.tiles import Tiles, tiles_for


class Shared(NamedTuple):
    streamed: Sequence[Ref]  # two of [stages, block, dim]
    per_column: Ref | None  # uint32 [stages, names, block]
    parked: Sequence[Ref]  # [warpgroups, rows, dim]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mainloop:
    """A kernel operand."""

    mods: ScoreMods
    bands: Bands
    route: Any  # see `_route`; None if the band is all that there is
    tiles: Tiles = static()  # noqa: RUF009
    row_tiles: int = static()
    name: str = static()

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        masks: Masks,
        options: Options,
        kernel: str,
        *,
        per_query: PerPosition | None = None,
        transposed: bool = False,
    ) -> Self:
        tiles = tiles_for(kernel, inputs, masks, options)
        lengths = inputs.query.shape[1], inputs.key.shape[1]
        band, blocks = masking.band(masks, options, *lengths), block_map.block_map(masks, options, *lengths)
        if transposed:
            band, blocks = band.transposed(), blocks and blocks.transposed()
        return cls(
            ScoreMods.of(
                inputs, masks, options, (tiles.program_rows, BLOCK), per_query, transposed=transposed
            ),
            Bands.of(band),
            None if blocks is None else _route(blocks, tiles),
            tiles,
            -(-lengths[transposed] // tiles.program_rows),
            kernel,
        )

    def run(
        self,
        body: Callable[..., None],
        arrays: Sequence[jax.Array],
        results: Any,
        owners: Sequence[int],
    ) -> Any:
        """Calls `body(program, *arrays, results)` on each tile of rows of the (batch, heads) `owners`.

        `arrays` begin with Q, K and V.
        """
        tiles, dims, dtype = self.tiles, [x.shape[3] for x in arrays[1:3]], arrays[0].dtype
        names = len(self.mods.per_column.names)
        shared = Shared(
            [copies.buffer((tiles.stages, tiles.block, dim), dtype) for dim in dims],
            plgpu.SMEM((tiles.stages, names, tiles.block), jnp.uint32) if names else None,
            [copies.buffer((tiles.warpgroups, tiles.rows, dim), dtype) for dim in dims[2 - tiles.parked :]],
        )

        types, tree = jax.tree.flatten(results)

        def kernel(loop: Mainloop, inputs: Sequence[Ref], *refs: Ref) -> None:
            body(Program(loop, refs[-1], owners), *inputs, jax.tree.unflatten(tree, refs[:-1]))

        programs = owners[0] * owners[1] * self.row_tiles
        run = launching.launch(
            kernel, tuple(types), shared, programs, tiles.warpgroups, name=f"turing_{self.name}"
        )
        return jax.tree.unflatten(tree, run(self, tuple(arrays)))


def _route(blocks: block_map.BlockMap, tiles: Tiles) -> jax.Array:
    """int32 [batch or 1, heads or 1, row tiles, blocks + 1].

    An entry is twice the first block to visit from there on, plus 1 if that needs a mask.
    """
    merged = blocks.merged(2, tiles.program_rows // BLOCK)
    seen, whole = (x.repeat(BLOCK // tiles.block, 3) for x in jnp.broadcast_arrays(*merged))
    count = seen.shape[3]
    entries = jnp.where(seen, 2 * jnp.arange(count, dtype=jnp.int32) + (~whole).astype(jnp.int32), 2 * count)
    return lax.cummin(jnp.pad(entries, [(0, 0)] * 3 + [(0, 1)], constant_values=2 * count), 3, reverse=True)


def _mask_and_bias(
    mods: ScoreMods, batch: Index, head: Index, corner: tuple[Index, Index], shape: tuple[int, int]
) -> tuple[Ref | None, Ref | None]:
    """A score tile's part of each, in global memory. A broadcast axis never advances."""

    def window(*lengths: int) -> Sequence[Index]:
        starts = (
            at if n > size else at & (size - 1)
            for at, n, size in zip(corner, lengths, mods.tile, strict=True)
        )
        return [pl.ds(pl.multiple_of(at, size), size) for at, size in zip(starts, shape, strict=True)]

    mask = None
    if mods.mask is not None:
        rows, columns = window(mods.mask.shape[3], mods.mask.shape[2] * WORD)
        words = pl.ds(masking.divide(columns.start, WORD), columns.size // WORD)
        mask = at_head(mods.mask, batch, head, words, rows)
    return mask, None if mods.bias is None else at_head(mods.bias, batch, head, *window(*mods.bias.shape[2:]))


class Program:
    """One warpgroup's part in the main loop, inside the kernel."""

    def __init__(self, loop: Mainloop, shared: Shared, owners: Sequence[int]) -> None:
        self.loop, self.shared, self.tiles = loop, shared, loop.tiles
        self.options, self.warpgroup = loop.mods.options, lax.axis_index("warpgroup")
        self.batch, self.head, tile = pipeline.coordinates(*owners, loop.row_tiles)
        # Under a causal mask the last queries and the first keys have the most work, so they start first.
        self.tile = tile if loop.mods.transposed else loop.row_tiles - 1 - tile
        self.first_row = self.tile * self.tiles.program_rows + self.warpgroup * self.tiles.rows

    def keep(self, batch: Index, head: Index, *arrays: Ref) -> list[Operand]:
        """This warpgroup's rows of each array. The last ones are parked, and ready once `fold` has begun."""
        rows, limit = self.tiles.rows, self.loop.bands.at(batch).rows
        sources, held = [array.at[batch, :, head] for array in arrays], len(arrays) - self.tiles.parked
        places = [
            buffer.at[self.warpgroup, :, : source.shape[1]]
            for buffer, source in zip(self.shared.parked, sources[held:], strict=True)
        ]
        for source, place in zip(sources[held:], places, strict=True):
            copies.stash(place, copies.fetch(source, self.first_row, limit, rows))
        return [copies.read(source, self.first_row, limit, rows) for source in sources[:held]] + places

    def fold[State](
        self,
        batch: Index,
        head: Index,
        streamed: Sequence[Ref],
        step: Callable[[State, ScoreTile, Ref, Ref], State],
        state: State,
    ) -> State:
        """Runs `step` on each visible block of a query head, with its rows of both `streamed` matrices."""
        tiles, shared, mods, band = self.tiles, self.shared, self.loop.mods, self.loop.bands.at(batch)
        first, end, visit = self._visits(batch, head, band)
        part = tiles.block // tiles.warpgroups  # each warpgroup copies its part of every block
        mine = pl.ds(self.warpgroup * part, part)
        rows = mods.per_row.load_rows(batch, head, self.first_row, tiles.rows)

        def buffers(stage: Index, rows: Any) -> list[Ref]:
            return [x.at[stage, rows, : of.shape[1]] for x, of in zip(shared.streamed, streamed, strict=True)]

        def fetch(block: Index) -> list[jax.Array]:
            wanted = block < end
            start = jnp.where(wanted, block, 0) * tiles.block + mine.start
            fetched = [copies.fetch(x, start, jnp.where(wanted, band.columns, 0), part) for x in streamed]
            if names := len(mods.per_column.names):
                numbers = mods.per_column.block(batch, head, pl.ds(start, part))
                fetched.append(copies.fetch(numbers, 0, names, names))
            return fetched

        def stash(stage: Index, fetched: Sequence[jax.Array]) -> None:
            for buffer, x in zip(buffers(stage, mine), fetched[:2], strict=True):
                copies.stash(buffer, x)
            if shared.per_column is not None:
                copies.stash(shared.per_column.at[stage, :, mine], fetched[2])

        def compute(visit: Visit, stage: Index, state: State) -> State:
            columns = {} if shared.per_column is None else mods.per_column.named(shared.per_column.at[stage])
            corner, shape = (self.first_row, visit.block * tiles.block), (tiles.rows, tiles.block)
            windows = _mask_and_bias(mods, batch, head, corner, shape)
            block = ScoreTile(
                mods, band, (batch, head), corner, shape, visit.needs_mask, rows, columns, *windows, False
            )
            return step(state, block, *buffers(stage, slice(None)))

        return Stream(visit, end, fetch, stash, tiles.stages).run(first, compute, state)

    def store(self, array: Ref, tile: jax.Array) -> None:
        copies.write(array.at[self.batch, :, self.head], self.first_row, tile)

    def _visits(self, batch: Index, head: Index, band: Band) -> tuple[Index, Index, Callable[[Index], Visit]]:
        if self.loop.route is None:
            rows = self.tiles.program_rows
            blocks = band.blocks(self.tile * rows, rows, self.tiles.block)
            return blocks.first, blocks.end, lambda block: Visit(block, blocks.needs_mask(block))
        route = at_head(self.loop.route, batch, head, self.tile)

        def visit(block: Index) -> Visit:
            entry = route[block]
            return Visit(entry >> 1, entry & 1 == 1)

        return 0, route.shape[0] - 1, visit
