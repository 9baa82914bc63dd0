"""`paged_attention` on each family. Pages are shuffled, and every unused slot holds NaN."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import InputError, UnsupportedError, paged_attention
from jaxattn.attention import paged
from tests.kernels.decode_reference import assert_close
from tests.kernels.families import FAMILIES, dim_for, dtype_for, on


def problem(requests, *, page=16, spare=3, heads=4, kv_heads=2, dim=64, dtype=jnp.float32, seed=0):
    """`requests` has each one's length and new tokens. Unused entries of the table name a page of NaN."""
    random, (lengths, counts) = np.random.default_rng(seed), np.array(requests, np.int32).T
    held = -(-lengths // page)
    pages = np.full((2, held.sum() + 1, page, kv_heads, dim), np.nan, dtype)
    unused, *order = random.permutation(held.sum() + 1)
    table = np.full((len(lengths), held.max() + 1), unused, np.int32)
    for row, length in zip(table, lengths, strict=True):
        row[: -(-length // page)] = [order.pop() for _ in range(-(-length // page))]
        at = np.arange(length)
        pages[:, row[at // page], at % page] = random.standard_normal((2, length, kv_heads, dim), np.float32)
    query = random.standard_normal((counts.sum() + spare, heads, dim), np.float32).astype(dtype)
    query[counts.sum() :] = np.nan
    return query, *pages, table, lengths, counts


def expected(query, key_pages, value_pages, table, lengths, counts, **options):
    window, cap, sinks = map(options.get, ("local_window_size", "logits_soft_cap", "sinks"))
    out, (_, heads, dim) = np.zeros(query.shape), query.shape
    for row, length, count, end in zip(table, lengths, counts, np.cumsum(counts), strict=True):
        key, value = (
            x[row].reshape(-1, *x.shape[2:])[:length].astype(np.float64) for x in (key_pages, value_pages)
        )
        key, value = (np.repeat(x, heads // x.shape[1], 1).swapaxes(0, 1) for x in (key, value))
        logits = query[end - count : end].astype(np.float64).swapaxes(0, 1) @ key.swapaxes(1, 2)
        logits *= options.get("scale", dim**-0.5)
        logits = logits if cap is None else cap * np.tanh(logits / cap)
        back = np.arange(length - count, length)[:, None] - np.arange(length)
        weights = np.where((back >= 0) & (back <= (length if window is None else window)), np.exp(logits), 0)
        total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
        out[end - count : end] = (weights @ value / total).swapaxes(0, 1)
    return out


@pytest.fixture(autouse=True)
def _small_cases_count_as_many_rows(monkeypatch):
    monkeypatch.setattr("pallas_kernels.hopper.decode_splits.SEARCHED_ROWS", 16)


SINKS = np.array([-1, 3, 0.5, -np.inf], np.float32)
# Each request's length and new tokens, the shape, the options, and the multiprocessors.
CASES = {
    "mixed": ([(300, 1), (0, 0), (45, 19), (7, 0), (2, 2), (128, 1)], {"kv_heads": 1}, {}, 3),
    "all-options": (
        [(270, 1), (140, 3), (1, 1)],
        {"page": 32, "dim": 72},
        {"local_window_size": 150, "logits_soft_cap": 2.0, "sinks": SINKS, "scale": 0.2},
        6,
    ),
    "single-tokens": (
        [(17 * i + 1, 1) for i in range(18)],
        {"spare": 0, "heads": 1, "kv_heads": 1, "dim": 8},
        {},
        3,
    ),
    "odd-pages": (
        [(200, 1), (97, 33)],
        {"page": 48, "heads": 5, "kv_heads": 1, "dim": 8},
        {"local_window_size": 20},
        4,
    ),
    "long-chunks": ([(9, 1), (290, 140), (40, 20), (0, 0), (65, 65)], {"heads": 2, "kv_heads": 1}, {}, 3),
    "long-chunk-options": (
        [(470, 129), (128, 128)],
        {"page": 48, "dim": 72, "spare": 0},
        {"local_window_size": 150, "logits_soft_cap": 2.0, "sinks": SINKS, "scale": 0.2},
        2,
    ),
    "large-pages": ([(520, 2), (255, 1), (330, 70)], {"page": 256, "dim": 128}, {"sinks": SINKS}, 8),
    "wide-heads": ([(150, 1), (70, 1), (9, 1), (100, 20)], {"dim": 256}, {}, 4),
}


@pytest.mark.parametrize(
    ("family", "name"),
    [
        on(
            family,
            name,
            quick=name in ("mixed", "all-options") or (family, name) == ("hopper", "long-chunks"),
        )
        for family in FAMILIES
        for name in CASES
    ],
    indirect=["family"],
)
def test_matches_the_reference(family, name, monkeypatch):
    requests, shape, options, multiprocessors = CASES[name]
    hardware = dataclasses.replace(paged.current_hardware(), multiprocessors=multiprocessors)
    monkeypatch.setattr(paged, "current_hardware", lambda *_: hardware)
    arrays = problem(
        requests, **shape | {"dim": dim_for(family, shape.get("dim", 64)), "dtype": dtype_for(family)}
    )
    out = paged_attention(*arrays, **options, implementation=family)
    assert out.dtype == arrays[0].dtype
    assert_close(out, expected(*arrays, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES, indirect=True)
@pytest.mark.parametrize("seed", range(6))
def test_random_batches_on_the_card(family, seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, 1500, 40)
    counts = np.minimum(random.choice([0, 1, 1, 1, 1, 2, 17, 200], 40), lengths)
    shape = {"page": (16, 64, 16)[seed % 3], "dim": dim_for(family, (64, 128)[seed % 2]), "heads": 8}
    options = (
        {"local_window_size": 300, "logits_soft_cap": 3.0, "sinks": np.tile(SINKS, 2)} if seed > 3 else {}
    )
    arrays = problem(np.c_[lengths, counts], **shape, dtype=dtype_for(family), seed=seed)
    out = jax.jit(functools.partial(paged_attention, **options, implementation=family))(*arrays)
    assert_close(out, expected(*arrays, **options))


def test_one_program_takes_any_mix_and_any_page_size():
    attend = jax.jit(paged_attention)
    for requests in ([(33, 33), (5, 1), (9, 0)], [(35, 2), (16, 16), (17, 16)], [(35, 1), (1, 1), (3, 1)]):
        arrays = problem(requests, page=5, spare=34 - sum(count for _, count in requests), dim=5)
        assert_close(attend(*arrays), expected(*arrays))


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (0, np.zeros((1, 3, 4, 64), "f"), r"pass \[tokens, heads, dim\]"),
        (3, np.zeros(2, int), "page_table has shape"),
        (3, np.full((2, 3), 99), "page_table holds 99"),
        (4, [49, 3], "lengths holds 49"),
        (4, [1, 3], "query_lengths is above its lengths"),
        (5, [5, 3], "add up to 8, and query has 6"),
    ],
)
def test_wrong_arguments_are_refused(index, value, message):
    arrays = list(problem([(20, 2), (3, 1)]))
    arrays[index] = value
    with pytest.raises(InputError, match=message):
        paged_attention(*arrays)


def test_a_kernel_refuses_small_pages_and_there_is_no_derivative(hopper):
    query, *rest = problem([(20, 2)], page=8, dtype=jnp.bfloat16)
    with pytest.raises(UnsupportedError, match="page size 8 is no multiple of 16"):
        paged_attention(query, *rest, implementation="hopper")
    with pytest.raises(InputError, match="paged_attention has no derivative"):
        jax.grad(lambda x: paged_attention(x, *rest, implementation="xla").sum())(query)
