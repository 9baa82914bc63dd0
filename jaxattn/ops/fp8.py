"""Products on the fp8 tensor cores, forward and backward, of bfloat16 arrays and with bfloat16 results.

Inputs and weights are rounded to e4m3, and gradients to e5m2. Each is cast once, with its transpose, and the
backward pass keeps only the transposes. `pallas_kernels.reductions.fp8` chooses the scales.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import DotAlgorithmPreset as Preset
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxattn.errors import InputError, UnsupportedError
from jaxattn.hardware import current_hardware
from jaxattn.ops.dispatch import as_rows, asks_for_xla, kernel_hardware
from pallas_kernels.common.contract import Hardware
from pallas_kernels.common.varying import vary_together
from pallas_kernels.reductions import fp8
from pallas_kernels.reductions.fp8 import E4M3, E5M2, Cast, Scaled, Source


def check_hardware(hardware: Hardware) -> None:
    """The CPU emulates the products, with the same rounding of their operands."""
    if hardware.platform != "cpu" and (hardware.capability or (0, 0)) < fp8.LEAST_CAPABILITY:
        raise UnsupportedError(
            "fp8 products need an NVIDIA GPU of compute capability {}.{} or more, such as an L4 or an H100, "
            "and this is {}.".format(*fp8.LEAST_CAPABILITY, hardware)
        )


def fp8_product(
    x: Float[Array, "... inputs"], weight: Float[Array, "outputs inputs"], implementation: str | None = None
) -> Float[Array, "... outputs"]:
    """`x @ weight.T`. `implementation` is the model's."""
    _check(x, weight)
    return _linear(implementation, *vary_together((as_rows(x), weight))).reshape(*x.shape[:-1], -1)


def fp8_mlp(
    x: Float[Array, "... width"],
    up: Float[Array, "rows width"],
    bias: Float[Array, " rows"] | None,
    down: Float[Array, "width inner"],
    activation: str,
    *,
    gated: bool,
    implementation: str | None = None,
) -> Float[Array, "... width"]:
    """Two products around `activate`, whose result and gradient are written only in fp8."""
    _check(x, up, down)
    operands = as_rows(x), up, None if bias is None else bias.astype(jnp.float32), down
    return _mlp(_Form(activation, gated, implementation), *vary_together(operands)).reshape(*x.shape[:-1], -1)


def _check(*arrays: Array) -> None:
    check_hardware(current_hardware(*arrays))
    if others := {x.dtype.name for x in arrays} - {"bfloat16"}:  # float16 cannot hold the scales
        raise InputError(f"fp8 products take bfloat16 arrays, not {min(others)}.")


@jax.named_scope("fp8_cast")
def cast(source: Source, form: Cast, implementation: str | None) -> tuple[Scaled, Array | None]:
    """The matrix, and the gradient of the bias if `source` has that and a `d_out`."""
    cards = [kernel_hardware(x, None) for x in jax.tree.leaves(source)]
    by_kernel = None not in cards and fp8.has_kernel(source, form) and not asks_for_xla(implementation)
    return _cast(source, form, cards[0] if by_kernel else None)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _cast(source: Source, form: Cast, hardware: Hardware | None) -> tuple[Scaled, Array | None]:
    if hardware is None:
        return fp8.cast_xla(source, form)
    from pallas_kernels.reductions.cast_transpose import cast_transpose  # not every platform has Mosaic GPU

    return cast_transpose(source, form, hardware)


def dot(left: Scaled, right: Scaled, *, exact: bool = False, dtype: DTypeLike = jnp.bfloat16) -> Array:
    """`left @ right.T`, which XLA makes one cuBLASLt call. bfloat16 holds the scale, and unscaled sums.

    Unless `exact`, the sums have fewer bits than float32's. Over 16,384 terms that costs 0.35%.
    """
    product = functools.partial(
        jax.lax.dot_general, dimension_numbers=(([1], [1]), ([], [])), preferred_element_type=dtype
    )

    def emulated(left: Array, right: Array) -> Array:
        return product(left.astype(jnp.bfloat16), right.astype(jnp.bfloat16))

    algorithm = Preset.ANY_F8_ANY_F8_F32 if exact else Preset.ANY_F8_ANY_F8_F32_FAST_ACCUM
    by_cublaslt = functools.partial(product, precision=algorithm)
    sums = jax.lax.platform_dependent(left.codes, right.codes, cuda=by_cublaslt, default=emulated)
    return sums * (left.scale * right.scale).astype(dtype)


type _Saved = tuple[Scaled, Scaled]  # a product's input and weight, without their `codes`


def _forward(x: Scaled, weight: Array, implementation: str | None) -> tuple[Array, _Saved]:
    matrix, _ = cast(Source(weight), Cast(E4M3), implementation)
    return dot(x, matrix), (x._replace(codes=None), matrix._replace(codes=None))


def _backward(saved: _Saved, d_out: Scaled) -> tuple[Array, Array]:
    x, weight = saved
    return dot(d_out, weight.T), dot(d_out.T, x.T, exact=True)  # it sums over any number of tokens


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linear(implementation: str | None, x: Array, weight: Array) -> Array:
    return _linear_forward(implementation, x, weight)[0]


def _linear_forward(implementation: str | None, x: Array, weight: Array) -> tuple[Array, _Saved]:
    return _forward(cast(Source(x), Cast(E4M3), implementation)[0], weight, implementation)


def _linear_backward(implementation: str | None, saved: _Saved, d_out: Array) -> tuple[Array, Array]:
    return _backward(saved, cast(Source(d_out), Cast(E5M2), implementation)[0])


_linear.defvjp(_linear_forward, _linear_backward)


class _Form(NamedTuple):
    activation: str
    gated: bool
    implementation: str | None

    def cast(self, source: Source, dtype: jnp.dtype) -> tuple[Scaled, Array | None]:
        return cast(source, Cast(dtype, self.activation, self.gated), self.implementation)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mlp(form: _Form, x: Array, up: Array, bias: Array | None, down: Array) -> Array:
    return _mlp_forward(form, x, up, bias, down)[0]


def _mlp_forward(form: _Form, x: Array, up: Array, bias: Array | None, down: Array) -> tuple[Array, Any]:
    wide, of_up = _linear_forward(form.implementation, x, up)
    out, of_down = _forward(form.cast(Source(wide, bias), E4M3)[0], down, form.implementation)
    return out, (of_up, wide, bias, of_down)


def _mlp_backward(form: _Form, saved: Any, d_out: Array) -> tuple[Array, Array, Array | None, Array]:
    of_up, wide, bias, of_down = saved
    d_inner, d_down = _linear_backward(form.implementation, of_down, d_out)
    d_wide, d_bias = form.cast(Source(wide, bias, d_inner), E5M2)
    return *_backward(of_up, d_wide), d_bias, d_down


_mlp.defvjp(_mlp_forward, _mlp_backward)
