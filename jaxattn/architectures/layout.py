"""The weights that a config asks for, and what another library calls them."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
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

    @property
    def within(self) -> str:
        """Its name within its block, if it has one."""
        return self.name if self.layer is None else self.name.split(".", 2)[2]

    @property
    def is_stack(self) -> bool:
        """Whether its first axis counts experts."""
        return self.module in ("mlp.experts.up", "mlp.experts.down")


def slots(config: GPTConfig, stored: Iterable[str] | None = None) -> tuple[Slot, ...]:
    """List the weights of `GPT(config)` in the order in which it creates them. Nothing is allocated.

    Each layer takes milliseconds to trace. Given a checkpoint's `stored` names, the list therefore stops
    once it has more layers than those can hold, which is enough to show that a weight is missing.
    """
    if stored is not None:
        numbers = {part for name in stored for part in name.split(".") if part.isdecimal()}
        if config.num_layers > (count := len(numbers) + 1):
            config = dataclasses.replace(
                config,
                num_layers=count,
                window_layers=config.window_layers and tuple(x for x in config.window_layers if x < count),
                shared_kv_layers=(shared := max(config.shared_kv_layers - config.num_layers + count, 0)),
                shared_kv_mlp_width=config.shared_kv_mlp_width if shared else None,
                no_rope_layers=(),
                dense_layers=tuple(x for x in config.dense_layers if x < count),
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


class Order(NamedTuple):
    """How the values of a stored matrix, or of each in a stack, lie differently from ours."""

    transposed: bool = False
    interleaved: int | None = None
    """In each run of so many rows, those of our first half alternate with those of our second."""
    is_stack: bool = False

    def turned(self, shape: Shape) -> Shape:
        """Our shape from the stored one, or the reverse."""
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape


AS_OURS = Order()


@dataclasses.dataclass(frozen=True)
class Layout:
    """Another library's names for our modules."""

    title: str
    layers: str
    signature: str
    """A pattern that tells this library's names from others', after the layer's number."""
    modules: Mapping[str, str]
    """Several names are the pieces of a packed one, and {} is an expert's number. A key that names one
    weight, and not its module, has whole names too."""
    trunk: str = ""
    """What transformers puts before every name but the head's."""
    transposed: bool = False
    """transformers stores the blocks' matrices as [in, out]."""
    interleaved_rope: bool = False
    interleaved_experts: bool = False
    """The experts' matrices are [in, out], and the gate's outputs alternate with the value's."""
    also: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Other `modules` for the experts, which are read but not written."""
    unused: Callable[[GPTConfig, Collection[str]], list[str]] = lambda config, names: []
    """Of a checkpoint's names, those of weights that transformers leaves out too."""

    def renamed(self, title: str, **modules: str) -> "Layout":
        """The layout of a related family."""
        return dataclasses.replace(self, title=title, modules={**self.modules, **modules})

    def root_of(self, name: str) -> str | None:
        """Return what precedes this layout's part of `name`, if it names a weight of a block."""
        match = re.search(rf"(?<![^.]){self.layers}\.\d+\.({self.signature})\.", name)
        return name[: match.start()] if match else None

    def names(self, slot: Slot) -> list[str]:
        """Of the pieces of `slot`, without a prefix."""
        block = "" if slot.layer is None else f"{self.layers}.{slot.layer}."
        if slot.within in self.modules:
            return [block + name for name in self.modules[slot.within].split()]
        leaf = slot.name.rpartition(".")[2]
        return [f"{block}{module}.{leaf}" for module in self.modules.get(slot.module, "").split()]

    def fits(self, slot: Slot, config: GPTConfig) -> bool:
        """Whether this library has such a weight."""
        count = len(self.names(slot))
        return count in (1, len(config.qkv_rows_of(0))) if slot.module == "attention.qkv" else count > 0

    def shape(self, slot: Slot) -> Shape:
        """Whose rows `pieces` counts. Experts that are stored apart follow each other's rows."""
        is_apart = "{}" in self.names(slot)[0]
        return (slot.shape[0] * slot.shape[1], *slot.shape[2:]) if is_apart else slot.shape

    def pieces(self, slot: Slot, config: GPTConfig) -> Iterator[tuple[str, range]]:
        """Yield the name, without a prefix, of each tensor that makes up `slot`, and its rows there."""
        names, start = self.names(slot), 0
        experts = slot.shape[0] if "{}" in names[0] else 1
        sizes = [self.shape(slot)[0] // (experts * len(names))] * len(names)
        if slot.module == "attention.qkv" and names[1:]:
            sizes = list(config.qkv_rows_of(slot.layer or 0))
        for expert in range(experts):
            for name, size in zip(names, sizes, strict=True):
                if size:
                    yield name.format(expert), range(start, start := start + size)

    def order(self, slot: Slot, piece: int, config: GPTConfig) -> Order:
        if self.interleaved_experts and slot.is_stack:
            return Order(len(slot.shape) == 3, slot.shape[1] if slot.module.endswith("up") else None, True)
        is_rotated = self.interleaved_rope and slot.module == "attention.qkv" and piece < 2
        is_matrix = slot.layer is not None and len(slot.shape) == 2
        return Order(self.transposed and is_matrix, config.head_size if is_rotated else None)
