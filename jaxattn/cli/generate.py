"""`jaxattn generate`: its arguments. `generation` does the work."""

import dataclasses
from typing import Annotated

import tyro

from jaxattn.cli.options import ModelOptions, SamplingOptions, with_texts_attached
from jaxattn.utils.parsing import parse


@dataclasses.dataclass(frozen=True)
class Arguments(SamplingOptions, ModelOptions):
    """Continue a text, or answer it with --chat. The text goes to stdout as it is made, and the speed to
    stderr. The model's generation_config.json gives the defaults of the lengths and of sampling."""

    prompt: Annotated[str, tyro.conf.arg(metavar="TEXT")]
    """The text to continue; - reads it from stdin."""
    max_new_tokens: Annotated[int | None, tyro.conf.arg(metavar="N")] = None
    """By default the model's limit or else 256, or as many as still fit."""
    min_new_tokens: Annotated[int | None, tyro.conf.arg(metavar="N")] = None
    """The text does not end before it has so many."""
    chat: bool = False
    """Put the prompt into the model's chat template as the user's turn, and print the answer."""
    system: Annotated[str | None, tyro.conf.DisallowNone, tyro.conf.arg(metavar="TEXT")] = None
    """The system message, with --chat."""
    ignore_eos: bool = False
    """Go on past the tokens with which the model ends a text."""


def main(argv: list[str]) -> None:
    arguments = parse(Arguments, with_texts_attached(argv), "jaxattn generate")

    from jaxattn.cli.generation import generate_text  # it imports JAX, which --help should not wait for

    generate_text(arguments)
