"""Split-K decoding. A program takes one key/value head and one split of the keys that its batch row sees.

The tile's rows are the queries of all heads in the group, so each key is read once. With several splits
every program gives its own softmax in float32, and XLA merges them.

With a page table, a step looks up the pages of the next. Triton would not pipeline a load whose address
comes from a load of the same step.
"""

import dataclasses

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pallas_kernels.common.contract import LEAST_PAGE, Inputs, Masks, Options, cache_slots
from pallas_kernels.triton import decode_splits, online_softmax
from pallas_kernels.triton.launch import Launch
from pallas_kernels.triton.memory import at_head, columns_of, load_rows
from pallas_kernels.triton.online_softmax import HIDDEN
from pallas_kernels.triton.params import Params
from pallas_kernels.triton.products import Parts, row_products, scaled, weighted_rows
from pallas_kernels.triton.scores import logits_of
from pallas_kernels.triton.tile_scheduler import read_visits, table

RUN = constexpr(LEAST_PAGE)  # keys that surely lie in one page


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
    slots = cache_slots(key_cache, page_table)
    call = Params.of("decode", Inputs(query, key_cache, value_cache), Masks(key_lengths=lengths), options)
    unsplit = batch * kv_heads * -(-queries * call.group // call.tiles.queries)
    splits = decode_splits.split_count(unsplit, queries, slots, options)
    band = decode_splits.band(lengths, queries, slots, options)
    visits = decode_splits.split_blocks(band, queries, call.tiles.keys, splits)
    shapes = {"out": jax.ShapeDtypeStruct(query.shape, query.dtype)}
    if splits > 1:
        shapes["out"] = jax.ShapeDtypeStruct((batch * splits, queries, heads, dim), jnp.float32)
        shapes["lse"] = jax.ShapeDtypeStruct((batch * splits, heads, queries), jnp.float32)
    call = dataclasses.replace(call, splits=splits, page_size=None if page_table is None else page_size)
    launch = Launch(attention_decode, call, options.hardware, unsplit * splits, shapes)
    caches = {"key": key_cache, "value": value_cache}
    tables = {"band": table(*band)[:, None], "visits": table(*visits)[:, None]}
    if page_table is not None:
        caches = {name: x.reshape(1, -1, kv_heads, dim) for name, x in caches.items()}
        launch = dataclasses.replace(launch, pooled=tuple(caches))
        tables["page_table"] = jnp.clip(page_table, 0, len(key_cache) - 1)[:, None]
    if sinks is not None:
        tables["sinks"] = sinks[None]
    if scales is not None:
        tables["scales"] = scales.T[None]
    results = launch({"query": query, **caches, **tables})
    if splits == 1:
        return results["out"]
    out, lse = (results[name].reshape(batch, splits, *results[name].shape[1:]) for name in ("out", "lse"))
    return decode_splits.combine(out, lse.swapaxes(2, 3), axis=1).astype(query.dtype)


@triton.jit
def attention_decode(
    query: tensor,
    key: tensor,
    value: tensor,
    visits: tensor,
    band: tensor,
    page_table: tensor,
    sinks: tensor,
    scales: tensor,
    out: tensor,
    lse: tensor,
    call: constexpr,
) -> None:
    kv_heads: constexpr = call.heads // call.group
    tiles: constexpr = (call.queries * call.group + call.tiles.queries - 1) // call.tiles.queries
    # Neighbouring programs read neighbouring heads of the same slots.
    part, kv_head = tl.program_id(0) // (tiles * kv_heads), tl.program_id(0) // tiles % kv_heads
    batch = part // call.splits
    steps = read_visits(visits, batch, kv_head, part % call.splits, call)
    band = at_head(band, call.layouts.band, batch, kv_head)
    lowest, highest, end = tl.load(band), tl.load(band + 1), tl.load(band + 3)
    cache = batch if call.page_size is None else batch // call.batch
    key = at_head(key, call.layouts.key, cache, kv_head)
    value = at_head(value, call.layouts.value, cache, kv_head)
    page_table = at_head(page_table, call.layouts.page_table, batch, kv_head)

    rows = tl.program_id(0) % tiles * call.tiles.queries + tl.arange(0, call.tiles.queries)
    queries, heads = rows // call.group, kv_head * call.group + rows % call.group
    columns = columns_of(call.layouts.query, 0)  # decoding holds a head in one part
    inside = (queries < call.queries)[:, None] & (columns < call.layouts.query.columns)
    query = at_head(query, call.layouts.query, batch, heads) + queries * call.layouts.query.row
    q = tl.load(query[:, None] + columns, inside, 0.0)
    first_seen, last_seen = (queries + lowest)[:, None], tl.minimum(queries + highest, end - 1)[:, None]

    values, row_max, row_sum = online_softmax.start(call)
    if call.layouts.sinks is not None:
        sink = tl.load(at_head(sinks, call.layouts.sinks, batch, heads))
        row_max, row_sum = online_softmax.after_sinks(tl.where(part % call.splits == 0, sink, HIDDEN), call)
    scales = at_head(scales, call.layouts.scales, batch, kv_head)
    if call.layouts.scales is not None:
        key_scale = tl.load(scales)
    pages = look_up(page_table, steps.first * call.tiles.keys, end, call)
    for step in tl.range(steps.first, steps.end):
        first_key = step * call.tiles.keys
        k = load_cached(key, call.layouts.key, pages, first_key, lowest, end, q.dtype, call)
        x = row_products((q,), k, None, call)
        if call.layouts.scales is not None:
            x *= key_scale
        if call.forms_logits:
            x = logits_of(x, None, None, call)[0]
        keys = first_key + tl.arange(0, call.tiles.keys)[None, :]
        x = tl.where((keys >= first_seen) & (keys <= last_seen), x, HIDDEN)
        weights, values, row_max, row_sum = online_softmax.advance(x, values, row_max, row_sum, call)
        v = load_cached(value, call.layouts.value, pages, first_key, lowest, end, q.dtype, call)
        values = weighted_rows(weights, v, values, call)
        pages = look_up(page_table, first_key + call.tiles.keys, end, call)

    values, row_max, log_sum = online_softmax.finish(values, row_max, row_sum, call)
    if call.layouts.scales is not None:
        values = scaled(values, tl.load(scales + 1))
    out = at_head(out, call.layouts.out, part, heads) + queries * call.layouts.out.row
    tl.store(out[:, None] + columns, values[0], inside)
    if call.layouts.lse is not None:
        tl.store(
            at_head(lse, call.layouts.lse, part, heads) + queries, row_max + log_sum, queries < call.queries
        )


@triton.jit
def look_up(page_table: tensor, first: tensor, end: tensor, call: constexpr) -> tl.tuple:
    """The page of each `RUN` keys of a block. As a tensor, they would be loaded once for each element."""
    pages: tl.tuple = ()
    if call.page_size is not None:
        for run in tl.static_range(call.tiles.keys // RUN):
            slot = first + run * RUN
            pages += (tl.load(page_table + slot.to(tl.uint32) // call.page_size, slot < end, 0),)
    return pages


@triton.jit
def load_cached(
    cache: tensor,
    layout: constexpr,
    pages: tl.tuple,
    first: tensor,
    start: tensor,
    end: tensor,
    dtype: constexpr,
    call: constexpr,
) -> Parts:
    """A block of keys or values. Pages before a window's `start` may be another's by now, and read as 0."""
    if call.page_size is None:
        block = load_rows(cache, layout, first, end, call, of_keys=True)
    else:
        rows, columns = tl.arange(0, call.tiles.keys)[:, None], columns_of(layout, 0)
        offsets = tl.full(rows.shape, 0, tl.int64)
        for run in tl.static_range(len(pages)):
            slot = (
                pages[run].to(tl.int64) * call.page_size + (first + run * RUN).to(tl.uint32) % call.page_size
            )
            offsets = tl.where(rows // RUN == run, slot * layout.row, offsets)
        inside = (rows < end - first) & (columns < layout.columns)
        if call.windowed:
            inside &= rows >= start - first
        block = (tl.load(cache + offsets + (rows % RUN * layout.row + columns), inside, 0.0).to(dtype),)
    return block
