"""Token files: our own, nanoGPT's and llm.c's. They are read a little at a time, never whole.

Ours, with every number little-endian:

    16 bytes    "jaxattn tokens\\n\\0"
    uint32      the format's version
    uint32      CRC-32 of all that follows this header
    uint64      where the description starts
    tokens      those to train on, then those held out
    description a JSON object with the fields of `Description`; version 1 lacks those that have a default

In a file of `chats`, an id is shifted left by two bits. Bit 0 says that the token is trained on, and bit 1
that it starts a conversation.
"""

import dataclasses
import hashlib
import json
import os
import struct
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from jaxattn.checkpoints.formats.pickles import read_pickle
from jaxattn.errors import InputError
from jaxattn.text.tokenizer import Tokenizer
from jaxattn.utils.files import PathLike, check_format_version, read_errors
from jaxattn.utils.terminal import quoted

FORMAT_VERSION = 2
OUR_SUFFIX = ".jtok"
FLAG_BITS = 2
NANOGPT_TABLE = "meta.pkl"
TOKEN_SUFFIXES = (".bin", OUR_SUFFIX)
WRITING_TOKENS = (
    "If every id is below 65,536, write them with `ids.astype('<u2').tofile('train.bin')`. If not, give them "
    "llm.c's header: `np.r_[20240801, 7, len(ids), [0] * 253, ids].astype('<u4').tofile('train.bin')`."
)

Ids = NDArray[np.integer[Any]]

_MAGIC = b"jaxattn tokens\n\0"
_HEADER = struct.Struct("<16sIIQ")
_CHECKED_BYTES = 2**20  # at a time

# llm.c's header is 256 int32: a date as the magic number, a version and the count of tokens.
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_DATES = range(20240101, 20241232)

# Their headers would pass for tokens.
_CONTAINERS = {b"\x93NUMPY": "`np.save`", b"PK\x03\x04": "`torch.save` or `np.savez`"}


class Tokens(Protocol):
    """An array of ids, or `StoredTokens`."""

    def __len__(self) -> int: ...
    def __getitem__(self, part: slice, /) -> Ids: ...


class OpenFile:
    """A file that stays readable, even if its name is removed or given to another file."""

    def __init__(self, path: PathLike, descriptor: int | None = None) -> None:
        self.path = path
        with read_errors(path):
            self._descriptor = os.open(path, os.O_RDONLY) if descriptor is None else os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def read(self, start: int, stop: int) -> bytes:
        size = max(min(stop, self.size) - start, 0)
        with read_errors(self.path):
            data = os.pread(self._descriptor, size, start)
        if len(data) < size:
            raise InputError(f"{quoted(self.path)} was cut short while in use. Restore it, and start again.")
        return data


@dataclasses.dataclass(frozen=True)
class StoredTokens:
    """Tokens that are read when sliced. Mapping the file would grow the resident memory."""

    file: OpenFile
    dtype: np.dtype[Any]
    offset: int
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, part: slice, /) -> Ids:
        start, stop, step = part.indices(self.count)
        assert step == 1
        return np.frombuffer(self.file.read(self._place(start), self._place(stop)), self.dtype)

    def split(self, count: int) -> tuple[Self, Self]:
        rest = dataclasses.replace(self, offset=self._place(count), count=self.count - count)
        return dataclasses.replace(self, count=count), rest

    def _place(self, index: int) -> int:
        return self.offset + index * self.dtype.itemsize


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description:
    dtype: str
    training_tokens: int
    validation_tokens: int
    largest_id: int
    sha256: str
    """Of the tokens as uint32, so that it does not depend on their dtype."""
    tokenizer: str
    """The text of its tokenizer.json."""
    start_ids: Sequence[int] = ()
    """What stands before each document."""
    end_id: int | None = None
    """What follows each document. None for a single text, and where a line end does."""
    findings: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What the user is told of the text at each start."""
    chats: bool = False


class TokenFile(NamedTuple):
    train: StoredTokens
    validation: StoredTokens
    """Empty unless the file is ours, and its text had files that were held out."""
    description: Description | None
    """Only ours have one."""


def is_token_file(path: str, head: bytes) -> bool:
    """nanoGPT's files have no header, so only their name tells them from text."""
    named = path.lower().endswith(TOKEN_SUFFIXES)
    return named or head.startswith(_MAGIC) or _llmc_header(head)[:2] in _LLMC_DTYPES


def write_tokens(
    file: BinaryIO,
    tokenizer: Tokenizer,
    training: Iterable[Ids],
    validation: Iterable[Ids],
    start_ids: Sequence[int] = (),
    end_id: int | None = None,
    findings: Callable[[], dict[str, Any]] = dict,
    chats: bool = False,
) -> None:
    """`findings` is called once the tokens have been read."""
    shift = FLAG_BITS * chats
    dtype = np.min_scalar_type((tokenizer.vocab_size << shift) - 1).newbyteorder("<")
    digest, checksum, largest, counts = hashlib.sha256(), 0, 0, [0, 0]
    file.write(bytes(_HEADER.size))
    for split, arrays in enumerate((training, validation)):
        for ids in arrays:
            file.write(data := ids.astype(dtype).tobytes())
            checksum = zlib.crc32(data, checksum)
            digest.update(ids.astype("<u4").tobytes())
            largest = max(largest, int(ids.max(initial=0)) >> shift)
            counts[split] += len(ids)
    description = Description(
        dtype=dtype.name,
        training_tokens=counts[0],
        validation_tokens=counts[1],
        largest_id=largest,
        sha256=digest.hexdigest(),
        tokenizer=tokenizer.to_json(),
        start_ids=start_ids,
        end_id=end_id,
        findings=findings(),
        chats=chats,
    )
    place, text = file.tell(), json.dumps(dataclasses.asdict(description)).encode()
    file.write(text)
    file.seek(0)
    file.write(_HEADER.pack(_MAGIC, FORMAT_VERSION, zlib.crc32(text, checksum), place))
    file.flush()


def read_tokens(file: OpenFile) -> TokenFile:
    head = file.read(0, _HEADER.size)
    if head.startswith(_MAGIC) or os.fspath(file.path).lower().endswith(OUR_SUFFIX):
        return _read_ours(file, head)
    tokens = _read_foreign(file, head)
    return TokenFile(*tokens.split(len(tokens)), None)


def _read_ours(file: OpenFile, head: bytes) -> TokenFile:
    damaged = InputError(
        f"{quoted(file.path)} is damaged or cut short. Copy it again, or pass the text that it was made from."
    )
    magic, version, promised, place = _HEADER.unpack(head.ljust(_HEADER.size, b"\0"))
    if magic != _MAGIC or len(head) < _HEADER.size:
        raise damaged
    check_format_version(file.path, {"format_version": version}, FORMAT_VERSION)
    checksum = 0
    for start in range(_HEADER.size, file.size, _CHECKED_BYTES):
        checksum = zlib.crc32(file.read(start, start + _CHECKED_BYTES), checksum)
    if checksum != promised or place >= file.size or file.read(place, place + 2) != b'{"':
        raise damaged
    try:
        description = Description(**json.loads(file.read(place, file.size)))
        dtype = np.dtype(description.dtype).newbyteorder("<")
        count = description.training_tokens + description.validation_tokens
    except (ValueError, TypeError) as error:
        raise damaged from error
    if place != _HEADER.size + count * dtype.itemsize:
        raise damaged
    tokens = StoredTokens(file, dtype, _HEADER.size, count)
    return TokenFile(*tokens.split(description.training_tokens), description)


def _read_foreign(file: OpenFile, head: bytes) -> StoredTokens:
    name, size = quoted(file.path), file.size
    magic, version, count = _llmc_header(head)
    if magic in _LLMC_DATES:
        if (magic, version) not in _LLMC_DTYPES:
            raise InputError(
                f"{name} has an llm.c header with magic {magic} and version {version}, which is no "
                "token file that this release knows. Pass llm.c's data files, not its models or tokenizers."
            )
        dtype, offset = np.dtype(_LLMC_DTYPES[magic, version]), _LLMC_HEADER_BYTES
        if size != (expected := offset + count * dtype.itemsize):
            raise InputError(
                f"{name} has {size:,} bytes, but its header promises {count:,} tokens in "
                f"{expected:,}. Copy or make it again."
            )
    else:
        dtype, offset, count = np.dtype("<u2"), 0, size // 2
        for start, writer in _CONTAINERS.items():
            if head.startswith(start):
                raise InputError(f"{name} seems to come from {writer}, not from `tofile`. {WRITING_TOKENS}")
        if size % 2:
            raise InputError(
                f"{name} has an odd number of bytes, so it is not nanoGPT's 16-bit tokens. "
                "Make it again; if it is text, rename it to .txt."
            )
        if _has_wider_ids(file):
            raise InputError(
                f"{name} seems to hold ids of 32 or 64 bits, and without a header they are read as 16. "
                f"{WRITING_TOKENS}"
            )
    if count <= 0:
        raise InputError(f"{name} holds no tokens. Make it again.")
    return StoredTokens(file, dtype, offset, count)


def _has_wider_ids(file: OpenFile) -> bool:
    """Every second 16-bit word is then an id's upper half: 0, or nearly so for the largest vocabularies."""
    starts = {file.size * part // 8 // 4 * 4 for part in range(8)}
    blocks = [file.read(start, min(start + 2**14, file.size // 4 * 4)) for start in starts]
    lower, upper = np.frombuffer(b"".join(blocks), "<u2").reshape(-1, 2).max(axis=0, initial=0)
    return file.size >= 256 and (upper == 0 < lower or (upper < 8 and lower >= 256))


def _llmc_header(head: bytes) -> tuple[int, ...]:
    return struct.unpack("<3i", head[:12].ljust(12, b"\0"))


def nanogpt_characters(folder: Path) -> Tokenizer | None:
    """Return the character tokenizer in the meta.pkl that nanoGPT leaves beside its files, if any."""
    if not (path := folder / NANOGPT_TABLE).is_file():
        return None
    cure = "Pass a tokenizer.json with --tokenizer, or remove the file."
    try:
        characters = read_pickle(path)["itos"]
        alphabet = [characters[index] for index in range(len(characters))]
        usable = alphabet == sorted(set("".join(alphabet)))
    except (InputError, LookupError, TypeError) as error:
        reason = str(error).replace(quoted(path), "it").partition(". ")[0]  # the rest is advice on models
        raise InputError(f"{quoted(path)} is not nanoGPT's table of characters: {reason}. {cure}") from error
    if not usable:
        raise InputError(f"{quoted(path)} does not list single characters in order, as nanoGPT does. {cure}")
    return Tokenizer.for_characters(alphabet)
