"""Forward mode and higher orders, through attention, `add_bias` and `GPT`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxattn
from tests.context_parallel.sharded import mesh_of
from tests.kernels import mod_reference, reference
from tests.kernels.conftest import ON_GPU
from tests.kernels.families import KERNELS, dtype_for, on
from tests.kernels.reference import draw, operands


def like(tree, seed):
    return jax.tree.map(lambda x: draw(x.shape, x.dtype, seed), tree)


def scalar(function):
    return lambda x: sum(
        jnp.sin(jnp.where(jnp.isfinite(y), y, 0).astype(float)).sum() for y in jax.tree.leaves(function(x))
    )


def along(direction, tree):
    return sum(
        (x.astype(float) * y.astype(float)).sum()
        for x, y in zip(*map(jax.tree.leaves, (direction, tree)), strict=True)
    )


# Each takes a function, a point and a direction.
DERIVATIVES = {
    "jvp": lambda f, x, v: jax.jvp(f, [x], [v])[1],
    "jvp-of-grad": lambda f, x, v: jax.jvp(jax.grad(scalar(f)), [x], [v])[1],
    "grad-of-grad": lambda f, x, v: jax.grad(lambda x: along(v, jax.grad(scalar(f))(x)))(x),
    "grad-of-jvp": lambda f, x, v: jax.grad(scalar(lambda x: jax.jvp(f, [x], [v])[1]))(x),
    "jvp-of-jvp": lambda f, x, v: jax.jvp(lambda x: jax.jvp(f, [x], [v])[1], [x], [v])[1],
    "jacfwd": lambda f, x, v: jax.jacfwd(
        lambda t: f(jax.tree.map(lambda x, v: x + (t[0] * t[1]).astype(v.dtype) * v, x, v))
    )(jnp.array([0.0, 1.0])),
}


def assert_close(derivative, ours, plain, arrays, tolerance):
    """To a share of each array's size, against float64."""
    direction = like(arrays, 9)
    got = jax.jit(functools.partial(DERIVATIVES[derivative], ours))(arrays, direction)
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda x: np.asarray(x, np.float64), (arrays, direction))
        want = jax.device_get(jax.jit(functools.partial(DERIVATIVES[derivative], plain))(*wide))
    for x, y in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert np.linalg.norm(np.asarray(x, np.float64) - y) <= tolerance * np.linalg.norm(y)


def mods(arrays):
    return {"score_mod": lambda s, b, h, q, k: s * arrays["gain"][h] + arrays["table"][jnp.abs(q - k) // 30]}


def attention_pair(attend, dtype, length, dim=16, **options):
    arrays = operands(2, length, length, 2, 1, dim, dtype) | {"sinks": draw((2,), jnp.float32, 5)}
    arrays |= {"gain": np.float32([0.5, 1.5]), "table": draw((5,), jnp.float32, 6)}
    options |= {"is_causal": True, "key_value_seq_lengths": np.int32([length, 9]), "logits_soft_cap": 4.0}
    options |= {"dropout_rate": 0.1, "dropout_rng": np.uint32([1, 2])}

    def ours(arrays):
        return attend(**reference.split(arrays)[0], **options, **mods(arrays), return_residual=True)

    def plain(arrays):
        with jax.ensure_compile_time_eval():
            return mod_reference.dense(mods, options, arrays)

    return ours, plain, arrays


@pytest.mark.parametrize(
    "derivative", [pytest.param(x, marks=[pytest.mark.slow] * (x != "jvp")) for x in DERIVATIVES]
)
def test_attention_with_its_options(derivative, monkeypatch):
    monkeypatch.setattr(
        "pallas_kernels.xla.plain.TILE_ELEMENTS", 1
    )  # several blocks, the last of which overlaps
    attend = functools.partial(jaxattn.dot_product_attention, implementation="xla")
    assert_close(derivative, *attention_pair(attend, jnp.float32, 37), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "derivative",
    [pytest.param(x, marks=[pytest.mark.exhaustive] * (x != "jvp-of-grad")) for x in DERIVATIVES],
)
def test_values_of_another_dim(derivative):
    attend = functools.partial(jaxattn.dot_product_attention, implementation="xla")
    assert_close(derivative, *attention_pair(attend, jnp.float32, 37, (16, 24)), 1e-4)


@pytest.mark.parametrize(
    ("family", "derivative"),
    [
        on(x, y, interpreted=y == "grad-of-grad")
        for x in KERNELS
        for y in ("grad-of-grad", "jvp", "jvp-of-grad")
    ],
    indirect=["family"],
)
def test_around_each_familys_kernels(family, derivative):
    attend, dtype = (
        functools.partial(jaxattn.dot_product_attention, implementation=family),
        dtype_for(family, jnp.float16),
    )
    assert_close(derivative, *attention_pair(attend, dtype, 70), 10 * float(jnp.finfo(dtype).eps))


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "derivative"), [("ring", "jvp-of-grad"), ("ulysses", "jvp")])
def test_under_context_parallelism(strategy, derivative):
    options = {
        "mesh": mesh_of(context=2),
        "axis_name": "context",
        "strategy": strategy,
        "implementation": "xla",
    }
    attend = functools.partial(jaxattn.context_parallel_attention, **options)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(derivative, *attention_pair(attend, jnp.float32, 30), 1e-4)


def test_an_empty_row_has_zero_derivatives():
    arrays = operands(1, 8, 8, 1, 1, 8, jnp.float32)
    arrays["value"] = arrays["value"].at[:, 5:].set(np.nan)

    def attend(arrays):
        lengths = {"query_seq_lengths": [6], "key_value_seq_lengths": [5]}
        return jaxattn.dot_product_attention(**arrays, **lengths, implementation="xla")

    found = jax.jit(functools.partial(DERIVATIVES["grad-of-grad"], attend))(arrays, like(arrays, 1))
    assert all(np.isfinite(x).all() and x[:, :5].any() and not x[:, 6:].any() for x in found.values())


@pytest.mark.parametrize("derivative", ["jvp", "grad-of-grad", "jvp-of-grad", "grad-of-jvp"])
@pytest.mark.slow
def test_memory_is_linear_in_the_length(derivative):
    def attend(arrays):
        return jaxattn.dot_product_attention(**arrays, is_causal=True, implementation="xla")

    def temporary(length):
        arrays = dict.fromkeys(
            ("query", "key", "value"), jax.ShapeDtypeStruct((1, length, 1, 16), jnp.float32)
        )
        program = jax.jit(functools.partial(DERIVATIVES[derivative], attend)).lower(arrays, arrays).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert temporary(16384) <= 2.1 * temporary(8192)


def test_the_gradient_never_traces_the_twin(monkeypatch):
    monkeypatch.setattr("pallas_kernels.xla.plain.attend", None)
    x = draw((3, 1, 11, 1, 8), jnp.float32, 0)
    attend = jax.vmap(lambda x: jaxattn.dot_product_attention(x, x, x, implementation="xla"))
    assert np.isfinite(jax.jit(jax.grad(lambda x: jax.checkpoint(attend)(x).sum()))(x)).all()


@pytest.mark.slow
@pytest.mark.parametrize("derivative", ["jvp", "grad-of-grad"])
def test_add_bias_around_its_kernel(hopper, derivative):
    arrays = draw((4, 128), jnp.float32, 0), draw((128,), jnp.float32, 1)
    assert_close(derivative, lambda x: jaxattn.add_bias(*x), lambda x: x[0] + x[1], arrays, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "derivative", ["jvp", pytest.param("jvp-of-grad", marks=[] if ON_GPU else pytest.mark.exhaustive)]
)
def test_a_gpt_with_its_fused_passes(hopper, derivative):
    config = jaxattn.GPTConfig(
        vocab_size=32, context_length=128, num_layers=1, num_heads=2, width=128, mlp_width=128
    )
    tokens = np.arange(128, dtype=np.int32)[None] % 32

    def run(**how):
        graph, weights = nnx.split(jaxattn.GPT(config, rngs=nnx.Rngs(0), **how))
        direction = jax.tree.map(lambda x: x * 0.02, like(weights, 9))
        differentiate = functools.partial(DERIVATIVES[derivative], lambda x: nnx.merge(graph, x)(tokens))
        return np.concatenate(
            [np.ravel(x) for x in jax.tree.leaves(jax.jit(differentiate)(weights, direction))]
        )

    got, want = run(dtype=jnp.float16), run(dtype=jnp.float32, implementation="xla")
    assert np.linalg.norm(got - want) <= 10 * float(jnp.finfo(jnp.float16).eps) * np.linalg.norm(want)
