"""Plain forms of what the interpreter cannot run in the attention kernels. Only a GPU runs the real ones."""

import contextlib
import functools
from unittest import mock

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper import atomic_sums, memory, tile_scheduler, wgmma
from pallas_kernels.mosaic import fragments, mods


def draw(self, number, slot):
    """One of the orders in which programs may draw from the counter."""
    slot[0] = lax.axis_index("program") + number * self.programs


def add_directly(target, tile):
    target[...] += tile


def multiply(accumulator, left, right, codes=None):
    """In pieces that lie within a slab. The race detector must see wgmma read them, not ordinary loads."""

    def piece(x, rows, columns):
        if not isinstance(x, wgmma.Matrix):
            return x[:, columns.start : columns.stop]
        rows, columns = (columns, rows) if x.transposed else (rows, columns)
        ref = x.rows(rows.start, len(rows)).slab(columns.start // wgmma.SLAB).at[:, : len(columns)]
        return ref.T if x.transposed else ref

    def cut(size, by_slab):
        step = wgmma.SLAB if by_slab else size
        return [range(first, min(first + step, size)) for first in range(0, size, step)]

    def add(columns, sums):
        for inner in cut(right.shape[right.transposed], sums_columns):
            plgpu.wgmma(sums, piece(left, range(64), inner), piece(right, inner, columns))

    def product(columns, sums):
        add(columns, sums)
        return sums[...]

    if codes is not None:
        dtypes = ({"e4m3": jnp.float8_e4m3fn, "e5m2": jnp.float8_e5m2}[name] for name in codes.split("."))
        a, b = (x.slab()[...].view(y).astype(jnp.float32) for x, y in zip((left, right), dtypes, strict=True))
        accumulator[...] += a @ b.T
        return None
    sums_columns = right.transposed or (isinstance(left, wgmma.Matrix) and not left.transposed)
    parts = cut(accumulator.shape[1], not right.transposed)
    if len(parts) == 1:
        return add(*parts, accumulator)
    products = [
        pl.run_scoped(functools.partial(product, x), plgpu.ACC((64, len(x)), "float32")) for x in parts
    ]
    accumulator[...] += jnp.concatenate(products, axis=1)


def clear_from(matrix, first):
    for slab in map(matrix.slab, range(-(-matrix.shape[1] // wgmma.SLAB))):
        slab[...] = jnp.where(lax.broadcasted_iota(jnp.int32, slab.shape, 0) < first, slab[...], 0)


def stage(buffer, strips):
    buffer[...] = jnp.concatenate(strips).reshape(buffer.shape)


def look_up(table, index):
    """An index outside the table spoils the whole tile, even where a mask hides it. -1 is a NaN's bits."""
    is_inside = ((index >= 0) & (index < table.shape[0])).all()
    return jnp.where(is_inside, table[...][index], -1)


@contextlib.contextmanager
def in_place():
    with (
        mock.patch.object(wgmma, "multiply", multiply),
        mock.patch.multiple(atomic_sums, add_directly=add_directly, stage=stage),
        mock.patch.object(fragments, "any_in_warp", jnp.any),
        mock.patch.multiple(mods, look_up=look_up, keep=jnp.where),
        mock.patch.object(tile_scheduler.TileScheduler, "draw", draw),
        mock.patch.multiple(memory, clear_from=clear_from, rows_buffer=memory.swizzled),
    ):
        yield
