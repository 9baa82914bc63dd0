"""The kernels read Q, K, V and dO where they lie, at any head dim and length."""

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import jaxprs_in_params

import jaxattn
from pallas_kernels.common.contract import Hardware

Shape = jax.ShapeDtypeStruct
KERNEL = {"triton": "triton_kernel_call", "turing": "mpmd_map", "hopper": "mpmd_map"}
QUERIES, KEYS = 1001, 1203


def equations(jaxpr):
    """Those that compute: not a call that wraps others, a residual's name or what is inside a kernel."""
    for equation in jaxpr.eqns:
        inner, name = list(jaxprs_in_params(equation.params)), equation.primitive.name
        if inner and name not in KERNEL.values():
            yield from (x for called in inner for x in equations(called))
        elif name not in ("name", "optimization_barrier"):
            yield equation


@pytest.mark.parametrize("family", KERNEL)
@pytest.mark.parametrize(("dim", "value_dim", "with_lengths"), [(72, 40, True), (80, 96, False)])
def test_only_kernels_write_16_bit_arrays_of_an_inputs_size(
    monkeypatch, family, dim, value_dim, with_lengths
):
    """A padded or zeroed copy would be one. Delta's terms are float32, and XLA fuses them into their sum."""
    if family == "triton":
        pytest.importorskip("triton", reason="Triton is for Linux only")
    monkeypatch.setattr("jaxattn.hardware.hardware_of", lambda _: Hardware("gpu", "H100", (9, 0), 132))

    def step(inputs, d_out, lengths):
        options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths} if with_lengths else {}
        out, pull = jax.vjp(
            lambda *x: jaxattn.dot_product_attention(
                *x, **options, implementation=family, backward="recompute"
            ),
            *inputs,
        )
        return out, pull(d_out)

    *inputs, d_out = (
        Shape((1, length, 2, x), jnp.float16)
        for length, x in ((QUERIES, dim), (KEYS, dim), (KEYS, value_dim), (QUERIES, value_dim))
    )
    program = jax.make_jaxpr(step)(inputs, d_out, Shape((1,), jnp.int32))
    smallest = min(x.size for x in (*inputs, d_out))
    writers = [
        equation.primitive.name
        for equation in equations(program.jaxpr)
        if any(x.aval.dtype == jnp.float16 and x.aval.size >= smallest for x in equation.outvars)
    ]
    assert writers == [KERNEL[family]] * 3, writers
