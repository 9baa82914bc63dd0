"""Ulysses: an all-to-all gives each rank the whole sequence for some heads, and another undoes it."""

import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn.arguments import Call
from jaxattn.context_parallel.all_gather import gather_sequence
from jaxattn.context_parallel.layouts import from_zigzag, to_zigzag
from jaxattn.context_parallel.partial_sums import Result
from jaxattn.errors import InputError
from pallas_kernels.contract import Inputs


def split_by_heads(call: Call, axis_name: Hashable, *, zigzag: bool) -> Call:
    """This rank's heads of the call, over the whole sequence in natural order."""
    count, (query, key, value, _) = lax.axis_size(axis_name), call.inputs
    heads, kv_heads = query.shape[2], key.shape[2]
    _check_heads(heads, count, axis_name)

    def exchange(x: jax.Array) -> jax.Array:
        x = lax.all_to_all(x, axis_name, split_axis=2, concat_axis=1, tiled=True)
        return from_zigzag(x, count) if zigzag else x

    def my_heads(x: jax.Array | None, axis: int) -> jax.Array | None:
        first = lax.axis_index(axis_name) * (heads // count)
        return None if x is None else lax.dynamic_slice_in_dim(x, first, heads // count, axis)

    def whole(ids: jax.Array | None) -> jax.Array | None:
        return None if ids is None else gather_sequence(ids, axis_name, zigzag=zigzag)

    # Ranks that share a key/value head each get a copy of it.
    copies = count // math.gcd(count, kv_heads)
    inputs = Inputs(exchange(query), *(exchange(jnp.repeat(x, copies, axis=2)) for x in (key, value)))
    masks = call.masks._replace(
        query_segments=whole(call.masks.query_segments),
        key_segments=whole(call.masks.key_segments),
        dropout_seeds=my_heads(call.masks.dropout_seeds, 1),
    )
    return Call(inputs, my_heads(call.sinks, 0), masks, call.options)


def split_by_sequence(result: Result, axis_name: Hashable, *, zigzag: bool) -> Result:
    def exchange(x: jax.Array, length_axis: int, head_axis: int) -> jax.Array:
        x = to_zigzag(x, lax.axis_size(axis_name), axis=length_axis) if zigzag else x
        return lax.all_to_all(x, axis_name, split_axis=length_axis, concat_axis=head_axis, tiled=True)

    return exchange(result[0], 1, 2), exchange(result[1], 2, 1)


def _check_heads(heads: int, count: int, axis_name: Hashable) -> None:
    if heads % count:
        divisors = [size for size in range(1, heads + 1) if heads % size == 0]
        nearest = [size for size in divisors if size < count][-1:] + [x for x in divisors if x > count][:1]
        raise InputError(
            f"The ulysses strategy cannot split {heads} query heads over the {count} devices of axis "
            f"{axis_name!r}; the nearest axis size that would fit: {' or '.join(map(str, nearest))}. "
            'strategy="ring" takes any number of heads.'
        )
