"""The operands of fp8 products: what is cast, how its scale is chosen, and the cast in plain JAX.

A matrix has one scale, a power of two. That moves no digit, so it decides only what is too small to keep.

The largest value is known only after a pass, and the pass needs the scale. So a large matrix is cast with a
guess, from a sample of its rows and with room to spare, while the pass finds the largest value. If that does
not fit, the cast is repeated. Nothing overflows, and nothing is remembered from step to step.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.activations import ACTIVATIONS

LEAST_CAPABILITY = (8, 9)
E4M3, E5M2 = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2)
TILE = (32, 128)  # the kernel's
MULTIPLE = 16  # of both sides of a matrix, for cuBLASLt

SAMPLED_FROM = 2**23  # elements; fewer are read whole in the time that the guess's two launches take
SAMPLE_STRIDE = 32
HEADROOM = {E4M3: 4, E5M2: 256}  # of normal ranges of 2**15 and 2**30
_LEAST_SCALE = 2.0**-60  # so that the product of two is a normal number


class Source(NamedTuple):
    """What a cast reads: bfloat16 [rows, width], a float32 [width], and the gradient of an activation.

    With each row's `lse` and `targets`, `x + bias` are logits, and the gradient of their loss is cast.
    """

    x: Any
    bias: Any = None
    d_out: Any = None
    lse: Any = None
    targets: Any = None


class Scaled(NamedTuple):
    """The matrix `codes * scale`. A product contracts the last axis, so each gradient needs a transpose."""

    codes: Any
    transposed: Any
    scale: Any

    @property
    def T(self) -> "Scaled":
        return Scaled(self.transposed, self.codes, self.scale)


@dataclasses.dataclass(frozen=True)
class Cast:
    """Of `x`; or of the activation of `x + bias`; or, given `d_out`, of the gradient of that sum."""

    dtype: jnp.dtype
    activation: str | None = None
    gated: bool = False
    transposes: bool = True

    def values(self, halves: list[jax.Array], d_out: jax.Array | None) -> list[jax.Array]:
        """In float32, from `x + bias`, or its two halves if gated. The results lie side by side."""
        if self.activation is None:
            return halves
        gate, *value = halves
        point = ACTIVATIONS[self.activation](gate)
        if d_out is None:
            return [point.value * value[0] if value else point.value]
        return [d_out * point.slope * value[0], d_out * point.value] if value else [d_out * point.slope]


def softmax_gradient(logits: jax.Array, lse: jax.Array, is_target: jax.Array) -> jax.Array:
    softmax = jnp.exp2((logits - lse) * math.log2(math.e))
    return jnp.where(is_target, softmax - 1, softmax)


def has_kernel(source: Source, cast: Cast) -> bool:
    """A last tile moves back to fit, and the gradient of a bias would then count some rows twice."""
    rows, width = len(source.x), source.x.shape[1] // (1 + cast.gated)
    multiple = TILE[0] if sums_columns(source) else MULTIPLE
    return rows >= TILE[0] and width >= TILE[1] and rows % multiple == 0 and width % MULTIPLE == 0


def sums_columns(source: Source) -> bool:
    return source.bias is not None and source.d_out is not None


def is_sampled(source: Source) -> bool:
    return bool(source.x.size >= SAMPLED_FROM) and source.lse is None


def first_scale(source: Source, cast: Cast) -> jax.Array:
    """It is a guess if `is_sampled`."""
    if source.lse is not None:  # no value exceeds 1
        return _scales_for(jnp.ones((), jnp.float32), cast.dtype)
    stride, headroom = (SAMPLE_STRIDE, HEADROOM[cast.dtype]) if is_sampled(source) else (1, 1)
    if source.d_out is not None:  # or XLA would keep the forward pass's sample for this one
        source = lax.optimization_barrier(source)
    x, d_out = (None if y is None else lax.slice_in_dim(y, 0, None, stride) for y in (source.x, source.d_out))
    sizes = functools.reduce(jnp.maximum, map(jnp.abs, _values(Source(x, source.bias, d_out), cast)))
    return (_scales_for(sizes.max(1), cast.dtype) * headroom).max()


def final_scale(first: jax.Array, amaxes: jax.Array, cast: Cast) -> jax.Array:
    """`first`, if these largest values fit. The maximum comes last, as XLA fuses nothing after it."""
    return jnp.maximum(first, _scales_for(amaxes, cast.dtype)).max()


def cast_xla(source: Source, cast: Cast) -> tuple[Scaled, jax.Array | None]:
    """The kernel's results, by its rule: the matrix, and any gradient of the bias."""
    values = jnp.concatenate(_values(source, cast), axis=1)
    scale = final_scale(first_scale(source, cast), jnp.abs(values).max(), cast)
    codes = (values / scale).astype(cast.dtype)
    sums = values.sum(0) if sums_columns(source) else None
    return Scaled(codes, codes.T if cast.transposes else None, scale), sums


def _values(source: Source, cast: Cast) -> list[jax.Array]:
    x, bias, d_out = jax.tree.map(lambda y: y.astype(jnp.float32), source[:3])
    x = x if bias is None else x + bias
    if source.lse is not None:
        is_target = jnp.arange(x.shape[1], dtype=jnp.int32) == source.targets[:, None]
        return [softmax_gradient(x, source.lse[:, None], is_target)]
    return cast.values(jnp.split(x, 1 + cast.gated, axis=1), d_out)


def _scales_for(amax: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """The least that fits. The card casts infinity to the largest code, so the scale must show it."""
    least = jnp.maximum(amax / float(jnp.finfo(dtype).max), _LEAST_SCALE)
    mantissa = (1 << jnp.finfo(jnp.float32).nmant) - 1
    rounded_up = (lax.bitcast_convert_type(least, jnp.int32) + mantissa) & ~mantissa
    return jnp.where(jnp.isfinite(amax), lax.bitcast_convert_type(rounded_up, jnp.float32), jnp.inf)
