"""Copies through registers, since Turing has no asynchronous ones.

Rows at or past a limit read as zeros, so no array is padded, and a NaN past a length is never loaded.
The interpreter runs only `buffer`; tests/kernels/turing_twins.py has the plain forms of the rest.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common.contract import FP8
from pallas_kernels.common.jax_internals import from_registers, getelementptr, memref_ptr
from pallas_kernels.common.masking import Index
from pallas_kernels.mosaic.fragments import ROWS, STRIP, TILE
from pallas_kernels.mosaic.refs import READ_ONLY, Ref
from pallas_kernels.turing import ptx, threads
from pallas_kernels.turing.ptx import Value
from pallas_kernels.turing.threads import LANES, MEMORY, SCALAR, THREADS, WARP_ROWS, WARPS, Cursor, Scalar

WORD_BYTES = 4
PAGED_ROWS = WARPS * WARP_ROWS  # of a block in pages. A warp's 16 lie in one page, so a thread looks up one.
_A_WORD_EACH = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)


def buffer(shape: Sequence[int], dtype: DTypeLike) -> Ref:
    """Shared memory for 16-bit rows, which lie an odd number of strips apart.

    That spreads the 8 rows of a matrix over all banks, as a swizzle would, but at any head dim and with
    every address a constant step from one register.
    """
    return plgpu.SMEM((*shape[:-1], (shape[-1] // STRIP | 1) * STRIP), dtype)


def fetch(source: Ref, first: Index, limit: Index, rows: int) -> jax.Array:
    """Starts to load `rows` rows of a matrix in global memory. Only `stash` can use the result."""
    partition = _Partition.of(rows, source)

    def emit(_: Any, memory: Value, first: Scalar, limit: Scalar) -> Any:
        return partition.load(partition.shares(memory, first, (limit - first).min(rows)))

    result = plgpu.ShapeDtypeStruct(partition.shape, jnp.uint32, layout=partition.layout)
    inlined = plgpu.inline_mgpu(arg_types=(READ_ONLY, SCALAR, SCALAR), return_type=result)(emit)
    return inlined(source, jnp.int32(first), jnp.int32(limit))


def look_up(table: Ref, first: Index, limit: Index, page_size: int) -> jax.Array:
    """Starts to load the pages of a block from `first`, a multiple of 16. Only `fetch_pages` can use them."""

    def emit(_: Any, memory: Value, first: Scalar, limit: Scalar) -> Any:
        slot, words = first + _first_of_warp(), threads.empty((1,))
        column = threads.value_of(threads.unsigned(slot) // page_size)
        address = getelementptr(memref_ptr(memory), [column], ptx.word_type())
        words[0] = threads.joined(ptx.load_global(address, 1, threads.value_of(slot < limit), in_order=True))
        return from_registers(words, _A_WORD_EACH.to_mgpu(), is_signed=False)

    result = plgpu.ShapeDtypeStruct((THREADS,), jnp.uint32, layout=_A_WORD_EACH)
    inlined = plgpu.inline_mgpu(arg_types=(READ_ONLY, SCALAR, SCALAR), return_type=result)(emit)
    return inlined(table, jnp.int32(first), jnp.int32(limit))


def fetch_pages(source: Ref, first: Index, limit: Index, pages: jax.Array) -> jax.Array:
    """`fetch` from [pages, page_size, columns], with what `look_up` gave for this block."""
    partition = _Partition.of(PAGED_ROWS, source, paged=True, fp8=source.dtype == FP8)

    def emit(_: Any, memory: Value, first: Scalar, limit: Scalar, pages: Any) -> Any:
        page, above = threads.scalar_of(*threads.elements(pages.registers.item())), _first_of_warp()
        in_page = threads.signed(threads.unsigned(first + above) % source.shape[1])
        start = page * memory.type.get_strides_and_offset()[0][0]
        return partition.load(partition.shares(memory, in_page - above, limit - first, start))

    result = plgpu.ShapeDtypeStruct(partition.shape, jnp.uint32, layout=partition.layout)
    inlined = plgpu.inline_mgpu(arg_types=(READ_ONLY, SCALAR, SCALAR, _A_WORD_EACH), return_type=result)(emit)
    return inlined(source, jnp.int32(first), jnp.int32(limit), pages)


def stash(target: Ref, fetched: jax.Array, *, paged: bool = False, fp8: bool = False) -> None:
    """Puts what `fetch` or `fetch_pages` gave into shared memory. Other threads see it after a `sync`.

    With `fp8`, it gave codes, which are widened here.
    """
    partition = _Partition.of(target.shape[0], target, paged=paged, fp8=fp8)

    def emit(_: Any, memory: Value, loads: Any) -> None:
        shares = partition.shares(memory, 0, memory.type.shape[0])
        for load, (address, wanted) in zip(loads.registers, shares, strict=True):
            words = threads.elements(load)
            if fp8:
                words = [pair for word in words for pair in ptx.widen_fp8(word, target.dtype)]
            ptx.store("shared", address, words, wanted)

    plgpu.inline_mgpu(arg_types=(MEMORY, partition.layout))(emit)(target, fetched)


def sync() -> None:
    """Waits for every warp of the program."""
    plgpu.inline_mgpu()(lambda _: ptx.barrier())()


def read(source: Ref, first: Index, limit: Index, rows: int, *, by_warp: bool = False) -> jax.Array:
    """A tile of registers straight from global memory. With `by_warp`, every warp gets the same 16 rows."""
    shape, words = (rows, source.shape[1]), 2 * source.dtype.itemsize // WORD_BYTES

    def emit(_: Any, memory: Value, first: Scalar, limit: Scalar) -> Any:
        pairs = threads.empty(threads.places(shape))
        for place, address, wanted in _pairs(memory, shape, first, limit, by_warp):
            pairs[place] = threads.pair_of(ptx.load_global(address, words, wanted), memory.type.element_type)
        return threads.tile_of(pairs)

    result = plgpu.ShapeDtypeStruct(shape, source.dtype, layout=TILE)
    inlined = plgpu.inline_mgpu(arg_types=(READ_ONLY, SCALAR, SCALAR), return_type=result)(emit)
    return inlined(source, jnp.int32(first), jnp.int32(limit))


def write(target: Ref, first: Index, tile: jax.Array, *, by_warp: bool = False) -> None:
    """Rounds a tile and stores the rows that `target` has. `first` is a multiple of the rows written.

    With `by_warp`, `target` is [4, length, columns], and each warp's 16 rows go to a matrix of its own.
    """

    def emit(_: Any, memory: Value, first: Scalar, tile: Any) -> None:
        for place, address, wanted in _pairs(memory, tile.shape, first, target.shape[-2], by_warp):
            ptx.store("global", address, threads.words_of(threads.pairs_of(tile)[place]), wanted)

    plgpu.inline_mgpu(arg_types=(MEMORY, SCALAR, TILE))(emit)(
        target, jnp.int32(first), tile.astype(target.dtype)
    )


@dataclasses.dataclass(frozen=True)
class _Partition:
    """A block of rows over a warpgroup: neighbouring threads take neighbouring pieces of a row."""

    words: int  # of a piece
    pieces: int  # of a row
    threads_a_row: int
    turns: int
    paged: bool  # each warp keeps to its own 16 rows

    @classmethod
    def of(cls, rows: int, matrix: Ref, *, paged: bool = False, fp8: bool = False) -> "_Partition":
        """The narrowest pieces that need one turn, else the widest. Those in `fp8` are so once widened."""
        itemsize = 2 if fp8 else matrix.dtype.itemsize
        for words in (2, 4) if fp8 else (1, 2, 4):
            pieces = matrix.shape[-1] * itemsize // (words * WORD_BYTES)
            threads_a_row = 1 << (pieces - 1).bit_length()
            if (turns := -(-rows * threads_a_row // THREADS)) == 1:
                break
        return cls(words // 2 if fp8 else words, pieces, threads_a_row, turns, paged)

    @property
    def shape(self) -> tuple[int]:
        return (self.turns * THREADS * self.words,)

    @property
    def layout(self) -> Any:
        return plgpu.Layout.WG_STRIDED(self.shape, vec_size=self.words)

    def shares(
        self, memory: Value, first: Scalar, count: Scalar, start: Scalar = 0
    ) -> Iterator[tuple[Value, Value]]:
        """For each turn, the address of this thread's piece and whether it lies in the `count` rows."""
        thread = threads.thread() % LANES if self.paged else threads.thread()
        rows_a_turn = (LANES if self.paged else THREADS) // self.threads_a_row
        row, piece = threads.signed(thread // self.threads_a_row), thread % self.threads_a_row
        if self.paged:
            row += _first_of_warp()
        cursor = Cursor(memory, row + first, piece * (memory.type.shape[-1] // self.pieces), start)
        for turn in range(self.turns):
            wanted = (piece < self.pieces) & (count - row > turn * rows_a_turn)
            yield cursor.at(turn * rows_a_turn, 0), threads.value_of(wanted)

    def load(self, shares: Iterator[tuple[Value, Value]]) -> Any:
        loads = threads.empty((self.turns,))
        for turn, (address, wanted) in enumerate(shares):
            loads[turn] = threads.joined(ptx.load_global(address, self.words, wanted, in_order=True))
        return from_registers(loads, self.layout.to_mgpu(), is_signed=False)


def _first_of_warp() -> Scalar:
    return threads.signed(threads.thread() // LANES * WARP_ROWS)


def _pairs(
    memory: Value, shape: Sequence[int], first: Scalar, limit: Scalar, by_warp: bool
) -> Iterator[tuple[tuple[int, ...], Value, Value]]:
    """For each of this thread's pairs in a tile: its place, its address, and whether it is below `limit`."""
    thread = threads.thread()
    warp, strides = threads.signed(thread // LANES), memory.type.get_strides_and_offset()[0]
    row = first + threads.signed(thread % LANES // 4) + warp * (0 if by_warp else WARP_ROWS)
    cursor = Cursor(memory, row, thread % 4 * 2, warp * strides[0] if len(strides) == 3 else 0)
    tiles, strips, halves = threads.places(shape)
    for tile, half in np.ndindex(tiles, halves):
        below = tile * ROWS + half * STRIP
        wanted = threads.value_of(row + below < limit)
        for strip in range(strips):
            yield (tile, strip, half), cursor.at(below, strip * STRIP), wanted
