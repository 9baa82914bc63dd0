"""The work of `jaxattn perplexity`: from files to windows of tokens, and from their scores to one figure."""

import contextlib
import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxattn.checkpoints.source import Source
from jaxattn.cli.generation import loaded, open_model
from jaxattn.errors import InputError
from jaxattn.inference import checks
from jaxattn.inference.scoring import score
from jaxattn.text.tokenizer import Tokenizer
from jaxattn.utils.terminal import quoted, say

from .data.documents import start_ids
from .data.formats import OnRead
from .data.kinds import check_field_is_used, hold_chats, hold_tokens
from .data.passes import reading_progress
from .data.paths import DataFiles, files_named
from .data.reader import Reader
from .data.token_files import Ids
from .data.tokenising import encode_documents

if TYPE_CHECKING:
    from .perplexity import Arguments

_LONGEST_DEFAULT = 2048
_TOKENS_A_CALL = 2**18


class Window(NamedTuple):
    ids: Ids
    known: int
    """Its first tokens are only context: the document's first, or those that an earlier window scored."""
    place: str
    starts_document: bool


def report_perplexity(arguments: "Arguments") -> None:
    """Check the data's start before any weight is read."""
    reader = Reader(arguments.text_field or "text")
    files = _text_files(arguments, reader)
    source, tokenizer = open_model(arguments)
    context = source.config.context_length
    size = min(context, _LONGEST_DEFAULT) if arguments.window is None else arguments.window
    checks.whole_number("--window", size, 2, context, ", the model's context length")
    stride = size // 2 if arguments.stride is None else arguments.stride
    checks.whole_number("--stride", stride, 1, size - 1, ", so that the windows overlap")
    windows = functools.partial(_all_windows, files, reader, tokenizer.tokenizer, size, stride)
    if next(windows(lambda size: None), None) is None:
        raise InputError(
            f"{quoted(arguments.data)} has no document of two or more tokens, so nothing to score."
        )

    if arguments.compare:
        before, *_ = _mean_loss(source, dataclasses.replace(arguments, quantize=None), files, windows, size)
    loss, tokens, documents = _mean_loss(source, arguments, files, windows, size)
    say(f"Perplexity {_exp(loss):.4f}, or {loss:.5f} nats a token.")
    if arguments.compare:
        say(f"Without --quantize it is {_exp(before):.4f}: a change of {_exp(loss - before) - 1:+.2%}.")
    say(
        f"Scored {tokens:,} token{'s' * (tokens > 1)} of {documents:,} document{'s' * (documents > 1)}, "
        f"in windows of {size:,} with a stride of {stride:,}."
    )


def _exp(x: float) -> float:
    return math.exp(x) if x < 700 else math.inf


def _mean_loss(
    source: Source,
    arguments: "Arguments",
    files: DataFiles,
    windows: Callable[[OnRead], Iterator[Window]],
    size: int,
) -> tuple[float, int, int]:
    """With the counts of tokens and documents."""
    nats, tokens, documents = 0.0, 0, 0
    with (
        loaded(source, arguments, "a smaller --window") as model,
        reading_progress("Scoring", files) as on_read,
    ):
        for batch in itertools.batched(windows(on_read), max(1, _TOKENS_A_CALL // size)):
            for window in batch:
                checks.token_ids(window.place, window.ids, model.config.vocab_size)
            for window, logprobs in zip(batch, score(model, [x.ids for x in batch]), strict=True):
                nats -= logprobs[window.known - 1 :].sum(dtype=np.float64)
                tokens, documents = (
                    tokens + len(window.ids) - window.known,
                    documents + window.starts_document,
                )
                if not math.isfinite(nats):
                    raise InputError(
                        f"The model's logits for {window.place} are not finite. In float16, use "
                        "--keep-float32 or another --dtype; otherwise its weights may be damaged."
                    )
    return nats / tokens, tokens, documents


def windows_of(chunks: Iterable[Ids], size: int, stride: int, place: str) -> Iterator[Window]:
    """Of one document, whose tokens come in `chunks`. The last window may be shorter."""
    ids, known, is_first = np.zeros(0, np.int32), 1, True
    for chunk in chunks:
        ids = np.concatenate([ids, chunk])
        while len(ids) >= size:
            yield Window(ids[:size], known, place, is_first)
            ids, known, is_first = ids[stride:], size - stride, False
    if len(ids) > known:
        yield Window(ids, known, place, is_first)


def _text_files(arguments: "Arguments", reader: Reader) -> DataFiles:
    with contextlib.redirect_stdout(sys.stderr):  # the readers' remarks are no part of the result
        files = files_named(arguments.data, reader)
        if (tokens := hold_tokens(files, reader)) or hold_chats(files, reader, arguments.text_field):
            raise InputError(
                f"{quoted(arguments.data)} holds {'tokens' if tokens else 'chats'}, and this command reads "
                "text. From Python, jaxattn.score takes any token ids."
            )
    if arguments.text_field is not None:
        check_field_is_used(arguments.text_field, [files], reader)
    return files


def _all_windows(
    files: DataFiles, reader: Reader, tokenizer: Tokenizer, size: int, stride: int, on_read: OnRead
) -> Iterator[Window]:
    start = start_ids(tokenizer)
    for path in files:
        for document in reader.documents(path, on_read):
            if document.chunks != ():  # an empty row
                chunks = encode_documents(tokenizer, [document], start_ids=start)
                yield from windows_of(chunks, size, stride, document.place)
