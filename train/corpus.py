"""From `--data` to training and validation tokens."""

import dataclasses
import glob
import hashlib
import os
import re
from pathlib import Path

import numpy as np

from jaxattn.checkpoints.files import quoted
from jaxattn.errors import InputError
from jaxattn.tokenizer import Tokenizer

from .text import python_manual, read_texts
from .token_files import Tokens, is_token_file, map_tokens, nanogpt_characters

PYTHON_MANUAL = "pydoc"

_VALIDATION_NAME = re.compile(r"(?<![a-z])(val|valid|validation)(?![a-z])", re.IGNORECASE)
_HASHED_BLOCKS, _BLOCK_TOKENS = 256, 2**14


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Each split is a list of shards. No sequence runs from one shard into the next."""

    train: list[Tokens]
    validation: list[Tokens]
    tokenizer: Tokenizer | None
    """None for token files that came without one."""

    def largest_id(self, part: int = 0, parts: int = 1) -> int:
        """In one of `parts` equal parts of the tokens, so that processes can share the reading."""
        shards = (*self.train, *self.validation)
        return max(int(np.array_split(shard, parts)[part].max(initial=0)) for shard in shards)

    def summary(self) -> dict[str, int | str]:
        """What a resumed run must find again. It follows the tokens, so the files may move."""
        digest = hashlib.sha256()
        for shard in (*self.train, *self.validation):
            # A mapped shard may be gigabytes, so evenly spread blocks stand for it.
            mapped = isinstance(shard, np.memmap)
            stride = max(_BLOCK_TOKENS, len(shard) // _HASHED_BLOCKS if mapped else 0)
            for start in range(0, len(shard), stride):
                digest.update(shard[start : start + _BLOCK_TOKENS].astype("<u4").tobytes())
        return {
            "training_tokens": sum(map(len, self.train)),
            "validation_tokens": sum(map(len, self.validation)),
            "fingerprint": digest.hexdigest()[:16],
        }


def load_corpus(data: str | None, tokenizer: Tokenizer | str | None, validation_fraction: float) -> Corpus:
    """`tokenizer` is one, or the value of the config key of that name."""
    if data is None:
        raise InputError("There is nothing to train on. Name a text, or token files, with --data PATH.")
    if data == PYTHON_MANUAL:
        corpus = _from_text(data, python_manual(), "", tokenizer)
    else:
        files = _find_files(data)
        held_out = [path for path in files if _VALIDATION_NAME.search(path.stem)]
        if held_out == files:
            held_out = []
        training = [path for path in files if path not in held_out]
        kinds = {is_token_file(path): path for path in files}
        if len(kinds) == 2:
            raise InputError(
                f"{quoted(data)} names both tokens ({quoted(kinds[True])}) and text "
                f"({quoted(kinds[False])}). Narrow it to one kind."
            )
        if True in kinds:
            corpus = _from_token_files(training, held_out, tokenizer)
        else:
            validation = read_texts(held_out) if held_out else ""
            corpus = _from_text(data, read_texts(training), validation, tokenizer)
    return corpus if corpus.validation else _hold_out_end(corpus, validation_fraction)


def _find_files(data: str) -> list[Path]:
    path = Path(os.path.expanduser(data))
    if os.path.isdir(path):
        if files := _matching(f"{glob.escape(str(path))}/*.bin") or _matching(
            f"{glob.escape(str(path))}/**/*.txt"
        ):
            return files
        raise InputError(
            f"The folder {quoted(data)} holds no .bin or .txt files. Name others with a glob in quotes, "
            "such as 'notes/*.md'."
        )
    if files := [path] if os.path.exists(path) else _matching(str(path)):
        return files
    raise InputError(f"No file matches {quoted(data)}. Check the path that --data names.")


def _matching(pattern: str) -> list[Path]:
    return sorted(Path(name) for name in glob.glob(pattern, recursive=True) if os.path.isfile(name))


def _from_text(data: str, training: str, validation: str, tokenizer: Tokenizer | str | None) -> Corpus:
    if not training.strip():
        raise InputError(f"{quoted(data)} is empty. Give --data a file with text in it.")
    if tokenizer == "characters":
        tokenizer = Tokenizer.for_characters({*training, *validation})
    tokenizer = _named_tokenizer(tokenizer or "bytes")
    held_out: list[Tokens] = [tokenizer.encode(validation)] if validation else []
    return Corpus([tokenizer.encode(training)], held_out, tokenizer)


def _from_token_files(
    training: list[Path], held_out: list[Path], tokenizer: Tokenizer | str | None
) -> Corpus:
    train, validation = list(map(map_tokens, training)), list(map(map_tokens, held_out))
    if tokenizer is not None and tokenizer != "characters":
        return Corpus(train, validation, _named_tokenizer(tokenizer))
    characters = nanogpt_characters(training[0].parent)
    if characters is None and tokenizer == "characters":
        raise InputError(
            f"The tokenizer is 'characters', but {quoted(training[0])} holds tokens and has no meta.pkl "
            "beside it. Pass the text itself, or the files' tokenizer with --tokenizer (None for none)."
        )
    return Corpus(train, validation, characters)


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
    train, validation = [], []
    for shard in corpus.train:
        if remaining > 0:
            train.append(shard[:remaining])
        if remaining < len(shard):
            validation.append(shard[max(remaining, 0) :])
        remaining -= len(shard)
    return Corpus(train, validation, corpus.tokenizer)
