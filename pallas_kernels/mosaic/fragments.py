"""Element-wise work on a Mosaic warpgroup's tile of registers: [64 m, n], laid out as a product is."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir.dialects import arith, vector

from pallas_kernels.common import jax_internals
from pallas_kernels.common.block_map import WORD
from pallas_kernels.common.masking import MAX_POSITION, Band, Index
from pallas_kernels.mosaic.refs import Ref

ROWS = 64  # of one product: 16 for each warp
STRIP = 8  # columns of which every thread holds a part
LOG2E = math.log2(math.e)
NO_LOGIT = float(np.finfo(np.float32).min)  # finite, so that a row with nothing visible yet makes no NaN
TILE = plgpu.Layout.WGMMA
# (tanh(x) / x - 1) / x^2 in powers of x^2, highest first: a least-squares fit on |x| <= 0.5.
_TANH_SERIES = (0.01728474197, -0.05306690748, 0.1332620356, -0.3333315829)


def along_rows(x: jax.Array, columns: int) -> jax.Array:
    return lax.broadcast_in_dim(x, (len(x), columns), [0])


def load_per_row(ref: Ref) -> jax.Array:
    """[rows], for `along_rows`."""
    return plgpu.load(ref, layout=TILE.reduce(1), optimized=False)


def load_per_column(ref: Ref, rows: int = ROWS) -> jax.Array:
    """[n] from shared memory, repeated for each row."""
    return lax.broadcast_in_dim(plgpu.load(ref, layout=TILE.reduce(0)), (rows, ref.shape[0]), [1])


def strips(tile: jax.Array) -> list[jax.Array]:
    return [tile[:, first : first + STRIP] for first in range(0, tile.shape[1], STRIP)]


def strip_sums(tile: jax.Array) -> jax.Array:
    """[rows, 8] partial sums of each row. They stay within threads, so only their last sum crosses lanes."""
    return functools.reduce(jnp.add, strips(tile))


def zeros(rows: int, columns: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((rows, columns), jnp.float32), TILE)


def load_centre(ref: Ref, rows: int = ROWS) -> jax.Array:
    """[dim] from global memory, repeated for each row in float32."""
    centre = plgpu.load(ref, layout=TILE.reduce(0), optimized=False).astype(jnp.float32)
    return lax.broadcast_in_dim(centre, (rows, ref.shape[0]), [1])


def any_in_warp(x: jax.Array) -> jax.Array:
    """Of bool [64]: whether it holds for any of this warp's 16 rows."""

    def emit(_: Any, x: Any) -> Any:
        own = arith.ori(
            *(vector.extract(row, dynamic_position=[], static_position=[0]) for row in x.registers.flat)
        )
        vote = jax_internals.inline_ptx(
            "vote.sync.any.pred $0, $1, -1;", own, result_types=own.type, convergent=True
        )
        return type(x).splat(vote, (), is_signed=False)

    result = plgpu.ShapeDtypeStruct((), jnp.bool, layout=plgpu.Layout.WG_SPLAT(()))
    return plgpu.inline_mgpu(arg_types=(TILE.reduce(1),), return_type=result)(emit)(x)


def hide(
    tile: jax.Array, band: Band, corner: tuple[Index, Index], fill: float, *, before: bool, after: bool
) -> jax.Array:
    """Fills what lies outside the band, in a tile that starts at `corner`.

    `before` and `after` say at which ends a row can have hidden columns that matter. One must be set.
    """
    row, column = (
        corner[axis] + plgpu.broadcasted_iota(jnp.int32, (len(tile), STRIP), axis, layout=TILE)
        for axis in (0, 1)
    )
    present = row < band.rows
    start = jnp.where(present, row + band.lowest, MAX_POSITION) - column
    stop = jnp.where(present, jnp.minimum(row + (band.highest + 1), band.columns), 0) - column
    # Strip by strip, each test is against a constant. Indices for the whole tile would spill registers.
    hidden = []
    for first, strip in zip(range(0, tile.shape[1], STRIP), strips(tile), strict=True):
        if before:
            strip = jnp.where(start <= first, strip, jnp.float32(fill))
        if after:
            strip = jnp.where(stop > first, strip, jnp.float32(fill))
        hidden.append(strip)
    return jnp.concatenate(hidden, axis=1)


def hide_by_bits(tile: jax.Array, words: Ref, fill: float) -> jax.Array:
    """Fills where a bit is 0. `words` is uint32 [columns / 32, rows]."""
    column = plgpu.broadcasted_iota(jnp.uint32, (len(tile), STRIP), 1, layout=TILE)
    hidden = []
    for first, strip in zip(range(0, tile.shape[1], STRIP), strips(tile), strict=True):
        if first % WORD == 0:
            bits = along_rows(load_per_row(words.at[first // WORD]), STRIP) >> column
        hidden.append(jnp.where(bits & np.uint32(1 << first % WORD) != 0, strip, jnp.float32(fill)))
    return jnp.concatenate(hidden, axis=1)


def tanh(x: jax.Array) -> jax.Array:
    """To float32's precision. The hardware's has 11 bits, and a soft cap multiplies its error."""
    square = x * x
    series = square * _TANH_SERIES[0] + _TANH_SERIES[1]
    for term in _TANH_SERIES[2:]:
        series = series * square + term
    root = lax.rsqrt(jnp.exp2(jnp.abs(x) * (2 * LOG2E)) + 1)  # a division would call a subroutine
    far = 1 - (2 * root) * root
    return jnp.where(square < 0.25, x + x * square * series, jnp.where(x < 0, -far, far))
