"""`decode_attention` on each family. Every unused slot of every cache here holds NaN."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn import UnsupportedError, decode_attention
from jaxattn.attention import decode
from tests.kernels.decode_reference import assert_close, expected, problem
from tests.kernels.families import FAMILIES, dim_for, dtype_for, every_family, on

# lengths, slots, shape, options, multiprocessors
CASES = {
    "ragged": ([0, 2, 700, 128, 129], 701, {"kv_heads": 1}, {}, 4),
    "several-queries": ([3, 0, 260], 260, {"queries": 5, "dim": 72}, {"local_window_size": 140}, 6),
    "two-tiles": ([130], 133, {"queries": 16, "heads": 5, "kv_heads": 1, "dim": 8}, {"scale": -0.3}, 4),
    "wide": ([65, 1], 70, {"heads": 1, "kv_heads": 1, "dim": 256, "dtype": jnp.float16}, {}, 3),
    "many-rows": ([i % 5 * 40 for i in range(19)], 160, {"heads": 1, "kv_heads": 1, "dim": 8}, {}, 3),
    "many-pieces": ([2300], 2300, {"heads": 1, "kv_heads": 1, "dim": 8}, {}, 18),
    "soft-cap": ([150, 9], 160, {"kv_heads": 1}, {"logits_soft_cap": 0.7}, 2),
    "one-slot": ([1, 0], 1, {"heads": 3, "kv_heads": 3, "queries": 2}, {"local_window_size": 0}, 2),
}
QUICK = {"hopper": ("ragged", "several-queries", "two-tiles"), "triton": ("ragged",), "turing": ("ragged",)}


@pytest.fixture
def with_multiprocessors(monkeypatch):
    def use(count):
        hardware = dataclasses.replace(decode.current_hardware(), multiprocessors=count)
        monkeypatch.setattr(decode, "current_hardware", lambda *_: hardware)

    return use


@pytest.mark.parametrize(
    ("family", "name"),
    [on(family, name, quick=name in QUICK.get(family, ())) for family in FAMILIES for name in CASES],
    indirect=["family"],
)
def test_matches_the_reference(family, name, with_multiprocessors):
    lengths, slots, shape, options, multiprocessors = CASES[name]
    with_multiprocessors(multiprocessors)
    shape = {"dim": 64, "dtype": dtype_for(family)} | shape
    if (dim := dim_for(family, shape["dim"])) != shape["dim"]:
        with pytest.raises(UnsupportedError, match=f"{family}: .*{shape['dim']}"):
            decode_attention(*problem(lengths, slots, **shape), implementation=family)
    arrays = problem(lengths, slots, **shape | {"dim": dim})
    out = decode_attention(*arrays, **options, implementation=family)
    assert out.dtype == arrays[0].dtype
    scale, window, cap = map(options.get, ("scale", "local_window_size", "logits_soft_cap"))
    assert_close(out, expected(*arrays, scale=scale, window=window, cap=cap))


@pytest.mark.parametrize(
    ("family", "dim"),
    [on("xla", 5), on("triton", 40), on("triton", 256, interpreted=False)],
    indirect=["family"],
)
def test_float32(family, dim):
    arrays = problem([300, 1, 131], 300, queries=3, dim=dim, dtype=jnp.float32)
    assert_close(decode_attention(*arrays, implementation=family), expected(*arrays))


@every_family
def test_lengths_on_the_device_are_clamped_and_a_window_may_end_early(family):
    query, key, value, _ = problem([20, 0], 20, kv_heads=1, dim=8, dtype=dtype_for(family))
    lengths = jnp.array([2**31 - 1, -7])
    out = decode_attention(query, key, value, lengths, local_window_size=(12, -9), implementation=family)
    assert_close(out, expected(query, key, value, [11, 0], window=3))


@every_family
def test_vmap_over_queries_and_lengths_of_one_cache(family):
    query, key, value, _ = problem([200], 210, heads=2, kv_heads=1, dim=8, dtype=dtype_for(family))
    queries, lengths = jnp.stack([query, -query]), jnp.array([[200], [7]])
    attend = jax.vmap(lambda q, n: decode_attention(q, key, value, n, implementation=family))
    for out, *row in zip(jax.jit(attend)(queries, lengths), queries, lengths, strict=True):
        assert_close(out, expected(row[0], key, value, row[1]))


@every_family
def test_shard_map(family):
    mesh = jax.make_mesh((min(jax.device_count(), 2),), ("rows",), (jax.sharding.AxisType.Auto,))
    arrays = problem([140, 3], 150, heads=2, kv_heads=1, dim=8, dtype=dtype_for(family))
    attend = functools.partial(decode_attention, implementation=family)
    out = jax.jit(jax.shard_map(attend, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows")))(*arrays)
    assert_close(out, expected(*arrays))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str)
@pytest.mark.parametrize("window", [None, 30])
def test_xla_gathers_nothing_from_sharded_caches(kind, window):
    mesh = jax.make_mesh((2, 2), ("rows", "heads"), (kind,) * 2, devices=jax.devices("cpu")[:4])
    arrays = problem([140, 3, 0, 77], 150, dim=8)
    specs = *[jax.P("rows", None, "heads")] * 3, jax.P("rows")
    sharded = jax.device_put(arrays, tuple(jax.NamedSharding(mesh, spec) for spec in specs))
    attend = functools.partial(decode_attention, local_window_size=window, implementation="xla")
    program = jax.jit(attend).lower(*sharded).compile()
    assert "all-gather" not in program.as_text()
    assert_close(program(*sharded), expected(*arrays, window=window))


@pytest.mark.parametrize("window", [None, 300])
def test_xla_makes_no_copy_of_the_cache(window):
    def temporary_bytes(slots):
        query, cache = (jax.ShapeDtypeStruct((2, n, 2, 64), jnp.bfloat16) for n in (1, slots))
        attend = jax.jit(functools.partial(decode_attention, local_window_size=window, implementation="xla"))
        program = attend.lower(query, cache, cache, jax.ShapeDtypeStruct((2,), jnp.int32)).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(65536) == temporary_bytes(4096)


def test_the_batch_axis_is_optional_and_the_scale_may_be_traced():
    arrays = problem([9], 12, dtype=jnp.float32)
    out = jax.jit(lambda scale: decode_attention(*(x[0] for x in arrays), scale=scale))(np.float32(0.25))
    assert_close(out[None], expected(*arrays, scale=0.25))


@pytest.mark.parametrize(
    "family",
    ["xla", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("hopper", "triton", "turing"))],
    indirect=True,
)
def test_sinks(family):
    rng, lengths, sinks = np.random.default_rng(0), np.array([300, 1]), np.arange(4, dtype=np.float32)
    shapes = (2, 1, 4, 64), (2, 304, 2, 64), (2, 304, 2, 64)
    arrays = [rng.standard_normal(shape).astype(np.float16) for shape in shapes]
    found = jaxattn.decode_attention(*arrays, lengths, sinks=sinks, implementation=family)
    with jax.default_matmul_precision("highest"):
        options = {"key_value_seq_lengths": lengths, "sinks": sinks, "implementation": "xla"}
        wanted = jaxattn.dot_product_attention(*(x.astype(np.float32) for x in arrays), **options)
    np.testing.assert_allclose(np.asarray(found, np.float32), wanted, atol=1e-3)
