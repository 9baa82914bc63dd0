"""Attention from capability 7.5 up in Pallas Mosaic GPU: sm75 instructions, 64 KB of shared memory."""

import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.common.contract import Hardware, Inputs, Masks, Options, Strategy

MAX_HEAD_DIM = 128


def _operand_refusal(inputs: Inputs, hardware: Hardware) -> str | None:
    """What attention and decoding both need."""
    query = inputs.query
    if hardware.capability is None or hardware.capability < (7, 5):
        return "it needs an NVIDIA GPU of compute capability 7.5 or more"
    if hardware.capability < (8, 0) and query.dtype != jnp.float16:
        return f"this GPU's tensor cores have no {query.dtype}; float16 is the fast way here"
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it takes bfloat16 and float16, not {query.dtype}"
    for dim in (query.shape[3], inputs.value.shape[3]):
        if dim % 8 or dim > MAX_HEAD_DIM:
            return f"it takes head dims that are multiples of 8 up to {MAX_HEAD_DIM}, not {dim}"
    if (largest := max(math.prod(inputs.out_shape), *(x.size for x in jax.tree.leaves(inputs)))) >= 2**31:
        return f"it takes fewer than 2**31 elements an array, not {largest}"
    return None


def refusal(inputs: Inputs, masks: Masks, options: Options) -> str | None:
    return _operand_refusal(inputs, options.hardware) or options.mods.refusal()


def decode_refusal(query: jax.Array, key_cache: jax.Array, options: Options) -> str | None:
    return _operand_refusal(Inputs(query, key_cache, key_cache), options.hardware)


def strategies(inputs: Inputs, masks: Masks, options: Options) -> list[Strategy]:
    return [Strategy("recompute", deterministic=True)]


def __getattr__(name: str) -> Any:
    """Imports the kernels on first use: not every platform that jax runs on has Mosaic GPU."""
    if module := {"forward": "fwd", "backward": "bwd"}.get(name):
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
