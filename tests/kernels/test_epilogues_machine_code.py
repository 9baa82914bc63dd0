"""The products with epilogues compile for an H100, and keep two tiles in registers."""

import re

import jax
import pytest

from jaxattn import ops
from tests.kernels import absent_gpu

pytestmark = pytest.mark.slow
Shape = jax.ShapeDtypeStruct


def compiled(function, *shapes):
    return absent_gpu.compile_program(function, *shapes).as_text(), absent_gpu.take_ptxas_report()


def mlp(width, dtype, activation, gated, biased):
    def both(*operands):
        out, pull = jax.vjp(lambda *x: ops.fused_mlp(*x, activation, gated=gated), *operands)
        return pull(out)

    outputs = 4 * width * (1 + gated)
    x, up, down = (Shape(x, dtype) for x in ((8192, width), (outputs, width), (width, 4 * width)))
    return compiled(both, x, up, Shape((outputs,), "float32") if biased else None, down)


def head(dtype):
    shapes = Shape((2048, 768), dtype), Shape((50257, 768), "float32"), Shape((2048,), "int32")
    return compiled(jax.value_and_grad(ops.cross_entropy, (0, 1)), *shapes)


@pytest.fixture(scope="module")
def h100():
    with absent_gpu.process_for("H100") as run:
        yield run


def check(report, *names):
    assert sorted(set(re.findall(r"entry function 'product_and_(\w+)_mosaic", report))) == list(names)
    assert set(re.findall(r"(\d+) bytes spill stores", report)) == {"0"}
    assert "serialized" not in report


@pytest.mark.parametrize(
    "case",
    [
        (768, "bfloat16", "gelu_tanh", False, True),
        *(
            pytest.param(case, marks=pytest.mark.exhaustive)
            for case in (
                (2048, "bfloat16", "silu", True, False),
                (1600, "float16", "gelu_tanh", False, True),
                (1024, "float16", "gelu_tanh", True, False),
                (1024, "bfloat16", "quick_gelu", False, True),
                (768, "bfloat16", "relu_squared", False, False),
            )
        ),
    ],
    ids=str,
)
def test_mlp(h100, case):
    check(h100(mlp, *case)[1], "activation", "activation_backward")


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_head_writes_its_one_array_in_place(h100, dtype):
    text, report = h100(head, dtype)
    check(report, "cross_entropy")
    assert not re.search(r"\[2048,50432\]\S* (copy|broadcast)\(", text)


def with_64_bit_types(function, *arguments):
    with jax.enable_x64():
        return function(*arguments)


@pytest.mark.exhaustive
def test_they_compile_with_64_bit_types_enabled(h100):
    check(h100(with_64_bit_types, head, "float16")[1], "cross_entropy")
    report = h100(with_64_bit_types, mlp, 768, "bfloat16", "silu", True, False)[1]
    check(report, "activation", "activation_backward")
