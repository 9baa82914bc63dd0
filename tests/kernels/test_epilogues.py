"""The products with epilogues against float64, with their gradients. Without a GPU they are interpreted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxattn import ops
from jaxattn.hardware import hardware_with, tracing_for
from jaxattn.model import GPT, GPTConfig
from jaxattn.model.layers import Linear
from jaxattn.ops.activation import ACTIVATIONS
from tests.kernels.reference import draw
from tests.kernels.test_fused import (
    BF16,
    F16,
    F32,
    exact_cross_entropy,
    exhaustive,
    in_float64,
    loss_module,
    loss_operands,
    on_gpu,
    with_gradients,
)


@pytest.fixture
def kernels(hopper, monkeypatch):
    monkeypatch.setattr("jaxattn.ops.dispatch.LEAST_ROWS", 1)
    monkeypatch.setattr("jaxattn.ops.mlp.LEAST_TILES", 0)


def run(function, *operands):
    traced = jax.jit(function).trace(*operands)
    assert "product_and_" in str(traced.jaxpr)
    return traced.lower().compile()(*operands)


def assert_close(got, exact, dtype, roundings):
    """Row by row, so that one wrong tile shows."""
    for ours, wanted in zip(jax.tree.leaves(got), jax.tree.leaves(exact), strict=True):
        error, size = (np.linalg.norm(x, axis=-1) for x in (np.asarray(ours, np.float64) - wanted, wanted))
        np.testing.assert_array_less(
            error, roundings * float(jnp.finfo(dtype).eps) / 2 * (size + size.mean())
        )


def mlp_operands(rows, width, inner, dtype, gated):
    shapes = (inner * (1 + gated), width), (width, inner)
    up, down = ((draw(x, F32, i) * x[1] ** -0.5).astype(dtype) for i, x in enumerate(shapes))
    return draw((rows, width), dtype, 2), up, None if gated else draw((inner,), F32, 3), down


def plain_mlp(name, gated, x, up, bias, down):
    gate, *value = jnp.split(x @ up.T + (0 if bias is None else bias), 1 + gated, axis=-1)
    return (ACTIVATIONS[name](gate) * (value[0] if gated else 1)) @ down.T


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "width", "inner", "dtype", "name", "gated"),
    [
        (70, 72, 256, BF16, "gelu_tanh", False),
        exhaustive(260, 264, 256, F16, "silu", True),
        exhaustive(30, 776, 512, F16, "relu_squared", False),
        on_gpu(8192, 768, 3072, BF16, "gelu_tanh", False),
        on_gpu(4095, 1600, 6400, F16, "gelu_tanh", False),
        on_gpu(2500, 2048, 8192, BF16, "silu", True),
        on_gpu(9000, 72, 1280, F16, "gelu_tanh", True),
    ],
    ids=str,
)
def test_mlp(kernels, rows, width, inner, dtype, name, gated):
    operands, d_out = mlp_operands(rows, width, inner, dtype, gated), draw((rows, width), dtype, 4)
    ours = lambda *x: ops.fused_mlp(*x, name, gated=gated)  # noqa: E731
    got = run(functools.partial(with_gradients, ours), operands, d_out)
    assert_close(got, in_float64(functools.partial(plain_mlp, name, gated), operands, d_out), dtype, 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("gated", [False, True])
def test_the_value_alone_and_the_tangent(kernels, gated):
    operands = mlp_operands(8, 64, 256, F16, gated)
    ours = lambda *x: ops.fused_mlp(*x, "silu", gated=gated)  # noqa: E731
    value, tangent = run(lambda *x: jax.jvp(ours, x, x), *operands)
    np.testing.assert_array_equal(run(ours, *operands), value)
    wide = jax.tree.map(lambda x: x.astype(F32), operands)
    with jax.default_matmul_precision("highest"):
        exact = jax.jvp(functools.partial(plain_mlp, "silu", gated), wide, wide)
    assert_close((value, tangent), jax.device_get(exact), F16, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "vocab", "dtype", "size", "factor", "chunks", "sparse"),
    [
        (11, 300, F16, 4, 3.0, 1, False),
        exhaustive(11, 300, BF16, 1, 1.0, 1, False),
        exhaustive(270, 130, BF16, 1, 1.0, 1, False),
        exhaustive(9, 300, BF16, 256, 1.0, 1, False),
        exhaustive(9, 4400, F16, 256, 1 / 64, 1, False),
        exhaustive(20, 130, F16, 1, 1024.0, 2, False),
        exhaustive(20, 130, BF16, 256, 1.0, 2, False),
        exhaustive(20, 130, BF16, 1, 1.0, 2, True),
        on_gpu(3001, 50257, BF16, 1, 1.0, 1, False),
        on_gpu(3001, 50257, F16, 1, 1.0, 1, False),
        on_gpu(3001, 50257, F16, 2, 64.0, 3, True),
        on_gpu(3001, 50257, BF16, 1, 1.0, 3, True),
        on_gpu(520, 128256, BF16, 64, 1.0, 2, False),
        on_gpu(520, 128256, F16, 64, 1.0, 2, False),
    ],
    ids=str,
)
def test_cross_entropy(kernels, monkeypatch, rows, vocab, dtype, size, factor, chunks, sparse):
    """At the larger sizes some losses are far beyond what an exponent holds, and one is near 0."""
    monkeypatch.setattr(loss_module, "CHUNK_BYTES", -(-rows * (vocab + -vocab % 256) // chunks))
    (hidden, head), targets = loss_operands(rows, vocab, dtype)
    operands = hidden * size, head
    targets[3] = np.argmax(np.asarray(head) @ np.asarray(hidden[3], F32))
    ours = lambda *x: ops.cross_entropy(*x, targets, factor=factor, sparse=sparse)  # noqa: E731
    loss, gradients = run(jax.value_and_grad(ours, (0, 1)), *operands)
    exact_loss, exact_gradients = in_float64(exact_cross_entropy(targets), operands, factor)
    np.testing.assert_allclose(loss, factor * exact_loss, rtol=1e-6)
    assert_close(gradients, exact_gradients, dtype, 2)
    assert not gradients[0][1].any()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_cross_entropy_between_the_steps_of_a_wide_product(kernels, dtype):
    """Logits of up to 8 bits are exact."""
    rng = np.random.default_rng(0)
    hidden, head = (rng.integers(-1, 2, (count, 768)) for count in (2100, 9000))
    operands, targets = (
        (jnp.asarray(hidden / 8, dtype), jnp.asarray(head, F32)),
        rng.integers(9000, size=2100),
    )
    loss, gradients = run(jax.value_and_grad(lambda *x: ops.cross_entropy(*x, targets), (0, 1)), *operands)
    exact_loss, exact_gradients = in_float64(exact_cross_entropy(targets), operands, 1.0)
    np.testing.assert_allclose(loss, exact_loss, rtol=1e-6)
    assert_close(gradients, exact_gradients, dtype, 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("level", [-128, 0, 128])
def test_float16_keeps_the_gradient_of_each_unlikely_token(kernels, level):
    """Pretrained logits may all lie far from 0. The loss scale is what lifts a probability of 1e-6."""
    logits, targets = np.r_[0, -np.linspace(10, 14, 299) // 0.125 * 0.125] + level, np.array([0, 299])
    operands = jnp.full((2, 8), 2.0**-10, F16), jnp.asarray(np.tile(logits[:, None] * 128, 8), F32)
    ours = jax.grad(lambda *x: ops.cross_entropy(*x, targets, factor=256.0), 1)
    _, (_, exact) = in_float64(exact_cross_entropy(targets), operands, 256.0)
    np.testing.assert_allclose(run(ours, *operands), exact, rtol=float(jnp.finfo(F16).eps))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("value", "sparse"), [(6e4, False), (np.nan, True)])
def test_a_row_without_a_target_leaves_the_heads_gradient_as_it_is(kernels, monkeypatch, value, sparse):
    monkeypatch.setattr(loss_module, "_FEWEST_ROWS", 4)
    (hidden, head), targets = loss_operands(8, 130, F16)
    hidden, head = hidden / 100, head / 8
    ours = jax.grad(lambda *x: ops.cross_entropy(*x, targets, sparse=sparse), 1)
    np.testing.assert_array_equal(run(ours, hidden.at[1, 0].set(value), head), run(ours, hidden, head))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:invalid value encountered")  # the interpreter's products
@pytest.mark.parametrize("fault", ["nan", "inf", "target"])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_fault_makes_the_loss_not_finite(kernels, fault, dtype):
    head = jnp.ones((200, 8)).at[9].set(1 if fault == "target" else float(fault))
    targets = jnp.array([200 if fault == "target" else 3])
    assert not jnp.isfinite(run(ops.cross_entropy, jnp.ones((1, 8), dtype), head, targets))


def through_both(x, weights, targets):
    *mlp, head = weights
    hidden = jax.checkpoint(lambda *x: ops.fused_mlp(*x, "silu", gated=False))(x, *mlp)
    return ops.cross_entropy(hidden, head, targets)


@pytest.mark.exhaustive
@pytest.mark.parametrize("transform", ["shard_map", "vmap"])
def test_parts_add_up_to_the_whole(kernels, transform):
    x, *weights = mlp_operands(8, 64, 256, BF16, False)
    operands = x, [*(y.astype(F32) for y in weights), draw((130, 64), F32, 5) / 8], jnp.arange(8)
    devices = jax.devices()[:2]
    mesh = jax.make_mesh((len(devices),), ("rows",), (jax.sharding.AxisType.Auto,), devices=devices)

    @jax.shard_map(mesh=mesh, in_specs=(jax.P("rows"), jax.P(), jax.P("rows")), out_specs=jax.P())
    def on_shards(*operands):
        return jax.lax.psum(through_both(*operands), "rows")

    def mapped(x, weights, targets):
        return jax.vmap(through_both, (0, None, 0))(x.reshape(2, 4, -1), weights, targets.reshape(2, 4)).sum()

    got = run(jax.grad(mapped if transform == "vmap" else on_shards, (0, 1)), *operands)
    whole = run(jax.grad(through_both, (0, 1)), *operands)
    assert_close(got, jax.tree.map(lambda y: np.asarray(y, np.float64), whole), BF16, 2)


@pytest.mark.gpu
def test_they_give_the_same_bits_on_every_run(kernels):
    x, *weights = mlp_operands(8192, 768, 3072, BF16, False)
    operands = x, [*weights, draw((5000, 768), F32, 5) / 30], jnp.arange(8192) % 5000
    step = jax.jit(jax.value_and_grad(through_both, (0, 1)))
    runs = {b"".join(np.asarray(y).tobytes() for y in jax.tree.leaves(step(*operands))) for _ in range(10)}
    assert len(runs) == 1


class OwnLinear(nnx.Module):
    def __call__(self, x):
        return x[..., :256]


@pytest.mark.parametrize(
    ("change", "is_fused"),
    [
        ({}, True),
        ({"capability": (8, 0)}, False),
        ({"rows": 256}, False),
        ({"dtype": F32}, False),
        ({"implementation": "xla"}, False),
        ({"mlp_width": 1000}, False),
        ({"gated_mlp": True}, False),  # with a bias
        ({"down": OwnLinear()}, False),
        ({"up": type("Subclass", (Linear,), {})}, False),  # as LoRA's, the quantised and fp8's are
    ],
    ids=lambda x: "".join(x) if isinstance(x, dict) else None,
)
def test_when_a_model_takes_the_kernels(change, is_fused):
    shape = {"mlp_width": change.get("mlp_width", 1024), "gated_mlp": "gated_mlp" in change}
    config = GPTConfig(num_layers=1, num_heads=4, width=256, **shape)
    options = {"dtype": change.get("dtype", BF16), "implementation": change.get("implementation")}
    mlp = nnx.eval_shape(lambda: GPT(config, rngs=nnx.Rngs(0), **options)).blocks[0].mlp
    mlp.down = change.get("down", mlp.down)
    object.__setattr__(mlp.up, "__class__", change.get("up", Linear))
    x = jax.ShapeDtypeStruct((1, change.get("rows", 32768), 256), options["dtype"])
    with tracing_for(hardware_with(change.get("capability", (9, 0)))):
        assert ("product_and_" in str(jax.make_jaxpr(type(mlp).__call__)(mlp, x))) == is_fused
