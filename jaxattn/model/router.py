"""The router of a mixture of experts: which experts each token goes to, and their weights. All is float32."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxattn.model.config import GPTConfig
from jaxattn.model.layers import Linear

_COMPARISONS = 2**24  # up to which ranking by comparing all pairs is faster than a sort


class Routing(NamedTuple):
    experts: Int[Array, "tokens per_token"]
    weights: Float[Array, "tokens per_token"]
    probabilities: Float[Array, "tokens experts"]
    """Of all experts, for the balancing loss."""


class Router(nnx.Module):
    def __init__(self, config: GPTConfig, *, dtype: DTypeLike, key: Array) -> None:
        self.config, count = config, config.num_experts or 0
        self.logits = Linear(config.width, count, bias=config.router_bias, dtype=dtype, key=key)
        # It moves the choice and not the weights, so it has no gradient. 16 bits would change choices.
        self.selection_bias = nnx.Param(jnp.zeros(count, jnp.float32)) if config.selection_bias else None

    def __call__(self, x: Float[Array, "tokens width"], implementation: str | None) -> Routing:
        return self.route(in_float32(self.logits, x, implementation))

    def route(self, logits: Float[Array, "tokens experts"]) -> Routing:
        config = self.config
        scores = jax.nn.softmax(logits) if config.router_scores == "softmax" else jax.nn.sigmoid(logits)
        # The logits have the scores' order, and do not round to ties.
        merit = scores if config.selection_bias or config.router_groups > 1 else logits
        if self.selection_bias is not None:
            merit = merit + self.selection_bias[...]
        if config.router_groups > 1:  # a group is as good as its two best experts
            groups = merit.reshape(len(merit), config.router_groups, -1)
            best = _largest(lax.top_k(groups, 2)[0].sum(2), config.router_groups_per_token)
            is_open = _are_chosen(best, config.router_groups).any(1)
            merit = jnp.where(is_open[..., None], groups, -jnp.inf).reshape(merit.shape)
        experts = _largest(merit, config.experts_per_token)

        def chosen(x: Array) -> Array:
            return jnp.where(_are_chosen(experts, x.shape[1]), x[:, None], 0).sum(2)

        if config.router_scores == "softmax" and config.router_normalise:  # the same, in fewer kernels
            weights = jax.nn.softmax(chosen(logits))
        else:
            weights = chosen(scores)
            weights /= weights.sum(1, keepdims=True) + 1e-20 if config.router_normalise else 1
        return Routing(
            experts, config.router_scale * weights, scores / (scores.sum(1, keepdims=True) + 1e-20)
        )


def in_float32(layer: Linear | Callable[[Array], Array], x: Array, implementation: str | None) -> Array:
    """Apply a `Linear`, or any module that a user has put in its place."""
    if isinstance(layer, Linear):
        return layer(x, implementation, jnp.float32)
    return layer(x.astype(jnp.float32)).astype(jnp.float32)


def _are_chosen(chosen: Int[Array, "tokens per_token"], count: int) -> Array:
    """One-hot. Unlike a gather, it fuses, and its gradient needs no scatter."""
    return chosen[..., None] == jnp.arange(count, dtype=jnp.int32)


def _largest(x: Float[Array, "tokens options"], count: int) -> Int[Array, "tokens count"]:
    """The indices of `lax.top_k`."""
    x = lax.stop_gradient(x)
    if x.size * x.shape[1] > _COMPARISONS:
        return lax.top_k(x, count)[1]
    x, index = jnp.where(jnp.isnan(x), jnp.inf, x), jnp.arange(x.shape[1], dtype=jnp.int32)
    own, other = x[:, :, None], x[:, None, :]
    ranks = ((other > own) | ((other == own) & (index < index[:, None]))).sum(2, dtype=jnp.int32)
    return jnp.where(ranks[:, None] == index[:count, None], index, 0).sum(2, dtype=jnp.int32)
