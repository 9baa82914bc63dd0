"""`load`, `save` and `convert`: a source in a chosen dtype, in memory or as a checkpoint of ours."""

import dataclasses
import itertools
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from jax.typing import DTypeLike

from jaxattn.attention import dispatch
from jaxattn.checkpoints.adapters import Adapted, Adapter
from jaxattn.checkpoints.fp16.report import Fp16Report, check_fp16
from jaxattn.checkpoints.opening import checkpoint_errors, open_source
from jaxattn.checkpoints.quantized.packed import Form
from jaxattn.checkpoints.quantized.rounding import rounded
from jaxattn.checkpoints.source import Progress, Source, no_progress
from jaxattn.checkpoints.store import models
from jaxattn.checkpoints.store.storable import check_storable
from jaxattn.checkpoints.tokenizer_files import merge_generation_ids, open_tokenizer_files
from jaxattn.dtypes import choose_dtype
from jaxattn.errors import CheckpointError, InputError
from jaxattn.inference.checks import check_model, whole_number
from jaxattn.model.config import GPTConfig
from jaxattn.model.gpt import GPT, part_names
from jaxattn.model.lora import with_lora
from jaxattn.model.quantized import coded_weights, with_coded
from jaxattn.model.rounding import Scheme, checked_scheme
from jaxattn.model.tensor_parallel import TensorParallelGPT, tensor_devices
from jaxattn.model.weights import abstract_model, named_weights, stored_dtype, with_weights
from jaxattn.text.tokenizer import TOKENIZER_FILE, Tokenizer, whole_json
from jaxattn.utils.files import PathLike
from jaxattn.utils.terminal import quoted

_log = logging.getLogger("jaxattn")


def load(
    source: PathLike,
    *,
    dtype: DTypeLike = "auto",
    config: PathLike | None = None,
    keep_float32: bool = False,
    implementation: str | None = None,
    adapter: PathLike | None = None,
    quantize: str | None = None,
    tensor_parallel: int = 1,
) -> GPT:
    """Read a PyTorch checkpoint, a converted model or a training run as a `GPT`.

    Args:
        source: A file, a folder or a Hugging Face hub id. A LoRA run or a PEFT folder finds its own base.
        dtype: "float32", "bfloat16", "float16", or "auto" for the best on the current device.
            For float16 the model is checked first: overflow raises, and doubts are logged.
        config: A config.json or params.json, if there is none inside or beside the weights.
        keep_float32: In float16, keep the parts that do not fit it in float32.
        implementation: The attention family; by default the best for the device.
        adapter: A PEFT folder or a LoRA run, to merge into `source`. Over a quantised base it stays apart.
        quantize: "fp8", "int8" or "int4", to round the matrices as they are read. A quantised source
            stays so without it.
        tensor_parallel: Split the model over so many of this process's devices.

    Raises:
        CheckpointError: The source is damaged or unsupported, or it overflows float16.
        InputError: Another argument is wrong.
    """
    dispatch.Request.of(implementation)  # a wrong name is refused before any weights are read
    chosen, _ = choose_dtype(dtype)
    scheme = None if quantize is None else checked_scheme(quantize)
    shards = whole_number("tensor_parallel", tensor_parallel, 1)
    opened = open_source(source, config) if adapter is None else open_source(adapter, config, source)
    devices = tensor_devices(opened.config, shards)
    with checkpoint_errors():
        conversion = plan_conversion(opened, chosen, keep_float32=keep_float32, quantize=scheme, merge=False)
        conversion.refuse_overflow()
        for warning in conversion.warnings:
            _log.warning("%s", warning)
        model = conversion.load(implementation, devices)
    for name, error in conversion.errors.items():
        _log.info("Rounding changed %s by %.2f%%.", name, 100 * error)
    return model


def save(
    model: GPT,
    directory: PathLike,
    *,
    tokenizer: tokenizers.Tokenizer | PathLike | None = None,
    force: bool = False,
) -> None:
    """Write `model` as an Orbax checkpoint that `load` reads. It appears whole or not at all.

    Args:
        model: Its weights are stored in the dtypes that they have.
        directory: A new or empty folder.
        tokenizer: Is stored with the model, for the commands. A `tokenizers.Tokenizer`, a tokenizer.json,
            or a folder or hub id that has one, whose chat template then comes along.
        force: Replace a model that was saved or converted there before, and its tokenizer. To keep that,
            pass `tokenizer=directory`. Other files there stay.

    Raises:
        CheckpointError: The folder is in use or cannot be written.
        InputError: The model is no longer what its config describes, or another argument is wrong.
    """
    check_model(model)
    model = model.on_host() if isinstance(model, TensorParallelGPT) else model
    check_storable(model)
    if not isinstance(tokenizer, tokenizers.Tokenizer | str | os.PathLike | None):
        raise InputError(
            f"tokenizer is a {type(tokenizer).__name__}; pass a tokenizers.Tokenizer, or a file, folder or "
            "hub id. One from transformers has the former as .backend_tokenizer."
        )
    parts = [part for part in part_names(model.config) if part in model.float32_parts]
    with checkpoint_errors(), models.new_model_folder(directory, force=force) as folder:
        if tokenizer is not None:
            _write_tokenizer(tokenizer, folder)
        models.write_weights(folder, ((name, np.asarray(w)) for name, w in named_weights(model).items()))
        forms = {name: Form.of(coded) for name, coded in coded_weights(model).items()}
        models.write_description(
            folder, model.config, model.param_dtype.name, parts, fits_fp16=False, forms=forms
        )


def _write_tokenizer(tokenizer: tokenizers.Tokenizer | PathLike, folder: Path) -> None:
    if isinstance(tokenizer, tokenizers.Tokenizer):
        (folder / TOKENIZER_FILE).write_text(whole_json(tokenizer), encoding="utf-8")
        return
    if TOKENIZER_FILE not in (files := open_tokenizer_files(tokenizer)):
        raise InputError(f"{quoted(tokenizer)} has no {TOKENIZER_FILE}. Name a source with one.")
    Tokenizer.from_files(files)  # refuses what is no tokenizer
    for name, path in files.items():
        shutil.copyfile(path, folder / name)


@dataclasses.dataclass(frozen=True)
class Conversion:
    """`report` is there when the dtype is float16, unless an earlier conversion made that check."""

    source: Source
    dtype: jnp.dtype
    float32_parts: tuple[str, ...] = ()
    report: Fp16Report | None = None
    adapter: Adapter | None = None
    """One that `load` puts beside the quantised weights, since a sum would have to be rounded again."""
    errors: dict[str, float] = dataclasses.field(default_factory=dict)
    """Of the weights that have been rounded so far, as a share of their norm."""

    @property
    def warnings(self) -> list[str]:
        return [*self.source.warnings, *(self.report.warnings if self.report else ())]

    def refuse_overflow(self) -> None:
        if self.report is not None and (overflow := self.report.overflow):
            raise CheckpointError(
                f"{overflow} Pass --keep-float32 (keep_float32=True in Python) to keep such parts of the "
                "model in float32, or use --dtype float32."
            )

    def dtype_of(self, name: str) -> jnp.dtype:
        return stored_dtype(name, self.dtype, self.float32_parts)

    def weights(
        self, progress: Progress = no_progress, *, copy: bool = False
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Read each weight only when it is asked for."""
        self.refuse_overflow()
        done, total = 0, self.source.num_values
        for name, weight in self.source.weights.items():
            progress("Converting", done / total)
            if weight.packed:
                yield from weight.packed.coded().named(name).items()
            else:
                yield name, weight.read(self.dtype_of(name), copy=copy)
            done += weight.num_values
        progress("Converting", 1.0)

    def model(self, config: GPTConfig, **options: Any) -> GPT:
        """With shapes in place of `weights`."""
        model = abstract_model(
            config, dtype=self.dtype, param_dtype=self.dtype, float32_parts=self.float32_parts, **options
        )
        coded = {name: x.form.shapes(x.shape) for name, x in self.source.packed.items()}
        return with_coded(model, coded) if coded else model

    def load(self, implementation: str | None = None, devices: Sequence[jax.Device] = ()) -> GPT:
        """Several `devices` split the model among them."""
        model = self.model(self.source.config, implementation=implementation)
        # A CPU array could otherwise share the mapped file's pages, and change or crash when the file does.
        weights = self.weights(copy=True)
        if self.adapter is not None:
            lora, factors = self.adapter.record.lora, self.adapter.weights.items()
            model = with_lora(model, lora.resolve(model.config)[1], lora.rank, lora.scale)
            weights = itertools.chain(weights, ((name, np.array(x.read(np.float32))) for name, x in factors))
        split = TensorParallelGPT.of(model, devices) if len(devices) > 1 else None
        placed = {
            name: (jax.device_put(x) if split is None else split.place(name, x)).block_until_ready()
            for name, x in weights
        }
        return with_weights(model if split is None else split, placed)

    def write(self, destination: PathLike, *, force: bool = False, progress: Progress = no_progress) -> None:
        config, is_fp16 = self.source.config, self.dtype == jnp.float16
        with models.new_model_folder(destination, force=force) as folder:
            self.source.copy_tokenizer_files(folder)
            merge_generation_ids(folder, config)
            models.write_weights(folder, self.weights(progress))
            forms = {name: packed.form for name, packed in self.source.packed.items()}
            models.write_description(
                folder, config, self.dtype.name, self.float32_parts, fits_fp16=is_fp16, forms=forms
            )


def plan_conversion(
    source: Source,
    dtype: jnp.dtype,
    *,
    keep_float32: bool = False,
    quantize: Scheme | None = None,
    merge: bool = True,
    progress: Progress = no_progress,
) -> Conversion:
    """Without `merge`, an adapter over a quantised base stays apart, which only `Conversion.load` can do."""
    parts: tuple[str, ...] = ()
    report, adapter = None, None
    if dtype == jnp.float16 and source.fits_fp16 and not keep_float32:
        parts = source.float32_parts
    elif dtype == jnp.float16:
        report = check_fp16(source, keep_float32=keep_float32, progress=progress)
        parts = report.float32_parts
    if isinstance(source, Adapted) and source.adapts_quantised_weights:
        if not merge:
            adapter, source = source.adapter, dataclasses.replace(source.frozen, warnings=source.warnings)
        elif quantize is None:
            warning = f"The matrices that the adapter changes are dequantised to {dtype.name}, to merge it."
            source = dataclasses.replace(source, warnings=(*source.warnings, warning))
    errors: dict[str, float] = {}
    return Conversion(rounded(source, quantize, errors), dtype, parts, report, adapter, errors)
