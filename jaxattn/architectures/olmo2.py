"""OLMo 2: Llama with its norms after the sublayers, and with a QK-norm across all heads."""

from jaxattn.architectures import llama
from jaxattn.architectures.family import Family, Values
from jaxattn.model.config import GPTConfig
from jaxattn.utils.settings import Settings

LAYOUT = llama.LAYOUT.renamed(
    "transformers' OLMo 2",
    attention_post_norm="post_attention_layernorm",
    mlp_post_norm="post_feedforward_layernorm",
)
_NORMS = {"norm_placement": "post", "qk_norm": True, "qk_norm_across_heads": True}


def _read(settings: Settings) -> Values:
    fields = llama.read_shared(settings, vocab_size=50304, rms_norm_eps=1e-5)
    return fields | llama.read_attention_bias(settings) | _NORMS


def _write(config: GPTConfig) -> Values:
    return llama.write_shared(config) | llama.write_attention_bias(config)


FAMILY = Family("olmo2", "Olmo2ForCausalLM", LAYOUT, _read, _write, eos_id=50279)
