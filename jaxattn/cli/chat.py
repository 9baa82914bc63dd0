"""`jaxattn chat`: its arguments. `conversation` does the work."""

import dataclasses
from typing import Annotated

import tyro

from jaxattn.cli.options import EngineOptions, SamplingOptions, with_texts_attached
from jaxattn.utils.parsing import parse


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(SamplingOptions, EngineOptions):
    """Talk with a chat model. Each line of stdin is a message. Ctrl-C stops an answer, /clear starts a new
    conversation, and Ctrl-D leaves. The model's generation_config.json gives the defaults of sampling."""

    system: Annotated[str | None, tyro.conf.DisallowNone, tyro.conf.arg(metavar="TEXT")] = None
    """The system message."""
    max_new_tokens: Annotated[int | None, tyro.conf.arg(metavar="N")] = None
    """The most of one answer; by default as many as still fit."""


def main(argv: list[str]) -> None:
    arguments = parse(Arguments, with_texts_attached(argv), "jaxattn chat")

    from jaxattn.cli.conversation import converse  # it imports JAX, which --help should not wait for

    converse(arguments)
