"""What the turing family's inline code means, in a form for the interpreter. Only a GPU runs the real one."""

import contextlib
from unittest import mock

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.turing import copies, products
from pallas_kernels.turing.threads import WARP_ROWS, WARPS


def multiply(left, right, total=None, *, transposed=False, by_warp=False):
    left, right = (x[...].astype(jnp.float32) for x in (left, right))
    left, right = (x.reshape(WARPS if by_warp else 1, -1, x.shape[1]) for x in (left, right))
    product = lax.collapse(lax.batch_matmul(left, right.swapaxes(1, 2) if transposed else right), 0, 2)
    return product if total is None else total + product


def row_max(tile, least, factor):
    return jnp.fmax(tile.max(1) * factor, least)


def fetch(source, first, limit, rows):
    """A wanted row outside the array reads as all ones, which is a NaN."""
    index, whole = first + jnp.arange(rows, dtype=jnp.int32), source[...]
    poison = jnp.nan if jnp.issubdtype(whole.dtype, jnp.floating) else 2**32 - 1
    found = whole.at[index].get(mode="fill", fill_value=poison, wrap_negative_indices=False)
    return jnp.where((index < limit)[:, None], found, jnp.zeros_like(found))


def look_up(table, first, limit, page_size):
    """A page for each warp. A wanted entry outside the table names no page."""
    slots = first + WARP_ROWS * jnp.arange(WARPS, dtype=jnp.int32)
    return jnp.where(slots < limit, table[...].at[slots // page_size].get(mode="fill", fill_value=2**30), 0)


def fetch_pages(source, first, limit, pages):
    """A warp's rows follow its first, and those past the end of its page read as NaN."""
    slots = first + jnp.arange(copies.PAGED_ROWS, dtype=jnp.int32).reshape(WARPS, WARP_ROWS)
    in_page = slots[:, :1] % source.shape[1] + jnp.arange(WARP_ROWS, dtype=jnp.int32)
    found = source[...].at[pages[:, None], in_page].get(mode="fill", fill_value=jnp.nan)
    return lax.collapse(jnp.where((slots < limit)[..., None], found, jnp.zeros_like(found)), 0, 2)


def stash(target, fetched, *, paged=False, fp8=False):
    target[...] = fetched.astype(target.dtype) if fp8 else fetched


def read(source, first, limit, rows, *, by_warp=False):
    if by_warp:
        return jnp.tile(fetch(source, first, limit, WARP_ROWS), (WARPS, 1))
    return fetch(source, first, limit, rows)


def write(target, first, tile, *, by_warp=False):
    tile = (tile.reshape(WARPS, WARP_ROWS, -1) if by_warp else tile).astype(target.dtype)
    rows, length = tile.shape[-2], target.shape[-2]

    def put(start, count):
        target[..., pl.ds(start, count), :] = lax.slice_in_dim(tile, 0, count, axis=-2)

    if length >= rows:
        pl.when(first + rows <= length)(lambda: put(first, rows))
    if rest := length % rows:
        pl.when(first == length - rest)(lambda: put(length - rest, rest))


@contextlib.contextmanager
def in_place():
    with (
        mock.patch.multiple(products, multiply=multiply, row_max=row_max),
        mock.patch.multiple(copies, fetch=fetch, stash=stash, read=read, write=write),
        mock.patch.multiple(copies, look_up=look_up, fetch_pages=fetch_pages),
    ):
        yield
