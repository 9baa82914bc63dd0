"""Where the batch, the weights and the optimizer's state lie on the mesh, and how they get there."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxattn.context_parallel import to_zigzag
from jaxattn.model.backends import ContextParallel
from jaxattn.model.layers import TENSOR
from jaxattn.model.splits import Split

from ..data.batches import Batch
from .mesh import AXES, CONTEXT, DATA, describe_grid, layout_of

BATCH_SPEC = PartitionSpec(DATA, CONTEXT)


@dataclasses.dataclass(frozen=True)
class Placement:
    """A state is a pytree of dicts by the weights' names, so Adam's moments lie as their weight does."""

    mesh: Mesh
    strategy: str = "ring"
    fsdp: bool = False
    splits: Mapping[str, Split] = dataclasses.field(default_factory=dict)
    """Of tensor parallelism. These weights are [shards, ...] in training, and whole in files."""

    @property
    def backend(self) -> ContextParallel:
        layout = layout_of(self.strategy)
        return ContextParallel(batch_axis=DATA, context_axis=CONTEXT, strategy=self.strategy, layout=layout)

    @property
    def everywhere(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def sharded_axis(self, shape: tuple[int, ...]) -> int | None:
        """FSDP splits a matrix, or a tensor shard's, along the first axis that the other devices divide."""
        if not self.fsdp or len(shape) < 2:
            return None
        return _first_multiple(shape, math.prod(self.mesh.shape[axis] for axis in AXES))

    def spec(self, name: str | None, shape: tuple[int, ...]) -> PartitionSpec:
        """`shape` is the one in training."""
        leading = (TENSOR,) if name in self.splits else ()
        axis = self.sharded_axis(shape[len(leading) :])
        return PartitionSpec(*leading, *(() if axis is None else (*[None] * axis, AXES)))

    def shardings(self, state: Any) -> Any:
        return _map(lambda name, leaf: NamedSharding(self.mesh, self.spec(name, leaf.shape)), state)

    def stored_shardings(self, state: Any) -> Any:
        """For a state with whole weights, on its way to or from a file."""
        return _map(lambda name, leaf: self._stored_sharding(name, leaf.shape), state)

    def split_shapes[T](self, shapes: T) -> T:
        return _map(lambda name, x: self.splits[name].apply(x) if name in self.splits else x, shapes)

    def place[T](self, state: T) -> T:
        """Each leaf is whole, and the same in every process or in `stored_shardings`. It may be used up."""

        def place(name: str | None, leaf: Any) -> jax.Array:
            split = self.splits.get(name or "")
            sharding = NamedSharding(
                self.mesh, self.spec(name, split.shape(leaf.shape) if split else leaf.shape)
            )
            if isinstance(leaf, jax.Array) and leaf.sharding == self._stored_sharding(name, leaf.shape):
                return _moved(Split.apply, split, leaf, sharding, use_up=True) if split else leaf
            whole = split.apply(np.asarray(leaf)) if split else np.asarray(leaf)
            # Copied, since the step overwrites its state.
            return jax.make_array_from_callback(whole.shape, sharding, lambda index: np.array(whole[index]))

        return _map(place, state)

    def as_stored[T](self, state: T, *, use_up: bool) -> T:
        """The inverse of `place`. With `use_up`, only one array exists twice at a time."""

        def whole(name: str | None, leaf: jax.Array) -> jax.Array:
            if (split := self.splits.get(name or "")) is None:
                return leaf
            sharding = self._stored_sharding(name, jax.eval_shape(split.undo, leaf).shape)
            return _moved(Split.undo, split, leaf, sharding, use_up)

        return _map(whole, state)

    def agreed(self, grads: dict[str, jax.Array]) -> dict[str, jax.Array]:
        """Inside `shard_map`: all tensor shards take the first one's gradients of the whole weights.

        Atomic additions and the other axes' sums may differ in their last bits, and the copies would drift.
        """
        if not self.splits:
            return grads
        is_first = jax.lax.axis_index(TENSOR) == 0  # XLA would drop a mean of what it takes to be equal
        whole = {name: jnp.where(is_first, x, 0) for name, x in grads.items() if name not in self.splits}
        return grads | jax.lax.psum(whole, TENSOR)

    def _stored_sharding(self, name: str | None, shape: tuple[int, ...]) -> NamedSharding:
        if name not in self.splits:
            return NamedSharding(self.mesh, self.spec(name, shape))
        for axes in ((TENSOR, *AXES), (TENSOR,)):
            if (axis := _first_multiple(shape, math.prod(self.mesh.shape[x] for x in axes))) is not None:
                return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, axes))
        return self.everywhere

    def whole_copy(self, array: jax.Array) -> jax.Array:
        """`array` on one of this process's devices. All processes must ask for it."""
        return jax.jit(_identity, out_shardings=self.everywhere)(array).addressable_data(0)

    def own_rows(self, batch_size: int) -> slice:
        """The sequences of which this process's devices hold a part."""
        here = jax.process_index()
        rows = [i for (i, *_), device in np.ndenumerate(self.mesh.devices) if device.process_index == here]
        each = batch_size // self.mesh.shape[DATA]
        return slice(rows[0] * each, (rows[-1] + 1) * each)

    def place_batch(self, own: Batch, batch_size: int) -> Batch:
        """Make the global batch from this process's rows. This applies the zigzag order."""
        length, first = own.tokens.shape[1], self.own_rows(batch_size).start
        if own.positions is None:
            own = own._replace(positions=np.broadcast_to(np.arange(length, dtype=np.int32), own.tokens.shape))

        def place(rows: np.ndarray) -> jax.Array:
            if self.backend.layout == "zigzag":
                rows = to_zigzag(rows, self.mesh.shape[CONTEXT])

            def shard(index: Any) -> np.ndarray:
                start, stop, _ = index[0].indices(batch_size)
                return rows[start - first : stop - first, index[1]]

            return jax.make_array_from_callback(
                (batch_size, length), NamedSharding(self.mesh, BATCH_SPEC), shard
            )

        return jax.tree.map(place, own)

    def place_vote(self, vote: int) -> jax.Array:
        """An array with an element for each device, in which this process's devices hold `vote`."""
        sharding = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
        return jax.make_array_from_callback((self.mesh.size,), sharding, lambda _: np.array([vote], np.int32))

    def __str__(self) -> str:
        data, context = (self.mesh.shape[axis] for axis in AXES)
        parts = [describe_grid(data, context, self.mesh.shape.get(TENSOR, 1))]
        if context > 1:
            parts.append(f"{self.strategy} attention in {self.backend.layout} order")
        if self.fsdp:
            parts.append("weights and optimizer state sharded")
        return ", ".join(parts)


def _map(change: Callable[[Any, Any], Any], state: Any) -> Any:
    """`change` takes a leaf's key, which is its weight's name if it has one, and the leaf."""
    return jax.tree.map_with_path(
        lambda path, x: change(getattr(path[-1], "key", None) if path else None, x), state
    )


def _first_multiple(shape: tuple[int, ...], count: int) -> int | None:
    return next((axis for axis, size in enumerate(shape) if size % count == 0), None)


@functools.cache
def _jitted(change: Callable[[Split, jax.Array], jax.Array], sharding: NamedSharding) -> Any:
    return jax.jit(change, static_argnums=0, out_shardings=sharding)


def _moved(change: Any, split: Split, array: jax.Array, sharding: NamedSharding, use_up: bool) -> jax.Array:
    result = _jitted(change, sharding)(split, array).block_until_ready()
    if use_up:
        array.delete()
    return result


def _identity(array: jax.Array) -> jax.Array:
    return array
