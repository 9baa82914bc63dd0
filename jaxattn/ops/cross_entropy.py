"""The head's product and the cross-entropy, fused: the forward pass also computes the gradient.

Only a chunk of rows has logits at any time, in the dtype of the product. The vocabulary is padded for the
products only, so no weight holds the padding. On Hopper, `FusedHead` takes each chunk.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal

from jaxattn.ops.dispatch import pass_hardware
from jaxattn.ops.fused_head import FusedHead
from jaxattn.ops.mlp import product_hardware
from pallas_kernels import reductions
from pallas_kernels.common.varying import vary_like, vary_together

# Of logits; their gradient takes as much. With fewer rows, the products no longer fill the card.
# The fused head writes only the gradient, so it takes twice the rows.
CHUNK_BYTES = 2 * 2**30
_MULTIPLE = 8  # of a chunk's rows, which the products want
_FEWEST_ROWS = 128  # of a chunk of gathered rows, which the kernel still takes


class _Setting(NamedTuple):
    implementation: str | None
    sparse: bool
    shard: tuple[str, int] | None
    wants_d_hidden: bool = False
    wants_d_head: bool = False


@jax.named_scope("cross_entropy")
def cross_entropy(
    hidden: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    *,
    factor: jax.Array | float = 1.0,
    sparse: bool = False,
    shard: tuple[str, int] | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`factor` times the cross-entropy of `hidden @ head.T` in nats, summed over the targets from 0 up.

    Args:
        hidden: [..., width]. The products run in its dtype.
        head: [vocab, width]. Its gradient is summed in float32.
        targets: integers [...].
        factor: a constant, such as the loss scale over the count of targets. Pass it here and do not multiply
            afterwards: the logits' gradient is rounded with it, and float16 has little range.
        sparse: many targets may be below 0. The others are gathered, and the products run on those alone.
        shard: inside `shard_map`, the axis over which `head` is split, and the whole vocabulary's size.
        implementation: the model's.
    """
    operands = hidden.reshape(-1, hidden.shape[-1]), head.astype(jnp.float32), jnp.ravel(targets)
    setting = _Setting(implementation, sparse, shard)
    loss = _cross_entropy(setting, *vary_together((*operands, jnp.asarray(factor, jnp.float32))))
    return loss if shard is None else lax.psum(loss, shard[0])


def shard_losses(
    logits: jax.Array, targets: jax.Array, axis: str, vocab: int, own: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """For logits that are split over `axis`: this shard's terms of the losses, and the gradient of their sum.

    Each shard has `own` tokens, by default all of its columns. Only one number a row leaves it.
    """
    column, own = jnp.arange(logits.shape[-1], dtype=jnp.int32), own or logits.shape[-1]
    token = column + own * lax.axis_index(axis)
    is_token = (column < own) & (token < vocab)
    is_target = is_token & (token == targets[..., None])
    # Not -inf: a small vocabulary may leave the last shard only padding.
    logits = jnp.where(is_token, logits.astype(jnp.float32), jnp.finfo(jnp.float32).min)
    lse = jax.nn.logsumexp(lax.all_gather(jax.nn.logsumexp(logits, -1), axis), 0)
    losses = lse / lax.axis_size(axis) - jnp.where(is_target, logits, 0).sum(-1)
    gradient = jnp.exp(logits - lse[..., None]) - is_target.astype(jnp.float32)
    return jnp.where(targets < vocab, losses, jnp.nan), gradient


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _cross_entropy(setting: _Setting, *operands: jax.Array) -> jax.Array:
    return _loss_and_gradients(setting, *operands)[0]


def _forward(setting: _Setting, *operands: CustomVJPPrimal) -> tuple[jax.Array, Any]:
    setting = setting._replace(wants_d_hidden=operands[0].perturbed, wants_d_head=operands[1].perturbed)
    return _loss_and_gradients(setting, *(operand.value for operand in operands))


def scale_gradients(_: Any, gradients: Any, d_loss: jax.Array) -> tuple[Any, ...]:
    """The backward rule of a loss whose forward pass has the gradients. For a constant 1, XLA drops it."""
    return *jax.tree.map(lambda x: (x.astype(jnp.float32) * d_loss).astype(x.dtype), gradients), None, None


_cross_entropy.defvjp(_forward, scale_gradients, symbolic_zeros=True)


def _loss_and_gradients(
    setting: _Setting, hidden: jax.Array, head: jax.Array, targets: jax.Array, factor: jax.Array
) -> tuple[jax.Array, Any]:
    rows, vocab = len(hidden), len(head)
    hardware = (
        None if setting.shard else product_hardware(hidden, head, implementation=setting.implementation)
    )
    fused = None if hardware is None else FusedHead.of(hardware, hidden, head, targets, factor)
    padding = (0, -vocab % reductions.THREADS), (0, 0)
    padded_head = fused.matrix if fused else jnp.pad(head.astype(hidden.dtype), padding)
    chunks = -(-rows * len(padded_head) * hidden.dtype.itemsize // (CHUNK_BYTES * (2 if fused else 1)))
    if setting.sparse:  # each chunk passes over all of the head's gradient
        chunks = max(chunks, min(4 if setting.wants_d_head else 8, rows // _FEWEST_ROWS))

    def of_chunk(hidden: jax.Array, targets: jax.Array) -> tuple[Any, Any]:
        counted = targets >= 0
        if fused:
            losses, d_hidden, d_head = fused(hidden, targets)
        else:
            losses, d_logits = _apart(
                setting, hidden, padded_head, targets, jnp.where(counted, factor, 0), vocab
            )
            d_head = jnp.einsum("rv,rw->vw", d_logits, hidden, preferred_element_type=jnp.float32)
            d_hidden = d_logits @ padded_head
        sums = jnp.where(counted, losses, 0).sum(), d_head if setting.wants_d_head else None
        return sums, d_hidden if setting.wants_d_hidden else None  # XLA drops the products of the others

    def add_chunk(sums: Any, chunk: Any) -> tuple[Any, Any]:
        # Without the barriers XLA joins each product to the loop's slicing, and then does not tune it.
        terms, d_hidden = of_chunk(*lax.optimization_barrier(chunk))
        return jax.tree.map(jnp.add, sums, terms), lax.optimization_barrier(d_hidden)

    if chunks == 1:
        (loss, d_head), d_hidden = of_chunk(hidden, targets)
        # XLA would put the head's gradient off, and keep that of the logits through the backward pass.
        d_head, d_hidden = lax.optimization_barrier((d_head, d_hidden))
    else:
        d_head = jnp.zeros(padded_head.shape, jnp.float32) if setting.wants_d_head else None
        zeros = vary_like((jnp.zeros((), jnp.float32), d_head), hidden)
        loop = _over_counted_rows if setting.sparse else over_all_rows
        (loss, d_head), d_hidden = loop(add_chunk, zeros, hidden, targets, chunks)
    if d_head is not None:
        d_head = d_head[:vocab] * fused.unit if fused and fused.unit is not None else d_head[:vocab]
    return factor * loss, (d_hidden, d_head)


def _apart(
    setting: _Setting, hidden: jax.Array, head: jax.Array, targets: jax.Array, factors: jax.Array, vocab: int
) -> tuple[jax.Array, jax.Array]:
    """Each row's loss and the logits' gradient, from a pass over the logits."""
    logits = jnp.einsum("rw,vw->rv", hidden, head)
    if setting.shard is not None:
        losses, d_logits = shard_losses(logits, targets, *setting.shard, own=vocab)
        return losses, (d_logits * factors[:, None]).astype(logits.dtype)
    lse, d_logits = _lse_and_gradient(logits, targets, factors, vocab, setting.implementation)
    chosen = jnp.take_along_axis(logits, jnp.maximum(targets, 0)[:, None], axis=1)[:, 0]
    # A traced target cannot raise. Outside the vocabulary it gives NaN, never the padding's logit.
    return jnp.where(targets < vocab, lse - chosen.astype(jnp.float32), jnp.nan), d_logits


def over_all_rows(
    add_chunk: Any, sums: Any, hidden: jax.Array, targets: jax.Array, chunks: int, multiple: int = _MULTIPLE
) -> Any:
    """The last `sums` and the gradient of `hidden`. A chunk's rows are a `multiple`."""
    parts = _in_chunks(hidden, chunks, 0, multiple), _in_chunks(targets, chunks, -1, multiple)
    sums, d_hidden = lax.scan(add_chunk, sums, parts)
    return sums, None if d_hidden is None else d_hidden.reshape(-1, hidden.shape[1])[: len(hidden)]


def _over_counted_rows(add_chunk: Any, sums: Any, hidden: jax.Array, targets: jax.Array, chunks: int) -> Any:
    """The loop ends with the last chunk that has a target. Each chunk's gradient takes that chunk's place."""
    counted = targets >= 0
    order = jnp.nonzero(counted, size=len(targets), fill_value=0)[0]
    gathered = jnp.where(jnp.arange(len(targets)) < (count := counted.sum()), targets[order], -1)
    parts, gathered = _in_chunks(hidden[order], chunks, 0), _in_chunks(gathered, chunks, -1)
    has_gradient = jax.eval_shape(add_chunk, sums, (parts[0], gathered[0]))[1] is not None

    def step(index: jax.Array, carry: Any) -> Any:
        sums, d_chunk = add_chunk(carry[0], (carry[1][index], gathered[index]))
        return sums, carry[1].at[index].set(d_chunk) if has_gradient else carry[1]

    sums, parts = lax.fori_loop(0, -(-count // parts.shape[1]), step, (sums, parts))
    d_hidden = parts.reshape(-1, hidden.shape[1])[jnp.cumsum(counted) - 1]
    return sums, jnp.where(counted[:, None], d_hidden, 0) if has_gradient else None


def _in_chunks(x: jax.Array, chunks: int, fill: int, multiple: int = _MULTIPLE) -> jax.Array:
    padding = [(0, -len(x) % (multiple * chunks))] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding, constant_values=fill).reshape(chunks, -1, *x.shape[1:])


def _lse_and_gradient(
    logits: jax.Array, targets: jax.Array, factors: jax.Array, vocab: int, implementation: str | None
) -> tuple[jax.Array, jax.Array]:
    hardware = pass_hardware(logits.shape[1], logits, targets, factors, implementation=implementation)
    if hardware is None:
        return reductions.lse_and_gradient_xla(logits, targets, factors, vocab)
    from pallas_kernels.reductions.cross_entropy import lse_and_gradient  # not every platform has Mosaic GPU

    return lse_and_gradient(logits, targets.astype(jnp.int32), factors, vocab, hardware)
