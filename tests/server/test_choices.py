"""Text is the same however a request's tokens are grouped as they are read."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models

from jaxattn.engine.request import Request, Settings
from jaxattn.server.choices import Choice
from jaxattn.text.tokenizer import MOST_WAITS, Tokenizer

BYTES = Tokenizer.for_bytes()


def sentencepiece():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁a": 256, "b▁c": 257}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
    backend.decoder = decoders.Sequence(list(steps))
    return Tokenizer(backend)


def read(ids, group, tokenizer=BYTES, prompt=(65,), **options):
    request = Request(list(prompt), len(prompt), Settings(max_new_tokens=len(ids)))
    choice, pieces = Choice(0, request, tokenizer, **options), []
    for start in range(0, len(ids), group):
        request.logprobs += [-1.0] * len(ids[start : start + group])
        request.tokens += ids[start : start + group]
        pieces.append(choice.read())
    request.finish_reason = "length"
    return choice, list(filter(None, [*pieces, choice.read()]))


@settings(deadline=None, derandomize=True, database=None, max_examples=300)
@given(
    st.text("abé日", max_size=20),
    st.lists(st.text("abé日", min_size=1, max_size=4), max_size=3),
    st.integers(1, 9),
)
def test_no_part_of_a_stop_string_is_given_out(text, stops, group):
    choice, pieces = read(list(text.encode()), group, stops=stops, scores=True)
    end = next((n for n in range(len(text) + 1) if text[:n].endswith(tuple(stops))), None)
    kept = text if end is None else text[: end - max(len(x) for x in stops if text[:end].endswith(x))]
    assert "".join(x.text for x in pieces) == kept
    assert b"".join(score.token for x in pieces for score in x.scores) == kept.encode()
    assert (choice.length, pieces[-1].finish_reason) == (
        len(text[:end].encode()),
        "stop" if end else "length",
    )


def test_text_is_held_only_while_it_may_start_a_stop_string():
    assert [x.text for x in read(list(b"xabxab"), 1, stops=["abc"])[1]] == ["x", "abx", "ab"]


@pytest.mark.parametrize("group", [1, 2, 99])
def test_sentencepiece_keeps_its_spaces_and_its_whole_characters(group):
    def text(ids, **options):
        return "".join(x.text for x in read(ids, group, sentencepiece(), **options)[1])

    assert text([256, 257, 256]) == " ab c a"
    assert text([256, 257], continues=False) == "ab c"
    assert text(list("本語".encode()[:-2]), prompt=list("日日日".encode())) == "本\ufffd"


def test_a_tokens_bytes_are_its_own():
    assert [sentencepiece().token_bytes(x) for x in (256, 257, 0xE6, 32, 999)] == [
        b" a",
        b"b c",
        b"\xe6",
        b" ",
        b"",
    ]
    assert b"".join(map(BYTES.token_bytes, range(256))) == bytes(range(256))


def test_endless_invalid_bytes_do_not_pile_up():
    _, pieces = read([0xFF] * 1000, 1, scores=True)
    assert "".join(x.text for x in pieces) == "\ufffd" * 1000
    assert max(len(x.text) for x in pieces) <= MOST_WAITS + 1


@pytest.mark.parametrize("tokenizer", [BYTES, sentencepiece()], ids=["bytes", "sentencepiece"])
def test_a_reader_that_always_comes_in_the_middle_of_a_character_gets_the_whole_ones(tokenizer):
    text = "é" + "日本語" * MOST_WAITS
    _, pieces = read(list(text.encode()), 3, tokenizer)
    assert [x.text for x in pieces] == [*text, ""]


def test_half_a_character_waits_however_often_it_is_read():
    """A preempted choice is read whenever another of its request has a token."""
    first, *rest = "日".encode()
    request = Request([65, first], 1, Settings(max_new_tokens=9))
    choice = Choice(0, request, BYTES)
    assert not any(choice.read() for _ in range(2 * MOST_WAITS))
    request.tokens += rest
    assert choice.read().text == "日"
