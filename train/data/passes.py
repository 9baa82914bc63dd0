"""What tokenising texts and chats share: the cache's key, and the display of a pass over the files."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from rich import progress

from jaxattn.errors import InputError
from jaxattn.utils.files import read_chunks
from jaxattn.utils.terminal import quoted, say

from ..runs.progress import bar_console
from .formats import OnRead
from .paths import DataFiles

_ANNOUNCED_BYTES = 2**24  # a smaller text is done before a reader of the log would wonder


def content_key(files: DataFiles, rules: list[Any], entry_of: Callable[[str, str], list[Any]]) -> str:
    """A hash of the content. Times and sizes miss changes, and differ between copies.

    `entry_of` gives what counts of a file, from its path and the hash of its bytes.
    """
    key = hashlib.sha256(json.dumps(rules).encode())
    with reading_progress("Reading", files) as on_read:
        for path in files:
            content = hashlib.sha256()
            for data in read_chunks(path, on_read):
                content.update(data)
            key.update(json.dumps([files.is_held_out(path), *entry_of(path, content.hexdigest())]).encode())
    return key.hexdigest()[:32]


@contextlib.contextmanager
def tokenising(files: DataFiles, key: str, key_now: Callable[[], str]) -> Iterator[None]:
    if (size := _size(files)) >= _ANNOUNCED_BYTES:
        say(f"Tokenising {size / 1e6:,.0f} MB of text...")
    yield
    if key_now() != key:
        raise InputError(
            f"{quoted(files.name)} changed while it was tokenised. Start again once it is complete."
        )


@contextlib.contextmanager
def reading_progress(activity: str, files: DataFiles) -> Iterator[OnRead]:
    console = bar_console()
    if not console.is_interactive:
        yield lambda size: None
        return
    columns = progress.BarColumn(bar_width=20), progress.DownloadColumn(), progress.TransferSpeedColumn()
    with progress.Progress(
        activity, *columns, progress.TimeRemainingColumn(), console=console, transient=True
    ) as bar:
        task = bar.add_task(activity, total=_size(files))
        yield lambda size: bar.advance(task, size)


def _size(files: DataFiles) -> int:
    return sum(map(os.path.getsize, files))
