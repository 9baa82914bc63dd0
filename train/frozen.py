"""`--lora.rank`: the base that stays frozen, and the adapter that is trained over it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.checkpoints import adapters
from jaxattn.checkpoints.adapters import Adapted, Adapter, LoRA, Record
from jaxattn.checkpoints.conversion import Conversion, plan_conversion
from jaxattn.checkpoints.opening import base_name
from jaxattn.checkpoints.source import Source
from jaxattn.model import GPT, GPTConfig
from jaxattn.model.lora import with_lora
from jaxattn.model.rounding import Scheme
from jaxattn.utils.terminal import say

from .config import TrainConfig
from .update import Weights


@dataclasses.dataclass(frozen=True)
class FrozenBase:
    name: str
    source: Source
    quantize: Scheme | None
    conversion: Conversion
    lora: LoRA
    earlier: Adapter | None
    """The adapter to go on from, if --init-from names one."""

    @classmethod
    def of(cls, config: TrainConfig, source: Source, dtype: jnp.dtype) -> Self:
        asked, name, earlier = config.lora, base_name(str(config.init_from)), None
        quantize = config.quantize
        assert asked.rank is not None
        targets = () if asked.targets in (("all",), ("all-linear",)) else asked.targets
        lora = LoRA(asked.rank, 2.0 * asked.rank if asked.alpha is None else asked.alpha, targets)
        if isinstance(source, Adapted):
            earlier = source.adapter
            source = dataclasses.replace(source.base, config=source.config)
            name, lora, quantize = (
                earlier.record.base,
                earlier.record.lora,
                quantize or earlier.record.quantize,
            )
            say(f"{config.init_from} is an adapter, and goes on with its own rank, alpha and targets.")
        layout, chosen = lora.resolve(source.config, None if earlier else source.layout)
        lora = dataclasses.replace(lora, targets=adapters.names_of(chosen, source.config, layout))
        # A frozen weight cannot grow away from an overflow, so the parts that float16 fails stay in float32.
        conversion = plan_conversion(source, dtype, keep_float32=not source.fits_fp16, quantize=quantize)
        conversion.refuse_overflow()
        for warning in conversion.source.warnings[len(source.warnings) :]:
            say(f"warning: {warning}")
        return cls(name, source, quantize, conversion, lora, earlier)

    @functools.cached_property
    def record(self) -> Record:
        return Record(self.lora, self.name, adapters.fingerprint(self.source), self.quantize)

    def model(self, shape: GPTConfig, **options: Any) -> GPT:
        model = self.conversion.model(shape, **options)
        return with_lora(model, self.lora.resolve(shape)[1], self.lora.rank, self.lora.scale)

    def weights(self, place: Callable[[str, np.ndarray], jax.Array]) -> Weights:
        return {name: place(name, x) for name, x in self.conversion.weights()}

    def __str__(self) -> str:
        lora, conversion = self.lora, self.conversion
        targets = ", ".join(lora.targets) if len(lora.targets) < 10 else f"{len(lora.targets)} matrices"
        wide = f", but for {', '.join(conversion.float32_parts)}" if conversion.float32_parts else ""
        kinds = sorted({packed.form.kind for packed in conversion.source.packed.values()})
        rest = f"the rest is frozen in {' and '.join([*kinds, conversion.dtype.name])}{wide}"
        return f"rank {lora.rank}, alpha {lora.alpha:g}, on {targets}; {rest}"
