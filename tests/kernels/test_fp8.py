"""The casts to fp8, and the products. Without a GPU the kernel is interpreted, and the products emulated."""

import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.errors import InputError, UnsupportedError
from jaxattn.hardware import hardware_with
from jaxattn.ops import Groups, fp8, fp8_head, grouped_product
from jaxattn.ops.activation import ACTIVATIONS
from jaxattn.ops.fp8_grouped import fp8_grouped_product
from pallas_kernels.reductions import cast_transpose
from pallas_kernels.reductions.fp8 import E4M3, E5M2, HEADROOM, TILE, Cast, Source
from tests.kernels.conftest import ON_GPU, need_a_card
from tests.kernels.reference import draw
from tests.kernels.test_fused import BF16, F32, exhaustive, in_float64, on_gpu, with_gradients


@pytest.fixture(scope="module", autouse=True)
def _small_matrices_are_sampled():
    if ON_GPU:
        need_a_card((8, 9))
    with mock.patch("pallas_kernels.reductions.fp8.SAMPLED_FROM", 64 * 128):
        fp8._cast.clear_cache()
        yield
    fp8._cast.clear_cache()


@pytest.fixture(params=["xla", "pallas"])
def implementation(request):
    """The model's."""
    if request.param == "xla" or ON_GPU:
        yield "xla" if request.param == "xla" else None
    else:
        from tests.kernels.interpreter import interpreted_hopper

        # Overlapping tiles write the same bits to one place, which the detector calls a race.
        with (
            interpreted_hopper(detect_races=False),
            mock.patch.object(cast_transpose, "transpose", jnp.transpose),
        ):
            yield None


def cast(source, form, implementation):
    traced = jax.jit(lambda source: fp8.cast(source, form, implementation)).trace(source)
    assert ("gmem" in str(traced.jaxpr)) == (implementation is None)
    return jax.device_get(traced.lower().compile()(source))


def wide(x):
    return np.asarray(x, np.float64)


def rounded(x, dtype):
    """With the tightest scale."""
    scale = 2 ** np.ceil(np.log2(np.abs(wide(x)).max() / float(jnp.finfo(dtype).max)))
    return wide((wide(x) / scale).astype(dtype)) * scale


def error(got, exact):
    return np.linalg.norm(wide(got) - exact) / np.linalg.norm(exact)


def check_scale(matrix, exact):
    room = float(jnp.finfo(matrix.codes.dtype).max) * float(matrix.scale) / np.abs(exact).max()
    assert np.frexp(matrix.scale)[0] == 0.5
    assert 1 <= room < 2 * HEADROOM[matrix.codes.dtype]
    np.testing.assert_array_equal(matrix.transposed.view(np.uint8), matrix.codes.view(np.uint8).T)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((80, 144), E4M3),
        exhaustive((32, 128), E5M2),
        exhaustive((192, 144), E4M3),
        on_gpu((16384, 2048), E5M2),
        on_gpu((4816, 1600), E4M3),
    ],
    ids=str,
)
def test_a_cast_rounds_to_nearest_at_any_size_and_an_outlier_does_not_overflow(implementation, shape, dtype):
    x = np.array(draw(shape, BF16, 0))
    with_outlier = x.copy()
    with_outlier[-1, -3] = -1e5  # in a row that is not sampled
    only_one = np.where(with_outlier == x, 0, x).astype(BF16)
    for given in (x, (1e-12 * x).astype(BF16), (1e30 * x).astype(BF16), with_outlier, only_one):
        matrix, _ = cast(Source(given), Cast(dtype), implementation)
        check_scale(matrix, wide(given))
        np.testing.assert_array_equal(wide(matrix.codes), wide((wide(given) / matrix.scale).astype(dtype)))


@pytest.mark.parametrize(
    ("shape", "name", "gated", "biased"),
    [
        ((64, 2 * 144), "silu", True, True),
        exhaustive((64, 256), "gelu_tanh", False, True),
        exhaustive((48, 128), "relu_squared", False, False),
        on_gpu((2048, 16384), "silu", True, False),
        on_gpu((4096, 3072), "gelu_tanh", False, True),
        *(on_gpu((1024, 2 * 1008), name, True, True) for name in ACTIVATIONS),
    ],
    ids=str,
)
@pytest.mark.parametrize("outlier", [exhaustive(1), 1000])
def test_an_activation_and_its_gradient_are_rounded_once(implementation, shape, name, gated, biased, outlier):
    x, d_out = draw(shape, BF16, 0), draw((shape[0], shape[1] // (1 + gated)), BF16, 2)
    x, d_out = (y.at[5].multiply(jnp.asarray(by, BF16)) for y, by in ((x, outlier**0.25), (d_out, outlier)))
    bias = draw(shape[1:], F32, 1) if biased else None

    def activate(x, bias):
        gate, *value = jnp.split(x + bias if biased else x, 1 + gated, axis=-1)
        return ACTIVATIONS[name](gate) * (value[0] if gated else 1)

    value, (d_x, d_bias) = in_float64(activate, (x, bias), d_out)
    for source, dtype, exact in ((Source(x, bias), E4M3, value), (Source(x, bias, d_out), E5M2, d_x)):
        matrix, sums = cast(source, Cast(dtype, name, gated), implementation)
        check_scale(matrix, exact)
        info, scale = jnp.finfo(dtype), float(matrix.scale)
        slack = scale * float(info.smallest_subnormal) / 2 + 1e-6 * np.abs(exact).max()
        np.testing.assert_allclose(wide(matrix.codes) * scale, exact, rtol=float(info.eps) / 2, atol=slack)
    assert error(sums, d_bias) < 1e-5 if biased else sums is None


@pytest.mark.exhaustive
@pytest.mark.parametrize("rows", [32, 64])
def test_zeros_stay_zeros_and_what_is_not_finite_shows(implementation, rows):
    for value, row in [(0, 0), *itertools.product((np.inf, np.nan), (0, 7))]:
        matrix, _ = cast(
            Source(jnp.zeros((rows, 128), BF16).at[row, 9].set(value)), Cast(E4M3), implementation
        )
        with np.errstate(invalid="ignore"):
            back = wide(matrix.codes) * matrix.scale
        assert (back == 0).all() if value == 0 else not np.isfinite(back[row, 9])


def test_each_thread_holds_the_same_elements_before_and_after_the_transpose():
    """The interpreter has no layouts."""

    def by_thread(layout, elements):
        layout = layout.to_mgpu()
        for tile in layout.tiling.tiles:
            outer, last = elements.shape[:-2], np.array(elements.shape[-2:]) // tile
            elements = elements.reshape(*outer, last[0], tile[0], last[1], tile[1]).swapaxes(-3, -2)
        threads = (*layout.warp_dims, *layout.lane_dims)
        return np.moveaxis(elements, threads, range(len(threads))).reshape(128, -1, layout.vector_length)

    elements = np.arange(np.prod(TILE)).reshape(TILE)
    before = by_thread(cast_transpose.LAYOUT, elements)
    np.testing.assert_array_equal(by_thread(cast_transpose.TRANSPOSED, elements.T), before.swapaxes(1, 2))


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(21, 48, 32), on_gpu(250, 512, 1024), on_gpu(4096, 2048, 3072)]
)
def test_the_three_products_are_those_of_the_rounded_operands(rows, inputs, outputs):
    x, weight = draw((2, rows, inputs), BF16, 0), 0.02 * draw((outputs, inputs), BF16, 1)
    d_out = 1e-7 * draw((2, rows, outputs), BF16, 2)
    out, (d_x, d_weight) = jax.jit(lambda *x: with_gradients(fp8.fp8_product, *x))((x, weight), d_out)
    x, weight, d_out = rounded(x, E4M3), rounded(weight, E4M3), rounded(d_out, E5M2)
    assert error(out, x @ weight.T) < 2**-8
    assert error(d_x, d_out @ weight) < 2**-8
    assert error(d_weight, np.tensordot(d_out, x, ((0, 1), (0, 1)))) < 2**-8


@pytest.mark.parametrize(
    ("rows", "width", "gated"), [(32, 128, True), exhaustive(32, 128, False), on_gpu(2048, 1024, True)]
)
def test_the_mlp_has_the_error_of_its_roundings_in_a_shard_map_with_remat(implementation, rows, width, gated):
    operands = (
        draw((rows, width), BF16, 0),
        width**-0.5 * draw(((1 + gated) * width, width), BF16, 1),
        draw(((1 + gated) * width,), F32, 2),
        draw((width, width), BF16, 3),
    )

    def exact(x, up, bias, down):
        gate, *value = jnp.split(x @ up.T + bias, 1 + gated, axis=1)
        return jax.nn.silu(gate) * (value[0] if gated else 1) @ down.T

    def mlp(*operands):
        return fp8.fp8_mlp(*operands, "silu", gated=gated, implementation=implementation)

    mesh, specs = jax.sharding.Mesh(jax.devices()[:1], ("data",)), (jax.P("data"), *[jax.P()] * 3)
    sharded = jax.shard_map(jax.checkpoint(mlp), mesh=mesh, in_specs=specs, out_specs=specs[0])
    d_out = draw((rows, width), BF16, 4)
    got = jax.jit(lambda *x: with_gradients(sharded, *x))(operands, d_out)
    out, *gradients = jax.tree.leaves(jax.tree.map(error, got, in_float64(exact, operands, d_out)))
    # A rounding costs 2.7% in e4m3 and 5.3% in e5m2. They add in squares: up to 6 of one, and 2 of the other.
    assert 0.02 < out < 0.07
    assert max(gradients) < 0.1


@pytest.mark.parametrize(
    ("rows", "width", "vocab"), [(150, 128, 131), on_gpu(4100, 768, 50257), on_gpu(512, 2048, 128256)]
)
def test_the_head_has_the_loss_and_gradients_of_its_rounded_operands(
    implementation, monkeypatch, rows, width, vocab
):
    monkeypatch.setattr(fp8_head, "CHUNK_BYTES", rows * (vocab + 128))  # two chunks
    hidden, head = draw((rows, width), BF16, 0), 2 * width**-0.5 * draw((vocab, width), F32, 1)
    hidden, head = hidden.at[:, 0].set(8), head.at[:, 0].set(-1)  # padding would have the largest logits
    targets = np.random.default_rng(0).integers(vocab, size=rows, dtype=np.int32)
    targets[:3] = 0, -1, vocab - 1

    @jax.jit
    def run(hidden, head, targets):
        options = fp8_head.Options(implementation=implementation)
        return jax.value_and_grad(fp8_head.fp8_cross_entropy, (0, 1))(hidden, head, targets, 0.3, options)

    loss, (d_hidden, d_head) = run(hidden, head, targets)
    x, weight, counted = rounded(hidden, E4M3), rounded(head, E4M3), targets >= 0
    logits = wide((x @ weight.T).astype(BF16))
    softmax = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    d_logits = 0.3 * rounded((softmax - (np.arange(vocab) == targets[:, None])) * counted[:, None], E5M2)
    assert loss == pytest.approx(-0.3 * np.log(softmax[np.arange(rows), targets])[counted].sum(), rel=1e-3)
    assert error(d_hidden, d_logits @ weight) < 2**-7
    assert error(d_head, d_logits.T @ x) < 2**-7
    assert np.isnan(run(hidden, head, np.full_like(targets, vocab))[0])


@pytest.mark.exhaustive
def test_shards_of_the_vocabulary_give_the_whole_heads_loss_and_gradients():
    """The last of three shards holds only padding."""
    if len(jax.devices()) < 3:
        pytest.skip("needs three devices")
    hidden, head, targets = draw((32, 16), BF16, 0), draw((24, 16), F32, 1), np.arange(-1, 31) % 14 - 1
    mesh = jax.sharding.Mesh(jax.devices()[:3], ("tensor",))

    def loss(hidden, head, shard=None):
        return fp8_head.fp8_cross_entropy(hidden, head[:13], targets, 0.3, fp8_head.Options(shard))

    specs = {"in_specs": (jax.P(), jax.P("tensor")), "out_specs": jax.P()}
    split = jax.shard_map(lambda *x: loss(*x, ("tensor", 13)), mesh=mesh, **specs)
    got, wanted = (jax.jit(jax.value_and_grad(f, (0, 1)))(hidden, head) for f in (split, loss))
    assert max(jax.tree.leaves(jax.tree.map(lambda x, y: error(x, wide(y)), got, wanted))) < 2**-7


@pytest.mark.parametrize("side", ["in", "out"])
@pytest.mark.parametrize(("tokens", "groups", "k", "n"), [(27, 3, 48, 32), on_gpu(3001, 20, 1040, 784)])
def test_the_experts_round_all_but_the_operands_of_their_own_gradient(side, tokens, groups, k, n):
    experts = np.random.default_rng(0).integers(groups + 1, size=(tokens, 2))  # the last is padding
    order = np.argsort(experts.ravel(), kind="stable").astype(np.int32)
    sizes = np.bincount(experts.ravel())[:groups].astype(np.int32)
    routing = Groups(sizes, order // 2, np.argsort(order).reshape(experts.shape).astype(np.int32))
    read, written = (order // 2, np.arange(order.size))[:: 1 if side == "in" else -1]
    x, weights = draw((read.max() + 1, k), BF16, 0), 0.02 * draw((groups, n, k), BF16, 1)
    d_out = 1e-7 * draw((written.max() + 1, n), BF16, 2)

    def product(x, weights):
        return fp8_grouped_product(x, weights, routing, side)

    got = jax.tree.leaves(jax.jit(lambda *x: with_gradients(product, *x))((x, weights), d_out))
    x_8, weights_8, d_out_8 = rounded(x, E4M3), rounded(weights, E4M3), rounded(d_out, E5M2)
    wanted = [np.zeros(y.shape) for y in got]
    for group, rows in enumerate(np.split(np.arange(sizes.sum()), np.cumsum(sizes)[:-1])):
        np.add.at(wanted[0], written[rows], x_8[read[rows]] @ weights_8[group].T)
        np.add.at(wanted[1], read[rows], d_out_8[written[rows]] @ weights_8[group])
        wanted[2][group] = wide(d_out)[written[rows]].T @ wide(x)[read[rows]]
    assert max(map(error, got, wanted)) < 2**-8


@pytest.mark.parametrize("family", ["triton", exhaustive("hopper")], indirect=True)
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_each_family_of_grouped_products_takes_codes(family, dtype):
    x, weights = draw((70, 144), F32, 0).astype(dtype), draw((3, 48, 144), F32, 1).astype(E4M3)
    groups = Groups(np.int32([1, 0, 66]), scale=np.float32([2**-70]))
    got = grouped_product(x, weights, groups, transposed=True, implementation=family)
    wanted = [wide(x[:1]) @ wide(weights[0]).T, wide(x[1:67]) @ wide(weights[2]).T, np.zeros((3, 48))]
    assert got.dtype == BF16
    assert error(got, 2.0**-70 * np.concatenate(wanted)) < 2**-8


def test_other_dtypes_and_older_cards_are_refused():
    with pytest.raises(InputError, match="bfloat16 arrays, not float16"):
        fp8.fp8_product(jnp.ones((16, 16), jnp.float16), jnp.ones((16, 16), BF16))
    with pytest.raises(UnsupportedError, match=r"8\.9 or more.* this is a GPU \(compute capability 8\.6\)"):
        fp8.check_hardware(hardware_with((8, 6)))
    fp8.check_hardware(hardware_with((8, 9)))
