"""The fused paths take only what they list. An unknown config field or a subclass gets the plain block."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxattn
from jaxattn import GPTConfig, InputError
from jaxattn.model.backends import WholeSequence
from jaxattn.model.block import Block
from jaxattn.model.layers import Embedding, Linear
from jaxattn.model.weights import abstract_model, named_weights, with_weights
from jaxattn_train.update import copy_dtypes
from tests.inference.test_decoding import (  # noqa: F401
    LLAMA,
    kernels,
    operands,
    plain,
    random_model,
    run,
    xla_attention,
)
from tests.kernels.conftest import hopper  # noqa: F401

SMALL = GPTConfig(vocab_size=11, context_length=8, num_layers=1, num_heads=2, width=16)
TOKENS = np.int32([[3, 1, 4, 1, 5]])
TARGETS = np.int32([[1, 4, -1, 5, 9]])


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaterConfig(GPTConfig):
    added_later: bool = True


class Doubled(Embedding):
    """Computes what a plain layer with twice its weights does."""

    def __call__(self, x, implementation=None, out_dtype=None):
        return 2 * super().__call__(x, implementation, out_dtype)

    def lookup(self, ids):
        return 2 * super().lookup(ids)


def with_class(model, path, kind):
    """A copy in which the module at `path`, such as "blocks.0", is of class `kind`."""
    model = nnx.clone(model)
    {".".join(map(str, at)): module for at, module in nnx.iter_modules(model)}[path].__class__ = kind
    return model


def launches(model):
    """For one row, which may take the persistent kernel, and for two."""
    return kernels(model, 1), kernels(model, 2)


def loss(model):
    return model.summed_loss(model.hidden_states(TOKENS), TARGETS, 0.5)


@pytest.mark.usefixtures("hopper", "xla_attention")
class TestDecoding:
    def test_the_plain_block_serves_a_config_with_an_unknown_field(self):
        assert launches(random_model(LLAMA, jnp.bfloat16)) == (2, 9)
        model = random_model(LaterConfig(**LLAMA.to_dict()), jnp.bfloat16)
        assert launches(model) == (0, 0)
        arguments = operands(model, [3], [True])
        wanted = run(plain(random_model(LLAMA, jnp.bfloat16), jnp.bfloat16), *arguments)
        jax.tree.map(np.testing.assert_array_equal, run(model, *arguments), wanted)

    def test_a_field_that_is_not_listed_is_fused_only_at_its_default(self, monkeypatch):
        listed = {field.name for field in dataclasses.fields(GPTConfig)} - {"rope_theta"}
        monkeypatch.setattr("jaxattn.inference.decoding.FUSABLE_FIELDS", listed)
        assert launches(random_model(LLAMA, jnp.bfloat16)) == (2, 9)
        assert launches(random_model(dataclasses.replace(LLAMA, rope_theta=5e5), jnp.bfloat16)) == (0, 0)

    @pytest.mark.parametrize(
        ("path", "kind", "fused"),
        [
            ("blocks.0.mlp.down", Doubled, (5, 5)),
            ("token_embedding", Doubled, (1, 8)),
            ("blocks.1", type("OtherBlock", (Block,), {}), (4, 4)),
        ],
    )
    def test_a_subclass_takes_its_own_block_or_the_head_off_the_kernels(self, path, kind, fused):
        assert launches(with_class(random_model(LLAMA, jnp.bfloat16), path, kind)) == fused


@pytest.mark.parametrize(("kind", "is_fused"), [(GPTConfig, True), (LaterConfig, False)])
def test_an_unknown_field_turns_off_packed_attention_and_the_fused_loss(kind, is_fused, monkeypatch):
    calls, attend_packed = [], WholeSequence.attend_packed

    def watched(*arguments, **options):
        calls.append(None)
        return attend_packed(*arguments, **options)

    monkeypatch.setattr(WholeSequence, "attend_packed", watched)
    config = kind(**SMALL.to_dict() | {"norm_eps": 0.125})  # no other test has traced this block
    program = jax.jit(loss).lower(abstract_model(config)).as_text(debug_info=True)
    assert bool(calls) == ("cross_entropy/" in program) == is_fused


def test_every_use_of_a_weight_goes_through_a_subclass_of_linear():
    model = doubled = random_model(SMALL, jnp.float32)
    paths = [".".join(map(str, at)) for at, module in nnx.iter_modules(model) if isinstance(module, Linear)]
    for path in paths:
        doubled = with_class(doubled, path, Doubled)
    factors = {name: 1 + (name.rpartition(".")[0] in paths) for name in named_weights(model)}
    model = with_weights(
        model, {name: factors[name] * np.asarray(x) for name, x in named_weights(model).items()}
    )

    @jax.jit
    def results(model):
        first, cache = jaxattn.prefill(model, TOKENS, jaxattn.KVCache.empty(model, batch=1, size=8))
        value, grads = jax.value_and_grad(loss)(model)
        return (value, first, jaxattn.decode_step(model, [2], cache)[0]), named_weights(grads)

    (got, grads), (wanted, wanted_grads) = jax.device_get((results(doubled), results(model)))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-4), got, wanted)
    for name, grad in grads.items():
        np.testing.assert_allclose(grad, factors[name] * wanted_grads[name], atol=1e-3, err_msg=name)


def test_a_subclass_of_linear_is_neither_saved_nor_rounded_as_a_plain_one(tmp_path):
    model = with_class(random_model(SMALL, jnp.bfloat16), "blocks.0.mlp.up", Doubled)
    assert len(copy_dtypes(model)) == 3
    with pytest.raises(InputError, match=r"blocks\.0\.mlp\.up\.kind is 'Doubled'"):
        jaxattn.save(model, tmp_path / "model")
