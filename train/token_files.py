"""Token files as nanoGPT and llm.c write them, mapped into memory and never read whole."""

import pickle
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from jaxattn.checkpoints.files import quoted, refuse_lfs_pointer
from jaxattn.errors import InputError
from jaxattn.tokenizer import Tokenizer

Tokens = NDArray[np.integer[Any]]

# llm.c's header is 256 int32: a date as the magic number, a version and the count of tokens.
_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_DATES = range(20240101, 20241232)


def is_token_file(path: Path) -> bool:
    """nanoGPT's files have no header, so only their name tells them from text."""
    return path.suffix.lower() == ".bin" or (path.is_file() and _header(path)[:2] in _LLMC_DTYPES)


def map_tokens(path: Path) -> Tokens:
    size = path.stat().st_size
    magic, version, count = _header(path)
    if magic in _LLMC_DATES:
        if (dtype := _LLMC_DTYPES.get((magic, version))) is None:
            raise InputError(
                f"{quoted(path)} has an llm.c header with magic {magic} and version {version}, which is no "
                "token file that this release knows. Pass llm.c's data files, not its models or tokenizers."
            )
        offset = _HEADER_BYTES
        if size != (expected := offset + count * np.dtype(dtype).itemsize):
            raise InputError(
                f"{quoted(path)} has {size:,} bytes, but its header promises {count:,} tokens in "
                f"{expected:,}. Copy or make it again."
            )
    else:
        dtype, offset = "<u2", 0
        if size % 2:
            raise InputError(
                f"{quoted(path)} has an odd number of bytes, so it is not nanoGPT's 16-bit tokens. "
                "Make it again; if it is text, rename it to .txt."
            )
    if size == offset:
        raise InputError(f"{quoted(path)} holds no tokens. Make it again.")
    return np.memmap(path, dtype, mode="r", offset=offset)


def nanogpt_characters(folder: Path) -> Tokenizer | None:
    """Return the character tokenizer in the meta.pkl that nanoGPT leaves beside its files, if any."""
    if not (path := folder / "meta.pkl").is_file():
        return None
    cure = "Pass a tokenizer.json with --tokenizer, or remove the file."
    try:
        with path.open("rb") as file:
            characters = _PlainUnpickler(file).load()["itos"]
        alphabet = [characters[index] for index in range(len(characters))]
        usable = alphabet == sorted(set("".join(alphabet)))
    except Exception as error:  # a damaged pickle raises almost anything
        raise InputError(f"{quoted(path)} is not nanoGPT's table of characters: {error}. {cure}") from error
    if not usable:
        raise InputError(f"{quoted(path)} does not list single characters in order, as nanoGPT does. {cure}")
    return Tokenizer.for_characters(alphabet)


class _PlainUnpickler(pickle.Unpickler):
    """Builds numbers, strings and containers, and runs no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def _header(path: Path) -> tuple[int, ...]:
    try:
        with path.open("rb") as file:
            head = file.read(_HEADER_BYTES)
    except OSError as error:
        raise InputError(f"{quoted(path)} cannot be read: {error.strerror}.") from error
    refuse_lfs_pointer(path, head)
    return tuple(np.frombuffer(head[:12].ljust(12, b"\0"), "<i4").tolist())
