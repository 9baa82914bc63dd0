"""Operands that are sharded over batch or heads stay there, and shared ones get their whole gradient."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn.attention import partitioning, vjp
from tests.kernels import reference
from tests.kernels.test_contract import BF16, CAUSAL, DROPOUT, F32, ints
from tests.kernels.test_transforms import AUTO, EXPLICIT

P, slow = jax.P, pytest.mark.slow


class Opaque(vjp.Unsplit):
    """The xla family, partitioned as a kernel is, so that this can run on CPUs."""

    def _on_shards(self, *call):
        return partitioning.over_auto_axes(*call)


@pytest.fixture
def mesh(request, monkeypatch):
    if request.param.endswith("kernel"):
        monkeypatch.setattr(partitioning, "KERNEL_PLATFORM", "cpu")
        monkeypatch.setattr(vjp, "Unsplit", Opaque)
    kind = EXPLICIT if request.param.startswith("explicit") else AUTO
    return jax.make_mesh((2, 4), ("batch", "heads"), (kind, kind), devices=jax.devices("cpu"))


def attend(arrays, **options):
    return jaxattn.dot_product_attention(**arrays, **options, implementation="xla", return_residual=True)


def placed(mesh, name, x):
    """Split over the batch and the heads, where the array has them and the mesh divides them."""
    layout = {"bias": ("batch", "heads"), "mask": ("batch", "heads")}.get(name, ("batch", None, "heads"))
    spec = [
        axis if axis and size % mesh.shape[axis] == 0 else None
        for axis, size in zip(layout, x.shape, strict=False)
    ]
    return jax.device_put(x, jax.NamedSharding(mesh, P(*spec)))


def check(mesh, function, arrays, options):
    """Returns the dtypes that the program sums across devices."""
    cotangents = reference.cotangents_for(arrays["query"], arrays["value"])
    operands = (
        {name: placed(mesh, name, x) for name, x in arrays.items()},
        [placed(mesh, "", x) for x in cotangents],
    )
    lowered = jax.jit(functools.partial(reference.with_gradients, function)).lower(*operands)
    program = lowered.compile()
    got = program(*operands)
    reference.assert_within_contract(jax.device_get(got), *reference.references(arrays | options, cotangents))
    assert not re.findall(r"\S+ (?:all-gather|all-to-all)\(", program.as_text())
    assert got["d_query"].sharding.is_equivalent_to(operands[0]["query"].sharding, 4)
    return set(re.findall(r"(?s)all_reduce.*?\^bb0\(%\w+: tensor<(\w+)>", lowered.as_text()))


@slow
@pytest.mark.parametrize(
    ("mesh", "heads", "kv_heads", "bias_shape"),
    [
        ("explicit", 8, 2, (1, 8, 21, 23)),
        ("auto-kernel", 8, 2, (1, 1, 21, 23)),
        ("explicit", 12, 3, (2, 1, 1, 23)),
        ("auto-kernel", 12, 3, (2, 12, 21, 23)),
        ("auto-kernel", 8, 4, (1, 8, 21, 23)),
        ("auto-xla", 4, 1, (1, 4, 21, 23)),
    ],
    indirect=["mesh"],
    ids=str,
)
def test_shared_operands_get_their_whole_gradient(mesh, heads, kv_heads, bias_shape):
    arrays = reference.operands(2, 21, 23, heads, kv_heads, 8, BF16)
    arrays["bias"] = reference.draw(bias_shape, BF16, 5)
    options = (
        DROPOUT | CAUSAL | {"query_offset": ints(2, 9), "mask": np.arange(46).reshape(2, 1, 1, 23) % 5 > 0}
    )
    assert check(mesh, functools.partial(attend, **options), arrays, options) <= {"f32"}


@slow
@pytest.mark.parametrize("mesh", ["explicit", "auto-kernel"], indirect=True)
def test_values_of_another_dim_stay_on_their_shards(mesh):
    check(mesh, attend, reference.operands(2, 21, 23, 8, 2, (24, 16), BF16), {})


@pytest.mark.parametrize("mesh", ["explicit"], indirect=True)
def test_a_shared_key_head_crosses_the_devices_once(mesh):
    arrays = {name: placed(mesh, name, x) for name, x in reference.operands(2, 5, 7, 4, 1, 8, F32).items()}
    text = jax.jit(jax.grad(lambda arrays: attend(arrays)[0].sum())).lower(arrays).as_text()
    assert re.findall(r"(?s)all_reduce.*?\}\) : \(tensor<(\w+)>", text) == ["1x7x1x8xf32"] * 2


@slow
@pytest.mark.parametrize(
    ("mesh", "bias_rows"), [("explicit-kernel", 1), ("auto-kernel", 1), ("auto-kernel", 2)], indirect=["mesh"]
)
def test_vmap_over_a_sharded_batch(mesh, bias_rows):
    arrays = reference.operands(2, 21, 23, 4, 4, 8, F32) | {
        "bias": reference.draw((bias_rows, 4, 21, 23), F32, 5)
    }

    def mapped(arrays):
        axes = dict.fromkeys(arrays, 0)
        if bias_rows == 1:
            arrays, axes["bias"] = arrays | {"bias": arrays["bias"][0]}, None
        return jax.vmap(attend, (axes,))(arrays)

    check(mesh, mapped, arrays, {})


@slow
@pytest.mark.parametrize("mesh", ["auto-kernel"], indirect=True)
def test_vmap_twice_with_the_query_shared(mesh):
    arrays = reference.operands(2, 21, 23, 4, 4, 8, F32) | {"bias": reference.draw((1, 4, 21, 23), F32, 5)}

    def mapped(arrays):
        def one(offset, factor):
            return attend(arrays | {"bias": arrays["bias"] * factor}, **CAUSAL, query_offset=offset)

        results = jax.vmap(jax.vmap(one, (0, None)), (None, 0))(ints(0, 3, 1), jnp.array([2.0, 1.0]))
        return jax.tree.map(lambda x: x[1, 1], results)

    check(mesh, mapped, arrays, CAUSAL | {"query_offset": 3})


def test_shard_map_sums_a_shared_bias_in_float32():
    mesh = jax.make_mesh((2, 4), ("batch", "heads"), (AUTO, AUTO), devices=jax.devices("cpu"))
    arrays = reference.operands(2, 21, 23, 4, 4, 8, BF16) | {"bias": reference.draw((1, 1, 21, 23), BF16, 5)}
    spec = P("batch", None, "heads")
    specs = dict.fromkeys(arrays, spec) | {"bias": P()}
    assert check(mesh, jax.shard_map(attend, mesh=mesh, in_specs=(specs,), out_specs=spec), arrays, {}) == {
        "f32"
    }


@slow
def test_operands_that_are_whole_on_an_explicit_mesh_need_no_set_mesh():
    mesh = jax.make_mesh((2,), ("x",), (EXPLICIT,), devices=jax.devices("cpu"))
    arrays = reference.operands(1, 9, 9, 2, 2, 8, F32)
    gradient = jax.jit(jax.grad(lambda arrays: attend(arrays)[0].sum()))
    got = gradient(jax.device_put(arrays, jax.NamedSharding(mesh, P())))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), got, gradient(arrays))
