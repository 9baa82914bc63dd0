"""A dense MLP with no pass between its products: on Hopper, the activation is their epilogue."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from jaxattn.ops.activation import activate_xla
from jaxattn.ops.derivatives import Operation
from jaxattn.ops.dispatch import as_rows, pass_hardware
from pallas_kernels.common.contract import Hardware
from pallas_kernels.common.varying import vary_together
from pallas_kernels.matmul.hopper import TILE

LEAST_TILES = 256  # about four for each cluster; with fewer, cuBLAS fills the card better
_APART = ("tanh", "gelu")  # the card's own tanh has 11 bits, and erf needs more registers than are left


class _Form(NamedTuple):
    activation: str
    gated: bool
    hardware: Hardware


def product_hardware(x: jax.Array, weight: jax.Array, *, implementation: str | None) -> Hardware | None:
    """The hardware on which `x @ weight.T` should run with an epilogue, or None."""
    hardware = pass_hardware(len(weight), x, weight, implementation=implementation)
    if hardware is None or hardware.capability is None or hardware.capability[0] != 9:
        return None
    fits = x.dtype in (jnp.bfloat16, jnp.float16) and x.shape[-1] % 8 == 0
    return hardware if fits and math.prod(x.shape[:-1]) * len(weight) >= LEAST_TILES * TILE**2 else None


def fused_mlp(
    x: jax.Array,
    up: jax.Array,
    bias: jax.Array | None,
    down: jax.Array,
    activation: str,
    *,
    gated: bool,
    implementation: str | None = None,
) -> jax.Array | None:
    """`activate(x @ up.T, bias) @ down.T` in the dtype of `x`, or None where those three do better."""
    hardware = product_hardware(x, down.T, implementation=implementation)
    is_whole = pass_hardware(len(up), x, up, bias, implementation=implementation) is not None
    has_epilogue = activation not in _APART and not (gated and bias is not None)
    if hardware is None or not is_whole or not has_epilogue or down.shape[1] % TILE:
        return None
    bias = None if bias is None else bias.astype(jnp.float32)
    operands = vary_together((as_rows(x), up.astype(x.dtype), bias, down.astype(x.dtype)))
    return _mlp(_Form(activation, gated, hardware), *operands).reshape(*x.shape[:-1], -1)


@functools.partial(jax.jit, static_argnums=0, static_argnames="saves")
def _forward(
    form: _Form, x: jax.Array, up: jax.Array, bias: jax.Array | None, down: jax.Array, *, saves: bool = True
) -> Any:
    from pallas_kernels.matmul.hopper import mlp  # not every platform has Mosaic GPU

    inner, slopes = sequential_vmap(functools.partial(mlp.forward, **form._asdict(), saves=saves))(
        x, up, bias
    )
    return jnp.einsum("ri,wi->rw", inner, down), (inner, slopes)


@functools.partial(jax.jit, static_argnums=0)
def _backward(form: _Form, operands: Any, inner: jax.Array, slopes: jax.Array, d_out: jax.Array) -> Any:
    """XLA drops a gradient that nobody wants."""
    from pallas_kernels.matmul.hopper import mlp

    x, up, bias, down = operands
    d_down = jnp.einsum("rw,ri->wi", d_out, inner)
    kernel = functools.partial(mlp.backward, hardware=form.hardware, biased=bias is not None)
    d_product, d_bias = sequential_vmap(kernel)(d_out, down, slopes)
    d_up = jnp.einsum("ri,rw->iw", d_product, x)
    return d_product @ up, d_up, d_bias, d_down


def _twin(form: _Form, x: jax.Array, up: jax.Array, bias: jax.Array | None, down: jax.Array) -> jax.Array:
    return activate_xla(x @ up.T, bias, form.activation, form.gated) @ down.T


_mlp = Operation(
    value=lambda *arguments: _forward(*arguments, saves=False)[0],
    forward=_forward,
    backward=lambda form, operands, saved, d_out, wanted: _backward(form, operands, *saved[1], d_out),
    twin=_twin,
)
