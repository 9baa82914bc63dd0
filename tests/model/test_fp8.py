"""Which layers `with_fp8` takes, and what the model then computes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn.model.fp8 import Fp8MLP, fp8_layers, with_fp8
from jaxattn.model.lora import Target, with_lora
from jaxattn.model.tensor_parallel import TensorParallelGPT
from jaxattn.model.weights import abstract_model, map_weights, named_weights
from tests.kernels.conftest import ON_GPU, need_a_card

CONFIG = jaxattn.GPTConfig(vocab_size=32, context_length=16, num_layers=1, num_heads=2, width=32)
TOKENS = np.random.default_rng(0).integers(32, size=(2, 16))


def shapes(float32_parts=(), **changes):
    return abstract_model(
        dataclasses.replace(CONFIG, **changes), dtype="bfloat16", float32_parts=float32_parts
    )


@pytest.mark.parametrize(
    ("model", "mlp"),
    [
        ({"tie_embeddings": False}, ["down", "up"]),
        ({"mlp_width": 24, "gated_mlp": True}, ["up"]),
        ({"float32_parts": ["blocks.0.mlp"]}, []),
        ({"num_experts": 16, "expert_width": 16, "shared_expert_width": 16}, ["shared.down", "shared.up"]),
    ],
    ids=str,
)
def test_only_the_blocks_dense_layers_that_fit_are_taken_and_the_weights_stay(model, mlp):
    plain = shapes(**model)
    wanted = ["attention.output", "attention.qkv", *(f"mlp.{name}" for name in mlp)]
    assert sorted(fp8_layers(plain)) == [f"blocks.0.{name}" for name in wanted]
    model = with_fp8(plain)
    assert isinstance(model.blocks[0].mlp, Fp8MLP) == (mlp == ["down", "up"])
    assert named_weights(model) == named_weights(plain)
    assert plain.blocks[0].attention.qkv.is_plain
    assert str(jax.make_jaxpr(lambda model: model(TOKENS))(model)).count("ANY_F8_ANY_F8") == len(wanted)


def test_other_dtypes_and_lora_are_refused():
    with pytest.raises(jaxattn.InputError, match="in bfloat16, not float16"):
        with_fp8(abstract_model(CONFIG, dtype="float16"))
    with pytest.raises(jaxattn.InputError, match=r"blocks\.0\.mlp\.up is a LoRALinear"):
        with_fp8(with_lora(shapes(), [Target("blocks.0.mlp.up", "up_proj", range(128), 32)], 2, 1.0))


@pytest.fixture(scope="module")
def model():
    if ON_GPU:
        need_a_card((8, 9))
    rng = np.random.default_rng(0)

    def draw(name, x):
        return jnp.asarray(name.endswith("norm.weight") + 0.15 * rng.standard_normal(x.shape, np.float32))

    return map_weights(shapes(), draw)


def error(got, wanted):
    return np.linalg.norm(np.asarray(got) - wanted) / np.linalg.norm(wanted)


def test_every_gradient_is_near_that_in_bfloat16(model):
    gradient = jax.jit(jax.grad(lambda model: model.summed_loss(model.hidden_states(TOKENS), TOKENS[::-1])))
    got, wanted = (jax.device_get(named_weights(gradient(x))) for x in (with_fp8(model), model))
    errors = {name: error(got[name], wanted[name]) for name in wanted}
    # The longest path has 4 roundings of 5.3% and 16 of 2.7%, which make 15%. A vector has few entries.
    assert 0.03 < max(errors.values()) < 0.2, errors


@pytest.mark.exhaustive
def test_the_shards_of_a_model_give_its_logits(model):
    if len(jax.devices()) < 2:
        pytest.skip("needs two devices")
    split, weights = TensorParallelGPT.of(shapes(), jax.devices()[:2]), jax.device_get(named_weights(model))
    split = map_weights(split, lambda name, _: split.place(name, weights[name]))
    got, wanted = (jax.jit(lambda model: model(TOKENS))(with_fp8(x)) for x in (split, model))
    assert error(got, np.asarray(wanted)) < 0.02
