"""Masks as ranges: which pairs are visible, and which blocks a kernel has to visit.

Causal masks, windows, offsets and lengths all come down to a `Band` of diagonals in a rectangle.
Its functions take Python ints, NumPy arrays, traced arrays and scalars inside a kernel alike.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.common.contract import Masks, Options

type Index = Any  # an int, or an int32 array of any kind

# Lengths, offsets and windows stay below this, so that sums of two fit in an int32.
MAX_POSITION = 2**30 - 1


class Blocks(NamedTuple):
    """Blocks [first, end) hold every visible pair; those in [first_whole, end_whole) need no mask."""

    first: Index
    first_whole: Index
    end_whole: Index
    end: Index

    def holds(self, block: Index) -> Index:
        return (block >= self.first) & (block < self.end)

    def needs_mask(self, block: Index) -> Index:
        return (block < self.first_whole) | (block >= self.end_whole)


class Band(NamedTuple):
    """Row i sees column j when lowest <= j - i <= highest, i < rows and j < columns."""

    lowest: Index
    highest: Index
    rows: Index
    columns: Index

    def transposed(self) -> "Band":
        return Band(-self.highest, -self.lowest, self.columns, self.rows)

    def visible(self, row: Index, column: Index) -> Index:
        diagonal = column - row
        inside = (row < self.rows) & (column < self.columns)
        return inside & (diagonal >= self.lowest) & (diagonal <= self.highest)

    def shows_all(self, tile: tuple[int, int]) -> bool:
        """Whether it is known while tracing that no tile of this shape holds a hidden pair."""
        if _is_traced(*self) or self.rows % tile[0] or self.columns % tile[1]:
            return False
        return bool(self.lowest <= -self.rows and self.highest >= self.columns)

    def blocks(self, first_row: Index, row_count: int, block_size: int) -> Blocks:
        """The column blocks that `row_count` rows from `first_row` see. `end <= first` means none."""
        last_row = first_row + row_count - 1
        start = maximum(first_row + self.lowest, 0)
        stop = minimum(minimum(last_row, self.rows - 1) + self.highest + 1, self.columns)
        stop = select((first_row < self.rows) & (start < stop) & (self.lowest <= self.highest), stop, 0)
        whole_start = maximum(last_row + self.lowest, 0)
        whole_stop = minimum(first_row + self.highest + 1, self.columns)
        whole_stop = select(last_row < self.rows, maximum(whole_stop, 0), 0)
        return Blocks(
            first=divide(start, block_size),
            first_whole=divide(whole_start + block_size - 1, block_size),
            end_whole=divide(whole_stop, block_size),
            end=divide(stop + block_size - 1, block_size),
        )


def band(masks: Masks, options: Options, queries: int, keys: int) -> Band:
    """The call's band, with queries as rows. Each field is an int, or int32 [batch] if it is traced."""
    offset = 0 if masks.query_offset is None else clip(masks.query_offset, -MAX_POSITION, MAX_POSITION)
    return Band(
        lowest=-queries if options.left is None else clip(offset - options.left, -queries, keys),
        highest=keys if options.right is None else clip(offset + options.right, -queries, keys),
        rows=queries if masks.query_lengths is None else clip(masks.query_lengths, 0, queries),
        columns=keys if masks.key_lengths is None else clip(masks.key_lengths, 0, keys),
    )


def decoding_band(lengths: jax.Array, options: Options, queries: int, slots: int) -> Band:
    """The band of each row's last `queries` tokens in a cache. `lengths` lie in [0, slots]."""
    return band(Masks(lengths - queries, key_lengths=lengths), options, queries, slots)


def decoding_reach(options: Options, queries: int, slots: int) -> int:
    """The most slots that those tokens see between them, but at least 1."""
    return slots if options.left is None else clip(options.left + queries, 1, slots)


def zero_past(x: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """Zeroes [batch, length, heads, dim] past `lengths`: a weight of 0 would not stop a NaN there."""
    if lengths is None:
        return x
    inside = jnp.arange(x.shape[1], dtype=jnp.int32) < lengths[:, None]
    return jnp.where(inside[:, :, None, None], x, 0)


def _is_traced(*values: Index) -> bool:
    return any(isinstance(value, jax.Array) for value in values)


def _on_host(result: Index) -> Index:
    return int(result) if result.ndim == 0 else result


def maximum(a: Index, b: Index) -> Index:
    return jnp.maximum(a, b) if _is_traced(a, b) else _on_host(np.maximum(a, b))


def minimum(a: Index, b: Index) -> Index:
    return jnp.minimum(a, b) if _is_traced(a, b) else _on_host(np.minimum(a, b))


def clip(x: Index, low: Index, high: Index) -> Index:
    return minimum(maximum(x, low), high)


def select(condition: Index, a: Index, b: Index) -> Index:
    return jnp.where(condition, a, b) if _is_traced(condition, a, b) else _on_host(np.where(condition, a, b))


def divide(x: Index, divisor: int) -> Index:
    """Divides what is not negative, without the sign handling that `//` would put into a kernel."""
    if not _is_traced(x):
        return x // divisor
    return lax.div(x.astype(jnp.uint32), np.uint32(divisor)).astype(jnp.int32)
