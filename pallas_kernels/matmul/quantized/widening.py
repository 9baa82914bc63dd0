"""Inside a kernel: codes become 16-bit floats, exactly, by bit operations that every card has.

A code's bits are put into a float's mantissa and exponent, and one multiply-add takes away what that adds.
The interpreter cannot run it; tests/kernels/quantized_twins.py has the plain form.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jax.typing import DTypeLike

from pallas_kernels.common import jax_internals
from pallas_kernels.matmul.quantized import Kind
from pallas_kernels.mosaic.fragments import STRIP, TILE, strips


def offset(kind: Kind, dtype: DTypeLike) -> float:
    """What `widen` leaves added. It goes with the zero point, in one subtraction."""
    return 2.0 ** jnp.finfo(dtype).nmant if kind == "int4" else 0.0


def pair_code(kind: Kind, dtype: DTypeLike, part: int = 0) -> str:
    """PTX from $1 to a pair of floats in $0. `part` is a half of four bytes, or a nibble of two elements."""
    info, name = jnp.finfo(dtype), "bf16x2" if dtype == jnp.bfloat16 else "f16x2"

    def twice(bits: int) -> str:
        return hex(bits * 0x10001)

    def number(value: float) -> str:
        return twice(int(np.array(value, dtype).view(np.uint16)))

    def multiply_add(x: str, factor: float, addend: str) -> str:
        return f"mov.b32 b, {number(factor)}; mov.b32 c, {addend}; fma.rn.{name} $0, {x}, b, c;"

    def rebias(exponent_bits: int) -> str:
        """`a` has a small float's sign, exponent and mantissa. Its subnormals become the wide float's."""
        return multiply_add("a", 2.0 ** (info.maxexp - 2 ** (exponent_bits - 1)), number(-0.0))

    one = number(2.0**info.nmant)  # its last bit counts 1
    spread = f"prmt.b32 a, $1, 0, {0xB3A2 if part else 0x9180:#x};"  # each byte, and above it its sign
    shift = info.nmant - 1 - 4 * part
    code = {
        "int4": f"shr.b32 a, $1, {4 * part}; lop3.b32 $0, a, {twice(15)}, {one}, 0xEA;",
        "fp4": f"shl.b32 b, $1, {12 - 4 * part}; and.b32 b, b, {twice(0x8000)};"
        + f"{'shl' if shift >= 0 else 'shr'}.b32 a, $1, {abs(shift)};"
        + f"lop3.b32 a, a, {twice(7 << info.nmant - 1)}, b, 0xEA;"
        + rebias(2),
        "fp8": spread
        + f"shl.b32 a, a, {info.nmant - 3}; and.b32 a, a, {twice(0x8000 | 127 << info.nmant - 3)};"
        + rebias(4),
        # The low seven bits, less the sign's 128.
        "int8": spread
        + f"lop3.b32 d, a, {twice(127)}, {one}, 0xEA;"
        + f"lop3.b32 a, a, {twice(128)}, {one}, 0xEA;"
        + multiply_add("a", -1, "d"),
    }[kind]
    return f"{{ .reg .b32 a, b, c, d; {code} }}"


def widen(codes: jax.Array, kind: Kind, dtype: DTypeLike) -> list[jax.Array]:
    """The strips of 8 columns that a tile of codes holds, each with `offset` added."""
    nibbles = range(4 if codes.dtype.itemsize == 2 else 1)

    def emit(_: Any, strip: Any) -> list[Any]:
        word = ir.IntegerType.get_signless(32)
        pair = ir.VectorType.get((2,), jax_internals.dtype_to_ir_type(jnp.dtype(dtype)))
        bits = ir.VectorType.get((1,), ir.IntegerType.get_signless(16 * codes.dtype.itemsize))
        results = [np.empty_like(strip.registers) for _ in nibbles]
        for place, register in np.ndenumerate(strip.registers):
            source = vector.extract(vector.bitcast(bits, register), [], [0])
            source = source if source.type == word else arith.extui(word, source)
            for nibble, registers in enumerate(results):
                wide = jax_internals.inline_ptx(pair_code(kind, dtype, nibble), source, result_types=word)
                registers[place] = vector.bitcast(pair, vector.broadcast(ir.VectorType.get((1,), word), wide))
        return [jax_internals.from_registers(x, strip.layout) for x in results]

    result = plgpu.ShapeDtypeStruct((len(codes), STRIP), jnp.dtype(dtype), layout=TILE)
    of_strip = plgpu.inline_mgpu(arg_types=(TILE,), return_type=[result] * len(nibbles))(emit)
    return [wide for strip in strips(codes) for wide in of_strip(strip)]
