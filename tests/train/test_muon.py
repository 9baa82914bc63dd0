"""Muon against float64 NumPy, on one device and on a mesh, and through a run's whole life."""

import dataclasses
import json
import re
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxattn
from jaxattn import GPTConfig
from jaxattn.errors import InputError
from jaxattn.model.weights import abstract_model, named_weights
from jaxattn_train import muon
from jaxattn_train.command import parse_arguments
from jaxattn_train.distributed.mesh import AXES
from jaxattn_train.distributed.placement import Placement
from jaxattn_train.optimizer import make_optimizer, make_schedule, stored_parts
from tests.checkpoints.samples import logits_of
from tests.train.tiny import TinyRun, as_users_run_it, command, exhaustive, signal_at

RATE, DECAY, MOMENTUM = 0.01, 0.3, 0.8
CONFIG = parse_arguments(
    f"--optimizer.name muon --optimizer.schedule wsd --optimizer.warmup-steps 0 --optimizer.momentum "
    f"{MOMENTUM} --optimizer.learning-rate {RATE} --optimizer.weight-decay {DECAY} "
    "--optimizer.beta2 0.95".split()
)
GPT2 = GPTConfig(vocab_size=11, context_length=4, num_layers=1, num_heads=2, width=8)
ROPE = dataclasses.replace(GPT2, position_encoding="rope", gated_mlp=True, mlp_width=12)
KEYS, VALUES = [0, 1, 2, 3, 7, 8, 9, 10], [4, 5, 6, 11, 12, 13]  # of two heads


def runs_of(*sizes):
    return np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])


# Each model, and by hand the rows of each matrix in the weights that Muon must take.
MODELS = {
    "gpt2": (
        GPT2,
        {
            "attention.qkv": runs_of(8, 8, 8),
            "attention.output": runs_of(8),
            "mlp.up": runs_of(32),
            "mlp.down": runs_of(8),
        },
    ),
    "experts": (
        dataclasses.replace(
            ROPE,
            num_layers=3,
            num_kv_heads=1,
            num_experts=4,
            shared_expert_width=6,
            shared_expert_gate=True,
            tie_embeddings=False,
        ),
        {
            "attention.qkv": runs_of(8, 4, 4),
            "attention.output": runs_of(8),
            "mlp.experts.up": runs_of(12, 12),
            "mlp.experts.down": runs_of(8),
            "mlp.shared.up": runs_of(6, 6),
            "mlp.shared.down": runs_of(8),
        },
    ),
    "latent": (
        dataclasses.replace(
            ROPE, bias=False, head_dim=6, rope_dim=2, value_head_dim=3, kv_latent_dim=5, query_latent_dim=7
        ),
        {
            "attention.qkv": runs_of(7, 5, 2),
            "attention.query_up": runs_of(12),
            "attention.kv_up": [KEYS, VALUES],
            "attention.output": runs_of(8),
            "mlp.up": runs_of(12, 12),
            "mlp.down": runs_of(8),
        },
    ),
}


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with as_users_run_it():
        yield


def draw(model, seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=x.shape).astype(np.float32) for name, x in named_weights(model).items()}


def orthogonal(matrix):
    """Newton-Schulz is a polynomial in each singular value."""
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    values = values / np.linalg.norm(values, axis=-1, keepdims=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return 0.2 * max(matrix.shape[-2:]) ** 0.5 * (left * values[..., None, :]) @ right


def reference_updates(weights, all_grads, matrices):
    first, second = dict.fromkeys(weights, 0.0), dict.fromkeys(weights, 0.0)
    for step, grads in enumerate(all_grads, 1):
        norm = np.sqrt(sum(np.sum(grad.astype(np.float64) ** 2) for grad in grads.values()))
        updates = {}
        for name, weight in weights.items():
            grad = grads[name].astype(np.float64) / max(norm, 1)
            if parts := matrices.get(re.sub(r"blocks\.\d+\.(.*)\.weight", r"\1", name)):
                first[name] = MOMENTUM * first[name] + grad
                direction = grad + MOMENTUM * first[name]
                for rows in parts:
                    direction[..., rows, :] = orthogonal(direction[..., rows, :])
            else:
                first[name] = 0.9 * first[name] + 0.1 * grad
                second[name] = 0.95 * second[name] + 0.05 * grad**2
                direction = first[name] / (1 - 0.9**step) / (np.sqrt(second[name] / (1 - 0.95**step)) + 1e-8)
            decays = name.endswith(".weight") and "norm" not in name
            updates[name] = -RATE * (direction + DECAY * decays * weight)
        yield updates


def placement_on(data, context, fsdp):
    devices = np.reshape(jax.devices("cpu")[: data * context], (data, context))
    return Placement(jax.sharding.Mesh(devices, AXES), fsdp=fsdp)


def check_updates(name, placement=None):
    """Return the last state, and the compiled update's text."""
    shape, matrices = MODELS[name]
    model = abstract_model(shape)
    optimizer = make_optimizer(CONFIG, jnp.dtype("float32"), model, placement)
    weights, all_grads = draw(model, 0), [draw(model, seed) for seed in (1, 2, 3)]
    place = placement.place if placement else lambda tree: tree
    state = place(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(optimizer.init, weights)))
    shardings = placement.shardings((weights, state)) if placement else None
    update = jax.jit(optimizer.update, out_shardings=shardings)
    update = update.lower(place(weights), state, place(weights)).compile()
    for grads, wanted in zip(all_grads, reference_updates(weights, all_grads, matrices), strict=True):
        updates, state = update(place(grads), state, place(weights))
        for key in weights:
            np.testing.assert_allclose(updates[key], wanted[key], rtol=0, atol=1e-4 * RATE, err_msg=key)
    return state, update.as_text()


@pytest.mark.parametrize("name", [exhaustive("gpt2"), "experts", "latent"])
def test_updates_match_float64_and_each_weight_has_one_kind_of_state(name):
    stored = stored_parts(check_updates(name)[0])["optimizer"]
    shape, matrices = MODELS[name]
    taken = {f"blocks.{layer}.{module}.weight" for layer in range(shape.num_layers) for module in matrices}
    assert stored["momentum"].keys() == taken
    assert stored["mu"].keys() == stored["nu"].keys() == named_weights(abstract_model(shape)).keys() - taken


@pytest.mark.parametrize(
    ("data", "context", "fsdp"),
    [(2, 2, True), exhaustive(2, 1, False), exhaustive(4, 2, True), exhaustive(4, 2, False)],
)
def test_a_mesh_gives_the_same_updates_and_shares_the_work(data, context, fsdp):
    _, text = check_updates("experts", placement_on(data, context, fsdp))
    # The Gram matrices of the three layers' shared gates and values, of which a device has its share.
    grams = set(re.findall(r"f32\[([\d,]+),6,6\]\S* dot\(", text))
    assert max(np.prod(json.loads(f"[{batch}]")) for batch in grams) == 2 * -(-3 // (data * context))
    assert ("all-to-all(" in text, "all-gather(" in text) == (fsdp, not fsdp)


@pytest.mark.exhaustive
@pytest.mark.parametrize("devices", [1, 2])
def test_a_large_model_is_taken_a_few_layers_at_a_time(monkeypatch, devices):
    monkeypatch.setattr(muon, "_VALUES_AT_ONCE", 1)
    _, text = check_updates("experts", placement_on(devices, 1, True))
    assert set(re.findall(r"f32\[([\d,]+),6,6\]\S* dot\(", text)) <= {"2", "1,2"}


def test_bfloat16_stays_near_float64_for_tiny_gradients_and_leaves_an_unused_expert_at_zero():
    grads = 1e-6 * np.random.default_rng(0).normal(size=(3, 32, 96))
    grads[2] = 0
    name = "blocks.0.mlp.experts.down.weight"
    iteration = muon.Muon({name: muon.Packing((32,))}, jnp.dtype("bfloat16"))
    update = np.asarray(jax.jit(iteration.orthogonalised)({name: grads.astype(np.float32)})[name])
    wanted = orthogonal(grads[:2])
    assert np.linalg.norm(update[:2] - wanted) < 0.1 * np.linalg.norm(wanted)
    values = np.linalg.svd(update[:2], compute_uv=False) / (0.2 * 96**0.5)
    assert 0.6 < values.min() < values.max() < 1.25  # five steps come no closer to 1
    assert update.dtype == np.float32
    assert not update[2].any()


def test_layers_without_keys_or_values_have_no_empty_matrix():
    shape = dataclasses.replace(ROPE, num_layers=2, shared_kv_layers=1, global_keys_as_values=True)
    packings = muon.packings_of(abstract_model(shape))
    assert [packings[f"blocks.{layer}.attention.qkv.weight"].rows for layer in (0, 1)] == [(8, 8), (8,)]


def test_a_skipped_step_changes_nothing_and_the_loss_scale_leaves_no_trace():
    model = abstract_model(GPT2)
    optimizer = make_optimizer(CONFIG, jnp.dtype("float16"), model)
    weights, all_grads, update = draw(model, 0), [draw(model, 1), draw(model, 2)], jax.jit(optimizer.update)
    state = jax.jit(optimizer.init)(weights)
    for grads, wanted in zip(
        all_grads, reference_updates(weights, all_grads, MODELS["gpt2"][1]), strict=True
    ):
        updates, state = update(optax.tree.scale(float(state.scale), grads), state, weights)
        jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=0, atol=1e-4 * RATE), updates, wanted)
        overflowed = grads | {"blocks.0.mlp.up.weight": np.full((32, 8), np.inf, np.float32)}
        before, (updates, state) = state, update(overflowed, state, weights)
        jax.tree.map(np.testing.assert_array_equal, state.inner_state, before.inner_state)
        assert not any(np.any(np.asarray(x)) for x in updates.values())


def test_the_models_shapes_decide_what_decays_and_not_the_arrays():
    config = parse_arguments(f"--optimizer.warmup-steps 0 --optimizer.learning-rate {RATE}".split())
    optimizer = make_optimizer(config, jnp.dtype("float32"), abstract_model(GPT2))
    weights = {name: np.ones((1, 1), np.float32) for name in ("final_norm.weight", "token_embedding.weight")}
    updates, _ = optimizer.update(jax.tree.map(np.zeros_like, weights), optimizer.init(weights), weights)
    assert [updates[name].item() for name in weights] == pytest.approx([0, -0.1 * RATE])


def wsd(flags, steps):
    fixed = "--optimizer.schedule wsd --optimizer.learning-rate 1 --optimizer.final-fraction 0.2"
    return np.asarray(make_schedule(parse_arguments(f"{fixed} {flags}".split()))(np.array(steps)))


def test_wsd_warms_up_holds_and_decays_and_more_steps_only_lengthen_the_hold():
    flags = "--optimizer.warmup-steps 9 --steps"
    rates = wsd(f"{flags} 100", [0, 4, 9, 80, 85, 100, 500])
    np.testing.assert_allclose(rates, [0.1, 0.5, 1, 1, 0.8, 0.2, 0.2], rtol=1e-5)
    np.testing.assert_array_equal(wsd(f"{flags} 100", range(81)), wsd(f"{flags} 777", range(81)))


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        ("--optimizer.warmup-steps 3 --steps 2", [0.25, 0.5, 0.75, 1, 0.2]),
        ("--optimizer.warmup-steps 1 --steps 3 --optimizer.decay-fraction 0.99", [0.5, 1, 0.6, 0.2, 0.2]),
        ("--optimizer.warmup-steps 0 --steps 4 --optimizer.decay-fraction 0", [1, 1, 1, 1, 0.2]),
        ("--optimizer.warmup-steps 0 --optimizer.decay-steps 3", [1, 1, 1, 0.2, 0.2]),
    ],
)
def test_wsd_in_runs_too_short_for_all_three_phases(flags, rates):
    np.testing.assert_allclose(wsd(flags, range(5)), rates, rtol=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer.name muon --init-from model --lora.rank 4", "LoRA freezes them"),
        ("--optimizer.momentum 1", "optimizer.momentum is 1.0"),
        ("--optimizer.decay-fraction -0.1", "optimizer.decay_fraction is -0.1"),
    ],
)
def test_bad_settings_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        parse_arguments(flags.split())


def test_a_run_does_not_change_its_optimizer_even_one_from_before_that_setting(finished):
    path = finished.folder / "run.json"
    values = json.loads(path.read_text())
    del values["train"]["settings"]["optimizer.name"]
    path.write_text(json.dumps(values))
    error = finished.refusal("--steps", 30, "--optimizer.name", "muon")
    assert "optimizer.name: was 'adamw', now 'muon'" in error


def small_recipe(root):
    run = TinyRun(root)
    sizes = "--model.num-layers 2 --model.num-heads 2 --model.width 16 --model.mlp-width 24"
    flags = (
        f"{sizes} --model.context-length 8 --tokenizer bytes --batch-size 4 --accumulation-steps 2 "
        "--steps 24 --optimizer.warmup-steps 3 --optimizer.learning-rate 0.03 --sample-tokens 0 "
        "--data-parallel 1"
    )
    run.argv = ["train", "modern-124m", *run.argv[2:], *flags.split()]
    return run


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_preset_trains_resumes_with_more_steps_moves_to_a_mesh_and_exports(tmp_path_factory, dtype):
    whole, broken, moved = (small_recipe(tmp_path_factory.mktemp("recipe")) for _ in range(3))
    flags = ("--dtype", dtype, "--loss-scale.init-scale", 2**20)
    assert "Muon in float32 for 4,352 parameters" in whole.train(*flags).out
    rows = whole.rows()
    assert rows[-1]["loss"] < rows[0]["loss"] - 3
    assert dtype == "float32" or rows[-1]["skipped"] > 0

    for run in (broken, moved):
        with signal_at(8, signal.SIGTERM):  # in the hold of both schedules
            run.train(*flags, "--steps", 20, status=143)
    assert "optimizer.name: was 'muon', now 'adamw'" in broken.refusal("--optimizer.name", "adamw")
    broken.train(*flags)
    assert broken.rows() == rows
    moved.train(*flags, "--fsdp", "--data-parallel", 2, "--context-parallel", 2)
    if dtype == "float32":  # in float16 another mesh overflows at other steps
        np.testing.assert_allclose([x["loss"] for x in moved.rows()], [x["loss"] for x in rows], rtol=1e-3)
    assert moved.rows()[-1]["loss"] < rows[0]["loss"] - 3

    exported = tmp_path_factory.mktemp("exported") / "model"
    result = command("export", moved.folder, exported, "--dtype", "float32")
    assert result.status == 0, result.err
    logits = [logits_of(jaxattn.load(x, dtype="float32"), [[3, 1, 4]]) for x in (exported, moved.folder)]
    np.testing.assert_allclose(*logits, rtol=0, atol=1e-5)
