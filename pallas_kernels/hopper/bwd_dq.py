"""dQ with no atomics and no workspace: three products a step.

A tile is 64 queries for each consumer warpgroup; a step is one block of keys.

    producer      Q and dO, then K, V and the mods' operands step by step, through rings
    consumers     S = Q K', dP = dO V', dQ += dS K

A product with ones sums the rows of dS, for the keys' centre. Where shared memory has room for out as well,
the kernel forms delta too, which saves a pass over out and dO.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common.masking import Index
from pallas_kernels.hopper import memory, pipeline, tile_scheduler, wgmma
from pallas_kernels.hopper.bwd_operands import Arrays, BackwardCall
from pallas_kernels.hopper.memory import Matrices, Rows
from pallas_kernels.hopper.packing import with_parts
from pallas_kernels.hopper.pipeline import Ring
from pallas_kernels.hopper.scores import StagedMods, masked_weights
from pallas_kernels.hopper.tile_scheduler import Tile, TileScheduler
from pallas_kernels.hopper.tiles import QueryTiles, query_tiles
from pallas_kernels.hopper.wgmma import Matrix, row_of_ones, rows_of
from pallas_kernels.mosaic import fragments, launching, operands
from pallas_kernels.mosaic.fragments import ROWS, STRIP, along_rows, load_per_row
from pallas_kernels.mosaic.refs import Ref
from pallas_kernels.mosaic.scores import ScoreTile


class Global(NamedTuple):
    arrays: Arrays
    out: list[Ref]  # its summands, if delta is formed here
    centre: Ref
    ones: Ref
    mods: StagedMods
    scheduler: TileScheduler


class Shared(NamedTuple):
    queries: Ring  # the queries' numbers, Q and dO
    out: Ring | None
    ones: Ring  # filled once
    key: Ring
    value: Ring  # and the mods' operands
    d_query: Ref | None
    tickets: Ring | None


def bwd_dq(call: BackwardCall, out_dtype: DTypeLike) -> dict[str, jax.Array]:
    """Returns "query" or `Packing.outputs`, and "delta" if the call's is not complete; perhaps padded."""
    inputs, dims, dtype = call.inputs, call.dims, call.inputs.query.dtype

    def shared(tiles: QueryTiles) -> Shared:
        ring, rows = functools.partial(Ring.of, readers=tiles.warpgroups), tiles.warpgroups * ROWS
        mods = call.mods((rows, tiles.keys), call.centre_slope)
        of_mods = mods.buffers(tiles.value_stages)
        per_row = plgpu.SMEM((tiles.query_stages, len(mods.per_row.names), rows), jnp.uint32)
        return Shared(
            queries=ring(per_row, *call.buffers(tiles.query_stages, rows)),
            out=ring(*call.buffers(1, rows)[1:] * len(call.out)) if call.out else None,
            ones=ring(Matrices.of((1, STRIP, tiles.keys), dtype)),
            key=ring(call.buffers(tiles.stages, tiles.keys)[0]),
            value=ring(call.buffers(tiles.value_stages, tiles.keys)[1], *of_mods),
            d_query=memory.staging(tiles.warpgroups, tiles.slabs, dims.key, out_dtype),
            tickets=tile_scheduler.tickets(call.masks, tiles.warpgroups + 1),
        )

    def attention_bwd_dq(refs: Global, *rest: Any) -> None:
        outputs, shared = with_parts(dict(zip(stored, rest[:-1], strict=True)), call.packing), rest[-1]
        for_each_tile = functools.partial(refs.scheduler.for_each_tile, tickets=shared.tickets)

        def compute() -> None:
            shared.ones.wait(jnp.int32(0))
            for_each_tile(functools.partial(_consume, refs, shared, outputs))

        def load() -> None:
            shared.ones.load(jnp.int32(0), Rows(refs.ones))
            for_each_tile(functools.partial(_produce, refs, shared), draws=True)

        pipeline.specialise((tiles.warpgroups, 240, compute), (1, 24, load))

    is_plain = call.mods((ROWS, ROWS)).is_plain
    tiles = memory.first_that_fits(query_tiles(inputs, call.options, is_plain=is_plain), shared)
    tile = tiles.warpgroups * ROWS, tiles.keys
    together = tile_scheduler.heads_in_l2(inputs, tiles.l2_mib, sum(dims))
    mods, ones = call.mods(tile, call.centre_slope), row_of_ones(tiles.keys, dtype)
    refs = Global(call.arrays, call.out, call.centre, ones, mods, call.scheduler(tile, together))
    stored = {"query": jax.ShapeDtypeStruct(memory.stored_shape(inputs.query.shape, tiles.slabs), out_dtype)}
    if call.packing is not None:
        stored = call.packing.outputs(inputs.query, out_dtype)
    if call.out:
        stored["delta"] = jax.ShapeDtypeStruct(operands.pad(call.delta, 2, tile[0]).shape, jnp.float32)
    size = refs.scheduler.programs, tiles.warpgroups + 1
    results = launching.launch(attention_bwd_dq, tuple(stored.values()), shared(tiles), *size)(refs)
    return dict(zip(stored, results, strict=True))


def d_scores(
    block: ScoreTile, query: Matrix, d_out: Matrix, key: Matrix, value: Matrix, *, sloped: bool = True
) -> list[jax.Array]:
    """The float32 gradients of a warpgroup's 64 rows of logits, and if `sloped` of its scores."""

    def multiply(s_acc: Ref, dp_acc: Ref) -> list[jax.Array]:
        wgmma.multiply(s_acc, query, key.T)
        wgmma.multiply(dp_acc, d_out, value.T)
        both = masked_weights(block, plgpu.wgmma_accumulator_load(s_acc, wait_n=1), sloped=sloped)
        [d_weights] = block.drop(dp_acc[...])
        return [block.d_logits(weights, d_weights) for weights in both[: 1 + sloped]]

    return pl.run_scoped(multiply, *[plgpu.ACC((ROWS, key.shape[0]), jnp.float32)] * 2)


def _produce(refs: Global, shared: Shared, tile: Tile, done: Index) -> Index:
    rows, at = refs.mods.tile[0], (tile.batch, tile.first_row, tile.head)

    @pl.loop(np.int32(0), tile.block_count)
    def _(step: Index) -> None:
        block = tile.block(step)
        key, value = refs.arrays.of_keys(
            (tile.batch, block * tile.columns, tile.head), tile.columns, tile.band.columns
        )
        shared.key.load(done + step, key)
        shared.value.load(
            done + step, value, *refs.mods.sources(tile.batch, tile.head, tile.first_row, block)
        )

        @pl.when(step == 0)  # after the first keys, whose buffers come free sooner
        def _() -> None:
            per_row = refs.mods.per_row.block(tile.batch, tile.head, pl.ds(tile.first_row, rows))
            shared.queries.load(tile.number, per_row, *refs.arrays.of_queries(at, rows, tile.band.rows))
            if shared.out is not None:
                shared.out.load(tile.number, *(Rows.of(x, at, rows) for x in refs.out))

    return done + tile.block_count


def _consume(refs: Global, shared: Shared, outputs: dict[str, Ref], tile: Tile, done: Index) -> Index:
    warpgroup, dim = lax.axis_index("warpgroup"), shared.key.buffers[0].shape[2]
    first_row, visitor, mine = tile.first_row + warpgroup * ROWS, tile.visitor(warpgroup), rows_of(warpgroup)
    numbers, _, d_out = shared.queries.wait(tile.number)
    per_row = {name: load_per_row(x.at[mine]) for name, x in refs.mods.per_row.named(numbers).items()}
    if shared.out is not None:
        delta = _whole_delta(
            per_row, *(x.rows(warpgroup * ROWS) for x in (d_out, *shared.out.wait(tile.number)))
        )
        shared.out.free(tile.number, after_loads=True)
        outputs["delta"][tile.batch, tile.head, pl.ds(first_row, ROWS)] = delta
        per_row["delta"] = lax.bitcast_convert_type(delta, jnp.uint32)

    def one_step(dq_acc: Ref, sums_acc: Ref, step: Index, of_cap: jax.Array) -> jax.Array:
        visit = visitor(step)
        query, d_out = (x.rows(warpgroup * ROWS) for x in shared.queries.at(tile.number)[1:3])
        [key], [value, *buffers] = shared.key.wait(done + step), shared.value.wait(done + step)
        block = refs.mods.score_tile(
            buffers, warpgroup, per_row, tile.band, (tile.batch, tile.head), first_row, visit
        )
        d_logits, ds = d_scores(block, query, d_out, key, value)
        rounded = ds.astype(refs.arrays.key.dtype)
        if "centre_slope" in per_row:
            of_cap += fragments.strip_sums(d_logits * block.per_query("centre_slope") - ds)
        shared.value.free(done + step, after_loads=bool(buffers))
        wgmma.multiply(dq_acc, rounded, key)
        wgmma.multiply(sums_acc, rounded, shared.ones.at(step * 0)[0].T)
        plgpu.wgmma_wait(0)
        shared.key.free(done + step)
        return of_cap

    def mainloop(dq_acc: Ref, sums_acc: Ref) -> jax.Array:
        step = functools.partial(one_step, dq_acc, sums_acc)
        of_cap = lax.fori_loop(np.int32(0), tile.block_count, step, fragments.zeros(ROWS, STRIP))
        sums = along_rows((sums_acc[...] + of_cap).sum(1), dim)
        return dq_acc[...] - sums * fragments.load_centre(refs.centre.at[tile.batch, tile.head, :dim])

    dq = pl.run_scoped(mainloop, *(plgpu.ACC((ROWS, columns), jnp.float32) for columns in (dim, STRIP)))
    at = tile.batch, first_row, tile.head
    shared.queries.free(tile.number, after_loads=True)
    memory.store([(dq * refs.mods.options.scale, outputs["query"])], shared.d_query, warpgroup, at)
    if "query_sums" in outputs:
        memory.store_column_sums(shared.d_query, warpgroup, outputs["query_sums"], at)
    return done + tile.block_count


def _whole_delta(per_row: dict[str, jax.Array], d_out: Matrix, *out: Matrix) -> jax.Array:
    """As `softmax.backward_rows` would give it."""
    lse, rest = (lax.bitcast_convert_type(per_row[name], jnp.float32) for name in ("lse", "delta"))
    cotangent, *summands = (x.load().astype(jnp.float32) for x in (d_out, *out))
    return jnp.where(lse == jnp.inf, 0.0, (functools.reduce(jnp.add, summands) * cotangent).sum(1) + rest)
