"""Find what the assistant writes in a rendered conversation, whatever the template.

A turn is what the template writes for one message. The assistant's answer is its turn, less the header that
the generation prompt supplies, and less what follows the token that ends the turn. A short probe conversation
shows both. Earlier turns are taken as they stand in the whole text, where a template may drop reasoning.
"""

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from jaxattn.errors import InputError
from jaxattn.text.template import ChatTemplate, Messages

_CALL = {"id": "abcde1234", "type": "function", "function": {"name": "PROBEcall", "arguments": {"a": 1}}}


class Span(NamedTuple):
    """Characters of the rendered text that belong to a message."""

    message: int
    start: int
    stop: int


def probe(roles: str) -> list[dict[str, Any]]:
    """A conversation whose contents are found nowhere else. A tool's message gets its call."""
    messages: list[dict[str, Any]] = []
    for role in roles.split():
        messages.append({"role": role, "content": f"PROBE{role}"})
        if role == "tool":
            messages[-2] |= {"content": "", "tool_calls": [_CALL]}
            messages[-1] |= {"tool_call_id": _CALL["id"], "name": "PROBEcall"}
    return messages


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `texts`, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Answers:
    def __init__(self, template: ChatTemplate, markers: Collection[str], stops: Collection[str]) -> None:
        """`markers` are the texts of the template's tokens, and `stops` those at which generation ends."""
        self._template = template
        self._stop_follows = re.compile(rf"\s*(?:{any_of(stops).pattern})")
        text, turns = self._turns(probe("user assistant user assistant"), {})
        if len(turns) != 2 or any("PROBEassistant" not in text[start:stop] for _, start, stop in turns):
            raise self._unreadable("the assistant's messages")
        earlier, last = (text[start:stop] for _, start, stop in turns)

        self._headers = functools.lru_cache(maxsize=16)(self._find_headers)

        closings = [turn.rpartition("PROBEassistant")[2] for turn in (earlier, last)]
        end = "".join(any_of(markers).findall(closings[0])[-1:]) or closings[0].strip()
        self._tails = {closing.partition(end)[2] for closing in closings} if end else set()
        self._ends = tuple(filter(None, (end, *stops)))

        _, start, stop = self._answer(text, turns[1], self._headers("{}"))
        self.end_of_turn: str | None = next((x for x in markers if text.endswith(x, start, stop)), None)
        """The token with which the assistant ends a conversation's last turn."""
        self._inseparable = self._roles_inside_answers()

    def find(self, messages: Messages, variables: dict[str, Any]) -> tuple[str, list[Span]]:
        """The conversation's text, and the answers in it. A message of weight 0 gives none."""
        if mixed := self._inseparable & {message["role"] for message in messages}:
            raise self._unreadable(f"where the assistant's text ends and a {min(mixed)} message's starts")
        text, turns = self._turns(messages, variables)
        switches = {key: x for key, x in variables.items() if isinstance(x, bool | int | str)}
        headers = self._headers(json.dumps(switches))
        return text, [self._answer(text, x, headers) for x in turns if messages[x.message].get("weight", 1)]

    def _find_headers(self, switches: str) -> set[str]:
        """What a generation prompt supplies of a turn. `switches` is the JSON of such as enable_thinking."""
        variables = json.loads(switches)
        text, turns = self._turns(probe("user assistant user assistant"), variables)
        prompt = self._template.render(
            probe("user assistant user"), **variables | {"add_generation_prompt": True}
        )
        asked, between = (x.rpartition("PROBEuser")[2] for x in (prompt, text[: turns[-1].start]))
        header = asked[len(os.path.commonprefix([asked, between])) :]
        # The prompt may go on to open or close the reasoning, where a turn does not.
        shared = {os.path.commonprefix([header, text[start:stop]]) for _, start, stop in turns}
        return shared | set(itertools.accumulate(header.splitlines(keepends=True)))

    def _answer(self, text: str, turn: Span, headers: set[str]) -> Span:
        message, start, stop = turn
        start += max((len(x) for x in headers if text.startswith(x, start, stop)), default=0)
        stop -= max((len(x) for x in self._tails if text.endswith(x, start, stop)), default=0)
        # Some templates write the end of a turn with the next one, or after their loop.
        if not text.endswith(self._ends, start, stop) and (following := self._stop_follows.match(text, stop)):
            stop = following.end()
        return Span(message, start, stop)

    def _turns(self, messages: Messages, variables: dict[str, Any]) -> tuple[str, list[Span]]:
        parts = self._template.parts(messages, **variables)
        text, stops = "".join(part.text for part in parts), itertools.accumulate(len(x.text) for x in parts)
        wanted = {index for index, message in enumerate(messages) if message["role"] == "assistant"}
        turns = [
            Span(part.message, stop - len(part.text), stop)
            for part, stop in zip(parts, stops, strict=True)
            if part.message is not None and part.message in wanted
        ]
        if {turn.message for turn in turns} == wanted:
            return text, turns

        # The template copies its messages, or collects its text. Then each turn must add to those before.
        def length_of(count: int) -> int:
            if not text.startswith(
                before := self._template.render(messages[:count], **variables) if count else ""
            ):
                raise self._unreadable("the assistant's messages")
            return len(before)

        return text, [Span(index, length_of(index), length_of(index + 1)) for index in sorted(wanted)]

    def _roles_inside_answers(self) -> set[str]:
        found: set[str] = set()
        for roles in (
            "user assistant user assistant",
            "system user assistant",
            "user assistant tool assistant",
        ):
            with contextlib.suppress(InputError):  # the template may refuse a role
                text, turns = self._turns(probe(roles), {})
                written = "".join(text[start:stop] for _, start, stop in turns)
                found |= {role for role in ("system", "user", "tool") if f"PROBE{role}" in written}
        return found

    def _unreadable(self, what: str) -> InputError:
        return InputError(
            f"The chat template in {self._template.origin} does not show {what}. Give one that writes each "
            "message in its own pass of a loop, with --chat-template."
        )
