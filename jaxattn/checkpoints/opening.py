"""Opening a file, a folder, a hub id or a run as a checked `Source`."""

import contextlib
import dataclasses
import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxattn.architectures import read_config, torchtitan
from jaxattn.checkpoints import peft
from jaxattn.checkpoints.adapters import Adapter, fingerprint, merged
from jaxattn.checkpoints.formats.dcp import is_metadata
from jaxattn.checkpoints.formats.detect import find_weights, read_checkpoint
from jaxattn.checkpoints.matching import StateDict
from jaxattn.checkpoints.quantized.layouts import unpacked
from jaxattn.checkpoints.quantized.methods import METHOD_FILES, Method, read_method, read_method_file
from jaxattn.checkpoints.source import Source
from jaxattn.checkpoints.store import MODEL_FILE, models, runs
from jaxattn.checkpoints.tokenizer_files import with_generation_ids
from jaxattn.errors import CheckpointError, InputError
from jaxattn.text.tokenizer import GENERATION_FILE, TOKENIZER_FILE, TOKENIZER_FILES
from jaxattn.utils import files, hub
from jaxattn.utils.files import PathLike, read_json, user_path
from jaxattn.utils.settings import Settings
from jaxattn.utils.terminal import listed, quoted

CONFIG_FILE = "config.json"
PARAMS_FILE = "params.json"
# A repository often has the same weights in several formats, and only the first that it has is fetched.
_HUB_WEIGHTS = (
    ["model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"],
    ["pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*-of-*.bin"],
    *([name, peft.CONFIG_FILE] for name in peft.WEIGHT_FILES),
    ["*.safetensors", "*.safetensors.index.json"],
    ["*.pt", "*.pth", "*.ckpt"],
)


@contextlib.contextmanager
def checkpoint_errors() -> Iterator[None]:
    """The layers below raise a plain `InputError` for a bad file. Here that file belongs to a checkpoint."""
    try:
        yield
    except CheckpointError:
        raise
    except InputError as error:
        raise CheckpointError(str(error)) from error


@checkpoint_errors()
def open_source(source: PathLike, config: PathLike | None = None, base: PathLike | None = None) -> Source:
    """Check names, shapes and settings. The weights themselves are read later, one at a time.

    An adapter comes merged into its base, which `base` may name anew.
    """
    found = _open(source, config)
    if isinstance(found, Adapter | peft.PeftFolder):
        return _with_base(found, config, base)
    if base is not None:
        raise CheckpointError(f"{quoted(source)} is a whole model, and no adapter to put on a base.")
    return found


def base_name(source: PathLike) -> str:
    """A name by which a source is found from any working folder."""
    return os.path.abspath(path) if os.path.exists(path := user_path(source, "base")) else os.fspath(source)


def _open(source: PathLike, config: PathLike | None) -> Source | peft.PeftFolder:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise CheckpointError(f"The source is {quoted(source)}. Give a file, a folder or a hub id.")
    given = None if config is None else user_path(config, "config")
    path = user_path(source, "source")
    with files.read_errors(path):
        if not os.path.exists(path):
            path = _download(source, has_config=given is not None)
        if (ours := _open_ours(path)) is None:
            if folder := peft.adapter_folder(path):
                return peft.PeftFolder(folder)
            return _open_foreign(find_weights(path) if path.is_dir() else path, given)
    if given is not None and not isinstance(ours, Adapter):
        raise CheckpointError(
            f"{quoted(source)} was written by jaxattn and has its config. Leave --config out."
        )
    return ours


def _with_base(adapter: Adapter | peft.PeftFolder, config: PathLike | None, given: PathLike | None) -> Source:
    if (stated := given) is None:
        stated = adapter.record.base if isinstance(adapter, Adapter) else peft.base_of(adapter.folder)
    cure = "Name the model that it was trained on with --base, or in Python as load(base, adapter=folder)."
    cure += " For --init-from, first `jaxattn export` it with --adapter and --base."
    try:
        base = _open(stated, config)
    except InputError as error:
        if given is not None:
            raise
        raise CheckpointError(f"The adapter's base cannot be opened. {error}\n{cure}") from error
    if isinstance(base, Adapter | peft.PeftFolder):
        raise CheckpointError(f"The adapter's base, {quoted(stated)}, is itself an adapter. {cure}")
    if isinstance(adapter, peft.PeftFolder):
        return merged(base, adapter.read(base, base_name(stated)))
    if fingerprint(base) != adapter.record.fingerprint:
        raise CheckpointError(f"{quoted(stated)} has other weights than the adapter's base had. {cure}")
    record = dataclasses.replace(adapter.record, base=base_name(stated))
    return merged(base, dataclasses.replace(adapter, record=record))


def _download(source: PathLike, *, has_config: bool) -> Path:
    small, folder = _download_small_files(source)
    if (ours := folder / MODEL_FILE).is_file():
        files.check_format_version(ours, read_json(ours), models.FORMAT_VERSION)
        return hub.download(source, [*small, f"{models.WEIGHTS_FOLDER}/*"], in_subfolders=True)
    if not has_config and (path := folder / CONFIG_FILE).is_file():
        settings = Settings(read_json(path), f"the config of {quoted(source)}")
        read_method(settings)  # refuse before gigabytes
        read_config(settings)
    uncached = None
    for patterns in _HUB_WEIGHTS:
        try:
            folder = hub.download(source, small + patterns)
        except hub.PartlyCachedError as error:  # offline, and the cache may hold another format
            uncached = uncached or error
            continue
        if any(any(folder.glob(pattern)) for pattern in patterns if pattern != peft.CONFIG_FILE):
            break
    else:
        raise uncached or CheckpointError(
            f"The hub model {quoted(source)} has no safetensors, pytorch_model.bin, .pt, .pth or .ckpt file "
            "outside its subfolders. Fetch its weights with `hf download`, and name that file or folder."
        )
    for index in (path for pattern in patterns if pattern.endswith(".json") for path in folder.glob(pattern)):
        # Only the index knows shards that are named in another way.
        if isinstance(shard_of := read_json(index).get("weight_map"), dict):
            names = sorted({name for name in shard_of.values() if isinstance(name, str)})
            if absent := [glob.escape(name) for name in names if not os.path.isfile(folder / name)]:
                folder = hub.download(source, absent, in_subfolders=True)
    return folder


def _download_small_files(source: PathLike) -> tuple[list[str], Path]:
    """Return their names too. Offline, a model may lack its whole tokenizer, but not a part that is read."""
    names = [CONFIG_FILE, PARAMS_FILE, MODEL_FILE, *TOKENIZER_FILES]
    try:
        return names, hub.download(source, [*names, *METHOD_FILES])
    except hub.PartlyCachedError as error:
        if not (error.folder / TOKENIZER_FILE).is_file():
            names = [CONFIG_FILE, PARAMS_FILE, MODEL_FILE, GENERATION_FILE]
        if (error.folder / CONFIG_FILE).is_file():
            names.remove(PARAMS_FILE)
        return names, hub.download(source, names)


def _open_ours(path: Path) -> Source | None:
    if path.name in (MODEL_FILE, runs.RUN_FILE):
        path = path.parent
    if (path / MODEL_FILE).is_file():
        return models.open_model(path)
    run, step = runs.step_at(path) or (path, None)
    if runs.is_run(run) and "format_version" in read_json(run / runs.RUN_FILE):  # others use that name too
        return models.open_run(run, step)
    return None


def _open_foreign(weights: Path, given: Path | None) -> Source:
    contents = read_checkpoint(weights)
    try:
        state = StateDict(contents.tensors, quoted(weights))
    except CheckpointError:
        # A config names an unsupported architecture better than its tensors do.
        if given is not None or (weights.parent / CONFIG_FILE).is_file():
            read_config(_find_config(weights, None, given)[0])
        raise
    names = (PARAMS_FILE, CONFIG_FILE) if state.layout is torchtitan.LAYOUT else (CONFIG_FILE, PARAMS_FILE)
    settings, folder = _find_config(weights, contents.settings, given, names)
    warnings = []
    titans = is_metadata(weights) and "dim" in settings
    if titans and "rope_scaling_args" not in settings and "use_scaled_rope" not in settings:
        warnings.append(
            f"{settings.origin} has no rope_scaling_args, so RoPE is not scaled, though newer torchtitan "
            'scales it by default. Add "rope_scaling_args": {} for those defaults, or null for no scaling.'
        )
    method = read_method(settings) or _method_beside(weights, contents.tensors, folder)
    config, layout = read_config(settings, state.vocab_size)
    if method is not None:
        if layout.transposed:  # whose square matrices would not show which way a tool has turned them
            raise CheckpointError(
                f"{settings.origin} has a quantization_config, which is unsupported for {layout.title}. "
                "Take the model in 16 or 32 bits, and pass --quantize."
            )
        state = StateDict(unpacked(contents.tensors, method, quoted(weights)), quoted(weights))
    source = state.match(config, layout, settings.origin)
    if method is not None and method.rounds_activations:
        by_channel = any(x.form.kind == "fp8" and x.form.group == x.shape[-1] for x in source.packed.values())
        warnings.append(
            f"{quoted(weights)} was made to run with quantised activations. Here only its weights are: "
            "activations stay in the model's dtype"
            + (", except that fp8 tensor cores round the rows of a large batch." if by_channel else ".")
        )
    source = dataclasses.replace(source, folders=(weights.parent, folder))
    warnings += [
        f"{quoted(path)} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that repository."
        for path in source.tokenizer_files().values()
        if files.is_lfs_pointer(next(files.read_chunks(path), b""))
    ]
    if (weights.parent / peft.CONFIG_FILE).is_file():
        warnings.append(
            f"The adapter beside {quoted(weights)} is not applied. For that, name its {peft.CONFIG_FILE}."
        )
    notes = list(source.notes)
    if contents.skipped:
        notes.append(f"Skipped what lies beside the state dict: {listed(contents.skipped)}.")
    if settings.assumed:
        values = ", ".join(f"{key} = {value}" for key, value in settings.assumed.items())
        notes.append(f"Not in the config, so taken at the defaults: {values}.")
    if settings.unused:
        notes.append(f"Unknown config keys, taken to have no effect: {listed(settings.unused, 20)}.")
    config = with_generation_ids(source.config, source.tokenizer_files())
    return dataclasses.replace(
        source, config=config, notes=tuple(notes), warnings=(*source.warnings, *warnings)
    )


def _method_beside(weights: Path, tensors: Iterable[str], folder: Path) -> Method | None:
    """Only for packed tensors: other tools use those file names too, and dequantising may leave one."""
    if not (packed := [name for name in tensors if name.endswith((".qweight", ".weight_packed"))]):
        return None
    for path in (place / name for place in (folder, weights.parent) for name in METHOD_FILES):
        if path.is_file():
            return read_method_file(path)
    raise CheckpointError(
        f"The tensor {quoted(packed[0])} in {quoted(weights)} is quantised, but the config has no "
        f"quantization_config, and there is no {' or '.join(METHOD_FILES)} beside it. Give the "
        "checkpoint's own config with --config."
    )


def _find_config(
    weights: Path,
    inside: dict[str, Any] | None,
    given: Path | None,
    names: tuple[str, ...] = (CONFIG_FILE, PARAMS_FILE),
) -> tuple[Settings, Path]:
    """Return the given config, else the one inside the weights, else one beside them; and its folder."""
    if given is None and inside is not None:
        return Settings(inside, f"the config inside {quoted(weights)}"), weights.parent
    # DCP owns its folder, so its config may lie beside that folder.
    beside = [weights.parent, *(weights.absolute().parents[1:2] if is_metadata(weights) else [])]
    places = (folder / name for folder in (beside if given is None else [given]) for name in names)
    if (path := next(filter(Path.is_file, places), given)) is None:
        raise CheckpointError(
            f"{quoted(weights)} stores no model settings, and there is no {' or '.join(names)} beside "
            "it. Give one with --config (config= in Python)."
        )
    return Settings(read_json(path), quoted(path)), path.parent
