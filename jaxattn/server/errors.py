"""Errors as OpenAI's API reports them, and a log of our own faults that holds no prompt."""

import logging
import traceback
from typing import Any

import jax
from fastapi.responses import Response

from jaxattn.server.wire import json_response

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    500: {"x-should-retry": "false"},  # OpenAI's clients would send it twice more
}


class ApiError(Exception):
    """Its message goes to the client alone, so it may quote the request."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status)
        self.status, self.message, self.param, self.code = status, message, param, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, _HEADERS.get(self.status))


def not_finite() -> ApiError:
    return ApiError(
        500,
        "The model's logits for this request are not finite. In float16, serve it with --keep-float32 or "
        "another --dtype; otherwise its weights may be damaged.",
        code="not_finite",
    )


def engine_failed() -> ApiError:
    return ApiError(503, "The engine has failed; the server's log says where.", code="engine_failed")


def reported(error: Exception) -> ApiError:
    """What the client is told. Anything unforeseen is logged."""
    if isinstance(error, ApiError):
        return error
    log_fault("A request", error)
    return ApiError(500, "The server has a fault; its log says where.")


def log_fault(what: str, error: BaseException) -> None:
    """An exception's message may quote a prompt, so it is left out. The device's never do."""
    detail = f": {error}" if isinstance(error, jax.errors.JaxRuntimeError) else ""
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logging.getLogger("jaxattn").error("%s failed with %s%s\n%s", what, type(error).__name__, detail, frames)
