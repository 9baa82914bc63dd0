"""Under each mix of data, context and tensor parallelism, a step is the one that a single device takes."""

import collections
import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn.model.splits import plan_splits
from jaxattn.model.weights import abstract_model, named_weights
from jaxattn_train.compiling import state_shapes
from jaxattn_train.config import OptimizerConfig, TrainConfig
from jaxattn_train.distributed.mesh import choose_mesh
from jaxattn_train.distributed.placement import Placement
from jaxattn_train.optimizer import make_optimizer, make_schedule
from jaxattn_train.step import Learner, TrainState
from tests.train.test_sharded_step import KEY, LENGTH, ROWS, random_weights, uneven_batch
from tests.train.test_sharded_step import MODELS as PLAIN
from tests.train.tiny import TinyRun, as_users_run_it, exhaustive

pytestmark = pytest.mark.slow

LLAMA = dataclasses.replace(PLAIN["llama"], num_heads=16, num_kv_heads=8)
MODELS = {
    "gpt2": dataclasses.replace(PLAIN["gpt2"], attention_dropout=None),
    "llama": LLAMA,
    "experts": dataclasses.replace(
        LLAMA, num_experts=8, dense_layers=(0,), bias=True, shared_expert_width=8, attention_sinks=True
    ),
    "latent": dataclasses.replace(
        LLAMA, num_kv_heads=None, head_dim=8, rope_dim=4, kv_latent_dim=8, query_latent_dim=12, num_layers=1
    ),
    "norms": dataclasses.replace(
        LLAMA, qk_norm=True, qk_norm_across_heads=True, norm_placement="both", logit_soft_cap=3.0
    ),
    "layer inputs": dataclasses.replace(LLAMA, qk_norm=True, layer_input_width=4, shared_kv_layers=1),
}


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with as_users_run_it():
        yield


def learner_on(shape, data, context, tensor, options=""):
    config = TrainConfig(
        **{"data_parallel": data, "context_parallel": context, "tensor_parallel": tensor},
        context_strategy=next((x for x in ("ulysses", "all_gather") if x in options), "ring"),
        optimizer=OptimizerConfig(name="muon" if "muon" in options else "adamw", warmup_steps=0, eps=1e-3),
    )
    model, mesh = abstract_model(shape), choose_mesh(config, jax.devices("cpu"), length=LENGTH, heads=16)
    placement = Placement(mesh, config.context_strategy, "fsdp" in options, plan_splits(model, tensor))
    return Learner(
        model=model,
        optimizer=make_optimizer(config, jnp.dtype("float32"), model, placement),
        schedule=make_schedule(config),
        accumulation_steps=2 if "parts" in options else 1,
        placement=placement,
        remat="remat" in options,
        sparse_targets="sparse" in options,
        balance_weight=0.1,
    )


def gradients_and_update(learner, options):
    placement, weights = learner.placement, random_weights(learner.model.config)
    state = placement.place(TrainState(weights, jax.device_get(jax.jit(learner.optimizer.init)(weights))))
    batch = placement.place_batch(uneven_batch(packed="packed" in options), ROWS)

    @jax.jit
    def run(state, batch):
        losses, grads = learner.losses_and_grads(state.weights, batch, KEY)
        return losses, grads, learner.optimizer.update(grads, state.opt_state, state.weights)[0]

    return jax.device_get(placement.as_stored(run(state, batch), use_up=True))


@pytest.mark.parametrize(
    ("model", "data", "context", "tensor", "options"),
    [
        ("experts", 2, 2, 2, "fsdp muon"),
        exhaustive("gpt2", 1, 1, 2, ""),
        exhaustive("gpt2", 1, 1, 8, "sparse"),
        exhaustive("gpt2", 4, 1, 2, "fsdp remat"),
        exhaustive("gpt2", 2, 1, 4, "parts"),
        exhaustive("llama", 1, 1, 8, "muon fsdp"),
        exhaustive("llama", 1, 2, 4, "packed ulysses"),
        exhaustive("llama", 1, 4, 2, "packed fsdp"),
        exhaustive("llama", 2, 2, 2, "packed fsdp remat parts"),
        exhaustive("llama", 2, 2, 2, "all_gather muon"),
        exhaustive("experts", 1, 1, 8, "muon"),
        exhaustive("experts", 2, 1, 4, "remat parts"),
        exhaustive("latent", 1, 2, 4, "fsdp muon"),
        exhaustive("norms", 2, 1, 4, ""),
        exhaustive("layer inputs", 2, 2, 2, "fsdp"),
    ],
)
def test_the_losses_every_gradient_and_the_update_are_one_devices(model, data, context, tensor, options):
    losses, *got = gradients_and_update(learner_on(MODELS[model], data, context, tensor, options), options)
    wanted_losses, *wanted = gradients_and_update(learner_on(MODELS[model], 1, 1, 1, options), options)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=2e-6), losses, wanted_losses)
    # The update divides by the gradient's size, and Muon's by its small singular values.
    for ours, theirs, share in zip(got, wanted, (2e-5, 2e-3), strict=True):
        assert ours.keys() == theirs.keys()
        for name, x in theirs.items():
            assert np.abs(x).max() > 0
            np.testing.assert_allclose(ours[name], x, rtol=0, atol=share * np.abs(x).max(), err_msg=name)


def collectives(learner):
    """The arrays that the compiled step exchanges, by the operation and their shape."""
    batch = learner.placement.place_batch(uneven_batch(), ROWS)
    state = state_shapes(learner)
    step = jax.jit(learner.train_step, out_shardings=(learner.placement.shardings(state), None))
    text = step.lower(state, batch, KEY, 1).compile().as_text()
    text = re.sub(r".*'data'=1,'context'=1,.*\{'data','context'\}.*", "", text)  # over axes of size 1
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    found = re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", text)
    return collections.Counter(
        (kind, x) for shapes, kind in found for x in re.findall(r"\[([\d,]*)\]", shapes)
    )


@pytest.mark.parametrize("layers", [2, exhaustive(3)])
def test_the_step_has_two_all_reduces_a_sublayer_and_gathers_one_number_a_token(layers):
    found = collectives(learner_on(dataclasses.replace(LLAMA, num_layers=layers, width=24), 1, 1, 8))
    stream = sum(found.pop(("all-reduce", x), 0) for x in (f"{ROWS},{LENGTH},24", f"{ROWS * LENGTH},24"))
    assert stream == 4 * layers + 2  # and the embedding's, and that of the head's gradient
    assert found.pop(("all-gather", f"8,{ROWS * LENGTH}")) == 1
    assert found.pop(("all-reduce", "24")) == 2 * layers + 1  # the norms' gradients
    assert set(found) == {("all-reduce", "")}  # the loss and the gradient's norm


@pytest.mark.exhaustive
def test_other_axes_add_only_their_own_collectives():
    def kinds(*mesh):
        return {kind for kind, _ in collectives(learner_on(LLAMA, *mesh))}

    assert kinds(4, 1, 2) == {"all-reduce", "all-gather"}
    assert kinds(4, 1, 2, "fsdp") == {"all-reduce", "all-gather", "reduce-scatter"}
    assert kinds(2, 2, 2) == {"all-reduce", "all-gather", "collective-permute"}


@pytest.mark.exhaustive
def test_no_two_tensor_shards_drop_the_same_attention_weights():
    """All heads are equal, so only dropout tells one shard's gradient from another's."""
    learner = learner_on(PLAIN["gpt2"], 1, 1, 2)
    weights = learner.placement.place(random_weights(learner.model.config))
    weights |= {
        name: x.at[1].set(x[0]) for name, x in weights.items() if ".attention." in name and len(x) == 2
    }
    batch = learner.placement.place_batch(uneven_batch(), ROWS)
    first, second = jax.jit(learner.losses_and_grads)(weights, batch, KEY)[1]["blocks.0.attention.qkv.weight"]
    assert np.abs(first - second).max() > 0.1 * np.abs(first).max()


@pytest.mark.parametrize("optimizer", ["adamw", exhaustive("muon")])
def test_a_run_moves_between_meshes_and_stores_whole_weights(tmp_path_factory, optimizer):
    flags = ("--optimizer.name", optimizer, "--model.num-heads", 4, "--eval-every", 2, "--temperature", 0)
    moving, still = (TinyRun(tmp_path_factory.mktemp("mesh"), *flags) for _ in range(2))
    sample = still.train("--steps", 6, "--sample-tokens", 9).out.partition("Sample:")[2]
    moving.train("--steps", 2, "--tensor-parallel", 4)
    last = ("--steps", 6, "--tensor-parallel", 2, "--data-parallel", 2, "--fsdp", "--sample-tokens", 9)
    out = moving.train(*last, "--save-every", 3).out
    assert re.search(r"mesh +4 of 8 devices: 2 \(data\) x 1 \(context\) x 2 \(tensor\)", out)
    assert "Resuming from step 2" in out
    assert out.partition("Sample:")[2] == sample != ""
    for moved, wanted in zip(moving.rows(), still.rows(), strict=True):
        assert moved == pytest.approx(wanted, rel=1e-4)
    for folder in ("", "best"):
        ours, theirs = (named_weights(jaxattn.load(run.folder / folder)) for run in (moving, still))
        for name in (name for name in theirs if not name.endswith("qkv.bias")):  # the keys' gets only noise
            np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=1e-4, err_msg=name)


def test_the_shards_agree_on_a_whole_weights_gradient_to_the_bit():
    """A GPU's atomic additions differ in their last bits, and training would amplify that."""
    learner = learner_on(MODELS["gpt2"], 1, 1, 2)
    weights = learner.placement.place(random_weights(learner.model.config))
    table = weights["position_embedding.weight"]
    unlike = [x.data * (1 + 1e-4 * i) for i, x in enumerate(table.addressable_shards)]
    weights["position_embedding.weight"] = jax.make_array_from_single_device_arrays(
        table.shape, table.sharding, unlike
    )
    batch = learner.placement.place_batch(uneven_batch(), ROWS)
    grads = jax.jit(learner.losses_and_grads)(weights, batch, KEY)[1]
    for name in grads.keys() - learner.placement.splits.keys():
        np.testing.assert_array_equal(*(x.data for x in grads[name].addressable_shards), err_msg=name)
