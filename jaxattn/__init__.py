"""Pallas attention and bias-reduction kernels for JAX, inside a Flax GPT.

Public are the names in `__all__`, with the attributes that their documentation names. All submodules are
internal. Names resolve on first use, so importing the package is quick and touches no device.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxattn.attention.decode import decode_attention
    from jaxattn.attention.dispatch import Plan
    from jaxattn.attention.dot_product import dot_product_attention, explain
    from jaxattn.attention.flax_adapter import flax_attention
    from jaxattn.attention.inspection import attention_weights
    from jaxattn.attention.paged import paged_attention
    from jaxattn.checkpoints.conversion import load, save
    from jaxattn.checkpoints.model_tokenizer import load_tokenizer
    from jaxattn.context_parallel import context_parallel_attention, from_zigzag, ring_attention, to_zigzag
    from jaxattn.dtypes import supports_native_bf16
    from jaxattn.engine.engine import Completion, Engine
    from jaxattn.errors import CheckpointError, InputError, UnsupportedError
    from jaxattn.inference import Generation, KVCache, decode_step, generate, prefill, score, stream
    from jaxattn.loss_scale import LossScaleState, scale_loss, with_loss_scale
    from jaxattn.model import GPT, GPTConfig
    from jaxattn.ops.bias import add_bias, bias_grad
    from jaxattn.ops.grouped import grouped_matmul

    __version__: str

__all__ = [
    "GPT",
    "CheckpointError",
    "Completion",
    "Engine",
    "GPTConfig",
    "Generation",
    "InputError",
    "KVCache",
    "LossScaleState",
    "Plan",
    "UnsupportedError",
    "add_bias",
    "attention_weights",
    "bias_grad",
    "context_parallel_attention",
    "decode_attention",
    "decode_step",
    "dot_product_attention",
    "explain",
    "flax_attention",
    "from_zigzag",
    "generate",
    "grouped_matmul",
    "load",
    "load_tokenizer",
    "paged_attention",
    "prefill",
    "ring_attention",
    "save",
    "scale_loss",
    "score",
    "stream",
    "supports_native_bf16",
    "to_zigzag",
    "with_loss_scale",
]

_MODULES = {
    "attention.dot_product": ("dot_product_attention", "explain"),
    "ops.bias": ("add_bias", "bias_grad"),
    "ops.grouped": ("grouped_matmul",),
    "checkpoints.conversion": ("load", "save"),
    "checkpoints.model_tokenizer": ("load_tokenizer",),
    "context_parallel": ("context_parallel_attention", "from_zigzag", "ring_attention", "to_zigzag"),
    "attention.decode": ("decode_attention",),
    "attention.dispatch": ("Plan",),
    "dtypes": ("supports_native_bf16",),
    "attention.paged": ("paged_attention",),
    "engine.engine": ("Completion", "Engine"),
    "errors": ("CheckpointError", "InputError", "UnsupportedError"),
    "attention.flax_adapter": ("flax_attention",),
    "inference": ("Generation", "KVCache", "decode_step", "generate", "prefill", "score", "stream"),
    "attention.inspection": ("attention_weights",),
    "loss_scale": ("LossScaleState", "scale_loss", "with_loss_scale"),
    "model": ("GPT", "GPTConfig"),
}


def _resolve(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("jaxattn")
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = value = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name
    __getattr__ = _resolve


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
