"""Weights & Biases, offline."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.train.tiny import metrics_of, run_process
from tests.tuning.common import refusal, words

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


def test_without_the_extra_the_run_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in refusal("--wandb")


@pytest.mark.slow
def test_it_gets_every_row_under_one_id_and_none_of_the_text(tmp_path):
    folders = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")}
    for steps in (2, 3):
        flags = f"--lora.rank 2 --wandb --tensorboard --steps {steps} --sample-tokens 2 --prompt secret"
        run_process("train", *words(flags), **OFFLINE, **folders)
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{Path('run/wandb/run-id').read_text()}.wandb"] * 2
    log = b"".join(file.read_bytes() for file in files)
    # A value is a protobuf string, behind its key, a tag and its length.
    assert list(map(json.loads, re.findall(rb"\x12\x04loss\x82\x01.([\d.]+)", log, re.DOTALL))) == [
        row["loss"] for row in metrics_of(Path("run"))
    ]
    assert (b"lora.rank" in log, b"secret" in log, b"Hello" in log) == (True, False, False)
    assert any(Path("run/tensorboard").iterdir())
