"""A call that does not fit is refused while tracing, with its cause and its cure."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn.context_parallel import attend_shards
from jaxattn.errors import InputError, UnsupportedError
from tests.context_parallel.sharded import mesh_of

QUERY = jax.ShapeDtypeStruct((1, 20, 6, 8), jnp.float32)


def on_shards(**changes):
    options = {"axis_name": "context", "strategy": "ring", "layout": "contiguous"} | changes
    split = jax.P(None, "context")
    mapped = jax.shard_map(
        lambda x: attend_shards(x, x, x, **options), mesh=mesh_of(context=4), in_specs=split, out_specs=split
    )
    return jax.eval_shape(mapped, QUERY)


def on_global_arrays(**changes):
    options = {"mesh": mesh_of(context=4), "axis_name": "context"} | changes
    return jax.eval_shape(lambda x: jaxattn.context_parallel_attention(x, x, x, **options), QUERY)


@pytest.mark.parametrize("entry", [on_shards, on_global_arrays])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "ulysses"}, r"6 query heads over the 4 devices of axis 'context'.*fit: 3 or 6\."),
        ({"strategy": "star"}, "use one of ring, all_gather, ulysses"),
        ({"axis_name": "seq"}, r"axis_name is 'seq'.*\('context',\)"),
        ({"bias": np.zeros((20, 20))}, "takes no bias"),
        ({"mask": np.ones((20, 20), bool)}, "takes no mask.*segment_ids"),
        ({"causal": True}, "no option 'causal'.*is_causal"),
        ({"key_value_seq_lengths": [21]}, "holds 21; pass lengths from 0 to the array's 20"),
        ({"dropout_rate": 0.1}, "dropout_rng is None"),
    ],
    ids=lambda x: next(iter(x)) if isinstance(x, dict) else "",
)
def test_wrong_options(entry, options, message):
    with pytest.raises(InputError, match=message):
        entry(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "zigzag"}, r"5 positions on each of 4 devices, 20 in all.*fit: 16 or 24\."),
        ({"layout": "striped"}, "use one of contiguous, zigzag"),
        ({"batch_axis_name": "data"}, "batch_axis_name is 'data'"),
        ({"segment_ids": np.zeros((1, 20), np.int32)}, r"segment_ids has shape \(1, 20\).*\(1, 5\)"),
    ],
    ids=lambda x: next(iter(x)) if isinstance(x, dict) else "",
)
def test_wrong_shards(options, message):
    with pytest.raises(InputError, match=message):
        on_shards(**options)


def test_a_family_that_was_named_and_cannot_serve():
    with pytest.raises(UnsupportedError, match="hopper family cannot take this call"):
        on_global_arrays(implementation="hopper")


def test_each_entry_in_the_place_of_the_other():
    x, mesh = jnp.ones(QUERY.shape), mesh_of(context=4)
    with pytest.raises(InputError, match=r"outside shard_map.*context_parallel_attention"):
        jaxattn.ring_attention(x, x, x, axis_name="context")
    inside = jax.shard_map(lambda: on_global_arrays(), mesh=mesh, in_specs=(), out_specs=jax.P())
    with pytest.raises(InputError, match="call ring_attention on the shards"):
        jax.eval_shape(inside)


@pytest.mark.parametrize("move", [jaxattn.to_zigzag, jaxattn.from_zigzag])
@pytest.mark.parametrize(
    ("shape", "shards", "message"),
    [
        ((1, 20), 4, r"multiple of 8, not 20.*fit: 16 or 24\."),
        ((1, 3), 4, r"fit: 8\."),
        ((8,), 2, r"axis is 1, and the array has shape \(8,\)"),
        ((1, 8), 0, "shards is 0"),
    ],
)
def test_arrays_that_have_no_zigzag_order(move, shape, shards, message):
    with pytest.raises(InputError, match=message):
        move(np.zeros(shape), shards)
