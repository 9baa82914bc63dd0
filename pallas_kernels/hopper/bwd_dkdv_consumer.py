"""The consumer warpgroups of `bwd_dkdv`, which hold dK and dV in registers.

Up to dim 128 each of the two owns 64 keys, and both gradients of those. Beyond it one gradient fills a
warpgroup's registers, so the tile is split: one consumer forms S, P and dV, and hands P to the other, which
forms dP, dS and dK. Without a dQ warpgroup they take turns at a step's dQ: a product of two matrices in
shared memory reaches its full speed only at 128 columns.
The consumers need not keep in step, so one's exponentials overlap the other's products.
"""

import dataclasses
import functools
from collections.abc import Sequence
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
from pallas_kernels.hopper.wgmma import SLAB, fresh_copy, opaque, rows_of
from pallas_kernels.mosaic import fragments, operands
from pallas_kernels.mosaic.fragments import ROWS, TILE
from pallas_kernels.mosaic.refs import Ref
from pallas_kernels.mosaic.scores import ScoreTile

CONSUMERS = 2
DQ_COLUMNS = 128  # of one product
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
    centred: Any = None  # K less its centre
    d_query: Ref | None = None
    turns: Any = None  # a `PingPong` of the consumers, for that buffer
    drained: Any = None  # a barrier: the consumers are done with a tile's dQ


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

    def centre_keys(self, tile: Tile, slabs: Sequence[Index]) -> None:
        """Prepares these slabs of K, where it has them, for `add_to_d_query`."""
        of_head, count = (
            self.refs.centre.at[tile.batch, tile.head * self.group],
            self.shared.key.buffers[0].slabs,
        )
        # While K arrives.
        centres = [fragments.load_centre(of_head.at[rows_of(masking.minimum(x, count - 1))]) for x in slabs]
        [key] = self.shared.key.wait(tile.number)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # dK and dV may have left through these buffers

        def subtract(slab: Index, centre: jax.Array) -> None:
            for row in range(0, key.shape[0], ROWS):
                keys = key.rows(row).columns(slab).load()
                target = self.shared.centred.at(opaque(0, tile.number)).rows(row).slab(slab)
                target[...] = (keys.astype(jnp.float32) - centre).astype(keys.dtype)

        for slab, centre in zip(slabs, centres, strict=True):
            pl.when(slab < count)(functools.partial(subtract, slab, centre))
        plgpu.commit_smem()

    def add_to_d_query(self, tile: Tile, step: Step) -> None:
        """Adds a step's dS' K."""
        shared, ring, columns = self.shared, self.shared.d_scores, self.shared.key.buffers[0].shape[2]
        assert ring is not None

        def multiply(first: int, dq_acc: Ref) -> jax.Array:
            centred = shared.centred.at(opaque(0, step.turn))
            wgmma.multiply(dq_acc, d_scores.T, centred.columns(first // SLAB, dq_acc.shape[1]))
            return dq_acc[...]

        at = tile.batch, tile.block(step.visit) * tile.columns, step.head
        [d_scores] = ring.wait(step.turn)
        for first in range(0, columns, DQ_COLUMNS):
            accumulator = plgpu.ACC((ROWS, min(columns - first, DQ_COLUMNS)), jnp.float32)
            dq = pl.run_scoped(functools.partial(multiply, first), accumulator)
            if first + DQ_COLUMNS >= columns:
                ring.free(step.turn)
            if first == 0 and shared.turns is not None:
                shared.turns.wait(step.turn & 1)
            atomic_sums.add(dq, self.refs.sums["query"], shared.d_query, at, first)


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
        self.forms_d_query = self.shared.drained is not None
        if self.forms_d_query:
            slabs = range(0, self.shared.key.buffers[0].slabs, CONSUMERS)
            kernel.centre_keys(self.tile, [self.warpgroup + first for first in slabs])
        else:
            self.shared.key.wait(self.tile.number)
        key_value = self.shared.key.at(self.tile.number) + self.shared.value.wait(self.tile.number)
        # At dim 64 the products wait for shared memory, and without labels there are registers to spare.
        self.in_registers = []
        if self.dims.is_narrow and self.mods.is_plain and self.tile.columns <= ROWS:
            self.in_registers = [x.rows(self.part * ROWS).load() for x in key_value]

    def run(self) -> Index:
        options = self.mods.options
        accumulators = {x: plgpu.ACC((ROWS, getattr(self.dims, x)), jnp.float32) for x in self.gradients}
        sums = pl.run_scoped(self.mainloop, **accumulators)
        at = self.tile.batch, self.first_key, self.steps.kv_head
        outputs, summed = self.kernel.outputs, self.kernel.refs.sums
        buffer = self.staging(summed="key" in summed)
        for name in self.gradients:
            gradient = sums[name] * (options.scale if name == "key" else 1 / (1 - options.dropout_rate))
            if name in summed:
                atomic_sums.add(gradient, summed[name], buffer, at)
                continue
            memory.store([(gradient, outputs[name])], buffer, at)
            if (columns := outputs.get(f"{name}_sums")) is not None:
                memory.store_column_sums(buffer, columns, at)
        return self.steps.done + self.steps.count

    def staging(self, *, summed: bool) -> Any:
        """For dK and dV. Consumers that form dQ have no room for more buffers, and share out those of dQ."""
        shared = self.shared
        if self.forms_d_query:
            if summed:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            plgpu.barrier_arrive(shared.drained)
            plgpu.barrier_wait(shared.drained)
        if summed:
            return atomic_sums.share(
                shared.d_query if self.forms_d_query else shared.d_key_value, self.warpgroup
            )
        if self.forms_d_query:
            rows = shared.centred.shape[1]
            return memory.own(
                shared.centred.buffer, 0, pl.ds(pl.multiple_of(self.warpgroup * rows, rows), rows)
            )
        return memory.own(shared.d_key_value, self.warpgroup)

    def mainloop(self, **sums: Ref) -> dict[str, jax.Array]:
        @pl.loop(np.int32(0), self.steps.count)
        def _(index: Index) -> None:
            step = self.steps.at(index)
            self.one_step(sums, step)

            @pl.when(index == self.steps.count - 1)  # before the last dQ, which hides the next tile's loads
            def _() -> None:
                for ring in (self.shared.key, self.shared.value):
                    ring.free(self.tile.number)

            if self.forms_d_query:
                add = functools.partial(self.kernel.add_to_d_query, self.tile, step)
                lax.cond(step.turn & 1 == self.warpgroup, add, self.hand_over)

        return {name: accumulator[...] for name, accumulator in sums.items()}

    def hand_over(self) -> None:
        """Lets the other consumer have the buffer of dQ."""
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        self.shared.turns.pass_on(self.warpgroup)

    def one_step(self, sums: dict[str, Ref], step: Step) -> None:
        shared, visit = self.shared, self.visit(step.visit)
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
            for name in self.gradients:
                wgmma.multiply(sums[name], factors[name], query if name == "key" else d_out)
            self.pass_on(step, visit.block, factors.get("key"))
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
