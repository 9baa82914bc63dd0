"""float32 gradients that many tiles add to in global memory.

They lie in blocks of 64 rows, and a block lies strip by strip. That is the order of the registers, so a tile
reaches shared memory without bank conflicts and leaves it in one contiguous copy.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.masking import Index, divide
from pallas_kernels.hopper.memory import store_strips
from pallas_kernels.hopper.wgmma import DEPTH, rows_of
from pallas_kernels.mosaic.fragments import ROWS, STRIP, strips
from pallas_kernels.mosaic.refs import Ref

LINE = 256  # elements: the widest row that TMA copies
LINES = ROWS * STRIP // LINE  # of a strip


class Given(NamedTuple):
    """Sums that outlast a call, or None to start them. Its rows lie from `first_row`, a whole tile's."""

    sums: jax.Array | None
    first_row: int = 0


def shape(like: Sequence[int], *, staged: bool) -> tuple[int, ...]:
    """For a [batch, length, heads, dim] gradient. It has room for whole tiles of 128 rows."""
    batch, length, heads, dim = like
    elements, line = (dim + -dim % DEPTH) * ROWS, LINE if staged else STRIP
    return batch, heads, 2 * pl.cdiv(length, 2 * ROWS), elements // line, line


def in_rows(sums: jax.Array, like: Sequence[int]) -> jax.Array:
    """As [batch, length, heads, dim]."""
    (batch, length, heads, dim), blocks = like, sums.shape[2]
    # With the reshape fused into it, XLA's pass takes 1.4 times as long.
    by_strips = lax.optimization_barrier(sums.reshape(batch, heads, blocks, -1, STRIP))
    wanted = by_strips.reshape(batch, heads, blocks, -1, ROWS, STRIP)[:, :, :, : dim // STRIP]
    return wanted.transpose(0, 2, 4, 1, 3, 5).reshape(batch, blocks * ROWS, heads, dim)[:, :length]


def staging(warpgroups: int, columns: int) -> Ref | None:
    """Buffers for `add`."""
    return plgpu.SMEM((warpgroups, columns // STRIP * LINES, LINE), jnp.float32) if columns else None


def add(
    tile: jax.Array,
    sums: Ref,
    buffers: Ref | None,
    warpgroup: Index,
    at: tuple[Index, Index, Index],
    first_column: Index = 0,
) -> None:
    """Adds a [64, n] tile at (batch, row, head). Without `staging`, it goes straight from registers."""
    (batch, first_row, head), first_strip = at, divide(first_column, STRIP)
    block = sums.at[batch, head, divide(first_row, ROWS)]
    if buffers is None:
        for i, strip in enumerate(strips(tile)):
            add_directly(block.at[rows_of(first_strip + i)], strip)
        return
    room = buffers.shape[1] // LINES
    for i, chunk in enumerate(itertools.batched(strips(tile), room)):
        buffer = buffers.at[warpgroup, : len(chunk) * LINES]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        stage(buffer, chunk)
        plgpu.commit_smem()
        lines = pl.ds((first_strip + i * room) * LINES, len(chunk) * LINES)
        plgpu.copy_smem_to_gmem(buffer, block.at[lines], reduction_op="add")


# Functions of their own, so that tests can stand in for what the interpreter lacks.


def stage(buffer: Ref, parts: Sequence[jax.Array]) -> None:
    store_strips(buffer.reshape(len(parts) * ROWS, STRIP), parts)


def add_directly(target: Ref, tile: jax.Array) -> None:
    plgpu.atomic_add(target, tile)
