"""Every tensor is accounted for, and files are found and recognised by what they hold."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub.utils import filter_repo_objects

import jaxattn
from jaxattn import CheckpointError
from jaxattn.checkpoints.formats.torch_save import choose_state_dict
from jaxattn.checkpoints.opening import open_source
from jaxattn.utils import hub
from tests.checkpoints.samples import (
    CASES,
    DROP,
    TOLERANCE,
    assert_same_bits,
    copy_of,
    edit_json,
    expected,
    logits_of,
    read_tensors,
    source_of,
    weights_of,
    write_tensors,
)

TIED, UNTIED = "llama3_rope_tied", "qwen2_qkv_bias"


def edited(case, tmp_path, tensors, **config):
    source = copy_of(case, tmp_path, **config)
    write_tensors(source, read_tensors(source) | tensors)
    return source


def test_tied_with_a_different_head_keeps_both(tmp_path, caplog):
    model = jaxattn.load(copy_of(UNTIED, tmp_path, tie_word_embeddings=True), dtype="float32")
    answer = expected(UNTIED)
    np.testing.assert_allclose(
        logits_of(model, answer["input_ids"]), answer["logits"], rtol=0, atol=TOLERANCE
    )
    assert not model.config.tie_embeddings
    assert "both are kept" in caplog.text


def test_tied_with_an_equal_head_is_silent(tmp_path):
    head = read_tensors(source_of(TIED))["model.embed_tokens.weight"]
    source = open_source(edited(TIED, tmp_path, {"lm_head.weight": head}))
    assert not source.warnings
    assert "head.weight" not in source.weights


def test_untied_without_a_head_is_an_error(tmp_path):
    with pytest.raises(CheckpointError, match=r"'lm_head\.weight' is missing"):
        open_source(copy_of(TIED, tmp_path, tie_word_embeddings=False))


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        (
            {"model.layers.1.self_attn.k_proj.bias": DROP},
            {},
            r"layers\.1\.self_attn\.k_proj\.bias' is missing",
        ),
        ({"model.embed_tokens.weight": DROP}, {}, r"model\.embed_tokens\.weight' is missing"),
        ({"model.layers.0.self_attn.o_proj.bias": np.ones(56)}, {}, r"o_proj\.bias.*left over"),
        ({"score.weight": np.ones((2, 56))}, {}, r"score\.weight.*left over"),
        ({"module.model.norm.weight": np.ones(56)}, {}, "has both"),
        ({"model.norm.weight": np.ones((1, 56))}, {}, r"norm\.weight.*\[1, 56\].*\[56\]"),
        ({"model.norm.weight": np.ones(56, np.int8)}, {}, r"norm\.weight.*'int8'"),
        ({}, {"num_hidden_layers": 1, "layer_types": DROP}, r"layers\.1\..*left over"),
        ({}, {"num_hidden_layers": 3, "layer_types": DROP}, r"layers\.2\..*is missing"),
    ],
)
def test_a_weight_that_is_missing_left_over_or_misshapen_is_named(tensors, config, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        open_source(edited(UNTIED, tmp_path, tensors, **config))


@pytest.mark.parametrize("prefix", ["model.", "module._orig_mod.", "_forward_module.net.backbone."])
def test_wrappers_prefixes_change_nothing(prefix, tmp_path):
    source = copy_of(UNTIED, tmp_path)
    renamed = {
        prefix + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."): tensor
        for name, tensor in read_tensors(source).items()
    }
    write_tensors(source, renamed)
    assert_same_bits(weights_of(source), weights_of(source_of(UNTIED)))


def test_tensors_of_an_unknown_architecture_are_named(tmp_path):
    write_tensors(tmp_path, {"encoder.block.0.weight": np.ones(3)})
    with pytest.raises(CheckpointError, match=r"unsupported.*encoder\.block"):
        open_source(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    with pytest.raises(CheckpointError, match=r"'t5'.*unsupported"):
        open_source(tmp_path)


def test_two_equally_likely_state_dicts_are_not_guessed_between(tmp_path):
    names = ["wte.weight"]
    assert choose_state_dict(tmp_path, {"ema.module": names, "model": names})[0] == "model"
    with pytest.raises(CheckpointError, match=r"'student' and 'teacher'"):
        choose_state_dict(tmp_path, {"student": names, "teacher": names})


@pytest.mark.parametrize(
    ("case", "file", "name"),
    [
        (TIED, "model/model.safetensors", "pytorch_model.bin"),
        ("gpt2_legacy_format", "model/pytorch_model.bin", "model.safetensors"),
        ("ddp_strided_views", "model.pt", "weights"),
        ("llmc_float32", "model.bin", "gpt2.dat"),
    ],
)
def test_content_decides_the_format(case, file, name, tmp_path):
    copy_of(case, tmp_path)
    path = tmp_path / "copy" / file
    path = path.rename(path.with_name(name))
    for source in (path, path.parent):
        assert_same_bits(weights_of(source), weights_of(source_of(case)))


def test_an_index_or_a_metadata_file_can_be_the_source():
    for case, name in [
        ("llama_gqa_sharded", "model.safetensors.index.json"),
        ("dcp_torchtitan", ".metadata"),
    ]:
        assert_same_bits(weights_of(source_of(case) / name), weights_of(source_of(case)))


def test_a_trainers_other_files_are_not_taken_for_weights(tmp_path):
    source = copy_of("nanogpt_compiled", tmp_path)
    for name in ("optimizer.pt", "training_args.bin", "rng_state.pth"):
        shutil.copy(source / "ckpt.pt", source / name)
    assert open_source(source).config.width == 40
    shutil.copy(source / "ckpt.pt", source / "best.pt")
    with pytest.raises(CheckpointError, match=r"'best\.pt' and 'ckpt\.pt'"):
        open_source(source)


def test_a_folder_without_weights_points_to_the_one_inside():
    with pytest.raises(CheckpointError, match=r"no weights.*Did you mean.*model"):
        open_source(CASES / TIED)


@pytest.mark.parametrize(
    ("file", "message"), [(".metadata", "hidden file"), ("__1_0.distcp", "__1_0.*missing")]
)
def test_a_missing_file_of_a_dcp_folder_is_named(file, message, tmp_path):
    source = copy_of("dcp_new_names_by_column", tmp_path)
    (source / file).unlink()
    with pytest.raises(CheckpointError, match=message):
        open_source(source)


@pytest.mark.parametrize(
    ("gone", "message"), [("__1.metadata", r"__1\.metadata' is missing"), ("__1*", "do not cover")]
)
def test_a_dcp_folder_with_an_index_for_each_rank_needs_all_ranks(gone, message, tmp_path):
    source = copy_of("dcp_index_for_each_rank", tmp_path)
    assert_same_bits(weights_of(source / "__1.metadata"), weights_of(source))
    for path in list(source.glob(gone)):
        path.unlink()
    with pytest.raises(CheckpointError, match=message):
        open_source(source)


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../model.safetensors", "outside its folder"),
        ("model-00001-of-00004.safetensors", "lm_head.*missing"),
    ],
)
def test_an_index_that_misplaces_a_tensor_is_refused(shard, message, tmp_path):
    index = copy_of("llama_gqa_sharded", tmp_path) / "model.safetensors.index.json"
    edit_json(index, weight_map=json.loads(index.read_text())["weight_map"] | {"lm_head.weight": shard})
    with pytest.raises(CheckpointError, match=message):
        open_source(index.parent)


@pytest.mark.parametrize("source", ["./absent", "absent.safetensors", "runs/absent", "a/b/c", "", None])
def test_a_mistyped_path_never_reaches_the_hub(source, tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *a, **k: pytest.fail("asked the hub"))
    with pytest.raises(CheckpointError, match="Give a file, a folder"):
        open_source(source)


def fake_hub(monkeypatch, repository, cache):
    def snapshot_download(name, **patterns):
        cache.mkdir(exist_ok=True)
        files = [path.relative_to(repository).as_posix() for path in repository.rglob("*") if path.is_file()]
        for file in filter_repo_objects(files, **patterns):
            if not (cache / file).exists():
                (cache / file).parent.mkdir(parents=True, exist_ok=True)
                (cache / file).symlink_to(repository / file)  # as the client links to its blobs
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)


def test_the_hub_gives_one_copy_of_the_weights(tmp_path, monkeypatch):
    repository = copy_of("gpt2_bf16_safetensors", tmp_path)
    shutil.copy(source_of("gpt2_bin_old_layout") / "pytorch_model.bin", repository)
    fake_hub(monkeypatch, repository, tmp_path / "cache")
    assert open_source("someone/model").config.width == 60
    assert not (tmp_path / "cache/pytorch_model.bin").exists()


def test_the_hub_leaves_the_checkpoints_in_subfolders(tmp_path, monkeypatch):
    repository = copy_of("gpt2_bf16_safetensors", tmp_path)
    weights = (repository / "model.safetensors").rename(repository / "final.safetensors")
    (repository / "step-500").mkdir()
    shutil.copy(weights, repository / "step-500")
    fake_hub(monkeypatch, repository, tmp_path / "cache")
    assert open_source("someone/model").config.width == 60
    assert not (tmp_path / "cache/step-500").exists()


def test_the_hub_gives_the_shards_that_the_index_names(tmp_path, monkeypatch):
    repository = copy_of("llama_gqa_sharded", tmp_path)
    (repository / "parts").mkdir()
    for shard in list(repository.glob("*.safetensors")):
        shard.rename(repository / shard.name.replace("model-0", "parts/0"))
    index = repository / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-0", "parts/0"))
    fake_hub(monkeypatch, repository, tmp_path / "cache")
    assert_same_bits(weights_of("someone/model"), weights_of(source_of("llama_gqa_sharded")))


def test_the_hub_gives_a_converted_model_unless_its_format_is_newer(tmp_path, monkeypatch):
    repository = shutil.copytree(CASES.parents[1] / "formats/model_v1/model", tmp_path / "repository")
    fake_hub(monkeypatch, repository, tmp_path / "cache")
    assert_same_bits(weights_of("someone/model"), weights_of(repository))

    edit_json(repository / "jaxattn.json", format_version=99)
    fake_hub(monkeypatch, repository, tmp_path / "other cache")
    with pytest.raises(CheckpointError, match="99"):
        open_source("someone/model")
    assert not (tmp_path / "other cache/weights").exists()


def test_a_tokenizer_that_is_an_lfs_pointer_is_named(tmp_path):
    source = copy_of(TIED, tmp_path)
    shutil.copy(source_of("refuse_lfs_pointer") / "model.safetensors", source / "tokenizer.json")
    assert "tokenizer.json' is a Git LFS pointer" in open_source(source).warnings[0]


def test_an_unsupported_hub_model_is_refused_before_its_weights_are_fetched(tmp_path, monkeypatch):
    fake_hub(monkeypatch, source_of("refuse_unsupported_architecture"), tmp_path / "cache")
    with pytest.raises(CheckpointError, match="granite"):
        open_source("someone/model")
    assert not list((tmp_path / "cache").glob("*.safetensors"))


def test_an_unreachable_hub_is_our_error(monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.snapshot_download", unreachable)
    with pytest.raises(CheckpointError, match=r"'someone/model'.*no route") as raised:
        open_source("someone/model")
    assert isinstance(raised.value.__cause__, hub.HubUnreachableError)
