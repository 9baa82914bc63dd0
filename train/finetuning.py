"""`--init-from`: the source decides the architecture, the tokenizer and the first weights."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxattn.checkpoints.opening import open_source
from jaxattn.checkpoints.source import Source
from jaxattn.errors import InputError
from jaxattn.model import GPTConfig
from jaxattn.text.tokenizer import Tokenizer
from jaxattn.text.tokenizer_config import special_tokens
from jaxattn.utils.terminal import say

from .config import CONTEXT_KEYS, TrainConfig
from .optimizer import Weights
from .runs.run_folder import History

DEFAULT_LENGTH = 1024
"""The default sequence length at most. A pretrained model's context may be far too long to train on."""

_DROPOUTS = ("dropout", "attention_dropout", "embedding_dropout")


def open_pretrained(
    name: str, config: TrainConfig, history: History, opener: Callable[[str], Source] = open_source
) -> tuple[Source, int]:
    """Open the source without reading its weights, and return it with the default sequence length.

    Dropout and a longer context are choices of this run, not of the source.
    """
    asked = GPTConfig.checked_fields(config.model)
    source = opener(name)
    shape = own = source.config if history.model is None else GPTConfig.from_dict(history.model)
    if history.format_version > 1:
        shape = _with_longer_context(name, own, {key: asked[key] for key in CONTEXT_KEYS if key in asked})
    shape = dataclasses.replace(shape, **{key: asked.get(key, getattr(GPTConfig, key)) for key in _DROPOUTS})
    ignored = [f"model.{key}" for key, value in asked.items() if value != getattr(shape, key)]
    if config.tokenizer is not None and source.tokenizer() is not None:
        ignored.append("tokenizer")
    if ignored:
        say(f"{name} has its own settings, so these are ignored: {', '.join(ignored)}.")
    for warning in source.warnings:
        say(f"warning: {warning}")
    if config.lora.rank is None and any(weight.was_quantised for weight in source.weights.values()):
        say(f"warning: {name} is quantised, and is trained in float32. --lora.rank 16 would keep it small.")
    extended = shape.context_length > own.context_length  # train at the new length
    length = shape.context_length if extended else min(shape.context_length, DEFAULT_LENGTH)
    return dataclasses.replace(source, config=shape), length


def _with_longer_context(name: str, own: GPTConfig, asked: dict[str, Any]) -> GPTConfig:
    """Apply the RoPE keys. With RoPE scaling, context_length and rope_factor grow by the same ratio."""
    if asked.get("context_length", own.context_length) < own.context_length:
        del asked["context_length"]
    if not (changed := [key for key, value in asked.items() if value != getattr(own, key)]):
        return own
    if own.position_encoding != "rope":
        raise InputError(
            f"{name} has a learned table of {own.context_length} positions and no RoPE, so fine-tuning "
            f"cannot change model.{changed[0]}. Leave it out."
        )
    scaling = asked.get("rope_scaling", own.rope_scaling)
    if own.rope_scaling not in ("none", scaling):
        raise InputError(
            f"{name} was trained with rope_scaling {own.rope_scaling!r}, which {scaling!r} would undo. "
            "Leave that out, and raise --model.context-length or --model.rope-factor."
        )
    if own.rope_scaling == "none" and scaling in ("llama3", "yarn"):
        asked.setdefault("rope_original_context", own.context_length)
    shape = dataclasses.replace(own, **asked)
    if scaling != "none" and "rope_factor" not in asked:
        growth = shape.context_length / own.context_length
        shape = dataclasses.replace(shape, rope_factor=own.rope_factor * growth)
    elif "context_length" not in asked and (growth := shape.rope_factor / own.rope_factor) > 1:
        shape = dataclasses.replace(shape, context_length=round(own.context_length * growth))
    now = ((key, getattr(own, key), getattr(shape, key)) for key in CONTEXT_KEYS)
    say(f"Changed from {name}: {', '.join(f'{key} {old} to {new}' for key, old, new in now if old != new)}.")
    return shape


def named_eos(source: Source, tokenizer: Tokenizer) -> int | None:
    """The id of the eos_token in the source's tokenizer files, at which `generate` stops without eos_ids."""
    text = special_tokens(source.tokenizer_files(), source.config).get("eos_token")
    return None if text is None else tokenizer.backend.token_to_id(text)


def pretrained_weights(source: Source, place: Callable[[str, np.ndarray], jax.Array]) -> Weights:
    return {name: place(name, weight.read(np.float32)) for name, weight in source.weights.items()}
