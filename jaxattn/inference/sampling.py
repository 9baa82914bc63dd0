"""From logits to tokens. Every setting is a run-time value, and nothing is sorted.

Top-k and top-p are both a threshold on the logits: the highest one above which enough weight lies, where a
token weighs 1 for top-k and its probability for top-p. It is found exactly, four bits of a float a pass.
"""

import collections
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxattn.errors import InputError
from jaxattn.hardware import current_hardware
from jaxattn.inference import checks

_BITS_A_PASS = 4
_FAR = 1e30  # keeps the settings and their reciprocals within float32


class Sampling(NamedTuple):
    """Each setting is one value, or [batch, 1]."""

    is_greedy: Any
    temperature: Any
    top_k: Any  # the vocabulary's size or more keeps all
    top_p: Any  # 1 keeps all
    min_p: Any  # 0 keeps all
    repetition_penalty: Any  # 1 changes nothing
    keys: Any  # uint32 [batch, 2]


def sampling_settings(
    prompts: Sequence[checks.Ids],
    temperature: Any = 0.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    repetition_penalty: Any = 1.0,
    seed: Any = 0,
    first_copy: int = 0,
) -> Sampling:
    if (temperature := checks.real_number("temperature", temperature)) < 0:
        raise InputError(f"temperature is {temperature}; pass a number above 0, or 0 for greedy decoding.")
    if top_k is not None:
        top_k = checks.whole_number("top_k", top_k, 1, cure=", or leave it out to keep every token")
    if top_p is not None and not 0 < (top_p := checks.real_number("top_p", top_p)) <= 1:
        raise InputError(f"top_p is {top_p}; pass a number above 0 and at most 1, or leave it out.")
    if min_p is not None and not 0 <= (min_p := checks.real_number("min_p", min_p)) <= 1:
        raise InputError(f"min_p is {min_p}; pass a number from 0 to 1, or leave it out.")
    if (penalty := checks.real_number("repetition_penalty", repetition_penalty)) <= 0:
        raise InputError(f"repetition_penalty is {penalty}; pass a number above 0, or 1 for no penalty.")
    if temperature == 0:  # a GPU still runs the sampler between rounds; spare it the thresholds
        top_k = top_p = None
    return Sampling(
        np.bool(temperature == 0),
        np.float32(np.clip(temperature, 1 / _FAR, _FAR)),
        np.int32(min(top_k or checks.INT32_MAX, checks.INT32_MAX)),
        np.float32(max(top_p or 1, 1 / _FAR)),
        np.float32(min_p or 0),
        np.float32(np.clip(penalty, 1 / _FAR, _FAR)),
        _row_keys(prompts, checks.whole_number("seed", seed), first_copy),
    )


def _row_keys(prompts: Sequence[checks.Ids], seed: int, first_copy: int) -> np.ndarray:
    """A row's key comes from its prompt, not from its place in the batch. Copies of a prompt are numbered."""
    copies: collections.Counter[bytes] = collections.Counter()
    digests = []
    for prompt in prompts:
        text = prompt.astype("<i4").tobytes()
        name = f"{seed:x} {first_copy + copies[text]} "
        digests.append(hashlib.blake2b(name.encode() + text, digest_size=8).digest())
        copies[text] += 1
    return np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)


def penalised(
    logits: Float[Array, "batch vocab"], seen: Bool[Array, "batch vocab"], penalty: Array
) -> Float[Array, "batch vocab"]:
    """The repetition penalty: a seen token's logit is divided by it, or multiplied if it is negative."""
    return jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)


@jax.jit  # traced once, for the first token and for the loop
def sample(logits: Float[Array, "batch vocab"], sampling: Sampling, index: Array) -> Int[Array, "batch"]:
    """Each row's new token number `index`. Where a row's logits hold NaN or +inf, it is such a token."""

    def noise(key_data: Array, index: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key_data, impl="threefry2x32"), index)
        return jax.random.gumbel(key, logits.shape[1:], jnp.float32)

    def draw() -> Array:
        top = logit_of(likeliest, logits)
        indices = jnp.broadcast_to(index, (len(logits), 1))[:, 0]
        scores = (logits - top[:, None]) / sampling.temperature + jax.vmap(noise)(sampling.keys, indices)
        token = lax.argmax(jnp.where(kept(logits, top[:, None], sampling), scores, -jnp.inf), 1, jnp.int32)
        return jnp.where(jnp.isfinite(top) & ~jnp.ravel(sampling.is_greedy), token, likeliest)

    likeliest = lax.argmax(logits, 1, jnp.int32)
    if current_hardware(logits).platform == "gpu":  # where a branch is slow, and the noise is cheap
        return draw()
    return lax.cond(jnp.all(sampling.is_greedy), lambda: likeliest, draw)


def logit_of(token: Int[Array, "batch"], logits: Float[Array, "batch vocab"]) -> Float[Array, "batch"]:
    return jnp.take_along_axis(logits, token[:, None], axis=1, mode="promise_in_bounds")[:, 0]


def kept(logits: Float[Array, "batch vocab"], top: Float[Array, "batch 1"], sampling: Sampling) -> Array:
    """Which tokens pass top-k, then top-p among those, and min-p. Ties with the last one pass too."""

    def by_count() -> Array:
        return _threshold(logits, jnp.ones(logits.shape, jnp.int32), sampling.top_k)

    def by_mass() -> Array:
        mass = jnp.where(_ordered(logits) >= floor, jnp.exp((logits - top) / sampling.temperature), 0)
        return jnp.maximum(floor, _threshold(logits, mass, sampling.top_p * mass.sum(1, keepdims=True)))

    def raise_floor(wanted: Array, search: Callable[[], Array], floor: Array) -> Array:
        return lax.cond(jnp.any(wanted), lambda: jnp.where(wanted, search(), floor), lambda: floor)

    floor = raise_floor(sampling.top_k < logits.shape[1], by_count, jnp.zeros(top.shape, jnp.uint32))
    is_likely = (logits - top) / sampling.temperature >= jnp.log(sampling.min_p)
    return is_likely & (_ordered(logits) >= raise_floor(sampling.top_p < 1, by_mass, floor))


def _ordered(x: Float[Array, "..."]) -> UInt32[Array, "..."]:
    """Integers in the order of the floats."""
    bits = lax.bitcast_convert_type(jnp.where(x == 0, 0, x), jnp.uint32)  # -0 ties with 0
    return jnp.where(x < 0, ~bits, bits | np.uint32(2**31))


def _threshold(logits: Array, weights: Array, needed: Array) -> UInt32[Array, "batch 1"]:
    """The highest `_ordered` value at or above which the weights add up to `needed`."""
    ordered, digits = _ordered(logits), jnp.arange(1, 2**_BITS_A_PASS, dtype=jnp.uint32)

    def next_digit(done: Array, found: Array) -> Array:
        shift = jnp.asarray(32 - _BITS_A_PASS * (done + 1), jnp.uint32)
        candidates = found | (digits << shift)
        is_above = ordered[:, None] >= candidates[..., None]
        above = jnp.where(is_above, weights[:, None], 0).sum(2, weights.dtype)
        return found | ((above >= needed).sum(1, jnp.uint32, keepdims=True) << shift)

    # A loop's turn costs a GPU more than the pass itself; a CPU would only compile for longer.
    unroll = current_hardware(logits).platform == "gpu"
    return lax.fori_loop(
        0, 32 // _BITS_A_PASS, next_digit, jnp.zeros((len(logits), 1), jnp.uint32), unroll=unroll
    )
