"""Token files that earlier releases wrote. Add a sample for each new version, and never change one."""

from pathlib import Path

import pytest

from jaxattn.errors import InputError
from jaxattn_train.data.corpus import load_corpus
from jaxattn_train.data.token_files import FORMAT_VERSION

SAMPLES = Path(__file__).parent


def test_version_1_opens_with_its_splits_its_tokenizer_and_its_fingerprint():
    corpus = load_corpus(str(SAMPLES / "tokens-v1.jtok"), None, 0.5)
    (train,), (validation,) = corpus.train, corpus.validation
    assert train[:].tolist() == [0, 1, 300, 1, 300]
    assert corpus.tokenizer.decode(validation[:]) == "café <eos>"
    assert corpus.scan()[0] == 300
    assert corpus.summary() == {
        "training_tokens": 5,
        "validation_tokens": 2,
        "fingerprint": "3aefb8561e600d8b",
    }


def test_version_2_also_knows_what_starts_and_ends_its_documents():
    corpus = load_corpus(str(SAMPLES / "tokens-v2.jtok"), None, 0.5)
    (train,), (validation,), (description,) = corpus.train, corpus.validation, corpus.descriptions
    assert train[:].tolist() == [0, 3, 4, 1, 0, 5, 2, 3, 1]
    assert corpus.tokenizer.decode(validation[:]) == "<s> b <|endoftext|>"
    assert (description.start_ids, description.end_id) == ([0], 1)
    assert description.findings == {
        "empty_rows": {"count": 1, "first": [[0, "line 2", ""]]},
        "spellings": {"count": 1, "first": [[0, "line 3", "<|im_end|>"]]},
    }
    assert corpus.summary() == {
        "training_tokens": 9,
        "validation_tokens": 3,
        "fingerprint": "9fb62cff876144a1",
    }


def test_a_file_of_chats_knows_its_conversations_and_what_is_trained_on():
    corpus = load_corpus(str(SAMPLES / "tokens-v2-chats.jtok"), None, 0.0)
    (chats,) = corpus.train
    found = [(ids.tolist(), trained.tolist()) for ids, trained in map(chats.conversation, range(2))]
    assert found == [([97, 98, 99, 0], [False, False, True, True]), ([100, 101, 0], [False, True, True])]
    assert (len(chats), corpus.scan()[0]) == (7, 101)


def test_a_newer_version_is_refused(tmp_path):
    data = bytearray((SAMPLES / f"tokens-v{FORMAT_VERSION}.jtok").read_bytes())
    data[16] += 1
    (path := tmp_path / "newer.jtok").write_bytes(data)
    with pytest.raises(InputError, match=rf"format version {FORMAT_VERSION + 1}, .* Upgrade jaxattn"):
        load_corpus(str(path), None, 0.0)
