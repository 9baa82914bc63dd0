"""Checks the arguments of an attention call, and puts them in the form that kernel families take."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxattn.attention import mods
from jaxattn.errors import InputError
from pallas_kernels.common import dropout
from pallas_kernels.common.contract import Hardware, Inputs, Masks, Options
from pallas_kernels.common.masking import MAX_POSITION

FLOAT_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)

type Integers = ArrayLike | Sequence[int]


class Call(NamedTuple):
    inputs: Inputs
    sinks: jax.Array | None
    masks: Masks
    options: Options


def parse(
    hardware: Hardware,
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: Any = None,
    query_offset: Any = 0,
    segment_ids: Any = None,
    logits_soft_cap: Any = None,
    sinks: Any = None,
    dropout_rate: Any = 0.0,
    dropout_rng: Any = None,
    score_mod: Any = None,
    mask_mod: Any = None,
) -> Call:
    """Takes the arguments of `dot_product_attention` that say what to compute."""
    query, key, value = _query_key_value(query, key, value)
    batch, queries, heads, dim = query.shape
    scores = (batch, heads, queries, key.shape[1])
    left, right = _window(local_window_size)
    if _flag("is_causal", is_causal):
        right = min(right or 0, 0)
    if isinstance(scale, jax.core.Tracer) and scale.shape == ():  # a kernel compiles its scale in
        query, scale = _scaled(query, scale), 1.0
    options = Options(
        hardware=hardware,
        scale=dim**-0.5 if scale is None else _number("scale", scale),
        left=left,
        right=right,
        soft_cap=_soft_cap(logits_soft_cap),
        dropout_rate=_dropout_rate(dropout_rate),
        precision=jax.config.jax_default_matmul_precision,
    )
    offset = _offset(query_offset, batch)
    masks = Masks(
        offset,
        lengths("query_seq_lengths", query_seq_lengths, batch, queries),
        lengths("key_value_seq_lengths", key_value_seq_lengths, batch, key.shape[1]),
        *_segments(segment_ids, scores),
        dense=_mask(mask, scores),
        dropout_seeds=_dropout_seeds(dropout_rng, scores, offset) if options.dropout_rate else None,
    )
    call = Call(Inputs(query, key, value, _bias(bias, scores)), _sinks(sinks, heads), masks, options)
    return with_mods(call, score_mod, mask_mod, query_offset)


def with_mods(call: Call, score_mod: Any, mask_mod: Any, query_offset: Any, shards: int = 1) -> Call:
    """The call's sequences may be one of several `shards`. The mods' operands are for the whole."""
    (batch, queries, heads, _), offset = call.inputs.query.shape, call.masks.query_offset
    scores = batch, heads, queries * shards, call.inputs.key.shape[1] * shards
    if offset is not None and isinstance(query_offset, int):  # so that the mask is still known while tracing
        offset = np.int32(np.clip(query_offset, -MAX_POSITION, MAX_POSITION))  # type: ignore[assignment]
    program, operands = mods.lower(score_mod, mask_mod, scores, offset)
    options = dataclasses.replace(call.options, mods=program)
    return call._replace(masks=call.masks._replace(mods=operands), options=options)


def with_first_batch(call: Call, first_batch: Any, dropout_rng: Any) -> Call:
    """For a shard of a batch: its dropout is that of the rows from the global index `first_batch` on."""
    if call.masks.dropout_seeds is None:
        return call
    (batch, _, heads, _), offset = call.inputs.query.shape, call.masks.query_offset
    seeds = dropout.seeds(
        dropout_rng, batch, heads, first_batch=first_batch, first_query=0 if offset is None else offset
    )
    return call._replace(masks=call.masks._replace(dropout_seeds=seeds))


def as_array(name: str, x: Any) -> jax.Array:
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} is a {type(x).__name__}; pass an array of numbers. ({error})") from None


def float_array(name: str, x: Any) -> jax.Array:
    x = as_array(name, x)
    if x.dtype not in FLOAT_DTYPES:
        raise InputError(f"{name} has dtype {x.dtype}; cast it to float32, bfloat16 or float16.")
    return x


def _query_key_value(query: Any, key: Any, value: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    arrays = {"query": query, "key": key, "value": value}
    for name, x in arrays.items():
        x = float_array(name, x)
        if x.ndim not in (3, 4) or not 0 < min(x.shape) <= max(x.shape) <= MAX_POSITION:
            raise InputError(
                f"{name} has shape {x.shape}; pass [batch, length, heads, head_dim] or "
                "[length, heads, head_dim], with each size at least 1 and below 2**30."
            )
        arrays[name] = x if x.ndim == 4 else x[None]
    query, key, value = arrays.values()
    if not query.dtype == key.dtype == value.dtype:
        raise InputError(
            f"query, key and value have dtypes {query.dtype}, {key.dtype} and {value.dtype}; "
            "cast them to one dtype."
        )
    if key.shape[:3] != value.shape[:3]:
        raise InputError(
            f"key has shape {key.shape} and value {value.shape}; "
            "give them the same shape, but for the head dim."
        )
    for axis, what in ((0, "batch size"), (3, "head dim")):
        if query.shape[axis] != key.shape[axis]:
            raise InputError(
                f"query has {what} {query.shape[axis]} and key {key.shape[axis]}; make them equal. "
                f"The shapes {query.shape} and {key.shape} are read as [batch, length, heads, head_dim]."
            )
    if query.shape[2] % key.shape[2]:
        raise InputError(
            f"{query.shape[2]} query heads cannot share {key.shape[2]} key/value heads evenly; make the "
            f"first a multiple of the second. {query.shape} is read as [batch, length, heads, head_dim]."
        )
    return query, key, value


def _scaled(query: jax.Array, scale: jax.Array) -> jax.Array:
    """What is not finite bypasses the product, so that NaN in padding stays out of the scale's gradient."""
    finite = jnp.isfinite(query)
    product = jnp.where(finite, query, 0).astype(jnp.float32) * scale.astype(jnp.float32)
    return jnp.where(finite, product.astype(query.dtype), query)


def _static(name: str, x: Any) -> Any:
    if isinstance(x, jax.core.Tracer):
        raise InputError(f"{name} is traced, but it is compiled into the kernel; make it a static argument.")
    return x.item() if isinstance(x, np.generic | np.ndarray | jax.Array) and x.ndim == 0 else x


def _flag(name: str, x: Any) -> bool:
    if not isinstance(x := _static(name, x), int | None):
        raise InputError(f"{name} is {x!r}; pass True or False.")
    return bool(x)


def _number(name: str, x: Any) -> float:
    x = _static(name, x)
    if isinstance(x, bool) or not isinstance(x, numbers.Real) or not math.isfinite(x):
        raise InputError(f"{name} is {x!r}; pass a finite number.")
    return float(x)


def _soft_cap(cap: Any) -> float | None:
    if cap is not None and (cap := _number("logits_soft_cap", cap)) <= 0:
        raise InputError(f"logits_soft_cap is {cap}; pass a number above 0, or None for no cap.")
    return cap


def _dropout_rate(rate: Any) -> float:
    if not 0 <= (rate := _number("dropout_rate", rate)) < 1:
        raise InputError(f"dropout_rate is {rate}; pass a number from 0 up to, but not including, 1.")
    return rate


def _window(size: Any) -> tuple[int | None, int | None]:
    if size is None:
        return None, None
    sides = [
        _static("local_window_size", x) for x in (size if isinstance(size, tuple | list) else [size] * 2)
    ]
    if len(sides) != 2 or not all(isinstance(side, int) and not isinstance(side, bool) for side in sides):
        raise InputError(f"local_window_size is {size!r}; pass an int or a (left, right) pair of ints.")
    left, right = (max(side, -MAX_POSITION) if side < MAX_POSITION else None for side in sides)
    return left, right


def refuse_beyond_int32(name: str, x: Any) -> None:
    """JAX would wrap such NumPy values around, without a word."""
    if isinstance(x, np.ndarray) and x.dtype.kind in "iuO":
        for value in x[(x < -(2**31)) | (x >= 2**31)][:1]:
            raise InputError(f"{name} holds {value}; pass values that fit in an int32.")


def integers(name: str, x: Any, shape: tuple[int, ...], meaning: str) -> jax.Array:
    refuse_beyond_int32(name, x)
    x = as_array(name, x)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise InputError(f"{name} has dtype {x.dtype}; pass integers.")
    if x.shape != shape and (1, *x.shape) != shape:  # an unbatched call may leave the batch axis out
        raise InputError(f"{name} has shape {x.shape}; pass {meaning}, here {shape}.")
    return x.reshape(shape)


def saturated(x: jax.Array) -> jax.Array:
    """Any integers as int32, with those beyond its range at its ends."""
    limits = jnp.iinfo(x.dtype)
    low, high = (np.asarray(end, x.dtype) for end in (max(limits.min, -(2**31)), min(limits.max, 2**31 - 1)))
    return jnp.clip(x, low, high).astype(jnp.int32)


def _ids(x: jax.Array) -> jax.Array:
    """Any integers as int32. Ids beyond its range, such as hashes, are hashed once more to stay apart."""
    low = x.astype(jnp.int32)
    if x.dtype.itemsize < 8:
        return low
    high = ((x.astype(jnp.int64) - low.astype(jnp.int64)) >> 32).astype(jnp.int32)
    return low + high * np.int32(0x61C88647)


def _offset(offset: Any, batch: int) -> jax.Array | None:
    if offset is None or (isinstance(offset, numbers.Integral) and offset == 0):
        return None
    if not isinstance(offset, tuple | list) and np.ndim(offset) == 0:
        offset = (jnp if isinstance(offset, jax.Array) else np).broadcast_to(offset, (batch,))
    return saturated(integers("query_offset", offset, (batch,), "an int or [batch]"))


def lengths(name: str, x: Any, batch: int, limit: int) -> jax.Array | None:
    if x is None:
        return None
    checked = integers(name, x, (batch,), "[batch]")
    # Values on a device are clamped instead: reading them here would stall it.
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)):
        for length in np.ravel(x):
            if not 0 <= length <= limit:
                raise InputError(f"{name} holds {length}; pass lengths from 0 to the array's {limit}.")
    return saturated(checked)


def _segments(ids: Any, scores: tuple[int, int, int, int]) -> tuple[jax.Array | None, jax.Array | None]:
    if ids is None:
        return None, None
    batch, _, queries, keys = scores
    is_pair = isinstance(ids, tuple) or (isinstance(ids, list) and all(hasattr(x, "shape") for x in ids))
    if len(ids) != 2 if is_pair else queries != keys:
        raise InputError(
            f"segment_ids cannot describe {queries} queries and {keys} keys; "
            "pass a (query_ids, key_ids) pair of [batch, length] arrays."
        )
    query_ids, key_ids = ids if is_pair else (ids, ids)
    return (
        _ids(integers("segment_ids", query_ids, (batch, queries), "[batch, query length]")),
        _ids(integers("segment_ids", key_ids, (batch, keys), "[batch, key length]")),
    )


def _over_scores(name: str, x: jax.Array, scores: tuple[int, ...]) -> jax.Array:
    shape = (1,) * (4 - x.ndim) + x.shape
    if x.ndim > 4 or any(size not in (1, full) for size, full in zip(shape, scores, strict=True)):
        raise InputError(
            f"{name} has shape {x.shape}; pass one that broadcasts to [batch, heads, queries, keys], "
            f"here {scores}."
        )
    return x.reshape(shape)


def _bias(bias: Any, scores: tuple[int, ...]) -> jax.Array | None:
    if bias is None:
        return None
    bias = as_array("bias", bias)
    if bias.dtype == jnp.bool:
        raise InputError("bias has dtype bool; pass it as mask, or make it an additive float.")
    if jnp.issubdtype(bias.dtype, jnp.integer) or bias.dtype == jnp.float64:
        bias = bias.astype(jnp.float32)
    return _over_scores("bias", float_array("bias", bias), scores)


def _mask(mask: Any, scores: tuple[int, ...]) -> jax.Array | None:
    if mask is None:
        return None
    if (mask := as_array("mask", mask)).dtype != jnp.bool:
        raise InputError(
            f"mask has dtype {mask.dtype}; pass booleans, True where a key is visible. "
            "An additive mask goes in bias."
        )
    return _over_scores("mask", mask, scores)


def _sinks(sinks: Any, heads: int) -> jax.Array | None:
    if sinks is None:
        return None
    if (sinks := float_array("sinks", sinks)).shape != (heads,):
        raise InputError(
            f"sinks has shape {sinks.shape}; pass one logit for each query head, here ({heads},)."
        )
    return sinks.astype(jnp.float32)


def _dropout_seeds(rng: Any, scores: tuple[int, ...], offset: jax.Array | None) -> jax.Array:
    key = dropout_key(rng, "dropout_rate is above 0 and dropout_rng")
    return dropout.seeds(key, *scores[:2], first_query=0 if offset is None else offset)


def dropout_key(rng: Any, subject: str = "dropout_rng") -> jax.Array:
    if isinstance(rng, jax.Array | np.ndarray):
        is_key = jnp.issubdtype(rng.dtype, jax.dtypes.prng_key) and rng.shape == ()
        if is_key or (rng.dtype == np.uint32 and rng.shape == jax.eval_shape(jax.random.PRNGKey, 0).shape):
            return jnp.asarray(rng)
        found = f"{rng.dtype}{list(rng.shape)}"
    else:
        found = repr(rng) if isinstance(rng, numbers.Number | None) else f"a {type(rng).__name__}"
    raise InputError(
        f"{subject} is {found}; pass one key, such as jax.random.key(0), or rngs.dropout() from Flax's Rngs."
    )
