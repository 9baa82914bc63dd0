"""What `hopper.copies` means, in a form for the interpreter. Only a GPU runs the real functions."""

from unittest import mock

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper import copies


def _take(array, start, size, axis):
    index = start + jnp.arange(size, dtype=jnp.int32)
    return jnp.take(array, jnp.where(index < 0, 2**30, index), axis, mode="fill", fill_value=0)


def copy(array, corner, target, barrier, wanted, shared=False, *, swizzled=True):
    @pl.when(wanted)
    def _():
        found, (row, *head, column) = (
            (array[corner[0]], corner[1:]) if len(corner) > 2 else (array[...], corner)
        )
        found = found[:, head[0]] if head else found
        target[...] = _take(_take(found, row, target.shape[0], 0), column, target.shape[1], 1)


def arrive(barrier, copied_bytes, *, gathered=False):
    plgpu.commit_smem()
    plgpu.barrier_arrive(barrier)


def look_up(sources, first, present, count):
    rows = jnp.arange(count, dtype=jnp.int32)
    return jnp.where(
        rows < present, first + rows if sources is None else _take(sources[...], first, count, 0), 2**30
    )


def gather(array, rows, column, target, first=0):
    found = jnp.take(array[...], rows[first : first + target.shape[0]], 0, mode="fill", fill_value=0)
    for slab in range(target.shape[1] // 64):
        target.slab(slab)[...] = _take(found, column + 64 * slab, 64, 1)


def store_transposed(tile, target):
    target.rows(0, tile.shape[1]).slab()[...] = tile.T


def in_place():
    twins = {x.__name__: x for x in (copy, arrive, look_up, gather, store_transposed)}
    return mock.patch.multiple(copies, own_pieces=range, see_gathered=lambda: None, **twins)
