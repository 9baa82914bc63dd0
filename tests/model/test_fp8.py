"""Which layers `with_fp8` takes, and what the model then computes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxattn
from jaxattn.model.fp8 import Fp8MLP, fp8_layers, with_fp8
from jaxattn.model.layers import DeferredBias, Embedding, Linear, value_of
from jaxattn.model.lora import Target, with_lora
from jaxattn.model.tensor_parallel import TensorParallelGPT
from jaxattn.model.weights import abstract_model, map_weights, named_weights
from tests.kernels.conftest import ON_GPU, need_a_card

CONFIG = jaxattn.GPTConfig(vocab_size=32, context_length=16, num_layers=1, num_heads=2, width=32)
EXPERTS = ["experts.down", "experts.up"]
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
        (
            {"num_experts": 16, "expert_width": 16, "shared_expert_width": 16},
            [*EXPERTS, "shared.down", "shared.up"],
        ),
    ],
    ids=str,
)
def test_only_the_blocks_layers_that_fit_are_taken_and_the_weights_stay(model, mlp):
    plain = shapes(**model)
    wanted = ["attention.output", "attention.qkv", *(f"mlp.{name}" for name in mlp)]
    assert sorted(fp8_layers(plain)) == [f"blocks.0.{name}" for name in wanted]
    model = with_fp8(plain)
    assert isinstance(model.blocks[0].mlp, Fp8MLP) == (mlp == ["down", "up"])
    assert named_weights(model) == named_weights(plain)
    assert plain.blocks[0].attention.qkv.is_plain
    program = str(jax.make_jaxpr(lambda model: model(TOKENS))(model))
    assert program.count("ANY_F8_ANY_F8") == len(wanted) - len(set(mlp) & set(EXPERTS))
    assert ("f8_e4m3fn[16,16,32]" in program) == ("experts.up" in mlp)


@pytest.mark.parametrize(
    ("model", "sparse", "products"),
    [
        ({}, False, 3),
        ({}, True, 0),
        ({"logit_soft_cap": 30.0}, False, 0),
        ({"float32_parts": ["token_embedding"]}, False, 0),
    ],
    ids=str,
)
def test_only_a_plain_head_that_takes_all_rows_is_in_fp8(model, sparse, products):
    def loss(model, hidden):
        return model.summed_loss(hidden, TOKENS, sparse=sparse)

    traced = jax.make_jaxpr(jax.grad(loss))(with_fp8(shapes(**model)), jnp.ones((2, 16, 32), jnp.bfloat16))
    assert str(traced).count("ANY_F8_ANY_F8") == products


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


@jax.custom_vjp
def rounded_product(x, weight):
    """The mantissas of e4m3 and, below, of e5m2, with no limit on the range."""
    return jax.lax.reduce_precision(x, 8, 3) @ jax.lax.reduce_precision(weight, 8, 3).T


def pull_back(operands, d_out):
    _, pull = jax.vjp(lambda x, weight: x @ weight.T, *(jax.lax.reduce_precision(x, 8, 3) for x in operands))
    return pull(jax.lax.reduce_precision(d_out, 8, 2))


rounded_product.defvjp(lambda *operands: (rounded_product(*operands), operands), pull_back)


class Rounded(Linear):
    def _product(self, x, implementation, out_dtype):
        product = rounded_product(x, self.weight[...].astype(x.dtype))
        return DeferredBias(product.astype(out_dtype or x.dtype), value_of(self.bias))


class RoundedEmbedding(Rounded, Embedding):
    pass


def test_the_gradient_is_as_near_to_that_in_bfloat16_as_plain_rounding_leaves_it(model):
    @jax.jit
    def gradient(model):
        grads = jax.grad(lambda model: model.summed_loss(model.hidden_states(TOKENS), TOKENS[::-1]))(model)
        return named_weights(grads)

    peer = nnx.clone(model)
    for layer in fp8_layers(peer).values():
        object.__setattr__(layer, "__class__", Rounded)
    object.__setattr__(peer.token_embedding, "__class__", RoundedEmbedding)
    got, rounded, wanted = (jax.device_get(gradient(x)) for x in (with_fp8(model), peer, model))
    for name, exact in wanted.items():
        assert 0.5 < error(got[name], exact) / error(rounded[name], exact) < 2, name


@pytest.mark.exhaustive
def test_the_shards_of_a_model_give_its_logits(model):
    if len(jax.devices()) < 2:
        pytest.skip("needs two devices")
    split, weights = TensorParallelGPT.of(shapes(), jax.devices()[:2]), jax.device_get(named_weights(model))
    split = map_weights(split, lambda name, _: split.place(name, weights[name]))
    got, wanted = (jax.jit(lambda model: model(TOKENS))(with_fp8(x)) for x in (split, model))
    assert error(got, np.asarray(wanted)) < 0.02
