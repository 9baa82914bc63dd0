"""dK and dV, and what the strategy needs for dQ.

A tile is 128 keys, or 64 where it is split; a step is 64 queries of one head. Scores are held transposed,
keys by queries, so that P and dS feed the next products from registers.

    producer      loads K and V, then Q, dO and the score mods' operands step by step, through ring buffers
    2 consumers   S = K Q', dP = V dO', dV += P dO and dK += dS Q; see `bwd_dkdv_consumer`
    dQ = dS' K    atomic only: from a ring of dS and a centred copy of K, added to float32 global memory

Up to dim 96 a warpgroup of its own forms dQ. At larger dims no registers are left for one.

A tile for a whole group of heads sums their dK and dV in a fixed order. A tile for each head has to add
them up in global memory, but keeps less of Q, dO and dQ in use at a time, which suits L2 on long rows.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common.contract import workspace_shape
from pallas_kernels.common.masking import Index
from pallas_kernels.hopper import memory, pipeline, tile_scheduler
from pallas_kernels.hopper.bwd_dkdv_consumer import (
    CONSUMERS,
    NARROW_WINDOW,
    QUERIES,
    Consumer,
    Global,
    Kernel,
    Shared,
    Steps,
    window_of,
)
from pallas_kernels.hopper.bwd_operands import BackwardCall
from pallas_kernels.hopper.memory import Matrices
from pallas_kernels.hopper.packing import with_parts
from pallas_kernels.hopper.pipeline import Ring
from pallas_kernels.hopper.tile_scheduler import Tile
from pallas_kernels.hopper.tiles import KeyTiles, key_tiles
from pallas_kernels.hopper.wgmma import SLAB
from pallas_kernels.mosaic.fragments import ROWS
from pallas_kernels.mosaic.refs import swizzled

DQ_WARPGROUP_DIMS = 192  # of dK and dV together


def bwd_dkdv(
    call: BackwardCall, out_dtype: DTypeLike, begun: dict[str, jax.Array]
) -> tuple[dict[str, jax.Array], int]:
    """Returns "key", "value" and "query" or "d_scores", perhaps padded; and the keys of a tile.

    With a packing, `Packing.outputs` stand for "key" and "value", and are finished in place if another kernel
    has `begun` them. Where all three gradients are added up, there is only a float32 "packed".
    """
    inputs, strategy, dtype = call.inputs, call.options.backward, call.inputs.query.dtype
    group = call.group if _takes_whole_groups(call) else 1
    summed = ["query"] * (strategy == "atomic") + ["key", "value"] * (group < call.group)
    shared = functools.partial(_shared_memory, call, jnp.float32 if "key" in summed else out_dtype)
    tiles = memory.first_that_fits(key_tiles(call.dims), shared)
    tile = _tile(tiles)

    def shape(name: str) -> tuple[int, ...]:
        if name == "packed" and call.packing is not None:
            return call.packing.shape(inputs.query)
        return memory.stored_shape(getattr(inputs, name).shape, tiles.slabs)

    stored = {}
    if "key" in summed:
        summed = summed if call.packing is None else ["packed"]
    elif call.packing is None:
        stored = {name: jax.ShapeDtypeStruct(shape(name), out_dtype) for name in ("key", "value")}
    elif not begun:
        stored = call.packing.outputs(inputs.query, out_dtype)
    if strategy == "workspace":
        stored["d_scores"] = jax.ShapeDtypeStruct(workspace_shape(inputs), dtype)
    # Or XLA would zero the sums of all of a model's layers at once.
    _, zeros = lax.optimization_barrier((call.delta, dict.fromkeys(summed, jnp.float32(0))))
    streamed = inputs.query.shape[1] * group * (sum(call.dims) * dtype.itemsize + call.dims.key * 4)
    together = max(tiles.l2_mib * 2**20 // streamed, 1)
    refs = Global(
        call.arrays,
        call.centre,
        call.mods(tile, transposed=True),
        call.scheduler(tile, together, transposed=True, group=group),
        sums={name: jax.new_ref(jnp.full(shape(name), zeros[name])) for name in summed},
        begun={name: jax.new_ref(x) for name, x in begun.items()},
    )
    dq_warpgroups = _dq_warpgroups(call)

    def attention_bwd_dkdv(refs: Global, *rest: Any) -> None:
        outputs = with_parts(dict(zip(stored, rest[:-1], strict=True)) | refs.begun, call.packing)
        refs = refs._replace(sums=with_parts(refs.sums, call.packing))
        _run(Kernel(refs, outputs, rest[-1], tiles, group, dq_warpgroups))

    size = refs.scheduler.programs, CONSUMERS + dq_warpgroups + 1
    results = pipeline.launch(attention_bwd_dkdv, tuple(stored.values()), shared(tiles), *size)(refs)
    got = dict(zip(stored, results, strict=True))
    got |= {name: jax.freeze(x) for name, x in (refs.sums | refs.begun).items()}
    # Nor may the kernel write straight into a slice that is not zeroed.
    return lax.optimization_barrier(got), tile[0]


def _takes_whole_groups(call: BackwardCall) -> bool:
    if call.options.backward != "atomic" or call.dims.splits_keys:
        return True
    (batch, keys, kv_heads, _), window = call.inputs.key.shape, window_of(call.options)
    enough_tiles = batch * kv_heads * keys >= 4 * CONSUMERS * ROWS * call.options.hardware.multiprocessors
    is_narrow = window is not None and window * call.group <= NARROW_WINDOW
    return enough_tiles and (is_narrow or call.masks.query_segments is not None)


def _dq_warpgroups(call: BackwardCall) -> int:
    return int(
        sum(call.dims) <= DQ_WARPGROUP_DIMS
        and not call.dims.splits_keys
        and call.options.backward == "atomic"
    )


def _tile(tiles: KeyTiles) -> tuple[int, int]:
    return ROWS if tiles.split else CONSUMERS * ROWS, QUERIES


def _shared_memory(call: BackwardCall, staged_dtype: DTypeLike, tiles: KeyTiles) -> Shared:
    strategy, dtype = call.options.backward, call.inputs.query.dtype
    dq_warpgroups, (keys, _) = _dq_warpgroups(call), _tile(tiles)
    key, value = call.buffers(tiles.key_stages, keys)
    of_mods = call.mods(_tile(tiles), transposed=True).buffers(tiles.stages)
    weights, d_scores = swizzled((1, ROWS, QUERIES), jnp.float32), Matrices.of((2, keys, QUERIES), dtype)
    atomic, parts = strategy == "atomic", keys // ROWS
    dq_columns = key.slabs * SLAB if dq_warpgroups else pl.cdiv(key.slabs, CONSUMERS) * SLAB
    centred = Matrices.of((dq_warpgroups or CONSUMERS, keys, dq_columns), dtype)
    return Shared(
        key=Ring.of(key, readers=CONSUMERS + dq_warpgroups),
        value=Ring.of(value, readers=CONSUMERS),
        queries=Ring.of(*call.buffers(tiles.stages, QUERIES), *of_mods, readers=CONSUMERS),
        weights=Ring.of(weights, writers=1, readers=1) if tiles.split else None,
        d_scores=Ring.of(d_scores, writers=parts, readers=dq_warpgroups or CONSUMERS) if atomic else None,
        workspace=swizzled((parts, ROWS, QUERIES), dtype) if strategy == "workspace" else None,
        centred=centred if atomic else None,
        d_query=memory.staging(dq_warpgroups or CONSUMERS, tiles.slabs * atomic, ROWS, jnp.float32),
        d_key_value=memory.staging(CONSUMERS, tiles.slabs, max(call.dims), staged_dtype)
        if dq_warpgroups or not atomic
        else None,
        tickets=tile_scheduler.tickets(call.masks, CONSUMERS + dq_warpgroups + 1),
    )


def _run(kernel: Kernel) -> None:
    for_each_tile = functools.partial(kernel.refs.scheduler.for_each_tile, tickets=kernel.shared.tickets)

    def consumers(count: int, *gradients: str) -> tuple[int, int, Any]:
        def work(tile: Tile, done: Index) -> Index:
            return Consumer(kernel, Steps(kernel, tile, done), gradients).run()

        return count, 208 if kernel.dq_warpgroups else 240, lambda: for_each_tile(work)

    roles = (
        [consumers(1, "value"), consumers(1, "key")]
        if kernel.tiles.split
        else [consumers(CONSUMERS, "value", "key")]
    )
    if kernel.dq_warpgroups:
        roles.append((1, 72, lambda: for_each_tile(functools.partial(_dq_warpgroup, kernel))))
    pipeline.specialise(
        *roles, (1, 24, lambda: for_each_tile(functools.partial(_produce, kernel), draws=True))
    )


def _produce(kernel: Kernel, tile: Tile, done: Index) -> Index:
    arrays, shared, steps = kernel.refs.arrays, kernel.shared, Steps(kernel, tile, done)
    at = tile.batch, tile.first_row, tile.head * kernel.group
    key, value = arrays.of_keys(at, shared.key.buffers[0].shape[1], tile.band.rows)
    plgpu.async_prefetch(key.source)
    plgpu.async_prefetch(value.source)

    @pl.loop(np.int32(0), steps.count)
    def _(index: Index) -> None:
        step = steps.at(index)
        block = tile.block(step.visit)
        queries = arrays.of_queries((tile.batch, block * QUERIES, step.head), QUERIES, tile.band.columns)
        of_mods = kernel.refs.mods.sources(tile.batch, step.head, tile.first_row, block)
        shared.queries.load(step.turn, *queries, *of_mods)

        @pl.when(index == 0)  # after the first queries, whose buffer comes free sooner
        def _() -> None:
            shared.value.load(tile.number, value)
            shared.key.load(tile.number, key)

    return done + steps.count


def _dq_warpgroup(kernel: Kernel, tile: Tile, done: Index) -> Index:
    steps = Steps(kernel, tile, done)
    slabs = range(kernel.shared.key.buffers[0].slabs)
    kernel.centre_keys(tile, 0, slabs)
    kernel.shared.key.free(tile.number)
    pl.loop(np.int32(0), steps.count)(lambda index: kernel.add_to_d_query(tile, steps.at(index), 0, slabs))
    return done + steps.count
