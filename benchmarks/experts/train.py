"""Times `jaxattn train` on four layers of Qwen3-30B-A3B's shape beside transformers. It needs an 80 GB card.

Run `XLA_PYTHON_CLIENT_MEM_FRACTION=0.9 python -m benchmarks.experts.train`.
"""

import concurrent.futures
import contextlib
import dataclasses
import json
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import tyro

from benchmarks import report
from benchmarks.floor import QWEN3_30B
from benchmarks.lora import inputs
from benchmarks.train.runs import Runs
from benchmarks.train.sides import SideError
from jaxattn.model import GPTConfig

STEPS, LEARNING_RATE = 14, 1e-5


@dataclasses.dataclass(frozen=True)
class Options:
    batch: int = 4
    length: int = 4096
    shape: str = "{}"
    """Keys of the model's config to change, as JSON."""
    profile: bool = False
    """Also list our step's kernels among the results."""
    results: Path = Path("runs/experts-benchmark")
    patience: float = 600
    """Seconds to wait for a side to compile, or to run."""
    peer_python: str = sys.executable
    """An interpreter that has transformers."""


def main(options: Options) -> None:
    options.results.mkdir(parents=True, exist_ok=True)
    tokens, config = options.batch * options.length, QWEN3_30B | {"num_layers": 4} | json.loads(options.shape)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        inputs.write_model(model := scratch / "model", GPTConfig.from_dict(config))
        for file in model.glob("tokenizer*"):
            file.unlink()
        # Random tokens spread over all experts, as a trained router spreads text.
        ids = np.random.default_rng(0).integers(config["vocab_size"], size=STEPS * tokens + 1, dtype=np.int32)
        llmc_header = [20240801, 7, len(ids), *[0] * 253]
        np.r_[llmc_header, ids].astype("<u4").tofile(data := scratch / "tokens.bin")
        flags = f"--batch-size {options.batch} --sequence-length {options.length} --steps {STEPS}"
        flags += f" --optimizer.learning-rate {LEARNING_RATE} --optimizer.warmup-steps 0 --dtype bfloat16"
        flags += " --accumulation-steps 1 --data-parallel 1 --no-save --eval-tokens 0 --sample-tokens 0"
        arguments = ["--init-from", str(model), "--data", str(data), *flags.split()]
        runs = Runs(scratch, options.results, options.patience, options.profile, options.peer_python)
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor())
        stack.callback(runs.stop)
        ours = pool.submit(runs.command, "experts", arguments, tokens)
        np.save(batches := scratch / "batches.npy", inputs.peer_batches(arguments, STEPS))
        run = {"model": str(model), "batches": str(batches), "learning_rate": LEARNING_RATE}
        theirs = runs.module("peer", "benchmarks.experts.peer", run)
        concurrent.futures.wait([ours])
        results = {"transformers": theirs(), "jaxattn": ours.result()()}
    rows = [
        [
            f"{name} ({x['version']})",
            f"{tokens / x['step_seconds']:,.0f}",
            f"{x['peak_bytes'] / 2**30:.1f}",
            f"{x['losses'][0]:.4f}",
            f"{x['step_seconds'] / results['jaxattn']['step_seconds']:.2f}",
        ]
        for name, x in results.items()
    ]
    header = ["Side", "Tokens/s", "Peak GiB", "First loss", "jaxattn over it"]
    print(report.table(f"{results['jaxattn']['device']}, {options.batch} x {options.length}:", header, rows))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # the card is the sides'
    try:
        main(tyro.cli(Options))
    except SideError as error:
        sys.exit(str(error))
