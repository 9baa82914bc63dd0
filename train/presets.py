"""Read a preset, or the user's own TOML file, into a typed config."""

import dataclasses
import difflib
import os
import re
import tomllib
import types
import typing
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from jaxattn.errors import InputError
from jaxattn.utils.files import MAX_NESTING, nests_too_deep, read_text

from .config import TrainConfig

_MAX_BYTES = 2**20
# tomllib's time and memory grow with the square of a key's dots, so such a key must not reach it.
_DEEP_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_NESTING}}}"""
)
_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string in quotes",
    dict: "a [section]",
    tuple: "a string in quotes, or a list of them",
}


def presets() -> dict[str, Path]:
    # An editable install leaves the presets beside this package, not in it; the import finds both.
    from jaxattn_train import configs

    return {path.stem: path for path in sorted(Path(configs.__file__).parent.glob("*.toml"))}


def read_config(source: str) -> TrainConfig:
    """`source` is a preset's name or a file's path."""
    known = presets()
    path = known.get(source, Path(os.path.expanduser(source)))
    if not os.path.exists(path):
        raise InputError(f"{source!r} is neither a preset nor a file. {_suggest(source, known, 'presets')}")
    advice = "To train on text, pass it with --data."
    if path.is_dir() or path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{source!r} is a folder or is over 1 MiB, so it is no TOML config. {advice}")
    text = read_text(path, max_bytes=_MAX_BYTES)
    too_deep = InputError(f"{source!r} nests more than {MAX_NESTING} levels deep. Flatten it.")
    if _DEEP_KEY.search(text):
        raise too_deep
    try:
        table = tomllib.loads(text)
    except RecursionError as error:
        raise too_deep from error
    except ValueError as error:  # not only TOMLDecodeError: a number of thousands of digits is a plain one
        # Quoting the line shows what an editor hides, such as a no-break space.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text[-80:]
        advice = f"Mend {line!r:.200}." if path.suffix.lower() == ".toml" else advice
        raise InputError(f"{source!r} is not valid TOML: {error}. {advice}") from error
    if nests_too_deep(table):
        raise too_deep
    try:
        config = _section(TrainConfig, table, prefix="")
        if {"steps", "epochs"} <= table.keys():
            raise InputError("Both steps and epochs set the run's length. Keep one.")
        top_keys = vars(config)
        for key in config.model:  # its other keys are checked once JAX is imported
            if key in top_keys:
                raise InputError(f"'model.{key}' is an unknown key. {_advice_for_unknown(key, top_keys)}")
    except InputError as error:
        raise InputError(f"In {source!r}: {error}") from error
    return config


def _section[T](kind: type[T], table: dict[str, Any], prefix: str) -> T:
    fields = typing.get_type_hints(kind)
    for key in table:
        if key not in fields:
            raise InputError(f"{prefix + key!r} is an unknown key. {_advice_for_unknown(key, fields)}")
    return kind(**{key: _typed(prefix + key, value, fields[key]) for key, value in table.items()})


def _typed(key: str, value: Any, kind: Any) -> Any:
    # TOML has no null, so an optional key that is there has a value.
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        kind = typing.get_args(kind)[0]
    if typing.get_origin(kind) is Literal:
        if value not in (choices := typing.get_args(kind)):
            raise InputError(f"{key} is {value!r:.80}; it must be one of {', '.join(choices)}.")
        return value
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return _section(kind, _typed(key, value, dict), prefix=f"{key}.")
    several = value if type(value) is list else [value]
    if typing.get_args(kind)[:1] == (float,):
        return tuple(_typed(key, item, float) for item in several)
    kind = typing.get_origin(kind) or kind
    if kind is tuple and all(type(item) is str for item in several):
        return tuple(several)
    if kind is float and type(value) is int and abs(value) < 2**64:
        return float(value)
    if type(value) is not kind:
        raise InputError(f"{key} is {value!r:.80}; it must be {_TYPE_NAMES[kind]}.")
    return value


def _advice_for_unknown(key: str, known: Collection[str]) -> str:
    for name, kind in typing.get_type_hints(TrainConfig).items():
        if name == key:
            return "It belongs at the top of the file, above the first [section]."
        if dataclasses.is_dataclass(kind) and key in typing.get_type_hints(kind):
            return f"It belongs under [{name}]."
    return _suggest(key, known, "keys")


def _suggest(name: str, known: Collection[str], plural: str) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return (f"Did you mean {close[0]!r}? " if close else "") + f"The {plural} are: {', '.join(known)}."
