"""The fused passes against float64, with their gradients. Without a GPU the kernels are interpreted."""

import functools
import importlib
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import ops
from jaxattn.ops.activation import ACTIVATIONS
from pallas_kernels.common import activations
from tests.kernels.conftest import ON_GPU
from tests.kernels.reference import draw

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
EPS = 1e-5
loss_module = importlib.import_module("jaxattn.ops.cross_entropy")


@pytest.fixture(autouse=True)
def no_epilogues(monkeypatch):
    monkeypatch.setattr("jaxattn.ops.mlp.LEAST_TILES", 2**31)


@pytest.fixture(params=["xla", "pallas"])
def kernels(request, monkeypatch):
    """Whether the kernels run."""
    monkeypatch.setattr("jaxattn.ops.dispatch.LEAST_ROWS", 1 if request.param == "pallas" else 2**31)
    if request.param == "xla" or ON_GPU:
        yield request.param == "pallas"
    else:
        from tests.kernels.interpreter import interpreted_hopper

        # Overlapping strips write the same bits to one place, which the detector calls a race.
        with interpreted_hopper(detect_races=False):
            yield True


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def with_gradients(function, operands, cotangents):
    results, pull = jax.vjp(function, *operands)
    return results, pull(cotangents)


def run(function, operands, cotangents, *, kernels):
    traced = jax.jit(functools.partial(with_gradients, function)).trace(operands, cotangents)
    assert ("gmem" in str(traced.jaxpr)) == kernels
    return traced.lower().compile()(operands, cotangents)


def in_float64(function, operands, cotangents):
    with jax.enable_x64():
        wide = jax.tree.map(lambda x: jnp.asarray(x, jnp.float64), (operands, cotangents))
        return jax.device_get(jax.jit(functools.partial(with_gradients, function))(*wide))


def assert_close(got, exact, *, roundings=1, slack=2e-5):
    """Each array is within `roundings` of its own dtype, plus float32's error as a share of its size."""
    assert jax.tree.structure(got) == jax.tree.structure(exact)
    for (path, array), wanted in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(exact), strict=True):
        info, size = jnp.finfo(array.dtype), np.sqrt(np.mean(wanted**2))
        np.testing.assert_allclose(
            np.asarray(array, np.float64),
            wanted,
            rtol=roundings * float(info.eps) / 2,
            atol=slack * size + float(info.smallest_subnormal),
            err_msg=jax.tree_util.keystr(path),
        )


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_kernels_activations_and_slopes_are_jaxs(name):
    x = np.concatenate([np.linspace(-12, 12, 241), [-65504, -100, 100, 65504]]).astype(np.float32)
    value, slope = activations.ACTIVATIONS[name](x)
    exact, (exact_slope,) = in_float64(ACTIVATIONS[name], (x,), np.ones_like(x))
    np.testing.assert_allclose(value, exact, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(slope, exact_slope, rtol=1e-5, atol=1e-6)
    assert np.isnan(activations.ACTIVATIONS[name](np.float32([np.nan])).value)


@pytest.mark.parametrize(
    ("shape", "dtype", "name", "gated", "biased"),
    [
        exhaustive((2, 18, 1024), BF16, "gelu_tanh", False, True),
        ((3, 2 * 131), F16, "silu", True, True),
        ((8, 2 * 256), F32, "gelu", True, False),
        on_gpu((4096, 3072), BF16, "gelu_tanh", False, True),
        on_gpu((4095, 6400), F16, "gelu_tanh", False, True),
        on_gpu((2048, 16384), BF16, "silu", True, False),
        *(on_gpu((1026, 2 * 1004), F32, name, True, True) for name in ACTIVATIONS),
    ],
    ids=str,
)
def test_activation(kernels, shape, dtype, name, gated, biased):
    operands = 3 * draw(shape, dtype, 0), draw(shape[-1:], F32, 1) if biased else None
    d_out = draw((*shape[:-1], shape[-1] // (1 + gated)), dtype, 2)

    def exact(x, bias):
        gate, *value = jnp.split(x + bias if biased else x, 1 + gated, axis=-1)
        return ACTIVATIONS[name](gate) * (value[0] if gated else 1)

    got = run(lambda *x: ops.activate(*x, name, gated=gated), operands, d_out, kernels=kernels)
    assert_close(got, in_float64(exact, operands, d_out), slack=1e-4)


def norm_operands(shape, stream_dtype, dtype, has):
    vector = lambda seed, name: draw(shape[-1:], F32, seed) if name in has else None  # noqa: E731
    update = draw(shape, dtype, 1) if "update" in has else None
    weights = draw(shape[-1:], F32, 3), vector(4, "bias")
    return draw(shape, stream_dtype, 0) + 2, update, vector(2, "update_bias"), *weights


ALL = ("update", "update_bias", "bias")


@pytest.mark.parametrize(
    ("shape", "stream_dtype", "dtype", "centred", "has"),
    [
        exhaustive((2, 14, 256), BF16, BF16, True, ALL),
        ((7, 131), F32, F16, True, ALL),
        ((4, 512), BF16, BF16, False, ("update",)),
        ((2, 488), F32, F32, True, ("bias",)),
        on_gpu((32, 1024, 768), BF16, BF16, True, ALL),
        on_gpu((4098, 1600), F32, F16, True, ALL),
        on_gpu((4096, 2048), BF16, BF16, False, ("update",)),
        on_gpu((1001, 8192), F32, F32, False, ("update",)),
        on_gpu((1000, 1023), BF16, BF16, True, ALL),
    ],
    ids=str,
)
def test_sum_and_norm(kernels, shape, stream_dtype, dtype, centred, has):
    operands = norm_operands(shape, stream_dtype, dtype, has)
    cotangents = draw(shape, stream_dtype, 5), draw(shape, dtype, 6)
    ours = functools.partial(ops.add_and_norm, centred=centred, eps=EPS, dtype=dtype)
    got = run(ours, operands, cotangents, kernels=kernels)
    rounded_sum = np.asarray(got[0][0], np.float64)

    def exact(stream, update, update_bias, weight, bias):
        total = sum(x for x in (stream, update, update_bias) if x is not None)
        x = total + jax.lax.stop_gradient(rounded_sum - total)  # the norm reads what the stream holds
        x = x - x.mean(-1, keepdims=True) if centred else x
        x = x / jnp.sqrt((x * x).mean(-1, keepdims=True) + EPS) * weight
        return total, x if bias is None else x + bias

    # JAX rounds the norm's gradient to the stream's dtype before it adds the other, and sums after that.
    slack = 2e-5 if kernels else max(4 * float(jnp.finfo(stream_dtype).eps), 2e-5)
    assert_close(got, in_float64(exact, operands, cotangents), slack=slack)


@pytest.mark.parametrize("kernels", ["pallas"], indirect=True)
@pytest.mark.parametrize("shape", [(4, 128), on_gpu((4096, 768))], ids=str)
def test_a_narrow_gradient_of_the_stream_is_that_of_the_update(kernels, shape):
    operands = norm_operands(shape, F32, F16, ALL)
    cotangents = draw(shape, F16, 5).astype(F32), draw(shape, F16, 6)
    ours = functools.partial(ops.add_and_norm, centred=True, eps=EPS, dtype=F16)
    (_, (_, *wanted)), (_, (d_stream, *got)) = (
        run(functools.partial(ours, narrow_gradient=x), operands, cotangents, kernels=True)
        for x in (False, True)
    )
    assert_close(got, [np.asarray(x, np.float64) for x in wanted], roundings=2)
    np.testing.assert_array_equal(d_stream, got[0].astype(F32), strict=True)


def exact_cross_entropy(targets):
    def loss(hidden, head):
        chosen = jnp.take_along_axis(
            jax.nn.log_softmax(hidden @ head.T), np.maximum(targets, 0)[..., None], -1
        )
        return -jnp.where(targets >= 0, chosen[..., 0], 0).sum()

    return loss


def loss_operands(rows, vocab, dtype):
    """Small whole numbers over 8, so that the logits are exact in 16 bits."""
    rng = np.random.default_rng(0)
    hidden, head = (rng.integers(-3, 4, (count, 16)) for count in (rows, vocab))
    targets = rng.integers(0, vocab, rows).astype(np.int32)
    targets[:3] = 0, -1, vocab - 1
    return (jnp.asarray(hidden / 8, dtype), jnp.asarray(head, F32)), targets


@pytest.mark.parametrize(
    ("rows", "vocab", "dtype", "chunks"),
    [
        exhaustive(5, 65, F32, 1),
        exhaustive(3, 17 * 512 - 130, F32, 1),
        (3, 65 * 512 + 1, F32, 1),
        (11, 1000, F16, 2),
        on_gpu(1024, 50257, BF16, 1),
        on_gpu(1001, 50257, F16, 3),
        on_gpu(520, 128256, BF16, 2),
        on_gpu(4096, 32000, F32, 1),
    ],
    ids=str,
)
def test_cross_entropy(kernels, monkeypatch, rows, vocab, dtype, chunks):
    """The padding's logits are 0, so a softmax that saw them would be far off."""
    size = rows * (vocab + -vocab % 128) * jnp.dtype(dtype).itemsize
    monkeypatch.setattr(loss_module, "CHUNK_BYTES", -(-size // chunks))
    operands, targets = loss_operands(rows, vocab, dtype)
    ours = lambda *x: ops.cross_entropy(*x, targets, factor=512.0)  # noqa: E731
    loss, gradients = run(ours, operands, jnp.float32(0.5), kernels=kernels)
    exact_loss, exact_gradients = in_float64(exact_cross_entropy(targets), operands, 256.0)
    np.testing.assert_allclose(loss, 512 * exact_loss, rtol=1e-6)
    for got, exact in zip(gradients, exact_gradients, strict=True):
        assert np.linalg.norm(np.asarray(got, np.float64) - exact) < max(
            float(jnp.finfo(dtype).eps), 1e-5
        ) * np.linalg.norm(exact)
    assert not gradients[0][1].any()


@pytest.mark.parametrize(("rows", "vocab", "dtype"), [(20, 65, F32), on_gpu(2500, 50257, BF16)], ids=str)
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_gathering_the_targets_that_count_changes_nothing_and_skips_the_rest(
    monkeypatch, rows, vocab, dtype, share
):
    monkeypatch.setattr(loss_module, "_FEWEST_ROWS", min(rows // 4, 128))
    (hidden, head), targets = loss_operands(rows, vocab, dtype)
    targets = np.where(np.random.default_rng(1).random(rows) < share, np.maximum(targets, 0), -1)
    exact_loss, exact_gradients = in_float64(exact_cross_entropy(targets), (hidden, head), 1.0)
    chunks, passes = [], loss_module._lse_and_gradient

    def counting(logits, *rest):
        jax.debug.callback(lambda: chunks.append(len(logits)))
        return passes(logits, *rest)

    monkeypatch.setattr(loss_module, "_lse_and_gradient", counting)
    for wanted in ((0,), (0, 1)):
        chunks.clear()
        ours = jax.value_and_grad(lambda *x: ops.cross_entropy(*x, targets, sparse=True), wanted)
        loss, gradients = jax.jit(ours)(hidden, head)
        np.testing.assert_allclose(loss, exact_loss, rtol=1e-6)
        for got, exact in zip(gradients, exact_gradients, strict=False):
            error = np.linalg.norm(np.asarray(got, np.float64) - exact)
            assert error <= max(float(jnp.finfo(dtype).eps), 1e-5) * np.linalg.norm(exact)
        jax.effects_barrier()
        assert sum(chunks[:-1]) < (targets >= 0).sum() <= sum(chunks) or chunks == [] == [
            *targets[targets >= 0]
        ]


def test_cross_entropy_of_extreme_logits(kernels):
    """Far below 0 in one row, and far apart in the other."""
    head = jnp.ones((200, 1)).at[7].set(1.5)
    hidden, targets = jnp.array([[-30000.0], [40000.0]], F16), jnp.array([0, 3])
    loss, d_head = jax.value_and_grad(lambda head: ops.cross_entropy(hidden, head, targets))(head)
    np.testing.assert_allclose(loss, np.log(199) + 20000, rtol=1e-6)
    np.testing.assert_allclose(d_head[7], 40000, rtol=1e-3)


@pytest.mark.parametrize("fault", ["nan", "inf", "target"])
def test_a_fault_makes_the_loss_not_finite(kernels, fault):
    """Loss scaling and the trainer's watch rely on it."""
    head = jnp.ones((200, 1)).at[9].set(1 if fault == "target" else float(fault))
    targets = jnp.array([200 if fault == "target" else 3])
    assert not jnp.isfinite(ops.cross_entropy(jnp.ones((1, 1)), head, targets))


@pytest.mark.slow
def test_the_passes_work_on_shards(kernels):
    devices = jax.devices()[:2]
    mesh = jax.make_mesh((len(devices),), ("rows",), (jax.sharding.AxisType.Auto,), devices=devices)
    stream, update, bias, *weights = norm_operands((4, 128), F32, F32, ALL)
    targets, head = jnp.arange(4), draw((9, 128), F32, 7)

    def loss(rows, shared):
        (stream, update, targets), (bias, weights, head) = rows, shared
        total, normed = ops.add_and_norm(stream, update, bias, *weights, centred=True, eps=EPS, dtype=F32)
        return ops.cross_entropy(total + ops.activate(normed, bias, "silu", gated=False), head, targets)

    def on_shards(*operands):
        summed = lambda *x: jax.lax.psum(loss(*x), "rows")  # noqa: E731
        return jax.shard_map(summed, mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P())(
            *operands
        )

    def gradients(function):
        of_floats = lambda stream, update, shared: function((stream, update, targets), shared)  # noqa: E731
        return jax.jit(jax.grad(of_floats, (0, 1, 2)))(stream, update, (bias, weights, head))

    assert_close(gradients(on_shards), jax.device_get(gradients(loss)))


@pytest.mark.slow
def test_vmap_gives_each_example_its_own_gradients(kernels):
    stream, update, bias, *weights = norm_operands((2, 2, 128), F32, F32, ALL)
    shared = bias, *weights

    def loss(stream, shared, update):
        total, normed = ops.add_and_norm(stream, update, *shared, centred=True, eps=EPS, dtype=F32)
        return (total * ops.activate(normed, shared[0], "silu", gated=False)).sum()

    gradients = jax.vmap(jax.grad(loss, (0, 1)), (0, None, 0))
    traced = jax.jit(gradients).trace(stream, shared, update)
    assert ("gmem" in str(traced.jaxpr)) == kernels
    got = traced.lower().compile()(stream, shared, update)
    with mock.patch.dict(os.environ, JAXATTN_IMPLEMENTATION="xla"):
        one_by_one = jax.jit(lambda x: jax.lax.map(lambda x: jax.grad(loss, (0, 1))(x[0], shared, x[1]), x))
        assert_close(got, jax.device_get(one_by_one((stream, update))))


@pytest.mark.gpu
def test_the_passes_give_the_same_bits_on_every_run():
    """At this width strips overlap, and two threads write each of those columns."""
    operands, head = norm_operands((4096, 1600), F32, F16, ALL), draw((5000, 1600), F32, 7) / 40

    def loss(operands, head):
        total, normed = ops.add_and_norm(*operands, centred=True, eps=EPS, dtype=F16)
        inner = ops.activate(normed, operands[2], "gelu_tanh", gated=False)
        return ops.cross_entropy(inner, head, jnp.arange(4096)) + total.sum()

    step = jax.jit(jax.value_and_grad(loss, (0, 1)))
    runs = {
        b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(step(operands, head))) for _ in range(10)
    }
    assert len(runs) == 1
