"""dK and dV. A program keeps a tile of keys and values, and streams the queries that see it, head by head.

    S' = K Q',  dV += P' dO,  dP' = V dO',  dS' = P' (dP' - delta),  dK += dS' Q

Keys are the rows, so P' and dS' go from one product to the next in registers.
It can also add dS K to dQ, or store dS' in a workspace.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pallas_kernels.triton.memory import add_rows, at_head, store_rows
from pallas_kernels.triton.operands import (
    Head,
    head_of,
    less_centre,
    load_keys,
    load_queries,
    per_query_pointers,
)
from pallas_kernels.triton.products import row_products, scaled, weighted_rows, zeros
from pallas_kernels.triton.scores import d_logits_of, drop, per_key, per_query, positions, weights_of
from pallas_kernels.triton.tile_scheduler import own_tile, read_visits, visit


@triton.jit
def attention_bwd_dkdv(
    query: tensor,
    key: tensor,
    value: tensor,
    d_out: tensor,
    lse: tensor,
    delta: tensor,
    centre: tensor,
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
    d_key: tensor,
    d_value: tensor,
    d_query: tensor,
    workspace: tensor,
    call: constexpr,
) -> None:
    batch, share, tile = own_tile(call.heads // call.heads_a_program, call)
    arrays = band, bias, mask, query_segments, key_segments, query_words, key_words
    arrays += mod_queries, mod_keys, mod_tables, lse_remainder  # type: ignore[assignment]
    first_head, first_key = head_of(arrays, batch, share * call.heads_a_program, call), tile * call.tiles.keys

    k = load_keys(key, call.layouts.key, first_head, first_key, call)
    v = load_keys(value, call.layouts.value, first_head, first_key, call)
    centred = less_centre(k, 1.0, centre, first_head, call)
    dk, dv = zeros(call.tiles.keys, call.layouts.key), zeros(call.tiles.keys, call.layouts.value)
    for member in tl.range(call.heads_a_program):
        head = head_of(arrays, batch, first_head.number + member, call)
        steps = read_visits(visits, batch, head.number, tile, call)
        for step in tl.range(steps.first, steps.end):
            index, masked = visit(steps, step, call)
            first_query = index * call.tiles.queries
            block = positions(first_query, first_key, call)
            q = load_queries(query, call.layouts.query, head, first_query, call)
            do = load_queries(d_out, call.layouts.d_out, head, first_query, call)
            own_lse = tl.load(per_query_pointers(lse, call.layouts.lse, head, first_query, call))
            own_delta = tl.load(per_query_pointers(delta, call.layouts.delta, head, first_query, call))

            scores, d_weights = row_products(k, q, None, call), row_products(v, do, None, call)
            weights, slope = weights_of(scores, own_lse, masked, head, block, call)
            dv = weighted_rows(drop(weights, head, block, call), do, dv, call)
            d_logits = d_logits_of(weights, d_weights, own_delta, head, block, call)
            d_scores = (d_logits * slope).to(q[0].dtype)
            dk = weighted_rows(d_scores, q, dk, call)

            if call.layouts.d_query is not None:
                dq = weighted_rows(tl.trans(d_scores), centred, None, call)
                add_rows(d_query, call.layouts.d_query, batch, head.number, first_query, dq)
            if call.layouts.workspace is not None:
                pointers, inside = in_workspace(workspace, head, block, call)
                tl.store(pointers, d_scores, inside)

    # The compiler drops the products that only an absent result needs.
    if call.layouts.d_key is not None:
        store_rows(d_key, call.layouts.d_key, batch, share, first_key, scaled(dk, call.scale))
    if call.layouts.d_value is not None:
        store_rows(d_value, call.layouts.d_value, batch, share, first_key, scaled(dv, call.boost))


@triton.jit
def in_workspace(workspace: tensor, head: Head, block: tl.tuple, call: constexpr) -> tuple[tensor, tensor]:
    """A block's pointers, and which of them lie inside."""
    layout: constexpr = call.layouts.workspace
    queries, keys = per_query(block[0], call), per_key(block[1], call)
    pointers = at_head(workspace, layout, head.batch, head.number) + (keys * layout.row + queries)
    return pointers, (keys < layout.rows) & (queries < layout.columns)
