"""The grouped products compile to machine code that fits each card and does not spill."""

import functools
import re

import jax
import pytest

from jaxattn.ops import Groups, grouped_product
from pallas_kernels.common.contract import Hardware
from tests.kernels import absent_gpu

pytestmark = pytest.mark.slow


def with_gradients(family, tokens, x, weights, groups):
    options = {"transposed": tokens is not None, "tokens": tokens, "implementation": family}
    out, pull = jax.vjp(lambda *operands: grouped_product(*operands, groups, **options), x, weights)
    return out, pull(out)


def shapes(tokens, rows, dtype):
    groups = Groups(*(jax.ShapeDtypeStruct(shape, "int32") for shape in ((8,), (rows,), (rows // 2, 2))))
    arrays = (rows // (1 + (tokens == "in")), 768), (8, 768, 768)
    return *(jax.ShapeDtypeStruct(shape, dtype) for shape in arrays), groups


def hopper_report(tokens, rows):
    absent_gpu.compile_program(
        functools.partial(with_gradients, "hopper", tokens), *shapes(tokens, rows, "bfloat16")
    )
    return absent_gpu.take_ptxas_report()


@pytest.mark.parametrize(
    ("tokens", "rows"),
    [("in", 32), *(pytest.param(x, 4096, marks=pytest.mark.exhaustive) for x in ("in", None))],
)
def test_hopper(tokens, rows):
    with absent_gpu.process_for("H100") as run:
        report = run(hopper_report, tokens, rows)
    assert re.findall(r"(\d+) bytes spill stores", report) == ["0"] * 3
    assert "serialized" not in report


@pytest.mark.parametrize(
    ("gpu", "dtype", "rows"),
    [
        ("A10", "bfloat16", 4096),
        *(
            pytest.param(gpu, dtype, rows, marks=pytest.mark.exhaustive)
            for gpu in ("A100", "L4", "B200", "RTX5090")
            for dtype, rows in (("float16", 4096), ("bfloat16", 16), ("float32", 4096))
        ),
    ],
)
def test_triton(gpu, dtype, rows):
    pytest.importorskip("triton", reason="needs triton, which is for Linux only")
    from tests.kernels.triton_compiler import compile_kernel, launches

    major, minor, cores, shared_memory, _ = absent_gpu.GPUS[gpu]
    hardware, function = (
        Hardware("gpu", gpu, (major, minor), cores),
        functools.partial(with_gradients, "triton", "in"),
    )
    found = launches(hardware, function, *shapes("in", rows, dtype))
    assert len(found) == 3
    for code in map(compile_kernel, found):
        assert code.shared_memory <= shared_memory
        assert code.spilled_bytes == 0
