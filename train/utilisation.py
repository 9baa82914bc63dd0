"""Model FLOP utilisation: the operations that the model's mathematics needs, over what the cards could do."""

import math
import re

import jax.numpy as jnp

from jaxattn.model import GPTConfig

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


def operations_per_token(shape: GPTConfig, length: int, adapter_weights: int = 0) -> float:
    """Of both passes. The backward one has two products for each weight, or one if that is frozen."""
    products = (4 if adapter_weights else 6) * matrix_weights(shape) + 6 * adapter_weights
    return products + 3 * attention_operations(shape, length)


def matrix_weights(shape: GPTConfig) -> int:
    """The weights by which each token is multiplied: the head's, but no table that is only looked up."""
    attention = 2 * (shape.num_heads + shape.kv_heads) * shape.head_size
    mlp = (3 if shape.gated_mlp else 2) * shape.inner_width
    return shape.width * (shape.num_layers * (attention + mlp) + shape.vocab_size)


def attention_operations(shape: GPTConfig, length: int) -> float:
    """Of the forward pass, for a token. Only the keys that it sees count."""
    windows = [min(shape.window_of(layer) or length, length) for layer in range(shape.num_layers)]
    pairs = sum(window * length - math.comb(window, 2) for window in windows)
    return 4 * shape.num_heads * shape.head_size * pairs / length
