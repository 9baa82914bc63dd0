"""`jaxattn train`: a preset or a TOML file, then the flags on top of it."""

import dataclasses
import os
import tomllib
from pathlib import Path
from typing import Annotated, Any

import tyro

from jaxattn.errors import InputError
from jaxattn.utils.extras import require
from jaxattn.utils.parsing import parse
from jaxattn.utils.terminal import hide_orbax_tracebacks

from .config import CONTEXT_KEYS, TrainConfig, check_config
from .presets import presets, read_config

_MODEL_FLAG = "--model."
_WEIGHTS, _TARGETS = "--data-weights", "--lora.targets"


@dataclasses.dataclass(frozen=True)
class _Arguments:
    preset: Annotated[str | None, tyro.conf.Positional, tyro.conf.arg(metavar="PRESET | FILE.toml")] = None
    """By default `default`, with --init-from `finetune`, and with --lora.rank `lora`."""
    config: Annotated[TrainConfig, tyro.conf.arg(name="")] = dataclasses.field(default_factory=TrainConfig)


def main(argv: list[str]) -> None:
    config = parse_arguments(argv)
    if config.tensorboard:
        require("tensorboard.summary", needed_by="--tensorboard")
    if config.wandb:
        require("wandb", needed_by="--wandb")
    # JAX takes three quarters of a GPU by default, and a trainer has the card to itself.
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.92")
    if config.dry_run:
        from .dry_run import dry_run

        dry_run(config)
        return
    from .trainer import train  # it imports JAX, which --help should not wait for

    hide_orbax_tracebacks()
    train(config)


def parse_arguments(argv: list[str]) -> TrainConfig:
    _refuse_expanded_glob(argv)
    model, data, argv = _take_flags(argv)
    lists, argv = _take_lists(argv)
    first = _parse(argv, TrainConfig())  # only to learn the preset, which may stand anywhere
    tuning = "finetune" if first.config.lora.rank is None else "lora"
    preset = first.preset or (tuning if first.config.init_from else "default")
    config = _parse(argv, read_config(preset)).config
    if any(word.partition("=")[0] == "--steps" for word in argv):
        if first.config.epochs is not None:
            raise InputError("Both --steps and --epochs set the run's length. Give one.")
        config = dataclasses.replace(config, epochs=None)
    if _WEIGHTS in lists:
        config = dataclasses.replace(
            config, data_weights=tuple(float(_model_value(x)) for x in lists[_WEIGHTS])
        )
    if _TARGETS in lists:
        targets = tuple(lists[_TARGETS])
        config = dataclasses.replace(config, lora=dataclasses.replace(config.lora, targets=targets))
    if data:
        config = dataclasses.replace(config, data=tuple(path for path in data if path != "None"))
    check_config(config)
    name, stated = Path(preset).stem, config.model
    if config.init_from and preset in presets():  # its context is that of its own model
        stated = {key: value for key, value in stated.items() if key not in CONTEXT_KEYS}
    return dataclasses.replace(config, out=config.out or f"runs/{name}", model=stated | model)


def _parse(argv: list[str], defaults: TrainConfig) -> _Arguments:
    description = (
        "Train a GPT, or resume the run in --out.\n\n"
        f"Presets: {', '.join(presets())}.\n\n"
        "Flags override the preset; the defaults below hold where it is silent. --model.KEY VALUE sets "
        "any field of jaxattn.GPTConfig, as in --model.num-layers 6 --model.bias false."
    )
    default = _Arguments(config=defaults)
    return parse(
        _Arguments, argv, "jaxattn train", negated_flags=True, default=default, description=description
    )


def _refuse_expanded_glob(argv: list[str]) -> None:
    """Refuse a glob that the shell has expanded, whose second file would be taken for the config."""
    for flag, first, second in zip(argv, argv[1:], argv[2:], strict=False):
        alike = flag == "--data" and Path(first).suffix == Path(second).suffix != ".toml"
        if alike and os.path.isfile(second) and second not in presets():
            raise InputError(
                f"--data takes one path, and got {first!r} and {second!r}. Repeat --data before each, name "
                "their folder, or put the glob in quotes, as in --data 'texts/*.txt'."
            )


def _take_flags(argv: list[str]) -> tuple[dict[str, Any], list[str], list[str]]:
    """Return the model's keys, the data, and the words that are left for tyro.

    tyro would need GPTConfig, which imports JAX, and would add a repeated --data to the preset's.
    """
    model, data, rest = {}, [], []
    words = iter(argv)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag != "--data" and not flag.startswith(_MODEL_FLAG):
            rest.append(word)
            continue
        value = value if equals else next(words, "--")
        if flag == "--data":
            if value.startswith("--") and not equals:
                raise InputError("--data needs a path, as in --data book.txt.")
            data.append(value)
        elif not value or value.startswith("--"):
            raise InputError(f"{flag} needs a value, as in --model.num-layers 6 or --model.bias false.")
        else:
            model[flag.removeprefix(_MODEL_FLAG).replace("-", "_")] = _model_value(value)
    return model, data, rest


def _take_lists(argv: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Return the values of the flags that take several, by spaces or commas, and the words that are left."""
    lists: dict[str, list[str]] = {}
    rest, values = [], None
    for word in argv:
        flag, _, text = word.partition("=")
        if (flag := flag.replace("_", "-")) in (_WEIGHTS, _TARGETS):
            values = lists.setdefault(flag, [])
        elif values is None or word.startswith("--") or word.endswith(".toml") or word in presets():
            rest.append(word)
            values = None
        else:
            text = word
        if values is not None:
            values += text.replace(",", " ").split()
    if [] in lists.values() or not all(
        isinstance(_model_value(x), int | float) for x in lists.get(_WEIGHTS, ())
    ):
        raise InputError(f"Give values as in {_WEIGHTS} 3 1 and {_TARGETS} q_proj v_proj.")
    return lists, rest


def _model_value(text: str) -> Any:
    """Read a value as TOML does, or as tyro does for the other flags; a bare word is a string."""
    if text in (python := {"None": None, "True": True, "False": False}):
        return python[text]
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        try:
            return float(text)  # TOML refuses .5
        except ValueError:
            return text
