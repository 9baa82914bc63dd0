import io
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest

import jaxattn
from jaxattn import cli
from jaxattn.cli import conversation, generation
from jaxattn.utils.terminal import printable

SAMPLE = Path(__file__).parents[1] / "tuning/samples/llama"
TOKENIZER = jaxattn.load_tokenizer(SAMPLE)


@pytest.fixture(scope="module")
def engine():
    model = jaxattn.load(SAMPLE, dtype="float32")
    return jaxattn.Engine(model, max_requests=1, vocab_size=TOKENIZER.vocab_size)


@pytest.fixture
def chat(engine, capsys, monkeypatch):
    monkeypatch.setattr(generation, "keep_compiled_programs", lambda: None)  # it would outlive the test
    monkeypatch.setattr(conversation, "Engine", lambda *_, **__: engine)  # compiled once

    def run(text, *flags, typed=False, source=SAMPLE):
        stdin = io.TextIOWrapper(io.BytesIO(text if isinstance(text, bytes) else text.encode()), "utf-8")
        stdin.isatty = lambda: typed
        monkeypatch.setattr("sys.stdin", stdin)
        try:
            cli.main(["chat", str(source), "--dtype", "float32", *map(str, flags)])
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run


def expected(engine, questions, count, system=None, **options):
    messages = [] if system is None else [{"role": "system", "content": system}]
    for question in questions:
        messages.append({"role": "user", "content": question})
        (result,) = engine.generate([TOKENIZER.encode_chat(messages)], max_new_tokens=count, **options)
        messages.append({"role": "assistant", "content": TOKENIZER.decode(result.tokens)})
    return "".join(printable(x["content"]) + "\n" for x in messages if x["role"] == "assistant")


def reports(err):
    return [tuple(map(int, x)) for x in re.findall(r"(\d+) new tokens after (\d+), of which (\d+)", err)]


def test_a_draft_reaches_the_engine_only_with_the_same_tokenizer(chat, engine, monkeypatch, tmp_path):
    made = mock.Mock(return_value=engine)
    monkeypatch.setattr(conversation, "Engine", made)
    assert chat("", "--draft", "ngram", "--draft-tokens", 5)[0] == chat("", "--draft", SAMPLE)[0] == 0
    ngram, model = (call.kwargs for call in made.call_args_list)
    assert (ngram["draft"], ngram["draft_tokens"], model["draft"].config) == ("ngram", 5, engine.config)
    path = shutil.copytree(SAMPLE, tmp_path / "other") / "tokenizer.json"
    words = (tokenizer := json.loads(path.read_bytes()))["model"]["vocab"]
    words["a"], words["b"] = words["b"], words["a"]
    path.write_text(json.dumps(tokenizer))
    code, _, err = chat("", "--draft", path.parent)
    assert (code, "has another tokenizer" in err) == (2, True)
    assert "--draft-tokens needs a draft" in chat("", "--draft-tokens", 5)[2]


def test_each_line_is_a_turn_that_finds_the_earlier_ones_in_the_cache(chat, engine):
    flags = "--system", "- Be brief.", "--max-new-tokens", 12, "--temperature", 0.8, "--seed", 3
    code, out, err = chat("Who keeps the light?\r\n\r\nAnd né?".encode("utf-16"), *flags)
    questions = ["Who keeps the light?", "And né?"]
    assert (code, out) == (0, expected(engine, questions, 12, "- Be brief.", temperature=0.8, seed=3))
    (_, first, _), (_, second, cached) = reports(err)
    assert 0 < first // 16 * 16 <= cached < second


def test_control_characters_of_an_answer_are_spelled_out(chat, monkeypatch):
    ids = TOKENIZER.encode("\x1b[2J", special_tokens=False)
    monkeypatch.setattr(conversation, "_tokens", lambda *_: iter(ids))
    assert chat("Hi\n")[:2] == (0, "\\x1b[2J\n")


def test_ctrl_c_stops_an_answer_and_the_conversation_goes_on(chat, engine, monkeypatch, ctrl_c):
    step, steps = engine.step, []

    def pressing():
        steps.append(None)
        if len(steps) == 4:
            ctrl_c()
        return step()

    monkeypatch.setattr(engine, "step", pressing)
    code, _, err = chat("Hi\nGo on\n", "--max-new-tokens", 10, typed=True)
    assert (code, [x[0] for x in reports(err)], err.count("Ctrl-C stopped")) == (0, [3, 10], 1)
    assert engine.stats.free_pages == engine.stats.pages


def test_a_typed_line_that_is_no_utf_8_does_not_end_the_conversation(chat):
    code, _, err = chat(b"caf\xe9\nHi\n", "--max-new-tokens", 2, typed=True)
    assert (code, len(reports(err)), "not valid Unicode" in err) == (0, 1, True)


def test_a_conversation_that_outgrows_the_context_is_told_so(chat, engine):
    text = f"{'x' * 225}\nMore\n/clear\nHi\n"
    code, out, err = chat(text, "--max-new-tokens", 20, typed=True)
    assert (code, len(reports(err))) == (0, 2)
    assert out.endswith(expected(engine, ["Hi"], 20))
    assert re.search(r"The context is full.*\n.*conversation has \d+ tokens, and the context holds 256", err)
    code, _, err = chat(text, "--max-new-tokens", 20)
    assert (code, len(reports(err)), "error: With this message" in err) == (2, 1, True)


def test_wrong_flags_and_a_missing_template_are_named_before_any_weight_is_read(chat, monkeypatch, tmp_path):
    monkeypatch.delattr(generation, "plan_conversion")
    for flag, value in (("--max-new-tokens", 0), ("--temperature", -1)):
        code, _, err = chat("Hi\n", flag, value)
        assert (code, f"{flag[2:]} is {value}" in err) == (2, True)
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        (tmp_path / name).write_bytes((SAMPLE / name).read_bytes())
    code, _, err = chat("Hi\n", source=tmp_path)
    assert (code, "no chat template" in err) == (2, True)
