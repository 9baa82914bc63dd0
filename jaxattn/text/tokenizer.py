"""Text to token ids and back: bytes, a text's characters, or any `tokenizers` tokenizer."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, pre_tokenizers

from jaxattn.errors import InputError
from jaxattn.text.tokenizer_config import CONFIG_FILES, Files, apply_config
from jaxattn.utils.files import MAX_JSON_BYTES, parse_json, read_text
from jaxattn.utils.terminal import quoted

TOKENIZER_FILE = "tokenizer.json"
GENERATION_FILE = "generation_config.json"
TOKENIZER_FILES = (
    *(TOKENIZER_FILE, *CONFIG_FILES, "chat_template.jinja"),
    *("vocab.json", "merges.txt", "tokenizer.model", GENERATION_FILE),
)
"""What travels with a model, untouched: its tokenizer, chat template and sampling defaults."""
END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
BROKEN = "\N{REPLACEMENT CHARACTER}"
MOST_WAITS = 64  # for a character to become whole; each decodes all that is waiting again


class Tokenizer:
    """Every kind is an ordinary `tokenizers` tokenizer; bytes and characters also have a quick path."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self._token_bytes: dict[int, bytes] = {}
        vocabulary = backend.get_vocab()
        self.vocab_size: int = max(vocabulary.values(), default=-1) + 1
        self.kind: Literal["bytes", "characters", "subwords"] = "subwords"
        if self.vocab_size == 256 and self == _byte_backend():
            self.kind = "bytes"
        elif vocabulary and all(len(token) == 1 for token in vocabulary):
            alphabet = sorted(vocabulary)
            if self == _character_backend(alphabet):
                self.kind = "characters"
                self._ids = np.full(ord(alphabet[-1]) + 2, -1, np.int32)  # the last stands for all above
                self._ids[[ord(character) for character in alphabet]] = np.arange(len(alphabet))

    @classmethod
    def for_bytes(cls) -> Self:
        """A token for each byte of UTF-8; its id is the byte's value."""
        return cls(_byte_backend())

    @classmethod
    def for_characters(cls, text: Iterable[str]) -> Self:
        """A token for each character that occurs in `text`, in the order of their code points."""
        if not (alphabet := sorted(set(text))):
            raise InputError("The text is empty, so it has no characters to make a tokenizer of.")
        return cls(_character_backend(alphabet))

    @classmethod
    def from_files(cls, files: Files) -> Self:
        """Read the tokenizer.json among `files`, with the tokens and settings that the others add."""
        path = files[TOKENIZER_FILE]
        backend = _parse(read_text(path, max_bytes=MAX_JSON_BYTES), quoted(path))
        apply_config(backend, files)
        return cls(backend)

    @classmethod
    def from_json(cls, text: str, what: str) -> Self:
        """`text` is that of a tokenizer.json. A message names it as `what`."""
        return cls(_parse(text, what))

    def to_json(self) -> str:
        return whole_json(self.backend)

    def to_dict(self) -> dict[str, Any]:
        """Return the content of its tokenizer.json."""
        return json.loads(self.to_json())

    def end_of_text(self) -> int | None:
        """Return the id of the token that usually follows a document, if there is one."""
        ids = (self.backend.token_to_id(name) for name in END_OF_TEXT)
        return next((token for token in ids if token is not None), None)

    def encode(self, text: str, *, special_tokens: bool = False) -> NDArray[np.int32]:
        """Return the ids of `text`. `special_tokens` adds what the model puts round a prompt, such as BOS."""
        if self.kind == "bytes":
            return np.frombuffer(_as_bytes(text, "utf-8", "surrogateescape"), np.uint8).astype(np.int32)
        code_points = _as_bytes(text, "utf-32-le" if self.kind == "characters" else "utf-8")
        if self.kind == "characters":
            ids = self._ids.take(np.frombuffer(code_points, "<u4"), mode="clip")
            if ids.size and ids[first := int(ids.argmin())] < 0:
                raise InputError(
                    f"The character {text[first]!r} is not among this tokenizer's {self.vocab_size}. "
                    "Use only characters of the text that it was made from."
                )
            return ids
        (subwords,) = self.encode_batch([text], special_tokens=special_tokens)
        return np.array(subwords, np.int32)

    def encode_batch(self, texts: list[str], *, special_tokens: bool = False) -> Iterator[list[int]]:
        """Encode on all cores. A tokenizer without an unknown token refuses a word that it lacks."""
        with _library_errors("The tokenizer cannot encode this text"):
            encodings = self.backend.encode_batch_fast(texts, add_special_tokens=special_tokens)
        return (encoding.ids for encoding in encodings)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Return the ids, and each one's first character and the one after its last."""
        _as_bytes(text, "utf-8")  # the library would not name that fault
        if self.kind == "characters":
            return self.encode(text).tolist(), [(index, index + 1) for index in range(len(text))]
        with _library_errors("The tokenizer cannot encode this text"):
            (encoding,) = self.backend.encode_batch(
                [text], add_special_tokens=False
            )  # it lets other threads run
        return encoding.ids, encoding.offsets

    def decode(self, ids: Iterable[int] | NDArray[Any]) -> str:
        """Return the text of `ids`. An id that is no token, as in a padded vocabulary, gives nothing."""
        known = [int(token) for token in ids if 0 <= token < self.vocab_size]
        if not known:  # some decoders panic at that
            return ""
        with _library_errors("The tokenizer cannot decode these tokens"):
            return self.backend.decode(known, skip_special_tokens=False)

    @functools.cached_property
    def falls_back_to_bytes(self) -> bool:
        """Its decoder then gives up a whole run of bytes for one invalid one, which `decode_each` avoids."""
        return self.backend.token_to_id("<0x80>") is not None

    def decode_after(self, ids: list[int], context: list[int]) -> str:
        """Return the text that `ids` add to `context`, on which it depends, as SentencePiece's spaces do."""
        before, whole = self.decode(context), self.decode(context + ids)
        # One invalid byte makes a byte-fallback decoder give up the valid ones before it.
        return whole[len(before) :] if whole.startswith(before) else self.decode(ids)

    def context_of(self, ids: list[int]) -> list[int]:
        """Return the few last of `ids` that `decode_after` needs. They start with a whole character."""
        return next((ids[-n:] for n in range(4, 8) if not self.decode(ids[-n:]).startswith(BROKEN)), ids[-8:])

    def decode_stream(self, ids: Iterable[int], *, after: Iterable[int] = ()) -> Iterator[str]:
        """Yield the text that `ids` add to the tokens `after`, as soon as its characters are whole.

        `tokenizers.DecodeStream` would raise on a model's invalid bytes, and lose those at the end.
        """
        return filter(None, self._pieces(ids, list(after)))

    def decode_each(self, ids: list[int], after: Iterable[int] = ()) -> list[str]:
        """Return the text that each of `ids` adds. A character belongs to the token that completes it."""
        *pieces, rest = self._pieces(ids, list(after))
        return [*pieces[:-1], pieces[-1] + rest] if pieces else []

    def token_bytes(self, token: int) -> bytes:
        """Return what a token spells in the middle of a text, which may be a part of a character."""
        if (known := self._token_bytes.get(token)) is None:
            known = (text := self.decode_after([token], [token])).encode()
            if BROKEN in text + self.decode([token]):
                name, values = self.backend.id_to_token(token) or "", _byte_values()
                if byte := re.fullmatch("<0x([0-9A-Fa-f]{2})>", name):
                    known = bytes.fromhex(byte[1])
                elif set(name) <= values.keys():
                    known = bytes(values[character] for character in name)
            self._token_bytes[token] = known
        return known

    def _pieces(self, ids: Iterable[int], context: list[int]) -> Iterator[str]:
        """One for each token, which may be empty, and one for the broken characters at the end."""
        pending: list[int] = []
        for token in ids:
            pending.append(token)
            text = self.decode_after(pending, context)
            if (text and not text.endswith(BROKEN)) or len(pending) == MOST_WAITS:
                yield text
                context, pending = pending, []
            else:
                yield ""
        yield self.decode_after(pending, context)

    def __eq__(self, other: object) -> bool:
        backend = other.backend if isinstance(other, Tokenizer) else other
        return isinstance(backend, tokenizers.Tokenizer) and backend.to_str() == self.backend.to_str()

    def __hash__(self) -> int:
        return hash(self.vocab_size)


def whole_json(backend: tokenizers.Tokenizer) -> str:
    """Return its tokenizer.json. Of two tokens with one id, the library would drop one at random."""
    owners: dict[int, str] = {}
    for token, index in backend.get_vocab(with_added_tokens=False).items():
        if owners.setdefault(index, token) != token:
            both = " and ".join(map(quoted, sorted((owners[index], token))))
            raise InputError(
                f"The tokenizer gives the id {index} to both {both}, so it cannot be stored whole. "
                f"Give each token an id of its own in its {TOKENIZER_FILE}."
            )
    return backend.to_str()


def _as_bytes(text: str, encoding: str, errors: str = "strict") -> bytes:
    try:
        return text.encode(encoding, errors)
    except UnicodeEncodeError as error:
        raise InputError(f"The text is not valid Unicode at character {error.start}.") from error


def _parse(text: str, what: str) -> tokenizers.Tokenizer:
    try:
        with _library_errors(f"{what} cannot be read as a {TOKENIZER_FILE}"):
            return tokenizers.Tokenizer.from_str(text)
    except InputError:
        parse_json(text, what)  # it says more of broken JSON
        raise


@contextlib.contextmanager
def _library_errors(problem: str) -> Iterator[None]:
    """`tokenizers` raises plain Exception, or panics. A panic is no Exception, and no module exports it."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise InputError(f"{problem}: {error}. Use another tokenizer.") from error


@functools.cache
def _byte_values() -> dict[str, int]:
    """ByteLevel spells a printable byte as itself, and the others, in order, from U+0100 up."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = map(chr, itertools.count(256))
    return {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}


def _byte_backend() -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE(_byte_values(), []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _character_backend(alphabet: list[str]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE({character: i for i, character in enumerate(alphabet)}, []))
    backend.decoder = decoders.Fuse()
    return backend
