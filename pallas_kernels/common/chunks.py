"""Cuts the requests' new tokens, which lie end to end, into the rows of a kernel's batch, and back."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Chunks(NamedTuple):
    """The requests that one launch serves. The arrays are int32, and lead with all requests."""

    page_table: jax.Array
    lengths: jax.Array
    ends: jax.Array  # of the new tokens, among all
    counts: jax.Array  # of the new tokens; 0 for a request that is served elsewhere
    tokens: int  # of all requests, with the padding
    most: int  # requests that it serves
    longest: int  # of their counts

    def cut(self, size: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Each row's request, and the places in that request's later rows; and how many rows are in use."""
        each = -(-self.counts // size)
        ends = jnp.cumsum(each)
        rows = min(self.tokens // size + self.most, -(-self.longest // size) * self.most)
        request = owners(ends, rows)
        number = jnp.arange(rows, dtype=jnp.int32) - (ends - each)[request]
        return request, number * size, jnp.minimum(ends[-1], rows)  # counts on a device are not checked

    def gather(self, rows: jax.Array, spare: jax.Array | int = 0) -> jax.Array:
        """Each token's result, if it is served here. `spare` places are unused after each request's last."""
        size, owner = rows.shape[1], owners(self.ends, self.tokens)
        each = -(-self.counts // size)
        later = (self.ends + spare)[owner] - 1 - jnp.arange(self.tokens, dtype=jnp.int32)
        row = (jnp.cumsum(each) - each)[owner] + later // size
        return take(rows.reshape(-1, *rows.shape[2:]), row * size + size - 1 - later % size)


def take(array: jax.Array, indices: jax.Array) -> jax.Array:
    """XLA would compute the indices again for each element. Like this, it does so once for all layers."""
    return array.at[lax.optimization_barrier(indices)].get(mode="clip", wrap_negative_indices=False)


def owners(ends: jax.Array, count: int) -> jax.Array:
    """For each of `count` items, the request whose range holds it, or the last one."""
    return (ends[:-1] <= jnp.arange(count, dtype=jnp.int32)[:, None]).sum(1, dtype=jnp.int32)
