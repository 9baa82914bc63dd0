"""Model FLOP utilisation: the operations that the model's mathematics needs, over what the cards could do."""

import math
import re

import jax.numpy as jnp

from jaxattn.architectures.layout import slots
from jaxattn.model import GPTConfig
from jaxattn.model.fp8 import fp8_layers, has_fp8_head
from jaxattn.model.weights import abstract_model

_TABLES = ("token_embedding", "position_embedding", "layer_inputs.table", "head")

# NVIDIA's figures in TFLOP/s, for dense 16-bit products with float32 sums, by the driver's whole name:
# a partition of a card, or a variant that is not listed, has another peak.
_PEAKS = {
    r"Tesla T4": 65,
    r"NVIDIA A10": 125,
    r"NVIDIA A100[- ](SXM4-[48]0GB|PCIE-40GB|80GB PCIe)": 312,
    r"NVIDIA L4": 121,
    r"NVIDIA L40S": 362,
    r"NVIDIA H100 80GB HBM3|NVIDIA H200": 989,  # SXM
    r"NVIDIA H[12]00 NVL": 835,
    r"NVIDIA H100 PCIe": 756,
    r"NVIDIA B200": 2250,
}


def peak_operations(device_name: str, dtype: jnp.dtype) -> float | None:
    """What one device can do in a second, if that is known."""
    if dtype.itemsize != 2 or (device_name == "Tesla T4" and dtype != jnp.float16):
        return None
    return next((peak * 1e12 for name, peak in _PEAKS.items() if re.fullmatch(name, device_name)), None)


def operations_per_token(
    shape: GPTConfig, length: int, adapter_weights: int = 0, *, fp8: bool = False, sparse: bool = False
) -> float:
    """Of both passes. The backward one has two products for each weight, or one if that is frozen.

    One in fp8 counts half, since each card that has those does twice as many. `sparse` targets keep the
    head in 16 bits.
    """
    products = (4 if adapter_weights else 6) * matrix_weights(shape) + 6 * adapter_weights
    in_fp8 = fp8_weights(shape, sparse=sparse) if fp8 else 0
    return products - 3 * in_fp8 + 3 * attention_operations(shape, length)


def fp8_weights(shape: GPTConfig, *, sparse: bool = False) -> int:
    """Of `matrix_weights`. An expert's count two thirds, since their own gradient is in 16 bits."""
    model = abstract_model(shape, dtype=jnp.bfloat16)
    sides = [layer.weight.shape for layer in fp8_layers(model).values()]
    head = (has_fp8_head(model) and not sparse) * shape.width * shape.vocab_size
    dense = head + sum(math.prod(x) for x in sides if len(x) == 2)
    return dense + sum(math.prod(x[1:]) * shape.experts_per_token for x in sides if len(x) == 3) * 2 // 3


def matrix_weights(shape: GPTConfig) -> int:
    """The weights by which each token is multiplied: the head's and its own experts', but no mere table."""
    total = shape.width * shape.vocab_size
    for slot in slots(shape):
        if slot.name.endswith(".weight") and len(slot.shape) > 1 and slot.module not in _TABLES:
            total += math.prod(slot.shape[-2:]) * (shape.experts_per_token if slot.is_stack else 1)
    return total


def attention_operations(shape: GPTConfig, length: int) -> float:
    """Of the forward pass, for a token. Only the keys that it sees count."""
    total = 0
    for layer in range(shape.num_layers):
        window = min(shape.window_of(layer) or length, length)
        pairs = window * length - math.comb(window, 2)
        total += pairs * (shape.head_size_of(layer) + shape.value_size_of(layer))
    return 2 * shape.num_heads * total / length
