"""The fused passes compile for every card from the T4 up, and keep their rows in registers."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from jaxattn import ops
from tests.kernels import absent_gpu

Shape = jax.ShapeDtypeStruct
KERNELS = ["activation_backward", "activation_forward", "cross_entropy", "norm_backward", "norm_forward"]


@mock.patch("jaxattn.ops.mlp.LEAST_TILES", 2**31)  # or an H100 would have no pass over the logits
def report(width, dtype, activation):
    def loss(stream, update, vector, head, targets):
        weights = vector, vector
        total, x = ops.add_and_norm(stream, update, vector, *weights, centred=True, eps=1e-5, dtype=dtype)
        x = ops.activate(x, vector, activation, gated=False)
        return ops.cross_entropy(x, head, targets) + total.sum(dtype=jnp.float32)

    stream = Shape((2048, width), "float32" if dtype == "float16" else dtype)
    shapes = stream, stream.update(dtype=dtype), Shape((width,), "float32"), Shape((50257, width), "float32")
    program = absent_gpu.compile_program(jax.grad(loss, (0, 1, 2, 3)), *shapes, Shape((2048,), "int32"))
    return program.as_text(), absent_gpu.take_ptxas_report()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "width", "dtype", "activation"),
    [
        ("T4", 768, "float16", "gelu_tanh"),
        pytest.param("A100", 1600, "bfloat16", "gelu", marks=pytest.mark.exhaustive),
        pytest.param("A10", 131, "float16", "relu", marks=pytest.mark.exhaustive),
        pytest.param("L4", 512, "bfloat16", "quick_gelu", marks=pytest.mark.exhaustive),
        ("H100", 2048, "bfloat16", "silu"),
        pytest.param("B200", 4096, "bfloat16", "relu_squared", marks=pytest.mark.exhaustive),
        pytest.param("RTX5090", 384, "float16", "tanh", marks=pytest.mark.exhaustive),
    ],
)
def test_the_passes_compile_without_spills_or_float32_logits(gpu, width, dtype, activation):
    with absent_gpu.process_for(gpu) as run:
        text, ptxas = run(report, width, dtype, activation)
    assert sorted(set(re.findall(r"entry function '(\w+)_mosaic", ptxas))) == KERNELS
    assert set(re.findall(r"(\d+) bytes spill stores", ptxas)) == {"0"}
    assert not re.search(r"f32\[2048,50\d\d\d\]", text.partition("\nENTRY")[2])
