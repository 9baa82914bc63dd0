"""Layers whose matrix is quantised, and so frozen. They take the plain ones' places in a model."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxattn import ops
from jaxattn.model.experts import ExpertLinear
from jaxattn.model.gpt import GPT
from jaxattn.model.layers import TENSOR, DeferredBias, Frozen, Linear, value_of
from jaxattn.model.rounding import Scheme, checked_scheme, group_of, quantize
from jaxattn.model.weights import copy_of, named_modules
from jaxattn.ops.grouped import Tokens
from pallas_kernels.matmul.quantized import Quantized

_log = logging.getLogger("jaxattn")


class Coded(NamedTuple):
    """What stands in for a weight."""

    matrix: Quantized
    columns: Any = None
    """int32 [..., columns]: the input that each column reads, if they are not in order, as in act-order."""

    def named(self, weight: str) -> dict[str, Any]:
        """The arrays under their stored names, which take the place of that weight's."""
        matrix, layer = self.matrix, weight.removesuffix("weight")
        arrays = {
            "codes": matrix.codes,
            "scales": matrix.scales,
            "zeros": matrix.zeros,
            "columns": self.columns,
        }
        return {layer + name: array for name, array in arrays.items() if array is not None}


class _Holder(nnx.Module):
    def __init__(self, coded: Coded, bias: nnx.Param[Array] | None) -> None:
        matrix, self.bias = coded.matrix, bias
        self.kind, self.group = matrix.kind, matrix.group
        self.codes, self.scales = Frozen(matrix.codes), Frozen(matrix.scales)
        self.zeros, self.columns = (None if x is None else Frozen(x) for x in (matrix.zeros, coded.columns))

    @property
    def coded(self) -> Coded:
        arrays = self.codes.get_value(), self.scales.get_value(), value_of(self.zeros)
        return Coded(Quantized(*arrays, self.kind, self.group), value_of(self.columns))

    def quantized_weights(self) -> tuple[Quantized, Array | None] | None:
        is_exact = type(self) in (QuantizedLinear, QuantizedExpertLinear) and self.columns is None
        return (self.coded.matrix, value_of(self.bias)) if is_exact else None


class QuantizedLinear(_Holder, Linear):
    """A `Linear` with `codes`, `scales` and perhaps `zeros` and `columns`, in place of `weight`."""

    @property
    def outputs(self) -> int:
        return self.codes.shape[0]

    def defer_bias(self, x: Array, implementation: str | None) -> DeferredBias:
        if type(self) is QuantizedLinear:
            return self._product(x, implementation, None)
        return super().defer_bias(x, implementation)

    def _product(self, x: Array, implementation: str | None, out_dtype: DTypeLike | None) -> DeferredBias:
        matrix, columns = self.coded
        if columns is not None:  # a shard's columns read the inputs of all shards
            x = jax.lax.all_gather(x, TENSOR, axis=x.ndim - 1, tiled=True) if self.is_row_parallel else x
            x = x[..., columns]
        return DeferredBias(ops.quantized_product(x, matrix, out_dtype, implementation), value_of(self.bias))


class QuantizedExpertLinear(_Holder, ExpertLinear):
    """The same for experts: each array leads with their axis."""

    def __call__(self, x: Array, groups: ops.Groups, tokens: Tokens, implementation: str | None) -> Array:
        matrix, columns = self.coded
        if columns is not None:  # each expert has an order of its own
            x, tokens = (x[groups.tokens], None) if tokens == "in" else (x, tokens)
            experts = jnp.repeat(jnp.arange(len(columns)), groups.sizes, total_repeat_length=len(x))
            x = jnp.take_along_axis(x, columns[experts], axis=1)
        return self._product(x, matrix, groups, tokens, implementation)


def with_coded(model: GPT, weights: Mapping[str, Coded]) -> GPT:
    """Return a copy of `model` in which these stand in for the weights of their names."""
    model = copy_of(model)
    modules = named_modules(model)
    for name, coded in weights.items():
        owner, _, attribute = (layer := name.removesuffix(".weight")).rpartition(".")
        plain: Any = modules[layer]
        kind = QuantizedExpertLinear if isinstance(plain, ExpertLinear) else QuantizedLinear
        setattr(modules[owner], attribute, kind(coded, plain.bias))
    return model


def coded_weights(model: GPT) -> dict[str, Coded]:
    """The inverse of `with_coded`."""
    layers = ((path, layer) for path, layer in nnx.iter_modules(model) if isinstance(layer, _Holder))
    return {".".join(map(str, (*path, "weight"))): layer.coded for path, layer in layers}


def can_be_coded(name: str, shape: tuple[int, ...]) -> bool:
    """Embeddings, routers, norms and biases stay as they are."""
    is_matrix = name.startswith(("blocks.", "head.")) and name.endswith(".weight") and len(shape) > 1
    return is_matrix and ".router." not in name and ".shared_gate." not in name


def scheme_of(name: str, shape: tuple[int, ...], scheme: Scheme) -> Scheme | None:
    """How `scheme` rounds that weight. The head loses nothing in int8, and much in fewer bits."""
    return None if not can_be_coded(name, shape) else "int8" if name == "head.weight" else scheme


def quantized(model: GPT, scheme: Scheme) -> GPT:
    """Return a copy of `model` with its plain layers quantised, a matrix at a time."""
    checked_scheme(scheme)
    weights = {}
    for path, layer in nnx.iter_modules(model):
        if (isinstance(layer, Linear) and layer.is_plain) or type(layer) is ExpertLinear:
            name, matrix = ".".join(map(str, (*path, "weight"))), layer.weight[...]
            if (own := scheme_of(name, matrix.shape, scheme)) and group_of(matrix.shape[-1], own):
                weights[name] = Coded(quantize(matrix, own))
            elif own:
                _log.warning("%s stays unquantised: %s takes a multiple of 64 inputs.", name, own)
    return with_coded(model, weights)
