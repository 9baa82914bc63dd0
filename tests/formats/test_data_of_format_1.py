"""A run of format 1 keeps its tokens, its batches and its fingerprint. The values are release 0.1.0's."""

import json
from pathlib import Path

import numpy as np
import pytest

from jaxattn.checkpoints.store import runs
from jaxattn.text.tokenizer import Tokenizer
from jaxattn_train.runs import lock, run_folder
from tests.train.jobs import BOS, TURN_END, job_of, letters, write_model, write_rows
from tests.train.tiny import TinyRun

RECORDED = Path(__file__).with_name("data_of_format_1.json")
FLAGS = {
    "a CSV as plain text": "--data a.csv",
    "the last of two": "--data a.csv --data rows.jsonl",
    "packed tokens": "--data train.bin --tokenizer model --pack-documents",
    "a tuned model": "--init-from model --data rows.jsonl --model.context-length 64",
}


def write_inputs():
    Path("a.csv").write_text("id,text\n" + "".join(f"{n},row {n * n}\n" for n in range(20)))
    write_rows(Path("rows.jsonl"), ["a" * (n % 4) + "cb" * (n % 3) for n in range(30)])
    (np.arange(5_000_000) ** 2 % 1009 % 5 + 1).astype("<u2").tofile("train.bin")
    write_model(Path("model"), letters(BOS), vocab_size=12, eos_ids=[TURN_END])
    added = {"added_tokens_decoder": {"10": {"content": "cb", "special": False}}}
    Path("model/tokenizer_config.json").write_text(json.dumps(added))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("inputs"))
        write_inputs()
        yield


@pytest.mark.usefixtures("inputs")
@pytest.mark.parametrize("name", FLAGS)
def test_a_run_goes_on_with_the_batches_that_it_would_have_had(name, tmp_path):
    recorded, run = json.loads(RECORDED.read_text())[name], TinyRun(tmp_path)
    (run.folder / "checkpoints" / "5").mkdir(parents=True)
    (run.folder / "run.json").write_text(json.dumps(recorded["run"]))
    tokenizer = Tokenizer(letters(BOS)) if "model" in FLAGS[name] else Tokenizer.for_bytes()
    (run.folder / "tokenizer.json").write_text(tokenizer.to_json())

    job = job_of(run, *FLAGS[name].split())
    assert [x.tolist() for x in job.training_batch(6) if x is not None] == recorded["batch"]
    description = run_folder.describe(job.config, job.learner.model.config, job.corpus)
    assert not run_folder.is_finished(run.folder, description, job.corpus.tokenizer)
    with lock.hold(run.folder) as marker:
        run_folder.record(lock.Claim(run.folder, marker), description, job.corpus, None, finished=False)
    assert runs.read_run(run.folder).format_version == 1
