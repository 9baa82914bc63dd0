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


def _read(settings: Settings) -> Values:
    # Phi-3's first configs say "yarn" for LongRoPE, so no scaling can be taken at its word.
    fields = llama.read_shared(settings, scalings=(), partial_rope=True, rms_norm_eps=1e-5, **_DEFAULTS)
    return fields | llama.read_window(
        settings, fields["num_layers"], settings.take("sliding_window", int, None)
    )


def _write(config: GPTConfig) -> Values:
    return llama.write_shared(config) | {
        "sliding_window": config.sliding_window,
        "partial_rotary_factor": config.rope_size / config.head_size,
        "original_max_position_embeddings": config.context_length,
        "pad_token_id": None,  # its default may lie outside the vocabulary
    }


FAMILY = Family("phi3", "Phi3ForCausalLM", LAYOUT, _read, _write, bos_id=1, eos_id=32000)
