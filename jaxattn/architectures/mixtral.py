"""Mixtral: Mistral with a mixture of experts in every layer."""

from jaxattn.architectures import experts, llama, mistral
from jaxattn.architectures.family import Family, Values
from jaxattn.model.config import GPTConfig
from jaxattn.utils.settings import Settings

LAYOUT = experts.LAYOUT.renamed(
    "transformers' Mixtral",
    **{
        "mlp.router.logits": "block_sparse_moe.gate",
        "mlp.experts.up": "block_sparse_moe.experts.{}.w1 block_sparse_moe.experts.{}.w3",
        "mlp.experts.down": "block_sparse_moe.experts.{}.w2",
    },
)


def _read(settings: Settings) -> Values:
    fields = llama.read_shared(settings, rope_theta=1e6, rms_norm_eps=1e-5, **mistral.DEFAULTS)
    fields |= llama.read_window(settings, fields["num_layers"], settings.take("sliding_window", int, None))
    return fields | experts.read(settings, "num_local_experts", num_local_experts=8, num_experts_per_tok=2)


def _write(config: GPTConfig) -> Values | None:
    if config.num_experts is None:
        return None
    own = {"sliding_window": config.sliding_window, "intermediate_size": config.expert_inner_width}
    return llama.write_shared(config) | experts.write(config, "num_local_experts") | own


FAMILY = Family("mixtral", "MixtralForCausalLM", LAYOUT, _read, _write, bos_id=1, eos_id=2)
