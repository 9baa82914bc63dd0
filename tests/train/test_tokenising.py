"""A text that is tokenised in pieces gets the ids of the whole, in memory that does not grow with it."""

import functools
import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from jaxattn.text.tokenizer import Tokenizer
from jaxattn_train.data import tokenising
from jaxattn_train.data.reader import Document, python_manual
from tests.train.tiny import exhaustive

PROSE = python_manual()[:24_000]
LLAMA_3 = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
ODDITIES = [
    " ", "\n", "\n\n", "\t", "'s", "'", "the", " the", "e\u0301", "日本", "。", "🙂", "<|endoftext|>",
    "1234567" * 50, "=" * 300, " " * 300,
]  # fmt: skip
TEXTS = {
    "prose": PROSE,
    "one line": PROSE.replace("\n", " "),
    "no spaces": "".join(PROSE.split()),
    "one word": "".join(filter(str.isalpha, PROSE)),
    "oddities": "".join(random.Random(0).choices(ODDITIES, [30] * 13 + [1] * 3, k=5000)),
}


@functools.cache
def trained(style):
    backend = tokenizers.Tokenizer(models.BPE())
    options = {"vocab_size": 500, "special_tokens": ["<|endoftext|>"], "show_progress": False}
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    if style == "gpt2":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif style == "llama3":
        steps = pre_tokenizers.Split(tokenizers.Regex(LLAMA_3), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [steps, pre_tokenizers.ByteLevel(False, False, False)]
        )
    elif style == "llama2":  # these two put a space before a text, and do not split it into words
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif style == "mistral":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Strip()])
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.train_from_iterator([*PROSE[:8000].split("\n"), *ODDITIES], trainer)
    return Tokenizer(backend)


def in_pieces(tokenizer, text, chunk=700):
    document = Document("a text", (text[i : i + chunk] for i in range(0, len(text), chunk)))
    return list(tokenising.encode_documents(tokenizer, [document]))


@pytest.fixture
def _short_pieces(monkeypatch):
    monkeypatch.setattr(tokenising, "_PIECE", 1000)
    monkeypatch.setattr(tokenising, "_BATCH", 5000)


@pytest.mark.usefixtures("_short_pieces")
@pytest.mark.parametrize("style", ["gpt2", "llama3", "llama2", "mistral", "stripping"])
@pytest.mark.parametrize("name", TEXTS)
def test_pieces_give_the_ids_of_the_whole(style, name):
    tokenizer, text = trained(style), TEXTS[name]
    pieces = in_pieces(tokenizer, text)
    assert len(pieces) >= len(text) // 2000
    assert np.concatenate(pieces).tolist() == tokenizer.backend.encode(text, add_special_tokens=False).ids


@pytest.mark.usefixtures("_short_pieces")
@pytest.mark.parametrize("style", ["gpt2", "llama2"])
def test_a_run_without_any_break_still_spells_its_text_however_it_is_read(style):
    tokenizer, text = trained(style), "a" + "=" * 9001
    ids, at_once = (np.concatenate(in_pieces(tokenizer, text, chunk)).tolist() for chunk in (333, 10**6))
    assert "".join(map(tokenizer.backend.id_to_token, ids)).removeprefix("▁") == text
    assert ids == at_once


PEAK = """
import re, sys
from jaxattn_train.data.corpus import load_corpus
from jaxattn_train.data.batches import TrainingBatches
from jaxattn_train.data.windows import TextSequences
corpus = load_corpus(sys.argv[2], sys.argv[1], 0.1)
corpus.summary(), corpus.scan()
TrainingBatches(TextSequences(corpus.train, length=8, seed=0), batch_size=2000).at(1)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def peak_kib(tokenizer, data):
    """In a process of its own: a second load in one process peaks 3 MiB higher, whatever its size."""
    environment = os.environ | {
        "XDG_CACHE_HOME": str(data.parent),
        "TOKENIZERS_PARALLELISM": "false",
        "MALLOC_MMAP_THRESHOLD_": str(2**17),  # left to move, it makes glibc keep freed memory by chance
    }
    command = [sys.executable, "-c", PEAK, tokenizer, data]
    return int(subprocess.check_output(command, env=environment).split()[-1])


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs Linux's /proc")
@pytest.mark.parametrize("kind", ["lines", "tokens", *map(exhaustive, ["characters", "subwords", "files"])])
def test_a_larger_text_takes_no_more_memory(tmp_path, kind):
    """Holding the larger text, its tokens or its files' paths would take over 8 MiB."""
    line, paths = TEXTS["one line"], []
    trained("llama2").backend.save(str(tmp_path / "tokenizer.json"))
    for times in (1, 10):
        paths.append(path := tmp_path / f"{times}.{ {'lines': 'jsonl', 'tokens': 'bin'}.get(kind, 'txt') }")
        if kind == "files":
            for number in range(3 * times):
                (folder := path.joinpath(*["a long name " * 20] * 12, str(number))).mkdir(parents=True)
                for index in range(100):
                    (folder / f"{index}.txt").write_text(line[:4000], "utf-8")
        elif kind == "tokens":
            np.ones(times * 2**21, np.uint16).tofile(path)
        elif kind == "subwords":  # memory levels off only after several batches of a million characters
            path.write_text(line * (300 if times == 1 else 900), "utf-8")
        else:
            row = json.dumps({"text": line}) + "\n" if kind == "lines" else line
            path.write_text(row * 60 * times, "utf-8")
    tokenizer = {"characters": "characters", "subwords": tmp_path}.get(kind, "bytes")
    small, large = (peak_kib(tokenizer, path) for path in paths)
    assert large - small < 4 * 1024
