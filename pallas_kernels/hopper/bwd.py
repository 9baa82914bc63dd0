"""The backward pass, put together from its kernels.

    atomic      `bwd_dkdv` also adds to dQ, in an order that varies, as FlashAttention does: five products
    workspace   `bwd_dkdv` also stores dS, and `bwd_dq_workspace` forms dQ from it: five products
    recompute   `bwd_dq` forms S and dP again for dQ: seven products

A bias's gradient has a kernel of its own, `bwd_dbias`, which XLA drops when nothing asks for it.
Heads wider than 256 have only `bwd_wide`.
"""

import jax
from jax.typing import DTypeLike

from pallas_kernels.common.contract import Inputs, Masks, Options, Upstream
from pallas_kernels.common.varying import vary_like
from pallas_kernels.hopper.bwd_dbias import bwd_dbias
from pallas_kernels.hopper.bwd_dkdv import bwd_dkdv
from pallas_kernels.hopper.bwd_dq import bwd_dq
from pallas_kernels.hopper.bwd_dq_workspace import bwd_dq_workspace
from pallas_kernels.hopper.bwd_operands import BackwardCall
from pallas_kernels.hopper.bwd_wide import bwd_wide


def backward(
    inputs: Inputs, masks: Masks, options: Options, upstream: Upstream, out_dtype: DTypeLike
) -> Inputs:
    call, results = run_kernels(BackwardCall.of(inputs, masks, options, upstream), out_dtype)

    def finished(name: str) -> jax.Array:
        _, length, _, dim = getattr(inputs, name).shape
        return results[name][:, :length, :, :dim].astype(out_dtype)

    d_bias = None if inputs.bias is None else bwd_dbias(call, inputs.bias)
    gradients = Inputs(finished("query"), finished("key"), finished("value"), d_bias)
    return vary_like(gradients, (inputs, masks, upstream))


def run_kernels(call: BackwardCall, out_dtype: DTypeLike) -> tuple[BackwardCall, dict[str, jax.Array]]:
    """The call with its delta complete, and what the kernels gave."""
    if call.dims.is_wide:
        return call, {name: bwd_wide(call, name, out_dtype) for name in ("query", "key", "value")}
    results = {}
    if call.options.backward == "recompute":
        results = bwd_dq(call, out_dtype)
        if call.out:
            call = call._replace(out=[], delta=results.pop("delta")[:, :, : call.delta.shape[2]])
    of_keys, keys_of_a_tile = bwd_dkdv(call, out_dtype, {} if call.packing is None else results)
    if call.options.backward == "atomic":
        of_keys["query"] *= call.options.scale
    if call.options.backward == "workspace":
        results["query"] = bwd_dq_workspace(call, of_keys["d_scores"], keys_of_a_tile, out_dtype)
    return call, results | of_keys
