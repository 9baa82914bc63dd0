"""`load_tokenizer`: the tokenizer that the commands use for a source, found without reading its weights."""

import contextlib
import os
from pathlib import Path

from jaxattn.architectures import read_config
from jaxattn.checkpoints import peft
from jaxattn.checkpoints.opening import CONFIG_FILE, open_source
from jaxattn.checkpoints.store import MODEL_FILE, runs
from jaxattn.checkpoints.tokenizer_files import open_tokenizer_files
from jaxattn.errors import InputError
from jaxattn.model.config import GPTConfig
from jaxattn.text.model_tokenizer import ModelTokenizer
from jaxattn.text.tokenizer import TOKENIZER_FILE, TOKENIZER_FILES
from jaxattn.utils.files import PathLike, read_json, user_path
from jaxattn.utils.settings import Settings
from jaxattn.utils.terminal import quoted


def load_tokenizer(source: PathLike) -> ModelTokenizer:
    """Read a model's tokenizer, with its chat template and the ids that end its text.

    The result has `encode(text)`, `encode_chat(messages)`, `decode(ids)`, `decode_stream(ids)`, `eos_ids` and
    `vocab_size`.

    Args:
        source: Whatever `load` takes, or a tokenizer.json, or a folder or hub id that has one.

    Raises:
        InputError: The source has no tokenizer.json, or a damaged one.
    """
    path = user_path(source, "source")
    is_weights = os.path.isfile(path) and (path.suffix != ".json" or path.name.endswith(".index.json"))
    if not is_weights and not runs.step_at(path):
        is_description = path.name in (MODEL_FILE, runs.RUN_FILE, peft.CONFIG_FILE)
        names = (*TOKENIZER_FILES, CONFIG_FILE, peft.CONFIG_FILE)
        files = open_tokenizer_files(path.parent if is_description else source, names)
        if peft.CONFIG_FILE in files and TOKENIZER_FILE not in files:
            files = open_tokenizer_files(peft.base_of(files[peft.CONFIG_FILE].parent), names) | files
        if TOKENIZER_FILE in files:
            return ModelTokenizer(files, _config_beside(files[TOKENIZER_FILE]))
    elif TOKENIZER_FILE in (files := (opened := open_source(source)).tokenizer_files()):
        return ModelTokenizer(files, opened.config)
    raise InputError(f"{quoted(source)} has no {TOKENIZER_FILE}. Name a source with one.")


def _config_beside(path: Path) -> GPTConfig | None:
    """It adds default tokens and end ids. A tokenizer serves without, as for a family that is unknown."""
    for name in (MODEL_FILE, runs.RUN_FILE, CONFIG_FILE):
        with contextlib.suppress(InputError):
            values = read_json(file := path.with_name(name))
            return (
                read_config(Settings(values, name))[0]
                if name == CONFIG_FILE
                else runs.stored_config(file, values)
            )
    return None
