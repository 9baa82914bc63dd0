"""Rotary position encoding. Value i of a head is paired with value i + rope_size / 2."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxattn.attention.packed import split_heads
from jaxattn.model.config import GPTConfig


class Rotation(NamedTuple):
    """The angle of each pair at each position, computed once for all layers."""

    cos: Float[Array, "#batch length 1 pairs"]
    sin: Float[Array, "#batch length 1 pairs"]


def frequencies(config: GPTConfig) -> Float[np.ndarray, "pairs"]:
    """Radians a position, rounded to float32 at the steps where PyTorch models round them.

    One unit in the last place is a visible angle at position 100,000, and the weights learnt these.
    """
    plain = _plain_frequencies(config.rope_theta, config.rope_size)
    if config.rope_share != 1:
        plain[int(config.rope_share * config.rope_size // 2) :] = 0
    if config.rope_scaling == "llama3":
        turns = config.rope_original_context / (2 * math.pi / plain)
        low, high = config.rope_low_freq_factor, config.rope_high_freq_factor
        unscaled_share = np.clip((turns - low) / (high - low), 0, 1)
    elif config.rope_scaling == "yarn":
        unscaled_share = 1 - _yarn_ramp(config)
    else:
        return plain / config.rope_factor
    return (1 - unscaled_share) * plain / config.rope_factor + unscaled_share * plain


def _plain_frequencies(
    theta: float, size: int, factors: Sequence[float] = (1,)
) -> Float[np.ndarray, "pairs"]:
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    return 1 / (np.array(factors, np.float32) * (theta ** exponents.astype(np.float64)).astype(np.float32))


def _yarn_ramp(config: GPTConfig) -> Float[np.ndarray, "pairs"]:
    """From 0 at the pair that makes beta_fast turns in the original context, to 1 at that of beta_slow."""
    size, most_turns = config.rope_size, config.rope_original_context / (2 * math.pi)
    first, last = (
        size / 2 * math.log(most_turns / turns, config.rope_theta)
        for turns in (config.rope_beta_fast, config.rope_beta_slow)
    )
    if config.rope_truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return np.clip((np.arange(size // 2, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def rotation_at(config: GPTConfig, positions: Int[Array, "#batch length"]) -> Rotation | None:
    """For every scaling but LongRoPE."""
    if config.position_encoding != "rope":
        return None
    rotation = _rotation(frequencies(config), positions)
    if config.rope_scaling != "yarn":
        return rotation
    gain = config.rope_attention_factor or yarn_gain(config.rope_factor)
    return Rotation(gain * rotation.cos, gain * rotation.sin)


def long_rotation_at(
    config: GPTConfig, positions: Int[Array, "#batch length"], lasts: Int[Array, "#batch #length"]
) -> Rotation:
    """LongRoPE. `lasts` has the last position of each token's sequence, which chooses its factors."""
    original = config.rope_original_context
    short, long = (
        _plain_frequencies(config.rope_theta, config.rope_size, factors)
        for factors in (config.rope_short_factors, config.rope_long_factors)
    )
    rotation = _rotation(jnp.where(lasts[:, :, None, None] < original, short, long), positions)
    gain = config.rope_attention_factor or math.sqrt(1 + math.log(max(config.rope_factor, 1), original))
    return Rotation(gain * rotation.cos, gain * rotation.sin)


def highest_in_document(values: Int[Array, "#batch length"], ids: Int[Array, "batch length"]) -> Array:
    """For each token, the highest value among those of its row with its segment id, wherever they lie."""
    ordered, values = jax.lax.sort((ids, jnp.broadcast_to(values, ids.shape)), num_keys=2)
    ends = jax.vmap(functools.partial(jnp.searchsorted, side="right"))(ordered, ids)
    return jnp.take_along_axis(values, ends - 1, axis=1)


def window_rotation_at(config: GPTConfig, positions: Int[Array, "#batch length"]) -> Rotation | None:
    """For the layers with a window, if they have one of their own."""
    theta, size = config.window_rope_theta, config.rope_dim or config.head_size
    return None if theta is None else _rotation(_plain_frequencies(theta, size), positions)


def _rotation(per_position: np.ndarray | Array, positions: Array) -> Rotation:
    angles = positions.astype(jnp.float32)[:, :, None, None] * per_position
    return Rotation(jnp.cos(angles), jnp.sin(angles))


def rotate_leading(x: Float[Array, "batch length heads dim"], rotation: Rotation) -> Array:
    """Rotate as many of each head's values as `rotation` has angles for."""
    if (size := 2 * rotation.cos.shape[-1]) == x.shape[-1]:
        return rotate(x, rotation)
    return jnp.concatenate([rotate(x[..., :size], rotation), x[..., size:]], axis=-1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def rotate_packed(
    x: Float[Array, "batch length width"], rotation: Rotation, heads: int, kv_heads: int
) -> Array:
    """Rotate the queries and keys of a QKV projection."""
    return rotate(x, rotation, heads + kv_heads)


@rotate_packed.defjvp
def _rotate_parts(heads: int, kv_heads: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Part by part, so that XLA joins dQ, dK and dV in the pass that turns them back. Angles are constant."""
    (x, rotation), tangent = primals, tangents[0]
    query, key, value, _ = split_heads(tangent, heads, kv_heads)
    parts = rotate(query, rotation), rotate(key, rotation), value
    return rotate_packed(x, rotation, heads, kv_heads), jnp.concatenate(parts, 2).reshape(x.shape)


def rotate(x: Float[Array, "batch length ..."], rotation: Rotation, heads: int | None = None) -> Array:
    """Rotate the heads that lie side by side in `x`, or only the first `heads`, computing in float32.

    It takes no slice, so XLA makes one pass of it, also over a packed QKV projection.
    """
    halves = x.reshape(*x.shape[:2], -1, 2, rotation.cos.shape[-1]).astype(jnp.float32)
    cos, sin = (table[..., None, :] for table in rotation)
    rotated = halves * cos + halves[..., ::-1, :] * (sin * np.array([[-1], [1]], np.float32))
    if heads is not None:
        rotated = jnp.where(np.arange(halves.shape[2])[:, None, None] < heads, rotated, halves)
    return rotated.astype(x.dtype).reshape(x.shape)
