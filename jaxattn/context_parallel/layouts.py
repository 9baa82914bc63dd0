"""Which positions each shard holds, and the moves between the two orders.

A chunk is a run of consecutive positions. A contiguous shard is one chunk. In zigzag order the sequence
has 2n chunks and shard r holds r and 2n - 1 - r, so that under a causal mask all have the same work.
Either way a shard's positions ascend.
"""

import dataclasses
import numbers
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn.errors import InputError
from pallas_kernels.common import masking
from pallas_kernels.common.masking import Index

LAYOUTS = ("contiguous", "zigzag")


@dataclasses.dataclass(frozen=True)
class Shard:
    """Shard `rank` of `count`, each of `length` positions."""

    length: int
    count: int = 1
    rank: Index = 0
    zigzag: bool = False

    @property
    def chunks(self) -> int:
        return 2 if self.zigzag else 1

    @property
    def chunk_length(self) -> int:
        return self.length // self.chunks

    def whole(self) -> "Span":
        return Span(self, 0, self.chunks)

    def chunk(self, index: Index) -> "Span":
        return Span(self, index, 1)

    def position_of(self, chunk: Index) -> Index:
        """Where one of its chunks starts in the whole sequence."""
        return masking.select(chunk == 0, self.rank, 2 * self.count - 1 - self.rank) * self.chunk_length


@dataclasses.dataclass(frozen=True)
class Span:
    """`chunks` chunks of a shard, from its chunk `first`."""

    shard: Shard
    first: Index
    chunks: int

    @property
    def length(self) -> int:
        return self.chunks * self.shard.chunk_length

    @property
    def start(self) -> Index:
        """Within the shard."""
        return self.first * self.shard.chunk_length

    @property
    def position(self) -> Index:
        return self.shard.position_of(self.first)

    def positions(self) -> jax.Array:
        offsets = jnp.arange(self.shard.chunk_length, dtype=jnp.int32)
        return jnp.concatenate([self.shard.position_of(self.first + i) + offsets for i in range(self.chunks)])

    def count_below(self, limit: jax.Array) -> jax.Array:
        """A global length as a local one."""
        starts = (self.shard.position_of(self.first + i) for i in range(self.chunks))
        return sum(jnp.clip(jnp.maximum(limit, 0) - start, 0, self.shard.chunk_length) for start in starts)  # type: ignore[return-value]

    def read(self, x: jax.Array, axis: int = 1) -> jax.Array:
        if self.length == x.shape[axis]:
            return x
        return lax.dynamic_slice_in_dim(x, self.start, self.length, axis)

    def write(self, x: jax.Array, part: jax.Array, axis: int = 1) -> jax.Array:
        if self.length == x.shape[axis]:
            return part
        return lax.dynamic_update_slice_in_dim(x, part, self.start, axis)

    def add(self, x: jax.Array, part: jax.Array) -> jax.Array:
        return self.write(x, self.read(x) + part)


def to_zigzag[A: (np.ndarray, jax.Array)](x: A, shards: int, *, axis: int = 1) -> A:
    """Reorders a global array so that splitting `axis` evenly gives each shard its two zigzag chunks.

    Tokens 0..7 become 0 1 6 7 2 3 4 5 for 2 shards. Reorder tokens, labels, positions and segment ids
    alike, once, before they are sharded. A NumPy array stays one.

    Raises:
        InputError: the length is no multiple of 2 x `shards`.
    """
    return _reorder(x, shards, axis, inverse=False)


def from_zigzag[A: (np.ndarray, jax.Array)](x: A, shards: int, *, axis: int = 1) -> A:
    """Undoes `to_zigzag`."""
    return _reorder(x, shards, axis, inverse=True)


def scatter_zigzag(x: jax.Array, axis_name: Hashable) -> jax.Array:
    """Inside `shard_map`, turns contiguous shards into zigzag ones. Each chunk moves once."""
    halves = jnp.split(x, 2, axis=1)
    arrived = [lax.ppermute(half, axis_name, _moves(axis_name, i)) for i, half in enumerate(halves)]
    return jnp.concatenate(_swapped_on_odd_ranks(arrived, axis_name), axis=1)


def gather_zigzag(x: jax.Array, axis_name: Hashable) -> jax.Array:
    """Undoes `scatter_zigzag`."""
    halves = _swapped_on_odd_ranks(jnp.split(x, 2, axis=1), axis_name)
    back = [[move[::-1] for move in _moves(axis_name, i)] for i in range(2)]
    return jnp.concatenate([lax.ppermute(halves[i], axis_name, back[i]) for i in range(2)], axis=1)


def _moves(axis_name: Hashable, half: int) -> list[tuple[int, int]]:
    count = lax.axis_size(axis_name)
    return [(rank, min(2 * rank + half, 2 * count - 1 - 2 * rank - half)) for rank in range(count)]


def _swapped_on_odd_ranks(pair: list[jax.Array], axis_name: Hashable) -> list[jax.Array]:
    """A zigzag shard has an even and an odd chunk. On an odd rank the odd one comes first."""
    odd = lax.axis_index(axis_name) % 2 == 1
    return [jnp.where(odd, pair[1], pair[0]), jnp.where(odd, pair[0], pair[1])]


def _reorder(x: Any, shards: int, axis: int, *, inverse: bool) -> Any:
    x = x if isinstance(x, jax.Array) else np.asarray(x)
    if not isinstance(shards, numbers.Integral) or shards < 1:
        raise InputError(f"shards is {shards!r}; pass the size of the mesh axis, an int of 1 or more.")
    if not isinstance(axis, numbers.Integral) or not -x.ndim <= axis < x.ndim:
        raise InputError(f"axis is {axis!r}, and the array has shape {x.shape}; pass the axis of its length.")
    if shards == 1:
        return x
    axis, length, chunks = axis % x.ndim, x.shape[axis], 2 * shards
    if length % chunks:
        below = length - length % chunks
        raise InputError(
            f"Zigzag order over {shards} shards needs a length that is a multiple of {chunks}, "
            f"not {length}; the nearest that would fit: {f'{below} or ' if below else ''}{below + chunks}."
        )
    if isinstance(x, jax.Array) and (sharding := jax.typeof(x).sharding).spec[axis] is not None:
        # A length that is split over an Explicit axis cannot be cut into chunks where it lies.
        placed: Any = sharding if isinstance(x, jax.core.Tracer) else x.sharding
        joined = placed.update(spec=jax.P(*(None if i == axis else s for i, s in enumerate(sharding.spec))))
        return jax.reshard(_reorder(jax.reshard(x, joined), shards, axis, inverse=inverse), placed)
    xp, before, after = x.__array_namespace__(), x.shape[:axis], x.shape[axis + 1 :]
    # Natural order is [half, shard, chunk] and zigzag [shard, half, chunk]; the second half runs backwards.
    grid, source, target = ((shards, 2), axis + 1, axis) if inverse else ((2, shards), axis, axis + 1)
    first, second = xp.moveaxis(x.reshape(*before, *grid, length // chunks, *after), source, 0)
    return xp.stack([first, xp.flip(second, axis=axis)], axis=target).reshape(x.shape)
