"""`prefill` and `decode_step`, for users who write their own loop."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxattn.errors import InputError
from jaxattn.inference import checks
from jaxattn.inference.cache import KVCache, changes_factors, checked_cache, lengthened
from jaxattn.inference.checks import Ids
from jaxattn.inference.decoding import decode_token
from jaxattn.inference.generation import Prompts
from jaxattn.inference.prefilling import Logits, append_chunk, prefill_rows
from jaxattn.model.gpt import GPT
from jaxattn.model.weights import FlatModel


def prefill(model: GPT, prompts: Prompts, cache: KVCache) -> tuple[Logits, KVCache]:
    """Append a prompt to each row of `cache`, which may already hold earlier turns.

    Args:
        model: The GPT.
        prompts: A list of token ids for each row, of any lengths. Under `jax.jit`, a [batch, length] array
            may be traced, and attention then passes over all of the cache's slots.
        cache: It is updated in place, so use only the returned one afterwards.

    Returns:
        The float32 logits [batch, vocab] after each row's last token, and the cache. Under `jax.jit`, a row
        that does not fit writes nothing, gives NaN, and shows in `cache.overflowed`.

    Raises:
        InputError: an argument is wrong, or a row does not fit.
    """
    checks.check_model(model)
    if checks.is_traced(prompts):
        tokens = _traced_ids("prompts", prompts, "[batch, length]", 2)
        counts = np.full(len(tokens), tokens.shape[1], np.int32)
        cache = checked_cache(model, cache, len(tokens))
    else:
        rows = checks.prompt_rows(prompts, model.config.vocab_size)
        counts = np.array([len(row) for row in rows], np.int32)
        cache = checked_cache(model, cache, len(rows))
        if not checks.is_traced(cache.lengths):
            held = np.asarray(cache.lengths)
            _check_room(model, cache, held, counts)
            return prefill_rows(FlatModel.of(model), rows, cache, held)
        tokens = jnp.asarray(np.stack([np.pad(row, (0, int(counts.max()) - len(row))) for row in rows]))
    _check_room(model, cache, np.zeros_like(counts), counts)
    return append_chunk(model, tokens, jnp.asarray(counts), cache, cache.keys[0].shape[1])


def decode_step(
    model: GPT, tokens: ArrayLike, cache: KVCache, *, active: ArrayLike | None = None
) -> tuple[Logits, KVCache]:
    """Append one token to each row of `cache`. It works under `jax.jit` and in `lax.while_loop`.

    Args:
        model: The GPT.
        tokens: [batch] token ids.
        cache: It is updated in place, so use only the returned one afterwards.
        active: [batch] booleans. A row that is not active stays as it is, and its logits are 0.

    Returns:
        The float32 logits [batch, vocab] of the next token, and the cache. Under `jax.jit`, a full row
        writes nothing, gives NaN, and shows in `cache.overflowed`.

    Raises:
        InputError: an argument is wrong, or a row is full.
    """
    checks.check_model(model)
    flat = FlatModel.of(model)  # while the device is still busy with the step before
    ids: Array | Ids
    if checks.is_traced(tokens):
        ids = _traced_ids("tokens", tokens, "[batch]", 1)
    else:
        ids = checks.token_ids("tokens", tokens, model.config.vocab_size)
    cache = checked_cache(model, cache, len(ids))
    moving: Any = np.ones(len(ids), bool) if active is None else active
    moving = jnp.asarray(moving) if checks.is_traced(moving) else np.asarray(moving)
    if moving.shape != ids.shape or moving.dtype != bool:
        raise InputError(f"active is {moving.dtype}{list(moving.shape)}; pass {len(ids)} booleans.")
    if not checks.is_traced((cache.lengths, moving)):
        _check_room(model, cache, np.asarray(cache.lengths), moving.astype(np.int32))
    return _step(flat, ids, cache, moving)


@functools.partial(jax.jit, donate_argnums=2)
def _step(model: FlatModel, tokens: Array, cache: KVCache, active: Array) -> tuple[Logits, KVCache]:
    after, fits = lengthened(gpt := model.whole(), cache, active.astype(jnp.int32))
    logits, cache = decode_token(gpt, tokens, cache, active & fits)
    known = (tokens >= 0) & (tokens < logits.shape[1])
    logits = jnp.where(active[:, None], jnp.where((fits & known)[:, None], logits, jnp.nan), 0)
    return logits, dataclasses.replace(cache, **after)


def _traced_ids(name: str, ids: Any, meaning: str, ndim: int) -> Array:
    wrong = InputError(f"Under jax.jit, {name} must be integers of shape {meaning}, and not empty.")
    try:
        array = jnp.asarray(ids)
    except (TypeError, ValueError) as error:
        raise wrong from error
    if array.ndim != ndim or not array.size or not jnp.issubdtype(array.dtype, jnp.integer):
        raise wrong
    return array.astype(jnp.int32)


def _check_room(model: GPT, cache: KVCache, held: Ids, counts: Ids) -> None:
    for row in np.flatnonzero(held < 0)[:1]:
        raise InputError(f"The cache's length in row {row} is {held[row]}; it must be at least 0.")
    for row in np.flatnonzero((counts > 0) & (held > cache.size - counts))[:1]:
        limit, cure = "the cache's size", "Make a larger cache."
        if cache.size == model.config.context_length:
            limit, cure = "the model's context_length", "Start again from a shorter text."
        raise InputError(
            f"Row {row} has {held[row]} tokens and gets {counts[row]} more, and {limit} is {cache.size}. "
            + cure
        )
    if (switch := model.config.rope_switch) and not checks.is_traced(cache.is_long):
        ends = held + counts
        for row in np.flatnonzero(changes_factors(switch, held, np.asarray(cache.is_long), ends))[:1]:
            raise InputError(
                f"Row {row} would have {ends[row]} tokens, and its cache is from the other side of {switch}, "
                "where LongRoPE changes every key. Set its length to 0 and prefill all of its tokens, or use "
                "generate."
            )
