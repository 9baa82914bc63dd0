"""Memory-bound passes. Each is a Mosaic GPU kernel in a module of its own, with an xla twin here."""

import math

import jax
import jax.numpy as jnp

from pallas_kernels.contract import Hardware
from pallas_kernels.masking import Index

LEAST_CAPABILITY = (7, 5)


def refusal(x: jax.Array, hardware: Hardware) -> str | None:
    if hardware.capability is None or hardware.capability < LEAST_CAPABILITY:
        return "it needs an NVIDIA GPU of compute capability {}.{} or more".format(*LEAST_CAPABILITY)
    if x.size >= 2**31:
        return f"it takes fewer than 2**31 elements, not {x.size}"
    return None


def column_sum_xla(x: jax.Array, end: Index | None, start: Index = 0) -> jax.Array:
    """Sums rows [start, end) of [..., width] in float32, or all if `end` is None. It reads every row."""
    if end is not None:
        row = jnp.arange(math.prod(x.shape[:-1]), dtype=jnp.int32).reshape(*x.shape[:-1], 1)
        x = jnp.where((row >= start) & (row < end), x, 0)
    return x.sum(tuple(range(x.ndim - 1)), dtype=jnp.float32)
