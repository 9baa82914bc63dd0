"""DeepSeek-V3: latent attention, and after the first layers shared experts and routed ones in groups."""

import dataclasses
import math
from collections.abc import Collection

from jaxattn.architectures import experts, llama
from jaxattn.architectures.family import Family, Key, Values, read_keys, write_keys
from jaxattn.model.config import GPTConfig
from jaxattn.model.config_checks import MAX_LAYERS
from jaxattn.model.rope import yarn_gain
from jaxattn.utils.settings import Settings


def _later_token_layers(config: GPTConfig, names: Collection[str]) -> list[str]:
    """Those of the layers for multi-token prediction, which alone have an eh_proj."""
    marked = tuple(name.removesuffix("eh_proj.weight") for name in names if name.endswith(".eh_proj.weight"))
    return [name for name in names if name.startswith(marked)]


_MODULES = experts.shared("mlp.shared_experts") | {
    "attention.qkv": "self_attn.q_a_proj self_attn.kv_a_proj_with_mqa",
    "attention.query_latent_norm": "self_attn.q_a_layernorm",
    "attention.query_up": "self_attn.q_b_proj",
    "attention.query": "self_attn.q_proj",
    "attention.kv_latent_norm": "self_attn.kv_a_layernorm",
    "attention.kv_up": "self_attn.kv_b_proj",
    "mlp.router.selection_bias": "mlp.gate.e_score_correction_bias",
}
LAYOUT = dataclasses.replace(
    experts.LAYOUT.renamed("transformers' DeepSeek-V3", **_MODULES), unused=_later_token_layers
)
_DEFAULTS: Values = {"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432}
_DEFAULTS |= {"num_hidden_layers": 61, "num_attention_heads": 128, "max_position_embeddings": 4096}
_EXPERTS: Values = {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
_ATTENTION_KEYS = (
    Key("kv_lora_rank", "kv_latent_dim", int, 512),
    Key("q_lora_rank", "query_latent_dim", int, 1536, nullable=True),
    Key("qk_rope_head_dim", "rope_dim", int, 64),
    Key("v_head_dim", "value_head_dim", int, 128),
    Key("rope_interleave", "rope_interleaved", bool, True, nullable=True),
)
_ROUTER_KEYS = (
    experts.WIDTH,
    Key("n_group", "router_groups", int, 8, assumed=True),
    Key("topk_group", "router_groups_per_token", int, 4, assumed=True),
    Key("routed_scaling_factor", "router_scale", float, 2.5, assumed=True),
    Key("norm_topk_prob", "router_normalise", bool, True, nullable=True),
)


def _read(settings: Settings) -> Values:
    own = read_keys(settings, _ATTENTION_KEYS)
    size = settings.take("qk_nope_head_dim", int, 128) + own["rope_dim"]
    settings.require("head_dim", own["rope_dim"])
    settings.require("qk_head_dim", size)
    for key in ("num_nextn_predict_layers", "num_mtp_layers", "ep_size"):
        settings.take(key, int, None)
    old, new = (settings.take(key, dict, {}) for key in ("rope_scaling", "rope_parameters"))
    settings.put("rope_scaling", old)
    settings.put("rope_parameters", new)
    fields = llama.read_shared(settings, **_DEFAULTS) | llama.read_attention_bias(settings) | own
    if (weight := (old or new).get("mscale_all_dim")) and size > 0:  # only YaRN gets here with that key
        fields["attention_scale"] = size**-0.5 * yarn_gain(fields["rope_factor"], weight) ** 2
    fields |= {"head_dim": size, "rope_interleaved": bool(own["rope_interleaved"])}
    return fields | _read_experts(settings, min(fields["num_layers"], MAX_LAYERS))


def _read_experts(settings: Settings, layers: int) -> Values:
    for key, value in {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}.items():
        settings.require(key, value)
    settings.take("aux_loss_alpha", float, None)
    settings.take("seq_aux", bool, None)
    fields = experts.read(settings, "n_routed_experts", *_ROUTER_KEYS, **_EXPERTS)
    shared, dense = settings.take("n_shared_experts", int, 1), settings.take("first_k_dense_replace", int, 3)
    if dense >= layers:
        return {}
    return fields | {
        "shared_expert_width": shared * fields["expert_width"] or None,
        "dense_layers": list(range(dense)),
        "router_normalise": bool(fields["router_normalise"]),
        "router_scores": "sigmoid",
        "selection_bias": True,
    }


def _write(config: GPTConfig) -> Values | None:
    if config.kv_latent_dim is None:
        return None
    values = llama.write_shared(config) | llama.write_attention_bias(config)
    del values["head_dim"]
    if config.rope_scaling == "yarn" and config.rope_factor > 1:
        values["rope_scaling"] |= _mscales(config)
    if config.num_experts:
        values |= experts.write(config, "n_routed_experts", *_ROUTER_KEYS)
    return (
        values
        | write_keys(config, _ATTENTION_KEYS)
        | {
            "qk_nope_head_dim": config.head_size - config.rope_size,
            "v_head_dim": config.value_size_of(0),
            "n_shared_experts": max((config.shared_expert_width or 0) // config.expert_inner_width, 1),
            "first_k_dense_replace": sum(not config.has_experts(i) for i in range(config.num_layers)),
            "num_nextn_predict_layers": 0,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
        }
    )


def _mscales(config: GPTConfig) -> Values:
    """The weights that give the scores' scale and RoPE's gain, for readers that know no attention_factor."""
    everywhere = math.sqrt(config.attention_scale_of(0) * math.sqrt(config.head_size))
    gains = {"mscale_all_dim": everywhere}
    if config.rope_attention_factor:
        gains["mscale"] = everywhere * config.rope_attention_factor
    unit = yarn_gain(config.rope_factor) - 1
    return {key: weight for key, gain in gains.items() if (weight := round((gain - 1) / unit, 12)) > 0}


FAMILY = Family("deepseek_v3", "DeepseekV3ForCausalLM", LAYOUT, _read, _write, bos_id=0, eos_id=1)
KIMI = Family("kimi_k2", "DeepseekV3ForCausalLM", LAYOUT, _read, bos_id=0, eos_id=1)
