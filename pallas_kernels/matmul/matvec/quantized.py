"""A step of the product with quantised weights. Codes are widened in registers, and scales go on the sums."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.masking import Index, divide
from pallas_kernels.matmul.matvec.tiles import UNIT, piece_columns
from pallas_kernels.matmul.quantized import Quantized, widening
from pallas_kernels.mosaic.fragments import STRIP, TILE, along_rows, load_per_row, zeros
from pallas_kernels.mosaic.refs import Ref


class Factors(NamedTuple):
    """Of a piece of columns, for 64 weight rows. As they are stored, so that nothing waits for their load."""

    scale: jax.Array
    zero: jax.Array | None


def line_bytes(matrix: Quantized, chunk: int) -> int:
    """Of the swizzle of a stage's codes."""
    return math.gcd(chunk // matrix.codes_an_element * matrix.codes.dtype.itemsize, 128)


def load_factors(
    matrix: Quantized, expert: Any, rows: list[Index], first: Index, chunk: int
) -> list[list[Factors]]:
    """For each piece of the columns from `first`, and each 64 of the weight rows. `expert` is () or one."""

    def load(ref: Ref, column: Index, row: Index) -> Any:
        group = divide(column, matrix.group) if ref is not None and ref.shape[-2] > 1 else 0
        return None if ref is None else load_per_row(ref.at[*expert, group, pl.ds(row, UNIT)])

    return [
        [Factors(*(load(ref, first + offset, row) for ref in (matrix.scales, matrix.zeros))) for row in rows]
        for offset in range(0, chunk, math.gcd(piece_columns(matrix), chunk))
    ]


def add_step(
    totals: list[jax.Array], matrix: Quantized, codes: Ref, x: Ref, factors: list[list[Factors]]
) -> list[jax.Array]:
    """`totals` are the float32 sums of each 64 weight rows. `codes` and `x` are a stage's."""
    rows, chunk = x.shape
    piece, line = chunk // len(factors), line_bytes(matrix, chunk) // codes.dtype.itemsize

    def strips(block: int) -> Any:
        for first in range(0, codes.shape[1], line):
            source = codes.at[pl.ds(block * UNIT, UNIT), pl.ds(first, line)]
            tile = plgpu.load(source, layout=TILE, optimized=codes.dtype.itemsize == 2)
            yield from widening.widen(tile, matrix.kind, x.dtype)

    def weights(wide: list[jax.Array], zero: jax.Array | None, first: int) -> jax.Array:
        if offset := widening.offset(matrix.kind, x.dtype):
            point = zeros(UNIT, STRIP) + 8 if zero is None else along_rows(zero.astype(jnp.float32), STRIP)
            wide = [strip - (point + offset).astype(x.dtype) for strip in wide]
        # wgmma takes whole lines of x, so a narrower piece is filled up with zeros.
        before, after = (
            [zeros(UNIT, STRIP).astype(x.dtype)] * (n % UNIT // STRIP) for n in (first, -first - piece)
        )
        return jnp.concatenate([*before, *wide, *after], axis=1)

    def of_block(block: int, *sums: Ref) -> jax.Array:
        source, total = strips(block), totals[block]
        for first, own, accumulator in zip(range(0, chunk, piece), factors, sums, strict=True):
            left = weights([next(source) for _ in range(piece // STRIP)], own[block].zero, first)
            plgpu.wgmma(accumulator, left, x.at[:, pl.ds(first - first % UNIT, left.shape[1])].T)
        for own, accumulator in zip(factors, sums, strict=True):
            total += accumulator[...] * along_rows(own[block].scale.astype(jnp.float32), rows)
        return total

    types = [plgpu.ACC((UNIT, rows), jnp.float32)] * len(factors)
    return [pl.run_scoped(lambda *sums, i=i: of_block(i, *sums), *types) for i in range(len(totals))]
