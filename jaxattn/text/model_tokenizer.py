"""A tokenizer together with its model's chat template and end ids: what `load_tokenizer` returns."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxattn.errors import InputError
from jaxattn.text.chat import Chat
from jaxattn.text.messages import checked_messages, checked_tools
from jaxattn.text.template import TEMPLATE_FILE, ChatTemplate
from jaxattn.text.tokenizer import GENERATION_FILE, Tokenizer
from jaxattn.text.tokenizer_config import SETTINGS_FILE, Files, special_tokens
from jaxattn.utils.files import read_json
from jaxattn.utils.settings import Settings
from jaxattn.utils.terminal import quoted

if TYPE_CHECKING:  # it imports JAX
    from jaxattn.model.config import GPTConfig


class ModelTokenizer:
    """Public are `encode`, `encode_chat`, `decode`, `decode_stream`, `eos_ids` and `vocab_size`."""

    def __init__(self, files: Files, config: "GPTConfig | None") -> None:
        self._files, self._config = files, config
        self.tokenizer = Tokenizer.from_files(files)
        self.vocab_size = self.tokenizer.vocab_size

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        """Return the ids of a prompt. Without `special_tokens`, it gets no BOS or the like."""
        if not isinstance(text, str):
            raise InputError(f"The text is a {type(text).__name__}; pass one string.")
        return self.tokenizer.encode(text, special_tokens=special_tokens).tolist()

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **variables: Any,
    ) -> list[int]:
        """Return the ids of a conversation in the model's chat template.

        Args:
            messages: Each has a role and a content, and maybe tool calls, as in OpenAI's API.
            add_generation_prompt: End with the header of the assistant's next turn.
            tools: The JSON schemas of the functions that the model may call.
            **variables: Others that the template reads, such as `enable_thinking`.
        """
        variables |= {"add_generation_prompt": add_generation_prompt, "tools": checked_tools(tools)}
        return self._chat.encode(checked_messages(messages), **variables).tolist()

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`, with special tokens spelled out."""
        return self.tokenizer.decode(ids)

    def decode_stream(self, ids: Iterable[int], *, after: Iterable[int] = ()) -> Iterator[str]:
        """Yield the text that `ids` add to the tokens `after`, as soon as its characters are whole."""
        return self.tokenizer.decode_stream(ids, after=after)

    @property
    def eos_ids(self) -> tuple[int, ...]:
        """The ids that end the model's text, or its turn in a chat."""
        return self.stop_ids(chat=True)

    def stop_ids(self, *, chat: bool) -> tuple[int, ...]:
        ids: list[int | None] = [*(self._config.eos_ids if self._config else ())]
        if path := self._files.get(GENERATION_FILE):
            ids += Settings(read_json(path), quoted(path)).take_ids("eos_token_id")
        # A config may know nothing of the token that ends a turn.
        if (chat or not ids) and (eos := special_tokens(self._files, self._config).get("eos_token")):
            ids.append(self.tokenizer.backend.token_to_id(eos))
        if all(token is None for token in ids):  # nanoGPT's and llm.c's name none
            ids.append(self.tokenizer.end_of_text())
        limit = self._config.vocab_size if self._config else self.vocab_size
        return tuple(dict.fromkeys(token for token in ids if token is not None and token < limit))

    @functools.cached_property
    def _chat(self) -> Chat:
        if (template := ChatTemplate.find(self._files, self._config)) is None:
            raise InputError(
                f"This model has no chat template: there is no {TEMPLATE_FILE}, nor a default one in "
                f"{SETTINGS_FILE}. Give it a plain prompt, or take the tokenizer from a source that has one "
                "(--tokenizer)."
            )
        return Chat(self.tokenizer, template)
