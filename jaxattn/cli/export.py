"""`jaxattn export`: any model that jaxattn loads, as a Hugging Face safetensors folder."""

import dataclasses
from typing import Annotated, Literal

import tyro

from jaxattn.utils.parsing import parse
from jaxattn.utils.terminal import hide_orbax_tracebacks, progress_bar, quoted, say


@dataclasses.dataclass(frozen=True)
class _Arguments:
    """Write a model, with its tokenizer, as a folder that transformers loads."""

    source: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="SOURCE")]
    """A training run, a converted model, or anything else that `jaxattn convert` reads."""
    dest: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="DEST")]
    """The folder to write. It appears whole or not at all."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """auto keeps every weight as it is stored, and merges an adapter in its base's dtype."""
    adapter: bool = False
    """Write a LoRA run's adapter alone, as a folder that peft loads."""
    base: Annotated[str | None, tyro.conf.arg(metavar="SOURCE")] = None
    """For a LoRA run or a PEFT folder, the model that it adapts; by default the one that it names."""
    config: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None
    """A config.json or params.json, if there is none inside or beside the weights."""
    force: bool = False
    """Replace the safetensors model in DEST. Other files there stay."""


def main(argv: list[str]) -> None:
    arguments = parse(_Arguments, argv, "jaxattn export")

    # These import JAX and Orbax, which --help should not wait for.
    from jaxattn.checkpoints import peft, reporting
    from jaxattn.checkpoints.adapters import base_of
    from jaxattn.checkpoints.export import WEIGHT_FILES, export, export_adapter, plan_export
    from jaxattn.checkpoints.opening import open_source
    from jaxattn.utils.folders import check_destination

    sources = (arguments.source, arguments.config, arguments.base)
    markers = peft.WEIGHT_FILES[:1] if arguments.adapter else WEIGHT_FILES
    check_destination(arguments.dest, force=arguments.force, markers=markers, spare=sources)
    hide_orbax_tracebacks()
    source = open_source(*sources)
    check_destination(arguments.dest, force=arguments.force, markers=markers, spare=[base_of(source)])
    say(reporting.describe_source(source))
    if arguments.adapter:
        export_adapter(source, arguments.dest, arguments.dtype, force=arguments.force)
        say(f"Wrote {quoted(arguments.dest)}: a PEFT adapter.")
        return
    with progress_bar() as progress:
        conversion = plan_export(source, arguments.dtype, progress)
        for warning in conversion.warnings:
            say(f"Warning: {warning}")
        architecture = export(conversion, arguments.dest, force=arguments.force, progress=progress)
    say(f"Wrote {quoted(arguments.dest)}: a {architecture} in {conversion.dtype.name}.")
