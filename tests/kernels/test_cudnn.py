"""`implementation="cudnn"` keeps the contract on what it takes, and says why it refuses the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn.hardware import current_hardware
from tests.kernels import host_reference, reference
from tests.kernels.test_contract import BF16, CAUSAL, DROPOUT, F16, F32, ints

Shape = jax.ShapeDtypeStruct
X = Shape((2, 64, 4, 64), BF16)


def test_it_runs_on_request_only():
    assert jaxattn.explain(X, X, X, capability=(8, 0)).implementation != "cudnn"
    plan = jaxattn.explain(X, X, X, **CAUSAL, capability=(8, 0), implementation="cudnn")
    assert (plan.implementation, plan.deterministic) == ("cudnn", False)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"capability": (7, 5)}, "8.0 or more"),
        ({"return_residual": True}, "no float32 log-sum-exp"),
        ({"sinks": Shape((4,), F32)}, "no float32 log-sum-exp"),
        ({"backward": "deterministic"}, "no deterministic backward"),
        (DROPOUT, "no dropout"),
        ({"query_offset": 1}, "no query_offset"),
        ({"segment_ids": Shape((2, 64), jnp.int32)}, "no segment_ids"),
        ({"logits_soft_cap": 30}, "no logits_soft_cap"),
        ({"local_window_size": 3}, "end at the query's own position"),
        ({"local_window_size": (3, 0), "key_value_seq_lengths": [1, 2]}, "only without lengths"),
        ({"bias": Shape((64, 64), F32)}, "in the query's dtype"),
    ],
    ids=lambda x: "-".join(x) if isinstance(x, dict) else "",
)
def test_a_refusal_has_a_reason_and_a_way_out(options, reason):
    with pytest.raises(jaxattn.UnsupportedError, match=f'(?s)cudnn: [^\n]*{reason}.*implementation="auto"'):
        jaxattn.explain(X, X, X, **{"capability": (9, 0)} | options, implementation="cudnn")


def test_it_refuses_values_of_another_dim_as_jaxs_call_does():
    value = X.update(shape=(2, 64, 4, 32))
    with pytest.raises(ValueError, match="value"):
        jax.eval_shape(jax.nn.dot_product_attention, X, X, value)
    with pytest.raises(jaxattn.UnsupportedError, match=r"cudnn: .*head dim, 64, not 32"):
        jaxattn.explain(X, X, value, capability=(9, 0), implementation="cudnn")


def hiding(shape):
    """The first 140 keys from all, and all keys from the last query."""
    mask = np.random.default_rng(0).random(shape) < 0.8
    mask[..., :140] = False
    mask[..., 1:, :][..., -1:, :] = False
    return mask


def bias(shape, dtype=BF16, visible=True):
    return np.where(visible, np.random.default_rng(1).standard_normal(shape), -np.inf).astype(dtype)


LENGTHS = {"query_seq_lengths": ints(150, 0, 9, 201), "key_value_seq_lengths": ints(129, 200, 0, 1)}
CASES = {
    "unmasked": ((2, 77, 301, 4, 2, 40, F16), {"scale": 0.2}),
    "causal": ((2, 301, 77, 2, 2, 256, BF16), CAUSAL),
    "one-token": ((2, 1, 1, 2, 2, 8, BF16), CAUSAL),
    "window": ((1, 333, 400, 2, 1, 128, BF16), {"local_window_size": (70, 0)}),
    "lengths": ((4, 201, 201, 2, 1, 64, F16), CAUSAL | LENGTHS),
    "mask": ((2, 200, 300, 2, 2, 64, F16), {"mask": hiding((2, 1, 200, 300))}),
    "causal-mask-of-keys": ((2, 200, 300, 2, 2, 64, BF16), CAUSAL | {"mask": hiding((2, 1, 1, 300))}),
    "bias": ((2, 200, 300, 2, 2, 64, BF16), {"bias": bias((2, 2, 200, 300))}),
    "bias-for-all-rows": ((32, 200, 300, 2, 1, 64, BF16), CAUSAL | {"bias": bias((1, 2, 200, 300))}),
    "bias-for-all-heads": ((2, 200, 300, 16, 16, 64, BF16), {"bias": bias((2, 1, 200, 300))}),
    "bias-that-hides": (
        (2, 200, 300, 2, 2, 64, F16),
        {"bias": bias((1, 1, 200, 300), F16, hiding((200, 300)))},
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(name):
    shape, options = CASES[name]
    if (capability := current_hardware().capability) < (8, 0) or (shape[5] > 128 and capability[0] != 9):
        pytest.skip("cuDNN does not take this case on this GPU")
    call = jax.device_get(reference.operands(*shape)) | options
    arrays, options = reference.split(call)
    d_out, d_lse = jax.device_get(reference.cotangents_for(call["query"]))
    for operand in ("query", "key", "value") if name == "lengths" else ():
        lengths = options["query_seq_lengths" if operand == "query" else "key_value_seq_lengths"]
        arrays[operand] = arrays[operand].copy()
        arrays[operand][np.arange(201) >= lengths[:, None]] = np.nan

    def attend(arrays):
        return jaxattn.dot_product_attention(**arrays, **options, implementation="cudnn"), jnp.zeros(
            d_lse.shape
        )

    got = jax.device_get(jax.jit(reference.with_gradients, static_argnums=0)(attend, arrays, (d_out, d_lse)))
    results = got, *host_reference.references(call, (d_out, 0 * d_lse))
    reference.assert_within_contract(*({key: x for key, x in r.items() if key != "lse"} for r in results))


@pytest.mark.gpu
@pytest.mark.parametrize("transform", ["vmap", "shard_map", "checkpoint"])
def test_works_under_transformations(transform):
    if current_hardware().capability < (8, 0):
        pytest.skip("cuDNN needs compute capability 8.0")
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))

    def attend(x):
        return jaxattn.dot_product_attention(x, x, x, **CAUSAL, implementation="cudnn")

    transformed = {
        "vmap": jax.vmap(attend),
        "shard_map": jax.shard_map(attend, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")),
        "checkpoint": jax.checkpoint(attend),
    }[transform]
    x = reference.draw(X.shape, F16, 0)
    got, want = (jax.jit(jax.grad(lambda x, f=f: f(x).astype(F32).sum()))(x) for f in (transformed, attend))
    np.testing.assert_allclose(got, want, atol=4e-3, rtol=2e-3)
