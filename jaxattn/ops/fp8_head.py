"""`cross_entropy` with the head's three products in fp8. The logits' gradient is written only in e5m2.

That gradient is cast without the loss's factor. Most targets' entries are near -1, which is exact, while the
factor would be rounded the same way in all of them. Its products sum exactly, or a target's entry would
swallow the many small ones.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn.ops.cross_entropy import CHUNK_BYTES, over_all_rows, scale_gradients
from jaxattn.ops.dispatch import as_rows
from jaxattn.ops.fp8 import cast, dot
from pallas_kernels.common.varying import vary_like, vary_together
from pallas_kernels.reductions.fp8 import E4M3, E5M2, TILE, Cast, Source

_LOWEST = np.float32(-1e38)  # the logit of padding. It is finite, as a shard may hold nothing else.


class Options(NamedTuple):
    """As in `cross_entropy`."""

    shard: tuple[str, int] | None = None
    implementation: str | None = None


@jax.named_scope("cross_entropy")
def fp8_cross_entropy(
    hidden: jax.Array, head: jax.Array, targets: jax.Array, factor: jax.Array | float, options: Options
) -> jax.Array:
    operands = as_rows(hidden), head.astype(jnp.float32), jnp.ravel(targets).astype(jnp.int32)
    loss = _loss(options, *vary_together((*operands, jnp.asarray(factor, jnp.float32))))
    return loss if options.shard is None else lax.psum(loss, options.shard[0])


def _forward(options: Options, *operands: jax.Array) -> tuple[jax.Array, Any]:
    (hidden, head, targets, factor), (shard, implementation) = operands, options
    rows, own = len(hidden), len(head)
    first, vocab = (0, own) if shard is None else (own * lax.axis_index(shard[0]), shard[1])
    padded = jnp.pad(head, ((0, -own % TILE[1]), (0, 0)))
    matrix, _ = cast(Source(padded), Cast(E4M3), implementation)
    tokens = jnp.minimum(own, vocab - first)
    mask = jnp.where(jnp.arange(len(padded), dtype=jnp.int32) < tokens, 0, _LOWEST)
    chunks = -(-rows * len(padded) * 2 // CHUNK_BYTES)

    def add_chunk(sums: Any, chunk: Any) -> tuple[Any, jax.Array]:
        hidden, targets = lax.optimization_barrier(chunk)
        x, _ = cast(Source(hidden), Cast(E4M3), implementation)
        logits, places = dot(x, matrix), targets - first
        lse, is_own = _lse(logits.astype(jnp.float32) + mask), (places >= 0) & (places < tokens)
        if shard is not None:
            lse = jax.nn.logsumexp(lax.all_gather(lse, shard[0]), 0)
        chosen = jnp.take_along_axis(logits, places[:, None], axis=1, mode="clip")[:, 0].astype(jnp.float32)
        losses = lse / (1 if shard is None else lax.axis_size(shard[0])) - jnp.where(is_own, chosen, 0)
        # A traced target cannot raise. Outside the vocabulary it gives NaN.
        loss = jnp.where(targets < vocab, losses, jnp.nan).sum(where=targets >= 0)
        lse, places = jnp.where(targets >= 0, lse, jnp.inf), jnp.where(is_own, places, -1)
        d_logits, _ = cast(Source(logits, mask, lse=lse, targets=places), Cast(E5M2), implementation)
        terms = loss, dot(d_logits.T, x.T._replace(scale=x.scale * factor), exact=True, dtype=jnp.float32)
        d_hidden = lax.optimization_barrier(dot(d_logits, matrix.T, exact=True)).astype(jnp.float32) * factor
        return jax.tree.map(jnp.add, sums, terms), d_hidden.astype(hidden.dtype)

    zeros = vary_like((jnp.zeros((), jnp.float32), jnp.zeros(padded.shape, jnp.float32)), hidden)
    (loss, d_head), d_hidden = over_all_rows(add_chunk, zeros, hidden, targets, chunks, TILE[1])
    return factor * loss, (d_hidden, d_head[:own])


_loss = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0,))
_loss.defvjp(_forward, scale_gradients)


def _lse(logits: jax.Array) -> jax.Array:
    """In one pass: an online softmax down each of a tile's columns, for which threads exchange little."""

    def merge(a: Any, b: Any) -> tuple[jax.Array, jax.Array]:
        decay = jnp.exp(-jnp.abs(a[0] - b[0]))
        return jnp.maximum(a[0], b[0]), jnp.where(a[0] > b[0], a[1] + decay * b[1], b[1] + decay * a[1])

    tiles = logits.reshape(len(logits), -1, TILE[1])
    running = lax.reduce((tiles, jnp.ones_like(tiles)), (_LOWEST, np.float32(0)), merge, (1,))
    largest, total = lax.optimization_barrier(running)
    return jax.nn.logsumexp(largest + jnp.log(total), 1)
