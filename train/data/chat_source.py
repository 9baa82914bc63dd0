"""Tokenise the conversations of one `--data` into a cached token file."""

import collections
import concurrent.futures
import dataclasses
import heapq
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from jaxattn.errors import InputError
from jaxattn.text.chat import Example
from jaxattn.utils.terminal import quoted, say

from .chat_format import ChatFormat
from .chats import with_flags
from .conversations import conversation_of
from .formats import OnRead
from .passes import content_key, reading_progress, tokenising
from .paths import DataFiles
from .reader import Reader
from .rows import Row
from .text_warnings import Tally
from .token_cache import cached_tokens
from .token_files import FORMAT_VERSION, Ids, TokenFile, write_tokens

_RULES = 2  # raise it with any change that gives the same files other tokens
_ROWS_AT_ONCE, _LONGEST_KEPT = 256, 3
_NOTES = {
    "empty": "Skipped {count} empty row{s}",
    "unanswered": "Skipped {count} conversation{s} with no answer to train on",
    "spellings": "Special tokens that messages spell are read as text, in {count} conversation{s}",
    "system": "Warning: the chat template leaves out the system message of {count} conversation{s}",
    "tool": "Warning: the chat template leaves out the tools' results of {count} conversation{s}",
    "tools": "Warning: the chat template leaves out the list of tools of {count} conversation{s}",
    "beside_calls": "Warning: the chat template leaves out text beside calls of {count} conversation{s}",
    "reasoning": "Warning: the chat template leaves out all reasoning of {count} conversation{s}",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatSource:
    files: DataFiles
    reader: Reader
    format: ChatFormat

    def tokens(self) -> tuple[TokenFile, Path | None]:
        key = self._key()
        found, path = cached_tokens(key, lambda file: self._write(file, key))
        assert found.description is not None
        for name, note in _NOTES.items():
            if count := (tally := Tally(**found.description.findings.get(name, {}))).count:
                what = note.format(count=f"{count:,}", s="s" * (count > 1))
                say(f"{what}: {tally.places(self.files.path_of)}.")
        return found, path

    def _key(self) -> str:
        rules = [FORMAT_VERSION, "chats", _RULES, self.reader.text_field, *self.format.key()]
        return content_key(self.files, rules, lambda path, sha: [self.reader.format_of(path), sha])

    def _write(self, file: BinaryIO, key: str) -> None:
        end_id = self.format.end_id  # a template that cannot serve is no row's fault
        tallies: dict[str, Tally] = collections.defaultdict(Tally)
        longest: list[tuple[int, int, str]] = []

        def findings() -> dict[str, Any]:
            counts = {name: dataclasses.asdict(tally) for name, tally in tallies.items()}
            template = self.format.template
            return counts | {"longest": sorted(longest), "template": template.sources if template else None}

        def split(on_read: OnRead, held_out: bool) -> Iterator[Ids]:
            for number, path in enumerate(self.files):
                if self.files.is_held_out(path) != held_out:
                    continue
                is_trained = False
                for row, example, notes in self._examples(path, on_read):
                    for note in notes:
                        tallies[note].add(number, row.where)
                    if example is not None:
                        is_trained = True
                        keep = heapq.heappush if len(longest) < _LONGEST_KEPT else heapq.heappushpop
                        keep(longest, (len(example.ids), number, row.where))
                        yield with_flags(example)
                if not is_trained:
                    raise InputError(
                        f"No token of {quoted(path)} would be trained on: no conversation in it has an "
                        "assistant's message or a completion that is not empty and has no weight of 0."
                    )

        with tokenising(self.files, key, self._key), reading_progress("Tokenising", self.files) as on_read:
            splits = split(on_read, held_out=False), split(on_read, held_out=True)
            write_tokens(file, self.format.tokenizer, *splits, end_id=end_id, findings=findings, chats=True)

    def _examples(self, path: str, on_read: OnRead) -> Iterator[tuple[Row, Example | None, list[str]]]:
        """Each row, with its tokens if any is trained on, and the keys of the notes that it earns."""

        def encode(row: Row) -> tuple[Row, Example | None, list[str]]:
            if not row.values:
                return row, None, ["empty"]
            try:
                conversation = conversation_of(row.values, self.reader.text_field)
                if not any(x["role"] == "assistant" and x.get("weight", 1) for x in conversation.messages):
                    return row, None, ["unanswered"]
                example, omitted = self.format.example(conversation), self.format.omitted(conversation)
            except InputError as error:
                raise InputError(f"{quoted(path)} at {row.where}: {error}") from error
            if not example.trained.any():
                return row, None, ["unanswered"]
            return row, example, omitted + ["spellings"] * example.spells_markers

        with concurrent.futures.ThreadPoolExecutor() as pool:  # the tokenizer lets other threads run
            for rows in itertools.batched(self.reader.chat_rows(path, on_read), _ROWS_AT_ONCE):
                yield from pool.map(encode, rows)
