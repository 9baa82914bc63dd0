"""Zigzag order, on the host and on a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxattn
from jaxattn.context_parallel.key_sums import Slot
from jaxattn.context_parallel.layouts import gather_zigzag, scatter_zigzag
from jaxattn.context_parallel.ring_buffer import KeyBlock, RingBuffer
from tests.context_parallel.sharded import mesh_of


def test_labels_and_positions_follow_their_tokens():
    tokens = np.arange(8)[None]
    batch = tokens, tokens + 1, tokens % 4, tokens // 4
    assert [jaxattn.to_zigzag(x, 2)[0].tolist() for x in batch] == [
        [0, 1, 6, 7, 2, 3, 4, 5],
        [1, 2, 7, 8, 3, 4, 5, 6],
        [0, 1, 2, 3, 2, 3, 0, 1],
        [0, 0, 1, 1, 0, 0, 1, 1],
    ]


@pytest.mark.parametrize(("convert", "kind"), [(np.asarray, np.ndarray), (jnp.asarray, jax.Array)])
@pytest.mark.parametrize(("shards", "axis"), [(1, 0), (3, 1), (2, -1)])
def test_from_zigzag_undoes_it_and_the_kind_of_array_stays(convert, kind, shards, axis):
    x = convert(np.arange(5 * 12 * 8).reshape(5, 12, 8))
    moved = jaxattn.to_zigzag(x, shards, axis=axis)
    back = jaxattn.from_zigzag(moved, shards, axis=axis)
    assert isinstance(moved, kind)
    assert isinstance(back, kind)
    assert np.array_equal(moved, x) == (shards == 1)
    np.testing.assert_array_equal(back, x)


def test_an_array_on_an_explicit_mesh_keeps_its_sharding():
    sharding = jax.NamedSharding(mesh_of(AxisType.Explicit, data=2, context=2), jax.P("data", "context"))
    x = np.arange(16, dtype=np.int32).reshape(2, 8)
    moved = jaxattn.to_zigzag(jax.device_put(x, sharding), 2)
    assert moved.sharding == sharding
    np.testing.assert_array_equal(moved, jaxattn.to_zigzag(x, 2))


@pytest.mark.parametrize("count", [2, 3, 8])
def test_devices_deal_the_same_order_among_themselves(count):
    def there_and_back(x):
        dealt = scatter_zigzag(x, "context")
        return dealt, gather_zigzag(dealt, "context")

    x, split = np.arange(48, dtype=np.int32)[None], jax.P(None, "context")
    mapped = jax.shard_map(there_and_back, mesh=mesh_of(context=count), in_specs=split, out_specs=split)
    dealt, collected = jax.jit(mapped)(x)
    np.testing.assert_array_equal(dealt, jaxattn.to_zigzag(x, count))
    np.testing.assert_array_equal(collected, x)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("dims", [(5, 5), (6, 4), (1, 3)], ids=str)
def test_a_ring_buffer_keeps_every_bit(dtype, dims):
    keys, values = ((2, 11, 3, dim) for dim in dims)

    def noise(dtype, seed, shape):  # NaNs and subnormals among it
        size = np.prod(shape) * jnp.dtype(dtype).itemsize
        return np.frombuffer(np.random.default_rng(seed).bytes(size), jnp.dtype(dtype)).reshape(shape)

    block = KeyBlock(noise(dtype, 0, keys), noise(dtype, 1, values), noise("int32", 2, (2, 11)))
    gradients = noise("float32", 3, keys), noise("float32", 4, values)
    buffer = jax.jit(RingBuffer.of)(block, gradients)
    opened = jax.jit(lambda buffer: (*buffer.block(), *buffer.gradients()))(buffer)
    assert [np.asarray(x).tobytes() for x in opened] == [x.tobytes() for x in (*block, *gradients)]
    alone = jax.jit(RingBuffer.of)(block._replace(segments=None))
    assert [np.asarray(x).tobytes() for x in alone.block()[:2]] == [x.tobytes() for x in block[:2]]


@pytest.mark.parametrize(("keys", "length"), [(128, 256), (128, 128), (100, 200)])
def test_a_slot_adds_to_the_first_keys_until_it_expires(keys, length):
    sums = np.arange(2 * length * 3 * 16, dtype=np.float32).reshape(2, length, 3, 16)
    part, want = sums[:, :keys] + 1, sums.copy()
    want[:, :keys] += part
    add = jax.jit(Slot.added_to)
    np.testing.assert_array_equal(add(Slot.of(part), sums), want)
    np.testing.assert_array_equal(add(Slot.of(part * np.nan).expired(), sums), sums)
