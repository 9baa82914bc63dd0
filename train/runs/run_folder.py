"""run.json: describe a run, and check that a resume continues the same one."""

import dataclasses
import datetime
import os
import shutil
from pathlib import Path
from typing import Any

from jaxattn.checkpoints.adapters import Record
from jaxattn.checkpoints.source import Source
from jaxattn.checkpoints.store import runs
from jaxattn.errors import InputError
from jaxattn.model import GPTConfig
from jaxattn.text.tokenizer import TOKENIZER_FILE, TOKENIZER_FILES, Tokenizer
from jaxattn.utils.terminal import quoted, say

from ..config import TrainConfig, flat_settings
from ..data.chat_format import keep_template
from ..data.corpus import Corpus
from ..distributed.processes import on_leader
from .lock import Claim, unwritable
from .metrics import has_rows

# Where the model, tokenizer and data came from does not matter: they are compared by content.
_UNRECORDED = (
    *("data", "text_field", "split_special_tokens", "tokenizer", "chat_template", "model", "lora"),
    *("quantize", "out", "show_data", "prompt", "sample_tokens", "temperature", "processes"),
    *("dry_run", "card", "card_memory", "devices"),
)
# A finished run stays finished when these change.
_HARMLESS = (
    *("eval_every", "eval_tokens", "save_every", "keep_checkpoints", "tensorboard", "wandb", "epochs"),
    *("context_parallel", "context_strategy", "data_parallel", "fsdp", "remat", "deterministic"),
    "tensor_parallel",
)
_MODEL_FILES = ("generation_config.json", "chat_template.jinja")  # these hold under any tokenizer


@dataclasses.dataclass(frozen=True)
class History:
    """What a resume takes over from the run's earlier starts. A new run has the defaults."""

    format_version: int = runs.FORMAT_VERSION
    size_changes: list[list[int]] = dataclasses.field(default_factory=list)
    """(first step, batch size) pairs, if the batch size ever changed."""
    model: dict[str, Any] | None = None
    tokenizer: str | None = None
    """The stored model config and tokenizer of a run of format 1, whose source is now read differently."""
    today: str = dataclasses.field(default_factory=lambda: str(datetime.date.today()))
    """The day on which the run began. A chat template may write it, and the tokens must not change."""


def read_history(config: TrainConfig) -> History:
    """All processes must call it. Only the leader reads the folder."""

    def read() -> dict[str, Any]:
        if config.out is None or not _has_begun(folder := Path(os.path.expanduser(config.out))):
            return {"today": History().today}
        old = _read_description(folder)
        if old.format_version > 1:
            today = old.train.get("today", History().today)
            return {"size_changes": _size_changes(folder, old, config.batch_size), "today": today}
        tokenizer = runs.read_tokenizer(folder)
        return {
            "format_version": old.format_version,
            "model": old.config.to_dict() if runs.saved_steps(folder) else None,
            "tokenizer": tokenizer and tokenizer.to_json(),
        }

    return History(**on_leader(read))


def _size_changes(folder: Path, old: runs.Run, batch_size: int) -> list[list[int]]:
    """The batch sizes so far, from which a resume finds its place in the epoch."""
    saved = max(runs.saved_steps(folder), default=0)
    changes = old.train.get("batch_sizes") or [[1, old.train["settings"].get("batch_size", batch_size)]]
    changes = [change for change in changes if change[0] <= saved]
    if changes and changes[-1][1] != batch_size:
        changes.append([saved + 1, batch_size])
    return changes if len(changes) > 1 else []


def describe(
    config: TrainConfig,
    model: GPTConfig,
    corpus: Corpus,
    adapter: Record | None = None,
    today: str | None = None,
) -> runs.Run:
    settings = flat_settings(config)
    recorded = {key: value for key, value in settings.items() if key.split(".")[0] not in _UNRECORDED}
    if config.init_from is not None:
        recorded["init_from"] = os.path.normpath(config.init_from)  # a shell completes a name with a slash
    path = config.data[0] if len(config.data) == 1 else list(config.data)
    train = {"settings": recorded, "data": corpus.summary(), "data_path": path}
    train |= {"today": today} if today and corpus.has_chats else {}
    return runs.Run(
        model, train, adapter=adapter.to_dict(os.path.expanduser(str(config.out))) if adapter else None
    )


def is_finished(folder: Path, run: runs.Run, tokenizer: Tokenizer | None) -> bool:
    """Say whether `run` is already complete in `folder`; refuse if the folder holds a different one."""
    if not _has_begun(folder):
        return False
    saved = max(runs.saved_steps(folder), default=0)
    old = _read_description(folder)
    before, now = old.train["settings"], run.train["settings"]
    if conflicts := _conflicts(old, run, runs.read_tokenizer(folder), tokenizer):
        raise _refusal(folder, "holds a different run", conflicts, "Undo that to resume it")

    if (
        saved
        and now.get("epochs")
        and (cuts := _differences(before, {"sequence_length": now["sequence_length"]}))
    ):
        raise _refusal(
            folder, "counts its epochs in sequences of another length", cuts, "Set --steps instead"
        )

    steps = now["steps"]
    changes = _differences(before, {key: value for key, value in now.items() if key not in _HARMLESS})
    finished = old.train.get("finished", False) or saved >= before["steps"]
    if finished and not changes:
        return True
    if finished and not saved:
        raise _refusal(folder, "holds a finished run without checkpoints", changes, "Remove it yourself")
    if steps <= saved:
        length = "--epochs" if now.get("epochs") else "--steps"
        raise _refusal(folder, f"is already at step {saved}", changes, f"Raise {length} to train it further")
    if saved and not now["save"]:
        raise _refusal(folder, "holds checkpoints, which would fall behind", changes, "Leave out --no-save")
    for change in _differences(before, now):
        say(f"Changed since the last start: {change}")
    return False


def record(claim: Claim, run: runs.Run, corpus: Corpus, source: Source | None, *, finished: bool) -> None:
    """Write run.json. A new run also gets its tokenizer and, for an export, its source's files."""
    claim.check()
    folder, tokenizer = claim.folder, corpus.tokenizer
    description = dataclasses.replace(run, train=run.train | {"finished": finished})
    try:
        if _has_begun(folder):
            old = _read_description(folder)
            if changes := _size_changes(folder, old, run.train["settings"]["batch_size"]):
                description.train["batch_sizes"] = changes
            runs.write_run(folder, dataclasses.replace(description, format_version=old.format_version))
            return
        for name in TOKENIZER_FILES:
            (folder / name).unlink(missing_ok=True)  # of a start that never took a step
        if source is not None:
            _copy_source_files(source, folder, has_tokenizer=tokenizer is not None)
        if corpus.chat_format and corpus.chat_format.template:
            keep_template(folder, corpus.chat_format.template, run.config)
        runs.write_run(folder, description, tokenizer)
    except OSError as error:
        raise unwritable(folder, error) from error


def _copy_source_files(source: Source, folder: Path, *, has_tokenizer: bool) -> None:
    """Beside a tokenizer from elsewhere, the source's tokenizer_config.json and its like would change ids."""
    files = source.tokenizer_files()
    is_foreign = has_tokenizer and TOKENIZER_FILE not in files
    for name, path in files.items():
        if not is_foreign or name in _MODEL_FILES:
            shutil.copyfile(path, folder / name)


def _has_begun(folder: Path) -> bool:
    return bool(runs.saved_steps(folder)) or has_rows(folder)


def _read_description(folder: Path) -> runs.Run:
    run = runs.read_run(folder)
    settings, data = run.train.get("settings"), run.train.get("data")
    if not (isinstance(settings, dict) and isinstance(data, dict) and type(settings.get("steps")) is int):
        raise InputError(
            f"{quoted(folder / runs.RUN_FILE)} is damaged: it lacks the run's settings or data. Put back a "
            "copy, or start a new run from its weights with --init-from."
        )
    return run


def _conflicts(
    old: runs.Run, new: runs.Run, old_tokenizer: Tokenizer | None, new_tokenizer: Tokenizer | None
) -> list[str]:
    def identity(run: runs.Run) -> dict[str, Any]:
        settings = run.train["settings"]
        return {
            # The EOS ids follow --end-of-document, which may change, and they shape no weight.
            **{f"model.{key}": value for key, value in run.config.to_dict().items() if key != "eos_ids"},
            **{f"data.{key}": value for key, value in run.train["data"].items()},
            "seed": settings.get("seed"),
            "optimizer.name": settings.get("optimizer.name", "adamw"),  # each has a state of its own
            "data_weights": settings.get("data_weights", []),
            # An adapter knows its base by the fingerprint, so that base may move.
            **{f"lora.{key}": (run.adapter or {}).get(key) for key in ("rank", "alpha", "targets")},
            "quantize": (run.adapter or {}).get("quantize"),
            "init_from": run.adapter["fingerprint"] if run.adapter else settings.get("init_from"),
        }

    conflicts = _differences(identity(old), identity(new))
    if _differences(old.train["data"], new.train["data"]):
        conflicts += _differences({"data": old.train.get("data_path")}, {"data": new.train["data_path"]})
    if old_tokenizer != new_tokenizer:
        conflicts.insert(0, f"tokenizer: {_tokenizer_difference(old_tokenizer, new_tokenizer)}")
    return conflicts


def _tokenizer_difference(old: Tokenizer | None, new: Tokenizer | None) -> str:
    if old is None or new is None or old.vocab_size != new.vocab_size:
        return f"was {name_tokenizer(old)}, now {name_tokenizer(new)}"
    for token in range(old.vocab_size):
        if (was := old.backend.id_to_token(token)) != (now := new.backend.id_to_token(token)):
            return f"token {token} was {was!r}, now {now!r}"
    before = old.to_dict()
    sections = [key for key, value in new.to_dict().items() if value != before.get(key)]
    return f"the same tokens, but another {' and '.join(sections)}"


def name_tokenizer(tokenizer: Tokenizer | None) -> str:
    return "no tokenizer" if tokenizer is None else f"{tokenizer.vocab_size:,} {tokenizer.kind}"


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """A key that the old run lacks was added by a later release, and is no change."""
    return [f"{key}: was {old[key]!r}, now {new[key]!r}" for key in new if old.get(key, new[key]) != new[key]]


def _refusal(folder: Path, problem: str, differences: list[str], advice: str) -> InputError:
    lines = "".join(f"\n  {difference}" for difference in differences)
    return InputError(f"{quoted(folder)} {problem}:{lines}\n{advice}, or choose another --out.")
