"""Save and restore the training state. A step gets its name only once it is whole.

Each process writes and reads its own shards. The leader alone lists, renames and removes.
"""

import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import jax
from orbax.checkpoint import v1 as ocp

from jaxattn.checkpoints.store import runs
from jaxattn.checkpoints.store.models import orbax_alias, orbax_errors, orbax_misreads, saving_context
from jaxattn.errors import InputError
from jaxattn.utils.files import sync
from jaxattn.utils.terminal import quoted, say

from ..distributed.processes import failing_together, gather, is_leader, on_leader
from ..optimizer import from_stored_parts, stored_parts
from ..step import Learner, TrainState

_UNFINISHED = "unfinished"
RESUME_ADVICE = "Mend that, and run the command again to resume."
_SLOWEST_BYTES_A_SECOND = 5 * 10**6


def check_path(folder: Path) -> None:
    """With several processes, refuse a folder whose real path differs between them or that Orbax misreads."""
    paths = gather(os.path.realpath(folder))
    if len(paths) == 1:
        return
    for rank, path in enumerate(paths):
        if orbax_misreads(path):
            raise InputError(
                f"Several processes cannot save into {quoted(path)}, since Orbax misreads that path. "
                "Choose an --out whose whole path is UTF-8, has none of [ * ? \\ gs: and .__lock in it, "
                "and is not under /gs, /s3, /az or /hf."
            )
        if path != paths[0]:
            raise InputError(
                f"Rank {rank} would save into {quoted(path)}, and rank 0 into {quoted(paths[0])}. Give --out "
                "a folder that all processes share under the same path, or pass --no-save."
            )


def save_state(folder: Path, step: int, state: TrainState, *, keep: int) -> None:
    """Write `step`, and only once it is on the disk remove all but the newest `keep`."""
    root = runs.checkpoints_folder(folder)
    draft = root / f"{step}.{_UNFINISHED}"
    problem = f"Step {step} cannot be saved in {quoted(folder)}"

    def finish() -> None:
        with orbax_errors(problem, RESUME_ADVICE):
            runs.seal_step(draft)
            for path in (*draft.rglob("*"), draft):  # Orbax syncs its tensors, but not its metadata
                sync(path)
            draft.rename(root / str(step))
            sync(root)
        if old := runs.saved_steps(folder)[:-keep]:
            _remove_old(root, old)

    parts = _checkpointables(state)
    try:
        with failing_together(), orbax_errors(problem, RESUME_ADVICE):
            root.mkdir(exist_ok=True)
            with context_to_save(parts), orbax_alias(root) as alias:
                ocp.save_checkpointables(alias / draft.name, parts)
        on_leader(finish)
    except InputError:
        if is_leader():
            _remove_unfinished(root)  # writes still under way may add more, which the next start removes
        raise


def context_to_save(arrays: Any) -> ocp.Context:
    """Extend Orbax's timeout by the arrays' size. Only a timeout ends the wait for a failed process."""
    context, size = saving_context(), sum(array.nbytes for array in jax.tree.leaves(arrays))
    context.asynchronous.timeout_secs += size // _SLOWEST_BYTES_A_SECOND
    return context


def step_to_resume(folder: Path) -> int:
    """The newest sound step, or 0. Newer, damaged ones are set aside, not deleted."""
    root = runs.checkpoints_folder(folder)
    step, damaged = runs.newest_sound_step(folder) if runs.saved_steps(folder) else (0, {})
    _remove_unfinished(root)
    for later, damage in damaged.items():
        aside = root / f"{later}.damaged-{uuid.uuid4().hex[:6]}"
        with orbax_errors(f"The damaged checkpoint of step {later} cannot be renamed"):
            (root / str(later)).rename(aside)
        say(f"The checkpoint of step {later} is damaged: {damage}. It is now {aside.name}.")
    return step


def restore_state(folder: Path, step: int, learner: Learner) -> TrainState:
    """Each array arrives ready for `Job.place`, whatever devices saved it."""
    path = runs.checkpoints_folder(folder) / str(step)
    shapes, placement = learner.trained, learner.placement
    wanted = _checkpointables(TrainState(shapes, jax.eval_shape(learner.optimizer.init, shapes)))
    if not (path / "loss_scale").exists():
        wanted.pop("loss_scale", None)
    # Without a sharding Orbax looks for the devices that wrote the file.
    here = jax.numpy.zeros(()).sharding
    shardings = (
        jax.tree.map(lambda _: here, wanted) if placement is None else placement.stored_shardings(wanted)
    )
    wanted = jax.tree.map(
        lambda x, its: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=its), wanted, shardings
    )
    problem = f"The files of {quoted(path)} are as they were written, but cannot be restored"
    with failing_together(), orbax_errors(problem), orbax_alias(path) as alias:
        parts = ocp.load_checkpointables(alias, wanted)
    return TrainState(parts[runs.WEIGHTS], from_stored_parts(learner.optimizer, parts))


def last_checkpoint(folder: Path) -> str:
    """A sentence for a run that stops early."""
    steps = runs.saved_steps(folder)
    return f"The checkpoint of step {steps[-1]} is kept." if steps else "No checkpoint was written."


def _checkpointables(state: TrainState) -> dict[str, Any]:
    return {runs.WEIGHTS: state.weights, **stored_parts(state.opt_state)}


def _remove_old(root: Path, steps: list[int]) -> None:
    for step in steps:
        with orbax_errors(f"The old checkpoint {quoted(root / str(step))} cannot be removed", RESUME_ADVICE):
            (root / str(step)).rename(root / f"{step}.{_UNFINISHED}")  # half a step must not look like a step
    _remove_unfinished(root)


def _remove_unfinished(root: Path) -> None:
    for path in root.glob(f"*.{_UNFINISHED}*"):
        shutil.rmtree(path, ignore_errors=True)
