"""The ring: queries stay, and blocks of keys and values pass from each rank to the next.

At step s, rank r holds the block of rank r - s. It sends that block on before it starts its kernel, and
needs the next one only after it. In the backward pass a block's float32 gradients follow it one step
behind: they travel during the kernel whose result is then added to them, and at the end go home.

The steps are a loop, so neither memory nor the program grows with the ring.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn.context_parallel.layouts import Shard
from jaxattn.context_parallel.partial_sums import Kernels, Result, Upstream, nothing_seen, zeros_like
from jaxattn.context_parallel.pieces import Meeting
from pallas_kernels.contract import Inputs, Masks, Options
from pallas_kernels.masking import Index

type Pair = tuple[jax.Array, jax.Array]  # the gradients of a block's keys and values


class Block(NamedTuple):
    key: jax.Array
    value: jax.Array
    segments: jax.Array | None


class Links(Protocol):
    """A rank's place in the ring, and its traffic."""

    @property
    def size(self) -> int: ...

    @property
    def rank(self) -> Index: ...

    def next_block(self, block: Block, step: Index) -> Block:
        """Sends on the block of `step`, and returns that of the step after."""

    def next_gradients(self, sums: Pair, step: Index) -> Pair:
        """Sends on the sums for the block of `step`, and returns those for the step after."""

    def own_gradients(self, sums: Pair, step: int) -> Pair:
        """Sends home the sums for the block of the last step, `step`, and returns this rank's own."""


@dataclasses.dataclass(frozen=True)
class MeshLinks:
    axis_name: Hashable

    @property
    def size(self) -> int:
        return lax.axis_size(self.axis_name)

    @property
    def rank(self) -> Index:
        return lax.axis_index(self.axis_name)

    def next_block(self, block: Block, step: Index) -> Block:
        return self._shift(block, 1)

    def next_gradients(self, sums: Pair, step: Index) -> Pair:
        return self._shift(sums, 1)

    def own_gradients(self, sums: Pair, step: int) -> Pair:
        return self._shift(sums, -step)

    def _shift[T](self, arrays: T, ranks: int) -> T:
        moves = [(rank, (rank + ranks) % self.size) for rank in range(self.size)]
        return lax.ppermute(arrays, self.axis_name, moves)


@dataclasses.dataclass(frozen=True)
class Ring:
    kernels: Kernels
    options: Options
    links: Links
    zigzag: bool

    def queries(self, inputs: Inputs) -> Shard:
        return Shard(inputs.query.shape[1], self.links.size, self.links.rank, self.zigzag)

    def forward(self, inputs: Inputs, masks: Masks) -> Result:
        def meet(step: Index, block: Block, result: Result) -> Result:
            work = functools.partial(self.kernels.attend, Inputs(inputs.query, block.key, block.value))
            return self._meeting(inputs, masks, block, step).for_each_piece(work, result)

        def one_step(step: Index, carried: tuple[Block, Result]) -> tuple[Block, Result]:
            block, result = carried
            return self.links.next_block(block, step), meet(step, block, result)

        own = Block(inputs.key, inputs.value, masks.key_segments)
        block = self.links.next_block(own, 0)
        if (piece := self._meeting(inputs, masks, own, 0).own_piece()) is None:
            result = meet(0, own, nothing_seen(inputs.query))
        else:
            result = self.kernels.attend(inputs, piece, None)
        return lax.fori_loop(1, self._steps(inputs, masks), one_step, (block, result))[1]

    def backward(self, inputs: Inputs, masks: Masks, result: Result, cotangents: Result) -> Inputs:
        upstream, steps = Upstream.of(result, cotangents), self._steps(inputs, masks)

        def meet(step: Index, block: Block, d_query: jax.Array) -> Inputs:
            visitors = Inputs(inputs.query, block.key, block.value)
            work = functools.partial(self.kernels.differentiate, visitors, upstream)
            sums = zeros_like(visitors)._replace(query=d_query)
            return self._meeting(inputs, masks, block, step).for_each_piece(work, sums)

        def one_step(step: Index, carried: tuple[Block, Inputs]) -> tuple[Block, Inputs]:
            block, sums = carried
            following = self.links.next_block(block, step)
            d_key, d_value = self.links.next_gradients((sums.key, sums.value), step - 1)
            mine = meet(step, block, sums.query)
            return following, Inputs(mine.query, d_key + mine.key, d_value + mine.value)

        own = Block(inputs.key, inputs.value, masks.key_segments)
        block = self.links.next_block(own, 0)
        if (piece := self._meeting(inputs, masks, own, 0).own_piece()) is None:
            sums = meet(0, own, zeros_like(inputs.query))
        else:
            sums = self.kernels.differentiate(inputs, upstream, piece, None)
        _, sums = lax.fori_loop(1, steps, one_step, (block, sums))
        return Inputs(sums.query, *self.links.own_gradients((sums.key, sums.value), steps - 1))

    def _meeting(self, inputs: Inputs, masks: Masks, block: Block, step: Index) -> Meeting:
        queries = self.queries(inputs)
        source = (queries.rank - jnp.asarray(step, jnp.int32)) % queries.count
        keys = dataclasses.replace(queries, length=inputs.key.shape[1], rank=source)
        return Meeting(queries, keys, masks._replace(key_segments=block.segments), self.options)

    def _steps(self, inputs: Inputs, masks: Masks) -> int:
        """A causal window over contiguous shards reaches only so many ranks back."""
        left, length = self.options.left, inputs.key.shape[1]
        aligned = masks.query_offset is None and inputs.query.shape[1] == length
        if left is None or self.options.right != 0 or self.zigzag or not aligned:
            return self.links.size
        return min(1 + -(-left // length), self.links.size)
