"""Training text: the documents in plain text, JSON and tables, read a piece at a time."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxattn.checkpoints.store.runs import FORMAT_VERSION
from jaxattn.errors import InputError
from jaxattn.utils.terminal import quoted

from .conversations import CHAT_FIELDS, holds_conversation, with_lists
from .formats import TEXT_SUFFIXES, Format, OnRead, format_of
from .json_rows import read_json_rows
from .rows import MissingFieldError, Row, missing_field, read_characters
from .table_rows import read_csv_rows, read_parquet_rows

FIRST_SUFFIXES = (".txt", ".jsonl", ".ndjson")
"""A folder's files of these kinds are always data. In a run of format 1 no others are."""

_TELLING_ROWS = 1000
_CHUNK = 2**16  # characters


class Document(NamedTuple):
    path: str
    chunks: Iterable[str]
    """An empty row has the empty tuple."""
    row: str | None = None
    """Such as "line 3". None for a whole file."""

    @property
    def place(self) -> str:
        return quoted(self.path) + (f" at {self.row}" if self.row else "")


@dataclasses.dataclass(frozen=True)
class Reader:
    """From files to documents."""

    text_field: str = "text"
    run_format: int = FORMAT_VERSION
    """A run keeps the rules of the format that it began in."""

    @property
    def suffixes(self) -> tuple[str, ...]:
        """Of the files that a folder stands for."""
        return FIRST_SUFFIXES if self.run_format == 1 else TEXT_SUFFIXES

    def format_of(self, path: str) -> Format:
        found = format_of(path)
        return "text" if self.run_format == 1 and found in ("csv", "tsv") else found

    def documents(self, path: str, on_read: OnRead) -> Iterator[Document]:
        """A text file is one document, unless it is empty, and so is each row of the other formats."""
        if self.format_of(path) == "text":
            chunks = read_characters(path, on_read)
            if (first := next(chunks, None)) is not None:
                yield Document(path, itertools.chain([first], chunks))
            return
        for row in self._rows(path, [self.text_field], on_read):
            text = _text_of(path, row, self.text_field)
            empty = not text or (text.isspace() and self.run_format > 1)
            yield Document(path, () if empty else _in_chunks(text), row.where)

    def lacks_field(self, path: str) -> bool:
        """Whether its first row shows a file to hold something other than documents or conversations."""
        return self._lacks_text(path) and not self.holds_chats(path)

    def chat_rows(self, path: str, on_read: OnRead) -> Iterator[Row]:
        rows = self._rows(path, [self.text_field, *CHAT_FIELDS], on_read)
        is_table = self.format_of(path) in ("csv", "tsv")
        return (row._replace(values=with_lists(row.values)) for row in rows) if is_table else rows

    def holds_chats(self, path: str) -> bool:
        return holds_conversation(self.first_row(path), self.text_field)

    def first_row(self, path: str) -> dict[str, Any]:
        """The first with a text or chat, if any. It raises a fault that reading as text would not name."""
        if self.run_format == 1 or self.format_of(path) == "text":
            return {}
        try:
            for _, values in itertools.islice(self.chat_rows(path, lambda size: None), _TELLING_ROWS):
                if values.get(self.text_field) is not None or holds_conversation(values, self.text_field):
                    return values
        except InputError as error:
            if not isinstance(error, MissingFieldError) and self._lacks_text(path):
                raise
        return {}

    def _lacks_text(self, path: str) -> bool:
        try:
            next(self.documents(path, lambda size: None), None)
        except InputError as error:  # any other fault stops the reading itself
            return isinstance(error, MissingFieldError)
        return False

    def _rows(self, path: str, fields: Sequence[str], on_read: OnRead) -> Iterator[Row]:
        """A table gives only those of `fields` that it has."""
        if (found := format_of(path)) == "json":
            return read_json_rows(path, self.text_field, on_read)
        if found == "parquet":
            return read_parquet_rows(path, fields, on_read)
        return read_csv_rows(path, fields, on_read, tabs=found == "tsv")


def _in_chunks(text: str) -> Iterator[str]:
    return (text[start : start + _CHUNK] for start in range(0, len(text), _CHUNK))


def _text_of(path: str, row: Row, field: str) -> str:
    if row.values and field not in row.values:
        raise missing_field(f"{quoted(path)} at {row.where}", field, row.values)
    text = row.values.get(field)
    if text is None or (isinstance(text, float) and math.isnan(text)):  # pandas' missing value
        return ""
    if not isinstance(text, str):
        raise InputError(
            f"{quoted(path)} at {row.where} has {text!r:.60} in its field {quoted(field)}, which must hold "
            "a string. Mend the row, or name another field with --text-field."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{quoted(path)} at {row.where} holds {text[error.start]!a}, which is half of a character. "
            "Remove it."
        ) from error
    return text


def ending_with_a_line_end(document: Document) -> Document:
    def chunks() -> Iterator[str]:
        chunk = ""
        for chunk in document.chunks:
            yield chunk
        if not chunk.endswith("\n"):
            yield "\n"

    return document._replace(chunks=chunks())


def python_manual() -> str:
    """Over 400 KB of English that every Python has: the topics of its `help()`."""
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise InputError("This Python was installed without pydoc_data. Pass a text with --data.") from error
    # A small model that starts on a table, a rule or padding may never leave it in its sample.
    prose = re.sub(r"(?m)^ *(?:[|+].*|[-=*~^ ]{4,})\n", "", "\n".join(topics.values()))
    return re.sub(" {5,}", "    ", prose)
