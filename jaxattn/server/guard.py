"""What stands before every route: who may call, how much they may send, and what a fault reveals."""

import asyncio
import hmac
import ipaddress
import urllib.parse

from fastapi import Request
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxattn.server.errors import ApiError, reported
from jaxattn.server.metrics import Metrics

MAX_BODY_BYTES = 8 * 2**20
BODY_SECONDS = 60.0


class Guard:
    """ASGI middleware. No exception passes it, since uvicorn would log the message."""

    def __init__(self, app: ASGIApp, *, api_key: str | None, is_local: bool, metrics: Metrics) -> None:
        self._app, self._is_local, self._metrics = app, is_local, metrics
        self._key = None if api_key is None else api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False

        async def counting(message: Message) -> None:
            nonlocal has_started
            if not has_started:
                has_started = True
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        try:
            if scope["path"] != "/health":
                self._admit(Headers(scope=scope))
            await self._app(scope, receive, counting)
            return
        except ClientDisconnect:
            return
        except Exception as error:
            response = reported(error).response()
        if not has_started:
            await response(scope, receive, counting)

    def _admit(self, headers: Headers) -> None:
        if self._key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if (
                not hmac.compare_digest(key.strip().encode("latin-1"), self._key)
                or scheme.lower() != "bearer"
            ):
                message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
                raise ApiError(401, message, code="invalid_api_key")
        elif self._is_local and not _names_loopback(headers.get("host", "localhost")):
            # A web page can point its own domain at 127.0.0.1, and so pass the browser's checks.
            message = "Without an API key, this server answers only to localhost or a loopback address."
            raise ApiError(403, message, code="host_not_allowed")


async def json_body(request: Request) -> bytes:
    """A web page cannot send JSON's content type elsewhere without CORS, which is never granted."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Send the body as JSON, with 'Content-Type: application/json'.")
    too_large = f"The body is larger than the limit of {MAX_BODY_BYTES:,} bytes."
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise ApiError(413, too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise ApiError(413, too_large)
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {BODY_SECONDS:g} seconds.") from None
    return bytes(body)


def _names_loopback(host: str) -> bool:
    try:
        name = urllib.parse.urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
