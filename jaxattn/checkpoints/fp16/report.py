"""Whether a model survives fp16: the range of its weights, and of its activations on a short text."""

import dataclasses
import math

import numpy as np

from jaxattn.checkpoints.fp16.probe import PartProbe, Probe, run_probe
from jaxattn.checkpoints.source import Piece, Progress, Source, no_progress
from jaxattn.errors import CheckpointError
from jaxattn.model.gpt import part_names
from jaxattn.model.weights import part_of, stored_dtype
from jaxattn.utils.terminal import listed, quoted

FP16_MAX = 65504.0
NEAR_LIMIT = FP16_MAX / 4  # other texts reach higher than the probe's
LOSSY = 0.02  # healthy parts change the residual stream by about 0.001

_ROUNDS_TO_INFINITY = 65520.0
_ROUNDS_TO_ZERO = 2.0**-25
_VALUES_A_STEP = 2**20


@dataclasses.dataclass(frozen=True)
class TensorRange:
    """How one tensor of the source, under its name there, fits fp16."""

    name: str
    part: str | None
    """None for a norm, which stays in float32 anyway."""
    size: int
    largest: float
    overflows: int
    zeros: int
    """Values that are not zero, and round to it."""


@dataclasses.dataclass(frozen=True)
class Fp16Report:
    tensors: tuple[TensorRange, ...]
    probe: Probe | None
    """None if overflowing weights made the forward pass pointless."""
    float32_parts: tuple[str, ...] = ()

    @property
    def overflow(self) -> str | None:
        """Why the model cannot be used in fp16."""
        if over := [t for t in self.tensors if t.overflows and t.part not in (None, *self.float32_parts)]:
            more = f" So do {listed([tensor.name for tensor in over[1:]])}." if over[1:] else ""
            return (
                f"The tensor {quoted(over[0].name)} overflows fp16: {over[0].overflows:,} of its values are "
                f"above {FP16_MAX:.0f}, up to {over[0].largest:.4g}.{more}"
            )
        for part, probe in self._in_fp16().items():
            if _overflows(probe):
                return (
                    f"The activations of {part} ({self._tensors_of(part)}) overflow fp16: on a short text "
                    f"they reach {probe.peak:.4g}, and the limit is {FP16_MAX:.0f}."
                )
        if self.probe is not None and not math.isfinite(self.probe.logit_difference):
            return "The logits are not finite on a short text in fp16."
        return None

    @property
    def warnings(self) -> list[str]:
        return self.doubts("--keep-float32")

    def doubts(self, cure: str) -> list[str]:
        """The warnings, naming `cure` as the option that takes a part out of fp16."""
        found = []
        for part, probe in self._in_fp16().items():
            if probe.error > LOSSY:
                found.append(
                    f"{part} ({self._tensors_of(part)}) does not survive fp16: rounding it changes the "
                    f"residual stream by {probe.error:.0%}. {cure} keeps it exact."
                )
            elif probe.peak > NEAR_LIMIT:
                found.append(
                    f"The activations of {part} reach {probe.peak:,.0f}, near fp16's limit of "
                    f"{FP16_MAX:,.0f}, and may overflow on other texts. {cure} rules that out."
                )
        if self.probe is not None and self.probe.logit_difference > LOSSY * self.probe.logit_peak:
            found.append(
                f"fp16 moves the logits by {self.probe.logit_difference:.3g}, where the largest is "
                f"{self.probe.logit_peak:.3g}. --dtype float32 is exact."
            )
        return found

    def _in_fp16(self) -> dict[str, PartProbe]:
        parts = {} if self.probe is None else self.probe.parts
        return {part: probe for part, probe in parts.items() if part not in self.float32_parts}

    def _tensors_of(self, part: str) -> str:
        return listed([t.name for t in self.tensors if t.part == part and not t.name.endswith("bias")], 4)


def check_fp16(source: Source, *, keep_float32: bool, progress: Progress = no_progress) -> Fp16Report:
    """With `keep_float32`, each part that overflows, comes near it or loses precision stays in float32.

    Whole parts are kept, since a huge weight often undoes tiny ones that fp16 would round to zero.
    """
    tensors = []
    for index, (name, weight) in enumerate(source.weights.items()):
        part = part_of(name) if stored_dtype(name, "float16", ()) == "float16" else None
        tensors += [_range_of(piece, part) for piece in weight.pieces]
        progress("Checking ranges", (index + 1) / len(source.weights))
    overflowing = {tensor.part for tensor in tensors if tensor.overflows and tensor.part}
    kept = set(source.float32_parts) | (overflowing if keep_float32 else set())

    def keeps_float32(part: str, probe: PartProbe) -> bool:
        if keep_float32 and (_overflows(probe) or probe.peak > NEAR_LIMIT or probe.error > LOSSY):
            kept.add(part)
        return part in kept

    probe = run_probe(source, keeps_float32, progress) if overflowing <= kept else None
    return Fp16Report(tuple(tensors), probe, tuple(p for p in part_names(source.config) if p in kept))


def _overflows(probe: PartProbe) -> bool:
    return not (probe.peak < _ROUNDS_TO_INFINITY and math.isfinite(probe.error))


def _range_of(piece: Piece, part: str | None) -> TensorRange:
    values = piece.stored.read()
    if values.ndim == 3:  # one expert is far more than a step
        values = values.reshape(-1, values.shape[2])
    rows = max(1, _VALUES_A_STEP * len(values) // values.size)
    largest, overflows, zeros = 0.0, 0, 0
    for start in range(0, len(values), rows):
        with np.errstate(over="ignore", invalid="ignore"):
            magnitudes = np.abs(values[start : start + rows].astype(np.float32))
            top = float(magnitudes.max())
        if not math.isfinite(top):
            raise CheckpointError(
                f"The tensor {quoted(piece.name)} holds NaN or infinity, so no dtype would give a working "
                "model. Use an earlier checkpoint of the run."
            )
        largest = max(largest, top)
        if top >= _ROUNDS_TO_INFINITY:
            overflows += int(np.count_nonzero(magnitudes >= _ROUNDS_TO_INFINITY))
        if tiny := int(np.count_nonzero(magnitudes <= _ROUNDS_TO_ZERO)):
            zeros += tiny - int(np.count_nonzero(magnitudes == 0))
    return TensorRange(piece.name, part, values.size, largest, overflows, zeros)
