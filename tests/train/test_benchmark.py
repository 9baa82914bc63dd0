"""The parts of `python -m benchmarks.train` that need no card."""

import os
import sys

import pytest

from benchmarks.timing import Event
from benchmarks.train import profile, recipe
from benchmarks.train.cases import CASES
from benchmarks.train.sides import READY, Side, SideError
from benchmarks.train.tables import tables

PROGRAM = """
  %loop_add_fusion.3 = (f32[8]{0}, f32[8]{0}) fusion(%a), metadata={op_name="jit(train_step)/optimizer/add"}
  ROOT %input_reduce_fusion = f32[] fusion(%a), metadata={op_name="jit(train_step)/jvp(norm)/reduce_sum"}
"""


def test_kernels_are_sorted_by_name_or_by_the_scope_that_they_were_fused_from():
    kinds = {
        "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNN": "matrix products",
        "loop_add_fusion_3": "optimizer",
        "input_reduce_fusion": "norms",
        "attention_forward_mosaic_gpu_kernel": "attention",
        "MemcpyH2D": "other",
    }
    events = [Event(start, 1e-3, name) for start, name in enumerate(list(kinds) * 2 * profile.STEPS)]
    found = profile.kernels(events, PROGRAM)
    assert {kernel.name: kernel.kind for kernel in found} == kinds
    assert all((kernel.launches, kernel.seconds) == pytest.approx((2, 2e-3)) for kernel in found)
    assert profile.by_kind(found).keys() == profile.floors(CASES[0]).keys()


def test_the_table_gives_ratios_only_with_a_peer_and_says_when_runs_are_mixed():
    def result(seconds, run):
        figures = {"step_seconds": seconds, "peak_bytes": 2**33, "losses": [9.0, 7.5]}
        return figures | {"device": "NVIDIA H100 80GB HBM3", "version": "v", "run": run}

    results = {("gpt2-124m", "ours"): result(0.05, "a"), ("gpt2-xl", "ours"): result(0.2, "a")}
    text = tables(CASES, results | {("gpt2-124m", "peer"): result(0.1, "a")})
    assert "| 50.0 / 100.0 | 655,360 / 327,680 | 52.9 / 26.4 | 8.0 / 8.0 | 7.50 / 7.50 | 2.00 |" in text
    assert "| 8.0 / - | 7.50 / - | - |" in text
    assert "one run" not in text
    assert "one run" in tables(CASES, results | {("gpt2-124m", "peer"): result(0.1, "b")})


@pytest.mark.parametrize(
    ("losses", "verdict"),
    [
        ({10: 3.5, 20: 2.9, 30: 2.5}, "reaches 3.0000 in 0.40"),
        ({10: 3.5, 30: 3.1}, "does not reach 3.0000 in 0.60"),
    ],
)
def test_the_recipe_is_timed_to_its_first_validation_at_the_baselines_last_loss(losses, verdict):
    baseline = recipe.Curve(0.05, {50: 2.0, 100: 3.0})
    assert verdict in recipe.report(baseline, recipe.Curve(0.1, losses))


@pytest.mark.parametrize("script", ["print('broken'); exit(1)", f"print({READY!r}); input(); exit('broken')"])
def test_a_side_that_fails_is_reported_with_its_last_words(tmp_path, script):
    side = Side([sys.executable, "-uc", script], os.environ, tmp_path / "log")
    with pytest.raises(SideError, match=r"status 1:\n(.*\n)?broken"):
        (side.compile(60), side.measure(60))
    side.stop()
