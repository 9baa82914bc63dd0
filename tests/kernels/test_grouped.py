"""`grouped_matmul` and the experts' form of it, on every family, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn.ops import Groups, grouped_product
from pallas_kernels.matmul.grouped import schedule
from tests.kernels.conftest import ON_GPU

exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)
FAMILIES = pytest.mark.parametrize(
    "family", ["xla", "triton", pytest.param("hopper", marks=pytest.mark.slow)], indirect=True
)


def check(product, sizes, x, weights, d_out, sources=None, targets=None):
    """`product` takes weights of [groups, k, n]. Each result is the exact one, rounded once."""

    def both(x, weights, d_out):
        out, pull = jax.vjp(product, x, weights)
        return out, *pull(d_out)

    found = jax.jit(both)(x, weights, d_out)
    x, weights, d_out = (np.asarray(a, np.float64) for a in (x, weights, d_out))
    wanted = np.zeros(d_out.shape), np.zeros(x.shape), np.zeros(weights.shape)
    for group, rows in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        read, written = (rows if index is None else index[rows] for index in (sources, targets))
        np.add.at(wanted[0], written, x[read] @ weights[group])
        np.add.at(wanted[1], read, d_out[written] @ weights[group].T)
        wanted[2][group] = x[read].T @ d_out[written]
    roundings = 1 + (targets is not None), 1 + (sources is not None), 1  # a token's rows are added up
    for ours, exact, count in zip(found, wanted, roundings, strict=True):
        bound = count * max(float(jnp.finfo(ours.dtype).eps) * 0.51, 1e-5) * np.abs(exact).max()
        np.testing.assert_allclose(np.asarray(ours, np.float64), exact, rtol=0, atol=bound, equal_nan=False)


def normal(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype)) for shape in shapes]


def check_sizes(family, sizes, spare, k, n, dtype):
    rows = sum(sizes) + spare
    x, weights, d_out = normal(dtype, (rows, k), (len(sizes), k, n), (rows, n))
    x[sum(sizes) :] = d_out[sum(sizes) :] = weights[np.array(sizes) == 0] = np.nan
    product = functools.partial(jaxattn.grouped_matmul, group_sizes=sizes, implementation=family)
    check(product, sizes, x, weights, d_out)


@FAMILIES
@pytest.mark.parametrize(
    ("sizes", "spare", "k", "n", "dtype"),
    [
        ([0, 67, 1], 3, 72, 40, "bfloat16"),
        exhaustive([300, 0, 256, 13, 0], 0, 136, 264, "float16"),
        exhaustive([0, 0], 5, 8, 8, "bfloat16"),
        exhaustive([1], 0, 320, 64, "bfloat16"),
    ],
)
def test_groups_of_any_size_and_nothing_else_is_read(family, sizes, spare, k, n, dtype):
    check_sizes(family, sizes, spare, k, n, dtype)


@pytest.mark.parametrize("family", ["xla", "triton"], indirect=True)
def test_float32_and_odd_widths(family):
    with jax.default_matmul_precision("highest"):
        check_sizes(family, [5, 0, 70], 2, 37, 11, "float32")


def check_tokens(family, side, experts, groups, k, n):
    order = np.argsort(experts.ravel(), kind="stable").astype(np.int32)
    sizes = np.bincount(experts.ravel(), minlength=groups + 1)[:groups].astype(np.int32)
    tokens, rows = order // experts.shape[1], np.argsort(order).reshape(experts.shape).astype(np.int32)

    def product(x, weights):
        options = {"transposed": True, "tokens": side, "implementation": family}
        return grouped_product(x, weights.mT, Groups(sizes, tokens, rows), **options)

    counts = (len(experts), experts.size)[:: 1 if side == "in" else -1]
    arrays = normal("bfloat16", (counts[0], k), (groups, k, n), (counts[1], n))
    check(product, sizes, *arrays, **{"sources" if side == "in" else "targets": tokens})


@FAMILIES
@pytest.mark.parametrize("side", ["in", exhaustive("out")])
def test_the_experts_read_and_add_to_the_tokens_rows(family, side):
    experts = np.random.default_rng(0).choice([0, 0, 0, 0, 1, 2], (55, 2))  # 2 is padding
    check_tokens(family, side, experts, 2, 72, 40)


@pytest.mark.skipif(not ON_GPU, reason="too large for the interpreters")
@pytest.mark.parametrize("family", ["hopper", "triton"], indirect=True)
@pytest.mark.parametrize("seed", range(6))
def test_seeded_shapes_on_the_card(family, seed):
    rng = np.random.default_rng(seed)
    groups, (k, n) = int(rng.choice([3, 20, 130])), map(int, 8 * rng.integers(1, 170, 2))
    shares = rng.dirichlet(np.full(groups, 0.4))
    if seed % 3:
        experts = rng.choice(groups, (int(rng.integers(500, 4000)), 3), p=shares)
        check_tokens(family, ("in", "out")[seed % 2], experts, groups, k, n)
    else:
        check_sizes(family, rng.multinomial(12000, shares).tolist(), 300, k, n, "bfloat16")


@pytest.mark.parametrize("most", [3, 600, 7000])
def test_the_schedule_covers_every_row_once(most):
    rng, columns, rows = np.random.default_rng(most), 3, 9 * 7000
    sizes = (rng.integers(0, most, 9) * (rng.random(9) < 0.8)).astype(np.int32)
    table = np.asarray(jax.jit(schedule.of_product, static_argnums=(1, 2))(sizes, rows, columns).table)
    used = table[2].tolist().index(-1)
    assert (table[2, used:] == -1).all()
    seen = np.zeros((rows, columns), int)
    for group, first, count, column, _ in table[:, :used].T:
        assert 0 < count <= schedule.TALLEST
        seen[first : first + count, column] += 1 + group
    wanted = 1 + np.repeat(np.arange(10), [*sizes, rows - sizes.sum()])
    np.testing.assert_array_equal(seen, np.tile(wanted[:, None], columns))


def test_it_transforms_as_ragged_dot_does():
    x, weights = normal("float32", (2, 9, 4), (3, 4, 5))
    sizes = jnp.array([2, 0, 6])

    def results(product):
        def loss(weights, x):
            return jnp.sin(product(x, weights, sizes)).sum()

        curvature = jax.jvp(lambda w: jax.grad(loss)(w, x[0]), (weights,), (weights,))
        return curvature, jnp.stack([jax.grad(loss)(weights, row) for row in x]), loss

    with jax.default_matmul_precision("highest"):
        (*ours, loss), (*theirs, _) = map(results, (jaxattn.grouped_matmul, jax.lax.ragged_dot))
        mapped = jax.vmap(jax.grad(loss), (None, 0))(weights, x)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=2e-5), [*ours, mapped], [*theirs, theirs[1]]
    )


@pytest.mark.parametrize("specs", [("d", None), exhaustive((None, "d"))])
def test_explicit_mesh_axes(specs):
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    arrays, sizes = normal("float32", (6, 4), (2, 4, 3), (6, 3)), [1, 4]
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,))):

        def product(*operands):
            placed = (jax.sharding.reshard(x, jax.P(spec)) for x, spec in zip(operands, specs, strict=True))
            return jax.sharding.reshard(jaxattn.grouped_matmul(*placed, sizes), jax.P())

        with jax.default_matmul_precision("highest"):
            check(product, sizes, *arrays)


def test_sizes_on_a_device_are_clamped():
    x, weights = normal("float32", (6, 4), (4, 4, 3))
    found = jaxattn.grouped_matmul(x, weights, jnp.array([-3, 2, 2**31 - 1, 2**31 - 1]))
    np.testing.assert_array_equal(found, jaxattn.grouped_matmul(x, weights, [0, 2, 4, 0]))
    assert jaxattn.grouped_matmul(x[:0], weights, [0] * 4).shape == (0, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group_sizes": [4, 3]}, "at most the 6 rows"),
        ({"group_sizes": [-1, 3]}, "0 or more"),
        ({"group_sizes": [6]}, "group_sizes"),
        ({"group_sizes": [1.0, 2.0]}, "group_sizes"),
        ({"group_sizes": None}, "group_sizes"),
        ({"x": np.ones((6, 5), np.float32)}, r"\[rows, k\]"),
        ({"x": np.ones((6, 4), np.float16)}, "one dtype"),
        ({"implementation": "turing"}, "does not have this operation"),
    ],
)
def test_bad_arguments(change, message):
    x, weights = normal("float32", (6, 4), (2, 4, 3))
    with pytest.raises((jaxattn.InputError, jaxattn.UnsupportedError), match=message):
        jaxattn.grouped_matmul(**{"x": x, "weights": weights, "group_sizes": [1, 2]} | change)
