"""The step on the matrix-vector kernels, against the same weights in float32 on the model's own layers."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxattn import GPTConfig, KVCache
from jaxattn.inference.decoding import decode_token
from jaxattn.model.quantized import quantized, with_coded
from jaxattn.model.weights import abstract_model, is_norm, named_weights, with_weights
from tests.kernels.conftest import hopper  # noqa: F401

SLOTS = 16
LLAMA = GPTConfig(
    vocab_size=72,
    num_layers=2,
    num_heads=1,
    width=64,
    mlp_width=64,
    gated_mlp=True,
    activation="silu",
    norm="rms",
    bias=False,
    position_encoding="rope",
)
GPT2 = GPTConfig(vocab_size=67, num_layers=1, num_heads=1, width=64, mlp_width=64, activation="gelu")


def llama(**changes):
    return dataclasses.replace(LLAMA, **changes)


REAL = {
    "llama-1b": llama(vocab_size=128256, num_heads=32, num_kv_heads=8, width=2048, mlp_width=8192),
    "smollm2": llama(vocab_size=49152, num_heads=9, num_kv_heads=3, width=576, mlp_width=1536),
    "qwen": llama(
        vocab_size=4104, num_heads=16, num_kv_heads=8, head_dim=128, width=2560, qk_norm=True, qkv_bias=True
    ),
    "gpt2": GPTConfig(num_layers=2),
    "experts": llama(num_layers=1, num_heads=16, width=2048, num_experts=32, expert_width=768, qk_norm=True),
}


def random_model(config, dtype, **options):
    """No gain is 1 and no bias is 0, and every product keeps its input's size."""
    model, rng = abstract_model(config, dtype=dtype, param_dtype=dtype, **options), np.random.default_rng(0)

    def draw(name, like):
        values = rng.standard_normal(like.shape, np.float32)
        if is_norm(name) and name.endswith("weight"):
            return jnp.asarray((1 + values / 4).astype(like.dtype))
        return jnp.asarray((values * (like.shape[-1] ** -0.5 if like.ndim > 1 else 0.25)).astype(like.dtype))

    return with_weights(model, {name: draw(name, like) for name, like in named_weights(model).items()})


def plain(model, dtype, **options):
    twin = abstract_model(model.config, dtype=dtype, param_dtype=dtype, implementation="xla", **options)
    layers = {".".join(map(str, (*path, "weight"))): layer for path, layer in nnx.iter_modules(model)}
    twin = with_coded(twin, {name: x.coded for name, x in layers.items() if hasattr(x, "coded")})
    types = named_weights(twin)
    return with_weights(twin, {name: x.astype(types[name].dtype) for name, x in named_weights(model).items()})


def operands(model, lengths, active):
    config, rng = model.config, np.random.default_rng(1)
    shape = (len(lengths), SLOTS, config.kv_heads, config.head_size)
    keys, values = (
        tuple(rng.standard_normal(shape).astype(model.dtype).astype(b.attention.dtype) for b in model.blocks)
        for _ in range(2)
    )
    tokens = rng.integers(config.vocab_size, size=len(lengths), dtype=np.int32)
    return tokens, keys, values, np.array(lengths, np.int32), np.array(active)


def token_step(model, tokens, keys, values, lengths, active):
    logits, cache = decode_token(model, tokens, KVCache(keys, values, lengths, SLOTS), active)
    return logits, cache.keys, cache.values


def run(model, *arguments):
    # A new function, since a cached trace would remember another device.
    logits, keys, values = jax.jit(lambda *x: token_step(*x))(model, *arguments)
    return np.asarray(logits), np.stack([np.asarray(x).astype(np.float32) for x in keys + values])


def kernels(model, batch=1):
    """How many of the step's launches are of the matrix-vector kernel or the persistent one."""
    traced = jax.make_jaxpr(lambda *x: token_step(*x))(model, *operands(model, [0] * batch, [True] * batch))
    names = [eqn.params.get("name") for eqn in traced.eqns]
    return sum(name in ("project_heads", "add_to_stream", "activate", "logits", "_launch") for name in names)


def check(config, dtype, lengths, active, expected_kernels, scheme=None, **options):
    model = random_model(config, dtype, **options)
    model = quantized(model, scheme) if scheme else model
    assert kernels(model, len(lengths)) == expected_kernels
    tokens, keys, values, lengths, active = arguments = operands(model, lengths, active)
    wide = jax.tree.map(lambda x: x.astype(np.float32), (keys, values))
    exact_logits, exact_cache = run(plain(model, jnp.float32), tokens, *wide, lengths, active)
    plain_logits, plain_cache = run(plain(model, dtype, **options), *arguments)
    logits, cache = run(model, *arguments)

    def error(x, exact):
        return np.sqrt(np.square(x - exact).mean())

    live = active & (lengths < SLOTS)
    written = live[:, None] & (np.arange(SLOTS) == lengths[:, None])
    np.testing.assert_array_equal(cache[:, ~written], np.stack(wide[0] + wide[1])[:, ~written])
    assert error(cache, exact_cache) <= 1.5 * error(plain_cache, exact_cache)
    assert error(logits[live], exact_logits[live]) <= 1.5 * error(plain_logits[live], exact_logits[live])
    return model, arguments, logits


@pytest.fixture
def xla_attention():
    """The interpreter is slow, and the decoding kernel has tests of its own."""
    with mock.patch("jaxattn.attention.decode.refusals", return_value={"xla": None}):
        yield


@pytest.mark.usefixtures("hopper", "xla_attention")
class TestSmall:
    @pytest.mark.slow
    def test_llama_with_an_idle_and_a_full_row(self):
        check(LLAMA, jnp.bfloat16, [0, 7, 3, SLOTS, SLOTS - 1], [True, True, False, True, True], 9)

    @pytest.mark.parametrize(
        ("lengths", "changes", "expected_kernels"),
        [
            pytest.param([5, 2], {}, 6, marks=pytest.mark.slow),
            pytest.param(
                [5], {"width": 256, "head_dim": 64, "expert_width": 384}, 6, marks=pytest.mark.exhaustive
            ),
            pytest.param([5], {"shared_expert_width": 64}, 2, marks=pytest.mark.exhaustive),
            pytest.param([5, 2, 7], {}, 2, marks=pytest.mark.exhaustive),
        ],
    )
    def test_experts_for_a_few_rows(self, lengths, changes, expected_kernels):
        config = llama(num_layers=1, num_experts=16, **changes)
        check(config, jnp.bfloat16, lengths, [True] * len(lengths), expected_kernels)

    @pytest.mark.parametrize(
        ("scheme", "changes", "expected_kernels"),
        [
            pytest.param("int4", {"num_experts": 8, "expert_width": 128}, 6, marks=pytest.mark.slow),
            pytest.param("fp8", {"head_dim": 128, "qkv_bias": True}, 2, marks=pytest.mark.exhaustive),
        ],
    )
    def test_quantised_layers(self, scheme, changes, expected_kernels):
        config = llama(num_layers=1, vocab_size=64, tie_embeddings=False, **changes)
        check(config, jnp.bfloat16, [5], [True], expected_kernels, scheme)

    @pytest.mark.slow
    def test_one_row_takes_the_persistent_kernel(self):
        config = llama(qk_norm=True, sliding_window=4, window_layers=(1,), scale_attention_by_layer=True)
        check(config, jnp.bfloat16, [9], [True], 2)

    @pytest.mark.slow
    def test_gpt2_in_float16_leaves_an_odd_vocabulary_to_xla(self):
        check(GPT2, jnp.float16, range(9), [True] * 9, 4)

    @pytest.mark.slow
    def test_wide_normed_heads_after_a_float32_block(self):
        config = llama(head_dim=128, qk_norm=True, qkv_bias=True, sliding_window=4, tie_embeddings=False)
        check(config, jnp.bfloat16, [9, 2], [True, True], 5, float32_parts=["blocks.0.mlp"])

    @pytest.mark.parametrize(
        ("config", "dtype", "options", "batch"),
        [
            (LLAMA, jnp.float32, {}, 1),
            (LLAMA, jnp.bfloat16, {"implementation": "xla"}, 1),
            (LLAMA, jnp.bfloat16, {}, 33),
            (llama(num_heads=2), jnp.bfloat16, {}, 1),
            (llama(mlp_width=72), jnp.bfloat16, {}, 1),
        ],
    )
    def test_what_the_kernel_refuses_takes_the_plain_path(self, config, dtype, options, batch):
        assert kernels(random_model(config, dtype, **options), batch) == 0

    def test_a_sharded_model_takes_the_plain_path(self):
        if jax.device_count() < 2:
            pytest.skip("needs two devices")
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("x",)), jax.P("x"))
        assert kernels(jax.device_put(random_model(LLAMA, jnp.bfloat16), sharding)) == 0


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("name", "dtype", "batch", "expected_kernels"),
    [
        ("llama-1b", jnp.bfloat16, 1, 2),
        ("llama-1b", jnp.bfloat16, 2, 9),
        ("qwen", jnp.float16, 1, 2),
        ("llama-1b", jnp.bfloat16, 16, 9),
        ("qwen", jnp.bfloat16, 3, 9),
        ("gpt2", jnp.float16, 12, 8),
        ("smollm2", jnp.bfloat16, 32, 9),
        ("experts", jnp.bfloat16, 1, 6),
        ("experts", jnp.bfloat16, 4, 6),
    ],
)
def test_real_sizes_are_right_and_repeat_their_bits(name, dtype, batch, expected_kernels):
    rows = np.arange(batch)
    model, arguments, logits = check(REAL[name], dtype, (5 + rows) % 17, rows % 5 != 2, expected_kernels)
    step = jax.jit(token_step)
    for _ in range(20):
        np.testing.assert_array_equal(step(model, *arguments)[0], logits)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("name", "scheme", "dtype", "batch", "expected_kernels"),
    [
        ("qwen", "int4", jnp.bfloat16, 1, 2),
        ("qwen", "int4", jnp.bfloat16, 3, 9),
        ("qwen", "fp8", jnp.float16, 16, 9),
        ("smollm2", "int8", jnp.bfloat16, 32, 9),
        ("smollm2", "int4", jnp.float16, 1, 9),
        ("experts", "int4", jnp.bfloat16, 2, 6),
    ],
)
def test_real_sizes_quantised(name, scheme, dtype, batch, expected_kernels):
    check(REAL[name], dtype, np.arange(batch) % 16, [True] * batch, expected_kernels, scheme)
