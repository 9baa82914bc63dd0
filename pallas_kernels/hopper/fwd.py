"""The forward pass, as in FlashAttention-3: warp-specialised, with ping-pong between the consumers.

A tile is 64 queries for each consumer warpgroup; a step is one block of keys, from the last one back.

    producer    loads Q, then K, V and the score mods' operands block by block, through ring buffers
    consumers   S = Q K', an online softmax, O += P V, and at a tile's end O and lse to global memory

A step starts its own S and the previous step's P V together, so its softmax runs while the tensor cores
still work. The consumers also take turns to start products, which keeps their softmaxes apart.
On long rows O is rescaled lazily, as in FlashAttention-4: only in steps in which a warp's maxima move.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common.contract import Inputs, Masks, Options, Outputs
from pallas_kernels.common.masking import Index
from pallas_kernels.common.varying import vary_like
from pallas_kernels.hopper import memory, pipeline, tile_scheduler, wgmma
from pallas_kernels.hopper.memory import Matrices, Rows
from pallas_kernels.hopper.pages import PagedMatrices, Pages
from pallas_kernels.hopper.pipeline import PingPong, Ring
from pallas_kernels.hopper.scores import StagedMods
from pallas_kernels.hopper.tile_scheduler import Tile, TileScheduler, Visit
from pallas_kernels.hopper.tiles import Dims, ForwardTiles, forward_tiles, keys_a_query
from pallas_kernels.mosaic import fragments, launching, operands
from pallas_kernels.mosaic.fragments import ROWS, along_rows
from pallas_kernels.mosaic.online_softmax import OnlineSoftmax
from pallas_kernels.mosaic.refs import Ref

REGISTERS = {2: (240, 24), 3: (160, 32)}  # consumers: registers of a consumer's and of a producer's thread
LAZY_KEYS = 2048  # of a query, from which its maximum seldom grows


class Global(NamedTuple):
    query: Ref
    key: Ref
    value: Ref
    mods: StagedMods
    scheduler: TileScheduler
    pages: Pages | None


class Shared(NamedTuple):
    query: Ring
    key: Ring
    value: Ring
    mods: Ring | None
    out: Ref
    tickets: Ring | None
    ping_pong: PingPong


def forward(
    inputs: Inputs,
    masks: Masks,
    options: Options,
    out_dtype: DTypeLike,
    with_remainder: bool,
    pages: Pages | None = None,
) -> Outputs:
    given, inputs = inputs, inputs if pages is None else pages.shapes(inputs)
    queries, dims, dtype = inputs.query.shape[1], Dims.of(inputs), inputs.query.dtype

    def mods(tiles: ForwardTiles) -> StagedMods:
        return StagedMods.of(inputs, masks, options, (tiles.rows, tiles.keys))

    def blocks(tiles: ForwardTiles, dim: int) -> Matrices:
        x = Matrices.of((tiles.stages, tiles.keys, dim), dtype)
        return x if pages is None else PagedMatrices(x.buffer, x.shape)

    def shared(tiles: ForwardTiles) -> Shared:
        rows, ring = tiles.rows, functools.partial(Ring.of, readers=tiles.warpgroups)
        of_mods = mods(tiles).buffers(tiles.mod_stages)
        return Shared(
            query=ring(Matrices.of((tiles.query_stages, rows, dims.key), dtype)),
            key=ring(blocks(tiles, dims.key)),
            value=ring(blocks(tiles, dims.value)),
            mods=ring(*of_mods) if of_mods else None,
            out=memory.staging(tiles.warpgroups, tiles.slabs, dims.value * (1 + with_remainder), out_dtype),
            tickets=tile_scheduler.tickets(masks, tiles.warpgroups + 1),
            ping_pong=PingPong.of(tiles.warpgroups),
        )

    is_plain = StagedMods.of(inputs, masks, options, (ROWS, ROWS)).is_plain
    tiles = memory.first_that_fits(forward_tiles(inputs, options, is_plain=is_plain), shared)
    together = tile_scheduler.heads_in_l2(inputs, tiles.l2_mib, sum(dims))
    tile, read = (tiles.rows, tiles.keys), (given, masks, pages)
    scheduler = tile_scheduler.plan(inputs, masks, options, tile, together, operands=read, spare_rows=True)
    if pages is not None:  # a row is one tile for each head, and the queue keeps their order
        scheduler = dataclasses.replace(scheduler, wanted=pages.used * inputs.query.shape[2])
    arrays = Global(*given[:3], mods(tiles), scheduler, pages)
    is_lazy = keys_a_query(inputs, options) >= LAZY_KEYS

    def attention_forward(refs: Global, *rest: Ref) -> None:
        _Kernel(refs, jax.tree.unflatten(tree, rest[:-1]), rest[-1], tiles, is_lazy).run()

    types, tree = jax.tree.flatten(operands.output_types(inputs, options, ROWS, out_dtype, with_remainder))
    size = arrays.scheduler.programs, tiles.warpgroups + 1
    results = launching.launch(attention_forward, tuple(types), shared(tiles), *size)(arrays)
    return vary_like(operands.cut_to(jax.tree.unflatten(tree, results), queries), read)


@dataclasses.dataclass
class _Kernel:
    refs: Global
    outputs: Any  # `Outputs` of refs
    shared: Shared
    tiles: ForwardTiles
    is_lazy: bool

    def run(self) -> None:
        for_each_tile = functools.partial(self.refs.scheduler.for_each_tile, tickets=self.shared.tickets)

        def compute() -> None:
            self.shared.ping_pong.open(lax.axis_index("warpgroup"))
            for_each_tile(lambda tile, done: _Consumer(self, tile, done).run())

        consumer, producer = REGISTERS[self.tiles.warpgroups]
        pipeline.specialise(
            (self.tiles.warpgroups, consumer, compute),
            (1, producer, lambda: for_each_tile(self.load, draws=True)),
        )

    def load(self, tile: Tile, done: Index) -> Index:
        refs, shared = self.refs, self.shared
        kv_head = operands.kv_head(tile.head, refs.query, refs.key)

        def block(step: Index) -> Index:
            return tile.block(tile.block_count - 1 - step)

        def rows(array: Ref, step: Index, length: Index = 0) -> Rows:
            first = block(step) * tile.columns
            if refs.pages is not None:
                return refs.pages.block(array, tile, first, kv_head, length)
            return Rows.of(array, (tile.batch, first, kv_head), tile.columns, length)

        def load_key(step: Index) -> None:  # the mask stops a NaN of a query or key past its length
            shared.key.load(done + step, rows(refs.key, step))

        def load_value(step: Index) -> None:
            shared.value.load(done + step, rows(refs.value, step, tile.band.columns))

        def load_mods(step: Index) -> None:
            if shared.mods is not None:
                shared.mods.load(
                    done + step, *refs.mods.sources(tile.batch, tile.head, tile.first_row, block(step))
                )

        def load_query() -> None:
            at = tile.batch, tile.first_row, tile.head
            if refs.pages is not None:
                at = 0, refs.pages.first_tokens[tile.batch], tile.head
            shared.query.load(tile.number, Rows.of(refs.query, at, self.tiles.rows))

        # In the order in which the buffers come free.
        first_loads = [load_query, lambda: load_key(0)]
        for start in first_loads if self.tiles.query_stages > 1 else reversed(first_loads):
            start()
        load_mods(0)

        @pl.loop(np.int32(1), tile.block_count)
        def _(step: Index) -> None:  # in the order of use
            load_key(step)
            load_value(step - 1)
            load_mods(step)

        load_value(tile.block_count - 1)
        return done + tile.block_count


class _Consumer:
    """One warpgroup's work on its 64 queries of a tile. `done` counts the steps of earlier tiles."""

    def __init__(self, kernel: _Kernel, tile: Tile, done: Index) -> None:
        self.kernel, self.shared, self.mods = kernel, kernel.shared, kernel.refs.mods
        self.tile, self.done, self.warpgroup = tile, done, lax.axis_index("warpgroup")
        split, dim = kernel.tiles.split, kernel.shared.value.buffers[0].shape[2]
        self.part: Index = 0 if split else self.warpgroup
        self.dim = dim // 2 if split else dim
        self.first_slab = self.warpgroup * (self.dim // wgmma.SLAB) if split else 0
        self.first_row, self.visit = tile.first_row + self.part * ROWS, tile.visitor(self.part)
        self.labels = self.mods.per_row.load_rows(tile.batch, tile.head, self.first_row)
        self.shared.query.wait(tile.number)

    def run(self) -> Index:
        out, softmax = pl.run_scoped(self.attend, plgpu.ACC((ROWS, self.dim), jnp.float32))
        pl.when(self.first_row < self.kernel.outputs.lse.shape[2])(lambda: self.store(out, softmax))
        return self.done + self.tile.block_count

    def attend(self, out_acc: Ref) -> tuple[jax.Array, OnlineSoftmax]:
        values, dtype, steps = self.shared.value, self.kernel.refs.query.dtype, self.tile.block_count

        def one_step(step: Index, state: tuple[jax.Array, OnlineSoftmax]) -> tuple[jax.Array, OnlineSoftmax]:
            (earlier_weights, softmax), visit = state, self.visit(steps - 1 - step)
            s = self.scores(step, (out_acc, earlier_weights))
            weights, softmax, rescale = self.softmax_step(step, visit, s, softmax)
            out = out_acc[...]
            values.free(self.done + step - 1)
            rescaled = functools.partial(jnp.multiply, out, along_rows(rescale, self.dim))
            is_lazy = self.kernel.is_lazy
            out_acc[...] = (
                lax.cond(fragments.any_in_warp(rescale != 1), rescaled, lambda: out)
                if is_lazy
                else rescaled()
            )
            return weights.astype(dtype), softmax

        weights, softmax, _ = self.softmax_step(
            0, self.visit(steps - 1), self.scores(0, None), OnlineSoftmax()
        )
        weights, softmax = lax.fori_loop(np.int32(1), steps, one_step, (weights.astype(dtype), softmax))
        self.shared.query.free(self.tile.number)
        last = self.done + steps - 1
        wgmma.multiply(out_acc, weights, self.value(last))
        out = out_acc[...]
        values.free(last)
        return out, softmax

    def value(self, turn: Index) -> wgmma.Matrix:
        return self.shared.value.wait(turn)[0].columns(self.first_slab, self.dim)

    def scores(self, step: Index, meanwhile: tuple[Ref, jax.Array] | None) -> jax.Array:
        """Q K'. The previous step's P V, from `meanwhile`, is still running when this returns."""
        shared, turn = self.shared, self.done + step

        def multiply(*parts: Ref) -> jax.Array:
            query = shared.query.at(self.tile.number)[0].rows(self.part * ROWS)
            depth = query.shape[1] // len(parts)
            for first, part in zip(range(0, query.shape[1], depth), parts, strict=True):
                left, right = (x.columns(first // wgmma.SLAB, depth) for x in (query, key))
                wgmma.multiply(part, left, right.T)
            if meanwhile is not None:
                wgmma.multiply(*meanwhile, self.value(turn - 1))
            shared.ping_pong.pass_on(self.warpgroup)
            wait_n = 0 if meanwhile is None else 1
            return functools.reduce(jnp.add, [plgpu.wgmma_accumulator_load(x, wait_n=wait_n) for x in parts])

        # With no wait between its creation and its first product, an accumulator's zeroing is free.
        [key] = shared.key.wait(turn)
        shared.ping_pong.wait(self.warpgroup)
        # The tensor cores truncate as they add, which would show in a wide head's lse. So it sums in halves.
        halves = 2 if key.shape[1] > 256 else 1
        s = pl.run_scoped(multiply, *[plgpu.ACC((ROWS, self.tile.columns), jnp.float32)] * halves)
        shared.key.free(turn)
        return s

    def softmax_step(
        self, step: Index, visit: Visit, s: jax.Array, before: OnlineSoftmax
    ) -> tuple[jax.Array, OnlineSoftmax, jax.Array]:
        ring = self.shared.mods
        buffers = [] if ring is None else ring.wait(self.done + step)
        block = self.mods.score_tile(
            buffers,
            self.part,
            self.labels,
            self.tile.band,
            (self.tile.batch, self.tile.head),
            self.first_row,
            visit,
        )
        s, _ = block.logits(s)

        def update(s: jax.Array) -> tuple[jax.Array, OnlineSoftmax, jax.Array]:
            softmax, weights, rescale = before.update(s, self.mods.log2_scale, lazy=self.kernel.is_lazy)
            return block.drop(weights)[0], softmax, rescale

        # With the softmax inside the branch, ptxas cannot move the wait for P V ahead of it.
        result = lax.cond(visit.needs_mask, lambda: update(block.hide(s)), lambda: update(s))
        if ring is not None:
            ring.free(self.done + step, after_loads=True)
        return result

    def store(self, out: jax.Array, softmax: OnlineSoftmax) -> None:
        outputs, tile = self.kernel.outputs, self.tile
        factor, lse = softmax.finish(self.mods.log2_scale, self.mods.options.dropout_rate)
        tiles = operands.out_tiles(outputs, out * along_rows(factor, self.dim))
        at = tile.batch, self.first_row, tile.head
        memory.store(tiles, self.shared.out, self.warpgroup, at, first_column=self.first_slab * wgmma.SLAB)

        @pl.when(self.warpgroup == 0 if self.kernel.tiles.split else True)
        def _() -> None:
            for ref, x in zip((outputs.lse, outputs.lse_remainder), lse, strict=False):
                if ref is not None:
                    ref[tile.batch, tile.head, pl.ds(self.first_row, ROWS)] = x
