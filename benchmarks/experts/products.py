"""Checks and times `grouped_matmul`, alone and with both gradients, beside PyTorch and tokamax.

Run `XLA_PYTHON_CLIENT_PREALLOCATE=false python -m benchmarks.experts.products`.
"""

import functools
import importlib
import math
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn
from benchmarks import report, timing
from benchmarks.torch_contenders import time_torch
from jaxattn.hardware import current_hardware

CASES = {"mixtral": (16384, 4096, 14336, 8), "qwen3-30b": (65536, 2048, 1536, 128)}  # rows, k, n, groups

type Calls = tuple[Callable[[], Any], Callable[[], Any]]  # alone, and with both gradients


def group_sizes(rows: int, groups: int, multiple: int = 1) -> np.ndarray:
    rng = np.random.default_rng(0)
    sizes = rng.multinomial(rows, rng.dirichlet(np.full(groups, 4.0)))
    return np.diff(np.cumsum(sizes) // multiple * multiple, prepend=0).astype(np.int32)


def in_jax(product: Callable[..., jax.Array], arrays: list[jax.Array], sizes: np.ndarray) -> Calls:
    def both(x: jax.Array, weights: jax.Array, d_out: jax.Array, sizes: jax.Array) -> Any:
        out, pull = jax.vjp(lambda *operands: product(*operands, sizes), x, weights)
        return out, *pull(d_out)

    alone, on_card = jax.jit(lambda *operands: (product(*operands),)), jnp.asarray(sizes)
    return functools.partial(alone, *arrays[:2], on_card), functools.partial(jax.jit(both), *arrays, on_card)


def in_torch(arrays: list[jax.Array], sizes: np.ndarray, *, transposed: bool) -> Calls:
    """Its gradient needs sizes that are multiples of 8."""
    import torch

    x, weights, d_out = map(torch.from_dlpack, arrays)
    weights = weights.mT.contiguous().mT if transposed else weights
    ends = torch.tensor(np.cumsum(sizes), dtype=torch.int32, device="cuda")
    leaves = x.detach().requires_grad_(), weights.detach().requires_grad_()

    def both() -> Any:
        out = torch._grouped_mm(*leaves, ends)
        return out.detach(), *torch.autograd.grad(out, leaves, d_out)

    return lambda: (torch._grouped_mm(x, weights, ends),), both


def tokamax(*operands: jax.Array) -> jax.Array:
    for module in ("xprof", "xprof.cli", "xprof.cli.tools"):  # only its own benchmarks use them
        sys.modules.setdefault(module, mock.Mock())
    api = importlib.import_module("tokamax._src.ops.ragged_dot.api")
    importlib.import_module("absl.flags").FLAGS.mark_as_parsed()
    return api.ragged_dot(*operands)


def error(ours: Any, theirs: Any) -> float:
    import torch

    pairs = ((torch.from_dlpack(a).float(), b.float()) for a, b in zip(ours, theirs, strict=True))
    return np.max([((a - b).abs().max() / b.abs().max()).item() for a, b in pairs])


def measure(case: str, backward: bool) -> Callable[[], list[str]]:
    """Times the JAX sides. What it returns times PyTorch, whose profiler then keeps CUPTI for itself."""
    rows, k, n, groups = CASES[case]
    sizes, shapes = group_sizes(rows, groups, 8 if backward else 1), ((rows, k), (groups, k, n), (rows, n))
    arrays = [jax.random.normal(jax.random.key(i), x, jnp.bfloat16) for i, x in enumerate(shapes)]
    peers = [in_torch(jax.block_until_ready(arrays), sizes, transposed=x)[backward] for x in (False, True)]
    seconds = []
    for family in ("hopper", "triton"):
        call = in_jax(functools.partial(jaxattn.grouped_matmul, implementation=family), arrays, sizes)[
            backward
        ]
        if not (wrong := error(jax.block_until_ready(call()), peers[0]())) <= report.ATTENTION_TOLERANCE:
            sys.exit(f"{case}, {family}: wrong by {wrong:.1e}.")
        seconds.append(timing.time_jax(call).seconds)
    try:
        seconds.append(timing.time_jax(in_jax(tokamax, arrays, sizes)[backward]).seconds)
    except Exception as failure:  # it is optional, and has errors of many classes
        print(f"tokamax, {case}: {failure!r:.200}", file=sys.stderr)
        seconds.append(math.nan)

    def row() -> list[str]:
        seconds.append(min(time_torch(call).seconds for call in peers))
        rates = (report.number((2 + 4 * backward) * rows * k * n / x / 1e12, 0) for x in seconds)
        ratio = np.nanmin(seconds[2:]) / seconds[0]
        return [f"{case}{', with both gradients' * backward}", *rates, f"{ratio:.2f}"]

    return row


def main() -> None:
    begun = [measure(case, backward) for case in CASES for backward in report.PASSES]
    rows = [row() for row in begun]
    header = [
        "Case",
        "`hopper`",
        "`triton`",
        "tokamax",
        "`torch._grouped_mm`",
        "`hopper` over the fastest peer",
    ]
    print(report.table(f"{current_hardware().name}; jax {jax.__version__}. TFLOP/s:", header, rows))


if __name__ == "__main__":
    main()
