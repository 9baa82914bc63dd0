"""Which weights tensor parallelism splits, and how. It follows Megatron-LM.

    by outputs    qkv, up, latent attention's heads; the tables and the head, by tokens
    by inputs     output and down, whose products the shards then add up
    by experts    each shard has some of them whole

A split weight is [shards, ...], so that code which takes it for the whole one fails on its shape.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.errors import InputError
from jaxattn.model.attention import Attention
from jaxattn.model.experts import MixtureOfExperts
from jaxattn.model.gpt import GPT
from jaxattn.model.latent_attention import LatentAttention
from jaxattn.model.layers import Embedding, Linear
from jaxattn.model.lora import LoRALinear
from jaxattn.model.mlp import MLP
from jaxattn.model.quantized import QuantizedLinear
from jaxattn.model.weights import named_weights
from pallas_kernels.matmul.quantized import BLOCK

_TOKEN_MULTIPLE = 8  # of a shard's tokens, which the head's product wants

type _Cuts = Iterator[tuple[str, int, Sequence[int]]]  # a weight's name, its axis, and the parts along that


@dataclasses.dataclass(frozen=True)
class Split:
    """Each shard takes its share of each part, such as of the queries, the keys and the values."""

    shards: int
    axis: int
    parts: tuple[int, ...]
    multiple: int = 1
    """Of a share. Zeros pad the part to fit."""

    @property
    def shares(self) -> list[int]:
        return [-(-part // (self.shards * self.multiple)) * self.multiple for part in self.parts]

    def shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        return self.shards, *whole[: self.axis], sum(self.shares), *whole[self.axis + 1 :]

    def apply(self, whole: Any) -> Any:
        """A NumPy array stays on the host."""
        if isinstance(whole, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(self.shape(whole.shape), whole.dtype)
        xp, axis, pieces = _module(whole), self.axis, []
        for part, share in zip(_cut(whole, self.parts, axis), self.shares, strict=True):
            if missing := self.shards * share - part.shape[axis]:
                part = xp.pad(part, [(0, missing * (i == axis)) for i in range(part.ndim)])
            part = part.reshape(*whole.shape[:axis], self.shards, share, *whole.shape[axis + 1 :])
            pieces.append(xp.moveaxis(part, axis, 0))
        return xp.concatenate(pieces, axis + 1)

    def undo(self, split: Any) -> Any:
        xp, axis, pieces = _module(split), self.axis, []
        for shares, size in zip(_cut(split, self.shares, axis + 1), self.parts, strict=True):
            part = xp.moveaxis(shares, 0, axis).reshape(
                *split.shape[1 : axis + 1], -1, *split.shape[axis + 2 :]
            )
            pieces.append(_cut(part, (size,), axis)[0])
        return xp.concatenate(pieces, axis)


def plan_splits(model: GPT, shards: int) -> dict[str, Split]:
    """For each weight that is split. The others are whole on every shard. The model may have only shapes."""
    if shards == 1:
        return {}
    check_shards(model, shards)
    splits = {}
    for name, table in token_tables(model).items():
        for own, axis, parts in _by_outputs(table, (model.config.vocab_size,)):
            splits[f"{name}.{own}"] = Split(shards, axis, tuple(parts), _TOKEN_MULTIPLE)
    for layer, block in enumerate(model.blocks):
        attention = _within("attention", _of_attention(block.attention, model.config.qkv_rows_of(layer)))
        for name, axis, parts in (*attention, *_within("mlp", _of_mlp(block.mlp))):
            splits[f"blocks.{layer}.{name}"] = Split(shards, axis, tuple(filter(None, parts)))
    return splits


def check_shards(model: GPT, shards: int) -> None:
    counts = dict(_counts(model))
    if wrong := [what for what, count in counts.items() if count % shards]:
        most = math.gcd(*counts.values())
        fitting = ", ".join(str(size) for size in range(1, most + 1) if most % size == 0)
        raise InputError(
            f"tensor_parallel is {shards}, which does not divide the model's {wrong[0]}. "
            f"These would fit: {fitting}."
        )


def token_tables(model: GPT) -> dict[str, Linear]:
    """The layers with a row for each token."""
    layer_table = None if model.layer_inputs is None else model.layer_inputs.table
    tables: dict[str, Embedding | None] = {
        "token_embedding": model.token_embedding,
        "head": model.head,
        "layer_inputs.table": layer_table,
    }
    return {name: table for name, table in tables.items() if table is not None}


def dense_mlp(mlp: MLP | MixtureOfExperts) -> MLP | None:
    return mlp if isinstance(mlp, MLP) else mlp.shared


def _counts(model: GPT) -> Iterator[tuple[str, int]]:
    """All that the number of shards must divide."""

    def count(number: int, what: str) -> tuple[str, int]:
        return f"{number} {what}", number

    yield count(model.config.num_heads, "query heads")
    for block in model.blocks:
        mlp = dense_mlp(block.mlp)
        if not isinstance(block.attention, LatentAttention):
            yield count(block.attention.kv_heads, "key and value heads")
        if isinstance(block.mlp, MixtureOfExperts):
            yield count(model.config.num_experts or 0, "experts")
        if mlp is not None:
            yield count(mlp.up.outputs // (1 + model.config.gated_mlp), "MLP columns")
        for layer in (block.attention.output, mlp and mlp.down):
            if isinstance(layer, QuantizedLinear):
                matrix = layer.coded.matrix
                inputs, unit = matrix.shape[1], BLOCK if matrix.codes_an_element > 1 else 1
                unit = math.lcm(unit, matrix.group) if matrix.group < inputs else unit
                yield f"{inputs} quantised inputs in groups of {unit}", 1 if inputs % unit else inputs // unit


def _of_attention(attention: Attention, rows: Sequence[int]) -> _Cuts:
    if isinstance(attention, LatentAttention):  # all heads read the latents
        for name in ("query", "query_up", "kv_up"):
            if (layer := getattr(attention, name)) is not None:
                yield from _within(name, _by_outputs(layer, (layer.outputs,)))
    else:
        yield from _within("qkv", _by_outputs(attention.qkv, rows))
    if attention.sinks is not None:
        yield "sinks", 0, attention.sinks.shape
    yield from _within("output", _by_inputs(attention.output))


def _of_mlp(mlp: MLP | MixtureOfExperts) -> _Cuts:
    if isinstance(mlp, MLP):
        halves = 1 + mlp.config.gated_mlp
        yield from _within("up", _by_outputs(mlp.up, (mlp.up.outputs // halves,) * halves))
        yield from _within("down", _by_inputs(mlp.down))
        return
    yield from ((f"experts.{name}", 0, x.shape[:1]) for name, x in named_weights(mlp.experts).items())
    if mlp.shared is not None:
        yield from _within("shared", _of_mlp(mlp.shared))


def _by_outputs(layer: Linear, parts: Sequence[int]) -> _Cuts:
    axes = {"weight": 0, "bias": 0, "codes": 0, "scales": 1, "zeros": 1}
    yield from ((name, axes[name], parts) for name in named_weights(layer) if name in axes)
    starts = list(itertools.accumulate(parts, initial=0))
    for name, factors in layer.lora.items() if isinstance(layer, LoRALinear) else ():
        rows = range(factors.first_row, factors.first_row + factors.b.get_value().shape[0])
        yield f"lora.{name}.b", 0, [part for start, part in zip(starts, parts, strict=False) if start in rows]


def _by_inputs(layer: Linear) -> _Cuts:
    for name, x in named_weights(layer).items():
        if name in ("weight", "codes") or name.endswith(".a"):
            yield name, 1, x.shape[1:]
        elif name == "columns" or (name in ("scales", "zeros") and x.shape[0] > 1):
            yield name, 0, x.shape[:1]


def _within(module: str, cuts: _Cuts) -> _Cuts:
    return ((f"{module}.{name}", *rest) for name, *rest in cuts)  # type: ignore[misc]


def _cut(x: Any, sizes: Sequence[int], axis: int) -> list[Any]:
    ends = itertools.accumulate(sizes, initial=0)
    return [x[(*[slice(None)] * axis, slice(*bounds))] for bounds in itertools.pairwise(ends)]


def _module(x: Any) -> Any:
    return np if isinstance(x, np.ndarray) else jnp
