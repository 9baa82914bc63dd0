"""The work of `jaxattn generate`: from a source and a text to streamed text.

The other commands that run a model open and load it here too.
"""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax

from jaxattn.checkpoints.conversion import plan_conversion
from jaxattn.checkpoints.opening import open_source
from jaxattn.checkpoints.source import Source
from jaxattn.checkpoints.tokenizer_files import open_tokenizer_files
from jaxattn.cli.generation_config import GenerationConfig
from jaxattn.cli.options import FILTERS, ModelOptions, SamplingOptions
from jaxattn.dtypes import choose_dtype
from jaxattn.errors import InputError
from jaxattn.inference.checks import whole_number
from jaxattn.inference.generation import Request
from jaxattn.inference.sampling import sampling_settings
from jaxattn.model.config import GPTConfig
from jaxattn.model.gpt import GPT
from jaxattn.model.tensor_parallel import tensor_devices
from jaxattn.text.model_tokenizer import ModelTokenizer
from jaxattn.text.tokenizer import GENERATION_FILE, TOKENIZER_FILE
from jaxattn.utils.compilation_cache import keep_compiled_programs
from jaxattn.utils.files import decode_chunks
from jaxattn.utils.terminal import hide_orbax_tracebacks, note, printable, quoted

if TYPE_CHECKING:
    from jaxattn.cli.generate import Arguments


def generate_text(arguments: "Arguments") -> None:
    """Check the flags before any download, and the whole request before any weight is read."""
    text = _checked_text(arguments)
    source, tokenizer = open_model(arguments)
    request = _request(arguments, text, source, tokenizer)
    with loaded(source, arguments) as model:
        tokens = (int(column[0]) for column in request.columns(model))
        _print_stream(tokens, tokenizer, request, opening=None if arguments.chat else text)


def open_model(options: ModelOptions) -> tuple[Source, ModelTokenizer]:
    """No weight is read yet."""
    keep_compiled_programs()
    hide_orbax_tracebacks()
    whole_number("--tensor-parallel", options.tensor_parallel, 1)
    source = open_source(options.source, options.config, options.base)
    return source, _tokenizer(options, source)


@contextlib.contextmanager
def loaded(source: Source, options: ModelOptions, cure: str = "a shorter text") -> Iterator[GPT]:
    """Yield the model. If the block runs out of the device's memory, the error advises `cure`."""
    try:
        dtype, _ = choose_dtype(options.dtype)
        devices = tensor_devices(source.config, options.tensor_parallel)
        conversion = plan_conversion(
            source, dtype, keep_float32=options.keep_float32, quantize=options.quantize, merge=False
        )
        for warning in conversion.warnings:
            note(f"Warning: {warning}")
        yield conversion.load(devices=devices)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise InputError(
            "The device has too little free memory for this model and its cache. Stop other programs that "
            f"use it, or choose a 16-bit --dtype, --quantize, --tensor-parallel, {cure} or a smaller model."
        ) from error


def generation_config(source: Source) -> GenerationConfig:
    defaults = GenerationConfig(source.tokenizer_files().get(GENERATION_FILE))
    if keys := defaults.not_applied():
        note(f"Warning: these keys of {defaults.origin} are not applied: {', '.join(keys)}.")
    return defaults


def chosen_sampling(options: SamplingOptions, defaults: GenerationConfig) -> dict[str, Any]:
    sampling = defaults.sampling(options.sampling_flags())
    if not sampling["temperature"] and any(sampling.get(name) for name in FILTERS):
        note("Warning: --top-k, --top-p and --min-p have no effect without a --temperature above 0.")
    return sampling


def _checked_text(arguments: "Arguments") -> str:
    sampling_settings([], **arguments.sampling_flags())
    if arguments.system is not None and not arguments.chat:
        raise InputError("--system is a message of a chat. Add --chat, or leave it out.")
    text = arguments.prompt
    if text == "-":
        text = "".join(decode_chunks("stdin", iter([sys.stdin.buffer.read()])))
    if not text:
        raise InputError("The prompt is empty. Give --prompt some text.")
    return text


def _tokenizer(arguments: ModelOptions, source: Source) -> ModelTokenizer:
    files = source.tokenizer_files()
    if arguments.tokenizer is not None:
        given = open_tokenizer_files(arguments.tokenizer)
        given.pop(GENERATION_FILE, None)  # that one is the model's
        kept = files.keys() if given.keys() == {TOKENIZER_FILE} else files.keys() & {GENERATION_FILE}
        files = {name: files[name] for name in kept} | given
    if TOKENIZER_FILE not in files:
        raise InputError(
            f"{quoted(arguments.tokenizer or arguments.source)} has no {TOKENIZER_FILE}. Name the one that "
            "the model was trained with: --tokenizer takes that file, its folder, or a hub id such as "
            "'openai-community/gpt2'."
        )
    return ModelTokenizer(files, source.config)


def _request(arguments: "Arguments", text: str, source: Source, tokenizer: ModelTokenizer) -> Request:
    config = source.config
    defaults = generation_config(source)
    sampling = chosen_sampling(arguments, defaults)
    ids = _prompt_ids(arguments, text, config, tokenizer)
    most, least = arguments.max_new_tokens, arguments.min_new_tokens
    return Request.of(
        config,
        [ids],
        defaults.max_new_tokens(len(ids), config.context_length) if most is None else most,
        min_new_tokens=defaults.min_new_tokens(len(ids)) if least is None else least,
        eos_id=[] if arguments.ignore_eos else tokenizer.stop_ids(chat=arguments.chat),
        vocab_size=tokenizer.vocab_size,
        **sampling,
    )


def _prompt_ids(arguments: "Arguments", text: str, config: GPTConfig, tokenizer: ModelTokenizer) -> list[int]:
    if arguments.chat:
        system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
        ids = tokenizer.encode_chat([*system, {"role": "user", "content": text}])
    else:
        ids = tokenizer.encode(text)
    if not ids:
        maker = "chat template" if arguments.chat else "tokenizer"
        raise InputError(f"The {maker} makes no token of the prompt. Check it, or give another text.")
    if max(ids) >= config.vocab_size:
        raise InputError(
            f"The prompt holds the token id {max(ids)}, and the model has {config.vocab_size} tokens. "
            "Name the model's own tokenizer with --tokenizer."
        )
    return ids


def _print_stream(
    tokens: Iterator[int], tokenizer: ModelTokenizer, request: Request, opening: str | None
) -> None:
    """Print the tokens as they come, after `opening` if they continue a text, and then their speed."""
    times = [time.perf_counter()]
    ended = False

    def without_eos() -> Iterator[int]:
        nonlocal ended
        for token in tokens:
            times.append(time.perf_counter())
            if not (ended := bool(request.rules.is_eos[token])):
                yield token

    prompt = request.prompts[0]
    try:
        write(opening or "")
        for piece in tokenizer.decode_stream(without_eos(), after=() if opening is None else prompt):
            write(piece)
    finally:
        write("\n")
    count = len(times) - 1
    report = f"{count} new token{'s' * (count != 1)} after a prompt of {len(prompt)}"
    if count > 1:
        report += f", at {(count - 1) / (times[-1] - times[1]):.1f} tokens/s"
    if count:
        report += f"; the first took {times[1] - times[0]:.1f} s, with any compilation"
    cut_short = count and not ended and request.rules.is_eos.any()
    note(f"{report}." + (" The limit on new tokens ended the text." if cut_short else ""))


def write(text: str) -> None:
    print(printable(text), end="", flush=True)
