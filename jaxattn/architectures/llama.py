"""Llama 2 and 3, and the keys that its descendants share with it."""

from collections.abc import Callable, Collection
from typing import Any

from jaxattn.architectures import rope
from jaxattn.architectures.family import Family, Key, Values, read_keys, write_keys
from jaxattn.architectures.layout import Layout
from jaxattn.model.config import GPTConfig
from jaxattn.model.config_checks import MAX_LAYERS
from jaxattn.utils.settings import Settings

BLOCK: Values = {"norm": "rms", "gated_mlp": True, "position_encoding": "rope", "bias": False}
LAYOUT = Layout(
    title="transformers' Llama",
    layers="layers",
    signature="self_attn|input_layernorm",
    trunk="model.",
    modules={
        "token_embedding": "embed_tokens",
        "attention_norm": "input_layernorm",
        "attention.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "attention.query_norm": "self_attn.q_norm",
        "attention.key_norm": "self_attn.k_norm",
        "attention.output": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": "mlp.gate_proj mlp.up_proj",
        "mlp.down": "mlp.down_proj",
        "final_norm": "norm",
        "head": "lm_head",
    },
)
_KEYS = (
    Key("vocab_size", "vocab_size", int, 32000),
    Key("tie_word_embeddings", "tie_embeddings", bool, False),
    Key("max_position_embeddings", "context_length", int, 2048),
    Key("num_hidden_layers", "num_layers", int, 32),
    Key("num_attention_heads", "num_heads", int, 32, assumed=True),
    Key("num_key_value_heads", "num_kv_heads", int, None, nullable=True, resolved="kv_heads"),
    Key("hidden_size", "width", int, 4096),
    Key("head_dim", "head_dim", int, None, resolved="head_size"),
    Key("intermediate_size", "mlp_width", int, 11008, resolved="inner_width"),
    Key("hidden_act", "activation", str, "silu", assumed=True),
    Key("rms_norm_eps", "norm_eps", float, 1e-6, assumed=True),
    Key("attention_dropout", "attention_dropout", float, None, resolved="attention_dropout_rate"),
)


def read_shared(
    settings: Settings,
    *,
    scalings: Collection[str] = rope.SCALINGS,
    partial_rope: bool = False,
    **defaults: Any,
) -> Values:
    """`defaults` gives, by key, those of a family that differ from Llama's."""
    if (older := settings.take("max_sequence_length", int, None)) is not None:
        defaults["max_position_embeddings"] = older
    fields = BLOCK | read_keys(settings, _KEYS, **defaults)
    fields["attention_dropout"] = fields["attention_dropout"] or None
    return fields | rope.read(settings, fields, defaults.get("rope_theta", 1e4), scalings, partial_rope)


def write_shared(config: GPTConfig) -> Values:
    return write_keys(config, _KEYS) | rope.write(config)


def read_window(
    settings: Settings, layers: int, window: int | None, applies: Callable[[int], bool] | None = None
) -> Values:
    """The window is where layer_types says, or else where it `applies`. Without that, layers are alike."""
    implied = [
        "sliding_attention"
        if window is not None and (applies is None or applies(layer))
        else "full_attention"
        for layer in range(min(layers, MAX_LAYERS))
    ]
    kinds = settings.take("layer_types", list, implied)
    possible = ("full_attention",) if window is None else ("full_attention", "sliding_attention")
    honoured = applies is not None and len(kinds) == layers and all(kind in possible for kind in kinds)
    if kinds != implied and not honoured:
        raise settings.unsupported("layer_types", kinds)
    if not (windowed := [layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"]):
        return {}
    return {"sliding_window": window, "window_layers": None if len(windowed) == layers else windowed}


def write_window(config: GPTConfig) -> Values:
    kinds = [
        "sliding_attention" if config.window_of(i) else "full_attention" for i in range(config.num_layers)
    ]
    return {"sliding_window": config.sliding_window, "layer_types": kinds}


def read_biases(settings: Settings) -> Values:
    attention, mlp = settings.take("attention_bias", bool, False), settings.take("mlp_bias", bool, False)
    return {"bias": attention, "mlp_bias": None if mlp == attention else mlp}


def write_biases(config: GPTConfig) -> Values:
    return write_attention_bias(config) | {"mlp_bias": config.has_mlp_bias}


def read_attention_bias(settings: Settings) -> Values:
    """For a family whose MLP never has one."""
    bias = settings.take("attention_bias", bool, False)
    return {"bias": bias, "mlp_bias": False if bias else None}


def write_attention_bias(config: GPTConfig) -> Values:
    return {"attention_bias": config.bias or config.has_qkv_bias}


def _read(settings: Settings) -> Values:
    fields = read_shared(settings) | read_biases(settings)
    return fields | read_window(settings, fields["num_layers"], None)


def _write(config: GPTConfig) -> Values | None:
    if config.width % config.num_heads:  # transformers refuses that for Llama, even with a head_dim
        return None
    return write_shared(config) | write_biases(config)


FAMILY = Family("llama", "LlamaForCausalLM", LAYOUT, _read, _write, bos_id=1, eos_id=2)
