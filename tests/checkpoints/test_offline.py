"""With no network, the hub's real client serves from a cache that holds only some of a repository's files."""

import shutil

import pytest
from huggingface_hub import constants

from jaxattn import CheckpointError
from jaxattn.checkpoints.opening import open_source
from jaxattn.checkpoints.tokenizer_files import open_tokenizer_files
from jaxattn.text.tokenizer import Tokenizer
from jaxattn.utils.hub import HubUnreachableError
from tests.checkpoints.samples import assert_same_bits, source_of, weights_of

# Older clients keep no list of the repository's files, and so never miss one.
trees = pytest.importorskip("huggingface_hub._tree_cache")

NAME, COMMIT = "someone/model", "1" * 40
SOURCE = source_of("gpt2_bin_old_layout")
TOKENIZER = ("tokenizer.json", "tokenizer_config.json")


@pytest.fixture
def cache_without(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))

    def fill(*absent):
        root = tmp_path / "models--someone--model"
        snapshot = shutil.copytree(SOURCE, root / "snapshots" / COMMIT)
        Tokenizer.for_bytes().backend.save(str(snapshot / "tokenizer.json"))
        for name in ("tokenizer_config.json", "generation_config.json"):
            (snapshot / name).write_text("{}")
        (root / "refs").mkdir()
        (root / "refs/main").write_text(COMMIT)
        names = [*(path.name for path in snapshot.iterdir()), *absent]
        entry = trees.TreeCacheEntry(size=1, blob_id=COMMIT)
        trees.write_tree_cache(str(root), COMMIT, dict.fromkeys(names, entry))
        for name in absent:
            (snapshot / name).unlink(missing_ok=True)

    return fill


@pytest.mark.parametrize(
    "absent",
    [
        ("merges.txt", "vocab.json", "tokenizer.model"),
        ("params.json", "quantize_config.json"),
        ("model.safetensors",),
        TOKENIZER,
    ],
)
def test_a_file_that_is_not_read_may_be_absent(absent, cache_without):
    cache_without(*absent)
    assert_same_bits(weights_of(NAME), weights_of(SOURCE))
    if absent is not TOKENIZER:
        assert open_source(NAME).tokenizer() == Tokenizer.for_bytes()
        assert open_tokenizer_files(NAME).keys() > set(TOKENIZER)


@pytest.mark.parametrize(
    "absent", ["config.json", "pytorch_model.bin", "generation_config.json", "tokenizer_config.json"]
)
def test_a_file_that_changes_the_result_is_asked_for(absent, cache_without):
    cache_without(absent)
    with pytest.raises(CheckpointError, match=f"missing .*{absent}") as raised:
        open_source(NAME)
    assert isinstance(raised.value.__cause__, HubUnreachableError)
