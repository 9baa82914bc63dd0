"""`score`: the log-probability of each token of given sequences."""

import collections
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray

from jaxattn.errors import InputError
from jaxattn.hardware import current_hardware
from jaxattn.inference import checks
from jaxattn.inference.cache import power_of_two
from jaxattn.inference.generation import Prompts
from jaxattn.inference.sampling import logit_of
from jaxattn.model.gpt import GPT
from jaxattn.model.weights import FlatModel

_SHORTEST = 64
_LOGIT_ROWS = 512  # at a time
_CPU_BATCH, _BATCH = 512, 8192  # tokens; a CPU gains nothing from more, and pays for the padding


def score(model: GPT, sequences: Prompts) -> list[NDArray[np.float32]]:
    """Return, for each sequence, every token's log-probability given those before it: float32 [length - 1].

    Only 512 tokens have logits at any time. Lengths are padded to a power of two, and each compiles once.

    Args:
        model: The GPT.
        sequences: Lists of token ids, of any lengths from 1 to the model's `context_length`.

    Raises:
        InputError: an argument is wrong. Nothing has run then.
    """
    checks.check_model(model)
    if checks.is_traced(model):
        raise InputError("model is traced. score compiles itself, so call it outside jax.jit and jax.grad.")
    rows, flat = _checked(model, sequences), FlatModel.of(model)
    budget = _CPU_BATCH if current_hardware(*flat.weights[:1]).platform == "cpu" else _BATCH
    by_length, switch = collections.defaultdict(list), model.config.rope_switch
    for index, row in enumerate(rows):
        if len(row) > 1:
            read = len(row) if switch else len(row) - 1  # LongRoPE counts the last token too
            bucket = max(_SHORTEST, power_of_two(read))
            by_length[min(bucket, model.config.context_length)].append(index)

    sent = []
    for length, indices in by_length.items():
        size = max(1, budget // length)
        for batch in itertools.batched(indices, size):
            tokens, lasts = np.zeros((size, length + 1), np.int32), np.zeros((size, 1), np.int32)
            lasts[: len(batch), 0] = [len(rows[index]) - 1 for index in batch]
            for padded, index in zip(tokens, batch, strict=False):
                padded[:] = np.resize(rows[index], length + 1)  # its own tokens: another's NaN would spread
            sent.append((batch, _logprobs(flat, tokens, lasts if switch else None)))
    scores = [np.zeros(0, np.float32) for _ in rows]
    for batch, logprobs in sent:
        for index, values in zip(batch, np.asarray(logprobs), strict=False):
            scores[index] = values[: len(rows[index]) - 1].copy()
    return scores


@jax.jit
def _logprobs(
    model: FlatModel, tokens: Int[Array, "batch length+1"], lasts: Int[Array, "batch 1"] | None = None
) -> Float[Array, "batch length"]:
    gpt, targets = model.whole(), tokens[:, 1:]
    rows = min(_LOGIT_ROWS, targets.size)

    def in_chunks(x: Array) -> Array:
        x = x.reshape(targets.size, -1)
        return jnp.pad(x, ((0, -len(x) % rows), (0, 0))).reshape(-1, rows, x.shape[1])

    def of_chunk(chunk: tuple[Array, Array]) -> Array:
        logits = gpt.logits(chunk[0])
        return logit_of(chunk[1][:, 0], logits) - jax.nn.logsumexp(logits, axis=1)

    positions = None if lasts is None else jnp.minimum(jnp.arange(targets.shape[1], dtype=jnp.int32), lasts)
    hidden = gpt.hidden_states(tokens[:, :-1], positions=positions)
    logprobs = lax.map(of_chunk, (in_chunks(hidden), in_chunks(targets)))
    return logprobs.ravel()[: targets.size].reshape(targets.shape)


def _checked(model: GPT, sequences: Any) -> list[checks.Ids]:
    if isinstance(sequences, jax.Array) and not checks.is_traced(sequences):
        sequences = np.asarray(sequences)  # iterating on the device would compile
    is_scalar = not isinstance(sequences, Iterable) or getattr(sequences, "ndim", 1) == 0
    if is_scalar or isinstance(sequences, str | Mapping):
        raise InputError(f"sequences is a {type(sequences).__name__}; pass a list of token lists.")
    config = model.config
    rows = [checks.token_ids(f"sequences[{i}]", x, config.vocab_size) for i, x in enumerate(sequences)]
    for index, row in enumerate(rows):
        if not 1 <= len(row) <= config.context_length:
            raise InputError(
                f"sequences[{index}] has {len(row)} tokens; pass from 1 to the model's context_length, "
                f"{config.context_length}. Score a longer text in windows, as `jaxattn perplexity` does."
            )
    return rows
