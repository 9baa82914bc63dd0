"""What is refused, with which status, and what the log then holds."""

import json
import logging

import pytest

from jaxattn.server import guard
from tests.server import served
from tests.server.served import HELLO, JSON, call

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
TOOL = {"type": "function", "function": {"name": "f"}}
WRONG = [
    *(
        (TEXT, "prompt", x)
        for x in (None, 5, [], [[]], [1.5], [True], ["a", 1], [-1], [288], [2**70], "\ud800")
    ),
    *((TEXT, "max_tokens", x) for x in (-1, 1.5, "3", True)),
    *((TEXT, "temperature", x) for x in (-0.1, 2.5, float("nan"), "hot", 10**400)),
    *((TEXT, "stop", x) for x in (5, ["a"] * 17, [None], "x" * 2000)),
    *((TEXT, "logit_bias", x) for x in ({"a": 1}, {"288": 1}, {"1": 101}, [1])),
    *((TEXT, "n", x) for x in (0, 129)),
    *(
        (TEXT, name, 21)
        for name in ("logprobs", "top_p", "presence_penalty", "best_of", "max_token", "stream")
    ),
    (TEXT, "suffix", "end"),
    (TEXT, "stream_options", {"other": True}),
    (TEXT, "prompt", ["a"] * 257),
    (TEXT, "messages", HELLO),
    *((CHAT, "messages", x) for x in (None, [], "Hi", [{"role": "king", "content": ""}], [{"role": "user"}])),
    (CHAT, "messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
    (CHAT, "tools", [TOOL]),
    (CHAT, "tool_choice", "required"),
    (CHAT, "response_format", {"type": "json_object"}),
    (CHAT, "top_logprobs", 2),
    (CHAT, "echo", True),
]


@pytest.mark.parametrize(("path", "name", "value"), WRONG, ids=lambda x: ascii(x)[:24])
def test_a_wrong_field_gets_a_400_that_names_it(server, path, name, value):
    with served.held(server):  # it must not wait for the engine
        fields = {"prompt": "Hi"} if path == TEXT else {"messages": HELLO}
        status, body = call(server.url, path, fields | {name: value})
    assert (status, body["error"]["param"], body["error"]["type"]) == (400, name, "invalid_request_error")
    assert len(body["error"]["message"]) < 300


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff{}", b"[" * 100_000, b'{"n": 1, "n": 2}'], ids=lambda x: x[:9]
)
def test_a_body_that_is_no_json_object_gets_a_400(server, body):
    status, answer = call(server.url, TEXT, body)
    assert (status, answer["error"]["message"][:8]) == (400, "The body")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (TEXT, {"prompt": [1] * 300, "max_tokens": 21, "stream": True}),
        (TEXT, {"prompt": [[1], [1] * 320]}),
        (TEXT, {"prompt": "x" * 2**22}),
        (CHAT, {"messages": HELLO, "max_completion_tokens": 10**30}),
        (CHAT, {"messages": HELLO * 10_000}),
    ],
)
def test_what_outgrows_the_context_is_told_its_length(server, path, fields):
    status, body = call(server.url, path, fields)
    assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
    assert "320 tokens" in body["error"]["message"]


@pytest.mark.parametrize("prompt", [[1] * 321, [[1] * 321, "Hi"]], ids=["one", "several"])
def test_no_text_is_worked_on_once_a_prompt_is_too_long(server, monkeypatch, prompt):
    for name in ("encode", "decode"):
        monkeypatch.setattr(served.TOKENIZER, name, None)
    status, body = call(server.url, TEXT, {"prompt": prompt, "echo": True})
    assert (status, body["error"]["code"]) == (400, "context_length_exceeded")


def test_a_large_body_gets_a_413_before_its_end(server):
    for header, sent in (
        (("content-length", guard.MAX_BODY_BYTES + 1), b""),
        (("transfer-encoding", "chunked"), (b"100000\r\n" + b" " * 2**20 + b"\r\n") * 9),
    ):
        with served.connect(server.url) as connection:
            connection.putrequest("POST", TEXT)
            for name, value in (header, *JSON.items()):
                connection.putheader(name, value)
            connection.endheaders(sent)
            response = connection.getresponse()
            assert (response.status, "limit" in json.load(response)["error"]["message"]) == (413, True)


def test_headers_that_never_end_get_a_400(server):
    with served.connect(server.url) as connection:
        connection.send(b"GET /health HTTP/1.1\r\nx: ".ljust(2**20 + 1, b"x"))
        assert connection.sock.recv(12) == b"HTTP/1.1 400"


def test_a_body_that_stalls_gets_a_408(server, monkeypatch):
    monkeypatch.setattr(guard, "BODY_SECONDS", 0.01)
    assert call(server.url, TEXT, b"{", JSON | {"content-length": "9"})[0] == 408


def test_other_routes_and_methods_get_openais_errors(server):
    for path, body, expected in (("/v1/embeddings", {}, 404), ("/docs", None, 404), (TEXT, None, 405)):
        status, answer = call(server.url, path, body)
        assert (status, TEXT in answer["error"]["message"]) == (expected, True)


def test_a_web_page_cannot_drive_it(server):
    body = {"prompt": "Hi", "max_tokens": 1}
    for headers in ({}, {"content-type": "text/plain"}, {"content-type": "text/plain; application/json"}):
        assert call(server.url, TEXT, body, headers)[0] == 415
    hosts = {"page.example:80": 403, "127.0.0.1.example": 403, "[": 403, "localhost:1": 200, "[::1]:1": 200}
    assert {x: call(server.url, TEXT, body, JSON | {"host": x})[0] for x in hosts} == hosts
    with served.connect(server.url) as connection:
        connection.request(
            "OPTIONS", TEXT, headers={"origin": "null", "access-control-request-method": "POST"}
        )
        response = connection.getresponse()
        assert (response.status, response.headers["access-control-allow-origin"]) == (405, None)


def test_with_a_key_only_health_is_open(another):
    with another(api_key="s3cret") as server:
        assert call(server.url, "/health") == (200, {"status": "ok"})
        for path, body in ((TEXT, {"prompt": "Hi"}), ("/v1/models", None), ("/metrics", None)):
            for wrong in ("", "Bearer", "Bearer s3cre", "Bearer s3cret1", "Basic s3cret", "Bearer é"):
                status, answer = call(server.url, path, body, JSON | {"authorization": wrong})
                assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
            behind_a_proxy = {"authorization": "Bearer s3cret", "host": "models.example"}
            assert call(server.url, path, body, JSON | behind_a_proxy)[0] == 200


def test_no_prompt_reaches_the_log_even_with_a_fault(server, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    private = "my diary".upper()
    assert call(server.url, TEXT, {"prompt": private})[0] == 200
    assert call(server.url, TEXT, {"prompt": [private, 5]})[0] == 400
    monkeypatch.setattr(served.TOKENIZER, "encode", float)  # whose error quotes its argument
    status, body = call(server.url, TEXT, {"prompt": private})
    assert (status, body["error"]["type"]) == (500, "server_error")
    assert "A request failed with ValueError" in caplog.text
    assert "intake.py" in caplog.text
    assert private[3:] not in caplog.text
