"""A model's weights as a flat dict under their stored names, such as "blocks.0.mlp.up.weight"."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxattn.errors import CheckpointError
from jaxattn.model.config import GPTConfig
from jaxattn.model.gpt import GPT
from jaxattn.model.layers import Frozen, wide_if_fp16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FlatModel:
    """A model that is quick to pass to `jit`. Flattening a module takes as long as a token does on a GPU."""

    weights: list[jax.Array]
    structure: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, model: GPT) -> Self:
        return cls(*jax.tree.flatten(model))

    def whole(self) -> GPT:
        return jax.tree.unflatten(self.structure, self.weights)


def abstract_model(config: GPTConfig, **options: Any) -> GPT:
    """Return a GPT with a `ShapeDtypeStruct` for each weight. `options` are those of `GPT`."""
    return nnx.eval_shape(lambda: GPT(config, rngs=nnx.Rngs(0), **options))


def named_weights(model: nnx.Module | nnx.State[Any, Any]) -> dict[str, Any]:
    """Return the weights of a model, of one of its parts, or of its `nnx.state`."""
    return {name: variable.get_value() for name, variable in _variables(model).items()}


def named_modules(model: nnx.Module) -> dict[str, nnx.Module]:
    """Return its modules under the names with which their weights' names start."""
    return {".".join(map(str, path)): module for path, module in nnx.iter_modules(model)}


def copy_of[M: nnx.Module | nnx.State[Any, Any]](model: M) -> M:
    """Return new modules and variables around the same arrays.

    `nnx.clone` and `nnx.to_flat_state` leave a cycle that keeps the arrays until Python collects it.
    """
    return nnx.merge(*nnx.flatten(model), copy=True)


def with_weights[M: nnx.Module | nnx.State[Any, Any]](model: M, weights: Mapping[str, Any]) -> M:
    """Return a copy of `model` that holds `weights`: the inverse of `named_weights`."""
    model = copy_of(model)
    variables = _variables(model)
    if missing := [name for name in variables if name not in weights]:
        raise CheckpointError(f"The weight {missing[0]!r} is missing.")
    for name, weight in weights.items():
        if name not in variables:
            raise CheckpointError(f"The weight {name!r} has no place in this model.")
        if tuple(weight.shape) != (wanted := variables[name].get_value().shape):
            raise CheckpointError(
                f"The weight {name!r} has shape {list(weight.shape)}, and the config gives {list(wanted)}."
            )
        variables[name].set_raw_value(weight)
    return model


def map_weights[M: nnx.Module](model: M, change: Callable[[str, Any], Any]) -> M:
    """Return a copy of `model` with `change(name, weight)` for each weight, whatever its shape."""
    model = copy_of(model)
    for name, variable in _variables(model).items():
        variable.set_raw_value(change(name, variable.get_value()))
    return model


def is_norm(name: str) -> bool:
    """Whether it is a norm's weight, or another factor on the whole stream."""
    return name.rpartition(".")[0].endswith("_norm") or name.endswith(".layer_scale")


def is_always_float32(name: str) -> bool:
    return name.endswith(".selection_bias")


def part_of(name: str) -> str:
    """Return the part, as `GPT`'s `float32_parts` names it, to which a weight belongs."""
    steps = name.split(".")
    return ".".join(steps[:3]) if steps[0] == "blocks" else steps[0]


def stored_dtype(name: str, param_dtype: DTypeLike, float32_parts: Collection[str]) -> jnp.dtype:
    """Return the dtype in which `GPT` keeps a weight."""
    if part_of(name) in float32_parts or is_always_float32(name):
        return jnp.dtype(jnp.float32)
    return wide_if_fp16(param_dtype) if is_norm(name) else jnp.dtype(param_dtype)


def _variables(model: nnx.Module | nnx.State[Any, Any]) -> dict[str, nnx.Variable[Any]]:
    _, found = nnx.flatten(model)  # see `copy_of`
    return {".".join(map(str, path)): x for path, x in found if isinstance(x, nnx.Param | Frozen)}
