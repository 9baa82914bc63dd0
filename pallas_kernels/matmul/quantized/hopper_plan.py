"""Which products the `hopper` kernel takes, and how it tiles them. This imports no kernel language."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.common.contract import Hardware
from pallas_kernels.matmul.quantized import BLOCK, Quantized
from pallas_kernels.matmul.quantized.turing_plan import FLOATS

LEAST_ROWS = 33  # or half as many for each expert. With fewer, `turing` is as fast.
# Of a matrix of 8 bits whose groups' scales go through float32, and twice that in 4 bits. With more, widening
# it once for cuBLAS is faster.
MOST_ROWS = 1536
TALLEST = {2: 256, 3: 128, 4: 64}  # rows of a tile, by the consumers that share the registers
LINE = 128  # bytes of each row, in a slab of codes or of x
OWN = 64  # outputs of a consumer
SHARED_BYTES, STAGING_BYTES = 226 * 1024, 16 * 1024  # of a program; of a consumer


class Plan(NamedTuple):
    consumers: int
    rows: int  # of a tile
    slab_rows: int  # of x
    steps: int  # of a program, on one tile
    splits: int  # programs that share a tile's inputs
    programs: int
    code_stages: int
    x_stages: int

    @property
    def outputs(self) -> int:
        return self.consumers * OWN


def refusal(
    rows: int, dtype: DTypeLike, weights: Quantized, out: DTypeLike, hardware: Hardware
) -> str | None:
    (*experts, outputs, inputs), group, step = weights.shape, weights.group, step_inputs(weights)
    if hardware.capability is None or hardware.capability[0] != 9:
        return "it needs an NVIDIA GPU of compute capability 9.x"
    if dtype not in (jnp.float16, jnp.bfloat16):
        return f"it takes float16 and bfloat16, not {dtype}"
    if out not in FLOATS or weights.scales.dtype not in FLOATS:
        return "it takes scales, and gives results, of float32, bfloat16 or float16"
    if inputs < 128 or not outputs or inputs % BLOCK or outputs % 16:
        return f"it takes 128 or more inputs in 32s, and outputs in 16s, not {inputs} and {outputs}"
    if group < inputs and (group % BLOCK or (group % step and step % group)):
        return f"it takes groups of 32, 64, 128 or a multiple of {step}, not {group}"
    if rows < (least := LEAST_ROWS // 2 * experts[0] if experts else LEAST_ROWS):
        return f"it takes at least {least} rows, not {rows}"
    most = MOST_ROWS * step // LINE * math.prod(experts)
    if has_groups(weights) and weights.scales.dtype != dtype and rows > most:
        return f"with these scales it takes at most {most} rows, not {rows}"
    if max(rows * inputs, rows * outputs, *(x.size for x in jax.tree.leaves(weights))) >= 2**31:
        return "it takes fewer than 2**31 elements an array"
    return None


def has_groups(weights: Quantized) -> bool:
    """Whether scales come with each step. Otherwise they multiply the sums."""
    return bool(weights.scales.shape[-2] > 1 or weights.zeros is not None)


def step_inputs(weights: Quantized) -> int:
    return LINE if weights.codes_an_element == 1 else 2 * LINE


def step_lines(weights: Quantized) -> int:
    """Of scales and of zeros. TMA writes only at multiples of 128 bytes, and a line of zeros may have 192."""
    return max(-(-step_inputs(weights) // weights.group), 1 if weights.zeros is None else 2)


def plan(rows: int, weights: Quantized, hardware: Hardware, *, in_fp8: bool = False) -> Plan:
    """The one whose estimated time is least."""
    plans = (
        tiled(rows, weights, hardware, in_fp8, consumers, height, splits)
        for splits in range(1, 9)
        for consumers in ((2, 3) if in_fp8 else TALLEST)
        for height in range(32, TALLEST[consumers] + 1, 16)
    )
    return min(plans, key=functools.partial(_microseconds, rows, weights, in_fp8))


def tiled(
    rows: int, weights: Quantized, hardware: Hardware, in_fp8: bool, consumers: int, height: int, splits: int
) -> Plan:
    inputs, outputs = step_inputs(weights), consumers * OWN
    all_steps = -(-weights.shape[-1] // inputs)
    steps = -(-all_steps // splits)
    splits = -(-all_steps // steps)
    tiles = _tiles(rows, weights, height, outputs) * splits
    # In fp8, a product's sums and the totals both need registers.
    slab_rows = height // 2 if in_fp8 and height > 128 else height
    slabs = height // slab_rows if in_fp8 else inputs // (LINE // 2)  # of x, in a step
    vectors = 5 * step_lines(weights) * has_groups(weights)  # bytes of scales and zeros, at most
    room, codes = SHARED_BYTES - consumers * STAGING_BYTES * (splits == 1), outputs * (LINE + vectors)
    stages = min(max(room // (codes + slabs * slab_rows * LINE), 2), 8)
    x_stages = min((room - stages * codes) // (slab_rows * LINE), stages * slabs)
    programs = min(hardware.multiprocessors, tiles)
    if len(weights.shape) == 2:  # equal waves, since the few programs of a short one cannot keep memory busy
        programs = -(-tiles // -(-tiles // programs))
    return Plan(consumers, height, slab_rows, steps, splits, programs, stages, x_stages)


def _tiles(rows: int, weights: Quantized, height: int, width: int) -> int:
    """An expert's last tile is half empty, on average."""
    *experts, outputs, _ = weights.shape
    count = math.prod(experts)
    return max(-(-rows // height) + count // 2, count) * -(-outputs // width)


def _microseconds(rows: int, weights: Quantized, in_fp8: bool, plan: Plan) -> float:
    """Fitted on an H100."""
    if in_fp8:
        step = max(0.07 + 0.0029 * plan.rows, 0.2) if plan.consumers == 2 else 0.23 + 0.0023 * plan.rows
    else:
        widening = 0.65 + 0.0018 * plan.rows if weights.codes_an_element == 1 else 0.45 + 0.0025 * plan.rows
        step = max(widening * (0.25 + 0.375 * plan.consumers), 0.0025 * plan.consumers * plan.rows)
        step *= step_inputs(weights) / LINE
    waves = -(-_tiles(rows, weights, plan.rows, plan.outputs) * plan.splits // plan.programs)
    products = waves * (plan.steps * step + plan.rows * (0.004 if plan.splits == 1 else 0.015))
    reading = weights.codes.size * weights.codes.dtype.itemsize / 3e6
    adding = 4 + plan.splits * rows * weights.shape[-2] * 4 / 4e6 if plan.splits > 1 else 0
    return (products**4 + reading**4) ** 0.25 + adding
