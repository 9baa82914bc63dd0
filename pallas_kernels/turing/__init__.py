"""Attention from capability 7.5 up in Pallas Mosaic GPU: sm75 instructions, 64 KB of shared memory."""

import importlib
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.common.contract import Hardware, Inputs, Masks, Options, Strategy

MAX_HEAD_DIM = 128


def _operand_refusal(query: jax.Array, others: list[jax.Array], hardware: Hardware) -> str | None:
    """What attention and decoding both need."""
    if hardware.capability is None or hardware.capability < (7, 5):
        return "it needs an NVIDIA GPU of compute capability 7.5 or more"
    if hardware.capability < (8, 0) and query.dtype != jnp.float16:
        return f"this GPU's tensor cores have no {query.dtype}; float16 is the fast way here"
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it takes bfloat16 and float16, not {query.dtype}"
    if query.shape[3] % 8 or query.shape[3] > MAX_HEAD_DIM:
        return f"it takes head dims that are multiples of 8 up to {MAX_HEAD_DIM}, not {query.shape[3]}"
    if (largest := max(x.size for x in (query, *others))) >= 2**31:
        return f"it takes fewer than 2**31 elements an array, not {largest}"
    return None


def refusal(inputs: Inputs, masks: Masks, options: Options) -> str | None:
    if inputs.value.shape[3] != inputs.key.shape[3]:
        return "it takes no value with a head dim of its own"
    return _operand_refusal(inputs.query, jax.tree.leaves(inputs), options.hardware) or options.mods.refusal()


def decode_refusal(query: jax.Array, key_cache: jax.Array, options: Options) -> str | None:
    return _operand_refusal(query, [key_cache], options.hardware)


def strategies(inputs: Inputs, masks: Masks, options: Options) -> list[Strategy]:
    return [Strategy("recompute", deterministic=True)]


def __getattr__(name: str) -> Any:
    """Imports the kernels on first use: not every platform that jax runs on has Mosaic GPU."""
    if module := {"forward": "fwd", "backward": "bwd"}.get(name):
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
