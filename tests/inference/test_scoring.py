import gzip
import json
import re

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn import cli
from jaxattn.cli import generation
from jaxattn.inference import scoring
from jaxattn.model.weights import FlatModel, abstract_model
from jaxattn.text.tokenizer import Tokenizer
from jaxattn_train.text_scores import windows_of
from tests.inference import tiny

TEXT = "The keeper, né à Brest, lit the lamp.\n" * 4


def plain(ids):
    logprobs = np.asarray(jax.nn.log_softmax(tiny.logits_after_each(tiny.model(), ids)))
    return logprobs[np.arange(len(ids) - 1), ids[1:]]


def test_each_sequence_gets_what_a_plain_pass_gives_it_and_a_bucket_compiles_once():
    sequences = tiny.prompts(tiny.CONTEXT, 1, 2, 65, 66, *[9] * 10)
    for ids, found in zip(sequences, jaxattn.score(tiny.model(), sequences), strict=True):
        assert (found.dtype, found.shape) == (np.float32, (len(ids) - 1,))
        np.testing.assert_allclose(found, plain(ids), atol=1e-4)
    with tiny.compilations() as names:
        jaxattn.score(tiny.model(), tiny.prompts(300, 3, 40, 129, 100, seed=1))
        assert jaxattn.score(tiny.model(), np.ones((3, 7), np.int64))[2].shape == (6,)
        assert jaxattn.score(tiny.model(), []) == []
    assert names == []


def test_a_nan_stays_in_its_sequence():
    model = tiny.with_weight(tiny.model(), "token_embedding.weight", 0, np.nan)
    good, bad = jaxattn.score(model, [[1, 2, 3], [0, 2, 3]])
    assert (np.isfinite(good).all(), np.isnan(bad).all()) == (True, True)


def test_it_never_holds_all_logits():
    config = jaxattn.GPTConfig(num_layers=1, width=16, num_heads=2, context_length=256)
    model, tokens = FlatModel.of(abstract_model(config)), jax.ShapeDtypeStruct((32, 257), np.int32)
    memory = scoring._logprobs.lower(model, tokens).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 32 * 256 * config.vocab_size * 4 / 4


@pytest.mark.parametrize(
    ("sequences", "message"),
    [
        ("text", "sequences is a str"),
        (["text"], r"sequences\[0\] is text"),
        ([1, 2], r"sequences\[0\] is 1; pass a flat list"),
        ([[1], []], r"sequences\[1\] has 0 tokens"),
        ([[1] * 321], "has 321 tokens.*320"),
        ([[1, 256]], "holds 256"),
    ],
)
def test_wrong_sequences_are_named(sequences, message):
    with pytest.raises(jaxattn.InputError, match=message):
        jaxattn.score(tiny.model(), sequences)


@pytest.mark.parametrize(("size", "stride"), [(2, 1), (8, 4), (8, 7), (8, 1)])
def test_windows_score_each_token_but_the_first_once(size, stride):
    for length in range(30):
        windows = list(windows_of(np.array_split(np.arange(length), 3), size, stride, ""))
        assert [token for x in windows for token in x.ids[x.known :]] == list(range(1, length))
        assert all(len(x.ids) <= size and x.known == size - stride for x in windows[1:])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "model"
    jaxattn.save(tiny.model(), folder, tokenizer=Tokenizer.for_bytes().backend)
    return folder


@pytest.fixture
def perplexity(saved, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(generation, "keep_compiled_programs", lambda: None)  # it would outlive the test

    def run(name, content, *flags):
        (tmp_path / name).write_bytes(content)
        cli.main(["perplexity", str(saved), "--data", str(tmp_path / name), "--dtype", "float32", *flags])
        found = re.match(
            r"Perplexity (\S+), or (\S+) nats.*\nScored (\d+) tokens of (\d+)", capsys.readouterr().out
        )
        return tuple(map(float, found.groups()))

    return run


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", TEXT.encode()),
        ("windows.txt", TEXT.replace("\n", "\r\n").encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(f'{json.dumps({"text": TEXT})}\n{{"text": ""}}\n'.encode())),
    ],
    ids=["plain", "utf-16", "jsonl"],
)
def test_perplexity_is_that_of_the_text_however_it_was_saved(perplexity, name, content):
    loss = -plain(list(TEXT.encode())).mean()
    assert perplexity(name, content) == pytest.approx(
        (np.exp(loss), loss, len(TEXT.encode()) - 1, 1), rel=1e-4
    )


def test_a_long_document_is_scored_in_windows_and_each_by_itself(perplexity):
    ids = list(b"The keeper lit the lamp at dusk.")
    parts = [plain(ids[:20]), plain(ids[10:30])[9:], plain(ids[20:])[9:], plain(list(b"Hello"))]
    found = perplexity(
        "a.csv", b"id,body\n1," + bytes(ids) + b"\n2,Hello\n", "--window", "20", "--text-field", "body"
    )
    assert found[1:] == pytest.approx((-np.concatenate(parts).mean(), 35, 2), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.txt", b"x", "", "no document of two or more tokens"),
        ("a.txt", b"caf\xe9 au lait", "", "not valid UTF-8 at line 1"),
        ("a.jsonl", b'{"body": "Hi"}', "", "has no field 'text'"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "Hi"}]}', "", "holds chats"),
        ("a.txt", b"Hi", "--window 321", "--window is 321"),
        ("a.txt", b"Hi", "--window 8 --stride 8", "--stride is 8"),
        ("a.txt", b"Hi", "--data b.txt", "--data is given twice"),
    ],
)
def test_wrong_data_is_named_before_any_weight_is_read(
    perplexity, capsys, monkeypatch, name, content, flags, message
):
    monkeypatch.delattr(generation, "plan_conversion")
    with pytest.raises(SystemExit, match="2"):
        perplexity(name, content, *flags.split())
    assert message in capsys.readouterr().err
