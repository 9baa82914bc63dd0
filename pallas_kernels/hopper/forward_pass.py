"""The forward pass.

A tile is 64 queries for each computing warpgroup; a step is one block of keys, from the last one back.

    loader      Q, then K and V block by block, through rings
    computers   S = Q K', an online softmax, O += P V, and at a tile's end O and lse to global memory

A step starts its own S and the previous step's P V together, so its softmax runs while the tensor cores
still work. The computers also take turns to start products, which keeps their softmaxes apart.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import dropout, masking
from pallas_kernels.contract import Inputs, Masks, Options
from pallas_kernels.hopper import fragments, operands, pipeline, schedule
from pallas_kernels.hopper.fragments import LOG2E, ROWS, STRIP, along_rows
from pallas_kernels.hopper.operands import Packed
from pallas_kernels.hopper.pipeline import Ring, Turns, swizzled
from pallas_kernels.hopper.schedule import Schedule, Tile
from pallas_kernels.hopper.tiles import ForwardTiles, forward_tiles
from pallas_kernels.masking import Index
from pallas_kernels.mosaic import Ref
from pallas_kernels.varying import vary_like

NO_LOGIT = float(np.finfo(np.float32).min)  # finite, so that a row with nothing visible yet makes no NaN
REGISTERS = {2: (40, 232), 3: (32, 160)}  # computers: registers of a loading and of a computing thread


class Global(NamedTuple):
    query: Ref
    key: Ref
    value: Ref
    query_labels: Packed
    key_labels: Packed
    schedule: Schedule


class Shared(NamedTuple):
    query: Ring
    key: Ring
    value: Ring
    key_labels: Ring | None
    out: Ref
    turns: Turns


class Softmax(NamedTuple):
    weights: jax.Array  # of the latest block, which P V has yet to take in
    top: jax.Array  # each row's largest logit, in log2 units
    total: jax.Array  # [64, 8] partial sums of all weights: they cross lanes only at a tile's end


def forward(
    inputs: Inputs, masks: Masks, options: Options, out_dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    batch, queries, heads, dim = inputs.query.shape
    _, keys, kv_heads, _ = inputs.key.shape
    dtype, tiles = inputs.query.dtype, forward_tiles(dim, queries)
    rows = tiles.warpgroups * ROWS
    together = max(tiles.l2_mib * 2**20 // (2 * keys * dim * dtype.itemsize), 1) * (heads // kv_heads)
    query_labels, key_labels = operands.labels(masks, queries, keys)
    arrays = Global(
        operands.for_tma(inputs.query, masks.query_lengths),
        operands.for_tma(inputs.key, masks.key_lengths),
        operands.for_tma(inputs.value, masks.key_lengths),
        Packed.of(query_labels, rows),
        Packed.of(key_labels, tiles.keys),
        schedule.plan(masks, options, (batch, heads, queries, keys), (rows, tiles.keys), together),
    )
    ring = functools.partial(Ring.of, readers=tiles.warpgroups)
    labels = plgpu.SMEM((tiles.stages, len(key_labels), tiles.keys), jnp.uint32)
    shared = Shared(
        query=ring(swizzled((1 if tiles.query_in_registers else 2, rows, dim), dtype)),
        key=ring(swizzled((tiles.stages, tiles.keys, dim), dtype)),
        value=ring(swizzled((tiles.stages, tiles.keys, dim), dtype)),
        key_labels=ring(labels) if key_labels else None,
        out=swizzled((tiles.warpgroups, ROWS, dim), out_dtype),
        turns=Turns.of(tiles.warpgroups),
    )

    def attention_forward(refs: Global, out: Ref, lse: Ref, shared: Shared) -> None:
        _Kernel(refs, out, lse, shared, options, tiles, lax.axis_index("warpgroup")).run()

    out_type = (
        jax.ShapeDtypeStruct(arrays.query.shape, out_dtype),
        jax.ShapeDtypeStruct((batch, heads, pl.cdiv(queries, ROWS) * ROWS), jnp.float32),
    )
    programs = len(arrays.schedule.table)
    out, lse = pipeline.launch(attention_forward, out_type, shared, programs, tiles.warpgroups + 1)(arrays)
    return vary_like((out[:, :queries], lse[:, :, :queries]), (inputs, masks))


@dataclasses.dataclass
class _Kernel:
    refs: Global
    out: Ref
    lse: Ref
    shared: Shared
    options: Options
    tiles: ForwardTiles
    warpgroup: Index

    def run(self) -> None:
        loader_registers, computer_registers = REGISTERS[self.tiles.warpgroups]

        @pl.when(self.warpgroup == self.tiles.warpgroups)
        def _() -> None:
            plgpu.set_max_registers(loader_registers, action="decrease")
            self.refs.schedule.for_each_tile(self.load)

        @pl.when(self.warpgroup < self.tiles.warpgroups)
        def _() -> None:
            plgpu.set_max_registers(computer_registers, action="increase")
            self.shared.turns.open(self.warpgroup)
            self.refs.schedule.for_each_tile(lambda tile, done: _Computer(self, tile, done).run())
            plgpu.wait_smem_to_gmem(0)

    def load(self, tile: Tile, done: Index) -> Index:
        refs, shared = self.refs, self.shared
        kv_head = masking.divide(tile.head, refs.query.shape[2] // refs.key.shape[2])

        def keys(step: Index) -> Index:
            return pl.ds((tile.last_block - step) * self.tiles.keys, self.tiles.keys)

        def load_keys(step: Index) -> None:
            shared.key.load(done + step, refs.key.at[tile.batch, keys(step), kv_head])
            if shared.key_labels is not None:
                shared.key_labels.load(done + step, refs.key_labels.block(tile.batch, 0, keys(step)))

        def load_values(step: Index) -> None:
            shared.value.load(done + step, refs.value.at[tile.batch, keys(step), kv_head])

        rows = pl.ds(tile.first_row, self.tiles.warpgroups * ROWS)
        shared.query.load(tile.number, refs.query.at[tile.batch, rows, tile.head])
        load_keys(0)

        @pl.loop(np.int32(1), tile.block_count)
        def _(step: Index) -> None:  # in the order of use
            load_keys(step)
            load_values(step - 1)

        load_values(tile.block_count - 1)
        return done + tile.block_count


class _Computer:
    """One warpgroup's work on its 64 queries of a tile. `done` counts the steps of earlier tiles."""

    def __init__(self, kernel: _Kernel, tile: Tile, done: Index) -> None:
        self.kernel, self.shared, self.tile, self.done = kernel, kernel.shared, tile, done
        self.keys, self.dim = kernel.tiles.keys, kernel.out.shape[3]
        self.first_row = tile.first_row + kernel.warpgroup * ROWS
        self.blocks = tile.blocks_of(self.first_row, ROWS, self.keys)
        self.labels = kernel.refs.query_labels.load_rows(tile.batch, tile.head, self.first_row)
        [queries] = self.shared.query.wait(tile.number)
        mine = pl.ds(pl.multiple_of(kernel.warpgroup * ROWS, ROWS), ROWS)
        self.query = queries.at[mine]
        if kernel.tiles.query_in_registers:
            self.query = plgpu.load(queries.at[mine], layout=fragments.TILE)
            self.shared.query.free(tile.number, after_loads=True)

    def run(self) -> Index:
        out, softmax = pl.run_scoped(self.attend, plgpu.ACC((ROWS, self.dim), jnp.float32))
        pl.when(self.first_row < self.kernel.lse.shape[2])(lambda: self.store(out, softmax))
        return self.done + self.tile.block_count

    def attend(self, out_acc: Ref) -> tuple[jax.Array, Softmax]:
        values, dtype = self.shared.value, self.query.dtype

        def one_step(step: Index, before: Softmax) -> Softmax:
            softmax, decay = self.weigh(step, self.scores(step, (out_acc, before.weights)), before)
            out = out_acc[...]
            values.free(self.done + step - 1)
            out_acc[...] = out * along_rows(decay, self.dim)
            return softmax._replace(weights=softmax.weights.astype(dtype))

        softmax, _ = self.weigh(0, self.scores(0, None), None)
        softmax = softmax._replace(weights=softmax.weights.astype(dtype))
        softmax = lax.fori_loop(np.int32(1), self.tile.block_count, one_step, softmax)
        if not self.kernel.tiles.query_in_registers:
            self.shared.query.free(self.tile.number)
        last = self.done + self.tile.block_count - 1
        plgpu.wgmma(out_acc, softmax.weights, *values.wait(last))
        out = out_acc[...]
        values.free(last)
        return out, softmax

    def scores(self, step: Index, meanwhile: tuple[Ref, jax.Array] | None) -> jax.Array:
        """Q K'. The previous step's P V, from `meanwhile`, is still running when this returns."""
        shared, turn = self.shared, self.done + step

        def multiply(s_acc: Ref) -> jax.Array:
            plgpu.wgmma(s_acc, self.query, key.T)
            if meanwhile is not None:
                plgpu.wgmma(*meanwhile, *shared.value.wait(turn - 1))
            shared.turns.pass_on(self.kernel.warpgroup)
            return plgpu.wgmma_accumulator_load(s_acc, wait_n=0 if meanwhile is None else 1)

        # With no wait between its creation and its first product, an accumulator's zeroing is free.
        [key] = shared.key.wait(turn)
        shared.turns.wait(self.kernel.warpgroup)
        s = pl.run_scoped(multiply, plgpu.ACC((ROWS, self.keys), jnp.float32))
        shared.key.free(turn)
        return s

    def weigh(self, step: Index, s: jax.Array, before: Softmax | None) -> tuple[Softmax, jax.Array]:
        """The softmax after this block, and the factor by which the earlier weights decay."""
        options, ring, block = self.kernel.options, self.shared.key_labels, self.tile.last_block - step
        labels = {} if ring is None else self.kernel.refs.key_labels.named(*ring.wait(self.done + step))

        def pair(name: str) -> tuple[jax.Array, jax.Array]:
            return along_rows(self.labels[name], self.keys), fragments.load_per_column(labels[name])

        def update(s: jax.Array) -> tuple[Softmax, jax.Array]:
            softmax, decay = _online_softmax(s, options.scale * LOG2E, before)
            if "dropout" in labels:
                kept = dropout.keeps(*pair("dropout"), options.dropout_rate)
                softmax = softmax._replace(weights=jnp.where(kept, softmax.weights, 0.0))
            return softmax, decay

        def masked() -> jax.Array:
            corner, windowed = (self.first_row, block * self.keys), options.left is not None
            hidden = fragments.hide(s, self.tile.band, corner, -math.inf, before=windowed, after=True)
            return jnp.where(lax.eq(*pair("segment")), hidden, -math.inf) if "segment" in labels else hidden

        # With the softmax inside the branch, ptxas cannot move the wait for P V ahead of it.
        result = lax.cond(self.blocks.needs_mask(block), lambda: update(masked()), lambda: update(s))
        if ring is not None:
            ring.free(self.done + step, after_loads=True)
        return result

    def store(self, out: jax.Array, softmax: Softmax) -> None:
        kernel, tile, rows = self.kernel, self.tile, pl.ds(self.first_row, ROWS)
        total = softmax.total.sum(1)
        out *= along_rows(1 / jnp.where(total == 0, 1.0, total * (1 - kernel.options.dropout_rate)), self.dim)
        pipeline.store(out, self.shared.out.at[kernel.warpgroup], kernel.out.at[tile.batch, rows, tile.head])
        kernel.lse[tile.batch, tile.head, rows] = (softmax.top + jnp.log2(total)) * (1 / LOG2E)


def _online_softmax(s: jax.Array, scale: float, before: Softmax | None) -> tuple[Softmax, jax.Array]:
    top = jnp.maximum(s.max(1) * scale, NO_LOGIT if before is None else before.top)
    weights = jnp.exp2(s * scale - along_rows(top, s.shape[1]))
    total = functools.reduce(jnp.add, fragments.strips(weights))
    if before is None:
        return Softmax(weights, top, total), top * 0
    decay = jnp.exp2(before.top - top)
    return Softmax(weights, top, before.total * along_rows(decay, STRIP) + total), decay
