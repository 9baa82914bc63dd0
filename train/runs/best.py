"""RUN/best: the weights with the lowest validation loss, as a model folder that opens without its run.

All processes write their shards while training goes on. The leader then seals the folder and swaps it in.
"""

import concurrent.futures
import contextlib
import dataclasses
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from orbax.checkpoint import v1 as ocp

from jaxattn.checkpoints.source import Source
from jaxattn.checkpoints.store import MODEL_FILE, models, runs
from jaxattn.checkpoints.tokenizer_files import merge_generation_ids
from jaxattn.errors import InputError
from jaxattn.utils import folders
from jaxattn.utils.files import read_json
from jaxattn.utils.terminal import quoted, say

from ..distributed.processes import failing_together, is_leader, on_leader
from ..finetuning import pretrained_weights
from ..job import Job
from ..optimizer import Weights
from .checkpoints import RESUME_ADVICE, context_to_save
from .lock import Claim
from .metrics import has_rows, validations

BEST_FOLDER = "best"
_RECORD_KEY = "validation"  # in its jaxattn.json


class Validation(NamedTuple):
    loss: float
    step: int


class BestModel:
    """Every process must make the same calls in one order, but for `close`."""

    def __init__(self, job: Job, claim: Claim) -> None:
        self._job, self._claim, self._path = job, claim, claim.folder / BEST_FOLDER
        # Losses that were measured with other settings cannot be compared.
        self._settings = {
            "eval_tokens": job.config.eval_tokens,
            "part_size": job.config.micro_batch_size,
            "pack_documents": job.config.pack_documents,
            "sequence_length": job.batches.length,
            "dtype": job.learner.model.dtype.name,
        }
        self._writing: concurrent.futures.Future[None] | None = None
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self.kept: Validation | None = None

    def resume(self, validate: Callable[[Weights], float]) -> None:
        """Take over the best model of earlier starts, even one that is ahead of the last checkpoint.

        A run that has none starts from its best checkpoint. The device must have room for one set of weights.
        """
        folder, record = self._claim.folder, on_leader(self._earlier_record)
        if record is not None and record["settings"] == self._settings:
            self.kept = Validation(record["loss"], record["step"])
            return
        step = on_leader(self._best_checkpoint) if record is None else record["step"]
        if step is not None:
            with failing_together():
                source = models.open_run(folder, step) if record is None else models.open_model(self._path)
                weights = pretrained_weights(source, self._job.place_weight)
            self.offer(Validation(validate(weights), step), weights)
            self.wait()

    def offer(self, validation: Validation, weights: Weights) -> None:
        """Start to write `weights` if they are the best so far. They may be donated once this returns."""
        if not validation.loss < (float("inf") if self.kept is None else self.kept.loss):
            return
        self.wait()
        stored = self._job.as_stored(weights, use_up=False)
        with contextlib.ExitStack() as stack:
            draft = Path(on_leader(lambda: self._begin(stack)))
            with failing_together(), self._explained(), context_to_save(weights):
                target = stack.enter_context(models.orbax_alias(draft)) / models.WEIGHTS_FOLDER
                saving = ocp.save_checkpointables_async(target, {models.CHECKPOINTABLE: stored})
            for name in (name for name in stored if stored[name] is not weights[name]):
                stored[name].delete()  # the next step needs its memory
            self._writing = self._thread.submit(self._finish, stack.pop_all(), saving, draft, validation)
        self.kept = validation

    def wait(self) -> None:
        """Return once the last offer is on the disk, or raise its failure."""
        if (writing := self._writing) is not None:
            self._writing = None
            with failing_together():
                writing.result()

    def close(self) -> None:
        """Finish the write, even if the run has failed."""
        self._thread.shutdown()

    def _begin(self, stack: contextlib.ExitStack) -> str:
        self._claim.check()
        return str(stack.enter_context(models.new_model_folder(os.path.abspath(self._path), force=True)))

    def _finish(self, stack: contextlib.ExitStack, saving: Any, draft: Path, validation: Validation) -> None:
        with stack:
            with self._explained():
                saving.result()
            if is_leader():
                self._claim.check()
                config = self._job.learner.model.config
                Source(config, {}, (self._claim.folder,)).copy_tokenizer_files(draft)
                merge_generation_ids(draft, config)
                record: dict[str, Any] = {_RECORD_KEY: validation._asdict() | {"settings": self._settings}}
                record |= {"adapter": base.record.to_dict(self._path)} if (base := self._job.base) else {}
                models.write_description(draft, config, "float32", (), fits_fp16=False, extra=record)

    def _explained(self) -> contextlib.AbstractContextManager[None]:
        return models.orbax_errors(f"The best weights cannot be saved in {quoted(self._path)}", RESUME_ADVICE)

    def _earlier_record(self) -> dict[str, Any] | None:
        """The validation record of RUN/best. Anything else of that name is renamed, not deleted."""
        folders.clean_up(Path(os.path.realpath(self._path)), models.OUTPUT)
        if not os.path.lexists(self._path):
            return None
        problem = f"{quoted(self._path)} is not this run's best model."
        if models.OUTPUT.marks(self._path) and (has_rows(self._claim.folder) or self._saved_steps()):
            try:
                found, ours = models.open_model(self._path).config, self._job.learner.model.config
                record = read_json(self._path / MODEL_FILE).get(_RECORD_KEY)
                if record and dataclasses.replace(found, eos_ids=ours.eos_ids) == ours:
                    return record
            except InputError as error:
                if isinstance(
                    error.__cause__, OSError
                ):  # an I/O error does not mean that the model is damaged
                    raise
                problem = f"{quoted(self._path)} is damaged."
        aside = self._path.with_name(f"{BEST_FOLDER}.old-{uuid.uuid4().hex[:6]}")
        with models.orbax_errors(f"{problem} It cannot be renamed"):
            self._path.rename(aside)
        say(f"{problem} It is now {aside.name}.")
        return None

    def _best_checkpoint(self) -> int | None:
        folder, saved = self._claim.folder, self._saved_steps()
        steps = (step for _, step in sorted(validations(folder)) if step in saved)
        return next((step for step in steps if not runs.damage_of_step(folder, step, runs.WEIGHTS)), None)

    def _saved_steps(self) -> list[int]:
        return runs.saved_steps(self._claim.folder)
