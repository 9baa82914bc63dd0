"""LayerNorm and RMSNorm over the last axis, alone or after the residual sum that they read."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxattn.ops.derivatives import Operation
from jaxattn.ops.dispatch import as_rows, pass_hardware
from pallas_kernels.common.varying import vary_together
from pallas_kernels.reductions import NormSetting, NormVectors

WIDEST = 8192  # the kernels hold a row in registers


@jax.named_scope("norm")
def add_and_norm(
    stream: jax.Array,
    update: jax.Array | None,
    update_bias: jax.Array | None,
    weight: jax.Array,
    bias: jax.Array | None,
    *,
    centred: bool,
    eps: float,
    dtype: DTypeLike,
    implementation: str | None = None,
    narrow_gradient: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """`stream + update + update_bias`, rounded once to the stream's dtype, and its norm in `dtype`.

    Both are computed in float32. Without an update, the first result is `stream`: use it in its place, and
    the backward pass adds its two gradients as it goes.

    With `narrow_gradient`, the kernel keeps the stream's gradient in the update's dtype. That gradient is
    also the update's, so it must fit there anyway.
    """
    vectors = jax.tree.map(lambda x: x.astype(jnp.float32), NormVectors(update_bias, weight, bias))
    hardware = pass_hardware(stream.shape[-1], stream, update, *vectors, implementation=implementation)
    if hardware is None or stream.shape[-1] > WIDEST:
        total = add_xla(stream, update, vectors.update_bias)
        return total, norm_xla(total, vectors.weight, vectors.bias, centred=centred, eps=eps).astype(dtype)
    update_dtype = None if update is None else update.dtype
    setting = NormSetting(hardware, centred, eps, jnp.dtype(dtype), update_dtype)
    operation = _narrow if narrow_gradient and update is not None else _add_and_norm
    total, normed = operation(setting, *vary_together((*as_rows((stream, update)), vectors)))
    return total.reshape(stream.shape), normed.reshape(stream.shape)


def add_xla(stream: jax.Array, update: jax.Array | None, bias: jax.Array | None) -> jax.Array:
    if update is None:
        return stream
    addend = update.astype(jnp.float32)
    if bias is not None:
        addend += bias.astype(jnp.float32)
    return (stream.astype(jnp.float32) + addend).astype(stream.dtype)


def norm_xla(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, *, centred: bool, eps: float
) -> jax.Array:
    x = x.astype(jnp.float32)
    if centred:
        x = x - x.mean(-1, keepdims=True)
    x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps) * weight.astype(jnp.float32)
    return x if bias is None else x + bias.astype(jnp.float32)


@functools.partial(jax.jit, static_argnums=0)
def _forward(setting: NormSetting, stream: jax.Array, update: jax.Array | None, vectors: NormVectors) -> Any:
    from pallas_kernels.reductions import norm  # not every platform has Mosaic GPU

    total, normed, moments = norm.forward(stream, update, vectors, setting)
    return (total, normed), moments


@functools.partial(jax.jit, static_argnums=0)
def _backward(setting: NormSetting, saved: Any, cotangents: tuple[jax.Array, jax.Array]) -> Any:
    from pallas_kernels.reductions import norm

    total, moments, vectors = saved
    return norm.backward(total, moments, vectors, cotangents, setting)


def _pull_back(setting: NormSetting, operands: Any, saved: Any, cotangents: Any, _: Any) -> Any:
    outputs, moments = saved
    given = tuple(
        jnp.zeros_like(x) if d_x is None else d_x for x, d_x in zip(outputs, cotangents, strict=True)
    )
    return _backward(setting, (outputs[0], moments, operands[2]), given)


def _narrow_pull_back(setting: NormSetting, operands: Any, saved: Any, cotangents: Any, wanted: Any) -> Any:
    """Between two norms, XLA cancels the one's widening against the other's rounding."""
    d_total = jnp.zeros_like(operands[0]) if cotangents[0] is None else cotangents[0]
    narrowed = d_total.astype(setting.update_dtype), cotangents[1]
    d_stream, *others = _pull_back(setting, operands, saved, narrowed, wanted)
    return d_stream.astype(d_total.dtype), *others


def _twin(setting: NormSetting, stream: jax.Array, update: jax.Array | None, vectors: NormVectors) -> Any:
    total = add_xla(stream, update, vectors.update_bias)
    normed = norm_xla(total, vectors.weight, vectors.bias, centred=setting.centred, eps=setting.eps)
    return total, normed.astype(setting.dtype)


_add_and_norm = Operation(lambda *arguments: _forward(*arguments)[0], _forward, _pull_back, _twin)
_narrow = _add_and_norm._replace(backward=_narrow_pull_back)
