"""From `--data` to training and validation tokens."""

import contextlib
import dataclasses
import hashlib
import os
import resource
from pathlib import Path

from jaxattn.checkpoints.files import read_chunks, refuse_lfs_pointer
from jaxattn.cli.terminal import say
from jaxattn.errors import InputError
from jaxattn.quoting import quoted
from jaxattn.tokenizer import Tokenizer

from .data_files import DataFiles, find_files
from .text import is_json_lines, looks_like_json_lines, python_manual, refuse_other_formats
from .text_tokens import Text
from .token_files import (
    NANOGPT_TABLE,
    Description,
    OpenFile,
    StoredTokens,
    Tokens,
    is_token_file,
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
    descriptions: tuple[Description, ...] = ()
    """Of the files, if all are ours. They spare reading the tokens."""
    cached_at: Path | None = None
    """Where a text's tokens are kept."""

    def largest_id(self, part: int = 0, parts: int = 1) -> int:
        """Processes can share the reading: the largest of the answers for all `parts` is the corpus's."""
        if self.descriptions:
            return max(description.largest_id for description in self.descriptions)
        largest = 0
        for shard in (*self.train, *self.validation):
            first, stop = (-(-len(shard) * index // parts) for index in (part, part + 1))
            for start in range(first, stop, _SCANNED_TOKENS):
                largest = max(largest, int(shard[start : min(start + _SCANNED_TOKENS, stop)].max()))
        return largest

    def summary(self) -> dict[str, int | str]:
        """What a resumed run must find again. It follows the tokens, so the files may move."""
        return {
            "training_tokens": sum(map(len, self.train)),
            "validation_tokens": sum(map(len, self.validation)),
            "fingerprint": self._digest()[:16],
        }

    def _digest(self) -> str:
        if digests := [description.sha256 for description in self.descriptions]:
            return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
        digest = hashlib.sha256()
        for shard in (*self.train, *self.validation):
            # A shard may be gigabytes, so evenly spread blocks stand for it.
            for start in range(0, len(shard), max(_BLOCK_TOKENS, len(shard) // _HASHED_BLOCKS)):
                digest.update(shard[start : start + _BLOCK_TOKENS].astype("<u4").tobytes())
        return digest.hexdigest()


def load_corpus(
    data: str | None,
    tokenizer: Tokenizer | str | None,
    validation_fraction: float,
    *,
    text_field: str | None = None,
    end_of_document: int | None = None,
) -> Corpus:
    """The arguments are the config keys of their names; `tokenizer` may also be one."""
    if data is None:
        raise InputError("There is nothing to train on. Name a text, or token files, with --data PATH.")
    if data == PYTHON_MANUAL:
        text = python_manual()
        chosen = _text_tokenizer(tokenizer) or Tokenizer.for_characters(text)
        corpus = Corpus([chosen.encode(text)], [], chosen)
    elif _hold_tokens(data, files := find_files(data)):
        corpus = _from_token_files(files, tokenizer)
    else:
        corpus = _from_text(data, files, _text_tokenizer(tokenizer), text_field, end_of_document)
    return corpus if corpus.validation else _hold_out_end(corpus, validation_fraction)


def _hold_tokens(data: str, files: DataFiles) -> bool:
    """Look at the start of each file, so that what is neither tokens nor text is refused at once."""
    kinds, misnamed = {}, None
    for path in files:
        if not os.path.isfile(path) and os.path.exists(path):
            raise InputError(
                f"{quoted(path)} is a pipe or a device, and data is read more than once. Save it to a file."
            )
        head = next(read_chunks(path), b"")
        refuse_lfs_pointer(path, head)
        if not (tokens := is_token_file(path, head)):
            refuse_other_formats(path, head)
            if misnamed is None and not is_json_lines(path) and looks_like_json_lines(head):
                misnamed = path
        kinds[tokens] = path
    if len(kinds) == 2:
        raise InputError(
            f"{quoted(data)} names both tokens ({quoted(kinds[True])}) and text "
            f"({quoted(kinds[False])}). Narrow it to one kind."
        )
    if misnamed is not None:
        say(f"{quoted(misnamed)} is read as plain text, braces and all. If it is JSON Lines, name it .jsonl.")
    return True in kinds


def _from_text(
    data: str, files: DataFiles, tokenizer: Tokenizer | None, text_field: str | None, end_id: int | None
) -> Corpus:
    if text_field is not None and not any(map(is_json_lines, files)):
        raise InputError(
            f"text_field is {quoted(text_field)}, but {quoted(data)} names no JSON Lines. "
            "Rename such files to .jsonl, or leave --text-field out."
        )
    if end_id is None and tokenizer is not None:
        end_id = tokenizer.end_of_text()
    text = Text(
        name=data,
        files=files,
        size=sum(map(os.path.getsize, files)),
        text_field="text" if text_field is None else text_field,
        tokenizer=tokenizer,
        end_id=end_id,
    )
    (train, validation, description), path = text.tokens()
    assert description is not None
    tokenizer = tokenizer or Tokenizer.from_json(description.tokenizer, quoted(path))
    return Corpus([train], [validation] if validation else [], tokenizer, (description,), path)


def _from_token_files(files: DataFiles, tokenizer: Tokenizer | str | None) -> Corpus:
    paths = [*files.split(held_out=False), *files.split(held_out=True)]
    _allow_open_files(len(paths))
    train: list[Tokens] = []
    validation: list[Tokens] = []
    described: dict[str, Description] = {}
    for path in paths:
        found = read_tokens(OpenFile(path))
        (validation if files.is_held_out(path) else train).append(found.train)
        if found.validation:
            validation.append(found.validation)
        if found.description:
            described[path] = found.description
    chosen = _tokenizer_of(paths[0], described, tokenizer)
    return Corpus(
        train, validation, chosen, tuple(described.values()) if len(described) == len(paths) else ()
    )


def _allow_open_files(count: int) -> None:
    """Each shard stays open, and llm.c's largest data set has more than the usual limit of 1,024."""
    limit, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit != resource.RLIM_INFINITY and count > limit // 4:
        wanted = limit + count if ceiling == resource.RLIM_INFINITY else min(limit + count, ceiling)
        with contextlib.suppress(ValueError):  # opening the files will then say that they are too many
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, ceiling))


def _tokenizer_of(
    first: str, described: dict[str, Description], asked: Tokenizer | str | None
) -> Tokenizer | None:
    """The one that was asked for, else the files' own. Ids mean nothing to another vocabulary."""
    tokenizer = None if asked is None or asked == "characters" else _named_tokenizer(asked)
    stored = {description.tokenizer: path for path, description in described.items()}
    owners = {path: Tokenizer.from_json(text, quoted(path)) for text, path in stored.items()}
    # A table that cannot be read matters only if no tokenizer stands in for it.
    with contextlib.suppress(InputError) if tokenizer else contextlib.nullcontext():
        if not owners and (characters := nanogpt_characters(Path(first).parent)):
            owners[os.path.join(os.path.dirname(first), NANOGPT_TABLE)] = characters
    for path, own in owners.items():
        tokenizer = tokenizer or own
        if own.backend.get_vocab() != tokenizer.backend.get_vocab():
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


def _text_tokenizer(tokenizer: Tokenizer | str | None) -> Tokenizer | None:
    """None for characters, which only the text can tell."""
    return None if tokenizer == "characters" else _named_tokenizer(tokenizer or "bytes")


def _named_tokenizer(tokenizer: Tokenizer | str) -> Tokenizer:
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    try:
        return Tokenizer.for_bytes() if tokenizer == "bytes" else Tokenizer.load(tokenizer)
    except InputError as error:
        raise InputError(
            f"{error}\n--tokenizer takes bytes, characters, the path of a tokenizer.json, or a hub id."
        ) from error


def _hold_out_end(corpus: Corpus, fraction: float) -> Corpus:
    remaining = int(sum(map(len, corpus.train)) * (1 - fraction))
    train: list[Tokens] = []
    validation: list[Tokens] = []
    for shard in corpus.train:
        kept = min(max(remaining, 0), len(shard))
        first, rest = shard.split(kept) if isinstance(shard, StoredTokens) else (shard[:kept], shard[kept:])
        if len(first):
            train.append(first)
        if len(rest):
            validation.append(rest)
        remaining -= len(shard)
    return dataclasses.replace(corpus, train=train, validation=validation)
