"""Inside a kernel: where an operand's head starts, and tiles on their way in and out."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pallas_kernels.triton.products import Parts


@triton.jit
def at_head(array: tensor, layout: constexpr, batch: tensor, head: tensor) -> tensor:
    """An absent operand's stand-in stays as it is."""
    if layout is not None:
        array += (batch % layout.batches).to(tl.int64) * layout.batch + head.to(tl.int64) * layout.head
    return array


@triton.jit
def columns_of(layout: constexpr, part: constexpr) -> tensor:
    return layout.start(part) + tl.arange(0, layout.width(part))[None, :]


@triton.jit
def row_pointers(
    start: tensor, layout: constexpr, first: tensor, count: constexpr, part: constexpr
) -> tensor:
    offsets = tl.arange(0, count)[:, None] * layout.row + columns_of(layout, part)
    return start + first * layout.row + offsets


@triton.jit
def load_rows(
    start: tensor, layout: constexpr, first: tensor, end: tensor, call: constexpr, of_keys: constexpr
) -> Parts:
    """A tile of queries or keys. It is 0 from `end` on, since a weight of 0 would not stop a NaN there."""
    count: constexpr = call.tiles.keys if of_keys else call.tiles.queries
    parts: Parts = ()
    for part in tl.static_range(layout.parts):
        inside = tl.full((1, 1), True, tl.int1)
        if call.ragged_keys if of_keys else call.ragged_queries:
            inside &= tl.arange(0, count)[:, None] < end - first
        if layout.columns < layout.start(part + 1):
            inside &= columns_of(layout, part) < layout.columns
        parts += (tl.load(row_pointers(start, layout, first, count, part), inside, 0.0),)
    return parts


@triton.jit
def within(layout: constexpr, first: tensor, count: constexpr, part: constexpr) -> tensor:
    return (first + tl.arange(0, count)[:, None] < layout.rows) & (columns_of(layout, part) < layout.columns)


@triton.jit
def store_rows(
    array: tensor, layout: constexpr, batch: tensor, head: tensor, first: tensor, tile: Parts
) -> None:
    start = at_head(array, layout, batch, head)
    count: constexpr = tile[0].shape[0]
    for part in tl.static_range(layout.parts):
        pointers = row_pointers(start, layout, first, count, part)
        tl.store(pointers, tile[part], within(layout, first, count, part))


@triton.jit
def add_rows(
    array: tensor, layout: constexpr, batch: tensor, head: tensor, first: tensor, tile: Parts
) -> None:
    start = at_head(array, layout, batch, head)
    count: constexpr = tile[0].shape[0]
    for part in tl.static_range(layout.parts):
        pointers = row_pointers(start, layout, first, count, part)
        tl.atomic_add(pointers, tile[part], within(layout, first, count, part), sem="relaxed")
