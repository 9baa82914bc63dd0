"""From `--data` to training and validation tokens."""

import contextlib
import dataclasses
import hashlib
import itertools
import os
import resource
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxattn.checkpoints.store.runs import FORMAT_VERSION
from jaxattn.checkpoints.tokenizer_files import read_tokenizer
from jaxattn.errors import InputError
from jaxattn.text.tokenizer import Tokenizer
from jaxattn.utils.terminal import quoted

from .chat_format import ChatFormat
from .chat_source import ChatSource
from .chats import Conversations
from .kinds import check_field_is_used, hold_chats, hold_tokens
from .paths import DataFiles, find_files
from .reader import Reader, python_manual
from .text_source import TextSource
from .token_files import (
    NANOGPT_TABLE,
    Description,
    Ids,
    OpenFile,
    StoredTokens,
    Tokens,
    nanogpt_characters,
    read_tokens,
)

PYTHON_MANUAL = "pydoc"

_HASHED_BLOCKS, _BLOCK_TOKENS = 256, 2**14
_SCANNED_TOKENS = 2**20  # at a time


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Each split is a list of shards. No sequence runs from one shard into the next."""

    train: list[Tokens]
    validation: list[Tokens]
    tokenizer: Tokenizer | None
    """None for token files that came without one."""
    descriptions: tuple[Description | None, ...] = ()
    """The header of each token file, which spares a scan of its tokens. None for other programs' files."""
    cached_at: tuple[Path, ...] = ()
    """Where the texts' tokens are kept."""
    checksum: int | None = None
    """What `scan` gave, if it read the tokens."""
    sources: dict[str, "Corpus"] = dataclasses.field(default_factory=dict)
    """The part of each `--data`."""
    longest: tuple[tuple[int, str], ...] = ()
    """In a source of chats, the tokens and the place of its longest conversations."""
    chat_format: ChatFormat | None = None
    """In which conversations were written, if any were."""

    @property
    def has_chats(self) -> bool:
        return any(description and description.chats for description in self.descriptions)

    def scan(self, part: int = 0, parts: int = 1) -> tuple[int, int | None]:
        """Return the largest id, and a checksum of every token unless the descriptions have one.

        Processes can share the reading. The corpus has the largest id, and the sum of the checksums, of all
        `parts`.
        """
        if described := self._described():
            return max(description.largest_id for description in described), None
        largest = checksum = 0
        for number, block in self._blocks(part, parts):
            largest = max(largest, most := int(block.max()))
            narrow = block.astype(np.min_scalar_type(most).newbyteorder("<"), copy=False)
            checksum += int(hashlib.sha256(f"{number} {zlib.crc32(narrow.data)}".encode()).hexdigest(), 16)
        return largest, checksum

    def holds(self, token: int) -> bool:
        return any((block == token).any() for _, block in self._blocks(0, 1))

    def summary(self) -> dict[str, int | str]:
        """What a resume compares. It depends on the tokens alone, so the files may move."""
        return {
            "training_tokens": sum(map(len, self.train)),
            "validation_tokens": sum(map(len, self.validation)),
            "fingerprint": self._digest()[:16],
            **({} if self.checksum is None else {"checksum": f"{self.checksum % 2**64:016x}"}),
        }

    def _described(self) -> list[Description]:
        return list(filter(None, self.descriptions)) if all(self.descriptions) else []

    def _blocks(self, part: int, parts: int) -> Iterator[tuple[int, Ids]]:
        shards = (*self.train, *self.validation)
        places = [(shard, start) for shard in shards for start in range(0, len(shard), _SCANNED_TOKENS)]
        for number in range(len(places) * part // parts, len(places) * (part + 1) // parts):
            shard, start = places[number]
            yield number, shard[start : start + _SCANNED_TOKENS]

    def _digest(self) -> str:
        if digests := [description.sha256 for description in self._described()]:
            return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
        digest = hashlib.sha256("".join(x.sha256 for x in self.descriptions if x and x.chats).encode())
        for shard in (*self.train, *self.validation):
            # Evenly spread blocks, so that each process can afford to compare its own copy with the others.
            for start in range(0, len(shard), max(_BLOCK_TOKENS, len(shard) // _HASHED_BLOCKS)):
                digest.update(shard[start : start + _BLOCK_TOKENS].astype("<u4").tobytes())
        return digest.hexdigest()


def load_corpus(
    data: str | Sequence[str],
    tokenizer: Tokenizer | str | None,
    validation_fraction: float,
    *,
    text_field: str | None = None,
    end_of_document: int | None = None,
    split_special_tokens: bool = False,
    eos_id: int | None = None,
    run_format: int = FORMAT_VERSION,
    chat_format: Callable[[Tokenizer, int | None], ChatFormat] | None = None,
) -> Corpus:
    """The arguments are the config keys of their names; `tokenizer` may also be one.

    `eos_id` is the model's own, and `run_format` that of the run which the tokens are for. If there are
    chats, `chat_format` is called with the tokenizer and the id that ends a document.
    """
    if not (names := [data] if isinstance(data, str) else list(data)):
        raise InputError("There is nothing to train on. Name a text, or token files, with --data PATH.")
    reader = Reader("text" if text_field is None else text_field, run_format)
    manual = python_manual() if PYTHON_MANUAL in names else ""
    sources = find_files([x for x in names if x != PYTHON_MANUAL], reader, has_other_data=bool(manual))
    tokens = [files for files in sources if hold_tokens(files, reader)]
    chats = [files for files in sources if files not in tokens and hold_chats(files, reader, text_field)]
    several = len(sources) + bool(manual) > 1
    texts = {
        files: TextSource(
            files=files,
            reader=reader,
            tokenizer=None,
            split_special_tokens=split_special_tokens,
            among_others=several,
        )
        for files in sources
        if files not in tokens and files not in chats
    }
    if texts and text_field is not None:
        check_field_is_used(text_field, [*texts, *chats], reader)

    parts = {files: _from_token_files(files) for files in tokens}
    if tokens:
        chosen = _tokenizer_of(parts, tokenizer)
        if chosen is None and (texts or chats or manual):
            raise InputError(
                f"{quoted(tokens[0].name)} holds tokens without their tokenizer, and the text beside it "
                "needs the same one. Name it with --tokenizer."
            )
    elif tokenizer != "characters":
        chosen = named_tokenizer(tokenizer or "bytes")
    elif chats:
        raise InputError(
            f"{quoted(chats[0].name)} holds chats, which need another --tokenizer, such as bytes."
        )
    elif not several and not manual:
        chosen = None  # its characters are found as it is tokenised, and cached with its tokens
    else:
        chosen = Tokenizer.for_characters(itertools.chain(manual, *(x.characters() for x in texts.values())))
    if end_of_document is None and chosen is not None:
        usual = 0 if chosen.kind == "bytes" and run_format > 1 else chosen.end_of_text()  # text has no NUL
        end_of_document = eos_id if eos_id is not None and eos_id < chosen.vocab_size else usual
    for files, text in texts.items():
        parts[files] = _from_text(dataclasses.replace(text, tokenizer=chosen, end_id=end_of_document))
        chosen = parts[files].tokenizer
    written = None
    if chats and chosen is not None:
        written = (
            chat_format(chosen, end_of_document)
            if chat_format
            else ChatFormat(chosen, None, (), end_of_document)
        )
        parts |= {x: _from_chats(ChatSource(files=x, reader=reader, format=written)) for x in chats}

    named = {files.name: parts[files] for files in sources}
    if manual and chosen is not None:
        ids = chosen.encode(manual, special_tokens=run_format > 1)
        named[PYTHON_MANUAL] = Corpus([ids], [], chosen, (None,))
    if all(any(map(len, part.train)) for part in named.values()):  # else a whole source is the validation
        named = {
            name: x if x.validation else _hold_out_end(x, validation_fraction) for name, x in named.items()
        }
    named = {name: dataclasses.replace(x, train=list(filter(len, x.train))) for name, x in named.items()}
    return Corpus(
        [shard for part in named.values() for shard in part.train],
        [shard for part in named.values() for shard in part.validation],
        chosen,
        tuple(description for part in named.values() for description in part.descriptions),
        tuple(path for part in named.values() for path in part.cached_at),
        sources=named,
        chat_format=written,
    )


def _from_text(text: TextSource) -> Corpus:
    (train, validation, description), path = text.tokens()
    assert description is not None
    tokenizer = text.tokenizer or Tokenizer.from_json(description.tokenizer, quoted(path))
    return Corpus(
        [train], [validation] if validation else [], tokenizer, (description,), (path,) if path else ()
    )


def _from_chats(chats: ChatSource) -> Corpus:
    (*splits, description), path = chats.tokens()
    assert description is not None
    train, validation = (_shards(split, description) for split in splits)
    longest = tuple(
        (size, f"{quoted(chats.files.path_of(number))} at {where}")
        for size, number, where in reversed(description.findings["longest"])
    )
    return Corpus(
        train, validation, chats.format.tokenizer, (description,), (path,) if path else (), longest=longest
    )


def _shards(stored: Any, description: Description | None) -> list[Tokens]:
    if not stored:
        return []
    return [Conversations.scan(stored) if description and description.chats else stored]


def _token_paths(files: DataFiles) -> list[str]:
    return [*files.split(held_out=False), *files.split(held_out=True)]


def _from_token_files(files: DataFiles) -> Corpus:
    paths = _token_paths(files)
    _allow_open_files(len(paths))
    train: list[Tokens] = []
    validation: list[Tokens] = []
    descriptions = []
    for path in paths:
        found = read_tokens(OpenFile(path))
        (validation if files.is_held_out(path) else train).extend(_shards(found.train, found.description))
        validation += _shards(found.validation, found.description)
        descriptions.append(found.description)
    if len({bool(description and description.chats) for description in descriptions}) > 1:
        raise InputError(f"{quoted(files.name)} names tokens of both chats and text. Give each a --data.")
    return Corpus(train, validation, None, tuple(descriptions))


def _allow_open_files(count: int) -> None:
    """Each shard stays open, and llm.c's largest data set has more than the usual limit of 1,024."""
    limit, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit != resource.RLIM_INFINITY and count > limit // 4:
        wanted = limit + count if ceiling == resource.RLIM_INFINITY else min(limit + count, ceiling)
        with contextlib.suppress(ValueError):  # opening the files will then say that they are too many
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, ceiling))


def _tokenizer_of(parts: dict[DataFiles, Corpus], asked: Tokenizer | str | None) -> Tokenizer | None:
    """The tokenizer that was asked for, else the token files' own. It must agree with all of theirs."""
    tokenizer = None if asked is None or asked == "characters" else named_tokenizer(asked)
    owners: dict[str, Tokenizer] = {}
    for files, part in parts.items():
        first, *_ = paths = _token_paths(files)
        stored = {x.tokenizer: path for path, x in zip(paths, part.descriptions, strict=True) if x}
        owners |= {path: Tokenizer.from_json(text, quoted(path)) for text, path in stored.items()}
        # A table that cannot be read matters only if no tokenizer stands in for it.
        with contextlib.suppress(InputError) if tokenizer else contextlib.nullcontext():
            if not stored and (characters := nanogpt_characters(Path(first).parent)):
                owners[os.path.join(os.path.dirname(first), NANOGPT_TABLE)] = characters
    for path, own in owners.items():
        tokenizer = tokenizer or own
        if not has_tokens_of(tokenizer, own):
            raise InputError(
                f"{quoted(path)} was made by a tokenizer of {own.vocab_size:,} {own.kind}, and this run has "
                f"another, of {tokenizer.vocab_size:,} {tokenizer.kind}. Pass the text itself, or "
                "--tokenizer None with files of one tokenizer."
            )
    if asked == "characters" and (tokenizer is None or tokenizer.kind != "characters"):
        raise InputError(
            f"The tokenizer is 'characters', but {quoted(first)} holds other tokens, or has no meta.pkl "
            "beside it. Pass the text itself, or the files' tokenizer with --tokenizer (None for none)."
        )
    return tokenizer


def has_tokens_of(tokenizer: Tokenizer, other: Tokenizer) -> bool:
    """Whether `tokenizer` has every token of `other` under the same id. It may have more."""
    return other.backend.get_vocab().items() <= tokenizer.backend.get_vocab().items()


def named_tokenizer(tokenizer: Tokenizer | str) -> Tokenizer:
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    try:
        return Tokenizer.for_bytes() if tokenizer == "bytes" else read_tokenizer(tokenizer)
    except InputError as error:
        raise InputError(
            f"{error}\n--tokenizer takes bytes, characters, the path of a tokenizer.json, or a hub id."
        ) from error


def _hold_out_end(corpus: Corpus, fraction: float) -> Corpus:
    """Chats are counted and split by whole conversations."""
    sizes = [len(x.targets) if isinstance(x, Conversations) else len(x) for x in corpus.train]
    total = sum(sizes)
    remaining = total - int(total * fraction) if corpus.has_chats else int(total * (1 - fraction))
    train: list[Tokens] = []
    validation: list[Tokens] = []
    for shard, size in zip(corpus.train, sizes, strict=True):
        kept = min(max(remaining, 0), size)
        if isinstance(shard, StoredTokens | Conversations):
            halves: Sequence[Tokens] = shard.split(kept)
        else:
            halves = shard[:kept], shard[kept:]
        first, rest = halves
        if len(first):
            train.append(first)
        if len(rest):
            validation.append(rest)
        remaining -= size
    return dataclasses.replace(corpus, train=train, validation=validation)
