"""A whole model with the fused kernels gives what it gives without, and asking for `xla` leaves none."""

import contextlib
import dataclasses

import jax
import numpy as np
import pytest

from jaxattn import GPTConfig
from jaxattn.model.weights import abstract_model, named_weights
from jaxattn_train.data.batches import IGNORED, Batch
from jaxattn_train.distributed.mesh import AXES
from jaxattn_train.distributed.placement import Placement
from tests.kernels.conftest import ON_GPU
from tests.kernels.interpreter import interpreted_hopper
from tests.train.test_sharded_step import KEY, learner_on, random_weights
from tests.train.tiny import as_users_run_it

SHAPE = GPTConfig(vocab_size=11, num_layers=1, num_heads=2, width=128, dropout=0.1)


def traced_gradient(shape, implementation):
    model = abstract_model(shape, dtype="bfloat16", implementation=implementation)
    ids = np.zeros((1, 128), np.int32)
    with as_users_run_it(), interpreted_hopper():
        learner = dataclasses.replace(learner_on(shape, 1, 1), model=model, placement=None)
        return str(jax.make_jaxpr(learner.losses_and_grads)(named_weights(model), Batch(ids, ids), KEY))


@pytest.mark.parametrize(
    ("implementation", "variable", "settings"),
    [("xla", "", {}), ("xla", "", {"qk_norm": True}), (None, "xla", {"position_encoding": "rope"})],
    ids=str,
)
def test_asking_for_xla_leaves_no_kernel_in_either_pass(monkeypatch, implementation, variable, settings):
    """The settings are the three ways in which the QKV projection gets its bias."""
    monkeypatch.setenv("JAXATTN_IMPLEMENTATION", variable)
    assert "gmem" not in traced_gradient(dataclasses.replace(SHAPE, **settings), implementation)


def test_the_argument_wins_over_the_variable(monkeypatch):
    monkeypatch.setenv("JAXATTN_IMPLEMENTATION", "xla")
    program = traced_gradient(dataclasses.replace(SHAPE, head_dim=4), "auto")  # attention is cheap to trace
    for kernel in ("norm_backward", "activation_backward", "cross_entropy", "column_sum"):
        assert f"name={kernel}" in program


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No fused kernel takes this call")
def test_a_step_in_parts_with_remat_has_the_gradients_of_plain_jax(monkeypatch):
    """No family takes this head dim, so only the fused passes differ."""
    monkeypatch.setattr("jaxattn.ops.dispatch.LEAST_ROWS", 1)
    shape = dataclasses.replace(SHAPE, context_length=4, head_dim=4, mlp_width=128, dropout=0.0)
    tokens = np.random.default_rng(0).integers(11, size=(2, 5), dtype=np.int32)
    batch = Batch(tokens[:, :-1], np.where(np.eye(2, 4), IGNORED, tokens[:, 1:]))
    placement = Placement(jax.sharding.Mesh([jax.devices()[:1]], AXES))
    operands = placement.place(random_weights(shape)), placement.place_batch(batch, 2), KEY

    def loss_and_grads(implementation):
        learner = learner_on(shape, 1, 1, remat=True, parts=2)
        model = abstract_model(shape, implementation=implementation)
        learner = dataclasses.replace(learner, model=model, placement=placement)
        traced = jax.jit(learner.losses_and_grads).trace(*operands)
        assert ("name=norm_backward" in str(traced.jaxpr)) == (implementation == "auto")
        return jax.device_get(traced.lower().compile()(*operands))

    card = contextlib.nullcontext() if ON_GPU else interpreted_hopper(detect_races=False)
    with jax.numpy_dtype_promotion("standard"), card:
        (loss, grads), (wanted_loss, wanted) = map(loss_and_grads, ("auto", "xla"))
    np.testing.assert_allclose(loss.cross_entropy, wanted_loss.cross_entropy, rtol=1e-5)
    for name, grad in wanted.items():
        np.testing.assert_allclose(grads[name], grad, rtol=0, atol=1e-4 * np.abs(grad).max(), err_msg=name)
