"""Gemma 4's per-layer inputs: a token has a small embedding for each block, which that block gates in."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxattn import ops
from jaxattn.model.config import GPTConfig
from jaxattn.model.layers import (
    DeferredBias,
    Embedding,
    Linear,
    Norm,
    Precision,
    Stream,
    project,
    residual_std,
)


class LayerInputs(nnx.Module):
    """Each is a row of a table of its own, plus a projection of the token's embedding."""

    def __init__(
        self, config: GPTConfig, precision: Precision, implementation: str | None, rngs: nnx.Rngs
    ) -> None:
        self.size, self.implementation = config.layer_input_width or 0, implementation
        (self.dtype, stored), total = precision, config.num_layers * self.size
        self.table = Embedding(total, config.vocab_size, bias=False, dtype=stored, key=rngs.params())
        self.projection = Linear(config.width, total, bias=False, dtype=stored, key=rngs.params())
        self.projection_norm = Norm(config, self.size, dtype=stored)

    def __call__(self, tokens: Int[Array, "batch length"], embedded: Stream) -> tuple[Array, ...]:
        shape = (*tokens.shape, -1, self.size)
        rows = self.table.lookup(tokens).astype(jnp.float32).reshape(shape) * self.size**0.5
        projected = self.projection(embedded.astype(self.dtype), self.implementation, jnp.float32)
        normed = self.projection_norm(projected.reshape(shape) * embedded.shape[2] ** -0.5)
        return jnp.unstack(((normed + rows) * 0.5**0.5).astype(self.dtype), axis=2)


class LayerInput(nnx.Module):
    """A gated MLP whose value is the layer's input, and whose gate reads the stream without a norm."""

    def __init__(
        self, config: GPTConfig, precision: Precision, implementation: str | None, rngs: nnx.Rngs
    ) -> None:
        self.activation, self.implementation = config.activation, implementation
        self.dtype, stored = precision
        width, size, std = config.width, config.layer_input_width or 0, residual_std(config)
        self.gate = Linear(width, size, bias=False, dtype=stored, key=rngs.params())
        self.output = Linear(size, width, bias=False, dtype=stored, key=rngs.params(), std=std)
        self.post_norm = Norm(config, width, dtype=stored)

    def __call__(self, stream: Stream, own: Float[Array, "batch length size"]) -> DeferredBias:
        gate = project(self.gate, stream.astype(self.dtype), self.implementation).added(self.implementation)
        both = jnp.concatenate([gate, own.astype(self.dtype)], axis=2)
        inner = ops.activate(both, None, self.activation, gated=True, implementation=self.implementation)
        return project(self.output, inner, self.implementation)
