"""Streamed text and chat templates."""

import json
from pathlib import Path

import pytest
import tokenizers
from tokenizers import decoders

from jaxattn.errors import InputError
from jaxattn.text.template import ChatTemplate
from jaxattn.text.tokenizer import Tokenizer

ANSWER = json.loads(Path(__file__).with_name("answers.json").read_bytes())["template"]
SPECIAL = {"bos_token": {"content": "<|im_start|>"}, "eos_token": "<|im_end|>", "add_bos_token": False}
PIECES = ["▁", "▁Hello", "▁world", "!", "<0xC3>", "<0xA9>", "<0xFF>"]


def sentencepiece():
    """With Llama 2's decoder."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(PIECES)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    return Tokenizer(backend)


@pytest.mark.parametrize(
    ("after", "ids", "pieces"),
    [
        ([1], [2, 3], [" world", "!"]),
        ([], [1, 2], ["Hello", " world"]),
        ([1], [0, 0, 2], [" ", " ", " world"]),
        ([1], [99, 2], [" world"]),  # an id of a padded vocabulary
        ([1], [4, 5, 4, 5, 2], ["é", "é", " world"]),
        ([1], [4, 5, 6, 3], ["é", "\ufffd!"]),
        ([1], [3, 4], ["!", "\ufffd"]),
    ],
)
def test_streamed_text_keeps_spaces_and_whole_characters(after, ids, pieces):
    assert list(sentencepiece().decode_stream(ids, after=after)) == pieces


def test_a_character_of_several_bytes_comes_with_its_last():
    ids = iter("a日🙂b".encode())
    pieces = Tokenizer.for_bytes().decode_stream(ids)
    assert [next(pieces) for _ in range(3)] == ["a", "日", "🙂"]
    assert list(ids) == [ord("b")]


def render_chat(files, messages):
    return ChatTemplate.find(files).render(messages, add_generation_prompt=True)


def files_with(folder, **contents):
    names = {
        "jinja": "chat_template.jinja",
        "config": "tokenizer_config.json",
        "map": "special_tokens_map.json",
    }
    for kind, content in contents.items():
        (folder / names[kind]).write_bytes(content if kind == "jinja" else json.dumps(content).encode())
    return {path.name: path for path in folder.iterdir()}


@pytest.mark.parametrize(
    "contents",
    [
        {"config": SPECIAL | {"chat_template": ANSWER["source"]}},
        {"config": {"chat_template": [{"name": "default", "template": ANSWER["source"]}]}, "map": SPECIAL},
        {"config": SPECIAL | {"chat_template": "outdated"}, "jinja": ANSWER["source"].encode()},
        {"config": SPECIAL, "jinja": ANSWER["source"].replace("\n", "\r\n").encode("utf-8-sig")},
        {"config": SPECIAL, "jinja": ANSWER["source"].encode("utf-16")},
    ],
)
def test_a_template_renders_as_in_transformers_wherever_it_is_kept(tmp_path, contents):
    assert render_chat(files_with(tmp_path, **contents), ANSWER["messages"]) == ANSWER["text"]


def test_a_message_is_no_template(tmp_path):
    files = files_with(tmp_path, jinja=b"{{ messages[0].content }}")
    assert render_chat(files, [{"role": "user", "content": "{{ 6 * 7 }} <b>"}]) == "{{ 6 * 7 }} <b>"


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"jinja": b"\n{% if %}"}, r"chat_template\.jinja' fails at line 2"),
        ({"jinja": b"{{ raise_exception('No system role') }}"}, "refuses this conversation: No system role"),
        ({"jinja": b"{{ messages.__class__.__name__ }}"}, "unsafe"),
        ({"jinja": b"caf\xe9 "}, "UTF-8"),
        ({"jinja": b" " * (2**20 + 1)}, "larger than 1 MiB"),
        ({"jinja": b"{{" + b"(" * 10_000}, "nests too deeply"),
    ],
)
def test_a_template_that_cannot_serve_says_why(tmp_path, contents, message):
    with pytest.raises(InputError, match=message):
        render_chat(files_with(tmp_path, **contents), ANSWER["messages"])
