"""The consumer warpgroups of `bwd_dkdv`, which hold dK and dV in registers.

Up to dim 128 each of the two owns 64 keys, and both gradients of those. Beyond it one gradient fills a
warpgroup's registers, so the tile is split: one consumer forms S, P and dV, and hands P to the other, which
forms dP, dS and dK. Without a dQ warpgroup, each also forms half of dQ's columns, a step late.
The consumers need not keep in step, so one's exponentials overlap the other's products.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import masking
from pallas_kernels.common.contract import Options
from pallas_kernels.common.masking import Index
from pallas_kernels.hopper import atomic_sums, memory, wgmma
from pallas_kernels.hopper.bwd_operands import Arrays
from pallas_kernels.hopper.pipeline import Ring
from pallas_kernels.hopper.scores import StagedMods, masked_weights
from pallas_kernels.hopper.tile_scheduler import Tile, TileScheduler
from pallas_kernels.hopper.tiles import Dims, KeyTiles
from pallas_kernels.hopper.wgmma import SLAB, fresh_copy, opaque
from pallas_kernels.mosaic import fragments, operands
from pallas_kernels.mosaic.fragments import ROWS, TILE
from pallas_kernels.mosaic.refs import Ref
from pallas_kernels.mosaic.scores import ScoreTile

CONSUMERS = 2
NARROW_WINDOW = 4096  # queries that see a key, times heads of a group: up to here they stay in L2


class Global(NamedTuple):
    arrays: Arrays
    centre: Ref
    mods: StagedMods
    scheduler: TileScheduler
    sums: dict[str, Ref]  # the gradients that tiles add up in float32, by the name of their input
    begun: dict[str, Ref]  # the outputs that another kernel has written a part of


class Shared(NamedTuple):
    key: Ring
    value: Ring
    queries: Ring  # Q, dO and the mods' operands
    tickets: Ring | None
    weights: Ring | None  # from one consumer of a split tile to the other
    workspace: Ref | None  # dS on its way to global memory
    d_key_value: Ref | None
    d_scores: Ring | None = None  # on their way to dQ
    centred: Any = None  # K less its centre: for each warpgroup that forms dQ, the columns that it owns
    d_query: Ref | None = None

    def staging(self, *, summed: bool) -> Ref | None:
        """For dK and dV. Consumers that form dQ have no room for more buffers, and use those of dQ again."""
        if self.d_key_value is not None or self.centred is None:
            return self.d_key_value
        return self.d_query if summed else self.centred.buffer


class Step(NamedTuple):
    turn: Index  # counted from the kernel's start
    visit: Index
    head: Index


@dataclasses.dataclass
class Kernel:
    refs: Global
    outputs: dict[str, Ref]  # what one tile writes whole
    shared: Shared
    tiles: KeyTiles
    group: int  # query heads of a tile
    dq_warpgroups: int
    first_query: int  # in the sums of dQ

    def centre_keys(self, tile: Tile, owner: Index) -> None:
        """Prepares this warpgroup's columns of K for `add_to_d_query`."""
        owners, keys, columns = self.shared.centred.shape
        of_head = self.refs.centre.at[tile.batch, tile.head * self.group]
        centre = fragments.load_centre(of_head.at[pl.ds(owner * columns, columns)])  # while K arrives
        [key] = self.shared.key.wait(tile.number)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # dK and dV may have left through these buffers

        def subtract(first_column: int) -> None:
            for row, column in itertools.product(range(0, keys, ROWS), range(0, columns, SLAB)):
                piece = key.rows(row).load(first_column + column, min(columns - column, SLAB))
                moved = piece.astype(jnp.float32) - centre[:, column : column + SLAB]
                target = self.shared.centred.at(opaque(owner, tile.number)).rows(row).slab(column // SLAB)
                target[...] = memory.as_slab(moved, piece.dtype)

        for index in range(owners):
            pl.when(owner == index)(functools.partial(subtract, index * columns))
        plgpu.commit_smem()

    def add_to_d_query(
        self, tile: Tile, step: Step, owner: Index, meanwhile: Callable[[], None] | None = None
    ) -> None:
        """Adds this warpgroup's columns of dS' K. `meanwhile` starts two more products, which run on."""
        shared, ring, columns = self.shared, self.shared.d_scores, self.shared.centred.shape[2]
        assert ring is not None

        def multiply(slab: int, dq_acc: Ref) -> jax.Array:
            centred = shared.centred.at(opaque(owner, step.turn))
            wgmma.multiply(dq_acc, d_scores.T, centred.columns(slab, dq_acc.shape[1]))
            if meanwhile is not None:
                meanwhile()
            return plgpu.wgmma_accumulator_load(dq_acc, wait_n=0 if meanwhile is None else 2)

        at = tile.batch, self.first_query + tile.block(step.visit) * tile.columns, step.head
        [d_scores] = ring.wait(step.turn)
        for first in range(0, columns, SLAB):
            accumulator = plgpu.ACC((ROWS, min(columns - first, SLAB)), jnp.float32)
            dq = pl.run_scoped(functools.partial(multiply, first // SLAB), accumulator)
            if first + SLAB >= columns:
                ring.free(step.turn)
            atomic_sums.add(dq, self.refs.sums["query"], shared.d_query, owner, at, owner * columns + first)


class Steps:
    """The steps of a tile. `done` counts those of earlier tiles."""

    def __init__(self, kernel: Kernel, tile: Tile, done: Index) -> None:
        self.tile, self.done, self.group = tile, done, kernel.group
        self.count = tile.block_count * kernel.group
        self.kv_head = operands.kv_head(tile.head * kernel.group, *kernel.refs.arrays[:2])
        self.window = None if tile.visits is not None else window_of(kernel.refs.mods.options)

    def at(self, index: Index) -> Step:
        """In an order in which the tiles that run together read the same queries at about the same time."""
        blocks, index = self.tile.block_count, jnp.int32(index)
        if self.group == 1 or (self.window is not None and self.window * self.group <= NARROW_WINDOW):
            visit = masking.divide(index, self.group)
            member = index - visit * self.group
        else:
            member = lax.div(index, blocks)
            visit = index - member * blocks
        if self.window is not None:  # tiles are equally long, so each takes block b at time b modulo that
            visit = lax.rem(visit + blocks - lax.rem(self.tile.first_block, blocks), blocks)
        return Step(self.done + index, visit, self.tile.head * self.group + member)


def window_of(options: Options) -> int | None:
    return None if options.left is None or options.right is None else options.left + options.right + 1


class Consumer:
    """One warpgroup's work on 64 keys of a tile, for the `gradients` that it owns."""

    def __init__(self, kernel: Kernel, steps: Steps, gradients: Sequence[str]) -> None:
        self.kernel, self.shared, self.mods = kernel, kernel.shared, kernel.refs.mods
        self.steps, self.tile, self.gradients = steps, steps.tile, gradients
        self.warpgroup = lax.axis_index("warpgroup")
        self.dims = Dims(*(x.buffers[0].shape[2] for x in (self.shared.key, self.shared.value)))
        self.part = 0 if kernel.tiles.split else self.warpgroup
        self.first_key = self.tile.first_row + self.part * ROWS
        self.visit = self.tile.visitor(self.part)
        self.labels = self.mods.per_row.load_rows(self.tile.batch, 0, self.first_key)
        if self.shared.centred is None or kernel.dq_warpgroups:
            self.shared.key.wait(self.tile.number)
        else:
            kernel.centre_keys(self.tile, self.warpgroup)
        key_value = self.shared.key.at(self.tile.number) + self.shared.value.wait(self.tile.number)
        # At dim 64 the products wait for shared memory, and without labels there are registers to spare.
        self.in_registers = []
        if self.dims.is_narrow and self.mods.is_plain and self.tile.columns <= ROWS:
            self.in_registers = [x.rows(self.part * ROWS).load() for x in key_value]

    def run(self) -> Index:
        options = self.mods.options
        accumulators = {x: plgpu.ACC((ROWS, getattr(self.dims, x)), jnp.float32) for x in self.gradients}
        sums = pl.run_scoped(self.mainloop, **accumulators)
        self.shared.key.free(self.tile.number)
        at = self.tile.batch, self.first_key, self.steps.kv_head
        outputs, summed = self.kernel.outputs, self.kernel.refs.sums
        for name in self.gradients:
            gradient = sums[name] * (options.scale if name == "key" else 1 / (1 - options.dropout_rate))
            buffers = self.shared.staging(summed=name in summed)
            if name in summed:
                atomic_sums.add(gradient, summed[name], buffers, self.warpgroup, at)
                continue
            memory.store([(gradient, outputs[name])], buffers, self.warpgroup, at)
            if (columns := outputs.get(f"{name}_sums")) is not None:
                memory.store_column_sums(buffers, self.warpgroup, columns, at)
        return self.steps.done + self.steps.count

    def mainloop(self, **sums: Ref) -> dict[str, jax.Array]:
        steps, one_step = self.steps, functools.partial(self.one_step, sums)
        if self.shared.d_scores is None or self.kernel.dq_warpgroups:
            pl.loop(np.int32(0), steps.count)(lambda index: one_step(steps.at(index), None))
            self.shared.value.free(self.tile.number)
        else:
            one_step(steps.at(0), None)
            pl.loop(np.int32(1), steps.count)(lambda index: one_step(steps.at(index), steps.at(index - 1)))
            self.shared.value.free(self.tile.number)
            self.add_to_d_query(steps.at(steps.count - 1))
        return {name: accumulator[...] for name, accumulator in sums.items()}

    def one_step(self, sums: dict[str, Ref], step: Step, owes_d_query: Step | None) -> None:
        shared, visit, split = self.shared, self.visit(step.visit), self.kernel.tiles.split
        query, d_out, *buffers = shared.queries.wait(step.turn)
        head, labels = (self.tile.batch, step.head), self.labels
        if labels and self.mods.per_row.bits.shape[1] > 1:  # a mod's values of a key differ between heads
            labels = self.mods.per_row.load_rows(*head, self.first_key)
        block = self.mods.score_tile(buffers, self.part, labels, self.tile.band, head, self.first_key, visit)

        def multiply() -> None:
            arrays = Arrays(query, *self.key_and_value(step), d_out)  # type: ignore[call-arg]
            factors = pl.run_scoped(
                functools.partial(self.factors, step, block, arrays),
                **dict.fromkeys(self.gradients, plgpu.ACC(block.shape, jnp.float32)),
            )

            def accumulate() -> None:
                for name in self.gradients:
                    wgmma.multiply(sums[name], factors[name], query if name == "key" else d_out)
                self.pass_on(step, visit.block, factors.get("key"))

            if owes_d_query is None or split:
                accumulate()
            else:
                self.add_to_d_query(owes_d_query, accumulate)
            plgpu.wgmma_wait(0)
            shared.queries.free(step.turn)

        def skip() -> None:
            shared.queries.free(step.turn)
            zeros = plgpu.layout_cast(jnp.zeros(block.shape, query.buffer.dtype), TILE)
            self.pass_on(step, visit.block, zeros)

        # At a mask's edge, one consumer's keys can be hidden. Above dim 64 the branch would spill.
        if self.dims.is_narrow:
            lax.cond(visit.seen, multiply, skip)
        else:
            multiply()
        if owes_d_query is not None and split:
            self.add_to_d_query(owes_d_query)

    def key_and_value(self, step: Step) -> list[Ref]:
        if self.in_registers:
            return [fresh_copy(x, step.turn) for x in self.in_registers]
        return [
            x.at(self.tile.number)[0].rows(self.part * ROWS) for x in (self.shared.key, self.shared.value)
        ]

    def factors(self, step: Step, block: ScoreTile, arrays: Arrays, **scores: Ref) -> dict[str, jax.Array]:
        """By gradient, the left factor of its product: P, less what dropout takes, for dV and dS for dK."""
        handover, (query, key, value, d_out) = self.shared.weights, arrays
        for name in self.gradients:
            wgmma.multiply(scores[name], *((key, query.T) if name == "value" else (value, d_out.T)))
        if handover is None:
            p, sloped = masked_weights(block, plgpu.wgmma_accumulator_load(scores["value"], wait_n=1))
            p, dp = block.drop(p, scores["key"][...])
            factors = {"value": p, "key": block.d_logits(sloped, dp)}
        elif "value" in scores:
            p, sloped = masked_weights(block, scores["value"][...])
            memory.store_strips(handover.claim(step.turn)[0], fragments.strips(sloped))
            handover.publish(step.turn)
            factors = {"value": block.drop(p)[0]}
        else:
            [dp] = block.drop(scores["key"][...])
            factors = {"key": block.d_logits(memory.load_strips(*handover.wait(step.turn)), dp)}
            handover.free(step.turn)
        return {name: x.astype(query.buffer.dtype) for name, x in factors.items()}

    def pass_on(self, step: Step, block: Index, d_scores: jax.Array | None) -> None:
        """Sends dS where the strategy wants it. The commit also fences this step's loads from the rings."""
        shared = self.shared
        if d_scores is not None and shared.d_scores is not None:
            shared.d_scores.claim(step.turn)[0].rows(self.part * ROWS).slab()[...] = d_scores
            plgpu.commit_smem()
            shared.d_scores.publish(step.turn)
        elif d_scores is not None and shared.workspace is not None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            shared.workspace[self.part] = d_scores
            plgpu.commit_smem()
            window = pl.ds(self.first_key, ROWS), pl.ds(block * self.tile.columns, self.tile.columns)
            target = self.kernel.outputs["d_scores"].at[self.tile.batch, step.head, *window]
            plgpu.copy_smem_to_gmem(shared.workspace.at[self.part], target)
        else:
            plgpu.commit_smem()

    def add_to_d_query(self, step: Step, meanwhile: Callable[[], None] | None = None) -> None:
        self.kernel.add_to_d_query(self.tile, step, self.warpgroup, meanwhile)
