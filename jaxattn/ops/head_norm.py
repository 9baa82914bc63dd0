"""The RMSNorm of each query and key head and then RoPE, on a packed QKV projection."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxattn.ops.derivatives import Operation
from jaxattn.ops.dispatch import as_rows, pass_hardware
from jaxattn.ops.norm import norm_xla
from pallas_kernels.common.varying import vary_together

_HEAD_SIZES = (64, 128)
_ROWS = 16  # of the kernels' tallest tile

type Table = Float[Array, "#batch length 1 half"]


class Setting(NamedTuple):
    heads: int
    kv_heads: int
    eps: float


@jax.named_scope("norm")
def norm_and_rotate(
    qkv: Float[Array, "batch length width"],
    gains: Float[Array, "2 dim"],
    tables: tuple[Table, Table],
    *,
    heads: int,
    kv_heads: int,
    eps: float,
    implementation: str | None = None,
) -> Float[Array, "batch length width"]:
    """It computes in float32, and rounds once. The values' heads stay as they are.

    `gains` has the queries' and the keys'. `tables` has RoPE's cos and sin, which get no gradient.
    """
    setting = Setting(heads, kv_heads, eps)
    operands = qkv, gains.astype(jnp.float32), jax.lax.stop_gradient(tuple(tables))
    fits = qkv.dtype.itemsize == 2 and gains.shape[1] in _HEAD_SIZES and not qkv.shape[1] % _ROWS
    if not fits or pass_hardware(qkv.shape[2], qkv, gains, *tables, implementation=implementation) is None:
        return _twin(setting, *operands)
    return _norm_and_rotate(setting, *vary_together(operands))


@functools.partial(jax.jit, static_argnums=0)
def _forward(setting: Setting, qkv: Array, gains: Array, tables: Any) -> Array:
    from pallas_kernels.reductions import head_norm  # not every platform has Mosaic GPU

    return head_norm.forward(*as_rows((qkv, gains, tables)), *setting).reshape(qkv.shape)


@functools.partial(jax.jit, static_argnums=0)
def _backward(setting: Setting, operands: Any, d_out: Array) -> tuple[Array, Array, None]:
    from pallas_kernels.reductions import head_norm

    qkv, gains, tables = as_rows(operands)
    d_qkv, d_gains = head_norm.backward(qkv, gains, tables, as_rows(d_out), *setting)
    return d_qkv.reshape(d_out.shape), d_gains, None


def _twin(setting: Setting, qkv: Array, gains: Array, tables: Any) -> Array:
    def prepared(x: Array, gain: Array) -> Array:
        first, second = jnp.split(norm_xla(x, gain, None, centred=False, eps=setting.eps), 2, axis=3)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], 3).astype(x.dtype)

    (cos, sin), by_heads = tables, qkv.reshape(*qkv.shape[:2], -1, gains.shape[1])
    query, key, value = jnp.split(by_heads, [setting.heads, setting.heads + setting.kv_heads], axis=2)
    return jnp.concatenate([prepared(query, gains[0]), prepared(key, gains[1]), value], 2).reshape(qkv.shape)


_norm_and_rotate = Operation(
    _forward,
    lambda *arguments: (_forward(*arguments), None),
    lambda setting, operands, _, d_out, __: _backward(setting, operands, d_out),
    _twin,
)
