"""The ring: queries stay, and blocks of keys and values pass from each rank to the next.

At step s, rank r holds the block of rank r - s. It sends that block on before it starts its kernel, and
needs the next one only after it. In the backward pass a block's float32 gradients follow it one step
behind: they travel during the kernel whose result is then added to them, and at the end go home.

The steps are a loop, so neither memory nor the program grows with the ring.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxattn.attention.vjp import Result
from jaxattn.context_parallel.all_gather import AllGather
from jaxattn.context_parallel.key_sums import Slot
from jaxattn.context_parallel.layouts import Shard
from jaxattn.context_parallel.partial_sums import (
    Kernels,
    no_mod_gradients,
    nothing_seen,
    rows_of,
    with_delta,
    zeros_like,
)
from jaxattn.context_parallel.pieces import Piece, ShardPair
from jaxattn.context_parallel.ring_buffer import KeyBlock, Pair, RingBuffer
from pallas_kernels.common.contract import Inputs, Masks, Options, Outputs, Upstream
from pallas_kernels.common.masking import Index

type Sums = tuple[jax.Array, dict[int, tuple[Slot, ...]]]  # dQ; dK and dV by the number of their keys


class Links(Protocol):
    """A rank's place in the ring, and its traffic."""

    @property
    def size(self) -> int: ...

    @property
    def rank(self) -> Index: ...

    def pass_on(self, buffer: RingBuffer, step: Index) -> RingBuffer:
        """Sends the block of `step`, and any gradients of the one before. Returns the same for `step + 1`."""

    def send_home(self, gradients: Pair, step: int) -> Pair:
        """Sends the gradients for the block of the last step, `step`, and returns this rank's own."""


@dataclasses.dataclass(frozen=True)
class MeshLinks:
    axis_name: Hashable

    @property
    def size(self) -> int:
        return lax.axis_size(self.axis_name)

    @property
    def rank(self) -> Index:
        return lax.axis_index(self.axis_name)

    def pass_on(self, buffer: RingBuffer, step: Index) -> RingBuffer:
        return self._shift(buffer, 1)

    def send_home(self, gradients: Pair, step: int) -> Pair:
        return self._shift(gradients, -step)

    def _shift[T](self, arrays: T, ranks: int) -> T:
        moves = [(rank, (rank + ranks) % self.size) for rank in range(self.size)]
        return lax.ppermute(arrays, self.axis_name, moves)


@dataclasses.dataclass(frozen=True)
class Ring:
    kernels: Kernels
    options: Options
    links: Links
    zigzag: bool

    def shard(self, x: jax.Array) -> Shard:
        return Shard(x.shape[1], self.links.size, self.links.rank, self.zigzag)

    def own_length(self, x: jax.Array, lengths: jax.Array) -> jax.Array:
        return self.shard(x).whole().count_below(lengths)

    def forward(self, inputs: Inputs, masks: Masks, out_dtype: DTypeLike, with_remainder: bool) -> Outputs:
        return self._fold(inputs, masks, self.kernels.attend, nothing_seen(inputs, self.options), first=None)

    def mod_gradients(self, inputs: Inputs, masks: Masks, upstream: Upstream) -> dict[str, jax.Array]:
        work, zeros = (
            functools.partial(self.kernels.add_mod_gradients, with_delta(upstream)),
            no_mod_gradients(masks, self.options),
        )
        return self._fold(lax.optimization_barrier(inputs), masks, work, zeros, first=zeros)

    def twin(self, inputs: Inputs, masks: Masks) -> Result:
        assert isinstance(self.links, MeshLinks)
        return AllGather(self.kernels, self.options, self.links.axis_name, self.zigzag).twin(inputs, masks)

    def _fold[T](self, inputs: Inputs, masks: Masks, work: Callable[..., T], empty: T, first: T | None) -> T:
        """Runs `work` on all pieces. One that covers this rank's own keys gets `first`, not `empty`."""

        def attend(step: Index, buffer: RingBuffer, state: T) -> T:
            shards = self._shard_pair(inputs, masks, buffer, step)
            return shards.for_each_piece(lambda *x: work(_with_keys_of(buffer, inputs.query), *x), state)

        def one_step(step: Index, carried: tuple[RingBuffer, T]) -> tuple[RingBuffer, T]:
            buffer, state = carried
            return self.links.pass_on(buffer, step), attend(step, buffer, state)

        own = RingBuffer.of(KeyBlock(inputs.key, inputs.value, masks.key_segments))
        arrived = self.links.pass_on(own, 0)
        piece = self._shard_pair(inputs, masks, own, 0).own_piece()
        state = attend(0, own, empty) if piece is None else work(inputs, piece, first)
        return lax.fori_loop(1, self._steps(inputs, masks), one_step, (arrived, state))[1]

    def backward(self, inputs: Inputs, masks: Masks, upstream: Upstream) -> Inputs:
        # Without the barrier XLA would reuse the forward pass's first buffer, and keep it for every layer.
        inputs, upstream = lax.optimization_barrier((inputs, with_delta(upstream)))
        steps, kernels = self._steps(inputs, masks), self.kernels
        own = RingBuffer.of(KeyBlock(inputs.key, inputs.value, masks.key_segments))
        first = self._shard_pair(inputs, masks, own, 0)
        piece, others = first.own_piece(), first.regular_pieces()
        in_place = piece is not None and bool(others) and kernels.can_add_into(inputs, [piece, *others])
        # A backward kernel takes a copy of its rows, so make that once for all steps.
        cut = {x.rows.length: (x.rows.read(inputs.query), rows_of(upstream, x.rows)) for x in others}

        def operands(buffer: RingBuffer, piece: Piece) -> tuple[Inputs, Upstream]:
            query, rows = cut.get(piece.rows.length, (inputs.query, upstream))
            return _with_keys_of(buffer, query), rows

        def attend(step: Index, buffer: RingBuffer, d_query: jax.Array) -> Inputs:
            return self._shard_pair(inputs, masks, buffer, step).for_each_piece(
                lambda piece, sums: kernels.differentiate(*operands(buffer, piece), piece, sums),
                zeros_like(inputs)._replace(query=d_query),
            )

        def one_step(step: Index, carried: tuple[RingBuffer, Sums]) -> tuple[RingBuffer, Sums]:
            def add_into(piece: Piece, sums: Sums) -> Sums:
                (d_query, slots), (block, rows) = sums, operands(buffer, piece)
                part = kernels.differentiate_into(block, rows, piece, d_query)
                return part.query, slots | {piece.columns.length: (Slot.of(part.key), Slot.of(part.value))}

            buffer, (d_query, slots) = carried
            arrived = self.links.pass_on(buffer, step)
            d_key, d_value = arrived.gradients()
            if in_place:
                slots = {length: (x.expired(), y.expired()) for length, (x, y) in slots.items()}
                shards = self._shard_pair(inputs, masks, buffer, step)
                d_query, slots = shards.for_each_piece(add_into, (d_query, slots))
                for key, value in slots.values():
                    d_key, d_value = key.added_to(d_key), value.added_to(d_value)
            else:
                mine = attend(step, buffer, d_query)
                d_query, d_key, d_value = mine.query, d_key + mine.key, d_value + mine.value
            return RingBuffer.of(arrived.block(), (d_key, d_value)), (d_query, slots)

        arrived = self.links.pass_on(own, 0)
        if piece is None:
            sums = attend(0, own, zeros_like(inputs.query))
        else:
            differentiate = kernels.differentiate_into if in_place else kernels.differentiate
            sums = differentiate(inputs, upstream, piece, None)
        slots = {  # any contents would do
            x.columns.length: (Slot.of(x.columns.read(sums.key)), Slot.of(x.columns.read(sums.value)))
            for x in others
            if in_place
        }
        carried = RingBuffer.of(arrived.block(), (sums.key, sums.value)), (sums.query, slots)
        buffer, (d_query, _) = lax.fori_loop(1, steps, one_step, carried)
        if in_place:
            d_query = kernels.summed_d_query(d_query, inputs.query, self.options)
        return Inputs(d_query, *self.links.send_home(buffer.gradients(), steps - 1))

    def _shard_pair(self, inputs: Inputs, masks: Masks, buffer: RingBuffer, step: Index) -> ShardPair:
        queries = self.shard(inputs.query)
        source = (queries.rank - jnp.asarray(step, jnp.int32)) % queries.count
        keys = dataclasses.replace(queries, length=buffer.length, rank=source)
        return ShardPair(queries, keys, masks._replace(key_segments=buffer.block().segments), self.options)

    def _steps(self, inputs: Inputs, masks: Masks) -> int:
        """A causal window over contiguous shards reaches only so many ranks back."""
        left, length = self.options.left, inputs.key.shape[1]
        aligned = masks.query_offset is None and inputs.query.shape[1] == length
        if left is None or self.options.right != 0 or self.zigzag or not aligned:
            return self.links.size
        return min(1 + -(-left // length), self.links.size)


def _with_keys_of(buffer: RingBuffer, query: jax.Array) -> Inputs:
    """Called inside a piece's branch, so that XLA unpacks only the keys that the piece reads."""
    key, value, _ = buffer.block()
    return Inputs(query, key, value)
