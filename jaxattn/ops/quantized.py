"""The product with a quantised matrix, which is frozen: there is a gradient only for the input."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxattn.ops.activation import activate
from jaxattn.ops.dispatch import asks_for_xla, kernel_hardware
from pallas_kernels.common.contract import FP8, Hardware
from pallas_kernels.common.varying import vary_together
from pallas_kernels.matmul.quantized import Quantized, hopper_plan, turing_plan


class _Form(NamedTuple):
    out_dtype: jnp.dtype
    kernel: Hardware | None  # where a kernel that unpacks in registers runs
    in_fp8: bool  # whether x is rounded for the fp8 tensor cores


def quantized_product(
    x: Float[Array, "... inputs"],
    weights: Quantized,
    out_dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> Float[Array, "... outputs"]:
    """`implementation` is the model's. Unless x is being differentiated, many rows may be rounded to fp8."""
    weights = jax.lax.stop_gradient(weights)
    return _product(*vary_together((x, weights)), _form(x, weights, out_dtype or x.dtype, implementation))


def gated_product(x: Array, weights: Quantized, activation: str, implementation: str | None) -> Array:
    """`quantized_product` of the gated `activate` of x. Where that is rounded to fp8, one pass does both."""

    def apart(x: Array, weights: Quantized) -> Array:
        inner = activate(x, None, activation, gated=True, implementation=implementation)
        return quantized_product(inner, weights, None, implementation)

    form = _form(x, weights, x.dtype, implementation)
    if not (form.in_fp8 and _is_for_hopper(x, weights, form)):
        return apart(x, weights)
    fused = jax.custom_vjp(lambda x, weights: _hopper_product(x, weights, form, activation))
    fused.defvjp(lambda x, weights: jax.vjp(lambda x: apart(x, weights), x), lambda pull, d: (*pull(d), None))
    return fused(*vary_together((x, jax.lax.stop_gradient(weights))))


def _form(x: Array, weights: Quantized, out_dtype: DTypeLike, implementation: str | None) -> _Form:
    rows, dtype = math.prod(x.shape[:-1]), jnp.dtype(out_dtype)
    if asks_for_xla(implementation):
        return _Form(dtype, None, False)
    return _Form(dtype, kernel_for(x, rows, weights, dtype), _suits_fp8_cores(x, rows, weights))


def _is_for_hopper(x: Array, weights: Quantized, form: _Form) -> bool:
    rows = math.prod(x.shape[:-1])
    return form.kernel is not None and not hopper_plan.refusal(
        rows, x.dtype, weights, form.out_dtype, form.kernel
    )


def kernel_for(x: Array, rows: int, weights: Quantized, out_dtype: DTypeLike) -> Hardware | None:
    """The hardware on which a kernel takes `rows` rows like those of `x`, or None if none does."""
    hardware, *others = (kernel_hardware(a, None) for a in jax.tree.leaves((x, weights)))
    if hardware is None or None in others:
        return None
    plans = turing_plan, hopper_plan
    return None if all(a.refusal(rows, x.dtype, weights, out_dtype, hardware) for a in plans) else hardware


def widened_for(x: Array, weights: Quantized, dtype: DTypeLike) -> tuple[Array, Array]:
    """The matrix waits for `x`. XLA would otherwise widen all weights before a loop, or keep them."""
    x, weights = jax.lax.optimization_barrier((x, weights))
    return x, weights.dequantize(dtype)


def _suits_fp8_cores(x: Array, rows: int, weights: Quantized) -> bool:
    """Past one tile of rows a kernel is bound by its products, which take half as long in fp8."""
    cards = (kernel_hardware(a, None) for a in (x, weights.codes))
    return (
        weights.kind == "fp8"
        and len(weights.scales) == 1
        and rows > turing_plan.TALLEST
        and x.dtype in (jnp.bfloat16, jnp.float16)
        and not any(side % 16 for side in weights.shape)  # XLA would pad a copy
        and all(card is not None and (card.capability or (0, 0)) >= (8, 9) for card in cards)
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _product(x: Array, weights: Quantized, form: _Form) -> Array:
    if _is_for_hopper(x, weights, form):
        return _hopper_product(x, weights, form)
    if form.in_fp8:
        return sequential_vmap(functools.partial(_fp8_product, out_dtype=form.out_dtype))(x, weights)
    if form.kernel is not None:
        return _turing_product(x, weights, form.out_dtype, form.kernel)
    x, matrix = widened_for(x, weights, x.dtype)
    return jnp.einsum("...i,oi->...o", x, matrix, preferred_element_type=form.out_dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _hopper_product(x: Array, weights: Quantized, form: _Form, gate: str | None = None) -> Array:
    from pallas_kernels.matmul.quantized import hopper  # not every platform has Mosaic GPU

    options: Any = {"out_dtype": form.out_dtype, "hardware": form.kernel, "in_fp8": form.in_fp8}
    kernel = sequential_vmap(functools.partial(hopper.product, gate=gate, **options))
    return kernel(x.reshape(-1, x.shape[-1]), weights).reshape(*x.shape[:-1], -1)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _turing_product(x: Array, weights: Quantized, out_dtype: jnp.dtype, hardware: Hardware) -> Array:
    from pallas_kernels.matmul.quantized import turing  # not every platform has Mosaic GPU

    kernel = sequential_vmap(functools.partial(turing.product, out_dtype=out_dtype, hardware=hardware))
    return kernel(x.reshape(-1, x.shape[-1]), weights).reshape(*x.shape[:-1], -1)


def _fp8_product(x: Array, weights: Quantized, out_dtype: jnp.dtype) -> Array:
    """By cuBLASLt. Each row has a scale of its own, so no row changes another."""
    wide, most = x.astype(jnp.float32), float(jnp.finfo(FP8).max)
    scale = jnp.maximum(jnp.abs(wide).max(-1, keepdims=True) / most, jnp.finfo(jnp.float32).tiny)
    dot = functools.partial(
        jax.lax.dot_general,
        dimension_numbers=(([x.ndim - 1], [1]), ([], [])),
        # Unscaled sums overflow float16. bfloat16 has the range, and halves what is written and read again.
        preferred_element_type=jnp.bfloat16 if out_dtype == jnp.bfloat16 else jnp.float32,
    )
    # Without this name, whatever the precision, XLA may pick a kernel that keeps whole sums in about 14 bits.
    by_cublaslt = functools.partial(dot, precision=jax.lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32)
    rounded = jnp.clip(wide / scale, -most, most).astype(FP8)
    sums = jax.lax.platform_dependent(rounded, weights.codes, cuda=by_cublaslt, default=dot)
    channels = jnp.broadcast_to(weights.scales[0].astype(jnp.float32), sums.shape)
    return (sums.astype(jnp.float32) * channels * scale).astype(out_dtype)


def _forward(x: Array, weights: Quantized, form: _Form) -> tuple[Array, tuple[Array, Quantized]]:
    return _product(x, weights, form._replace(in_fp8=False)), (x[..., :0], weights)


def _backward(_: _Form, saved: tuple[Array, Quantized], d_out: Array) -> tuple[Array, None]:
    like, weights = saved
    d_out, matrix = widened_for(d_out.astype(like.dtype), weights, like.dtype)
    return d_out @ matrix, None


_product.defvjp(_forward, _backward)
