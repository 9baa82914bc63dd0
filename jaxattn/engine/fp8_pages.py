"""An fp8 KV cache: its pages, and the scale of each of their heads.

e4m3 has 3 bits of mantissa over a range of 2**15, so a scale need only be about right. The keys and values of
one short prompt give it. It then stays fixed, so that no request's rounding depends on another's.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxattn.errors import InputError
from jaxattn.inference.cache import KVCache
from jaxattn.inference.steps import prefill
from jaxattn.model.gpt import GPT
from pallas_kernels.common.contract import FP8

_TOKENS = 64
_HEADROOM = 16  # a value may be so many times that prompt's largest before it saturates


class ScaledPages(NamedTuple):
    """Stands in for the pages of a layer's keys, or of its values."""

    codes: Float[Array, "pages page_size kv_heads dim"]
    scales: Float[Array, "1 1 kv_heads 1"]  # so that they split over devices as the codes do


def checked_cache_dtype(name: Any) -> Any:
    if name is not None and not (isinstance(name, str) and name == "fp8"):
        raise InputError(f"cache_dtype is {name!r:.80}; pass 'fp8', or None for the model's dtype.")
    return None if name is None else FP8


def calibrated_scales(model: GPT) -> list[tuple[np.ndarray, ...]]:
    """For each array of each layer's cache."""
    config = model.config
    prompt = np.random.default_rng(0).integers(config.vocab_size, size=min(_TOKENS, config.context_length))
    if config.bos_id is not None and config.bos_id < config.vocab_size:
        prompt[0] = config.bos_id
    _, cache = prefill(model, [prompt], KVCache.empty(model, batch=1, size=len(prompt)))

    def scale(x: np.ndarray) -> np.ndarray:
        sizes = np.abs(x[:, : len(prompt)].astype(np.float32))
        largest = sizes.max((1, 3), keepdims=True, where=np.isfinite(sizes), initial=0)
        # A power of two divides exactly.
        return np.ldexp(np.float32(1), np.frexp(largest * (_HEADROOM / float(jnp.finfo(FP8).max)))[1])

    return jax.tree.map(scale, jax.device_get(cache._layers))
