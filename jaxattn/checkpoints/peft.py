"""The folders in which peft keeps a LoRA adapter, in both directions."""

import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxattn.checkpoints import adapters
from jaxattn.checkpoints.adapters import Adapter, LoRA, Record
from jaxattn.checkpoints.formats.detect import USUAL_NAMES, read_checkpoint
from jaxattn.checkpoints.formats.safetensors_file import write_safetensors
from jaxattn.checkpoints.formats.tensor import FLOATS, StoredTensor
from jaxattn.checkpoints.source import Source, Weight
from jaxattn.checkpoints.tokenizer_files import with_generation_ids
from jaxattn.errors import CheckpointError
from jaxattn.model.config import GPTConfig
from jaxattn.model.lora import Target
from jaxattn.text.tokenizer import GENERATION_FILE, TOKENIZER_FILE
from jaxattn.utils.files import read_json, write_json
from jaxattn.utils.settings import Settings
from jaxattn.utils.terminal import quoted

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_PREFIX = "base_model.model."
_MERGE_IT = "Merge it into its base with peft's merge_and_unload, and save that model."
# These choose the modules, which the tensors show anyway, or matter only to training or to another key.
_HARMLESS = frozenset(
    """auto_mapping base_model_name_or_path corda_config ensure_weight_tying eva_config exclude_modules
    fan_in_fan_out inference_mode layers_pattern layers_to_transform loftq_config lora_dropout megatron_core
    peft_version qalora_group_size r rank_pattern revision runtime_config target_modules task_type
    unsloth_fixed""".split()  # noqa: SIM905
)
# The other ways to start, such as PiSSA, also change the base.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def adapter_folder(path: Path) -> Path | None:
    """The PEFT folder that `path` is, or whose file it is. One that holds a whole model too is that model."""
    if path.name in (CONFIG_FILE, *WEIGHT_FILES) and path.is_file():
        return path.parent
    is_whole = any(os.path.isfile(path / name) for name in USUAL_NAMES)
    return path if os.path.isfile(path / CONFIG_FILE) and not is_whole else None


def base_of(folder: Path) -> str:
    values = read_json(path := folder / CONFIG_FILE)
    name, revision = values.get("base_model_name_or_path"), values.get("revision")
    if not (name and isinstance(name, str)) or revision not in (None, "main"):
        stated = f"the revision {quoted(revision)} of its base" if name and revision else "no base model"
        raise CheckpointError(
            f"{quoted(path)} names {stated}. Give its folder with --base, or in Python as "
            "load(base, adapter=folder)."
        )
    return name


class PeftFolder:
    """Refuses a config that is no plain LoRA when it is made, before the base is fetched."""

    def __init__(self, folder: Path) -> None:
        self.folder, values = folder, read_json(path := folder / CONFIG_FILE)
        self._origin = quoted(path)
        settings = Settings(values, self._origin)
        self._alpha = settings.take("lora_alpha", float, 8)
        self._alphas = settings.take("alpha_pattern", dict, {})
        self._stabilised = settings.take("use_rslora", bool, False)
        allowed = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_STARTS}
        for key, value in values.items():
            is_read = key in ("lora_alpha", "alpha_pattern", "use_rslora", *_HARMLESS)
            if value and not is_read and value not in allowed.get(key, ()):
                raise CheckpointError(
                    f"In {self._origin}, {quoted(key)} is {quoted(value)}, and only plain LoRA on the "
                    f"blocks' matrices is supported. {_MERGE_IT}"
                )
        if (weights := next(filter(Path.is_file, (folder / x for x in WEIGHT_FILES)), None)) is None:
            raise CheckpointError(f"{quoted(folder)} has no {WEIGHT_FILES[0]}. Download or copy it there.")
        self._weights_file, self._tensors = quoted(weights), read_checkpoint(weights).tensors

    def read(self, base: Source, name: str) -> Adapter:
        """Modules may differ in rank and alpha. Zeros pad each to the largest rank, and B takes the scale."""
        config, left = base.config, {x.removeprefix(_PREFIX): tensor for x, tensor in self._tensors.items()}
        layout = max(
            adapters.layouts_of(config),
            key=lambda x: sum(
                f"{target.name}.lora_A.weight" in left for target in adapters.all_targets(config, x)
            ),
        )
        found = {}
        for target in adapters.all_targets(config, layout):
            pair = [left.pop(f"{target.name}.lora_{factor}.weight", None) for factor in "AB"]
            if any(pair):
                found[target] = self._factors(target, *pair)
        if left or not found:
            problem = f"has {quoted(min(left))}, which is no LoRA factor of" if left else "adapts none of"
            raise CheckpointError(
                f"{self._weights_file} {problem} the blocks' matrices in {quoted(name)}. Check that this is "
                f"the adapter's base. If it is: {_MERGE_IT}"
            )
        rank = max(len(a) for a, _ in found.values())
        alpha = max(abs(self._scale(target, len(a))) for target, (a, _) in found.items()) * rank or 1.0
        lora = LoRA(rank, alpha, adapters.names_of(list(found), config, layout))
        weights: dict[str, Weight] = {}
        for target, (a, b) in found.items():
            extra, b = rank - len(a), b * np.float32(self._scale(target, len(a)) / lora.scale)
            padded = np.pad(a, ((0, extra), (0, 0))), np.pad(b, ((0, 0), (0, extra)))
            weights |= {key: Weight.of(key, x) for key, x in zip(target.shapes(rank), padded, strict=True)}
        files = base.tokenizer_files()
        if (self.folder / TOKENIZER_FILE).is_file():  # then the base's files could contradict its own
            files = {key: path for key, path in files.items() if key == GENERATION_FILE}
        folders = (self.folder, *files.values())
        config = with_generation_ids(config, Source(config, {}, folders).tokenizer_files())
        return Adapter(config, weights, folders, record=Record(lora, name, None))

    def _factors(self, target: Target, a: StoredTensor | None, b: StoredTensor | None) -> list[np.ndarray]:
        rank = a.shape[0] if a and a.shape else 0
        wanted = list(target.shapes(rank).values())
        if not (a and b and rank and [a.shape, b.shape] == wanted and {a.dtype, b.dtype} <= FLOATS.keys()):
            shapes = " and ".join(f"{x.dtype}{list(x.shape)}" if x else "none" for x in (a, b))
            raise CheckpointError(
                f"In {self._weights_file}, {quoted(target.name)} has the factors {shapes}, and the base's "
                f"matrix is {[len(target.rows), target.inputs]}. Check that this is the adapter's base."
            )
        return [x.read().astype(np.float32) for x in (a, b)]

    def _scale(self, target: Target, rank: int) -> float:
        try:
            own = (
                x for pattern, x in self._alphas.items() if re.fullmatch(rf"(.*\.)?({pattern})", target.name)
            )
            scale = next(own, self._alpha) / (math.sqrt(rank) if self._stabilised else rank)
        except (re.error, TypeError) as error:
            raise CheckpointError(f"In {self._origin}, alpha_pattern cannot be read: {error}.") from error
        if not math.isfinite(scale):
            raise CheckpointError(f"In {self._origin}, the alpha of {quoted(target.name)} is not finite.")
        return scale


def write_adapter(folder: Path, adapter: Adapter, config: GPTConfig, dtype: Any) -> None:
    lora = adapter.record.lora
    layout, targets = lora.resolve(config)
    values = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.record.base,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if float(lora.alpha).is_integer() else lora.alpha,
        "lora_dropout": 0.0,
        "target_modules": list(adapters.names_of(targets, config, layout)),
        "fan_in_fan_out": layout.transposed,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / CONFIG_FILE, values)
    tensors = {
        f"{_PREFIX}{target.name}.lora_{factor}.weight": adapter.weights[name].read(dtype)
        for target in targets
        for factor, name in zip("AB", target.shapes(lora.rank), strict=True)
    }
    write_safetensors(folder / WEIGHT_FILES[0], tensors, mode_of=folder / CONFIG_FILE)
