"""Packs all that a rank sends in one step into one array.

XLA keeps a single collective in flight, so of several permutes all but one would wait outside the kernel.
Everything is joined along the length, which leaves the batch and the heads free to be split over other mesh
axes. Beside gradients or segment ids, 16-bit keys and values are paired into 32-bit words. Alone they are
not, so that a kernel can read them in place.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

type Pair = tuple[jax.Array, jax.Array]


class KeyBlock(NamedTuple):
    key: jax.Array
    value: jax.Array
    segments: jax.Array | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RingBuffer:
    """A block and, in the backward pass, the float32 gradients of a block."""

    words: jax.Array  # [batch, rows, kv heads, width]: keys and values, gradients, segment ids
    length: int = dataclasses.field(metadata={"static": True})
    dims: tuple[int, int] = dataclasses.field(metadata={"static": True})  # the key's and the value's
    dtype: Any = dataclasses.field(metadata={"static": True})
    has_gradients: bool = dataclasses.field(metadata={"static": True})
    has_segments: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, block: KeyBlock, gradients: Pair | tuple[()] = ()) -> "RingBuffer":
        (batch, length, kv_heads, _), dims = block.key.shape, (block.key.shape[3], block.value.shape[3])
        width = math.gcd(*dims)
        parts = [_stacked(block[:2], width)]
        if block.key.dtype.itemsize == 2 and (gradients or block.segments is not None):
            even = jnp.pad(parts[0], ((0, 0), (0, parts[0].shape[1] % 2), (0, 0), (0, 0)))
            low, high = jnp.split(even.astype(jnp.uint32), 2, axis=1)
            parts = [low | (high << np.uint32(16))]
        if gradients:
            parts.append(_stacked(gradients, width))
        if block.segments is not None:
            rows = jnp.pad(_words(block.segments), ((0, 0), (0, -length % width))).reshape(
                batch, -1, 1, width
            )
            parts.append(jnp.broadcast_to(rows, (*rows.shape[:2], kv_heads, width)))
        words = jnp.concatenate(parts, axis=1)
        return cls(words, length, dims, block.key.dtype, bool(gradients), block.segments is not None)

    def block(self) -> KeyBlock:
        bits = self.words[:, : self._block_rows]
        if self.dtype.itemsize < bits.dtype.itemsize:
            bits = jnp.concatenate([x.astype(jnp.uint16) for x in (bits, bits >> np.uint32(16))], axis=1)
        key, value = self._unstacked(bits, self.dtype)
        if not self.has_segments:
            return KeyBlock(key, value, None)
        rows = -(-self.length // self.words.shape[3])
        ids = self.words[:, -rows:, 0].reshape(len(key), -1)[:, : self.length]
        return KeyBlock(key, value, lax.bitcast_convert_type(ids, jnp.int32))

    def gradients(self) -> Pair:
        return self._unstacked(self.words[:, self._block_rows :], jnp.float32)

    @property
    def _block_rows(self) -> int:
        row_bytes = self.words.shape[3] * self.words.dtype.itemsize
        return -(-self.length * sum(self.dims) * self.dtype.itemsize // row_bytes)

    def _unstacked(self, bits: jax.Array, dtype: Any) -> Pair:
        """The two arrays that `bits` begins with."""
        batch, _, kv_heads, width = bits.shape
        key_rows, value_rows = (self.length * dim // width for dim in self.dims)

        def array(rows: jax.Array) -> jax.Array:
            strips = rows.reshape(batch, -1, self.length, kv_heads, width)
            return lax.bitcast_convert_type(lax.collapse(jnp.moveaxis(strips, 1, 3), 3), dtype)

        return array(bits[:, :key_rows]), array(bits[:, key_rows : key_rows + value_rows])


def _stacked(arrays: Sequence[jax.Array], width: int) -> jax.Array:
    """Cuts their heads into strips of `width` columns, and joins all strips along the length."""
    strips = [jnp.moveaxis(_words(x).reshape(*x.shape[:3], -1, width), 3, 1) for x in arrays]
    return jnp.concatenate([lax.collapse(x, 1, 3) for x in strips], axis=1)


def _words(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint16 if x.dtype.itemsize == 2 else jnp.uint32)
