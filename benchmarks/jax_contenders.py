"""jaxattn and its peers in JAX: cuDNN, tokamax and XLA's column sum."""

import functools
import importlib
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import jaxattn
from benchmarks.cases import Case
from benchmarks.harness import Contender, Result, failed
from benchmarks.timing import time_jax

type Attend = Callable[..., jax.Array]  # takes the arrays of `Case.shapes`

OURS = "jaxattn"
ROTATED_BYTES = 400e6  # many times any L2 cache


def ours(case: Case) -> tuple[str, Attend]:
    """Named with the family that dispatch chooses, so that a fallback never passes for a kernel."""
    options: dict[str, Any] = {"is_causal": case.causal}
    if case.window:
        options["local_window_size"] = (case.window - 1, 0)
    if case.documents:
        options["segment_ids"] = jnp.broadcast_to(case.document_ids(), (case.batch, case.length))
    family = jaxattn.explain(
        *(jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in case.shapes()), **options
    ).implementation
    return f"{OURS} {family}", functools.partial(
        jaxattn.dot_product_attention, **options, implementation=family
    )


def cudnn(case: Case) -> Attend:
    return functools.partial(
        jax.nn.dot_product_attention,
        # JAX's call of cuDNN has nothing but a dense mask for documents.
        mask=jnp.asarray(case.visible())[None, None] if case.documents else None,
        is_causal=case.causal,
        local_window_size=(case.window - 1, 0) if case.window else None,
        implementation="cudnn",
    )


def tokamax(case: Case, implementation: str) -> Attend:
    for module in ("xprof", "xprof.cli", "xprof.cli.tools"):  # only its own benchmarks use them
        sys.modules.setdefault(module, mock.Mock())
    api, base = (importlib.import_module(f"tokamax._src.ops.attention.{name}") for name in ("api", "base"))
    importlib.import_module("absl.flags").FLAGS.mark_as_parsed()
    # Its public call has no ranges for documents either, but its kernels do.
    first_key = jnp.asarray(case.key_range()[0]) if case.documents else None
    mask = base.Mask(k_start=first_key, is_causal=case.causal)
    if case.window:
        mask &= base.CausalMask(offset=0, window_size=case.window)
    return lambda q, k, v, bias=None: api.IMPLEMENTATIONS[implementation](q, k, v, bias=bias, mask=mask)


def everyone(case: Case) -> Iterator[Contender | Result]:
    name, attend = ours(case)
    makers: dict[str, Callable[[], Attend]] = {
        name: lambda: attend,
        "cuDNN": lambda: cudnn(case),
        "tokamax Mosaic": lambda: tokamax(case, "mosaic_gpu"),
        "tokamax Triton": lambda: tokamax(case, "triton"),
    }
    return attention(case, makers)


def attention(
    case: Case, makers: Mapping[str, Callable[[], Attend]], passes: tuple[bool, ...] = (False, True)
) -> Iterator[Contender | Result]:
    shapes = [case.shapes()[0], *case.shapes()]
    arrays = [
        jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16) for seed, shape in enumerate(shapes)
    ]
    wanted = jax.jit(_with_gradients, static_argnums=0)(
        functools.partial(_plain, jnp.asarray(case.visible())), *_sample(case, arrays)
    )
    for (name, make), backward in itertools.product(makers.items(), passes):
        try:
            step = functools.partial(_with_gradients if backward else _forward, make())
            call = functools.partial(jax.jit(step).lower(*arrays).compile(), *arrays)
            error = max(map(relative_error, _sample(case, call()), wanted))
        except Exception as problem:  # a peer may be missing, or refuse the case
            yield failed(case.name, name, backward, problem)
        else:
            timer = functools.partial(time_jax, call, count_memsets=name.startswith(OURS))
            yield Contender(case.name, name, backward, error, timer)


def column_sums(shapes: tuple[tuple[int, int], ...]) -> Iterator[Contender]:
    ways: dict[str, Callable[..., jax.Array]] = {
        f"{OURS} pallas": functools.partial(jaxattn.bias_grad, implementation="pallas"),
        "XLA": lambda x: x.sum(0, dtype=jnp.float32),
    }
    for shape in shapes:
        copies = math.ceil(ROTATED_BYTES / (2 * math.prod(shape)))
        arrays = [jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16) for seed in range(copies)]
        with jax.enable_x64(True):
            wanted = arrays[0].sum(0, dtype=jnp.float64).astype(jnp.float32)
        for name, way in ways.items():
            program = jax.jit(way).lower(arrays[0]).compile()
            call = map(program, itertools.cycle(arrays)).__next__
            timer = functools.partial(time_jax, call, count_memsets=name.startswith(OURS))
            yield Contender("{} x {}".format(*shape), name, False, relative_error(call(), wanted), timer)


def relative_error(got: jax.Array, wanted: jax.Array) -> float:
    error = float(jnp.linalg.norm((got - wanted).ravel()) / jnp.linalg.norm(wanted.ravel()))
    return math.inf if math.isnan(error) else error


def _forward(attend: Attend, d_out: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
    return [attend(*inputs)]


def _with_gradients(attend: Attend, d_out: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
    out, pull = jax.vjp(attend, *inputs)
    return [out, *pull(d_out)]


def _sample(case: Case, arrays: list[jax.Array]) -> list[jax.Array]:
    """The last key/value head and its queries, in float32: what the reference has the memory for."""
    last = [x[:, :, -(x.shape[2] // case.kv_heads) :] for x in arrays[:4]]
    return [x.astype(jnp.float32) for x in (*last, *(bias[:, -1:] for bias in arrays[4:]))]


def _plain(visible: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, bias: Any = 0.0) -> jax.Array:
    logits = jnp.einsum("bqhd,bkd->bhqk", q, k[:, :, 0], precision="highest") * q.shape[3] ** -0.5 + bias
    return jnp.einsum(
        "bhqk,bkd->bqhd", jax.nn.softmax(logits, where=visible), v[:, :, 0], precision="highest"
    )
