"""What `decode_memory` and `decode_fp8.widen` mean, for the interpreter. Only a GPU runs the real ones."""

import contextlib
from unittest import mock

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper import decode_fp8, decode_memory, memory


def fetch(stream, stage, array, corner, box):
    (row, *starts), (tiles, _) = corner, memory.views(stream.buffers)
    found, (_, count, _, width) = array[row], tiles.shape
    for axis, (start, size) in enumerate(zip((*starts, 0), (*box, count * width), strict=True)):
        index = start + jnp.arange(size, dtype=jnp.int32)
        found = jnp.take(found, jnp.where(index < 0, 2**30, index), axis, mode="fill", fill_value=0)
    rows = box[0] * box[1]
    tiles[stage, :, :rows] = found.reshape(-1, count, width).swapaxes(0, 1)
    plgpu.commit_smem()
    for _ in range(count):
        plgpu.barrier_arrive(stream.filled.at[stage])


def widen(codes, panels):
    count, rows, width = panels.shape
    panels[...] = codes[...].astype(panels.dtype).reshape(rows, count, width).swapaxes(0, 1)


def read(ref, pairs, offsets=(0,)):
    flat = ref[...]
    found = [
        flat.at[pairs.element + offset].get(mode="fill", wrap_negative_indices=False) for offset in offsets
    ]
    return [jnp.where(pairs.wanted, x, 0) for x in found]


def write(ref, pairs, values, offsets=(0,)):
    """Run by run, so that the race detector sees what each program really writes.

    A run is a row of a strip, with the same row of the strips beside it. It is wanted from its start.
    """
    assert list(offsets) == [8 * i for i in range(len(values))]
    starts, wanted = pairs.element.reshape(-1, 8)[:, 0], pairs.wanted.reshape(-1, 8).sum(1) * len(values)
    runs = jnp.concatenate([x.reshape(-1, 8) for x in values], axis=1).astype(ref.dtype)

    def put(start, run):
        ref[pl.ds(start, len(run))] = run

    def one_by_one():
        @pl.loop(0, len(runs))
        def _(i):
            pl.when(wanted[i] == runs.shape[1])(lambda: put(starts[i], runs[i]))
            pl.when(wanted[i] == 2)(lambda: put(starts[i], runs[i, :2]))

    contiguous = pairs.wanted.all() & (jnp.diff(starts) == runs.shape[1]).all()
    if runs.size > ref.size:
        one_by_one()
    else:
        lax.cond(contiguous, lambda: put(starts[0], runs.ravel()), one_by_one)


@contextlib.contextmanager
def in_place():
    with (
        mock.patch.object(decode_memory.Stream, "fetch", fetch),
        mock.patch.object(decode_fp8, "widen", widen),
        mock.patch.multiple(decode_memory, read=read, write=write),
    ):
        yield
