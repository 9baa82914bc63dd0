"""A tiny model with a real tokenizer, and ways to call a server that the official client lacks."""

import contextlib
import dataclasses
import http.client
import json
import threading
import time
import urllib.parse
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

import jaxattn
from tests.inference import tiny

SAMPLE = Path(__file__).parents[1] / "tuning/samples/llama"
TOKENIZER = jaxattn.load_tokenizer(SAMPLE)
CONFIG = dataclasses.replace(
    tiny.CONFIG, vocab_size=288, num_layers=1, sliding_window=None, window_layers=None
)
EOS = 261
POISON = 287  # it only pads the vocabulary, so it is never chosen
JSON = {"content-type": "application/json"}
HELLO = [{"role": "user", "content": "Hello"}]


def model():
    return tiny.with_weight(tiny.model(CONFIG), "token_embedding.weight", POISON, np.nan)


def only(text):
    """A logit_bias under which the model writes these characters alone."""
    return {str(TOKENIZER.encode(x, special_tokens=False)[0]): 100 for x in text}


def connect(url):
    return contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", urllib.parse.urlsplit(url).port, timeout=120)
    )


def call(url, path="/v1/completions", body=None, headers=JSON):
    """The status, and the JSON or else the text."""
    with connect(url) as connection:
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.headers["content-type"] else text


@contextlib.contextmanager
def pending(url, **fields):
    """A request that has been sent. Leaving the block hangs up."""
    with connect(url) as connection:
        connection.request("POST", "/v1/completions", json.dumps({"prompt": "Hi", **fields}), JSON)
        yield connection


def metric(url, name, **labels):
    samples = (
        x for family in text_string_to_metric_families(call(url, "/metrics")[1]) for x in family.samples
    )
    return sum(x.value for x in samples if x.name == name and labels.items() <= x.labels.items())


def until(condition):
    """The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_idle(server):
    stats = server.engine.stats
    return (stats.running, stats.waiting, stats.free_pages) == (0, 0, stats.pages) and not server.worker._open


@contextlib.contextmanager
def held(server):
    """The engine makes a step only for each release of the semaphore. It still takes and cancels requests."""
    steps, step = threading.Semaphore(0), server.engine.step
    server.engine.step = lambda: step() if steps.acquire(timeout=0.002) else []
    try:
        yield steps
    finally:
        del server.engine.step
