"""The backward pass, in one sweep of five products a step.

A tile is 128 keys as one query head sees them; a step is 64 queries. Scores are held transposed, keys by
queries, so that P and dS feed the next products from registers.

    loader       K and V, then Q, dO, lse and delta step by step, through rings
    2 owners     of 64 keys each: S = K Q', dP = V dO', dV += P dO, dK += dS Q, and dS into a ring
    dQ = dS' K   from that ring, added to a float32 array in global memory in an order that varies

At dim 64 a warpgroup of its own, the summer, forms dQ. At dim 128 no registers are left for one, so each
owner forms half of dQ, a step late. Either way the owners need not keep in step, and one's exponentials
overlap the other's products.

Grouped heads add their dK and dV up in global memory too. A tile for the whole group would save that, but
the group's Q, dO and dQ would not stay in L2, which costs more.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import dropout, masking, softmax
from pallas_kernels.contract import Inputs, Masks, Options
from pallas_kernels.hopper import fragments, operands, pipeline, schedule
from pallas_kernels.hopper.fragments import LOG2E, ROWS, along_rows, load_per_column
from pallas_kernels.hopper.operands import Packed
from pallas_kernels.hopper.pipeline import Ring, swizzled
from pallas_kernels.hopper.schedule import Schedule, Tile
from pallas_kernels.hopper.tiles import BackwardTiles, backward_tiles
from pallas_kernels.masking import Index
from pallas_kernels.mosaic import Ref
from pallas_kernels.varying import vary_like

OWNERS = 2
KEYS, QUERIES = OWNERS * ROWS, ROWS
GRADIENTS = ("query", "key", "value")
SQUARE = plgpu.ACC((ROWS, ROWS), jnp.float32)


class Global(NamedTuple):
    query: Ref
    key: Ref
    value: Ref
    d_out: Ref
    per_query: Packed  # lse in log2 units, delta and the labels
    per_key: Packed
    schedule: Schedule
    sums: dict[str, Ref]  # the gradients that tiles add up in float32, by the name of their input


class Shared(NamedTuple):
    key: Ring
    value: Ring
    queries: Ring  # Q, dO and the numbers per query
    d_scores: Ring
    d_query: Ref
    d_key_value: Ref


class Step(NamedTuple):
    turn: Index  # counted from the kernel's start
    block: Index

    @classmethod
    def of(cls, tile: Tile, done: Index, index: Index) -> "Step":
        return cls(done + index, tile.last_block - tile.block_count + 1 + index)

    @property
    def rows(self) -> Index:
        return pl.ds(self.block * QUERIES, QUERIES)


def backward(
    inputs: Inputs,
    masks: Masks,
    options: Options,
    out: jax.Array,
    lse: jax.Array,
    d_out: jax.Array,
    d_lse: jax.Array,
    out_dtype: DTypeLike,
) -> Inputs:
    batch, queries, heads, dim = inputs.query.shape
    _, keys, kv_heads, _ = inputs.key.shape
    dtype, tiles = inputs.query.dtype, backward_tiles(dim)
    together = max(tiles.l2_mib * 2**20 // (queries * dim * (2 * dtype.itemsize + 4)), 1)
    summed = GRADIENTS if heads > kv_heads or jnp.dtype(out_dtype) != dtype else ("query",)
    padded = {
        "query": operands.for_tma(inputs.query, masks.query_lengths),
        "key": operands.for_tma(inputs.key, masks.key_lengths),
        "value": operands.for_tma(inputs.value, masks.key_lengths),
        "d_out": operands.for_tma(d_out, masks.query_lengths),
    }
    # Without the barrier XLA fuses delta into the packing below, at a fifth of the speed; zeroes the sums
    # of all of a model's layers at once; and fuses slices into the call, where dK and dV then share a buffer.
    padded, (lse, delta), zeros = lax.optimization_barrier(
        (padded, softmax.backward_rows(out, lse, d_out, d_lse), dict.fromkeys(summed, jnp.float32(0)))
    )
    query_labels, key_labels = operands.labels(masks, queries, keys)
    # An lse of +inf gives the queries past the end a weight of 0 without a mask.
    per_query = {"lse": operands.pad(lse * LOG2E, 2, QUERIES, jnp.inf), "delta": delta, **query_labels}
    arrays = Global(
        **padded,
        per_query=Packed.of(per_query, QUERIES),
        per_key=Packed.of(key_labels, KEYS),
        schedule=schedule.plan(
            masks, options, (batch, heads, queries, keys), (KEYS, QUERIES), together, keys_as_rows=True
        ),
        sums={name: jax.new_ref(jnp.full(padded[name].shape, zeros[name])) for name in summed},
    )
    stored = {
        name: jax.ShapeDtypeStruct(padded[name].shape, dtype) for name in GRADIENTS if name not in summed
    }

    def attention_backward(refs: Global, *rest: Any) -> None:
        outputs = dict(zip(stored, rest[:-1], strict=True))
        _Kernel(refs, outputs, rest[-1], options, lax.axis_index("warpgroup")).run()

    shared = _shared_memory(tiles, dim, dtype, len(per_query), sums_keys="key" in summed)
    size = len(arrays.schedule.table), OWNERS + _summers(dim) + 1
    results = pipeline.launch(attention_backward, tuple(stored.values()), shared, *size)(arrays)
    got = dict(zip(stored, results, strict=True)) | {name: jax.freeze(x) for name, x in arrays.sums.items()}
    got = lax.optimization_barrier(got)  # nor may the kernel write straight into a slice that is not zeroed
    gradients = got["query"][:, :queries] * options.scale, got["key"][:, :keys], got["value"][:, :keys]
    return vary_like(Inputs(*(x.astype(out_dtype) for x in gradients)), (inputs, masks, d_out))


def _summers(dim: int) -> int:
    return int(dim == ROWS)


def _shared_memory(
    tiles: BackwardTiles, dim: int, dtype: DTypeLike, numbers: int, *, sums_keys: bool
) -> Shared:
    keys = swizzled((tiles.key_stages, KEYS, dim), dtype)
    queries = swizzled((tiles.stages, QUERIES, dim), dtype)
    per_query = plgpu.SMEM((tiles.stages, numbers, QUERIES), jnp.uint32)
    return Shared(
        key=Ring.of(keys, readers=OWNERS + _summers(dim)),
        value=Ring.of(keys, readers=OWNERS),
        queries=Ring.of(queries, queries, per_query, readers=OWNERS),
        d_scores=Ring.of(
            swizzled((2, KEYS, QUERIES), dtype), writers=OWNERS, readers=_summers(dim) or OWNERS
        ),
        d_query=swizzled((dim // ROWS, QUERIES, ROWS), jnp.float32),
        d_key_value=swizzled((OWNERS, ROWS, ROWS if sums_keys else dim), jnp.float32 if sums_keys else dtype),
    )


@dataclasses.dataclass
class _Kernel:
    refs: Global
    outputs: dict[str, Ref]  # the gradients that one tile writes whole
    shared: Shared
    options: Options
    warpgroup: Index

    @property
    def summers(self) -> int:
        return _summers(self.refs.key.shape[3])

    def run(self) -> None:
        for_each_tile = self.refs.schedule.for_each_tile

        @pl.when(self.warpgroup == OWNERS + self.summers)
        def _loader() -> None:
            plgpu.set_max_registers(24, action="decrease")
            for_each_tile(self.load)

        if self.summers:

            @pl.when(self.warpgroup == OWNERS)
            def _summer() -> None:
                plgpu.set_max_registers(88, action="decrease")
                for_each_tile(self.sum_queries)
                plgpu.wait_smem_to_gmem(0)

        @pl.when(self.warpgroup < OWNERS)
        def _owners() -> None:
            plgpu.set_max_registers(200 if self.summers else 240, action="increase")
            for_each_tile(lambda tile, done: _Owner(self, tile, done).run())
            plgpu.wait_smem_to_gmem(0)

    def kv_head(self, tile: Tile) -> Index:
        return masking.divide(tile.head, self.refs.query.shape[2] // self.refs.key.shape[2])

    def load(self, tile: Tile, done: Index) -> Index:
        refs, shared, keys = self.refs, self.shared, pl.ds(tile.first_row, KEYS)
        key, value = (x.at[tile.batch, keys, self.kv_head(tile)] for x in (refs.key, refs.value))
        plgpu.async_prefetch(key)
        plgpu.async_prefetch(value)

        @pl.loop(np.int32(0), tile.block_count)
        def _(index: Index) -> None:
            step = Step.of(tile, done, index)
            query, d_out = (x.at[tile.batch, step.rows, tile.head] for x in (refs.query, refs.d_out))
            shared.queries.load(
                step.turn, query, d_out, refs.per_query.block(tile.batch, tile.head, step.rows)
            )

            @pl.when(index == 0)  # after the first queries, whose buffer comes free sooner
            def _() -> None:
                shared.value.load(tile.number, value)
                shared.key.load(tile.number, key)

        return done + tile.block_count

    def sum_queries(self, tile: Tile, done: Index) -> Index:
        self.shared.key.wait(tile.number)
        pl.loop(np.int32(0), tile.block_count)(lambda i: self.add_to_d_query(tile, Step.of(tile, done, i)))
        self.shared.key.free(tile.number)
        return done + tile.block_count

    def add_to_d_query(self, tile: Tile, step: Step, meanwhile: Callable[[], None] | None = None) -> None:
        """Adds this warpgroup's columns of dS' K. `meanwhile` starts two more products, which run on."""
        shared, part = self.shared, 0 if self.summers else self.warpgroup
        columns = slice(None) if self.summers else pl.ds(pl.multiple_of(self.warpgroup * ROWS, ROWS), ROWS)

        def multiply(dq_acc: Ref) -> jax.Array:
            plgpu.wgmma(dq_acc, d_scores.T, shared.key.at(tile.number)[0].at[:, columns])
            if meanwhile is not None:
                meanwhile()
            return plgpu.wgmma_accumulator_load(dq_acc, wait_n=0 if meanwhile is None else 2)

        [d_scores] = shared.d_scores.wait(step.turn)
        dq = pl.run_scoped(multiply, SQUARE)
        shared.d_scores.free(step.turn)
        target = self.refs.sums["query"].at[tile.batch, step.rows, tile.head, columns]
        pipeline.store(dq, shared.d_query.at[part], target, add=True)


class _Owner:
    """One warpgroup's work on its 64 keys of a tile. `done` counts the steps of earlier tiles."""

    def __init__(self, kernel: _Kernel, tile: Tile, done: Index) -> None:
        self.kernel, self.shared, self.tile, self.done = kernel, kernel.shared, tile, done
        self.step = functools.partial(Step.of, tile, done)
        self.steps = tile.block_count
        self.mine = pl.ds(pl.multiple_of(kernel.warpgroup * ROWS, ROWS), ROWS)
        self.first_key = tile.first_row + kernel.warpgroup * ROWS
        self.blocks = tile.blocks_of(self.first_key, ROWS, QUERIES)
        self.labels = kernel.refs.per_key.load_rows(tile.batch, 0, self.first_key)
        key_value = [ring.wait(tile.number)[0].at[self.mine] for ring in (self.shared.key, self.shared.value)]
        # With a summer there are registers to spare, and the products then read less shared memory.
        self.in_registers = [plgpu.load(x, layout=fragments.TILE) for x in key_value if kernel.summers]

    def run(self) -> Index:
        options, dim = self.kernel.options, self.kernel.refs.key.shape[3]
        dk, dv = pl.run_scoped(self.sweep, *[plgpu.ACC((ROWS, dim), jnp.float32)] * 2)
        self.shared.key.free(self.tile.number)
        self.store("value", dv * (1 / (1 - options.dropout_rate)))
        self.store("key", dk * options.scale)
        return self.done + self.steps

    def store(self, name: str, gradient: jax.Array) -> None:
        kernel, staging = self.kernel, self.shared.d_key_value.at[self.kernel.warpgroup]
        keys = self.tile.batch, pl.ds(self.first_key, ROWS), kernel.kv_head(self.tile)
        if name in kernel.outputs:
            pipeline.store(gradient, staging, kernel.outputs[name].at[keys])
            return
        for first in range(0, gradient.shape[1], ROWS):
            target = kernel.refs.sums[name].at[*keys, pl.ds(first, ROWS)]
            pipeline.store(gradient[:, first : first + ROWS], staging, target, add=True)

    def sweep(self, dk_acc: Ref, dv_acc: Ref) -> tuple[jax.Array, jax.Array]:
        kernel, one_step = self.kernel, functools.partial(self.one_step, dk_acc, dv_acc)
        if kernel.summers:
            pl.loop(np.int32(0), self.steps)(lambda index: one_step(self.step(index), None))
            self.shared.value.free(self.tile.number)
        else:
            one_step(self.step(0), None)
            pl.loop(np.int32(1), self.steps)(lambda index: one_step(self.step(index), self.step(index - 1)))
            self.shared.value.free(self.tile.number)
            kernel.add_to_d_query(self.tile, self.step(self.steps - 1))
        return dk_acc[...], dv_acc[...]

    def one_step(self, dk_acc: Ref, dv_acc: Ref, step: Step, owes_d_query: Step | None) -> None:
        shared = self.shared
        query, d_out, numbers = shared.queries.wait(step.turn)
        p, ds = pl.run_scoped(functools.partial(self.scores, step, query, d_out, numbers), SQUARE, SQUARE)

        def accumulate() -> None:
            plgpu.wgmma(dv_acc, p, d_out)
            plgpu.wgmma(dk_acc, ds, query)
            shared.d_scores.claim(step.turn)[0][self.mine] = ds
            plgpu.commit_smem()  # which also fences this step's loads of K, V and the numbers
            shared.d_scores.publish(step.turn)

        if owes_d_query is None:
            accumulate()
        else:
            self.kernel.add_to_d_query(self.tile, owes_d_query, accumulate)
        plgpu.wgmma_wait(0)
        shared.queries.free(step.turn)

    def scores(
        self, step: Step, query: Ref, d_out: Ref, packed: Ref, s_acc: Ref, dp_acc: Ref
    ) -> tuple[jax.Array, jax.Array]:
        """P, less what dropout takes, and dS."""
        options, numbers = self.kernel.options, self.kernel.refs.per_query.named(packed)
        rings = self.shared.key, self.shared.value
        key, value = self.in_registers or [ring.at(self.tile.number)[0].at[self.mine] for ring in rings]
        plgpu.wgmma(s_acc, key, query.T)
        plgpu.wgmma(dp_acc, value, d_out.T)
        s = plgpu.wgmma_accumulator_load(s_acc, wait_n=1)

        def per_query(name: str) -> jax.Array:
            return lax.bitcast_convert_type(load_per_column(numbers[name]), jnp.float32)

        def pair(name: str) -> tuple[jax.Array, jax.Array]:
            return load_per_column(numbers[name]), along_rows(self.labels[name], QUERIES)

        def weights() -> jax.Array:
            return jnp.exp2(s * (options.scale * LOG2E) - per_query("lse"))

        def masked_weights() -> jax.Array:
            corner, windowed = (self.first_key, step.block * QUERIES), options.left is not None
            p = fragments.hide(weights(), self.tile.band, corner, 0.0, before=True, after=windowed)
            return jnp.where(lax.eq(*pair("segment")), p, 0.0) if "segment" in numbers else p

        # With the exponentials inside the branch, ptxas cannot move the wait for dP ahead of them.
        p = lax.cond(self.blocks.needs_mask(step.block), masked_weights, weights)
        kept_p, dp = p, dp_acc[...]
        if "dropout" in numbers:
            kept = dropout.keeps(*pair("dropout"), options.dropout_rate)
            kept_p, dp = jnp.where(kept, p, 0.0), jnp.where(kept, dp * (1 / (1 - options.dropout_rate)), 0.0)
        return kept_p.astype(query.dtype), (p * (dp - per_query("delta"))).astype(query.dtype)
