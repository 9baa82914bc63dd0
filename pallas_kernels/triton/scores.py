"""What happens to each query-key pair between the products: scale, soft cap, bias, masks and dropout.

Every kernel shares it. Most hold queries as rows, and one keys, which `call.transposed` says.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor
from triton.language.extra import libdevice

from pallas_kernels.common import dropout
from pallas_kernels.triton import params
from pallas_kernels.triton.mods import evaluate
from pallas_kernels.triton.operands import Head

LOG2E = constexpr(params.LOG2E)
FIRST_MULTIPLIER, SECOND_MULTIPLIER = (constexpr(int(x)) for x in dropout.MULTIPLIERS)


@triton.jit
def positions(first_query: tensor, first_key: tensor, call: constexpr) -> tuple[tensor, tensor]:
    """The indices of a block's queries and keys: the `block` of the functions below."""
    return first_query + tl.arange(0, call.tiles.queries), first_key + tl.arange(0, call.tiles.keys)


@triton.jit
def per_query(x: tensor, call: constexpr) -> tensor:
    return x[None, :] if call.transposed else x[:, None]


@triton.jit
def per_key(x: tensor, call: constexpr) -> tensor:
    return x[:, None] if call.transposed else x[None, :]


@triton.jit
def load_block(start: tensor, layout: constexpr, block: tl.tuple, call: constexpr) -> tensor:
    """Of [queries, keys]. A broadcast axis stays 1 long."""
    queries, keys = block
    if layout.row == 0:
        x = per_key(tl.load(start + keys * layout.column, keys < call.keys, 0), call)
    elif layout.column == 0:
        x = per_query(tl.load(start + queries * layout.row, queries < call.queries, 0), call)
    else:
        inside = per_query(queries < call.queries, call) & per_key(keys < call.keys, call)
        x = tl.load(start + (per_query(queries, call) * layout.row + per_key(keys, call)), inside, 0)
    return x


@triton.jit
def logits_of(scores: tensor, head: Head, block: tl.tuple, call: constexpr) -> tuple[tensor, tensor]:
    """And their slope by the scaled scores."""
    slope = 1.0
    if call.soft_cap is None:
        logits = scores * call.scale
    else:
        squashed = libdevice.tanh(scores * (call.scale / call.soft_cap))
        logits, slope = squashed * call.soft_cap, 1 - squashed * squashed
    if call.score_mod.result is not None:
        values = evaluate(call.score_mod, logits, head, block, call)
        logits = tl.broadcast_to(values[call.score_mod.result], scores.shape)
        if call.score_mod.slope is not None:
            slope = values[call.score_mod.slope] * slope
    if call.layouts.bias is not None:
        logits += load_block(head.bias, call.layouts.bias, block, call).to(tl.float32)
    return logits, slope


@triton.jit
def hide(x: tensor, fill: constexpr, head: Head, block: tl.tuple, call: constexpr) -> tensor:
    queries, keys = block
    last_key = tl.where(queries < head.queries, tl.minimum(queries + head.highest, head.keys - 1), -1)
    visible = per_key(keys, call) <= per_query(last_key, call)
    if call.windowed:
        visible &= per_key(keys, call) >= per_query(queries + head.lowest, call)
    if call.layouts.query_segments is not None:
        of_queries, of_keys = tl.load(head.query_segments + queries), tl.load(head.key_segments + keys)
        visible &= per_query(of_queries, call) == per_key(of_keys, call)
    if call.layouts.mask is not None:
        visible &= load_block(head.mask, call.layouts.mask, block, call) != 0
    if call.mask_mod.result is not None:
        visible &= evaluate(call.mask_mod, x, head, block, call)[call.mask_mod.result]
    return tl.where(visible, x, fill)


@triton.jit
def hide_if(
    masked: tensor, x: tensor, fill: constexpr, head: Head, block: tl.tuple, call: constexpr
) -> tensor:
    hidden = x
    if masked:
        hidden = hide(x, fill, head, block, call)
    # Triton cannot see through a branch that one product feeds the next, and would send the tile through
    # shared memory. This choice shows it, and compiles to nothing. Fewer rows than the dim gain nothing.
    return tl.where(masked, hidden, x) if x.shape[0] >= call.widest else hidden


@triton.jit
def drop(x: tensor, head: Head, block: tl.tuple, call: constexpr) -> tensor:
    """Zeroes the pairs that `dropout.keeps` does not. The caller scales the rest up."""
    if call.layouts.query_words is not None:
        queries, keys = block
        of_queries, of_keys = tl.load(head.query_words + queries), tl.load(head.key_words + keys)
        mixed = (per_query(of_queries, call) ^ per_key(of_keys, call)) * FIRST_MULTIPLIER
        x = tl.where((mixed ^ (mixed >> 15)) * SECOND_MULTIPLIER >= call.dropout_threshold, x, 0.0)
    return x


@triton.jit
def weights_of(
    scores: tensor, lse: tensor, masked: tensor, head: Head, block: tl.tuple, call: constexpr
) -> tuple[tensor, tensor]:
    """P from the saved lse, which is in base 2 unless `call.forms_logits`; and the logits' slope."""
    if call.forms_logits:
        logits, slope = logits_of(scores, head, block, call)
        shifted = (logits - per_query(lse, call)) * LOG2E
        if call.layouts.lse_remainder is not None:
            shifted -= per_query(tl.load(head.lse_remainder + block[0]), call)
        weights = tl.exp2(shifted)
    else:
        weights, slope = tl.exp2(scores * call.folded_scale - per_query(lse, call)), 1.0
    weights = hide_if(masked, weights, 0.0, head, block, call)
    if call.score_mod.slope is not None:  # it may be NaN where hidden
        slope = tl.where(weights == 0, 0.0, slope)
    return weights, slope


@triton.jit
def d_logits_of(
    weights: tensor, d_weights: tensor, delta: tensor, head: Head, block: tl.tuple, call: constexpr
) -> tensor:
    return weights * (drop(d_weights, head, block, call) * call.boost - per_query(delta, call))
