"""`decode_attention`: a few new tokens a row against a KV cache."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NoReturn, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxattn.attention import arguments, dispatch, partitioning, sharding
from jaxattn.errors import InputError
from jaxattn.hardware import current_hardware
from pallas_kernels.common.contract import Decoder, Inputs, Options
from pallas_kernels.common.varying import vary_together

MAX_QUERIES = 16

_LAYOUTS = (sharding.INPUTS, "b", "bh"), "b.h"


def decode_attention(
    query: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike,
    lengths: arguments.Integers,
    *,
    scale: float | jax.Array | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    implementation: str | None = None,
) -> Float[Array, "*batch queries heads dim"]:
    """Causal attention of each row's newest tokens, at a cost that follows `lengths`, not the cache's size.

    The cache already holds the new tokens: query i of a row lies at position `length - queries + i`.
    A query before position 0 gives 0, and what the unused slots hold reaches nothing. There is no gradient.

    Args:
        query: [batch, queries, heads, dim] with 1 to 16 queries, in float32, bfloat16 or float16.
        key_cache: [batch, slots, kv_heads, dim]; `heads` is a multiple of `kv_heads`.
        value_cache: like `key_cache`, its head dim included.
        lengths: [batch], the slots in use, with the new tokens. May be traced.
        scale: 1 / sqrt(dim) by default.
        local_window_size: how many keys a query sees to the left of its own position, or (left, right).
        logits_soft_cap: the logits become `cap * tanh(logits / cap)`.
        sinks: [heads], a logit for each head that joins the softmax and has no value.
        implementation: "hopper", "triton", "turing", "xla" or "auto". None takes JAXATTN_IMPLEMENTATION,
            else "auto".

    Raises:
        InputError: an argument is wrong.
        UnsupportedError: the named implementation cannot take the call.
    """
    call = arguments.parse(
        current_hardware(query, key_cache, value_cache),
        query,
        key_cache,
        value_cache,
        scale=scale,
        is_causal=True,
        local_window_size=local_window_size,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
    )
    inputs, options = call.inputs, call.options
    batch, queries = inputs.query.shape[:2]
    if queries > MAX_QUERIES:
        raise InputError(
            f"query holds {queries} tokens a row, and decode_attention takes 1 to {MAX_QUERIES}; "
            "use dot_product_attention with is_causal, query_offset and key_value_seq_lengths."
        )
    if inputs.value.shape != inputs.key.shape:
        raise InputError(
            f"key_cache has head dim {inputs.key.shape[3]} and value_cache {inputs.value.shape[3]}, and "
            "decode_attention takes only equal ones; use dot_product_attention with is_causal, query_offset "
            "and key_value_seq_lengths."
        )
    if lengths is None:
        raise InputError("lengths is None; pass [batch] integers, the number of slots that each row uses.")
    checked = arguments.lengths("lengths", lengths, batch, inputs.key.shape[1])
    reasons = refusals(inputs.query, inputs.key, options)
    family = dispatch.choose_among(reasons, implementation, options.hardware, inputs.query.dtype)
    sinks = None if call.sinks is None else call.sinks[None]
    out = sharding.over_explicit_axes(
        lambda *operands: _decode(family, options, *vary_together(operands)),
        *_LAYOUTS,
        inputs,
        checked,
        sinks,
    )
    return out.reshape(jnp.shape(query))


def refusals(query: jax.Array, key_cache: jax.Array, options: Options) -> dispatch.Reasons:
    return {
        name: dispatch.family(name).decode_refusal(query, key_cache, options)
        or dispatch.device_refusal(name, options.hardware)
        for name in dispatch.FAMILIES
    }


def decoder(family: str) -> Decoder:
    return cast(Decoder, importlib.import_module(f"pallas_kernels.{family}.decode"))


# Jitted, so a model traces and compiles the kernel once for all of its layers.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
@functools.partial(jax.jit, static_argnums=(0, 1))
def _decode(
    family: str, options: Options, inputs: Inputs, lengths: jax.Array, sinks: jax.Array | None
) -> jax.Array:
    def run(inputs: Inputs, lengths: jax.Array, sinks: jax.Array | None) -> jax.Array:
        return decoder(family).decode(
            *inputs[:3], lengths, options, None, None if sinks is None else sinks[0]
        )

    if family == "xla":  # which XLA partitions by itself
        return run(inputs, lengths, sinks)
    return partitioning.over_auto_axes(run, *_LAYOUTS, inputs, lengths, sinks)


def refusing_derivatives(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise InputError(
            f"{name} has no derivative; use dot_product_attention with is_causal, query_offset and "
            "key_value_seq_lengths, or put jax.lax.stop_gradient around the arguments."
        )

    return refuse


_decode.defvjp(_refuse := refusing_derivatives("decode_attention"), _refuse)
