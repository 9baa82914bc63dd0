"""Pallas attention and bias-reduction kernels for JAX, inside a Flax GPT.

Names resolve on first use, so importing the package is quick and touches no device.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxattn.attention import dot_product_attention, explain
    from jaxattn.bias import add_bias, bias_grad
    from jaxattn.checkpoints import load, save
    from jaxattn.dtypes import supports_native_bf16
    from jaxattn.errors import CheckpointError, UnsupportedError
    from jaxattn.loss_scale import scale_loss, with_loss_scale
    from jaxattn.model import GPT, GPTConfig

__all__ = [
    "GPT",
    "CheckpointError",
    "GPTConfig",
    "UnsupportedError",
    "add_bias",
    "bias_grad",
    "dot_product_attention",
    "explain",
    "load",
    "save",
    "scale_loss",
    "supports_native_bf16",
    "with_loss_scale",
]

_MODULES = {
    "attention": ("dot_product_attention", "explain"),
    "bias": ("add_bias", "bias_grad"),
    "checkpoints": ("load", "save"),
    "dtypes": ("supports_native_bf16",),
    "errors": ("CheckpointError", "UnsupportedError"),
    "loss_scale": ("scale_loss", "with_loss_scale"),
    "model": ("GPT", "GPTConfig"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = value = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
