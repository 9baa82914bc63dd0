"""Gemma 4's mixture: experts and a dense MLP side by side, each between norms of its own."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool

from jaxattn.model.config import GPTConfig
from jaxattn.model.experts import Experts, MixtureOfExperts
from jaxattn.model.layers import DeferredBias, Norm, Precision, Stream
from jaxattn.model.mlp import MLP
from jaxattn.model.router import Router, Routing


class ExpertsBesideMLP(MixtureOfExperts):
    """It reads the stream itself, so its block has no `mlp_norm`."""

    shared: MLP

    def __init__(
        self, config: GPTConfig, inner: int, precision: Precision, implementation: str | None, rngs: nnx.Rngs
    ) -> None:
        self.config, self.implementation = config, implementation
        self.dtype, stored = precision
        self.shared_norm = Norm(config, config.width, dtype=stored)
        self.shared = MLP(config, inner, precision, implementation, rngs)
        self.shared_post_norm = Norm(config, config.width, dtype=stored)
        self.router_norm = Norm(config, config.width, dtype=stored)
        self.router = Router(config, dtype=stored, key=rngs.params())
        self.expert_scales = nnx.Param(jnp.ones(config.num_experts, stored))
        self.experts_norm = Norm(config, config.width, dtype=stored)
        self.experts = Experts(config, stored, implementation, rngs)
        self.experts_post_norm = Norm(config, config.width, dtype=stored)

    def __call__(
        self, x: Stream, present: Bool[Array, "batch length"] | None
    ) -> tuple[DeferredBias, Routing]:
        tokens = x.reshape(-1, width := x.shape[2])
        routing = self.router(self.router_norm(tokens) * width**-0.5, self.implementation)
        scales = self.expert_scales[...].astype(jnp.float32)[routing.experts]
        routing = routing._replace(weights=routing.weights * scales)
        routed = self.experts(self.experts_norm(tokens).astype(self.dtype), routing, present)
        shared = self.shared(self.shared_norm(x).astype(self.dtype)).added(self.implementation)
        out = self.shared_post_norm(shared) + self.experts_post_norm(routed).reshape(x.shape)
        return DeferredBias(out.astype(x.dtype), None), routing
