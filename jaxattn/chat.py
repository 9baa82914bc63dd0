"""A model's chat template, found and rendered as transformers does. Templates run in jinja2's sandbox."""

import datetime
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from jaxattn.checkpoints.files import read_json, read_text
from jaxattn.errors import InputError
from jaxattn.quoting import quoted

TEMPLATE_FILE = "chat_template.jinja"
SETTINGS_FILE = "tokenizer_config.json"
_OLD_TOKENS_FILE = "special_tokens_map.json"
_MAX_TEMPLATE_BYTES = 2**20

type Files = Mapping[str, Path]  # a tokenizer's, by name


def special_tokens(files: Files) -> dict[str, str]:
    """The texts of bos_token, eos_token and their like."""
    old, settings = (read_json(files[n]) if n in files else {} for n in (_OLD_TOKENS_FILE, SETTINGS_FILE))
    tokens = {}
    # In transformers the older file wins, unless the settings have the key that came to replace it.
    for values in (old, settings) if "added_tokens_decoder" in settings else (settings, old):
        for key, value in values.items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                tokens[key] = text
    return tokens


def render_chat(files: Files, messages: Sequence[Mapping[str, str]]) -> str:
    """The text after which the assistant answers `messages`. It holds its own special tokens."""
    source, path = _find_template(files)
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    values = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    values |= special_tokens(files)
    try:
        return environment.from_string(source).render(values)
    except _RefusalError as error:
        raise InputError(f"The chat template refuses this conversation: {error}") from error
    except RecursionError as error:
        raise InputError(
            f"The chat template in {quoted(path)} nests too deeply. Mend it, or leave --chat out."
        ) from error
    except Exception as error:  # a template is a program, and may fail in any way
        line = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise InputError(
            f"The chat template in {quoted(path)} fails{line}: {str(error).rstrip('.')}. "
            "Mend it, or leave --chat out."
        ) from error


def _find_template(files: Files) -> tuple[str, Path]:
    if path := files.get(TEMPLATE_FILE):
        return read_text(path, max_bytes=_MAX_TEMPLATE_BYTES), path
    if path := files.get(SETTINGS_FILE):
        found = read_json(path).get("chat_template")
        if isinstance(found, list):
            found = {entry.get("name"): entry.get("template") for entry in found if isinstance(entry, dict)}
        if isinstance(found, dict):
            found = found.get("default")
        if isinstance(found, str):
            return found, path
    raise InputError(
        f"This model has no chat template: there is no {TEMPLATE_FILE}, nor a default one in "
        f"{SETTINGS_FILE}. Leave --chat out, or name a source that has one with --tokenizer."
    )


class _RefusalError(Exception):
    """What a template raises for a conversation that its model was not trained on."""


def _refuse(message: str) -> NoReturn:
    raise _RefusalError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """jinja2's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012  (jinja2 declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)
