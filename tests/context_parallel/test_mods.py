"""`score_mod` and `mask_mod` see global indices on every mesh, and their arrays get whole gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxattn
from tests.context_parallel.sharded import mesh_of
from tests.kernels.conftest import family, hopper, triton, turing  # noqa: F401
from tests.kernels.families import dtype_for, on
from tests.kernels.mod_reference import check
from tests.kernels.reference import draw, operands

SHAPES = {"slopes": (4,), "table": (4, 9), "keys": (2, 128)}


def mods(x):
    def score_mod(s, b, h, q, k):
        return (
            s * x["slopes"][h] + x["table"][h, jnp.clip((q - k) // 4, -4, 4) + 4] + x["keys"][b, k] * q / 64
        )

    return {"score_mod": score_mod, "mask_mod": lambda b, h, q, k: (k < 5 * h + b) | (q // 20 == k // 20)}


def check_with(name, attend, length, **options):
    parameters = {name: draw(shape, jnp.float32, 7) for name, shape in SHAPES.items()}
    check(name, mods, parameters, attend, **operands(2, length, length, 4, 2, 16, dtype_for(name)), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "kind", "is_causal"),
    [
        ("ring", AxisType.Auto, True),
        ("ring", AxisType.Explicit, False),
        ("all_gather", AxisType.Auto, True),
        ("ulysses", AxisType.Auto, True),
    ],
)
def test_on_global_arrays(strategy, kind, is_causal):
    mesh = mesh_of(kind, data=2, context=2, model=2)
    attend = functools.partial(
        jaxattn.context_parallel_attention, mesh=mesh, axis_name="context", strategy=strategy
    )
    check_with("xla", attend, 61, is_causal=is_causal)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ring", "all_gather"])
def test_rows_whose_scores_are_all_hugely_negative(strategy):
    """Their lse has no room for the count of their keys, by which the devices' results are merged."""
    attend = functools.partial(
        jaxattn.context_parallel_attention, mesh=mesh_of(context=4), axis_name="context", strategy=strategy
    )
    hide = {"score_mod": lambda s, b, h, q, k: jnp.where(q % 3 == 0, -1e9, s)}
    check("xla", lambda _: hide, None, attend, **operands(1, 40, 40, 2, 1, 16, jnp.float32), is_causal=True)


@pytest.mark.slow
@pytest.mark.parametrize("family", [on("xla"), on("triton")], indirect=True)
def test_inside_shard_map(family):  # noqa: F811
    if family != "xla" and jax.default_backend() == "gpu":
        pytest.skip("the mesh is of CPU devices")

    def attend(query, key, value, **options):
        ring = functools.partial(jaxattn.ring_attention, axis_name="context", **options)
        split = jax.P(None, "context")
        return jax.shard_map(ring, mesh=mesh_of(AxisType.Auto, context=2), in_specs=split, out_specs=split)(
            query, key, value
        )

    check_with(family, attend, 64, query_offset=3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_with_the_batch_and_the_heads_split(kind):
    mesh = mesh_of(kind, data=2, model=2)
    place = jax.lax.with_sharding_constraint if kind == AxisType.Auto else jax.reshard

    def attend(query, key, value, **options):
        arrays = place((query, key, value), jax.NamedSharding(mesh, jax.P("data", None, "model")))
        return place(jaxattn.dot_product_attention(*arrays, **options), jax.NamedSharding(mesh, jax.P()))

    with jax.set_mesh(mesh):
        check_with("xla", attend, 40)


def test_closed_over_arrays_may_be_shards():
    def attend(query, key, value, slopes):
        return jaxattn.dot_product_attention(
            query,
            key,
            value,
            implementation="xla",
            score_mod=lambda s, b, h, q, k: s + slopes[h] * (k - q) / 2,
        )

    heads = jax.P(None, None, "model")
    split = jax.shard_map(
        attend, mesh=mesh_of(model=2), in_specs=(*[heads] * 3, jax.P("model")), out_specs=heads
    )
    x, slopes = draw((1, 20, 4, 8), jnp.float32, 0), draw((4,), jnp.float32, 1)
    got, want = (
        jax.jit(jax.grad(lambda y, f=f: (f(x, x, x, y) ** 2).sum()))(slopes) for f in (split, attend)
    )
    np.testing.assert_allclose(got, want, rtol=1e-4)
