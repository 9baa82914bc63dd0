"""A LoRA adapter apart from its base, and the source that the two make together."""

import dataclasses
import difflib
import hashlib
import math
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxattn.architectures import FAMILIES
from jaxattn.architectures.layout import Layout, Slot, slots
from jaxattn.checkpoints.low_rank import LowRank
from jaxattn.checkpoints.quantized.rounding import rounded
from jaxattn.checkpoints.source import Source, Weight
from jaxattn.errors import CheckpointError, InputError
from jaxattn.model.config import GPTConfig
from jaxattn.model.lora import Target
from jaxattn.model.rounding import Scheme, checked_scheme
from jaxattn.utils.files import PathLike
from jaxattn.utils.settings import Settings
from jaxattn.utils.terminal import quoted


@dataclasses.dataclass(frozen=True)
class LoRA:
    rank: int
    alpha: float
    targets: tuple[str, ...] = ()
    """Ends of modules' names in transformers, as peft takes them. Empty for all the blocks' matrices."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def resolve(self, config: GPTConfig, preferred: Layout | None = None) -> tuple[Layout, list[Target]]:
        """The rows that get an update, and the family whose names the targets are."""
        for layout in sorted(layouts_of(config), key=lambda layout: layout != preferred):
            targets = list(all_targets(config, layout))
            if all(any(_matches(x, wanted) for x in targets) for wanted in self.targets):
                chosen = [x for x in targets if any(_matches(x, wanted) for wanted in self.targets)]
                return layout, chosen or targets
        targets = list(all_targets(config, layouts_of(config)[0]))
        known = short_names(targets)
        wrong = next(wanted for wanted in self.targets if not any(_matches(x, wanted) for x in targets))
        if any(f".{name}".endswith(f".{wrong}") for x in layouts_of(config) for name in _frozen(config, x)):
            raise InputError(
                f"lora.targets names {quoted(wrong)}, and LoRA leaves the experts and their router frozen. "
                f"Choose among {', '.join(known)}, or train without --lora.rank."
            )
        close = "".join(f" Did you mean {x!r}?" for x in difflib.get_close_matches(wrong, known, n=1))
        raise InputError(f"lora.targets names {quoted(wrong)}.{close} This model has {', '.join(known)}.")

    def shapes(self, config: GPTConfig) -> dict[str, tuple[int, ...]]:
        return {name: x for target in self.resolve(config)[1] for name, x in target.shapes(self.rank).items()}


@dataclasses.dataclass(frozen=True)
class Record:
    """The `adapter` section of a run's or a model's description."""

    lora: LoRA
    base: str
    """An absolute path or a hub id."""
    fingerprint: str | None
    """Of the base's weights. A PEFT folder has none."""
    quantize: Scheme | None = None
    """How the base was rounded for the training."""

    def to_dict(self, folder: PathLike) -> dict[str, Any]:
        """For a description in `folder`. The relative path serves once both have been moved together."""
        relative = os.path.relpath(self.base, os.path.realpath(folder)) if os.path.isabs(self.base) else None
        lora: dict[str, Any] = {
            "rank": self.lora.rank,
            "alpha": self.lora.alpha,
            "targets": list(self.lora.targets),
        }
        lora |= {"quantize": self.quantize} if self.quantize else {}
        return lora | {"base": self.base, "relative_base": relative, "fingerprint": self.fingerprint}

    @classmethod
    def read(cls, path: Path, values: dict[str, Any]) -> Self | None:
        if (section := Settings(values, quoted(path)).take("adapter", dict, None)) is None:
            return None
        take = Settings(section, f"the adapter of {quoted(path)}").take
        lora = LoRA(take("rank", int), take("alpha", float), tuple(map(str, take("targets", list))))
        if lora.rank < 1 or not math.isfinite(lora.alpha):
            raise CheckpointError(f"{quoted(path)} is damaged: its adapter has no valid rank and alpha.")
        base, relative = take("base", str), take("relative_base", str, None)
        if relative is not None and os.path.exists(
            near := os.path.normpath(path.parent.resolve() / relative)
        ):
            base = base if os.path.exists(base) else near
        scheme = take("quantize", str, None)
        return cls(lora, base, take("fingerprint", str), None if scheme is None else checked_scheme(scheme))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adapter(Source):
    """Its `weights` are LoRA's factors alone."""

    record: Record


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adapted(Source):
    """Its `weights` are the base's, to which the adapter's updates are added as they are read."""

    adapter: Adapter
    base: Source

    @property
    def frozen(self) -> Source:
        """The base as the adapter was trained over it."""
        return rounded(dataclasses.replace(self.base, config=self.config), self.adapter.record.quantize)


def merged(base: Source, adapter: Adapter) -> Adapted:
    lora, weights = adapter.record.lora, dict(rounded(base, adapter.record.quantize).weights)
    for target in lora.resolve(adapter.config)[1]:
        a, b = (adapter.weights[name].read(np.float32) for name in target.shapes(lora.rank))
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise CheckpointError(
                f"The adapter of {quoted(target.name)} holds NaN or infinity. Use an earlier checkpoint."
            )
        weight = weights[name := f"{target.layer}.weight"]
        weights[name] = Weight(weight.pieces, (*weight.updates, LowRank(target.rows, a, b * lora.scale)))
    note = f"A LoRA adapter of rank {lora.rank} over {quoted(adapter.record.base)}."
    return Adapted(
        adapter.config,
        weights,
        adapter.folders,
        (note, *adapter.notes, *base.notes),
        (*adapter.warnings, *base.warnings),
        base.float32_parts,
        adapter=adapter,
        base=base,
    )


def base_of(source: Source) -> str | None:
    return source.adapter.record.base if isinstance(source, Adapted) else None


def fingerprint(source: Source) -> str:
    """A hash of every weight's values. A copy in another format, or widened to float32, has the same."""
    digest = hashlib.sha256()
    for name, weight in source.weights.items():
        if weight.packed:
            halves = [x.view(np.uint8) for x in weight.packed.coded().named(name).values()]
        elif all(piece.stored.dtype == "bfloat16" for piece in weight.pieces):
            halves = [weight.read("bfloat16").view(np.uint16)]
        else:  # the upper half of a float32 is a bfloat16
            both = np.ascontiguousarray(weight.read(np.float32)).reshape(-1, 1).view(np.uint16)
            halves = [both[:, 1], *([both[:, 0]] if both[:, 0].any() else [])]
        sums = [zlib.crc32(np.ascontiguousarray(half).data) for half in halves]
        digest.update(f"{name} {list(weight.shape)} {sums}".encode())
    return digest.hexdigest()[:32]


def layouts_of(config: GPTConfig) -> list[Layout]:
    """Those of transformers that could name this model's weights. The first names the most."""
    learned = config.position_encoding == "learned"
    layouts = [x.layout for x in FAMILIES if ("position_embedding" in x.layout.modules) == learned]
    return sorted(layouts, key=lambda layout: sum(not layout.fits(slot, config) for slot in slots(config)))


def all_targets(config: GPTConfig, layout: Layout) -> Iterator[Target]:
    for slot in slots(config):
        if (
            slot.layer is not None
            and len(slot.shape) == 2
            and not _is_routed(slot)
            and layout.fits(slot, config)
        ):
            for name, rows in layout.pieces(slot, config):
                module = layout.trunk + name.removesuffix(".weight")
                yield Target(slot.name.removesuffix(".weight"), module, rows, slot.shape[1])


def _is_routed(slot: Slot) -> bool:
    return slot.is_stack or slot.module in ("mlp.router.logits", "mlp.shared_gate")


def _frozen(config: GPTConfig, layout: Layout) -> Iterator[str]:
    """The modules of the experts and the routers, in either of the layout's spellings."""
    for names in (layout, layout.renamed(layout.title, **layout.also)):
        for name in (name for slot in slots(config) if _is_routed(slot) for name in names.names(slot)):
            yield (module := layout.trunk + name.format(0).removesuffix(".weight"))
            yield from re.findall(r".*\.(?:experts|router)(?=\.)", module)


def short_names(targets: Sequence[Target]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(target.part for target in targets))


def names_of(chosen: Sequence[Target], config: GPTConfig, layout: Layout) -> tuple[str, ...]:
    """The `LoRA.targets` that stand for just these: the short names if they do, else the whole ones."""
    short = short_names(chosen)
    is_whole = len(chosen) == sum(target.part in short for target in all_targets(config, layout))
    is_whole &= not any(name.rpartition(".")[2] in short for name in _frozen(config, layout))
    is_whole &= "language_model" not in layout.trunk  # a vision tower has modules of the same short names
    return short if is_whole else tuple(target.name for target in chosen)


def _matches(target: Target, wanted: str) -> bool:
    return f".{target.name}".endswith(f".{wanted}")
