"""Both passes on the packed result of a QKV projection: they read it in place, and write one gradient."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.contract import Inputs, Masks, Options, Outputs, Upstream
from pallas_kernels.common.varying import vary_like
from pallas_kernels.hopper import fwd
from pallas_kernels.hopper.bwd import run_kernels
from pallas_kernels.hopper.bwd_operands import BackwardCall
from pallas_kernels.hopper.memory import stored_shape
from pallas_kernels.hopper.packing import Packing
from pallas_kernels.hopper.tiles import Dims
from pallas_kernels.mosaic.fragments import ROWS


def refusal(packed: jax.Array) -> str | None:
    """Of a call that the family takes: why its operands would have to be copied after all."""
    dim = packed.shape[3]
    if Dims(dim, dim).is_wide:
        return "the gradients of wide heads come from a kernel each"
    if Dims(dim, dim).splits_keys and stored_shape(packed.shape, slabs=0) != packed.shape:
        return f"at head dim {dim} gradients may leave straight from registers, which needs whole tiles"
    if packed.size >= 2**31:
        return f"it takes fewer than 2**31 elements an array, not {packed.size}"
    return None


def forward(
    packed: jax.Array, kv_heads: int, masks: Masks, options: Options, with_remainder: bool
) -> Outputs:
    packing = Packing(packed.shape[2] - 2 * kv_heads, kv_heads)
    return fwd.forward(Inputs(**packing.parts(packed)), masks, options, packed.dtype, with_remainder)


def backward(
    packed: jax.Array,
    kv_heads: int,
    masks: Masks,
    options: Options,
    upstream: Upstream,
    *,
    wants_sums: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """The gradient, and its float32 sum over batch and length if the kernels can form that on their way."""
    *_, all_heads, dim = packed.shape
    packing = Packing(all_heads - 2 * kv_heads, kv_heads, wants_sums and dim <= ROWS)
    inputs = Inputs(**packing.parts(packed))
    call = BackwardCall.of(inputs, masks, options, upstream, packing)
    _, results = run_kernels(call, packed.dtype)
    gradient, sums = results.get("packed"), results.get("sums")
    if sums is not None:
        sums = sums.sum((0, 1))[:, :dim]
    if gradient is None:  # all three were added up in global memory
        gradient = jnp.concatenate(
            [results[x].astype(packed.dtype) for x in ("query", "key", "value")], axis=2
        )
    elif (d_query := results.get("query")) is not None:  # the other heads are in place
        gradient = lax.dynamic_update_slice_in_dim(gradient, d_query.astype(packed.dtype), 0, axis=2)
        if sums is not None:
            # Like the kernels, sum what is stored. XLA would skip the rounding here.
            stored = lax.reduce_precision(d_query, jnp.finfo(jnp.float32).nexp, jnp.finfo(packed.dtype).nmant)
            sums = jnp.concatenate([stored.sum((0, 1), jnp.float32), sums[packing.heads :]])
    return vary_like((gradient, sums), (packed, masks, upstream))
