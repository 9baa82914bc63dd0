"""All of the family's inline PTX: the sm75 instructions that Pallas does not spell, or spells for sm80.

These work on one thread's MLIR values, inside `plgpu.inline_mgpu`. A word is 32 bits of any meaning.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.typing import DTypeLike

from pallas_kernels.common.jax_internals import inline_ptx
from pallas_kernels.matmul.quantized import widening

type Value = Any


def word_type() -> Any:
    return ir.IntegerType.get_signless(32)


def mma(sums: Sequence[Value], left: Sequence[Value], right: Value, element: Any) -> list[Value]:
    """A warp's [16, 8] float32 `sums` plus [16, 8] times [8, 8]. Turing has no deeper product."""
    code = f"mma.sync.aligned.m16n8k8.row.col.f32.{element}.{element}.f32 "
    code += f"{_operands(0, 4)}, {_operands(4, 2)}, {_operands(6, 1)}, {_operands(7, 4)};"
    return _results(code, [ir.F32Type.get()] * 4, *left, right, *sums)


def load_matrices(address: Value, count: int, *, transposed: bool) -> list[Value]:
    """1, 2 or 4 matrices of 8 x 8 from shared memory. Each lane gives the address of one row."""
    code = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' if transposed else ''}.shared.b16"
    return _results(f"{code} {_operands(0, count)}, [${count}];", [word_type()] * count, address)


def load_global(address: Value, count: int, wanted: Value, *, in_order: bool = False) -> list[Value]:
    """1, 2 or 4 words, or zeros if not wanted. ptxas moves a load that is `in_order` less freely."""
    clear = "".join(f"mov.b32 ${i}, 0; " for i in range(count))
    order = ".relaxed.cta" if in_order else ""
    load = f"@${count + 1} ld{order}.global{_vector(count)} {_operands(0, count)}, [${count}];"
    return _results(clear + load, [word_type()] * count, address, wanted)


def store(space: str, address: Value, words: Sequence[Value], wanted: Value) -> None:
    code = f"st.{space}{_vector(len(words))} [$0], {_operands(1, len(words))};"
    inline_ptx(code, address, *words, predicate=wanted)


def widen_fp8(codes: Value, dtype: DTypeLike) -> list[Value]:
    """A word of four codes as two pairs of 16-bit floats."""
    return [inline_ptx(fp8_pair_code(half, dtype), codes, result_types=word_type()) for half in (0, 1)]


def fp8_pair_code(half: int, dtype: DTypeLike) -> str:
    """From a half of $1 to $0. A NaN's bits widen to 480, so it takes two more steps to keep it.

    There is a factor with which 480 overflows and 448 does not, and 0 times that product is NaN or 0.
    """
    name = "bf16x2" if dtype == jnp.bfloat16 else "f16x2"
    finite = widening.pair_code("fp8", dtype, half)
    factor = int(np.array(140 * 2.0 ** (jnp.finfo(dtype).maxexp - 16), dtype).view(np.uint16)) * 0x10001
    return (
        f"{{ .reg .b32 x, zero; {finite}"
        f" mov.b32 x, {factor:#x}; mov.b32 zero, 0;"
        f" fma.rn.{name} x, $0, x, zero; fma.rn.{name} $0, x, zero, $0; }}"
    )


def barrier() -> None:
    """Waits for all threads of the program, and orders their accesses to shared memory."""
    inline_ptx("bar.sync 0;", has_side_effects=True, convergent=True)


def _results(code: str, types: Sequence[Any], *operands: Value) -> list[Value]:
    return list(inline_ptx(code, *operands, result_types=types, has_side_effects=True, convergent=True))


def _operands(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _vector(count: int) -> str:
    return ".b32" if count == 1 else f".v{count}.b32"
