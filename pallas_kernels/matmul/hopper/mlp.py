"""An MLP's bias and activation in its up product, and their gradients in the product with `down`.

Both give what a product and `reductions.activation` do. The inner width is a multiple of `TILE`.
"""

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
from pallas_kernels.hopper import copies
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
    """The activation of `x @ up.T + bias`, and if it `saves`, that product.

    If `gated`, a tile has two slabs of gates, and then their values.
    """
    halves = 1 + gated
    inner, count, stores = len(up) // halves, SHARED // halves, halves * saves

    def start(block: Index, slab: Index) -> Index:
        return (block * count + (slab & count - 1)) * SLAB + divide(slab, count) * inner

    def product_and_activation(tile: Tile, bias: Ref, outputs: tuple[Ref, Ref]) -> None:
        def job(number: Index, slabs: Sequence[jax.Array], _: None, pause: Pause) -> None:
            starts = [start(tile.block, number + half * count) for half in range(halves)]
            slot, pieces = number * (1 + stores), []
            for half in range(stores):
                pause()
                tile.store(slot + half, slabs[half], outputs[1], starts[half])
            for first in range(0, SLAB, PIECE):
                biases = [] if bias is None else [_load_columns(bias, at + first) for at in starts]
                pause()
                wide = [pinned(slab[:, first : first + PIECE]).astype(jnp.float32) for slab in slabs]
                gate, *value = _added(wide, biases, 1)
                result = ACTIVATIONS[activation](gate).value
                pieces.append(pinned((result * value[0] if gated else result).astype(x.dtype)))
            tile.store(slot + stores, jnp.concatenate(pieces, 1), outputs[0], starts[0])

        tile.for_slabs(job, None, pauses=stores + SLAB // PIECE, together=halves)

    saved = jax.ShapeDtypeStruct((len(x), len(up)), x.dtype) if saves else None
    out_type = jax.ShapeDtypeStruct((len(x), inner), x.dtype), saved
    return dense.product(product_and_activation, x, up, bias, out_type, hardware, shared_start=start)


def backward(
    d_out: jax.Array,
    down: jax.Array,
    saved: jax.Array,
    bias: jax.Array | None,
    activation: str,
    gated: bool,
    hardware: Hardware,
) -> tuple[jax.Array, jax.Array | None]:
    """The gradients of `saved` and, in float32, of `bias`, where the activation's is `d_out @ down`.

    The tiles are transposed, so that a thread sums a column by itself. A slab of `saved` comes into a slot,
    and its gradient leaves from there.
    """
    halves, inner = 1 + gated, down.shape[1]

    def product_and_activation_backward(tile: Tile, operands: tuple[Ref, Ref], outputs: Any) -> None:
        (saved, bias), (d_saved, partial) = operands, outputs
        starts = [tile.own + half * inner for half in range(halves)]
        biases = [] if bias is None else [fragments.load_per_row(bias.at[pl.ds(at, SLAB)]) for at in starts]

        def job(number: Index, slabs: Sequence[jax.Array], sums: list[jax.Array], pause: Pause) -> Any:
            row = tile.block * TILE + number * SLAB
            slots = [tile.loop.slot(number * halves + half) for half in range(halves)]
            landed = tile.landed.at[lax.axis_index("warpgroup") * SLOTS + (number * halves & SLOTS - 1)]
            pause()
            plgpu.wait_smem_to_gmem(SLOTS - halves, wait_read_only=True)
            for (_, plain), at in zip(slots, starts, strict=True):
                plgpu.copy_gmem_to_smem(box(saved, row, at), plain, landed)
            for first in range(0, SLAB, PIECE):
                pause()
                if first == 0:
                    plgpu.barrier_wait(landed)
                places = [slot.rows(first, PIECE) for slot, _ in slots]
                wide = [plgpu.load(x.slab().T, layout=fragments.TILE).astype(jnp.float32) for x in places]
                gate, *value = _added(wide, biases, 0)
                d_result = pinned(slabs[0][:, first : first + PIECE]).astype(jnp.float32)
                point = ACTIVATIONS[activation](gate)
                gradients = [d_result * point.slope]
                if gated:
                    gradients = [gradients[0] * value[0], d_result * point.value]
                for gradient, place in zip(gradients, places, strict=True):
                    copies.store_transposed(gradient.astype(d_out.dtype), place)
                sums = [pinned(x + fragments.strip_sums(y)) for x, y in zip(sums, gradients, strict=False)]
            plgpu.commit_smem()
            for (_, plain), at in zip(slots, starts, strict=True):
                plgpu.copy_smem_to_gmem(plain, box(d_saved, row, at))
            return sums

        zeros = [fragments.zeros(SLAB, fragments.STRIP) for _ in biases]
        for total, at in zip(tile.for_slabs(job, zeros, pauses=1 + SLAB // PIECE), starts, strict=False):
            store_directly(partial.at[tile.block, pl.ds(at, SLAB)], total.sum(1))

    sums = jax.ShapeDtypeStruct((pl.cdiv(len(saved), TILE), saved.shape[1]), jnp.float32)
    out_type = jax.ShapeDtypeStruct(saved.shape, saved.dtype), None if bias is None else sums
    operands = product_and_activation_backward, down, d_out, (saved, bias), out_type, hardware
    d_saved, partial = dense.product(*operands, own_is_transposed=True, fetches=halves)
    return d_saved, None if bias is None else partial.sum(0)


def _load_columns(bias: Ref, first: Index) -> jax.Array:
    piece = bias.at[pl.ds(pl.multiple_of(first, PIECE), PIECE)]
    return plgpu.load(piece, layout=fragments.TILE.reduce(0), optimized=False)


def _added(pieces: list[jax.Array], biases: list[jax.Array], axis: int) -> list[jax.Array]:
    if not biases:
        return pieces
    return [x + lax.broadcast_in_dim(bias, x.shape, [axis]) for x, bias in zip(pieces, biases, strict=True)]
