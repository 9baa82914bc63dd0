"""Each kind of tokenizer gives what its tokenizer.json gives in the `tokenizers` library."""

import json
import os
import pydoc_data.topics

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from jaxattn.checkpoints.tokenizer_files import read_tokenizer
from jaxattn.errors import InputError
from jaxattn.text.tokenizer import Tokenizer

TEXT = "Zoë said:\r\n\t“π ≈ 3.14” 🙂 \0 " + "".join(map(chr, range(256)))
LONG = "\n".join(pydoc_data.topics.topics.values())[:20_000]


def subwords():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=alphabet, special_tokens=["<s>"], show_progress=False
    )
    backend.train_from_iterator([LONG], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.enable_truncation(8)
    return Tokenizer(backend)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (Tokenizer.for_bytes, "bytes"),
        (lambda: Tokenizer.for_characters(TEXT), "characters"),
        (subwords, "subwords"),
    ],
)
def test_a_saved_tokenizer_is_an_ordinary_one(make, kind, tmp_path):
    (original := make()).backend.save(str(tmp_path / "tokenizer.json"))
    loaded, theirs = (
        read_tokenizer(tmp_path),
        tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")),
    )
    assert (loaded, loaded.kind, loaded.vocab_size) == (original, kind, theirs.get_vocab_size())
    ids = loaded.encode(TEXT)
    assert ids.tolist() == theirs.encode(TEXT, add_special_tokens=False).ids
    assert loaded.decode(ids) == TEXT
    assert (loaded.encode("").dtype, loaded.encode("").size) == (np.int32, 0)


def test_ids_are_byte_values_and_ranks_in_the_alphabet():
    assert Tokenizer.for_bytes().encode("Aé").tolist() == [65, 0xC3, 0xA9]
    assert Tokenizer.for_characters("cab").encode("abca").tolist() == [0, 1, 2, 0]


def test_special_tokens_come_on_request():
    tokenizer = subwords()
    assert tokenizer.encode("the", special_tokens=True).tolist() == [0, *tokenizer.encode("the")]


@pytest.mark.parametrize("character", ["b", "🙂"])
def test_a_character_outside_the_alphabet_is_named(character):
    with pytest.raises(InputError, match=character):
        Tokenizer.for_characters("ac").encode(f"a{character}c")


def test_half_a_character_and_padding_ids_decode():
    assert Tokenizer.for_bytes().decode([65, 300, 0xC3]) == "A\ufffd"


def edited(**sections):
    return Tokenizer.from_json(json.dumps(Tokenizer.for_characters(" a").to_dict() | sections), "The file")


def test_a_panic_of_the_library_is_our_error():
    with pytest.raises(InputError, match="The file cannot be read as"):
        edited(normalizer={"type": "Precompiled", "precompiled_charsmap": None})
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}]
    template = {"type": "TemplateProcessing", "single": single, "pair": [], "special_tokens": {}}
    with pytest.raises(InputError, match="cannot encode"):
        edited(post_processor=template).encode("a", special_tokens=True)
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 1}
    stripping = edited(decoder={"type": "Sequence", "decoders": [{"type": "Fuse"}, strip]})
    assert list(stripping.decode_stream([1])) == ["a"]
    with pytest.raises(InputError, match="cannot decode"):
        stripping.decode([0])


def test_two_tokens_with_one_id_encode_but_are_not_stored():
    shared = edited(model={"type": "BPE", "vocab": {"a": 0, "b": 1, "c": 1}, "merges": []})
    assert shared.encode("abc").tolist() == [0, 1, 1]
    with pytest.raises(InputError, match="id 1 to both 'b' and 'c'"):
        shared.to_json()


def test_files_as_people_save_them(tmp_path):
    path = tmp_path / "tokenizer.json"
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        read_tokenizer(tmp_path)
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(Tokenizer.for_bytes().backend.to_str(pretty=True), encoding, newline="\r\n")
        assert read_tokenizer(path).kind == "bytes"
    for text, message in {"": "is empty", "{,}": "at column 2", "[" * 101 + "]" * 101: "100 levels"}.items():
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            read_tokenizer(path)
    os.truncate(path, 100 * 2**20 + 1)
    with pytest.raises(InputError, match="larger than 100 MiB"):
        read_tokenizer(path)
    path.write_text("{}")
    with pytest.raises(InputError, match="cannot be read as"):
        read_tokenizer(path)
