"""The backward pass, put together from its kernels.

    atomic      `bwd_dkdv` also adds to dQ, in an order that varies, as FlashAttention does: five products
    workspace   `bwd_dkdv` also stores dS, and `bwd_dq_workspace` forms dQ from it: five products
    recompute   `bwd_dq` forms S and dP again for dQ: seven products

A bias's gradient has a kernel of its own, `bwd_dbias`, which XLA drops when nothing asks for it.
Heads wider than 256 have only `bwd_wide`.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.common.contract import Inputs, Masks, Options, Upstream
from pallas_kernels.common.varying import vary_like
from pallas_kernels.hopper import atomic_sums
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
    d_bias = None if inputs.bias is None else bwd_dbias(call, inputs.bias)
    gradients = (_finished(results, inputs, name, out_dtype) for name in ("query", "key", "value"))
    return vary_like(Inputs(*gradients, d_bias), (inputs, masks, upstream))  # type: ignore[call-arg]


def backward_into(
    inputs: Inputs, masks: Masks, options: Options, upstream: Upstream, sums: jax.Array | None, first_row: int
) -> Inputs:
    """The atomic `backward` in float32, for a caller that adds up the dQ of several calls.

    Its query's gradient is `sums` with this call's added from `first_row`, for `summed_d_query` to finish.
    """
    call = BackwardCall.of(inputs, masks, options, upstream)
    results, _ = bwd_dkdv(call, jnp.float32, {}, atomic_sums.Given(sums, first_row))
    d_key, d_value = (_finished(results, inputs, name, jnp.float32) for name in ("key", "value"))
    # Inside `shard_map` the sums are not marked as varying until then, since Pallas would refuse their ref.
    return Inputs(results["query"], *vary_like((d_key, d_value), (inputs, masks, upstream)))


def summed_d_query(sums: jax.Array, query: jax.Array, options: Options) -> jax.Array:
    return vary_like(atomic_sums.in_rows(sums, query.shape) * options.scale, query)


def _finished(results: dict[str, jax.Array], inputs: Inputs, name: str, dtype: DTypeLike) -> jax.Array:
    _, length, _, dim = getattr(inputs, name).shape
    return results[name][:, :length, :, :dim].astype(dtype)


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
