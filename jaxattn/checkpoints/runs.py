"""The layout of a training run. The trainer writes it, and `jaxattn.load` reads it.

    run.json                format_version, model (a GPTConfig) and train (the trainer's own)
    tokenizer.json          absent when the run learnt from ready-made token files
    checkpoints/<step>/     Orbax checkpointables: `weights`, beside whatever the trainer adds

`weights` is `jaxattn.model.weights.named_weights(model)`, in float32. The trainer saves with
`orbax.checkpoint.v1.training.Checkpointer(checkpoints_folder(run))` and its default step names.
"""

import dataclasses
from pathlib import Path
from typing import Any

from jaxattn.checkpoints.files import PathLike, check_format_version, quoted, read_json, write_json
from jaxattn.errors import CheckpointError, InputError
from jaxattn.model.config import GPTConfig
from jaxattn.tokenizer import TOKENIZER_FILE, Tokenizer

FORMAT_VERSION = 1
RUN_FILE = "run.json"
WEIGHTS = "weights"
"""The name of the checkpointable that holds the model."""


@dataclasses.dataclass(frozen=True)
class Run:
    """What run.json holds. `train` is any JSON object; the library never looks inside it."""

    config: GPTConfig
    train: dict[str, Any]


def is_run(folder: PathLike) -> bool:
    return (Path(folder) / RUN_FILE).is_file()


def write_run(folder: PathLike, run: Run, tokenizer: Tokenizer | None = None) -> None:
    """Create the run's folder, or update its description. run.json appears last, and whole."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    if tokenizer is not None:
        write_json(Path(folder) / TOKENIZER_FILE, tokenizer.to_dict())
    values = {"format_version": FORMAT_VERSION, "model": run.config.to_dict(), "train": run.train}
    write_json(Path(folder) / RUN_FILE, values)


def read_run(folder: PathLike) -> Run:
    """Read run.json. A format newer than this release's is refused."""
    path = Path(folder) / RUN_FILE
    values = read_json(path)
    check_format_version(path, values, FORMAT_VERSION)
    return Run(stored_config(path, values), values.get("train", {}))


def read_tokenizer(folder: PathLike) -> Tokenizer | None:
    """Return the tokenizer of a run or of a converted model, if it has one."""
    return Tokenizer.load(folder) if (Path(folder) / TOKENIZER_FILE).is_file() else None


def checkpoints_folder(folder: PathLike) -> Path:
    """The root of the steps, absolute as Orbax wants it."""
    return Path(folder).resolve() / "checkpoints"


def saved_steps(folder: PathLike) -> list[int]:
    """The steps that were saved, oldest first. Orbax gives an unfinished one a longer name."""
    names = (path.name for path in checkpoints_folder(folder).glob("*/"))
    return sorted(int(name) for name in names if name.isascii() and name.isdigit())


def stored_config(path: Path, values: dict[str, Any]) -> GPTConfig:
    """Return the `model` section of one of our own JSON files."""
    if not isinstance(values.get("model"), dict):
        raise CheckpointError(f"{quoted(path)} is damaged: it has no 'model' section.")
    try:
        return GPTConfig.from_dict(values["model"])
    except InputError as error:
        raise CheckpointError(f"{quoted(path)}: {error}") from error
