"""Text files as people save them."""

import json
from pathlib import Path

from jaxattn.errors import InputError

MAX_TEXT_BYTES = 2**30


def read_text(path: Path) -> str:
    """Return the same text for UTF-8, -16 and -32, with or without a byte-order mark, and any line ends."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{str(path)!r} cannot be read: {error.strerror}.") from error
    encoding = json.detect_encoding(data)  # by the mark, else by where the first bytes are zero
    binary = InputError(f"{str(path)!r} is binary, not text. Unpack it, or save it as plain UTF-8 text.")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding.startswith("utf-8") and b"\0" in data:
            raise binary from error
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{str(path)!r} is not valid {encoding.removesuffix('-sig').upper()} at line {line} "
            f"(byte {error.object[error.start]:#04x}). Save it as UTF-8, for example with "
            "`iconv -f WINDOWS-1252 -t UTF-8`."
        ) from error
    if "\0" in text:
        raise binary
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_texts(paths: list[Path]) -> str:
    """Return the files as one text, each starting on a new line."""
    if (size := sum(path.stat().st_size for path in paths)) > MAX_TEXT_BYTES:
        raise InputError(
            f"The text is {size / 2**30:.1f} GiB, and at most 1 GiB is tokenised in memory. "
            "Tokenise it into nanoGPT or llm.c token files, which may have any size."
        )
    texts = [read_text(path) for path in paths]
    return "".join(text.removesuffix("\n") + "\n" for text in texts[:-1] if text) + texts[-1]


def python_manual() -> str:
    """About 500 KB of English that every Python has: the topics of its `help()`."""
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise InputError("This Python was installed without pydoc_data. Pass a text with --data.") from error
    return "\n".join(topics.values())
