"""The JSON of answers: whole, and as server-sent events."""

import dataclasses
import json
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi.responses import Response

from jaxattn.server.choices import Choice, Piece, Scored

type Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"
# All in ASCII, since some clients take U+2028 for the end of an event's line.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(body), status, headers, "application/json")


def event(body: Json) -> bytes:
    return f"data: {_encode(body)}\n\n".encode()


@dataclasses.dataclass
class Format:
    """How one request is answered."""

    model: str
    is_chat: bool
    streams: bool
    includes_usage: bool

    def __post_init__(self) -> None:
        prefix, kind = "cmpl", "text_completion"
        if self.is_chat:
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * self.streams
        self._head: Json = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "model": self.model}
        self._head |= {"created": int(time.time())} | ({"usage": None} if self.includes_usage else {})

    def whole(self, pieces: Sequence[Piece], choices: Sequence[Choice]) -> Response:
        return json_response(self._head | {"choices": list(map(self._choice, pieces)), **_usage(choices)})

    def chunk(self, piece: Piece) -> bytes:
        return event(self._head | {"choices": [self._choice(piece)]})

    def end(self, choices: Sequence[Choice]) -> bytes:
        return (event(self._head | {"choices": [], **_usage(choices)}) if self.includes_usage else b"") + DONE

    def _choice(self, piece: Piece) -> Json:
        choice: Json = {"index": piece.index, "finish_reason": piece.finish_reason, "logprobs": None}
        if self.is_chat:
            message: Json = {"content": piece.text} | ({"role": "assistant"} if piece.is_first else {})
            choice |= {"delta": message} if self.streams else {"message": message | {"refusal": None}}
        else:
            choice["text"] = piece.text
        if piece.scores is not None:
            choice["logprobs"] = (_chat_logprobs if self.is_chat else _text_logprobs)(piece.scores)
        return choice


def _usage(choices: Sequence[Choice]) -> Json:
    """A prompt counts once, however many choices continue it."""
    firsts = [choice.request for choice in choices if choice.counts_prompt]
    prompt, new = sum(x.prompt_length for x in firsts), sum(choice.length for choice in choices)
    counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
    return {
        "usage": counts | {"prompt_tokens_details": {"cached_tokens": sum(x.cached_tokens for x in firsts)}}
    }


def _text_logprobs(scores: Sequence[Scored]) -> Json:
    def likeliest(x: Scored) -> dict[str, float] | None:
        if x.logprob is None:
            return None
        named: dict[str, float] = {}
        for token, logprob in (*x.likeliest, (x.token, x.logprob)):
            named.setdefault(_name(token), logprob)
        return named

    return {
        "tokens": [_name(x.token) for x in scores],
        "token_logprobs": [x.logprob for x in scores],
        "top_logprobs": list(map(likeliest, scores)),
        "text_offset": [x.start for x in scores],
    }


def _chat_logprobs(scores: Sequence[Scored]) -> Json:
    def entry(token: bytes, logprob: float | None) -> Json:
        return {"token": _name(token), "logprob": logprob, "bytes": list(token)}

    content = [
        entry(x.token, x.logprob) | {"top_logprobs": [entry(*other) for other in x.likeliest]}
        for x in scores
        if not x.is_eos
    ]
    return {"content": content, "refusal": None}


def _name(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:  # OpenAI's spelling of a part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
