"""`bias_grad` and `add_bias`. Without a GPU the kernel runs in the interpreter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests.kernels.conftest import ON_GPU
from tests.kernels.reference import draw

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


@pytest.fixture(params=["xla", "pallas"])
def implementation(request):
    if request.param == "xla" or ON_GPU:
        yield request.param
    else:
        from tests.kernels.interpreter import interpreted_hopper

        # Overlapping strips write the same bits to one place, which the detector calls a race.
        with interpreted_hopper(detect_races=False):
            yield request.param


def assert_is_column_sum(got, rows):
    rows = np.asarray(rows, np.float64)
    assert (got.shape, got.dtype) == (rows.shape[-1:], F32)
    axes = tuple(range(rows.ndim - 1))
    error = np.abs(np.asarray(got, np.float64) - rows.sum(axes))
    assert (error <= 4 * np.finfo(np.float32).eps * np.abs(rows).sum(axes)).all()


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 35, 1600), BF16),
        ((9, 4800), F16),
        ((5, 6400), F32),
        ((3000, 1), BF16),
        ((700, 3), F32),
        ((0, 768), BF16),
        ((768,), BF16),
        pytest.param((9, 50257), BF16, marks=[] if ON_GPU else [pytest.mark.slow]),
        *(on_gpu((32768, width), BF16) for width in (768, 3072)),
        *(on_gpu((16384, width), BF16) for width in (1600, 4800, 6400)),
        on_gpu((2051, 50257), F16),
        on_gpu((1_000_003, 1), F32),
    ],
    ids=str,
)
def test_equals_the_float64_sum(implementation, shape, dtype):
    x = draw(shape, dtype, 0)
    assert_is_column_sum(jaxattn.bias_grad(x, implementation=implementation), x)


def test_one_program_serves_every_row_count(implementation):
    x = draw((83, 384), F16, 0)
    total = jax.jit(lambda x, n: jaxattn.bias_grad(x, num_rows=n, implementation=implementation))
    program = total.lower(x, jnp.int32(0)).compile()
    for count in (0, 1, 3, 64, 81, 83, 1000, -5):
        rows = min(max(count, 0), 83)
        assert_is_column_sum(program(x.at[rows:].set(jnp.nan), jnp.int32(count)), x[:rows])


def test_sums_go_past_the_range_of_fp16(implementation):
    got = jaxattn.bias_grad(jnp.full((64, 512), 60000, F16), implementation=implementation)
    np.testing.assert_array_equal(got, 64 * 60000)


def test_works_under_vmap_and_grad(implementation):
    x, counts = draw((2, 20, 512), F32, 0), jnp.array([20, 7])

    def total(x, count):
        return jaxattn.bias_grad(x, num_rows=count, implementation=implementation)

    for row, count, got in zip(x, counts, jax.vmap(total)(x, counts), strict=True):
        assert_is_column_sum(got, row[:count])
    gradient = jax.grad(lambda x: total(x, 7).sum())(x[0])
    np.testing.assert_array_equal(gradient, np.broadcast_to(np.arange(20)[:, None] < 7, (20, 512)))


@pytest.mark.gpu
def test_gives_the_same_bits_on_every_run():
    x = draw((16384, 1600), F32, 0)
    runs = {np.asarray(jaxattn.bias_grad(x, implementation="pallas")).tobytes() for _ in range(100)}
    assert len(runs) == 1


@pytest.mark.parametrize("bias_dtype", [F32, BF16])
def test_add_bias_differentiates_through_the_kernel(hopper, bias_dtype):
    x, bias, d_out = draw((2, 9, 512), BF16, 0), draw((512,), bias_dtype, 1), draw((2, 9, 512), BF16, 2)
    out, pull = jax.vjp(jaxattn.add_bias, x, bias)
    d_x, d_bias = pull(d_out)
    np.testing.assert_array_equal(out, x + bias.astype(BF16))
    np.testing.assert_array_equal(d_x, d_out)
    np.testing.assert_array_equal(d_bias, jaxattn.bias_grad(d_out).astype(bias_dtype))
    assert d_bias.dtype == bias_dtype
    assert "column_sum_kernel" in str(jax.make_jaxpr(pull)(d_out))


def test_add_bias_sums_over_the_shards_of_a_shard_map(implementation):
    devices = jax.devices()[:2]
    mesh = jax.make_mesh((len(devices),), ("rows",), (jax.sharding.AxisType.Auto,), devices=devices)
    x, bias = draw((16, 512), F32, 0), jnp.zeros(512)
    add = jax.shard_map(
        jaxattn.add_bias, mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows")
    )
    assert_is_column_sum(jax.jit(jax.grad(lambda bias: (add(x, bias) * x).sum()))(bias), x)


def test_a_sharded_input_is_not_gathered(hopper):
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    x = jax.device_put(draw((16, 512), F32, 0), jax.NamedSharding(mesh, jax.P("rows")))
    program = jax.jit(jaxattn.bias_grad).lower(x).compile()
    assert "all-gather" not in program.as_text()
    assert_is_column_sum(program(x), x)


ONES = np.ones((4, 8), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (functools.partial(jaxattn.bias_grad, 1.0), "x is a scalar"),
        (functools.partial(jaxattn.bias_grad, ONES.astype(np.int32)), "int32; cast it"),
        (functools.partial(jaxattn.bias_grad, ONES, num_rows=5), "num_rows is 5.*4 rows"),
        (functools.partial(jaxattn.bias_grad, ONES, num_rows=1.5), "pass one integer"),
        (functools.partial(jaxattn.bias_grad, ONES, implementation="cuda"), "'cuda'; use one of"),
        (functools.partial(jaxattn.add_bias, ONES, ONES[0, :7]), r"\(4, 8\) and bias \(7,\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_kernel_refuses_a_cpu_with_the_reason():
    x = jax.device_put(ONES, jax.devices("cpu")[0])
    with pytest.raises(jaxattn.UnsupportedError, match=r"7\.5 or more.*implementation=None"):
        jaxattn.bias_grad(x, implementation="pallas")


@pytest.mark.parametrize("specs", [(jax.P(None, "x"), jax.P()), (jax.P(), jax.P("x"))], ids=str)
def test_add_bias_sums_in_float32_on_an_explicit_mesh(specs):
    x = np.asarray(draw((600, 8), BF16, 0))
    with jax.set_mesh(
        jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu"))
    ):
        placed, bias = jax.device_put((x, np.zeros(8, np.float32)), specs)
        got = jax.grad(lambda bias: (jaxattn.add_bias(placed, bias) * placed).astype(F32).sum())(bias)
    assert_is_column_sum(got, x)
