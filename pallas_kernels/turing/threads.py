"""One thread's view of a warpgroup's arrays, for code inside `plgpu.inline_mgpu`.

In a tile of registers, warp w holds rows 16 w to 16 w + 15 of every 64. Of each 8 x 8 matrix there, lane l
holds columns 2 (l % 4) and 2 (l % 4) + 1 of row l // 4. Sums and left operands of `mma` both lie so.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import vector

from pallas_kernels.common.jax_internals import from_registers, getelementptr, memref_ptr
from pallas_kernels.mosaic.fragments import ROWS, STRIP, TILE
from pallas_kernels.turing.ptx import Value, word_type

type Scalar = Any  # an int32 that differs among threads, with Python's operators

LANES, WARPS, WARP_ROWS = 32, 4, 16
THREADS = LANES * WARPS
MEMORY, SCALAR = plgpu.RefType(), plgpu.Layout.WG_SPLAT(())


def thread() -> Scalar:
    """Its number in the warpgroup. Unsigned, so that divisions are shifts."""
    return mgpu.FragmentedArray.splat(mgpu.thread_idx(), (), is_signed=False) % THREADS


def scalar_of(word: Value) -> Scalar:
    return mgpu.FragmentedArray.splat(word, (), is_signed=True)


def signed(x: Scalar) -> Scalar:
    return scalar_of(value_of(x))


def unsigned(x: Scalar) -> Scalar:
    return mgpu.FragmentedArray.splat(value_of(x), (), is_signed=False)


def value_of(x: Scalar) -> Value:
    return x.registers.item()


class Cursor:
    """A thread's place in a matrix in memory. Constant steps from it cost no register."""

    def __init__(self, memory: Value, row: Scalar, column: Scalar, start: Scalar | int = 0) -> None:
        self.element, self.stride = memory.type.element_type, memory.type.get_strides_and_offset()[0][-2]
        if mgpu.bitwidth(self.element) == 8:  # LLVM has no floats of 8 bits
            self.element = ir.IntegerType.get_signless(8)
        offset = signed(row) * self.stride + signed(column) + start
        self.address = getelementptr(memref_ptr(memory), [value_of(offset)], self.element)

    def at(self, rows: int, columns: int) -> Value:
        return getelementptr(self.address, [rows * self.stride + columns], self.element)


def places(shape: Sequence[int]) -> tuple[int, int, int]:
    """A thread has a pair of elements in each (64 rows, strip of columns, half of its warp's rows)."""
    return shape[0] // ROWS, shape[1] // STRIP, 2


def pairs_of(tile: Any) -> Any:
    return tile.registers.reshape(places(tile.shape))


def tile_of(pairs: Any) -> Any:
    layout = TILE.to_mgpu()
    shape = layout.registers_shape((pairs.shape[0] * ROWS, pairs.shape[1] * STRIP))
    return from_registers(pairs.reshape(shape), layout)


def empty(shape: Sequence[int]) -> Any:
    return np.empty(shape, object)


def elements(values: Value) -> list[Value]:
    return [vector.extract(values, [], [i]) for i in range(values.type.shape[0])]


def joined(values: Sequence[Value]) -> Value:
    return vector.from_elements(ir.VectorType.get((len(values),), values[0].type), values)


def words_of(pair: Value) -> list[Value]:
    count = mgpu.bytewidth(pair.type.element_type) // 2
    return elements(vector.bitcast(ir.VectorType.get((count,), word_type()), pair))


def pair_of(words: Sequence[Value], element: Any) -> Value:
    return vector.bitcast(ir.VectorType.get((2,), element), joined(words))


def zero() -> Value:
    return mgpu.c(0.0, ir.F32Type.get())
