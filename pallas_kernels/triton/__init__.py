"""Attention for compute capability 8.0 and up in Triton, through jax-triton."""

import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.common.contract import (
    FP8,
    Hardware,
    Inputs,
    Masks,
    Options,
    Strategy,
    workspace_shape,
    workspace_strategy,
)
from pallas_kernels.triton import toolchain

MAX_HEAD_DIM = 256
# Offsets have 64 bits up to a batch row (of a bias or a mask, up to a head), and 32 bits within it.
MAX_OFFSET = 2**31


def _operand_refusal(inputs: Inputs, hardware: Hardware) -> str | None:
    """What attention and decoding both need."""
    query, key, value, _ = inputs
    if reason := toolchain.refusal(hardware.capability):
        return reason
    if query.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        return f"it takes bfloat16, float16 and float32, not {query.dtype}"
    for dim in (dims := (key.shape[3], value.shape[3])):
        if dim % 8 or dim > MAX_HEAD_DIM:
            return f"it takes head dims that are multiples of 8 up to {MAX_HEAD_DIM}, not {dim}"
    # The keys' gradients may be formed for each query head.
    if (largest := max(query.shape[1], key.shape[1]) * query.shape[2] * max(dims)) >= MAX_OFFSET:
        return f"it takes fewer than 2**31 elements in length x heads x dim, not {largest}"
    return None


def refusal(inputs: Inputs, masks: Masks, options: Options) -> str | None:
    if reason := _operand_refusal(inputs, options.hardware) or options.mods.refusal():
        return reason
    for name, x in (("bias", inputs.bias), ("mask", masks.dense)):
        if x is not None and (size := math.prod(x.shape[2:])) >= MAX_OFFSET:
            return f"it takes a {name} of fewer than 2**31 elements a head, not {size}"
    return None


def decode_refusal(query: jax.Array, key_cache: jax.Array, options: Options) -> str | None:
    if reason := _operand_refusal(Inputs(query, key_cache, key_cache), options.hardware):
        return reason
    if key_cache.dtype == FP8 and (options.hardware.capability or (0, 0)) < (8, 9):
        return "Triton has float8_e4m3fn only from compute capability 8.9"
    return None


def strategies(inputs: Inputs, masks: Masks, options: Options) -> list[Strategy]:
    offered = [Strategy("recompute", deterministic=True), Strategy("atomic", deterministic=False)]
    if math.prod(workspace_shape(inputs)[2:]) < MAX_OFFSET:
        offered.append(workspace_strategy(inputs))
    return offered


def __getattr__(name: str) -> Any:
    """Imports the kernels on first use: Triton is optional, and slow to import."""
    if module := {"forward": "fwd", "backward": "bwd"}.get(name):
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
