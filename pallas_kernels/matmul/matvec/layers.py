"""The product with each of its epilogues: the four steps of a transformer block, and the head.

Results have their rows padded to a multiple of 8, unless they say otherwise.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.activations import ACTIVATIONS
from pallas_kernels.common.contract import Hardware
from pallas_kernels.common.masking import Index
from pallas_kernels.matmul.matvec import strips
from pallas_kernels.matmul.matvec.product import Product, Rows, Weights
from pallas_kernels.matmul.matvec.strips import STRIP, Strips
from pallas_kernels.matmul.matvec.tiles import UNIT, Matrix, choose_tiles
from pallas_kernels.mosaic.refs import Ref, store_directly, updatable, updated

HEAD_SIZES = (64, 128)
# One warp stores a head, two neighbours a thread.
_HEAD = plgpu.Layout.TILED(
    plgpu.Tiling(((UNIT,), (2,))), warp_dims=(plgpu.Replicated(4),), lane_dims=(-2,), vector_dim=-1
)

type Finish = Callable[[Strips], None]


@dataclasses.dataclass(frozen=True)
class Setting:
    hardware: Hardware
    eps: float  # of every RMSNorm

    def product(
        self,
        name: str,
        x: Rows,
        weights: Weights,
        outputs: int,
        *,
        halves: bool = False,
        experts_along: int = 0,
    ) -> Product:
        tiles = choose_tiles(
            len(x.values), weights.shape(experts_along), outputs, self.hardware, weights.matrix
        )
        return Product(name=name, tiles=tiles, eps=self.eps, halves=halves, experts_along=experts_along)


class Heads(NamedTuple):
    """What turns a packed projection into attention's operands."""

    counts: jax.Array  # int32 [batch]: a row's key and value go to slot count - 1, or nowhere if it is 0
    rotation: tuple[jax.Array, jax.Array] | None = None  # cos and sin, float32 [padded rows, head_size / 2]
    gains: tuple[jax.Array, jax.Array] | None = None  # [head_size]: of an RMSNorm on queries, and on keys
    pages: jax.Array | None = None  # int32 [batch]: in a paged cache, the page that has each row's slot


@functools.partial(jax.jit, static_argnames="setting")
def logits(x: Rows, matrix: Matrix, setting: Setting) -> jax.Array:
    """float32 [rows, outputs], with the outputs padded to a multiple of 64."""
    weights = Weights(matrix)
    product = setting.product("matvec_logits", x, weights, UNIT)

    def epilogue(tile: Index, _: None, out: Ref, __: Any) -> Finish:
        return lambda sums: strips.store(sums, out, tile * UNIT)

    out_type = jax.ShapeDtypeStruct((product.tiles.rows, product.tiles.count * UNIT), jnp.float32)
    return product(x, weights, epilogue, None, out_type)


@functools.partial(jax.jit, static_argnames=("activation", "gated", "setting"))
def activate(
    x: Rows, weights: Weights, activation: str, gated: bool, setting: Setting, shares: jax.Array | None = None
) -> Rows:
    """The activation of the product, or if `gated`, that of its first half times its second half.

    With experts, each row has as many in turn, and `shares`, float32 [rows, n], weighs them. The columns of
    another row's experts are 0.
    """
    product = setting.product("matvec_activate", x, weights, UNIT * (1 + gated), halves=gated)

    def epilogue(tile: Index, shares: Ref, out: Ref, _: Any) -> Finish:
        if shares is not None:
            slot = lax.div(tile, np.int32(weights.matrix.shape[1] // product.tiles.outputs))
            row, choice = (f(slot, np.int32(shares.shape[1])) for f in (lax.div, lax.rem))
            share = shares[row, choice]

        def finish(sums: Strips) -> None:
            result = [ACTIVATIONS[activation](strip).value for strip in sums[: UNIT // STRIP]]
            if gated:
                result = [gate * value for gate, value in zip(result, sums[UNIT // STRIP :], strict=True)]
            if shares is not None:
                is_own = plgpu.broadcasted_iota(jnp.int32, result[0].shape, 0, layout=strips.LAYOUT) == row
                result = [jnp.where(is_own, strip * share, np.float32(0)) for strip in result]
            strips.store(result, out, tile * UNIT)

        return finish

    out_type = jax.ShapeDtypeStruct((product.tiles.rows, product.tiles.count * UNIT), x.values.dtype)
    return Rows(product(x, weights, epilogue, shares, out_type))


@functools.partial(jax.jit, static_argnames="setting")
def add_to_stream(
    x: Rows, weights: Weights, stream: jax.Array, gain: jax.Array | None, setting: Setting
) -> tuple[jax.Array, Rows | None]:
    """`stream` plus the product, and given an RMSNorm's `gain`, that norm of the sum for the next product.

    The norm is stored before its division, so the input's dtype must have the range of the stream's.
    """
    product = setting.product("matvec_add", x, weights, UNIT, experts_along=1)
    rows, count = product.tiles.rows, product.tiles.count

    def epilogue(tile: Index, operands: tuple[Ref, Ref], out: tuple[Ref, Rows | None], _: Any) -> Finish:
        (stream, gain), (total, normed), first = operands, out, tile * UNIT
        before = strips.load(stream, first, UNIT)
        gains = [] if gain is None else strips.load_vector(gain, first, UNIT)

        def finish(sums: Strips) -> None:
            after = [old.astype(jnp.float32) + update for old, update in zip(before, sums, strict=True)]
            strips.store(after, total, first)
            if normed is not None:
                scaled = [strip * strips.each_row(g, rows) for strip, g in zip(after, gains, strict=True)]
                strips.store(scaled, normed.values, first)
                squares: Ref = normed.squares
                store_directly(squares.at[:, tile], strips.row_sums([strip * strip for strip in after]))

        return finish

    normed: Any = Rows(
        jax.ShapeDtypeStruct(stream.shape, x.values.dtype),  # type: ignore[arg-type]
        jax.ShapeDtypeStruct((rows, count + -count % STRIP), jnp.float32),  # type: ignore[arg-type]
    )
    out_type = jax.ShapeDtypeStruct(stream.shape, stream.dtype), None if gain is None else normed
    return product(x, weights, epilogue, (stream, gain), out_type)


@functools.partial(jax.jit, static_argnames="setting")
def project_heads(
    x: Rows, weights: Weights, heads: Heads, keys: jax.Array, values: jax.Array, setting: Setting
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The queries [batch, 1, heads, head_size], and the caches with the new keys and values, in place.

    The weight's rows are all query heads, then the key heads, then the value heads. A tile is one head.
    """
    batch, (kv_heads, size) = len(heads.counts), keys.shape[2:]
    product = setting.product("matvec_heads", x, weights, size)
    first_value = product.tiles.count - kv_heads
    first_key = first_value - kv_heads

    def epilogue(head: Index, operands: tuple[Heads, Ref, Ref], query: Ref, staged: Ref) -> Finish:
        heads, keys, values = operands
        counts = [heads.counts[row] for row in range(batch)]
        pages = [row if heads.pages is None else heads.pages[row] for row in range(batch)]
        rotation = [strips.load(table) for table in heads.rotation or ()]
        gains = [strips.load_vector(gain, 0, size) for gain in heads.gains or ()]

        def stage(sums: Strips, kind: int) -> None:
            if gains:
                sums = _rms_norm(sums, gains[kind], setting.eps)
            strips.store(_rotate(sums, *rotation) if rotation else sums, staged)

        def staged_rows() -> list[jax.Array]:
            strips.sync_warps()
            return [plgpu.load(staged.at[row], layout=_HEAD, optimized=False) for row in range(batch)]

        def append(cache: Ref, kv_head: Index) -> None:
            for page, count, vector in zip(pages, counts, staged_rows(), strict=True):
                pl.when(count > 0)(
                    functools.partial(store_directly, cache.at[page, count - 1, kv_head], vector)
                )

        def finish(sums: Strips) -> None:
            @pl.when(head < first_key)
            def _() -> None:
                stage(sums, 0)
                for row, vector in enumerate(staged_rows()):
                    store_directly(query.at[row, 0, head], vector)

            @pl.when((head >= first_key) & (head < first_value))
            def _() -> None:
                stage(sums, 1)
                append(keys, head - first_key)

            @pl.when(head >= first_value)
            def _() -> None:
                strips.store(sums, staged)
                append(values, head - first_value)

        return finish

    caches = updatable((keys, values))
    query_type = jax.ShapeDtypeStruct((batch, 1, first_key, size), keys.dtype)
    staged = plgpu.SMEM((product.tiles.rows, size), keys.dtype)
    query = product(x, weights, epilogue, (heads, *caches), query_type, staged)
    return query, *updated(caches)


def _rms_norm(head: Strips, gain: Strips, eps: float) -> Strips:
    mean = strips.row_sums([strip * strip for strip in head]) * (1 / (len(head) * STRIP))
    factor = strips.each_column(lax.rsqrt(mean + eps))
    return [strip * factor * strips.each_row(g, len(strip)) for strip, g in zip(head, gain, strict=True)]


def _rotate(head: Strips, cos: Strips, sin: Strips) -> Strips:
    pairs = list(zip(head[: len(cos)], head[len(cos) :], cos, sin, strict=True))
    return [a * c - b * s for a, b, c, s in pairs] + [b * c + a * s for a, b, c, s in pairs]
