"""A job's data: its tokenizer, its corpus, and the tokens that end its documents."""

import dataclasses
import datetime
from typing import Any

from jaxattn.checkpoints.source import Source
from jaxattn.errors import InputError
from jaxattn.model import GPTConfig
from jaxattn.text.tokenizer import END_OF_TEXT, Tokenizer
from jaxattn.utils.terminal import quoted, say

from ..config import TrainConfig
from ..finetuning import named_eos
from ..runs.run_folder import History
from .chat_format import ChatFormat, find_template
from .corpus import Corpus, has_tokens_of, load_corpus, named_tokenizer
from .documents import Packing, check_end_id
from .token_files import Description


def choose_tokenizer(config: TrainConfig, source: Source | None, history: History) -> Tokenizer | str | None:
    """The source's tokenizer, else that of --tokenizer. A run of format 1 keeps the one that it stored."""
    stored = history.tokenizer and Tokenizer.from_json(history.tokenizer, "The run's tokenizer")
    if source is not None and (tokenizer := stored or source.tokenizer()):
        return tokenizer
    if config.tokenizer in (None, "characters"):
        return config.tokenizer
    tokenizer = named_tokenizer(config.tokenizer)
    return stored if stored and has_tokens_of(tokenizer, stored) else tokenizer


def own_eos(shape: GPTConfig, source: Source | None, tokenizer: Tokenizer | str | None) -> int | None:
    if shape.eos_ids:
        return shape.eos_ids[0]
    return named_eos(source, tokenizer) if source and isinstance(tokenizer, Tokenizer) else None


def find_end_ids(config: TrainConfig, corpus: Corpus, eos_id: int | None, vocab_size: int) -> list[int]:
    """The ids that end documents in the data. Only token files that were made apart can have several."""
    if config.end_of_document is not None:
        check_end_id(config.end_of_document, vocab_size)
        return [config.end_of_document]
    stated = [description and description.end_id for description in _of_texts(corpus)]
    if None in stated:  # a single text, or another program's tokens, hold their own
        usual = corpus.tokenizer.end_of_text() if corpus.tokenizer else None
        is_usual = eos_id is None or (usual not in (None, eos_id) and corpus.holds(usual))
        stated.append(usual if is_usual else eos_id)
    return list(dict.fromkeys(token for token in stated if isinstance(token, int) and token < vocab_size))


def ends_of_turns(corpus: Corpus) -> list[int]:
    ends = [description.end_id for description in corpus.descriptions if description and description.chats]
    if None in ends:
        say("Warning: no special token ends the assistant's turns, so generation will not stop by itself.")
    return [token for token in ends if token is not None]


def _of_texts(corpus: Corpus) -> list[Description | None]:
    return [description for description in corpus.descriptions if not (description and description.chats)]


def choose_packing(corpus: Corpus, end_ids: list[int], history: History) -> Packing | None:
    if not _of_texts(corpus):  # conversations are packed anyway
        return None
    if len(end_ids) != 1:
        found = (
            f"the data has {' and '.join(map(str, end_ids))}"
            if end_ids
            else f"there is no model with an EOS, nor a tokenizer with one of {', '.join(END_OF_TEXT)}"
        )
        raise InputError(
            f"pack_documents needs the one token that ends a document, and {found}. "
            "Give its id with --end-of-document."
        )
    starts_too = all(x and [*x.start_ids[:1], x.end_id] == end_ids * 2 for x in _of_texts(corpus))
    return Packing(end_ids[0], starts_too, ends_predict=history.format_version == 1)


def read_corpus(
    config: TrainConfig,
    source: Source | None,
    shape: GPTConfig,
    tokenizer: Tokenizer | str | None,
    eos_id: int | None,
    history: History,
) -> Corpus:
    def chat_format(chosen: Tokenizer, end_id: int | None, stored: Any = None) -> ChatFormat:
        template = find_template(
            config, source, shape, chosen, datetime.date.fromisoformat(history.today), stored
        )
        return ChatFormat(chosen, template, shape.eos_ids, end_id)

    data = config.data
    if history.format_version == 1 and len(data) > 1:
        say(f"This run began when only the last --data counted, so it goes on with {quoted(data[-1])} alone.")
        data = data[-1:]
    corpus = load_corpus(
        data,
        tokenizer,
        config.validation_fraction,
        text_field=config.text_field,
        end_of_document=config.end_of_document,
        split_special_tokens=config.split_special_tokens,
        eos_id=eos_id,
        run_format=history.format_version,
        chat_format=chat_format,
    )
    if config.data_weights and len(corpus.sources) != len(config.data):
        raise InputError("Two --data name the same place. Name it once, with the sum of their weights.")
    written_in = [x.findings.get("template") for x in corpus.descriptions if x and x.chats]
    if written_in and corpus.tokenizer is not None:  # a token file knows its template
        own = corpus.chat_format or chat_format(corpus.tokenizer, None, written_in[0])
        if any(sources != (own.template and own.template.sources) for sources in written_in):
            raise InputError(
                "A token file's chats are in another template than this run's. Pass the chats themselves."
            )
        corpus = dataclasses.replace(corpus, chat_format=own)
    elif config.chat_template is not None:
        raise InputError("--chat-template is for chats, and no --data holds any. Leave it out.")
    if config.init_from and tokenizer is None and corpus.tokenizer and corpus.tokenizer.kind == "bytes":
        raise InputError(
            f"{config.init_from} has no tokenizer.json, and a guess would feed it the wrong tokens. "
            "Name the model's tokenizer with --tokenizer: a tokenizer.json, a hub id, or bytes."
        )
    return corpus
