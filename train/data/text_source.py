"""Tokenise the texts of one `--data` into a cached token file."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from jaxattn.errors import InputError
from jaxattn.text.tokenizer import Tokenizer
from jaxattn.utils.terminal import quoted

from .documents import check_end_id, start_ids
from .formats import OnRead
from .passes import content_key, reading_progress, tokenising
from .paths import DataFiles
from .reader import Document, Reader, ending_with_a_line_end
from .text_warnings import Findings, report
from .token_cache import cached_tokens
from .token_files import FORMAT_VERSION, TokenFile, write_tokens
from .tokenising import characters_in, encode_documents, splitting_special_tokens

_RULES = 2  # raise it with any change that gives the same files other tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextSource:
    files: DataFiles
    reader: Reader
    tokenizer: Tokenizer | None
    """None stands for the text's own characters."""
    end_id: int | None = None
    """What follows each document; None for a line end."""
    split_special_tokens: bool = False
    among_others: bool = False
    """The run has more data than this."""

    def tokens(self) -> tuple[TokenFile, Path | None]:
        key = self._key()
        found, path = cached_tokens(key, lambda file: self._write(file, key))
        assert found.description is not None
        report(found.description.findings, self.files.path_of)
        return found, path

    def characters(self) -> list[str]:
        with reading_progress("Finding characters", self.files) as on_read:
            return characters_in(itertools.chain(*self._splits(on_read, Findings())))

    def _key(self) -> str:
        tokenizer = self.tokenizer and self.tokenizer.to_json()
        options = [self.reader.run_format, self.split_special_tokens, self.among_others]
        first_rules = options == [1, False, False]  # such a run finds the file that it began with
        rules = [1, 1] if first_rules else [FORMAT_VERSION, _RULES, *options]

        def entry(path: str, content: str) -> list[str | None]:
            field = None if (kind := self.reader.format_of(path)) == "text" else self.reader.text_field
            return [field, content] if first_rules else [field, content, kind]

        return content_key(self.files, [*rules, tokenizer, self.end_id], entry)

    def _write(self, file: BinaryIO, key: str) -> None:
        with tokenising(self.files, key, self._key):
            self._encode(file)

    def _encode(self, file: BinaryIO) -> None:
        tokenizer = self.tokenizer or Tokenizer.for_characters(self.characters())
        if self.end_id is not None:
            check_end_id(self.end_id, tokenizer.vocab_size)
        first_rules = self.reader.run_format == 1
        start = () if first_rules else start_ids(tokenizer)
        ends = [self.end_id if self._is_several(held_out=held_out) else None for held_out in (False, True)]
        encoder = splitting_special_tokens(tokenizer) if self.split_special_tokens else tokenizer
        findings = Findings(None if self.split_special_tokens else tokenizer)
        with reading_progress("Tokenising", self.files) as on_read:
            training, validation = (
                encode_documents(encoder, documents, end_id, start, repeat_end=first_rules)
                for documents, end_id in zip(self._splits(on_read, findings), ends, strict=True)
            )
            end_id = ends[self.files.held_out == "all"]
            write_tokens(file, tokenizer, training, validation, start, end_id, findings.to_dict)

    def _splits(self, on_read: OnRead, findings: Findings) -> list[Iterator[Document]]:
        splits = [self._documents(on_read, findings, held_out=held_out) for held_out in (False, True)]
        main = self.files.held_out == "all"
        splits[main] = self._not_blank(splits[main])
        return splits

    def _documents(self, on_read: OnRead, findings: Findings, *, held_out: bool) -> Iterator[Document]:
        add_line_ends = self.end_id is None and self._is_several(held_out=held_out)
        for number, path in enumerate(self.files):
            if self.files.is_held_out(path) == held_out:
                documents = findings.watch(number, self.reader.documents(path, on_read))
                yield from map(ending_with_a_line_end, documents) if add_line_ends else documents

    def _is_several(self, *, held_out: bool) -> bool:
        """One plain file is taken as it is. Only several documents need something between them."""
        paths = list(itertools.islice(self.files.split(held_out=held_out), 2))
        return self.among_others or len(paths) > 1 or any(self.reader.format_of(x) != "text" for x in paths)

    def _not_blank(self, documents: Iterable[Document]) -> Iterator[Document]:
        blank = True

        def watched(chunks: Iterable[str]) -> Iterator[str]:
            nonlocal blank
            for chunk in chunks:
                blank = blank and chunk.isspace()
                yield chunk

        for document in documents:
            yield document._replace(chunks=watched(document.chunks)) if blank else document
        if blank:
            has_rows = any(self.reader.format_of(path) != "text" for path in self.files)
            field = f", or no row has text in its field {quoted(self.reader.text_field)}" if has_rows else ""
            raise InputError(
                f"{quoted(self.files.name)} is empty{field}. Give --data a file with text in it."
            )
