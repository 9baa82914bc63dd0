"""Layers whose products run in fp8, for training. Their weights, and the names of those, stay as they are."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxattn.errors import InputError
from jaxattn.model.experts import ExpertLinear
from jaxattn.model.gpt import GPT
from jaxattn.model.layers import TENSOR, DeferredBias, Linear, Stream, value_of
from jaxattn.model.mlp import MLP
from jaxattn.model.weights import copy_of, part_of
from jaxattn.ops.fp8 import fp8_mlp, fp8_product
from jaxattn.ops.fp8_grouped import fp8_grouped_product
from jaxattn.ops.fp8_head import Options, fp8_cross_entropy
from jaxattn.ops.grouped import Groups, Tokens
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


class Fp8ExpertLinear(ExpertLinear):
    def __call__(self, x: Array, groups: Groups, tokens: Tokens, implementation: str | None) -> Array:
        return fp8_grouped_product(x, self.weight[...].astype(x.dtype), groups, tokens, implementation)


class Fp8GPT(GPT):
    """Its loss runs the head in fp8, unless that gathers the rows that have a target."""

    _has_bare_head = True

    def summed_loss(
        self, hidden: Stream, targets: Array, factor: Array | float = 1.0, *, sparse: bool = False
    ) -> Array:
        if sparse:
            return GPT.summed_loss(self, hidden, targets, factor, sparse=True)
        head, shard = self.output_layer.weight[...], (TENSOR, self.config.vocab_size)
        options = Options(shard if self.shards > 1 else None, self.implementation)
        return fp8_cross_entropy(hidden, head, targets, factor, options)


_IN_FP8: dict[type, type] = {Linear: Fp8Linear, ExpertLinear: Fp8ExpertLinear}


def has_fp8_head(model: GPT) -> bool:
    is_wide = ("token_embedding" if model.head is None else "head") in model.float32_parts
    is_plain = isinstance(model, GPT) and jax.eval_shape(GPT.plain_head, model) is not None
    return is_plain and model.config.width % MULTIPLE == 0 and not is_wide


def with_fp8(model: GPT) -> GPT:
    """Return a copy of `model` that runs `fp8_layers` in fp8, and the loss too if it `has_fp8_head`."""
    model = copy_of(model)
    for layer in fp8_layers(model).values():
        object.__setattr__(layer, "__class__", _IN_FP8[type(layer)])
    for _, mlp in nnx.iter_modules(model):
        if type(mlp) is MLP and type(mlp.up) is type(mlp.down) is Fp8Linear:
            object.__setattr__(mlp, "__class__", Fp8MLP)
    if has_fp8_head(model):
        object.__setattr__(model, "__class__", Fp8GPT)
    return model


def fp8_layers(model: GPT) -> dict[str, Linear | ExpertLinear]:
    """The blocks' layers, if both sides are multiples of 16. Routers and float32 parts are left out."""
    if model.dtype != jnp.bfloat16:
        raise InputError(f"fp8 products need a model that computes in bfloat16, not {model.dtype.name}.")
    found = {}
    for path, layer in nnx.iter_modules(model):
        name = ".".join(map(str, path))
        if not isinstance(layer, Linear | ExpertLinear) or path[0] != "blocks" or "router" in path:
            continue
        if type(layer) not in _IN_FP8:
            raise InputError(f"fp8 products need plain layers, and {name} is a {type(layer).__name__}.")
        fits = not any(side % MULTIPLE for side in layer.weight.shape[-2:])
        if fits and part_of(name) not in model.float32_parts:
            found[name] = layer
    return found
