"""What the readers share: mapped files, checked views of them, and the error for a damaged file."""

import contextlib
import dataclasses
import io
import math
import mmap
import os
import struct
import weakref
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxattn.errors import CheckpointError, InputError
from jaxattn.utils.files import read_errors, refuse_lfs_pointer
from jaxattn.utils.terminal import quoted

Shape = tuple[int, ...]

FLOATS: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
    "float64": np.dtype(np.float64),
}
_OF_CODES = ("float8_e4m3fn", "float8_e8m0fnu", "int8", "uint8", "int32", "int64")
READABLE = FLOATS | {name: np.dtype(name) for name in _OF_CODES}
MAX_RANK = 8
_SMALL_TENSOR = 2**20
# What Python raises when bytes or decoded values are not what the format promises.
_SIGNS_OF_DAMAGE = (
    *(ArithmeticError, AttributeError, EOFError, LookupError, RuntimeError, TypeError, ValueError),
    *(DeprecationWarning, struct.error, zipfile.BadZipFile),
)


def _unreadable() -> np.ndarray:
    raise CheckpointError("Only tensors of floats can be read as weights.")


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A tensor that has not been read yet. One that is not of `READABLE`, such as a mask, has no `read`."""

    dtype: str
    shape: Shape
    read: Callable[[], np.ndarray] = _unreadable


@dataclasses.dataclass(frozen=True)
class Contents:
    """A checkpoint's state dict, any model settings stored with it, and what else it held."""

    tensors: dict[str, StoredTensor]
    settings: dict[str, Any] | None = None
    skipped: tuple[str, ...] = ()


def truncated(path: Path, detail: str) -> CheckpointError:
    return CheckpointError(f"{quoted(path)} is truncated: {detail}. Download or copy it again.")


def require_length(path: Path, data: memoryview, needed: int, by: str) -> None:
    if len(data) < needed:
        raise truncated(path, f"it has {len(data):,} bytes, and {by} needs {needed:,}")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report any failure to interpret the bytes of `path` as damage to that file."""
    try:
        with read_errors(path):
            yield
    except InputError:
        raise
    except _SIGNS_OF_DAMAGE as error:
        reason = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        reason = "".join(c if c.isprintable() else repr(c)[1:-1] for c in reason[:300])
        raise CheckpointError(f"{quoted(path)} is damaged ({reason}). Download or save it again.") from error


def map_file(path: Path) -> memoryview:
    """Map `path` read-only: its pages belong to the file cache, not to this process."""
    with read_errors(path), path.open("rb") as file:
        if not (head := file.read(64)):
            raise truncated(path, "it is empty")
        refuse_lfs_pointer(path, head)
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def shard_path(index: Path, name: str) -> Path:
    """Return the file that an index names, which must exist in or below the index's folder."""
    if Path(name).anchor or ".." in Path(name).parts:
        raise CheckpointError(f"{quoted(index)} names the shard {quoted(name)}, which is outside its folder.")
    if not os.path.isfile(path := index.parent / name):
        raise CheckpointError(
            f"The shard {quoted(name)}, which {quoted(index)} lists, is missing. Download or copy it there."
        )
    return path


def counts(values: Any) -> Shape:
    """Return `values` as sizes, offsets or strides."""
    if not isinstance(values, tuple | list) or len(values) > MAX_RANK:
        raise ValueError(f"a shape is no list of at most {MAX_RANK} sizes")
    if not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise ValueError("a size or an offset is negative, absurd or no whole number")
    return tuple(values)


def view(
    data: memoryview, dtype: str, shape: Shape, *, offset: int = 0, strides: Sequence[int] | None = None
) -> np.ndarray:
    """View `data` as a tensor, which must lie inside it. Offset and strides count elements."""
    item = READABLE[dtype].itemsize
    available = len(data) // item
    if strides is None:
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if 0 in shape:
        return np.empty(shape, READABLE[dtype])
    # With a stride of 0, a few bytes could claim any size.
    if last >= available or math.prod(shape) > max(available, _SMALL_TENSOR):
        raise ValueError(f"a tensor claims the shape {list(shape)}, and its data has {available} values")
    byte_strides = [stride * item if size > 1 else item for size, stride in zip(shape, strides, strict=True)]
    array = np.ndarray(shape, READABLE[dtype], data, offset * item, byte_strides)
    _unmap_after(array, data.obj)
    return array


def _unmap_after(array: np.ndarray, mapping: object) -> None:
    """Pages that were read stay resident, as a second copy of the model. Let them go with the last view."""
    if isinstance(mapping, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        base = np.frombuffer(mapping, np.uint8).ctypes.data
        start, end = (address - base for address in np.lib.array_utils.byte_bounds(array))
        start -= start % mmap.PAGESIZE
        weakref.finalize(array, _unmap, mapping, start, end - start).atexit = False


def _unmap(mapping: mmap.mmap, start: int, length: int) -> None:
    with contextlib.suppress(OSError):  # such as for locked pages
        mapping.madvise(mmap.MADV_DONTNEED, start, length)


class Window(io.RawIOBase):
    """A file over mapped bytes. Asking it for an absurd length allocates only what is there."""

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.position = 0

    def read(self, size: int | None = -1) -> bytes:
        end = len(self.data) if size is None or size < 0 else self.position + size
        chunk = bytes(self.data[self.position : end])
        self.position += len(chunk)
        return chunk

    def readline(self, size: int | None = -1) -> bytes:
        """Return one line of a pickle, which is a name or a number and so is short."""
        line, newline, _ = bytes(self.data[self.position : self.position + 1024]).partition(b"\n")
        return self.read(len(line) + len(newline))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, len(self.data))[whence])
        return self.position

    def tell(self) -> int:
        return self.position

    def seekable(self) -> bool:
        return True
