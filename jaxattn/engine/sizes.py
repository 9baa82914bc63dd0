"""The engine's sizes: its cache, and the buckets for which it compiles."""

from typing import Any

import jax

from jaxattn.engine.runner import Sizes
from jaxattn.errors import InputError
from jaxattn.inference import checks
from jaxattn.inference.cache import spare_bytes, token_bytes
from jaxattn.model.gpt import GPT
from pallas_kernels.common.contract import LEAST_PAGE

_MOST_CHUNKS = 16
_CACHE_SHARE = 0.85  # of what the weights and a step leave
_CPU_CACHE_BYTES = 2**30


def device_of(model: GPT) -> Any:
    placed = (x.devices() for x in jax.tree.leaves(model) if isinstance(x, jax.Array))
    devices = set[Any]().union(*placed) or {jax.numpy.zeros(()).device}
    if len(devices) > 1:
        raise InputError(
            f"The model lies on {len(devices)} devices, and an engine runs on one. Use generate."
        )
    return devices.pop()


def choose_sizes(
    model: GPT,
    device: Any,
    max_requests: Any,
    cache_tokens: Any,
    step_tokens: Any,
    page_size: Any,
    vocab_size: Any,
) -> Sizes:
    config, on_cpu = model.config, device.platform == "cpu"
    slots = checks.whole_number("max_requests", max_requests, 1, 2**14)
    page_size = checks.whole_number("page_size", page_size, LEAST_PAGE, 2**16)
    if page_size % LEAST_PAGE:
        raise InputError(f"page_size is {page_size}; pass a multiple of {LEAST_PAGE}.")
    budget = max(256 if on_cpu else 2048, slots)
    if step_tokens is not None:
        cure = ", since each running request may have a token in a step"
        budget = checks.whole_number("step_tokens", step_tokens, max(slots, 2), 2**20, cure)
    longest = -(-config.context_length // page_size)
    if cache_tokens is None:
        pages = min(_default_tokens(model, on_cpu, slots, budget) // page_size, slots * longest)
    else:
        pages = -(-checks.whole_number("cache_tokens", cache_tokens, 1, 2**30) // page_size)
    known = config.vocab_size if vocab_size is None else checks.whole_number("vocab_size", vocab_size, 1)
    # Padding costs a GPU little, since it waits for the weights anyway. A CPU pays for it, and for compiling.
    factor, fewest_rows, fewest_tokens = (8, 2, 32) if on_cpu else (2, 16, 256)
    return Sizes(
        slots=slots,
        pages=pages,
        page_size=page_size,
        most_pages=min(longest, pages),
        vocab_size=min(known, config.vocab_size),
        most_chunks=_MOST_CHUNKS,
        rows=_buckets(slots, factor, fewest_rows),
        tokens=_buckets(budget, factor, fewest_tokens),
    )


def _default_tokens(model: GPT, on_cpu: bool, slots: int, budget: int) -> int:
    config = model.config
    a_token = token_bytes(model)
    # A step holds a few arrays of logits, or a few of a block's activations.
    a_step = 4 * max(8 * slots * config.vocab_size, 4 * budget * (config.inner_width + config.width))
    room = _CPU_CACHE_BYTES if on_cpu else _CACHE_SHARE * (spare_bytes(jax.tree.leaves(model)) - a_step)
    if room < 256 * a_token:
        raise InputError(
            "The model leaves no room for a cache on this device. Lower max_requests, or use a smaller one."
        )
    return int(room // a_token)


def _buckets(largest: int, factor: int, least: int) -> list[int]:
    sizes = [largest]
    while sizes[0] // factor >= least:
        sizes.insert(0, sizes[0] // factor)
    return sizes
