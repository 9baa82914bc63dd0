"""`paged_attention`: a mixed batch of prompts' chunks and single tokens, over a cache in pages.

It runs on the decoding kernels, whose rows each have a few queries. One launch takes the requests with one
token. Another takes the chunks, cut from their ends into rows of `TILE` tokens. Where a family has a
`prefill`, a third launch takes the long ones, unless the pages are in fp8.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxattn.attention import arguments, decode, dispatch, fp8_cache, sharding
from jaxattn.errors import InputError
from jaxattn.hardware import current_hardware
from pallas_kernels.common.chunks import Chunks, owners, take
from pallas_kernels.common.contract import LEAST_PAGE, Options
from pallas_kernels.common.varying import vary_together

TILE = decode.MAX_QUERIES
SHORT = 64  # tokens, up to which splitting the keys should gain more than larger tiles; an estimate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Requests:
    """Where each request's keys lie, and which of the tokens are its own."""

    page_table: jax.Array
    lengths: jax.Array
    query_lengths: jax.Array
    most_chunks: int = dataclasses.field(metadata={"static": True})
    """How many may have several tokens. With 0, token i is request i's, and an idle one has length 0."""


def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    lengths: arguments.Integers,
    query_lengths: arguments.Integers,
    *,
    scale: float | jax.Array | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    implementation: str | None = None,
) -> Float[Array, "tokens heads dim"]:
    """Causal attention of each request's newest tokens, at a cost that follows the tokens in use.

    The pages already hold the new tokens. What the unused slots, pages and entries of the table hold reaches
    nothing, but a request's pages behind its window must be finite. There is no gradient.

    Args:
        query: [tokens, heads, dim]: the requests' new tokens end to end. Rows past their sum give 0.
        key_pages: [pages, page_size, kv_heads, dim], in the query's dtype or in float8_e4m3fn. The kernels
            take page sizes that are multiples of 16.
        value_pages: like `key_pages`.
        page_table: [requests, most pages]: each request's pages, in order. Requests may share pages.
        lengths: [requests], each one's tokens, the new ones included. May be traced.
        query_lengths: [requests], the new tokens of each, which may be 0. May be traced.
        scale: 1 / sqrt(dim) by default.
        local_window_size: how many keys a query sees to the left of its own position, or (left, right).
        logits_soft_cap: the logits become `cap * tanh(logits / cap)`.
        sinks: [heads], a logit for each head that joins the softmax and has no value.
        key_scale: a scalar or [kv_heads], by which fp8 pages are multiplied. 1 by default. May be traced.
        value_scale: the same for `value_pages`.
        implementation: "hopper", "triton", "turing", "xla" or "auto".

    Raises:
        InputError: an argument is wrong.
        UnsupportedError: the named implementation cannot take the call.
    """
    query = arguments.float_array("query", query)
    key_pages, value_pages = (
        fp8_cache.pages("key_pages", key_pages),
        fp8_cache.pages("value_pages", value_pages),
    )
    if query.ndim != 3 or key_pages.ndim != 4 or value_pages.shape != key_pages.shape:
        raise InputError(
            f"query has shape {query.shape}, key_pages {key_pages.shape} and value_pages "
            f"{value_pages.shape}; pass [tokens, heads, dim], and twice [pages, page_size, kv_heads, dim]."
        )
    requests = _checked_requests(page_table, lengths, query_lengths, len(query), *key_pages.shape[:2])
    return attend_pages(
        query,
        key_pages,
        value_pages,
        requests,
        scale=scale,
        local_window_size=local_window_size,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        key_scale=key_scale,
        value_scale=value_scale,
        implementation=implementation,
    )


def attend_pages(
    query: jax.Array,
    key_pages: jax.Array,
    value_pages: jax.Array,
    requests: Requests,
    *,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    implementation: str | None = None,
    **options: Any,
) -> jax.Array:
    """`paged_attention` for a caller that has checked its requests."""
    hardware = current_hardware(query, key_pages, value_pages)
    scales = fp8_cache.scales(key_pages, value_pages, key_scale, value_scale)
    samples = (x[:1] if scales is None else x[:1].astype(query.dtype) for x in (key_pages, value_pages))
    call = arguments.parse(hardware, query, *samples, is_causal=True, **options)
    rows = jax.ShapeDtypeStruct(
        (len(query) // TILE + len(requests.lengths), TILE, *query.shape[1:]), query.dtype
    )
    reasons, reason = decode.refusals(rows, key_pages, call.options), None  # type: ignore[arg-type]
    if key_pages.shape[1] % LEAST_PAGE:
        reason = f"the page size {key_pages.shape[1]} is no multiple of {LEAST_PAGE}"
    if any(
        sharding.split_mesh(key_pages, kind)
        for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit)
    ):
        reason = "the pages lie on several devices, outside shard_map"
    reasons = {name: own or (None if name == "xla" else reason) for name, own in reasons.items()}
    family = dispatch.choose_among(reasons, implementation, hardware, query.dtype)
    operands = call.inputs.query[0], key_pages, value_pages, requests, call.sinks, scales
    return _attend(family, call.options, *vary_together(operands))


# Jitted, so a model traces and compiles the kernels once for all of its layers.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
@functools.partial(jax.jit, static_argnums=(0, 1))
def _attend(
    family: str,
    options: Options,
    query: jax.Array,
    key_pages: jax.Array,
    value_pages: jax.Array,
    requests: Requests,
    sinks: jax.Array | None,
    scales: jax.Array | None,
) -> jax.Array:
    def run(rows: jax.Array, table: jax.Array, lengths: jax.Array) -> jax.Array:
        return decoder.decode(rows, key_pages, value_pages, lengths, options, table, sinks, scales)

    decoder, tokens, table = decode.decoder(family), len(query), requests.page_table
    if not requests.most_chunks:
        return run(query[:, None], table, requests.lengths)[:, 0]

    lengths = jnp.clip(requests.lengths, 0, table.shape[1] * key_pages.shape[1])
    counts = jnp.clip(requests.query_lengths, 0, tokens)
    ends = jnp.cumsum(counts)
    owner = owners(ends, tokens)
    count = jnp.where(jnp.arange(tokens, dtype=jnp.int32) < ends[-1], counts[owner], 0)
    count = jax.lax.optimization_barrier(count)[:, None, None]  # of each token's request; see `take`

    def chunks(shortest: int, longest: int) -> Chunks:
        own = jnp.where((counts >= shortest) & (counts <= longest), counts, 0)
        most = max(min(requests.most_chunks, tokens // shortest), 1)
        return Chunks(table, lengths, ends, own, tokens, most, longest)

    def in_tiles(chunks: Chunks) -> jax.Array:
        request, later, used = chunks.cut(TILE)
        # A first tile reaches back before its request's tokens. Those rows are never read.
        own = (ends[request] - later - TILE)[:, None] + jnp.arange(TILE, dtype=jnp.int32)
        is_used = jnp.arange(len(request), dtype=jnp.int32) < used
        tile_lengths = jnp.where(is_used, jnp.maximum(lengths[request] - later, 0), 0)
        return chunks.gather(run(take(query, own), take(table, request), tile_lengths))

    singles = run(take(query, ends - 1)[:, None], table, jnp.where(counts == 1, lengths, 0))
    prefill = getattr(decoder, "prefill", None) if scales is None else None
    short = tokens if prefill is None else min(SHORT, tokens)
    out = jnp.where(count > 1, in_tiles(chunks(2, short)), take(singles[:, 0], owner))
    if prefill is not None and short < tokens:
        long = prefill(query, key_pages, value_pages, chunks(short + 1, tokens), options, sinks)
        out = jnp.where(count > short, long, out)
    return jnp.where(count > 0, out, 0)


_attend.defvjp(_refuse := decode.refusing_derivatives("paged_attention"), _refuse)


def _checked_requests(
    table: Any, lengths: Any, counts: Any, tokens: int, pages: int, page_size: int
) -> Requests:
    """Values on the host are checked. Those on a device are clamped, since reading them would stall it."""
    shape = arguments.as_array("page_table", table).shape
    if len(shape) != 2 or not min(shape) or shape[1] * page_size > 2**30 or lengths is None or counts is None:
        raise InputError(
            f"page_table has shape {shape}; pass [requests, most pages] for at most 2**30 tokens a request, "
            "with lengths and query_lengths of [requests]."
        )
    checked = (
        arguments.saturated(arguments.integers("page_table", table, shape, "[requests, most pages]")),
        arguments.lengths("lengths", lengths, shape[0], shape[1] * page_size),
        arguments.lengths("query_lengths", counts, shape[0], tokens),
    )
    table, lengths, counts = (
        None if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)) else np.asarray(x)
        for x in (table, lengths, counts)
    )
    if counts is not None and counts.sum() > tokens:
        raise InputError(f"query_lengths add up to {counts.sum()}, and query has {tokens} tokens.")
    if counts is not None and lengths is not None and (counts > lengths).any():
        raise InputError("A request's query_lengths is above its lengths, which count the new tokens too.")
    if table is not None and lengths is not None:
        used = table[np.arange(shape[1]) * page_size < lengths.reshape(-1, 1)]
        for page in used[(used < 0) | (used >= pages)][:1]:
            raise InputError(f"page_table holds {page} among a request's pages, and there are {pages}.")
    is_decoding = counts is not None and tokens == shape[0] and (counts == 1).all()
    return Requests(*checked, most_chunks=0 if is_decoding else max(min(shape[0], tokens // 2), 1))  # type: ignore[arg-type]
