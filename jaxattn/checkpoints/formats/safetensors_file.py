"""safetensors files. The library checks the header; the data is then mapped, not copied."""

import functools
import json
import math
import shutil
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from jaxattn.checkpoints.formats.tensor import Contents, StoredTensor, counts, require_length, view
from jaxattn.utils.files import MAX_JSON_BYTES

_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
_DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}
_DTYPES |= {"I8": "int8", "U8": "uint8", "I32": "int32", "I64": "int64"}
_LENGTH_BYTES = 8


def read_safetensors(path: Path, data: memoryview) -> Contents:
    start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    if start > MAX_JSON_BYTES:
        raise ValueError(f"its header claims to be {start:,} bytes long")
    require_length(path, data, start, "its header alone")
    # The library keeps the offsets to itself, and does not say when a file is merely short.
    entries = json.loads(bytes(data[_LENGTH_BYTES:start]))
    entries.pop("__metadata__", None)
    end = start + max((counts(entry["data_offsets"])[1] for entry in entries.values()), default=0)
    require_length(path, data, end, "its last tensor")
    try:
        with safetensors.safe_open(path, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(str(error)) from error

    tensors = {}
    for name, entry in entries.items():
        shape, (first, last) = counts(entry["shape"]), entry["data_offsets"]
        if (dtype := _DTYPES.get(entry["dtype"])) and math.prod(shape):
            read = functools.partial(view, data[start + first : start + last], dtype, shape)
            tensors[name] = StoredTensor(dtype, shape, read)
        else:
            tensors[name] = StoredTensor(dtype or entry["dtype"], shape)
    return Contents(tensors)


def write_safetensors(path: Path, tensors: dict[str, np.ndarray], *, mode_of: Path) -> None:
    try:
        safetensors.numpy.save_file(tensors, path, {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    shutil.copymode(mode_of, path)  # the library lets only its owner read it
