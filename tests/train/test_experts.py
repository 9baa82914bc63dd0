"""Training a mixture of experts: the balancing loss, the load, and the same step on any mesh."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxattn.model.backends import WholeSequence
from jaxattn.model.weights import abstract_model, with_weights
from jaxattn_train.config import OptimizerConfig, TrainConfig
from jaxattn_train.data.batches import IGNORED
from jaxattn_train.optimizer import make_optimizer
from jaxattn_train.step import TrainState
from tests.train.test_sharded_step import KEY, MODELS, exhaustive, learner_on, random_weights, uneven_batch
from tests.train.tiny import as_users_run_it

SHAPE = dataclasses.replace(MODELS["llama"], num_experts=8, expert_width=8, dense_layers=(0,), mlp_bias=True)
WEIGHT = 0.5


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with as_users_run_it():
        yield


def objective(weights, batch, parts):
    """Switch Transformer's formula for each microbatch, on the tokens up to each row's last target."""
    model = with_weights(abstract_model(SHAPE), weights)
    x, kept = model.forward(batch.tokens, batch.positions, WholeSequence(batch.documents))
    logits, is_target = model.logits(model.normalise(x)), batch.targets != IGNORED
    entropy = optax.softmax_cross_entropy_with_integer_labels(logits, np.maximum(batch.targets, 0))[is_target]
    counted, (experts, _, probabilities) = is_target[:, ::-1].cumsum(1)[:, ::-1] > 0, kept[1].routing
    balance = 0
    for part in range(parts):
        own = (counted & (np.arange(len(counted)) % parts == part)[:, None]).ravel()
        shares = jax.nn.one_hot(experts[own], 8).mean((0, 1))
        balance += 8 * shares @ probabilities[own].mean(0) / parts
    counts = jnp.bincount(experts[counted.ravel()].ravel(), length=8)
    return entropy.mean() + WEIGHT * balance, (entropy.mean(), balance, counts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "context", "parts", "options"),
    [
        (2, 2, 2, {"fsdp": True, "remat": True}),
        exhaustive(1, 4, 1, {}),
        exhaustive(0, 0, 1, {}),
        exhaustive(0, 0, 2, {}),
    ],
)
def test_the_losses_and_gradients_are_the_plain_ones(data, context, parts, options):
    batch, weights = uneven_batch(packed=True), random_weights(SHAPE)
    learner = learner_on(SHAPE, data or 1, context or 1, parts=parts, **options)
    placement = learner.placement if data else None
    placed = (placement.place(weights), placement.place_batch(batch, 4)) if data else (weights, batch)
    learner = dataclasses.replace(learner, balance_weight=WEIGHT, placement=placement)
    losses, grads = jax.jit(learner.losses_and_grads)(*placed, KEY)
    plain = jax.grad(functools.partial(objective, batch=batch, parts=parts), has_aux=True)
    wanted, (entropy, balance, counts) = jax.device_get(jax.jit(plain)(weights))
    np.testing.assert_allclose([losses.cross_entropy, losses.balance.loss], [entropy, balance], rtol=2e-6)
    np.testing.assert_array_equal(losses.balance.counts, counts[None])
    for name, grad in wanted.items():
        assert np.abs(grad).max() > 0
        np.testing.assert_allclose(grads[name], grad, rtol=0, atol=2e-5 * np.abs(grad).max(), err_msg=name)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_loss_evens_the_load_out(dtype):
    shape = dataclasses.replace(SHAPE, router_bias=True)
    optimizer = make_optimizer(TrainConfig(optimizer=OptimizerConfig(learning_rate=5e-3)), jnp.dtype(dtype))

    def last_metrics(weight):

        learner = dataclasses.replace(
            learner_on(shape, 2, 1, fsdp=True, dtype=dtype), optimizer=optimizer, balance_weight=weight
        )
        weights = random_weights(shape)
        weights["blocks.1.mlp.router.logits.bias"][0] += 4  # a favourite
        state = learner.placement.place(TrainState(weights, learner.optimizer.init(weights)))
        batch, step = learner.placement.place_batch(uneven_batch(), 4), jax.jit(learner.train_step)
        for number in range(300):
            state, metrics = jax.block_until_ready(step(state, batch, KEY, number))
        return jax.device_get(metrics)

    free, balanced = last_metrics(0.0), last_metrics(1.0)
    assert 1 <= balanced["expert_load_max"] < 0.7 * free["expert_load_max"]
    assert balanced["balance_loss"] < 1.1 < free["balance_loss"]
    assert balanced["expert_load_min"] > free["expert_load_min"]
    assert balanced.get("skipped", 0) < 10
