"""dQ = dS K, from the dS that `bwd_dkdv` stored as [batch, heads, keys, queries].

A tile is 128 queries; a step is one of that kernel's tiles of keys. It stored only the blocks that it
visited, so a consumer must take in no other. A product with ones sums the rows of dS, for the keys' centre.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common.masking import Index
from pallas_kernels.hopper import memory, pipeline, tile_scheduler, wgmma
from pallas_kernels.hopper.bwd_operands import BackwardCall
from pallas_kernels.hopper.memory import Matrices, Rows
from pallas_kernels.hopper.pipeline import Ring
from pallas_kernels.hopper.tile_scheduler import Tile, TileScheduler
from pallas_kernels.hopper.wgmma import row_of_ones
from pallas_kernels.mosaic import fragments, launching, operands
from pallas_kernels.mosaic.fragments import ROWS, STRIP, along_rows
from pallas_kernels.mosaic.refs import Ref

CONSUMERS = 2
TILE_ROWS = CONSUMERS * ROWS
STAGES = (4, 3, 2)  # it only waits for memory, so as many as fit
L2_MIB = 8  # for the keys of the heads that run together


class Global(NamedTuple):
    d_scores: Ref
    key: Ref
    ones: Ref
    centre: Ref
    scheduler: TileScheduler


class Shared(NamedTuple):
    factors: Ring  # dS and K
    ones: Ring  # filled once
    d_query: Ref
    tickets: Ring | None


def bwd_dq_workspace(call: BackwardCall, d_scores: jax.Array, keys: int, out_dtype: DTypeLike) -> jax.Array:
    inputs, dim, dtype = call.inputs, call.dims.key, d_scores.dtype

    def shared(stages: int) -> Shared:
        buffers = (Matrices.of((stages, keys, columns), dtype) for columns in (TILE_ROWS, dim))
        staging = memory.staging(CONSUMERS, 2, dim, out_dtype)
        ring = functools.partial(Ring.of, readers=CONSUMERS)
        return Shared(
            ring(*buffers),
            ring(Matrices.of((1, STRIP, keys), dtype)),
            staging,
            tile_scheduler.tickets(call.masks, CONSUMERS + 1),
        )

    def attention_bwd_dq_workspace(refs: Global, d_query: Ref, shared: Shared) -> None:
        for_each_tile = functools.partial(refs.scheduler.for_each_tile, tickets=shared.tickets)

        def compute() -> None:
            shared.ones.wait(jnp.int32(0))
            for_each_tile(functools.partial(_consume, refs.centre, shared, d_query, call.options.scale))

        def load() -> None:
            shared.ones.load(jnp.int32(0), Rows(refs.ones))
            for_each_tile(functools.partial(_produce, refs, shared, d_query), draws=True)

        pipeline.specialise((CONSUMERS, 232, compute), (1, 40, load))

    together = tile_scheduler.heads_in_l2(inputs, L2_MIB, dim)
    ones = row_of_ones(keys, dtype)
    refs = Global(d_scores, call.arrays.key, ones, call.centre, call.scheduler((TILE_ROWS, keys), together))
    out_type = jax.ShapeDtypeStruct(inputs.query.shape, out_dtype)
    scratch = shared(memory.first_that_fits(STAGES, shared))
    size = refs.scheduler.programs, CONSUMERS + 1
    return launching.launch(attention_bwd_dq_workspace, out_type, scratch, *size)(refs)


def _produce(refs: Global, shared: Shared, d_query: Ref, tile: Tile, done: Index) -> Index:
    kv_head = operands.kv_head(tile.head, d_query, refs.key)

    @pl.loop(np.int32(0), tile.block_count)
    def _(step: Index) -> None:
        first = tile.block(step) * tile.columns
        window = pl.ds(first, tile.columns), pl.ds(tile.first_row, TILE_ROWS)
        key = Rows.of(refs.key, (tile.batch, first, kv_head), tile.columns, tile.band.columns)
        shared.factors.load(done + step, Rows(refs.d_scores.at[tile.batch, tile.head, *window]), key)

    return done + tile.block_count


def _consume(centre: Ref, shared: Shared, d_query: Ref, scale: float, tile: Tile, done: Index) -> Index:
    warpgroup = lax.axis_index("warpgroup")
    visitor, dim = tile.visitor(warpgroup), shared.factors.buffers[1].shape[2]

    def mainloop(dq_acc: Ref, sums_acc: Ref) -> jax.Array:
        @pl.loop(np.int32(0), tile.block_count)
        def _(step: Index) -> None:
            seen = visitor(step).seen
            [d_scores, key], [ones] = shared.factors.wait(done + step), shared.ones.at(done + step)

            @pl.when(seen)
            def _() -> None:
                for accumulator, right in ((dq_acc, key), (sums_acc, ones.T)):
                    wgmma.multiply(accumulator, d_scores.columns(warpgroup).T, right)
                plgpu.wgmma_wait(0)

            shared.factors.free(done + step)

        sums = along_rows(sums_acc[...].sum(1), dim)
        return dq_acc[...] - sums * fragments.load_centre(centre.at[tile.batch, tile.head, :dim])

    dq = pl.run_scoped(mainloop, *(plgpu.ACC((ROWS, columns), jnp.float32) for columns in (dim, STRIP)))
    at = tile.batch, tile.first_row + warpgroup * ROWS, tile.head
    memory.store([(dq * scale, d_query)], shared.d_query, warpgroup, at)
    return done + tile.block_count
