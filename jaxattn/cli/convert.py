"""`jaxattn convert`: a PyTorch checkpoint as a Flax one, in the dtype that suits the device."""

import dataclasses
from typing import Annotated, Literal

import tyro

from jaxattn.cli import run_command
from jaxattn.errors import InputError
from jaxattn.utils.parsing import parse
from jaxattn.utils.terminal import hide_orbax_tracebacks, progress_bar, quoted, say


@dataclasses.dataclass(frozen=True)
class _Arguments:
    """Convert a PyTorch checkpoint to an Orbax one that jaxattn.load reads. For float16, report first
    on whether the model survives it."""

    source: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="SOURCE")]
    """A file, a folder, a Hugging Face hub id, or a training run."""
    dest: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="DEST")]
    """The folder to write. It appears whole or not at all."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """auto is bfloat16 on GPUs that have it, float16 on older GPUs, and float32 on CPUs."""
    base: Annotated[str | None, tyro.conf.arg(metavar="SOURCE")] = None
    """For a LoRA run or a PEFT folder, the model that it adapts; by default the one that it names."""
    config: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None
    """A config.json or params.json, if there is none inside or beside the weights."""
    keep_float32: bool = False
    """In float16, keep the parts that overflow, come near it or lose precision in float32."""
    quantize: Literal["fp8", "int8", "int4"] | None = None
    """Round the matrices to 8 or 4 bits, and report each one's error."""
    perplexity: Annotated[str | None, tyro.conf.arg(metavar="PATH")] = None
    """With --quantize, measure the change on this text. The unquantised model must fit the device."""
    force: bool = False
    """Replace a model that was converted to DEST before. Other files there stay."""


def main(argv: list[str]) -> None:
    arguments = parse(_Arguments, argv, "jaxattn convert")
    if arguments.perplexity is not None and arguments.quantize is None:
        raise InputError(
            "--perplexity measures what --quantize changes. Add that, or run `jaxattn perplexity`."
        )

    # These import JAX and Orbax, which --help should not wait for.
    from jaxattn.checkpoints import reporting
    from jaxattn.checkpoints.adapters import base_of
    from jaxattn.checkpoints.conversion import plan_conversion
    from jaxattn.checkpoints.opening import open_source
    from jaxattn.checkpoints.store import MODEL_FILE
    from jaxattn.dtypes import choose_dtype
    from jaxattn.utils.folders import check_destination

    sources = (arguments.source, arguments.config, arguments.base)
    check_destination(arguments.dest, force=arguments.force, markers=(MODEL_FILE,), spare=sources)
    hide_orbax_tracebacks()
    source = open_source(*sources)
    check_destination(arguments.dest, force=arguments.force, markers=(MODEL_FILE,), spare=[base_of(source)])
    dtype, reason = choose_dtype(arguments.dtype)
    say(reporting.describe_source(source))
    say(f"Dtype: {dtype.name} ({reason}).")
    # `perplexity` keeps such an adapter apart, so only the written model shows what merging it costs.
    is_apart = source.adapts_quantised_weights
    if arguments.perplexity is not None and is_apart:
        say("With the adapter beside its quantised base:")
        _perplexity(arguments, arguments.source, ("base", "config"))
    elif arguments.perplexity is not None:
        _perplexity(arguments, arguments.source, ("base", "config", "quantize"), "--compare")
    with progress_bar() as progress:
        conversion = plan_conversion(
            source, dtype, keep_float32=arguments.keep_float32, quantize=arguments.quantize, progress=progress
        )
        if findings := reporting.describe_conversion(conversion):
            say(findings)
        conversion.refuse_overflow()
        conversion.write(arguments.dest, force=arguments.force, progress=progress)
    if arguments.quantize:
        say(reporting.describe_rounding(conversion))
    elif is_apart:
        say("Warning: Quantising the result would undo the adapter; --quantize here keeps it.")
    say(f"Wrote {quoted(arguments.dest)}.")
    if arguments.perplexity is not None and is_apart:
        say("With the adapter merged:")
        _perplexity(arguments, arguments.dest, ())


def _perplexity(arguments: _Arguments, source: str, names: tuple[str, ...], *others: str) -> None:
    """That command lives with the trainer's readers of data, which this package may not import."""
    shared = {name: getattr(arguments, name) for name in ("dtype", *names)}
    flags = [f"--{name}={value}" for name, value in shared.items() if value is not None]
    flags += ["--keep-float32"] * arguments.keep_float32
    try:
        run_command(["perplexity", source, f"--data={arguments.perplexity}", *others, *flags])
    except InputError as error:  # it may name flags that this command lacks
        raise InputError(f"--perplexity runs `jaxattn perplexity --data`, which failed. {error}") from error
