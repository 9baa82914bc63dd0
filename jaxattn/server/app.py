"""The routes."""

import asyncio
import concurrent.futures
import time
from collections.abc import Callable
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request
from fastapi.responses import Response
from starlette.exceptions import HTTPException

from jaxattn.server.answer import Answer
from jaxattn.server.errors import ApiError, engine_failed
from jaxattn.server.guard import Guard, json_body
from jaxattn.server.intake import Intake, Order
from jaxattn.server.wire import json_response
from jaxattn.server.worker import Worker

_NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)  # it sees prompts


def make_app(
    intake: Intake, worker: Worker, pool: concurrent.futures.Executor, *, api_key: str | None, is_local: bool
) -> FastAPI:
    """Bodies are parsed and tokenised in `pool`, so that a long one holds up no stream."""
    app = FastAPI(openapi_url=None, redirect_slashes=False, telemetry=_NO_TELEMETRY)
    app.add_middleware(Guard, api_key=api_key, is_local=is_local, metrics=worker.metrics)
    card = {"id": intake.name, "object": "model", "created": int(time.time()), "owned_by": "jaxattn"}

    async def answer(request: Request, read: Callable[[bytes], Order]) -> Response:
        body = await json_body(request)
        worker.check_room()
        return Answer(await asyncio.get_running_loop().run_in_executor(pool, read, body), worker)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, intake.text)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(request, intake.chat)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        intake.check_model(name)
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        if worker.has_failed:
            raise engine_failed()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(worker.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        routes = "POST /v1/completions, POST /v1/chat/completions and GET /v1/models"
        response = ApiError(error.status_code, f"{error.detail}. This server has {routes}.").response()
        response.headers.update(error.headers or {})
        return response

    return app
