"""The head's product, with the softmax's exponentials as its epilogue.

A tile cannot know its rows' maxima, so the caller gives shifts: the targets' logits. bfloat16 has the range
for that, unless a token's loss is huge. A second launch then shifts by the maxima; otherwise it does nothing.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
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
from pallas_kernels.mosaic.refs import store_directly, updatable, updated

HIGHEST = 40.0  # exponent; half of what fits, since the caller divides by the sums


def exponentials(
    hidden: jax.Array, head: jax.Array, targets: jax.Array, shifts: jax.Array, vocab: int, hardware: Hardware
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`exp(hidden @ head.T - shifts)`, its rows' float32 sums, and the shifts, raised if they were too low.

    Each row's target, and the columns from `vocab` on, get 0.
    """
    rows, blocks = len(hidden), pl.cdiv(len(head), TILE)

    def product_and_cross_entropy(tile: Tile, operands: Any, _: None) -> None:
        (out, by_tile), own = operands[0], pl.ds(tile.own, SLAB)
        shift, target = (along_rows(fragments.load_per_row(x.at[own]), STRIP) for x in operands[1])

        def job(number: Index, slabs: Sequence[jax.Array], state: Any, pause: Pause) -> Any:
            (total, highest), start, pieces = state, tile.block * TILE + number * SLAB, []
            for first in range(0, SLAB, PIECE):
                pause()
                column = start + plgpu.broadcasted_iota(jnp.int32, (SLAB, STRIP), 1, layout=fragments.TILE)
                to_target, to_end, strips = target - column, vocab - column, []
                for i, strip in enumerate(fragments.strips(pinned(slabs[0][:, first : first + PIECE]))):
                    counts = (to_target != first + i * STRIP) & (to_end > first + i * STRIP)
                    logits = jnp.where(counts, strip.astype(jnp.float32), jnp.float32(-math.inf))
                    strips.append(jnp.exp2(logits * LOG2E - shift))
                    total, highest = total + strips[-1], jnp.maximum(highest, logits)
                total, highest = pinned((total, highest))
                pieces.append(pinned(jnp.concatenate(strips, 1).astype(hidden.dtype)))
            tile.store(number, jnp.concatenate(pieces, 1), out, start)
            return total, highest

        zeros = fragments.zeros(SLAB, STRIP)
        total, highest = tile.for_slabs(job, (zeros, zeros - math.inf), pauses=SLAB // PIECE)
        store_directly(by_tile.at[0, tile.block, own], total.sum(1))
        store_directly(by_tile.at[1, tile.block, own], highest.max(1))

    @jax.jit
    def attempt(results: Any, shifts: jax.Array, wanted: jax.Array) -> Any:
        refs = updatable(results)
        by_row = [jnp.pad(x, (0, -rows % TILE)) for x in (shifts * LOG2E, targets)]
        dense.product(product_and_cross_entropy, hidden, head, (refs, by_row), None, hardware, wanted=wanted)
        return updated(refs)

    sums_and_maxima = lax.empty((2, blocks, rows + -rows % TILE), jnp.float32)
    results = attempt([lax.empty((rows, len(head)), hidden.dtype), sums_and_maxima], shifts, jnp.bool(True))
    highest = results[1][1].max(0)[:rows]
    is_low = highest > shifts + HIGHEST
    out, by_tile = attempt(results, shifts := jnp.where(is_low, highest, shifts), is_low.any())
    return vary_like((out, by_tile[0].sum(0)[:rows], shifts), hidden)
