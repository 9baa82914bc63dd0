"""The weights that a config asks for, and what another library calls them."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
from flax import nnx

from jaxattn.model.config import GPTConfig
from jaxattn.model.gpt import GPT

type Shape = tuple[int, ...]


class Slot(NamedTuple):
    """One weight of a `GPT`. "blocks.3.mlp.up.weight" is of the module "mlp.up" in layer 3."""

    name: str
    shape: Shape
    layer: int | None
    module: str


def slots(config: GPTConfig, stored: Iterable[str] | None = None) -> tuple[Slot, ...]:
    """List the weights of `GPT(config)` in the order in which it creates them. Nothing is allocated.

    Each layer takes milliseconds to trace. Given a checkpoint's `stored` names, the list therefore stops
    once it has more layers than those can hold, which is enough to show that a weight is missing.
    """
    if stored is not None:
        numbers = {part for name in stored for part in name.split(".") if part.isdecimal()}
        if config.num_layers > len(numbers) + 1:
            config = dataclasses.replace(
                config,
                num_layers=len(numbers) + 1,
                window_layers=None,
                no_rope_layers=(),
                dense_layers=tuple(x for x in config.dense_layers if x <= len(numbers)),
            )
    return _traced_slots(config)


@functools.lru_cache(maxsize=16)
def _traced_slots(config: GPTConfig) -> tuple[Slot, ...]:
    found: list[Slot] = []
    # Walked inside the trace, because `nnx.eval_shape` returns the attributes sorted by name.
    jax.eval_shape(lambda: found.extend(_walk(GPT(config, rngs=nnx.Rngs(0)), ())))
    return tuple(found)


def _walk(node: object, path: tuple[str, ...]) -> Iterator[Slot]:
    if isinstance(node, nnx.Param):
        layer, inner = (int(path[1]), path[2:]) if path[0] == "blocks" else (None, path)
        yield Slot(".".join(path), node.shape, layer, ".".join(inner[:-1]))
    elif isinstance(node, nnx.Module):
        for name, child in enumerate(node) if isinstance(node, nnx.List) else vars(node).items():
            yield from _walk(child, (*path, str(name)))


@dataclasses.dataclass(frozen=True)
class Layout:
    """Another library's names for our modules. Several names are the pieces of a packed one."""

    title: str
    layers: str
    signature: str
    """A pattern that tells this library's names from others', after the layer's number."""
    modules: Mapping[str, str]
    trunk: str = ""
    """What transformers puts before every name but the head's."""
    transposed: bool = False
    """transformers stores the blocks' matrices as [in, out]."""
    interleaved_rope: bool = False

    def renamed(self, title: str, **modules: str) -> "Layout":
        """The layout of a related family."""
        return dataclasses.replace(self, title=title, modules={**self.modules, **modules})

    def root_of(self, name: str) -> str | None:
        """Return what precedes this layout's part of `name`, if it names a weight of a block."""
        match = re.search(rf"(?<![^.]){self.layers}\.\d+\.({self.signature})\.", name)
        return name[: match.start()] if match else None

    def pieces(self, slot: Slot, config: GPTConfig) -> Iterator[tuple[str, range]]:
        """Yield the name, without a prefix, of each tensor that makes up `slot`, and its rows there."""
        modules = self.modules[slot.module].split()
        sizes = [slot.shape[0] // len(modules)] * len(modules)
        if slot.module == "attention.qkv" and modules[1:]:
            sizes = [n * config.head_size for n in (config.num_heads, config.kv_heads, config.kv_heads)]
        block = "" if slot.layer is None else f"{self.layers}.{slot.layer}."
        for module, size, end in zip(modules, sizes, itertools.accumulate(sizes), strict=True):
            yield f"{block}{module}.{slot.name.rpartition('.')[2]}", range(end - size, end)
