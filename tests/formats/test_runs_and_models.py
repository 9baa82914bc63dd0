"""Every release opens the runs and models of every earlier one, and refuses those of a later one."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn.checkpoints.store import models, runs
from tests.checkpoints.samples import TOLERANCE, edit_json, logits_of
from tests.train.tiny import as_users_run_it, command, metrics_of

SAMPLES = Path(__file__).parent
RUNS = sorted(path.name for path in SAMPLES.glob("run_v*"))
MODELS = sorted(path.name for path in SAMPLES.glob("model_v*"))


@pytest.fixture(autouse=True)
def _no_compilation_cache():
    """A command would turn it on for all later tests."""
    enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    yield
    jax.config.update("jax_enable_compilation_cache", enabled)


@pytest.fixture
def enter_copy(tmp_path, monkeypatch):
    return lambda name: monkeypatch.chdir(shutil.copytree(SAMPLES / name, tmp_path / name))


def test_each_version_has_a_sample():
    for pattern, newest in (
        ("*/run/run.json", runs.FORMAT_VERSION),
        ("*/*/jaxattn.json", models.FORMAT_VERSION),
    ):
        versions = {json.loads(path.read_text())["format_version"] for path in SAMPLES.glob(pattern)}
        assert versions == set(range(1, newest + 1))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_its_recorded_logits(name):
    with np.load(SAMPLES / name / "expected.npz") as expected:
        logits = logits_of(jaxattn.load(SAMPLES / name / "model", dtype="float32"), expected["input_ids"])
        np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_its_recorded_logits(name):
    expected = json.loads((SAMPLES / name / "expected.json").read_text())
    with as_users_run_it():
        logits = logits_of(jaxattn.load(SAMPLES / name / "run", dtype="float32"), expected["tokens"])
    np.testing.assert_allclose(logits[0, -1], expected["last_logits"], rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_to_its_recorded_losses(name, enter_copy):
    enter_copy(name)
    expected = json.loads(Path("expected.json").read_text())
    result = command("train", "settings.toml")
    assert result.status == 0, result.err
    assert f"Resuming from step {expected['step']}." in result.out
    assert "Changed" not in result.out
    if later := [row["val_loss"] for row in metrics_of(Path("run"))[expected["step"] :] if "val_loss" in row]:
        assert json.loads(Path("run/best/jaxattn.json").read_text())["validation"]["loss"] == min(later)

    # Another compiler rounds in other places. The loss scale and the counters are exact.
    rounding = 5e-3 if "float16" in name else 1e-4
    for row, recorded in zip(metrics_of(Path("run")), expected["rows"], strict=True):
        for key in recorded.keys() - {"grad_norm"}:
            tolerance = {"loss": rounding, "val_loss": rounding, "learning_rate": 1e-5}.get(
                key.split("/")[0], 0
            )
            assert row[key] == pytest.approx(recorded[key], rel=tolerance, abs=0), (row["step"], key)


@pytest.mark.parametrize(
    ("sample", "folder", "file"),
    [
        ("run_v1_float32", "run", "run.json"),
        ("run_v1_float32", "run", "checkpoints/7/step.json"),
        ("model_v1", "model", "jaxattn.json"),
    ],
)
def test_a_newer_version_is_refused_by_all_that_read_it(sample, folder, file, enter_copy):
    enter_copy(sample)
    Path(folder, file).write_text('{"format_version": 1000, "model": "all else may have changed"}')
    files = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    message = "has format version 1000, and this jaxattn reads up to version"
    with pytest.raises(jaxattn.CheckpointError, match=message):
        jaxattn.load(folder)
    lines = [
        f"generate {folder} --prompt a",
        f"export {folder} new",
        f"convert {folder} new",
        f"train --init-from {folder} --data pydoc --out new",
        *(["train settings.toml", "generate run/checkpoints/7 --prompt a"] if folder == "run" else []),
        *(["plot run"] if file == "run.json" else []),
    ]
    for line in lines:
        result = command(*line.split())
        assert (result.status, message in result.err, "Upgrade jaxattn" in result.err) == (2, True, True), (
            line
        )
    assert {p: p.read_bytes() for p in Path().rglob("*") if p.is_file() and p.name != ".lock"} == files


def test_keys_that_came_or_went_leave_a_run_as_it_is(enter_copy):
    """A later release has settings and fields that an old run lacks, and may have dropped others."""
    enter_copy("run_v1_float32")
    path = Path("run/run.json")
    values = json.loads(path.read_text())
    del values["model"]["qk_norm"], values["train"]["settings"]["optimizer.eps"]
    values["train"]["settings"] |= {"steps": 7, "dropped": 1}
    path.write_text(json.dumps(values | {"note": "the user's own"}))
    assert "This run finished at step 7" in command("train", "settings.toml", "--steps", 7).out

    edit_json(path, model=values["model"] | {"experts": 8})  # to ignore it would give another model
    with pytest.raises(jaxattn.CheckpointError, match=r"unknown key 'experts'.* upgrade"):
        jaxattn.load("run")
