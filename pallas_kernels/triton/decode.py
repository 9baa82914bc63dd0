"""Split-K decoding. A program takes one key/value head and one split of the keys that its batch row sees.

The tile's rows are the queries of all heads in the group, so each key is read once. With several splits
every program gives its own softmax in float32, and XLA merges them.
"""

import dataclasses

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pallas_kernels.common.contract import Inputs, Masks, Options
from pallas_kernels.triton import decode_splits, online_softmax
from pallas_kernels.triton.launch import Launch
from pallas_kernels.triton.memory import at_head, columns_of, load_rows
from pallas_kernels.triton.online_softmax import HIDDEN
from pallas_kernels.triton.params import Params
from pallas_kernels.triton.products import row_products, weighted_rows
from pallas_kernels.triton.tile_scheduler import read_visits, table


def decode(
    query: jax.Array, key_cache: jax.Array, value_cache: jax.Array, lengths: jax.Array, options: Options
) -> jax.Array:
    (batch, queries, heads, dim), (_, slots, kv_heads, _) = query.shape, key_cache.shape
    call = Params.of("decode", Inputs(query, key_cache, value_cache), Masks(key_lengths=lengths), options)
    unsplit = batch * kv_heads * -(-queries * call.group // call.tiles.queries)
    splits = decode_splits.split_count(unsplit, queries, slots, options)
    band = decode_splits.band(lengths, queries, slots, options)
    visits = decode_splits.split_blocks(band, queries, call.tiles.keys, splits)
    shapes = {"out": jax.ShapeDtypeStruct(query.shape, query.dtype)}
    if splits > 1:
        shapes["out"] = jax.ShapeDtypeStruct((batch * splits, queries, heads, dim), jnp.float32)
        shapes["lse"] = jax.ShapeDtypeStruct((batch * splits, heads, queries), jnp.float32)
    call = dataclasses.replace(call, splits=splits)
    launch = Launch(attention_decode, call, options.hardware, unsplit * splits, shapes)
    tables = {"band": table(*band)[:, None], "visits": table(*visits)[:, None]}
    results = launch({"query": query, "key": key_cache, "value": value_cache, **tables})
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
    key = at_head(key, call.layouts.key, batch, kv_head)
    value = at_head(value, call.layouts.value, batch, kv_head)

    rows = tl.program_id(0) % tiles * call.tiles.queries + tl.arange(0, call.tiles.queries)
    queries, heads = rows // call.group, kv_head * call.group + rows % call.group
    columns = columns_of(call.layouts.query, 0)  # decoding holds a head in one part
    inside = (queries < call.queries)[:, None] & (columns < call.layouts.query.columns)
    query = at_head(query, call.layouts.query, batch, heads) + queries * call.layouts.query.row
    q = tl.load(query[:, None] + columns, inside, 0.0)
    first_seen, last_seen = (queries + lowest)[:, None], tl.minimum(queries + highest, end - 1)[:, None]

    values, row_max, row_sum = online_softmax.start(call)
    for step in tl.range(steps.first, steps.end):
        first_key = step * call.tiles.keys
        k = load_rows(key, call.layouts.key, first_key, end, call, of_keys=True)
        x = row_products((q,), k, None, call)
        if call.forms_logits:
            x *= call.scale
        keys = first_key + tl.arange(0, call.tiles.keys)[None, :]
        x = tl.where((keys >= first_seen) & (keys <= last_seen), x, HIDDEN)
        weights, values, row_max, row_sum = online_softmax.advance(x, values, row_max, row_sum, call)
        v = load_rows(value, call.layouts.value, first_key, end, call, of_keys=True)
        values = weighted_rows(weights, v, values, call)

    values, row_max, log_sum = online_softmax.finish(values, row_max, row_sum, call)
    out = at_head(out, call.layouts.out, part, heads) + queries * call.layouts.out.row
    tl.store(out[:, None] + columns, values[0], inside)
    if call.layouts.lse is not None:
        tl.store(
            at_head(lse, call.layouts.lse, part, heads) + queries, row_max + log_sum, queries < call.queries
        )
