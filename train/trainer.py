"""The course of a run: lock its folder, prepare the job, resume or start, train, and print a sample."""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax

from jaxattn.checkpoints.store import runs
from jaxattn.errors import InputError
from jaxattn.model.tensor_parallel import TensorParallelGPT
from jaxattn.model.weights import named_weights
from jaxattn.utils.compilation_cache import keep_compiled_programs
from jaxattn.utils.files import destination_path
from jaxattn.utils.terminal import quoted, say

from .config import TrainConfig, flat_settings
from .data.showing import show_data
from .distributed.processes import failing_together, is_leader, joined, on_leader, require_same
from .job import Job, prepare
from .loop import Loop
from .optimizer import Weights
from .out_of_memory import SAMPLE_ADVICE, STATE_ADVICE, explaining_memory, step_advice
from .runs import run_folder
from .runs.best import BEST_FOLDER, Validation
from .runs.checkpoints import check_path, last_checkpoint, restore_state, step_to_resume
from .runs.lock import Claim, hold
from .runs.metrics import has_rows, validations
from .sample import sample_text
from .step import TrainState

_MANY_EPOCHS = 10
# What may differ between the processes of a run. Their data and their model are compared by content.
_OWN = ("processes", "out", "data", "tokenizer", "chat_template", "init_from")


def train(config: TrainConfig) -> None:
    assert config.out is not None
    folder = destination_path(config.out, "--out folder")
    with explaining_memory(STATE_ADVICE), joined(config.processes), contextlib.ExitStack() as stack:

        def take_folder() -> Claim:
            return Claim(folder, on_leader(lambda: stack.enter_context(hold(folder))))

        # Hosts with caches of their own would not all compile, and those that do would wait for the rest.
        if jax.process_count() == 1:
            keep_compiled_programs()
        require_same({key: x for key, x in flat_settings(config).items() if key.split(".")[0] not in _OWN})
        if config.show_data:
            job = prepare(config)
            say(f"{job}\n\n{show_data(job.sampling, job.corpus.tokenizer)}")
            return
        if config.save:
            check_path(folder)
        # A folder in use is refused before the data is read, and bad input leaves no new folder behind.
        claim = take_folder() if on_leader(lambda: os.path.isdir(folder)) else None
        job = prepare(config)
        _train_in(claim or take_folder(), job)


def _train_in(claim: Claim, job: Job) -> None:
    config, tokenizer, folder = job.config, job.corpus.tokenizer, claim.folder
    with failing_together():
        adapter = job.base.record if job.base else None
    description = run_folder.describe(config, job.learner.model.config, job.corpus, adapter, job.today)
    contents = {"tokenizer": run_folder.name_tokenizer(tokenizer), **description.train["data"]}
    contents |= {"the base's fingerprint": adapter.fingerprint} if adapter else {}
    require_same(contents | description.config.to_dict())
    finished = on_leader(lambda: run_folder.is_finished(folder, description, tokenizer))
    say(f"{job}\n")
    if config.epochs and config.steps <= config.optimizer.warmup_steps:
        say(
            f"Warning: these epochs take {config.steps} steps, which end within the warm-up. For more steps, "
            "lower --batch-size or --sequence-length."
        )
    elif job.corpus.has_chats and not config.epochs and job.epochs > _MANY_EPOCHS:
        say(f"Warning: {config.steps} steps make {job.epochs:,.0f} epochs of these chats. See --epochs.")
    with failing_together():
        if is_leader():
            claim.check()
        elif config.save:
            claim.check_shared()
    step = on_leader(lambda: step_to_resume(folder))

    def record(finished: bool) -> None:
        on_leader(lambda: run_folder.record(claim, description, job.corpus, job.source, finished=finished))

    if finished and not step:
        say("This run is finished, and has no checkpoints. Choose another --out to train again.")
        return
    try:
        if step == config.steps:
            length = "--epochs" if config.epochs else "--steps"
            say(f"This run finished at step {step}. Raise {length} to go on, or choose another --out.")
            weights = _state_at(step, job, folder).whole if job.prompt else {}
        else:
            weights = _train_from(step, job, claim, record)
        if job.prompt:
            say(f"\nSample:\n{_sample(job, weights)}")
    except InputError as error:
        if not claim.holds():
            raise
        raise InputError(f"{error} {last_checkpoint(folder)}") from error


def _train_from(step: int, job: Job, claim: Claim, record: Callable[[bool], None]) -> Weights:
    """Return the weights alone, so that the optimizer's state makes room for the sample."""
    if step:
        say(f"Resuming from step {step}.")
    elif is_leader() and has_rows(claim.folder):
        say("The earlier start left no checkpoint, so the run begins again.")
    advice = step_advice(job.config, job.batches.length)
    say("Compiling the step...")
    started = time.perf_counter()
    with explaining_memory(advice):
        loop = Loop(job, claim, step)
    say(f"Compiled in {time.perf_counter() - started:.1f} s.")
    loop.resume_best()
    state = _state_at(step, job, claim.folder)  # only now, so that autotuning had room on the device
    record(False)
    with explaining_memory(advice):
        loop.run(state)
    if loop.step == job.config.steps:
        record(True)
        _summarise(loop, claim.folder)
    if loop.stop_signal is not None:
        resumable = loop.step < job.config.steps and runs.saved_steps(claim.folder)
        resume = " Run the same command to resume." if resumable else ""
        say(
            f"Stopped by {loop.stop_signal.name} at step {loop.step}. {last_checkpoint(claim.folder)}{resume}"
        )
        sys.exit(128 + loop.stop_signal)
    return loop.state.whole


def _state_at(step: int, job: Job, folder: Path) -> TrainState:
    with explaining_memory(STATE_ADVICE):
        state = job.place(restore_state(folder, step, job.learner)) if step else job.first_state()
        return state._replace(frozen=job.frozen_weights)


def _sample(job: Job, weights: Weights) -> str:
    model, placement, tokenizer = job.learner.model, job.learner.placement, job.corpus.tokenizer

    @explaining_memory(SAMPLE_ADVICE)  # in the leader, which passes only an InputError on to the others
    def write(whole: Weights) -> str:
        assert tokenizer is not None
        return sample_text(job.config, model, whole, tokenizer, job.prompt, job.batches.length)

    with explaining_memory(SAMPLE_ADVICE):
        if placement is None:
            whole = weights
        elif placement.splits and jax.process_count() == 1:  # the model may be larger than a device
            model = TensorParallelGPT.of(model, placement.mesh.devices[0, 0])
            whole = jax.device_put(weights, {name: x.sharding for name, x in named_weights(model).items()})
        else:
            whole = {
                name: x.addressable_data(0) if x.is_fully_replicated else placement.whole_copy(x)
                for name, x in sorted(placement.as_stored(weights, use_up=True).items())
            }
    return on_leader(lambda: write(whole))


def _summarise(loop: Loop, folder: Path) -> None:
    speed = loop.throughput
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    memory = f", peak memory {peak / 2**30:.1f} GiB" if peak else ""
    say(f"Finished: {1000 * speed.seconds_per_step:.1f} ms a step, {speed}{memory}.")
    if is_leader() and (logged := validations(folder)):
        say(_describe_best(logged, loop.best.kept, folder))


def _describe_best(logged: list[tuple[float, int]], kept: Validation | None, folder: Path) -> str:
    lowest = Validation(*min(logged))
    best = kept or lowest
    text = f"Best validation loss: {best.loss:.4f}, at step {best.step}."
    if kept is not None:
        text += f" Its weights are in {quoted(folder / BEST_FOLDER)}."
    if lowest.loss < best.loss and lowest.step != best.step:
        text += f" An earlier start logged {lowest.loss:.4f} at step {lowest.step}."
    return text
