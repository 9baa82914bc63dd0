"""The head's product, with the softmax's exponentials as its epilogue.

A tile cannot know its rows' maxima, so the caller gives shifts, and a tile raises one only where its values
would overflow. A second kernel brings such a row to one shift, and passes over no other row.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.contract import Hardware
from pallas_kernels.common.masking import Index
from pallas_kernels.common.varying import vary_like
from pallas_kernels.hopper.wgmma import SLAB
from pallas_kernels.matmul.hopper import TILE, dense
from pallas_kernels.matmul.hopper.dense import PIECE, Pause, Tile, pinned
from pallas_kernels.mosaic import fragments
from pallas_kernels.mosaic.fragments import LOG2E, STRIP, along_rows
from pallas_kernels.mosaic.refs import Ref, store_directly, updatable, updated
from pallas_kernels.reductions import THREADS
from pallas_kernels.reductions.strips import Strips, launch_unmarked

# Of a row's sum, as a power of 2. In bfloat16 it is half of what fits, since the caller divides by the sums.
HIGHEST = {"float16": 15.9, "bfloat16": 60.0}
BATCH = 16  # tiles of a row whose loads are in flight together


def exponentials(
    hidden: jax.Array, head: jax.Array, targets: jax.Array, shifts: jax.Array, vocab: int, hardware: Hardware
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`exp(hidden @ head.T) / 2**shifts`, its rows' float32 sums, and the shifts, raised until those fit.

    Each row's target, and the columns from `vocab` on, get 0. `head` is filled up to whole tiles with copies
    of its last row, which leave a tile's maximum as it is.
    """
    rows, blocks, highest = len(hidden), len(head) // TILE, HIGHEST[hidden.dtype.name]

    def product_and_cross_entropy(tile: Tile, operands: Any, by_tile: Ref) -> None:
        (out, by_row), own = operands, pl.ds(tile.own, SLAB)
        given, target = (fragments.load_per_row(x.at[own]) for x in by_row)
        least = tile.sums.max(1).astype(jnp.float32) * LOG2E - highest

        def job(number: Index, slabs: Sequence[jax.Array], total: jax.Array, pause: Pause) -> jax.Array:
            start, pieces = tile.block * TILE + number * SLAB, []
            for first in range(0, SLAB, PIECE):
                pause()
                # Not before the loop, where the next tile's first step would wait for the load.
                shift = along_rows(jnp.maximum(given, pinned(least)), STRIP)
                column = start + plgpu.broadcasted_iota(jnp.int32, (SLAB, STRIP), 1, layout=fragments.TILE)
                to_target, to_end, strips = along_rows(target, STRIP) - column, vocab - column, []
                for i, strip in enumerate(fragments.strips(pinned(slabs[0][:, first : first + PIECE]))):
                    counts = (to_target != first + i * STRIP) & (to_end > first + i * STRIP)
                    logits = jnp.where(counts, strip.astype(jnp.float32), jnp.float32(-math.inf))
                    strips.append(jnp.exp2(logits * LOG2E - shift))
                    total += strips[-1]
                total = pinned(total)
                pieces.append(pinned(jnp.concatenate(strips, 1).astype(hidden.dtype)))
            tile.store(number, jnp.concatenate(pieces, 1), out, start)
            return total

        total = tile.for_slabs(job, fragments.zeros(SLAB, STRIP), pauses=SLAB // PIECE)
        store_directly(by_tile.at[0, tile.block, own], total.sum(1))
        store_directly(by_tile.at[1, tile.block, own], jnp.maximum(given, least))

    by_row = [jnp.pad(x, (0, -rows % TILE)) for x in (shifts, targets)]
    out = updatable(lax.empty((rows, len(head)), hidden.dtype))
    out_type = jax.ShapeDtypeStruct((2, blocks, len(by_row[0])), jnp.float32)
    by_tile = dense.product(product_and_cross_entropy, hidden, head, (out, by_row), out_type, hardware)
    sums, own_shifts = by_tile[:, :, :rows]
    top = own_shifts.max(0)
    total = (sums * jnp.exp2(own_shifts - top[None])).sum(0)
    raised = top + jnp.maximum(jnp.log2(total) - highest, 0)
    _to_one_shift(out, by_tile, raised, (raised > shifts).astype(jnp.int32))
    return vary_like((updated(out), total * jnp.exp2(top - raised), raised), hidden)


def _to_one_shift(powers: Ref, by_tile: jax.Array, shifts: jax.Array, wanted: jax.Array) -> None:
    strips, blocks = Strips(powers.shape[1], TILE // THREADS, rows=1), by_tile.shape[1]

    def cross_entropy_rescale(operands: tuple[Ref, Ref, Ref, Ref], _: None) -> None:
        (powers, by_tile, shifts, wanted), row = operands, lax.axis_index("program")

        def rescale(first: Index, count: int = BATCH) -> None:
            shift, own = shifts[row], [first + i for i in range(count)]
            loaded = [(strips.load(powers, row, block * TILE), by_tile[1, block, row]) for block in own]
            for block, (x, its) in zip(own, loaded, strict=True):
                strips.store(powers, row, block * TILE, x.astype(jnp.float32) * jnp.exp2(its - shift))

        @pl.when(wanted[row] != 0)
        def all_tiles() -> None:
            if whole := blocks - blocks % BATCH:
                pl.loop(np.int32(0), np.int32(whole), step=BATCH)(rescale)
            rescale(whole, blocks - whole)

    launch_unmarked(cross_entropy_rescale, len(powers), None, (powers, by_tile, shifts, wanted))
