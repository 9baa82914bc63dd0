"""Self-attention straight on the result of a QKV projection, for the model.

Splitting it for the kernels and joining their gradients would each copy it. A family with a `packed` module
reads it in place and writes one gradient. Any other call is split, with the same results.
"""

import dataclasses
import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxattn.attention import arguments, dispatch, sharding, vjp
from jaxattn.attention.dot_product import attend
from jaxattn.hardware import current_hardware
from jaxattn.ops.bias import add_bias, bias_grad
from pallas_kernels.common.contract import Inputs, Masks, Outputs, Upstream
from pallas_kernels.common.masking import Index
from pallas_kernels.reductions import add_bias_xla

PACKED_FAMILIES = ("hopper",)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Packed:
    """Stands for `Inputs` in the VJP. `projected` has the bias added, which is here to get its gradient."""

    projected: jax.Array
    projection_bias: jax.Array | None
    heads: int = dataclasses.field(metadata={"static": True})
    kv_heads: int = dataclasses.field(metadata={"static": True})

    def __getattr__(self, name: str) -> Any:
        if name not in Inputs._fields:
            raise AttributeError(name)
        return getattr(split_heads(self.projected, self.heads, self.kv_heads), name)

    @property
    def by_heads(self) -> jax.Array:
        return self.projected.reshape(*self.projected.shape[:2], self.heads + 2 * self.kv_heads, -1)


class _Passes(vjp.Unsplit):
    def forward(self, inputs: Any, masks: Masks, out_dtype: DTypeLike, with_remainder: bool) -> Outputs:
        kernels = _kernels(self.family)
        return kernels.forward(inputs.by_heads, inputs.kv_heads, masks, self.options, with_remainder)

    def backward(self, inputs: Any, masks: Masks, upstream: Upstream) -> Any:
        has_bias = inputs.projection_bias is not None
        gradient, sums = _kernels(self.family).backward(
            inputs.by_heads, inputs.kv_heads, masks, self.options, upstream, wants_sums=has_bias
        )
        gradient = gradient.reshape(inputs.projected.shape)
        if has_bias:
            sums = bias_grad(gradient) if sums is None else sums.reshape(-1)
        return _Packed(gradient, sums, inputs.heads, inputs.kv_heads)

    def twin(self, inputs: Any, masks: Masks) -> vjp.Result:
        projected, bias = inputs.projected.astype(jnp.float32), inputs.projection_bias
        if bias is not None:
            projected += jnp.broadcast_to(bias - jax.lax.stop_gradient(bias), projected.shape)
        return super().twin(split_heads(projected, inputs.heads, inputs.kv_heads), masks)


def packed_attention(
    projected: Float[Array, "batch length width"],
    bias: Float[Array, " width"] | None,
    *,
    heads: int,
    kv_heads: int,
    first_batch: Index | None = None,
    **options: Any,
) -> Float[Array, "batch length heads dim"]:
    """`dot_product_attention` of the query, key and value that lie side by side in `projected + bias`.

    Args:
        projected: All query heads, then the key heads, then the value heads.
        bias: The projection's. The kernels sum its gradient while they hold the tiles.
        heads: Of the query.
        kv_heads: Of the key, and of the value.
        first_batch: In `shard_map`, the global index of the first row, by which dropout goes.
        **options: The keywords of `dot_product_attention`, less `return_residual` and `sinks`.
    """
    request = dispatch.Request.take_from(options)
    inputs = split_heads(projected, heads, kv_heads)
    call = arguments.parse(current_hardware(projected), *inputs[:3], **options)
    if first_batch is not None:
        call = arguments.with_first_batch(call, first_batch, options.get("dropout_rng"))
    if (passes := _packed_passes(projected, call, request)) is None:
        if bias is not None:
            add = add_bias_xla if request.implementation == "xla" else add_bias
            inputs = split_heads(add(projected, bias), heads, kv_heads)
        return attend(call._replace(inputs=inputs), request, inputs.query.shape, return_residual=False)
    bias = None if bias is None else bias.astype(jnp.float32)
    projected, bias, masks = sharding.vary_in_float32((projected, bias, call.masks))
    if bias is not None:  # XLA leaves this to the projection's epilogue
        projected += jnp.broadcast_to(jax.lax.stop_gradient(bias).astype(projected.dtype), projected.shape)
    packed: Any = _Packed(projected, bias, heads, kv_heads)
    return vjp.attend(passes, packed, None, masks)[0]


def split_heads(projected: jax.Array, heads: int, kv_heads: int) -> Inputs:
    by_heads = projected.reshape(*projected.shape[:2], heads + 2 * kv_heads, -1)
    return Inputs(*jnp.split(by_heads, [heads, heads + kv_heads], axis=2))


def _packed_passes(projected: jax.Array, call: arguments.Call, request: dispatch.Request) -> _Passes | None:
    if any(sharding.split_mesh(projected, kind) is not None for kind in (AxisType.Auto, AxisType.Explicit)):
        return None  # each part may be sharded by its own heads
    inputs, _, masks, options = call
    reasons = dispatch.refusals(inputs, masks, options, request, needs_lse=False)
    if (family := dispatch.select(reasons, request, options.hardware)) not in PACKED_FAMILIES:
        return None
    packed = _Packed(projected, None, inputs.query.shape[2], inputs.key.shape[2])
    if _kernels(family).refusal(packed.by_heads):
        return None
    return _Passes(family, dispatch.with_strategy(family, inputs, masks, options, request))


def _kernels(family: str) -> Any:
    return importlib.import_module(f"pallas_kernels.{family}.packed")
