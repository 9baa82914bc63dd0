"""The engine's sizes: its cache, and the buckets for which it compiles."""

from typing import Any

import jax

from jaxattn.attention import dispatch
from jaxattn.engine.pages import pages_seen
from jaxattn.engine.programs import Pool
from jaxattn.engine.runner import Sizes
from jaxattn.engine.speculation import MOST_REQUESTS, MOST_ROWS
from jaxattn.errors import InputError
from jaxattn.hardware import hardware_of
from jaxattn.inference import checks
from jaxattn.inference.cache import spare_bytes, token_bytes
from jaxattn.model.gpt import GPT
from jaxattn.model.tensor_parallel import TensorParallelGPT
from pallas_kernels.common.contract import LEAST_PAGE
from pallas_kernels.hopper.tiles import MAX_DECODE_DIM

_MOST_CHUNKS = 16
_ROUND_ROWS = 8  # with more, the device's step outlasts the host's, and rounds have not been seen to gain
_CACHE_SHARE = 0.85  # of what the weights and a step leave
_CPU_CACHE_BYTES = 2**30
_WINDOW_SHARE = 2 / 3  # of the pages that equal pools would have. Long requests gain, and short ones lose.


def device_of(model: GPT) -> Any:
    """Or the first of those that share it."""
    if isinstance(model, TensorParallelGPT):
        return model.mesh.devices.flat[0]
    placed = (x.devices() for x in jax.tree.leaves(model) if isinstance(x, jax.Array))
    devices = set[Any]().union(*placed) or {jax.numpy.zeros(()).device}
    if len(devices) > 1:
        raise InputError(
            f"The model lies on {len(devices)} devices, and an engine takes only those that load has split. "
            f"Load it with tensor_parallel={len(devices)}, or use generate."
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
    draft: GPT | None = None,
    draft_tokens: int = 0,
    cache_dtype: Any = None,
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
    longest, window = -(-config.context_length // page_size), _window(model, page_size)
    least = useful = 0
    if window:
        least = pages_seen(budget, window, page_size)  # with these, a request may have any length
        # All that running requests can hold, and as many again for prefixes.
        useful = 2 * (slots * pages_seen(1, window, page_size) + -(-budget // page_size))
    if cache_tokens is None:
        room = _room(model, cache_dtype, draft, on_cpu, slots, budget) // page_size
        full, windowed = _default_pages(model, cache_dtype, room, slots * longest, least, useful)
    else:
        full = -(-checks.whole_number("cache_tokens", cache_tokens, 1, 2**30) // page_size)
        windowed = min(full, useful)
    pools, most_pages = [], longest
    if not (window and all(map(config.window_of, range(config.num_layers)))):
        pools.append(Pool(full, None))
        most_pages = min(most_pages, full)
    if window:
        pools.append(Pool(windowed, window))
        if windowed < least:
            most_pages = min(most_pages, windowed)
    known = config.vocab_size if vocab_size is None else checks.whole_number("vocab_size", vocab_size, 1)
    # Padding costs a GPU little, since it waits for the weights anyway. A CPU pays for it, and for compiling.
    factor, fewest_rows, fewest_tokens = (8, 2, 32) if on_cpu else (2, 8, 256)
    rows = {*_buckets(slots, factor, fewest_rows), slots if on_cpu else 1}
    draft_rows = min(slots * (1 + draft_tokens), MOST_ROWS, budget) if draft_tokens else 0
    if draft_rows:  # on a CPU, one request's draft should not pay for those of many
        rows |= {
            *_buckets(draft_rows, factor, fewest_rows),
            min(1 + draft_tokens, draft_rows) if on_cpu else 1,
        }
    return Sizes(
        slots=slots,
        pools=tuple(pools),
        page_size=page_size,
        most_pages=most_pages,
        vocab_size=min(known, config.vocab_size),
        most_chunks=_MOST_CHUNKS,
        rows=sorted(rows),
        tokens=_buckets(budget, factor, fewest_tokens),
        draft_rows=draft_rows,
        round_rows=max([0, *(x for x in rows if x <= _ROUND_ROWS)]) * has_rounds(model, device),
        cache_dtype=cache_dtype,
    )


def has_rounds(model: GPT, device: Any) -> bool:
    """Whether a loop of steps is one CUDA graph. Around Triton's kernels or collectives, the host runs it."""
    if (hardware_of(device).capability or (0, 0))[0] != 9 or isinstance(model, TensorParallelGPT):
        return False
    layers = [block.attention for block in model.blocks]
    return dispatch.Request.of(model.implementation).implementation in ("auto", "hopper") and all(
        x.dtype.itemsize == 2 and all(dim <= MAX_DECODE_DIM and not dim % 8 for _, dim in x.cache_shapes)
        for x in layers
    )


def draft_sizes(
    model: GPT, draft: GPT, device: Any, sizes: Sizes, cache_tokens: int | None
) -> dict[str, Any]:
    """The arguments of the draft model's engine. Its cache holds as many tokens, if it can use them."""
    slots, budget = min(sizes.slots, MOST_REQUESTS), sizes.tokens[-1]
    if cache_tokens is None:
        room = _room(model, sizes.cache_dtype, draft, device.platform == "cpu", sizes.slots, budget)
        cache_tokens = room // token_bytes(model, sizes.cache_dtype)
    return {
        "max_requests": slots,
        "cache_tokens": min(cache_tokens, slots * (draft.config.context_length + sizes.page_size)),
        "step_tokens": budget,
        "page_size": sizes.page_size,
        "vocab_size": sizes.vocab_size,
    }


def _window(model: GPT, page_size: int) -> int | None:
    """The layers' window, if a page can ever fall behind it."""
    config = model.config
    window = max(config.window_of(layer) or 0 for layer in range(config.num_layers))
    return window if 0 < window <= config.context_length - page_size else None


def _default_pages(model: GPT, dtype: Any, room: int, most: int, least: int, useful: int) -> tuple[int, int]:
    """The pages without a window and with one, up to `most` each. `room` is the bytes over the page size.

    The window's pool gets from `least` to `useful`, if there is room.
    """
    equal = room // token_bytes(model, dtype)
    if not useful:
        return min(equal, most), 0
    window_bytes = token_bytes(model, dtype, windowed=True)
    full_bytes = token_bytes(model, dtype) - window_bytes
    windowed = min(max(int(_WINDOW_SHARE * equal), min(least, equal)), useful)
    full = min((room - windowed * window_bytes) // max(full_bytes, 1), most)
    return full, min((room - full * full_bytes) // window_bytes, useful, most)


def _room(model: GPT, dtype: Any, draft: GPT | None, on_cpu: bool, slots: int, budget: int) -> int:
    """The bytes of the model's cache. A draft model's is left room for as many tokens."""
    config, a_token = model.config, token_bytes(model, dtype)
    # A step holds a few arrays of logits, or a few of a block's activations.
    a_step = 4 * max(8 * slots * config.vocab_size, 4 * budget * (config.inner_width + config.width))
    room = (
        _CPU_CACHE_BYTES if on_cpu else _CACHE_SHARE * (spare_bytes(jax.tree.leaves((model, draft))) - a_step)
    )
    if draft is not None:
        room *= a_token / (a_token + token_bytes(draft))
    if room < 256 * a_token:
        raise InputError(
            "The model leaves no room for a cache on this device. Lower max_requests, or use a smaller one."
        )
    return int(room)


def _buckets(largest: int, factor: int, least: int) -> list[int]:
    sizes = [largest]
    while sizes[0] // factor >= least:
        sizes.insert(0, sizes[0] // factor)
    return sizes
