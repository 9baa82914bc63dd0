"""One `jaxattn train`, from the config to the sample."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxattn.checkpoints import runs
from jaxattn.cli.terminal import say
from jaxattn.errors import InputError
from jaxattn.model.weights import named_weights

from . import run_folder
from .checkpoints import last_checkpoint, restore_state
from .config import TrainConfig
from .divergence import DivergedError
from .job import Job, prepare
from .loop import Loop
from .metrics import logged_steps
from .sample import sample_text
from .step import TrainState


def train(config: TrainConfig) -> None:
    assert config.out is not None
    folder = Path(os.path.expanduser(config.out))
    job = prepare(config)
    tokenizer = job.corpus.tokenizer
    description = run_folder.describe(config, job.learner.model.config, job.corpus)

    with run_folder.claim(folder), _explaining_memory(job):
        finished = run_folder.is_finished(folder, description, tokenizer)
        say(f"{job}\n")
        if finished and not runs.saved_steps(folder):
            say("This run is finished, and has no checkpoints. Choose another --out to train again.")
            return
        step, state = _starting_point(job, folder)
        if step == config.steps:
            say(f"This run finished at step {step}. Raise --steps to go on, or choose another --out.")
        else:
            run_folder.record(folder, description, tokenizer)
            state = _train_from(job, folder, step, state)
            run_folder.record(folder, description, tokenizer, finished=True)

        if tokenizer is not None and job.prompt:
            model, length = job.learner.model, job.batches.length
            say(f"\nSample:\n{sample_text(config, model, state.weights, tokenizer, job.prompt, length)}")


def _starting_point(job: Job, folder: Path) -> tuple[int, TrainState]:
    if runs.saved_steps(folder):
        return restore_state(folder, named_weights(job.learner.model), job.learner.optimizer)
    weights = job.first_weights()
    return 0, TrainState(weights, job.learner.optimizer.init(weights))


def _train_from(job: Job, folder: Path, step: int, state: TrainState) -> TrainState:
    if step:
        say(f"Resuming from step {step}.")
    elif logged_steps(folder):
        say("The earlier start left no checkpoint, so the run begins again.")
    say("Compiling the step...")
    started = time.perf_counter()
    loop = Loop(job, folder, step, state)
    say(f"Compiled in {time.perf_counter() - started:.1f} s.")
    try:
        loop.run()
    except DivergedError as error:
        raise DivergedError(f"{error} {last_checkpoint(folder)}") from error

    if loop.stop_signal is not None and loop.step < job.config.steps:
        resume = " Run the same command to resume." if runs.saved_steps(folder) else ""
        say(f"Stopped by {loop.stop_signal.name} at step {loop.step}. {last_checkpoint(folder)}{resume}")
        sys.exit(128 + loop.stop_signal)
    speed = loop.throughput
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    memory = f", peak memory {peak / 2**30:.1f} GiB" if peak else ""
    milliseconds = 1000 * speed.seconds_per_step
    say(f"Finished: {milliseconds:.1f} ms a step, {speed.tokens_per_second:,.0f} tokens/s{memory}.")
    return loop.state


@contextlib.contextmanager
def _explaining_memory(job: Job) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either, by the path of the call
        if not str(error).startswith("RESOURCE_EXHAUSTED"):
            raise
        config = job.config
        raise InputError(
            f"The device is out of memory. {str(error).splitlines()[0]}\n"
            f"Raise --accumulation-steps (now {config.accumulation_steps}), which keeps the batch, or lower "
            f"--batch-size ({config.batch_size}) or --sequence-length ({job.batches.length}). Weights, "
            "gradients and optimizer state take 16 bytes a parameter whatever the batch."
        ) from error
