"""Gemma 1 to 3: Llama with scaled embeddings and gains of 1 + weight.

Gemma 2 adds a norm after each sublayer, soft caps and windows. Gemma 3 has QK-norm, and a RoPE for windows.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from jaxattn.architectures import llama
from jaxattn.architectures.family import Family, Key, Values, read_keys, write_keys
from jaxattn.errors import CheckpointError
from jaxattn.model.config import GPTConfig
from jaxattn.utils.settings import Settings

LAYOUT = llama.LAYOUT.renamed(
    "transformers' Gemma",
    attention_post_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_post_norm="post_feedforward_layernorm",
)
_SHARED: Values = {
    "vocab_size": 256000,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
_FIRST = {"hidden_size": 3072, "intermediate_size": 24576, "num_hidden_layers": 28}
_LATER = {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
_LATER |= {"num_attention_heads": 8, "num_key_value_heads": 4}
_TANH = "gelu_pytorch_tanh"
LOGIT_CAP = Key("final_logit_softcapping", "logit_soft_cap", float, None, nullable=True)
_CAPS = LOGIT_CAP, Key("attn_logit_softcapping", "attention_soft_cap", float, 50.0, nullable=True)
_VISION_KEYS = ("mm_tokens_per_image", "boi_token_index", "eoi_token_index", "image_token_index")


def _read_shared(settings: Settings, activation: str, **defaults: Any) -> Values:
    settings.take("cache_implementation", str, None)
    settings.put("hidden_act", settings.take("hidden_activation", str, activation))
    fields = llama.read_shared(settings, **_SHARED | defaults) | llama.read_attention_bias(settings)
    return fields | {"norm_unit_offset": True, "embedding_scale": max(fields["width"], 0) ** 0.5}


def _read_gemma(settings: Settings) -> Values:
    # The first configs say "gelu" for the tanh form, with which the models were trained.
    activation = settings.take("hidden_act", str, _TANH)
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16}
    return _read_shared(settings, _TANH if activation == "gelu" else activation, **_FIRST, **heads)


def _read_later(settings: Settings, period: int, **defaults: Any) -> Values:
    """Unless layer_types says otherwise, one layer in `period` has no window."""
    fields = _read_shared(settings, _TANH, **_LATER, **defaults)
    window = settings.take("sliding_window", int, 4096, nullable=True)
    settings.require("sliding_window_size", window)
    if min(scalar := settings.take("query_pre_attn_scalar", float, 256, assumed=True), period) <= 0:
        raise CheckpointError(
            f"In {settings.origin}, query_pre_attn_scalar and sliding_window_pattern must be positive."
        )
    fields |= llama.read_window(settings, fields["num_layers"], window, lambda i: (i + 1) % period != 0)
    return fields | {"norm_placement": "both", "attention_scale": scalar**-0.5}


def _read_gemma2(settings: Settings) -> Values:
    return _read_later(settings, 2) | read_keys(settings, _CAPS, final_logit_softcapping=30.0)


def read_window_theta(settings: Settings) -> float:
    """transformers 5 has rope_parameters for each type of layer. This leaves those of the full ones."""
    by_type = Settings(settings.take("rope_parameters", dict, {}), f"rope_parameters of {settings.origin}")
    settings.put("rope_parameters", by_type.take("full_attention", dict, {}))
    local = Settings(by_type.take("sliding_attention", dict, {}), f"the windows' {by_type.origin}")
    theta = local.take("rope_theta", float, settings.take("rope_local_base_freq", float, 1e4))
    local.require("rope_type", "default")
    local.require("partial_rotary_factor", 1)
    for part in (by_type, local):
        part.finish(strict=True)
    return theta


def _read_gemma3(settings: Settings) -> Values:
    theta = read_window_theta(settings)
    period = settings.take("sliding_window_pattern", int, 6)
    fields = _read_later(settings, period, vocab_size=262208, max_position_embeddings=131072, rope_theta=1e6)
    if "sliding_window" in fields and (theta != fields["rope_theta"] or "rope_scaling" in fields):
        fields["window_rope_theta"] = theta
    return fields | read_keys(settings, [LOGIT_CAP]) | {"qk_norm": True}


def keep_text_config(settings: Settings, model_type: str, token_keys: Iterable[str]) -> None:
    """Make a multimodal config its text model's. The outer config's end ids and tying come first."""
    for key in ("vision_config", "audio_config"):
        settings.take(key, dict, None)
    for key in token_keys:
        settings.take(key, int, None)
    for key, value in settings.take("text_config", dict, {}).items():
        if key not in settings:
            settings.put(key, value)
    settings.require("model_type", model_type)
    settings.take("architectures", list, None)


def _read_multimodal(settings: Settings) -> Values:
    keep_text_config(settings, "gemma3_text", _VISION_KEYS)
    return _read_gemma3(settings)


def _write_gemma(config: GPTConfig) -> Values:
    values = llama.write_shared(config) | llama.write_attention_bias(config)
    return values | {"hidden_activation": values["hidden_act"]}


def _write_later(config: GPTConfig, *keys: Key) -> Values | None:
    if config.width % config.num_heads:  # transformers refuses that, even with a head_dim
        return None
    scalar = {"query_pre_attn_scalar": round(min(1 / config.attention_scale_of(0), 2**30) ** 2)}
    # It also needs a window's size where no layer has one.
    window = llama.write_window(config) | {"sliding_window": config.sliding_window or config.context_length}
    return _write_gemma(config) | window | write_keys(config, keys) | scalar


def _write_gemma3(config: GPTConfig) -> Values | None:
    values = _write_later(config, LOGIT_CAP)
    return values and values | {"rope_local_base_freq": config.window_rope_theta or config.rope_theta}


def _tokenizer_class(config: GPTConfig) -> str | None:
    return "GemmaTokenizer" if config.norm_unit_offset else None


_family = functools.partial(Family, bos_id=2, eos_id=1, tokenizer_class=_tokenizer_class)
GEMMA = _family("gemma", "GemmaForCausalLM", llama.LAYOUT, _read_gemma, _write_gemma)
GEMMA2 = _family("gemma2", "Gemma2ForCausalLM", LAYOUT, _read_gemma2, lambda x: _write_later(x, *_CAPS))
GEMMA3 = _family("gemma3_text", "Gemma3ForCausalLM", LAYOUT, _read_gemma3, _write_gemma3)
GEMMA3_MULTIMODAL = _family(
    "gemma3",
    "Gemma3ForConditionalGeneration",
    dataclasses.replace(LAYOUT, trunk="model.language_model."),
    _read_multimodal,
    lambda _: None,
)
