"""Calls a kernel on one block of queries and keys, and merges its result into float32 accumulators."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxattn.attention import dispatch
from jaxattn.attention.mods import with_mod_blocks
from jaxattn.attention.vjp import Result
from jaxattn.context_parallel.layouts import Span
from jaxattn.context_parallel.pieces import Piece, own_operands
from pallas_kernels.common import softmax
from pallas_kernels.common.contract import Inputs, Masks, Options, Upstream
from pallas_kernels.xla.bwd import mod_gradients


def with_delta(upstream: Upstream) -> Upstream:
    """Delta is the same for every piece. It enters as a cotangent of lse, so `out` is not read again."""
    return upstream._replace(d_lse=-softmax.backward_rows(upstream)[1], out=None, out_remainder=None)


@dataclasses.dataclass(frozen=True)
class Kernels:
    """A family's two passes on pieces. Each piece gets the backward strategy for its size."""

    family: str
    request: dispatch.Request

    def attend(self, inputs: Inputs, piece: Piece, so_far: Result | None) -> Result:
        """`so_far` with this piece merged in. None stands for nothing yet, before a piece of all rows."""
        out, lse, *_ = dispatch.family(self.family).forward(*self._call(inputs, piece), jnp.float32, False)
        part = out, lse
        if so_far is None:
            return part
        (out, lse), rows = so_far, piece.rows
        new_out, new_lse = merge((rows.read(out), rows.read(lse, 2)), part)
        return rows.write(out, new_out), rows.write(lse, new_lse, 2)

    def differentiate(self, inputs: Inputs, upstream: Upstream, piece: Piece, sums: Inputs | None) -> Inputs:
        """`sums` with this piece's gradients added. None stands for zeros, before a piece that is all."""
        rows, columns = piece.rows, piece.columns
        own = _rows_of(upstream, rows)
        part = dispatch.family(self.family).backward(*self._call(inputs, piece), own, jnp.float32)
        if sums is None:
            return part
        return Inputs(
            rows.add(sums.query, part.query),
            columns.add(sums.key, part.key),
            columns.add(sums.value, part.value),
        )

    def add_mod_gradients(
        self, upstream: Upstream, inputs: Inputs, piece: Piece, sums: dict[str, jax.Array]
    ) -> dict[str, jax.Array]:
        part = mod_gradients(*piece_operands(inputs, piece), piece.options, _rows_of(upstream, piece.rows))
        _, scatter = jax.vjp(lambda x: own_operands(x, piece.rows, piece.columns), sums)
        return jax.tree.map(jnp.add, sums, *scatter(part))

    def _call(self, inputs: Inputs, piece: Piece) -> tuple[Inputs, Masks, Options]:
        """The forward pass chooses too, so that a workspace over its limit is an error at the call."""
        inputs, masks = piece_operands(inputs, piece)
        if self.family != "xla":
            masks = with_mod_blocks(masks, piece.options, piece.rows.length, piece.columns.length)
        return inputs, masks, dispatch.with_strategy(self.family, inputs, masks, piece.options, self.request)


def merge(first: Result, second: Result) -> Result:
    """Attention over the keys of both."""
    # Shares of the larger lse sum to 1 when normalised; shares of a rounded total would not.
    largest = jnp.maximum(first[1], second[1])
    shares = softmax.share(first[1], largest), softmax.share(second[1], largest)
    total = shares[0] + shares[1]
    weights = [(share / jnp.maximum(total, 1.0)).swapaxes(1, 2)[..., None] for share in shares]
    return first[0] * weights[0] + second[0] * weights[1], largest + jnp.log(total)


def nothing_seen(inputs: Inputs) -> Result:
    zeros = jnp.zeros_like(inputs.query[..., 0], jnp.float32)  # sharded as the query is
    return jnp.broadcast_to(zeros[..., None], inputs.out_shape), zeros.swapaxes(1, 2) - jnp.inf


def zeros_like[T](arrays: T) -> T:
    return jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), arrays)


def no_mod_gradients(masks: Masks, options: Options) -> dict[str, jax.Array]:
    names = [options.mods.ops[leaf].value for leaf, _ in options.mods.partials]
    return zeros_like({name: x for name, x in (masks.mods or {}).items() if name in names})


def _rows_of(upstream: Upstream, rows: Span) -> Upstream:
    lse, d_lse, slope = jax.tree.map(
        lambda x: rows.read(x, 2), (upstream.lse, upstream.d_lse, upstream.centre_slope)
    )
    return upstream._replace(lse=lse, d_out=rows.read(upstream.d_out), d_lse=d_lse, centre_slope=slope)


def piece_operands(inputs: Inputs, piece: Piece) -> tuple[Inputs, Masks]:
    rows, columns, masks = piece.rows, piece.columns, piece.masks
    offset = jax.tree.map(lambda x: jnp.broadcast_to(x, inputs.query.shape[:1]), masks.query_offset)
    cut = Inputs(rows.read(inputs.query), columns.read(inputs.key), columns.read(inputs.value))
    return cut, masks._replace(query_offset=offset)
