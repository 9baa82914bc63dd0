"""What the readers of JSON and of tables share: a row, its limit, and the lines of a text."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jaxattn.errors import InputError
from jaxattn.utils.files import decode_chunks
from jaxattn.utils.terminal import listed, quoted

from .formats import OnRead, read_unpacked

MAX_ROW_CHARACTERS = 2**25


class Row(NamedTuple):
    where: str
    """Such as "line 3", for messages."""
    values: dict[str, Any]
    """Empty for a row that holds nothing."""


class MissingFieldError(InputError):
    """A file or a row lacks the field that was asked for."""


def missing_field(place: str, field: str, present: Iterable[str]) -> MissingFieldError:
    return MissingFieldError(
        f"{place} has no field {quoted(field)}; it has {listed(list(present), most=10) or 'none'}. "
        "Name the one that holds the text with --text-field. A file of chats has 'messages', "
        "'conversations', or 'prompt' and 'completion'."
    )


def read_characters(path: str, on_read: OnRead = lambda size: None) -> Iterator[str]:
    return decode_chunks(path, read_unpacked(path, on_read))


def lines_of(path: str, chunks: Iterable[str]) -> Iterator[str]:
    """Yield the lines without their line ends, and refuse one that is too long."""
    parts: list[str] = []
    length, number = 0, 1
    for chunk in chunks:
        first, *others = chunk.split("\n")
        parts.append(first)
        if (length := length + len(first)) > MAX_ROW_CHARACTERS:
            raise too_long(path, number)
        if others:
            yield "".join(parts)
            yield from others[:-1]
            parts, length, number = others[-1:], len(others[-1]), number + len(others)
    if length:
        yield "".join(parts)


def too_long(path: str, line: int) -> InputError:
    return InputError(
        f"{quoted(path)} has over {MAX_ROW_CHARACTERS:,} characters in line {line} or the row that starts "
        "there, the limit for a row. Split that document, or save it as a .txt file, which has no limit."
    )
