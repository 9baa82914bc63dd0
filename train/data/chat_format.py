"""How a run writes a conversation: in the model's chat template, or without one, as prompt and completion."""

import dataclasses
import datetime
import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxattn.checkpoints.source import Source
from jaxattn.checkpoints.tokenizer_files import open_tokenizer_files
from jaxattn.errors import InputError
from jaxattn.model import GPTConfig
from jaxattn.text.chat import Chat, Example
from jaxattn.text.template import TEMPLATE_FILE, ChatTemplate
from jaxattn.text.tokenizer import TOKENIZER_FILE, Tokenizer
from jaxattn.text.tokenizer_config import SETTINGS_FILE, Files, special_tokens
from jaxattn.utils.files import read_json, user_path, write_json
from jaxattn.utils.terminal import quoted

from ..config import TrainConfig
from .conversations import Conversation
from .documents import start_ids
from .tokenising import splitting_special_tokens

_CHANGED = "PROBE"
_ROLES = {"system": ("system", "developer"), "tool": ("tool", "ipython")}
_REASONING = ("reasoning_content", "reasoning", "thinking")


def find_template(
    config: TrainConfig,
    source: Source | None,
    shape: GPTConfig,
    tokenizer: Tokenizer,
    today: datetime.date,
    stored: Any,
) -> ChatTemplate | None:
    """That of --chat-template, else the one beside the tokenizer, else that `stored` in a token file."""
    files: Files = source.tokenizer_files() if source else {}
    if TOKENIZER_FILE not in files:  # the run keeps only this of them
        files = {name: path for name, path in files.items() if name == TEMPLATE_FILE}
        if config.tokenizer not in (None, "bytes", "characters"):
            files = open_tokenizer_files(str(config.tokenizer)) | dict(files)
    if config.chat_template is None:
        found = ChatTemplate.find(files) or (stored and ChatTemplate(stored, "the token file", {}))
    elif os.path.isfile(path := user_path(config.chat_template, "chat template")):
        found = ChatTemplate.find({SETTINGS_FILE if path.suffix == ".json" else TEMPLATE_FILE: path})
    else:
        found = ChatTemplate.find(open_tokenizer_files(config.chat_template, (TEMPLATE_FILE, SETTINGS_FILE)))
    if not found:
        if config.chat_template is not None:
            raise InputError(f"{quoted(config.chat_template)} has no chat template. Name a .jinja file.")
        return None
    # A family's default tokens need not be this tokenizer's.
    added = {i: token.content for i, token in tokenizer.backend.get_added_tokens_decoder().items()}
    own = {"bos_token": next(iter(start_ids(tokenizer)), None), "eos_token": tokenizer.end_of_text()}
    tokens = {role: added[index] for role, index in own.items() if index in added}
    tokens |= {role: text for role, text in special_tokens(files, shape).items() if text in added.values()}
    return ChatTemplate(found.sources, found.origin, tokens, today)


def keep_template(folder: Path, template: ChatTemplate, shape: GPTConfig) -> None:
    """Make the tokenizer files in a run's folder give `template` and its tokens, unless they do."""
    files = {path.name: path for path in folder.iterdir()}
    own, named = ChatTemplate.find(files), special_tokens(files, shape)
    if own is None or (own.sources, named) != (template.sources, template.tokens):
        settings = read_json(files[SETTINGS_FILE]) if SETTINGS_FILE in files else {}
        several = [{"name": name, "template": source} for name, source in template.sources.items()]
        settings["chat_template"] = several if several[1:] else template.sources["default"]
        write_json(folder / SETTINGS_FILE, settings | dict.fromkeys(named) | dict(template.tokens))
        (folder / TEMPLATE_FILE).unlink(missing_ok=True)


@dataclasses.dataclass(frozen=True)
class ChatFormat:
    tokenizer: Tokenizer
    template: ChatTemplate | None
    eos_ids: tuple[int, ...]
    end_of_document: int | None
    """What follows a completion where there is no template."""

    @functools.cached_property
    def chat(self) -> Chat | None:
        return Chat(self.tokenizer, self.template, self.eos_ids) if self.template else None

    @property
    def end_id(self) -> int | None:
        return self.chat.end_of_turn if self.chat else self.end_of_document

    def key(self) -> list[Any]:
        """All that decides a conversation's tokens."""
        if (template := self.template) is None:
            return [self.tokenizer.to_json(), self.end_of_document]
        is_dated = any("strftime_now" in source for source in template.sources.values())
        today = str(template.today) if is_dated else None
        return [self.tokenizer.to_json(), template.sources, template.tokens, self.eos_ids, today]

    def example(self, conversation: Conversation) -> Example:
        messages, variables, is_pair = conversation
        if self.chat is None:
            if not is_pair:
                raise InputError(
                    "Messages need a chat template, and this model has none. Start from a chat model, or "
                    "give --chat-template a .jinja file or a model that has one."
                )
            return self._pair(*(message["content"] for message in messages))
        if "tool_calls" in self._omitted(conversation, "tool_calls"):
            raise InputError(
                f"The chat template in {self.chat.template.origin} leaves this row's tool calls out. "
                "Give one that writes them with --chat-template, or put them into the content."
            )
        return self.chat.example(messages, **variables)

    def omitted(self, conversation: Conversation) -> list[str]:
        """The kinds of content that a conversation has and its text lacks."""
        return self._omitted(conversation, "system", "tool", "tools", "reasoning", "beside_calls")

    def _omitted(self, conversation: Conversation, *kinds: str) -> list[str]:
        """A template leaves out what can be changed without effect."""
        if self.template is None:
            return []
        messages, variables, _ = conversation
        changed = {kind: x for kind in kinds if (x := _changed(conversation, kind)) != (messages, variables)}
        text = self.template.render(messages, **variables) if changed else ""
        return [kind for kind, (x, given) in changed.items() if self.template.render(x, **given) == text]

    def _pair(self, prompt: str, completion: str) -> Example:
        start, end = start_ids(self.tokenizer), [] if self.end_of_document is None else [self.end_of_document]
        asked, whole = (self._plain.encode(text).tolist() for text in (prompt, prompt + completion))
        ids = np.array([*start, *whole, *end], np.int32)
        first = len(start) + len(os.path.commonprefix([asked, whole]))
        return Example(ids, np.arange(len(ids)) >= max(first, 1), spells_markers=False)

    @functools.cached_property
    def _plain(self) -> Tokenizer:
        return splitting_special_tokens(self.tokenizer)


def _changed(conversation: Conversation, kind: str) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    messages, variables, _ = conversation
    if kind == "tools":
        return messages, {key: value for key, value in variables.items() if key != "tools"}

    def change(message: dict[str, Any]) -> dict[str, Any]:
        content, calls = message["content"], message.get("tool_calls")
        if message["role"] in _ROLES.get(kind, ()) or (kind == "beside_calls" and calls and content.strip()):
            return message | {"content": content + _CHANGED}
        if kind == "tool_calls" and calls:
            return message | {kind: [x | {"function": x["function"] | {"name": _CHANGED}} for x in calls]}
        if kind == "reasoning" and message["role"] == "assistant":
            inline = {"content": content.replace("</think>", f"{_CHANGED}</think>")}
            return message | inline | {key: _CHANGED for key in _REASONING if message.get(key)}
        return message

    return list(map(change, messages)), variables
