"""The product with a quantised matrix, which is frozen: there is a gradient only for the input."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.matmul.quantized import Quantized


def quantized_product(
    x: Float[Array, "... inputs"],
    weights: Quantized,
    out_dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> Float[Array, "... outputs"]:
    """`implementation` is the model's."""
    return _plain(x, jax.lax.stop_gradient(weights), jnp.dtype(out_dtype or x.dtype))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _plain(x: Array, weights: Quantized, out_dtype: jnp.dtype) -> Array:
    x, matrix = widened_for(x, weights, x.dtype)
    return jnp.einsum("...i,oi->...o", x, matrix, preferred_element_type=out_dtype)


def widened_for(x: Array, weights: Quantized, dtype: DTypeLike) -> tuple[Array, Array]:
    """The matrix waits for `x`. XLA would otherwise widen all weights before a loop, or keep them."""
    x, weights = jax.lax.optimization_barrier((x, weights))
    return x, weights.dequantize(dtype)


def _backward(_: jnp.dtype, saved: tuple[Array, Quantized], d_out: Array) -> tuple[Array, None]:
    like, weights = saved
    d_out, matrix = widened_for(d_out.astype(like.dtype), weights, like.dtype)
    return d_out @ matrix, None


_plain.defvjp(lambda x, weights, dtype: (_plain(x, weights, dtype), (x[..., :0], weights)), _backward)
