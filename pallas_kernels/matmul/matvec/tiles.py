"""Tile sizes, the split-K factor and the pipeline depth of a matrix-vector product."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from pallas_kernels.common.contract import Hardware

UNIT = 64  # weight rows of one wgmma, and 16-bit columns of one swizzled line
ROW_TILE = 8  # wgmma and TMA take the input's rows in eights
MAX_ROWS = 32
MAX_SPLIT = 4
SHARED_BYTES = 112 * 1024  # half a multiprocessor's: one program loads while another starts or ends
STAGE_BYTES = 32 * 1024  # of weights
PREFETCH_BYTES = 4 * 2**20  # about what the memory delivers between two kernels


@dataclasses.dataclass(frozen=True)
class Tiles:
    count: int
    outputs: int  # weight rows a tile
    rows: int  # of the input, padded
    split: int  # split-K: programs that share a tile, each with its own columns
    chunk: int  # columns a step
    steps: int
    stages: int


def refusal(rows: int, weight: jax.Array, hardware: Hardware) -> str | None:
    if hardware.capability is None or hardware.capability[0] != 9:
        return "it needs an NVIDIA GPU of compute capability 9.x"
    if weight.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it takes bfloat16 and float16 weights, not {weight.dtype}"
    if rows > MAX_ROWS:
        return f"it takes up to {MAX_ROWS} rows, not {rows}"
    if weight.shape[-2] % ROW_TILE or weight.shape[-1] % UNIT or math.prod(weight.shape[-2:]) >= 2**31:
        return f"it takes weights of [{ROW_TILE}m, {UNIT}n] under 2**31 elements, not {list(weight.shape)}"
    return None


def padded(rows: int) -> int:
    return rows + -rows % ROW_TILE


def choose_tiles(rows: int, shape: tuple[int, ...], outputs: int, hardware: Hardware, run: int) -> Tiles:
    """Tiles of `outputs` rows of a weight. Where they are too few to fill the card, columns are split too.

    A step stays within a `run` of columns.
    """
    count, units, rows = math.ceil(shape[0] / outputs), shape[1] // UNIT, padded(rows)
    split = _largest_divisor(units, min(hardware.multiprocessors // count, MAX_SPLIT))
    chunk = UNIT * _largest_divisor(
        math.gcd(units // split, run // UNIT), STAGE_BYTES // (2 * outputs * UNIT)
    )
    steps = shape[1] // (split * chunk)
    room = SHARED_BYTES - rows * outputs * (4 * split + 2)  # less the sums, and an epilogue's copy of them
    stages = max(room // (2 * (outputs + rows) * chunk), 2)
    return Tiles(count, outputs, rows, split, chunk, steps, min(stages, steps))


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, max(limit, 1) + 1) if number % divisor == 0)
