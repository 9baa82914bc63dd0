"""Add an adapter's update to a matrix.

The update is often below half a unit of a 16-bit weight, which lies exactly on that grid, so rounding to
nearest would take it back. Stochastic rounding keeps it on average, and its noise cancels in a product.
"""

import functools
import zlib
from typing import NamedTuple

import numpy as np

_DROPPED_BITS = {"bfloat16": 16, "float16": 13}  # of a float32's fraction
_STRIP_VALUES = 2**17  # which stay in the cache


class LowRank(NamedTuple):
    """An update of some rows: `b @ a`."""

    rows: range
    a: np.ndarray
    b: np.ndarray

    def add(self, base: np.ndarray, target: np.ndarray) -> None:
        """Write these rows of `base`, updated, to `target`. The same operands always give the same bits."""
        step, seed = max(_STRIP_VALUES // base.shape[1], 1), zlib.crc32(self.a.tobytes())
        for first in range(0, len(self.rows), step):
            rows = self.rows[first : first + step]
            exact = self.b[first : first + step] @ self.a
            exact += base[rows.start : rows.stop].astype(np.float32)
            if bits := _DROPPED_BITS.get(target.dtype.name):
                offset = zlib.crc32(first.to_bytes(8), seed) % _STRIP_VALUES
                pattern = exact.reshape(-1).view(np.uint32)
                pattern += _noise(bits, max(base.shape[1], _STRIP_VALUES))[offset : offset + exact.size]
                pattern &= np.uint32(2**32 - 2**bits)
            with np.errstate(over="ignore"):
                target[rows.start : rows.stop] = exact


@functools.cache
def _noise(bits: int, size: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**bits, size=size + _STRIP_VALUES, dtype=np.uint32)
