"""Qwen2 and Qwen3: Llama with a window in some layers. Qwen2 has biases on q, k and v; Qwen3 has QK-norm."""

from jaxattn.architectures import llama
from jaxattn.architectures.family import Family, Values
from jaxattn.model.config import GPTConfig
from jaxattn.utils.settings import Settings

_DEFAULTS: Values = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
}
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _read(settings: Settings, head_dim: int | None) -> Values:
    fields = llama.read_shared(settings, head_dim=head_dim, **_DEFAULTS)
    window = settings.take("sliding_window", int, 4096, nullable=True)
    window = window if settings.take("use_sliding_window", bool, False) else None
    first = settings.take("max_window_layers", int, 28)
    return fields | llama.read_window(settings, fields["num_layers"], window, lambda layer: layer >= first)


def _read_qwen2(settings: Settings) -> Values:
    settings.take("attention_bias", bool, None)  # transformers ignores it
    return _read(settings, None) | {"qkv_bias": True}


def _read_qwen3(settings: Settings) -> Values:
    return _read(settings, 128) | llama.read_attention_bias(settings) | {"qk_norm": True}


def _write_qwen2(config: GPTConfig) -> Values:
    windowed = [config.window_of(layer) is not None for layer in range(config.num_layers)]
    own = {"use_sliding_window": any(windowed), "max_window_layers": [*windowed, True].index(True)}
    return llama.write_shared(config) | llama.write_window(config) | own


def _write_qwen3(config: GPTConfig) -> Values:
    return _write_qwen2(config) | llama.write_attention_bias(config)


def _tokenizer_class(config: GPTConfig) -> str | None:
    is_marked = config.qk_norm or (config.qkv_bias and not config.bias)
    return "Qwen2Tokenizer" if is_marked and config.norm_placement == "pre" else None


def _keeps_tokenizer(tokenizer: Values) -> bool:
    """For Qwen2, transformers 5 uses Qwen's class whichever class the settings name."""
    match tokenizer:
        case {
            "model": {"type": "BPE", "ignore_merges": False},
            "normalizer": {"type": "NFC"},
            "pre_tokenizer": {
                "pretokenizers": [
                    {"pattern": {"Regex": words}, "behavior": "Isolated"},
                    {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False},
                ]
            },
            "decoder": {"type": "ByteLevel"},
        } if words == _WORDS:
            return True
    return False


QWEN2 = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    llama.LAYOUT,
    _read_qwen2,
    _write_qwen2,
    tokenizer_class=_tokenizer_class,
    keeps_tokenizer=_keeps_tokenizer,
)
QWEN3 = Family("qwen3", "Qwen3ForCausalLM", llama.LAYOUT, _read_qwen3, _write_qwen3)
