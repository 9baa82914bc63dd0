"""A model's chat template, found and rendered as transformers does. Templates run in jinja2's sandbox."""

import datetime
import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import jinja2.visitor
from jinja2 import nodes

from jaxattn.errors import InputError
from jaxattn.text.tokenizer_config import SETTINGS_FILE, Files, special_tokens
from jaxattn.utils.files import read_json, read_text
from jaxattn.utils.terminal import quoted

if TYPE_CHECKING:  # it imports JAX
    from jaxattn.model.config import GPTConfig

TEMPLATE_FILE = "chat_template.jinja"
MAX_TEMPLATE_BYTES = 2**20
_TRACKER = "_jaxattn_tracker"

type Messages = Sequence[Mapping[str, Any]]


class Part(NamedTuple):
    """A stretch of the rendered text, and the index of the message for which it was written."""

    message: int | None
    text: str


class ChatTemplate:
    def __init__(
        self,
        sources: Mapping[str, str],
        origin: str,
        tokens: Mapping[str, str],
        today: datetime.date | None = None,
    ) -> None:
        """`sources` has a "default", and maybe one for "tool_use". `tokens` are bos_token and its like.

        Some templates write the date. `today` fixes it.
        """
        self.sources, self.origin, self.tokens, self.today = sources, origin, tokens, today

    @classmethod
    def find(
        cls, files: Files, config: "GPTConfig | None" = None, today: datetime.date | None = None
    ) -> Self | None:
        found: Any = None
        if path := files.get(TEMPLATE_FILE):
            found = read_text(path, max_bytes=MAX_TEMPLATE_BYTES)
        elif path := files.get(SETTINGS_FILE):
            found = read_json(path).get("chat_template")
        if isinstance(found, list):
            found = {entry.get("name"): entry.get("template") for entry in found if isinstance(entry, dict)}
        named = found if isinstance(found, dict) else {"default": found}
        sources = {name: named[name] for name in ("default", "tool_use") if isinstance(named.get(name), str)}
        return (
            cls(sources, quoted(path), special_tokens(files, config), today) if "default" in sources else None
        )

    def render(self, messages: Messages, /, **variables: Any) -> str:
        """The text includes BOS if the model needs one. `add_generation_prompt` is off by default."""
        return "".join(part.text for part in self.parts(messages, **variables))

    def parts(self, messages: Messages, /, **variables: Any) -> list[Part]:
        """`render`, cut wherever the template's loops go on to another message."""
        source = self.sources.get("tool_use" if variables.get("tools") else "", self.sources["default"])
        tracker = _Tracker(messages)
        values = {
            "add_generation_prompt": False,
            "tools": None,
            "documents": None,
            **self.tokens,
            **variables,
        }
        values |= {"messages": messages, "strftime_now": self._strftime, _TRACKER: tracker}
        try:
            chunks = [(tracker.current, chunk) for chunk in _compiled(source).generate(values) if chunk]
        except InputError:
            raise
        except RecursionError as error:
            raise InputError(f"The chat template in {self.origin} nests too deeply. Mend it.") from error
        except Exception as error:  # a template is a program, and may fail in any way
            is_broken = isinstance(error, jinja2.TemplateSyntaxError)
            where = f"at line {getattr(error, 'lineno', 0)}" if is_broken else "on these messages"
            raise InputError(
                f"The chat template in {self.origin} fails {where}: {str(error).rstrip('.')}."
            ) from error
        groups = itertools.groupby(chunks, key=lambda chunk: chunk[0])
        return [Part(message, "".join(text for _, text in group)) for message, group in groups]

    def _strftime(self, pattern: str) -> str:
        return (self.today or datetime.datetime.now()).strftime(pattern)


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    for event in (_Tracker.enter, _Tracker.step, _Tracker.assign, _Tracker.leave):
        environment.filters[f"{_TRACKER}{event.__name__}"] = event
    tree = _ReportingLoops().visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment))


class _Tracker:
    """Knows, while a template runs, which message its innermost loop over messages is at."""

    def __init__(self, messages: Messages) -> None:
        self._indices = {id(message): index for index, message in enumerate(messages)}
        self._loops: list[int | None] = [None]
        self._counts = [False]

    @property
    def current(self) -> int | None:
        return self._loops[-1]

    def enter(self) -> None:
        self._loops.append(self.current)
        self._counts.append(False)

    def step(self, item: object) -> None:
        self._loops[-1] = self._indices.get(id(item), self._loops[-2])
        self._counts[-1] = type(item) is int

    def assign(self, value: object) -> None:
        """In a loop over indices, the first message that is given a name is the one meant."""
        if self._counts[-1] and id(value) in self._indices:
            self.step(value)

    def leave(self) -> None:
        del self._loops[-1], self._counts[-1]


class _ReportingLoops(jinja2.visitor.NodeTransformer):
    """Makes a template tell a `_Tracker` of its loops. What it writes stays the same."""

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        self.generic_visit(node)
        if isinstance(node.target, nodes.Name):
            node.body.insert(0, _report("step", node.target.name))
        return [_report("enter"), node, _report("leave")]

    def visit_Assign(self, node: nodes.Assign) -> list[nodes.Node]:
        return [node, _report("assign", node.target.name)] if isinstance(node.target, nodes.Name) else [node]


def _report(event: str, *names: str) -> nodes.Node:
    # As a filter, since the sandbox makes a call several times as slow.
    tracker, *arguments = (nodes.Name(name, "load") for name in (_TRACKER, *names))
    return nodes.ExprStmt(nodes.Filter(tracker, f"{_TRACKER}{event}", arguments, [], None, None))


def _refuse(message: str) -> NoReturn:
    raise InputError(f"The chat template refuses this conversation: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """jinja2's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} changes no text. It is no guide to training: many put a turn's header inside it."""

    tags = {"generation"}  # noqa: RUF012  (jinja2 declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)
