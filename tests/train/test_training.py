"""Whole runs of `jaxattn train`."""

import json
import math
import re
import time
import types

import numpy as np
import pytest
import tokenizers

from jaxattn.errors import InputError
from jaxattn_train import loop
from jaxattn_train.command import parse_arguments
from jaxattn_train.config import LossScaleConfig
from jaxattn_train.divergence import PATIENCE, DivergenceWatch
from jaxattn_train.runs import metrics
from tests.train.tiny import TEXT, exhaustive, run_process, write_llmc


def test_it_learns_a_text_reports_on_it_and_then_leaves_the_run_alone(run):
    flags = ["--steps", 500, "--eval-every", 250, "--save-every", 200, "--tokenizer", "characters"]
    flags += [
        "--optimizer.decay-steps",
        500,
        "--prompt",
        "the quick",
        "--sample-tokens",
        30,
        "--temperature",
        0,
    ]
    out = run.train(*flags).out
    assert re.search(r"device +cpu\ndtype +float32 .*\nattention +xla", out)
    assert re.search(r"step 500/500  loss \S+  \S+ tokens/s  0:00:00 left  validation loss", out)
    assert out.endswith("Sample:\nthe quick brown fox jumps over the lazy\n")

    rows = run.rows()
    assert [row["step"] for row in rows] == list(range(1, 501))
    assert [row["step"] for row in rows if "val_loss" in row] == [250, 500]
    assert rows[0]["loss"] == pytest.approx(math.log(len(set(TEXT))), abs=0.1)
    assert rows[-1]["val_loss"] < 0.5
    best = min((row["val_loss"], row["step"]) for row in rows if "val_loss" in row)
    assert "Best validation loss: {:.4f}, at step {}.".format(*best) in out
    assert run.checkpoints() == ["400", "500"]

    files = run.files()
    again = run.train(*flags).out
    assert "finished at step 500" in again
    assert again.partition("Sample:")[2] == out.partition("Sample:")[2]
    assert run.files() == files


@pytest.mark.slow
def test_a_local_tokenizer_a_padded_vocabulary_and_a_sample_that_stays_text(run, tmp_path):
    words = ["[bold]a[/bold]", "\x1b[2J", ":smile:"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.save(str(path := tmp_path / "my tokenizer.json"))
    run.text.write_text(" ".join(words * 40))
    flags = ["--tokenizer", path, "--model.vocab-size", 512, "--steps", 1, "--sample-tokens", 10]
    out = run.train(*flags, "--prompt", " ".join(words), "--dtype", "bfloat16").out
    sample = out.partition("Sample:\n")[2].split()
    assert sample[:3] == ["[bold]a[/bold]", r"\x1b[2J", ":smile:"]
    assert len(sample) == 13  # an untrained model would mostly draw padding, which spells nothing


def test_token_files_train_without_a_tokenizer_or_checkpoints(run, tmp_path):
    write_llmc(path := tmp_path / "tokens.bin", np.arange(400) % 7 + 300)
    flags = ["--data", path, "--no-save", "--sample-tokens", 5]
    out = run.train(*flags).out
    assert "vocabulary 307" in out
    assert "Sample" not in out
    assert run.checkpoints() == []
    assert not (run.folder / "best").exists()
    assert run.rows()[-1]["loss"] < run.rows()[0]["loss"] / 2

    files = run.files()
    assert "is finished" in run.train(*flags).out
    assert run.files() == files
    assert "finished run without checkpoints" in run.refusal(*flags, "--steps", 30)


def test_throughput_leaves_out_compiling_validating_and_saving(run, monkeypatch):
    """The clock jumps by an hour in each of them. Steps are also sent one ahead of their metrics."""
    real_clock, hours, events = time.perf_counter, [], []
    monkeypatch.setattr(time, "perf_counter", lambda: real_clock() + 3600 * len(hours))

    def watch(owner, name, log):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (original(*a, **k), log.append(name))[0])

    watch(loop.Loop, "__init__", hours)
    watch(loop.Loop, "_validate", hours)
    watch(loop, "save_state", hours)
    watch(loop.Loop, "_send_step", events)
    watch(loop.Loop, "_read_row", events)
    run.train("--steps", 8, "--eval-every", 3)
    assert len(hours) == 1 + 3 + 2
    rows = map(json.loads, (run.folder / "metrics.jsonl").read_text().splitlines())
    assert all(row["tokens_per_second"] > 32 / 60 for row in rows)
    assert events[:4] == ["_send_step", "_send_step", "_read_row", "_send_step"]


@pytest.mark.parametrize(("to_send", "to_wait"), [exhaustive(0, 2), exhaustive(2, 0), (1.5, 0.5)])
def test_each_row_has_one_steps_time_whether_or_not_sending_blocks(fresh, monkeypatch, to_send, to_wait):
    clock = types.SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(metrics, "time", clock)

    def takes(seconds, owner, name):
        original = getattr(owner, name)

        def slowly(*args):
            clock.now += seconds
            return original(*args)

        monkeypatch.setattr(owner, name, slowly)

    takes(to_send, loop, "step_inputs")
    takes(to_wait, loop.Loop, "_read_row")
    fresh.train("--steps", 7)  # with a pause at step 5
    rows = [row for _, _, row in metrics.read_rows(fresh.folder / "metrics.jsonl")]
    assert [row["tokens_per_second"] for row in rows] == [32 / 2] * 7


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.depth 3", "unknown key 'depth'"),
        ("--model.num-heads 3", "width 16 is no multiple of num_heads 3"),
        ("--model.vocab-size 100", "--model.vocab-size 256"),
        ("--model.context-length 4000", "too short: it has 1620 training tokens"),
        ("--sequence-length 9", "context_length is 8"),
        ("--implementation hopper", "hopper family cannot take this call"),
        ("--implementation flash", "'flash'"),
        ("--tokenizer absent/tokenizer.json", "--tokenizer takes bytes, characters"),
        ("--tokenizer characters --sample-tokens 5 --prompt Z", "In the prompt: The character 'Z'"),
        ("--dtype float16 --loss-scale.init-scale 1e9", "max_scale"),
        ("--data None", "--data PATH"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(run, flags, message):
    assert message in run.refusal(*flags.split())
    assert not run.folder.exists()


@pytest.mark.parametrize("flags", [("--tokenizer", "bytes"), ("--model.vocab-size", 256)])
def test_token_ids_past_the_vocabulary_are_refused(run, tmp_path, flags):
    write_llmc(path := tmp_path / "tokens.bin", [1] * 99 + [300])
    assert re.search("token id 300, past .* 256", run.refusal("--data", path, *flags))


def test_a_non_finite_loss_stops_the_run_and_spares_the_last_checkpoint(run):
    run.train("--steps", 5)
    error = run.train("--optimizer.learning-rate", 1e30, status=2).err
    assert re.search(r"diverged: \w+ is (nan|inf) at step \d.*checkpoint of step 5 is kept", error)
    assert run.checkpoints() == ["5"]
    assert None in run.rows()[-1].values()


def test_a_forward_pass_that_overflows_float16_is_told_from_its_gradients(run):
    flags = ["--dtype", "float16", "--optimizer.learning-rate", 1e6, "--eval-tokens", 0]
    assert "The forward pass is not finite in float16" in run.train(*flags, status=2).err
    assert run.checkpoints() == []


@pytest.mark.slow
def test_a_static_scale_that_overflows_stops_the_run_and_names_a_cure_that_works(run):
    flags = ["--dtype", "float16", "--loss-scale.init-scale", 2**24]
    error = run.train(*flags, "--loss-scale.backoff-factor", 1, status=2).err
    assert re.search("gradients overflow .* Lower --loss-scale.backoff-factor.* step 5 is kept", error)
    assert "Resuming from step 5" in run.train(*flags, "--loss-scale.backoff-factor", 0.1).out
    assert run.rows()[-1]["grad_norm"] is not None


@pytest.mark.parametrize(
    ("config", "floor"), [(LossScaleConfig(), 1.0), (LossScaleConfig(backoff_factor=1), 8.0)]
)
def test_overflowing_gradients_stop_a_run_only_when_the_scale_cannot_fall(config, floor):
    watch = DivergenceWatch(config)
    overflow = {"step": 1, "loss": 2.0, "grad_norm": math.inf, "loss_scale": floor}
    above_floor = [overflow | {"loss_scale": 2.0}] * 30 if floor == 1 else []
    nearly_stuck = [overflow] * (PATIENCE - 1)
    for row in [*above_floor, *nearly_stuck, overflow | {"grad_norm": 1.0}, *nearly_stuck]:
        watch.check(row, last=False)
    with pytest.raises(InputError, match=f"gradients overflow .* floor of {floor:g}"):
        watch.check(overflow, last=False)


@pytest.mark.exhaustive
def test_the_default_preset_learns_to_spell(tmp_path):
    out = run_process("train", "--out", tmp_path, XLA_FLAGS="")  # optimised, as users' programs are
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["step"] == parse_arguments([]).steps
    assert last["val_loss"] < 1.6

    from pydoc_data.topics import topics

    known = set(re.findall("[a-z]{3,}", " ".join(topics.values())))
    words = re.findall("[a-z]{3,}", out.partition("Sample:")[2])
    assert sum(word in known for word in words) > 0.6 * len(words) > 10
