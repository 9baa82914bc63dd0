"""The attention benchmark without a GPU: its cases, checks, processes, tables and command."""

import dataclasses
import functools
import os
import shutil
import time
from types import SimpleNamespace

import jax
import pytest

from benchmarks import __main__ as command
from benchmarks import attention, harness, headline, jax_contenders, report, torch_contenders
from benchmarks.cases import ATTENTION, BUILT_IN, Case
from benchmarks.harness import Contender, Result
from benchmarks.timing import Timing

CASES = {case.name: case for case in ATTENTION}
SMALL = (
    Case("grouped, own value dim", 2, 300, 4, 2, 24, value_dim=16),
    Case("window", 1, 96, 2, 1, 16, window=20),
    Case("documents", 2, 96, 2, 1, 16, documents=(30, 66)),
    Case("bias", 2, 96, 2, 2, 16, causal=False, bias=True),
    Case("alibi", 1, 96, 2, 2, 16, alibi=True),
    dataclasses.replace(CASES["near-2d"], batch=1, length=192, heads=2, kv_heads=2, dim=16),
)
SECONDS = {"jaxattn": 1e-3, "cuDNN from PyTorch": 1.5e-3, "FlashAttention 4": 1.2e-3}  # 2e-3 for the rest


@pytest.mark.parametrize(
    ("name", "pairs", "dims"),
    [
        ("video-32k", 32760**2, 256),
        ("mla-4k", 4096 * 4097 // 2, 320),
        ("window-8k", 8192 * 1024 - 1023 * 1024 // 2, 256),
        ("packed-8k", sum(n * (n + 1) // 2 for n in CASES["packed-8k"].documents), 256),
        ("prefix-4k", 4096 * 4097 // 2 + 999 * 1000 // 2, 256),
        ("near-2d", (64 * 17 - 8 * 9) ** 2, 128),
    ],
)
def test_operations_count_visible_pairs(name, pairs, dims):
    case = CASES[name]
    assert case.operations(False) == 2 * pairs * dims * case.batch * case.heads
    assert case.operations(True) == 3.5 * case.operations(False)


def test_the_docs_list_the_cases():
    rows = headline.cells("benchmarks.md", "Mask")
    assert [tuple(row.values())[:2] for row in rows] == [
        (
            x.name,
            f"{x.batch}, {x.length}, {x.heads}/{x.kv_heads}, {x.dim}"
            + f" with values of {x.value_dim}" * bool(x.value_dim),
        )
        for x in ATTENTION
    ]


@pytest.mark.slow
@pytest.mark.parametrize("case", SMALL, ids=lambda case: case.name)
def test_jaxattn_agrees_with_the_reference(case):
    with jax.numpy_dtype_promotion("standard"):
        entries = list(jax_contenders.contender("jaxattn", [case]))
    assert [x for x in entries if isinstance(x, Result)] == []
    assert max(x.error for x in entries) < report.ATTENTION_TOLERANCE


def test_a_contender_that_ignores_the_window_is_wrong():
    wrong = jax_contenders.ours(dataclasses.replace(SMALL[1], window=None))[1]
    [entry] = jax_contenders.attention(SMALL[1], {"peer": lambda: wrong}, passes=(False,))
    assert entry.error > report.ATTENTION_TOLERANCE


def test_each_entrant_runs_each_of_its_cases_once_in_about_twenty_processes():
    jobs = attention.jobs(attention.entrants(CASES, attention.PEERS)).values()
    assert 16 <= len(jobs) <= 20
    assert sorted((job.args[0], case.name) for job in jobs for case in job.args[1]) == sorted(
        (x.name, case.name) for x in attention.ENTRANTS for case in x.cases
    )


@pytest.mark.exhaustive
def test_a_job_that_crashes_or_hangs_loses_only_its_own_results():
    good = Contender("case", "good", False, 0.0, functools.partial(Timing, 1.0, {}))
    fatal = Contender("case", "fatal", False, 0.0, functools.partial(os._exit, 1))
    jobs = {
        "hangs": functools.partial(time.sleep, 600),
        "crashes": functools.partial(os._exit, 1),
        "crashes when timed": functools.partial(list, [good, fatal]),
        "works": functools.partial(list, [good]),
    }
    kept = []
    results, lost = harness.run(jobs, 30, kept.append)
    assert [x.name for x in results] == ["good", "good"]
    assert (kept, lost) == (results, ["hangs", "crashes", "crashes when timed"])


@pytest.fixture
def docs(tmp_path, monkeypatch):
    """A copy of the docs, and a card on which every call takes its SECONDS; those of None are lost."""

    def run(jobs, patience, keep):
        lost = [label for label, job in jobs.items() if SECONDS.get(job.args[0], 1) is None]
        for name, cases in (job.args for label, job in jobs.items() if label not in lost):
            timing, label = Timing(SECONDS.get(name, 2e-3), {}), name + " hopper" * (name == "jaxattn")
            keep(*(Result(case.name, label, x, 1e-3, timing) for case in cases for x in report.PASSES))
        return [], lost

    monkeypatch.setattr(harness, "run", run)
    monkeypatch.setattr(command, "current_hardware", lambda: SimpleNamespace(name="Card", capability=(9, 0)))
    monkeypatch.setattr(command, "DOCS", shutil.copytree(command.DOCS, tmp_path / "docs"))
    monkeypatch.setattr(headline, "ROOT", tmp_path)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return command.DOCS


def pages(docs):
    return [(docs / name).read_text(encoding="utf-8") for name in ("benchmarks.md", "variants.md")]


def test_a_run_of_attention_rewrites_its_tables_alone_and_the_headline_follows(docs):
    before = pages(docs)[0]
    command.main(only=("attention",))
    after = pages(docs)[0]
    assert after.partition("<!-- end -->")[2] == before.partition("<!-- end -->")[2]
    assert "On the 14 dense cases, the last column's geometric mean is 1.20 / 1.20" in after
    assert headline.column("benchmarks.md", headline.LEAD) == {
        case.name: [1.5 if case.bias else 1.2] * 2 for case in BUILT_IN
    }
    assert headline.column("variants.md", "Ratio")["near-2d"] == [2, 2]
    assert "FlashAttention 4, FlexAttention and PyTorch | 1.20 to 1.50" in headline.table()


def test_a_saved_run_rewrites_the_same_tables(docs, tmp_path):
    before = pages(docs)
    command.main(only=("attention",), details=tmp_path / "times.json")
    after = pages(docs)
    for name, text in zip(("benchmarks.md", "variants.md"), before, strict=True):
        (docs / name).write_text(text, encoding="utf-8")
    command.main(load=tmp_path / "times.json")
    assert pages(docs) == after != before


def test_a_lost_peer_shows_as_failed_and_the_headline_does_not_name_it(docs, monkeypatch):
    monkeypatch.setitem(SECONDS, "FlashAttention 4", None)
    with pytest.raises(SystemExit, match="FlashAttention 4 on gpt2-1k"):
        command.main(only=("attention",))
    rows = headline.cells("benchmarks.md", headline.LEAD)
    assert [row["FlashAttention 4"] for row in rows] == ["failed / failed"] * 16 + ["- / -"]
    assert "FlashAttention" not in headline.table()


def test_without_jaxattn_the_details_are_saved_and_the_docs_left_alone(docs, monkeypatch, tmp_path):
    monkeypatch.setitem(SECONDS, "jaxattn", None)
    before = pages(docs)
    with pytest.raises(SystemExit, match="jaxattn on"):
        command.main(only=("attention",), details=tmp_path / "times.json")
    assert pages(docs) == before
    assert "FlashAttention 4" in (tmp_path / "times.json").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("only", "peers"), [("dense", attention.PEERS), ("attention", ("flash4",)), ("attention", ("none",))]
)
def test_a_partial_run_leaves_the_docs_alone(docs, only, peers):
    before = pages(docs)
    command.main(only=(only,), peers=peers)
    assert pages(docs) == before


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(SystemExit, match="No peer is called 'flash5'"):
        command.main(peers=("flash5",))
    with pytest.raises(SystemExit, match="Cannot read"):
        command.main(load=tmp_path / "absent.json")


@pytest.mark.parametrize("case", SMALL, ids=lambda case: case.name)
def test_the_reference_in_pytorch_agrees_with_dense_attention(case, monkeypatch):
    """On the CPU, with dense attention in the peer's place."""
    torch = pytest.importorskip("torch")

    def dense(q, k, v, bias=0.0):
        index, score_mod = torch.arange(case.length), case.score_mod(torch.from_numpy)
        if score_mod:
            bias = score_mod(0.0, 0, torch.arange(case.heads)[:, None, None], index[:, None], index)
        bias = torch.where(torch.tensor(case.visible()), bias, -torch.inf).float()
        inputs = (x.float() for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*inputs, bias, enable_gqa=True).to(q.dtype)

    monkeypatch.setattr(torch_contenders, "DEVICE", "cpu")
    monkeypatch.setattr(torch_contenders, "REFERENCE_ROWS", 64)
    monkeypatch.setattr(torch_contenders, "_fused", lambda *_: dense)
    entries = list(torch_contenders.contender(torch_contenders.FLASH, [case]))
    assert [x for x in entries if isinstance(x, Result)] == []
    assert max(x.error for x in entries) < report.ATTENTION_TOLERANCE
