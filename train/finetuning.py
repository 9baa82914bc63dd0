"""`--init-from`: the source decides the architecture, the tokenizer and the first weights."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxattn.checkpoints.opening import open_source
from jaxattn.checkpoints.source import Source
from jaxattn.cli.terminal import say
from jaxattn.model import GPTConfig

from .config import TrainConfig
from .optimizer import Weights

DEFAULT_LENGTH = 1024
"""A pretrained model's context may be a hundred times this, which nobody means by default."""

_DROPOUTS = ("dropout", "attention_dropout", "embedding_dropout")


def open_pretrained(name: str, config: TrainConfig) -> Source:
    """Open the source without reading its weights. Dropout is a choice of this run, not of the source."""
    asked = GPTConfig.from_dict(config.model)
    source = open_source(name)
    shape = dataclasses.replace(source.config, **{key: getattr(asked, key) for key in _DROPOUTS})
    ignored = [f"model.{key}" for key in config.model if getattr(asked, key) != getattr(shape, key)]
    if config.tokenizer is not None and source.tokenizer() is not None:
        ignored.append("tokenizer")
    if ignored:
        say(f"{name} has its own settings, so these are ignored: {', '.join(ignored)}.")
    for warning in source.warnings:
        say(f"warning: {warning}")
    return dataclasses.replace(source, config=shape)


def pretrained_weights(source: Source, place: Callable[[jax.Array], jax.Array]) -> Weights:
    # Copied: the step overwrites its weights, and `read` may give a view of the source's file.
    return {
        name: place(jnp.array(weight.read(jnp.float32), copy=True)).block_until_ready()
        for name, weight in source.weights.items()
    }
