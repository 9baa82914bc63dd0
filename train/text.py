"""Training text: the documents in plain text and JSON Lines files, read a piece at a time."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jaxattn.checkpoints.files import decode_chunks, parse_json, read_chunks
from jaxattn.errors import InputError
from jaxattn.quoting import listed, quoted

from .token_files import WRITING_TOKENS

TEXT_SUFFIXES = (".txt", ".jsonl", ".ndjson")
MAX_LINE_CHARACTERS = 2**25

_CHUNK = 2**16  # characters
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TO_JSON_LINES = "Write its rows as JSON Lines, for example with `datasets`' Dataset.to_json."
# Each format's suffixes, its first bytes, what it is, and how to get text from it.
_OTHER_FORMATS = (
    ((".gz", ".tgz"), b"\x1f\x8b", "compressed with gzip", "Unpack it with `gunzip`."),
    ((".zst", ".zstd"), b"\x28\xb5\x2f\xfd", "compressed with Zstandard", "Unpack it with `unzstd`."),
    ((".xz",), b"\xfd7zXZ\0", "compressed with xz", "Unpack it with `unxz`."),
    ((".bz2",), b"BZh91AY&SY", "compressed with bzip2", "Unpack it with `bunzip2`."),
    ((".docx", ".odt", ".doc", ".rtf"), b"{\\rtf", "a word processor's document", "Save it as plain text."),
    ((".zip",), b"PK\x03\x04", "a zip archive", "Unpack it, or save the document as plain text."),
    ((".parquet",), b"PAR1\x15", "a Parquet table", _TO_JSON_LINES),
    ((".arrow",), b"ARROW1\0", "an Arrow table", _TO_JSON_LINES),
    ((".pdf",), b"%PDF-", "a PDF", "Take its text out, for example with `pdftotext`."),
    ((".npy",), b"\x93NUMPY", "a NumPy array", WRITING_TOKENS),
)


class Document(NamedTuple):
    place: str
    """Its file, and in JSON Lines its line, for messages."""
    chunks: Iterable[str]


def suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def is_json_lines(path: str) -> bool:
    """Many data sets give their JSON Lines the suffix .json."""
    return suffix(path) in _JSON_LINES_SUFFIXES


def looks_like_json_lines(head: bytes) -> bool:
    return re.match(rb'(\xef\xbb\xbf)?\{ ?".*\}\r?\n\{ ?"', head) is not None


def refuse_other_formats(path: str, head: bytes = b"") -> None:
    """`head` is the start of the file; without it the name alone decides."""
    ending = suffix(path)
    for suffixes, magic, what, cure in _OTHER_FORMATS:
        if ending in suffixes or head.startswith(magic):
            raise InputError(f"{quoted(path)} is {what}, not plain text. {cure}")


def read_documents(path: str, text_field: str, on_read: Callable[[int], None]) -> Iterator[Document]:
    """A text file is one document, and so is each line of JSON Lines. Empty ones are left out."""
    chunks = decode_chunks(path, read_chunks(path, on_read))
    if (first := next(chunks, None)) is None:
        return
    name, chunks = quoted(path), itertools.chain([first], chunks)
    if not is_json_lines(path):
        yield Document(name, chunks)
        return
    opening = first.lstrip()
    if opening.startswith("[") or opening.partition("\n")[0].rstrip() == "{":
        raise InputError(
            f"{name} is JSON, not JSON Lines, which has one whole object on each line. "
            "`jq -c '.[]'` converts a list of objects, and `jq -c .` objects that span lines."
        )
    for number, line in enumerate(_lines(name, chunks), start=1):
        # Files that were joined with `cat` keep their byte-order marks.
        if (line := line.removeprefix("\ufeff")) and not line.isspace():
            place = f"{name} at line {number}"
            if text := _field(place, line, text_field):
                yield Document(place, _in_chunks(text))


def _in_chunks(text: str) -> Iterator[str]:
    return (text[start : start + _CHUNK] for start in range(0, len(text), _CHUNK))


def _lines(name: str, chunks: Iterable[str]) -> Iterator[str]:
    parts: list[str] = []
    length, number = 0, 1
    for chunk in chunks:
        first, *others = chunk.split("\n")
        parts.append(first)
        if (length := length + len(first)) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{name} has over {MAX_LINE_CHARACTERS:,} characters in line {number}, the limit for a line "
                "of JSON Lines. Split that document, or save it as a .txt file, which has no limit."
            )
        if others:
            yield "".join(parts)
            yield from others[:-1]
            parts, length, number = others[-1:], len(others[-1]), number + len(others)
    yield "".join(parts)


def _field(place: str, line: str, field: str) -> str:
    row = parse_json(line, place)
    if field not in row:
        raise InputError(
            f"{place} has no field {quoted(field)}; it has {listed(list(row), most=10) or 'none'}. "
            "Name the one that holds the text with --text-field."
        )
    if not isinstance(text := row[field], str):
        shown = "null" if text is None else f"{text!r:.60}"
        raise InputError(
            f"{place} has {shown} in its field {quoted(field)}, which must hold a string. "
            "Mend the line, or name another field with --text-field."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{place} holds {text[error.start]!a}, which is half of a character. Remove it."
        ) from error
    return text


def ending_with_a_line_end(document: Document) -> Document:
    def chunks() -> Iterator[str]:
        chunk = ""
        for chunk in document.chunks:
            yield chunk
        if not chunk.endswith("\n"):
            yield "\n"

    return Document(document.place, chunks())


def python_manual() -> str:
    """Over 400 KB of English that every Python has: the topics of its `help()`."""
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise InputError("This Python was installed without pydoc_data. Pass a text with --data.") from error
    # A small model that starts on a table, a rule or padding may never leave it in its sample.
    prose = re.sub(r"(?m)^ *(?:[|+].*|[-=*~^ ]{4,})\n", "", "\n".join(topics.values()))
    return re.sub(" {5,}", "    ", prose)
