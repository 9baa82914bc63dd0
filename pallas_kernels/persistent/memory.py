"""Arrays inside the kernel. A table in shared memory has their addresses, so one loop serves all layers."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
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


@dataclasses.dataclass(frozen=True)
class Tagged:
    """A float32 vector whose last bits say which of two versions a word is, so that it needs no barrier.

    A barrier's fence waits for all the weights that are under way, which takes microseconds. All words must
    be written in each version, and a real barrier must lie between two.
    """

    array: Array
    tag: Index

    def write(self, index: Index, number: Scalar, wanted: Scalar) -> None:
        [word] = simt.words([number], jnp.float32)
        simt.store(self.array.at(index), 4, [word & -2 | self.tag], wanted)

    def read(self, indices: Sequence[Index], count: int) -> list[list[Scalar]]:
        """Waits for up to 4 neighbours from each index. Past the end they are 0."""
        places = [(self.array.at(i), i < self.array.shape[0]) for i in indices]

        def attempt(_: Any) -> tuple[Scalar, list[list[Scalar]]]:
            found = [simt.load(place, 4 * count, exists) for place, exists in places]
            stale = (
                exists & (functools.reduce(operator.or_, (x ^ self.tag for x in words)) & 1 == 1)
                for words, (_, exists) in zip(found, places, strict=True)
            )
            return simt.any_lane(functools.reduce(operator.or_, stale)), found

        start = np.True_, [[np.int32(0)] * count] * len(places)
        return [
            simt.floats(words, jnp.float32) for words in lax.while_loop(lambda x: x[0], attempt, start)[1]
        ]


def read(place: Place, dtype: DTypeLike, count: int, wanted: Scalar = True) -> list[Scalar]:
    """So many neighbours as float32, or zeros. Their bytes are a power of two, and aligned."""
    size = count * jnp.dtype(dtype).itemsize
    found = [x for i in range(0, size, VECTOR) for x in simt.load(place + i, min(size, VECTOR), wanted)]
    return simt.floats(found, dtype)[:count]


def write(place: Place, dtype: DTypeLike, numbers: Sequence[Scalar], wanted: Scalar = True) -> None:
    """Up to 16 bytes."""
    size = len(numbers) * jnp.dtype(dtype).itemsize
    simt.store(place, size, simt.words([*numbers] * (2 if size == 2 else 1), dtype), wanted)
