"""Messages as OpenAI's API takes them, brought into the form that chat templates expect."""

import json
from collections.abc import Mapping
from typing import Any

from jaxattn.errors import InputError

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")

type Message = dict[str, Any]


def checked_messages(messages: Any) -> list[Message]:
    """Each content becomes a string, each tool call a `function` with parsed arguments, and nulls go."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(
            f"The messages are {messages!r:.60}; they must be a list of at least one object with a role and "
            "a content."
        )
    return [_message(message, f"Message {number}") for number, message in enumerate(messages, 1)]


def checked_tools(tools: Any) -> list[Any] | None:
    """The functions that the model may call, as a list or its JSON."""
    tools = parsed(tools, "The field 'tools'") if tools else None
    if tools is not None and not (isinstance(tools, list) and all(isinstance(x, Mapping) for x in tools)):
        raise InputError(f"The tools are {tools!r:.60}; they must be a list of JSON schemas.")
    return tools or None


def parsed(value: Any, what: str) -> Any:
    """Tables and APIs hold nested values as strings of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is a string that is no valid JSON ({error}): {value!r:.60}.") from error


def _message(given: Any, name: str) -> Message:
    if not isinstance(given, Mapping):
        raise InputError(f"{name} is {given!r:.60}; it must be an object with a role and a content.")
    message = {key: value for key, value in given.items() if value is not None}
    if (role := message.get("role")) not in ROLES:
        found = "no role" if role is None else f"the role {role!r:.40}"
        raise InputError(f"{name} has {found}; it needs one of {', '.join(ROLES)}.")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if calls := parsed(calls, f"{name}'s tool_calls"):
        message["tool_calls"] = [_tool_call(x, name) for x in (calls if isinstance(calls, list) else [calls])]
    elif "content" not in message:
        raise InputError(f"{name} has no content.")
    return message | {"content": _text(message.get("content", ""), role, name)}


def _text(content: Any, role: str, name: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "".join(part["text"] for part in content)
    if role in ("tool", "ipython"):  # a tool's result may be any value
        return json.dumps(content, ensure_ascii=False, default=str)
    raise InputError(f"{name} has the content {content!r:.60}; it must be a string, or parts of type 'text'.")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _tool_call(call: Any, name: str) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise InputError(f"{name} has the tool call {call!r:.60}, which names no function.")
    arguments = parsed(function.get("arguments") or {}, f"{name}'s arguments")
    if not isinstance(arguments, Mapping):
        raise InputError(f"{name} has the arguments {arguments!r:.60}; they must be an object.")
    outer = {key: x for key, x in call.items() if x is not None and key not in ("name", "arguments")}
    inner = {} if function is call else function
    return {
        "type": "function",
        **outer,
        "function": {**inner, "name": function["name"], "arguments": arguments},
    }
