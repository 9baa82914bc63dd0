"""The backward pass for head dims above 256: one run of this kernel for each of dQ, dK and dV.

A tile is 64 rows of the gradient, and holds their two operands: Q and dO, or K and V. No step of the other
two fits beside them, so those stream through a ring buffer in chunks of 128 columns.

    producer      the tile's operands, then for each step the chunks of S, of dP and of the last product
    2 consumers   both form S and dP; each keeps one slab of every chunk of the gradient
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common.masking import Index, divide
from pallas_kernels.hopper import memory, pipeline, tile_scheduler, wgmma
from pallas_kernels.hopper.bwd_operands import Arrays, BackwardCall
from pallas_kernels.hopper.memory import Matrices, Rows
from pallas_kernels.hopper.pipeline import Ring
from pallas_kernels.hopper.scores import StagedMods, masked_weights
from pallas_kernels.hopper.tile_scheduler import Tile, TileScheduler
from pallas_kernels.hopper.tiles import CHUNK, Dims
from pallas_kernels.hopper.wgmma import SLAB, Matrix
from pallas_kernels.mosaic import fragments, launching
from pallas_kernels.mosaic.fragments import ROWS, STRIP
from pallas_kernels.mosaic.operands import pad
from pallas_kernels.mosaic.refs import Ref

CONSUMERS = CHUNK // SLAB
STAGES = (8, 6, 4)  # as many as fit
L2_MIB = 16  # for what the heads that run together stream
SQUARE = plgpu.ACC((ROWS, ROWS), jnp.float32)


class Global(NamedTuple):
    arrays: Arrays
    centre: Ref
    mods: StagedMods
    scheduler: TileScheduler


class Shared(NamedTuple):
    own: Ring  # the tile's operands; dV needs only K
    chunks: Ring
    mods: Ring | None
    gradient: Ref
    tickets: Ring | None


def bwd_wide(call: BackwardCall, name: str, out_dtype: DTypeLike) -> jax.Array:
    """The gradient of "query", "key" or "value"."""
    of_queries, tile = name == "query", (ROWS, ROWS)
    mods = call.mods(tile, call.centre_slope if of_queries else None, transposed=not of_queries)
    group = 1 if of_queries else call.group

    def shared(stages: int) -> Shared:
        ring, of_mods = functools.partial(Ring.of, readers=CONSUMERS), mods.buffers(2)
        return Shared(
            own=ring(*call.buffers(1, ROWS)[: 1 if name == "value" else 2]),
            chunks=ring(Matrices.of((stages, ROWS, CHUNK), call.inputs.query.dtype)),
            mods=ring(*of_mods) if of_mods else None,
            gradient=memory.staging(CONSUMERS, 1, SLAB, out_dtype),
            tickets=tile_scheduler.tickets(call.masks, CONSUMERS + 1),
        )

    def attention_bwd_wide(refs: Global, gradient: Ref, shared: Shared) -> None:
        kernel = _Kernel(refs, gradient, shared, name, call.dims, group)
        for_each_tile = functools.partial(refs.scheduler.for_each_tile, tickets=shared.tickets)
        pipeline.specialise(
            (CONSUMERS, 240, lambda: for_each_tile(kernel.consume)),
            (1, 24, lambda: for_each_tile(kernel.produce, draws=True)),
        )

    together = tile_scheduler.heads_in_l2(call.inputs, L2_MIB, sum(call.dims))
    together = together if of_queries else max(together // call.group**2, 1)
    scheduler = call.scheduler(tile, together, transposed=not of_queries, group=group)
    out_type = jax.ShapeDtypeStruct(getattr(call.inputs, name).shape, out_dtype)
    scratch = shared(memory.first_that_fits(STAGES, shared))
    run = launching.launch(attention_bwd_wide, out_type, scratch, scheduler.programs, CONSUMERS + 1)
    return run(Global(call.arrays, pad(call.centre, 2, CHUNK), mods, scheduler))


@dataclasses.dataclass
class _Kernel:
    refs: Global
    gradient: Ref
    shared: Shared
    name: str
    dims: Dims
    group: int  # query heads of a tile

    @property
    def streamed(self) -> list[tuple[int, int]]:
        """A step's chunks in order: which of the two operands, and its first column."""
        operands = (0, 1) if self.name == "value" else (0, 1, 0)
        return [(i, first) for i in operands for first in range(0, self.dims[i], CHUNK)]

    def step(self, tile: Tile, index: Index) -> tuple[Index, Index]:
        """The query head, and the index of the visit."""
        visit = divide(index, self.group)
        return tile.head * self.group + index - visit * self.group, visit

    def produce(self, tile: Tile, done: Index) -> Index:
        arrays, shared, count = self.refs.arrays, self.shared, tile.block_count * self.group
        own = arrays.of_queries if self.name == "query" else arrays.of_keys
        other = arrays.of_keys if self.name == "query" else arrays.of_queries
        sources = own((tile.batch, tile.first_row, tile.head * self.group), ROWS, tile.band.rows)
        shared.own.load(tile.number, *sources[: len(shared.own.buffers)])

        @pl.loop(np.int32(0), count)
        def _(index: Index) -> None:
            head, visit = self.step(tile, index)
            block, turn = tile.block(visit), done + index
            if shared.mods is not None:
                shared.mods.load(turn, *self.refs.mods.sources(tile.batch, head, tile.first_row, block))
            sources: list[Rows] = other((tile.batch, block * ROWS, head), ROWS, tile.band.columns)
            for i, (operand, first) in enumerate(self.streamed):
                shared.chunks.load(
                    turn * len(self.streamed) + i, sources[operand]._replace(first_column=first)
                )

        return done + count

    def consume(self, tile: Tile, done: Index) -> Index:
        warpgroup, options = lax.axis_index("warpgroup"), self.refs.mods.options
        count = tile.block_count * self.group
        own, dim = self.shared.own.wait(tile.number), self.dims[self.name == "value"]

        def mainloop(*sums: Ref) -> tuple[list[jax.Array], jax.Array]:
            step = functools.partial(self.one_step, tile, done, own, sums)
            row_sums = lax.fori_loop(np.int32(0), count, step, fragments.zeros(ROWS, STRIP))
            return [x[...] for x in sums], row_sums

        slabs, row_sums = pl.run_scoped(mainloop, *[SQUARE] * (dim // CHUNK))
        self.shared.own.free(tile.number)
        for chunk, slab in enumerate(slabs):
            first = chunk * CHUNK + warpgroup * SLAB
            if self.name == "query":
                centre = fragments.load_centre(self.refs.centre.at[tile.batch, tile.head, pl.ds(first, SLAB)])
                slab -= fragments.along_rows(row_sums.sum(1), SLAB) * centre
            slab *= 1 / (1 - options.dropout_rate) if self.name == "value" else options.scale
            at = tile.batch, tile.first_row, tile.head
            memory.store([(slab, self.gradient)], self.shared.gradient, warpgroup, at, first_column=first)
        return done + count

    def one_step(
        self,
        tile: Tile,
        done: Index,
        own: list[Matrix],
        sums: Sequence[Ref],
        index: Index,
        row_sums: jax.Array,
    ) -> jax.Array:
        """`row_sums` are those that `centring` needs for dQ."""
        mods, shared, turn = self.refs.mods, self.shared, done + index
        (head, visit), turns = self.step(tile, index), iter(range(len(self.streamed)))
        per_row = mods.per_row.load_rows(tile.batch, head, tile.first_row)

        def multiply(products: list[tuple[Ref, Matrix | jax.Array]]) -> None:
            """Each takes the next chunk as its right factor, which is freed while the next product runs."""
            chunks = [turn * len(self.streamed) + next(turns) for _ in products]
            for i, (accumulator, left) in enumerate(products):
                [chunk] = shared.chunks.wait(chunks[i])
                right = chunk.T if isinstance(left, Matrix) else chunk.columns(lax.axis_index("warpgroup"))
                wgmma.multiply(accumulator, left, right)
                if i:
                    plgpu.wgmma_wait(1)
                    shared.chunks.free(chunks[i - 1])
            plgpu.wgmma_wait(0)
            shared.chunks.free(chunks[-1])

        def scores(*accumulators: Ref) -> list[jax.Array]:
            pairs = zip(accumulators, own, strict=True)
            multiply(
                [(acc, x.columns(i // SLAB, CHUNK)) for acc, x in pairs for i in range(0, x.shape[1], CHUNK)]
            )
            return [x[...] for x in accumulators]

        s, *dp = pl.run_scoped(scores, *[SQUARE] * len(own))
        buffers = [] if shared.mods is None else shared.mods.wait(turn)
        block = mods.score_tile(
            buffers, 0, per_row, tile.band, (tile.batch, head), tile.first_row, tile.visitor(0)(visit)
        )
        weights, sloped = masked_weights(block, s)
        [kept] = block.drop(dp[0] if dp else weights)
        factor = block.d_logits(sloped, kept) if dp else kept
        rounded = factor.astype(self.refs.arrays.key.dtype)
        if "centre_slope" in per_row:
            row_sums += fragments.strip_sums(
                block.d_logits(weights, kept) * block.per_query("centre_slope") - factor
            )
        if self.name == "query":
            row_sums += fragments.strip_sums(rounded.astype(jnp.float32))
        if shared.mods is not None:
            shared.mods.free(turn, after_loads=True)
        multiply([(accumulator, rounded) for accumulator in sums])
        return row_sums
