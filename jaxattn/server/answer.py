"""The response to an order. However it ends, the order's place and pages are given back."""

import asyncio
import itertools
from collections.abc import AsyncIterator

from fastapi.responses import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from jaxattn.server.choices import Piece
from jaxattn.server.errors import engine_failed, not_finite, reported
from jaxattn.server.intake import Order
from jaxattn.server.wire import event
from jaxattn.server.worker import Job, Worker

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx collects the events
]


class Answer(Response):
    """Starlette's own responses notice a client that has gone only when they stream."""

    def __init__(self, order: Order, worker: Worker) -> None:
        super().__init__()
        self._order, self._worker = order, worker
        self._job = Job([choice.request for choice in order.choices], order.is_followed)
        self._is_gone = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._worker.submit(self._job)
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._order.format.streams:
                await self._stream(send)
            else:
                await (await self._whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self._worker.release(self._job)
            for choice in self._order.choices:
                self._worker.metrics.finished.labels(choice.finish_reason or "cancelled").inc()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._is_gone = True
        self._job.news.set()

    async def _whole(self) -> Response:
        parts: list[list[Piece]] = [[] for _ in self._order.choices]
        async for pieces in self._pieces():
            for piece in pieces:
                parts[piece.index].append(piece)
        return self._order.format.whole(list(map(_joined, parts)), self._order.choices)

    async def _stream(self, send: Send) -> None:
        """`send` waits for a slow reader. Its tokens gather meanwhile, and go out as one chunk."""
        form = self._order.format
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for pieces in self._pieces():
                body = b"".join(map(form.chunk, pieces))
                await send({"type": "http.response.body", "body": body, "more_body": True})
            last = form.end(self._order.choices)
        except ClientDisconnect:
            return
        except Exception as error:
            last = event(reported(error).body())
        await send({"type": "http.response.body", "body": last})

    async def _pieces(self) -> AsyncIterator[list[Piece]]:
        job, choices = self._job, self._order.choices
        while choices:
            await job.news.wait()
            job.news.clear()
            if self._is_gone:
                raise ClientDisconnect
            if self._worker.has_failed:
                raise engine_failed()
            pieces = [
                piece for x in choices if (job.is_followed or x.request.finish_reason) and (piece := x.read())
            ]
            if ended := [choice for choice in choices if choice.finish_reason]:
                if any(choice.finish_reason == "error" for choice in ended):
                    raise not_finite()
                self._worker.cancel(choice.request for choice in ended)  # after a stop string
                choices = [choice for choice in choices if not choice.finish_reason]
            if pieces:
                yield pieces


def _joined(pieces: list[Piece]) -> Piece:
    scores = None if pieces[0].scores is None else [*itertools.chain(*(x.scores or () for x in pieces))]
    return pieces[-1]._replace(text="".join(x.text for x in pieces), scores=scores, is_first=True)
