"""The files that travel with a model: finding and verifying a tokenizer, and the generation config's ids."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxattn.checkpoints.store import MODEL_FILE, checksums, runs
from jaxattn.errors import InputError
from jaxattn.text.tokenizer import GENERATION_FILE, TOKENIZER_FILE, TOKENIZER_FILES, Tokenizer
from jaxattn.text.tokenizer_config import CONFIG_FILES, Files
from jaxattn.utils import hub
from jaxattn.utils.files import PathLike, read_json, user_path, write_json
from jaxattn.utils.settings import Settings
from jaxattn.utils.terminal import quoted

if TYPE_CHECKING:  # it imports JAX
    from jaxattn.model.config import GPTConfig


def read_tokenizer(source: PathLike) -> Tokenizer:
    """Read a tokenizer.json, or that of a folder or a hub id, with the settings beside it."""
    if TOKENIZER_FILE not in (files := open_tokenizer_files(source, (TOKENIZER_FILE, *CONFIG_FILES))):
        raise InputError(f"{quoted(source)} has no {TOKENIZER_FILE}. Name a source with one.")
    return Tokenizer.from_files(files)


def open_tokenizer_files(source: PathLike, names: Sequence[str] = TOKENIZER_FILES) -> dict[str, Path]:
    """Return those of `names` that a file, a folder or a hub id has. A file of another name stands alone."""
    path = user_path(source, "tokenizer")
    if not os.path.exists(path):
        folder = hub.download(source, [*names, MODEL_FILE])
    elif os.path.isdir(path):
        folder = path
    elif path.name == TOKENIZER_FILE:
        folder = path.parent
    else:
        return {TOKENIZER_FILE: path}
    description, values = folder / MODEL_FILE, {}
    if os.path.isfile(description):
        values = read_json(description)
    else:
        with contextlib.suppress(InputError):  # there is none, or it is another program's
            values = read_json(description := folder / runs.RUN_FILE)
    if "format_version" in values:
        for warning in checksums.verify_tokenizer(description, values, names):
            logging.getLogger("jaxattn").warning("%s", warning)
    return {name: folder / name for name in names if os.path.isfile(folder / name)}


def with_generation_ids(config: "GPTConfig", files: Files) -> "GPTConfig":
    """Add the tokens that end a turn, which chat models list only in their generation config."""
    if (path := files.get(GENERATION_FILE)) is None:
        return config
    more = Settings(read_json(path), quoted(path)).take_ids("eos_token_id")
    ids = dict.fromkeys(token for token in (*config.eos_ids, *more) if token < config.vocab_size)
    return dataclasses.replace(config, eos_ids=tuple(ids))


def merge_generation_ids(folder: Path, config: "GPTConfig") -> None:
    """Make the generation config in `folder` stop at all of `config.eos_ids`. transformers reads it alone."""
    path = folder / GENERATION_FILE
    values = read_json(path) if path.exists() else {"bos_token_id": config.bos_id}
    stated = Settings(values, f"the source's {GENERATION_FILE}").take_ids("eos_token_id")
    if absent := [token for token in config.eos_ids if token not in stated]:
        ids = [*stated, *absent]
        write_json(path, values | {"eos_token_id": ids if ids[1:] else ids[0]})
