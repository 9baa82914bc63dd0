"""Gemma 4's text model: Gemma 3 with plain gains, normed values and other heads where there is no window.

The small ones add per-layer inputs and share keys and values between layers. One has experts.
"""

import dataclasses
import functools
import re
from collections.abc import Collection

from jaxattn.architectures import gemma, llama
from jaxattn.architectures.experts import WIDTH, shared
from jaxattn.architectures.family import Family, Key, Values, read_keys, write_keys
from jaxattn.model.config import GPTConfig
from jaxattn.model.config_checks import MAX_LAYERS
from jaxattn.utils.settings import Settings


def _unread_keys_and_values(config: GPTConfig, names: Collection[str]) -> list[str]:
    """Google's checkpoints have these projections even in the layers that share another's."""
    matches = (re.match(r"layers\.(\d{1,9})\.self_attn\.[kv]_(proj|norm)\.", name) for name in names)
    sharers = range(config.num_layers - config.shared_kv_layers, config.num_layers)
    return [match.string for match in matches if match and int(match[1]) in sharers]


_MODULES = shared("mlp") | {
    "layer_inputs.table": "embed_tokens_per_layer",
    "layer_inputs.projection": "per_layer_model_projection",
    "layer_inputs.projection_norm": "per_layer_projection_norm",
    "layer_input.gate": "per_layer_input_gate",
    "layer_input.output": "per_layer_projection",
    "layer_input.post_norm": "post_per_layer_input_norm",
    "layer_scale": "layer_scalar",
    "mlp.shared_norm": "pre_feedforward_layernorm",
    "mlp.shared_post_norm": "post_feedforward_layernorm_1",
    "mlp.router_norm.weight": "router.scale",
    "mlp.router.logits": "router.proj",
    "mlp.expert_scales": "router.per_expert_scale",
    "mlp.experts_norm": "pre_feedforward_layernorm_2",
    "mlp.experts.up.weight": "experts.gate_up_proj",
    "mlp.experts.down.weight": "experts.down_proj",
    "mlp.experts_post_norm": "post_feedforward_layernorm_2",
}
_APART = {
    "mlp.experts.up.weight": "experts.{}.gate_proj.weight experts.{}.up_proj.weight",
    "mlp.experts.down.weight": "experts.{}.down_proj.weight",
}
LAYOUT = dataclasses.replace(
    gemma.LAYOUT.renamed("transformers' Gemma 4", **_MODULES), also=_APART, unused=_unread_keys_and_values
)
_DEFAULTS: Values = {"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "head_dim": 256}
_DEFAULTS |= {"num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4}
_DEFAULTS |= {"max_position_embeddings": 131072, "tie_word_embeddings": True, "rope_theta": 1e6}
_ROPE = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_FIXED: Values = {"norm_placement": "both", "qk_norm": True, "value_norm": True, "layer_scale": True}
_FIXED |= {"attention_scale": 1.0}
_KEYS = (
    gemma.LOGIT_CAP,
    Key("attention_k_eq_v", "global_keys_as_values", bool, False),
    Key("num_kv_shared_layers", "shared_kv_layers", int, 0),
)
_EXPERT_KEYS = Key("num_experts", "num_experts", int), Key("top_k_experts", "experts_per_token", int), WIDTH
_TOKEN_KEYS = (
    *(f"{kind}_token_id" for kind in ("boi", "eoi", "image", "video", "boa", "eoa", "audio")),
    *("eoa_token_index", "vision_soft_tokens_per_image"),
)


def _read(settings: Settings) -> Values:
    settings.require("use_bidirectional_attention", "vision")  # which leaves text causal
    settings.put("hidden_act", settings.take("hidden_activation", str, "gelu_pytorch_tanh"))
    settings.put("rope_parameters", settings.take("rope_parameters", dict, _ROPE))
    theta, share = gemma.read_window_theta(settings), _read_share(settings)
    fields = llama.read_shared(settings, **_DEFAULTS) | llama.read_attention_bias(settings) | _FIXED
    fields |= read_keys(settings, _KEYS) | {
        "rope_share": share,
        "embedding_scale": max(fields["width"], 0) ** 0.5,
    }

    layers, window = fields["num_layers"], settings.take("sliding_window", int, 512)
    if kinds := settings.take("layer_types", list, None):  # transformers gives the last no window
        settings.put("layer_types", [*kinds[:-1], "full_attention"])
    fields |= llama.read_window(settings, layers, window, lambda i: (i + 1) % 6 != 0 and i + 1 < layers)
    if "sliding_window" in fields:
        fields["window_rope_theta"] = theta
    fields |= _read_global_heads(settings, fields)

    if settings.take("use_double_wide_mlp", bool, False) and fields["shared_kv_layers"]:
        fields["shared_kv_mlp_width"] = 2 * fields["mlp_width"]
    fields["layer_input_width"] = (
        settings.take("hidden_size_per_layer_input", int, 256, nullable=True) or None
    )
    rows = settings.take("vocab_size_per_layer_input", int, _DEFAULTS["vocab_size"])
    if fields["layer_input_width"] and rows != fields["vocab_size"]:
        raise settings.unsupported("vocab_size_per_layer_input", rows, ["vocab_size's"])
    if settings.take("enable_moe_block", bool, False):
        return fields | read_keys(settings, _EXPERT_KEYS) | {"experts_beside_mlp": True}
    for key in _EXPERT_KEYS:
        settings.take(key.name, int, None)
    return fields


def _read_share(settings: Settings) -> float:
    """Proportional RoPE is the plain or the linear one, with its slow pairs at rest."""
    rope, share = dict(settings.take("rope_parameters", dict)), 1.0
    if rope.get("rope_type") == "proportional":
        key = "partial_rotary_factor"
        share = Settings({key: rope.pop(key, None)}, settings.origin).take(key, float, 1.0)
        rope["rope_type"] = "default" if rope.get("factor", 1) == 1 else "linear"
    settings.put("rope_parameters", rope)
    return share


def _read_global_heads(settings: Settings, fields: Values) -> Values:
    """Newer transformers writes them for each layer, and then ignores the two keys for all."""
    size, heads = (
        settings.take("global_head_dim", int, 512),
        settings.take("num_global_key_value_heads", int, None),
    )
    if "per_layer_config" not in settings:
        return {
            "global_head_dim": size,
            "global_kv_heads": heads if fields["global_keys_as_values"] else None,
        }
    stated = settings.take("per_layer_config", dict, {})
    by_layer = {key.lstrip("0") or "0": value for key, value in stated.items() if value}
    own = by_layer.get(str(fields["num_layers"] - 1), {})
    full = set(range(min(fields["num_layers"], MAX_LAYERS))) - set(fields.get("window_layers", ()))
    if not isinstance(own, dict) or by_layer != {str(layer): own for layer in full if own}:
        raise settings.unsupported("per_layer_config", stated)
    layer = Settings(own, f"per_layer_config of {settings.origin}")
    size, heads = layer.take("head_dim", int, None), layer.take("num_key_value_heads", int, None)
    for key in own.keys() - {"head_dim", "num_key_value_heads"}:
        raise layer.unsupported(key, own[key])
    return {"global_head_dim": size, "global_kv_heads": heads}


def _read_multimodal(settings: Settings) -> Values:
    gemma.keep_text_config(settings, "gemma4_text", _TOKEN_KEYS)
    return _read(settings)


def _read_unified(settings: Settings) -> Values:
    """The 12B, whose text model has no experts and no per-layer inputs."""
    for key, default in (("sliding_window", 1024), ("max_position_embeddings", 262144)):
        settings.put(key, settings.take(key, int, default))
    for key, absent in (("hidden_size_per_layer_input", 0), ("enable_moe_block", False)):
        settings.require(key, absent)
        settings.put(key, absent)
    return _read(settings)


def _read_unified_multimodal(settings: Settings) -> Values:
    gemma.keep_text_config(settings, "gemma4_unified_text", _TOKEN_KEYS)
    return _read_unified(settings)


def _write(config: GPTConfig) -> Values | None:
    if not config.value_norm:
        return None
    values = llama.write_shared(config) | llama.write_attention_bias(config) | llama.write_window(config)
    rope = {"rope_type": "default", "rope_theta": values.pop("rope_theta")} | (
        values.pop("rope_scaling") or {}
    )
    if config.rope_share != 1:
        rope |= {"rope_type": "proportional", "partial_rotary_factor": config.rope_share}
    local = {"rope_type": "default", "rope_theta": config.window_rope_theta or config.rope_theta}
    size, heads = config.head_size_of(last := config.num_layers - 1), config.kv_heads_of(last)
    if heads != config.kv_heads and not config.global_keys_as_values:  # the older keys cannot say that
        full = (layer for layer in range(config.num_layers) if not config.window_of(layer))
        values["per_layer_config"] = {str(i): {"head_dim": size, "num_key_value_heads": heads} for i in full}
    if config.num_experts:
        values |= write_keys(config, _EXPERT_KEYS) | {"enable_moe_block": True}
    activation = values.pop("hidden_act")
    return (
        values
        | write_keys(config, _KEYS)
        | {
            "hidden_activation": "gelu_pytorch_tanh" if config.activation == "gelu_tanh" else activation,
            "rope_parameters": {"full_attention": rope, "sliding_attention": local},
            "sliding_window": config.sliding_window or config.context_length,
            "global_head_dim": size,
            "num_global_key_value_heads": heads,
            "use_double_wide_mlp": config.shared_kv_mlp_width is not None,
            "hidden_size_per_layer_input": config.layer_input_width or 0,
            "vocab_size_per_layer_input": config.vocab_size,
        }
    )


def _tokenizer_class(config: GPTConfig) -> str | None:
    return "GemmaTokenizer" if config.value_norm else None


_family = functools.partial(Family, bos_id=2, eos_id=1, tokenizer_class=_tokenizer_class)
_INNER = dataclasses.replace(LAYOUT, trunk="model.language_model.")
FAMILIES = (
    _family("gemma4_text", "Gemma4ForCausalLM", LAYOUT, _read, _write),
    _family("gemma4", "Gemma4ForConditionalGeneration", _INNER, _read_multimodal),
    _family("gemma4_unified_text", "Gemma4UnifiedForCausalLM", LAYOUT, _read_unified),
    _family("gemma4_unified", "Gemma4UnifiedForConditionalGeneration", _INNER, _read_unified_multimodal),
)
