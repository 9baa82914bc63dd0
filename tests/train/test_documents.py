"""Documents start and end in training as texts do in generation."""

import itertools
import json
import re

import numpy as np
import pytest
import tokenizers

from jaxattn.checkpoints.store import runs
from jaxattn_train.data.batches import IGNORED
from tests.train.jobs import (
    BOS,
    TEXT_END,
    TURN_END,
    A,
    B,
    C,
    job_of,
    letters,
    tokens_of,
    write_model,
    write_rows,
)
from tests.train.tiny import command


@pytest.fixture(scope="module")
def instruct(tmp_path_factory):
    """Like SmolLM2-Instruct, it has <|endoftext|> and ends with another token."""
    return write_model(tmp_path_factory.mktemp("instruct") / "model", letters(BOS), eos_ids=[TURN_END])


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", ["abc", "ba"] * 20)


def tokenizer_flags(folder, backend):
    backend.save(str(path := folder / "letters.json"))
    return "--tokenizer", path


@pytest.mark.slow
def test_a_tuned_model_ends_its_documents_its_sample_and_its_answers_alike(run, instruct, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", ["abc"] * 40)
    flags = ("--init-from", instruct, "--data", rows, "--save-every", 0, "--eval-tokens", 0)
    assert tokens_of(job_of(run, *flags).corpus.train)[:6] == [BOS, A, B, C, TURN_END, BOS]
    out = run.train(*flags, "--prompt", "a", "--sample-tokens", 6, "--temperature", 0).out
    assert out.endswith("Sample:\na b c\n")
    config = runs.read_run(run.folder).config
    assert (config.bos_id, config.eos_ids) == (BOS, (TURN_END,))
    assert command("generate", run.folder, "--prompt", "a", "--temperature", 0).out == "a b c\n"


def test_the_eos_of_the_tokenizer_files_serves_a_model_that_names_none(run, rows, tmp_path):
    source = write_model(tmp_path / "model")
    (source / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    job = job_of(run, "--init-from", source, "--data", rows)
    assert (tokens_of(job.corpus.train)[3], job.learner.model.config.eos_ids) == (TURN_END, (TURN_END,))


@pytest.mark.parametrize("packed", [(), ("--pack-documents",)])
@pytest.mark.parametrize(
    ("flags", "end"),
    [((), TEXT_END), (("--end-of-document", BOS), BOS), (("--model.eos-ids", [2]), TURN_END)],
)
def test_the_id_that_ends_documents_is_an_eos_also_from_their_token_file(run, rows, packed, flags, end):
    job = job_of(run, "--data", rows, *tokenizer_flags(rows.parent, letters()), *packed, *flags)
    assert (tokens_of(job.corpus.train)[3], job.learner.model.config.eos_ids) == (end, (end,))
    again = job_of(run, "--data", re.search(r"^tokens +(.*)$", str(job), re.MULTILINE)[1], *packed)
    assert again.learner.model.config.eos_ids == (end,)


def test_a_model_of_bytes_stops_where_its_documents_end(run, rows):
    job = job_of(run, "--data", rows)
    assert (tokens_of(job.corpus.train)[3], job.learner.model.config.eos_ids) == (0, (0,))
    (text := rows.with_name("one.txt")).write_text("ab" * 200)
    assert job_of(run, "--data", text).learner.model.config.eos_ids == ()  # a single text has no ends


@pytest.mark.parametrize("end", [TEXT_END, TURN_END])
def test_foreign_tokens_end_where_they_hold_an_end(run, instruct, tmp_path, end):
    np.array([A, B, end] * 20, "<u2").tofile(path := tmp_path / "train.bin")
    job = job_of(run, "--init-from", instruct, "--data", path, "--pack-documents")
    assert set(job.learner.model.config.eos_ids) == {TURN_END, end}
    batch = job.training_batch(1)
    assert set(batch.targets[batch.tokens == end]) == {IGNORED}


def test_documents_and_the_samples_prompt_start_as_prompts_do(run, tmp_path):
    flags = (*tokenizer_flags(tmp_path, letters(BOS)), "--validation-fraction", 0, "--sample-tokens", 1)
    rows = write_rows(tmp_path / "a.jsonl", ["ab", "<s>c<|endoftext|>", "a" * 140_000])
    job = job_of(run, "--data", rows, *flags)
    wanted = [BOS, A, B, TEXT_END, BOS, C, TEXT_END, BOS, *[A] * 140_000, TEXT_END]
    assert (tokens_of(job.corpus.train), job.prompt) == (wanted, [BOS, A, B])
    run.text.write_text("abc" * 3)
    job = job_of(run, "--data", run.text, *flags, "--prompt", "c")
    assert (tokens_of(job.corpus.train), job.prompt) == ([BOS, *[A, B, C] * 3], [BOS, C])


@pytest.mark.parametrize("start", [None, BOS, TEXT_END])
def test_packed_targets_are_those_of_the_documents_apart(run, rows, start):
    flags = tokenizer_flags(rows.parent, letters(start))
    job = job_of(run, "--data", rows, *flags, "--pack-documents", "--validation-fraction", 0.5)
    opening = [] if start is None else [start]
    documents = [*opening, A, B, C, TEXT_END], [*opening, B, A, TEXT_END]
    wanted = {pair for ids in documents for pair in itertools.pairwise(ids)}
    for batch in (job.training_batch(1), job.validation[0].batches[0]):
        counted = batch.targets != IGNORED
        assert set(zip(batch.tokens[counted], batch.targets[counted], strict=True)) == wanted
        within = batch.documents[:, :-1] == batch.documents[:, 1:]
        assert within[counted[:, :-1]].all()
    assert job.validation[0].batches[0].positions[0, : len(documents[0]) + 1].tolist() == [
        *range(len(documents[0])),
        0,
    ]


def test_a_validation_without_any_target_is_none(run, rows):
    flags = ("--pack-documents", "--end-of-document", ord("a"), "--validation-fraction", 0.01)
    run.text.write_text("b" * 198 + "ab")
    assert job_of(run, "--data", run.text, *flags).validation == []


def test_spelled_special_tokens_are_counted_and_placed_or_read_as_text(run, tmp_path, capsys):
    flags = (*tokenizer_flags(tmp_path, letters()), "--validation-fraction", 0)
    (folder := tmp_path / "texts").mkdir()
    write_rows(folder / "a.jsonl", ["abc", "a<s>b"])
    (folder / "b.txt").write_text("\n" * (2**16 - 1) + "<s>\nc<s><s>")  # the first straddles two reads
    first = job_of(run, "--data", folder, *flags)
    assert tokens_of(first.corpus.train)[4:8] == [A, BOS, B, TEXT_END]
    places = r"'<s>' in '{0}/a.jsonl' at line 2, '<s>' in '{0}/b.txt' at line 65536, .* 65537 and more"
    assert re.search(f"Found 4 .*{places.format(folder)}.*--split-special-tokens", capsys.readouterr().out)

    moved = folder.rename(tmp_path / "moved")
    assert job_of(run, "--data", moved, *flags).corpus.cached_at == first.corpus.cached_at
    assert re.search(f"Found 4 .*{places.format(moved)}", capsys.readouterr().out)

    as_text = tokens_of(job_of(run, "--data", moved, *flags, "--split-special-tokens").corpus.train)
    assert as_text[4:10] == [A, *map(letters().token_to_id, "<s>"), B, TEXT_END]
    assert BOS not in as_text
    assert "Found" not in capsys.readouterr().out


def test_a_unigram_tokenizer_splits_special_tokens_too(run, tmp_path):
    pieces = [("<unk>", 0), ("</s>", 0), *((character, -1) for character in "</s>")]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=0))
    backend.add_special_tokens(["<unk>", "</s>"])
    rows = write_rows(tmp_path / "a.jsonl", ["</s>"] * 9)
    job = job_of(run, "--data", rows, *tokenizer_flags(tmp_path, backend), "--split-special-tokens")
    assert tokens_of(job.corpus.train)[:5] == [2, 3, 4, 5, 1]
