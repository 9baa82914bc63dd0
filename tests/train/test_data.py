import gzip
import hashlib
import json
import os
import pickle
import re
import resource

import numpy as np
import pytest
import tokenizers

from jaxattn.errors import InputError
from jaxattn.text.tokenizer import Tokenizer
from jaxattn_train.command import parse_arguments
from jaxattn_train.data import rows as row_limits
from jaxattn_train.data.batches import IGNORED
from jaxattn_train.data.corpus import load_corpus
from jaxattn_train.data.token_files import WRITING_TOKENS
from jaxattn_train.job import prepare
from tests.train.jobs import held_out_batches, text_batches
from tests.train.tiny import as_users_run_it, write_llmc


def load(path, tokenizer=None, fraction=0.0, **options):
    return load_corpus(str(path), tokenizer, fraction, **options)


def lists(shards):
    return [shard[:].tolist() for shard in shards]


def texts(corpus):
    return [corpus.tokenizer.decode(shard[:]) for shard in corpus.train + corpus.validation]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def words():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "<eos>": 2}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return Tokenizer(backend)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_as_editors_save_it(tmp_path, encoding, newline):
    text = "Café 日本\n\nend 🙂\n"
    (path := tmp_path / "my [1] text.txt").write_text(text, encoding=encoding, newline=newline)
    assert lists(load(path).train) == [list(text.encode())]

    rows = f'{{"text": {json.dumps(text)}}}\n\n\ufeff{{"id": 2, "text": "é\u2028b"}}'
    (path := tmp_path / "données 1.JSONL").write_text(rows, encoding=encoding, newline=newline)
    assert texts(load(path)) == [f"{text}\0é\u2028b\0"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_character_or_a_line_end_may_straddle_two_reads(tmp_path, encoding):
    text = "🙂é\na" * 70_000  # with CRLF its bytes are no divisor of a read, so every offset occurs
    (path := tmp_path / "a.txt").write_text(text, encoding=encoding, newline="\r\n")
    assert load(path).train[0][:].tobytes() == text.encode()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n", "is empty"),
        ("a.txt", "one\ncafé au lait".encode("cp1252"), "not valid UTF-8 at line 2"),
        ("a.txt", b"line\r\n" * 50_000 + b"\r\xe9 ", "not valid UTF-8 at line 50002"),
        ("a.txt", "\u0a0a\nb".encode("utf-16")[:-1], "not valid UTF-16 at line 2"),
        ("a.txt", b"one\ntwo\0", "NUL at line 2"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0\0\r", "is binary"),
        ("a.txt", gzip.compress(b"some text", mtime=0), "gzip.*gunzip"),
        ("a.txt", b"%PDF-1.7\n", "pdftotext"),
        ("a.jsonl.zst", b"any", "cannot be unpacked"),
        ("a.parquet", b"PAR1", "cannot be read as Parquet"),
        ("a.docx", b"PK\x03\x04", "word processor"),
        ("a.txt.gz", gzip.compress(b"some text", mtime=0)[:-6], "cannot be unpacked"),
        ("a.tar.gz", gzip.compress(b"some text", mtime=0), "tar -xf"),
        ("a.bin.gz", gzip.compress(b"\1\1", mtime=0), "Unpack it"),
        ("a.xlsx", b"PK\x03\x04", "Save it as CSV"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "at line 2 is not valid JSON: Expecting ','"),
        ("a.json", b'[{"text": "a"},\n', "at line 2 is not valid JSON: Expecting value"),
        ("a.json", b'[\n{"text":\n"a" "b"}]', "at line 3 is not valid JSON"),
        ("a.json", b'[\n"a",\n{"text": 7}]', r"at row 2 \(line 3\) has 7 in its field 'text'"),
        ("a.json", b"[1]", "at row 1 .* must hold a JSON object or a string"),
        ("a.json", b'[{"text": "a", "text": "b"}]', "at row 1 .* two values"),
        ("a.json", b'[{"x": ' + b"[" * 100_000, "more than 100 levels"),
        ("a.csv", b"id;body\n1;a\n", "has no field 'text'; it has 'id', 'body'.*--text-field"),
        ("a.csv", b"body,kind\na,text\nb,image\n", "has no field 'text'; it has 'body', 'kind'"),
        ("a.csv", b"text,text\na,b\n", "2 columns named 'text'"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c, d\n', "at line 4 has 3 cells, and its header has 2"),
        ("a.csv", b"id,text\n1,a\nb\n", "at line 3 has 1 cells"),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,c\n', "at line 3 has a double quote that is not closed"),
        ("a.csv", b"id,text\n", "is empty"),
        ("a.csv", b"body,text\nwords,\n", "no row has text in its field 'text'"),
        ("a.jsonl", b'{"text": ""}\n', "is empty"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "at line 3 is not valid JSON: Unterminated string"),
        ("a.jsonl", b'{"text": "a"}\n{"text":\xc2\xa0"a"}', r"at line 2 .* column 9, near .*\\xa0"),
        ("a.jsonl", b'{"text": "a"}\n"b"', "at line 2 must hold a JSON object"),
        ("a.jsonl", b'{"body": "a"}', "at line 1 has no field 'text'; it has 'body'.*--text-field"),
        ("a.jsonl", b'{"text": ["a"]}', r"at line 1 has \['a'\] in its field 'text'"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', "at line 1 .* two values"),
        ("a.jsonl", rb'{"text": "\ud83d"}', "at line 1 .* half of a character"),
        ("a.jsonl", b'{"text": "a", "x": %s}' % (b"[" * 100 + b"]" * 100), "more than 100 levels"),
        ("a.jsonl", b'{"x": ' + b"[" * 100_000, "more than 100 levels"),
        ("a.bin", b"", "holds no tokens"),
        ("a.bin", np.arange(0, 128_256, 9, dtype="<u4").tobytes(), "32 or 64 bits"),
        ("a.bin", np.arange(65, dtype="<i8").tobytes(), "32 or 64 bits"),
        ("a.txt", "Привет мир".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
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


def test_token_files_are_written_as_the_refusal_advises(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    narrow, wide = re.findall("`(.*?)`", WRITING_TOKENS)
    four_letters = np.r_[4, np.random.default_rng(0).integers(4, size=999)]
    for advice, ids in ((narrow, four_letters), (narrow, np.arange(2**16)), (wide, np.arange(128_256))):
        exec(advice, {"np": np, "ids": ids})
        assert lists(load("train.bin").train) == [ids.tolist()]


def test_what_may_be_read_against_the_users_wish_is_named(tmp_path, capsys):
    write(tmp_path, {"rows.jsonl.txt": '{"text": "a"}\n{"text": "b"}\n'})
    load(tmp_path)
    assert "rows.jsonl.txt' is read as plain text" in capsys.readouterr().out
    (tmp_path / "cache.bin").write_bytes(b"\1\0")
    load(tmp_path)
    assert re.search(r"no text like .*rows.*\nTraining on .*cache\.bin", capsys.readouterr().out)


@pytest.mark.parametrize("preset", [[], ["default"]])
def test_a_glob_that_the_shell_expanded_is_explained(tmp_path, preset):
    write(tmp_path, {"a.txt": "a", "b.txt": "b"})
    with pytest.raises(InputError, match="glob in quotes"):
        parse_arguments([*preset, "--data", *map(str, tmp_path.iterdir())])


def test_paths_that_name_nothing_usable(tmp_path):
    with pytest.raises(InputError, match="No file matches"):
        load(tmp_path / "absent.txt")
    with pytest.raises(InputError, match=r"holds no \.bin, .*\.txt"):
        load(tmp_path)
    (tmp_path / "part.tar.gz").touch()
    with pytest.raises(InputError, match="tar -xf"):
        load(tmp_path)
    os.mkfifo(tmp_path / "part.jsonl")
    with pytest.raises(InputError, match="is a pipe"):
        load(tmp_path)
    (tmp_path / "part.jsonl").unlink()
    (tmp_path / "part.tar.gz").rename(tmp_path / ".hidden")
    (tmp_path / "link.md").symlink_to("gone")
    with pytest.raises(InputError, match=r"link\.md' cannot be read"):
        load(tmp_path / "*.md")
    (tmp_path / "link.md").unlink()
    (tmp_path / "a.txt").write_text("text")
    (tmp_path / "b.bin").write_bytes(b"\1\0")
    with pytest.raises(InputError, match="both tokens"):
        load(tmp_path / "*")


def test_a_folder_of_texts_is_joined_in_order_and_holds_out_val_files(tmp_path):
    write(tmp_path, {"b.txt": "two\n", "a.txt": "one", "c.txt": "", "medieval.TXT": "three", "val.txt": "z"})
    assert texts(load(tmp_path, "characters", fraction=0.5)) == ["one\ntwo\nthree\n", "z"]


def test_folders_and_globs_reach_down_and_pass_over_hidden_files_and_runs(tmp_path, monkeypatch, capsys):
    root = tmp_path / "valid" / "my [données]"
    files = {"b/x.txt": "3", "a/y.jsonl": '{"text": "2"}', "z.txt": "1", "val/x.txt": "4", "a/c/n.md": "5"}
    write(root, files | {".git/a.txt": "no", "._z.txt": "no"})
    write(root / "runs" / "default", {"run.json": "{}", "metrics.jsonl": '{"step": 1}', "merges.txt": "no"})
    write(root / "converted", {"jaxattn.json": "{}", "merges.txt": "no"})
    write(root / "downloaded", {"vocab.json": "{}", "merges.txt": "no"})
    write(root / "venv", {"pyvenv.cfg": "", "lib/LICENSE.txt": "no"})
    (root / "b" / "up").symlink_to("..")
    assert texts(load(root)) == ["1\x002\x003\x00", "4"]
    assert re.search(
        r"n\.md.*\nHeld out.*val/x\.txt'\.\nTraining on .*z\.txt' and 2 more", capsys.readouterr().out
    )
    assert texts(load(root / "b" / "*.txt")) == ["3"]
    monkeypatch.chdir(root)
    assert texts(load(".")) == ["1\x002\x003\x00", "4"]
    assert texts(load("*/x.txt")) == ["3", "4"]
    assert texts(load("**/*.md")) == ["5"]
    assert texts(load("a/**")) == ["2\x005\x00"]
    assert texts(load("v*/?.txt")) == ["4"]


def test_each_of_several_documents_ends_with_the_end_token(tmp_path):
    rows = '{"body": "a b"}\n{"body": ""}\n{"body": "b"}\n'
    write(tmp_path, {"1.json": rows, "2.txt": "a", "3.txt": "b b"})
    assert lists(load(tmp_path / "*", words(), text_field="body").train) == [[0, 1, 2, 1, 2, 0, 2, 1, 1, 2]]
    assert lists(load(tmp_path / "2.txt", words()).train) == [[0]]
    assert lists(load(tmp_path / "*.txt", words(), end_of_document=0).train) == [[0, 0, 1, 1, 0]]
    assert texts(load(tmp_path / "*.txt", end_of_document=0)) == ["a\0b b\0"]
    with pytest.raises(InputError, match="ids end at 2"):
        load(tmp_path / "*.txt", "characters", end_of_document=3)
    with pytest.raises(InputError, match="names no JSON Lines"):
        load(tmp_path / "*.txt", text_field="body")


@pytest.mark.parametrize("tokenizer", [words, lambda: Tokenizer.for_characters("ab\n")])
def test_text_that_the_tokenizer_cannot_spell_is_placed(tmp_path, tokenizer):
    write(tmp_path, {"a.jsonl": '{"text": "a"}\n{"text": "c"}'})
    with pytest.raises(InputError, match=r"a\.jsonl' at line 2: The"):
        load(tmp_path, tokenizer())


def test_a_json_line_over_the_limit_is_refused_before_its_end_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(row_limits, "MAX_ROW_CHARACTERS", 100_000)
    row = json.dumps({"text": "a" * (100_000 - 12)})
    write(tmp_path, {"a.jsonl": f"{row}\n{row}\n"})
    assert len(load(tmp_path).train[0]) == 2 * (100_000 - 11)
    write(tmp_path, {"a.jsonl": f"{row}\n{row * 3}\0"})
    with pytest.raises(InputError, match="over 100,000 characters in line 2"):
        load(tmp_path)


def test_json_lines_make_packed_batches_and_their_token_file_makes_the_same_job(run, tmp_path):
    def job(*flags):
        with as_users_run_it():
            return prepare(parse_arguments([str(run.config), "--pack-documents", *map(str, flags)]))

    write(tmp_path, {"rows.jsonl": '{"body": "a b b"}\n' * 50})
    words().backend.save(str(tmp_path / "tokenizer.json"))
    first = job("--data", tmp_path / "rows.jsonl", "--text-field", "body", "--tokenizer", tmp_path)
    assert first.training_batch(1).positions.max() == 3
    again = job("--data", re.search(r"^tokens +(.*)$", str(first), re.MULTILINE)[1])
    assert (again.corpus.summary(), again.corpus.tokenizer) == (first.corpus.summary(), words())
    np.testing.assert_array_equal(again.training_batch(1), first.training_batch(1))


def test_a_nanogpt_folder_is_read_with_its_characters(tmp_path):
    np.array([2, 0, 1, 1], np.uint16).tofile(tmp_path / "train.bin")
    np.array([1, 2], np.uint16).tofile(tmp_path / "val.bin")
    (tmp_path / "input.txt").write_text("the text that they were made from")
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 3, "itos": dict(enumerate("alt"))}))
    corpus = load(tmp_path, fraction=0.1)
    assert texts(corpus) == ["tall", "lt"]
    os.truncate(tmp_path / "train.bin", 2)
    with pytest.raises(InputError, match="cut short while in use"):
        texts(corpus)


def test_there_may_be_more_shards_than_a_process_may_open_by_default(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = len(os.listdir("/dev/fd")) + 32
    for index in range(limit):
        write_llmc(tmp_path / f"{index}.bin", [index])
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        assert load(tmp_path).scan()[0] == limit - 1
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_fingerprint_follows_the_tokens_and_not_their_file(tmp_path):
    write(tmp_path, {"a.txt": "abcd"})
    write_llmc(tmp_path / "a.bin", list(b"abcd"))
    fingerprint = hashlib.sha256("abcd".encode("utf-32-le")).hexdigest()[:16]
    for name in ("a.txt", "a.txt", "a.bin"):
        summary = load(tmp_path / name, fraction=0.25).summary()
        assert summary == {"training_tokens": 3, "validation_tokens": 1, "fingerprint": fingerprint}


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
    assert (corpus.tokenizer, corpus.scan()[0]) == (None, 128000)


def test_the_default_text_is_english_without_tables_or_rules():
    text = texts(load("pydoc"))[0]
    assert text.count(" the ") > 2000
    assert not any(character * 20 in text for character in " *=-~")


def test_a_batch_depends_on_the_seed_and_the_step_alone():
    def batches(seed):
        return text_batches([np.arange(10_000)], batch_size=4, length=8, seed=seed)

    used = batches(0)
    earlier = [used.at(step).tokens.tolist() for step in range(5)]
    assert used.at(5).tokens.tolist() == batches(0).at(5).tokens.tolist()
    assert used.at(5).tokens.tolist() not in earlier
    assert batches(1).at(3).tokens.tolist() not in earlier


def test_validation_counts_each_target_once_in_batches_of_one_shape():
    shards = [np.arange(11), np.arange(1), np.arange(100, 105)]
    batches = held_out_batches(shards, batch_size=3, length=4, max_tokens=1000)
    assert [batch.tokens.shape for batch in batches] == [(3, 4), (3, 4)]
    tokens, targets = (np.concatenate([batch[i] for batch in batches]) for i in range(2))
    assert targets[targets != IGNORED].tolist() == [*range(1, 11), *range(101, 105)]
    np.testing.assert_array_equal(tokens[targets != IGNORED] + 1, targets[targets != IGNORED])


def test_a_limited_validation_is_spread_over_the_data():
    (batch,) = held_out_batches([np.arange(401)], batch_size=4, length=4, max_tokens=16)
    assert batch.tokens[:, 0].tolist() == [0, 100, 200, 300]
    assert held_out_batches([np.arange(401)], batch_size=4, length=4, max_tokens=0) == []
