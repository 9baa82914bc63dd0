"""`paged_attention` over fp8 pages, against float64 on their real values. Every unused slot holds NaN."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import InputError, paged_attention
from jaxattn.attention import decode, paged
from jaxattn.attention.fp8_cache import round_for_cache
from pallas_kernels.common.contract import FP8, Hardware, Options
from tests.kernels import test_paged
from tests.kernels.conftest import ON_GPU, need_a_card
from tests.kernels.decode_reference import assert_close
from tests.kernels.families import FAMILIES, KERNELS, dim_for, dtype_for, on
from tests.kernels.test_paged import SINKS

EVERY_CODE = np.arange(256, dtype=np.uint8).view(FP8)


@pytest.fixture
def triton(monkeypatch):
    """A card with fp8, or an L4 in Triton's interpreter, which is taught that dtype."""
    tl = pytest.importorskip("triton.language", reason="needs triton, which is for Linux only")
    if ON_GPU:
        yield need_a_card((8, 9))
        return
    from tests.kernels import triton_interpreter

    def numpy_dtype(kind, stock=triton_interpreter._numpy_dtype):
        return np.dtype(FP8) if kind.scalar == tl.float8e4nv else stock(kind)

    monkeypatch.setattr(tl, "float8_e4m3fn", tl.float8e4nv, raising=False)
    monkeypatch.setattr(triton_interpreter, "_numpy_dtype", numpy_dtype)
    with triton_interpreter.interpreted_triton(Hardware("cpu", "interpreted L4", (8, 9), 2)):
        yield


def problem(requests, *, mean=0.0, **shape):
    """The arrays, and scales that are no powers of two and differ for each head. `mean` is the values'."""
    query, keys, values, *rest = test_paged.problem(requests, **shape)
    key_scale = np.linspace(0.013, 0.7, keys.shape[2], dtype=np.float32)
    value_scale = np.linspace(0.3, 0.021, keys.shape[2], dtype=np.float32)
    keys, values = keys.astype(np.float32), values.astype(np.float32) + np.float32(mean)
    codes = [
        (x / scale[:, None]).clip(-448, 448).astype(FP8)
        for x, scale in ((keys, key_scale), (values, value_scale))
    ]
    return (query, *codes, *rest), {"key_scale": key_scale, "value_scale": value_scale}


def expected(query, keys, values, *rest, key_scale=1.0, value_scale=1.0, **options):
    real = (
        x.astype(np.float64) * np.reshape(scale, (-1, 1))
        for x, scale in ((keys, key_scale), (values, value_scale))
    )
    return test_paged.expected(query, *real, *rest, **options)


def set_multiprocessors(monkeypatch, count):
    hardware = dataclasses.replace(paged.current_hardware(), multiprocessors=count)
    monkeypatch.setattr(paged, "current_hardware", lambda *_: hardware)


OPTIONS = {"local_window_size": 150, "logits_soft_cap": 2.0, "sinks": SINKS, "scale": 0.2}
# Each request's length and new tokens, the shape, the options, and the multiprocessors.
CASES = {
    "all-options": ([(270, 1), (1, 1), (70, 1)], {"page": 32, "dim": 80, "spare": 0}, OPTIONS, 2),
    "mixed": ([(300, 1), (0, 0), (45, 19), (7, 0), (2, 2), (128, 1)], {"dim": 128}, {}, 3),
    "many-rows": (
        [(9 * i + 1, 1) for i in range(18)],
        {"spare": 0, "heads": 1, "kv_heads": 1, "dim": 16},
        {},
        1,
    ),
    "odd-pages": (
        [(200, 1), (97, 33)],
        {"page": 48, "heads": 5, "kv_heads": 1, "dim": 48},
        {"local_window_size": 20},
        4,
    ),
    "long-chunks": ([(9, 1), (290, 140), (65, 65)], {"dtype": jnp.float16}, OPTIONS, 1),
    "three-panels": ([(520, 2), (255, 1)], {"page": 256, "dim": 192}, {"sinks": SINKS}, 2),
    "four-panels": ([(333, 1), (64, 5)], {"page": 64, "dim": 256, "dtype": jnp.float16}, {}, 3),
    "more-heads-than-programs": ([(150, 1), (3, 1)], {"spare": 0, "heads": 7, "kv_heads": 7}, {}, 1),
}


@pytest.mark.parametrize(
    ("family", "name"),
    [
        on(family, name, typical=name == "all-options" or (family, name) == ("xla", "mixed"))
        for family in FAMILIES
        for name in CASES
    ],
    indirect=["family"],
)
def test_matches_the_reference(family, name, monkeypatch):
    requests, shape, options, multiprocessors = CASES[name]
    monkeypatch.setattr("pallas_kernels.hopper.decode_splits.SEARCHED_ROWS", 16)
    set_multiprocessors(monkeypatch, multiprocessors)
    dim, dtype = dim_for(family, shape.get("dim", 64)), dtype_for(family, shape.get("dtype", jnp.bfloat16))
    arrays, scales = problem(requests, **shape | {"dim": dim, "dtype": dtype})
    out = paged_attention(*arrays, **scales, **options, implementation=family)
    assert out.dtype == dtype
    assert_close(out, expected(*arrays, **scales, **options))


@pytest.mark.parametrize("family", [on("xla"), on("triton", typical=False)], indirect=True)
def test_a_float32_query_is_never_rounded_and_scales_may_be_traced_scalars(family):
    arrays, _ = problem([(70, 1), (20, 1)], spare=0)
    attend = jax.jit(functools.partial(paged_attention, implementation=family))
    with jax.default_matmul_precision("highest"):
        out = attend(*arrays, key_scale=0.01)
    assert_close(out, expected(*arrays, key_scale=np.float32(0.01)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("family", [on(x, typical=False) for x in FAMILIES], indirect=True)
def test_every_code_keeps_its_value_and_a_nan_in_use_shows(family, dtype):
    """A request with one key gives its value."""
    if family == "turing" and paged.current_hardware().capability < (8, 0):
        dtype = jnp.float16
    keys, values = np.zeros((2, 3, 16, 1, 128), FP8)
    values[:2, 0, 0], keys[2, 0, 0, 77] = EVERY_CODE.reshape(2, 128), np.nan
    query, ones = np.ones((3, 1, 128), dtype), np.ones(3, np.int32)
    out = paged_attention(query, keys, values, np.arange(3)[:, None], ones, ones, implementation=family)
    out = np.asarray(out).astype(np.float32)
    np.testing.assert_array_equal(out[:2].ravel(), EVERY_CODE.astype(np.float32))
    assert np.isnan(out[2]).all()


@pytest.mark.parametrize(
    ("family", "keys", "multiprocessors"),
    [
        on("xla", 2**17, 1, typical=False),
        *(on(x, 2**17, count, interpreted=False) for x in KERNELS for count in (1, 132)),
        on("hopper", 2**14, 1, typical=False),
        *(on(x, 2**17, 2, typical=False) for x in ("triton", "turing")),
    ],
    indirect=["family"],
)
def test_long_sums_keep_their_precision(family, keys, multiprocessors, monkeypatch):
    """The values have one sign, so sums grow and a short accumulator would drop their later terms."""
    set_multiprocessors(monkeypatch, multiprocessors)
    shape = {"heads": 2, "kv_heads": 1, "dim": 128, "dtype": jnp.float16, "spare": 0}
    arrays, scales = problem([(keys, 3 if ON_GPU else 1), (keys // 8 + 5, 1)], mean=4.0, **shape)
    assert_close(paged_attention(*arrays, **scales, implementation=family), expected(*arrays, **scales))


@pytest.mark.gpu
@pytest.mark.parametrize("family", KERNELS, indirect=True)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(("dim", "page"), [(128, 16), (128, 64), (64, 16), (96, 48), (192, 16), (256, 32)])
def test_a_full_card_gives_the_same_bits_each_time(family, dtype, dim, page):
    """Each program takes many blocks and several rows, so a race on a buffer would show."""
    random = np.random.default_rng(dim + page)
    lengths = random.integers(1, 1500, 80)
    counts = np.minimum(random.choice([0, 1, 1, 1, 1, 1, 2, 17, 100], 80), lengths)
    shape = {"page": page, "dim": dim_for(family, dim), "heads": 16, "kv_heads": 8}
    if paged.current_hardware().capability < (8, 0):
        dtype = jnp.float16
    options = OPTIONS | {"sinks": np.tile(SINKS, 4)} if page in (32, 48) else {}
    arrays, scales = problem(np.c_[lengths, counts], **shape, dtype=dtype)
    attend = jax.jit(functools.partial(paged_attention, **scales, **options, implementation=family))
    on_card = jax.device_put(arrays)
    first, *others = (attend(*on_card) for _ in range(50))
    assert_close(first, expected(*arrays, **scales, **options))
    assert all(np.array_equal(first, other) for other in others)


def test_xla_never_widens_the_whole_pool():
    (query, pages, _, *rest), _ = problem([(70, 1), (20, 3)])
    pool = jax.ShapeDtypeStruct((2**16, *pages.shape[1:]), FP8)
    program = jax.jit(functools.partial(paged_attention, implementation="xla")).lower(
        query, pool, pool, *rest
    )
    assert program.compile().memory_analysis().temp_size_in_bytes < pool.size // 10


def test_a_family_without_fp8_for_a_call_says_why():
    def reasons(capability, dim):
        query, pages = (
            jax.ShapeDtypeStruct((1, 1, 2, dim), "float16"),
            jax.ShapeDtypeStruct((9, 16, 2, dim), FP8),
        )
        return decode.refusals(query, pages, Options(hardware=Hardware("cpu", "", capability), scale=1.0))

    pytest.importorskip("triton", reason="needs triton, which is for Linux only")
    assert "only from compute capability 8.9" in reasons((8, 6), 128)["triton"]
    assert reasons((8, 6), 128)["turing"] is reasons((8, 9), 128)["triton"] is None
    assert "multiples of 16, not 72" in reasons((9, 0), 72)["hopper"]


@pytest.mark.parametrize(
    ("dtypes", "scales", "message"),
    [
        ((FP8, FP8, FP8), {}, "query has dtype float8_e4m3fn"),
        (("float32", FP8, "float32"), {}, "give them one dtype"),
        (("float32", "float8_e5m2", "float8_e5m2"), {}, "pass the query's dtype, or float8_e4m3fn"),
        (("float32",) * 3, {"value_scale": 2.0}, "value_scale is for a cache in float8_e4m3fn"),
        (("float32", FP8, FP8), {"key_scale": np.ones(4)}, r"key_scale has shape \(4,\)"),
        (("float32", FP8, FP8), {"key_scale": [1.0, 0.0]}, "key_scale holds 0.0"),
        (("float32", FP8, FP8), {"value_scale": np.nan}, "value_scale holds nan"),
    ],
)
def test_wrong_arguments_are_refused(dtypes, scales, message):
    arrays = test_paged.problem([(20, 2)])
    with pytest.raises(InputError, match=message):
        paged_attention(*(x.astype(to) for x, to in zip(arrays, dtypes, strict=False)), *arrays[3:], **scales)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_rounding_is_to_the_nearest_code_and_saturates(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 2, 8)
    scale = np.array([1, 2**-7], np.float32)
    with np.errstate(invalid="ignore"):
        real = every.astype(np.float64)
        wanted = np.where(np.isfinite(real), (real / scale[:, None]).clip(-448, 448), np.nan).astype(FP8)
    found = jax.jit(round_for_cache, static_argnums=1)(every, FP8, scale)
    np.testing.assert_array_equal(np.asarray(found).astype(np.float32), wanted.astype(np.float32))


def test_another_cache_takes_values_as_they_are():
    x = jnp.full((1, 2, 8), 1000.0)
    np.testing.assert_array_equal(
        round_for_cache(x, jnp.float16), np.full(x.shape, 1000, np.float16), strict=True
    )
    with pytest.raises(InputError, match="scale is for a cache in float8_e4m3fn"):
        round_for_cache(x, jnp.float16, 2.0)
