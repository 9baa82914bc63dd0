"""Our own checkpoints: a converted or saved model, and the weights of a training run.

jaxattn.json        format_version, model (a GPTConfig), dtype, float32_parts, fits_fp16, checksums,
                    and from version 3 `quantized`: the `Form` of each such weight
weights/            an Orbax checkpoint: a flat dict of arrays under their stored names
tokenizer.json...   the source's tokenizer files and generation config

The best model of a LoRA run has an `adapter` in its description, and only that one's factors as its weights.
"""

import contextlib
import functools
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from jaxattn.architectures.layout import slots
from jaxattn.checkpoints.adapters import Adapter, Record
from jaxattn.checkpoints.formats.tensor import FLOATS, StoredTensor
from jaxattn.checkpoints.quantized.packed import CODE_DTYPES, Form, Packed, Rows
from jaxattn.checkpoints.source import Piece, Source, Weight, group_by_size
from jaxattn.checkpoints.store import MODEL_FILE, checksums, runs
from jaxattn.errors import CheckpointError
from jaxattn.hardware import default_hardware
from jaxattn.model.config import GPTConfig
from jaxattn.model.gpt import part_names
from jaxattn.model.quantized import can_be_coded
from jaxattn.text.tokenizer import TOKENIZER_FILES
from jaxattn.utils.files import PathLike, check_format_version, read_json, write_json
from jaxattn.utils.folders import Output, whole_folder
from jaxattn.utils.settings import Settings
from jaxattn.utils.terminal import quoted

FORMAT_VERSION = 3
_UNQUANTISED_VERSION = 2  # a model gets the oldest version that holds it
WEIGHTS_FOLDER = "weights"
CHECKPOINTABLE = "state"  # what Orbax calls the one checkpointable of a save in parts
OUTPUT = Output((MODEL_FILE,), (WEIGHTS_FOLDER, *TOKENIZER_FILES))

_BATCH_BYTES = 160 * 2**20  # two are held at once; smaller ones cost more in Orbax's bookkeeping
# Orbax reads a path as a glob pattern, and TensorStore as UTF-8 in which a backslash is a slash.
# Orbax's path class also takes /gs/a/b for the bucket gs://a/b, and likewise three other schemes.
_MISREAD_BY_ORBAX = re.compile(r"[\[*?\\\ud800-\udfff]|gs:|\.__lock|^/(gs|s3|az|hf)(/|$)")


def new_model_folder(destination: PathLike, *, force: bool) -> contextlib.AbstractContextManager[Path]:
    return whole_folder(destination, OUTPUT, force=force)


def write_description(
    folder: Path,
    config: GPTConfig,
    dtype: str,
    float32_parts: Iterable[str],
    *,
    fits_fp16: bool,
    forms: dict[str, Form] | None = None,
    extra: dict[str, Any] | None = None,
) -> None:
    """Call it last, since it lists the folder's files."""
    values = {
        "format_version": FORMAT_VERSION if forms else _UNQUANTISED_VERSION,
        "model": config.to_dict(),
        "dtype": dtype,
        "float32_parts": list(float32_parts),
        "fits_fp16": fits_fp16,
        **({"quantized": {name: form._asdict() for name, form in forms.items()}} if forms else {}),
        **(extra or {}),
    }
    write_json(folder / MODEL_FILE, values | checksums.entries(values, checksums.list_files(folder)))


def saving_context() -> ocp.Context:
    context = ocp.Context()
    context.array.saving.use_compression = False  # it would take most of the time
    context.array.saving.ocdbt_target_data_file_size = 16 * 2**20  # many files are synced side by side
    return context


def write_weights(folder: Path, weights: Iterable[tuple[str, np.ndarray]]) -> None:
    """Save weights as they come. One batch goes to the disk while the next is read."""
    if jax.process_count() > 1:  # Orbax would wait for all of them to save into this one's draft
        raise CheckpointError(
            "A model cannot be saved from a program of several JAX processes. Save its state with Orbax "
            "there, and the model from a single process."
        )
    with saving_context(), orbax_alias(folder) as alias:
        path = alias / WEIGHTS_FOLDER
        batches = _batches(weights)
        batch = next(batches, None)
        while batch is not None:
            with _as_os_error():
                saving = ocp.partial.save_async(path, batch)
            try:
                batch = next(batches, None)
            finally:
                with _as_os_error():
                    saving.result()
                del saving  # it may hold its batch
        with _as_os_error():
            ocp.partial.finalize(path)


class _Unchanging(np.ndarray):
    """Orbax copies each array in case it changes during the save, and these do not."""

    def __deepcopy__(self, memo: dict[int, Any] | None) -> Self:
        return self


def _batches(weights: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    batch: dict[str, np.ndarray] = {}
    for name, weight in weights:
        batch[name] = weight.view(_Unchanging)
        if sum(array.nbytes for array in batch.values()) >= _BATCH_BYTES:
            yield batch
            batch = {}
    if batch:
        yield batch


def open_model(folder: Path) -> Source:
    path = folder / MODEL_FILE
    values = read_json(path)
    check_format_version(path, values, FORMAT_VERSION)
    config = runs.stored_config(path, values)
    description = Settings(values, quoted(path))
    parts = description.take("float32_parts", list, [])
    if unknown := [part for part in parts if part not in part_names(config)]:
        raise CheckpointError(f"{quoted(path)} is damaged: the model has no part {quoted(unknown[0])}.")
    unreplaced = functools.partial(_unreplaced, path.absolute(), values)
    with unreplaced():
        warnings = checksums.verify_model(path, values)
        record = Record.read(path, values)
        forms = _forms(description)
        weights = _weights(
            folder.resolve() / WEIGHTS_FOLDER, CHECKPOINTABLE, config, record, unreplaced, forms
        )
    if record is not None:
        return Adapter(config, weights, (folder,), warnings=warnings, record=record)
    fits_fp16 = description.take("fits_fp16", bool, False)
    return Source(
        config, weights, (folder,), warnings=warnings, float32_parts=tuple(parts), fits_fp16=fits_fp16
    )


def _forms(description: Settings) -> dict[str, Form]:
    section, forms = description.take("quantized", dict, {}), {}
    for name in section:
        own = Settings(Settings(section, description.origin).take(name, dict), description.origin)
        kinds = zip(Form._fields, (str, int, str, bool, int), strict=True)
        form = forms[name] = Form(*(own.take(field, kind) for field, kind in kinds))
        if form.kind not in CODE_DTYPES or form.scales not in FLOATS or form.group < 1 or form.columns < 0:
            raise CheckpointError(f"{description.origin} is damaged: {quoted(name)} has no valid form.")
    return forms


@contextlib.contextmanager
def _unreplaced(path: Path, values: dict[str, Any]) -> Iterator[None]:
    """Refuse a model that is replaced between two batches, as a live run's best model can be."""
    try:
        yield
    finally:
        if read_json(path) != values:
            raise CheckpointError(f"{quoted(path.parent)} was replaced while it was being read. Try again.")


def open_run(folder: Path, step: int | None = None) -> Source:
    """Open a run at `step`, by default the last whose weights are sound."""
    config, values = runs.read_run(folder).config, read_json(path := folder / runs.RUN_FILE)
    checksums.verify_description(path, values, runs.checksummed(values))
    warnings = checksums.verify_tokenizer(path, values)
    damaged: dict[int, str] = {}
    if step is None:
        step, damaged = runs.newest_sound_step(folder, runs.WEIGHTS)
    elif damage := runs.damage_of_step(folder, step, runs.WEIGHTS):
        raise CheckpointError(
            f"The checkpoint of step {step} in {quoted(folder)} is damaged: {damage}. "
            "Name the run's own folder, for its newest sound step."
        )
    record = Record.read(path, values)
    weights = _weights(runs.checkpoints_folder(folder) / str(step), runs.WEIGHTS, config, record)
    warnings += tuple(
        f"The checkpoint of step {later} is damaged, so that of step {step} is used: {damage}."
        for later, damage in damaged.items()
    )
    fields = config, weights, (folder,), (f"Read step {step} of the run.",), warnings
    return Source(*fields) if record is None else Adapter(*fields, record=record)


def orbax_misreads(path: PathLike) -> bool:
    return _MISREAD_BY_ORBAX.search(Path(path).as_posix()) is not None


@contextlib.contextmanager
def orbax_alias(folder: Path) -> Iterator[Path]:
    """Yield a name for the absolute `folder` that Orbax takes literally: a link to it, if need be."""
    if not orbax_misreads(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(dir="/tmp" if orbax_misreads(tempfile.gettempdir()) else None) as links:
        (link := Path(links) / "folder").symlink_to(folder, target_is_directory=True)
        yield link


@contextlib.contextmanager
def orbax_errors(problem: str, cure: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise many types, plain Exception among them
        raise CheckpointError(f"{problem}: {_reason(error)}. {cure}".rstrip()) from error


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """`whole_folder` reports an OSError under the destination's name, where Orbax would name the draft."""
    try:
        yield
    except Exception as error:
        raise OSError(_reason(error)) from error


def _reason(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    # TensorStore gives the system's error, such as a full disk, only in its text, and adds its spec.
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(code[1]))
    return getattr(error, "strerror", None) or quoted(str(error).partition(" [")[0] or error)


def _weights(
    path: Path,
    checkpointable: str,
    config: GPTConfig,
    adapter: Record | None,
    guard: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    forms: dict[str, Form] | None = None,
) -> dict[str, Weight]:
    """Check the stored arrays against `config`, and read them a batch at a time when asked."""
    problem = f"The weights in {quoted(path)} are missing or damaged"
    cure = "Check that you may read their files, or copy them again."
    default_hardware()  # Orbax starts JAX too, and a failure of that is no damage
    with orbax_errors(problem, cure), orbax_alias(path) as alias:
        found = ocp.metadata(alias, checkpointable_name=checkpointable).metadata
        stored = {name: (tuple(x.shape), np.dtype(x.dtype).name) for name, x in (found or {}).items()}
    if found is None:  # Orbax only logs why
        raise CheckpointError(f"{problem}: their index cannot be read. {cure}")
    shapes = adapter.lora.shapes(config) if adapter else {x.name: x.shape for x in slots(config, stored)}
    forms = {name: form for name, form in (forms or {}).items() if can_be_coded(name, shapes.get(name, ()))}
    coded = {name: form.shapes(shapes[name]) for name, form in forms.items()}
    arrays = {name: coded[name].named(name) if name in coded else {name: None} for name in shapes}
    wanted = {
        key: like.shape if like else shapes[key] for own in arrays.values() for key, like in own.items()
    }
    dtypes = {key: [like.dtype.name] for own in arrays.values() for key, like in own.items() if like}
    for name in (*wanted, *stored):
        shape, dtype = stored.get(name, (None, None))
        if shape != wanted.get(name) or dtype not in dtypes.get(name, FLOATS):
            raise CheckpointError(
                f"{problem}: {quoted(name)} is {'absent' if shape is None else f'{dtype}{list(shape)}'}, "
                f"and the config gives {list(wanted[name]) if name in wanted else 'no such weight'}."
            )

    # Each call of Orbax costs some tens of milliseconds, so neighbours are read together.
    sizes = {name: math.prod(shape) * np.dtype(dtype).itemsize for name, (shape, dtype) in stored.items()}
    batches = group_by_size({name: sum(sizes[key] for key in arrays[name]) for name in shapes}, _BATCH_BYTES)

    @functools.lru_cache(maxsize=1)
    def read_batch(index: int) -> dict[str, Any]:
        context = ocp.Context()
        context.pytree.loading.partial_load = True
        # An array of no bytes asks for NumPy, whatever devices the weights were saved from.
        keys = (key for name in batches[index] for key in arrays[name])
        like = {key: np.broadcast_to(np.zeros((), stored[key][1]), wanted[key]) for key in keys}
        with guard(), orbax_errors(problem, cure), context, orbax_alias(path) as alias:
            return ocp.load(alias, like, checkpointable_name=checkpointable)

    def rows(name: str, batch: int) -> Rows:
        values = [read_batch(batch)[key] for key in arrays[name]]
        return Rows.of(jax.tree.unflatten(jax.tree.structure(coded[name]), values))

    def weight(name: str, batch: int) -> Weight:
        if name in forms:
            return Weight.of_packed(name, Packed(forms[name], shapes[name], lambda: rows(name, batch)))
        tensor = StoredTensor(stored[name][1], wanted[name], lambda: read_batch(batch)[name])
        return Weight((Piece(name, tensor),))

    return {name: weight(name, index) for index, names in enumerate(batches) for name in names}
