"""Calls a kernel on one block of queries and keys, and merges its result into float32 accumulators."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.attention import dispatch
from jaxattn.attention.mods import with_mod_blocks
from jaxattn.context_parallel.layouts import Span
from jaxattn.context_parallel.pieces import Piece, own_operands
from pallas_kernels.common import softmax
from pallas_kernels.common.contract import Inputs, Masks, Options, Outputs, Upstream, adds_to_logits
from pallas_kernels.xla.bwd import mod_gradients


def with_delta(upstream: Upstream) -> Upstream:
    """Delta is the same for every piece. It enters as a cotangent of lse, so `out` is not read again."""
    return upstream._replace(d_lse=-softmax.backward_rows(upstream)[1], out=None, out_remainder=None)


@dataclasses.dataclass(frozen=True)
class Kernels:
    """A family's two passes on pieces. Each piece gets the backward strategy for its size."""

    family: str
    request: dispatch.Request

    def attend(self, inputs: Inputs, piece: Piece, so_far: Outputs | None) -> Outputs:
        """`so_far` with this piece merged in. None stands for nothing yet, before a piece of all rows."""
        part = dispatch.family(self.family).forward(*self._call(inputs, piece), jnp.float32, False)
        if so_far is None:
            return part
        # XLA updates the rows in place only if it cannot see where they start. Else it rewrites all.
        rows = dataclasses.replace(piece.rows, first=jax.lax.optimization_barrier(piece.rows.first))
        earlier = jax.tree.map(lambda x: rows.read(x, _length_axis(x)), so_far)
        return jax.tree.map(lambda x, new: rows.write(x, new, _length_axis(x)), so_far, merge(earlier, part))

    def differentiate(self, inputs: Inputs, upstream: Upstream, piece: Piece, sums: Inputs | None) -> Inputs:
        """`sums` with this piece's gradients added. None stands for zeros, before a piece that is all."""
        rows, columns = piece.rows, piece.columns
        own = rows_of(upstream, rows)
        part = dispatch.family(self.family).backward(*self._call(inputs, piece), own, jnp.float32)
        if sums is None:
            return part
        return Inputs(
            rows.add(sums.query, part.query),
            columns.add(sums.key, part.key),
            columns.add(sums.value, part.value),
        )

    def can_add_into(self, inputs: Inputs, pieces: Sequence[Piece]) -> bool:
        """Whether `differentiate_into` takes all of these."""
        takes = getattr(dispatch.family(self.family), "can_add_into", None)
        return takes is not None and all(takes(self._call(inputs, x)[2], x.rows.start) for x in pieces)

    def differentiate_into(
        self, inputs: Inputs, upstream: Upstream, piece: Piece, d_query: jax.Array | None
    ) -> Inputs:
        """The kernel itself adds dQ to `d_query`, which has its layout until `summed_d_query`."""
        family: Any = dispatch.family(self.family)
        operands = *self._call(inputs, piece), rows_of(upstream, piece.rows)
        return family.backward_into(*operands, d_query, piece.rows.start)

    def summed_d_query(self, sums: jax.Array, query: jax.Array, options: Options) -> jax.Array:
        family: Any = dispatch.family(self.family)
        return family.summed_d_query(sums, query, options)

    def add_mod_gradients(
        self, upstream: Upstream, inputs: Inputs, piece: Piece, sums: dict[str, jax.Array]
    ) -> dict[str, jax.Array]:
        part = mod_gradients(*piece_operands(inputs, piece), piece.options, rows_of(upstream, piece.rows))
        _, scatter = jax.vjp(lambda x: own_operands(x, piece.rows, piece.columns), sums)
        return jax.tree.map(jnp.add, sums, *scatter(part))

    def _call(self, inputs: Inputs, piece: Piece) -> tuple[Inputs, Masks, Options]:
        """The forward pass chooses too, so that a workspace over its limit is an error at the call."""
        inputs, masks = piece_operands(inputs, piece)
        if self.family != "xla":
            masks = with_mod_blocks(masks, piece.options, piece.rows.length, piece.columns.length)
        return inputs, masks, dispatch.with_strategy(self.family, inputs, masks, piece.options, self.request)


def merge(first: Outputs, second: Outputs) -> Outputs:
    """Attention over the keys of both."""
    # Shares of the larger lse sum to 1 when normalised; shares of a rounded total would not.
    largest = jnp.maximum(first.lse, second.lse)
    shares = [
        softmax.share(x.lse, largest) * (1 if x.lse_remainder is None else jnp.exp(x.lse_remainder))
        for x in (first, second)
    ]
    total = shares[0] + shares[1]
    weights = [(share / jnp.where(total == 0, 1.0, total)).swapaxes(1, 2)[..., None] for share in shares]
    lse, remainder = softmax.lse_and_remainder(largest, jnp.log(total))
    # In the other order, XLA for an H100 scales a slice of `first` in a pass of its own.
    out = second.out * weights[1] + first.out * weights[0]
    return Outputs(out, lse, None, None if first.lse_remainder is None else remainder)


def nothing_seen(inputs: Inputs, options: Options) -> Outputs:
    zeros = jnp.zeros_like(inputs.query[..., 0], jnp.float32)  # sharded as the query is
    out, per_query = jnp.broadcast_to(zeros[..., None], inputs.out_shape), zeros.swapaxes(1, 2)
    return Outputs(out, per_query - jnp.inf, None, per_query if adds_to_logits(inputs, options) else None)


def zeros_like[T](arrays: T) -> T:
    return jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), arrays)


def no_mod_gradients(masks: Masks, options: Options) -> dict[str, jax.Array]:
    names = [options.mods.ops[leaf].value for leaf, _ in options.mods.partials]
    return zeros_like({name: x for name, x in (masks.mods or {}).items() if name in names})


def _length_axis(x: jax.Array) -> int:
    """Of an array shaped like out, or like lse."""
    return 1 if x.ndim == 4 else 2


def rows_of(upstream: Upstream, rows: Span) -> Upstream:
    own = jax.tree.map(lambda x: rows.read(x, _length_axis(x)), upstream._replace(centre=None))
    return own._replace(centre=upstream.centre)


def piece_operands(inputs: Inputs, piece: Piece) -> tuple[Inputs, Masks]:
    rows, columns, masks = piece.rows, piece.columns, piece.masks
    offset = jax.tree.map(lambda x: jnp.broadcast_to(x, inputs.query.shape[:1]), masks.query_offset)
    cut = Inputs(rows.read(inputs.query), columns.read(inputs.key), columns.read(inputs.value))
    return cut, masks._replace(query_offset=offset)
