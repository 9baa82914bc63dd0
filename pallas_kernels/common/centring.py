"""Keeps an offset that the keys share out of dQ's rounding error.

A row of dS nearly sums to 0, so in dQ = dS K the offset cancels. Rounded to 16 bits, the row no longer sums
to 0, and the offset multiplies what is left. So the kernels form dQ as if `centre` were taken off every key,
and `restore` adds the centre times the row's true sum, which is known without dS.

The slope s of a soft cap or a `score_mod` comes between the logits' gradient dL and dS = dL s. For any s0,
best the slope at the centre, the row's true sum is s0 sum(dL) + sum(dL (s - s0)). The kernel adds the second
term, from unrounded values.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.common.block_map import split_axis
from pallas_kernels.common.contract import Inputs, Masks, Options, Upstream

SAMPLES = 32  # any centre is valid, so a rough one saves a pass over the keys
LARGEST_WEIGHT = 1e28  # so that the weights' sum stays finite


def with_centre(upstream: Upstream, inputs: Inputs, masks: Masks, options: Options) -> Upstream:
    """Only the `recompute` backward holds a row's unrounded dS, which a slope needs."""
    if options.has_slope and options.backward != "recompute":
        return upstream._replace(centre=jnp.zeros_like(inputs.query[:, 0]))
    centre = jnp.repeat(_key_centre(inputs, masks), inputs.query.shape[2] // inputs.key.shape[2], axis=1)
    if not options.has_slope:
        return upstream._replace(centre=centre)
    if options.soft_cap is None:
        return upstream._replace(centre=centre, centre_slope=jnp.ones_like(upstream.lse))
    scores = (inputs.query.astype(jnp.float32) * centre[:, None].astype(jnp.float32)).sum(-1).swapaxes(1, 2)
    slope = 1 - jnp.tanh(scores * (options.scale / options.soft_cap)) ** 2
    slope = jnp.where(upstream.lse == -jnp.inf, 0.0, slope)
    # Fused into the kernels' own preparations, the sum would run several times slower.
    return upstream._replace(centre=centre, centre_slope=jax.lax.optimization_barrier(slope))


def restore(d_query: jax.Array, upstream: Upstream, row_sums: jax.Array, options: Options) -> jax.Array:
    """The whole dQ in float32, given each row's sum of dL as [batch, heads, queries]."""
    factors = row_sums * options.scale * (1 if upstream.centre_slope is None else upstream.centre_slope)
    centre = upstream.centre[:, None].astype(jnp.float32)
    return d_query.astype(jnp.float32) + factors.swapaxes(1, 2)[..., None] * centre


def _key_centre(inputs: Inputs, masks: Masks) -> jax.Array:
    """[batch, kv heads, dim] in the key's dtype, so that its differences from nearby keys are exact.

    The mean weighs each key by 1 / |key|^2. That minimises the keys' relative distances from it, so large
    keys, as under a mask, cannot pull it away from small ones. Zeros and NaN are padding, and weigh nothing.
    """
    length = inputs.key.shape[1]
    stride, positions = -(-length // SAMPLES), np.arange(length, dtype=np.int32)[None, :, None]

    def weigh(keys: jax.Array, positions: Any) -> jax.Array:
        weights = 1 / jnp.square(keys.astype(jnp.float32)).sum(-1)
        counts = weights < LARGEST_WEIGHT
        if masks.key_lengths is not None:
            counts &= positions < masks.key_lengths[:, None, None]
        return jnp.where(counts, weights, 0.0)

    if any(x is not None for x in (inputs.bias, masks.dense, masks.query_offset, masks.mods)):
        # Any key may be hidden, so each stretch gives its heaviest.
        stretches = split_axis(weigh(inputs.key, positions), 1, stride)
        chosen = jax.lax.argmax(stretches, 2, jnp.int32) + positions[:, ::stride]
        keys, weights = jnp.take_along_axis(inputs.key, chosen[..., None], 1, mode="clip"), stretches.max(2)
    else:
        keys = inputs.key[:, ::stride]
        weights = weigh(keys, positions[:, ::stride])
    shares = (weights / weights.sum(1, keepdims=True))[..., None]  # NaN if no key counts
    return jnp.where(shares > 0, keys.astype(jnp.float32) * shares, 0.0).sum(1).astype(inputs.key.dtype)
