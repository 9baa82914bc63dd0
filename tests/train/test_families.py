"""Training with context parallelism through `triton` and `turing`: on the cards, else in interpreters."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn.model.weights import abstract_model
from jaxattn_train.data.batches import Batch
from jaxattn_train.data.documents import positions_and_documents
from jaxattn_train.distributed.mesh import AXES
from jaxattn_train.distributed.placement import Placement
from tests.kernels import reference
from tests.kernels.conftest import ON_GPU, family, only_attention_interpreted, triton, turing  # noqa: F401
from tests.kernels.families import dtype_for, on, traced_passes
from tests.train.test_sharded_step import END, KEY, MODELS, learner_on, random_weights
from tests.train.tiny import exhaustive

pytestmark = pytest.mark.usefixtures("only_attention_interpreted")

LENGTH, LOSS_SCALE = 64, np.float32(256)
SHAPE = dataclasses.replace(
    MODELS["llama"],
    context_length=LENGTH,
    num_layers=1,
    num_heads=2,
    num_kv_heads=1,
    head_dim=16,
)


def loss_and_grads(implementation, dtype, shards):
    tokens = np.random.default_rng(1).integers(1, 11, size=(1, LENGTH + 1), dtype=np.int32)
    tokens[0, 40] = END  # each rank still runs a kernel a step, as Mosaic's interpreter needs
    batch = Batch(tokens[:, :-1], tokens[:, 1:], *positions_and_documents(tokens[:, :-1] == END))
    placement = Placement(jax.sharding.Mesh([jax.devices()[:shards]], AXES), "ring", False)
    model = abstract_model(SHAPE, dtype=dtype, implementation=implementation)
    learner = dataclasses.replace(learner_on(SHAPE, 1, 1), model=model, placement=placement)
    placed = placement.place(random_weights(SHAPE)), placement.place_batch(batch, 1)
    with jax.numpy_dtype_promotion("standard"):
        losses, grads = jax.device_get(jax.jit(learner.losses_and_grads)(*placed, KEY, LOSS_SCALE))
    return losses.cross_entropy, grads


@pytest.mark.parametrize("family", [on("triton"), exhaustive("turing")], indirect=True)
def test_a_sharded_step_is_as_near_to_float32_as_one_on_xla(family):  # noqa: F811
    """A single card holds a single shard. The next test plays a whole ring on it."""
    shards = min(jax.device_count(), 2)
    with traced_passes(family, "xla") as passes:
        loss, grads = loss_and_grads(family, "float16", shards)
    assert {x[:2] for x in passes} == {(family, "forward"), (family, "backward")}
    assert max(keys for *_, keys in passes) == LENGTH // shards

    (exact_loss, exact), (_, rounded) = (loss_and_grads("xla", dtype, 1) for dtype in ("float32", "float16"))
    assert loss == pytest.approx(exact_loss, rel=2e-3)
    for name, wanted in exact.items():
        ours, theirs = (np.linalg.norm(x[name] - wanted) for x in (grads, rounded))
        assert ours <= 2 * theirs + jnp.finfo(jnp.float16).eps * np.linalg.norm(wanted), name


@pytest.mark.parametrize(
    "family",
    [on(name, interpreted=False) for name in ("triton", "turing")]
    + [pytest.param("xla", marks=pytest.mark.slow)],
    indirect=True,
)
def test_a_ring_whose_ranks_share_one_device_meets_the_contract(family):  # noqa: F811
    ranks, length = 2, 1200 if ON_GPU else 64
    arrays = reference.operands(1, length, length, 4, 2, 64, dtype_for(family))
    cotangents, ids = reference.cotangents_for(arrays["query"]), np.arange(length)[None] * 3 // (2 * length)

    def on_rank(arrays, cotangents, ids):
        def attend(arrays):
            options = {"is_causal": True, "implementation": family, "return_residual": True}
            return jaxattn.ring_attention(
                **arrays, axis_name="r", layout="zigzag", segment_ids=ids, **options
            )

        return reference.with_gradients(attend, arrays, cotangents)

    def play(*whole):
        dealt = jax.tree.map(
            lambda x: jnp.stack(jnp.split(jaxattn.to_zigzag(x, shards=ranks), ranks, 1)), whole
        )
        results = jax.vmap(on_rank, axis_name="r")(*dealt)
        return jax.tree.map(lambda x: jaxattn.from_zigzag(jnp.concatenate(x, 1), shards=ranks), results)

    with traced_passes(*{family, "xla"}) as passes:
        got = jax.device_get(jax.jit(play)(arrays, cotangents, ids))
    assert {x[:2] for x in passes} == {(family, "forward"), (family, "backward")}
    wanted = reference.references(arrays | {"is_causal": True, "segment_ids": ids}, cotangents)
    reference.assert_within_contract(got, *wanted)
