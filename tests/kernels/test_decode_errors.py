"""What `decode_attention` refuses, and which family it chooses."""

import sys
import warnings

import jax
import jax.numpy as jnp
import pytest

from jaxattn import UnsupportedError, decode_attention
from jaxattn.attention import decode, dispatch
from jaxattn.errors import InputError
from pallas_kernels.common.contract import Hardware
from tests.kernels.decode_reference import assert_close, expected, problem

H100, T4 = Hardware("gpu", "H100", (9, 0), 132), Hardware("gpu", "T4", (7, 5), 40)


def trace(dim=64, dtype=jnp.bfloat16, queries=1, batch=2, lengths=(3, 4), **options):
    query, cache = (jax.ShapeDtypeStruct((batch, n, 4, dim), dtype) for n in (queries, 8))
    return str(jax.make_jaxpr(lambda q, k: decode_attention(q, k, k, lengths, **options))(query, cache))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"queries": 17}, "17 tokens a row.*use dot_product_attention"),
        ({"lengths": None}, "lengths is None"),
        ({"lengths": [1, 9]}, "lengths holds 9"),
        ({"lengths": [-1, 2]}, "lengths holds -1"),
        ({"lengths": [1, 2, 3]}, r"lengths has shape \(3,\)"),
        ({"lengths": [1.0, 2.0]}, "pass integers"),
        ({"dtype": jnp.int8}, "query has dtype int8"),
        ({"implementation": "fast"}, "implementation is 'fast'"),
        ({"implementation": "cudnn"}, "cudnn: it does not have this operation"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(InputError, match=message):
        trace(**call)


@pytest.mark.parametrize(
    ("hardware", "call", "reason"),
    [
        (T4, {}, "capability 9.x"),
        (H100, {"dtype": jnp.float32}, "not float32"),
        (H100, {"dim": 20}, "not 20"),
        (H100, {"dim": 264}, "not 264"),
        (H100, {"batch": 2**19, "queries": 16, "lengths": jnp.zeros(2**19, jnp.int8)}, "too large"),
    ],
)
def test_a_refusal_is_an_error_if_named_and_else_one_warning(monkeypatch, hardware, call, reason):
    monkeypatch.setattr(decode, "current_hardware", lambda *_: hardware)
    monkeypatch.setattr(dispatch, "_fallbacks_reported", set())
    monkeypatch.setitem(sys.modules, "jax_triton", None)  # which would take some of these
    with pytest.raises(UnsupportedError, match=f"(?s){reason}.*xla: can take it"):
        trace(**call, implementation="hopper")
    with warnings.catch_warnings(record=True, action="always") as caught:
        trace(**call), trace(**call)
    assert [reason in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize(("default", "kernel"), [("", True), ("cudnn", True), ("xla", False)])
def test_a_default_family_applies_if_it_can_decode(monkeypatch, default, kernel):
    monkeypatch.setattr(decode, "current_hardware", lambda *_: H100)
    monkeypatch.setenv("JAXATTN_IMPLEMENTATION", default)
    assert ("wgmma" in trace()) == kernel


def test_a_derivative_is_refused_unless_it_is_stopped():
    query, *rest = problem([5], 8, dtype=jnp.float32)
    with pytest.raises(InputError, match="no derivative; use dot_product_attention"):
        jax.grad(lambda q: decode_attention(q, *rest).sum())(query)
    stopped = jax.grad(lambda q: (q * decode_attention(jax.lax.stop_gradient(q), *rest)).sum())(query)
    assert_close(stopped, expected(query, *rest))


def test_the_caches_must_have_one_head_dim():
    query, key, value = (jnp.zeros((1, 1, 2, dim)) for dim in (16, 16, 8))
    with pytest.raises(InputError, match=r"head dim 16 and value_cache 8.*use dot_product_attention"):
        decode_attention(query, key, value, [1])
