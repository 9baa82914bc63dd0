"""`dot_product_attention` and `explain`."""

import inspect
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxattn.attention import arguments, dispatch, sharding, vjp
from jaxattn.attention.arguments import Call, Integers
from jaxattn.attention.mods import MaskMod, ScoreMod, with_mod_blocks
from jaxattn.attention.sharding import INPUTS, MASKS, RESULT
from jaxattn.attention.vjp import Result
from jaxattn.hardware import current_hardware, hardware_with
from pallas_kernels import cudnn
from pallas_kernels.common.contract import Inputs, Masks


class _Keywords(TypedDict, total=False):
    """What the overloads share, so that a type checker still knows each option."""

    scale: float | jax.Array | None
    is_causal: bool
    query_seq_lengths: Integers | None
    key_value_seq_lengths: Integers | None
    local_window_size: int | tuple[int, int] | None
    implementation: str | None
    query_offset: Integers
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None
    logits_soft_cap: float | None
    sinks: ArrayLike | None
    dropout_rate: float
    dropout_rng: jax.Array | None
    score_mod: ScoreMod | None
    mask_mod: MaskMod | None
    backward: str
    workspace_limit: int | None


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Float[Array, "*batch queries heads value_dim"]: ...
@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[True],
    **options: Unpack[_Keywords],
) -> tuple[Float[Array, "*batch queries heads value_dim"], Float[Array, "*batch queries heads"]]: ...
@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: bool,
    **options: Unpack[_Keywords],
) -> jax.Array | Result: ...
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | jax.Array | None = None,
    is_causal: bool = False,
    query_seq_lengths: Integers | None = None,
    key_value_seq_lengths: Integers | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    query_offset: Integers = 0,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    backward: str = "auto",
    workspace_limit: int | None = None,
) -> jax.Array | Result:
    """softmax(scale * query . key + bias) . value, in the fastest kernel that takes the call.

    The arguments up to `return_residual` mean what they do in `jax.nn.dot_product_attention`.
    A query that sees no key gives 0, and what lies past a stated length reaches nothing.

    Args:
        query: [batch, queries, heads, dim] in float32, bfloat16 or float16. The batch axis is optional.
        key: [batch, keys, kv_heads, dim]; `heads` is a multiple of `kv_heads`.
        value: [batch, keys, kv_heads, value_dim]. The output has its head dim, which may differ from `dim`.
        bias: added to the logits; broadcasts to [batch, heads, queries, keys].
        mask: booleans that broadcast likewise, True where a key is visible.
        scale: 1 / sqrt(dim) by default. May be traced.
        is_causal: query i sees the keys up to `query_offset + i`.
        query_seq_lengths: [batch]; later queries give 0.
        key_value_seq_lengths: [batch]; later keys are hidden.
        local_window_size: how many keys a query sees to the (left, right) of its own position.
        implementation: "hopper", "triton", "turing", "xla", "cudnn" or "auto". None takes
            JAXATTN_IMPLEMENTATION, else "auto".
        return_residual: also return the log-sum-exp, float32 [batch, queries, heads] and differentiable.
        query_offset: an int or [batch], the position of the first query among the keys. May be traced.
        segment_ids: [batch, length], or a (query, key) pair. Only equal ids see each other.
        logits_soft_cap: makes the logits `cap * tanh(scale * query . key / cap)`, before the bias.
        sinks: [heads], logits that join each softmax's denominator.
        dropout_rate: the share of attention weights to drop.
        dropout_rng: the key for dropout. Every family draws the same pattern from it.
        score_mod: `(score, batch, head, query_index, key_index) -> score`, after the soft cap and before the
            bias. It is elementwise `jax.numpy`, and the float arrays that it closes over get gradients.
        mask_mod: `(batch, head, query_index, key_index) -> bool`, True where the key is visible.
        backward: "atomic" adds into the query's gradient in one pass. "workspace" stores the scores'
            gradient and "recompute" forms it twice; both give the same bits on every run, and
            "deterministic" takes the faster of them. "auto" takes JAXATTN_BACKWARD, else the fastest.
        workspace_limit: the bytes that "workspace" may take on one device. None takes
            JAXATTN_WORKSPACE_MB, else 256 MiB.

    Raises:
        InputError: an argument is wrong.
        UnsupportedError: the named implementation cannot take the call, or the workspace is over its limit.
    """
    call = arguments.parse(
        current_hardware(query, key, value),
        query,
        key,
        value,
        bias,
        mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        query_offset=query_offset,
        segment_ids=segment_ids,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_rng=dropout_rng,
        score_mod=score_mod,
        mask_mod=mask_mod,
    )
    request = dispatch.Request.of(implementation, backward, workspace_limit)
    return attend(call, request, jnp.shape(query), return_residual=return_residual)


def explain(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    capability: tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    backward: str = "auto",
    workspace_limit: int | None = None,
    **options: Any,
) -> dispatch.Plan:
    """Says how `dot_product_attention` would run with these arguments, and runs nothing.

    Any array may be a `jax.ShapeDtypeStruct`. `capability=(7, 5)` plans for a card that is not here.

    Raises:
        InputError: an argument is wrong.
        UnsupportedError: as the call itself would.
    """
    refuse_unknown(options)
    leaves, tree = jax.tree.flatten(((query, key, value, bias, mask), options))
    hardware = current_hardware(*leaves) if capability is None else hardware_with(capability)
    abstract = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)}
    request, plans = dispatch.Request.of(implementation, backward, workspace_limit), []

    def trace(arrays: dict[int, jax.Array]) -> None:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, x) for i, x in enumerate(leaves)])
        call = arguments.parse(hardware, *args, **kwargs)
        shard = sharding.one_shard(call.inputs, call.masks)
        needs_lse = return_residual or call.sinks is not None
        plans.append(dispatch.plan(*shard, call.options, request, needs_lse=needs_lse))

    jax.eval_shape(trace, abstract)
    return plans[0]


def refuse_unknown(options: dict[str, Any]) -> None:
    """For a function that passes its `**options` on: the TypeError that naming each would have given."""
    inspect.signature(dot_product_attention).bind(None, None, None, **options)


def attend(call: Call, request: dispatch.Request, shape: tuple[int, ...], *, return_residual: bool) -> Any:
    """Runs a parsed call, and gives its output the leading axes of `shape`, that of the caller's query."""
    shard = sharding.one_shard(call.inputs, call.masks)
    needs_lse = return_residual or call.sinks is not None
    reasons = dispatch.refusals(*shard, call.options, request, needs_lse=needs_lse)
    family = dispatch.choose(reasons, request, call.options.hardware, call.inputs.query.dtype)
    options = dispatch.with_strategy(family, *shard, call.options, request)
    if family != "xla":
        lengths = call.inputs.query.shape[1], call.inputs.key.shape[1]
        call = call._replace(masks=with_mod_blocks(call.masks, options, *lengths))

    def on_shard(inputs: Inputs, sinks: jax.Array | None, masks: Masks) -> tuple[jax.Array, jax.Array | None]:
        inputs, sinks, masks = sharding.vary_in_float32((inputs, sinks, masks))
        if family == "cudnn":  # which brings its own VJP
            return cudnn.attend(inputs, masks, options), None
        return vjp.attend(vjp.Unsplit(family, options), inputs, sinks, masks)

    result = sharding.over_explicit_axes(on_shard, (INPUTS, "h", MASKS), RESULT, *call[:3])
    return as_returned(result, shape, return_residual=return_residual)


def as_returned(result: Result, shape: tuple[int, ...], *, return_residual: bool) -> Any:
    out = result[0].reshape(*shape[:-1], result[0].shape[-1])
    return (out, result[1].swapaxes(1, 2).reshape(shape[:-1])) if return_residual else out
