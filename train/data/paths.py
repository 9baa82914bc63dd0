"""The files that `--data` names. There may be millions, so they are walked anew each time, never listed."""

import dataclasses
import fnmatch
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Literal

from jaxattn.errors import InputError
from jaxattn.utils.terminal import listed, quoted, say

from ..runs.metrics import METRICS_FILE
from .formats import FORMATS, refuse_other_formats, suffix, without_compression
from .reader import FIRST_SUFFIXES, Reader
from .token_files import TOKEN_SUFFIXES

# Latin letters and their accents, so that "Valéry" is one word. Chinese has no spaces to set "val" apart.
_LETTER = r"[a-zÀ-ÖØ-öø-\u024f\u0300-\u036f\u1e00-\u1eff]"
_VALIDATION = re.compile(rf"(?<!{_LETTER})(val|valid|validation)(?!{_LETTER})", re.IGNORECASE)
_WILDCARD = re.compile(r"[*?[]")
# The files that mark a run, a converted model, a tokenizer of transformers, and a virtual environment.
_NOT_DATA = (
    ("run.json", METRICS_FILE),
    ("jaxattn.json",),
    ("tokenizer_config.json",),
    ("merges.txt", "vocab.json"),
    ("pyvenv.cfg",),
)


@dataclasses.dataclass(frozen=True)
class DataFiles:
    """What one `--data` names. Paths are strings: pathlib interns each name, and 3.12 never frees those."""

    name: str
    root: str
    pattern: tuple[str, ...] = ()
    """A glob's parts below `root`."""
    suffixes: tuple[str, ...] | None = None
    passed_over: frozenset[str] = frozenset()
    held_out: Literal["none", "named", "all"] = "none"

    def __iter__(self) -> Iterator[str]:
        return filter(self._is_wanted, _matches(self.root, self.pattern, frozenset()))

    def split(self, *, held_out: bool) -> Iterator[str]:
        if held_out and self.held_out == "none":
            return iter(())
        return (path for path in self if self.is_held_out(path) == held_out)

    def path_of(self, number: int) -> str:
        return next(itertools.islice(self, number, None))

    def is_held_out(self, path: str) -> bool:
        if self.held_out != "named":
            return self.held_out == "all"
        *folders, name = (path.removeprefix(self.root) or os.path.basename(path)).split(os.sep)
        return bool(_VALIDATION.search(os.path.splitext(name)[0])) or any(map(_VALIDATION.fullmatch, folders))

    def _is_wanted(self, path: str) -> bool:
        if self.suffixes is None:
            return True
        # `unzstd` and `gunzip -k` leave the archive beside its content.
        is_unpacked = (content := without_compression(path)) != path and os.path.exists(content)
        return path.lower().endswith(self.suffixes) and path not in self.passed_over and not is_unpacked


def find_files(names: Sequence[str], reader: Reader, *, has_other_data: bool = False) -> list[DataFiles]:
    """A place that is named twice counts once."""
    distinct = {os.path.realpath(os.path.expanduser(name)): name for name in names}
    found = [_with_held_out(files_named(name, reader)) for name in distinct.values()]
    if not has_other_data and all(files.held_out == "all" for files in found):  # nothing else to train on
        found = [_with_held_out(files, whole=False) for files in found]
    for files in found:
        if any(files.split(held_out=True)):
            say(f"Held out for validation, by name: {_counted(files.split(held_out=True))}.")
        if files.held_out != "all" and (files.pattern or len(found) > 1):
            say(f"Training on {_counted(files.split(held_out=False))}.")
    return found


def files_named(data: str, reader: Reader) -> DataFiles:
    path = os.path.expanduser(data)
    if os.path.isdir(path):
        return _in_folder(data, path, reader)
    if os.path.exists(path):
        return DataFiles(data, path)
    parts = PurePath(path).parts
    # A folder that exists is no pattern, though its name may have brackets.
    fixed = max(n for n in range(len(parts) or 1) if n == 0 or os.path.isdir(os.path.join(*parts[:n])))
    fixed += len(list(itertools.takewhile(lambda part: not _WILDCARD.search(part), parts[fixed:])))
    files = DataFiles(data, os.path.join("", *parts[:fixed]), parts[fixed:])
    if not any(files):
        raise InputError(f"No file matches {quoted(data)}. Check the path that --data names.")
    return files


def _with_held_out(files: DataFiles, *, whole: bool = True) -> DataFiles:
    """With `whole`, all of the files may be held out, by their own names or by their folder's."""
    named = dataclasses.replace(files, held_out="named")
    trains = any(named.split(held_out=False))
    if whole and (not trains or _VALIDATION.fullmatch(os.path.basename(os.path.normpath(files.root)))):
        return dataclasses.replace(files, held_out="all")
    return (
        named if trains and any(named.split(held_out=True)) else dataclasses.replace(files, held_out="none")
    )


def _counted(paths: Iterator[str]) -> str:
    first, more = quoted(next(paths)), sum(1 for _ in paths)
    return f"{first} and {more:,} more" if more else first


def _in_folder(data: str, folder: str, reader: Reader) -> DataFiles:
    def files(pattern: str, suffixes: tuple[str, ...] | None = None) -> DataFiles:
        return DataFiles(data, folder, (pattern,), suffixes)

    kinds = [name for name in FORMATS if name in reader.suffixes]
    if any(tokens := files("*", TOKEN_SUFFIXES)):
        if text := next(iter(files("*", reader.suffixes)), None):
            say(f"Only the folder's token files are read, and no text like {quoted(text)}.")
        return tokens
    others = (path for path in files("**") if not path.lower().endswith(reader.suffixes))
    if any(texts := files("**", reader.suffixes)):
        if other := next(others, None):
            say(f"Only the folder's {', '.join(kinds)} files are read, and none like {quoted(other)}.")
        return _without_metadata(texts, reader)
    if below := next(iter(files("**", TOKEN_SUFFIXES)), None):
        pattern = os.path.join(data, "**", f"*{os.path.splitext(below)[1]}")
        raise InputError(
            f"The folder {quoted(data)} has token files only in subfolders, such as {quoted(below)}. "
            f"To read them all, pass --data {quoted(pattern)}."
        )
    for path in others:
        refuse_other_formats(path)
    raise InputError(
        f"The folder {quoted(data)} holds no {', '.join([*TOKEN_SUFFIXES, *kinds])} files. "
        "Name others with a glob in quotes, such as 'notes/*.md'."
    )


def _without_metadata(files: DataFiles, reader: Reader) -> DataFiles:
    """Skip tables and JSON without the text field, such as a dataset_info.json or a metadata.csv."""
    tables = (path for path in files if suffix(path) not in FIRST_SUFFIXES and os.path.isfile(path))
    lacking = [path for path in tables if reader.lacks_field(path)]
    rest = dataclasses.replace(files, passed_over=frozenset(lacking))
    if not lacking or not any(rest):  # with nothing else to read, the reader names the fault
        return files
    say(f"Passed over for lack of a field {quoted(reader.text_field)}: {listed(lacking)}.")
    return rest


def _matches(path: str, pattern: tuple[str, ...], above: frozenset[str]) -> Iterator[str]:
    """A glob. `glob.iglob` has no order, silently skips unreadable folders, and follows links in circles."""
    if not pattern:
        if os.path.lexists(path) and not os.path.isdir(path):  # reading a broken link will name it
            yield path
        return
    first, rest = pattern[0], pattern[1:]
    if not _WILDCARD.search(first):
        yield from _matches(os.path.join(path, first), rest, above)
    elif first != "**":
        for found in _entries(path, first, folders=bool(rest)):
            yield from _matches(found, rest, above) if rest else [found]
    elif (real := os.path.realpath(path)) not in above:
        yield from _matches(path, rest or ("*",), above)
        for found in _entries(path, "*", folders=True):
            if _may_hold_data(found):
                yield from _matches(found, pattern, above | {real})


def _may_hold_data(folder: str) -> bool:
    """Skip runs, models and virtual environments, whose files `--data .` would take for text."""
    marked = any(all(os.path.isfile(os.path.join(folder, name)) for name in names) for names in _NOT_DATA)
    return not marked and os.path.basename(folder) != "lost+found"  # which only root may read


def _entries(folder: str, pattern: str, *, folders: bool) -> Iterator[str]:
    """The matching subfolders or files. As in a shell, hidden ones need a pattern with a dot."""
    try:
        with os.scandir(folder or os.curdir) as entries:
            names = fnmatch.filter((entry.name for entry in entries if entry.is_dir() == folders), pattern)
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise InputError(f"The folder {quoted(folder)} cannot be read: {error.strerror}.") from error
    for name in sorted(names):
        if pattern.startswith(".") or not name.startswith("."):
            yield os.path.join(folder, name)
