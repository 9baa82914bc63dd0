"""jaxattn and its peers in JAX: cuDNN, tokamax and XLA's column sum."""

import functools
import importlib
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import jaxattn
from benchmarks.cases import Case
from benchmarks.harness import Contender, Result, failed
from benchmarks.timing import Timing, time_jax
from pallas_kernels.common.jax_internals import cudnn_attention

type Attend = Callable[..., jax.Array]  # takes the arrays of `Case.shapes`

OURS, CUDNN, MOSAIC, TRITON = "jaxattn", "cuDNN from JAX", "tokamax Mosaic", "tokamax Triton"
QUICK_COMPILE = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
ROTATED_BYTES = 400e6  # many times any L2 cache


def ours(case: Case) -> tuple[str, Attend]:
    """Named with the family that dispatch chooses, so that a fallback never passes for a kernel."""
    options: dict[str, Any] = {
        "is_causal": case.causal,
        "mask_mod": case.mask_mod,
        "score_mod": case.score_mod(jnp.asarray),
    }
    if case.window:
        options["local_window_size"] = (case.window - 1, 0)
    if case.documents:
        options["segment_ids"] = jnp.broadcast_to(case.document_ids(), (case.batch, case.length))
    family = jaxattn.explain(
        *(jax.ShapeDtypeStruct(x, case.dtype) for x in case.shapes()), **options
    ).implementation
    return f"{OURS} {family}", functools.partial(
        jaxattn.dot_product_attention, **options, implementation=family
    )


def cudnn(case: Case) -> Attend:
    if case.value_dim:
        return functools.partial(cudnn_attention, scale=case.dim**-0.5, is_causal=case.causal)
    attend = functools.partial(
        jax.nn.dot_product_attention,
        is_causal=case.causal,
        local_window_size=(case.window - 1, 0) if case.window else None,
        implementation="cudnn",
    )
    # JAX's call of cuDNN has nothing but a dense mask for documents.
    return Partial(attend, mask=jnp.asarray(case.visible())[None, None]) if case.documents else attend


def tokamax(case: Case, implementation: str) -> Attend:
    for module in ("xprof", "xprof.cli", "xprof.cli.tools"):  # only its own benchmarks use them
        sys.modules.setdefault(module, mock.Mock())
    api, base = (importlib.import_module(f"tokamax._src.ops.attention.{name}") for name in ("api", "base"))
    importlib.import_module("absl.flags").FLAGS.mark_as_parsed()
    # Its public call has no ranges for documents either, but its kernels do.
    first_key = jnp.asarray(case.first_keys()) if case.documents else None
    mask = base.Mask(k_start=first_key, is_causal=case.causal)
    if case.window:
        mask &= base.CausalMask(offset=0, window_size=case.window)
    return lambda q, k, v, bias=None: api.IMPLEMENTATIONS[implementation](q, k, v, bias=bias, mask=mask)


def contender(name: str, cases: Sequence[Case]) -> Iterator[Contender | Result]:
    peers: dict[str, Callable[[Case], Attend]] = {
        CUDNN: cudnn,
        MOSAIC: functools.partial(tokamax, implementation="mosaic_gpu"),
        TRITON: functools.partial(tokamax, implementation="triton"),
    }
    for case in cases:
        try:
            label = ours(case)[0] if name == OURS else name
            make = peers.get(name, lambda case: ours(case)[1])
            yield from attention(case, {label: functools.partial(make, case)})
        except Exception as problem:  # dispatch refused, or the reference ran out of memory
            yield from (failed(case.name, name, backward, problem) for backward in (False, True))


def attention(
    case: Case, makers: Mapping[str, Callable[[], Attend]], passes: tuple[bool, ...] = (False, True)
) -> Iterator[Contender | Result]:
    arrays = _arrays(case)
    reference = jax.jit(with_gradients, compiler_options=QUICK_COMPILE)
    wanted = reference(Partial(functools.partial(_plain, case)), *_sample(case, arrays))
    for (name, make), backward in itertools.product(makers.items(), passes):
        try:
            # As an operand: a mask that was compiled in would take XLA minutes to fold.
            attend = attend if isinstance(attend := make(), Partial) else Partial(attend)
            program = jax.jit(with_gradients if backward else _forward).lower(attend, *arrays).compile()
            call = functools.partial(program, attend)
            error = max(map(relative_error, _sample(case, call(*arrays)), wanted))
        except Exception as problem:  # a peer may be missing, or refuse the case
            yield failed(case.name, name, backward, problem)
        else:
            timer = functools.partial(_time, case, call, count_memsets=name.startswith(OURS))
            temporary_bytes = getattr(program.memory_analysis(), "temp_size_in_bytes", 0)
            yield Contender(case.name, name, backward, error, timer, temporary_bytes)


def _arrays(case: Case) -> list[jax.Array]:
    """The output's gradient, then the inputs."""
    shapes = [case.output_shape(), *case.shapes()]
    return [jax.random.normal(jax.random.key(seed), shape, case.dtype) for seed, shape in enumerate(shapes)]


def _time(case: Case, call: Callable[..., object], *, count_memsets: bool) -> Timing:
    """Draws the inputs again: the card has no room for those of every waiting contender."""
    return time_jax(functools.partial(call, *_arrays(case)), count_memsets=count_memsets)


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
    error = float(_distance(got, wanted))
    return math.inf if math.isnan(error) else error


@jax.jit
def _distance(got: jax.Array, wanted: jax.Array) -> jax.Array:
    return jnp.linalg.norm((got - wanted).ravel()) / jnp.linalg.norm(wanted.ravel())


def _forward(attend: Attend, d_out: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
    return [attend(*inputs)]


def with_gradients(attend: Attend, d_out: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
    out, pull = jax.vjp(attend, *inputs)
    return [out, *pull(d_out)]


@functools.partial(jax.jit, static_argnums=0)
def _sample(case: Case, arrays: list[jax.Array]) -> list[jax.Array]:
    """The last key/value head and its queries, in float32: what the reference has the memory for."""
    last = [x[:, :, -(x.shape[2] // case.kv_heads) :] for x in arrays[:4]]
    return [x.astype(jnp.float32) for x in (*last, *(bias[:, -1:] for bias in arrays[4:]))]


def _plain(case: Case, q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """One key/value head in float32, a few queries at a time: every case's reference shares the card."""
    index, heads = jnp.arange(case.length), jnp.arange(case.heads)[-q.shape[2] :, None]
    mask, score_mod = case.mask(jnp.asarray), case.score_mod(jnp.asarray)

    @jax.checkpoint
    def one_query(row: tuple[jax.Array, jax.Array, jax.Array | None]) -> jax.Array:
        position, query, bias = row
        logits = jnp.einsum("bhd,bkd->bhk", query, k[:, :, 0], precision="highest") * case.dim**-0.5
        if score_mod:
            logits = score_mod(logits, 0, heads, position, index)
        visible: jax.Array | None
        if case.mask_mod:  # from NumPy: ptxas 13 miscompiles near-2d's mask under XLA
            visible = jnp.unpackbits(jnp.asarray(np.packbits(case.visible(), 1))[position]).astype(bool)
        else:
            visible = mask(0, 0, position, index) if mask else None
        weights = jax.nn.softmax(logits if bias is None else logits + bias, where=visible)
        return jnp.einsum("bhk,bkd->bhd", weights, v[:, :, 0], precision="highest")

    rows = index, q.swapaxes(0, 1), None if bias is None else bias[0, 0]
    return jax.lax.map(one_query, rows, batch_size=256).swapaxes(0, 1)
