"""Files of `torch.save`: the zip archive, and the bare pickles that came before it."""

import dataclasses
import functools
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from jaxattn.checkpoints.formats.pickles import PersistentId, Record, Unpickler, as_mapping, as_settings
from jaxattn.checkpoints.formats.tensor import (
    READABLE,
    Contents,
    StoredTensor,
    Window,
    counts,
    reading,
    require_length,
    truncated,
    view,
)
from jaxattn.errors import CheckpointError
from jaxattn.utils.terminal import quoted

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C

_STORAGE_TYPES = {
    "BFloat16Storage": ("bfloat16", 2),
    "HalfStorage": ("float16", 2),
    "FloatStorage": ("float32", 4),
    "DoubleStorage": ("float64", 8),
    "BoolStorage": ("bool", 1),
    "ByteStorage": ("uint8", 1),
    "UntypedStorage": ("uint8", 1),
    "CharStorage": ("int8", 1),
    "ShortStorage": ("int16", 2),
    "IntStorage": ("int32", 4),
    "LongStorage": ("int64", 8),
    "ComplexFloatStorage": ("complex64", 8),
    "ComplexDoubleStorage": ("complex128", 16),
}
_TENSOR_MAKERS = ("torch._utils._rebuild_", "torch._tensor._rebuild_")
_SETTINGS_KEYS = ("model_args", "model_config", "config", "hyper_parameters", "hparams", "args")
_USUAL_KEYS = ("", "state_dict", "model", "model_state_dict", "model_state", "module", "net")
_OPTIMIZER = re.compile(r"(^|[._])(opt|optim|optimizers?)([._]|$)")
_AVERAGE = re.compile(r"(^|[._])(ema|swa|averaged?)([._]|$)")
_MAX_NESTING = 8
_LOCAL_HEADER = struct.Struct("<4s22xHH")


@dataclasses.dataclass
class _Storage:
    data: memoryview
    checksum: int = 0  # 0: there is none, or it has been verified

    def verify(self) -> None:
        if self.checksum and zlib.crc32(self.data) != self.checksum:
            raise ValueError("its data does not match its checksum")
        self.checksum = 0


_Storages = Callable[[str], _Storage]


def read_zip(path: Path, data: memoryview) -> Contents:
    return _contents(path, *_open_zip(path, data))


def read_lone_tensor(path: Path, data: memoryview) -> StoredTensor:
    """Read a zip archive that holds one tensor, and lies somewhere in the file `path`."""
    return _tensor(path, *_open_zip(path, data))


def _open_zip(path: Path, data: memoryview) -> tuple[Any, _Storages]:
    try:
        members = zipfile.ZipFile(cast(IO[bytes], Window(data))).infolist()
    except zipfile.BadZipFile as error:
        raise truncated(path, "the zip directory at its end is missing or damaged") from error
    by_name = {member.filename.partition("/")[2]: member for member in members}
    if "constants.pkl" in by_name or "data.pkl" not in by_name:
        raise CheckpointError(
            f"{quoted(path)} is a zip archive, but not one of torch.save. Unpack it, or if it is "
            "TorchScript, save the model's state dict."
        )

    @functools.cache
    def member_of(name: str) -> _Storage:
        member = by_name[name]
        if member.compress_type != zipfile.ZIP_STORED:
            raise CheckpointError(
                f"{quoted(path)} has been compressed, which torch.save never does. Use the original file."
            )
        (header,) = counts([member.header_offset])
        magic, name_length, extra_length = _LOCAL_HEADER.unpack_from(data, header)
        start = header + _LOCAL_HEADER.size + name_length + extra_length
        if magic != ZIP_MAGIC or start + member.file_size > len(data):
            raise ValueError(f"the member {quoted(name)} is not where the zip directory says")
        return _Storage(data[start : start + member.file_size], member.CRC)

    if "byteorder" in by_name and bytes(member_of("byteorder").data[:8]) == b"big":
        raise _big_endian(path)
    pickle = member_of("data.pkl")
    pickle.verify()
    return Unpickler(Window(pickle.data), path).load(), lambda key: member_of(f"data/{key}")


def read_legacy(path: Path, data: memoryview) -> Contents:
    stream = Window(data)
    unpickler = Unpickler(stream, path)
    _magic, _version, system, value, keys = (unpickler.load() for _ in range(5))
    if not system["little_endian"]:
        raise _big_endian(path)
    ids = (_storage_id(found) for found in unpickler.persistent_ids if found.fields[0] == "storage")
    item_sizes = {key: item_size for key, _, item_size in ids}
    storages, position = {}, stream.tell()
    for key in map(_storage_key, keys):
        start = position + 8
        position = start + int.from_bytes(data[position:start], "little") * item_sizes[key]
        require_length(path, data, position, "one of its tensors")
        storages[key] = _Storage(data[start:position])
    if position < len(data):
        raise ValueError(f"{len(data) - position:,} bytes follow its last tensor")
    return _contents(path, value, storages.__getitem__)


def _big_endian(path: Path) -> CheckpointError:
    return CheckpointError(f"{quoted(path)} is big-endian, which is not supported. Save it as safetensors.")


def _storage_key(key: Any) -> str:
    if not isinstance(key, str):
        raise ValueError("a storage's key is no string")
    return key


def _storage_id(storage: PersistentId) -> tuple[str, str, int]:
    """Return a storage's key, dtype and item size."""
    _, kind, key, _device, _count, *part_of_another = storage.fields
    if any(part is not None for part in part_of_another):
        raise ValueError("a storage is a view of another, as before PyTorch 0.4")
    return _storage_key(key), *_STORAGE_TYPES[kind.name.rpartition(".")[2]]


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Record) and value.name.startswith(_TENSOR_MAKERS)


def _tensor(path: Path, record: Record, storages: _Storages) -> StoredTensor:
    if "._rebuild_parameter" in record.name:
        return _tensor(path, record.args[0], storages)
    if record.name.endswith("._rebuild_from_type_v2"):  # a tensor with attributes, or of a subclass
        return _tensor(path, Record(record.args[0].name, record.args[2]), storages)
    if not record.name.startswith("torch._utils._rebuild_tensor"):
        raise CheckpointError(
            f"{quoted(path)} holds a tensor made by {quoted(record.name)}, such as a sharded or quantised "
            "one. Save a full state dict of plain tensors, or use torch.distributed.checkpoint."
        )
    storage_id, offset, shape, strides, *rest = record.args
    key, dtype, _ = _storage_id(storage_id)
    extras = rest[2:]  # after requires_grad and the hooks
    if record.name.endswith("_v3"):
        dtype = extras.pop(0).name.removeprefix("torch.")
    if dtype not in READABLE:
        return StoredTensor(dtype, counts(shape))
    storage = storages(key)
    array = functools.partial(
        view, storage.data, dtype, counts(shape), offset=counts([offset])[0], strides=counts(strides)
    )
    negated = bool(extras and extras[0] and extras[0].get("neg"))  # PyTorch can negate a view lazily

    def read() -> np.ndarray:
        with reading(path):
            storage.verify()
        return -array() if negated else array()

    return StoredTensor(dtype, array().shape, read)


def _contents(path: Path, value: Any, storages: _Storages) -> Contents:
    top = (
        {str(i): item for i, item in enumerate(value)}
        if isinstance(value, list | tuple)
        else as_mapping(value)
    )
    if top is None:
        kind = getattr(value, "name", type(value).__name__)
        raise CheckpointError(
            f"{quoted(path)} holds a {quoted(kind)}, not a state dict. Save `model.state_dict()` instead."
        )
    dicts = _nested_dicts(top)
    groups = {
        key: names
        for key, entries in dicts.items()
        if (names := [name for name, item in entries.items() if isinstance(name, str) and _is_tensor(item)])
    }
    key, skipped = choose_state_dict(path, groups)
    for name, item in dicts[key].items():
        if isinstance(name, str) and name.endswith(("weight", "bias")) and not _is_tensor(item):
            kind = getattr(item, "name", type(item).__name__)
            raise CheckpointError(
                f"{quoted(name)} in {quoted(path)} is a {quoted(kind)}, not a tensor. "
                "Save a full state dict of plain tensors."
            )
    tensors = {name: _tensor(path, dicts[key][name], storages) for name in groups[key]}
    return Contents(tensors, _model_settings(top), skipped)


def choose_state_dict(path: Path, groups: Mapping[str, Collection[str]]) -> tuple[str, tuple[str, ...]]:
    """Return the key of the model's dict, and the top-level keys of the others that hold tensors.

    `groups` gives the tensors' names in each dict, by its dotted key; the outermost has the key "".
    """
    models = [
        key
        for key, names in groups.items()
        if not _OPTIMIZER.search(key) and any(name.endswith("weight") for name in names)
    ]
    if not models:
        raise CheckpointError(f"{quoted(path)} holds no model weights. Give the file with the state dict.")
    usual = [key for key in models if key.rpartition(".")[2] in _USUAL_KEYS and not _AVERAGE.search(key)]
    if len(candidates := usual or models) > 1:
        raise CheckpointError(
            f"{quoted(path)} holds several state dicts, among them {quoted(candidates[0])} and "
            f"{quoted(candidates[1])}. Save the one you want in a file of its own."
        )
    others = {key if key in models else key.partition(".")[0] for key in groups if key != candidates[0]}
    return candidates[0], tuple(sorted(others - {""}))


def _nested_dicts(top: Mapping[Any, Any]) -> dict[str, Mapping[Any, Any]]:
    """Return every dict that string keys lead to, by its dotted key."""
    found, seen = {"": top}, {id(top)}
    level = [("", top)]
    for _ in range(_MAX_NESTING):
        parents, level = level, []
        for prefix, entries in parents:
            for key, item in entries.items():
                if isinstance(key, str) and key and id(item) not in seen and (inner := as_mapping(item)):
                    seen.add(id(item))
                    found[prefix + key[:200]] = inner
                    level.append((f"{prefix}{key[:200]}.", inner))
    return found


def _model_settings(top: Mapping[Any, Any]) -> dict[str, Any] | None:
    """Return the model's sizes, where nanoGPT, Lightning and their like keep them."""
    for key in _SETTINGS_KEYS:
        if isinstance(outer := as_settings(top.get(key)), dict):
            for settings in (outer, *(outer.get(inner) for inner in _SETTINGS_KEYS)):
                if isinstance(settings, dict) and _describes_a_model(settings):
                    return settings
    return None


def _describes_a_model(settings: dict[str, Any]) -> bool:
    signs = ({"model_type", "n_embd"}, {"model_type", "hidden_size"}, {"n_embd", "block_size"})
    return "vocab_size" in settings and any(keys <= settings.keys() for keys in (*signs, {"dim", "n_heads"}))
