"""`jaxattn serve` itself."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from jaxattn import cli
from jaxattn.cli.generation_config import GenerationConfig
from jaxattn.server.running import listen
from tests.server import served


def refusal(capsys, *flags):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["serve", "./no such model", "--host", "127.0.0.1", *map(str, flags)])
    return capsys.readouterr().err


def test_a_busy_port_is_found_before_the_model_is_opened(capsys):
    with listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} of '127.0.0.1' cannot be opened: Address already" in refusal(
            capsys, "--port", port
        )


@pytest.mark.parametrize(
    ("flag", "value"), [("--port", 70000), ("--max-requests", 0), ("--max-queue", -1), ("--draft-tokens", 0)]
)
def test_so_is_a_wrong_flag(capsys, flag, value):
    assert f"{flag[2:]} is {value}" in refusal(capsys, flag, value)


def test_an_empty_key_does_not_open_the_server(capsys, monkeypatch):
    monkeypatch.setenv("JAXATTN_API_KEY", " ")
    assert "JAXATTN_API_KEY is empty" in refusal(capsys, "--port", 0)


def test_without_the_extra_it_says_what_to_install(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install 'jaxattn[serve]'" in refusal(capsys, "--port", 0)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"do_sample": True, "top_k": 0}, {}),
        ({"temperature": 0.6, "top_p": 0.9}, {"temperature": 0.6, "top_p": 0.9}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
    ],
)
def test_only_what_a_generation_config_states_replaces_openais_defaults(tmp_path, values, expected):
    (path := tmp_path / "generation_config.json").write_text(json.dumps(values))
    assert GenerationConfig(path).stated_sampling() == expected


@pytest.mark.slow
def test_sigterm_lets_running_and_waiting_requests_finish():
    command = [sys.executable, "-m", "jaxattn", "serve", served.SAMPLE, "--host", "127.0.0.1", "--port", "0"]
    environment = os.environ | {"JAXATTN_API_KEY": "key", "JAX_PLATFORMS": "cpu"}
    fields = {"prompt": "A private word", "n": 8, "max_tokens": 200, "ignore_eos": True, "stream": True}
    fields["stream_options"] = {"include_usage": True}
    with subprocess.Popen(
        [*command, "--max-requests", "2"], env=environment, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            url = next(found[0] for line in run.stderr if (found := re.search(r"http://[\d.:]+", line)))
            assert served.call(url, "/v1/models")[0] == 401
            with served.connect(url) as connection:
                headers = served.JSON | {"authorization": "Bearer key"}
                connection.request("POST", "/v1/completions", json.dumps(fields), headers)
                response = connection.getresponse()
                run.send_signal(signal.SIGTERM)
                *_, usage, done, _ = response.read().decode().split("\n\n")
            assert ('"completion_tokens":1600' in usage, done) == (True, "data: [DONE]")
            assert (run.stderr.read(), run.wait()) == ("Stopped.\n", 0)
        finally:
            run.kill()
