"""From text files to a token file, which is named after all that decides its tokens."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from rich import progress

from jaxattn.checkpoints.files import read_chunks
from jaxattn.cli.terminal import say
from jaxattn.errors import InputError
from jaxattn.quoting import quoted
from jaxattn.tokenizer import Tokenizer

from .data_files import DataFiles
from .documents import check_end_id
from .progress import bar_console
from .text import Document, ending_with_a_line_end, is_json_lines, read_documents
from .token_cache import cached_tokens
from .token_files import FORMAT_VERSION, TokenFile, write_tokens
from .tokenising import characters_in, encode_documents

_RULES = 1  # raise it with any change that gives the same files other tokens
_ANNOUNCED_BYTES = 2**24  # a smaller text is done before a reader of the log would wonder

type _OnRead = Callable[[int], None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Text:
    name: str
    files: DataFiles
    size: int
    """In bytes."""
    text_field: str
    tokenizer: Tokenizer | None
    """None stands for the text's own characters."""
    end_id: int | None
    """What follows each document; None for a line end."""

    def tokens(self) -> tuple[TokenFile, Path | None]:
        key = self._key()
        return cached_tokens(key, lambda file: self._write(file, key))

    def _key(self) -> str:
        """By content: times and sizes miss some changes, and differ between copies."""
        tokenizer = self.tokenizer and self.tokenizer.to_json()
        key = hashlib.sha256(json.dumps([FORMAT_VERSION, _RULES, tokenizer, self.end_id]).encode())
        with self._progress("Reading") as on_read:
            for path in self.files:
                content = hashlib.sha256()
                for data in read_chunks(path, on_read):
                    content.update(data)
                field = self.text_field if is_json_lines(path) else None
                key.update(json.dumps([self.files.is_held_out(path), field, content.hexdigest()]).encode())
        return key.hexdigest()[:32]

    def _write(self, file: BinaryIO, key: str) -> None:
        if self.size >= _ANNOUNCED_BYTES:
            say(f"Tokenising {self.size / 1e6:,.0f} MB of text...")
        tokenizer = self.tokenizer
        if tokenizer is None:
            with self._progress("Finding characters") as on_read:
                tokenizer = Tokenizer.for_characters(characters_in(itertools.chain(*self._splits(on_read))))
        if self.end_id is not None:
            check_end_id(self.end_id, tokenizer.vocab_size)
        with self._progress("Tokenising") as on_read:
            training, validation = self._splits(on_read)
            write_tokens(
                file,
                tokenizer,
                encode_documents(tokenizer, training, self._end_id(held_out=False)),
                encode_documents(tokenizer, validation, self._end_id(held_out=True)),
            )
        if self._key() != key:
            raise InputError(
                f"{quoted(self.name)} changed while it was tokenised. Start again once it is complete."
            )

    def _splits(self, on_read: _OnRead) -> tuple[Iterator[Document], Iterator[Document]]:
        training = self._not_blank(self._documents(on_read, held_out=False))
        return training, self._documents(on_read, held_out=True)

    def _documents(self, on_read: _OnRead, *, held_out: bool) -> Iterator[Document]:
        add_line_ends = self.end_id is None and self._is_several(held_out=held_out)
        for path in self.files.split(held_out=held_out):
            documents = read_documents(path, self.text_field, on_read)
            yield from map(ending_with_a_line_end, documents) if add_line_ends else documents

    def _end_id(self, *, held_out: bool) -> int | None:
        return self.end_id if self._is_several(held_out=held_out) else None

    def _is_several(self, *, held_out: bool) -> bool:
        """One plain file is taken as it is. Only several documents need something between them."""
        paths = list(itertools.islice(self.files.split(held_out=held_out), 2))
        return len(paths) > 1 or any(map(is_json_lines, paths))

    def _not_blank(self, documents: Iterable[Document]) -> Iterator[Document]:
        blank = True

        def watched(chunks: Iterable[str]) -> Iterator[str]:
            nonlocal blank
            for chunk in chunks:
                blank = blank and chunk.isspace()
                yield chunk

        for document in documents:
            yield Document(document.place, watched(document.chunks)) if blank else document
        if blank:
            raise InputError(f"{quoted(self.name)} is empty. Give --data a file with text in it.")

    @contextlib.contextmanager
    def _progress(self, activity: str) -> Iterator[_OnRead]:
        console = bar_console()
        if not console.is_interactive:
            yield lambda size: None
            return
        columns = progress.BarColumn(bar_width=20), progress.DownloadColumn(), progress.TransferSpeedColumn()
        with progress.Progress(
            activity, *columns, progress.TimeRemainingColumn(), console=console, transient=True
        ) as bar:
            task = bar.add_task(activity, total=self.size)
            yield lambda size: bar.advance(task, size)
