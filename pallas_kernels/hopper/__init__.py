"""Attention for compute capability 9.x in Pallas Mosaic GPU: wgmma, TMA and warp specialisation."""

import importlib
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.common import mods
from pallas_kernels.common.contract import FP8, Hardware, Inputs, Masks, Options, Strategy, workspace_strategy
from pallas_kernels.hopper.tiles import MAX_DECODE_DIM, MAX_HEAD_DIM, Dims, has_room_for_delta, keys_a_query

# Keys a query, over the head dim, up to which zeroing and casting dQ cost more than two further products.
SHORT_ROWS = 6
WITHOUT_DELTA_PASS = 1.5  # how much further that holds at dim 64, where "recompute" needs no pass for delta


def _operand_refusal(query: jax.Array, value: jax.Array, hardware: Hardware, most: int) -> str | None:
    """What attention and decoding both need."""
    if hardware.capability is None or hardware.capability[0] != 9:
        return "it needs an NVIDIA GPU of compute capability 9.x"
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it takes bfloat16 and float16, not {query.dtype}"
    for dim in (query.shape[3], value.shape[3]):
        if dim % 8 or dim > most:
            return f"it takes head dims that are multiples of 8 up to {most}, not {dim}"
    return None


def refusal(inputs: Inputs, masks: Masks, options: Options) -> str | None:
    reason = _operand_refusal(inputs.query, inputs.value, options.hardware, MAX_HEAD_DIM)
    if reason := reason or options.mods.refusal():
        return reason
    if inputs.bias is not None and Dims.of(inputs).is_wide:
        return "it takes a bias only up to head dim 256"
    if inputs.bias is not None and min(Dims.of(inputs)) > 192 and len(mods.named(masks.mods, "key")) > 2:
        return "beside a bias above head dim 192, it holds 2 values of a key for score_mod and mask_mod"
    if (largest := max(x.size for x in inputs if x is not None)) >= 2**31:
        return f"it takes fewer than 2**31 elements an array, not {largest}"
    return None


def decode_refusal(query: jax.Array, key_cache: jax.Array, options: Options) -> str | None:
    if reason := _operand_refusal(query, key_cache, options.hardware, MAX_DECODE_DIM):
        return reason
    batch, queries, heads, dim = query.shape
    if key_cache.dtype == FP8 and dim % 16:  # TMA's strides are multiples of 16 bytes
        return f"in fp8 it takes head dims that are multiples of 16, not {dim}"
    if (batch + options.hardware.multiprocessors) * queries * heads * dim >= 2**31:
        return f"a query of shape {query.shape} is too large for its 32-bit indices"
    return None


def strategies(inputs: Inputs, masks: Masks, options: Options) -> list[Strategy]:
    atomic, recompute = Strategy("atomic", deterministic=False), Strategy("recompute", deterministic=True)
    workspace = workspace_strategy(inputs)
    dims = Dims.of(inputs)
    if dims.is_wide:
        return [recompute]
    if dims.splits_keys:  # which doubles the additions to dQ
        return [workspace, recompute, atomic]
    reach = WITHOUT_DELTA_PASS if dims.is_narrow and has_room_for_delta(inputs) else 1
    if keys_a_query(inputs, options) <= SHORT_ROWS * dims.key * reach:
        return [recompute, workspace, atomic]
    if not dims.is_narrow and inputs.bias is not None:  # which leaves no room to stage the additions to dQ
        return [workspace, recompute, atomic]
    # Forming S and dP again costs more as the dim grows; moving dS through memory does not.
    return [atomic, recompute, workspace] if dims.is_narrow else [atomic, workspace, recompute]


def can_add_into(options: Options, first_row: int) -> bool:
    """Whether `backward_into` takes a call with this strategy. Its sums lie in tiles of 128 rows."""
    return options.backward == "atomic" and first_row % 128 == 0


def __getattr__(name: str) -> Any:
    """Imports the kernels on first use: not every platform that jax runs on has Mosaic GPU."""
    if module := {"forward": "fwd", "backward": "bwd", "backward_into": "bwd", "summed_d_query": "bwd"}.get(
        name
    ):
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
