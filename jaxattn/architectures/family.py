"""What a model family's file provides: its config keys in both directions, and its tensor names."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from jaxattn.architectures.layout import Layout
from jaxattn.errors import CheckpointError
from jaxattn.model.config import Activation, GPTConfig
from jaxattn.utils.settings import REQUIRED, Settings

type Values = dict[str, Any]

# transformers' names. The first of each is the one that export writes.
_ACTIVATIONS: dict[Activation, tuple[str, ...]] = {
    "gelu_tanh": ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
    "gelu": ("gelu", "gelu_python"),
    "quick_gelu": ("quick_gelu",),
    "silu": ("silu", "swish"),
    "relu": ("relu",),
    "relu_squared": ("relu2",),
    "tanh": ("tanh",),
}


@dataclasses.dataclass(frozen=True)
class Family:
    """An architecture of transformers, as options of the one `GPT`."""

    model_type: str
    class_name: str
    layout: Layout
    read: Callable[[Settings], Values]
    """Takes the keys that it knows, and returns fields of `GPTConfig`. The keys that it leaves are judged."""
    write: Callable[[GPTConfig], Values | None] = lambda config: None
    """The nearest config.json, or None. Export reads it back, and so finds the options that it lacks."""
    bos_id: int | None = None
    eos_id: int | None = None
    tokenizer_class: Callable[[GPTConfig], str | None] = lambda config: None
    """For a config that looks like this family's, the class to assume if the tokenizer's files name none."""
    keeps_tokenizer: Callable[[Values], bool] = lambda tokenizer: True
    """Whether transformers follows that tokenizer.json in this architecture."""


class Key(NamedTuple):
    """A config key that holds one field of `GPTConfig`. The rest is as in `Settings.take`."""

    name: str
    field: str
    kind: type
    default: Any = REQUIRED
    assumed: bool = False
    nullable: bool = False
    resolved: str | None = None
    """The property to write, where the field's None would mean something else in this family."""

    def read(self, settings: Settings) -> Any:
        value = settings.take(
            self.name, self.kind, self.default, nullable=self.nullable, assumed=self.assumed
        )
        if self.field != "activation":
            return value
        ours = {name: activation for activation, names in _ACTIVATIONS.items() for name in names}
        if value not in ours:
            raise settings.unsupported(self.name, value, ours)
        return ours[value]

    def write(self, config: GPTConfig) -> Any:
        value = getattr(config, self.resolved or self.field)
        if isinstance(value, tuple):
            return list(value)
        return _ACTIVATIONS[value][0] if self.field == "activation" else value


def read_keys(settings: Settings, keys: Iterable[Key], **defaults: Any) -> Values:
    """`defaults` replaces those of the keys that it names."""
    return {k.field: k._replace(default=defaults.get(k.name, k.default)).read(settings) for k in keys}


def write_keys(config: GPTConfig, keys: Iterable[Key]) -> Values:
    return {key.name: key.write(config) for key in keys}


def read_tied(settings: Settings, default: bool) -> bool:
    """Forks of a trainer each have their own key for a head that shares the embedding."""
    keys = ("tie_word_embeddings", "tie_embeddings", "tie_weights", "weight_tying", "enable_weight_tying")
    said = {settings.take(key, bool, None) for key in keys} - {None}
    if len(said) > 1:
        raise CheckpointError(f"{settings.origin} both ties and unties the head. Keep one of the keys.")
    return said.pop() if said else default
