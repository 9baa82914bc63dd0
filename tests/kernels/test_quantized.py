"""Products with quantised matrices, against float64 of the weights that the codes stand for."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.hardware import current_hardware
from jaxattn.ops import Groups, grouped_product, quantized_product
from pallas_kernels.common.contract import Hardware
from pallas_kernels.matmul.quantized import E2M1, Quantized, hopper_plan, turing_plan, unpack
from tests.kernels.conftest import ON_GPU
from tests.kernels.quantized_twins import random_matrix

AMPERE, ADA = (8, 0), (8, 9)
FLOAT32_SUMS = 2.0**-18  # of the sum of the terms' sizes


@pytest.fixture
def turing(turing, monkeypatch):
    """Also on an H100, which has a kernel of its own for many rows."""
    monkeypatch.setattr(hopper_plan, "LEAST_ROWS", 2**31)


def exhaustive(*case):
    return pytest.param(*case, marks=pytest.mark.exhaustive)


def exact(weights):
    def spread(a):
        return np.repeat(np.asarray(a, np.float64).mT, weights.group, -1)[..., : weights.shape[-1]]

    codes = np.asarray(weights.codes)
    codes = unpack(codes) if weights.codes_an_element > 1 else codes
    values = (E2M1[codes] if weights.kind == "fp4" else codes).astype(np.float64)
    if weights.kind == "int4":
        values -= 8 if weights.zeros is None else spread(weights.zeros)
    return values * spread(weights.scales)


def normal(shape, dtype, seed=1):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(jnp.dtype(dtype)))


def assert_product(found, x, matrix, *, terms=FLOAT32_SUMS, roundings=1):
    """`terms` bounds the error of each term, and then the result is rounded."""
    x, info = np.asarray(x, np.float64), jnp.finfo(found.dtype)
    wanted = x @ matrix.mT
    rounding = np.maximum(roundings * float(info.eps) / 2 * abs(wanted), float(info.smallest_subnormal))
    assert found.shape == wanted.shape
    errors = abs(np.asarray(found, np.float64) - wanted) / (terms * (abs(x) @ abs(matrix).mT) + rounding)
    assert errors.max(initial=0) <= 1


def uses_kernel(function, *arrays):
    return "turing_quantized" in str(jax.make_jaxpr(function)(*arrays))


def check_kernel(kind, rows, shape, group, zeros, scales, dtype, out):
    weights, x = (
        random_matrix(kind, shape, group, zeros=zeros, scales=scales),
        normal((rows, shape[1]), dtype),
    )
    product = jax.jit(functools.partial(quantized_product, out_dtype=out))
    assert uses_kernel(product, x, weights)
    found = product(x, weights)
    assert found.dtype == out
    assert_product(found, x, exact(weights))
    if ON_GPU:
        np.testing.assert_array_equal(product(x, weights), found)


@pytest.mark.parametrize(
    ("turing", "kind", "rows", "shape", "group", "zeros", "scales", "dtype", "out"),
    [
        ((7, 5), "int4", 3, (72, 576), 128, True, "float16", "float16", "float32"),
        (AMPERE, "fp8", 17, (24, 192), None, False, "float32", "bfloat16", "bfloat16"),
        exhaustive(AMPERE, "int4", 1, (136, 576), 128, True, "bfloat16", "bfloat16", "float32"),
        exhaustive(AMPERE, "int4", 9, (72, 320), 64, False, "float32", "float16", "float16"),
        exhaustive(AMPERE, "int4", 70, (136, 320), 256, True, "float16", "bfloat16", "float32"),
        exhaustive(AMPERE, "fp4", 8, (72, 320), 32, False, "bfloat16", "bfloat16", "float32"),
        exhaustive((7, 5), "fp4", 33, (8, 192), 32, False, "float32", "float16", "float32"),
        exhaustive(AMPERE, "int8", 16, (72, 576), 96, False, "float32", "bfloat16", "float32"),
        exhaustive((7, 5), "int8", 64, (392, 64), None, False, "bfloat16", "float16", "float16"),
        exhaustive((7, 5), "fp8", 2, (40, 576), 128, False, "float32", "float16", "float32"),
    ],
    indirect=["turing"],
    ids=str,
)
def test_the_kernel(turing, kind, rows, shape, group, zeros, scales, dtype, out):
    check_kernel(kind, rows, shape, group, zeros, scales, dtype, out)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("turing", "kind", "rows", "shape", "group", "zeros", "scales", "dtype", "out"),
    [
        (AMPERE, "int4", 1, (4096, 4096), 128, True, "float16", "bfloat16", "float32"),
        ((7, 5), "int4", 64, (1024, 14336), 128, False, "float16", "float16", "float16"),
        (AMPERE, "fp8", 16, (49152, 576), None, False, "float32", "bfloat16", "bfloat16"),
        ((7, 5), "int8", 256, (4096, 4096), None, False, "float32", "float16", "float32"),
        (AMPERE, "fp4", 24, (5760, 2880), 32, False, "bfloat16", "bfloat16", "float32"),
    ],
    indirect=["turing"],
    ids=str,
)
def test_real_sizes(turing, kind, rows, shape, group, zeros, scales, dtype, out):
    check_kernel(kind, rows, shape, group, zeros, scales, dtype, out)


@pytest.mark.exhaustive
def test_small_scales_keep_their_bits_and_a_nan_keeps_to_its_row(turing):
    codes = random_matrix("int8", (8, 64)).codes
    weights = Quantized(codes, np.full((1, 8), 1.2345e-7, np.float32), None, "int8", 64)
    x = (normal((3, 64), "float16") * 1000).at[1, 5].set(jnp.nan)  # unscaled, the sums overflow float16
    found = quantized_product(x, weights)
    assert jnp.isnan(found[1]).all()
    assert_product(found[::2], x[::2], exact(weights))


@pytest.mark.exhaustive
@pytest.mark.parametrize("axis", [None, 0])
def test_vmap(turing, axis):
    weights = random_matrix("int4", (8, 64) if axis is None else (2, 8, 64), 32)
    x, mapped = normal((2, 3, 64), "float16"), jax.vmap(quantized_product, (0, axis))
    assert uses_kernel(mapped, x, weights)
    assert_product(mapped(x, weights), x, exact(weights))


@pytest.mark.parametrize("in_shard_map", [False, exhaustive(True)])
def test_the_gradient_keeps_no_widened_matrix(turing, in_shard_map):
    weights, x, product = random_matrix("int8", (24, 64)), normal((4, 64), "float16"), quantized_product
    if in_shard_map:
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("rows",))
        product = jax.shard_map(
            product, mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows")
        )
    assert uses_kernel(product, x, weights)
    out, pull = jax.vjp(jax.jit(lambda x: product(x, weights)), x)
    assert not [a for a in jax.tree.leaves(pull) if a.dtype == x.dtype and a.size]
    assert_product(out, x, exact(weights))
    assert_product(pull(out)[0], out, exact(weights).T, terms=2.0**-10)


def test_plain_jax_takes_what_the_kernel_does_not(turing):
    weights, x = random_matrix("int4", (8, 64), 32), normal((2, 64), "float16")
    assert uses_kernel(quantized_product, x, weights)
    assert not uses_kernel(functools.partial(quantized_product, implementation="xla"), x, weights)
    for other in (x.astype("float32"), x[:0], normal((turing_plan.MOST_ROWS + 1, 64), "float16")):
        assert not uses_kernel(quantized_product, other, weights)
    for other in (random_matrix("int4", (12, 64), 32), random_matrix("int4", (8, 64), 16)):
        assert not uses_kernel(quantized_product, x, other)
    assert not uses_kernel(quantized_product, x[:, :32], random_matrix("int4", (8, 32)))
    assert "bfloat16 from" in turing_plan.refusal(
        2, jnp.bfloat16, weights, x.dtype, Hardware("gpu", "T4", (7, 5))
    )
    if len(jax.devices()) > 1:
        with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:2], ("rows",))):
            assert not uses_kernel(quantized_product, x, weights)


def routed(experts, tokens, each):
    """Expert 1 gets no row, and the last token is padding."""
    rng = np.random.default_rng(2)
    chosen = np.stack([rng.permutation(np.delete(np.arange(experts), 1))[:each] for _ in range(tokens)])
    chosen[-1] = experts
    order = np.argsort(chosen.ravel(), kind="stable")
    sizes = np.bincount(chosen.ravel(), minlength=experts + 1)[:-1]
    arrays = sizes, order // each, np.argsort(order).reshape(chosen.shape)
    return Groups(*(jnp.asarray(a, jnp.int32) for a in arrays))


def assert_each_group(found, x, matrices, sizes, **bounds):
    *parts, later = zip(*(np.split(np.asarray(a), np.cumsum(sizes)) for a in (found, x)), strict=True)
    for (out, rows), matrix in zip(parts, matrices, strict=True):
        assert_product(out, rows, matrix, **bounds)
    np.testing.assert_array_equal(later[0].astype(np.float32), 0)


@pytest.mark.parametrize(
    ("turing", "kind", "shape", "group", "tokens", "each", "dtype"),
    [
        ((7, 5), "fp4", (4, 8, 64), 32, 3, 2, "float16"),
        exhaustive(AMPERE, "int4", (16, 72, 576), 128, 11, 7, "bfloat16"),  # a group of several tiles
        exhaustive(AMPERE, "fp8", (3, 16, 192), None, 40, 2, "bfloat16"),
        pytest.param(AMPERE, "fp4", (8, 1440, 2880), 32, 3, 4, "bfloat16", marks=pytest.mark.gpu),
    ],
    indirect=["turing"],
    ids=str,
)
def test_experts(turing, kind, shape, group, tokens, each, dtype):
    weights, groups = random_matrix(kind, shape, group, zeros=kind == "int4"), routed(shape[0], tokens, each)
    weights.scales[1] = np.nan
    x = normal((tokens, shape[2]), dtype)
    product = jax.jit(functools.partial(grouped_product, transposed=True, tokens="in"))
    assert uses_kernel(product, x, weights, groups)
    assert_each_group(product(x, weights, groups), x[groups.tokens], exact(weights), groups.sizes)


@pytest.mark.parametrize("implementation", ["xla", exhaustive("auto")])
def test_the_experts_gradient_keeps_no_widened_matrix(turing, implementation):
    weights, groups, x = random_matrix("int4", (4, 8, 64), 32), routed(4, 3, 2), normal((6, 64), "float16")

    def product(x):
        return grouped_product(x, weights, groups, transposed=True, implementation=implementation)

    def with_gradient(x):
        out, pull = jax.vjp(product, x)
        return out, pull(out)[0]

    assert uses_kernel(product, x) == (implementation == "auto")
    assert (
        max(a.size for a in jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(product, x)[1], x))) < 4 * 8 * 64
    )
    if implementation == "xla":
        assert "[4,8,64]" not in str(jax.make_jaxpr(with_gradient)(x))
    out, d_x = jax.jit(with_gradient)(x)
    assert_each_group(out, x, exact(weights), groups.sizes, terms=2.0**-10)
    assert_each_group(d_x, out, exact(weights).mT, groups.sizes, terms=2.0**-10)


@pytest.mark.parametrize("turing", [ADA], indirect=True)
@pytest.mark.parametrize("dtype", ["float16", exhaustive("bfloat16")])
def test_fp8_rows_do_not_touch_each_other(turing, dtype):
    weights = random_matrix("fp8", (32, 256))
    sizes = 2 ** np.linspace(-8, 10, 80)[:, None]  # unscaled, the sums overflow float16
    x = normal((80, 256), dtype) * sizes.astype(jnp.dtype(dtype))
    product = jax.jit(lambda x: quantized_product(x, weights))
    found = np.asarray(product(x), np.float64)
    wanted = np.asarray(x, np.float64) @ exact(weights).T
    # Rounding to 3 bits leaves errors of about 0.027.
    assert 0.01 < np.linalg.norm((found - wanted) / sizes) / np.linalg.norm(wanted / sizes) < 0.04
    spoilt = np.asarray(product(x.at[0].set(0).at[1, 3].set(jnp.nan).at[2, 3].set(jnp.inf)), np.float64)
    assert not spoilt[0].any()
    assert not np.isfinite(spoilt[1:3]).any()
    np.testing.assert_array_equal(spoilt[3:], found[3:])


@pytest.mark.parametrize("turing", [ADA], indirect=True)
def test_only_inference_with_many_rows_rounds_to_fp8(turing):
    def rounds(function, x, weights):
        return "new_dtype=float8_e4m3fn" in str(jax.make_jaxpr(function)(x, weights))

    weights, x = random_matrix("fp8", (32, 256)), normal((turing_plan.MOST_ROWS + 1, 256), "bfloat16")
    assert rounds(quantized_product, x, weights)
    assert not rounds(jax.value_and_grad(lambda *a: jax.checkpoint(quantized_product)(*a).sum()), x, weights)
    assert not rounds(functools.partial(quantized_product, implementation="xla"), x, weights)
    assert not rounds(quantized_product, x[: turing_plan.TALLEST], weights)
    assert not rounds(quantized_product, x.astype("float32"), weights)
    assert not rounds(quantized_product, x, random_matrix("fp8", (32, 256), 128))


@pytest.mark.gpu
def test_long_fp8_sums_are_kept_in_float32():
    """x is exact in fp8. Hopper sums each 128 terms in about 14 bits, which over all would lose many."""
    if current_hardware().capability < ADA:
        pytest.skip("needs fp8 tensor cores")
    codes = np.random.default_rng(0).uniform(1, 2, (256, 32768)).astype(jnp.float8_e4m3fn)
    weights = Quantized(codes, np.full((1, 256), 1e-5, np.float32), None, "fp8", 32768)
    x = jnp.full((512, 32768), 1.75, jnp.float16)
    assert_product(jax.jit(quantized_product)(x, weights), x, exact(weights), terms=2.0**-8)
