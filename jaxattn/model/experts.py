"""A mixture of experts. No token is dropped, and the products read the tokens where they lie."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxattn import ops
from jaxattn.model import layers
from jaxattn.model.config import GPTConfig
from jaxattn.model.layers import TENSOR, DeferredBias, Linear, Precision, Stream
from jaxattn.model.mlp import MLP
from jaxattn.model.router import Router, Routing, in_float32
from jaxattn.ops.activation import ACTIVATIONS
from jaxattn.ops.grouped import Tokens
from pallas_kernels.common.varying import vary_like
from pallas_kernels.matmul.quantized import Quantized


class ExpertLinear(nnx.Module):
    """A `Linear` for each expert: the weight is [experts, out, in]. The caller adds the bias."""

    def __init__(
        self, count: int, inputs: int, outputs: int, *, bias: bool, dtype: DTypeLike, key: Array, std: float
    ) -> None:
        self.weight = nnx.Param(layers.normal(key, std, (count, outputs, inputs), dtype))
        self.bias = nnx.Param(jnp.zeros((count, outputs), dtype)) if bias else None

    def __call__(self, x: Array, groups: ops.Groups, tokens: Tokens, implementation: str | None) -> Array:
        """`implementation` is the model's."""
        return self._product(x, self.weight[...].astype(x.dtype), groups, tokens, implementation)

    def quantized_weights(self) -> tuple[Quantized, Array | None] | None:
        """The matrices and the bias, if the call is exactly the product with quantised matrices."""
        return None

    @staticmethod
    def _product(
        x: Array, weight: Array | Quantized, groups: ops.Groups, tokens: Tokens, implementation: str | None
    ) -> Array:
        family = "xla" if ops.asks_for_xla(implementation) else "auto"
        return ops.grouped_product(x, weight, groups, transposed=True, tokens=tokens, implementation=family)

    def bias_of(self, experts: Array) -> Array | float:
        """0 past the last expert."""
        if self.bias is None:
            return 0.0
        return self.bias[...].astype(jnp.float32).at[experts].get(mode="fill", fill_value=0)


class Experts(nnx.Module):
    """The routed experts, each an MLP as the dense one is."""

    shards = 1
    """Above 1, this is a shard with that share of the experts."""

    def __init__(
        self, config: GPTConfig, stored: DTypeLike, implementation: str | None, rngs: nnx.Rngs
    ) -> None:
        self.config, self.implementation = config, implementation

        def linear(inputs: int, outputs: int, std: float) -> ExpertLinear:
            count, bias = config.num_experts or 0, config.has_mlp_bias
            return ExpertLinear(count, inputs, outputs, bias=bias, dtype=stored, key=rngs.params(), std=std)

        inner = config.expert_inner_width
        self.up = linear(config.width, inner * (1 + config.gated_mlp), layers.INIT_STD)
        self.down = linear(inner, config.width, layers.residual_std(config))

    def __call__(
        self, x: Float[Array, "tokens width"], routing: Routing, present: Bool[Array, "..."] | None
    ) -> Float[Array, "tokens width"]:
        count, experts = (self.config.num_experts or 0) // self.shards, routing.experts
        if self.shards > 1:
            shard, experts = jnp.divmod(experts, count)
            experts = jnp.where(shard == jax.lax.axis_index(TENSOR), experts, count)
        if present is not None:  # padding sorts behind the last group, as other shards' rows do
            experts = jnp.where(present.reshape(-1, 1), experts, count)
        # JAX's sort would not mark `order` as varying, and then sum the shards' gradients in unlike orders.
        pairs = vary_like(jnp.arange(experts.size, dtype=jnp.int32), experts)
        of_row, order = jax.lax.sort_key_val(experts.ravel(), pairs)
        rows = jnp.zeros_like(order).at[order].set(pairs, unique_indices=True).reshape(experts.shape)
        sizes = (experts.ravel() == jnp.arange(count, dtype=jnp.int32)[:, None]).sum(1, dtype=jnp.int32)
        groups = ops.Groups(sizes, order // experts.shape[1], rows)

        # The weights go in before the second product, so that the backward pass does not need its rows.
        weights = routing.weights.ravel().at[order].get(unique_indices=True, mode="promise_in_bounds")
        weights = jax.lax.optimization_barrier(weights)  # or the gradient's scatter would also do its sums
        up = self.up(x, groups, "in", self.implementation)
        out = self.down(jax.checkpoint(self._inner)(up, of_row, weights), groups, "out", self.implementation)
        if self.down.bias is not None:
            bias = (routing.weights[..., None] * self.down.bias_of(experts)).sum(1)
            out = (out.astype(jnp.float32) + bias).astype(out.dtype)
        return out if self.shards == 1 else jax.lax.psum(out, TENSOR)

    def _inner(self, up: Array, experts: Array, weights: Array) -> Array:
        config, wide = self.config, up.astype(jnp.float32) + self.up.bias_of(experts)
        gate, value = jnp.split(wide, 2, axis=-1) if config.gated_mlp else (wide, 1.0)
        if (limit := config.swiglu_limit) is not None:
            gate, value = jnp.minimum(gate, limit), jnp.clip(value, -limit, limit) + 1
        return (ACTIVATIONS[config.activation](gate) * value * weights[:, None]).astype(up.dtype)


class MixtureOfExperts(nnx.Module):
    """It stands in a block in place of the MLP."""

    def __init__(
        self, config: GPTConfig, precision: Precision, implementation: str | None, rngs: nnx.Rngs
    ) -> None:
        self.config, self.implementation = config, implementation
        self.dtype, stored = precision
        self.router = Router(config, dtype=stored, key=rngs.params())
        self.experts = Experts(config, stored, implementation, rngs)
        inner = config.shared_expert_width
        self.shared = None if inner is None else MLP(config, inner, precision, implementation, rngs)
        self.shared_gate = (
            Linear(config.width, 1, bias=False, dtype=stored, key=rngs.params())
            if config.shared_expert_gate
            else None
        )

    def __call__(
        self, x: Stream, present: Bool[Array, "batch length"] | None
    ) -> tuple[DeferredBias, Routing]:
        tokens = x.reshape(-1, x.shape[-1])
        routing = self.router(tokens, self.implementation)
        out = self.experts(tokens, routing, present).reshape(x.shape)
        if self.shared is not None:
            shared = self.shared(x).added(self.implementation).astype(jnp.float32)
            if self.shared_gate is not None:
                shared *= jax.nn.sigmoid(in_float32(self.shared_gate, x, self.implementation))
            out = (out.astype(jnp.float32) + shared).astype(x.dtype)
        return DeferredBias(out, None), routing
