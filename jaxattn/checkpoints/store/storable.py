"""Whether a model is still the one that its config describes. `load` rebuilds it from that config alone."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxattn.checkpoints.formats.tensor import FLOATS
from jaxattn.checkpoints.quantized.packed import Form
from jaxattn.errors import InputError
from jaxattn.model.attention import Attention
from jaxattn.model.config import EXPERT_FIELDS, GPTConfig
from jaxattn.model.gpt import GPT
from jaxattn.model.layers import Linear, Norm
from jaxattn.model.lora import is_factor
from jaxattn.model.mlp import MLP
from jaxattn.model.quantized import can_be_coded, coded_weights, with_coded
from jaxattn.model.router import Router
from jaxattn.model.weights import abstract_model, named_weights
from jaxattn.utils.terminal import quoted


def check_storable(model: GPT) -> None:
    if not isinstance(model.config, GPTConfig):
        raise InputError(f"model.config is a {type(model.config).__name__}; set it to a GPTConfig.")
    rebuilt = abstract_model(model.config)
    if coded := coded_weights(model):
        if any(map(is_factor, named_weights(model))):
            raise InputError(
                "The model has a LoRA adapter beside its quantised weights, which save cannot store. Keep "
                "the run, or merge the two with `jaxattn convert`."
            )
        shapes = {name: x.shape for name, x in named_weights(rebuilt).items() if can_be_coded(name, x.shape)}
        rebuilt = with_coded(rebuilt, {x: Form.of(coded[x]).shapes(shapes[x]) for x in coded if x in shapes})
    if difference := next(_differences(model, rebuilt), None):
        raise InputError(
            f"The model is not the one that its config describes, so load could not rebuild it: "
            f"{difference}. Set model.config to one that fits, with dataclasses.replace, or save "
            "nnx.state(model) with Orbax."
        )


def _differences(model: GPT, rebuilt: GPT) -> Iterator[str]:
    weights, wanted = named_weights(model), named_weights(rebuilt)
    yield from (f"it lacks the weight {quoted(name)}" for name in wanted if name not in weights)
    for name, weight in weights.items():
        if name not in wanted:
            yield f"the config has no weight {quoted(name)}"
        elif not isinstance(weight, jax.Array | np.ndarray):
            yield f"{quoted(name)} is a {type(weight).__name__}, not an array"
        elif weight.dtype.name not in (*FLOATS, wanted[name].dtype.name):
            yield f"{quoted(name)} is {weight.dtype.name}, not one of {', '.join(FLOATS)}"
        elif weight.shape != (shape := wanted[name].shape):
            yield f"{quoted(name)} has the shape {list(weight.shape)}, and the config gives {list(shape)}"
    found = _arithmetic(model)
    for name, value in _arithmetic(rebuilt).items():
        if found.get(name, value) != value:
            yield f"{name} is {quoted(found[name])}, and the config gives {quoted(value)}"


def _arithmetic(model: GPT) -> dict[str, Any]:
    """What each layer took from the config when it was built, and no weight's shape shows."""
    values: dict[str, Any] = {}
    for path, layer in nnx.iter_modules(model):
        own: dict[str, Any] = {}
        if isinstance(layer, Attention):
            own = {"num_heads": layer.config.num_heads, "window": layer.window, "scale": layer.scale}
            own |= {name: getattr(layer.config, name) for name in ("value_norm", "rope_interleaved")}
        elif isinstance(layer, MLP):
            own = {"activation": layer.config.activation}
        elif isinstance(layer, Router):
            own = {name: getattr(layer.config, name) for name in (*EXPERT_FIELDS, "activation")}
        elif isinstance(layer, Norm):
            own = {"centred": layer.centred, "eps": layer.eps}
        elif isinstance(layer, Linear):
            own = {"kind": "plain" if layer.is_plain else type(layer).__name__}
        values |= {".".join(map(str, (*path, key))): value for key, value in own.items()}
    return values
