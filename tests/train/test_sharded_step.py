"""On any mesh, the loss and every gradient are those of the unsharded model."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxattn import GPTConfig
from jaxattn.model.weights import abstract_model, named_weights, with_weights
from jaxattn_train.config import TrainConfig
from jaxattn_train.data.batches import IGNORED, Batch
from jaxattn_train.data.documents import positions_and_documents
from jaxattn_train.distributed.mesh import AXES
from jaxattn_train.distributed.placement import Placement
from jaxattn_train.optimizer import make_optimizer, make_schedule
from jaxattn_train.step import Learner, TrainState
from tests.train.tiny import as_users_run_it

ROWS, LENGTH, END = 4, 16, 0
GPT2 = GPTConfig(
    vocab_size=11, context_length=LENGTH, num_layers=1, num_heads=8, width=16, attention_dropout=0.2
)
MODELS = {
    "gpt2": GPT2,
    "llama": dataclasses.replace(
        GPT2,
        num_layers=2,
        num_kv_heads=2,
        head_dim=4,
        position_encoding="rope",
        norm="rms",
        gated_mlp=True,
        bias=False,
        tie_embeddings=False,
        attention_dropout=None,
    ),
}
KEY = np.array([0, 7], np.uint32)


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with as_users_run_it():
        yield


def learner_on(shape, data, context, strategy="ring", *, fsdp=False, remat=False, parts=1, dtype="float32"):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[: data * context], (data, context)), AXES)
    return Learner(
        model=abstract_model(shape, dtype=dtype),
        optimizer=make_optimizer(TrainConfig(), jnp.dtype(dtype)),
        schedule=make_schedule(TrainConfig()),
        accumulation_steps=parts,
        placement=Placement(mesh, strategy, fsdp),
        remat=remat,
    )


def random_weights(shape):
    """Far larger than a new model's, whose attention is so even that positions would hardly matter."""
    rng = np.random.default_rng(0)
    shapes = named_weights(abstract_model(shape))
    return {name: rng.normal(x.ndim == 1, 0.3, x.shape).astype(np.float32) for name, x in shapes.items()}


def uneven_batch(*, packed=False):
    """Its shards count unequal numbers of targets, and some none."""
    tokens = np.random.default_rng(1).integers(11, size=(ROWS, LENGTH + 1), dtype=np.int32)
    targets = tokens[:, 1:].copy()
    targets[0], targets[1, 3:] = IGNORED, IGNORED
    return Batch(tokens[:, :-1], targets, *(positions_and_documents(tokens[:, :-1] == END) if packed else ()))


@functools.cache
def unsharded(shape):
    """The plainest formula, on the model as a user calls it."""

    def loss(weights, batch):
        model = with_weights(abstract_model(shape), weights)
        logits = model(batch.tokens, positions=batch.positions, segment_ids=batch.documents, dropout_rng=KEY)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(batch.targets, 0))
        return losses.mean(where=batch.targets != IGNORED)

    return jax.jit(jax.value_and_grad(loss))


def assert_matches_unsharded(learner, batch):
    shape, placement = learner.model.config, learner.placement
    weights = random_weights(shape)
    placed = placement.place(weights), placement.place_batch(batch, len(batch.tokens))
    loss, grads = jax.jit(learner.losses_and_grads)(*placed, KEY)
    wanted_loss, wanted = unsharded(shape)(weights, batch)
    np.testing.assert_allclose(loss.cross_entropy, wanted_loss, rtol=2e-6)
    assert grads.keys() == wanted.keys()
    for name, grad in jax.device_get(wanted).items():
        assert np.abs(grad).max() > 0
        np.testing.assert_allclose(grads[name], grad, rtol=0, atol=2e-5 * np.abs(grad).max(), err_msg=name)
    return grads


def exhaustive(*case):
    return pytest.param(*case, marks=pytest.mark.exhaustive)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "data", "context", "model", "options"),
    [
        ("ring", 1, 2, "gpt2", ""),
        exhaustive("ring", 2, 2, "gpt2", "fsdp"),
        exhaustive("ring", 1, 8, "llama", "packed"),
        ("ring", 2, 4, "llama", "packed fsdp remat parts"),
        exhaustive("all_gather", 1, 2, "llama", "packed remat"),
        ("all_gather", 2, 2, "gpt2", "fsdp"),
        exhaustive("all_gather", 1, 8, "llama", "packed fsdp"),
        exhaustive("ulysses", 1, 2, "gpt2", "remat"),
        exhaustive("ulysses", 1, 4, "llama", "packed fsdp"),
        ("ulysses", 2, 4, "llama", "packed"),
        ("ring", 4, 1, "gpt2", "fsdp"),
        exhaustive("ring", 1, 1, "gpt2", "remat"),
    ],
)
def test_the_loss_and_every_gradient_are_the_unsharded_ones(strategy, data, context, model, options):
    fsdp, remat, parts = "fsdp" in options, "remat" in options, 2 if "parts" in options else 1
    learner = learner_on(MODELS[model], data, context, strategy, fsdp=fsdp, remat=remat, parts=parts)
    grads = assert_matches_unsharded(learner, uneven_batch(packed="packed" in options))
    for grad in grads.values():
        shares = data * context if fsdp and grad.ndim == 2 else 1
        assert grad.addressable_data(0).size * shares == grad.size


def test_one_target_on_one_of_two_shards_gives_the_unsharded_gradient():
    batch = uneven_batch()
    batch.targets[:] = IGNORED
    batch.targets[2, 9] = 5
    assert_matches_unsharded(learner_on(GPT2, 1, 2), batch)


def test_tokens_labels_positions_and_documents_are_reordered_alike():
    tokens = np.arange(8, dtype=np.int32)[None]
    placement = learner_on(GPT2, 1, 2).placement
    batch = placement.place_batch(Batch(tokens, tokens + 1, *positions_and_documents(tokens == 3)), 1)
    first, second = ([x.addressable_data(shard).tolist()[0] for x in batch] for shard in range(2))
    assert first == [[0, 1, 6, 7], [1, 2, 7, 8], [0, 1, 2, 3], [0, 0, 1, 1]]
    assert second == [[2, 3, 4, 5], [3, 4, 5, 6], [2, 3, 0, 1], [0, 0, 1, 1]]
    assert placement.place_batch(Batch(tokens, tokens), 1).positions.tolist() == [[0, 1, 6, 7, 2, 3, 4, 5]]


def test_packed_documents_cost_what_they_cost_apart():
    learner, weights = learner_on(GPT2, 1, 2), random_weights(GPT2)
    tokens = np.array([[3, 1, END, 4, 1, 5, 9, 2]], np.int32)
    targets = np.roll(tokens, -1)
    packed = learner.placement.place_batch(Batch(tokens, targets, *positions_and_documents(tokens == END)), 1)
    total, count = jax.jit(learner.evaluate)(weights, packed)

    apart = Batch(np.zeros((2, 5), np.int32), np.full((2, 5), IGNORED, np.int32))
    for rows, joined in zip(apart[:2], (tokens, targets), strict=True):
        rows[0, :3], rows[1] = joined[0, :3], joined[0, 3:]
    wanted, _ = jax.jit(dataclasses.replace(learner, placement=None).evaluate)(weights, apart)
    assert count == 8
    np.testing.assert_allclose(total, wanted, rtol=2e-6)


@pytest.mark.parametrize(
    ("rates", "silenced"),
    [
        ({"embedding_dropout": 0.5}, ()),
        slow({"dropout": 0.5, "embedding_dropout": 0.0}, "blocks.0.attention.output"),
        slow({"dropout": 0.5, "embedding_dropout": 0.0}, "blocks.0.mlp.down"),
    ],
)
def test_no_two_shards_drop_alike(rates, silenced):
    """All tokens and positions are equal, so only dropout tells one shard's loss from another's."""
    shape = dataclasses.replace(GPT2, attention_dropout=0.0, **rates)
    learner, weights = learner_on(shape, 2, 2, "ulysses"), random_weights(shape)
    weights |= {name: 0 * weight for name, weight in weights.items() if name.startswith(silenced)}
    loss = functools.partial(jax.jit(lambda *x: learner.losses_and_grads(*x, KEY)[0].cross_entropy), weights)
    ones, losses = np.ones((2, LENGTH), np.int32), []
    for row, column in ((0, 0), (0, LENGTH // 2), (1, 0), (1, LENGTH // 2)):
        targets = np.full_like(ones, IGNORED)
        targets[row, column] = 1
        documents = np.cumsum(ones, axis=1, dtype=np.int32)
        losses.append(float(loss(learner.placement.place_batch(Batch(ones, targets, ones, documents), 2))))
    assert np.diff(np.sort(losses)).min() > 1e-3


@pytest.mark.slow
def test_an_overflow_on_one_device_of_two_skips_the_step_on_both():
    learner, weights = learner_on(GPT2, 2, 1, fsdp=True, dtype="float16"), random_weights(GPT2)
    batch = uneven_batch(packed=True)
    batch.positions[:] = 0
    batch.positions[3, 5] = 15  # only the second device reads this row, and only it holds it
    weights["position_embedding.weight"][15] = np.inf
    before = jax.device_get(TrainState(weights, jax.jit(learner.optimizer.init)(weights)))
    placed = learner.placement.place(before), learner.placement.place_batch(batch, ROWS)
    after, metrics = jax.jit(learner.train_step)(*placed, KEY, 1)
    assert [float(shard.data) for shard in after.opt_state.scale.addressable_shards] == [2.0**14] * 2
    assert metrics["skipped"] == 1
    jax.tree.map(np.testing.assert_array_equal, after.weights, before.weights)
    jax.tree.map(np.testing.assert_array_equal, after.opt_state.inner_state, before.opt_state.inner_state)


@pytest.mark.exhaustive
@pytest.mark.parametrize("context", [1, 2])
def test_padding_does_not_bring_longropes_long_factors(context):
    scaling = {"rope_short_factors": (1.0, 1.0), "rope_long_factors": (3.0, 9.0), "rope_original_context": 8}
    shape = dataclasses.replace(MODELS["llama"], rope_scaling="longrope", rope_factor=2.0, **scaling)
    learner, weights, (tokens, targets, *_) = (
        learner_on(shape, 1, context),
        random_weights(shape),
        uneven_batch(),
    )
    short = Batch(tokens[2:, :6], targets[2:, :6])
    padded = Batch(
        *(
            np.pad(x, ((0, 0), (0, 10)), constant_values=fill)
            for x, fill in zip(short, (0, IGNORED), strict=False)
        )
    )
    total, count = jax.jit(learner.evaluate)(weights, learner.placement.place_batch(padded, 2))
    np.testing.assert_allclose(total / count, unsharded(shape)(weights, short)[0], rtol=2e-6)
