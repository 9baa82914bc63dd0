"""Several sources by weight, each with its own validation loss; and --epochs."""

import collections
import json
import re
from pathlib import Path

import pytest

from jaxattn.errors import InputError
from jaxattn_train.command import parse_arguments
from jaxattn_train.data.batches import IGNORED, Mixture, TrainingBatches
from tests.train.tiny import command, metrics_of
from tests.tuning.common import job_of, refusal, train, words, write_rows
from tests.tuning.styles import turns

BOTH = "--data a.txt --data chats.jsonl"


class Numbered:
    length, has_documents = 1, False

    def __init__(self, name):
        self.name = name

    def count(self, epochs=1):
        return round(10 * epochs)

    def at(self, number):
        return self.name, number


@pytest.fixture(autouse=True)
def _text_and_chats(_among_the_samples):
    Path("a.txt").write_text("t" * 1280)
    write_rows("chats.jsonl", [{"messages": turns("q" * 50, "a" * 50)}] * 5)


@pytest.mark.parametrize("weights", [(3, 1), (0.2, 0.7, 0.1), (1, 1000), (1, 2, 3, 4, 5)])
def test_every_stretch_has_each_sources_share_and_none_skips_a_sequence(weights):
    mixture = Mixture(list(map(Numbered, range(len(weights)))), weights)
    counts = collections.Counter()
    for number in range(2002):
        source, index = mixture.at(number)
        assert index == counts[source]
        counts[source] += 1
        assert all(abs(counts[i] - (number + 1) * x / sum(weights)) < 2 for i, x in enumerate(weights))


@pytest.mark.parametrize(
    ("flags", "texts"), [("", 20), ("--data-weights 1 5", 5), ("--data-weights=0.9,0.1", 27)]
)
def test_text_and_chats_share_batches_by_weight_or_else_by_size(flags, texts):
    job = job_of(f"{BOTH} {flags} --batch-size 30")
    batch = job.batches.at(1)
    is_text = batch.tokens[:, 0] == job.corpus.tokenizer.encode("t")[0]
    assert is_text.sum() == texts
    assert ((batch.targets[~is_text] != IGNORED).sum(1) == 51).all()
    assert (batch.documents[is_text] == 0).all()
    assert (batch.positions[is_text] == range(128)).all()


def test_weights_and_epochs_come_from_a_file_too_and_flags_win():
    Path("my.toml").write_text(
        'data = ["a", "b"]\ndata_weights = [3, 0.5]\nepochs = 2\n[lora]\ntargets = "q_proj"'
    )
    flags = ["my.toml", "--init-from", "llama", "--lora.rank", "2"]
    config = parse_arguments(flags)
    assert (config.data_weights, config.epochs, config.lora.targets) == ((3.0, 0.5), 2.0, ("q_proj",))
    config = parse_arguments(
        ["--steps", "5", "--lora.targets", "k_proj", "v_proj", "--data-weights", "1", "2", *flags]
    )
    assert (config.data_weights, config.epochs, config.lora.targets) == (
        (1.0, 2.0),
        None,
        ("k_proj", "v_proj"),
    )
    Path("my.toml").write_text("epochs = 2\nsteps = 3")
    with pytest.raises(InputError, match="Both steps and epochs"):
        parse_arguments(["my.toml"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{BOTH} --data-weights 1", "a number above 0 for each of the 2"),
        (f"{BOTH} --data-weights 1 0", "a number above 0"),
        (f"{BOTH} --data-weights 1 nan", "a number above 0"),
        (f"{BOTH} --data-weights 1 half", "Give values as in"),
        ("--data a.txt --data ./a.txt --data-weights 1 2", "name the same place"),
        ("--epochs 2 --steps 3", "Both --steps and --epochs"),
        ("--epochs 0", "epochs is 0"),
        ("--data a.txt --chat-template gpt2", "no --data holds any"),
    ],
)
def test_wrong_settings_are_refused(flags, message):
    assert message in refusal(flags)


def test_epochs_keep_their_meaning_when_the_batch_size_changes():
    assert TrainingBatches(Numbered(0), batch_size=4).steps_for(3) == 8
    assert TrainingBatches(Numbered(0), batch_size=4, size_changes=[(1, 2), (6, 4)]).steps_for(3) == 10


def test_a_source_with_its_own_validation_file_leaves_the_others_theirs():
    Path("data").mkdir()
    for name in ("train", "val"):
        write_rows(f"data/{name}.jsonl", [{"messages": turns("a", name)}])
    job = job_of("--data data --data a.txt --validation-fraction 0.1")
    assert [(x.name, x.weight) for x in job.validation] == [("data", 4), ("a.txt", 128)]


@pytest.mark.slow
def test_each_source_has_its_own_validation_loss():
    flags = f"{BOTH} --validation-fraction 0.2 --steps 2 --lora.rank 2"
    out = train(f"{flags} --data-weights 1 3")
    last = metrics_of(Path("run"))[-1]
    text, chats = last["val_loss/a.txt"], last["val_loss/chats.jsonl"]
    assert last["val_loss"] == pytest.approx((text + 3 * chats) / 4)
    assert f"(a.txt {text:.4f}, chats.jsonl {chats:.4f})" in out
    assert json.loads(Path("run/best/jaxattn.json").read_text())["validation"]["loss"] == last["val_loss"]
    assert re.search("a different run:\n  data_weights", command("train", *words(f"{flags} --steps 3")).err)

    train(
        "--init-from run --data chats.jsonl --validation-fraction 0.2 --steps 1 "
        "--optimizer.learning-rate 0 --out b"
    )
    assert metrics_of(Path("b"))[-1]["val_loss"] == pytest.approx(chats, abs=1e-5)
