"""`x @ W.T` for a quantised W and few rows, from capability 7.5 up. Only the codes cross the memory bus.

The weights are the left operand of `mma`, so a tile can have as few as 8 rows of x. A program is one
warpgroup, and runs `pipeline.Stream` over its share of the inputs. Whole lines of codes go through shared
memory, from which each thread takes those that it widens. That is exact, and the scales then multiply each
group's float32 sums. Where the inputs are split to fill the card, XLA adds the parts, in a fixed order.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common.contract import Hardware
from pallas_kernels.common.masking import Index, divide
from pallas_kernels.common.varying import vary_like
from pallas_kernels.matmul.grouped import cut
from pallas_kernels.matmul.quantized import BLOCK, Quantized, turing_plan, widening
from pallas_kernels.matmul.quantized.turing_plan import Plan
from pallas_kernels.mosaic import launching
from pallas_kernels.mosaic.fragments import STRIP, TILE, along_rows, load_per_row, zeros
from pallas_kernels.mosaic.refs import Ref
from pallas_kernels.turing import copies, pipeline, products, windows
from pallas_kernels.turing.pipeline import Stream, Visit
from pallas_kernels.turing.windows import Window


def product(x: jax.Array, weights: Quantized, out_dtype: DTypeLike, hardware: Hardware) -> jax.Array:
    """[rows, outputs], for a call that `turing_plan.refusal` lets through."""
    rows = turing_plan.tile_rows(len(x))
    return _launch(x, weights, None, turing_plan.plan(rows, -(-len(x) // rows), weights, hardware), out_dtype)


def grouped_product(x: jax.Array, weights: Quantized, sizes: jax.Array, hardware: Hardware) -> jax.Array:
    """Each group of rows with its own matrix, and no other is read. Later rows are 0."""
    rows = turing_plan.tile_rows(-(-3 * len(x) // (2 * len(sizes))))  # so that most groups fit one tile
    tiles = cut(sizes, len(x), rows)
    plan = turing_plan.plan(rows, len(tiles.group), weights, hardware)
    out = _launch(x, weights, jnp.stack([tiles.group, tiles.first, tiles.first + tiles.rows]), plan, x.dtype)
    return jnp.where(jnp.arange(len(x), dtype=jnp.int32)[:, None] < sizes.sum(), out, 0)


def _launch(
    x: jax.Array, weights: Quantized, tiles: jax.Array | None, plan: Plan, out_dtype: DTypeLike
) -> jax.Array:
    """`tiles` is int32 [3, tiles]: the expert, the first row and the end of each."""
    (rows, inputs), outputs, packed = x.shape, weights.shape[-2], weights.codes_an_element
    group = weights.group if weights.group < inputs else plan.inputs * plan.steps * plan.splits
    span = math.gcd(group, plan.inputs)  # columns that surely share a scale
    count = -(-rows // plan.rows) if tiles is None else tiles.shape[1]
    grid = -(-outputs // plan.outputs), plan.splits, count  # neighbours read the same codes, or the next
    matrices = [a for a in (weights.codes, weights.scales, weights.zeros) if a is not None]
    views = [
        Window(plan.rows, plan.inputs, x.dtype, 64),
        Window(plan.outputs, plan.inputs // packed, weights.codes.dtype, 64 // packed),
        *(Window(plan.inputs // span, plan.outputs, a.dtype, 8) for a in matrices[1:]),
    ]

    def kernel(x: Ref, matrices: Sequence[Ref], tiles: Ref, parts: Ref, buffers: Sequence[Ref]) -> None:
        block, split, tile = pipeline.coordinates(*grid)
        if tiles is None:
            first, end = tile * plan.rows, jnp.int32(rows)
        else:
            first, end, matrices = tiles[1, tile], tiles[2, tile], [a.at[tiles[0, tile]] for a in matrices]
        output, start = block * plan.outputs, split * (plan.steps * plan.inputs)
        stop = jnp.minimum(start + plan.steps * plan.inputs, inputs)

        def fetch(step: Index) -> list[jax.Array]:
            at = start + step * plan.inputs
            places = [
                ((first, at), (end, stop)),
                ((output, divide(at, packed)), (outputs, divide(stop, packed))),
                *(((divide(at, group), output), (a.shape[0], outputs)) for a in matrices[1:]),
            ]
            sources = zip(views, (x, *matrices), places, strict=True)
            return [windows.fetch(view, source, *place) for view, source, place in sources]

        def stash(_: Index, fetched: Sequence[jax.Array]) -> None:
            for each in zip(views, buffers, fetched, strict=True):
                windows.stash(*each)

        def step(visit: Visit, _: Index, total: jax.Array) -> jax.Array:
            at = start + visit.block * plan.inputs
            for column in range(0, plan.inputs, span):
                line = column // span if span == group else divide(at + column, group) - divide(at, group)
                total += _scaled_sums(weights, buffers, range(column, column + span, BLOCK), line)
            return total

        @pl.when(tiles is None or first < end)
        def _() -> None:
            steps = divide(stop - start + (plan.inputs - 1), plan.inputs)
            stream = Stream(lambda step: Visit(step, None), steps, fetch, stash, 1)
            total = stream.run(0, step, zeros(plan.outputs, plan.rows))
            windows.write_transposed(parts.at[split], (first, output), end, total)

    result = jax.ShapeDtypeStruct((plan.splits, rows, outputs), jnp.float32 if plan.splits > 1 else out_dtype)
    buffers = [view.buffer() for view in views]
    run = launching.launch(kernel, result, buffers, math.prod(grid), warpgroups=1, name="turing_quantized")
    parts = vary_like(run(x, matrices, tiles), (x, matrices, tiles))
    return parts.sum(0).astype(out_dtype) if plan.splits > 1 else parts[0]


def _scaled_sums(like: Quantized, buffers: Sequence[Ref], blocks: range, line: Index) -> jax.Array:
    """float32 [outputs, rows] of the blocks of columns that start at `blocks`, whose scales are in `line`."""
    x, codes, *vectors = buffers
    scale, *zero = (load_per_row(a.at[line, : codes.shape[0]]).astype(jnp.float32) for a in vectors)
    added = widening.offset(like.kind, x.dtype)
    excess = along_rows(zero[0] + added, STRIP).astype(x.dtype) if zero else added + 8
    sums, packed = None, like.codes_an_element
    for first in blocks:
        if (codes.shape[0], x.shape[0]) == (128, 64):
            copies.sync()  # or ptxas would read so far ahead that the largest tile spills
        own = plgpu.load(
            codes.at[:, first // packed : (first + BLOCK) // packed], layout=TILE, optimized=False
        )
        strips = widening.widen(own, like.kind, x.dtype)
        left = jnp.concatenate(
            [strip - excess for strip in strips] if like.kind == "int4" else strips, axis=1
        )
        sums = products.multiply(left, x.at[:, first : first + BLOCK], sums, transposed=True)
    assert sums is not None
    return sums * along_rows(scale, x.shape[0])
