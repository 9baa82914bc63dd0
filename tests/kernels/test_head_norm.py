"""The pass over query and key heads against float64. Without a GPU the kernels are interpreted."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.ops.head_norm import norm_and_rotate
from tests.kernels import absent_gpu
from tests.kernels.reference import draw
from tests.kernels.test_fused import assert_close, exhaustive, in_float64, kernels, on_gpu, run  # noqa: F401

EPS = 1e-2  # large enough to show


@pytest.mark.parametrize(
    ("batch", "length", "heads", "kv_heads", "dim", "table_rows", "dtype"),
    [
        (2, 16, 2, 2, 64, 1, "bfloat16"),
        exhaustive(2, 32, 3, 1, 128, 2, "float16"),
        exhaustive(1, 16, 8, 4, 128, 1, "bfloat16"),
        on_gpu(8, 1024, 12, 12, 64, 1, "bfloat16"),
        on_gpu(2, 2000, 16, 8, 128, 2, "float16"),
        on_gpu(3, 496, 3, 1, 64, 1, "bfloat16"),
    ],
)
def test_values_and_gradients(kernels, batch, length, heads, kv_heads, dim, table_rows, dtype):  # noqa: F811
    qkv, d_out = (draw((batch, length, (heads + 2 * kv_heads) * dim), dtype, seed) for seed in (0, 1))
    angles = 3 * np.asarray(draw((table_rows, length, 1, dim // 2), "float32", 2))
    tables, operands = (np.cos(angles), np.sin(angles)), (qkv, draw((2, dim), "float32", 3))

    def exact(qkv, gains):
        x, value = jnp.split(qkv.reshape(batch, length, -1, dim), [heads + kv_heads], axis=2)
        x *= gains[np.repeat([0, 1], [heads, kv_heads])][None, None] / jnp.sqrt(
            (x**2).mean(3, keepdims=True) + EPS
        )
        turns = np.float64(tables[0]) + 1j * np.float64(tables[1])
        turned = jax.lax.complex(*jnp.split(x, 2, axis=3)) * turns
        return jnp.concatenate([jnp.concatenate([turned.real, turned.imag], 3), value], 2).reshape(qkv.shape)

    ours = functools.partial(norm_and_rotate, tables=tables, heads=heads, kv_heads=kv_heads, eps=EPS)
    assert_close(run(ours, operands, d_out, kernels=kernels), in_float64(exact, operands, d_out))


def report(dim):
    def both(qkv, gains, table):
        prepare = functools.partial(norm_and_rotate, tables=(table, -table), heads=8, kv_heads=4, eps=EPS)
        out, pull = jax.vjp(prepare, qkv, gains)
        return pull(out)

    shapes = ((2, 512, 16 * dim), "float16"), ((2, dim), "float32"), ((1, 512, 1, dim // 2), "float32")
    absent_gpu.compile_program(both, *(jax.ShapeDtypeStruct(*x) for x in shapes))
    return absent_gpu.take_ptxas_report()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("gpu", "dim"), [("T4", 128), ("A100", 64), ("H100", 64), ("B200", 128)])
def test_the_kernels_compile_without_spills(gpu, dim):
    with absent_gpu.process_for(gpu) as run_for:
        ptxas = run_for(report, dim)
    assert set(re.findall(r"entry function '(\w+)_mosaic", ptxas)) == {
        "head_norm_forward",
        "head_norm_backward",
    }
    assert set(re.findall(r"(\d+) bytes spill stores", ptxas)) == {"0"}
