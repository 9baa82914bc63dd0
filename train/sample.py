"""A sample of the model's text. Each token reruns a window of fixed shape, so it compiles once."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.errors import InputError
from jaxattn.model import GPT
from jaxattn.model.weights import with_weights
from jaxattn.text.tokenizer import Tokenizer

from .config import TrainConfig, compiler_options
from .data.chats import Conversations
from .data.corpus import Corpus
from .data.documents import start_ids
from .optimizer import Weights

_OPENING_TOKENS = 16


def prompt_tokens(prompt: str, corpus: Corpus, eos_ids: tuple[int, ...]) -> list[int]:
    """Those that `generate` would make of `prompt`; without one, a question or a document's opening."""
    if (tokenizer := corpus.tokenizer) is None:
        return []
    try:
        if prompt and corpus.chat_format and (chat := corpus.chat_format.chat):
            return chat.encode([{"role": "user", "content": prompt}], add_generation_prompt=True).tolist()
        if prompt and len(ids := tokenizer.encode(prompt, special_tokens=True)):
            return ids.tolist()
    except InputError as error:
        raise InputError(f"In the prompt: {error}") from error
    if chats := next((x for x in (*corpus.validation, *corpus.train) if isinstance(x, Conversations)), None):
        tokens, trained = chats.conversation(0)
        return tokens[: trained.argmax()].tolist()
    first, *rest = corpus.train[0][:_OPENING_TOKENS].tolist()
    return [first, *itertools.takewhile(lambda token: token not in eos_ids, rest)]


def sample_text(
    config: TrainConfig, model: GPT, weights: Weights, tokenizer: Tokenizer, prompt: list[int], length: int
) -> str:
    """Continue `prompt` up to an EOS, seeing at most the `length` tokens that the model was trained on."""

    @functools.partial(jax.jit, compiler_options=compiler_options(config))
    def next_token(weights: Weights, window: jax.Array, last: jax.Array, index: jax.Array) -> jax.Array:
        trained = with_weights(model, weights)
        positions = jnp.minimum(jnp.arange(window.shape[1]), last)[None]  # LongRoPE must not count padding
        hidden = trained.hidden_states(window, positions=positions)
        # The model's vocabulary may be padded with ids that spell nothing.
        logits = trained.logits(hidden[0, last])[: tokenizer.vocab_size]
        if config.temperature == 0:
            return jnp.argmax(logits)
        key = jax.random.fold_in(jax.random.key(config.seed), index)
        return jax.random.categorical(key, (logits - logits.max()) / config.temperature)

    tokens = list(prompt)
    width = min(length, len(prompt) + config.sample_tokens)
    for index in range(config.sample_tokens):
        recent = tokens[-width:]
        window = np.zeros((1, width), np.int32)  # attention is causal, so the padding is never seen
        window[0, : len(recent)] = recent
        if (token := int(next_token(weights, window, len(recent) - 1, index))) in model.config.eos_ids:
            break
        tokens.append(token)
    start = list(start_ids(tokenizer))
    return tokenizer.decode(tokens[len(start) :] if tokens[: len(start)] == start else tokens)
