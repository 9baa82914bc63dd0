"""The layout of a training run. The trainer writes it, and `jaxattn.load` reads it.

    run.json                format_version, model (a GPTConfig), train (the trainer's own), for LoRA adapter
                            (an `adapters.Record`), and checksums, which older runs lack
    tokenizer.json          absent when the run learnt from ready-made token files
    best/                   the weights of the best validation, as a model's folder
    checkpoints/<step>/     Orbax checkpointables: `weights`, beside whatever the trainer adds
      step.json             format_version, and the size and checksum of each of the step's files

`weights` is `jaxattn.model.weights.named_weights(model)`, in float32; with an adapter, its factors alone.
A step has a version of its own, because a release that resumes an older run writes its steps beside the old
ones. The run itself keeps its version, which decides how the trainer reads and draws its data.
"""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxattn.checkpoints.store import checksums
from jaxattn.errors import CheckpointError, InputError
from jaxattn.text.tokenizer import TOKENIZER_FILE, Tokenizer
from jaxattn.utils.files import PathLike, check_format_version, read_json, write_json
from jaxattn.utils.terminal import quoted

if TYPE_CHECKING:
    from jaxattn.model.config import GPTConfig

FORMAT_VERSION = 2
RUN_FILE = "run.json"
STEP_FILE = "step.json"
WEIGHTS = "weights"
"""The name of the checkpointable that holds the model."""


@dataclasses.dataclass(frozen=True)
class Run:
    """What run.json holds. `train` is any JSON object; the library never looks inside it."""

    config: "GPTConfig"
    train: dict[str, Any]
    format_version: int = FORMAT_VERSION
    adapter: dict[str, Any] | None = None


def is_run(folder: PathLike) -> bool:
    return (Path(folder) / RUN_FILE).is_file()


def write_run(folder: PathLike, run: Run, tokenizer: Tokenizer | None = None) -> None:
    """Create the run's folder, or update its description. run.json appears last, and whole."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    if tokenizer is not None:
        write_json(Path(folder) / TOKENIZER_FILE, tokenizer.to_dict())
    values = {"format_version": run.format_version, "model": run.config.to_dict(), "train": run.train}
    values |= {"adapter": run.adapter} if run.adapter else {}
    sums = checksums.entries(checksummed(values), checksums.list_files(Path(folder), TOKENIZER_FILE))
    write_json(Path(folder) / RUN_FILE, values | sums)


def checksummed(values: dict[str, Any]) -> dict[str, Any]:
    """The part of a run.json that decides the model."""
    return values["model"] | ({"adapter": values["adapter"]} if "adapter" in values else {})


def read_run(folder: PathLike) -> Run:
    """Read run.json. A format newer than this release's is refused."""
    path = Path(folder) / RUN_FILE
    values = read_json(path)
    check_format_version(path, values, FORMAT_VERSION)
    config = stored_config(path, values)
    if not isinstance(values.get("train"), dict):
        raise CheckpointError(f"{quoted(path)} is damaged: it has no 'train' section.")
    return Run(config, values["train"], values["format_version"], values.get("adapter"))


def read_tokenizer(folder: PathLike) -> Tokenizer | None:
    """Return a run's tokenizer, if it has one, as it was stored: the files beside it add nothing."""
    path = Path(folder) / TOKENIZER_FILE
    return Tokenizer.from_files({TOKENIZER_FILE: path}) if path.is_file() else None


def checkpoints_folder(folder: PathLike) -> Path:
    """The root of the steps, absolute as Orbax wants it."""
    return Path(folder).resolve() / "checkpoints"


def saved_steps(folder: PathLike) -> list[int]:
    """The steps that were saved, oldest first. One that is unfinished or set aside has a longer name."""
    names = (path.name for path in checkpoints_folder(folder).glob("*/"))
    return sorted(int(name) for name in names if name.isdecimal() and name == str(int(name)))


def step_at(path: Path) -> tuple[Path, int] | None:
    """Return the run and the step whose folder is `path`. That or the run's `checkpoints` may be a link."""
    real = Path(os.path.realpath(path))
    for run in (real.parent.parent, *Path(os.path.abspath(path)).parents[:2]):
        if is_run(run):
            for step in saved_steps(run):
                if (checkpoints_folder(run) / str(step)).resolve() == real:
                    return run, step
    return None


def seal_step(path: Path) -> None:
    """Record the checksums of the files that Orbax has written into a step's folder."""
    write_json(path / STEP_FILE, {"format_version": FORMAT_VERSION, "files": checksums.list_files(path)})


def damage_of_step(folder: PathLike, step: int, part: str | None = None) -> str | None:
    """Read a step's files, or those of one checkpointable, and say what is wrong with them, if anything."""
    path = checkpoints_folder(folder) / str(step)
    try:
        values = read_json(path / STEP_FILE)
    except InputError as error:
        if isinstance(error.__cause__, PermissionError):
            raise
        values = {}
    if type(version := values.get("format_version")) is int and version >= 1:
        check_format_version(path / STEP_FILE, values, FORMAT_VERSION)
        if isinstance(files := values.get("files"), dict) and files:
            wanted = (name for name in files if part is None or name.partition("/")[0] in (part, name))
            return checksums.find_damage(path, {name: files[name] for name in wanted})
    return f"the file {quoted(STEP_FILE)} is missing or cannot be read"


def newest_sound_step(folder: PathLike, part: str | None = None) -> tuple[int, dict[int, str]]:
    """Return the newest step without damage, and the damage of each later one."""
    damaged: dict[int, str] = {}
    for step in reversed(saved_steps(folder)):
        if (damage := damage_of_step(folder, step, part)) is None:
            return step, damaged
        damaged[step] = damage
    if not damaged:
        raise CheckpointError(f"The run {quoted(folder)} has no checkpoint yet. Train it for longer.")
    lines = "".join(f"\n  step {step}: {damage}" for step, damage in damaged.items())
    raise CheckpointError(
        f"Every checkpoint of {quoted(folder)} is damaged:{lines}\n"
        "Put back a copy of one, or train again in another folder."
    )


def stored_config(path: Path, values: dict[str, Any]) -> "GPTConfig":
    """Return the `model` section of one of our own JSON files."""
    from jaxattn.model.config import GPTConfig  # imports JAX, which `jaxattn plot` does without

    if not isinstance(values.get("model"), dict):
        raise CheckpointError(f"{quoted(path)} is damaged: it has no 'model' section.")
    try:
        return GPTConfig.from_dict(values["model"])
    except InputError as error:
        raise CheckpointError(
            f"{quoted(path)}: {error} Mend the file, or if a newer jaxattn wrote it, upgrade."
        ) from error
