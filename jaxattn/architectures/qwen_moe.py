"""Qwen2-MoE and Qwen3-MoE: Qwen with experts in some layers. Qwen2's also have a gated shared expert."""

from collections.abc import Callable
from typing import Any

from jaxattn.architectures import experts, llama
from jaxattn.architectures.family import Family, Key, Values
from jaxattn.model.config import GPTConfig
from jaxattn.model.config_checks import MAX_LAYERS
from jaxattn.utils.settings import Settings

QWEN2_LAYOUT = experts.LAYOUT.renamed(
    "transformers' Qwen2-MoE",
    **experts.shared("mlp.shared_expert") | {"mlp.shared_gate": "mlp.shared_expert_gate"},
)
_DEFAULTS: Values = {"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 24}
_DEFAULTS |= {"max_position_embeddings": 32768}
_QWEN2: Values = {"intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 16}
_QWEN2 |= {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
_QWEN3: Values = {"intermediate_size": 6144, "num_key_value_heads": 4}
_QWEN3 |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_KEYS = experts.WIDTH, Key("norm_topk_prob", "router_normalise", bool, False, assumed=True)
_SHARED = Key("shared_expert_intermediate_size", "shared_expert_width", int, 5632)


def _read(
    settings: Settings, has_window: Callable[[int], bool] | None, *keys: Key, **defaults: Any
) -> Values:
    fields = llama.read_shared(settings, **_DEFAULTS, **defaults)
    window = settings.take("sliding_window", int, 4096, nullable=True)
    window = window if settings.take("use_sliding_window", bool, False) else None
    fields |= llama.read_window(settings, fields["num_layers"], window, has_window)
    if (step := settings.take("decoder_sparse_step", int, 1)) < 1:
        raise settings.unsupported("decoder_sparse_step", step)
    listed, layers = settings.take("mlp_only_layers", list, []), range(min(fields["num_layers"], MAX_LAYERS))
    dense = [layer for layer in layers if layer in listed or (layer + 1) % step]
    return fields | experts.read(settings, "num_experts", *_KEYS, *keys, **defaults) | {"dense_layers": dense}


def _read_qwen2(settings: Settings) -> Values:
    settings.take("attention_bias", bool, None)  # transformers ignores it
    end = settings.take("max_window_layers", int, 28)
    fields = _read(settings, lambda layer: layer % 2 == 0 and layer < end, _SHARED, **_QWEN2)
    return fields | {"qkv_bias": settings.take("qkv_bias", bool, True), "shared_expert_gate": True}


def _read_qwen3(settings: Settings) -> Values:
    settings.require("use_qk_norm", True)  # Qwen3-Coder states it
    return _read(settings, None, **_QWEN3) | llama.read_attention_bias(settings) | {"qk_norm": True}


def _write(config: GPTConfig, own: Values, *keys: Key) -> Values | None:
    if config.num_experts is None:
        return None
    own |= {"use_sliding_window": config.sliding_window is not None, "decoder_sparse_step": 1}
    own |= {"mlp_only_layers": sorted(set(config.dense_layers))}
    return llama.write_shared(config) | experts.write(config, "num_experts", *_KEYS, *keys) | own


def _write_qwen2(config: GPTConfig) -> Values | None:
    return _write(config, llama.write_window(config) | {"qkv_bias": config.has_qkv_bias}, _SHARED)


def _write_qwen3(config: GPTConfig) -> Values | None:
    return _write(config, llama.write_attention_bias(config) | {"sliding_window": config.sliding_window})


QWEN2 = Family("qwen2_moe", "Qwen2MoeForCausalLM", QWEN2_LAYOUT, _read_qwen2, _write_qwen2)
QWEN3 = Family("qwen3_moe", "Qwen3MoeForCausalLM", experts.LAYOUT, _read_qwen3, _write_qwen3)
