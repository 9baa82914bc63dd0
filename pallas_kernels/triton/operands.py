"""A call's operands: as the kernels take them, and as a program finds its own head in them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pallas_kernels.common import dropout, masking
from pallas_kernels.common.contract import Inputs, Masks, Options
from pallas_kernels.triton import tiles
from pallas_kernels.triton.memory import at_head, load_rows
from pallas_kernels.triton.params import mod_parts
from pallas_kernels.triton.products import Parts
from pallas_kernels.triton.tile_scheduler import table


def operands_of(inputs: Inputs, masks: Masks, options: Options) -> dict[str, Any]:
    """The inputs, and what `head_of` takes."""
    queries, keys = inputs.query.shape[1], inputs.key.shape[1]
    labels: dict[str, jax.Array] = {}
    if masks.query_segments is not None and masks.key_segments is not None:
        labels.update(query_segments=masks.query_segments[:, None], key_segments=masks.key_segments[:, None])
    if masks.dropout_seeds is not None:
        labels["query_words"], labels["key_words"] = dropout.words(masks.dropout_seeds, queries, keys)
    return {
        **inputs._asdict(),
        **{name: whole_tiles(x) for name, x in labels.items()},
        **{f"mod_{name}": _joined(parts) for name, parts in mod_parts(masks, queries, keys).items() if parts},
        "band": table(*masking.band(masks, options, queries, keys)).reshape(-1, 1, 4),
        "mask": None if masks.dense is None else masks.dense.astype(jnp.int8),
    }


def _joined(parts: dict[str, jax.Array]) -> jax.Array:
    outer = jnp.broadcast_shapes(*(x.shape[:2] for x in parts.values()))
    words = [jax.lax.bitcast_convert_type(x, jnp.int32) for x in parts.values()]
    return jnp.concatenate([jnp.broadcast_to(x, (*outer, x.shape[2])) for x in words], 2)


def whole_tiles(x: jax.Array) -> jax.Array:
    """Pads [batch, heads, length], so that a kernel loads it aligned and with no mask."""
    return jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % tiles.LARGEST)))


class Head(NamedTuple):
    """One query head of one batch row: its `masking.Band`, and where its part of each operand starts."""

    batch: tensor
    number: tensor
    lowest: tensor
    highest: tensor
    queries: tensor
    keys: tensor
    bias: tensor
    mask: tensor
    query_segments: tensor
    key_segments: tensor
    query_words: tensor
    key_words: tensor
    mod_queries: tensor
    mod_keys: tensor
    mod_tables: tensor
    lse_remainder: tensor  # in a backward pass


@triton.jit
def head_of(arrays: tl.tuple, batch: tensor, number: tensor, call: constexpr) -> Head:
    band, bias, mask, query_segments, key_segments, query_words, key_words = arrays[:7]
    mod_queries, mod_keys, mod_tables, lse_remainder = arrays[7:]
    band = at_head(band, call.layouts.band, batch, number)
    return Head(
        batch,
        number,
        tl.load(band),
        tl.load(band + 1),
        tl.load(band + 2),
        tl.load(band + 3),
        at_head(bias, call.layouts.bias, batch, number),
        at_head(mask, call.layouts.mask, batch, number),
        at_head(query_segments, call.layouts.query_segments, batch, number),
        at_head(key_segments, call.layouts.key_segments, batch, number),
        at_head(query_words, call.layouts.query_words, batch, number),
        at_head(key_words, call.layouts.key_words, batch, number),
        at_head(mod_queries, call.layouts.mod_queries, batch, number),
        at_head(mod_keys, call.layouts.mod_keys, batch, number),
        at_head(mod_tables, call.layouts.mod_tables, batch, number),
        at_head(lse_remainder, call.layouts.lse_remainder, batch, number),
    )


@triton.jit
def load_queries(array: tensor, layout: constexpr, head: Head, first: tensor, call: constexpr) -> Parts:
    """A tile of Q or dO."""
    start = at_head(array, layout, head.batch, head.number)
    return load_rows(start, layout, first, head.queries, call, of_keys=False)


@triton.jit
def load_keys(array: tensor, layout: constexpr, head: Head, first: tensor, call: constexpr) -> Parts:
    """A tile of K or V."""
    start = at_head(array, layout, head.batch, head.number // call.group)
    return load_rows(start, layout, first, head.keys, call, of_keys=True)


@triton.jit
def less_centre(x: Parts, factors: tensor, centre: tensor, head: Head, call: constexpr) -> Parts:
    """`x` less `factors` times the keys' centre, in its own dtype."""
    layout: constexpr = call.layouts.key
    start = at_head(centre, call.layouts.centre, head.batch, head.number)
    parts: Parts = ()
    for part in tl.static_range(layout.parts):
        columns = layout.start(part) + tl.arange(0, layout.width(part))
        own = tl.load(start + columns, columns < layout.columns, 0.0).to(tl.float32)[None, :]
        parts += ((x[part] - factors * own).to(x[part].dtype),)
    return parts


@triton.jit
def per_query_pointers(
    array: tensor, layout: constexpr, head: Head, first: tensor, call: constexpr
) -> tensor:
    """Into [batch, heads, queries]."""
    return at_head(array, layout, head.batch, head.number) + first + tl.arange(0, call.tiles.queries)
