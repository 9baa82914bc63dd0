"""Global memory accesses for decoding that Pallas lacks: TMA with any start, predicated loads and stores.

The interpreter runs none of them; tests/kernels/decode_twins.py has their plain forms.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import vector
from jax.typing import DTypeLike

from pallas_kernels.common.jax_internals import from_registers, getelementptr, inline_ptx, memref_ptr
from pallas_kernels.common.masking import Index
from pallas_kernels.hopper import memory as shared
from pallas_kernels.hopper.memory import span, views
from pallas_kernels.hopper.pages import Pieces
from pallas_kernels.mosaic.refs import Ref

PANEL = 64  # columns of a head that fill one swizzled line of 128 bytes

type Corner = tuple[Index, Index, Index]  # a row or a page, a position in it, and a head


class Stream(NamedTuple):
    """A ring of tiles of Q, K or V. The warpgroup that reads them also fetches them.

    Each panel is a buffer of its own, so a block may start at any slot and a cache may have any number.
    """

    buffers: Ref  # [stage, panel, row, column]
    filled: Ref

    @classmethod
    def of(cls, stages: int, panels: int, rows: int, dtype: DTypeLike, is_paged: bool = False) -> "Stream":
        """The scratch types."""
        barriers = plgpu.Barrier(num_arrivals=1 if is_paged else panels, num_barriers=stages)
        return cls(shared.rows_buffer((stages, panels, rows, PANEL), dtype), barriers)

    def fetch(self, stage: Index, array: Ref, corner: Corner, box: tuple[int, int]) -> None:
        """Starts to copy a `box` of (positions, heads) into a stage's rows.

        `array` is [batch, length, heads, dim]. What lies outside it reads as 0, even before position 0.
        """
        (row, first, head), (count, heads), (_, plain) = corner, box, views(self.buffers)
        for panel in range(plain.shape[1]):
            source = array.at[row, span(first, count), span(head, heads), span(panel * PANEL, PANEL)]
            rows = pl.ds(0, count * heads)
            target = plain.at[stage, panel, rows].reshape(count, heads, PANEL)
            plgpu.copy_gmem_to_smem(source, target, self.filled.at[stage])

    def fetch_pieces(self, stage: Index, pieces: Pieces) -> None:
        _, plain = views(self.buffers)
        pieces.copy([plain.at[stage, panel] for panel in range(plain.shape[1])], self.filled.at[stage])

    def wait(self, stage: Index) -> list[Ref]:
        plgpu.barrier_wait(self.filled.at[stage])
        return self.panels(stage)

    def panels(self, stage: Index) -> list[Ref]:
        tiles, _ = views(self.buffers)
        return [tiles.at[stage, panel] for panel in range(tiles.shape[1])]


class Neighbours(NamedTuple):
    """Elements of a flat array. A thread holds aligned pairs of neighbours, both wanted or neither."""

    element: jax.Array
    wanted: jax.Array
    layout: Any  # of both


def read(ref: Ref, pairs: Neighbours, offsets: Sequence[int] = (0,)) -> list[jax.Array]:
    """`ref[element + offset]` for each offset, and 0 where it is not wanted. `ref` must be writable."""
    words = ref.dtype.itemsize // 2
    clear = "".join(f"mov.b32 ${word}, 0; " for word in range(words))

    def emit(_: Any, memory: Any, index: Any, wanted: Any) -> list[Any]:
        i32, pair = ir.IntegerType.get_signless(32), ir.VectorType.get((2,), memory.type.element_type)
        results = [np.empty_like(index.registers) for _ in offsets]
        for place, address, predicate in _addresses(memory, index, wanted):
            for registers, offset in zip(results, offsets, strict=True):
                operands = f"{_registers(0, words)}, [${words}+{offset * ref.dtype.itemsize}]"
                code = f"{clear}@${words + 1} ld.global.cg{_WIDTH[words]} {operands};"
                bits = inline_ptx(code, address, predicate, result_types=[i32] * words, has_side_effects=True)
                registers[place] = vector.bitcast(pair, vector.from_elements(_words(words), bits))
        return [from_registers(x, index.layout) for x in results]

    result = plgpu.ShapeDtypeStruct(pairs.element.shape, ref.dtype, layout=pairs.layout)
    types = plgpu.RefType(), pairs.layout, pairs.layout
    inlined = plgpu.inline_mgpu(arg_types=types, return_type=[result] * len(offsets))(emit)
    return inlined(ref, pairs.element, pairs.wanted)


def write(ref: Ref, pairs: Neighbours, values: Sequence[jax.Array], offsets: Sequence[int] = (0,)) -> None:
    """`ref[element + offset] = value` for each value and its offset, where it is wanted."""
    words = ref.dtype.itemsize // 2

    def emit(_: Any, memory: Any, index: Any, wanted: Any, *arrays: Any) -> None:
        for place, address, predicate in _addresses(memory, index, wanted):
            for array, offset in zip(arrays, offsets, strict=True):
                bits = vector.bitcast(_words(words), array.registers[place])
                code = f"st.global{_WIDTH[words]} [$0+{offset * ref.dtype.itemsize}], {_registers(1, words)};"
                inline_ptx(code, address, *(_element(bits, i) for i in range(words)), predicate=predicate)

    types = plgpu.RefType(), *[pairs.layout] * (2 + len(values))
    rounded = (value.astype(ref.dtype) for value in values)
    plgpu.inline_mgpu(arg_types=types)(emit)(ref, pairs.element, pairs.wanted, *rounded)


_WIDTH = {1: ".b32", 2: ".v2.b32"}


def _addresses(memory: Any, index: Any, wanted: Any) -> Iterator[tuple[Any, Any, Any]]:
    """For each pair of this thread: its place among the registers, its address, and whether it is wanted."""
    for place, pair in np.ndenumerate(index.registers):
        address = getelementptr(memref_ptr(memory), [_element(pair, 0)], memory.type.element_type)
        yield place, address, _element(wanted.registers[place], 0)


def _element(values: Any, position: int) -> Any:
    return vector.extract(values, dynamic_position=[], static_position=[position])


def _words(count: int) -> Any:
    return ir.VectorType.get((count,), ir.IntegerType.get_signless(32))


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"
