"""Merges decoding's partial results, in one launch where XLA would take five. A program serves one query."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.masking import divide
from pallas_kernels.mosaic.fragments import NO_LOGIT, ROWS, STRIP, TILE, along_rows
from pallas_kernels.mosaic.refs import Ref, store_directly
from pallas_kernels.turing import copies, pipeline


def part(out: jax.Array, lse: jax.Array) -> jax.Array:
    """A tile as `combine` takes it: out, then a strip that repeats its lse, which is kept finite."""
    return jnp.concatenate([out, along_rows(jnp.where(lse < NO_LOGIT, NO_LOGIT, lse), STRIP)], axis=1)


def combine(parts: jax.Array, counts: jax.Array | None, like: jax.Array) -> jax.Array:
    """From float32 [batch, kv_heads, parts, queries * group, dim + 8] to the query's shape and dtype.

    `counts` [batch] says how many of a row's parts were written, at least one. None means all.
    """
    (batch, queries, heads, dim), (_, kv_heads, most, _, _) = like.shape, parts.shape
    group, firsts = heads // kv_heads, range(0, most, ROWS)

    def kernel(parts: Ref, counts: Ref, out: Ref) -> None:
        row, token, head = pipeline.coordinates(batch, queries, heads)
        count = most if counts is None else counts[row]
        kv_head = divide(head, group)
        mine = parts.at[row, kv_head, :, (token - kv_head) * group + head]
        index = plgpu.broadcasted_iota(jnp.int32, (ROWS, STRIP), 0, layout=TILE)
        lses = [
            jnp.where(index < count - first, copies.read(mine.at[:, dim:], first, count, ROWS), -math.inf)
            for first in firsts
        ]
        row_max = _largest(lses)
        weights = [jnp.exp(lse - row_max).sum(1) for lse in lses]  # eightfold, as is their sum
        values = [
            copies.read(mine.at[:, :dim], first, count, ROWS) * along_rows(weight, dim)
            for first, weight in zip(firsts, weights, strict=True)
        ]
        merged = sum(values[1:], values[0]).sum(0) / sum(weights[1:], weights[0]).sum()
        store_directly(out.at[row, token, head], merged.astype(out.dtype))

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(like.shape, like.dtype),
        grid=(batch * queries * heads,),
        grid_names=("program",),
        kernel_name="turing_decode_combine",
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )(parts, counts)


def _largest(tiles: Sequence[jax.Array]) -> jax.Array:
    """Pallas's maximum of floats needs sm80, so this compares integers that sort as the floats do."""

    def flipped(bits: jax.Array) -> jax.Array:
        return jnp.where(bits < 0, bits ^ (2**31 - 1), bits)

    bits = lax.bitcast_convert_type(jnp.concatenate(tiles, axis=1), jnp.int32)
    return lax.bitcast_convert_type(flipped(flipped(bits).max(1).max(0)), jnp.float32)
