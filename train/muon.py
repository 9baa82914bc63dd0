"""Muon for the blocks' matrices: Nesterov momentum, then optax's Newton-Schulz iteration on each matrix.

Weights that are alike are stacked, so that each product serves all layers. On a mesh the stack is dealt out,
and each device orthogonalises its own whole weights. Under FSDP that is one all-to-all each way.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from jaxattn.dtypes import choose_dtype
from jaxattn.model import GPT, GPTConfig
from jaxattn.model.weights import named_weights

from .distributed.mesh import AXES
from .distributed.placement import Placement
from .update import Weights

_RMS = 0.2  # that of AdamW's updates, so that one learning rate serves both (arXiv:2502.16982)
_VALUES_AT_ONCE = 2**27  # on each device; it bounds the iteration's memory
_ROUTERS = ("mlp.router.logits", "mlp.shared_gate")


class Packing(NamedTuple):
    """How the matrices lie in a weight: a run of so many rows of each, and that `repeats` times."""

    rows: tuple[int, ...]
    repeats: int = 1


def packings_of(model: GPT) -> dict[str, Packing]:
    """The weights that Muon takes."""
    packings = {}
    for name, weight in named_weights(model).items():
        if name.startswith("blocks.") and name.endswith(".weight") and weight.ndim >= 2:
            _, layer, module = name.removesuffix(".weight").split(".", 2)
            if module not in _ROUTERS:
                rows, repeats = _packing(model.config, int(layer), module, weight.shape[-2])
                packings[name] = Packing(tuple(filter(None, rows)), repeats)
    return packings


def _packing(config: GPTConfig, layer: int, module: str, rows: int) -> Packing:
    if module == "attention.qkv" and config.kv_latent_dim:
        return Packing((config.query_latent_dim or 0, config.kv_latent_dim, config.rope_size))
    if module == "attention.qkv":
        return Packing(config.qkv_rows_of(layer))
    if module == "attention.kv_up":
        values = config.value_size_of(layer)
        return Packing((rows // config.num_heads - values, values), config.num_heads)
    return Packing((rows // 2,) * 2 if module.endswith(".up") and config.gated_mlp else (rows,))


def iteration_dtype() -> jnp.dtype:
    """bfloat16 where the device has it. Small gradients would vanish in float16."""
    best = choose_dtype("auto")[0]
    return best if best == jnp.bfloat16 else jnp.dtype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class Muon:
    packings: dict[str, Packing]
    dtype: jnp.dtype
    """Of the iteration, and of what the devices exchange. The momentum is float32."""
    placement: Placement | None = None

    def transformation(self, momentum: float) -> optax.GradientTransformation:
        """For the weights in `packings` alone. Its state is an `optax.TraceState`."""
        trace = optax.trace(momentum, nesterov=True)

        def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
            directions, state = trace.update(grads, state)
            return self.orthogonalised(directions), state

        return optax.GradientTransformation(trace.init, update)

    def matrices_of(self, name: str, weight: Array) -> list[Float[Array, "*experts rows columns"]]:
        """The matrices of a whole weight. The experts' stay stacked."""
        (rows, repeats), (*experts, _, columns) = self.packings[name], weight.shape
        runs = weight.reshape(*experts, repeats, -1, columns)
        parts = jnp.split(runs, list(itertools.accumulate(rows[:-1])), axis=-2)
        return [part.reshape(*experts, -1, columns) for part in parts]

    def weight_of(self, name: str, matrices: list[Array]) -> Array:
        """The inverse of `matrices_of`."""
        repeats, (*experts, _, columns) = self.packings[name].repeats, matrices[0].shape
        runs = jnp.concatenate([x.reshape(*experts, repeats, -1, columns) for x in matrices], axis=-2)
        return runs.reshape(*experts, -1, columns)

    def orthogonalised(self, directions: Weights) -> Weights:
        updates: Weights = {}
        for names in self._batches(directions):
            stack = jnp.stack([directions[name].astype(self.dtype) for name in names])
            work = self._orthogonalise_stack if self._devices == 1 else self._share_out
            updates |= zip(names, jnp.unstack(work(names[0], stack)), strict=True)
        return {name: update.astype(directions[name].dtype) for name, update in updates.items()}

    @property
    def _devices(self) -> int:
        return 1 if self.placement is None else self.placement.mesh.size

    def _shares_experts(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether each device takes some experts of every such weight. FSDP has put them there already."""
        return _is_of_experts(name) and math.prod(shape[:-2]) % self._devices == 0

    def _batches(self, weights: Weights) -> Iterator[tuple[str, ...]]:
        """Names of weights that differ only in their layer."""
        alike = collections.defaultdict(list)
        for name, weight in weights.items():
            alike[name.split(".", 2)[2], weight.shape, self.packings[name]].append(name)
        for (_, shape, _), names in alike.items():
            least = 1 if self._shares_experts(names[0], shape) else self._devices
            rounds = _VALUES_AT_ONCE * self._devices // (least * math.prod(shape))
            yield from itertools.batched(names, least * max(rounds, 1))

    def _share_out(self, name: str, stack: Array) -> Array:
        assert self.placement is not None
        mesh, spec = self.placement.mesh, (None, *self.placement.spec(name, stack.shape[1:]))
        if self._shares_experts(name, stack.shape[1:]):
            dealt, padding, groups = stack.ndim - 3, 0, [] if AXES in spec else [AXES]
        else:
            dealt, padding, groups = 0, -len(stack) % mesh.size, [AXES, *mesh.axis_names[len(AXES) :]]

        def work(own: Array, groups: list[Any]) -> Array:
            """Over each group of devices, trades a part of every weight for some whole ones, and back."""
            if not groups:
                return self._orthogonalise_stack(name, own)
            axes, *rest = groups
            if axes in spec:
                own = work(lax.all_to_all(own, axes, dealt, spec.index(axes), tiled=True), rest)
                return lax.all_to_all(own, axes, spec.index(axes), dealt, tiled=True)
            share = own.shape[dealt] // lax.axis_size(axes)
            own = work(lax.dynamic_slice_in_dim(own, share * lax.axis_index(axes), share, dealt), rest)
            return lax.all_gather(own, axes, axis=dealt, tiled=True, to="invarying")

        padded = jnp.pad(stack, [(0, padding)] + [(0, 0)] * (stack.ndim - 1))
        shared = jax.shard_map(
            lambda own: work(own, groups), mesh=mesh, in_specs=P(*spec), out_specs=P(*spec)
        )
        return shared(padded)[: len(stack)]

    def _orthogonalise_stack(self, name: str, stack: Array) -> Array:
        def of_weight(weight: Array) -> Array:
            runs = itertools.groupby(
                self.matrices_of(name, split.undo(weight) if split else weight), jnp.shape
            )
            done = self.weight_of(name, [x for _, alike in runs for x in _orthogonal(jnp.stack(list(alike)))])
            return split.apply(done) if split else done

        # A tensor shard's experts are whole.
        split = self.placement.splits.get(name) if self.placement and not _is_of_experts(name) else None
        return jax.vmap(of_weight)(stack)


def _is_of_experts(name: str) -> bool:
    return ".experts." in name


def _orthogonal(matrices: Float[Array, "*batch rows columns"]) -> Array:
    """optax offers its iteration only within its Muon, which without momentum does nothing else."""
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)
    muon = optax.contrib.scale_by_muon(beta=0.0, nesterov=False, weight_dimension_numbers=axes)
    result: Any = muon.update(matrices, muon.init(matrices))[0]
    return result * (_RMS * math.sqrt(max(matrices.shape[-2:])))
