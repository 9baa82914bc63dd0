"""Grouped products for capability 8.0 and up. A program forms one tile of the result."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pallas_kernels.common.contract import Hardware
from pallas_kernels.common.varying import vary_like
from pallas_kernels.matmul.grouped import Rows, cut
from pallas_kernels.triton import launch, products, tiles, toolchain


class Tiles(NamedTuple):
    height: int
    width: int
    depth: int
    warps: int = 4
    stages: int = 3


@dataclasses.dataclass(frozen=True)
class Call:
    tiles: Tiles
    precision: str | None
    left: int  # the width of each side's rows
    right: int
    gathers_left: bool
    gathers_right: bool = False
    transposed: bool = False


def product(x: Rows, weights: jax.Array, sizes: jax.Array, transposed: bool, hardware: Hardware) -> jax.Array:
    outputs, usual = weights.shape[2 - transposed], triton.next_power_of_2(triton.cdiv(x.count, len(sizes)))
    shape = _tiles(min(max(usual, 16), 128), x.array)
    call = Call(shape, _precision(x), x.width, outputs, x.sources is not None, transposed=transposed)
    runs = cut(jnp.append(sizes, x.count - sizes.sum(dtype=jnp.int32)), x.count, shape.height)
    table = jnp.stack([jnp.where(runs.group < len(sizes), runs.group, -1), runs.first, runs.rows], axis=1)
    programs = len(table) * triton.cdiv(outputs, shape.width)
    return _launch(grouped_product, call, programs, (x.count, outputs), hardware, *x, weights, table)


def outer(left: Rows, right: Rows, sizes: jax.Array, hardware: Hardware) -> jax.Array:
    shape, gathers = _tiles(128, left.array), (x.sources is not None for x in (left, right))
    call = Call(shape, _precision(left), left.width, right.width, *gathers)
    programs = len(sizes) * triton.cdiv(left.width, shape.height) * triton.cdiv(right.width, shape.width)
    table, result = (
        jnp.stack([jnp.cumsum(sizes) - sizes, sizes], axis=1),
        (len(sizes), left.width, right.width),
    )
    return _launch(grouped_outer, call, programs, result, hardware, *left[:2], *right[:2], table)


def _tiles(height: int, x: jax.Array) -> Tiles:
    """With few rows memory sets the pace, so tiles are narrow and deep. All fit 64 KiB of shared memory."""
    if x.dtype == jnp.float32:
        return Tiles(min(height, 64), 64, 32)
    width, depth_bytes = (64, 128) if height <= 32 else (128, 64)
    return Tiles(height, width, depth_bytes // x.dtype.itemsize, stages=4)


def _precision(x: Rows) -> str | None:
    return tiles.precision(x.array.dtype, jax.config.jax_default_matmul_precision)


def _launch(
    kernel: Any, call: Call, programs: int, shape: tuple[int, ...], hardware: Hardware, *operands: Any
) -> jax.Array:
    [out] = launch.jax_triton.triton_call(
        *(operands[-1] if x is None else x for x in operands),  # an absent one needs a stand-in
        kernel=kernel,
        name=kernel.__name__,
        out_shape=[jax.ShapeDtypeStruct(shape, Rows(operands[0]).result_dtype)],
        grid=programs,
        zeroed_outputs=(),
        num_warps=call.tiles.warps,
        num_stages=call.tiles.stages,
        compute_capability=toolchain.target(hardware.capability or (0, 0)),
        call=call,
    )
    return vary_like(out, operands)


@triton.jit
def _starts(
    array: tensor, sources: tensor, rows: tensor, present: tensor, width: constexpr, gathers: constexpr
) -> tensor:
    if gathers:
        rows = tl.load(sources + rows, present, 0)
    return (array + rows.to(tl.int64) * width)[:, None]


@triton.jit
def grouped_product(
    x: tensor, sources: tensor, scale: tensor, weights: tensor, table: tensor, out: tensor, call: constexpr
) -> None:
    height: constexpr = call.tiles.height
    width: constexpr = call.tiles.width
    depth: constexpr = call.tiles.depth
    across: constexpr = (call.right + width - 1) // width
    # Bands of 8 tiles are walked column by column, so that the programs at work share their operands in L2.
    top, within = tl.program_id(0) // (8 * across) * 8, tl.program_id(0) % (8 * across)
    band = tl.minimum(tl.num_programs(0) // across - top, 8)
    entry = table + 3 * (top + within % band)
    group, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    rows, present = first + tl.arange(0, height), tl.arange(0, height) < count
    columns = (within // band * width + tl.arange(0, width))[None, :]
    left = _starts(x, sources, rows, present, call.left, call.gathers_left)
    right = weights + group.to(tl.int64) * (call.left * call.right)
    total = tl.full((height, width), 0, tl.float32)
    for start in tl.range(0, tl.where((group >= 0) & (count > 0), call.left, 0), depth):
        k = start + tl.arange(0, depth)
        at = columns * call.left + k[:, None] if call.transposed else k[:, None] * call.right + columns
        a = tl.load(left + k[None, :], present[:, None] & (k < call.left)[None, :], 0.0)
        b = tl.load(right + at, (k < call.left)[:, None] & (columns < call.right), 0.0)
        total = tl.dot(a, b, total) if a.dtype.is_fp8() else products.product(a, b, total, call)
    if x.dtype.element_ty.is_fp8():
        total *= tl.load(scale)
    target = _starts(out, sources, rows, present, call.right, False) + columns
    tl.store(target, total.to(out.dtype.element_ty), present[:, None] & (columns < call.right))


@triton.jit
def grouped_outer(
    left: tensor,
    left_sources: tensor,
    right: tensor,
    right_sources: tensor,
    table: tensor,
    out: tensor,
    call: constexpr,
) -> None:
    height: constexpr = call.tiles.height
    width: constexpr = call.tiles.width
    depth: constexpr = call.tiles.depth
    down: constexpr = (call.left + height - 1) // height
    across: constexpr = (call.right + width - 1) // width
    group, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    first, count = tl.load(table + 2 * group), tl.load(table + 2 * group + 1)
    i, j = tile // across * height + tl.arange(0, height), tile % across * width + tl.arange(0, width)
    total = tl.full((height, width), 0, tl.float32)
    for start in tl.range(0, count, depth):
        rows, present = first + start + tl.arange(0, depth), start + tl.arange(0, depth) < count
        a = _starts(left, left_sources, rows, present, call.left, call.gathers_left) + i[None, :]
        b = _starts(right, right_sources, rows, present, call.right, call.gathers_right) + j[None, :]
        a = tl.load(a, present[:, None] & (i < call.left)[None, :], 0)
        b = tl.load(b, present[:, None] & (j < call.right)[None, :], 0)
        total = products.product(tl.trans(a), b, total, call)
    target = out + group.to(tl.int64) * (call.left * call.right) + i[:, None] * call.right + j[None, :]
    tl.store(target, total.to(out.dtype.element_ty), (i < call.left)[:, None] & (j < call.right)[None, :])
