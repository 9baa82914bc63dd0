"""The peers in PyTorch, in processes of their own: its profiler and JAX's cannot share one."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks import timing
from benchmarks.cases import Case
from benchmarks.harness import Contender, Result, failed

type Attend = Callable[..., Any]  # takes the arrays of `Case.shapes`, with heads before length

FLASH, EFFICIENT, CUDNN = "PyTorch flash", "PyTorch memory-efficient", "cuDNN from PyTorch"
FLEX, FLASH4 = "FlexAttention", "FlashAttention 4"
BACKENDS = {FLASH: "FLASH_ATTENTION", EFFICIENT: "EFFICIENT_ATTENTION", CUDNN: "CUDNN_ATTENTION"}
DEVICE = "cuda"
REFERENCE_ROWS = 512


def contender(
    name: str, cases: Sequence[Case], passes: tuple[bool, ...] = (False, True)
) -> Iterator[Contender | Result]:
    for case in cases:
        for backward in passes:
            try:
                call, error = _checked_call(case, name, backward)
            except Exception as problem:  # a peer may be missing, or refuse the case
                yield failed(case.name, name, backward, problem)
            else:
                yield Contender(case.name, name, backward, error, functools.partial(_time, case, call))


def _checked_call(case: Case, name: str, backward: bool) -> tuple[Callable[..., Any], float]:
    import torch

    def sample(arrays: list[Any]) -> list[Any]:
        return [x[:, -(x.shape[1] // case.kv_heads) :].detach().float() for x in arrays]

    attend = _flex(case) if name == FLEX else _flash4(case) if name == FLASH4 else _fused(case, name)
    call, arrays = functools.partial(_step, backward, attend), _arrays(case)
    pairs = zip(sample(call(*arrays)), _plain(case, backward, *sample(arrays)), strict=True)
    error = max(((got - want).norm() / want.norm()).nan_to_num(math.inf).item() for got, want in pairs)
    del arrays, pairs
    torch.cuda.empty_cache()
    return call, error


def _arrays(case: Case) -> list[Any]:
    """The output's gradient, then the inputs, which lie in memory as JAX's do."""
    import torch

    shapes = [case.output_shape(), *case.shapes()]
    arrays = [torch.randn(x, device=DEVICE, dtype=getattr(torch, case.dtype)) for x in shapes]
    return [x.transpose(1, 2) for x in arrays[:4]] + arrays[4:]


def _tensor(x: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(x).to(DEVICE)


def _step(backward: bool, attend: Attend, d_out: Any, *inputs: Any) -> list[Any]:
    import torch

    inputs = tuple(x.detach().requires_grad_(backward) for x in inputs)
    out = attend(*inputs)
    return [out, *(torch.autograd.grad(out, inputs, d_out) if backward else ())]


def _plain(case: Case, backward: bool, d_out: Any, *inputs: Any) -> list[Any]:
    """`_step` for the last key/value head, a few queries at a time: every reference shares the card."""
    import torch

    q, k, v, *bias = (x.requires_grad_(backward) for x in inputs)
    index, heads = _tensor(np.arange(case.length)), _tensor(np.arange(case.heads))[-q.shape[1] :, None, None]
    mask, score_mod = case.mask(_tensor), case.score_mod(_tensor)
    parts = []
    for first in range(0, case.length, REFERENCE_ROWS):
        rows = slice(first, first + REFERENCE_ROWS)
        logits = q[:, :, rows] @ k.mT * case.dim**-0.5
        if score_mod:
            logits = score_mod(logits, 0, heads, index[rows, None], index)
        if bias:
            logits = logits + bias[0][:, :, rows]
        if mask:
            logits = logits.masked_fill(~mask(0, 0, index[rows, None], index), -math.inf)
        out = logits.softmax(-1) @ v
        if backward:
            out.backward(d_out[:, :, rows])
        parts.append(out.detach())
    return [torch.cat(parts, 2), *(x.grad for x in inputs if backward)]


def _fused(case: Case, name: str) -> Attend:
    from torch.nn import attention, functional

    options = {"is_causal": case.causal, "enable_gqa": case.heads != case.kv_heads}

    def attend(*inputs: Any) -> Any:
        with attention.sdpa_kernel(getattr(attention.SDPBackend, BACKENDS[name])):
            return functional.scaled_dot_product_attention(*inputs, **options)

    return attend


def _flex(case: Case) -> Attend:
    import torch
    from torch.nn.attention import flex_attention as flex

    # Each case and pass compiles anew, and past its limit PyTorch would run unfused.
    torch._dynamo.config.recompile_limit = 64
    mask, score_mod = case.mask(_tensor), case.score_mod(_tensor)
    compiled = functools.partial(
        torch.compile(flex.flex_attention, dynamic=False, fullgraph=True),
        block_mask=mask and flex.create_block_mask(mask, None, None, case.length, case.length, DEVICE),
        enable_gqa=case.heads != case.kv_heads,
    )

    def with_bias(q: Any, k: Any, v: Any, bias: Any) -> Any:
        return compiled(q, k, v, score_mod=lambda score, b, h, query, key: score + bias[0, h, query, key])

    return with_bias if case.bias else functools.partial(compiled, score_mod=score_mod)


def _flash4(case: Case) -> Attend:
    from flash_attn import cute

    options: dict[str, Any] = {
        "causal": case.causal,
        "window_size": (case.window - 1, 0) if case.window else (None, None),
    }
    if not case.documents:
        return lambda *x: cute.flash_attn_func(*(y.transpose(1, 2) for y in x), **options)[0].transpose(1, 2)
    starts = _tensor(np.cumsum([0, *case.documents * case.batch], dtype=np.int32))
    options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), starts)
    options |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(case.documents))

    def attend(*inputs: Any) -> Any:
        out, _ = cute.flash_attn_varlen_func(*(x.transpose(1, 2).flatten(0, 1) for x in inputs), **options)
        return out.unflatten(0, (case.batch, case.length)).transpose(1, 2)

    return attend


def _time(case: Case, call: Callable[..., Any]) -> timing.Timing:
    """Draws the inputs again: the card has no room for those of every waiting contender."""
    return time_torch(functools.partial(call, *_arrays(case)))


def time_torch(call: Callable[[], Any]) -> timing.Timing:
    import torch

    def wait(_: object) -> None:
        torch.cuda.synchronize()

    calls = timing.calls_in_a_burst(call, wait)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        timing.run_bursts(call, wait, calls)
    events = [
        timing.Event(event.time_range.start, event.time_range.elapsed_us() * 1e-6, event.name)
        for event in profile.events()
        if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    return timing.median_burst(events, calls, count_memsets=False)
