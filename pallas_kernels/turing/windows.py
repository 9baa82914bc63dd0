"""Copies of a window of a matrix, which may hang over its last row and its last column.

As in `copies`, they go through registers. tests/kernels/quantized_twins.py has the interpreter's forms.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.jax_internals import from_registers, inline_ptx
from pallas_kernels.common.masking import Index
from pallas_kernels.mosaic.fragments import ROWS, STRIP, TILE
from pallas_kernels.mosaic.refs import READ_ONLY, Ref
from pallas_kernels.turing import ptx, threads
from pallas_kernels.turing.copies import WORD_BYTES
from pallas_kernels.turing.ptx import Value
from pallas_kernels.turing.threads import LANES, MEMORY, SCALAR, THREADS, WARP_ROWS, Cursor, Scalar

type Place = tuple[Index, Index]  # a row and a column

WIDEST = 16  # bytes of one access


@dataclasses.dataclass(frozen=True)
class Window:
    """Neighbouring threads take neighbouring pieces of a row."""

    rows: int
    columns: int  # a power of two, of at most 128 pieces
    dtype: jnp.dtype
    aligned: int  # elements that divide the matrix's width, and each column at which a window starts or ends

    @property
    def piece(self) -> int:
        return min(self.aligned, WIDEST // self.dtype.itemsize)

    @property
    def words(self) -> int:
        return self.piece * self.dtype.itemsize // WORD_BYTES

    @property
    def turns(self) -> int:
        return -(-self.rows * self.columns // (self.piece * THREADS))

    @property
    def held(self) -> Any:
        """The registers between `fetch` and `stash`."""
        shape = (self.turns * THREADS * self.words,)
        return plgpu.ShapeDtypeStruct(shape, jnp.uint32, layout=plgpu.Layout.WG_STRIDED(shape, self.words))

    def buffer(self) -> Ref:
        """Shared memory. The padding spreads 8 rows over all banks."""
        return plgpu.SMEM((self.rows, self.columns + WIDEST // self.dtype.itemsize), self.dtype)

    def shares(self, memory: Value, corner: Any, ends: Any) -> Iterator[tuple[Value, Value]]:
        """For each turn, the address of this thread's piece and whether it is wanted."""
        pieces, thread = self.columns // self.piece, threads.thread()
        down, column = threads.signed(thread // pieces), threads.signed(thread % pieces) * self.piece
        row, column = down + corner[0], column + corner[1]
        cursor = Cursor(memory, row, column)
        for below in range(0, self.rows, THREADS // pieces):
            wanted = (down < self.rows - below) & (row + below < ends[0]) & (column < ends[1])
            yield cursor.at(below, 0), threads.value_of(wanted)


def fetch(window: Window, source: Ref, corner: Place, ends: Place) -> jax.Array:
    """Starts to load the window at `corner`, with zeros from `ends` on. Only `stash` can use the result."""

    def emit(_: Any, memory: Value, *places: Scalar) -> Any:
        loads = threads.empty((window.turns,))
        for turn, (address, wanted) in enumerate(window.shares(memory, places[:2], places[2:])):
            loads[turn] = threads.joined(ptx.load_global(address, window.words, wanted, in_order=True))
        return from_registers(loads, window.held.layout.to_mgpu(), is_signed=False)

    inlined = plgpu.inline_mgpu(arg_types=(READ_ONLY, *[SCALAR] * 4), return_type=window.held)(emit)
    return inlined(source, *map(jnp.int32, (*corner, *ends)))


def stash(window: Window, buffer: Ref, fetched: jax.Array) -> None:
    """Other threads see it after a `copies.sync`."""

    def emit(_: Any, memory: Value, loads: Any) -> None:
        shares = window.shares(memory, (0, 0), (window.rows, window.columns))
        for load, (address, wanted) in zip(loads.registers, shares, strict=True):
            ptx.store("shared", address, threads.elements(load), wanted)

    plgpu.inline_mgpu(arg_types=(MEMORY, window.held.layout))(emit)(buffer, fetched)


def write_transposed(target: Ref, corner: Place, end: Index, tile: jax.Array) -> None:
    """Rounds `tile.T` and stores it at `corner`, without rows from `end` on or columns past the last."""
    code = f"st.global.b{8 * target.dtype.itemsize} [$0], $1;"

    def emit(_: Any, memory: Value, row: Scalar, column: Scalar, end: Scalar, tile: Any) -> None:
        thread, pairs = threads.thread(), threads.pairs_of(tile)
        row += threads.signed(thread % 4 * 2)
        column += threads.signed(thread // LANES * WARP_ROWS + thread % LANES // 4)
        cursor = Cursor(memory, row, column)
        for (part, strip, half), pair in np.ndenumerate(pairs):
            across = part * ROWS + half * STRIP
            for below, value in enumerate(threads.elements(pair), strip * STRIP):
                wanted = (row + below < end) & (column + across < target.shape[1])
                inline_ptx(code, cursor.at(below, across), value, predicate=threads.value_of(wanted))

    bits = jax.lax.bitcast_convert_type(tile.astype(target.dtype), f"uint{8 * target.dtype.itemsize}")
    inlined = plgpu.inline_mgpu(arg_types=(MEMORY, *[SCALAR] * 3, TILE))(emit)
    inlined(target, *map(jnp.int32, (*corner, end)), bits)
