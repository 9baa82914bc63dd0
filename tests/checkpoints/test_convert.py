"""Converted models: exact where they can be, written whole or not at all, and readable by later releases."""

import errno
import io
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from orbax.checkpoint import v1 as ocp

import jaxattn
from jaxattn import CheckpointError
from jaxattn.checkpoints.opening import open_source
from jaxattn.checkpoints.source import copy_values
from jaxattn.checkpoints.store import models, runs
from jaxattn.checkpoints.store.models import orbax_alias
from jaxattn.checkpoints.tokenizer_files import read_tokenizer
from jaxattn.cli import convert, export, main
from jaxattn.dtypes import choose_dtype
from jaxattn.errors import InputError
from jaxattn.model.weights import abstract_model, named_weights
from jaxattn.text.tokenizer import Tokenizer
from tests.checkpoints.samples import (
    CASES,
    DROP,
    assert_same_bits,
    copy_of,
    edit_json,
    further,
    read_tensors,
    source_of,
    weights_of,
    write_tensors,
)

CASE = "llama3_rope_tied"


def run_convert(source, destination, *options):
    convert.main([str(source), str(destination), *options])


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def model():
    return jaxattn.load(source_of(CASE), dtype="float32")


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    jaxattn.save(model, folder := tmp_path_factory.mktemp("saved"))
    return folder


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_bf16_bit_pattern_is_kept(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "_BATCH_BYTES", 20_000)  # several saves and loads, as for a large model
    source = copy_of(CASE, tmp_path, vocab_size=1093)
    bits = np.resize(np.arange(2**16, dtype=np.uint16), (1093, 60))
    write_tensors(source, read_tensors(source) | {"model.embed_tokens.weight": bits.view(ml_dtypes.bfloat16)})
    run_convert(source, tmp_path / "out", "--dtype", dtype)

    weights = named_weights(jaxattn.load(tmp_path / "out", dtype=dtype))
    wanted = bits if dtype == "bfloat16" else bits.astype(np.uint32) << 16
    np.testing.assert_array_equal(np.asarray(weights["token_embedding.weight"]).view(wanted.dtype), wanted)
    assert_same_bits(weights, weights_of(source, dtype=dtype))
    assert_same_bits(weights, ocp.load(tmp_path / "out/weights"))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_a_matrix_of_several_tiles_is_transposed(dtype):
    values = np.random.default_rng(0).normal(size=(1100, 513)).astype(ml_dtypes.bfloat16)
    copy_values(values.T, target := np.empty((513, 1100), dtype))
    assert_same_bits({"matrix": target}, {"matrix": values.T.astype(dtype)})


def test_the_command_says_what_it_chose_and_carries_the_tokenizer(tmp_path, capsys):
    source = copy_of(CASE, tmp_path)
    Tokenizer.for_bytes().backend.save(str(source / "tokenizer.json"))
    (source / "chat_template.jinja").write_text("{{ messages }}")
    run_convert(source, tmp_path / "new/out")
    dtype, reason = choose_dtype("auto")
    assert f"Dtype: {dtype.name} ({reason})." in capsys.readouterr().out
    converted = open_source(tmp_path / "new/out")
    assert converted.config == open_source(source).config
    assert converted.tokenizer() == Tokenizer.for_bytes()
    assert (tmp_path / "new/out/chat_template.jinja").read_text() == "{{ messages }}"


@pytest.mark.parametrize(("case", "rounded"), [("llmc_float32", True), ("llmc_bf16", False)])
def test_the_command_says_when_it_rounds_to_bf16(case, rounded, tmp_path, capsys):
    run_convert(source_of(case), tmp_path, "--dtype", "bfloat16")
    assert ("weights are rounded" in capsys.readouterr().out) == rounded


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stdout", terminal := Terminal())
    with convert.progress_bar() as progress:
        progress("Converting", 0.5)
    assert "Converting" in terminal.getvalue()
    assert "50%" in terminal.getvalue()


def test_save_then_load_gives_the_same_model(model, tmp_path):
    jaxattn.save(model, tmp_path)
    loaded = jaxattn.load(tmp_path, dtype="float32")
    assert loaded.config == model.config
    assert_same_bits(named_weights(loaded), named_weights(model))


def test_a_loaded_model_does_not_depend_on_its_file(tmp_path):
    source = copy_of("llmc_float32", tmp_path)
    weights = named_weights(jaxattn.load(source, dtype="float32"))
    with source.open("r+b") as file:
        file.write(bytes(source.stat().st_size))
    assert_same_bits(weights, weights_of(source_of("llmc_float32")))


def test_nothing_is_replaced_without_force(saved, tmp_path):
    shutil.copytree(saved, tmp_path / "out")
    before = files_in(tmp_path)
    with pytest.raises(InputError, match="--force"):
        run_convert(source_of("llmc_bf16"), tmp_path / "out")
    assert files_in(tmp_path) == before
    run_convert(source_of("llmc_bf16"), tmp_path / "out", "--force", "--dtype", "float32")
    assert open_source(tmp_path / "out").config.vocab_size == 203
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_force_spares_the_source_and_other_folders(saved, tmp_path):
    shutil.copytree(saved, tmp_path / "earlier")
    source = copy_of(CASE, tmp_path / "earlier")
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis/draft.txt").write_text("years of work")
    before = files_in(tmp_path)
    for destination in (source, tmp_path / "earlier", tmp_path / "thesis", tmp_path / "thesis/draft.txt"):
        with pytest.raises(InputError, match=r"destroy the source|replaces only an earlier output"):
            run_convert(source, destination, "--force")
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("command", ["convert", "export"])
def test_force_replaces_the_model_and_keeps_the_users_files(command, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxattn.checkpoints.export.SHARD_BYTES", 50_000)
    first = copy_of(CASE, tmp_path)
    Tokenizer.for_bytes().backend.save(str(first / "tokenizer.json"))
    main([command, str(first), str(out := tmp_path / "out")])
    (out / ".git").mkdir()
    for name in ("README.md", ".git/HEAD"):
        (out / name).write_text("years of work")
    monkeypatch.undo()
    for destination in (out, tmp_path / "fresh"):
        main([command, str(source_of("llmc_bf16")), str(destination), "--force"])
    assert {path.name for path in out.iterdir()} == {"README.md", ".git", *os.listdir(tmp_path / "fresh")}
    assert (out / "README.md").read_text() == (out / ".git/HEAD").read_text() == "years of work"
    assert_same_bits(weights_of(out), weights_of(source_of("llmc_bf16")))


@pytest.mark.parametrize("name", ["~/copy/model", "copy/model/model.safetensors"])
def test_force_spares_a_source_named_by_a_tilde_or_a_link(name, tmp_path, monkeypatch):
    weights = (source := copy_of(CASE, tmp_path)) / "model.safetensors"
    weights.symlink_to(weights.rename(tmp_path / "blob"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="destroy the source"):
        export.main([name, str(source), "--force"])


def test_the_working_folder_is_not_swapped_under_the_shell(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match=r"working folder.*inside it"):
        jaxattn.save(model, ".")


@pytest.mark.parametrize("name", ["lr[3e-4]", "caf\udce9", *map(further, ["a\\b", "gs:", "a b?*"])])
def test_any_folder_name_holds_a_model(name, model, tmp_path):
    jaxattn.save(model, tmp_path / name / name)
    assert_same_bits(weights_of(tmp_path / name / name), named_weights(model))
    assert os.listdir(tmp_path) == os.listdir(tmp_path / name) == [name]


@pytest.mark.parametrize("folder", ["/gs/group/run", "/s3/model", "/az/model", "/hf", "/data/gs/model"])
def test_a_local_folder_is_not_taken_for_a_bucket(folder, monkeypatch):
    """Only names are compared: nothing is read or written there."""
    monkeypatch.setattr(tempfile, "tempdir", "/gs/scratch")
    with orbax_alias(Path(folder)) as alias:
        assert os.path.realpath(alias) == os.path.realpath(folder)
        assert str(ocp.Context().file.path_class(alias / "weights")) == f"{alias}/weights"


def test_one_of_several_processes_is_refused_and_does_not_wait(model, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(CheckpointError, match="several JAX processes"):
        jaxattn.save(model, tmp_path / "model")
    assert not os.listdir(tmp_path)


def test_what_is_no_usable_path_is_our_error(model, tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    for destination in (None, "", "a\0", tmp_path / "loop"):
        with pytest.raises(CheckpointError):
            jaxattn.save(model, destination)
    for config in ({"n_embd": 60}, "~nobody-here/config.json"):
        with pytest.raises(CheckpointError, match="config"):
            jaxattn.load(source_of(CASE), config=config)
    with pytest.raises(InputError, match="does not exist"):
        read_tokenizer("~nobody-here/tokenizer.json")


def test_save_takes_a_tokenizer_from_a_folder_and_from_the_one_that_it_replaces(model, tmp_path):
    (given := tmp_path / "given").mkdir()
    Tokenizer.for_bytes().backend.save(str(given / "tokenizer.json"))
    (given / "chat_template.jinja").write_text("{{ messages }}")
    jaxattn.save(model, tmp_path / "out", tokenizer=given)
    jaxattn.save(model, tmp_path / "out", tokenizer=tmp_path / "out", force=True)
    assert files_in(given).items() < files_in(tmp_path / "out").items()


def test_a_wrong_argument_of_save_or_load_is_refused_before_any_weights_move(model, tmp_path):
    (tmp_path / "notes.json").write_text("{}")
    for options, message in [
        ({"tokenizer": {}}, "tokenizer is a dict"),
        ({"tokenizer": tmp_path}, "has no tokenizer.json"),
        ({"tokenizer": tmp_path / "notes.json"}, "notes.json"),
        ({"model": "out"}, "model is a str"),
        ({"model": abstract_model(model.config)}, "shapes in place of weights"),
    ]:
        with pytest.raises(InputError, match=message):
            jaxattn.save(**{"model": model, "directory": tmp_path / "out"} | options)
    assert os.listdir(tmp_path) == ["notes.json"]
    with pytest.raises(InputError, match="implementation is 'flash'"):
        jaxattn.load(tmp_path, implementation="flash")


@pytest.mark.parametrize("command", ["convert", "export"])
def test_a_wrong_argument_stays_text(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "a", "b", "--dtype", "\x1b[2J"])
    assert r"\x1b[2J" in capsys.readouterr().err


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_earlier_model(failure, saved, tmp_path, monkeypatch):
    def fail(path):
        raise failure

    shutil.copytree(saved, tmp_path / "out")
    before = files_in(tmp_path)
    monkeypatch.setattr(ocp.partial, "finalize", fail)
    with pytest.raises((InputError, KeyboardInterrupt), match=r"No space|^$"):
        run_convert(source_of("llmc_bf16"), tmp_path / "out", "--force", "--dtype", "float32")
    assert files_in(tmp_path) == before
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["convert", "export"])
def test_a_disk_that_refuses_the_weights_gives_one_line_and_leaves_nothing(command, tmp_path):
    limited = (
        "import resource, jaxattn.cli; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)); "
        "jaxattn.cli.main()"
    )
    # Under that limit Python would leave cut-off bytecode in the environment, which breaks later imports.
    arguments = [sys.executable, "-B", "-c", limited, command, source_of(CASE), tmp_path / "out"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 2
    assert "/out' cannot be written" in done.stderr
    assert "File too large" in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_names_and_paths_stay_text(tmp_path, capsys):
    source = copy_of("llama_outside_fp16_range", tmp_path / "[bold]\x1b[2J")
    write_tensors(source, {f"[/red]\x1b]0;\n.{name}": t for name, t in read_tensors(source).items()})
    with pytest.raises(SystemExit):
        main(["convert", str(source), str(tmp_path / "out"), "--dtype", "float16"])
    out, err = capsys.readouterr()
    assert "\x1b" not in out + err
    assert r"[/red]\x1b]0;\n.model.layers.0.mlp.up_proj" in out
    assert r"[/red]\x1b]0;\n.model.layers.0.mlp.down_proj" in err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 4}, "format version 4.*Upgrade"),
        ({"format_version": "1"}, "format_version"),
        ({"model": {"widht": 60}}, "widht.*width"),
        ({"model": {}}, r"token_embedding\.weight.*\[257, 60\].*\[50257, 768\]"),
        ({"float32_parts": ["blocks.9.mlp"]}, r"blocks\.9\.mlp"),
    ],
)
def test_a_newer_or_edited_description_is_refused(changes, message, saved, tmp_path):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "jaxattn.json", description_crc32=DROP, **changes)
    with pytest.raises(CheckpointError, match=message):
        jaxattn.load(tmp_path)


@pytest.mark.parametrize(("version", "message"), [(1, "is truncated"), (2, "has changed")])
def test_cut_off_weights_of_ours_are_refused(version, message, tmp_path):
    shutil.copytree(CASES.parents[1] / f"formats/model_v{version}/model", tmp_path, dirs_exist_ok=True)
    largest = max((p for p in tmp_path.rglob("*") if p.is_file()), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    with pytest.raises(CheckpointError, match=f"{largest.name}' {message}"):
        jaxattn.load(tmp_path, dtype="float32")


def test_a_run_loads_at_its_last_step_or_at_the_one_named(model, tmp_path):
    runs.write_run(tmp_path, runs.Run(model.config, {"seed": 3}), Tokenizer.for_bytes())
    assert runs.read_run(tmp_path) == runs.Run(model.config, {"seed": 3})
    with pytest.raises(CheckpointError, match="no checkpoint yet"):
        jaxattn.load(tmp_path)

    earlier = jax.tree.map(jnp.zeros_like, named_weights(model))
    for step, weights in ((9, earlier), (10, named_weights(nnx.state(model)))):
        parts = {runs.WEIGHTS: weights, "optimizer": {"count": jnp.ones(1)}}
        ocp.save_checkpointables(runs.checkpoints_folder(tmp_path) / str(step), parts)
        runs.seal_step(runs.checkpoints_folder(tmp_path) / str(step))
    (tmp_path / "checkpoints/11.orbax-checkpoint-tmp").mkdir()
    assert_same_bits(named_weights(jaxattn.load(tmp_path, dtype="float32")), named_weights(model))
    assert_same_bits(weights_of(tmp_path / "checkpoints/9"), earlier)
    assert open_source(tmp_path).tokenizer() == Tokenizer.for_bytes()
