"""The forward pass, as in FlashAttention-2: a program keeps a tile of queries, and streams K and V.

S = Q K',  P = exp(S - row_max),  O = O * rescale + P V
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike
from triton.language import constexpr, tensor

from pallas_kernels.common.contract import Inputs, Masks, Options, Outputs, adds_to_logits
from pallas_kernels.common.softmax import lse_and_remainder
from pallas_kernels.triton import online_softmax
from pallas_kernels.triton.launch import Launch
from pallas_kernels.triton.memory import store_rows
from pallas_kernels.triton.online_softmax import HIDDEN
from pallas_kernels.triton.operands import (
    head_of,
    load_keys,
    load_queries,
    operands_of,
    per_query_pointers,
)
from pallas_kernels.triton.params import Params
from pallas_kernels.triton.products import Parts, row_products, weighted_rows
from pallas_kernels.triton.scores import drop, hide_if, logits_of, positions
from pallas_kernels.triton.tile_scheduler import own_tile, read_visits, visit, visits_of_tiles


def forward(
    inputs: Inputs, masks: Masks, options: Options, out_dtype: DTypeLike, with_remainder: bool
) -> Outputs:
    call = Params.of("forward", inputs, masks, options)
    per_query = jax.ShapeDtypeStruct((call.batch, call.heads, call.queries), jnp.float32)
    shapes = {"out": jax.ShapeDtypeStruct(inputs.out_shape, out_dtype), "lse": per_query}
    if with_remainder:
        shapes["out_remainder"] = shapes["out"]
    if adds_to_logits(inputs, options):  # `lse` is then without it
        shapes["row_max"] = per_query
    launch = Launch(
        attention_forward, call, options.hardware, call.batch * call.heads * call.query_tiles, shapes
    )
    results = launch(operands_of(inputs, masks, options) | {"visits": visits_of_tiles(masks, options, call)})
    if adds_to_logits(inputs, options):
        results["lse"], results["lse_remainder"] = lse_and_remainder(results.pop("row_max"), results["lse"])
    return Outputs(**results)


@triton.jit
def attention_forward(
    query: tensor,
    key: tensor,
    value: tensor,
    visits: tensor,
    band: tensor,
    bias: tensor,
    mask: tensor,
    query_segments: tensor,
    key_segments: tensor,
    query_words: tensor,
    key_words: tensor,
    mod_queries: tensor,
    mod_keys: tensor,
    mod_tables: tensor,
    lse_remainder: tensor,
    out: tensor,
    out_remainder: tensor,
    lse: tensor,
    row_max: tensor,
    call: constexpr,
) -> None:
    batch, number, tile = own_tile(call.heads, call)
    arrays = band, bias, mask, query_segments, key_segments, query_words, key_words
    arrays += mod_queries, mod_keys, mod_tables, lse_remainder  # type: ignore[assignment]
    head, first_query = head_of(arrays, batch, number, call), tile * call.tiles.queries
    steps = read_visits(visits, batch, number, tile, call)

    q = load_queries(query, call.layouts.query, head, first_query, call)
    values, largest, row_sum = online_softmax.start(call)
    for step in tl.range(steps.first, steps.end):
        index, masked = visit(steps, step, call)
        first_key = index * call.tiles.keys
        block = positions(first_query, first_key, call)
        x = row_products(q, load_keys(key, call.layouts.key, head, first_key, call), None, call)
        if call.forms_logits:
            x = logits_of(x, head, block, call)[0]
        x = hide_if(masked, x, HIDDEN, head, block, call)
        weights, values, largest, row_sum = online_softmax.advance(x, values, largest, row_sum, call)
        v = load_keys(value, call.layouts.value, head, first_key, call)
        values = weighted_rows(drop(weights, head, block, call), v, values, call)

    values, largest, log_sum = online_softmax.finish(values, largest, row_sum, call)
    store_rows(out, call.layouts.out, batch, number, first_query, values)
    if call.layouts.out_remainder is not None:
        remainder: Parts = ()
        for part in tl.static_range(len(values)):
            remainder += (values[part] - values[part].to(q[0].dtype).to(tl.float32),)
        store_rows(out_remainder, call.layouts.out_remainder, batch, number, first_query, remainder)
    inside = first_query + tl.arange(0, call.tiles.queries) < call.queries
    if call.layouts.row_max is None:
        log_sum += largest
    else:
        tl.store(per_query_pointers(row_max, call.layouts.row_max, head, first_query, call), largest, inside)
    tl.store(per_query_pointers(lse, call.layouts.lse, head, first_query, call), log_sum, inside)
