"""Output folders: written whole or not at all, and never over anything of the user's."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxattn.checkpoints.files import PathLike, sync, user_path
from jaxattn.errors import CheckpointError
from jaxattn.quoting import quoted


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
        # A rename needs no right to the folder itself, so nothing else would stop it.
        if path.is_dir() and not os.access(path, os.W_OK):
            raise PermissionError("it is write-protected")
        if path.is_dir() and not any(path.iterdir()):
            return path
    except OSError as error:
        raise _unwritable(destination, error) from error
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
    the user's, such as a model card or .git, and stays. An OSError is reported under the destination's name.
    """
    path = check_destination(destination, force=force, markers=markers)
    stem = f".{path.name[:40]}.{uuid.uuid4().hex[:8]}"
    draft, replaced = path.with_name(f"{stem}.partial"), path.with_name(f"{stem}.replaced")
    try:
        draft.mkdir(parents=True)
        _copy_access(path, draft)
        yield draft
        for entry in (*draft.rglob("*"), draft):
            sync(entry)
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
        sync(path.parent)
        shutil.rmtree(replaced, ignore_errors=True)
    except OSError as error:
        raise _unwritable(destination, error) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _copy_access(old: Path, new: Path) -> None:
    """A private folder stays private, and a team's stays the team's. The mode is meant for that group."""
    if os.name == "posix":
        with contextlib.suppress(OSError):  # there is no old one, or the file system has no modes
            os.chown(new, -1, old.stat().st_gid)
            shutil.copymode(old, new)


def _unwritable(destination: PathLike, error: OSError) -> CheckpointError:
    return CheckpointError(
        f"{quoted(destination)} cannot be written: {error.strerror or error}. "
        "Mend that, or choose another place."
    )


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
    sync(new)
