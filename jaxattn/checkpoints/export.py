"""Writing a model as a folder of safetensors that transformers and the inference servers read."""

import dataclasses
import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxattn.architectures import changed_arithmetic, to_transformers
from jaxattn.architectures.layout import AS_OURS, Layout, slots
from jaxattn.checkpoints import peft
from jaxattn.checkpoints.adapters import Adapted, all_targets, layouts_of
from jaxattn.checkpoints.conversion import Conversion
from jaxattn.checkpoints.copying import reorder
from jaxattn.checkpoints.formats.safetensors_file import write_safetensors
from jaxattn.checkpoints.fp16.report import FP16_MAX, NEAR_LIMIT, Fp16Report, check_fp16
from jaxattn.checkpoints.opening import CONFIG_FILE
from jaxattn.checkpoints.source import Progress, Source, group_by_size, no_progress
from jaxattn.checkpoints.tokenizer_files import merge_generation_ids, with_generation_ids
from jaxattn.dtypes import float_dtype
from jaxattn.errors import CheckpointError
from jaxattn.model.config import GPTConfig
from jaxattn.model.weights import stored_dtype
from jaxattn.text.tokenizer import TOKENIZER_FILE, TOKENIZER_FILES, Tokenizer
from jaxattn.text.tokenizer_config import SETTINGS_FILE, special_tokens
from jaxattn.utils.files import PathLike, read_json, write_json
from jaxattn.utils.folders import Output, whole_folder
from jaxattn.utils.terminal import quoted

WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")
SHARD_BYTES = 2 * 10**9  # a shard is held in memory while it is written
_OUTPUT = Output(WEIGHT_FILES, (CONFIG_FILE, "model-*-of-*.safetensors", *TOKENIZER_FILES))
_ADAPTER_OUTPUT = Output(peft.WEIGHT_FILES[:1], (peft.CONFIG_FILE, *TOKENIZER_FILES))
_PLAIN_CLASS = "PreTrainedTokenizerFast"


def plan_export(source: Source, dtype: str = "auto", progress: Progress = no_progress) -> Conversion:
    """transformers loads a model in one dtype, so "auto" is the one that holds every weight as it is.

    Quantised weights are written dequantised, by default in the dtype of the others.
    """
    if any(weight.was_quantised for weight in source.weights.values()):
        weights = {name: dataclasses.replace(x, packed=None) for name, x in source.weights.items()}
        warning = "The quantised weights are written dequantised: they keep their error, and take full size."
        if source.adapts_quantised_weights:
            warning += " Quantising them again would undo the adapter; `convert --quantize` keeps it."
        source = dataclasses.replace(source, weights=weights, warnings=(*source.warnings, warning))
    if dtype != "auto":
        chosen = float_dtype(dtype)
    elif source.stored_dtypes in ({"float16"}, {"bfloat16"}):
        return Conversion(source, float_dtype(*source.stored_dtypes))
    else:  # beside fp16 matrices we keep the norms in float32
        narrow = (w for name, w in source.weights.items() if stored_dtype(name, "float16", ()) == "float16")
        matrices = (piece for weight in narrow if not weight.was_quantised for piece in weight.pieces)
        chosen = float_dtype("float16" if all(p.stored.dtype == "float16" for p in matrices) else "float32")
    if chosen.name != "float16":
        return Conversion(source, chosen)

    report = check_fp16(dataclasses.replace(source, float32_parts=()), keep_float32=False, progress=progress)
    warnings = report.doubts("--dtype float32")
    if overflow := _overflow_in_transformers(report):
        if dtype != "auto":
            raise CheckpointError(f"{overflow} Export it as bfloat16 or float32.")
        chosen, warnings = float_dtype("float32"), [f"{overflow} It is exported as float32."]
    elif report.probe is not None and report.probe.residual_peak > NEAR_LIMIT:
        warnings.append(
            f"The residual stream reaches {report.probe.residual_peak:,.0f}, and transformers keeps it in "
            f"fp16, whose limit is {FP16_MAX:,.0f}. --dtype float32 rules out an overflow."
        )
    return Conversion(dataclasses.replace(source, warnings=(*source.warnings, *warnings)), chosen)


def _overflow_in_transformers(report: Fp16Report) -> str | None:
    """transformers keeps the norms and the residual stream in fp16 too."""
    if report.overflow:
        return report.overflow
    if norm := next((tensor for tensor in report.tensors if tensor.overflows), None):
        return f"The tensor {quoted(norm.name)} overflows fp16, in which transformers keeps the norms too."
    if report.probe is not None and report.probe.residual_peak > FP16_MAX:
        return (
            f"The residual stream reaches {report.probe.residual_peak:,.0f} on a short text, and "
            f"transformers keeps it in fp16, whose limit is {FP16_MAX:,.0f}."
        )
    return None


def export(
    conversion: Conversion, destination: PathLike, *, force: bool = False, progress: Progress = no_progress
) -> str:
    """Write the folder, whole or not at all, and return the name of its class in transformers."""
    source, tokenizer = conversion.source, conversion.source.tokenizer()
    config = _with_all_eos_ids(source, tokenizer)
    tokenizer_json = None if tokenizer is None else json.loads(tokenizer.backend.to_str())
    values, target, layout = to_transformers(config, tokenizer_json)
    values |= dict.fromkeys(("dtype", "torch_dtype"), conversion.dtype.name)
    with whole_folder(destination, _OUTPUT, force=force) as folder:
        _write_tokenizer(folder, source, tokenizer, config)
        if tokenizer is not None:
            values["tokenizer_class"] = _PLAIN_CLASS
        write_json(folder / CONFIG_FILE, values)
        _write_weights(folder, conversion, target, layout, progress)
    return values["architectures"][0]


def export_adapter(
    source: Source, destination: PathLike, dtype: str = "auto", *, force: bool = False
) -> None:
    """Write a LoRA adapter alone, as a folder that peft loads, with the tokenizer."""
    if not isinstance(source, Adapted):
        raise CheckpointError("This model has no LoRA adapter. Leave --adapter out, to export all of it.")
    tokenizer = source.tokenizer()
    config = _with_all_eos_ids(source, tokenizer)
    to_transformers(config)  # refuses what transformers cannot hold
    if changed := changed_arithmetic(source.base.config, config):
        raise CheckpointError(
            f"The run changed its base's {changed[0]}, which a PEFT folder cannot say. Leave --adapter out."
        )
    if (layout := source.base.layout) in layouts_of(config):
        names = {target.name for target in all_targets(config, layout)}
        for target in (x for x in source.adapter.record.lora.resolve(config)[1] if x.name not in names):
            raise CheckpointError(
                f"In transformers the base has no module {quoted(target.name)}, so peft would leave its "
                "adapter out. Leave --adapter out, to export the merged model."
            )
    with whole_folder(destination, _ADAPTER_OUTPUT, force=force) as folder:
        _write_tokenizer(folder, source, tokenizer, config)
        peft.write_adapter(
            folder, source.adapter, config, float_dtype("float32" if dtype == "auto" else dtype)
        )


def _write_tokenizer(folder: Path, source: Source, tokenizer: Tokenizer | None, config: GPTConfig) -> None:
    source.copy_tokenizer_files(folder)
    if tokenizer is not None:
        _pin_tokenizer(folder, tokenizer, config)
    merge_generation_ids(folder, config)


def _with_all_eos_ids(source: Source, tokenizer: Tokenizer | None) -> GPTConfig:
    """Some servers look for end ids only in config.json. A config of nanoGPT or llm.c has none."""
    config = with_generation_ids(source.config, source.tokenizer_files())
    end = None if config.eos_ids or tokenizer is None else tokenizer.end_of_text()
    if end is not None and end < config.vocab_size:
        return dataclasses.replace(config, eos_ids=(end,))
    return config


def _pin_tokenizer(folder: Path, tokenizer: Tokenizer, config: GPTConfig) -> None:
    """Make AutoTokenizer give our ids. A family's class would take only the vocabulary from tokenizer.json.

    So all of `tokenizer` goes into that file, and the settings name the class that takes it as it is.
    """
    files = {path.name: path for path in folder.iterdir()}
    if Tokenizer.from_files({TOKENIZER_FILE: files[TOKENIZER_FILE]}) != tokenizer:
        files[TOKENIZER_FILE].write_text(tokenizer.to_json(), encoding="utf-8")

    # That class has no default tokens. To name an ordinary token would change how text is split.
    added = {index: token.content for index, token in tokenizer.backend.get_added_tokens_decoder().items()}
    ids = {"bos_token": config.bos_id, "eos_token": next(iter(config.eos_ids), None)}
    stated = read_json(files[SETTINGS_FILE]) if SETTINGS_FILE in files else {}
    settings = {
        **{role: added[index] for role, index in ids.items() if index in added},
        **{role: text for role, text in special_tokens(files, config).items() if text in added.values()},
        **{key: value for key, value in stated.items() if key != "auto_map"},  # its code does not come along
    }
    # Settings that name no class leave that to config.json.
    if not stated or settings != stated or stated.get("tokenizer_class", _PLAIN_CLASS) != _PLAIN_CLASS:
        plain = {"clean_up_tokenization_spaces": False, "model_input_names": ["input_ids", "attention_mask"]}
        write_json(folder / SETTINGS_FILE, plain | settings | {"tokenizer_class": _PLAIN_CLASS})


def _write_weights(
    folder: Path, conversion: Conversion, target: GPTConfig, layout: Layout, progress: Progress
) -> None:
    sizes = {}
    for slot in slots(target):
        dtype = conversion.dtype_of(slot.name) if slot.name in conversion.source.weights else conversion.dtype
        for name, rows in layout.pieces(slot, target):
            prefix = "" if slot.module == "head" else layout.trunk
            sizes[prefix + name] = len(rows) * math.prod(layout.shape(slot)[1:]) * dtype.itemsize
    shards = group_by_size(sizes, SHARD_BYTES)
    tensors = _tensors(conversion, target, layout, progress)
    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards, 1):
        file = f"model-{index:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else WEIGHT_FILES[0]
        write_safetensors(
            folder / file, {name: next(tensors) for name in names}, mode_of=folder / CONFIG_FILE
        )
        weight_map |= dict.fromkeys(names, file)
    if shards[1:]:
        metadata = {"total_size": sum(sizes.values())}
        write_json(folder / WEIGHT_FILES[1], {"metadata": metadata, "weight_map": weight_map})
    progress("Converting", 1.0)


def _tensors(
    conversion: Conversion, target: GPTConfig, layout: Layout, progress: Progress
) -> Iterator[np.ndarray]:
    ours = conversion.weights(progress)
    for slot in slots(target):
        present = slot.name in conversion.source.weights
        weight = next(ours)[1] if present else np.zeros(slot.shape, conversion.dtype)
        for index, (_, rows) in enumerate(layout.pieces(slot, target)):
            piece = weight.reshape(layout.shape(slot))[rows.start : rows.stop]
            order = layout.order(slot, index, target)
            if order != AS_OURS or not piece.flags.c_contiguous:
                piece, own = np.empty(order.turned(piece.shape), piece.dtype), piece
                reorder(piece, own, order, to_stored=True)
            yield piece
