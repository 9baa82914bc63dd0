"""Each rank gathers all keys and values, and attends to them with one call for each chunk of its queries.

The backward pass gathers them again, so that only shards are kept between the passes.
"""

import dataclasses
import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxattn.attention.vjp import Result
from jaxattn.context_parallel.layouts import Shard, from_zigzag, to_zigzag
from jaxattn.context_parallel.partial_sums import (
    Kernels,
    no_mod_gradients,
    nothing_seen,
    piece_operands,
    with_delta,
    zeros_like,
)
from jaxattn.context_parallel.pieces import ShardPair
from pallas_kernels.common.contract import Inputs, Masks, Options, Outputs, Upstream
from pallas_kernels.xla import plain


@dataclasses.dataclass(frozen=True)
class AllGather:
    kernels: Kernels
    options: Options
    axis_name: Hashable
    zigzag: bool

    def shard(self, x: jax.Array) -> Shard:
        place = lax.axis_size(self.axis_name), lax.axis_index(self.axis_name)
        return Shard(x.shape[1], *place, self.zigzag)

    def own_length(self, x: jax.Array, lengths: jax.Array) -> jax.Array:
        return self.shard(x).whole().count_below(lengths)

    def forward(self, inputs: Inputs, masks: Masks, out_dtype: DTypeLike, with_remainder: bool) -> Outputs:
        inputs, shards = self._gathered(inputs, masks)
        work = functools.partial(self.kernels.attend, inputs)
        return shards.for_each_piece(work, nothing_seen(inputs, self.options))

    def backward(self, inputs: Inputs, masks: Masks, upstream: Upstream) -> Inputs:
        # Without the barrier XLA would reuse the forward pass's gather, and keep it alive for every layer.
        inputs, upstream = lax.optimization_barrier((inputs, with_delta(upstream)))
        inputs, shards = self._gathered(inputs, masks)
        work = functools.partial(self.kernels.differentiate, inputs, upstream)
        sums = shards.for_each_piece(work, zeros_like(inputs))
        return Inputs(sums.query, self._scatter(sums.key), self._scatter(sums.value))

    def mod_gradients(self, inputs: Inputs, masks: Masks, upstream: Upstream) -> dict[str, jax.Array]:
        inputs, shards = self._gathered(*lax.optimization_barrier((inputs, masks)))
        work = functools.partial(self.kernels.add_mod_gradients, with_delta(upstream), inputs)
        return shards.for_each_piece(work, no_mod_gradients(masks, self.options))

    def twin(self, inputs: Inputs, masks: Masks) -> Result:
        inputs, shards = self._gathered(inputs, masks)
        outs, lses = zip(
            *(plain.attend(*piece_operands(inputs, x), x.options) for x in shards.by_query_chunk()),
            strict=True,
        )
        return jnp.concatenate(outs, 1), jnp.concatenate(lses, 2)

    def _gathered(self, inputs: Inputs, masks: Masks) -> tuple[Inputs, ShardPair]:
        key, value, segments = jax.tree.map(self._gather, (inputs.key, inputs.value, masks.key_segments))
        masks = masks._replace(key_segments=segments)
        shards = ShardPair(self.shard(inputs.query), Shard(key.shape[1]), masks, self.options)
        return Inputs(inputs.query, key, value), shards

    def _gather(self, x: jax.Array) -> jax.Array:
        return gather_sequence(x, self.axis_name, zigzag=self.zigzag)

    def _scatter(self, x: jax.Array) -> jax.Array:
        x = to_zigzag(x, lax.axis_size(self.axis_name)) if self.zigzag else x
        return lax.psum_scatter(x, self.axis_name, scatter_dimension=1, tiled=True)


def gather_sequence(x: jax.Array, axis_name: Hashable, *, zigzag: bool) -> jax.Array:
    """The whole sequence, in natural order."""
    x = lax.all_gather(x, axis_name, axis=1, tiled=True)
    return from_zigzag(x, lax.axis_size(axis_name)) if zigzag else x
