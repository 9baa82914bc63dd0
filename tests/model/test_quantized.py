"""Rounding, and the layers that hold its result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxattn
from jaxattn.model.lora import Target, with_lora
from jaxattn.model.quantized import Coded, QuantizedLinear, quantize, quantized, with_coded
from jaxattn.model.weights import abstract_model, named_weights, with_weights
from pallas_kernels.matmul.quantized import pack

CONFIG = jaxattn.GPTConfig(
    vocab_size=16,
    context_length=8,
    num_layers=1,
    num_heads=1,
    width=64,
    num_experts=4,
    expert_width=64,
    shared_expert_width=24,
    tie_embeddings=False,
)


@pytest.fixture(scope="module")
def model():
    shapes, rng = abstract_model(CONFIG), np.random.default_rng(0)
    weights = {
        name: 0.2 * rng.standard_normal(x.shape, np.float32) for name, x in named_weights(shapes).items()
    }
    return with_weights(shapes, jax.device_put(weights))


@pytest.mark.parametrize(("scheme", "bound"), [("int8", 0.008), ("fp8", 0.03), ("int4", 0.11)])
def test_the_error_is_that_of_the_bits_at_any_magnitude(scheme, bound):
    sizes = np.array([1e-12, 1e-6, 1, 1e6, 1e12, 0, np.inf, np.nan], np.float32)[:, None, None]
    matrix = sizes * np.random.default_rng(0).standard_normal((8, 16, 192), np.float32)
    back = np.asarray(jax.jit(lambda x: quantize(x, scheme).dequantize(jnp.float32))(matrix))
    errors = np.linalg.norm(back[:5] - matrix[:5], axis=(1, 2)) / np.linalg.norm(matrix[:5], axis=(1, 2))
    assert errors.max() < bound
    assert not back[5].any()
    assert not np.isfinite(back[6:]).any()


@pytest.mark.parametrize("scheme", ["int8", "fp8", "int4"])
def test_ties_fall_the_same_way_whatever_the_compiler_makes_of_a_quotient(scheme):
    rng = np.random.default_rng(0)
    steps = rng.integers(1, 256, (4096, 1)) * 2.0 ** rng.integers(-80, 80, (4096, 1))
    exact = (rng.integers(-448, 449, (4096, 128)) * steps).astype(np.float32)
    small = jax.device_get(quantize(exact, scheme))
    scales = small.scales.T.astype(np.float32)

    def codes(values):
        if scheme == "int4":
            return pack((np.rint(values) + small.zeros.T).clip(0, 15))
        return values.astype(jnp.float8_e4m3fn) if scheme == "fp8" else np.rint(values)

    np.testing.assert_array_equal(small.codes, codes(exact * (1 / scales)))
    assert (small.codes != codes(exact / scales)).any()


def test_a_quantised_model_gives_the_logits_of_its_dequantised_weights(model, caplog):
    small, tokens = quantized(model, "int4"), np.arange(8)[None]
    found = {
        ".".join(map(str, path)): own[0]
        for path, layer in nnx.iter_modules(small)
        if hasattr(layer, "quantized_weights") and (own := layer.quantized_weights())
    }
    inner = ["attention.output", "attention.qkv", "mlp.experts.down", "mlp.experts.up", "mlp.shared.up"]
    assert sorted(found) == [*(f"blocks.0.{name}" for name in inner), "head"]
    assert "blocks.0.mlp.shared.down.weight stays unquantised" in caplog.text
    widened = jax.jit(lambda x: {f"{name}.weight": y.dequantize(jnp.float32) for name, y in x.items()})(found)
    twin, call = with_weights(model, named_weights(model) | widened), jax.jit(lambda x: x(tokens))
    np.testing.assert_allclose(call(small), call(twin), atol=1e-5)
    assert not any("scales" in name for name in named_weights(nnx.state(small, nnx.Param)))


def test_only_the_exact_product_offers_its_weights(model):
    name, matrix = "blocks.0.attention.output", jax.eval_shape(lambda: quantize(jnp.ones((64, 64)), "int8"))
    exact = with_coded(model, {f"{name}.weight": Coded(matrix)})
    ordered = with_coded(model, {f"{name}.weight": Coded(matrix, np.arange(64))})
    adapted = with_lora(exact, [Target(name, "o_proj", range(64), 64)], 2, 1.0)
    layers = [x.blocks[0].attention.output for x in (exact, ordered, adapted, model)]
    assert [isinstance(x, QuantizedLinear) for x in layers] == [True, True, True, False]
    assert [x.quantized_weights() is None for x in layers] == [False, True, True, True]
    assert [x.plain_weights() is None for x in layers] == [True, True, True, False]
