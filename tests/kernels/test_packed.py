"""Attention on a packed QKV projection meets the contract, whether it is read in place or split."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.attention.packed import packed_attention, split_heads
from tests.kernels import reference

Shape = jax.ShapeDtypeStruct
slow, gpu = pytest.mark.slow, pytest.mark.gpu


def operands(batch, length, heads, kv_heads, dim, dtype):
    """The projection, its bias and the output's cotangent."""
    width = (heads + 2 * kv_heads) * dim
    return (
        reference.draw((batch, length, width), dtype, 0),
        reference.draw((width,), "float32", 1) / 4,
        reference.draw((batch, length, heads, dim), dtype, 2),
    )


def with_gradients(attend, projected, bias, d_out):
    out, pull = jax.vjp(attend, projected, bias)
    return out, *pull(d_out)


def check(shape, dtype, **options):
    _, _, heads, kv_heads, _ = shape
    projected, bias, d_out = operands(*shape, dtype)
    attend = functools.partial(packed_attention, heads=heads, kv_heads=kv_heads, **options)
    out, gradient, d_bias = jax.jit(functools.partial(with_gradients, attend))(projected, bias, d_out)

    parts = split_heads(projected + bias.astype(dtype)[None, None], heads, kv_heads)
    call = dict(zip(("query", "key", "value"), parts, strict=False)) | options
    exact, rounded = reference.references(call, (d_out, np.zeros(d_out.shape[:3], np.float32)))
    got = dict(zip(("d_query", "d_key", "d_value"), split_heads(gradient, heads, kv_heads), strict=False))
    del exact["lse"]
    reference.assert_within_contract(jax.device_get(got | {"out": out}), exact, rounded)

    rows = np.asarray(gradient, np.float64).reshape(-1, len(bias))
    assert d_bias.dtype == jnp.float32
    assert np.all(np.abs(d_bias - rows.sum(0).astype(np.float32)) <= 1e-6 * np.abs(rows).sum(0))


FEATURES = {
    "segment_ids": np.repeat([[0, 1, 2, 2], [5, 5, 3, 5]], 50, axis=1),
    "local_window_size": (90, 0),
    "dropout_rate": 0.2,
    "dropout_rng": np.array([1, 2], np.uint32),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype", "backward", "options"),
    [
        ((1, 150, 2, 1, 64), "bfloat16", "recompute", {}),
        ((1, 70, 2, 2, 40), "float16", "atomic", {}),
        ((1, 130, 4, 2, 64), "bfloat16", "atomic", {}),
        ((2, 70, 1, 1, 256), "bfloat16", "recompute", {}),
        ((1, 64, 2, 1, 200), "bfloat16", "recompute", {}),
        pytest.param((1, 70, 1, 1, 80), "bfloat16", "atomic", {}, marks=gpu),
        *(
            pytest.param(shape, dtype, backward, options, marks=gpu)
            for backward in ("atomic", "recompute", "workspace")
            for shape, dtype, options in [
                ((4, 1024, 12, 12, 64), "bfloat16", {}),
                ((1, 2047, 8, 2, 64), "float16", {}),
                ((2, 200, 6, 3, 48), "bfloat16", FEATURES),
                ((2, 320, 4, 2, 128), "float16", {}),
                ((2, 333, 4, 2, 72), "bfloat16", {"key_value_seq_lengths": np.int32([333, 70])}),
                ((1, 192, 2, 2, 256), "bfloat16", {}),
            ]
        ),
    ],
    ids=lambda x: "features" if x is FEATURES else str(x).replace(" ", ""),
)
@pytest.mark.usefixtures("hopper", "only_attention_interpreted")
def test_hopper_gives_the_gradients_of_the_projection_and_its_bias(shape, dtype, backward, options):
    check(shape, dtype, is_causal=True, implementation="hopper", backward=backward, **options)


def test_a_family_without_packed_kernels_gets_the_parts():
    check((2, 200, 4, 2, 12), "float32", is_causal=True, implementation="xla", **FEATURES)
