"""The files that `--data` names. There may be millions, so they are walked anew each time, never listed."""

import dataclasses
import fnmatch
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import PurePath

from jaxattn.cli.terminal import say
from jaxattn.errors import InputError
from jaxattn.quoting import quoted

from .metrics import METRICS_FILE
from .text import TEXT_SUFFIXES, refuse_other_formats, suffix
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
    """Paths are strings: pathlib interns each name, and Python 3.12 never frees those."""

    root: str
    pattern: tuple[str, ...] = ()
    """A glob's parts below `root`."""
    suffixes: tuple[str, ...] | None = None
    has_validation: bool = False

    def __iter__(self) -> Iterator[str]:
        paths = _matches(self.root, self.pattern, frozenset())
        return (path for path in paths if self.suffixes is None or suffix(path) in self.suffixes)

    def split(self, *, held_out: bool) -> Iterator[str]:
        if not self.has_validation:
            return iter(() if held_out else self)
        return (path for path in self if self.is_held_out(path) == held_out)

    def is_held_out(self, path: str) -> bool:
        if not self.has_validation:
            return False
        *folders, name = path.removeprefix(self.root).split(os.sep)
        return bool(_VALIDATION.search(os.path.splitext(name)[0])) or any(map(_VALIDATION.fullmatch, folders))


def find_files(data: str) -> DataFiles:
    path = os.path.expanduser(data)
    if os.path.isdir(path):
        files = _in_folder(data, path)
    elif os.path.exists(path):
        return DataFiles(path)
    else:
        parts = PurePath(path).parts
        # A folder that exists is no pattern, though its name may have brackets.
        fixed = max(n for n in range(len(parts) or 1) if n == 0 or os.path.isdir(os.path.join(*parts[:n])))
        fixed += len(list(itertools.takewhile(lambda part: not _WILDCARD.search(part), parts[fixed:])))
        files = DataFiles(os.path.join("", *parts[:fixed]), parts[fixed:])
        if not any(files):
            raise InputError(f"No file matches {quoted(data)}. Check the path that --data names.")
    named = dataclasses.replace(files, has_validation=True)
    if any(named.split(held_out=False)) and any(named.split(held_out=True)):
        files = named
        say(f"Held out for validation, by name: {_counted(files.split(held_out=True))}.")
    say(f"Training on {_counted(files.split(held_out=False))}.")
    return files


def _counted(paths: Iterator[str]) -> str:
    first, more = quoted(next(paths)), sum(1 for _ in paths)
    return f"{first} and {more:,} more" if more else first


def _in_folder(data: str, folder: str) -> DataFiles:
    if any(tokens := DataFiles(folder, ("*",), TOKEN_SUFFIXES)):
        if text := next(iter(DataFiles(folder, ("*",), TEXT_SUFFIXES)), None):
            say(f"Only the folder's token files are read, and no text like {quoted(text)}.")
        return tokens
    others = (path for path in DataFiles(folder, ("**",)) if suffix(path) not in TEXT_SUFFIXES)
    if any(texts := DataFiles(folder, ("**",), TEXT_SUFFIXES)):
        if other := next(others, None):
            say(
                f"Only the folder's {', '.join(TEXT_SUFFIXES)} files are read, and none like {quoted(other)}."
            )
        return texts
    if below := next(iter(DataFiles(folder, ("**",), TOKEN_SUFFIXES)), None):
        pattern = os.path.join(data, "**", f"*{os.path.splitext(below)[1]}")
        raise InputError(
            f"The folder {quoted(data)} has token files only in subfolders, such as {quoted(below)}. "
            f"To read them all, pass --data {quoted(pattern)}."
        )
    for path in others:
        refuse_other_formats(path)
    raise InputError(
        f"The folder {quoted(data)} holds no {', '.join(TOKEN_SUFFIXES + TEXT_SUFFIXES)} files. "
        "Name others with a glob in quotes, such as 'notes/*.md'."
    )


def _matches(path: str, pattern: tuple[str, ...], above: frozenset[str]) -> Iterator[str]:
    """`glob.iglob` has no order, passes over folders that it may not read, and follows links in circles."""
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
    """With `--data .`, a run's metrics or a model's merges.txt would be data."""
    marked = any(all(os.path.isfile(os.path.join(folder, name)) for name in names) for names in _NOT_DATA)
    return not marked and os.path.basename(folder) != "lost+found"  # which only root may read


def _entries(folder: str, pattern: str, *, folders: bool) -> Iterator[str]:
    """Its folders or its files. As in a shell, only a pattern that starts with a dot matches hidden ones."""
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
