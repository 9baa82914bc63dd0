"""Rounding a matrix to 8 or 4 bits. It needs no data, and runs where the matrix lies.

A LoRA run rounds its base each time it is opened, so a scheme must give the same codes with every compiler
and device. None may depend on an inexact quotient, a fused multiply-add or the order of a sum of floats.
"""

import functools
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxattn.errors import InputError
from pallas_kernels.matmul.quantized import Quantized, pack

Scheme = Literal["fp8", "int8", "int4"]
SCHEMES: tuple[Scheme, ...] = get_args(Scheme)

_VALUES_A_STEP = 2**22  # so that no float32 copy of the whole matrix exists
_SMALLEST_SCALE = 2.0**-120  # of a row of zeros
_CLIPPINGS = (1.0, 0.96, 0.92, 0.88, 0.84)


def checked_scheme(scheme: object) -> Scheme:
    for known in SCHEMES:
        if isinstance(scheme, str) and scheme == known:
            return known
    raise InputError(f"quantize is {scheme!r}; it must be one of {', '.join(SCHEMES)}.")


def group_of(inputs: int, scheme: Scheme) -> int | None:
    """How many inputs share a scale. None if the scheme cannot hold such a matrix."""
    return next((x for x in (128, 64) if inputs % x == 0), None) if scheme == "int4" else inputs


@functools.partial(jax.jit, static_argnums=1)
def quantize(matrix: Float[Array, "*experts outputs inputs"], scheme: Scheme) -> Quantized:
    """A value that is not finite makes its scale NaN."""
    *rows, inputs = matrix.shape
    if (group := group_of(inputs, checked_scheme(scheme))) is None:
        raise InputError(f"int4 takes a multiple of 64 inputs, and the matrix has {inputs}.")

    def round_row(row: Array) -> tuple[Array, Array, Array | None]:
        groups = row.astype(jnp.float32).reshape(-1, group)
        codes, scales, zeros = _to_4_bits(groups) if scheme == "int4" else (*_to_8_bits(groups, scheme), None)
        # A maximum may skip a NaN.
        return codes, jnp.where(jnp.isfinite(groups).all(1, keepdims=True), scales, jnp.nan), zeros

    rounded = jax.lax.map(round_row, matrix.reshape(-1, inputs), batch_size=max(_VALUES_A_STEP // inputs, 1))
    codes, scales, zeros = jax.tree.map(lambda x: x.reshape(*rows, -1), rounded)
    return Quantized(codes, scales.mT, None if zeros is None else zeros.mT, scheme, group)


def _to_8_bits(groups: Array, scheme: Scheme) -> tuple[Array, Array]:
    top = 448 if scheme == "fp8" else 127
    scales = jnp.maximum(jnp.abs(groups).max(1, keepdims=True) * (1 / top), _SMALLEST_SCALE)
    values = jnp.clip(groups * _reciprocal(scales), -top, top)
    return values.astype(jnp.float8_e4m3fn) if scheme == "fp8" else jnp.rint(values).astype(jnp.int8), scales


def _to_4_bits(groups: Array) -> tuple[Array, Array, Array]:
    """Each group takes the clipping of its range that leaves the least squared error."""
    low, high = groups.min(1, keepdims=True, initial=0), groups.max(1, keepdims=True, initial=0)
    half = high / 2 - low / 2  # the whole range may overflow
    unit = jax.lax.reduce_precision(jnp.maximum(half, _SMALLEST_SCALE), exponent_bits=8, mantissa_bits=0)

    def rounded(clipping: Array, factor: Array) -> tuple[Array, Array, Array]:
        # bfloat16 has float32's range. Its few digits cost nothing, since the codes follow the rounded scale.
        scales = jnp.maximum(half * factor, _SMALLEST_SCALE)
        scales = jax.lax.reduce_precision(scales, exponent_bits=8, mantissa_bits=7)
        inverse = _reciprocal(scales)
        zeros = jnp.clip(jnp.rint(-clipping * low * inverse), 0, 15)
        return jnp.clip(jnp.rint(groups * inverse) + zeros, 0, 15), scales, zeros

    def error(codes: Array, scales: Array, zeros: Array) -> Array:
        """In fixed point. `unit` is a power of two, so it divides exactly, and each square is below 1/2."""
        squares = jnp.square((codes - zeros) * (scales / unit) - groups / unit)
        return (squares * 2**24).astype(jnp.int32).sum(1, keepdims=True)

    choices = jnp.array([(x, x * 2 / 15) for x in _CLIPPINGS], jnp.float32)  # and the factor on `half`
    best = jnp.stack([error(*rounded(*choice)) for choice in choices]).argmin(0)
    codes, scales, zeros = rounded(choices[best, 0], choices[best, 1])
    return pack(codes.ravel()), scales.astype(jnp.bfloat16), zeros.astype(jnp.uint8)


def _reciprocal(x: Array) -> Array:
    """`1 / x` to nearest, by long division. 16-bit weights have many ties, which its last bit settles."""
    exponent, fraction = jnp.divmod(x.view(jnp.uint32), 2**23)
    divisor, quotient, rest = fraction + 2**23, jnp.uint32(0), jnp.uint32(2**23)
    for _ in range(3):
        digit, rest = jnp.divmod(rest << 8, divisor)
        quotient = (quotient << 8) + digit
    return (((252 - exponent) << 23) + quotient + 2 * rest // divisor).view(jnp.float32)
