"""A stored model is the one that was saved, or is refused: when it is written, or when it is read."""

import dataclasses
import json
import os
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxattn
from jaxattn import CheckpointError, InputError
from jaxattn.checkpoints.opening import open_source
from jaxattn.checkpoints.store import models, runs
from jaxattn.checkpoints.tokenizer_files import read_tokenizer
from jaxattn.cli import main
from jaxattn.model.weights import named_weights
from jaxattn.text.tokenizer import Tokenizer
from jaxattn_train.data.corpus import load_corpus
from tests.checkpoints.samples import CASES, DROP, assert_same_bits, copy_of, edit_json, source_of, weights_of

CASE = "qwen3_qk_norm"


@pytest.fixture(scope="module")
def model():
    return jaxattn.load(source_of(CASE), dtype="float32")


@pytest.fixture(scope="module", params=["convert", "save"])
def original(request, model, tmp_path_factory):
    source = copy_of(CASE, root := tmp_path_factory.mktemp("original"))
    Tokenizer.for_bytes().backend.save(str(source / "tokenizer.json"))
    if request.param == "save":
        jaxattn.save(model, root / "model", tokenizer=source)
    else:
        main(["convert", str(source), str(root / "model"), "--dtype", "float32"])
    return root / "model"


@pytest.fixture
def stored(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def test_a_flipped_bit_in_any_file_of_the_weights_or_the_tokenizer_is_refused(stored):
    files = [path for path in stored.glob("weights/**/*") if path.is_file() and path.stat().st_size]
    for path in (*sorted(files, key=os.path.getsize, reverse=True), stored / "tokenizer.json"):
        data = path.read_bytes()
        middle = len(data) // 2
        path.write_bytes(data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :])
        with pytest.raises(CheckpointError, match=f"{path.name}' has changed since it was written"):
            jaxattn.load(stored)
        path.write_bytes(data)
    assert not open_source(stored).warnings


def test_a_changed_config_is_refused_until_its_checksum_is_removed(stored):
    path = stored / "jaxattn.json"
    edit_json(path)  # other spacing
    config = open_source(stored).config
    edit_json(path, model=config.to_dict() | {"rope_theta": 77.0})
    with pytest.raises(CheckpointError, match=r"has changed .* 'description_crc32'"):
        open_source(stored)
    edit_json(path, description_crc32=DROP)
    assert open_source(stored).config.rope_theta == 77


def test_edited_settings_are_used_and_a_replaced_tokenizer_once_it_is_unlisted(stored):
    edit_json(stored / "generation_config.json", temperature=0.5)
    (warning,) = open_source(stored).warnings
    assert "'generation_config.json' has changed" in warning

    (other := Tokenizer.for_characters("abc")).backend.save(str(stored / "tokenizer.json"))
    with pytest.raises(CheckpointError, match=r"remove its entry from jaxattn\.json"):
        open_source(stored)
    files = json.loads((stored / "jaxattn.json").read_text())["files"]
    del files["tokenizer.json"], files["generation_config.json"]
    edit_json(stored / "jaxattn.json", files=files)
    assert (open_source(stored).tokenizer(), open_source(stored).warnings) == (other, ())


def swap_two_ids(path):
    values = json.loads(path.read_text())
    vocabulary = values["model"]["vocab"]
    first, second, *_ = vocabulary
    vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]
    path.write_text(json.dumps(values))


def test_a_models_tokenizer_is_verified_when_it_is_named_alone(stored, model, tmp_path, capsys):
    assert read_tokenizer(stored) == Tokenizer.for_bytes()
    swap_two_ids(stored / "tokenizer.json")
    message = "'tokenizer.json' has changed since it was written"
    for source in (stored, stored / "tokenizer.json"):
        with pytest.raises(CheckpointError, match=message):
            read_tokenizer(source)
        with pytest.raises(CheckpointError, match=message):
            jaxattn.save(model, tmp_path / "new", tokenizer=source)
    with pytest.raises(InputError, match=message):
        load_corpus("pydoc", str(stored), 0.1)
    with pytest.raises(SystemExit):
        main(["generate", str(source_of(CASE)), "--prompt", "a", "--tokenizer", str(stored)])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["run.json", "tokenizer.json"])
def test_a_run_whose_config_or_tokenizer_has_changed_is_refused(name, tmp_path):
    folder = shutil.copytree(CASES.parents[1] / "formats/run_v1_float32/run", tmp_path / "run")
    runs.write_run(folder, run := runs.read_run(folder))  # as a resume does; the sample has no checksums
    edit_json(folder / "run.json", note="the user's own")
    assert not open_source(folder).warnings
    if name == "run.json":
        edit_json(folder / name, model=run.config.to_dict() | {"norm_eps": 0.1})
    else:
        swap_two_ids(folder / name)
        with pytest.raises(CheckpointError, match=r"remove its entry from run\.json"):
            read_tokenizer(folder)
    with pytest.raises(CheckpointError, match=f"{name}' has changed since it was written"):
        open_source(folder)
    edit_json(folder / "run.json", description_crc32=DROP, files=DROP)
    assert not open_source(folder).warnings


def test_weights_of_two_models_are_never_mixed(model, tmp_path, monkeypatch):
    jaxattn.save(model, tmp_path / "model")
    monkeypatch.setattr(models, "_BATCH_BYTES", 20_000)
    first, *_, last = open_source(tmp_path / "model").weights.values()
    first.read(np.float32)
    monkeypatch.undo()
    (other := nnx.clone(model)).final_norm.weight[...] += 1
    jaxattn.save(other, tmp_path / "model", force=True)
    with pytest.raises(CheckpointError, match="was replaced while it was being read"):
        last.read(np.float32)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    jaxattn.save(model, folder := tmp_path_factory.mktemp("saved"))
    return folder


def add_a_layer(model):
    model.blocks.append(nnx.clone(model.blocks[0]))


def resize_the_embedding(model):
    for table in filter(None, (model.token_embedding, model.head)):
        table.weight = nnx.Param(jnp.pad(table.weight[...], ((0, 3), (0, 0))))


def configure(model, **changes):
    model.config = dataclasses.replace(model.config, **changes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (add_a_layer, r"config has no weight 'blocks\.2\."),
        (resize_the_embedding, r"has the shape \[56, 24\], and the config gives \[53, 24\]"),
        (lambda m: m.blocks.pop(), r"lacks the weight 'blocks\.1\."),
        (lambda m: setattr(m, "adapter", nnx.LoRAParam(jnp.ones(2))), "config has no weight 'adapter'"),
        (lambda m: setattr(m.final_norm, "weight", nnx.Param(jnp.ones(24, "int8"))), "is int8"),
        (lambda m: configure(m, activation="relu"), "activation is 'silu', and the config gives 'relu'"),
        (lambda m: setattr(m.blocks[1].attention, "window", 4), r"blocks\.1\.attention\.window is 4"),
    ],
)
def test_a_model_that_load_would_not_rebuild_replaces_nothing(change, message, model, saved, tmp_path):
    shutil.copytree(saved, tmp_path / "model")
    change(changed := nnx.clone(model))
    with pytest.raises(InputError, match=message):
        jaxattn.save(changed, tmp_path / "model", force=True)
    assert_same_bits(weights_of(tmp_path / "model"), named_weights(model))


def test_a_grown_model_is_saved_once_its_config_fits(model, tmp_path):
    add_a_layer(grown := nnx.clone(model))
    resize_the_embedding(grown)
    configure(grown, num_layers=3, vocab_size=56)
    jaxattn.save(grown, tmp_path)
    assert_same_bits(named_weights(jaxattn.load(tmp_path, dtype="float32")), named_weights(grown))
