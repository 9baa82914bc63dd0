"""`flax_attention`: our attention behind the arguments that Flax's attention modules pass."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from jaxattn.attention import arguments, dispatch
from jaxattn.attention.dot_product import attend, refuse_unknown
from jaxattn.attention.inspection import weights_of
from jaxattn.errors import InputError
from jaxattn.hardware import current_hardware
from pallas_kernels.common import dropout


# linen passes only the arguments that this signature names.
def flax_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    module: Any = None,
    force_fp32_for_softmax: bool = True,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    **options: Any,
) -> Float[Array, "*batch queries heads value_dim"]:
    """An `attention_fn` for `nnx.MultiHeadAttention` and `linen.MultiHeadDotProductAttention`.

    It differs from Flax's own in that a query that sees no key gives 0, and in the dropout pattern.

    Args:
        query: [batch..., queries, heads, dim].
        key: [batch..., keys, kv_heads, dim].
        value: [batch..., keys, kv_heads, value_dim].
        bias: broadcasts to [batch..., heads, queries, keys].
        mask: likewise, of any dtype; 0 hides a key.
        broadcast_dropout: all batch rows and heads share one pattern.
        dropout_rng: the key for dropout.
        dropout_rate: the share of attention weights to drop.
        deterministic: Flax's word for no dropout. For gradients that repeat, see `backward`.
        dtype: query, key and value are cast to it; by default to their common dtype.
        precision: of float32 products.
        module: sows the weights before dropout into it, which takes quadratic memory.
        force_fp32_for_softmax: the softmax is always float32.
        qk_attn_weights_einsum: must be None.
        attn_weights_value_einsum: must be None.
        **options: those of `dot_product_attention`, given with `functools.partial`. Several batch axes
            count as one in them.

    Raises:
        InputError: an argument is wrong.
        UnsupportedError: the named implementation cannot take the call.
    """
    refuse_unknown(options)
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise InputError(
            "A fused kernel forms both products itself, so it cannot use qk_attn_weights_einsum_cls or "
            "attn_weights_value_einsum_cls; leave them out, or use Flax's own attention_fn."
        )
    if options.pop("return_residual", False):
        raise InputError(
            "A Flax module takes the output alone; pass return_residual to dot_product_attention."
        )
    request, shape = dispatch.Request.take_from(options), jnp.shape(query)
    arrays = _with_one_batch_axis({"query": query, "key": key, "value": value}, dtype)
    bias = None if bias is None else _over_scores("bias", bias, shape[:-3])
    if mask is not None:
        mask = _over_scores("mask", mask, shape[:-3]).astype(bool)
        _place_decoding_query(arrays, mask, options)
    if not deterministic:
        options |= {"dropout_rate": dropout_rate, "dropout_rng": dropout_rng}
    query, key, value = arrays
    call = arguments.parse(current_hardware(*arrays), query, key, value, bias, mask, **options)
    if precision is not None:
        call = call._replace(options=dataclasses.replace(call.options, precision=_precision_name(precision)))
    if broadcast_dropout and call.masks.dropout_seeds is not None:
        call = _with_one_pattern(call, dropout_rng)
    if module is not None:
        _sow(module, call, shape[:-3])
    return attend(call, request, shape, return_residual=False)


def _with_one_batch_axis(named: dict[str, Any], dtype: DTypeLike | None) -> list[jax.Array]:
    arrays = [arguments.as_array(name, x) for name, x in named.items()]
    if len({x.shape[:-3] for x in arrays}) > 1 or min(x.ndim for x in arrays) < 3:
        raise InputError(
            f"query, key and value have shapes {', '.join(str(x.shape) for x in arrays)}; "
            "pass [batch..., length, heads, head_dim] with the same batch axes."
        )
    dtype = jnp.result_type(*arrays) if dtype is None else dtype
    return [x.astype(dtype).reshape(math.prod(x.shape[:-3]), *x.shape[-3:]) for x in arrays]


def _over_scores(name: str, x: Any, batch: tuple[int, ...]) -> jax.Array:
    """Joins the batch axes. They stay broadcast if all of them are."""
    x = arguments.as_array(name, x)
    if math.prod(x.shape[:-3]) == 1:
        return x.reshape(x.shape[-3:])
    try:
        return jnp.broadcast_to(x, (*batch, *x.shape[-3:])).reshape(-1, *x.shape[-3:])
    except ValueError:
        raise InputError(
            f"{name} has shape {x.shape}; pass one that broadcasts to [batch..., heads, queries, keys], "
            f"where the batch axes are {batch}."
        ) from None


def _place_decoding_query(arrays: list[jax.Array], mask: jax.Array, options: dict[str, Any]) -> None:
    """In decode mode only the mask tells the query's position, from which causality and windows count."""
    (batch, queries), keys = arrays[0].shape[:2], arrays[1].shape[1]
    counts_from_it = (
        options.get("is_causal", False) is not False or options.get("local_window_size") is not None
    )
    if counts_from_it and queries == 1 and mask.shape[-1:] == (keys,):
        last_seen = jnp.where(mask, jnp.arange(keys, dtype=jnp.int32), 0).max()  # a cache has one index
        options.setdefault("query_offset", jnp.broadcast_to(last_seen, (batch,)))


def _precision_name(precision: Any) -> str:
    """As `jax.default_matmul_precision` takes it. Of a pair, the higher."""
    if isinstance(precision, lax.DotAlgorithmPreset):
        return "default" if precision == lax.DotAlgorithmPreset.DEFAULT else precision.name
    if isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__:
        return _precision_name(lax.DotAlgorithmPreset[precision])
    try:
        levels = [
            lax.Precision(x) for x in (precision if isinstance(precision, tuple | list) else [precision])
        ]
        return max(levels, key=lambda level: level.value).name.lower()
    except ValueError:
        raise InputError(
            f"precision is {precision!r}; pass a jax.lax.Precision, its name, or a DotAlgorithmPreset."
        ) from None


def _with_one_pattern(call: arguments.Call, rng: Any) -> arguments.Call:
    (batch, _, heads, _), offset = call.inputs.query.shape, call.masks.query_offset
    seeds = dropout.seeds(rng, 1, 1, first_query=0 if offset is None else offset)
    seeds = jnp.broadcast_to(seeds, (batch, heads, *seeds.shape[2:]))
    return call._replace(masks=call.masks._replace(dropout_seeds=seeds))


def _sow(module: Any, call: arguments.Call, batch: tuple[int, ...]) -> None:
    undropped = call._replace(
        masks=call.masks._replace(dropout_seeds=None),
        options=dataclasses.replace(call.options, dropout_rate=0.0),
    )
    weights = weights_of(undropped).astype(call.inputs.query.dtype)
    collection = nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates"
    module.sow(collection, "attention_weights", weights.reshape(*batch, *weights.shape[1:]))
