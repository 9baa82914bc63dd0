"""Quantised products with the four matrices of the Llama-8B shape, beside XLA's in bfloat16.

Run `python -m benchmarks.quantized`. Times are those of all of a call's kernels, with weights not in L2.
"""

import concurrent.futures
import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tyro

from benchmarks import report, timing
from jaxattn.hardware import current_hardware
from jaxattn.ops import quantized_product
from pallas_kernels.matmul.quantized import E2M1, Kind, Quantized, unpack

MATRICES = {"qkv": (6144, 4096), "out": (4096, 4096), "up": (28672, 4096), "down": (4096, 14336)}
GROUPS = {"int4": 128, "fp4": 32}  # 8 bits have a scale for each channel
ROTATED_BYTES = 2**28  # several times any L2
CALLS = 40
CHECKED = slice(None, None, 37)  # outputs
# By a part of a kernel's name, the first that ran: what multiplied, and its bound. A kernel rounds its result
# and perhaps the weights, and the fp8 cores take a rounded x.
PATHS = {
    "round_row": ("hopper in fp8", 0.04),
    "hopper_quantized": ("hopper", 2**-8),
    "turing_quantized": ("turing", 2**-8),
}


@dataclasses.dataclass(frozen=True)
class Options:
    kinds: tuple[Kind, ...] = ("int4", "fp8")
    rows: tuple[int, ...] = (1, 16, 64, 256, 2048)


class Matrix(NamedTuple):
    copies: list[Any]
    size: int  # bytes
    checked: np.ndarray  # those rows, in float32


def random_matrix(kind: Kind | None, shape: tuple[int, int]) -> Matrix:
    """None is bfloat16."""
    rng, (outputs, inputs) = np.random.default_rng(0), shape

    def bits(columns: int, dtype: Any) -> np.ndarray:
        count = outputs * columns * np.dtype(dtype).itemsize // 8
        return rng.bit_generator.random_raw(count).view(dtype).reshape(outputs, columns)

    weights: Any
    if kind is None:
        weights = (bits(inputs, np.uint16) & 0x81FF | 0x3C00).view(jnp.bfloat16)
        checked = weights[CHECKED].astype(np.float32)
    else:
        if kind in GROUPS:
            codes = bits(inputs // 4, np.uint16)
            values = unpack(codes[CHECKED]) - 8.0 if kind == "int4" else E2M1[unpack(codes[CHECKED])]
        else:  # no fp8 code is a NaN
            codes = (bits(inputs, np.uint8) & 0xFE).view(np.int8 if kind == "int8" else jnp.float8_e4m3fn)
            values = codes[CHECKED].astype(np.float32)
        group = GROUPS.get(kind, inputs)
        scales = rng.uniform(0.005, 0.01, (inputs // group, outputs)).astype(jnp.bfloat16)
        weights = Quantized(codes, scales, None, kind, group)
        checked = values * np.repeat(scales.T[CHECKED].astype(np.float32), group, axis=1)
    size, first = sum(a.nbytes for a in jax.tree.leaves(weights)), jax.device_put(weights)
    copies = [jax.device_put(first, may_alias=False) for _ in range(math.ceil(ROTATED_BYTES / size))]
    return Matrix(copies, size, checked.astype(np.float32))


def product(x: jax.Array, weights: Any) -> jax.Array:
    return quantized_product(x, weights) if isinstance(weights, Quantized) else x @ weights.T


def measure(program: Any, x: jax.Array, matrix: Matrix) -> tuple[float, str, str]:
    """A call's seconds, what multiplied, and the relative error."""
    found = np.asarray(program(x, matrix.copies[-1]))[:, CHECKED].astype(np.float32)
    wanted = np.asarray(x).astype(np.float32) @ matrix.checked.T
    error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
    events = timing.jax_trace(
        lambda: [program(x, matrix.copies[call % len(matrix.copies)]) for call in range(CALLS)]
    )
    names = {event.name for event in events}
    by_xla = ("xla in fp8", 0.04) if "matmul$f8" in program.as_text() else ("xla", 2**-7)
    ran, bound = next((path for part, path in PATHS.items() if any(part in name for name in names)), by_xla)
    verdict = "" if error < bound else " WRONG"
    return math.fsum(event.seconds for event in events) / CALLS, ran, f"{error:.1e}{verdict}"


def main(options: Options) -> None:
    kinds: list[Kind | None] = [None, *options.kinds]
    cases = list(itertools.product(MATRICES, options.rows, kinds))
    rng, widths = np.random.default_rng(1), {inputs for _, inputs in MATRICES.values()}
    inputs = {
        (rows, width): jax.device_put(rng.standard_normal((rows, width), np.float32).astype(jnp.bfloat16))
        for rows in options.rows
        for width in widths
    }
    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        made = {(name, k): pool.submit(random_matrix, k, MATRICES[name]) for name in MATRICES for k in kinds}
        operands = [(inputs[rows, MATRICES[name][1]], made[name, k].result()) for name, rows, k in cases]
        programs = [pool.submit(jax.jit(product).lower(x, m.copies[0]).compile) for x, m in operands]
    lines, plain = [], dict[tuple[str, int], float]()
    for (name, rows, kind), program, (x, matrix) in zip(cases, programs, operands, strict=True):
        seconds, ran, error = measure(program.result(), x, matrix)
        speed = plain.setdefault((name, rows), seconds) / seconds
        figures = f"{seconds * 1e6:.1f}", f"{matrix.size / seconds / 1e9:.0f}", f"{speed:.2f}"
        lines.append([name, str(rows), kind or "bfloat16", ran, *figures, error])
    header = ["Matrix", "Rows", "Weights", "Ran on", "us", "GB/s of weights", "Over bfloat16", "Error"]
    print(report.table(f"{current_hardware().name}; jax {jax.__version__}.", header, lines), flush=True)
    if any("WRONG" in line[-1] for line in lines):
        raise SystemExit("A result is wrong.")


if __name__ == "__main__":
    main(tyro.cli(Options))
