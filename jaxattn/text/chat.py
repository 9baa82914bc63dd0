"""Conversations as token ids. A message that spells a marker token stays text.

To tell the template's markers from the messages', it is rendered a second time, with the first and last
characters of every marker masked in the messages. If the two differ, the template's markers get secret names,
and a tokenizer that knows them only by those encodes the text.
"""

import bisect
import collections
import contextlib
import functools
import itertools
import json
import uuid
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from jaxattn.errors import InputError
from jaxattn.text.answers import Answers, Span, any_of, probe
from jaxattn.text.template import ChatTemplate, Messages
from jaxattn.text.tokenizer import Tokenizer

_PRIVATE_USE = range(0xF0000, 0xFFFFE)
_CONVERSATIONS = ("system user", "user assistant user", "user assistant tool")  # that show a template's turns

type Render = Callable[[Messages, dict[str, Any]], tuple[str, list[Span]]]


class Example(NamedTuple):
    """A conversation to train on."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    """Whether the assistant writes each token."""
    spells_markers: bool


class Chat:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, eos_ids: Collection[int] = ()) -> None:
        self.tokenizer, self.template = tokenizer, template
        added = tokenizer.backend.get_added_tokens_decoder()
        self._markers = _markers(added, template)
        self._marker, self._marker_ids = any_of(self._markers), set(self._markers.values())
        self._edges = sorted({edge for marker in self._markers for edge in _edges(marker)})
        self._special = any_of(text for text, index in self._markers.items() if added[index].special)
        eos = template.tokens.get("eos_token")
        self._stops = [text for text, index in self._markers.items() if index in eos_ids or text == eos]

    def encode(self, messages: Messages, /, **variables: Any) -> NDArray[np.int32]:
        """`variables` are the template's, such as add_generation_prompt and tools."""
        return self._encode(lambda x, given: (self.template.render(x, **given), []), messages, variables).ids

    def example(self, messages: Messages, /, **variables: Any) -> Example:
        return self._encode(self.answers.find, messages, variables)

    @functools.cached_property
    def answers(self) -> Answers:
        return Answers(self.template, self._markers, self._stops)

    @property
    def end_of_turn(self) -> int | None:
        return self._markers.get(self.answers.end_of_turn or "")

    def _encode(self, render: Render, messages: Messages, variables: dict[str, Any]) -> Example:
        text, spans = render(messages, variables)
        plain = self._example(self._plain, text, spans)
        contents = json.dumps([messages, variables], ensure_ascii=False, default=str)
        used = set(text + contents)
        masks = dict(zip(self._edges, (chr(x) for x in _PRIVATE_USE if chr(x) not in used), strict=False))
        masked = self._masked(messages, variables, str.maketrans(masks))
        if is_masked := masked != (list(messages), variables):
            text, spans = render(*masked)

        own = [self._markers[marker] for marker in self._marker.findall(text)]
        found = [token for token in plain.ids.tolist() if token in self._marker_ids]
        # A tokenizer may itself pass over a marker, such as one that must stand as a word.
        is_spelled = is_masked and self._marker.search(contents)
        if found == own or (not is_spelled and collections.Counter(found) <= collections.Counter(own)):
            return plain
        names, tokenizer = self._secret

        def renamed(piece: str) -> str:
            piece = self._marker.sub(lambda match: names[match[0]], piece)
            for edge, mask in masks.items():
                piece = piece.replace(mask, edge).replace(json.dumps(mask)[1:-1], json.dumps(edge)[1:-1])
            return piece

        cuts = sorted({0, len(text), *(cut for span in spans for cut in span[1:])})
        pieces = [renamed(text[start:stop]) for start, stop in itertools.pairwise(cuts)]
        moved = dict(zip(cuts, itertools.accumulate(map(len, pieces), initial=0), strict=True))
        spans = [Span(message, moved[start], moved[stop]) for message, start, stop in spans]
        return self._example(tokenizer, "".join(pieces), spans)._replace(spells_markers=True)

    def _masked(self, messages: Messages, variables: dict[str, Any], table: Any) -> tuple[Any, Any]:
        """The assistant writes markers such as <think> itself, so only its special tokens are masked."""

        def everywhere(text: str) -> str:
            return text.translate(table)

        def in_specials(text: str) -> str:
            return self._special.sub(lambda match: everywhere(match[0]), text)

        def masked(message: Mapping[str, Any]) -> Any:
            mask = in_specials if message["role"] == "assistant" else everywhere
            return {
                key: value if key == "role" else _map_texts(mask, value) for key, value in message.items()
            }

        data = {
            key: _map_texts(everywhere, variables[key]) for key in ("tools", "documents") if key in variables
        }
        return list(map(masked, messages)), variables | data

    def _example(self, tokenizer: Tokenizer, text: str, spans: list[Span]) -> Example:
        ids, offsets = tokenizer.encode_with_offsets(text)
        trained = np.zeros(len(ids), bool)
        for _, start, stop in spans:
            first = bisect.bisect_right(offsets, start, key=lambda offset: offset[1])
            # A header's marker may swallow the spaces after it.
            first += first < len(ids) and offsets[first][0] < start and ids[first] in self._marker_ids
            trained[first : bisect.bisect_left(offsets, stop, key=lambda offset: offset[0])] = start < stop
        trained[:1] = False  # nothing precedes it
        return Example(np.array(ids, np.int32), trained, spells_markers=False)

    @functools.cached_property
    def _plain(self) -> Tokenizer:
        """A post-processor would trim the offsets of spaces."""
        if self.tokenizer.backend.post_processor is None:
            return self.tokenizer
        return Tokenizer.from_json(
            json.dumps(self.tokenizer.to_dict() | {"post_processor": None}), "The tokenizer"
        )

    @functools.cached_property
    def _secret(self) -> tuple[dict[str, str], Tokenizer]:
        secret = uuid.uuid4().hex
        names = {marker: f"<{secret}{token}>" for marker, token in self._markers.items()}
        return names, _renamed(self._plain, names)


def _map_texts(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_map_texts(function, key): _map_texts(function, inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(function, inner) for inner in value]
    return function(value) if isinstance(value, str) else value


def _markers(added: dict[int, tokenizers.AddedToken], template: ChatTemplate) -> dict[str, int]:
    """The special tokens, and the other added ones that the template writes, unless they are plain words."""
    written = [*template.sources.values(), *template.tokens.values()]
    for roles in _CONVERSATIONS:  # a template may join a marker from pieces
        with contextlib.suppress(InputError):
            written.append(template.render(probe(roles), add_generation_prompt=True))

    def is_written(text: str) -> bool:
        return len(text) > 1 and not text.strip().isalnum() and any(text in x for x in written)

    return {
        token.content: index
        for index, token in added.items()
        if token.content.strip() and (token.special or is_written(token.content))
    }


def _edges(marker: str) -> list[str]:
    """The characters to mask. Spaces and letters are avoided, as templates trim them or change case."""
    first, last = marker.strip()[0], marker.strip()[-1]
    return [edge for edge in (first, last) if not edge.isalnum()] or [first]


def _renamed(tokenizer: Tokenizer, names: dict[str, str]) -> Tokenizer:
    """The same tokenizer with other spellings for some tokens, so that their old ones are ordinary text."""
    values = tokenizer.to_dict()
    for token in values["added_tokens"]:
        if token["content"] in names:
            token.update(content=names[token["content"]], normalized=False, single_word=False)
    model = values["model"]  # its own vocabulary may hold them too
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(piece, piece): index for piece, index in model["vocab"].items()}
    else:
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
    if "merges" in model:
        model["merges"] = [
            pair for pair in model["merges"] if names.keys().isdisjoint([*pair, "".join(pair)])
        ]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    return Tokenizer.from_json(json.dumps(values), "The tokenizer")
