"""Copying a tensor between another library's order and ours, and into another dtype."""

import itertools
import math

import numpy as np
from jax.typing import DTypeLike

from jaxattn.architectures.layout import Order, Shape

_TILE = 512
_ALIGNMENT = 64


def aligned_empty(shape: Shape, dtype: DTypeLike) -> np.ndarray:
    """JAX's CPU device takes such an array as it is. To copy each would leave holes in the heap."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    spare = np.empty(size + _ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def reorder(stored: np.ndarray, ours: np.ndarray, order: Order, *, to_stored: bool = False) -> None:
    """Fill `ours` from `stored`, or the reverse. The one that is filled must be contiguous."""
    for theirs, own in zip(stored, ours, strict=True) if order.is_stack else [(stored, ours)]:
        pairs = [(theirs.T if order.transposed else theirs, own)]
        if run := order.interleaved:
            pairs = [
                (pairs[0][0][start + half : start + run : 2], own[start + half * run // 2 :][: run // 2])
                for start, half in itertools.product(range(0, len(own), run), (0, 1))
            ]
        for a, b in pairs:
            copy_values(*((b.T, a.T) if to_stored else (a, b)))


def copy_values(values: np.ndarray, target: np.ndarray) -> None:
    """Copy into another dtype or order, faster than NumPy does by itself."""
    if values.dtype == target.dtype:  # NumPy's quick loops are for its own types, and bf16 is not one
        values, target = values.view(f"u{values.itemsize}"), target.view(f"u{target.itemsize}")
    with np.errstate(over="ignore", invalid="ignore"):
        if values.ndim == 2 and values.strides[0] < values.strides[1]:
            _transpose(values.T, target)
        else:
            target[...] = values


def _transpose(values: np.ndarray, target: np.ndarray) -> None:
    """A blocked transpose. The tile fits the cache, and is padded against conflict misses."""
    tile = np.empty((_TILE, _TILE + 32), values.dtype)
    for row, column in itertools.product(*(range(0, size, _TILE) for size in values.shape)):
        block = values[row : row + _TILE, column : column + _TILE]
        staged = tile[: block.shape[0], : block.shape[1]]
        staged[...] = block
        target[column : column + _TILE, row : row + _TILE] = staged.T
