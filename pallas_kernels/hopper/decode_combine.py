"""The combine kernel of split-K decoding: merges the partial results of each row that was split.

There are programs for each border between two splits, and those of a row's first border merge all its
partials, in order. The others have nothing to do. The kernel may start as the first one's programs leave, and
finds its row before it waits for their results. Inside XLA's command buffers that early start has no effect.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.masking import Index, divide
from pallas_kernels.hopper import decode_memory as memory
from pallas_kernels.hopper.decode_splits import Splits
from pallas_kernels.mosaic.fragments import NO_LOGIT
from pallas_kernels.mosaic.refs import Ref, updatable, updated

SPAN = 256  # elements of the output that a program joins: a pair for each thread
PARTIALS_IN_FLIGHT = 16
LAYOUT = plgpu.Layout.WG_STRIDED((SPAN,), vec_size=2)


class Partials(NamedTuple):
    """Attention over a part of a row's keys. Both are flat and float32."""

    out: Ref  # [partial, queries, heads, dim]
    lse: Ref  # [partial, queries, heads, 2] in log2 units, twice to make a pair; NO_LOGIT if it saw nothing


def combine(out: jax.Array, partials: Partials, lengths: jax.Array, splits: Splits, dim: int) -> jax.Array:
    """Completes the flat `out`, which holds the rows that were not split."""
    size = out.size // splits.batch

    def decode_combine(out: Ref, partials: Partials, lengths: Ref) -> None:
        plgpu.griddepcontrol_launch_dependents()
        # The first kernel is past its own wait by now, so the lengths are final.
        split = lax.axis_index("border") + 1
        place, blocks, share = splits.range_of(lengths, split)
        before = splits.blocks(place.length) - place.remaining
        count = 1 + lax.div(place.remaining + share - 1, share)
        element = lax.axis_index("span") * SPAN + plgpu.broadcasted_iota(jnp.int32, (SPAN,), 0, layout=LAYOUT)
        plgpu.griddepcontrol_wait()  # even with nothing to do: the next kernel waits for this one alone

        @pl.when((blocks > 0) & (before > 0) & (before <= share))
        def _() -> None:
            joined = _join(partials, split - 1 + place.row, count, element, size, dim, splits)
            memory.write(out, memory.Neighbours(place.row * size + element, element < size, LAYOUT), [joined])

    result, writable = updatable((out, partials))
    plgpu.kernel(
        decode_combine,
        grid=(pl.cdiv(size, SPAN), splits.count - 1),
        grid_names=("span", "border"),
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane, reduction_scratch_bytes=0
        ),
    )(result, writable, lengths)
    return updated(result)


def _join(
    partials: Partials, first: Index, count: Index, element: jax.Array, size: int, dim: int, splits: Splits
) -> jax.Array:
    """Some elements of a row of `size`, from `count` partials."""
    # With more rows than splits, most have two partials, and the loads that are skipped would set the pace.
    in_flight = min(PARTIALS_IN_FLIGHT if splits.batch < splits.count else 4, splits.count)
    lse_element = divide(element, dim) * 2

    def some_partials(turn: Index, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        done, lse_size = turn * in_flight, size // dim * 2
        out_index, lse_index = element + (first + done) * size, lse_element + (first + done) * lse_size
        outs, lses = [], []
        for number in range(in_flight):
            wanted = jnp.where(element < size, count - done, 0) > number
            [lse] = memory.read(
                partials.lse, memory.Neighbours(lse_index, wanted, LAYOUT), [number * lse_size]
            )
            outs += memory.read(partials.out, memory.Neighbours(out_index, wanted, LAYOUT), [number * size])
            lses.append(jnp.where(wanted, lse, -np.float32(np.inf)))
        values, before, row_sum = state
        row_max = functools.reduce(jnp.maximum, lses, before)
        rescale = jnp.exp2(before - row_max)
        values, row_sum = values * rescale, row_sum * rescale
        for partial, lse in zip(outs, lses, strict=True):
            weight = jnp.exp2(lse - row_max)
            values, row_sum = values + weight * partial, row_sum + weight
        return values, row_max, row_sum

    empty = tuple(plgpu.layout_cast(jnp.full(SPAN, x, jnp.float32), LAYOUT) for x in (0, NO_LOGIT, 0))
    if in_flight == splits.count:
        values, _, row_sum = some_partials(0, empty)
    else:
        turns = divide(count + (in_flight - 1), in_flight)
        values, _, row_sum = lax.fori_loop(np.int32(0), turns, some_partials, empty)
    return values / row_sum
