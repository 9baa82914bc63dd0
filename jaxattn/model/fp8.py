"""Layers whose products run in fp8, for training. Their weights, and the names of those, stay as they are."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxattn.errors import InputError
from jaxattn.model.gpt import GPT
from jaxattn.model.layers import DeferredBias, Linear, Stream, value_of
from jaxattn.model.mlp import MLP
from jaxattn.model.weights import part_of
from jaxattn.ops.fp8 import fp8_mlp, fp8_product
from pallas_kernels.reductions.fp8 import MULTIPLE


class Fp8Linear(Linear):
    def defer_bias(self, x: Array, implementation: str | None) -> DeferredBias:
        return self._product(x, implementation, None)

    def _product(self, x: Array, implementation: str | None, out_dtype: DTypeLike | None) -> DeferredBias:
        product = fp8_product(x, self.weight[...].astype(x.dtype), implementation)
        return DeferredBias(product.astype(out_dtype or x.dtype), value_of(self.bias))


class Fp8MLP(MLP):
    """Of two `Fp8Linear`s. The activation writes their operands itself, forward and backward."""

    def __call__(self, x: Stream) -> DeferredBias:
        config, (up, down) = self.config, (y.weight[...].astype(x.dtype) for y in (self.up, self.down))
        operands = x, up, value_of(self.up.bias), down, config.activation
        product = fp8_mlp(*operands, gated=config.gated_mlp, implementation=self.implementation)
        return DeferredBias(self.down.summed(product), value_of(self.down.bias))


def with_fp8(model: GPT) -> GPT:
    """Return a copy of `model` in which the layers that `fp8_layers` names are `Fp8Linear`s."""
    model = nnx.clone(model)
    for layer in fp8_layers(model).values():
        object.__setattr__(layer, "__class__", Fp8Linear)
    for _, mlp in nnx.iter_modules(model):
        if type(mlp) is MLP and type(mlp.up) is type(mlp.down) is Fp8Linear:
            object.__setattr__(mlp, "__class__", Fp8MLP)
    return model


def fp8_layers(model: GPT) -> dict[str, Linear]:
    """The blocks' dense layers, if both sides are multiples of 16. Routers and float32 parts are left out."""
    if model.dtype != jnp.bfloat16:
        raise InputError(f"fp8 products need a model that computes in bfloat16, not {model.dtype.name}.")
    found = {}
    for path, layer in nnx.iter_modules(model):
        name = ".".join(map(str, path))
        if not isinstance(layer, Linear) or path[0] != "blocks" or "router" in path:
            continue
        if type(layer) not in (Linear, Fp8Linear):
            raise InputError(f"fp8 products need plain layers, and {name} is a {type(layer).__name__}.")
        fits = not any(side % MULTIPLE for side in layer.weight.shape[-2:])
        if fits and part_of(name) not in model.float32_parts:
            found[name] = layer
    return found
