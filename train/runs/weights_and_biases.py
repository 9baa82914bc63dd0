"""The metrics and the settings, sent to Weights & Biases. No data, sample or code goes along."""

import os
import uuid
from pathlib import Path
from typing import Any

from jaxattn.errors import InputError

from ..config import TrainConfig, flat_settings
from .metrics import Mirror, Row

_ID_FILE = "wandb/run-id"
_PRIVATE = ("prompt", "processes")  # the user's text, and an address


class WandbLog(Mirror):
    place = "Weights & Biases"

    def __init__(self, folder: Path, step: int, config: TrainConfig) -> None:
        """A resume joins the run that it continues."""
        import wandb  # an extra

        quiet = wandb.Settings(
            console="off", save_code=False, disable_git=True, x_disable_meta=True, x_save_requirements=False
        )
        try:
            path = folder / _ID_FILE
            if not (step and path.is_file()):
                path.parent.mkdir(exist_ok=True)
                path.write_text(os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12], encoding="utf-8")
            self._run: Any = wandb.init(
                dir=folder,
                id=path.read_text(encoding="utf-8").strip(),
                resume="allow",
                project=os.environ.get("WANDB_PROJECT") or "jaxattn",
                name=os.environ.get("WANDB_NAME") or folder.resolve().name,
                config={
                    key: x for key, x in flat_settings(config).items() if key.split(".")[0] not in _PRIVATE
                },
                settings=quiet,
            )
        except (OSError, wandb.Error) as error:
            raise InputError(
                f"Weights & Biases cannot start: {str(error).rstrip('.')}. Run `wandb login`, or set "
                "WANDB_MODE=offline."
            ) from error
        # Its own count of steps cannot go back, as a run does that resumes from a checkpoint.
        self._run.define_metric("*", step_metric="step")

    def write(self, row: Row) -> None:
        self._run.log(row)

    def close(self) -> None:
        self._run.finish()
