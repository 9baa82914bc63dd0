"""An fp8 MLP compiles to cuBLASLt's products and our casts, and to no other pass over a whole matrix."""

import functools
import re

import jax
import pytest

from jaxattn.ops import grouped_product
from jaxattn.ops.fp8 import fp8_mlp
from pallas_kernels.common.contract import Hardware
from tests.kernels import absent_gpu
from tests.kernels.test_fused import exhaustive, with_gradients
from tests.kernels.test_grouped_machine_code import shapes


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


@pytest.mark.exhaustive
@pytest.mark.parametrize("gpu", ["L4", "B200", "RTX5090"])
@pytest.mark.parametrize("rows", [16, 4096])
def test_tritons_grouped_product_of_codes_fits_each_card(gpu, rows):
    pytest.importorskip("triton", reason="needs triton, which is for Linux only")
    from tests.kernels.triton_compiler import compile_kernel, launches

    major, minor, cores, shared_memory, _ = absent_gpu.GPUS[gpu]
    x, weights, groups = shapes("in", rows, "float8_e4m3fn")
    groups = groups._replace(scale=jax.ShapeDtypeStruct((1,), "float32"))
    product = functools.partial(grouped_product, transposed=True, tokens="in", implementation="triton")
    hardware = Hardware("gpu", gpu, (major, minor), cores)
    [code] = map(compile_kernel, launches(hardware, product, x.update(dtype="float8_e5m2"), weights, groups))
    assert code.shared_memory <= shared_memory
    assert code.spilled_bytes == 0
