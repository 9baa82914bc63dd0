"""Dense attention with a `score_mod` and a `mask_mod`, which are mapped over every pair."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn
from tests.kernels import reference


def over_pairs(function, shape, offset, *scores):
    batch, head, row, key = np.indices(shape, np.int32)
    query = row + np.broadcast_to(np.asarray(offset, np.int32), shape[:1])[:, None, None, None]
    with jax.numpy_dtype_promotion("standard"):
        return jax.vmap(function)(*(x.ravel() for x in (*scores, batch, head, query, key))).reshape(shape)


def dense(mods, options, arrays):
    (batch, queries, heads, dim), keys = arrays["query"].shape, arrays["key"].shape[1]
    shape, offset = (batch, heads, queries, keys), options.get("query_offset", 0)
    functions, seen = mods(arrays), reference.visible(batch, queries, keys, options)
    if "mask_mod" in functions:
        seen = seen & over_pairs(functions["mask_mod"], shape, offset)

    def modify(logits):
        score_mod = functions.get("score_mod", lambda score, *_: score)
        # Hidden pairs stand in for the first, where they may be NaN.
        return over_pairs(score_mod, shape, offset, jnp.where(seen, logits, 0.0)).astype(logits.dtype)

    present = reference.visible(
        batch, queries, 1, {"query_seq_lengths": options.get("query_seq_lengths", queries)}
    )
    factors = reference.dropout_factors(batch, heads, queries, keys, options)
    scale, cap = options.get("scale", dim**-0.5), options.get("logits_soft_cap")
    return reference.plain(arrays, seen, factors, present, scale=scale, cap=cap, modify=modify)


def check(family, mods, parameters=None, attend=jaxattn.dot_product_attention, **call):
    """`mods(arrays)` gives the functions. `parameters` are among those arrays, and get gradients."""
    arrays, options = reference.split(call)
    arrays |= parameters or {}
    cotangents = reference.cotangents_for(call["query"], call["value"])

    def ours(arrays):
        inputs = reference.split(arrays)[0]
        return attend(**inputs, **options, **mods(arrays), implementation=family, return_residual=True)

    def run(function, arrays):
        return jax.device_get(
            jax.jit(functools.partial(reference.with_gradients, function))(arrays, cotangents)
        )

    def plain(arrays):
        with jax.ensure_compile_time_eval():
            return dense(mods, options, arrays)

    got, rounded = run(ours, arrays), run(plain, arrays)
    with jax.enable_x64(True):
        exact = run(plain, {name: np.asarray(x, np.float64) for name, x in arrays.items()})
    reference.assert_within_contract(got, exact, rounded)
    return got
