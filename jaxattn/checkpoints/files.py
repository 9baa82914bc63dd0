"""Small files and whole folders: read as people save them, and written whole or not at all."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxattn.errors import CheckpointError

PathLike = str | os.PathLike[str]

MAX_JSON_BYTES = 100 * 2**20  # safetensors' own limit for a header
LFS_POINTER = b"version https://git-lfs"
# Orbax reads a path as a glob pattern, and TensorStore as UTF-8 in which a backslash is a slash.
_MISREAD_BY_ORBAX = re.compile(r"[\[*?\\\ud800-\udfff]|gs:|\.__lock")


def quoted(text: object) -> str:
    """Quote a user's name or path for a message, with control characters spelled out."""
    text = os.fspath(text) if isinstance(text, os.PathLike) else text
    shown = repr(text)
    return shown if len(shown) <= 400 else f"{shown[:200]}...{shown[-200:]}"


def listed(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if names[most:] else ""
    return ", ".join(map(quoted, names[:most])) + more


def user_path(path: object, role: str) -> Path:
    """Return a path that the user gave, with ~ expanded where it names a home."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise CheckpointError(f"The {role} is {quoted(path)}. Give a path.")
    return Path(os.path.expanduser(text))


@contextlib.contextmanager
def orbax_alias(folder: Path) -> Iterator[Path]:
    """Yield a name for the absolute `folder` that Orbax takes literally: a link to it, if need be."""
    if not _MISREAD_BY_ORBAX.search(folder.as_posix()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        (link := Path(links) / "folder").symlink_to(folder, target_is_directory=True)
        yield link


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object in UTF-8, -16 or -32, with or without a byte-order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(min(os.fstat(file.fileno()).st_size or MAX_JSON_BYTES, MAX_JSON_BYTES) + 1)
    except OSError as error:
        raise CheckpointError(f"{quoted(path)} cannot be read: {error.strerror}.") from error
    if len(data) > MAX_JSON_BYTES:
        raise CheckpointError(f"{quoted(path)} is larger than 100 MiB, which no JSON file of a model is.")
    refuse_lfs_pointer(path, data)
    return parse_json(data, quoted(path))


def parse_json(data: bytes, what: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if values.setdefault(key, value) is not value and values[key] != value:
                raise ValueError(f"the key {quoted(key)} has two values")
        return values

    try:
        value = json.loads(data, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{what} is not valid JSON: {error}. Mend it, or fetch it again.") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{what} must hold a JSON object, in braces.")
    return value


def is_lfs_pointer(path: Path, head: bytes | None = None) -> bool:
    """`head` is the start of the file, if it has been read already."""
    if head is None:
        with path.open("rb") as file:
            head = file.read(64)
    return head.removeprefix(b"\xef\xbb\xbf").startswith(LFS_POINTER)


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    if is_lfs_pointer(path, head):
        raise CheckpointError(
            f"{quoted(path)} is a Git LFS pointer, not the file that it points to. "
            "Run `git lfs pull` in that repository."
        )


def write_json(path: Path, value: dict[str, Any]) -> None:
    """Replace `path` in one step, so that a reader never sees half a file."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        draft.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
        _sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_format_version(path: Path, values: dict[str, Any], newest: int) -> None:
    version = values.get("format_version")
    if type(version) is not int or version < 1:
        raise CheckpointError(f"{quoted(path)} has no valid format_version, so jaxattn did not write it.")
    if version > newest:
        raise CheckpointError(
            f"{quoted(path)} has format version {version}, and this jaxattn reads up to version {newest}. "
            "Upgrade jaxattn."
        )


def check_destination(
    destination: PathLike, *, force: bool, markers: tuple[str, ...], spare: Sequence[PathLike | None] = ()
) -> Path:
    """Return the real path to write to, if nothing of the user's would be lost there.

    `force` replaces only a folder that holds one of the `markers`: a slip of the hand must not
    cost a home folder. Nor does it replace a folder that holds one of the paths in `spare`.
    """
    path = Path(os.path.realpath(user_path(destination, "destination")))
    try:
        if not path.exists() and not path.is_symlink():
            return path
        if os.path.ismount(path) or (os.path.exists(os.curdir) and _holds(path, Path())):
            raise CheckpointError(
                f"{quoted(destination)} is a mount point or holds the working folder, so it cannot be "
                "replaced in one step. Name a new folder inside it."
            )
        if path.is_dir() and not any(path.iterdir()):
            return path
    except OSError as error:
        raise CheckpointError(f"{quoted(destination)} cannot be written: {error.strerror}.") from error
    for kept in filter(None, spare):
        if os.path.exists(source := user_path(kept, "source")) and _holds(path, source):
            raise CheckpointError(
                f"Writing to {quoted(destination)} would destroy the source {quoted(kept)}. "
                "Choose another name."
            )
    if not force:
        raise CheckpointError(
            f"{quoted(destination)} already exists. Choose another name, or pass --force "
            "(force=True in Python) to replace it."
        )
    if not any((path / marker).is_file() for marker in markers):
        raise CheckpointError(
            f"{quoted(destination)} holds no {' or '.join(markers)}, and --force "
            "replaces only an earlier output. Remove it yourself, or choose another name."
        )
    return path


def _holds(folder: Path, path: Path) -> bool:
    """A link counts both where it lies and where it leads."""
    lies = Path(os.path.normpath(path.parent.resolve() / path.name))
    return lies.is_relative_to(folder) or path.resolve().is_relative_to(folder)


@contextlib.contextmanager
def whole_folder(
    destination: PathLike, *, force: bool, markers: tuple[str, ...], stale: tuple[str, ...] = ()
) -> Iterator[Path]:
    """Yield a folder to fill. It becomes `destination` once it is complete and on the disk.

    Of a folder that it replaces, the `markers` and what matches a pattern in `stale` go. The rest is
    the user's, such as a model card or .git, and stays.
    """
    path = check_destination(destination, force=force, markers=markers)
    stem = f".{path.name[:40]}.{uuid.uuid4().hex[:8]}"
    draft, replaced = path.with_name(f"{stem}.partial"), path.with_name(f"{stem}.replaced")
    try:
        draft.mkdir(parents=True)
        yield draft
        for entry in (*draft.rglob("*"), draft):
            _sync(entry)
        check_destination(destination, force=force, markers=markers)  # it may have appeared meanwhile
        try:
            if path.exists():
                path.rename(replaced)
            draft.rename(path)
        finally:
            if replaced.exists() and not path.exists():
                replaced.rename(path)
        if replaced.exists():
            _move_users_files(replaced, path, (*markers, *stale))
        _sync(path.parent)
        shutil.rmtree(replaced, ignore_errors=True)
    except OSError as error:
        reason = error.strerror or error
        raise CheckpointError(f"{quoted(destination)} cannot be written: {reason}.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _move_users_files(old: Path, new: Path, stale: tuple[str, ...]) -> None:
    try:
        for entry in list(old.iterdir()):
            if not any(map(entry.match, stale)) and not os.path.lexists(new / entry.name):
                entry.rename(new / entry.name)
    except OSError as error:
        raise CheckpointError(
            f"{quoted(new)} is written, but its other files could not be moved back from {quoted(old)}: "
            f"{error.strerror}. Move them yourself."
        ) from error
    _sync(new)


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
