"""The matrix-vector kernel against float64, and its machine code. The token step's tests cover the rest."""

import dataclasses
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.hardware import current_hardware
from pallas_kernels.common.activations import Point
from pallas_kernels.common.contract import Hardware
from pallas_kernels.matmul.matvec import layers, tiles
from pallas_kernels.matmul.matvec.layers import Heads, Setting
from pallas_kernels.matmul.matvec.product import Rows, Weights
from tests.kernels import absent_gpu
from tests.kernels.quantized_twins import random_matrix

H100 = Hardware("gpu", "H100", (9, 0), multiprocessors=132)
EPS = 0.5  # large enough to show


def normal(seed, *shape, dtype=jnp.bfloat16):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


@pytest.fixture
def setting(hopper):
    """Enough multiprocessors to split a tile, and a ring so short that it wraps."""
    with mock.patch.multiple(tiles, SHARED_BYTES=28 * 1024, STAGE_BYTES=8 * 1024):
        yield Setting(dataclasses.replace(current_hardware(), multiprocessors=6), EPS)


def test_a_split_product_joins_the_stream_and_the_next_one_divides_its_norm(setting):
    x, matrix, bias = normal(0, 3, 576), normal(1, 128, 576), normal(2, 128)
    stream, gain, head = normal(3, 8, 128, dtype=np.float32), normal(4, 128), normal(5, 72, 128)
    cut = tiles.choose_tiles(3, matrix.shape, tiles.UNIT, setting.hardware, matrix)
    assert (cut.split, cut.stages, cut.steps) == (3, 2, 3)

    total, normed = layers.add_to_stream(Rows(x), Weights(matrix, bias), stream, gain, setting)
    expected = wide(stream[:3]) + wide(x) @ wide(matrix).T + wide(bias)
    np.testing.assert_allclose(total[:3], expected, atol=2e-4)
    np.testing.assert_allclose(wide(normed.values[:3]), expected * wide(gain), rtol=2**-8, atol=1e-3)

    rms = np.sqrt(np.square(expected).mean(1, keepdims=True) + EPS)
    logits = layers.logits(normed, head, setting)
    np.testing.assert_allclose(logits[:3, :72], wide(normed.values[:3]) / rms @ wide(head).T, atol=1e-4)


def exhaustive(*case):
    return pytest.param(*case, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("kind", "columns", "group", "zeros", "dtype"),
    [
        ("int4", 576, 128, True, jnp.float16),
        ("fp8", 256, None, False, jnp.bfloat16),
        exhaustive("int4", 3072, 128, False, jnp.bfloat16),
        exhaustive("int4", 384, 32, True, jnp.bfloat16),
        exhaustive("fp4", 320, 32, False, jnp.bfloat16),
        exhaustive("fp4", 256, 32, False, jnp.float16),
        exhaustive("fp8", 1536, 128, False, jnp.float16),
        exhaustive("int8", 576, None, False, jnp.float16),
        exhaustive("int8", 1024, 256, False, jnp.bfloat16),
    ],
)
def test_quantised_weights_are_not_rounded(setting, kind, columns, group, zeros, dtype):
    x, matrix = normal(0, 3, columns, dtype=dtype), random_matrix(kind, (128, columns), group, zeros=zeros)
    matrix = dataclasses.replace(matrix, scales=matrix.scales * np.float32(1e-4))  # too small for float16
    wanted = wide(x) @ wide(matrix.dequantize(jnp.float32)).T
    np.testing.assert_allclose(layers.logits(Rows(x), matrix, setting)[:3], wanted, atol=1e-9)


def test_a_row_of_nan_reaches_no_other(setting):
    x, matrix = normal(0, 9, 64, dtype=np.float16), normal(1, 64, 64, dtype=np.float16)
    x[4] = np.nan
    np.testing.assert_allclose(
        layers.logits(Rows(x), matrix, setting)[:9], wide(x) @ wide(matrix).T, atol=1e-4
    )


@pytest.mark.parametrize("rows", [1, 9, tiles.MAX_ROWS])
@pytest.mark.parametrize("outputs", [64, 128])
@pytest.mark.parametrize("shape", [(128, 64), (576, 1536), (2048, 8192), (3072, 2048), (128256, 4096)])
def test_tiles_cover_the_weight_and_overlap_their_loads(rows, outputs, shape):
    cut = tiles.choose_tiles(rows, shape, outputs, H100, jax.ShapeDtypeStruct(shape, jnp.bfloat16))
    assert cut.split * cut.steps * cut.chunk == shape[1]
    assert 0 <= cut.count * outputs - shape[0] < outputs
    assert cut.stages >= min(cut.steps, 2)


def compile_kernels():
    activations = list(layers.ACTIVATIONS.values())
    layers.ACTIVATIONS["all"] = lambda x: Point(sum(activation(x).value for activation in activations), x)

    def every_epilogue(x, matrix, vector, table, counts, cache):
        setting, weights = Setting(H100, EPS), Weights(matrix, vector)
        _, normed = layers.add_to_stream(Rows(x), weights, x, vector, setting)
        heads = Heads(counts, (table, table), (vector[:128], vector[:128]))
        return (
            layers.project_heads(normed, weights, heads, cache, cache + 1, setting),
            layers.activate(normed, weights, "all", True, setting),
        )

    shapes = [(16, 2048), (2048, 2048), (2048,), (16, 64), (16,), (16, 64, 4, 128)]
    dtypes = [jnp.bfloat16] * 3 + [jnp.float32, jnp.int32, jnp.bfloat16]
    absent_gpu.compile_program(every_epilogue, *map(jax.ShapeDtypeStruct, shapes, dtypes))
    return absent_gpu.take_ptxas_report()


@pytest.mark.slow
def test_every_epilogue_compiles_without_spills():
    with absent_gpu.process_for("H100") as run:
        report = run(compile_kernels)
    assert re.findall(r"(\d+) bytes spill stores", report) == ["0"] * 3
    assert "serialized" not in report
