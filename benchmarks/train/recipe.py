"""The card's time that `modern-124m` takes to reach the final validation loss of `gpt2-124m`.

    python -m benchmarks.train.recipe --data 'sources/**/*.py' --tokenizer tokenizer.json

Other flags go to both runs of `jaxattn train`. The time is that of the median step, without compiling and
validating. Each run has a whole schedule of its own length, and warms up for at most a tenth of it.
"""

import argparse
import dataclasses
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from jaxattn.checkpoints.store.runs import read_run
from jaxattn_train.presets import read_config
from jaxattn_train.runs.metrics import METRICS_FILE, read_rows, validations

BASELINE, RECIPE = "gpt2-124m", "modern-124m"
_VALIDATIONS = 15


@dataclasses.dataclass(frozen=True)
class Curve:
    step_seconds: float
    losses: dict[int, float]
    """Of each validation, by its step."""


def train(preset: str, steps: int, eval_every: int, folder: Path, flags: list[str]) -> Curve:
    warmup = min(read_config(preset).optimizer.warmup_steps, steps // 10)
    own = f"--steps {steps} --eval-every {eval_every} --optimizer.warmup-steps {warmup}"
    fixed = "--data-parallel 1 --no-save --sample-tokens 0"
    words = ["train", preset, *own.split(), *fixed.split(), "--out", str(folder), *flags]
    print(f"\njaxattn {shlex.join(words)}", flush=True)
    if status := subprocess.run([sys.executable, "-m", "jaxattn", *words], check=False).returncode:
        sys.exit(status)
    run = read_run(folder)
    settings = run.train["settings"]
    tokens = settings["batch_size"] * (settings["sequence_length"] or run.config.context_length)
    rates = [row["tokens_per_second"] for _, _, row in read_rows(folder / METRICS_FILE)]
    if not (losses := {step: loss for loss, step in validations(folder)}):
        sys.exit(f"{preset} has no validation loss to compare.")
    return Curve(tokens / statistics.median(rates), losses)


def report(baseline: Curve, recipe: Curve) -> str:
    last = max(baseline.losses)
    target, budget = baseline.losses[last], last * baseline.step_seconds
    reached = min((step for step, loss in recipe.losses.items() if loss <= target), default=None)
    lines = ["| Preset | ms a step | Step | Seconds | Validation loss |", "| --- " * 5 + "|"]
    rows = [(BASELINE, baseline, last), *((RECIPE, recipe, step) for step in sorted(recipe.losses))]
    for name, curve, step in rows:
        times = f"{1000 * curve.step_seconds:.1f} | {step} | {step * curve.step_seconds:.1f}"
        lines.append(f"| {name} | {times} | {curve.losses[step]:.4f} |")
    share = (reached or max(recipe.losses)) * recipe.step_seconds / budget
    verb = "reaches" if reached else "does not reach"
    return "\n".join([*lines, "", f"{RECIPE} {verb} {target:.4f} in {share:.2f} of {BASELINE}'s time."])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--steps", type=int, default=1500, help="of the baseline; 1500 are 49M tokens")
    parser.add_argument("--recipe-steps", type=int, help="by default half as many")
    parser.add_argument("--recipe-flags", default="", help="for that run alone, in one pair of quotes")
    arguments, flags = parser.parse_known_args()
    steps = arguments.recipe_steps or max(arguments.steps // 2, 1)
    with tempfile.TemporaryDirectory() as scratch:
        baseline = train(BASELINE, arguments.steps, 0, Path(scratch, BASELINE), flags)
        flags += shlex.split(arguments.recipe_flags)
        recipe = train(RECIPE, steps, max(steps // _VALIDATIONS, 1), Path(scratch, RECIPE), flags)
    print(f"\n{report(baseline, recipe)}")


if __name__ == "__main__":
    main()
