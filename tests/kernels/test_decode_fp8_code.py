"""What no interpreter sees of the kernels for fp8 pages: their inline PTX, and their machine code."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import paged_attention
from pallas_kernels.common.contract import FP8, Hardware
from pallas_kernels.hopper import decode, decode_fp8
from pallas_kernels.turing import ptx
from tests.kernels import absent_gpu, test_widening

Shape = jax.ShapeDtypeStruct


def run_warpgroup(code, memory, *operands):
    """Runs PTX in the threads of a block's second warpgroup. Gives the addresses of each access."""

    def words(x):
        return np.ascontiguousarray(x).view(np.uint32).ravel()

    instructions = {
        "mov.u32": lambda a: a,
        "and.b32": np.bitwise_and,
        "xor.b32": np.bitwise_xor,
        "shr.u32": np.right_shift,
        "mad.lo.s32": lambda a, b, c: a * b + c,
        "cvt.rn.f16x2.e4m3x2": lambda a: words(a.view(FP8).astype(np.float16)),
        "cvt.f32.f16": lambda a: words(a.view(np.float16).astype(np.float32)),
        "prmt.b32": lambda a, b, order: {0x7632: a >> 16 | b & 0xFFFF0000}[order],
    }
    values = {"%tid.x": np.arange(128, 256, dtype=np.uint32)} | {f"${i}": x for i, x in enumerate(operands)}
    accesses = []
    for name, rest in re.findall(r"(?<![.\w])(\w+\.\S+) ([^;]+);", code):
        vector = re.search(r"\{(.*)\}", rest) and re.search(r"\{(.*)\}", rest)[1].split(", ")
        if address := re.search(r"\[(\w+) \+ (\d+)\]", rest):
            assert name.endswith(f".shared.v{len(vector)}.b32")
            at = (values[address[1]] + int(address[2]))[:, None] // 4 + np.arange(len(vector))
            accesses.append(at)
            if name.startswith("ld"):
                values.update(zip(vector, words(memory)[at].T, strict=True))
            else:
                words(memory)[at] = np.stack([values[x] for x in vector], 1)
        elif vector:
            assert name == "mov.b32"
            halves = np.ascontiguousarray(values[rest.split()[-1]]).view(np.uint16).reshape(-1, 2).T.copy()
            values.update(zip(vector, halves, strict=True))
        else:
            target, *sources = rest.split(", ")
            values[target] = instructions[name](*(values[x] if x in values else int(x, 0) for x in sources))
    return accesses


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("panels", decode.FP8_RING)
def test_hopper_widens_into_swizzled_panels_without_bank_conflicts(panels, dtype):
    rows = decode.FP8_RING[panels][0]
    codes = np.random.default_rng(0).integers(256, size=(rows, panels, 8, 8), dtype=np.uint8)
    memory = np.concatenate([np.zeros(1024, np.uint8), codes.ravel(), np.zeros(2 * codes.size, np.uint8)])
    code = decode_fp8.widening_code(panels, rows, dtype)
    accesses = run_warpgroup(code, memory, 1024, 1024 + codes.size)
    at = np.arange(2 * codes.size)  # the swizzle of 128 bytes adds bits 7 to 9 of an address to bits 4 to 6
    found = memory[1024 + codes.size :][at ^ (at >> 3 & 0x70)].view(dtype).astype(np.float32)
    np.testing.assert_array_equal(found, codes.view(FP8).astype(np.float32).swapaxes(0, 1).ravel())
    assert (np.sort(np.concatenate([x.reshape(-1, 32) % 32 for x in accesses])) == np.arange(32)).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("half", [0, 1])
def test_turing_widens_every_code_and_keeps_a_nan(half, dtype):
    codes = np.random.default_rng(0).integers(256, size=(4096, 2, 2), dtype=np.uint8)
    with np.errstate(over="ignore", invalid="ignore"):
        found = test_widening.run(ptx.fp8_pair_code(half, dtype), codes.ravel().view(np.uint32), dtype)
    np.testing.assert_array_equal(found, codes[:, half].ravel().view(FP8).astype(np.float32))


def call(family, dim, dtype, page=16, requests=100, **options):
    """Single tokens and chunks."""
    query, pages = Shape((512, 32, dim), dtype), Shape((5000, page, 8, dim), FP8)
    table, rows = Shape((requests, 64), jnp.int32), Shape((requests,), jnp.int32)
    attend = functools.partial(paged_attention, **options, implementation=family)
    return attend, query, pages, pages, table, rows, rows


def report(arguments, options):
    text = absent_gpu.compile_program(*call(*arguments, **options)).as_text()
    return re.findall(r"\[5000,\S* (?:copy|fusion|convert)\(", text), absent_gpu.take_ptxas_report()


OPTIONS = {"logits_soft_cap": 30.0, "local_window_size": 999, "sinks": np.zeros(32, np.float32)}
HOPPER = [
    (("hopper", 128, "float16", 64), OPTIONS),
    (("hopper", 128, "bfloat16", 16, 16), OPTIONS),
    (("hopper", 64, "bfloat16"), {}),
    (("hopper", 192, "bfloat16"), {}),
    (("hopper", 256, "bfloat16", 48), OPTIONS),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "cases"),
    [
        ("H100", [(("hopper", 128, "bfloat16"), {})]),
        *(
            pytest.param(*x, marks=pytest.mark.exhaustive)
            for x in [
                ("H100", [*HOPPER, (("xla", 128, "bfloat16"), {})]),
                (
                    "T4",
                    [(("turing", dim, "float16"), {}) for dim in (8, 72, 128)]
                    + [(("xla", 64, "float16"), {})],
                ),
                ("A100", [(("turing", 128, "bfloat16"), OPTIONS)]),
            ]
        ),
    ],
)
def test_no_page_is_copied_and_nothing_spills(gpu, cases):
    with absent_gpu.process_for(gpu) as run:
        for arguments, options in cases:
            copies, ptxas = run(report, arguments, options)
            assert not copies, arguments
            spills = set(re.findall(r"(\d+) bytes spill stores", ptxas))
            assert spills == (set() if arguments[0] == "xla" else {"0"}), arguments
            assert "Performance Loss" not in ptxas, arguments


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("gpu", ["L4", "H100", "B200", "RTX5090"])
@pytest.mark.parametrize(
    ("dim", "dtype"), [(72, "float16"), (128, "bfloat16"), (256, "bfloat16"), (128, "float32")]
)
def test_tritons_kernels_fit(gpu, dim, dtype, monkeypatch):
    pytest.importorskip("triton", reason="needs triton, which is for Linux only")
    from tests.kernels import triton_compiler

    monkeypatch.setitem(triton_compiler.POINTERS, "float8_e4m3fn", "fp8e4nv")
    major, minor, multiprocessors, shared_memory, _ = absent_gpu.GPUS[gpu]
    hardware = Hardware("gpu", gpu, (major, minor), multiprocessors)
    launched = triton_compiler.launches(hardware, *call("triton", dim, dtype))
    assert len(launched) == 2
    for code in map(triton_compiler.compile_kernel, launched):
        assert code.shared_memory <= shared_memory
        assert code.spilled_bytes <= (0 if dtype == "bfloat16" else 64)  # the rarer shapes spill a few words
        assert not re.search(r"mma\S*e4m3", code.instructions), "the query would be rounded to fp8"
