"""`context_parallel_attention`: pads, shards and balances global arrays, and undoes it on the result."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh
from jax.typing import ArrayLike

from jaxattn.attention import arguments, dispatch
from jaxattn.attention.arguments import Call
from jaxattn.attention.dot_product import as_returned
from jaxattn.attention.sharding import MASKS, map_layouts
from jaxattn.attention.vjp import Result
from jaxattn.context_parallel.layouts import gather_zigzag, scatter_zigzag
from jaxattn.context_parallel.shards import attend_call, check_options
from jaxattn.context_parallel.split import Split
from jaxattn.errors import InputError
from jaxattn.hardware import current_hardware
from pallas_kernels.common.contract import Inputs, Masks, Options

# Layouts as in `jaxattn.attention.sharding`, with s for the sequence.
SEQUENCES: Any = Inputs("bsh", "bsk", "bsk"), "bs", "bs"  # type: ignore[arg-type]
RESULT = "bsh", "bhs"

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
    backward: str = "auto",
    workspace_limit: int | None = None,
    **options: Any,
) -> Any:
    """`dot_product_attention`, with the sequence split over one axis of a mesh.

    Arrays are global, in natural order and of any length. A batch or heads that are split over the
    mesh's other axes stay so. Under `jit`, a kernel cannot learn what an Auto axis splits; it takes the
    axes before `axis_name` for the batch, and those after it for the heads.

    Args:
        query: [batch, queries, heads, dim].
        key: [batch, keys, kv_heads, dim].
        value: [batch, keys, kv_heads, value_dim].
        mesh: its axes may be Auto or Explicit.
        axis_name: the axis to split the sequence over.
        strategy: "ring" passes keys and values from device to device. "all_gather" gives each device
            all of them. "ulysses" gives each the whole sequence for some of the heads.
        implementation: as in `dot_product_attention`.
        return_residual: likewise.
        backward: likewise.
        workspace_limit: likewise, for each kernel call on a device.
        **options: its other options, less `bias` and `mask`.

    Raises:
        InputError: an argument is wrong, or ulysses cannot split the heads over the axis.
        UnsupportedError: the named implementation cannot take the call.
    """
    check_options(strategy, options)
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise InputError(f"mesh is a {type(mesh).__name__}; pass a mesh, such as one from jax.make_mesh.")
    if axis_name not in mesh.axis_names:
        raise InputError(f"axis_name is {axis_name!r}; pass one of the mesh's axes, {mesh.axis_names}.")
    if axis_name in jax.sharding.get_abstract_mesh().manual_axes:
        raise InputError(f"This is inside a shard_map over {axis_name!r}; call ring_attention on the shards.")
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        hardware = current_hardware()
    call = arguments.parse(hardware, query, key, value, **options)
    split = Split.of(mesh, axis_name, call.inputs)
    request = dispatch.Request.of(implementation, backward, workspace_limit)
    if not _xla_can_partition(call, strategy, request):
        split = split.with_auto_axes(call.inputs, count_for_heads=split.count if strategy == "ulysses" else 1)
    result = _attend(split, strategy, request, call.options, *call[:3])
    return as_returned(result, jnp.shape(query), return_residual=return_residual)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _attend(
    split: Split,
    strategy: str,
    request: dispatch.Request,
    options: Options,
    inputs: Inputs,
    sinks: jax.Array | None,
    masks: Masks,
) -> Result:
    axis_name, queries = split.axis_name, inputs.query.shape[1]
    zigzag = split.count > 1 and strategy != "ulysses" and _is_lopsided(options, inputs.key.shape[1])
    multiple = split.count * (2 if zigzag else 1)
    sequences = map_layouts(
        lambda layout, x: split.place(layout, x, -(-x.shape[1] // multiple) * multiple),
        SEQUENCES,
        (inputs, masks.query_segments, masks.key_segments),
    )
    masks = _hide_padding(inputs, masks, options, multiple)._replace(query_segments=None, key_segments=None)
    operands = sequences, *map_layouts(split.place, ("h", MASKS), (sinks, masks))

    def on_shards(sequences: Sequences, sinks: jax.Array | None, masks: Masks) -> Result:
        sequences = split.cut.with_own_heads(sequences[0]), *sequences[1:]
        if zigzag:
            sequences = jax.tree.map(functools.partial(scatter_zigzag, axis_name=axis_name), sequences)
        inputs, query_segments, key_segments = sequences
        masks = masks._replace(query_segments=query_segments, key_segments=key_segments)
        call = Call(inputs, sinks, masks, options)
        out, lse = attend_call(call, axis_name, strategy, request, zigzag=zigzag)
        if zigzag:
            out = gather_zigzag(out, axis_name)
            lse = gather_zigzag(lse.swapaxes(1, 2), axis_name).swapaxes(1, 2)
        return out, lse

    # The Explicit axes go into the same shard_map: JAX cannot pass every residual out of a nested one.
    out, lse = jax.shard_map(
        on_shards,
        mesh=split.mesh,
        in_specs=map_layouts(
            lambda layout, x: split.spec(layout, x.shape), (SEQUENCES, "h", MASKS), operands
        ),
        out_specs=tuple(map(split.spec, RESULT)),
        axis_names=split.manual_axes,
    )(*operands)
    return split.place(RESULT[0], out, queries), split.place(RESULT[1], lse, queries)


def _xla_can_partition(call: Call, strategy: str, request: dispatch.Request) -> bool:
    """Inside a shard_map, XLA gathers the operands of a kernel or an all-to-all over the Auto axes."""
    one_token = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, 1, *x.shape[2:]), x.dtype), call.inputs)
    reasons = dispatch.refusals(one_token, call.masks, call.options, request)
    return dispatch.select(reasons, request, call.options.hardware) == "xla" and strategy != "ulysses"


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
