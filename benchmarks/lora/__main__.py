"""Times `jaxattn train --lora.rank 16` beside transformers, and writes the table of docs/fine-tuning.md."""

import concurrent.futures
import contextlib
import dataclasses
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro

from benchmarks import report
from benchmarks.lora import inputs
from benchmarks.train.runs import Measure, Result, Runs
from benchmarks.train.sides import SideError
from jaxattn.model import GPTConfig

PAGE = Path(__file__).parents[2] / "docs" / "fine-tuning.md"
RANK, BATCH, STEPS = 16, 2, 14


@dataclasses.dataclass(frozen=True)
class Options:
    """Times LoRA on the Llama-8B shape. It needs an 80 GB card, and 16 GB in the temporary folder."""

    length: int = 4096
    shape: str = "{}"
    """Keys of the model's config to change, as JSON."""
    profile: bool = False
    """Also list our step's kernels among the results."""
    results: Path = Path("runs/lora-benchmark")
    write: bool = False
    """Put the table into the docs."""
    patience: float = 600
    """Seconds to wait for a side to compile, or to run."""
    peer_python: str = sys.executable
    """An interpreter that has transformers, peft and liger-kernel."""


def main(options: Options) -> None:
    options.results.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        inputs.write_model(
            model := scratch / "model", GPTConfig(**inputs.LLAMA_8B | json.loads(options.shape))
        )
        fixed = f"--lora.rank {RANK} --batch-size {BATCH} --sequence-length {options.length} --steps {STEPS}"
        fixed += " --accumulation-steps 1 --data-parallel 1 --dtype bfloat16"
        fixed += " --no-save --eval-tokens 0 --sample-tokens 0"
        cases = {
            case: ["--init-from", str(model), "--data", str(file), *fixed.split()]
            for case, file in inputs.write_data(scratch, options.length).items()
        }
        runs = Runs(scratch, options.results, options.patience, options.profile, options.peer_python)
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor())
        stack.callback(runs.stop)
        sides = {
            case: pool.submit(runs.command, case, x, BATCH * options.length) for case, x in cases.items()
        }
        batches = {case: inputs.peer_batches(arguments, STEPS) for case, arguments in cases.items()}
        sides["peer"] = pool.submit(_peer, runs, model, batches)
        concurrent.futures.wait(sides.values())
        results = {}
        for name, side in sides.items():
            results[name] = side.result()()
            (options.results / f"{name}.json").write_text(json.dumps(results[name], indent=1))
    print(text := table(results, batches))
    if options.write:
        if (options.length, options.shape) != (Options.length, Options.shape):
            sys.exit("The docs take only the default case, so they are left unchanged.")
        report.replace_section(PAGE, text)


def _peer(runs: Runs, model: Path, batches: dict[str, np.ndarray]) -> Measure:
    files = {case: str(runs.scratch / f"{case}.npy") for case in batches}
    for case, file in files.items():
        np.save(file, batches[case])
    return runs.module("peer", "benchmarks.lora.peer", {"model": str(model), "rank": RANK, "batches": files})


def table(results: dict[str, Result], batches: dict[str, Any]) -> str:
    rows = []
    for case, arrays in batches.items():
        sides, tokens = (results[case], results["peer"]["cases"][case]), arrays[0, 0].size
        rows.append(
            [
                case,
                f"{(arrays[:, 1] >= 0).mean():.0%}",
                " / ".join(f"{tokens / x['step_seconds']:,.0f}" for x in sides),
                " / ".join(f"{x['peak_bytes'] / 2**30:.1f}" for x in sides),
                f"{sides[1]['step_seconds'] / sides[0]['step_seconds']:.2f}",
            ]
        )
    heading = f"{results['text']['device']}; {results['text']['version']}, {results['peer']['version']}.\n"
    header = ["Data", "Tokens that count", "Tokens/s", "Peak GiB", "Over the peer"]
    return heading + report.table("jaxattn / transformers with peft and Liger:", header, rows)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # the card is the sides'
    try:
        main(tyro.cli(Options))
    except SideError as error:
        sys.exit(str(error))
