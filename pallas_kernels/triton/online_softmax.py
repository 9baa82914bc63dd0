"""A softmax over blocks of keys that come one by one, for the forward pass and for decoding.

`row_max` is each row's largest logit so far, in base 2 unless `call.forms_logits`. It starts at the lowest
float and not at -inf, so a row that has seen nothing needs no special case.
"""

import numpy as np
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pallas_kernels.triton.products import Parts, scaled, zeros
from pallas_kernels.triton.scores import LOG2E

LOWEST = constexpr(float(np.finfo(np.float32).min))
HIDDEN = constexpr(float("-inf"))


@triton.jit
def start(call: constexpr) -> tuple[Parts, tensor, tensor]:
    """The weighted values, `row_max` and the sum of the weights."""
    return (
        zeros(call.tiles.queries, call.layouts.value),
        tl.full((call.tiles.queries,), LOWEST, tl.float32),
        tl.full((call.tiles.queries,), 0, tl.float32),
    )


@triton.jit
def after_sinks(sinks: tensor, call: constexpr) -> tuple[tensor, tensor]:
    """`row_max` and the sum of the weights of rows that have seen only these logits, which may be -inf."""
    if not call.forms_logits:
        sinks *= LOG2E
    return tl.where(sinks == HIDDEN, LOWEST, sinks), tl.where(sinks == HIDDEN, 0.0, 1.0)


@triton.jit
def advance(
    x: tensor, values: Parts, row_max: tensor, row_sum: tensor, call: constexpr
) -> tuple[tensor, Parts, tensor, tensor]:
    """A block's weights from its logits, or its scores. The caller adds their product to `values`."""
    if call.forms_logits:
        new_max = tl.maximum(row_max, tl.max(x, 1))
        weights, rescale = tl.exp2((x - new_max[:, None]) * LOG2E), tl.exp2((row_max - new_max) * LOG2E)
    else:
        new_max = tl.maximum(row_max, tl.max(x, 1) * call.folded_scale)
        weights, rescale = tl.exp2(x * call.folded_scale - new_max[:, None]), tl.exp2(row_max - new_max)
    return weights, scaled(values, rescale[:, None]), new_max, row_sum * rescale + tl.sum(weights, 1)


@triton.jit
def finish(values: Parts, row_max: tensor, row_sum: tensor, call: constexpr) -> tuple[Parts, tensor, tensor]:
    """Out, and the two summands of lse."""
    out = scaled(values, tl.where(row_sum == 0, 0.0, call.boost / row_sum)[:, None])
    return out, row_max if call.forms_logits else row_max * (1 / LOG2E), tl.log(row_sum)
