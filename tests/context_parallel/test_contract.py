"""Every strategy gives the unsharded result: out, lse and each gradient meet the kernels' error bound."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.context_parallel.sharded import check, through_global_arrays, through_shards
from tests.kernels.reference import draw, operands

LENGTH = 48


def documents(length):
    """Their ends fall inside chunks, and one id comes back."""
    ends = [[5, 6, 29], [length // 2, length - 3, length]]
    return np.stack([np.searchsorted(row, np.arange(length), side="right") % 3 for row in ends])


def features(name, length=LENGTH):
    lengths = {"query_seq_lengths": np.array([length, 17]), "key_value_seq_lengths": np.array([31, 20])}
    dropout = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(7)}
    packed = {"segment_ids": documents(length)}
    return {
        "full": {},
        "causal": {"is_causal": True},
        "padded": lengths | packed,
        "packed": {"is_causal": True} | lengths | packed,
        "sliding": {"is_causal": True, "local_window_size": 13, "scale": 0.5, "logits_soft_cap": 2.0},
        "dropout": {"is_causal": True} | dropout,
        "everything": {"local_window_size": (19, 4), "query_offset": np.array([3, -7])}
        | {"sinks": draw((8,), jnp.float32, 5), "key_value_seq_lengths": np.array([31, 20])}
        | packed
        | dropout,
    }[name]


def case(*values, slow=False):
    return pytest.param(*values, marks=[pytest.mark.slow] * slow, id="-".join(map(str, values)))


@pytest.mark.parametrize(
    ("strategy", "count", "layout", "name", "dtype"),
    [
        case("ring", 8, "zigzag", "causal", "float32"),
        case("ring", 4, "zigzag", "packed", "float16"),
        case("ring", 2, "zigzag", "dropout", "float32", slow=True),
        case("ring", 4, "zigzag", "everything", "float32"),
        case("ring", 8, "contiguous", "sliding", "float32", slow=True),
        case("ring", 4, "contiguous", "dropout", "float32"),
        case("ring", 2, "zigzag", "padded", "float32"),
        case("all_gather", 2, "contiguous", "causal", "float32"),
        case("all_gather", 4, "zigzag", "everything", "float32"),
        case("ulysses", 2, "contiguous", "causal", "float32"),
        case("ulysses", 4, "zigzag", "everything", "float32"),
        case("ring", 8, "contiguous", "everything", "bfloat16", slow=True),
        case("all_gather", 8, "zigzag", "padded", "bfloat16", slow=True),
        case("ulysses", 8, "contiguous", "packed", "bfloat16", slow=True),
    ],
)
def test_shards_meet_the_contract(strategy, count, layout, name, dtype):
    arrays = operands(2, LENGTH, LENGTH, 8, 2, 16, dtype)
    check(through_shards(count, strategy, layout), **arrays, **features(name))


@pytest.mark.parametrize(
    ("strategy", "count", "length", "name"),
    [
        case("ring", 4, 37, "causal"),
        case("ring", 8, 37, "full"),
        case("all_gather", 8, 37, "packed"),
        case("ulysses", 8, 37, "everything"),
        case("ring", 8, 3, "causal", slow=True),
    ],
)
def test_global_arrays_of_a_length_that_does_not_divide(strategy, count, length, name):
    arrays = operands(2, length, length, 8, 2, 16, "float32")
    check(through_global_arrays(count, strategy), **arrays, **features(name, length))


@pytest.mark.parametrize(
    ("strategy", "dim", "value_dim", "name", "dtype"),
    [
        case("ring", 192, 128, "packed", "bfloat16"),
        case("ring", 64, 128, "sliding", "float32", slow=True),
        case("all_gather", 72, 40, "causal", "float16", slow=True),
        case("ulysses", 64, 128, "dropout", "bfloat16", slow=True),
    ],
)
def test_the_value_may_have_a_head_dim_of_its_own(strategy, dim, value_dim, name, dtype):
    arrays = operands(2, 37, 37, 4, 2, (dim, value_dim), dtype)
    check(through_global_arrays(2, strategy), **arrays, **features(name, 37))
