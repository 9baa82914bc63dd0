"""The PTX that widens codes, run instruction by instruction on every code."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.matmul.quantized import E2M1, pack, unpack, widening


def run(code, source, dtype):
    def multiply_add(*words):
        a, b, c = (np.ascontiguousarray(x).view(dtype).astype(np.float64) for x in words)
        return (a * b + c).astype(dtype).view(np.uint32)

    def permute(a, b, order):
        """Each nibble of `order` picks a byte, or with its top bit that byte's sign."""
        picks = [int(order[0]) >> 4 * i & 15 for i in range(4)]
        found = [(a, b)[pick >> 2 & 1] >> 8 * (pick & 3) & 255 for pick in picks]
        return sum(
            (x if pick < 8 else (x >> 7) * 255) << 8 * i
            for i, (x, pick) in enumerate(zip(found, picks, strict=True))
        )

    instructions = {
        "mov": lambda a: a,
        "shl": np.left_shift,
        "shr": np.right_shift,
        "and": np.bitwise_and,
        "lop3": lambda a, b, c, table: {0xEA: a & b | c}[table[0]],
        "prmt": permute,
        "fma": multiply_add,
    }
    values = {"$1": source.astype(np.uint32)}
    for name, operands in re.findall(r"(?<![.\w])(\w+)\.\S+ ([^;]+);", code):
        target, *rest = operands.split(", ")
        inputs = (values[x] if x in values else np.full(len(source), int(x, 0), np.uint32) for x in rest)
        values[target] = instructions[name](*inputs)
    return values["$0"].view(dtype).astype(np.float32)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("kind", ["int8", "fp8", "int4", "fp4"])
def test_every_code_is_exact(kind, dtype):
    every = np.arange(2**16, dtype=np.uint16)
    if kind in ("int8", "fp8"):
        wanted = every.view(np.int8 if kind == "int8" else jnp.float8_e4m3fn).astype(np.float32)
        for half in (0, 1):
            source = np.stack([every, every[::-1]][:: -1 if half else 1], 1).view(np.uint32).ravel()
            found = run(widening.pair_code(kind, dtype, half), source, dtype)
            np.testing.assert_array_equal(found[~np.isnan(wanted)], wanted[~np.isnan(wanted)])
        return
    elements = np.random.default_rng(0).permutation(every)
    for nibble in range(4):
        codes = elements >> 4 * nibble & 15
        wanted = E2M1[codes] if kind == "fp4" else codes + widening.offset(kind, dtype)
        found = run(widening.pair_code(kind, dtype, nibble), elements.view(np.uint32), dtype)
        np.testing.assert_array_equal(found, wanted)


def test_the_layout_of_4_bits():
    codes = np.random.default_rng(0).integers(16, size=(2, 3, 64))
    assert pack(codes)[1, 2, 8 + 3] == codes[1, 2, 32 + 3 :: 8] @ 16 ** np.arange(4)
    np.testing.assert_array_equal(unpack(pack(codes)), codes)
