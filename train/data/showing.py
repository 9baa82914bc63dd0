"""What the user is told of the data: a line for each source of chats, and for --show-data, an example."""

import itertools

import numpy as np

from jaxattn.text.tokenizer import Tokenizer
from jaxattn.utils.terminal import quoted

from .batches import IGNORED
from .chats import ChatSequences
from .sampling import Sampling

OPENS, CLOSES = "⟦", "⟧"
_TEXT_TOKENS = 200


def describe_chats(sampling: Sampling) -> list[str]:
    return [
        f"{name}: {source.conversations:,} conversations with {source.targets:,} tokens to train on fill "
        f"{source.tokens / source.count() / source.length:.0%} of {source.count():,} x {source.length}"
        for name, source in sampling.train.items()
        if isinstance(source, ChatSequences)
    ]


def show_data(sampling: Sampling, tokenizer: Tokenizer | None) -> str:
    """The first conversation or text that each source gives the step, read back from that very sequence."""
    shown = [f"The loss covers what stands {OPENS}in brackets{CLOSES}."]
    for name, source in sampling.train.items():
        if source.count():
            sequence = source.at(0)
            trained = np.r_[False, sequence.targets[:-1] != IGNORED]
            count = min(_TEXT_TOKENS, int(np.flatnonzero(trained).max(initial=0)) + 1)
            if isinstance(source, ChatSequences):
                count = int((sequence.documents == 0).sum())
            shown.append(
                f"From {quoted(name)}:\n{_marked(sequence.tokens[:count], trained[:count], tokenizer)}"
            )
    return "\n\n".join(shown)


def _marked(ids: np.ndarray, trained: np.ndarray, tokenizer: Tokenizer | None) -> str:
    text = ""
    before: list[int] = []
    for is_trained, group in itertools.groupby(zip(ids.tolist(), trained, strict=True), key=lambda x: x[1]):
        own = [token for token, _ in group]
        piece = "".join(tokenizer.decode_stream(own, after=before)) if tokenizer else f" {own} "
        text, before = text + (f"{OPENS}{piece}{CLOSES}" if is_trained else piece), own
    return text
