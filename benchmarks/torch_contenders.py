"""PyTorch's attention, in processes of its own: its profiler and JAX's cannot share one."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import timing
from benchmarks.cases import Case
from benchmarks.harness import Contender, Result, failed


def attention(cases: tuple[Case, ...]) -> Iterator[Contender | Result]:
    """The flash kernel where it takes the mask, and FlexAttention elsewhere."""
    for case, backward in itertools.product(cases, (False, True)):
        try:
            call, error = _checked_call(case, backward)
        except Exception as problem:  # torch may be missing
            yield failed(case.name, "PyTorch", backward, problem)
        else:
            yield Contender(case.name, "PyTorch", backward, error, functools.partial(_time, call))


def _checked_call(case: Case, backward: bool) -> tuple[Callable[[], Any], float]:
    import torch

    shapes = [case.shapes()[0], *case.shapes()]
    d_out, *inputs = (torch.randn(x, device="cuda", dtype=torch.bfloat16).transpose(1, 2) for x in shapes)

    def step(attend: Callable[..., Any], d_out: Any, *inputs: Any) -> list[Any]:
        inputs = tuple(x.detach().requires_grad_(backward) for x in inputs)
        out = attend(*inputs)
        return [out, *(torch.autograd.grad(out, inputs, d_out) if backward else ())]

    def plain(q: Any, k: Any, v: Any) -> Any:
        hidden = ~torch.from_numpy(case.visible()).cuda()
        return (q @ k.mT * case.dim**-0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    def sample(arrays: list[Any]) -> list[Any]:
        return [x[-1:, -(x.shape[1] // case.kv_heads) :].detach().float() for x in arrays]

    call = functools.partial(
        step, _flex(case) if case.window or case.documents else _flash(case), d_out, *inputs
    )
    pairs = zip(sample(call()), step(plain, *sample([d_out, *inputs])), strict=True)
    error = max(((got - want).norm() / want.norm()).nan_to_num(torch.inf).item() for got, want in pairs)
    torch.cuda.empty_cache()
    return call, error


def _flash(case: Case) -> Callable[..., Any]:
    from torch.nn import attention, functional

    def attend(*inputs: Any) -> Any:
        with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
            return functional.scaled_dot_product_attention(*inputs, is_causal=case.causal, enable_gqa=True)

    return attend


def _flex(case: Case) -> Callable[..., Any]:
    import torch
    from torch.nn.attention import flex_attention as flex

    first = torch.from_numpy(case.key_range()[0]).cuda()

    def visible(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return (key <= query) & (query - key < case.window if case.window else key >= first[query])

    mask = flex.create_block_mask(visible, None, None, case.length, case.length)
    return functools.partial(
        torch.compile(flex.flex_attention, dynamic=False), block_mask=mask, enable_gqa=True
    )


def _time(call: Callable[[], Any]) -> timing.Timing:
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
