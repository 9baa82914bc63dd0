"""Inputs for decoding with NaN in every unused slot, and the float64 answer."""

import jax.numpy as jnp
import numpy as np


def problem(lengths, slots, *, queries=1, heads=4, kv_heads=2, dim=64, dtype=jnp.bfloat16, seed=0):
    """query, key cache, value cache and lengths."""
    random, lengths = np.random.default_rng(seed), np.asarray(lengths, np.int32)
    query = random.standard_normal((len(lengths), queries, heads, dim), np.float32).astype(dtype)
    caches = np.full((2, len(lengths), slots, kv_heads, dim), np.nan, dtype)
    for row, length in enumerate(lengths):
        caches[:, row, :length] = random.standard_normal((2, length, kv_heads, dim), np.float32)
    return tuple(jnp.asarray(x) for x in (query, *caches, lengths))


def expected(query, key_cache, value_cache, lengths, *, scale=None, window=None, cap=None):
    query, key_cache, value_cache = map(np.asarray, (query, key_cache, value_cache))
    _, queries, _, dim = query.shape
    out = np.zeros(query.shape)
    for row, length in enumerate(np.asarray(lengths)):
        key, value = (x[row, :length].astype(np.float64).swapaxes(0, 1) for x in (key_cache, value_cache))
        for index in range(max(queries - length, 0), queries):
            position = length - queries + index
            seen = slice(0 if window is None else max(position - window, 0), position + 1)
            grouped = query[row, index].astype(np.float64).reshape(len(key), -1, dim)
            logits = grouped @ key[:, seen].swapaxes(1, 2) * (dim**-0.5 if scale is None else scale)
            logits = logits if cap is None else cap * np.tanh(logits / cap)
            weights = np.exp(logits - logits.max(-1, keepdims=True))
            out[row, index] = (weights @ value[:, seen] / weights.sum(-1, keepdims=True)).reshape(-1, dim)
    return out


def assert_close(out, wanted):
    """Within three roundings to the output's dtype, relative to the largest value of each query's head."""
    epsilon = max(float(jnp.finfo(out.dtype).eps), 2e-6)
    error = np.abs(np.asarray(out).astype(np.float64) - wanted)
    limit = 1.5 * epsilon * np.abs(wanted).max(-1, keepdims=True)
    assert (error <= limit).all(), f"{np.max(error / np.maximum(limit, 1e-30)):.3g} times the limit"
