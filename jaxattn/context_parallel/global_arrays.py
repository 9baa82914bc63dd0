"""`context_parallel_attention`: pads, shards and balances global arrays, and undoes it on the result."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh
from jax.typing import ArrayLike

from jaxattn import arguments
from jaxattn.arguments import Call
from jaxattn.context_parallel.layouts import collect_zigzag, deal_zigzag
from jaxattn.context_parallel.partial_sums import Result
from jaxattn.context_parallel.shards import as_returned, attend_call, check_options
from jaxattn.errors import InputError
from jaxattn.hardware import current_hardware
from pallas_kernels.contract import Inputs, Masks, Options

type Sequences = tuple[Inputs, jax.Array | None, jax.Array | None]  # what has a length: inputs, segment ids


def context_parallel_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    mesh: Mesh | AbstractMesh,
    axis_name: str,
    strategy: str = "ring",
    implementation: str | None = None,
    return_residual: bool = False,
    **options: Any,
) -> Any:
    """`dot_product_attention`, with the sequence split over one axis of a mesh.

    Arrays are global, in natural order and of any length. A batch or heads that are split over the
    mesh's other axes stay so.

    Args:
        query: [batch, queries, heads, dim].
        key: [batch, keys, kv_heads, dim].
        value: like `key`.
        mesh: its axes may be Auto or Explicit.
        axis_name: the axis to split the sequence over.
        strategy: "ring" passes keys and values from device to device. "all_gather" gives each device
            all of them. "ulysses" gives each the whole sequence for some of the heads.
        implementation: as in `dot_product_attention`.
        return_residual: likewise.
        **options: its other options, less `bias` and `mask`.

    Raises:
        ValueError: an argument is wrong, or ulysses cannot split the heads over the axis.
        UnsupportedError: the named implementation cannot take the call.
    """
    check_options(strategy, options)
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise InputError(f"mesh is a {type(mesh).__name__}; pass a mesh, such as one from jax.make_mesh.")
    if axis_name not in mesh.axis_names:
        raise InputError(f"axis_name is {axis_name!r}; pass one of the mesh's axes, {mesh.axis_names}.")
    if axis_name in jax.sharding.get_abstract_mesh().manual_axes:
        raise InputError(f"This is inside a shard_map over {axis_name!r}; call ring_attention on the shards.")
    call = arguments.parse(current_hardware(query, key, value), query, key, value, **options)
    result = _attend(_Split(mesh, axis_name), strategy, implementation, call.options, *call[:3])
    return as_returned(result, jnp.shape(query), return_residual=return_residual)


@dataclasses.dataclass(frozen=True)
class _Split:
    mesh: Mesh | AbstractMesh
    axis_name: str

    @property
    def count(self) -> int:
        return self.mesh.shape[self.axis_name]

    def place(self, x: jax.Array, axis: int | None) -> jax.Array:
        """On an Explicit axis, splits `axis` of `x` and no other over it. XLA does that for an Auto one."""
        if self.axis_name not in self.mesh.explicit_axes:
            return x
        spec: list[Any] = []
        for i, entry in enumerate(jax.typeof(x).sharding.spec):
            names = () if entry is None else entry if isinstance(entry, tuple) else (entry,)
            others = tuple(name for name in names if name != self.axis_name)
            spec.append(self.axis_name if i == axis else others or None)
        return jax.reshard(x, jax.NamedSharding(self.mesh, jax.P(*spec)))

    def resize(self, x: jax.Array, length: int, axis: int = 1) -> jax.Array:
        """Pads with zeros or cuts. The result is split along `axis` if its length allows."""
        if length != x.shape[axis]:
            widths = [(0, length - x.shape[axis] if i == axis else 0, 0) for i in range(x.ndim)]
            x = jax.lax.pad(self.place(x, None), jnp.zeros((), x.dtype), widths)
        return self.place(x, None if length % self.count else axis)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _attend(
    split: _Split,
    strategy: str,
    implementation: str | None,
    options: Options,
    inputs: Inputs,
    sinks: jax.Array | None,
    masks: Masks,
) -> Result:
    axis_name, queries = split.axis_name, inputs.query.shape[1]
    zigzag = split.count > 1 and strategy != "ulysses" and _is_lopsided(options, inputs.key.shape[1])
    multiple = split.count * (2 if zigzag else 1)
    sequences = jax.tree.map(
        lambda x: split.resize(x, -(-x.shape[1] // multiple) * multiple),
        (inputs, masks.query_segments, masks.key_segments),
    )
    masks = _hide_padding(inputs, masks, options, multiple)._replace(query_segments=None, key_segments=None)

    def on_shards(sequences: Sequences, sinks: jax.Array | None, masks: Masks) -> Result:
        if zigzag:
            sequences = jax.tree.map(functools.partial(deal_zigzag, axis_name=axis_name), sequences)
        inputs, query_segments, key_segments = sequences
        masks = masks._replace(query_segments=query_segments, key_segments=key_segments)
        here = dataclasses.replace(options, hardware=current_hardware(inputs.query))  # the mesh's devices
        call = Call(inputs, sinks, masks, here)
        out, lse = attend_call(call, axis_name, strategy, implementation, zigzag=zigzag)
        if zigzag:
            return collect_zigzag(out, axis_name), collect_zigzag(lse.swapaxes(1, 2), axis_name).swapaxes(
                1, 2
            )
        return out, lse

    out, lse = jax.shard_map(
        on_shards,
        mesh=split.mesh,
        in_specs=(jax.P(None, axis_name), jax.P(), jax.P()),
        out_specs=(jax.P(None, axis_name), jax.P(None, None, axis_name)),
        axis_names={axis_name},
    )(sequences, *jax.tree.map(lambda x: split.place(x, None), (sinks, masks)))
    return split.resize(out, queries), split.resize(lse, queries, axis=2)


def _is_lopsided(options: Options, keys: int) -> bool:
    """Whether contiguous shards would differ much in work. Under a narrow window they do not."""
    return options.right is not None and (options.left is None or options.left - options.right > keys // 4)


def _hide_padding(inputs: Inputs, masks: Masks, options: Options, multiple: int) -> Masks:
    """Padded queries need no mask: their results are cut off, and their cotangents are 0."""
    (batch, queries, _, _), keys = inputs.query.shape, inputs.key.shape[1]
    causality_hides_it = options.right == 0 and masks.query_offset is None and queries <= keys
    if keys % multiple == 0 or causality_hides_it:
        return masks
    if masks.key_lengths is None:
        return masks._replace(key_lengths=jnp.full((batch,), keys, jnp.int32))
    return masks._replace(key_lengths=jnp.minimum(masks.key_lengths, keys))
