"""The order of the Hopper kernels' tiles, which the programs take in turns.

The costliest groups come first, so that the tiles of one wave take about as long. Within a group, a wave
covers a patch that is near to square, whose operands meet in L2.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.common.masking import Index

UNIT, TALLEST = 32, 256  # rows
BAND = 10  # tiles down, in a patch


class Work(NamedTuple):
    group: Index
    first: Index  # row
    rows: Index
    own: Index  # the blocks of columns, on each side
    shared: Index


class Schedule(NamedTuple):
    table: Any  # int32 [field of `Work`, tile]; a tile of -1 rows ends it

    @property
    def most(self) -> int:
        return self.table.shape[1]

    def for_each(self, program: Index, programs: int, job: Callable[[Work, Index], Index]) -> Index:
        """In a kernel. `job` carries a count from 0. The next tile is read while one is at work."""

        def read(tile: Index) -> Work:
            return Work(*(self.table[i, jnp.minimum(tile, self.most - 1)] for i in range(len(Work._fields))))

        def is_left(state: tuple[Index, Work, Index]) -> Index:
            return (state[0] < self.most) & (state[1].rows >= 0)

        def one(state: tuple[Index, Work, Index]) -> tuple[Index, Work, Index]:
            tile, work, count = state
            return tile + programs, read(tile + programs), job(work, count)

        return lax.while_loop(is_left, one, (program, read(program), np.int32(0)))[2]


def of_product(sizes: jax.Array, rows: int, columns: int) -> Schedule:
    """A group's rows are dealt out evenly, as a low tile waits for its weights. One more has the rest."""
    padded = jnp.pad(sizes, (0, 1))
    counts = _blocks(padded, TALLEST)
    firsts, starts = _sums_before(padded, counts, _blocks(padded, UNIT * jnp.maximum(counts, 1)))
    tile = jnp.arange(min(rows // TALLEST + len(padded), rows), dtype=jnp.int32)[:, None]
    is_own = (starts <= tile) & (tile < starts + counts)
    group = _first_of(is_own, len(sizes))
    first, number = firsts[group], tile - starts[group]
    size = jnp.where(group < len(sizes), padded[group], rows - first)
    count = jnp.maximum(_blocks(size, TALLEST), 1)
    down, across = _in_bands(number * columns + jnp.arange(columns, dtype=jnp.int32), count, columns)
    share, extra = jnp.divmod(_blocks(size, UNIT), count)
    top = (down * share + jnp.minimum(down, extra)) * UNIT
    height = jnp.where(
        number * TALLEST < size, jnp.minimum(jnp.where(down < extra, share + 1, share) * UNIT, size - top), -1
    )
    return _schedule(Work(group, first + top, height, across, np.int32(0)))


def of_outer(sizes: jax.Array, own: int, shared: int) -> Schedule:
    firsts, ranks = _sums_before(sizes, jnp.ones_like(sizes), sizes)
    group = _first_of(ranks == jnp.arange(len(sizes), dtype=jnp.int32)[:, None], len(sizes))
    blocks = _in_bands(jnp.arange(own * shared, dtype=jnp.int32), own, shared)
    return _schedule(Work(group, firsts[group], sizes[group], *blocks))


def _schedule(work: Work) -> Schedule:
    return Schedule(jnp.stack(jnp.broadcast_arrays(*work)).reshape(len(work), -1))


def _blocks(x: jax.Array, size: Index) -> jax.Array:
    return (x + size - 1) // size


def _first_of(matches: jax.Array, otherwise: int) -> jax.Array:
    return jnp.where(matches, jnp.arange(matches.shape[1], dtype=jnp.int32), otherwise).min(1, keepdims=True)


def _sums_before(sizes: jax.Array, counts: jax.Array, cost: jax.Array) -> jax.Array:
    """Of `sizes` in the groups' order, and of `counts` in that of falling `cost`.

    It is one kernel, where a sort and scans take several, and a launch takes as long as a small product.
    """
    index, is_sizes = jnp.arange(len(sizes), dtype=jnp.int32), jnp.arange(2)[:, None, None] == 0
    is_before = jnp.where(is_sizes | (cost == cost[:, None]), index < index[:, None], cost > cost[:, None])
    return jnp.where(is_before, jnp.where(is_sizes, sizes, counts), 0).sum(2, dtype=jnp.int32)


def _in_bands(index: jax.Array, height: Index, width: int) -> tuple[jax.Array, jax.Array]:
    """The row and the column of a grid's tile. Each band of rows is walked column by column."""
    band, within = jnp.divmod(index, BAND * width)
    across, down = jnp.divmod(within, jnp.clip(height - band * BAND, 1, BAND))
    return band * BAND + down, across
