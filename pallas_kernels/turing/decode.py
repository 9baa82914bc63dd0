"""Split-K decoding. A product's rows are a KV head's queries: each new token, with each head of the group.

They are too few to fill the card, so a row's visible keys are cut evenly among `splits` programs, and in
each block every warp takes 16 keys for the same 16 rows. Each warp ends with an (out, lse) of its own, and
`decode_combine` merges them.

Over pages there may be hundreds of prompts' chunks. So there, with more than 16 rows, each warp takes
16 of 64 rows and every key, and an unsplit call needs no merge. A table's width says nothing of the lengths,
so the splits that a row does not need write nothing. Pages in fp8 are widened on their way to shared memory.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import masking
from pallas_kernels.common.contract import Options, cache_slots
from pallas_kernels.common.masking import Band, Index, divide
from pallas_kernels.common.varying import vary_like
from pallas_kernels.mosaic import launching
from pallas_kernels.mosaic.fragments import ROWS, STRIP, TILE, along_rows, tanh, zeros
from pallas_kernels.mosaic.online_softmax import OnlineSoftmax
from pallas_kernels.mosaic.refs import Ref
from pallas_kernels.turing import copies, decode_combine, pipeline, products
from pallas_kernels.turing.fwd import State
from pallas_kernels.turing.pipeline import Stream, Visit
from pallas_kernels.turing.threads import WARP_ROWS, WARPS

WARP_KEYS = 16
BLOCK = WARPS * WARP_KEYS
PROGRAMS_A_MULTIPROCESSOR = 3
# A large batch fills the card unsplit, but one long row among short ones would then finish alone.
LONG_SHARE, SPLITS_OF_A_LONG_ROW = 1024, 8
LEAST_PAGED_SHARE = 256  # fewer keys would cost more to merge than to read
PAGED_PARTS_BYTES = 2**26  # the most that splitting may set aside for partial results


def decode(
    query: jax.Array,
    key_cache: jax.Array,
    value_cache: jax.Array,
    lengths: jax.Array,
    options: Options,
    page_table: jax.Array | None = None,
    sinks: jax.Array | None = None,
    scales: jax.Array | None = None,
) -> jax.Array:
    (batch, queries, heads, dim), (_, page_size, kv_heads, _) = query.shape, key_cache.shape
    group, slots, paged = heads // kv_heads, cache_slots(key_cache, page_table), page_table is not None
    rows = queries * group
    by_warp = not paged or rows <= WARP_ROWS
    tile_rows, parts_a_split = (WARP_ROWS, WARPS) if by_warp else (ROWS, 1)
    row_tiles, reach = -(-rows // tile_rows), masking.decoding_reach(options, queries, slots)
    splits = _splits(batch * kv_heads * row_tiles, reach, options.hardware.multiprocessors)
    if paged:
        split_bytes = 4 * batch * kv_heads * parts_a_split * rows * (dim + STRIP)
        splits = max(min(splits, -(-reach // LEAST_PAGED_SHARE), PAGED_PARTS_BYTES // split_bytes), 1)
    grid = batch, splits, kv_heads, row_tiles  # neighbours read the same slots
    is_whole = splits * parts_a_split == 1

    def band_of(length: jax.Array) -> Band:
        return masking.decoding_band(jnp.minimum(jnp.maximum(length, 0), slots), options, queries, slots)

    def kernel(
        query: Ref,
        key: Ref,
        value: Ref,
        lengths: Ref,
        table: Ref,
        sinks: Ref,
        scales: Ref,
        parts: Ref,
        buffers: Ref,
    ) -> None:
        row, split, head, tile = pipeline.coordinates(*grid)
        band, first_row = band_of(lengths[row]), tile * tile_rows
        first, end, share = _shares(band, splits, paged)
        start = first + split * share
        stop = jnp.minimum(start + share, end)
        keys, values = (buffer.at[:, :dim] for buffer in buffers)
        key_scale = 1.0 if scales is None else scales[0, head]

        def look_up(block: Index) -> list[jax.Array]:
            return [copies.look_up(table.at[row], start + block * BLOCK, stop, page_size)] if paged else []

        def fetch(block: Index, *pages: jax.Array) -> list[jax.Array]:
            slot = start + block * BLOCK
            if paged:
                return [copies.fetch_pages(x.at[:, :, head], slot, stop, *pages) for x in (key, value)]
            return [copies.fetch(x.at[row, :, head], slot, stop, BLOCK) for x in (key, value)]

        def stash(_: Index, fetched: Sequence[jax.Array]) -> None:
            for target, x in zip((keys, values), fetched, strict=True):
                copies.stash(target, x, paged=paged, fp8=scales is not None)

        def step(tokens: jax.Array, visit: Visit, _: Index, state: State) -> State:
            scores = products.multiply(tokens, keys, transposed=True, by_warp=by_warp)
            logits = _logits(scores, key_scale, options)
            logits = _hide(logits, band, first_row, group, start + visit.block * BLOCK, by_warp)
            softmax, weights, rescale = state[1].update(logits, None, find_max=products.row_max)
            out = state[0] * along_rows(rescale, dim)
            return products.multiply(weights.astype(values.dtype), values, out, by_warp=by_warp), softmax

        @pl.when(not paged or (split == 0) | (start < stop))
        def _() -> None:
            tokens = copies.read(query.at[row, head], first_row, rows, ROWS, by_warp=by_warp)
            softmax = OnlineSoftmax.empty(ROWS)
            if sinks is not None:
                logits = copies.read(sinks.at[head], first_row, rows, ROWS, by_warp=by_warp)
                once = (split == 0) & (_index(0, STRIP) < tile_rows) & (_index(1, STRIP) == 0)
                softmax = softmax.update(jnp.where(once, logits, -math.inf), None, find_max=products.row_max)[
                    0
                ]
            blocks = divide(jnp.maximum(stop - start, 0) + (BLOCK - 1), BLOCK)
            stream = Stream(lambda block: Visit(block, None), blocks, fetch, stash, 1, look_up)
            out, softmax = stream.run(0, functools.partial(step, tokens), (zeros(ROWS, dim), softmax))
            factor, (lse, _) = softmax.finish(None)
            out *= along_rows(factor if scales is None else factor * scales[1, head], dim)
            target = parts.at[row, head, split] if by_warp else parts.at[row, head, split, 0]
            copies.write(
                target, first_row, out if is_whole else decode_combine.part(out, lse), by_warp=by_warp
            )

    columns, dtype = (dim, query.dtype) if is_whole else (dim + STRIP, jnp.float32)
    results = jax.ShapeDtypeStruct((batch, kv_heads, splits, parts_a_split, rows, columns), dtype)
    buffers = [copies.buffer((BLOCK, dim), query.dtype)] * 2
    packed = query.reshape(batch, queries, kv_heads, group, dim).swapaxes(1, 2).reshape(batch, -1, rows, dim)
    if sinks is not None:  # a strip for each row
        sinks = jnp.tile(sinks.reshape(kv_heads, group, 1), (1, queries, STRIP))
    run = launching.launch(kernel, results, buffers, math.prod(grid), warpgroups=1, name="turing_decode")
    table = None if page_table is None else jnp.clip(page_table, 0, len(key_cache) - 1)
    arrays = packed, key_cache, value_cache, lengths, table, sinks, scales
    parts, counts = lax.collapse(run(*arrays), 2, 4), None
    if is_whole:
        out = parts.reshape(batch, kv_heads, queries, group, dim).swapaxes(1, 2).reshape(query.shape)
        return vary_like(out, arrays)
    if paged:
        first, end, share = _shares(band_of(lengths), splits, paged)
        counts = jnp.maximum(-((first - end) // share), 1) * parts_a_split
    return vary_like(decode_combine.combine(parts, counts, query), arrays)


def _splits(unsplit_programs: int, reach: int, multiprocessors: int) -> int:
    to_fill_the_card = PROGRAMS_A_MULTIPROCESSOR * multiprocessors // unsplit_programs
    to_even_out = min(-(-reach // LONG_SHARE), SPLITS_OF_A_LONG_ROW)
    return min(max(to_fill_the_card, to_even_out), -(-reach // BLOCK))


def _shares(band: Band, splits: int, paged: bool) -> tuple[Index, Index, Index]:
    """The slots [first, end) that a row visits, and how many of them a split takes: whole blocks."""
    first, end = masking.maximum(band.lowest, 0), masking.minimum(band.highest + band.rows, band.columns)
    if paged:  # so that no warp's keys straddle two pages
        first = divide(first, WARP_KEYS) * WARP_KEYS
    share = divide(jnp.maximum(end - first, 0) + (splits * BLOCK - 1), splits * BLOCK) * BLOCK
    return first, end, jnp.maximum(share, LEAST_PAGED_SHARE) if paged else share


def _logits(scores: jax.Array, key_scale: jax.Array | float, options: Options) -> jax.Array:
    if options.soft_cap is None:
        return scores * (options.scale * key_scale)
    return tanh(scores * (options.scale / options.soft_cap * key_scale)) * options.soft_cap


def _index(axis: int, columns: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (ROWS, columns), axis, layout=TILE)


def _hide(
    logits: jax.Array, band: Band, first_row: Index, group: int, first_key: Index, by_warp: bool
) -> jax.Array:
    """Of [64, 16], each warp's keys against the same 16 rows; or of [64, 64]."""
    row, column = _index(0, WARP_KEYS), _index(1, WARP_KEYS)
    warp = divide(row, WARP_ROWS) if by_warp else 0
    token, key = divide(first_row + row - warp * WARP_ROWS, group), first_key + warp * WARP_KEYS + column
    pieces = [
        jnp.where(band.visible(token, key + at), logits[:, at : at + WARP_KEYS], -math.inf)
        for at in range(0, logits.shape[1], WARP_KEYS)
    ]
    return jnp.concatenate(pieces, axis=1)
