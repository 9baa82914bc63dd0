"""`jaxattn perplexity`: its arguments. It lives beside the trainer, whose readers of data it uses."""

import dataclasses
from typing import Annotated

import tyro

from jaxattn.cli.options import ModelOptions
from jaxattn.errors import InputError
from jaxattn.utils.parsing import parse


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(ModelOptions):
    """Measure a model's perplexity on text. Each document is scored by itself, a long one in overlapping
    windows. Every token but a document's first counts once."""

    data: Annotated[str, tyro.conf.arg(metavar="PATH")]
    """A file of text, JSON Lines, CSV or Parquet; a folder; or a glob in quotes."""
    text_field: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """The field that holds a row's text; by default "text"."""
    window: Annotated[int | None, tyro.conf.arg(metavar="N")] = None
    """The most tokens that the model sees at once; by default its context length, up to 2048."""
    stride: Annotated[int | None, tyro.conf.arg(metavar="N")] = None
    """How far each window lies after the one before; by default half a window."""
    compare: bool = False
    """With --quantize, score the model without it too, and give the change."""


def main(argv: list[str]) -> None:
    arguments = parse(Arguments, argv, "jaxattn perplexity")
    if sum(word.partition("=")[0] == "--data" for word in argv) > 1:
        raise InputError("--data is given twice. Name a folder or a glob, or run the command for each.")
    if arguments.compare and arguments.quantize is None:
        raise InputError("--compare measures what --quantize changes. Add that.")

    from .text_scores import report_perplexity  # it imports JAX, which --help should not wait for

    report_perplexity(arguments)
