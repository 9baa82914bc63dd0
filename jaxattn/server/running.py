"""Start a server in this process, and stop it without cutting an answer short."""

import concurrent.futures
import contextlib
import ipaddress
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import uvicorn

from jaxattn.engine.engine import Engine
from jaxattn.errors import InputError
from jaxattn.inference import checks
from jaxattn.model.gpt import GPT
from jaxattn.server.app import make_app
from jaxattn.server.intake import Intake
from jaxattn.server.protocol import Http
from jaxattn.server.worker import Worker
from jaxattn.text.model_tokenizer import ModelTokenizer
from jaxattn.utils.terminal import quoted

GRACE_SECONDS = 10.0  # for clients to take what is ready, once the engine has finished
_BACKLOG = 2048
# The engine's thread lets go of the GIL several times a step, and by default may wait 5 ms to get it back.
_SWITCH_SECONDS = 0.001
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, or they would send on one that is closing


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes a free one. Connections wait until a server takes the socket."""
    checks.whole_number("The port", port, 0, 65535)
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(
            f"Port {port} of {quoted(host)} cannot be opened: {reason}. Choose another --port or --host."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit that
    return listener


def is_local(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


class Server:
    def __init__(self, app: Any, listener: socket.socket, engine: Engine, worker: Worker) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.engine, self.worker = engine, worker
        config = uvicorn.Config(
            app,
            loop="asyncio",  # uvloop keeps the GIL while it writes to a socket
            http=Http,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,  # a URL may hold anything
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._http = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._http.run, args=([listener],), name="jaxattn-http", daemon=True
        )
        self._is_hurried = False

    def start(self) -> None:
        self._thread.start()
        while not self._http.started:
            self._thread.join(0.01)
            if not self._thread.is_alive():
                raise RuntimeError("The HTTP server did not start.")

    def stop(self, *, at_once: bool = False) -> None:
        """Take no more requests. It only sets flags, so a signal handler may call it."""
        self._is_hurried |= at_once
        self._http.should_exit = True

    def wait(self) -> None:
        """Until it has been stopped, or its engine has failed, and its requests have ended."""
        last_needed = time.monotonic()
        while self._thread.is_alive():
            if self.worker.has_failed:
                self.stop()
            if self.worker.is_busy or not self._http.should_exit:
                last_needed = time.monotonic()
            if self._is_hurried or time.monotonic() - last_needed > GRACE_SECONDS:
                for connection in list(self._http.server_state.connections):
                    with contextlib.suppress(RuntimeError):  # the loop has just closed
                        connection.loop.call_soon_threadsafe(connection.transport.abort)
            self._thread.join(0.1)


@contextlib.contextmanager
def serving(
    model: GPT,
    tokenizer: ModelTokenizer,
    *,
    listener: socket.socket | None = None,
    name: str = "model",
    api_key: str | None = None,
    sampling: Mapping[str, Any] | None = None,
    max_requests: int = 256,
    max_queue: int = 1024,
    **sizes: Any,
) -> Iterator[Server]:
    """Serve on two threads, at the `.url` of what it yields. Leaving the block lets running requests finish.

    Args:
        listener: From `listen`. By default a free port of 127.0.0.1.
        name: The model's, in the API.
        sampling: Defaults for temperature, top_k, top_p, min_p and repetition_penalty.
        max_queue: The choices that it holds beyond `max_requests`. More get a 429.
        sizes: Further arguments of `Engine`.
    """
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(listener or listen("127.0.0.1", 0))
        checks.whole_number("max_queue", max_queue, 0)
        engine = Engine(model, max_requests=max_requests, vocab_size=tokenizer.vocab_size, **sizes)
        intake = Intake(engine, tokenizer, name, sampling or {}, max_requests + max_queue)
        worker = Worker(engine, max_requests + max_queue)
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(2, "jaxattn-intake"))
        app = make_app(intake, worker, pool, api_key=api_key, is_local=is_local(listener))
        server = Server(app, listener, engine, worker)
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)
        worker.start()
        stack.callback(worker.stop)
        stack.callback(server.wait)
        stack.callback(server.stop)
        server.start()
        try:
            yield server
        except BaseException:
            server.stop(at_once=True)
            raise
