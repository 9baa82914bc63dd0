"""The backward pass, put together from its kernels.

    recompute   `bwd_dkdv` gives dK and dV, and `bwd_dq` forms S and dP again for dQ: seven products
    atomic      `bwd_dkdv` also adds to dQ, in an order that varies: five products
    workspace   `bwd_dkdv` also stores dS, and `bwd_dq` forms dQ from it: five products

A bias's gradient has a kernel of its own, `bwd_dbias`, which XLA drops when nothing asks for it.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.common import softmax
from pallas_kernels.common.contract import Inputs, Masks, Options, Upstream, workspace_shape
from pallas_kernels.triton.bwd_dbias import bwd_dbias
from pallas_kernels.triton.bwd_delta import with_delta
from pallas_kernels.triton.bwd_dkdv import attention_bwd_dkdv
from pallas_kernels.triton.bwd_dq import attention_bwd_dq
from pallas_kernels.triton.launch import Arrays, Launch
from pallas_kernels.triton.operands import operands_of, whole_tiles
from pallas_kernels.triton.params import LOG2E, Params
from pallas_kernels.triton.tile_scheduler import visits_of_tiles

# With fewer than this, a group's heads go to several programs, whose float32 sums XLA adds up.
PROGRAMS_A_MULTIPROCESSOR = 3


def backward(
    inputs: Inputs, masks: Masks, options: Options, upstream: Upstream, out_dtype: DTypeLike
) -> Inputs:
    call = Params.of("bwd_dkdv", inputs, masks, options)
    if inputs.query.dtype == jnp.float32 and upstream.out is not None:
        upstream = with_delta(upstream, inputs, masks, options)
    lse, delta = map(whole_tiles, softmax.backward_rows(upstream))
    operands = operands_of(inputs, masks, options)
    operands |= {
        "d_out": upstream.d_out,
        "lse": lse if call.forms_logits else lse * LOG2E,
        "lse_remainder": jax.tree.map(lambda x: whole_tiles(x * LOG2E), upstream.lse_remainder),
        "delta": delta,
        "centre": upstream.centre,
        "centre_slope": jax.tree.map(whole_tiles, upstream.centre_slope),
    }
    results = _bwd_dkdv(call, inputs, masks, options, operands, out_dtype)
    if options.backward == "atomic":
        d_query = (results["d_query"] * options.scale).astype(out_dtype)
    else:
        d_query = _bwd_dq(inputs, masks, options, operands | results, out_dtype)
    d_bias = None if inputs.bias is None else bwd_dbias(inputs.bias, inputs, masks, options, operands)
    return Inputs(d_query, results["d_key"], results["d_value"], d_bias)


def _bwd_dkdv(
    call: Params,
    inputs: Inputs,
    masks: Masks,
    options: Options,
    operands: dict[str, Any],
    out_dtype: DTypeLike,
) -> Arrays:
    batch, keys, kv_heads, _ = inputs.key.shape
    wanted = PROGRAMS_A_MULTIPROCESSOR * options.hardware.multiprocessors
    unshared = batch * kv_heads * call.key_tiles
    shares = next(
        (n for n in range(1, call.group) if call.group % n == 0 and n * unshared >= wanted), call.group
    )
    dtype = out_dtype if shares == 1 else jnp.float32
    shapes = {
        name: jax.ShapeDtypeStruct((batch, keys, kv_heads * shares, x.shape[3]), dtype)
        for name, x in (("d_key", inputs.key), ("d_value", inputs.value))
    }
    if options.backward == "atomic":
        shapes["d_query"] = jax.ShapeDtypeStruct(inputs.query.shape, jnp.float32)
    elif options.backward == "workspace":
        shapes["workspace"] = jax.ShapeDtypeStruct(workspace_shape(inputs), inputs.query.dtype)
    call = dataclasses.replace(call, heads_a_program=call.group // shares)
    zeroed = ["d_query"] if "d_query" in shapes else []
    launch = Launch(attention_bwd_dkdv, call, options.hardware, shares * unshared, shapes, zeroed)
    operands = operands | {"visits": visits_of_tiles(masks, options, call)}
    results = {}
    if call.tiles.apart:
        results = dataclasses.replace(launch, results={"d_value": shapes.pop("d_value")}, zeroed=())(operands)
    results |= dataclasses.replace(launch, results=shapes)(operands)
    if shares > 1:
        for name in ("d_key", "d_value"):
            by_share = results[name].reshape(batch, keys, kv_heads, shares, results[name].shape[3])
            results[name] = by_share.sum(3).astype(out_dtype)
    return results


def _bwd_dq(
    inputs: Inputs, masks: Masks, options: Options, operands: dict[str, Any], out_dtype: DTypeLike
) -> jax.Array:
    call = Params.of("bwd_dq", inputs, masks, options)
    shapes = {"d_query": jax.ShapeDtypeStruct(inputs.query.shape, out_dtype)}
    programs = call.batch * call.heads * call.query_tiles
    launch = Launch(attention_bwd_dq, call, options.hardware, programs, shapes)
    return launch(operands | {"visits": visits_of_tiles(masks, options, call)})["d_query"]
