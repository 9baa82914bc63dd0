import collections
import json
import shutil
import sys

import numpy as np
import pytest

pytest.importorskip("tensorboard", reason="needs the tensorboard extra")

from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.util.tensor_util import make_ndarray

from jaxattn_train.runs.metrics import MetricsLog
from jaxattn_train.runs.tensorboard import TensorBoardLog


def events(folder):
    """Each tag's (step, value) pairs. This reader hides no step that was written twice."""
    found = collections.defaultdict(list)
    for path in (folder / "tensorboard").iterdir():
        for event in EventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found[value.tag].append((event.step, make_ndarray(value.tensor).item()))
    return {tag: sorted(pairs) for tag, pairs in found.items()}


def log_steps(folder, first, last, loss):
    log = MetricsLog(folder, first - 1)
    log.mirrors.append(TensorBoardLog(folder, first - 1))
    for step in range(first, last + 1):
        log.write({"step": step, "loss": loss})
    log.close()


@pytest.mark.parametrize("tail", [b"", b"\x40\0\0", b"\x40" + bytes(20), bytes(64), b"\xff" * 64])
def test_a_resume_drops_the_events_of_the_steps_that_it_takes_again(tmp_path, tail):
    (folder := tmp_path / "é $[run]").mkdir()
    log_steps(folder, 1, 3, 1.0)
    with next(folder.glob("tensorboard/*")).open("ab") as file:
        file.write(tail)  # as a kill or a power cut leaves it
    log_steps(folder, 4, 6, 2.0)
    log_steps(folder, 6, 7, 3.0)
    assert events(folder) == {"loss": [(1, 1), (2, 1), (3, 1), (4, 2), (5, 2), (6, 3), (7, 3)]}
    log_steps(folder, 3, 3, 4.0)
    assert events(folder) == {"loss": [(1, 1), (2, 1), (3, 4)]}
    log_steps(folder, 1, 1, 5.0)
    assert events(folder) == {"loss": [(1, 5)]}


def test_no_checkpoint_is_ahead_of_its_events(tmp_path):
    log = MetricsLog(tmp_path, 0)
    log.mirrors.append(TensorBoardLog(tmp_path, 0))
    log.write({"step": 1, "loss": np.inf, "skipped": 1})
    log.sync()
    assert events(tmp_path) == {"loss": [(1, np.inf)], "skipped": [(1, 1)]}
    log.close()


def test_events_that_cannot_be_written_leave_the_metrics_whole(tmp_path, capsys):
    (tmp_path / "tensorboard").write_text("mine")
    log_steps(tmp_path, 1, 2, 1.0)
    assert capsys.readouterr().out.count("Warning: no more events") == 1
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 2
    assert (tmp_path / "tensorboard").read_text() == "mine"


def test_without_the_library_nothing_starts(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.summary", None)
    assert "pip install tensorboard" in run.refusal("--tensorboard")
    assert not run.folder.exists()


@pytest.mark.slow
def test_the_flag_may_change_at_a_resume_and_the_events_are_the_metrics(run):
    def back_to_step_15():
        shutil.rmtree(run.folder / "checkpoints" / "20")
        description = json.loads((run.folder / "run.json").read_text())
        description["train"]["finished"] = False
        (run.folder / "run.json").write_text(json.dumps(description))

    run.train("--tensorboard")
    for flags in ([], ["--tensorboard"]):
        back_to_step_15()
        assert "Resuming from step 15" in run.train(*flags).out

    rows = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == list(range(1, 21))
    assert events(run.folder) == {
        key: [(row["step"], np.float32(row[key])) for row in rows if key in row]
        for key in rows[-1].keys() - {"step"}
    }


@pytest.mark.slow
def test_only_the_leader_writes_events(run, monkeypatch):
    monkeypatch.setattr("jaxattn_train.loop.is_leader", lambda: False)
    run.train("--tensorboard", "--no-save")
    assert not (run.folder / "tensorboard").exists()
