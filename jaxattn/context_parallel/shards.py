"""The entries for a caller inside `shard_map`, whose arrays are this device's shards."""

import dataclasses
import inspect
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxattn.attention import arguments, dispatch, sharding, vjp
from jaxattn.attention.arguments import Call
from jaxattn.attention.dispatch import Request
from jaxattn.attention.dot_product import as_returned
from jaxattn.attention.mods import with_mod_blocks
from jaxattn.attention.sharding import INPUTS, MASKS, RESULT
from jaxattn.attention.vjp import Result
from jaxattn.context_parallel import ulysses
from jaxattn.context_parallel.all_gather import AllGather
from jaxattn.context_parallel.layouts import LAYOUTS
from jaxattn.context_parallel.partial_sums import Kernels
from jaxattn.context_parallel.ring import MeshLinks, Ring
from jaxattn.errors import InputError
from jaxattn.hardware import current_hardware
from pallas_kernels.common.contract import Inputs, Masks
from pallas_kernels.common.masking import MAX_POSITION
from pallas_kernels.common.varying import vary_like

STRATEGIES = ("ring", "all_gather", "ulysses")

_LENGTHS = ("query_seq_lengths", "key_value_seq_lengths")
_MODS = ("score_mod", "mask_mod")
_PARSED = [
    name for name, x in inspect.signature(arguments.parse).parameters.items() if x.kind == x.KEYWORD_ONLY
]


def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    layout: str = "contiguous",
    implementation: str | None = None,
    return_residual: bool = False,
    backward: str = "auto",
    workspace_limit: int | None = None,
    **options: Any,
) -> Any:
    """Attention over a sequence that is split along `axis_name`. Call it inside `shard_map`.

    Keys and values pass round the ring while the kernels run, and are never whole on one device.

    Args:
        query: this device's [batch, queries, heads, dim].
        key: this device's [batch, keys, kv_heads, dim].
        value: this device's [batch, keys, kv_heads, value_dim].
        axis_name: the mesh axis that splits the sequence.
        layout: "contiguous", or "zigzag" for arrays that went through `to_zigzag`, which balances
            causal work.
        implementation: as in `dot_product_attention`.
        return_residual: likewise.
        backward: likewise.
        workspace_limit: likewise, for each kernel call.
        **options: its other options, less `bias` and `mask`. `segment_ids` are local shards. Lengths,
            windows and `query_offset` are global, and `dropout_rng` is the same on every device of the ring.

    Returns:
        This device's shard of the output, and with `return_residual` that of the log-sum-exp.

    Raises:
        InputError: an argument is wrong.
        UnsupportedError: the named implementation cannot take the call.
    """
    check_options("ring", options)  # the further keywords of `attend_shards` are not public
    return attend_shards(
        query,
        key,
        value,
        axis_name=axis_name,
        strategy="ring",
        layout=layout,
        implementation=implementation,
        return_residual=return_residual,
        backward=backward,
        workspace_limit=workspace_limit,
        **options,
    )


def attend_shards(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    strategy: str,
    layout: str,
    batch_axis_name: Hashable | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    backward: str = "auto",
    workspace_limit: int | None = None,
    **options: Any,
) -> Any:
    """`ring_attention` for any strategy. With `batch_axis_name`, dropout counts batch rows globally."""
    check_options(strategy, options)
    if layout not in LAYOUTS:
        raise InputError(f"layout is {layout!r}; use one of {', '.join(LAYOUTS)}.")
    call = _parse_shards(query, key, value, _axis_size("axis_name", axis_name), layout, options)
    if batch_axis_name is not None and _axis_size("batch_axis_name", batch_axis_name) > 1:
        first_batch = lax.axis_index(batch_axis_name) * call.inputs.query.shape[0]
        call = arguments.with_first_batch(call, first_batch, options.get("dropout_rng"))
    request = Request.of(implementation, backward, workspace_limit)
    result = attend_call(call, axis_name, strategy, request, zigzag=layout == "zigzag")
    return as_returned(result, jnp.shape(query), return_residual=return_residual)


def check_options(strategy: str, options: dict[str, Any]) -> None:
    if strategy not in STRATEGIES:
        raise InputError(f"strategy is {strategy!r}; use one of {', '.join(STRATEGIES)}.")
    for name, value in options.items():
        if name in ("bias", "mask"):
            if value is not None:
                raise InputError(
                    f"Context parallelism takes no {name}, which would span all queries and keys; "
                    "describe the mask with is_causal, local_window_size, lengths, segment_ids or mask_mod."
                )
        elif name not in _PARSED:
            known = ", ".join(
                sorted([*_PARSED, "implementation", "return_residual", "backward", "workspace_limit"])
            )
            raise InputError(f"Context parallelism has no option {name!r}; it takes {known}.")


def attend_call(call: Call, axis_name: Hashable, strategy: str, request: Request, *, zigzag: bool) -> Result:
    """`call` holds shards of the inputs and the segment ids, and is otherwise global."""
    count = lax.axis_size(axis_name)

    def run(call: Call) -> Result:
        passes, masks = _passes(call, axis_name, strategy, request, zigzag=zigzag), call.masks
        if isinstance(passes, vjp.Unsplit) and passes.family != "xla":
            masks = with_mod_blocks(masks, call.options, call.inputs.query.shape[1], call.inputs.key.shape[1])
        return vjp.attend(passes, call.inputs, call.sinks, masks)

    def on_this_device(inputs: Inputs, sinks: jax.Array | None, masks: Masks) -> Result:
        if count > 1:
            inputs = vary_like(inputs, lax.axis_index(axis_name))
        # Sinks and masks are cast later: as residuals, their casts could not leave a nested shard_map.
        local = Call(vary_like(inputs, (inputs, sinks, masks)), sinks, masks, call.options)
        if strategy != "ulysses" or count == 1:
            return run(local)
        exchange = ulysses.Exchange.of(inputs, axis_name, zigzag=zigzag)
        return exchange.split_by_sequence(run(exchange.split_by_heads(local)))

    return sharding.over_explicit_axes(on_this_device, (INPUTS, "h", MASKS), RESULT, *call[:3])


def _passes(call: Call, axis_name: Hashable, strategy: str, request: Request, *, zigzag: bool) -> vjp.Passes:
    count, inputs, options = lax.axis_size(axis_name), call.inputs, call.options
    if strategy == "all_gather":  # a family may refuse the size of the gathered keys
        key, value = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((len(x), x.shape[1] * count, *x.shape[2:]), x.dtype), inputs[1:3]
        )
        inputs = inputs._replace(key=key, value=value)
    reasons = dispatch.refusals(inputs, call.masks, options, request)
    kernels = Kernels(dispatch.choose(reasons, request, options.hardware, inputs.query.dtype), request)
    if count == 1 or strategy == "ulysses":
        return vjp.Unsplit(
            kernels.family, dispatch.with_strategy(kernels.family, inputs, call.masks, options, request)
        )
    if options.has_slope and request.backward not in ("atomic", "workspace"):
        options = dataclasses.replace(options, backward="recompute")  # as every piece will choose
    if strategy == "all_gather":
        return AllGather(kernels, options, axis_name, zigzag)
    return Ring(kernels, options, MeshLinks(axis_name), zigzag)


def _axis_size(argument: str, axis_name: Hashable) -> int:
    try:
        return lax.axis_size(axis_name)
    except NameError:
        manual = jax.sharding.get_abstract_mesh().manual_axes
        found = f"the enclosing shard_map has the axes {manual}" if manual else "this is outside shard_map"
        raise InputError(
            f"{argument} is {axis_name!r}, but {found}. Call this inside a shard_map over that axis, "
            "or give global arrays to context_parallel_attention."
        ) from None


def _parse_shards(query: Any, key: Any, value: Any, count: int, layout: str, options: dict[str, Any]) -> Call:
    others = {name: x for name, x in options.items() if name not in (*_LENGTHS, *_MODS)}
    call = arguments.parse(current_hardware(query, key, value), query, key, value, **others)
    call = arguments.with_mods(
        call, options.get("score_mod"), options.get("mask_mod"), options.get("query_offset"), count
    )
    lengths = []  # which are global
    for name, x, argument in zip(
        ("query", "key"), (call.inputs.query, call.inputs.key), _LENGTHS, strict=True
    ):
        batch, length = x.shape[:2]
        if layout == "zigzag" and count > 1 and length % 2:
            fitting = " or ".join(str(n * count) for n in (length - 1, length + 1) if n)
            raise InputError(
                f"A zigzag shard is two equal chunks, but {name} has {length} positions on each of {count} "
                f"devices, {length * count} in all; the nearest global length that would fit: {fitting}."
            )
        if length * count > MAX_POSITION:
            raise InputError(f"{name} has {length * count} positions in all; keep it below 2**30.")
        lengths.append(arguments.lengths(argument, options.get(argument), batch, length * count))
    return call._replace(masks=call.masks._replace(query_lengths=lengths[0], key_lengths=lengths[1]))
