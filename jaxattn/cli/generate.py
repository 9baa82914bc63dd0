"""`jaxattn generate`: its arguments. `generation` does the work."""

import dataclasses
from typing import Annotated, Literal

import tyro

from jaxattn.utils.parsing import parse


@dataclasses.dataclass(frozen=True)
class Arguments:
    """Continue a text, or answer it with --chat. The text goes to stdout as it is made, and the speed to
    stderr. The model's generation_config.json gives the defaults of the lengths and of sampling."""

    source: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="SOURCE")]
    """A training run, a converted model, a Hugging Face hub id, or a PyTorch file or folder."""
    prompt: Annotated[str, tyro.conf.arg(metavar="TEXT")]
    """The text to continue; - reads it from stdin."""
    max_new_tokens: Annotated[int | None, tyro.conf.arg(metavar="N")] = None
    """By default the model's limit or else 256, or as many as still fit."""
    min_new_tokens: Annotated[int | None, tyro.conf.arg(metavar="N")] = None
    """The text does not end before it has so many."""
    temperature: Annotated[float | None, tyro.conf.arg(metavar="T")] = None
    """0 takes the likeliest token; above 0, tokens are sampled. By default the model's, or else 0."""
    top_k: Annotated[int | None, tyro.conf.arg(metavar="K")] = None
    """Sample only among this many of the likeliest tokens; 0 keeps all."""
    top_p: Annotated[float | None, tyro.conf.arg(metavar="P")] = None
    """Sample only among the likeliest tokens whose probability reaches this share."""
    min_p: Annotated[float | None, tyro.conf.arg(metavar="P")] = None
    """Sample only among tokens that are at least this share as likely as the likeliest."""
    repetition_penalty: Annotated[float | None, tyro.conf.arg(metavar="R")] = None
    """Above 1, tokens that the text already holds become less likely."""
    seed: Annotated[int, tyro.conf.arg(metavar="N")] = 0
    """Another seed gives another sample."""
    chat: bool = False
    """Put the prompt into the model's chat template as the user's turn, and print the answer."""
    system: Annotated[str | None, tyro.conf.DisallowNone, tyro.conf.arg(metavar="TEXT")] = None
    """The system message, with --chat."""
    ignore_eos: bool = False
    """Go on past the tokens with which the model ends a text."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """auto is bfloat16 on GPUs that have it, float16 on older GPUs, and float32 on CPUs."""
    keep_float32: bool = False
    """In float16, keep the parts that overflow, come near it or lose precision in float32."""
    tokenizer: Annotated[str | None, tyro.conf.arg(metavar="SOURCE")] = None
    """A tokenizer.json, or a folder or hub id that has one; by default the model's own."""
    base: Annotated[str | None, tyro.conf.arg(metavar="SOURCE")] = None
    """For a LoRA run or a PEFT folder, the model that it adapts; by default the one that it names."""
    config: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None
    """A config.json or params.json, if there is none inside or beside the weights."""


def main(argv: list[str]) -> None:
    arguments = parse(Arguments, _with_texts_attached(argv), "jaxattn generate")

    from jaxattn.cli.generation import generate_text  # it imports JAX, which --help should not wait for

    generate_text(arguments)


def _with_texts_attached(argv: list[str]) -> list[str]:
    """A text that starts with a dash would otherwise be read as an option."""
    words, attached = iter(argv), []
    for word in words:
        if word in ("--prompt", "--system") and (text := next(words, None)) is not None:
            word = f"{word}={text}"
        attached.append(word)
    return attached
