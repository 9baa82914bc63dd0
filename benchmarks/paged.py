"""Checks and times `paged_attention`, with shuffled pages, beside the same attention over a dense cache.

The dense cache is in bfloat16, so decoding from fp8 pages at the same bandwidth is twice as fast.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn
from benchmarks import report, timing
from benchmarks.decode import CASES, DIM, HEADS, KV_HEADS, Case, without_overlap
from jaxattn.hardware import current_hardware

PAGE_SIZES = (16, 64)
CACHES = {"bfloat16": "Pages", "float8_e4m3fn": "fp8 pages"}
PREFILL = 8192
SERVING = Case("Batch 256, 100 to 2048", tuple(100 + 1948 * i // 255 for i in range(256)), 2048)


@functools.partial(jax.jit, static_argnums=2)
def in_pages(key: jax.Array, value: jax.Array, size: int) -> tuple[jax.Array, ...]:
    """The key pages, the value pages and the table."""
    order = np.random.default_rng(0).permutation(key.shape[0] * key.shape[1] // size)
    pages = (x.reshape(-1, size, *x.shape[2:])[np.argsort(order)] for x in (key, value))
    return *pages, jnp.asarray(order.reshape(len(key), -1), jnp.int32)


def timed(function: Callable[..., jax.Array], sets: list[Any]) -> tuple[float, jax.Array]:
    """How long any of a call's kernels runs, and its result."""
    program, turns = jax.jit(function), itertools.cycle(sets)
    events, count = timing.jax_events(lambda: program(*next(turns)))
    return timing.median_burst(without_overlap(events), count, count_memsets=True).seconds, program(*sets[0])


def row(name: str, dense: Callable[..., jax.Array], sets: list[Any], counts: np.ndarray) -> list[str]:
    def paged(query: jax.Array, *rest: Any) -> jax.Array:
        operands: Any = query.reshape(-1, HEADS, DIM), *rest, counts
        return jaxattn.paged_attention(*operands, implementation="hopper")

    seconds, _ = timed(dense, sets)
    cells = [name, f"{seconds * 1e6:.1f}"]
    for dtype, size in itertools.product(CACHES, PAGE_SIZES):
        # Twice the sets in fp8, so that as many bytes pass through L2 between two reads of one.
        own_sets = [
            (query, *in_pages(key.astype(dtype), value.astype(dtype), size), lengths)
            for query, key, value, lengths in sets * (2 // jnp.dtype(dtype).itemsize)
        ]
        own, out = timed(paged, own_sets)
        query, *caches, lengths = sets[0]
        wanted = dense(query, *(x.astype(dtype).astype(x.dtype) for x in caches), lengths)
        error = (
            jnp.abs(out.reshape(wanted.shape).astype(float) - wanted.astype(float)).max()
            / jnp.abs(wanted).max().item()
        )
        if not error <= report.ATTENTION_TOLERANCE:
            sys.exit(f"{name}, {CACHES[dtype].lower()} of {size}: wrong by {error:.1e}.")
        cells.append(f"{own * 1e6:.1f} ({seconds / own:.2f})")
    return cells


def main() -> None:
    if ((hardware := current_hardware()).capability or (0,))[0] != 9:
        sys.exit(f"This benchmark needs a GPU of compute capability 9.x, and JAX finds only {hardware}.")
    decode = functools.partial(jaxattn.decode_attention, implementation="hopper")
    rows = [row(x.name, decode, x.arguments(), np.ones(len(x.lengths), np.int32)) for x in (*CASES, SERVING)]

    def prefill(query: jax.Array, key: jax.Array, value: jax.Array, _: jax.Array) -> jax.Array:
        return jaxattn.dot_product_attention(query, key, value, is_causal=True, implementation="hopper")

    shapes = [(1, PREFILL, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    arrays = [jax.random.normal(jax.random.key(i), shape, jnp.bfloat16) for i, shape in enumerate(shapes)]
    rows.append(row(f"Prefill of {PREFILL}", prefill, [(*arrays, jnp.array([PREFILL]))], np.array([PREFILL])))
    header = ["Case", "Dense", *(f"{pages} of {size}" for pages in CACHES.values() for size in PAGE_SIZES)]
    print(
        report.table(
            f"{hardware.name}; jax {jax.__version__}. Microseconds (speed over dense):", header, rows
        )
    )


if __name__ == "__main__":
    main()
