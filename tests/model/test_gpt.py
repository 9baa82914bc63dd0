"""The GPT's own behaviour. Its arithmetic is checked against transformers in tests/checkpoints."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxattn import GPT, GPTConfig
from jaxattn.architectures.layout import slots
from jaxattn.errors import InputError, UnsupportedError
from jaxattn.model.weights import abstract_model, named_weights, stored_dtype, with_weights

GPT2 = GPTConfig(vocab_size=31, context_length=12, num_layers=2, num_heads=2, width=16)
LLAMA = dataclasses.replace(
    GPT2,
    **{"norm": "rms", "gated_mlp": True, "activation": "silu", "position_encoding": "rope", "bias": False},
    **{"num_kv_heads": 1, "head_dim": 6, "qk_norm": True, "qkv_bias": True, "tie_embeddings": False},
    **{"sliding_window": 5, "window_layers": (1,), "eos_ids": (2, 3)},
)
TOKENS = np.random.default_rng(0).integers(31, size=(2, 12))
forward = jax.jit(GPT.__call__)


def random_model(config, **options):
    """Large weights, so that every one of them matters."""
    shell, rng = abstract_model(config, **options), np.random.default_rng(1)
    shapes = named_weights(shell)
    return with_weights(
        shell, {n: jnp.asarray(rng.normal(0, 0.4, w.shape).astype(w.dtype)) for n, w in shapes.items()}
    )


def test_the_default_is_gpt2_124m():
    assert sum(weight.size for weight in named_weights(abstract_model(GPTConfig())).values()) == 124_439_808


def test_initialisation_is_gpt2s():
    config = GPTConfig(vocab_size=256, context_length=256, num_layers=2, num_heads=2, width=64)
    weights = {name: np.asarray(w) for name, w in named_weights(GPT(config, rngs=nnx.Rngs(0))).items()}
    for name, weight in weights.items():
        if weight.ndim == 1:
            assert (weight == name.endswith("norm.weight")).all(), name
        else:
            writes_to_stream = name.endswith(("output.weight", "down.weight"))
            assert weight.std() == pytest.approx(0.01 if writes_to_stream else 0.02, rel=0.05), name
    assert not np.array_equal(weights["blocks.0.mlp.up.weight"], weights["blocks.1.mlp.up.weight"])


@pytest.mark.parametrize("config", [GPT2, LLAMA, dataclasses.replace(GPT2, qk_norm=True, mlp_bias=False)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_converters_table_lists_the_models_weights(config, dtype):
    parts = ("token_embedding", "blocks.1.attention")
    weights = named_weights(abstract_model(config, param_dtype=dtype, float32_parts=parts))
    listed = {slot.name: (slot.shape, stored_dtype(slot.name, dtype, parts)) for slot in slots(config)}
    assert listed == {name: (weight.shape, weight.dtype) for name, weight in weights.items()}


@pytest.mark.parametrize("config", [GPT2, LLAMA])
def test_packed_documents_give_what_they_give_alone(config):
    model, documents = random_model(config), TOKENS[:, :6]
    positions, segments = np.tile(np.arange(6), 2)[None], np.repeat([7, 3], 6)[None]
    packed = forward(model, documents.reshape(1, 12), positions=positions, segment_ids=segments)
    np.testing.assert_allclose(packed.reshape(2, 6, -1), forward(model, documents), atol=1e-5)


def test_the_head_can_be_applied_to_the_last_position_alone():
    model = random_model(GPT2)
    last = jax.jit(lambda model: model.logits(model.hidden_states(TOKENS)[:, -1]))(model)
    np.testing.assert_allclose(last, forward(model, TOKENS)[:, -1], atol=1e-5)


@pytest.mark.parametrize("rate", ["dropout", "attention_dropout", "embedding_dropout"])
def test_dropout_follows_its_key_and_needs_one(rate):
    rates = {"attention_dropout": 0.0, "embedding_dropout": 0.0} | {rate: 0.3}
    model = random_model(dataclasses.replace(GPT2, num_layers=1, **rates))
    first, again, other = (forward(model, TOKENS, dropout_rng=jax.random.key(seed)) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - other).max() > 0.01
    assert "random" not in str(jax.make_jaxpr(GPT.__call__)(model, TOKENS))


@pytest.mark.parametrize(
    ("config", "dtype", "tolerance"),
    [pytest.param(GPT2, "bfloat16", 0.1, marks=pytest.mark.slow), (LLAMA, "float16", 0.02)],
)
def test_mixed_precision_gives_float32_gradients_near_the_exact_ones(config, dtype, tolerance):
    def loss(model):
        return -jnp.take_along_axis(jax.nn.log_softmax(model(TOKENS)), TOKENS[..., None], axis=-1).mean()

    config = dataclasses.replace(config, num_layers=1, window_layers=None)
    exact, mixed = (
        named_weights(jax.jit(jax.grad(loss))(random_model(config, dtype=d))) for d in ("float32", dtype)
    )
    for name, gradient in mixed.items():
        assert gradient.dtype == jnp.float32
        assert 0 < np.linalg.norm(gradient - exact[name]) < tolerance * np.linalg.norm(exact[name]), name


def test_all_layers_share_one_traced_block():
    def products(layers):
        shell = abstract_model(dataclasses.replace(GPT2, num_layers=layers, dropout=0.1))
        step = jax.grad(lambda model: model(TOKENS, dropout_rng=jax.random.key(0)).sum())
        return jax.jit(step).lower(shell).as_text().count("dot_general")

    assert products(12) == products(1)


def test_the_named_attention_family_is_the_one_asked():
    with pytest.raises(UnsupportedError, match="hopper"):  # which takes no float32
        jax.eval_shape(GPT.__call__, abstract_model(GPT2, implementation="hopper"), TOKENS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"implementation": "hoper"}, "'hoper'.*hopper"),
        ({"backward": "atom"}, "'atom'.*atomic"),
        ({"config": {"width": 8}}, "dict.*GPTConfig.from_dict"),
        ({"rngs": 0}, r"int.*Rngs\(seed\)"),
        ({"float32_parts": "head"}, r"\['head'\]"),
        ({"float32_parts": ["blocks.9.mlp"]}, "'blocks.9.mlp'"),
    ],
)
def test_a_bad_argument_is_named_when_the_model_is_made(arguments, message):
    with pytest.raises(InputError, match=message):
        GPT(**{"config": GPT2, "rngs": nnx.Rngs(0)} | arguments)


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ([[1, 31]], {}, "31.*0 to 30"),
        ([[-1]], {}, "-1"),
        ([[2**32 + 1]], {}, "4294967297"),
        ([1, 2], {}, r"\[batch, length\]"),
        ([[1.0]], {}, "integers"),
        ([[1, 2], [3]], {}, "differ in length"),
        (np.zeros((1, 0), int), {}, "at least one"),
        ([[1] * 13], {}, "13 tokens.*12"),
        ([[1]], {"positions": [[12]]}, "positions holds 12"),
        ([[1]], {"positions": [[0, 1]]}, "positions has shape"),
    ],
)
def test_bad_input_is_named(tokens, options, message):
    with pytest.raises(InputError, match=message):
        abstract_model(GPT2)(tokens, **options)


@pytest.mark.parametrize("token", [-1, 31])
def test_a_traced_id_outside_the_vocabulary_gives_nan_and_not_another_token(token):
    assert np.isnan(forward(random_model(GPT2), np.full_like(TOKENS, token))).all()


@pytest.mark.parametrize("config", [GPT2, LLAMA])
def test_a_config_survives_json(config):
    assert GPTConfig.from_dict(json.loads(json.dumps(config.to_dict()))) == config


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"num_layer": 2}, "'num_layer'.*'num_layers'"),
        ({"width": 100}, "width 100.*num_heads 12"),
        ({"width": 768.0}, "whole number"),
        ({"num_layers": True}, "whole number"),
        ({"num_kv_heads": 5}, "num_kv_heads 5"),
        ({"vocab_size": 0}, "vocab_size is 0"),
        ({"dropout": 1}, "dropout is 1"),
        ({"norm": "batch"}, "'batch'.*layer, rms"),
        ({"bias": "no"}, "true or false"),
        ({"position_encoding": "rope", "head_dim": 7}, "7 must be even"),
        ({"rope_scaling": "linear"}, "position_encoding"),
        ({"position_encoding": "rope", "rope_factor": 2}, "needs a rope_scaling"),
        ({"sliding_window": 4, "window_layers": [12]}, "layer 12"),
        ({"kv_latent_dim": 8}, "rope_dim below head_dim"),
        ({"position_encoding": "rope", "rope_dim": 8, "kv_latent_dim": 8, "qk_norm": True}, "qk_norm"),
        ({"value_head_dim": 8}, "needs kv_latent_dim"),
        ({"global_kv_heads": 5}, "global_kv_heads is 5"),
        ({"position_encoding": "rope", "sliding_window": 4, "global_head_dim": 8}, "window_rope_theta"),
        ({"shared_kv_layers": 12}, "shared_kv_layers is 12"),
        ({"shared_kv_layers": -1}, "shared_kv_layers is -1"),
        ({"experts_beside_mlp": True}, "needs num_experts"),
        ({"position_encoding": "rope", "rope_share": 1.5}, "rope_share is 1.5"),
    ],
)
def test_a_bad_config_is_named(values, message):
    with pytest.raises(InputError, match=message):
        GPTConfig.from_dict(values)


@pytest.mark.exhaustive
@pytest.mark.parametrize("config", [GPT2, LLAMA])
def test_a_batch_over_an_explicit_axis_gives_the_same_gradients(config):
    model = GPT(config, rngs=nnx.Rngs(0))
    gradient = jax.jit(jax.grad(lambda model, tokens: jnp.square(model(tokens)).sum()))
    wanted = jax.device_get(named_weights(gradient(model, TOKENS)))
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.default_device(mesh.devices[0]), jax.set_mesh(mesh):
        got = gradient(jax.device_put(model, jax.P()), jax.device_put(TOKENS, jax.P("data")))
    for name, x in named_weights(got).items():
        np.testing.assert_allclose(x, wanted[name], rtol=1e-4, atol=1e-5, err_msg=name)
