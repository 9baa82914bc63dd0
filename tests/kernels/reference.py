"""Attention as it is defined, with the whole score matrix, and the error bound that every family meets."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn
from pallas_kernels.common import dropout

DIFFERENTIABLE = ("query", "key", "value", "bias", "sinks")


def draw(shape, dtype, seed):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32), dtype)


def operands(batch, queries, keys, heads, kv_heads, dim, dtype):
    """`dim` may be a pair: the key's and the value's."""
    dim, value_dim = dim if isinstance(dim, tuple) else (dim, dim)
    return {
        "query": draw((batch, queries, heads, dim), dtype, 0),
        "key": draw((batch, keys, kv_heads, dim), dtype, 1),
        "value": draw((batch, keys, kv_heads, value_dim), dtype, 2),
    }


def visible(batch, queries, keys, options):
    """bool [batch, 1 or heads, queries, keys], from the documented meaning of each option."""

    def per_row(name, default):
        return np.broadcast_to(options.get(name, default), (batch,)).astype(np.int64)[:, None, None, None]

    query, key = np.arange(queries)[:, None], np.arange(keys)
    position = query + per_row("query_offset", 0)
    seen = (query < per_row("query_seq_lengths", queries)) & (key < per_row("key_value_seq_lengths", keys))
    if options.get("is_causal"):
        seen = seen & (key <= position)
    if (window := options.get("local_window_size")) is not None:
        left, right = window if isinstance(window, tuple) else (window, window)
        seen = seen & (key >= position - left) & (key <= position + right)
    if (ids := options.get("segment_ids")) is not None:
        query_ids, key_ids = map(np.asarray, ids if isinstance(ids, tuple) else (ids, ids))
        seen = seen & (query_ids[:, None, :, None] == key_ids[:, None, None, :])
    return seen & np.asarray(options.get("mask", True))


def dropout_factors(batch, heads, queries, keys, options):
    if not (rate := options.get("dropout_rate")):
        return 1.0
    # The words depend on indices alone, so one compiled program of a larger shape serves most calls.
    rows, *sizes = (
        max(size, least) for size, least in ((batch, 4), (heads, 12), (queries, 768), (keys, 768))
    )
    offset = np.resize(np.asarray(options.get("query_offset", 0), np.int32), rows)
    query_words, key_words = jax.device_get(_words(options["dropout_rng"], offset, *sizes))
    kept = dropout.keeps(query_words[:batch, :heads, :queries, None], key_words[:batch, :, None, :keys], rate)
    return np.asarray(kept) / (1 - rate)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _words(rng, offset, heads, queries, keys):
    return dropout.words(dropout.seeds(rng, len(offset), heads, first_query=offset), queries, keys)


def plain(arrays, seen, factors, present, *, scale, cap, modify=lambda logits: logits):
    """Products in the inputs' dtype, and the softmax in float32 or wider."""
    query, group = arrays["query"], arrays["query"].shape[2] // arrays["key"].shape[2]
    key, value = (jnp.repeat(arrays[name], group, axis=2) for name in ("key", "value"))
    wide = jnp.float64 if query.dtype == jnp.float64 else jnp.float32
    logits = jnp.einsum("bqhd,bkhd->bhqk", query.astype(wide), key.astype(wide)) * scale
    if cap is not None:
        logits = cap * jnp.tanh(logits / cap)
    logits = modify(logits)
    if "bias" in arrays:
        logits += arrays["bias"].astype(wide)
    logits = jnp.where(seen, logits, -jnp.inf)
    if "sinks" in arrays:
        sinks = jnp.broadcast_to(arrays["sinks"].astype(wide)[:, None, None], (*logits.shape[:3], 1))
        logits = jnp.concatenate([logits, jnp.where(present, sinks, -jnp.inf)], axis=-1)
    empty = (logits == -jnp.inf).all(-1)
    logits = jnp.where(empty[..., None], 0.0, logits)
    weights = jnp.where(empty[..., None], 0.0, jax.nn.softmax(logits))[..., : key.shape[1]]
    weights = (weights * jnp.asarray(factors, wide)).astype(query.dtype)
    out = jnp.einsum("bhqk,bkhd->bqhd", weights.astype(wide), value.astype(wide)).astype(query.dtype)
    return out, jnp.where(empty, -jnp.inf, jax.nn.logsumexp(logits, axis=-1)).swapaxes(1, 2)


def with_gradients(attend, arrays, cotangents):
    (out, lse), pull = jax.vjp(attend, arrays)
    [gradients] = pull((cotangents[0].astype(out.dtype), cotangents[1].astype(lse.dtype)))
    return {"out": out, "lse": lse, **{f"d_{name}": gradient for name, gradient in gradients.items()}}


def cotangents_for(query, value=None):
    shape = query.shape if value is None else (*query.shape[:3], value.shape[3])
    return draw(shape, query.dtype, 3), draw(query.shape[:3], jnp.float32, 4)


def split(call):
    arrays = {name: call[name] for name in DIFFERENTIABLE if name in call}
    return arrays, {name: value for name, value in call.items() if name not in arrays}


def ours(family, call, cotangents):
    """Out, lse and every gradient, with each array argument traced."""
    arrays, options = split(call)
    traced = {
        name: x for name, x in options.items() if isinstance(jax.tree.leaves(x)[0], np.ndarray | jax.Array)
    }

    def run(arrays, traced, cotangents):
        def attend(arrays):
            arguments = arrays | options | traced
            return jaxattn.dot_product_attention(**arguments, implementation=family, return_residual=True)

        return with_gradients(attend, arrays, cotangents)

    return jax.device_get(jax.jit(run)(arrays, traced, cotangents))


@functools.partial(jax.jit, static_argnames=("scale", "cap"))
def _plain_with_gradients(arrays, seen, factors, present, cotangents, **static):
    return with_gradients(lambda arrays: plain(arrays, seen, factors, present, **static), arrays, cotangents)


def references(call, cotangents):
    """The float64 result, and that of plain attention in the inputs' dtype."""
    arrays, options = split(call)
    (batch, queries, heads, dim), keys = arrays["query"].shape, arrays["key"].shape[1]
    masks = visible(batch, queries, keys, options), dropout_factors(batch, heads, queries, keys, options)
    masks += (visible(batch, queries, 1, {"query_seq_lengths": options.get("query_seq_lengths", queries)}),)
    static = {"scale": options.get("scale", dim**-0.5), "cap": options.get("logits_soft_cap")}
    rounded = jax.device_get(_plain_with_gradients(arrays, *masks, cotangents, **static))
    with jax.enable_x64(True):
        wide = {name: np.asarray(x, np.float64) for name, x in arrays.items()}
        return jax.device_get(_plain_with_gradients(wide, *masks, cotangents, **static)), rounded


def assert_within_contract(got, exact, rounded):
    """The error is at most twice that of plain attention, plus rounding, overall and at its worst."""
    assert got.keys() == exact.keys()
    for name, want in exact.items():
        assert (got[name].shape, got[name].dtype) == (rounded[name].shape, rounded[name].dtype), name
        mine, theirs = (np.asarray(x[name], np.float64) for x in (got, rounded))
        finite = np.isfinite(want)
        np.testing.assert_array_equal(mine[~finite], want[~finite], name)
        mine, theirs, want = mine[finite], theirs[finite], want[finite]
        # A float32 result takes several roundings on its way. A narrower one is dominated by its own last.
        source = got["out" if name != "lse" else "lse"].dtype
        rounding = max(float(jnp.finfo(source).eps), 4 * float(jnp.finfo(jnp.float32).eps))
        for norm in (np.linalg.norm, lambda x: np.abs(x).max(initial=0)):
            error, bound = norm(mine - want), 2 * norm(theirs - want) + rounding * norm(want)
            assert error <= bound, f"{name}: error {error:.3g} is over {bound:.3g}"


def check(family, **call):
    cotangents = cotangents_for(call["query"], call["value"])
    got = ours(family, call, cotangents)
    assert_within_contract(got, *references(call, cotangents))
    return got
