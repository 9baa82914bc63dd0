"""LoRA: a `Linear` whose weight stays frozen, plus trained updates of low rank to some of its rows."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxattn.model.gpt import GPT
from jaxattn.model.layers import DeferredBias, Linear
from jaxattn.model.quantized import QuantizedLinear
from jaxattn.model.weights import copy_of, named_modules


class Target(NamedTuple):
    """Rows of a `Linear` that get an update of their own, such as the keys' in the QKV projection."""

    layer: str  # such as "blocks.0.attention.qkv"
    name: str  # that of those rows in transformers, such as "model.layers.0.self_attn.k_proj"
    rows: range
    inputs: int

    @property
    def part(self) -> str:
        return self.name.rpartition(".")[2]

    def shapes(self, rank: int) -> dict[str, tuple[int, int]]:
        """Of A and B, under their stored names. The update is B @ A."""
        prefix = f"{self.layer}.lora.{self.part}"
        return {f"{prefix}.a": (rank, self.inputs), f"{prefix}.b": (len(self.rows), rank)}


class _Factors(nnx.Module):
    def __init__(self, target: Target, rank: int) -> None:
        self.first_row = target.rows.start
        self.a, self.b = (
            nnx.Param(jax.ShapeDtypeStruct(x, jnp.float32)) for x in target.shapes(rank).values()
        )


class LoRALinear(Linear):
    """`x @ (weight + scale * B @ A).T + bias`. The sum of the matrices is never formed."""

    reads_input_little = True

    def __init__(self, base: Linear, targets: Iterable[Target], rank: int, scale: float) -> None:
        if isinstance(base, QuantizedLinear):
            assert isinstance(self, QuantizedLinear)
            QuantizedLinear.__init__(self, base.coded, base.bias)
        else:
            self.weight, self.bias = base.weight, base.bias
        self.scale = scale
        self.lora = nnx.Dict({target.part: _Factors(target, rank) for target in targets})

    def defer_bias(self, x: Array, implementation: str | None) -> DeferredBias:
        return self._product(x, implementation, None)

    def _product(self, x: Array, implementation: str | None, out_dtype: DTypeLike | None) -> DeferredBias:
        # The parts share two products: their A's are stacked, and their B's lie on a block diagonal.
        parts, outputs = list(self.lora.values()), self.outputs
        a = jnp.concatenate([part.a[...] for part in parts])
        columns = [
            jnp.pad(x.b[...], ((x.first_row, outputs - x.first_row - len(x.b[...])), (0, 0))) for x in parts
        ]
        b = self.scale * jnp.concatenate(columns, axis=1)
        # With the barriers, each sum goes into the large product, which hides the time to read its addend.
        low = jnp.einsum("...i,ri->...r", jax.lax.optimization_barrier(x), a.astype(x.dtype))
        update = jnp.einsum("...r,or->...o", low, b.astype(x.dtype), preferred_element_type=out_dtype)
        product, bias = super()._product(x, implementation, out_dtype)
        return DeferredBias(product + jax.lax.optimization_barrier(update), bias)


class QuantizedLoRALinear(LoRALinear, QuantizedLinear):
    """The same over a quantised matrix."""


def with_lora(model: GPT, targets: Iterable[Target], rank: int, scale: float) -> GPT:
    """Return a copy of `model` with `LoRALinear`s, whose factors are shapes until they are given values."""
    model = copy_of(model)
    by_layer: dict[str, list[Target]] = {}
    for target in targets:
        by_layer.setdefault(target.layer, []).append(target)
    modules = named_modules(model)
    for layer, own in by_layer.items():
        owner, _, attribute = layer.rpartition(".")
        base = getattr(modules[owner], attribute)
        kind = QuantizedLoRALinear if isinstance(base, QuantizedLinear) else LoRALinear
        setattr(modules[owner], attribute, kind(base, own, rank, scale))
    return model


def is_factor(name: str) -> bool:
    return ".lora." in name


def first_factors(shapes: Mapping[str, Array], seed: int) -> dict[str, Array]:
    """As in peft: A is uniform within 1 / sqrt(inputs), and B is zero, so training starts at the base."""

    def first(index: int, name: str, shape: tuple[int, ...]) -> Array:
        if name.endswith(".b"):
            return jnp.zeros(shape, jnp.float32)
        key, bound = jax.random.fold_in(jax.random.key(seed), index), 1 / math.sqrt(shape[1])
        return jax.random.uniform(key, shape, jnp.float32, -bound, bound)

    return {name: first(index, name, shapes[name].shape) for index, name in enumerate(sorted(shapes))}
