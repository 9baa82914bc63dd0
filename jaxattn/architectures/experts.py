"""The config keys and the tensor names that the families with experts share."""

import dataclasses
from typing import Any

from jaxattn.architectures import llama
from jaxattn.architectures.family import Key, Values, read_keys, write_keys
from jaxattn.model.config import GPTConfig
from jaxattn.utils.settings import Settings

PER_TOKEN = Key("num_experts_per_tok", "experts_per_token", int, assumed=True)
WIDTH = Key("moe_intermediate_size", "expert_width", int, resolved="expert_inner_width")

# Published checkpoints have tensors for each expert. transformers 5 reads those, and holds them stacked.
STACKED = {
    "mlp.router.logits": "mlp.gate",
    "mlp.experts.up.weight": "mlp.experts.gate_up_proj",
    "mlp.experts.down.weight": "mlp.experts.down_proj",
}
_APART = {
    "mlp.router.logits": "mlp.gate",
    "mlp.experts.up": "mlp.experts.{}.gate_proj mlp.experts.{}.up_proj",
    "mlp.experts.down": "mlp.experts.{}.down_proj",
}
LAYOUT = dataclasses.replace(llama.LAYOUT.renamed("transformers' Qwen3-MoE", **_APART), also=STACKED)


def shared(module: str) -> dict[str, str]:
    """The names of a shared expert."""
    return {"mlp.shared.up": f"{module}.gate_proj {module}.up_proj", "mlp.shared.down": f"{module}.down_proj"}


def read(settings: Settings, count_key: str, *keys: Key, **defaults: Any) -> Values:
    """transformers takes the count under any of three keys. `defaults` is as in `read_keys`."""
    # These two are for the balancing loss, which is a setting of the trainer's.
    settings.take("output_router_logits", bool, None)
    settings.take("router_aux_loss_coef", float, None)
    names = [name for name in (count_key, "num_experts", "num_local_experts") if name in settings]
    count = settings.take(next(iter(names), count_key), int, defaults[count_key])
    for name in names:
        settings.require(name, count)
    return {"num_experts": count} | read_keys(settings, (PER_TOKEN, *keys), **defaults)


def write(config: GPTConfig, count_key: str, *keys: Key) -> Values:
    return {count_key: config.num_experts} | write_keys(config, (PER_TOKEN, *keys))
