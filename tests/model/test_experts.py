"""The router and the experts' layer by themselves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxattn
from jaxattn.model import router

SMALL = {"vocab_size": 16, "num_layers": 1, "num_heads": 1, "width": 8, "num_experts": 4}


def test_ranking_by_comparison_is_top_k():
    x = np.random.default_rng(0).integers(-2, 3, (50, 9)).astype(np.float32)  # many ties
    x[0], x[1, ::2] = np.nan, -np.inf
    np.testing.assert_array_equal(jax.jit(router._largest, static_argnums=1)(x, 5), jax.lax.top_k(x, 5)[1])


def test_padding_reads_no_expert_and_a_nan_stays_in_its_token():
    layer = jaxattn.GPT(jaxattn.GPTConfig(**SMALL), rngs=nnx.Rngs(0)).blocks[0].mlp
    x, run = np.random.default_rng(0).standard_normal((1, 6, 8), np.float32), jax.jit(type(layer).__call__)
    (whole, _), routing = run(layer, x, np.ones((1, 6), bool))
    unused = np.setdiff1d(range(4), routing.experts[0])
    (spoilt, _), _ = run(layer, np.where(np.arange(6)[:, None] == 3, np.nan, x), np.ones((1, 6), bool))
    np.testing.assert_array_equal(np.delete(spoilt, 3, 1), np.delete(whole, 3, 1))
    layer.experts.up.weight[...] = layer.experts.up.weight[...].at[unused].set(jnp.nan)
    (first, _), _ = run(layer, x, np.arange(6)[None] < 1)
    np.testing.assert_array_equal(first, whole * (np.arange(6) < 1)[None, :, None].astype(np.float32))


def test_any_module_may_stand_in_for_the_router_and_the_shared_gate():
    config, rngs = jaxattn.GPTConfig(**SMALL, shared_expert_width=8, shared_expert_gate=True), nnx.Rngs(0)
    layer, x = jaxattn.GPT(config, rngs=rngs).blocks[0].mlp, np.ones((1, 2, 8), np.float32)
    run = jax.jit(type(layer).__call__)
    before = run(layer, x, None)[0].values
    layer.router.logits = nnx.LoRA(8, 2, 4, base_module=layer.router.logits, rngs=rngs)
    layer.shared_gate = nnx.LoRA(8, 2, 1, base_module=layer.shared_gate, rngs=rngs)
    np.testing.assert_allclose(run(layer, x, None)[0].values, before, atol=1e-7)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts": None, "expert_width": 8}, "needs num_experts"),
        ({"experts_per_token": 5}, "there are 4"),
        ({"router_groups": 2, "experts_per_token": 3}, "there are 2"),
        ({"router_groups": 3}, "must divide"),
        ({"router_groups": 4}, "2 or more"),
        ({"dense_layers": [1]}, "names layer 1"),
        ({"shared_expert_gate": True}, "needs shared_expert_width"),
        ({"swiglu_limit": 7}, "needs gated_mlp"),
    ],
)
def test_bad_configs(changes, message):
    with pytest.raises(jaxattn.InputError, match=message):
        jaxattn.GPTConfig(**SMALL | changes)
