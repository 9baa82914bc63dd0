"""dK and dV, and what the strategy needs for dQ.

A tile is 128 keys, or 64 where it is split; a step is a block of queries of one head. Scores are held
transposed, keys by queries, so that P and dS feed the next products from registers.

    producer      loads K and V, then Q, dO and the score mods' operands step by step, through ring buffers
    2 consumers   S = K Q', dP = V dO', dV += P dO and dK += dS Q; see `bwd_dkdv_consumer`
    dQ = dS' K    atomic only: from a ring of dS and a centred copy of K, added to float32 global memory

At dim 64 a warpgroup of its own forms dQ. At larger dims no registers are left for one.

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
from pallas_kernels.hopper import atomic_sums, memory, pipeline, tile_scheduler
from pallas_kernels.hopper.atomic_sums import Given
from pallas_kernels.hopper.bwd_dkdv_consumer import (
    CONSUMERS,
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
from pallas_kernels.mosaic import launching
from pallas_kernels.mosaic.fragments import ROWS, STRIP
from pallas_kernels.mosaic.refs import swizzled

STAGED_COLUMNS = 32  # float32 ones in each of `KeyTiles.slabs`
WHOLE_GROUP_BYTES = 8 * 2**20  # that a key's queries in a group of heads may take of L2


def bwd_dkdv(
    call: BackwardCall, out_dtype: DTypeLike, begun: dict[str, jax.Array], given: Given | None = None
) -> tuple[dict[str, jax.Array], int]:
    """Returns "key", "value" and "query" or "d_scores", perhaps padded; and the keys of a tile.

    What was added up is in float32. With a packing, `Packing.outputs` stand for a "key" and a "value" that
    were not, and are finished in place if another kernel has `begun` them. "query" is added to any `given`
    sums, and then stays in their layout.
    """
    inputs, strategy, dtype = call.inputs, call.options.backward, call.inputs.query.dtype
    group, summed = call.group if _takes_whole_groups(call) else 1, []
    if strategy == "atomic":  # which has no buffers for float32 results but those of the sums
        summed = ["query"] + ["key", "value"] * (group < call.group or out_dtype == jnp.float32)
    shared = functools.partial(_shared_memory, call, None if "key" in summed else out_dtype)
    is_plain = call.mods((ROWS, ROWS)).is_plain
    tiles = memory.first_that_fits(key_tiles(inputs, call.options, is_plain=is_plain), shared)
    tile, shapes = _tile(tiles), {name: getattr(inputs, name).shape for name in ("query", "key", "value")}

    stored = {}
    if "key" not in summed and call.packing is None:
        stored = {
            x: jax.ShapeDtypeStruct(memory.stored_shape(shapes[x], tiles.slabs), out_dtype)
            for x in ("key", "value")
        }
    elif "key" not in summed and call.packing is not None and not begun:
        stored = call.packing.outputs(inputs.query, out_dtype)
    if strategy == "workspace":
        stored["d_scores"] = jax.ShapeDtypeStruct(workspace_shape(inputs), dtype)
    # Or XLA would zero the sums of all of a model's layers at once.
    _, zeros = lax.optimization_barrier((call.delta, dict.fromkeys(summed, jnp.float32(0))))
    streamed = inputs.query.shape[1] * group * _bytes_a_query(call)
    together = max(tiles.l2_mib * 2**20 // streamed, 1)
    layouts = {name: atomic_sums.shape(shapes[name], staged=tiles.slabs > 0) for name in summed}
    sums = {name: jnp.full(layouts[name], zeros[name]) for name in summed}
    if given is not None and given.sums is not None:
        sums["query"] = given.sums.reshape(*given.sums.shape[:3], *layouts["query"][3:])
    refs = Global(
        call.arrays,
        call.centre,
        call.mods(tile, transposed=True),
        call.scheduler(tile, together, transposed=True, group=group),
        sums={name: jax.new_ref(x) for name, x in sums.items()},
        begun={name: jax.new_ref(x) for name, x in begun.items()},
    )
    dq_warpgroups = _dq_warpgroups(call)

    def attention_bwd_dkdv(refs: Global, *rest: Any) -> None:
        outputs = with_parts(dict(zip(stored, rest[:-1], strict=True)) | refs.begun, call.packing)
        _run(Kernel(refs, outputs, rest[-1], tiles, group, dq_warpgroups, given.first_row if given else 0))

    size = refs.scheduler.programs, CONSUMERS + dq_warpgroups + 1
    results = launching.launch(attention_bwd_dkdv, tuple(stored.values()), shared(tiles), *size)(refs)
    got = dict(zip(stored, results, strict=True))
    got |= {name: jax.freeze(x) for name, x in (refs.sums | refs.begun).items()}
    # Nor may the kernel write straight into a slice that is not zeroed.
    got = lax.optimization_barrier(got)
    in_rows = {name: atomic_sums.in_rows(got[name], shapes[name]) for name in summed}
    if given is not None:
        in_rows["query"] = got["query"].reshape(*got["query"].shape[:3], -1, atomic_sums.LINE)
    return got | in_rows, tile[0]


def _bytes_a_query(call: BackwardCall) -> int:
    """Of Q, dO and dQ."""
    return sum(call.dims) * call.inputs.query.dtype.itemsize + call.dims.key * 4


def _takes_whole_groups(call: BackwardCall) -> bool:
    if call.options.backward != "atomic" or call.dims.splits_keys:
        return True
    (batch, keys, kv_heads, _), window = call.inputs.key.shape, window_of(call.options)
    # Causal tiles differ in length, so two for each program even out.
    waves = 1.9 if call.options.right is not None and window is None else 4
    enough_tiles = batch * kv_heads * keys >= waves * CONSUMERS * ROWS * call.options.hardware.multiprocessors
    streamed = (window or call.inputs.query.shape[1]) * call.group * _bytes_a_query(call)
    return enough_tiles and (streamed <= WHOLE_GROUP_BYTES or call.masks.query_segments is not None)


def _dq_warpgroups(call: BackwardCall) -> int:
    return int(call.dims.is_narrow and call.options.backward == "atomic")


def _tile(tiles: KeyTiles) -> tuple[int, int]:
    return ROWS if tiles.split else CONSUMERS * ROWS, tiles.queries


def _shared_memory(call: BackwardCall, stored_dtype: DTypeLike | None, tiles: KeyTiles) -> Shared:
    """`stored_dtype` is that of dK and dV, or None if they are added up."""
    strategy, dtype = call.options.backward, call.inputs.query.dtype
    dq_warpgroups, (keys, queries) = _dq_warpgroups(call), _tile(tiles)
    key, value = call.buffers(tiles.key_stages, keys)
    of_mods = call.mods((keys, queries), transposed=True).buffers(tiles.stages)
    weights = plgpu.SMEM((1, queries // STRIP * ROWS, STRIP), jnp.float32)
    shared = Shared(
        key=Ring.of(key, readers=CONSUMERS + dq_warpgroups),
        value=Ring.of(value, readers=CONSUMERS),
        queries=Ring.of(*call.buffers(tiles.stages, queries), *of_mods, readers=CONSUMERS),
        tickets=tile_scheduler.tickets(call.masks, CONSUMERS + dq_warpgroups + 1),
        weights=Ring.of(weights, writers=1, readers=1) if tiles.split else None,
        workspace=swizzled((keys // ROWS, ROWS, queries), dtype) if strategy == "workspace" else None,
        d_key_value=atomic_sums.staging(CONSUMERS, tiles.slabs * STAGED_COLUMNS)
        if stored_dtype is None
        else memory.staging(CONSUMERS, tiles.slabs, max(call.dims), stored_dtype),
    )
    if strategy != "atomic":
        return shared
    owners = dq_warpgroups or CONSUMERS
    columns = call.dims.key // owners
    return shared._replace(
        d_scores=Ring.of(Matrices.of((2, keys, queries), dtype), writers=keys // ROWS, readers=owners),
        centred=Matrices.of((owners, keys, columns), dtype),
        d_query=atomic_sums.staging(owners, min(tiles.slabs * STAGED_COLUMNS, columns)),
        d_key_value=shared.d_key_value if dq_warpgroups else None,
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
        queries = arrays.of_queries(
            (tile.batch, block * tile.columns, step.head), tile.columns, tile.band.columns
        )
        of_mods = kernel.refs.mods.sources(tile.batch, step.head, tile.first_row, block)
        shared.queries.load(step.turn, *queries, *of_mods)

        @pl.when(index == 0)  # after the first queries, whose buffer comes free sooner
        def _() -> None:
            shared.value.load(tile.number, value)
            shared.key.load(tile.number, key)

    return done + steps.count


def _dq_warpgroup(kernel: Kernel, tile: Tile, done: Index) -> Index:
    steps = Steps(kernel, tile, done)
    kernel.centre_keys(tile, 0)
    kernel.shared.key.free(tile.number)
    pl.loop(np.int32(0), steps.count)(lambda index: kernel.add_to_d_query(tile, steps.at(index), 0))
    return done + steps.count
