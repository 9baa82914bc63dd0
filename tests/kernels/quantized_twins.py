"""What `widening.widen` means, for the interpreter; and random quantised matrices."""

from unittest import mock

import jax.numpy as jnp
import numpy as np

from pallas_kernels.matmul.quantized import E2M1, Quantized, pack, unpack, widening


def widen(codes, kind, dtype):
    values = unpack(codes) if codes.dtype.itemsize == 2 else codes
    values = jnp.asarray(E2M1)[values] if kind == "fp4" else values.astype(jnp.float32)
    return jnp.split((values + widening.offset(kind, dtype)).astype(dtype), values.shape[1] // 8, axis=1)


def in_place():
    return mock.patch.object(widening, "widen", widen)


def random_matrix(kind, shape, group=None, *, zeros=False, scales="float32", seed=0):
    """With every code, and scales that differ widely. A product with it keeps about its input's size."""
    rng, group = np.random.default_rng(seed), group or shape[-1]
    codes = rng.integers(256, size=shape, dtype=np.uint8)
    if kind == "fp8":
        codes = np.where(codes & 127 == 127, 0, codes).view(jnp.float8_e4m3fn)  # no NaN
    else:
        codes = codes.view(np.int8) if kind == "int8" else pack(codes & 15)
    size = {"int8": 74, "fp8": 100, "int4": 5, "fp4": 3}[kind] * shape[-1] ** 0.5
    each = (*shape[:-2], -(-shape[-1] // group), shape[-2])
    factors = (2 ** rng.uniform(-2, 1, each) / size).astype(jnp.dtype(scales))
    return Quantized(
        codes, factors, rng.integers(16, size=each, dtype=np.uint8) if zeros else None, kind, group
    )
