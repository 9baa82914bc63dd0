"""An MLP's bias and activation in its up product, and their gradients in the product with `down`.

The forward pass saves the activation's slopes in place of its input, so the backward pass only multiplies.
The inner width is a multiple of `TILE`, and a gated MLP has no bias.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.activations import ACTIVATIONS
from pallas_kernels.common.contract import Hardware
from pallas_kernels.common.masking import Index, divide
from pallas_kernels.hopper.wgmma import SLAB
from pallas_kernels.matmul.hopper import TILE, dense
from pallas_kernels.matmul.hopper.dense import PIECE, Pause, Tile, box, pinned
from pallas_kernels.matmul.hopper.mainloop import SHARED, SLOTS
from pallas_kernels.mosaic import fragments
from pallas_kernels.mosaic.refs import Ref, store_directly


def forward(
    x: jax.Array,
    up: jax.Array,
    bias: jax.Array | None,
    activation: str,
    gated: bool,
    hardware: Hardware,
    *,
    saves: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """The activation of `x @ up.T + bias`, and if it `saves`, its slope along each entry of that product.

    A gated tile has two slabs of gates, and then their values. Others are transposed, so that a thread needs
    only two of the bias's entries.
    """
    halves = 1 + gated
    inner, count, piece = len(up) // halves, SHARED // halves, PIECE // halves
    stores = 1 + halves * saves

    def start(block: Index, slab: Index) -> Index:
        return (block * count + (slab & count - 1)) * SLAB + divide(slab, count) * inner

    def product_and_activation(tile: Tile, bias: Ref, outputs: tuple[Ref, Ref]) -> None:
        own_bias = None if bias is None else fragments.load_per_row(bias.at[pl.ds(tile.own, SLAB)])

        def results(gate: jax.Array, value: jax.Array | None = None) -> list[jax.Array]:
            gate = gate if own_bias is None else gate + fragments.along_rows(own_bias, piece)
            point = ACTIVATIONS[activation](gate)
            return [*point] if value is None else [point.value * value, point.slope * value, point.value]

        def job(number: Index, slabs: Sequence[jax.Array], _: None, pause: Pause) -> None:
            pieces = []
            for first in range(0, SLAB, piece):
                pause()
                found = results(*(pinned(x[:, first : first + piece]).astype(jnp.float32) for x in slabs))
                pieces.append(pinned([y.astype(x.dtype) for y in found[:stores]]))
            for i, parts in enumerate(zip(*pieces, strict=True)):
                if i:
                    pause()
                slab, at = jnp.concatenate(parts, 1), start(tile.block, number + (i > 1) * count)
                tile.store(number * stores + i, slab, outputs[i > 0], at, transposed=not gated)

        tile.for_slabs(job, None, pauses=SLAB // piece + stores - 1, together=halves)

    slopes = jax.ShapeDtypeStruct((len(x), len(up)), x.dtype) if saves else None
    out_type, sides = (jax.ShapeDtypeStruct((len(x), inner), x.dtype), slopes), (x, up) if gated else (up, x)
    return dense.product(product_and_activation, *sides, bias, out_type, hardware, shared_start=start)


def backward(
    d_out: jax.Array, down: jax.Array, slopes: jax.Array, hardware: Hardware, *, biased: bool
) -> tuple[jax.Array, jax.Array | None]:
    """The up product's gradient, which is `slopes` times `d_out @ down`, and its float32 column sums.

    The tiles are transposed, so that a thread sums its own columns. A slab of `slopes` comes into a slot,
    and the gradient leaves from there, while the next comes into the other.
    """
    inner = down.shape[1]
    halves = slopes.shape[1] // inner

    def product_and_activation_backward(tile: Tile, slopes: Ref, outputs: tuple[Ref, Ref]) -> None:
        def place(array: Ref, turn: Index) -> Ref:
            row = tile.block * TILE + divide(turn, halves) * SLAB
            return box(array, row, tile.own + (turn & halves - 1) * inner)

        def landed(turn: Index) -> Ref:
            return tile.landed.at[lax.axis_index("warpgroup") * SLOTS + (turn & SLOTS - 1)]

        def fetch(turn: Index, *, pending: int) -> None:
            plgpu.wait_smem_to_gmem(pending, wait_read_only=True)
            plgpu.copy_gmem_to_smem(place(slopes, turn), tile.loop.slot(turn)[1], landed(turn))

        def job(number: Index, slabs: Sequence[jax.Array], sums: Any, pause: Pause) -> Any:
            for turn in (number * halves + half for half in range(halves)):
                pause()
                pl.when(turn + 1 < SHARED * halves)(functools.partial(fetch, turn + 1, pending=0))
                pause(2)
                plgpu.barrier_wait(landed(turn))
                slope = plgpu.load(tile.loop.slot(turn)[0].slab().T, layout=fragments.TILE)
                gradient = slabs[0] * slope
                plain = tile.loop.stage(turn, gradient, transposed=True)
                plgpu.copy_smem_to_gmem(plain, place(outputs[0], turn))
                if biased:
                    sums = pinned(sums + fragments.strip_sums(gradient.astype(jnp.float32)))
            return sums

        fetch(0, pending=SLOTS - 1)
        sums: Any = tile.for_slabs(
            job, fragments.zeros(SLAB, fragments.STRIP) if biased else None, pauses=3 * halves
        )
        if biased:
            store_directly(outputs[1].at[tile.block, pl.ds(tile.own, SLAB)], sums.sum(1))

    partial = jax.ShapeDtypeStruct((pl.cdiv(len(slopes), TILE), inner), jnp.float32) if biased else None
    operands = down, d_out, slopes, (jax.ShapeDtypeStruct(slopes.shape, slopes.dtype), partial), hardware
    gradient, sums = dense.product(product_and_activation_backward, *operands, own_is_transposed=True)
    return gradient, None if sums is None else sums.sum(0)
