"""Which products the `turing` kernel takes, and how it tiles them. This imports no kernel language."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.common.contract import Hardware
from pallas_kernels.matmul.quantized import BLOCK, Quantized

TALLEST = 64  # rows of a tile
# Of one matrix. An estimate: widening it for cuBLAS moves 4 more bytes a weight, which takes about as long
# as the kernel's slower products lose on this many rows, both on a T4 and on an H100.
MOST_ROWS = 256
FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)


class Plan(NamedTuple):
    rows: int  # of a program's tile
    outputs: int  # likewise
    inputs: int  # of one step
    steps: int  # of a program
    splits: int  # programs that share a tile's inputs


def refusal(
    rows: int, dtype: DTypeLike, weights: Quantized, out: DTypeLike, hardware: Hardware
) -> str | None:
    *experts, outputs, inputs = weights.shape
    if hardware.capability is None or hardware.capability < (7, 5):
        return "it needs an NVIDIA GPU of compute capability 7.5 or more"
    if dtype not in (jnp.float16, jnp.bfloat16) or (hardware.capability < (8, 0) and dtype != jnp.float16):
        return f"it takes float16, and bfloat16 from capability 8.0, not {dtype}"
    if out not in FLOATS or weights.scales.dtype not in FLOATS:
        return "it takes scales, and gives results, of float32, bfloat16 or float16"
    if not (inputs and outputs) or inputs % 64 or outputs % 8:
        return f"it takes inputs that 64 divides and outputs that 8 does, not {inputs} and {outputs}"
    if weights.group < inputs and weights.group % BLOCK:
        return f"it takes groups that {BLOCK} divides, not {weights.group}"
    if not 0 < rows <= MOST_ROWS * math.prod(experts):
        return f"it takes 1 to {MOST_ROWS} rows a matrix, not {rows}"
    if max(rows * inputs, rows * outputs, *(x.size for x in jax.tree.leaves(weights))) >= 2**31:
        return "it takes fewer than 2**31 elements an array"
    return None


def tile_rows(rows: int) -> int:
    return min(max(1 << (rows - 1).bit_length(), 8), TALLEST)


def plan(rows: int, tiles: int, weights: Quantized, hardware: Hardware) -> Plan:
    """For `tiles` tiles of `rows` rows."""
    *_, all_outputs, all_inputs = weights.shape
    in_a_byte = 1 if weights.codes_an_element == 1 else 2
    # ptxas works on a step's groups side by side, and each has sums of its own. Small ones need small tiles.
    size = 2 if weights.group >= all_inputs or weights.group % 128 == 0 else 1
    if rows > 16:  # two tiles of weights share each read of x
        outputs, inputs, resident = 64 * size, 128, 2
    elif hardware.capability == (7, 5):  # its shared memory must hold several programs
        outputs, inputs, resident = 64, 128 * in_a_byte, 3
    else:
        outputs, inputs, resident = 64, 256 * (min(in_a_byte, size) if rows == 8 else 1), 4
    programs, all_steps = tiles * -(-all_outputs // outputs), -(-all_inputs // inputs)
    steps = -(-all_steps // max(resident * hardware.multiprocessors // programs, 1))
    return Plan(rows, outputs, inputs, steps, -(-all_steps // steps))
