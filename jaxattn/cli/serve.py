"""`jaxattn serve`: from a source to a running server, and from a signal to its end."""

import dataclasses
import os
import signal
import sys
from typing import TYPE_CHECKING, Annotated

import tyro

from jaxattn.cli.options import EngineOptions
from jaxattn.errors import InputError
from jaxattn.utils.extras import require
from jaxattn.utils.parsing import parse
from jaxattn.utils.terminal import note, quoted

if TYPE_CHECKING:
    from jaxattn.server.running import Server

KEY_VARIABLE = "JAXATTN_API_KEY"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(EngineOptions):
    """Serve a model over OpenAI's API. If JAXATTN_API_KEY is set, clients must send that key. SIGTERM or
    Ctrl-C lets running requests finish, and a second one does not wait for them."""

    host: Annotated[str, tyro.conf.arg(metavar="ADDRESS")] = "127.0.0.1"
    """The address to listen on; 0.0.0.0 lets other machines in."""
    port: Annotated[int, tyro.conf.arg(metavar="N")] = 8000
    """0 takes a free one."""
    name: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """What requests call the model; by default SOURCE."""
    max_requests: Annotated[int, tyro.conf.arg(metavar="N")] = 256
    """How many run at once."""
    max_queue: Annotated[int, tyro.conf.arg(metavar="N")] = 1024
    """How many more may wait. Further ones get a 429."""
    cache_tokens: Annotated[int | None, tyro.conf.arg(metavar="N")] = None
    """The tokens that the KV cache holds for all together; by default most of a GPU's free memory."""


def main(argv: list[str]) -> None:
    arguments = parse(Arguments, argv, "jaxattn serve")
    api_key = _api_key()
    for name, least in (("max_requests", 1), ("max_queue", 0), ("cache_tokens", 1)):
        if (value := getattr(arguments, name)) is not None and value < least:
            raise InputError(f"--{name.replace('_', '-')} is {value}; pass a whole number from {least}.")
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        require(module, needed_by="jaxattn serve", extra="serve")

    # These import JAX, which --help should not wait for.
    from jaxattn.cli.drafts import check_draft_flags, open_draft
    from jaxattn.cli.generation import generation_config, loaded, open_model
    from jaxattn.server.running import is_local, listen, serving

    check_draft_flags(arguments)
    with listen(arguments.host, arguments.port) as listener:  # before the model, which may take minutes
        if api_key is None and not is_local(listener):
            note(
                f"Warning: whoever reaches this port can use the model. Set {KEY_VARIABLE} to require a key."
            )
        source, tokenizer = open_model(arguments)
        load_draft = open_draft(arguments, source, tokenizer)
        name, sampling = arguments.name or arguments.source, generation_config(source).stated_sampling()
        note("Loading the model and compiling.")
        with (
            loaded(source, arguments, "fewer --cache-tokens or --max-requests") as model,
            serving(
                model,
                tokenizer,
                listener=listener,
                name=name,
                api_key=api_key,
                sampling=sampling,
                max_requests=arguments.max_requests,
                max_queue=arguments.max_queue,
                cache_tokens=arguments.cache_tokens,
                cache_dtype=arguments.cache_dtype,
                **load_draft(),
            ) as server,
        ):
            _stop_at_signals(server)
            note(f"Serving {quoted(name)} at {server.url}/v1, with a context of {server.engine.max_length}.")
            server.wait()
    if server.worker.has_failed:
        sys.exit(1)
    note("Stopped.")


def _api_key() -> str | None:
    """An empty one is most likely a script's unset variable, and must not open the server."""
    if (key := os.environ.get(KEY_VARIABLE)) is None:
        return None
    if not (key := key.strip()) or not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} is empty, or not printable ASCII. Give it a key, or unset it.")
    return key


def _stop_at_signals(server: "Server") -> None:
    is_stopping = False

    def stop(*_: object) -> None:
        nonlocal is_stopping
        server.stop(at_once=is_stopping)
        is_stopping = True

    for number in (signal.SIGTERM, signal.SIGINT):
        if signal.getsignal(number) is not signal.SIG_IGN:  # a job in the background ignores Ctrl-C
            signal.signal(number, stop)
