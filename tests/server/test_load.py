"""Many clients, clients that leave or lag, a full queue, a failing engine, and stopping."""

import concurrent.futures
import gc
import itertools
import json
import socket
import sys
import threading

import pytest

from jaxattn.engine.request import Request
from jaxattn.server import running, worker
from jaxattn.server.running import serving
from tests.server import served
from tests.server.served import call, held, metric, pending, until

LONG = {"max_tokens": 300, "ignore_eos": True}


def events(text):
    return [json.loads(x.removeprefix("data: ")) for x in text.split("\n\n") if x not in ("", "data: [DONE]")]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_goes_away_frees_its_pages(server, stream):
    before = metric(server.url, "jaxattn_choices_total", reason="cancelled")
    with held(server) as steps:
        with pending(server.url, n=10, stream=stream, **LONG):
            until(lambda: server.engine.stats.waiting == 10)
            steps.release(3)
            until(lambda: server.engine.stats.running == 8)
            assert metric(server.url, "jaxattn_requests_waiting") == 2
            assert metric(server.url, "jaxattn_cache_free_pages") < metric(server.url, "jaxattn_cache_pages")
        until(lambda: served.is_idle(server))
    assert metric(server.url, "jaxattn_choices_total", reason="cancelled") == before + 10


def test_a_stop_string_frees_its_pages(server):
    with (
        held(server) as steps,
        pending(server.url, stop="a", logit_bias=served.only("a"), **LONG) as connection,
    ):
        until(lambda: server.engine.stats.waiting)
        steps.release(3)
        assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 1
        until(lambda: served.is_idle(server))


def test_a_full_queue_answers_429_until_there_is_room(server):
    with held(server), pending(server.url, n=128):
        with pending(server.url, n=127):
            until(lambda: server.engine.stats.waiting == 255)
            with pending(server.url, n=2) as connection:
                response = connection.getresponse()
                assert (response.status, response.headers["retry-after"]) == (429, "1")
                assert json.load(response)["error"]["type"] == "rate_limit_error"
        until(lambda: server.engine.stats.waiting == 128)
        with pending(server.url, n=2, stream=True) as connection:
            assert connection.getresponse().status == 200


def test_the_metrics_count_tokens_and_responses(server):
    names = ("generated_tokens_total", "prompt_tokens_total", "time_to_first_token_seconds_count")
    before = [metric(server.url, f"jaxattn_{name}") for name in names]
    call(server.url, body={"prompt": [1, 2, 3], "n": 2, "max_tokens": 5, "ignore_eos": True})
    assert [metric(server.url, f"jaxattn_{name}") - x for name, x in zip(names, before, strict=True)] == [
        10,
        6,
        2,
    ]
    assert metric(server.url, "jaxattn_http_responses_total", status="200") > 0


@pytest.mark.exhaustive
def test_drafts_change_no_answer_and_are_counted(server):
    body = {
        "prompt": "Hi",
        "max_tokens": 40,
        "temperature": 0,
        "logit_bias": served.only("ab"),
        "logprobs": 1,
    }
    (wanted,) = call(server.url, body=body)[1]["choices"]
    with serving(served.model(), served.TOKENIZER, max_requests=1, step_tokens=16, draft="ngram") as drafting:
        (choice,) = call(drafting.url, body=body)[1]["choices"]
        until(lambda: served.is_idle(drafting))
        drafted, accepted, made = (
            metric(drafting.url, f"jaxattn_{x}_tokens_total") for x in ("drafted", "accepted", "generated")
        )
    assert (choice["text"], len(choice["logprobs"]["top_logprobs"]), made) == (wanted["text"], 40, 40)
    assert drafted >= accepted > 0


def test_the_loop_is_woken_only_for_what_it_needs(server, monkeypatch):
    wakes, wake = [], server.worker._wake
    monkeypatch.setattr(server.worker, "_wake", lambda jobs: (wakes.append(len(jobs)), wake(jobs)))
    fields = {"prompt": "Hi", "max_tokens": 50, "ignore_eos": True}
    call(server.url, body=fields)
    assert wakes == [1]
    monkeypatch.setattr(worker.Pace, "allowance", lambda *_: 1)
    with held(server) as steps, concurrent.futures.ThreadPoolExecutor(8) as pool:
        streams = [pool.submit(call, server.url, body=fields | {"stream": True}) for _ in range(8)]
        until(lambda: server.engine.stats.waiting == 8)
        steps.release(100)
        assert [events(x.result()[1])[-1]["choices"][0]["finish_reason"] for x in streams] == ["length"] * 8
    assert wakes[1:] == [8, *[1] * 48, 8]


def test_streams_get_the_time_that_the_engine_leaves(monkeypatch):
    pace, clock = worker.Pace(), itertools.count(1, 0.001)
    monkeypatch.setattr(worker.time, "thread_time", lambda: next(clock))
    for _ in range(200):
        pace.count(10)  # 0.1 ms each
    assert [pace.allowance(0.01, busy) for busy in (0, 0.003, 0.01)] == pytest.approx([60, 30, 10], abs=1)


def test_a_reader_that_lags_holds_up_nobody_and_gets_larger_chunks(another):
    listener = running.listen("127.0.0.1", 0)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    fields = LONG | {"n": 4, "logprobs": 20, "stream": True, "logit_bias": served.only("ab")}
    with another(listener=listener) as server, pending(server.url, **fields) as connection:
        until(lambda: metric(server.url, "jaxattn_generated_tokens_total") == 1200)
        assert call(server.url, body={"prompt": "Hi"})[0] == 200
        sizes = [len(x["choices"][0]["text"]) for x in events(connection.getresponse().read().decode())]
    assert (sum(sizes), max(sizes) > 100) == (1200, True)


def test_200_clients_of_which_a_tenth_misbehave_leave_the_others_served_and_memory_flat(server):
    def fields(number):
        return {"prompt": f"Client {number % 5}", "max_tokens": 6, "temperature": 0, "ignore_eos": True}

    def client(number, together):
        together.wait()
        match number % 40:
            case 0:
                with pending(server.url, **LONG):
                    return None
            case 10:
                with pending(server.url, stream=True, **LONG) as connection:
                    return connection.getresponse().close()
            case 20:
                assert call(server.url, body=b'{"prompt": \xff')[0] == 400
                return None
            case 30:
                with served.connect(server.url) as connection:
                    return connection.send(
                        b"\x00\x16 no HTTP\r\n\r\n" if number % 80 == 30 else b"POST /v1/comp"
                    )
        status, body = call(server.url, body=fields(number) | {"stream": bool(number % 2)})
        assert status == 200
        return "".join(x["choices"][0]["text"] for x in (events(body) if number % 2 else [body]))

    alone = [call(server.url, body=fields(number))[1]["choices"][0]["text"] for number in range(5)]
    blocks = []
    for _ in range(4):
        with concurrent.futures.ThreadPoolExecutor(200) as pool:
            texts = list(pool.map(client, range(200), [threading.Barrier(200)] * 200))
        assert texts == [alone[number % 5] if number % 10 else None for number in range(200)]
        call(server.url, body=fields(0))  # behind any that hung up before they were read
        until(lambda: served.is_idle(server) and not server._http.server_state.connections)
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert sum(isinstance(x, Request) for x in gc.get_objects()) < 20
    assert blocks[-1] - blocks[1] < 2000  # a request that was kept would hold over 30


def test_an_engine_that_fails_answers_everyone_and_ends_the_server(another, caplog):
    with another() as server:
        with held(server), pending(server.url, stream=True) as stream, pending(server.url) as plain:
            until(lambda: server.engine.stats.waiting == 2)
            server.engine.step = lambda: 1 / 0
            assert events(stream.getresponse().read().decode())[0]["error"]["code"] == "engine_failed"
            assert plain.getresponse().status == 503
            assert [call(server.url, "/health")[0], call(server.url, body={"prompt": "Hi"})[0]] == [503, 503]
        server.wait()
    assert "The engine failed with ZeroDivisionError" in caplog.text
    for request in server.worker._jobs:  # the next test needs this engine
        server.engine.cancel(request)


def test_stopping_waits_for_answers_but_not_for_a_stalled_client(another, monkeypatch):
    monkeypatch.setattr(running, "GRACE_SECONDS", 0.5)
    with (
        another() as server,
        served.connect(server.url) as stalled,
        pending(server.url, **LONG) as connection,
    ):
        stalled.request("POST", "/v1/completions", b"{", served.JSON | {"content-length": "9"})
        until(lambda: server.worker.is_busy and len(server._http.server_state.tasks) == 2)
        server.stop()
        assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 300
        server.wait()
        with pytest.raises(ConnectionError):
            stalled.getresponse()


def test_stopping_at_once_cuts_running_requests(another):
    with another() as server, held(server), pending(server.url, **LONG) as connection:
        until(lambda: server.worker.is_busy)
        server.stop(at_once=True)
        server.wait()
        with pytest.raises(ConnectionError):
            connection.getresponse()
        until(lambda: served.is_idle(server))


def test_a_step_that_outlasts_the_server_is_no_failure(another, monkeypatch):
    with another() as server:
        step, is_late = server.engine.step, threading.Event()

        def outlasting():
            if progressed := step():
                is_late.set()
                server._thread.join()
            return progressed

        monkeypatch.setattr(server.engine, "step", outlasting)
        with pending(server.url, stream=True, **LONG):
            until(is_late.is_set)
    assert not server.worker.has_failed
