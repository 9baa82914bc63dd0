"""Long chunks of prompts over a paged cache, on the forward kernel. Products set their pace, not memory."""

import jax
import jax.numpy as jnp

from pallas_kernels.common.chunks import Chunks, take
from pallas_kernels.common.contract import Inputs, Masks, Options
from pallas_kernels.common.softmax import add_sinks
from pallas_kernels.hopper.fwd import forward
from pallas_kernels.hopper.pages import QUERIES, Pages


def prefill(
    query: jax.Array,
    key_pages: jax.Array,
    value_pages: jax.Array,
    chunks: Chunks,
    options: Options,
    sinks: jax.Array | None,
) -> jax.Array:
    request, later, used = chunks.cut(QUERIES)
    # Rows start with their chunk, so only its last is short. That one sees the most keys, and goes first.
    count = chunks.counts[request]
    before = (count + -count % QUERIES) - QUERIES - later
    offset, queries = chunks.lengths[request] - count + before, jnp.minimum(count - before, QUERIES)
    pages = Pages(take(chunks.page_table, request), chunks.ends[request] - count + before, used[None])
    inputs, masks = Inputs(query[None], key_pages, value_pages), Masks(offset, queries, offset + queries)
    out, lse, *_ = forward(
        inputs, masks, options, query.dtype if sinks is None else jnp.float32, False, pages
    )
    if sinks is not None:
        out = add_sinks(out, lse, sinks, None)[0].astype(query.dtype)
    return chunks.gather(out, spare=-chunks.counts % QUERIES)
