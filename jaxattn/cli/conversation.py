"""The work of `jaxattn chat`. Each turn sends the whole conversation; the prefix cache holds most of it."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from jaxattn.cli.drafts import check_draft_flags, open_draft
from jaxattn.cli.generation import chosen_sampling, generation_config, loaded, open_model, write
from jaxattn.engine.engine import Engine
from jaxattn.engine.interrupts import holding_ctrl_c
from jaxattn.engine.request import Request
from jaxattn.errors import InputError
from jaxattn.inference import checks
from jaxattn.inference.sampling import sampling_settings
from jaxattn.text.model_tokenizer import ModelTokenizer
from jaxattn.utils.files import decode_chunks
from jaxattn.utils.terminal import note

if TYPE_CHECKING:
    from jaxattn.cli.chat import Arguments

_CLEAR = "/clear"


def converse(arguments: "Arguments") -> None:
    """Check the flags before any download, and the template before any weight is read."""
    sampling_settings([], **arguments.sampling_flags())
    if arguments.max_new_tokens is not None:
        checks.whole_number("--max-new-tokens", arguments.max_new_tokens, 1)
    check_draft_flags(arguments)
    source, tokenizer = open_model(arguments)
    load_draft = open_draft(arguments, source, tokenizer)
    sampling = chosen_sampling(arguments, generation_config(source))
    opening = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    tokenizer.encode_chat([*opening, {"role": "user", "content": "Hello"}])
    with loaded(source, arguments) as model:
        engine = Engine(
            model,
            max_requests=1,
            cache_dtype=arguments.cache_dtype,
            vocab_size=tokenizer.vocab_size,
            **load_draft(),
        )
        messages, is_typed = opening, sys.stdin.isatty()
        for line in _typed_lines() if is_typed else _piped_lines():
            if line.strip() == _CLEAR:
                messages = opening
            elif line.strip():
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    answer = _answer(engine, tokenizer, asked, arguments.max_new_tokens, sampling)
                except InputError as error:
                    if not is_typed:  # the lines that follow count on this one
                        raise
                    note(str(error))
                else:
                    messages = [*asked, {"role": "assistant", "content": answer}]


def _typed_lines() -> Iterator[str]:
    note(f"Ctrl-C stops an answer, {_CLEAR} starts a new conversation, and Ctrl-D leaves.")
    stdin: Any = sys.stdin
    stdin.reconfigure(errors="surrogateescape")  # then the tokenizer refuses that line alone
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # it gives `input` editing and a history
    with contextlib.suppress(EOFError):
        while True:
            yield input("> " if sys.stdout.isatty() else "")
    note("")


def _piped_lines() -> Iterator[str]:
    """Each as soon as it has come, so that a program can wait for the answer."""
    stdin: Any = sys.stdin.buffer
    rest = ""
    for text in decode_chunks("stdin", iter(stdin.read1, b"")):
        *lines, rest = (rest + text).split("\n")
        yield from lines
    yield rest


def _answer(
    engine: Engine,
    tokenizer: ModelTokenizer,
    messages: list[dict[str, str]],
    limit: int | None,
    sampling: dict[str, Any],
) -> str:
    ids = tokenizer.encode_chat(messages)
    if (room := engine.max_length - len(ids)) < 1:
        raise InputError(
            f"With this message the conversation has {len(ids)} tokens, and the context holds "
            f"{engine.max_length}. Send a shorter one, or start again with {_CLEAR}."
        )
    count = min(limit or room, room)
    request = engine.request(ids, max_new_tokens=count, eos_id=tokenizer.eos_ids, **sampling)
    pieces = []
    with holding_ctrl_c() as is_pressed:
        for piece in tokenizer.decode_stream(_tokens(engine, request, is_pressed)):
            pieces.append(piece)
            write(piece)
    write("\n")
    if request.finish_reason == "error":
        raise InputError(
            "The model's logits are not finite. In float16, use --keep-float32 or another --dtype; "
            "otherwise its weights may be damaged."
        )
    endings = {
        "cancelled": " Ctrl-C stopped the answer.",
        "length": f" The context is full; {_CLEAR} empties it."
        if count == room
        else " The limit ended the answer.",
    }
    note(
        f"[{len(request.output)} new tokens after {len(ids)}, of which {request.cached_tokens} were cached."
        f"{endings.get(request.finish_reason or '', '')}]"
    )
    return "".join(pieces)


def _tokens(engine: Engine, request: Request, is_pressed: Callable[[], bool]) -> Iterator[int]:
    engine.add(request)
    done = request.prompt_length
    while request.finish_reason is None and not is_pressed():
        engine.step()
        yield from (token for token in request.tokens[done:] if token not in request.settings.eos_ids)
        done = len(request.tokens)
    engine.cancel(request)
