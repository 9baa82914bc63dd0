"""gpt-oss: experts with a clipped SwiGLU, attention sinks, biases, and a window in every other layer."""

import dataclasses

from jaxattn.architectures import experts, llama
from jaxattn.architectures.family import Family, Values
from jaxattn.model.config import GPTConfig
from jaxattn.utils.settings import Settings

_MODULES = experts.STACKED | {
    "attention.sinks": "self_attn.sinks",
    "mlp.router.logits": "mlp.router",
    "mlp.experts.up.bias": "mlp.experts.gate_up_proj_bias",
    "mlp.experts.down.bias": "mlp.experts.down_proj_bias",
}
LAYOUT = dataclasses.replace(
    llama.LAYOUT.renamed("transformers' gpt-oss", **_MODULES), interleaved_experts=True
)
_DEFAULTS: Values = {"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "head_dim": 64}
_DEFAULTS |= {"num_hidden_layers": 36, "num_attention_heads": 64, "num_key_value_heads": 8}
_DEFAULTS |= {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1.5e5}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_LIMIT = 7.0
_FIXED: Values = {"activation": "quick_gelu", "swiglu_limit": _LIMIT, "attention_sinks": True}
_FIXED |= {"mlp_bias": True, "router_bias": True}


def _read(settings: Settings) -> Values:
    # transformers reads neither of these, and always does the same.
    settings.require("hidden_act", "silu")
    settings.require("swiglu_limit", _LIMIT)
    settings.put("hidden_act", "silu")
    settings.take("initial_context_length", int, None)
    settings.put("rope_scaling", scaling := settings.take("rope_scaling", dict, {}))
    settings.put("rope_parameters", settings.take("rope_parameters", dict, {} if scaling else _YARN))
    fields = llama.read_shared(settings, **_DEFAULTS) | {"bias": settings.take("attention_bias", bool, True)}
    window = settings.take("sliding_window", int, 128, nullable=True)
    fields |= llama.read_window(settings, fields["num_layers"], window, lambda layer: layer % 2 == 0)
    fields |= experts.read(settings, "num_local_experts", num_local_experts=128, num_experts_per_tok=4)
    settings.require("experts_per_token", fields["experts_per_token"])
    return fields | _FIXED


def _write(config: GPTConfig) -> Values | None:
    if config.num_experts is None:
        return None
    values = llama.write_shared(config) | llama.write_attention_bias(config) | llama.write_window(config)
    return (
        values
        | experts.write(config, "num_local_experts")
        | {
            "intermediate_size": config.expert_inner_width,
            "hidden_act": "silu",
            "swiglu_limit": _LIMIT,
            "rope_scaling": values["rope_scaling"] or {"rope_type": "default"},  # a null would mean YaRN
            "sliding_window": config.sliding_window
            or config.context_length,  # needed even if no layer has one
        }
    )


FAMILY = Family("gpt_oss", "GptOssForCausalLM", LAYOUT, _read, _write)
