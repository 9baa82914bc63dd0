"""The dense MLP."""

from typing import Any

import jax
from flax import nnx

from jaxattn import ops
from jaxattn.model import layers
from jaxattn.model.config import GPTConfig
from jaxattn.model.layers import DeferredBias, Linear, Precision, Stream


class MLP(nnx.Module):
    """In a gated MLP, the rows of `up` are the gate's and then the value's: one product serves both."""

    def __init__(
        self, config: GPTConfig, inner: int, precision: Precision, implementation: str | None, rngs: nnx.Rngs
    ) -> None:
        self.config, self.implementation = config, implementation
        self.dtype, stored = precision
        width, bias = config.width, config.has_mlp_bias
        rows, std = 2 * inner if config.gated_mlp else inner, layers.residual_std(config)
        self.up = Linear(width, rows, bias=bias, dtype=stored, key=rngs.params())
        self.down = Linear(inner, width, bias=bias, dtype=stored, key=rngs.params(), std=std)

    def __call__(self, x: Stream) -> DeferredBias:
        config, implementation = self.config, self.implementation

        if (fused := self._fused(x)) is not None:
            return fused

        def finish(down: Linear, up: DeferredBias) -> DeferredBias:
            coded = down.quantized_weights() if isinstance(down, Linear) else None
            if coded is not None and config.gated_mlp and up.bias is None:
                product = ops.gated_product(up.values, coded[0], config.activation, implementation)
                return DeferredBias(down.summed(product), coded[1])
            inner = ops.activate(
                *up, config.activation, gated=config.gated_mlp, implementation=implementation
            )
            return layers.project(down, inner, implementation)

        up = layers.project(self.up, x, implementation)
        if getattr(self.down, "reads_input_little", False):  # that array is a fifth of a block's memory
            return jax.checkpoint(finish, policy=jax.checkpoint_policies.dots_saveable)(self.down, up)
        return finish(self.down, up)

    def _fused(self, x: Stream) -> DeferredBias | None:
        up, down = (y.plain_weights() if isinstance(y, Linear) else None for y in (self.up, self.down))
        if up is None or down is None:
            return None
        options: Any = {"gated": self.config.gated_mlp, "implementation": self.implementation}
        product = ops.fused_mlp(x, *up, down[0], self.config.activation, **options)
        return None if product is None else DeferredBias(self.down.summed(product), down[1])
