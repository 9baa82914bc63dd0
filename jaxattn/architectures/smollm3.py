"""SmolLM3: Llama without RoPE in some layers, which may have a window."""

from jaxattn.architectures import llama
from jaxattn.architectures.family import Family, Values
from jaxattn.model.config import GPTConfig
from jaxattn.model.config_checks import MAX_LAYERS
from jaxattn.utils.settings import Settings

_DEFAULTS: Values = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
}
_DEFAULTS |= {"num_key_value_heads": 4, "max_position_embeddings": 32768, "tie_word_embeddings": True}


def _read(settings: Settings) -> Values:
    fields = llama.read_shared(settings, rope_theta=2e6, **_DEFAULTS) | llama.read_biases(settings)
    layers = range(min(fields["num_layers"], MAX_LAYERS))
    if (interval := settings.take("no_rope_layer_interval", int, 4)) < 1:
        raise settings.unsupported("no_rope_layer_interval", interval)
    # In spite of its name, that list has a 1 for each layer with RoPE.
    has_rope = settings.take("no_rope_layers", list, [(i + 1) % interval != 0 for i in layers])
    if len(has_rope) < len(layers) or any(x not in (0, 1) for x in has_rope):
        raise settings.unsupported("no_rope_layers", has_rope)
    window = settings.take("sliding_window", int, None)
    window = window if settings.take("use_sliding_window", bool, False) else None
    fields |= llama.read_window(settings, fields["num_layers"], window, lambda i: not has_rope[i])
    return fields | {"no_rope_layers": [i for i in layers if not has_rope[i]]}


def _write(config: GPTConfig) -> Values:
    own = {
        "no_rope_layers": [int(i not in config.no_rope_layers) for i in range(config.num_layers)],
        "use_sliding_window": config.sliding_window is not None,
        "pad_token_id": None,  # its default may lie outside the vocabulary
    }
    return llama.write_shared(config) | llama.write_biases(config) | llama.write_window(config) | own


FAMILY = Family("smollm3", "SmolLM3ForCausalLM", llama.LAYOUT, _read, _write, bos_id=128000, eos_id=128001)
