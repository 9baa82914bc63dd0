"""`generate` and `stream`: from prompts to new tokens."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Int

from jaxattn.errors import InputError
from jaxattn.inference import checks, loop
from jaxattn.inference.cache import KVCache, default_size, spare_bytes
from jaxattn.inference.checks import Ids
from jaxattn.inference.prefilling import prefill_rows
from jaxattn.inference.recomputing import crossings, recompute_row
from jaxattn.inference.sampling import sampling_settings
from jaxattn.model.config import GPTConfig
from jaxattn.model.gpt import GPT
from jaxattn.model.weights import FlatModel

type Prompts = Iterable[Iterable[int]] | ArrayLike


class Generation(NamedTuple):
    """What `generate` returns, as int32 NumPy arrays."""

    tokens: Int[np.ndarray, "batch max_new_tokens"]
    """The new tokens, and `pad_id` after them."""
    lengths: Int[np.ndarray, "batch"]
    """How many new tokens each row has, its EOS included."""


def generate(
    model: GPT,
    prompts: Prompts,
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float = 1.0,
    eos_id: int | Iterable[int] | None = None,
    min_new_tokens: int = 0,
    vocab_size: int | None = None,
    pad_id: int = 0,
    cache_size: int | None = None,
    seed: int = 0,
) -> Generation:
    """Continue each prompt. Other settings, and other prompts of similar length, compile nothing new.

    Args:
        model: The GPT.
        prompts: A list of token ids for each row, of any lengths.
        max_new_tokens: With the longest prompt, it must fit the model's context_length and the cache.
        temperature: 0 takes the likeliest token. Above 0, the logits are divided by it and sampled.
        top_k: Sample only among this many of the likeliest tokens.
        top_p: Then only among the fewest likeliest ones whose probability reaches this share.
        min_p: And only among those that are at least this share as likely as the likeliest.
        repetition_penalty: Above 1, it lowers the logits of the tokens that a row holds, prompt included.
        eos_id: One or several ids that end a row, such as `model.config.eos_ids`. None never stops early.
        min_new_tokens: No EOS is chosen until a row has this many new tokens.
        vocab_size: The tokenizer's. Ids from there on only pad the model's, and none but an EOS is chosen.
        pad_id: Fills a row after its end.
        cache_size: Tokens a row in the KV cache. It costs memory, not time.
        seed: With a row's prompt, it decides the row's draws; copies of a prompt in one batch differ.

    Returns:
        `.tokens` [batch, max_new_tokens], padded after the `.lengths` [batch] new tokens, EOS included.

    Raises:
        InputError: an argument is wrong, or the model gave logits that are not finite.
    """
    request = _checked_request(**locals())
    tokens = np.full((len(request.prompts), request.count), loop.STOPPED, np.int32)
    done = 0
    for steps in request.run(model):
        tokens[:, done : done + len(steps)] = steps.T
        done += len(steps)
    return Generation(request.padded(tokens), (tokens >= 0).sum(1, dtype=np.int32))


def stream(
    model: GPT,
    prompts: Prompts,
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float = 1.0,
    eos_id: int | Iterable[int] | None = None,
    min_new_tokens: int = 0,
    vocab_size: int | None = None,
    pad_id: int = 0,
    cache_size: int | None = None,
    seed: int = 0,
) -> Iterator[Int[np.ndarray, "batch"]]:
    """Yield the columns of `generate(...).tokens` as they are made, until every row has ended.

    The arguments are those of `generate`, and are checked at once. Leave the loop to stop early.
    """
    request = _checked_request(**locals())
    return (request.padded(column) for column in request.columns(model))


@dataclasses.dataclass(frozen=True)
class Request:
    """The checked arguments. They need only the config, so the command checks them before it loads."""

    prompts: list[Ids]
    count: int
    rules: loop.Rules
    pad_id: int
    cache_size: int | None

    @classmethod
    def of(
        cls,
        config: GPTConfig,
        prompts: Any,
        max_new_tokens: Any,
        *,
        eos_id: Any = None,
        min_new_tokens: Any = 0,
        vocab_size: Any = None,
        pad_id: Any = 0,
        cache_size: Any = None,
        **sampling: Any,
    ) -> "Request":
        rows = checks.prompt_rows(prompts, config.vocab_size)
        count = checks.whole_number("max_new_tokens", max_new_tokens, 0)
        longest = max(map(len, rows))
        check_room(longest, count, config.context_length, "the model's context_length", "")
        if cache_size is not None:
            cache_size = checks.whole_number("cache_size", cache_size, 1)
            check_room(longest, count, cache_size, "cache_size", ", or raise cache_size")
        is_eos = np.zeros(config.vocab_size, bool)
        is_eos[checks.eos_ids(eos_id, config.vocab_size)] = True
        is_padding = np.zeros(config.vocab_size, bool)
        if vocab_size is not None:
            is_padding[checks.whole_number("vocab_size", vocab_size, 1) :] = True
        least = np.int32(min(checks.whole_number("min_new_tokens", min_new_tokens, 0), count))
        seen = np.zeros((len(rows), config.vocab_size), bool)
        for row, prompt in zip(seen, rows, strict=True):
            row[prompt] = True
        rules = loop.Rules(sampling_settings(rows, **sampling), is_eos, is_padding & ~is_eos, least, seen)
        pad_id = checks.whole_number("pad_id", pad_id, -checks.INT32_MAX - 1, checks.INT32_MAX)
        return cls(rows, count, rules, pad_id, cache_size)

    def padded(self, tokens: Ids) -> Ids:
        return np.where(tokens < 0, np.int32(self.pad_id), tokens)

    def columns(self, model: GPT) -> Iterator[Ids]:
        """Yield each step's tokens soon after they are made, until every row has ended."""
        for steps in self.run(model, is_streamed=True):
            yield from steps[(steps >= 0).any(1)]

    def run(self, model: GPT, is_streamed: bool = False) -> Iterator[Ids]:
        """Yield the new tokens as [steps, batch] arrays, with STOPPED after a row's end."""
        if not self.count:
            return
        flat, batch = FlatModel.of(model), len(self.prompts)
        checks.refuse_traced("model", flat)
        needed = max(map(len, self.prompts)) + self.count
        size = self.cache_size or default_size(model, batch, needed, spare_bytes(flat.weights))
        cache = KVCache.empty(model, batch=batch, size=size)
        checks.refuse_traced("The cache", cache)
        logits, cache = prefill_rows(flat, self.prompts, cache, np.zeros(batch, np.int32))
        done, crossing = 0, crossings(model.config.rope_switch, self.prompts, self.count)
        made = np.zeros((max(crossing, default=0), batch), np.int32)

        def renew(number: int, cache: KVCache) -> KVCache:
            for row in crossing[number]:
                if (newest := made[number - 1, row]) >= 0 and not self.rules.is_eos[newest]:
                    cache = recompute_row(flat, cache, row, np.r_[self.prompts[row], made[:number, row]])
            return cache

        for steps in loop.rounds(flat, logits, cache, self.rules, self.count, is_streamed, crossing, renew):
            for step, row in np.argwhere(steps == loop.NOT_FINITE)[:1]:
                yield steps[:step]
                raise _not_finite(model, row, done + step)
            if done < len(made):
                made[done : done + len(steps)] = steps
            yield steps
            done += len(steps)
            if ((steps[-1] < 0) | self.rules.is_eos[steps[-1]]).all():
                return


def _checked_request(model: GPT, **arguments: Any) -> Request:
    checks.check_model(model)
    return Request.of(model.config, **arguments)


def check_room(prompt: int, count: int, limit: int, holder: str, other_cure: str) -> None:
    if prompt + count > limit:
        fewer = f"Ask for at most {limit - prompt} new tokens, or shorten" if prompt < limit else "Shorten"
        raise InputError(
            f"A prompt of {prompt} tokens and {count} new ones make {prompt + count}, and {holder} is "
            f"{limit}. {fewer} the prompt{other_cure}."
        )


def _not_finite(model: GPT, row: int, index: int) -> InputError:
    cure = "Its weights may hold NaN or infinity, as after a training run that diverged; load other ones."
    if model.dtype == jnp.float16:
        cure = (
            "A value has probably passed float16's limit of 65504. Load the model in bfloat16 or float32, "
            "or with keep_float32 (--keep-float32 in a command)."
        )
    return InputError(f"The model's logits for new token {index + 1} of row {row} are not finite. {cure}")
