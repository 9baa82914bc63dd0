"""The layers that hold parameters. Their attribute names are the stored names of the weights."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxattn import ops
from jaxattn.model.config import GPTConfig
from jaxattn.ops.bias import add_bias
from pallas_kernels.matmul.quantized import Quantized
from pallas_kernels.reductions import add_bias_xla

INIT_STD = 0.02
TENSOR = "tensor"  # the mesh axis of tensor parallelism

Stream = Float[Array, "batch length width"]
type Normed = tuple[Stream, Stream]  # the residual stream, and the norm of it that a sublayer reads


class DeferredBias(NamedTuple):
    """A linear layer's result, with a bias that the next kernel adds as it reads the values."""

    values: Array
    bias: Array | None

    def added(self, implementation: str | None) -> Array:
        """`implementation` is the model's. It matters only to the bias's gradient."""
        add = add_bias_xla if ops.asks_for_xla(implementation) else add_bias
        return self.values if self.bias is None else add(self.values, self.bias)


class Residual(NamedTuple):
    """The residual stream, with the last sublayer's update and its bias, which the next norm adds."""

    stream: Stream
    update: Stream | None = None
    bias: Float[Array, " width"] | None = None

    def added(self) -> Stream:
        return ops.add_xla(*self)


class Frozen(nnx.Variable[Array]):
    """A weight that is no parameter: an optimizer must leave it alone."""


class Precision(NamedTuple):
    """The dtypes in which a part of the model computes and keeps its parameters."""

    compute: jnp.dtype
    params: jnp.dtype


def residual_std(config: GPTConfig) -> float:
    """GPT-2 shrinks the layers that write to the stream, so that its variance does not grow with depth."""
    return INIT_STD / math.sqrt(2 * config.num_layers)


def wide_if_fp16(dtype: DTypeLike) -> jnp.dtype:
    """The dtype of the residual stream and of the norms' parameters, which outgrow fp16's range."""
    return jnp.dtype(jnp.float32 if jnp.dtype(dtype) == jnp.float16 else dtype)


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def normal(key: Array, std: float, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    return (std * jax.random.normal(key, shape, jnp.float32)).astype(dtype)


class Linear(nnx.Module):
    """`x @ weight.T + bias` in the dtype of `x`.

    The weight is [out, in], as in PyTorch: conversion transposes nothing, and each output of a
    matrix-vector product reads one contiguous row.

    A subclass overrides the call, and every use of it then goes through that. One of `Embedding` also
    overrides `lookup`.
    """

    reads_input_little = False
    """Whether the backward pass has so little use for the input that it should compute that again."""
    is_row_parallel = False
    """It is a shard with some of the inputs, so `project` sums the shards' products."""

    def __init__(
        self, inputs: int, outputs: int, *, bias: bool, dtype: DTypeLike, key: Array, std: float = INIT_STD
    ) -> None:
        self.weight = nnx.Param(normal(key, std, (outputs, inputs), dtype))
        self.bias = nnx.Param(jnp.zeros(outputs, dtype)) if bias else None

    def __call__(
        self, x: Array, implementation: str | None = None, out_dtype: DTypeLike | None = None
    ) -> Float[Array, "... outputs"]:
        """`implementation` is the model's. `out_dtype` asks for a wider result, as the logits need."""
        return self._product(x, implementation, out_dtype).added(implementation)

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    @property
    def is_plain(self) -> bool:
        """Whether the call is known to be the formula above, so that a fused kernel may stand in for it."""
        return type(self) in (Linear, Embedding)

    def defer_bias(self, x: Array, implementation: str | None) -> DeferredBias:
        """The call, for a caller that can add the bias itself."""
        if self.is_plain:
            return self._product(x, implementation, None)
        return DeferredBias(self(x, implementation), None)

    def summed(self, product: Array) -> Array:
        """Over the shards, if it is row-parallel."""
        return jax.lax.psum(product, TENSOR) if self.is_row_parallel else product

    def plain_weights(self) -> tuple[Array, Array | None] | None:
        """The matrix and the bias, for a kernel that stands in for the call."""
        return (self.weight[...], value_of(self.bias)) if self.is_plain else None

    def quantized_weights(self) -> tuple[Quantized, Array | None] | None:
        """The same, if the call is exactly the product with a quantised matrix, plus that bias."""
        return None

    def _product(self, x: Array, implementation: str | None, out_dtype: DTypeLike | None) -> DeferredBias:
        weight = self.weight[...].astype(x.dtype)
        product = jnp.einsum("...i,oi->...o", x, weight, preferred_element_type=out_dtype)
        return DeferredBias(product, value_of(self.bias))


def project(layer: Linear | Callable[[Array], Array], x: Array, implementation: str | None) -> DeferredBias:
    """Apply a `Linear`, or any module that a user has put in its place, such as `nnx.LoRA`."""
    if not isinstance(layer, Linear):
        return DeferredBias(layer(x).astype(x.dtype), None)
    values, bias = layer.defer_bias(x, implementation)
    return DeferredBias(layer.summed(values), bias)


class Embedding(Linear):
    """A table with a row for each id. Called as a `Linear`, it is the tied head."""

    whole_rows: int | None = None
    """Of the whole table, if this is a shard of it."""

    def lookup(self, ids: Int[Array, "..."]) -> Float[Array, "... width"]:
        # A traced id cannot raise. Outside the table it gives NaN, never another token's row.
        table, outside = self.weight[...], {"mode": "fill", "wrap_negative_indices": False}
        if self.whole_rows is None:
            rows = jax.typeof(ids).sharding  # over Explicit axes, JAX must be told to keep it
            return table.at[ids].get(**outside, out_sharding=rows if any(rows.spec) else None)
        own = table.at[ids - jax.lax.axis_index(TENSOR) * len(table)].get(**outside, fill_value=0)
        is_known = (ids >= 0) & (ids < self.whole_rows)
        return jnp.where(is_known[..., None], jax.lax.psum(own, TENSOR), jnp.nan)


class Norm(nnx.Module):
    """LayerNorm or RMSNorm over the last axis. The result is float32, whatever the input."""

    narrow_gradient = False
    """As in `ops.add_and_norm`. It is for float16 under a loss scale."""

    def __init__(self, config: GPTConfig, width: int, *, dtype: DTypeLike) -> None:
        self.centred = config.norm == "layer"
        self.eps, self.unit_offset = config.norm_eps, config.norm_unit_offset
        self.weight = nnx.Param(jnp.full(width, 0 if self.unit_offset else 1, wide_if_fp16(dtype)))
        self.bias = nnx.Param(jnp.zeros(width, wide_if_fp16(dtype))) if self.centred and config.bias else None

    @property
    def gain(self) -> Array:
        return 1 + self.weight[...].astype(jnp.float32) if self.unit_offset else self.weight[...]

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return ops.norm_xla(x, self.gain, value_of(self.bias), centred=self.centred, eps=self.eps)

    def add_and_norm(self, x: Residual, dtype: DTypeLike, implementation: str | None) -> Normed:
        """Adds the pending update to the stream, and norms the sum for a layer that computes in `dtype`."""
        return ops.add_and_norm(
            *x,
            self.gain,
            value_of(self.bias),
            centred=self.centred,
            eps=self.eps,
            dtype=dtype,
            implementation=implementation,
            narrow_gradient=self.narrow_gradient,
        )


def value_of(variable: nnx.Variable[Array] | None) -> Array | None:
    return None if variable is None else variable.get_value()


def dropout(x: Array, rate: float, key: Array | None) -> Array:
    if key is None or rate == 0:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def subkey(key: Array | None, index: int | Array) -> Array | None:
    return None if key is None else jax.random.fold_in(key, index)
