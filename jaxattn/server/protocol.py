"""uvicorn's HTTP, with two things that it lacks when httptools parses."""

import re

from uvicorn.protocols.http.auto import AutoHTTPProtocol

MAX_HEAD_BYTES = 2**20
_UPGRADE = re.compile(rb"\r\nupgrade:", re.IGNORECASE)  # no valid JSON holds it


class Http(AutoHTTPProtocol):  # type: ignore[valid-type, misc]
    _head_bytes: int | None = None  # while a request's URL and headers arrive

    def data_received(self, data: bytes) -> None:
        # httptools drops the body of a request that offers HTTP/2, as Java's client does by default.
        super().data_received(_UPGRADE.sub(b"\r\nignored:", data))
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response("The headers are too large.")

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()
