"""Arrays inside the kernel. A table in shared memory has their addresses, so one loop serves all layers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.common.masking import Index
from pallas_kernels.persistent import simt
from pallas_kernels.persistent.simt import Place, Pointer, Scalar

POINTER = 8  # bytes
VECTOR = 16  # bytes of the widest load


@dataclasses.dataclass(frozen=True)
class Array:
    entry: Index  # of the table
    shape: tuple[int, ...]
    dtype: Any
    offset: int = 0  # bytes

    def start(self) -> Pointer:
        return Pointer(*simt.load(self.entry, POINTER), self.offset)  # type: ignore[call-arg]

    def at(self, index: Index) -> Pointer:
        return self.start().at(index, self.dtype.itemsize)

    def read(self, index: Index, count: int, wanted: Scalar = True) -> list[Scalar]:
        return read(self.at(index), self.dtype, count, wanted)

    def write(self, index: Index, numbers: Sequence[Scalar], wanted: Scalar = True) -> None:
        write(self.at(index), self.dtype, numbers, wanted)


def read(place: Place, dtype: DTypeLike, count: int, wanted: Scalar = True) -> list[Scalar]:
    """So many neighbours as float32, or zeros. Their bytes are a power of two, and aligned."""
    size = count * jnp.dtype(dtype).itemsize
    found = [x for i in range(0, size, VECTOR) for x in simt.load(place + i, min(size, VECTOR), wanted)]
    return simt.floats(found, dtype)[:count]


def write(place: Place, dtype: DTypeLike, numbers: Sequence[Scalar], wanted: Scalar = True) -> None:
    """Up to 16 bytes."""
    size = len(numbers) * jnp.dtype(dtype).itemsize
    simt.store(place, size, simt.words([*numbers] * (2 if size == 2 else 1), dtype), wanted)
