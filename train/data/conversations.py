"""The forms in which data sets hold a conversation, as messages."""

import ast
import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxattn.errors import InputError
from jaxattn.text.messages import Message, checked_messages, checked_tools, parsed
from jaxattn.utils.terminal import listed

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
CHAT_FIELDS = (*MESSAGE_FIELDS, "prompt", "completion", "system", "tools", "chat_template_kwargs")

_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
}


class Conversation(NamedTuple):
    messages: list[Message]
    """An assistant's message that is not to be trained on has the weight 0."""
    variables: dict[str, Any]
    """For the template."""
    is_pair: bool = False
    """It is just a prompt and a completion, which a model without a template can take as they are."""


def holds_conversation(values: Mapping[str, Any], text_field: str) -> bool:
    """A row with a text is a document, whatever else it has."""
    if (text := values.get(text_field)) is not None:
        return _is_messages(with_lists({text_field: text})[text_field])
    return any(name in values for name in MESSAGE_FIELDS) or {"prompt", "completion"} <= values.keys()


def with_lists(values: Mapping[str, Any]) -> dict[str, Any]:
    """A table's row, in which each cell that spells a list of messages is that list."""

    def cell(value: Any) -> Any:
        with contextlib.suppress(InputError):
            if isinstance(value, str) and value.startswith("[") and _is_messages(found := _nested(value, "")):
                return found
        return value

    return {key: value if key == "text" else cell(value) for key, value in values.items()}


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(x, dict) and x.keys() & {"role", "from"} for x in value)


def conversation_of(values: Mapping[str, Any], text_field: str) -> Conversation:
    is_named = text_field in values and (text_field != "text" or _is_messages(values[text_field]))
    names = (text_field,) if is_named else MESSAGE_FIELDS
    is_pair = False
    if name := next((name for name in names if values.get(name) not in (None, "")), None):
        turns = _turns(_nested(values[name], name))
    elif is_named:
        raise InputError(f"The field {text_field!r} is empty.")
    elif values.get("prompt") is not None and values.get("completion") is not None:
        asked, answered = (_side(values, *x) for x in (("prompt", "user"), ("completion", "assistant")))
        turns = [*(x | {"weight": 0} if isinstance(x, dict) else x for x in asked), *answered]
        is_pair = isinstance(values["prompt"], str) and isinstance(values["completion"], str)
    else:
        present = listed([key for key, value in values.items() if value not in (None, "")], most=10)
        raise InputError(
            f"The row has no messages, no conversations, and no prompt with a completion; it has "
            f"{present or 'nothing'}."
        )
    messages = list(map(_weighted, checked_messages(turns)))
    if values.get("system") and messages[0]["content"] != values["system"]:
        if messages[0]["role"] == "system":
            raise InputError("The row's system differs from its first message, which is one too. Keep one.")
        messages, is_pair = (
            checked_messages([{"role": "system", "content": values["system"]}]) + messages,
            False,
        )
    variables = _nested(values.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise InputError(f"chat_template_kwargs is {variables!r:.60}; it must be an object.")
    tools = checked_tools(_nested(values.get("tools") or None, "tools"))
    variables = {key: x for key, x in variables.items() if key not in ("messages", "add_generation_prompt")}
    return Conversation(messages, variables | ({"tools": tools} if tools else {}), is_pair)


def _nested(value: Any, field: str) -> Any:
    """A table's cell holds a list as JSON, or if pandas wrote it, as Python prints it."""
    if isinstance(value, str) and value.startswith(("[{'", "{'")):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(value)
    return parsed(value, f"The field {field!r}")


def _side(values: Mapping[str, Any], field: str, role: str) -> list[Any]:
    value = values[field]
    if not isinstance(value, str | list):
        raise InputError(f"The {field} is {value!r:.60}; it must be a string or a list of messages.")
    return _turns(value) if isinstance(value, list) else [{"role": role, "content": value}]


def _turns(turns: Any) -> Any:
    """ShareGPT's names become OpenAI's. `checked_messages` refuses what is no list of objects."""
    return [_turn(x) if isinstance(x, dict) else x for x in turns] if isinstance(turns, list) else turns


def _turn(given: dict[str, Any]) -> dict[str, Any]:
    turn = {key: value for key, value in given.items() if value is not None}
    role, content = turn.pop("role", turn.pop("from", None)), turn.pop("content", turn.pop("value", None))
    if not isinstance(role, str):
        return turn | {"role": role, "content": content}
    field = "tool_calls" if (role := role.strip().lower()) == "function_call" else "content"
    return turn | {"role": _SHAREGPT_ROLES.get(role, role), field: content}


def _weighted(message: Message) -> Message:
    """OpenAI's `weight` leaves a turn out. So does an empty answer, which would teach silence."""
    if message.get("weight", 1) not in (0, 1):
        raise InputError(f"A message has the weight {message['weight']!r:.40}; it must be 0 or 1.")
    is_empty = not (message["content"].strip() or message.get("tool_calls"))
    return message | {"weight": 0} if message["role"] == "assistant" and is_empty else message
