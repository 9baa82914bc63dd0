"""Tile sizes, the split-K factor and the pipeline depth of a matrix-vector product."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from pallas_kernels.common.contract import Hardware
from pallas_kernels.matmul.quantized import Quantized

UNIT = 64  # weight rows of one wgmma, and 16-bit columns of one swizzled line
ROW_TILE = 8  # wgmma and TMA take the input's rows in eights
MAX_ROWS = 32
MAX_SPLIT = 4
MAX_STAGES = 12
MAX_PIECES = 4  # in a step; each has an accumulator
SHARED_BYTES = 112 * 1024  # half a multiprocessor's: one program loads while another starts or ends
STAGE_BYTES = 32 * 1024  # of weights
PREFETCH_BYTES = 4 * 2**20  # about what the memory delivers between two kernels


type Matrix = jax.Array | Quantized


@dataclasses.dataclass(frozen=True)
class Tiles:
    count: int
    outputs: int  # weight rows a tile
    rows: int  # of the input, padded
    split: int  # split-K: programs that share a tile, each with its own columns
    chunk: int  # columns a step
    steps: int
    stages: int


def refusal(rows: int, weight: Matrix, dtype: jnp.dtype, hardware: Hardware) -> str | None:
    if hardware.capability is None or hardware.capability[0] != 9:
        return "it needs an NVIDIA GPU of compute capability 9.x"
    if dtype not in (jnp.bfloat16, jnp.float16) or getattr(weight, "dtype", dtype) != dtype:
        return "it takes an input of bfloat16 or float16, and weights of that dtype or quantised"
    if isinstance(weight, Quantized) and (weight.shape[-2] % UNIT or piece_columns(weight) < UNIT // 2):
        return f"it takes {UNIT}m quantised rows, in groups of {UNIT // 2}n"
    if rows > MAX_ROWS:
        return f"it takes up to {MAX_ROWS} rows, not {rows}"
    if weight.shape[-2] % ROW_TILE or weight.shape[-1] % UNIT or math.prod(weight.shape[-2:]) >= 2**31:
        return f"it takes weights of [{ROW_TILE}m, {UNIT}n] under 2**31 elements, not {list(weight.shape)}"
    return None


def padded(rows: int) -> int:
    return rows + -rows % ROW_TILE


def piece_columns(matrix: Quantized) -> int:
    """The most that are summed before a scale is applied."""
    return math.gcd(matrix.group if matrix.group < matrix.shape[-1] else 0, 2 * UNIT)


def choose_tiles(
    rows: int, shape: tuple[int, ...], outputs: int, hardware: Hardware, matrix: Matrix
) -> Tiles:
    """Tiles of `outputs` rows of a weight. Where they are too few to fill the card, columns are split too.

    `shape` is that of `matrix`, or of several experts' side by side. A step stays within one.
    """
    count, units, rows = math.ceil(shape[0] / outputs), shape[1] // UNIT, padded(rows)
    bits, programs, most = 16, hardware.multiprocessors, STAGE_BYTES // (2 * outputs)
    if isinstance(matrix, Quantized):  # one program widens codes while another waits for its products
        bits, programs = 8 * matrix.codes.dtype.itemsize // matrix.codes_an_element, 2 * programs
        most = min(most * 8 // bits, MAX_PIECES * piece_columns(matrix))
    split = _largest_divisor(units, min(programs // count, MAX_SPLIT))
    chunk = UNIT * _largest_divisor(math.gcd(units // split, matrix.shape[-1] // UNIT), most // UNIT)
    steps = shape[1] // (split * chunk)
    room = SHARED_BYTES - rows * outputs * (4 * split + 2)  # less the sums, and an epilogue's copy of them
    stages = max(room // ((bits * outputs + 16 * rows) * chunk // 8), 2)
    return Tiles(count, outputs, rows, split, chunk, steps, min(stages, steps, MAX_STAGES))


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, max(limit, 1) + 1) if number % divisor == 0)
