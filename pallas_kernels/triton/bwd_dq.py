"""dQ. A program keeps a tile of queries, and streams the keys that it sees.

    S = Q K',  dP = dO V',  dS = P (dP - delta),  dQ += dS K

With a workspace it reads dS from there, and only the last product is left.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pallas_kernels.triton.bwd_dkdv import in_workspace
from pallas_kernels.triton.memory import store_rows
from pallas_kernels.triton.operands import (
    head_of,
    less_centre,
    load_keys,
    load_queries,
    per_query_pointers,
)
from pallas_kernels.triton.products import product, row_products, scaled, weighted_rows, zeros
from pallas_kernels.triton.scores import d_logits_of, hide, positions, weights_of
from pallas_kernels.triton.tile_scheduler import own_tile, read_visits, visit


@triton.jit
def attention_bwd_dq(
    query: tensor,
    key: tensor,
    value: tensor,
    d_out: tensor,
    lse: tensor,
    delta: tensor,
    centre: tensor,
    centre_slope: tensor,
    workspace: tensor,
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
    d_query: tensor,
    call: constexpr,
) -> None:
    batch, number, tile = own_tile(call.heads, call)
    arrays = band, bias, mask, query_segments, key_segments, query_words, key_words
    arrays += mod_queries, mod_keys, mod_tables, lse_remainder  # type: ignore[assignment]
    head, first_query = head_of(arrays, batch, number, call), tile * call.tiles.queries
    steps = read_visits(visits, batch, number, tile, call)

    q = load_queries(query, call.layouts.query, head, first_query, call)
    do = load_queries(d_out, call.layouts.d_out, head, first_query, call)
    own_lse = tl.load(per_query_pointers(lse, call.layouts.lse, head, first_query, call))
    own_delta = tl.load(per_query_pointers(delta, call.layouts.delta, head, first_query, call))
    if call.layouts.centre_slope is not None:
        own_slope = tl.load(
            per_query_pointers(centre_slope, call.layouts.centre_slope, head, first_query, call)
        )
    dq = zeros(call.tiles.queries, call.layouts.key)
    factors = tl.full((call.tiles.queries,), 0, tl.float32)  # how often dq holds the keys' centre
    sums = tl.full((call.tiles.queries, 16), 0, tl.float32)  # of dS as rounded, in each column
    for step in tl.range(steps.first, steps.end):
        index, masked = visit(steps, step, call)
        first_key = index * call.tiles.keys
        block = positions(first_query, first_key, call)
        k = load_keys(key, call.layouts.key, head, first_key, call)
        if call.layouts.workspace is None:
            v = load_keys(value, call.layouts.value, head, first_key, call)
            scores, d_weights = row_products(q, k, None, call), row_products(do, v, None, call)
            weights, slope = weights_of(scores, own_lse, masked, head, block, call)
            d_logits = d_logits_of(weights, d_weights, own_delta, head, block, call)
            d_scores = d_logits * slope
            if call.layouts.centre_slope is not None:
                factors -= tl.sum(d_scores - d_logits * own_slope[:, None], 1)
        else:
            pointers, inside = in_workspace(workspace, head, block, call)
            # `bwd_dkdv` has other tiles, and wrote nothing where it saw nothing. Every step masks,
            # since Triton 3.6 fails to compile a branch between a load and a float32 product.
            d_scores = hide(tl.load(pointers, inside, 0.0).to(tl.float32), 0.0, head, block, call)
        dq = weighted_rows(d_scores, k, dq, call)
        sums = product(d_scores, tl.full((call.tiles.keys, 16), 1, tl.float32).to(k[0].dtype), sums, call)

    factors += tl.max(sums, 1)
    dq = less_centre(dq, factors[:, None], centre, head, call)
    store_rows(d_query, call.layouts.d_query, batch, number, first_query, scaled(dq, call.scale))
