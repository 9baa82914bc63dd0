import gzip
import os
import pickle

import numpy as np
import pytest

from jaxattn.errors import InputError
from jaxattn_train.batches import IGNORED, TrainingBatches, validation_batches
from jaxattn_train.corpus import load_corpus
from tests.train.tiny import write_llmc


def load(path, tokenizer=None, fraction=0.0):
    return load_corpus(str(path), tokenizer, fraction)


def lists(shards):
    return [shard.tolist() for shard in shards]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_as_editors_save_it(tmp_path, encoding, newline):
    text = "Café 日本\n\nend 🙂\n"
    (path := tmp_path / "my [1] text.txt").write_text(text, encoding=encoding, newline=newline)
    assert lists(load(path).train) == [list(text.encode())]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n", "is empty"),
        ("a.txt", "one\ncafé au lait".encode("cp1252"), "not valid UTF-8 at line 2"),
        ("a.txt.gz", gzip.compress(b"some text", mtime=0), "is binary"),
        ("a.bin", b"", "holds no tokens"),
        ("a.bin", b"odd", "odd number of bytes"),
        ("a.bin", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.bin", np.array([20240326, 5] + [0] * 300, "<i4").tobytes(), "not its models"),
        ("a.bin", np.array([20240520, 1, 999] + [0] * 300, "<i4").tobytes(), "promises 999 tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load(tmp_path / name)


def test_paths_that_name_nothing_usable(tmp_path):
    with pytest.raises(InputError, match="No file matches"):
        load(tmp_path / "absent.txt")
    with pytest.raises(InputError, match=r"holds no \.bin or \.txt"):
        load(tmp_path)
    (tmp_path / "a.txt").write_text("text")
    (tmp_path / "b.bin").write_bytes(b"\1\0")
    with pytest.raises(InputError, match="both tokens"):
        load(tmp_path / "*")


def test_a_folder_of_texts_is_joined_in_order_and_holds_out_val_files(tmp_path):
    for name, text in {"b.txt": "two\n", "a.txt": "one", "medieval.txt": "three", "val.txt": "z"}.items():
        (tmp_path / name).write_text(text)
    corpus = load(tmp_path, "characters", fraction=0.5)
    assert [corpus.tokenizer.decode(shard) for shard in corpus.train] == ["one\ntwo\nthree"]
    assert [corpus.tokenizer.decode(shard) for shard in corpus.validation] == ["z"]


def test_a_nanogpt_folder_is_mapped_with_its_characters(tmp_path):
    np.array([2, 0, 1, 1], np.uint16).tofile(tmp_path / "train.bin")
    np.array([1, 2], np.uint16).tofile(tmp_path / "val.bin")
    (tmp_path / "input.txt").write_text("the text that they were made from")
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 3, "itos": dict(enumerate("alt"))}))
    corpus = load(tmp_path, fraction=0.1)
    assert isinstance(corpus.train[0], np.memmap)
    assert [corpus.tokenizer.decode(shard) for shard in corpus.train + corpus.validation] == ["tall", "lt"]


def test_meta_pkl_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    np.zeros(4, np.uint16).tofile(tmp_path / "train.bin")
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(InputError, match="mkdir"):
        load(tmp_path)
    assert not (tmp_path / "made").exists()


def test_llmc_shards_of_both_widths_lose_their_end_to_validation(tmp_path):
    write_llmc(tmp_path / "web_1.bin", [1, 2, 3, 50256])
    write_llmc(tmp_path / "web_2.dat", [128000, 6, 7, 8], magic=20240801, version=7, dtype="<u4")
    corpus = load(tmp_path / "web_*", fraction=0.25)
    assert lists(corpus.train) == [[1, 2, 3, 50256], [128000, 6]]
    assert lists(corpus.validation) == [[7, 8]]
    assert (corpus.tokenizer, corpus.largest_id()) == (None, 128000)


def test_the_default_text_is_english():
    corpus = load("pydoc")
    assert corpus.tokenizer.decode(corpus.train[0]).count(" the ") > 2000


def test_a_batch_depends_on_the_seed_and_the_step_alone():
    def batches(seed):
        return TrainingBatches([np.arange(10_000)], batch_size=4, length=8, seed=seed)

    used = batches(0)
    earlier = [used.at(step).tokens.tolist() for step in range(5)]
    assert used.at(5).tokens.tolist() == batches(0).at(5).tokens.tolist()
    assert used.at(5).tokens.tolist() not in earlier
    assert batches(1).at(3).tokens.tolist() not in earlier


def test_every_sequence_can_be_drawn_and_none_crosses_shards():
    shards = [np.arange(6), np.arange(50, 53), np.arange(100, 105)]
    tokens, targets, *_ = TrainingBatches(shards, batch_size=200, length=4, seed=0).at(1)
    assert set(tokens[:, 0]) == {0, 1, 100}
    np.testing.assert_array_equal(targets, tokens[:, :1] + np.arange(1, 5))
    np.testing.assert_array_equal(tokens, targets - 1)


def test_validation_counts_each_target_once_in_batches_of_one_shape():
    shards = [np.arange(11), np.arange(1), np.arange(100, 105)]
    batches = validation_batches(shards, batch_size=3, length=4, max_tokens=1000)
    assert [batch.tokens.shape for batch in batches] == [(3, 4), (3, 4)]
    tokens, targets = (np.concatenate([batch[i] for batch in batches]) for i in range(2))
    assert targets[targets != IGNORED].tolist() == [*range(1, 11), *range(101, 105)]
    np.testing.assert_array_equal(tokens[targets != IGNORED] + 1, targets[targets != IGNORED])


def test_a_limited_validation_is_spread_over_the_data():
    (batch,) = validation_batches([np.arange(401)], batch_size=4, length=4, max_tokens=16)
    assert batch.tokens[:, 0].tolist() == [0, 100, 200, 300]
    assert validation_batches([np.arange(401)], batch_size=4, length=4, max_tokens=0) == []
