"""Sources and destinations where people keep them: behind links, in private folders, on the hub."""

import logging
import os
import shutil
import stat
from pathlib import Path
from unittest import mock

import pytest

import jaxattn
from jaxattn.checkpoints.opening import open_source
from jaxattn.checkpoints.tokenizer_files import open_tokenizer_files, read_tokenizer
from jaxattn.cli import main
from jaxattn.errors import CheckpointError, InputError
from tests.checkpoints.samples import CASES

FORMATS = CASES.parents[1] / "formats"
MODEL = FORMATS / "model_v1/model"


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FORMATS / "run_v1_float32/run", tmp_path / "run")


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("name", ["run/checkpoints/7", "run/best", "run/3"])
def test_a_step_is_found_through_links(run, name, moved, tmp_path):
    if moved:
        (run / "checkpoints").symlink_to((run / "checkpoints").rename(tmp_path / "scratch"))
    for link in ("best", "3"):
        (run / link).symlink_to("checkpoints/7")
    assert open_source(name).notes == ("Read step 7 of the run.",)


def test_the_working_folder_may_be_a_step(run, monkeypatch):
    monkeypatch.chdir(run / "checkpoints/7")
    assert open_source(".").notes == ("Read step 7 of the run.",)


def test_another_trainers_run_is_not_taken_for_ours(tmp_path):
    shutil.copytree(CASES / "llmc_bf16", "theirs/checkpoints/100")
    (tmp_path / "theirs/run.json").write_text('{"name": "theirs"}')
    assert open_source("theirs/checkpoints/100").config.vocab_size == 203


def test_a_step_apart_from_its_run_is_told_what_it_lacks(run):
    with pytest.raises(CheckpointError, match="apart from its run"):
        open_source(shutil.copytree(run / "checkpoints/7", "7"))


def test_the_folder_that_is_suggested_is_the_latest():
    for step in (900, 1000):
        os.makedirs(f"output/checkpoint-{step}")
    with pytest.raises(CheckpointError, match="Did you mean 'output/checkpoint-1000'"):
        open_source("output")


@pytest.mark.parametrize("command", ["convert", "export"])
@pytest.mark.parametrize("name", ["manifest.ocdbt", "_METADATA"])
def test_a_damaged_index_of_ours_gives_one_line(command, name, tmp_path, capsys, caplog):
    path = shutil.copytree(MODEL, tmp_path / "model") / "weights/state" / name
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(SystemExit), caplog.at_level(logging.WARNING):
        main([command, "model", "out"])
    (line,) = capsys.readouterr().err.splitlines()
    assert "their index cannot be read" in line
    assert line.endswith("copy them again.")
    assert not [record for record in caplog.records if record.name == "absl"]


def test_sound_weights_are_not_blamed_when_jax_cannot_start(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Unable to initialize backend")

    for name in ("local_devices", "process_index", "process_count"):
        monkeypatch.setattr(f"jax.{name}", fail)
    with pytest.raises((RuntimeError, InputError), match="Unable to initialize") as caught:
        open_source(MODEL)
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize("command", ["convert", "export"])
@pytest.mark.parametrize("mode", [0o700, 0o777])
def test_a_folder_that_is_replaced_keeps_its_mode(command, mode, tmp_path):
    (out := tmp_path / "out").mkdir()
    out.chmod(mode)
    (usual := tmp_path / "usual").touch()
    for flags in ([], ["--force"]):
        main([command, str(CASES / "llmc_bf16/model.bin"), "out", "--dtype", "float32", *flags])
        assert stat.S_IMODE(out.stat().st_mode) == mode
        assert {path.stat().st_mode for path in out.glob("*.*")} == {usual.stat().st_mode}


def test_a_write_protected_model_is_not_replaced(tmp_path, monkeypatch, capsys):
    out = shutil.copytree(MODEL, tmp_path / "out")
    monkeypatch.setattr(os, "access", lambda path, mode: path != out)  # no mode would stop root
    with pytest.raises(SystemExit):
        main(["convert", str(MODEL), "out", "--force"])
    assert "'out' cannot be written: it is write-protected" in capsys.readouterr().err


@pytest.mark.parametrize("url", ["gs://bucket/a.png", "gs:/bucket/a.png", "simplecache::s3://bucket/a.png"])
@pytest.mark.parametrize(
    "words",
    [
        ("convert", MODEL),
        ("export", MODEL),
        ("plot", FORMATS / "run_v1_float32/run", "--out"),
        ("train", "--steps", 1, "--model.num-layers", 1, "--sample-tokens", 0, "--out"),
    ],
    ids=lambda words: words[0],
)
def test_no_command_writes_to_a_url(words, url, tmp_path, capsys):
    with mock.patch.dict(os.environ), pytest.raises(SystemExit):
        main([*map(str, words), url])
    assert f"'{url}' is a URL" in capsys.readouterr().err
    assert not os.listdir(tmp_path)


def test_save_refuses_a_url_and_takes_a_colon_in_a_name(tmp_path):
    model = jaxattn.load(MODEL)
    for url in ("s3://bucket/model", Path("s3://bucket/model")):
        with pytest.raises(CheckpointError, match="is a URL"):
            jaxattn.save(model, url)
    jaxattn.save(model, "tuned:12:30")
    assert os.listdir(tmp_path) == ["tuned:12:30"]


def test_a_hub_repository_with_none_of_the_files_says_what_it_lacks(tmp_path, monkeypatch):
    # The client then returns a folder that it has not made.
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(tmp_path / "snapshot"))
    with pytest.raises(CheckpointError, match="'someone/model-GGUF' has no safetensors"):
        open_source("someone/model-GGUF")
    with pytest.raises(InputError, match=r"'someone/model-GGUF' has no tokenizer\.json"):
        read_tokenizer("someone/model-GGUF")
    assert open_tokenizer_files("someone/model-GGUF") == {}


def test_a_folder_that_hides_a_hub_id_is_named(monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("asked the hub"))
    os.mkdir("someone")
    with pytest.raises(CheckpointError, match="'someone' here makes it a path"):
        open_source("someone/model")
