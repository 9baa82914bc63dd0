"""An fp8 MLP compiles to cuBLASLt's products and our casts, and to no other pass over a whole matrix."""

import functools
import re

import jax
import pytest

from jaxattn.ops.fp8 import fp8_mlp
from tests.kernels import absent_gpu
from tests.kernels.test_fused import exhaustive, with_gradients


def report(activation, gated, biased):
    rows, width, inner = 4096, 1024, 2048
    x, up, down = (
        jax.ShapeDtypeStruct(shape, "bfloat16")
        for shape in ((rows, width), ((1 + gated) * inner, width), (width, inner))
    )
    bias = jax.ShapeDtypeStruct(up.shape[:1], "float32") if biased else None
    step = functools.partial(with_gradients, functools.partial(fp8_mlp, activation=activation, gated=gated))
    program = absent_gpu.compile_program(step, (x, up, bias, down), x)
    return program.as_text().partition("\nENTRY")[2], absent_gpu.take_ptxas_report()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "activation", "gated", "biased"),
    [
        ("H100", "silu", True, False),
        exhaustive("H100", "gelu_tanh", False, True),
        exhaustive("L4", "gelu", True, True),
        exhaustive("B200", "relu_squared", False, False),
        exhaustive("RTX5090", "tanh", False, True),
    ],
)
def test_the_products_take_their_scales_and_nothing_is_copied(gpu, activation, gated, biased):
    with absent_gpu.process_for(gpu) as run:
        text, ptxas = run(report, activation, gated, biased)
    algorithms = re.findall(r'"__cublas\$lt\$matmul\$f8".*"ALG_DOT_ANY_F8_ANY_F8_(\w+)"', text)
    assert sorted(algorithms) == ["F32"] * 2 + ["F32_FAST_ACCUM"] * 4
    assert not re.search(r"= .*\[\d{4},\d+\]\S* (fusion|copy|transpose)\(", text)
    assert set(re.findall(r"entry function '(\w+)_mosaic", ptxas)) == {"fp8_cast", "fp8_recast"}
    assert set(re.findall(r"(\d+) bytes spill stores", ptxas)) == {"0"}
