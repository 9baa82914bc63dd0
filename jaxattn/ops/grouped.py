"""`grouped_matmul`, and the form of it in which the experts read the tokens' rows and add into them."""

import functools
import importlib
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from jax.sharding import AxisType
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxattn.attention import arguments, dispatch
from jaxattn.attention.sharding import split_mesh
from jaxattn.errors import InputError
from jaxattn.hardware import current_hardware
from jaxattn.ops.derivatives import Operation
from jaxattn.ops.quantized import kernel_for, widened_for
from pallas_kernels.common.contract import Hardware
from pallas_kernels.common.varying import vary_together
from pallas_kernels.matmul import grouped
from pallas_kernels.matmul.grouped import Rows
from pallas_kernels.matmul.quantized import Quantized, hopper_plan
from pallas_kernels.triton import toolchain

type Tokens = Literal["in", "out"] | None
MIRRORED: dict[Tokens, Tokens] = {"in": "out", "out": "in", None: None}  # for the input's gradient


class Groups(NamedTuple):
    """For the experts, a row is a pair of a token and one of its experts, and rows are sorted by expert."""

    sizes: Int[Array, "groups"]
    tokens: Int[Array, "rows"] | None = None
    """Each row's token."""
    rows: Int[Array, "tokens per_token"] | None = None
    """Each token's rows."""
    scale: Float[Array, "1"] | None = None
    """As in `Rows`, for a product of fp8 codes. That has no derivative."""


class _Form(NamedTuple):
    family: str
    hardware: Hardware
    transposed: bool
    tokens: Tokens
    precision: str | None  # a backward is traced outside the caller's context
    unpacks: bool  # whether the kernel for quantised weights takes the place of `family`


def grouped_matmul(
    x: ArrayLike, weights: ArrayLike, group_sizes: arguments.Integers, *, implementation: str | None = None
) -> Float[Array, "rows n"]:
    """`jax.lax.ragged_dot`, at a cost that follows the rows: each group of rows times its own matrix.

    Sums are float32, and the result has the dtype of `x`. It is differentiable in `x` and `weights`.

    Args:
        x: [rows, k], in float32, bfloat16 or float16.
        weights: [groups, k, n], of the same dtype. The matrix of an empty group is not read.
        group_sizes: [groups], how many consecutive rows each has. Later rows give 0. May be traced.
        implementation: "hopper", "triton", "xla" or "auto".

    Raises:
        InputError: an argument is wrong.
        UnsupportedError: the named implementation cannot take the call.
    """
    x, weights = arguments.float_array("x", x), arguments.float_array("weights", weights)
    if x.ndim != 2 or weights.ndim != 3 or x.shape[1] != weights.shape[1] or x.dtype != weights.dtype:
        raise InputError(
            f"x is {x.dtype}{list(x.shape)} and weights {weights.dtype}{list(weights.shape)}; "
            "pass [rows, k] and [groups, k, n], of one dtype."
        )
    if group_sizes is None:
        raise InputError("group_sizes is None; pass [groups] integers, the number of rows in each group.")
    sizes = arguments.saturated(arguments.integers("group_sizes", group_sizes, weights.shape[:1], "[groups]"))
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(group_sizes)):
        known = np.asarray(group_sizes, object)
        if (known < 0).any() or known.sum() > len(x):
            raise InputError(f"group_sizes must be 0 or more, and add up to at most the {len(x)} rows of x.")
    if not (x.size and weights.size):
        return jnp.zeros((len(x), weights.shape[2]), x.dtype)
    groups = Groups(_within(sizes, len(x)))
    return grouped_product(x, weights, groups, transposed=False, implementation=implementation)


@functools.partial(jax.jit, static_argnums=1)
def _within(sizes: Array, rows: int) -> Array:
    """Sizes on a device are clamped, since reading them would stall it. No sum may wrap around."""
    sizes = jnp.clip(sizes, 0, rows)
    if len(sizes) <= grouped.MOST_GROUPS and len(sizes) * rows < 2**31:  # in one kernel
        before = jnp.where(jnp.tri(len(sizes), k=-1, dtype=bool), sizes, 0).sum(1, dtype=jnp.int32)
        return jnp.clip(rows - before, 0, sizes)
    ends = jax.lax.associative_scan(lambda a, b: a + jnp.minimum(b, rows - a), sizes)
    return jnp.diff(ends, prepend=np.int32(0))


def grouped_product(
    x: Array,
    weights: Array | Quantized,
    groups: Groups,
    *,
    transposed: bool,
    tokens: Tokens = None,
    implementation: str | None = None,
) -> Array:
    """With `tokens` "in", `x` has a row for each token. With "out" the result has: the sum of its rows.

    `transposed` weights are [groups, n, k].
    """
    unpacks = False
    if isinstance(weights, Quantized):
        weights = jax.lax.stop_gradient(weights)
        rows = len(groups.tokens) if tokens == "in" and groups.tokens is not None else len(x)
        is_free = dispatch.Request.of(implementation).implementation == "auto"
        unpacks = transposed and is_free and kernel_for(x, rows, weights, x.dtype) is not None
    arrays = jax.tree.leaves((x, weights))
    hardware = current_hardware(*arrays)
    is_split = any(split_mesh(a, kind) for a in arrays for kind in (AxisType.Auto, AxisType.Explicit))
    reasons = {
        name: _refusal(name, weights.shape, x.dtype, hardware)
        or dispatch.device_refusal(name, hardware)
        or ("the arrays lie on several devices, outside shard_map" if is_split else None)
        for name in ("hopper", "triton")
    }
    if unpacks:  # only a gradient would use the family, so xla is no cause for a warning
        family = next((name for name, reason in reasons.items() if reason is None), "xla")
    else:
        family = dispatch.choose_among(reasons | {"xla": None}, implementation, hardware, x.dtype)
    form = _Form(family, hardware, transposed, tokens, jax.config.jax_default_matmul_precision, unpacks)
    run: Any = functools.partial(_product.__call__, form)
    if mesh := next(filter(None, (split_mesh(a, AxisType.Explicit) for a in arrays)), None):
        spec = jax.P(*jax.typeof(x).sharding.spec[:1] if tokens is None else ())
        run = jax.sharding.auto_axes(run, out_sharding=jax.NamedSharding(mesh, spec))
    return run(*vary_together((x, weights, groups)))


def _refusal(family: str, shape: tuple[int, ...], dtype: jnp.dtype, hardware: Hardware) -> str | None:
    groups, *sides = shape
    if sides[0] * sides[1] >= 2**31:
        return "it takes matrices of fewer than 2**31 elements"
    if family == "triton":
        return toolchain.refusal(hardware.capability)
    if hardware.capability is None or hardware.capability[0] != 9:
        return "it needs an NVIDIA GPU of compute capability 9.x"
    if dtype.itemsize > 2:
        return f"it takes bfloat16 and float16, not {dtype}"
    if groups > grouped.MOST_GROUPS or any(side % 8 for side in sides):
        return f"it takes up to {grouped.MOST_GROUPS} matrices with sides that 8 divides, not {shape}"
    return None


def _run(form: _Form, kernel: Literal["product", "outer"], *operands: Any, **options: Any) -> Array:
    """A function of `grouped.Family`."""
    function = getattr(importlib.import_module(f"pallas_kernels.matmul.grouped.{form.family}"), kernel)
    with jax.default_matmul_precision(form.precision):
        return sequential_vmap(functools.partial(function, hardware=form.hardware, **options))(*operands)


def _summed(rows: Array, groups: Groups) -> Array:
    """XLA makes one pass of it."""
    assert groups.rows is not None
    parts = (rows.at[index].get(mode="promise_in_bounds").astype(jnp.float32) for index in groups.rows.T)
    return functools.reduce(jnp.add, parts).astype(rows.dtype)


@functools.partial(jax.jit, static_argnums=0)
def _forward(form: _Form, x: Array, weights: Array | Quantized, groups: Groups) -> Array:
    sources = groups.tokens if form.tokens == "in" else None
    if form.unpacks:
        from pallas_kernels.matmul.quantized import hopper, turing  # not every platform has Mosaic GPU

        assert isinstance(weights, Quantized)
        x = x if sources is None else x[sources]
        own = turing if hopper_plan.refusal(len(x), x.dtype, weights, x.dtype, form.hardware) else hopper
        kernel = sequential_vmap(functools.partial(own.grouped_product, hardware=form.hardware))
        out = kernel(x, weights, groups.sizes)
    else:
        if isinstance(weights, Quantized) and form.family != "xla":
            x, weights = widened_for(x, weights, x.dtype)
        rows = Rows(x, sources, groups.scale)
        out = _run(form, "product", rows, weights, groups.sizes, transposed=form.transposed)
    return _summed(out, groups) if form.tokens == "out" else out


@functools.partial(jax.jit, static_argnums=0)
def _backward(form: _Form, x: Array, weights: Array | Quantized, groups: Groups, d_out: Array) -> Any:
    """XLA drops a gradient that nobody wants."""
    back = form._replace(transposed=not form.transposed, tokens=MIRRORED[form.tokens], unpacks=False)
    if isinstance(weights, Quantized):
        return _forward(back, d_out, weights, groups), None, None
    sides = [Rows(a, groups.tokens if f.tokens == "in" else None) for a, f in ((x, form), (d_out, back))]
    left, right = reversed(sides) if form.transposed else sides
    return _forward(back, d_out, weights, groups), _run(form, "outer", left, right, groups.sizes), None


def _twin(form: _Form, x: Array, weights: Array | Quantized, groups: Groups) -> Array:
    weights = weights.dequantize(x.dtype) if isinstance(weights, Quantized) else weights
    rows = x[groups.tokens] if form.tokens == "in" else x
    out = jax.lax.ragged_dot(rows, weights.mT if form.transposed else weights, groups.sizes, form.precision)
    return _summed(out, groups) if form.tokens == "out" else out


_product = Operation(
    value=_forward,
    forward=lambda *arguments: (_forward(*arguments), None),
    backward=lambda form, operands, _, d_out, wanted: _backward(form, *operands, d_out),
    twin=_twin,
)
