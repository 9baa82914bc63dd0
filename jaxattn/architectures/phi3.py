"""Phi-3 and Phi-4: Mistral with packed tensors, and with RoPE perhaps on only a part of each head."""

from jaxattn.architectures import llama
from jaxattn.architectures.family import Family, Values
from jaxattn.model.config import GPTConfig
from jaxattn.utils.settings import Settings

LAYOUT = llama.LAYOUT.renamed(
    "transformers' Phi-3", **{"attention.qkv": "self_attn.qkv_proj", "mlp.up": "mlp.gate_up_proj"}
)
_DEFAULTS: Values = {"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192}
_DEFAULTS |= {"max_position_embeddings": 4096}
_ORIGINAL = "original_max_position_embeddings"


def _read(settings: Settings) -> Values:
    for key in ("rope_scaling", "rope_parameters"):  # the first configs have other names for LongRoPE
        rope = settings.take(key, dict, {})
        older = [name for name in ("type", "rope_type") if rope.get(name) in ("su", "yarn")]
        settings.put(key, rope | dict.fromkeys(older, "longrope"))
    for key in ("full_attn_mod", "interpolate_factor"):  # Phi-4-mini states them, and no code reads them
        settings.require(key, 1)
    settings.put(_ORIGINAL, settings.take(_ORIGINAL, int, 4096))
    fields = llama.read_shared(
        settings, scalings=["longrope"], partial_rope=True, rms_norm_eps=1e-5, **_DEFAULTS
    )
    return fields | llama.read_window(
        settings, fields["num_layers"], settings.take("sliding_window", int, None)
    )


def _write(config: GPTConfig) -> Values:
    values = llama.write_shared(config)
    if config.rope_switch:  # as Microsoft spells it, since transformers 4 takes no other keys there
        rope = values["rope_scaling"]
        rope["type"] = rope.pop("rope_type")
        if config.context_length / rope.pop(_ORIGINAL) == config.rope_factor:
            del rope["factor"]
    return values | {
        "sliding_window": config.sliding_window,
        "partial_rotary_factor": config.rope_size / config.head_size,
        _ORIGINAL: config.rope_switch or config.context_length,
        "pad_token_id": None,  # its default may lie outside the vocabulary
    }


FAMILY = Family("phi3", "Phi3ForCausalLM", LAYOUT, _read, _write, bos_id=1, eos_id=32000)
