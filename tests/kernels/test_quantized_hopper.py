"""Hopper's kernel for quantised matrices and many rows, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.ops import activate, gated_product, grouped_product, quantized_product
from pallas_kernels.common.contract import FP8, Hardware
from pallas_kernels.matmul.quantized import Quantized, hopper_plan
from tests.kernels.conftest import ON_GPU
from tests.kernels.quantized_twins import random_matrix
from tests.kernels.test_quantized import assert_each_group, assert_product, exact, exhaustive, normal, routed

H100 = Hardware("gpu", "H100", (9, 0), 132)


def on_the_card(*case):
    return pytest.param(*case, marks=pytest.mark.gpu)


def uses_kernel(function, *arrays):
    return "hopper_quantized" in str(jax.make_jaxpr(function)(*arrays))


def multiplied(weights, dtype):
    """Scales of groups go into the weights, which are then rounded once."""
    if weights.scales.shape[-2] == 1 and weights.zeros is None:
        return exact(weights)
    return exact(weights).astype(np.float32).astype(jnp.dtype(dtype)).astype(np.float64)


def run(x, weights, out, tiling, monkeypatch):
    """`tiling` is the consumers, the rows of a tile and the splits, or None for the usual choice."""

    def plan(rows, weights, hardware, *, in_fp8=False):
        return hopper_plan.tiled(rows, weights, hardware, in_fp8, *tiling)

    if tiling:
        monkeypatch.setattr(hopper_plan, "plan", plan)
    product = jax.jit(functools.partial(quantized_product, out_dtype=out))
    assert uses_kernel(product, x, weights)
    found = product(x, weights)
    assert found.dtype == out
    for _ in range(10 * ON_GPU):
        assert jnp.array_equal(product(x, weights), found)
    return found


@pytest.mark.parametrize(
    ("kind", "rows", "shape", "group", "zeros", "scales", "dtype", "out", "tiling"),
    [
        ("int4", 70, (144, 576), 128, True, "bfloat16", "bfloat16", "bfloat16", (3, 48, 2)),
        exhaustive("int8", 300, (144, 160), None, False, "float32", "float16", "float16", (4, 32, 1)),
        exhaustive("int8", 200, (16, 1312), 256, False, "float32", "bfloat16", "bfloat16", (2, 208, 1)),
        exhaustive("fp4", 33, (272, 800), 32, False, "bfloat16", "bfloat16", "float32", None),
        exhaustive("int4", 40, (48, 288), None, True, "float16", "float16", "float16", None),
        exhaustive("int4", 40, (48, 128), None, False, "bfloat16", "bfloat16", "bfloat16", None),
        exhaustive("int4", 40, (208, 768), None, True, "float16", "float16", "float16", (3, 48, 1)),
        exhaustive("int4", 40, (208, 768), 256, True, "float32", "float16", "float16", (3, 128, 1)),
        exhaustive("int4", 65, (80, 1280), 64, False, "float16", "bfloat16", "float32", (2, 80, 3)),
        exhaustive("fp8", 100, (144, 384), 128, False, "float32", "float16", "float16", None),
        exhaustive("fp8", 64, (32, 256), None, False, "float32", "bfloat16", "bfloat16", None),
        on_the_card("int4", 2500, (4112, 2048), 128, True, "float16", "bfloat16", "bfloat16", None),
        on_the_card("int4", 64, (1024, 14336), 128, True, "float16", "float16", "float16", None),
        on_the_card("int8", 256, (49152, 576), None, False, "float32", "bfloat16", "float32", None),
        on_the_card("fp4", 777, (5760, 2880), 32, False, "bfloat16", "bfloat16", "bfloat16", None),
    ],
    ids=str,
)
def test_widened_codes(hopper, monkeypatch, kind, rows, shape, group, zeros, scales, dtype, out, tiling):
    weights, x = (
        random_matrix(kind, shape, group, zeros=zeros, scales=scales),
        normal((rows, shape[1]), dtype),
    )
    assert_product(run(x, weights, out, tiling, monkeypatch), x, multiplied(weights, dtype))


@pytest.mark.parametrize(
    ("rows", "shape", "dtype", "out", "tiling"),
    [
        (66, (80, 288), "bfloat16", "bfloat16", (2, 160, 1)),
        exhaustive(70, (144, 1184), "float16", "float32", (3, 48, 2)),
        exhaustive(65, (16, 128), "float16", "float16", None),
        on_the_card(2500, (4112, 2080), "bfloat16", "bfloat16", None),
        on_the_card(2048, (6144, 4096), "bfloat16", "bfloat16", (3, 128, 1)),
        on_the_card(128, (1024, 14336), "float16", "float16", None),
    ],
    ids=str,
)
def test_fp8_by_fp8(hopper, monkeypatch, rows, shape, dtype, out, tiling):
    """Each row of x is exact in fp8, with a scale of its own. The tensor cores add a step in 14 bits."""
    codes = np.asarray(normal((rows, shape[1]), "float32") * 64).astype(FP8).astype(np.float32)
    codes[np.arange(rows), np.arange(rows) * 37 % shape[1]] = -448
    x = jnp.asarray((codes * 2.0 ** (np.arange(rows) % 7 - 5)[:, None]).astype(jnp.dtype(dtype)))
    weights = random_matrix("fp8", shape)
    assert_product(run(x, weights, out, tiling, monkeypatch), x, exact(weights), terms=2.0**-9)


@pytest.mark.exhaustive
def test_rounded_rows_do_not_touch_each_other(hopper):
    weights, x = random_matrix("fp8", (32, 256)), normal((66, 256), "float16")
    found = np.asarray(quantized_product(x, weights), np.float64)
    wanted = np.asarray(x, np.float64) @ exact(weights).T
    assert 0.01 < np.linalg.norm(found - wanted) / np.linalg.norm(wanted) < 0.04
    spoilt = quantized_product(x.at[0].set(0).at[1, 3].set(jnp.nan).at[2, 3].set(jnp.inf), weights)
    spoilt = np.asarray(spoilt, np.float64)
    assert not spoilt[0].any()
    assert not np.isfinite(spoilt[1:3]).any()
    np.testing.assert_array_equal(spoilt[3:], found[3:])


@pytest.mark.parametrize(
    ("rows", "inner", "dtype", "activation"),
    [
        (66, 896, "bfloat16", "silu"),
        exhaustive(65, 128, "float16", "gelu_tanh"),
        on_the_card(300, 14336, "bfloat16", "silu"),
        on_the_card(129, 11008, "float16", "gelu"),
    ],
)
def test_a_gate_in_the_rounding_pass_changes_nothing(hopper, monkeypatch, rows, inner, dtype, activation):
    monkeypatch.setattr("jaxattn.ops.dispatch.LEAST_ROWS", 1)
    weights, x = random_matrix("fp8", (16, inner)), normal((rows, 2 * inner), dtype)
    fused = lambda x: gated_product(x, weights, activation, None)  # noqa: E731
    apart = lambda x: quantized_product(activate(x, None, activation, gated=True), weights)  # noqa: E731
    assert "activation_forward" not in str(jax.make_jaxpr(fused)(x))
    np.testing.assert_array_equal(fused(x), apart(x))


@pytest.mark.exhaustive
def test_a_differentiated_gate_is_not_rounded(hopper):
    weights, x = random_matrix("fp8", (16, 128)), normal((132, 256), "bfloat16")
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("rows",))

    def with_gradient(product):
        sharded = jax.shard_map(
            product, mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows")
        )
        out, pull = jax.vjp(jax.jit(lambda x: sharded(x, weights)), x)
        return np.concatenate([out, *pull(out)], axis=1)

    np.testing.assert_array_equal(
        with_gradient(lambda x, weights: gated_product(x, weights, "silu", None)),
        with_gradient(lambda x, weights: quantized_product(activate(x, None, "silu", gated=True), weights)),
    )


@pytest.mark.exhaustive
def test_scales_below_float16s_range_keep_their_bits(hopper):
    codes = np.full((16, 256), 416, FP8)
    weights = Quantized(codes, np.full((2, 16), 2.345e-7, np.float32), None, "fp8", 128)
    x = jnp.full((33, 256), 100, jnp.float16)
    assert_product(quantized_product(x, weights), x, exact(weights), terms=2.0**-11)


@pytest.mark.exhaustive
def test_a_differentiated_input_is_not_rounded_in_shard_map(hopper):
    weights, x = random_matrix("fp8", (16, 128)), normal((132, 128), "bfloat16")
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("rows",))
    specs = {"in_specs": (jax.P("rows"), jax.P()), "out_specs": jax.P("rows")}
    product = jax.shard_map(quantized_product, mesh=mesh, **specs)
    assert uses_kernel(product, x, weights)
    out, pull = jax.vjp(jax.jit(lambda x: product(x, weights)), x)
    assert_product(out, x, exact(weights))
    assert_product(pull(out)[0], out, exact(weights).T, terms=2.0**-8)


@pytest.mark.parametrize(
    ("kind", "shape", "group", "tokens"),
    [
        exhaustive("int4", (3, 80, 288), 32, 60),
        exhaustive("int8", (4, 16, 128), None, 150),
        on_the_card("fp4", (8, 1440, 2880), 32, 900),
    ],
    ids=str,
)
def test_experts(hopper, kind, shape, group, tokens):
    weights, groups = random_matrix(kind, shape, group, zeros=kind == "int4"), routed(shape[0], tokens, 2)
    weights.scales[1] = np.nan
    x = normal((tokens, shape[2]), "bfloat16")
    product = jax.jit(functools.partial(grouped_product, transposed=True, tokens="in"))
    assert uses_kernel(product, x, weights, groups)
    assert_each_group(
        product(x, weights, groups), x[groups.tokens], multiplied(weights, x.dtype), groups.sizes
    )


def test_what_it_refuses():
    def reason(rows=64, shape=(16, 512), group=None, dtype="bfloat16", hardware=H100):
        weights = random_matrix("int8", shape, group)
        return hopper_plan.refusal(rows, jnp.dtype(dtype), weights, jnp.dtype("float32"), hardware)

    assert reason() is reason(group=32) is reason(group=256) is None
    assert "capability 9.x" in reason(hardware=Hardware("gpu", "B200", (10, 0)))
    assert "not float32" in reason(dtype="float32")
    assert "not 512 and 24" in reason(shape=(24, 512))
    assert "not 96" in reason(group=96)
    assert "at least" in reason(rows=hopper_plan.LEAST_ROWS - 1)
    assert "at most" in reason(rows=hopper_plan.MOST_ROWS + 1, group=128)
    assert reason(rows=hopper_plan.MOST_ROWS + 1) is None
