"""The backward pass: two kernels that each form S and dP, so nothing is added up across programs.

    bwd_dq     a program keeps Q and dO, and K and V stream past it: three products
    bwd_dkdv   it keeps K and V, and the Q and dO of each head in the group stream past it: four products

The second works on transposed scores, so P and dS leave one product just as the next one takes them.
"""

import functools

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.common import softmax
from pallas_kernels.common.contract import Inputs, Masks, Options, Upstream
from pallas_kernels.common.masking import Index
from pallas_kernels.common.varying import vary_like
from pallas_kernels.mosaic import fragments, operands
from pallas_kernels.mosaic.fragments import LOG2E, STRIP, along_rows, zeros
from pallas_kernels.mosaic.operands import kv_head
from pallas_kernels.mosaic.refs import Ref
from pallas_kernels.mosaic.scores import ScoreTile, forms_logits
from pallas_kernels.turing import products
from pallas_kernels.turing.bwd_dbias import bwd_dbias
from pallas_kernels.turing.mainloop import Mainloop, Program

type Sums = tuple[jax.Array, jax.Array]  # dK and dV, or dQ and how often it holds the keys' centre


def backward(
    inputs: Inputs, masks: Masks, options: Options, upstream: Upstream, out_dtype: DTypeLike
) -> Inputs:
    (batch, _, heads, _), kv_heads = inputs.query.shape, inputs.key.shape[2]
    # Fused into `Stacked.of`, delta's sum would run several times slower.
    lse, delta = lax.optimization_barrier(softmax.backward_rows(upstream))
    per_query = {"lse": lse if forms_logits(options, inputs.bias) else lse * LOG2E, "delta": delta}
    per_query |= operands.lse_remainder(upstream)
    arrays = *inputs[:3], upstream.d_out.astype(inputs.query.dtype)
    like_query, like_key, like_value = (jax.ShapeDtypeStruct(x.shape, out_dtype) for x in inputs[:3])
    loop_of = functools.partial(Mainloop.of, inputs, masks, options, per_query=per_query)

    over_keys = loop_of("bwd_dq", per_query=per_query | operands.centre_slope(upstream))
    d_query = over_keys.run(_bwd_dq, (*arrays, upstream.centre), like_query, (batch, heads))
    d_key, d_value = loop_of("bwd_dkdv", transposed=True).run(
        _bwd_dkdv, arrays, (like_key, like_value), (batch, kv_heads)
    )
    d_bias = None if inputs.bias is None else bwd_dbias(inputs.bias, arrays, loop_of)
    return vary_like(Inputs(d_query, d_key, d_value, d_bias), (inputs, masks, upstream))


def _bwd_dq(
    program: Program, query: Ref, key: Ref, value: Ref, d_out: Ref, centre: Ref, d_query: Ref
) -> None:
    batch, head, dim = program.batch, program.head, key.shape[3]
    queries, d_outs = program.keep(batch, head, query, d_out)

    def step(sums: Sums, block: ScoreTile, keys: Ref, values: Ref) -> Sums:
        logits, slope = block.masked_logits(products.multiply(queries, keys, transposed=True))
        d_weights = products.multiply(d_outs, values, transposed=True)
        d_logits = block.d_logits(block.weights(logits), *block.drop(d_weights))
        d_scores = block.times_slope(d_logits, slope)
        rounded = d_scores.astype(keys.dtype)
        factors = rounded.astype(np.float32)
        if slope is not None:
            factors += d_logits * block.per_query("centre_slope") - d_scores
        return products.multiply(rounded, keys, sums[0]), sums[1] + fragments.strip_sums(factors)

    streamed, rows = [x.at[batch, :, kv_head(head, query, key)] for x in (key, value)], program.tiles.rows
    total, factors = program.fold(batch, head, streamed, step, (zeros(rows, dim), zeros(rows, STRIP)))
    total -= along_rows(factors.sum(1), dim) * fragments.load_centre(centre.at[batch, head], rows)
    program.store(d_query, total * program.options.scale)


def _bwd_dkdv(
    program: Program, query: Ref, key: Ref, value: Ref, d_out: Ref, results: tuple[Ref, Ref]
) -> None:
    batch, group, options = program.batch, query.shape[2] // key.shape[2], program.options
    keys, values = program.keep(batch, program.head, key, value)

    def step(sums: Sums, block: ScoreTile, queries: Ref, d_outs: Ref) -> Sums:
        logits, slope = block.masked_logits(products.multiply(keys, queries, transposed=True))
        d_weights = products.multiply(values, d_outs, transposed=True)
        kept, d_weights = block.drop(weights := block.weights(logits), d_weights)
        d_logits = block.d_logits(weights, d_weights)
        d_scores = block.times_slope(d_logits, slope)
        d_values = products.multiply(kept.astype(d_outs.dtype), d_outs, sums[1])
        return products.multiply(d_scores.astype(queries.dtype), queries, sums[0]), d_values

    def add_head(member: Index, sums: Sums) -> Sums:
        head = program.head * group + member
        return program.fold(batch, head, [x.at[batch, :, head] for x in (query, d_out)], step, sums)

    empty = zeros(program.tiles.rows, key.shape[3]), zeros(program.tiles.rows, value.shape[3])
    d_keys, d_values = lax.fori_loop(np.int32(0), np.int32(group), add_head, empty)
    program.store(results[0], d_keys * options.scale)
    program.store(results[1], d_values * (1 / (1 - options.dropout_rate)))
