"""The quantised products compile for each card without spills, or go to cuBLASLt. No GPU is needed."""

import functools
import re

import jax
import pytest

from jaxattn.ops import Groups, grouped_product, quantized_product
from pallas_kernels.matmul.quantized.hopper_plan import MOST_ROWS
from tests.kernels import absent_gpu
from tests.kernels.quantized_twins import random_matrix

Shape = jax.ShapeDtypeStruct
exhaustive = pytest.mark.exhaustive
FORMATS = [("int4", 128), ("int4", 32), ("fp4", 32), ("fp8", None), ("fp8", 128), ("int8", 96)]


def matrix(kind, group, shape):
    weights = random_matrix(kind, shape, group, zeros=kind == "int4", scales="bfloat16")
    return jax.tree.map(lambda a: Shape(a.shape, a.dtype), weights)


def spills(kind, group, rows, dtype, experts=None):
    """The sides are uneven, and a program takes several steps. `hopper` refuses such outputs."""
    x = Shape((rows, 2880), dtype)
    if experts is None:
        absent_gpu.compile_program(quantized_product, x, matrix(kind, group, (8200, 2880)))
    else:
        product, groups = (
            functools.partial(grouped_product, transposed=True),
            Groups(Shape((experts,), "int32")),
        )
        absent_gpu.compile_program(product, x, matrix(kind, group, (experts, 2880, 2880)), groups)
    report = absent_gpu.take_ptxas_report()
    assert "turing_quantized" in report
    return set(re.findall(r"(\d+) bytes spill stores", report))


def hopper_spills(kind, group, rows, shape, dtype):
    """With scales in bfloat16, so float16 takes them through float32."""

    def report_for(rows):
        x = Shape((rows, shape[1]), dtype)
        absent_gpu.compile_program(quantized_product, x, matrix(kind, group, shape))
        return absent_gpu.take_ptxas_report()

    report = report_for(rows)
    if (kind, group, dtype) == ("fp8", 128, "float16") and rows > MOST_ROWS:  # cuBLAS is faster there
        assert "hopper_quantized" not in report
        report = report_for(MOST_ROWS)
    assert "hopper_quantized" in report
    assert "Performance Loss" not in report
    return set(re.findall(r"(\d+) bytes spill stores", report))


def fp8_program(dtype, rows, shape):
    """With XLA's own Triton products allowed, as they are by default. Those always accumulate fast."""
    whole = jax.NamedSharding(jax.sharding.Mesh([jax.config.jax_default_device], ("x",)), jax.P())
    shapes = Shape((rows, shape[1]), dtype), matrix("fp8", None, shape)
    lowered = jax.jit(quantized_product).lower(*jax.tree.map(lambda a: a.update(sharding=whole), shapes))
    return lowered.compile({"xla_gpu_enable_triton_gemm": True}).as_text()


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "dtype"), [("T4", "float16"), ("A100", "bfloat16"), ("H100", "bfloat16")])
def test_decoding_does_not_spill(gpu, dtype):
    with absent_gpu.process_for(gpu) as run:
        assert run(spills, "int4", 128, 1, dtype) == {"0"}
        assert run(spills, "fp4", 32, 4, dtype, 4) == {"0"}


@exhaustive
@pytest.mark.parametrize(("gpu", "dtype"), [("T4", "float16"), ("A100", "bfloat16"), ("H100", "bfloat16")])
def test_no_tile_spills(gpu, dtype):
    with absent_gpu.process_for(gpu) as run:
        found = {
            (*each, rows): run(spills, *each, rows, dtype) for each in FORMATS for rows in (5, 16, 30, 64)
        }
    assert {case: sizes for case, sizes in found.items() if sizes != {"0"}} == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formats", "sizes", "dtype"),
    [
        ([("fp8", None)], [(2048, (4096, 2880))], "bfloat16"),
        *(
            pytest.param(
                [*FORMATS[:-1], ("int8", None)],
                [(2048, (4096, 2880)), (200, (4096, 8192)), (33, (16, 128))],
                dtype,
                marks=exhaustive,
            )
            for dtype in ("bfloat16", "float16")
        ),
    ],
)
def test_hopper_neither_spills_nor_waits_for_each_product(formats, sizes, dtype):
    with absent_gpu.process_for("H100") as run:
        found = {(each, size): run(hopper_spills, *each, *size, dtype) for each in formats for size in sizes}
    assert {case: sizes for case, sizes in found.items() if sizes != {"0"}} == {}


@exhaustive
@pytest.mark.parametrize(("gpu", "dtype"), [("L4", "bfloat16"), ("L4", "float16")])
def test_fp8_goes_to_cublaslt_without_fast_accumulation(gpu, dtype):
    with absent_gpu.process_for(gpu) as run:
        programs = [run(fp8_program, dtype, *sizes) for sizes in ((2048, (4096, 1024)), (65, (16, 16)))]
    for program in programs:
        [call] = [line for line in program.splitlines() if "custom_call_target" in line]
        assert "__cublas$lt$matmul$f8" in call
        assert '"algorithm":"ALG_DOT_ANY_F8_ANY_F8_F32"' in call  # the other one ends in FAST_ACCUM
        assert re.search(r"= \(?(\w+)\[", call)[1] == {"bfloat16": "bf16", "float16": "f32"}[dtype]
