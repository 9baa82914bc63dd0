"""Mistral: Llama without biases, and with one sliding window for all layers; Ministral's is in some."""

from jaxattn.architectures import llama
from jaxattn.architectures.family import Family, Values
from jaxattn.model.config import GPTConfig
from jaxattn.utils.settings import Settings

DEFAULTS: Values = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}


def _read(settings: Settings) -> Values:
    fields = llama.read_shared(settings, **DEFAULTS)
    window = settings.take("sliding_window", int, 4096, nullable=True)
    return fields | llama.read_window(settings, fields["num_layers"], window, lambda layer: True)


def _write(config: GPTConfig) -> Values:
    return llama.write_shared(config) | {"sliding_window": config.sliding_window}


def _write_ministral(config: GPTConfig) -> Values:
    return llama.write_shared(config) | llama.write_window(config)


# transformers takes a Mistral with layer_types for a Ministral.
FAMILY = Family("mistral", "MistralForCausalLM", llama.LAYOUT, _read, _write, bos_id=1, eos_id=2)
MINISTRAL = Family(
    "ministral", "MinistralForCausalLM", llama.LAYOUT, _read, _write_ministral, bos_id=1, eos_id=2
)
