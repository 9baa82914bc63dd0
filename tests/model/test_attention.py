"""A model's attention takes the packed kernels, on one device and on each shard of a batch."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxattn.attention.packed import split_heads
from jaxattn.attention.vjp import RESIDUAL_NAME
from jaxattn.model.attention import Attention
from jaxattn.model.backends import Context, ContextParallel, WholeSequence
from jaxattn.model.config import GPTConfig
from jaxattn.model.layers import Linear, Precision
from jaxattn.model.rope import Rotation, rotate, rotation_at
from tests.kernels import absent_gpu, reference
from tests.kernels.conftest import hopper, only_attention_interpreted  # noqa: F401

SHARDED = ContextParallel(batch_axis="data", context_axis="context", strategy="ring", layout="contiguous")
WHOLE = WholeSequence()
ROWS = jax.P("data")
ROPE = {"position_encoding": "rope", "num_kv_heads": 1}
NORMS = ROPE | {"qk_norm": True, "norm": "rms"}


class Identity(Linear):
    """In place of the output projection, so that the layer gives attention's own result."""

    def __init__(self):
        pass

    def __call__(self, x, implementation=None):
        return x


def layer_of(config, implementation):
    precision = Precision(jnp.dtype("float16"), jnp.dtype("float32"))
    layer = Attention(config, 0, precision, implementation, nnx.Rngs(0))
    layer.output = Identity()
    return layer


def gradients(layer, x, ids, rng, d_out, backward, mesh=None):
    """As the trainer takes them. On a mesh, under its rematerialisation."""

    def heads(layer, x, ids, rng, backend=WHOLE):
        backend = dataclasses.replace(backend, segment_ids=ids, backward=backward)
        rotation = rotation_at(layer.config, jnp.arange(x.shape[1])[None])
        return layer(x, Context(backend, rotation, dropout_rng=rng))[0].values

    def on_shard(*operands):
        policy = jax.checkpoint_policies.save_only_these_names(RESIDUAL_NAME)
        return jax.checkpoint(lambda *x: heads(*x, SHARDED), policy=policy)(*operands)

    run = heads
    if mesh is not None:
        run = jax.shard_map(on_shard, mesh=mesh, in_specs=(jax.P(), ROWS, ROWS, jax.P()), out_specs=ROWS)
    out, pull = jax.vjp(lambda layer, x: run(layer, x, ids, rng), layer, x)
    d_layer, d_x = pull(d_out)
    return {"out": out, "x": d_x, "weight": d_layer.qkv.weight[...], "bias": d_layer.qkv.bias[...]}


def mesh_of(devices):
    return jax.sharding.Mesh(np.reshape(devices, (-1, 1)), (SHARDED.batch_axis, SHARDED.context_axis))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "backward"),
    [({}, "recompute"), pytest.param(ROPE, "atomic", marks=pytest.mark.gpu)],
    ids=str,
)
@pytest.mark.usefixtures("hopper", "only_attention_interpreted")
def test_shards_with_documents_dropout_and_remat_give_the_unsharded_gradients(settings, backward):
    config = GPTConfig(num_heads=2, width=32, attention_dropout=0.3, **settings)
    x, d_out = (reference.draw((2, 40, 32), "float16", seed) * 4 for seed in (0, 1))
    operands = x, np.arange(40, dtype=np.int32) // np.int32([[15], [30]]), jax.random.key(0), d_out
    run = jax.jit(gradients, static_argnames=("backward", "mesh"))
    got = run(layer_of(config, "hopper"), *operands, backward, mesh=mesh_of(jax.devices()[:2]))
    for name, want in run(layer_of(config, "xla"), *operands, "auto").items():
        mine, want = np.asarray(got[name], np.float64), np.asarray(want, np.float64)
        assert np.linalg.norm(mine - want) <= 2 * float(jnp.finfo("float16").eps) * np.linalg.norm(want), name


@pytest.mark.parametrize("rows", [1, 2], ids=["shared positions", "own positions"])
def test_a_packed_rotation_is_that_of_the_query_and_the_key(rows):
    projected = reference.draw((2, 5, 8 * 6), "float32", 0)
    angles = reference.draw((rows, 5, 1, 3), "float32", 3)
    rotation = Rotation(jnp.cos(angles), jnp.sin(angles))

    def by_halves(x):
        (first, second), (cos, sin) = jnp.split(x, 2, axis=-1), rotation
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def by_parts(x):
        query, key, value, _ = split_heads(x, 4, 2)
        return jnp.concatenate([by_halves(query), by_halves(key), value], 2).reshape(x.shape)

    got, pull = jax.vjp(lambda x: rotate(x, rotation, 6), projected)
    want, pull_parts = jax.vjp(by_parts, projected)
    np.testing.assert_allclose(got, want, atol=1e-6)
    np.testing.assert_allclose(*pull(projected[::-1]), *pull_parts(projected[::-1]), atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "length"),
    [(ROPE, 5), (NORMS, 5), pytest.param(NORMS, 128, marks=pytest.mark.exhaustive, id="on the kernels")],
    ids=str,
)
@pytest.mark.usefixtures("hopper")
def test_the_packed_layer_has_the_plain_layers_gradients_on_shards(settings, length, monkeypatch):
    config = GPTConfig(num_heads=2, width=128, **settings)
    layer = layer_of(config, None if length > 5 else "xla")
    for seed, norm in enumerate(filter(None, (layer.query_norm, layer.key_norm))):
        norm.weight[...] = reference.draw((64,), "float32", seed)
    x, d_out = (reference.draw((2, length, 128), "float16", seed) for seed in (0, 1))

    def run(layer, backend):
        def heads(layer, x):
            return layer(x, Context(backend, rotation_at(config, jnp.arange(length)[None])))[0].values

        if backend is SHARDED:
            specs = {"in_specs": (jax.P(), ROWS), "out_specs": ROWS}
            heads = jax.shard_map(heads, mesh=mesh_of(jax.devices()[:2]), **specs)
        traced = jax.jit(lambda *x: ((found := jax.vjp(heads, *x))[0], found[1](d_out))).trace(layer, x)
        return "head_norm_backward" in str(traced.jaxpr), jax.tree.leaves(traced.lower().compile()(layer, x))

    has_kernels, got = run(layer, SHARDED)
    assert has_kernels == (length > 5)
    monkeypatch.setattr(Attention, "_packs", False)
    layer.implementation = "xla"
    for mine, want in zip(got, run(layer, WHOLE)[1], strict=True):
        mine, want = np.asarray(mine, np.float64), np.asarray(want, np.float64)
        assert np.linalg.norm(mine - want) <= 2 * float(jnp.finfo("float16").eps) * np.linalg.norm(want)


def compiled_passes(settings, backward, shards):
    """The count of kernels, XLA's own passes that write an activation, and what ptxas said."""
    config = GPTConfig(num_heads=4, width=256, **settings)
    mesh = mesh_of(absent_gpu.devices("H100", shards))

    def shape(shape, dtype, spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    layer = jax.eval_shape(lambda: layer_of(config, None))
    layer = jax.tree.map(lambda x: shape(x.shape, x.dtype, jax.P()), layer)
    x = shape((4 * shards, 1024, 256), "float16", ROWS)
    step = jax.jit(
        lambda layer, x, d_out: gradients(layer, x, None, None, d_out, backward, mesh if shards > 1 else None)
    )
    text = step.lower(layer, x, x).compile({"xla_gpu_enable_triton_gemm": False}).as_text()
    passes = [
        dtype
        for dtype, sizes in re.findall(
            r"= (\w+)\[([\d,]+)\]\S* (?:fusion|copy)\(", text[text.index("ENTRY") :]
        )
        if math.prod(map(int, sizes.split(","))) >= math.prod(x.shape) // shards
    ]
    return text.count('custom_call_target="mosaic_gpu'), sorted(passes), absent_gpu.take_ptxas_report()


@pytest.fixture(scope="module")
def on_h100():
    with absent_gpu.process_for("H100") as run:
        yield run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "backward", "shards", "kernels", "passes"),
    [
        ({}, "recompute", 1, 3, []),
        pytest.param({}, "recompute", 2, 3, [], marks=pytest.mark.exhaustive),
        # RoPE each way, the zeroing of the sums, and the bias's own kernel
        pytest.param(ROPE, "atomic", 1, 3, ["f16", "f16", "f32"], marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_xla_copies_nothing_between_the_projection_and_the_kernels(
    on_h100, settings, backward, shards, kernels, passes
):
    *found, ptxas = on_h100(compiled_passes, settings, backward, shards)
    assert found == [kernels, passes]
    assert "Performance Loss" not in ptxas
    assert max(map(int, re.findall(r"(\d+) bytes spill stores", ptxas))) <= 64


@pytest.mark.exhaustive
def test_query_and_key_norms_take_one_kernel_each_way(on_h100):
    *found, _ = on_h100(compiled_passes, NORMS, "recompute", 1)
    assert found == [3 + 2 + 1, []]  # and the bias's own
