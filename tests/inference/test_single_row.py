"""What the persistent kernel is given for a single row: which blocks, and which of the engine's pages."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.engine import programs
from jaxattn.engine.programs import Cache, Pool
from jaxattn.model.weights import FlatModel
from tests.inference.test_decoding import (
    kernels,
    llama,
    operands,
    plain,
    random_model,
    run,
    xla_attention,  # noqa: F401
)
from tests.kernels.conftest import hopper  # noqa: F401

pytestmark = pytest.mark.usefixtures("hopper", "xla_attention")


@pytest.mark.parametrize(
    ("changes", "expected_kernels"),
    [
        ({"norm_eps": 4.0}, 0),
        pytest.param({"activation": "tanh"}, 5, marks=pytest.mark.exhaustive),
        pytest.param({"norm": "layer"}, 5, marks=pytest.mark.exhaustive),
    ],
)
def test_a_block_from_another_model_keeps_its_arithmetic(changes, expected_kernels):
    sources = [random_model(llama(num_layers=1, **x), jnp.bfloat16) for x in ({}, changes)]
    twins = [[plain(x, dtype) for x in sources] for dtype in (jnp.float32, jnp.bfloat16)]
    found = []
    for model, other in (*twins, sources):
        model.blocks[0] = other.blocks[0]
        tokens, *caches, lengths, active = operands(sources[0], [5], [True])
        caches = jax.tree.map(lambda x: x.astype(model.dtype), caches)  # noqa: B023
        found.append(run(model, tokens, *caches, lengths, active)[0])
    exact, rounded, ours = found
    assert np.linalg.norm(ours - exact) <= 1.5 * np.linalg.norm(rounded - exact)
    assert kernels(sources[0]) == expected_kernels


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("row", "expected"),  # id, position, slot, pages, is_long; and the layer, page and slot of each write
    [([7, 16, 1, 4, 3, 0], [[0, 3, 0], [1, 4, 0]]), ([0, 0, 2, 5, 5, 0], [])],
)
def test_the_engine_s_row_writes_its_own_slot_in_each_pool_and_padding_none(row, expected):
    model = random_model(llama(sliding_window=4, window_layers=(0,)), jnp.bfloat16)
    layers = np.random.default_rng(0).standard_normal((2, 2, 5, 16, 1, 64)).astype(jnp.bfloat16)
    tables = [np.int32([[3, 0], [2, 0]]), np.int32([[1, 0], [0, 0]])]

    def decode(model):
        def step(cache):
            static = {"pools": (Pool(5, None), Pool(4, 4)), "budget": 4, "vocab_size": 72}
            return programs.decode(
                FlatModel.of(model), cache, jnp.int32([3, 5]), jnp.array([row]).T, **static
            )

        traced = jax.jit(step).trace(cache := Cache([tuple(x) for x in layers.astype(model.dtype)], tables))
        _, cache, logits, _ = traced.lower().compile()(cache)
        launches = sum(eqn.params.get("name") == "_launch" for eqn in traced.jaxpr.eqns)
        return launches, np.asarray(cache.layers).astype(np.float32), np.asarray(logits.raw)

    launches, *fused = decode(model)
    assert launches == 1
    assert np.argwhere((fused[0] != layers.astype(np.float32)).any((1, 4, 5))).tolist() == expected
    if expected:
        (_, *exact), (_, *rounded) = (decode(plain(model, x)) for x in (jnp.float32, jnp.bfloat16))
        for ours, theirs, wanted in zip(fused, rounded, exact, strict=True):
            assert np.linalg.norm(ours - wanted) <= 1.5 * np.linalg.norm(theirs - wanted)


@pytest.mark.parametrize("batch", [1, 2])
def test_64_bit_mode_takes_the_plain_path(batch):
    model = random_model(llama(num_layers=1), jnp.bfloat16)
    with jax.enable_x64():
        assert kernels(model, batch) == 0
