"""RUN/best holds the weights of the lowest validation loss, whatever happens to the run."""

import contextlib
import errno
import json
import os
import shutil
import signal
import threading
from unittest import mock

import pytest

import jaxattn
from jaxattn.checkpoints.store import models, runs
from jaxattn.model.weights import named_weights
from jaxattn_train import loop
from tests.checkpoints.samples import assert_same_bits, weights_of
from tests.train.test_faults import before, flip_a_bit, largest_file, no_room_in, raising
from tests.train.tiny import command, signal_at


@contextlib.contextmanager
def validating(*losses):
    """The validations give these losses, and there are just as many."""
    with mock.patch.object(loop.Loop, "_validate", side_effect=[{"val_loss": x} for x in losses]) as validate:
        yield
    assert validate.call_count == len(losses)


def step_of(run, step):
    return weights_of(run.folder / f"checkpoints/{step}")


def test_the_best_step_outlives_its_checkpoint_and_opens_everywhere(fresh, unbroken, tmp_path):
    with validating(2.0, 1.0, 1.5, 3.0):  # step 20 has no checkpoint, so the next steps run during its write
        out = fresh.train("--steps", 40, "--save-every", 0).out
    assert fresh.checkpoints() == ["40"]
    assert f"Best validation loss: 1.0000, at step 20. Its weights are in '{fresh.folder}/best'." in out

    best, wanted = (fresh.folder / "best").rename(tmp_path / "alone"), step_of(unbroken, 20)
    assert_same_bits(named_weights(jaxattn.load(best, dtype="float32")), wanted)
    for name in ("convert", "export"):
        assert command(name, best, tmp_path / name, "--dtype", "float32").status == 0
        assert_same_bits(weights_of(tmp_path / name), wanted)
    assert runs.read_tokenizer(best) == runs.read_tokenizer(fresh.folder)


def test_training_goes_on_while_the_best_is_written(fresh):
    later_step, waited = threading.Event(), []
    with (
        before(models, "write_description", lambda: waited.append(later_step.wait(20))),
        before(loop.Loop, "_send_step", lambda: fresh.logged_steps() > 10 and later_step.set()),
        validating(1.0, 2.0),
    ):
        fresh.train("--save-every", 0)
    assert waited == [True]


@pytest.mark.slow
def test_a_resume_behind_the_best_step_keeps_it_until_it_is_beaten(finished):
    with validating(0.01):
        finished.train("--steps", 25)
    best = step_of(finished, 25)
    shutil.rmtree(finished.folder / "checkpoints/25")  # as if it had been killed before that save
    with validating(0.02):
        assert "loss: 0.0100, at step 25. Its weights" in finished.train("--steps", 24).out
    assert_same_bits(weights_of(finished.folder / "best"), best)
    with validating(0.005):
        finished.train("--steps", 26)
    assert_same_bits(weights_of(finished.folder / "best"), step_of(finished, 26))


def test_another_measure_of_the_loss_is_applied_to_the_best_too(finished):
    with validating(9.0, 8.0):
        assert "8.0000, at step 21. Its weights" in finished.train("--steps", 21, "--eval-tokens", 32).out
    assert_same_bits(weights_of(finished.folder / "best"), step_of(finished, 21))


def users_link(best):
    shutil.rmtree(best)
    best.symlink_to("checkpoints/15")


@pytest.mark.parametrize(
    ("change", "aside"),
    [(shutil.rmtree, 0), (lambda best: flip_a_bit(largest_file(best)), 1), (users_link, 1)],
    ids=["none", "damaged", "link"],
)
def test_a_run_without_a_sound_best_takes_its_best_checkpoint(change, aside, finished, unbroken):
    change(finished.folder / "best")
    with validating(0.5, 9.0):
        out = finished.train("--steps", 21, "--keep-checkpoints", 1).out
    assert "0.5000, at step 20. Its weights" in out
    assert_same_bits(weights_of(finished.folder / "best"), step_of(unbroken, 20))
    assert len(list(finished.folder.glob("best.old-*"))) == aside


def test_a_run_that_was_wiped_does_not_compete_with_the_one_before(finished):
    shutil.rmtree(finished.folder / "checkpoints")
    (finished.folder / "metrics.jsonl").unlink()
    with validating(9.0):
        assert "9.0000, at step 1. Its weights" in finished.train("--steps", 1).out
    assert len(list(finished.folder.glob("best.old-*"))) == 1


def test_a_full_disk_keeps_the_earlier_best_and_no_checkpoint_passes_the_new_one(finished):
    earlier, names = weights_of(finished.folder / "best"), set(os.listdir(finished.folder))
    for failure, number in [
        (no_room_in(loop.Loop, "_pause", 10_000), errno.EFBIG),
        (before(models, "write_description", raising(OSError(errno.EIO, os.strerror(errno.EIO)))), errno.EIO),
    ]:
        with validating(0.01), failure:
            error = finished.train("--steps", 21, status=2).err
        assert os.strerror(number) in error
        assert "/best'" in error
        assert "The checkpoint of step 20 is kept" in error
        assert set(os.listdir(finished.folder)) == names
        assert_same_bits(weights_of(finished.folder / "best"), earlier)


def test_a_signal_and_a_divergence_leave_the_best_whole(fresh, unbroken):
    with validating(2.0), signal_at(11, signal.SIGTERM):
        fresh.train("--save-every", 0, status=143)
    with validating(1.0, float("nan")):
        assert "diverged" in fresh.train("--save-every", 0, "--steps", 21, status=2).err
    assert_same_bits(weights_of(fresh.folder / "best"), step_of(unbroken, 20))


def test_the_best_ends_generation_where_its_config_does(run):
    run.train("--steps", 1, "--model.eos-ids", "[10, 0]")
    assert json.loads((run.folder / "best/generation_config.json").read_text())["eos_token_id"] == [10, 0]
