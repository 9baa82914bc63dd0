"""A value that a cast would turn into another is refused, and one that it would keep is taken."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxattn
from jaxattn import GPT, GPTConfig, InputError
from jaxattn.model.weights import abstract_model

CONFIG = GPTConfig(vocab_size=31, num_layers=1, num_heads=2, width=16, position_encoding="rope", dropout=0.1)
TOKENS = np.ones((2, 2), np.int32)
X = np.ones((1, 4, 2, 8), np.float32)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"width": np.array(768.9)}, "width is 768.9.*whole number"),
        ({"num_layers": np.array(True)}, "whole number"),
        ({"eos_ids": [np.array(2.7)]}, "list of whole numbers"),
        ({"dropout": np.array([0.1, 0.2])}, "must be a number"),
        ("config.json", "is a str; pass a dict"),
    ],
)
def test_a_config_rounds_nothing(values, message):
    with pytest.raises(InputError, match=message):
        GPTConfig.from_dict(values)


def test_a_config_takes_numpy_and_jax_scalars_as_pythons():
    config = GPTConfig(width=jnp.int32(24), dropout=np.float32(0.25), bias=np.False_, eos_ids=[np.int64(2)])
    assert repr(config) == repr(GPTConfig(width=24, dropout=0.25, bias=False, eos_ids=(2,)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segment_ids": np.array([[0, 2**32]] * 2)}, "segment_ids holds 4294967296"),
        ({"segment_ids": np.zeros((2, 3), int)}, r"segment_ids has shape \(2, 3\)"),
        ({"positions": np.array([[0, 2**32 + 1]])}, "positions holds 4294967297"),
        ({"dropout_rng": 0}, r"dropout_rng is 0; pass one key"),
        ({"dropout_rng": np.zeros((2, 2), np.uint32)}, r"dropout_rng is uint32\[2, 2\]"),
    ],
)
def test_the_model_names_a_wrong_option(options, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(functools.partial(GPT.__call__, **options), abstract_model(CONFIG), TOKENS)


def test_the_model_takes_lists_under_jit_and_two_rows_as_a_tuple():
    call = functools.partial(GPT.__call__, segment_ids=((0, 1), (0, 0)))
    assert jax.eval_shape(call, abstract_model(CONFIG), TOKENS.tolist()).shape == (2, 2, 31)


@pytest.mark.parametrize("hidden", [np.ones((1, 16), np.int32), np.ones((1, 8), np.float32)])
def test_the_head_takes_only_hidden_states(hidden):
    with pytest.raises(InputError, match=r"pass floats of shape \[..., 16\]"):
        jax.eval_shape(GPT.logits, abstract_model(CONFIG), hidden)


def test_float32_parts_are_not_lost_with_an_iterator():
    with pytest.raises(InputError, match="pass a list of names"):
        GPT(CONFIG, rngs=nnx.Rngs(0), float32_parts=iter(["token_embedding"]))


@pytest.mark.parametrize(
    "options", [{"local_window_size": False}, {"scale": False}, {"logits_soft_cap": True}]
)
def test_attention_takes_no_flag_for_a_number(options):
    with pytest.raises(InputError, match=f"{next(iter(options))} is (True|False)"):
        jaxattn.explain(X, X, X, **options)


@pytest.mark.parametrize("count", [9, 2**32 + 1])
def test_a_row_count_in_a_numpy_array_is_checked_too(count):
    with pytest.raises(InputError, match=f"num_rows is {count}"):
        jaxattn.bias_grad(X, num_rows=np.array(count))


@pytest.mark.parametrize("name", ["strategy", "batch_axis_name"])
def test_the_ring_has_no_hidden_option(name):
    with pytest.raises(InputError, match=f"no option '{name}'"):
        jaxattn.ring_attention(X, X, X, axis_name="context", **{name: "data"})


def test_a_device_and_an_axis_are_checked():
    with pytest.raises(InputError, match="device is 'gpu'"):
        jaxattn.supports_native_bf16("gpu")
    with pytest.raises(InputError, match="axis is None"):
        jaxattn.to_zigzag(X, 2, axis=None)


def test_a_norm_of_nan_does_not_count_as_finite():
    tx, params = jaxattn.with_loss_scale(optax.sgd(1.0)), jnp.zeros(2)
    with pytest.raises(ValueError, match=r"grads_finite is float32\[\].*isfinite"):
        tx.update(params, tx.init(params), grads_finite=jnp.float32(np.nan))


def test_loss_scaling_names_a_wrong_optimizer_or_state():
    with pytest.raises(ValueError, match="inner is a function"):
        jaxattn.with_loss_scale(optax.adam)
    inner, params = optax.sgd(1.0), jnp.zeros(2)
    with pytest.raises(ValueError, match="state is a tuple"):
        jaxattn.with_loss_scale(inner).update(params, inner.init(params))


def test_loss_scaling_takes_python_floats_as_optax_does():
    tx = jaxattn.with_loss_scale(optax.sgd(1.0), init_scale=4.0)
    assert tx.update({"w": 8.0}, tx.init({"w": 1.0}))[0]["w"] == -2
