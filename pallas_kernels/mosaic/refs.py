"""References to shared and global memory."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

type Ref = Any  # memory or a barrier, inside a kernel

# For inline code. From jax 0.12 it may take a kernel's input only if it promises not to write to it.
READ_ONLY = plgpu.RefType(**{"write": False} if hasattr(plgpu.RefType(), "write") else {})  # type: ignore[arg-type]


def swizzled(shape: Sequence[int], dtype: DTypeLike, line_bytes: int = 128) -> Ref:
    """Shared memory in the layout that wgmma and TMA both read without bank conflicts."""
    tiling = plgpu.TilingTransform((8, line_bytes // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(line_bytes)))  # type: ignore[abstract]


def updatable(arrays: Any) -> Any:
    """Refs for a kernel to update in place. `updated` ends them.

    In a loop, XLA would fuse a slice of such an array into the call, before it or after. The kernel's operand
    and its result would then be two buffers, and the result would hold anything.
    """
    return jax.tree.map(jax.new_ref, jax.lax.optimization_barrier(arrays))


def updated(refs: Any) -> Any:
    return jax.lax.optimization_barrier(jax.tree.map(jax.freeze, refs))


def store_directly(ref: Ref, value: jax.Array) -> None:
    """`ref[...] = value`. From jax 0.12, a store that does not coalesce must say so."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value
