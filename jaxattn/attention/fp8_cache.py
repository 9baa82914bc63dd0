"""A KV cache in fp8: rounding what goes into it, and checking what comes with it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxattn.attention import arguments
from jaxattn.errors import InputError
from pallas_kernels.common.contract import FP8


def round_for_cache(x: jax.Array, dtype: DTypeLike, scale: ArrayLike | None = None) -> jax.Array:
    """New keys or values [..., kv_heads, dim] in a cache's dtype. `scale` is a scalar or [kv_heads].

    In fp8, finite values saturate at 448 times the scale. Any other becomes NaN, so an overflow still shows.
    """
    if dtype != FP8 and scale is None:
        return x.astype(dtype)
    _refuse_unless_fp8("scale", dtype)
    codes, largest = x.astype(jnp.float32), float(jnp.finfo(FP8).max)
    if scale is not None:
        codes /= _scale("scale", scale, x.shape[-2])[:, None]
    return jnp.where(jnp.isfinite(x), jnp.clip(codes, -largest, largest), jnp.nan).astype(FP8)


def pages(name: str, x: Any) -> jax.Array:
    x = arguments.as_array(name, x)
    if x.dtype not in (*arguments.FLOAT_DTYPES, FP8):
        raise InputError(f"{name} has dtype {x.dtype}; pass the query's dtype, or float8_e4m3fn.")
    return x


def scales(
    key_pages: jax.Array, value_pages: jax.Array, key_scale: Any, value_scale: Any
) -> jax.Array | None:
    """As a `Decoder` takes them."""
    if key_pages.dtype != value_pages.dtype:
        raise InputError(
            f"key_pages has dtype {key_pages.dtype} and value_pages {value_pages.dtype}; give them one dtype."
        )
    named = {"key_scale": key_scale, "value_scale": value_scale}
    for name in (name for name, x in named.items() if x is not None):
        _refuse_unless_fp8(name, key_pages.dtype)
    if key_pages.dtype != FP8:
        return None
    return jnp.stack([_scale(name, 1 if x is None else x, key_pages.shape[2]) for name, x in named.items()])


def _refuse_unless_fp8(name: str, dtype: DTypeLike) -> None:
    if dtype != FP8:
        raise InputError(f"{name} is for a cache in float8_e4m3fn, and this one has {jnp.dtype(dtype)}.")


def _scale(name: str, x: Any, kv_heads: int) -> jax.Array:
    """Values on the host are checked. Reading those on a device would stall it."""
    scale = arguments.as_array(name, x)
    if scale.shape not in ((), (kv_heads,)):
        raise InputError(f"{name} has shape {scale.shape}; pass a scalar or [kv_heads], here ({kv_heads},).")
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)):
        limits = np.finfo(np.float32)
        for value in np.ravel(x).tolist():
            if not float(limits.tiny) <= value <= float(limits.max):
                raise InputError(f"{name} holds {value}; pass numbers above 0 that float32 can hold.")
    return jnp.broadcast_to(scale.astype(jnp.float32), (kv_heads,))
