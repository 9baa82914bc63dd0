"""Save and restore the training state. A step gets its name only once it is whole.

Each process writes and reads its own shards. The leader alone lists, renames and removes.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import optax
from orbax.checkpoint import v1 as ocp

from jaxattn.checkpoints import runs
from jaxattn.checkpoints.files import orbax_alias, quoted, read_json, write_json
from jaxattn.cli.terminal import say
from jaxattn.errors import CheckpointError, InputError

from .optimizer import Weights, from_stored_parts, stored_parts
from .placement import Placement
from .processes import failing_together, is_leader, on_leader
from .step import TrainState

_SIZES_FILE = "file_sizes.json"
_UNFINISHED = "unfinished"


def check_path(folder: Path) -> None:
    """One process gives Orbax a link in place of a path that it misreads. Several cannot share a link."""
    if jax.process_count() == 1:
        return
    real = Path(os.path.realpath(folder))
    with failing_together(), orbax_alias(real) as alias:
        if alias != real:
            raise InputError(
                f"Several processes cannot save into {quoted(real)}, since Orbax misreads that path. "
                "Choose an --out whose whole path is UTF-8, and has none of [ * ? \\ gs: and .__lock in it."
            )


def save_state(folder: Path, step: int, state: TrainState, *, keep: int) -> None:
    """Write `step`, and only then remove all but the newest `keep`."""
    root = runs.checkpoints_folder(folder)
    draft = root / f"{step}.{_UNFINISHED}"

    def finish() -> None:
        with _explaining_save(folder, step):
            files = (path for path in draft.rglob("*") if path.is_file())
            write_json(
                draft / _SIZES_FILE, {f.relative_to(draft).as_posix(): f.stat().st_size for f in files}
            )
            draft.rename(root / str(step))
        for old in runs.saved_steps(folder)[:-keep]:
            (root / str(old)).rename(root / f"{old}.{_UNFINISHED}")  # half a step must not look like a step
        _remove_unfinished(root)

    on_leader(lambda: _remove_unfinished(root))
    with failing_together(), _explaining_save(folder, step):
        root.mkdir(exist_ok=True)
        with orbax_alias(root) as alias:
            ocp.save_checkpointables(alias / draft.name, _checkpointables(state))
    on_leader(finish)


def restore_state(
    folder: Path, shapes: Weights, optimizer: optax.GradientTransformation, placement: Placement | None
) -> tuple[int, TrainState]:
    """Return the newest step that can be read. Newer, damaged ones are set aside, not deleted."""
    root = runs.checkpoints_folder(folder)
    failures: dict[int, str] = {}

    def set_aside() -> None:
        for damaged, reason in failures.items():
            aside = (root / str(damaged)).rename(root / f"{damaged}.damaged-{uuid.uuid4().hex[:6]}")
            say(f"The checkpoint of step {damaged} cannot be read, and is now {aside.name}: {reason}")

    for step in reversed(on_leader(lambda: runs.saved_steps(folder))):
        try:
            with failing_together(), _unreadable():
                _check_sizes(root / str(step))
            with failing_together(), _unreadable():
                parts = _load(root / str(step), shapes, optimizer, placement)
        except InputError as error:
            failures[step] = str(error)
            continue
        on_leader(set_aside)
        return step, TrainState(parts[runs.WEIGHTS], from_stored_parts(optimizer, parts))
    reasons = "".join(f"\n  step {step}: {reason}" for step, reason in failures.items())
    raise CheckpointError(
        f"No checkpoint in {quoted(folder)} can be read. Put back a copy, or choose another --out.{reasons}"
    )


def last_checkpoint(folder: Path) -> str:
    """A sentence for a run that stops early."""
    steps = runs.saved_steps(folder)
    return f"The checkpoint of step {steps[-1]} is kept." if steps else "No checkpoint was written."


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a device is full. JAX raises either type, by the path of the call."""
    kinds = (jax.errors.JaxRuntimeError, ValueError)
    return isinstance(error, kinds) and str(error).startswith("RESOURCE_EXHAUSTED")


def _checkpointables(state: TrainState) -> dict[str, Any]:
    return {runs.WEIGHTS: state.weights, **stored_parts(state.opt_state)}


@contextlib.contextmanager
def _explaining_save(folder: Path, step: int) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        if is_leader():
            _remove_unfinished(runs.checkpoints_folder(folder))
        raise CheckpointError(
            f"Step {step} cannot be saved in {quoted(folder)}: {_reason(error)}\n"
            f"{last_checkpoint(folder)} Free some space there, and run the command again."
        ) from error


@contextlib.contextmanager
def _unreadable() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax passes on whatever its readers raise
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, jax.errors.JaxRuntimeError | MemoryError) or is_out_of_memory(cause):
                raise cause from None  # the machine's fault, not the file's
            cause = cause.__cause__
        raise CheckpointError(_reason(error)) from error


def _check_sizes(path: Path) -> None:
    """Orbax would find a cut-off file too, but with a logged traceback for each weight."""
    for name, size in read_json(path / _SIZES_FILE).items():
        if not (path / name).is_file() or (path / name).stat().st_size != size:
            raise CheckpointError(f"its file {name} is missing or has changed in size.")


def _load(
    path: Path, shapes: Weights, optimizer: optax.GradientTransformation, placement: Placement | None
) -> dict[str, Any]:
    wanted = _checkpointables(TrainState(shapes, jax.eval_shape(optimizer.init, shapes)))
    if not (path / "loss_scale").exists():
        wanted.pop("loss_scale", None)
    # Without a sharding Orbax looks for the devices that wrote the file.
    here = jax.numpy.zeros(()).sharding
    shardings = jax.tree.map(lambda _: here, wanted) if placement is None else placement.shardings(wanted)
    wanted = jax.tree.map(
        lambda x, its: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=its), wanted, shardings
    )
    with orbax_alias(path) as alias:
        return ocp.load_checkpointables(alias, wanted)


def _remove_unfinished(root: Path) -> None:
    for path in root.glob(f"*.{_UNFINISHED}*"):
        shutil.rmtree(path, ignore_errors=True)


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
