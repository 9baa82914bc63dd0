"""`attention_weights` against the output, and `flax_attention` against Flax's own function."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxattn
from tests.kernels.reference import draw, operands
from tests.kernels.test_contract import BF16, CAUSAL, DROPOUT, F32, ints

close = functools.partial(np.testing.assert_allclose, atol=2e-5)
X = draw((2, 3, 6, 16), F32, 0)  # two batch axes


@pytest.fixture(autouse=True)
def standard_promotion():
    with jax.numpy_dtype_promotion("standard"):  # Flax's masks need it
        yield


def test_the_weights_times_the_values_are_the_output():
    query, key, value = operands(2, 5, 7, 4, 2, 8, F32).values()
    options = CAUSAL | DROPOUT | {"query_offset": ints(2, -2), "key_value_seq_lengths": ints(6, 7)}
    options |= {"bias": draw((4, 1, 7), F32, 5), "sinks": draw((4,), F32, 6), "logits_soft_cap": 2.0}
    weights = jaxattn.attention_weights(query, key.at[0, 6].set(jnp.nan), **options, backward="atomic")
    out = jaxattn.dot_product_attention(query, key, value, **options)
    close(np.einsum("bhqk,bkhd->bqhd", weights, np.repeat(value, 2, axis=2)), out)


def test_a_row_of_weights_sums_to_one_or_sees_nothing():
    query, key, _ = (x[0] for x in operands(1, 5, 7, 2, 2, 8, BF16).values())
    weights = jaxattn.attention_weights(query * 1e4, key, **CAUSAL, query_offset=-1)
    assert (weights.shape, weights.dtype) == ((2, 5, 7), F32)
    close(weights.sum(-1), [[0, 1, 1, 1, 1]] * 2)
    with pytest.raises(TypeError, match="causal"):
        jaxattn.attention_weights(query, key, causal=True)


def sizes_and_weights():
    """The weights are drawn on the host: compiling Flax's initialisers would be much of a test's time."""
    seeds = itertools.count(10)

    def kernel_init(key, shape, dtype):
        return jax.device_put(np.random.default_rng(next(seeds)).normal(0, 0.25, shape).astype(dtype))

    return {"num_heads": 4, "qkv_features": 32, "kernel_init": kernel_init}


def nnx_pair(**options):
    options |= {"in_features": 16, "rngs": nnx.Rngs(0)}
    return [
        nnx.MultiHeadAttention(**sizes_and_weights(), attention_fn=function, **options)
        for function in (jaxattn.flax_attention, nnx.dot_product_attention)
    ]


def test_nnx_with_grouped_heads_and_batch_axes():
    mask = nnx.make_attention_mask(np.ones((2, 3, 6)), np.arange(36).reshape(2, 3, 6) % 6 != 2)

    @jax.jit
    def with_gradient(module):
        return jax.value_and_grad(lambda x: (module(x, mask=mask, is_causal=True) ** 2).mean())(X)

    jax.tree.map(close, *map(with_gradient, nnx_pair(num_kv_heads=2, decode=False)))


def test_linen_with_a_bias_sows_the_weights():
    bias, mask = draw((3, 1, 6, 6), F32, 1), linen.make_causal_mask(X[..., 0])
    results = []
    for function in (jaxattn.flax_attention, linen.dot_product_attention):
        biased = functools.partial(function, bias=bias)
        module = linen.MultiHeadAttention(**sizes_and_weights(), attention_fn=biased)
        run = functools.partial(module.init_with_output, mutable=True, sow_weights=True)
        results.append(jax.jit(run)(jax.random.key(0), X, mask=mask))
    assert results[0][1]["intermediates"]["attention_weights"][0].shape == (2, 3, 4, 6, 6)
    jax.tree.map(close, *results)


def test_nnx_decodes_and_sows():
    ours, theirs = nnx_pair()
    whole = nnx.capture(
        lambda module: module(X[0], decode=False, is_causal=True, sow_weights=True), nnx.Intermediate
    )
    (_, mine), (want, sown) = map(jax.jit(whole), (ours, theirs))
    close(*jax.tree.leaves(mine), *jax.tree.leaves(sown))
    ours.init_cache(X[0].shape)
    step = nnx.jit(lambda module, x: module(x, decode=True, is_causal=True))
    close(np.concatenate([step(ours, X[0, :, at : at + 1]) for at in range(6)], axis=1), want)


@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout_is_shared_by_rows_and_heads_if_asked(broadcast):
    zeros, value = np.zeros((2, 32, 2, 32), np.float32), np.tile(np.eye(32)[None, :, None], (2, 1, 2, 1))
    attend = functools.partial(
        jaxattn.flax_attention, zeros, zeros, value, **DROPOUT, broadcast_dropout=broadcast
    )
    weights = np.asarray(attend()).swapaxes(1, 2).reshape(4, -1) * 32
    close(np.unique(weights), [0, 4 / 3])
    assert abs(weights.mean() - 1) < 0.08
    assert len(np.unique(weights, axis=0)) == (1 if broadcast else 4)
    close(attend(deterministic=True), 1 / 32)


def test_dtype_and_precision_are_the_modules():
    def lowered(**options):
        return jax.jit(lambda x: jaxattn.flax_attention(x, x, x, implementation="xla", **options)).lower(X)

    assert lowered(dtype=BF16).out_info.dtype == BF16
    with jax.default_matmul_precision("default"):
        assert "HIGHEST" not in lowered().as_text()
        for precision in (jax.lax.Precision.HIGHEST, "float32", ("default", "highest")):
            assert "HIGHEST" in lowered(precision=precision).as_text()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"qk_attn_weights_einsum": jnp.einsum}, "cannot use qk_attn_weights_einsum_cls"),
        ({"mask": np.ones((5, 1, 1, 6))}, r"mask has shape \(5, 1, 1, 6\).*batch axes are \(2,\)"),
        ({"precision": "best"}, "precision is 'best'"),
        ({"dropout_rate": 0.5}, "dropout_rng is None"),
        ({"dropout_rate": 0.5, "dropout_rng": nnx.Rngs(0)}, r"is a Rngs; .* rngs.dropout\(\)"),
    ],
)
def test_a_wrong_argument_is_named(wrong, message):
    with pytest.raises(ValueError, match=message):
        jaxattn.flax_attention(X, X, X, **wrong)


def test_values_of_another_dim_give_flaxs_output():
    query, key, value = (draw((2, 3, 6, 2, dim), F32, seed) for seed, dim in enumerate((16, 16, 8)))
    close(jaxattn.flax_attention(query, key, value), linen.dot_product_attention(query, key, value))
