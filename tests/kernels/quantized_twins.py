"""What the quantised kernels' inline PTX means, for the interpreter; and random quantised matrices."""

import contextlib
from unittest import mock

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.matmul.quantized import E2M1, Quantized, hopper, pack, widening
from pallas_kernels.turing import windows


def widen(codes, kind, dtype):
    """A kernel cannot close over an array, so this uses no table."""
    if codes.dtype.itemsize == 2:
        blocks = codes.reshape(len(codes), -1, 8)
        codes = jnp.stack([blocks >> shift & 15 for shift in range(0, 16, 4)], 2).reshape(len(codes), -1)
    values = codes.astype(jnp.float32)
    if kind == "fp4":
        values = sum(jnp.where(values == code, value, 0) for code, value in enumerate(E2M1))
    return jnp.split((values + widening.offset(kind, dtype)).astype(dtype), values.shape[1] // 8, axis=1)


def fetch(window, source, corner, ends):
    """A thread decides for a whole piece. A wanted element outside the array reads as NaN, or as 77."""
    assert source.shape[1] % window.piece == 0
    rows, columns = corner[0] + jnp.arange(window.rows)[:, None], jnp.arange(window.columns)
    wanted = (rows < ends[0]) & (corner[1] + columns // window.piece * window.piece < ends[1])
    poison = jnp.nan if jnp.issubdtype(source.dtype, jnp.floating) else 77
    found = source[...].at[rows, corner[1] + columns].get(mode="fill", fill_value=poison)
    return jnp.where(wanted, found, jnp.zeros_like(found))


def stash(window, buffer, fetched):
    buffer[:, : window.columns] = fetched


def write_transposed(target, corner, end, tile):
    """Row by row and no further than it should, so that the interpreter sees programs that overlap."""
    (first, column), (width, height), length = corner, tile.shape, target.shape[1]

    def put(count):
        @pl.loop(0, jnp.clip(end - first, 0, height))
        def _(row):
            target[first + row, pl.ds(column, count)] = tile[:count, row].astype(target.dtype)

    if length >= width:
        pl.when(column + width <= length)(lambda: put(width))
    if rest := length % width:
        pl.when(column == length - rest)(lambda: put(rest))


def fp8_multiply(sums, left, right):
    """The kernel gives it new sums, which are 0."""
    plgpu.wgmma(sums, left, right.T)


@contextlib.contextmanager
def in_place():
    with (
        mock.patch.object(widening, "widen", widen),
        mock.patch.multiple(hopper, fp8_multiply=fp8_multiply, write_transposed=write_transposed),
        mock.patch.multiple(windows, fetch=fetch, stash=stash, write_transposed=write_transposed),
    ):
        yield


def random_matrix(kind, shape, group=None, *, zeros=False, scales="float32", seed=0):
    """With every code, and scales that differ widely. A product with it keeps about its input's size."""
    rng, group = np.random.default_rng(seed), group or shape[-1]
    codes = rng.integers(256, size=shape, dtype=np.uint8)
    if kind == "fp8":
        codes = np.where(codes & 127 == 127, 0, codes).view(jnp.float8_e4m3fn)  # no NaN
    else:
        codes = codes.view(np.int8) if kind == "int8" else pack(codes & 15)
    size = {"int8": 74, "fp8": 100, "int4": 5, "fp4": 3}[kind] * shape[-1] ** 0.5
    each = (*shape[:-2], -(-shape[-1] // group), shape[-2])
    factors = (2 ** rng.uniform(-2, 1, each) / size).astype(jnp.dtype(scales))
    return Quantized(
        codes, factors, rng.integers(16, size=each, dtype=np.uint8) if zeros else None, kind, group
    )
