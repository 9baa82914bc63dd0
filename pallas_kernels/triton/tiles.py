"""Tile sizes: the fastest for each kernel and head dim, shrunk until it fits the card's shared memory.

Triton tells what a kernel needs only once it is compiled, so `shared_bytes` is an estimate from above.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.common import mods
from pallas_kernels.common.contract import Hardware, Inputs, Masks, Options

LARGEST = 128  # every tile's sides divide it

_TF32_PRECISIONS = (None, "default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32")
# Six tensor-core products of 16-bit parts, which come closer to float64 than float32's own do.
EXACT = "bf16x6"


class Sizes(NamedTuple):
    kept: int  # rows that a program owns
    brought: int  # rows that a step loads
    warps: int
    stages: int  # steps whose loads are in flight
    apart: bool = False  # dK and dV each get a launch, as the registers do not hold both


# Each kernel's, for head dims up to 64, 128 and 256. The larger of the key's and the value's counts.
type Table = dict[str, tuple[Sizes, Sizes, Sizes]]

# Where a warpgroup's products read their operands from shared memory.
_FOR_WARPGROUPS: Table = {
    "forward": (Sizes(64, 64, 4, 3), Sizes(64, 64, 4, 3), Sizes(128, 64, 8, 2)),
    "bwd_dkdv": (Sizes(64, 64, 4, 3), Sizes(64, 32, 4, 3), Sizes(64, 32, 4, 3, apart=True)),
    "bwd_dq": (Sizes(64, 64, 4, 3), Sizes(128, 64, 8, 3), Sizes(64, 32, 4, 3)),
    "bwd_dbias": (Sizes(64, 64, 4, 2), Sizes(64, 64, 4, 2), Sizes(64, 64, 4, 1)),
}
# Where operands pass through registers, which steps of the sizes above would overflow.
_FOR_WARPS: Table = {
    "forward": (Sizes(128, 64, 4, 3), Sizes(128, 32, 4, 3), Sizes(64, 32, 4, 2)),
    "bwd_dkdv": (Sizes(64, 32, 4, 3), Sizes(64, 32, 4, 2), Sizes(64, 32, 8, 2)),
    "bwd_dq": (Sizes(128, 32, 4, 3), Sizes(128, 32, 8, 2), Sizes(64, 16, 4, 2)),
    "bwd_dbias": (Sizes(64, 64, 4, 2), Sizes(64, 64, 4, 2), Sizes(32, 32, 4, 2)),
}
# Also for 10.x, whose tensor memory does not hold the parts of taller tiles.
_FLOAT32_FOR_WARPS: Table = {
    "forward": (Sizes(64, 32, 4, 2), Sizes(32, 32, 4, 2), Sizes(16, 16, 4, 2)),
    "bwd_dkdv": (Sizes(32, 32, 4, 2), Sizes(32, 32, 4, 2), Sizes(16, 16, 4, 2)),
    "bwd_dq": (Sizes(64, 32, 4, 2), Sizes(32, 32, 4, 2), Sizes(16, 16, 4, 2)),
    "bwd_dbias": (Sizes(32, 32, 4, 2), Sizes(16, 32, 4, 2), Sizes(16, 16, 4, 2)),
}
_FLOAT32_FOR_WARPGROUPS: Table = _FLOAT32_FOR_WARPS | {
    "forward": (Sizes(64, 32, 4, 2), Sizes(64, 32, 4, 2), Sizes(16, 16, 4, 2)),
    "bwd_dkdv": (Sizes(64, 32, 4, 2), Sizes(32, 32, 4, 2), Sizes(16, 16, 4, 2)),
    "bwd_dq": (Sizes(64, 32, 4, 2), Sizes(64, 32, 4, 2), Sizes(16, 16, 4, 2)),
}
_WARPGROUP_ROWS = 64  # a shorter tile gets the products of single warps on every card
_WARP_ROWS = 16
_DECODE_TILE_BYTES = 16384


@dataclasses.dataclass(frozen=True)
class Tiles:
    queries: int
    keys: int
    warps: int
    stages: int
    apart: bool = False
    least_width: int | None = None  # of the one tile that holds a head; None if it may be two


def side(size: int) -> int:
    """Triton's tiles have sides that are powers of two, and its products sum at least 16 terms."""
    return max(1 << (size - 1).bit_length(), 16)


def widths(dim: int, least_width: int | None) -> tuple[int, ...]:
    """Of the tiles that hold a head: 72 and 80 are 64 + 16. A third part would make `bwd_dkdv` spill."""
    if least_width is not None:
        return (max(side(dim), least_width),)
    half = side(dim) // 2
    return (half, side(dim - half)) if side(dim - half) < half else (side(dim),)


def _least_width(kernel: str, sizes: Sizes, inputs: Inputs) -> int | None:
    """Where warps share rows, each would repeat all of a tile that is no wider than tall, and spill."""
    if kernel != "decode" and sizes.kept >= _WARP_ROWS * sizes.warps:
        return None
    return min(2 * sizes.kept, side(max(inputs.key.shape[3], inputs.value.shape[3])))


def precision(dtype: DTypeLike, asked: str | None) -> str | None:
    if dtype != jnp.float32:
        return None
    return "tf32" if asked in _TF32_PRECISIONS else EXACT


def choose(kernel: str, inputs: Inputs, masks: Masks, options: Options) -> Tiles:
    for sizes in _shrinking(_fastest(kernel, inputs, options.hardware)):
        if shared_bytes(kernel, sizes, inputs, masks, options) <= options.hardware.shared_memory:
            break
    queries, keys = (sizes.brought, sizes.kept) if kernel == "bwd_dkdv" else (sizes.kept, sizes.brought)
    return Tiles(queries, keys, sizes.warps, sizes.stages, sizes.apart, _least_width(kernel, sizes, inputs))


def _fastest(kernel: str, inputs: Inputs, hardware: Hardware) -> Sizes:
    (_, queries, heads, _), itemsize = inputs.query.shape, inputs.query.dtype.itemsize
    dim = max(inputs.key.shape[3], inputs.value.shape[3])
    if kernel == "decode":  # its rows are the queries of a whole group
        rows = min(_DECODE_TILE_BYTES // (side(dim) * itemsize), 64)
        kept = min(side(queries * heads // inputs.key.shape[2]), rows, 128 // itemsize)
        return Sizes(kept, rows, warps=4, stages=3 if dim <= 64 else 2)
    if itemsize == 4:
        table = _FLOAT32_FOR_WARPGROUPS if _generation(hardware) == 9 else _FLOAT32_FOR_WARPS
    else:
        table = _FOR_WARPGROUPS if _has_warpgroups(hardware) else _FOR_WARPS
    return table[kernel][(dim > 64) + (dim > 128)]


def _generation(hardware: Hardware) -> int:
    return hardware.capability[0] if hardware.capability else 0


def _has_warpgroups(hardware: Hardware) -> bool:
    return 9 <= _generation(hardware) < 12


def _shrinking(sizes: Sizes) -> Iterator[Sizes]:
    """What costs the least speed goes first. The last fits every card."""
    yield sizes
    yield (sizes := sizes._replace(stages=min(sizes.stages, 2)))
    for least in (32, 16):
        while sizes.brought > least:
            yield (sizes := sizes._replace(brought=sizes.brought // 2))
        while sizes.kept > least:
            yield (sizes := sizes._replace(kept=sizes.kept // 2, warps=4))
    yield sizes._replace(stages=1)


def shared_bytes(kernel: str, sizes: Sizes, inputs: Inputs, masks: Masks, options: Options) -> int:
    least_width = _least_width(kernel, sizes, inputs)
    columns, value_columns = (sum(widths(x.shape[3], least_width)) for x in (inputs.key, inputs.value))
    dtype, both = inputs.query.dtype, columns + value_columns  # a step brings K and V, or Q and dO
    kept, brought, pairs = sizes.kept, sizes.brought, sizes.kept * sizes.brought
    by_warpgroups = _has_warpgroups(options.hardware) and kept >= _WARPGROUP_ROWS
    operand = (
        6 if precision(dtype, options.precision) == EXACT else dtype.itemsize
    )  # bytes, as a product reads it

    resident = kept * (columns if kernel in ("forward", "decode") else both) * operand
    step = brought * both * dtype.itemsize + 16 * (kept + brought)
    if kernel == "bwd_dbias":
        resident, step = 0, step + kept * both * dtype.itemsize
    step += 4 * (pairs if mods.named(masks.mods, "table") else 0) + 4 * brought * len(masks.mods or ())
    if inputs.bias is not None:
        step += pairs * inputs.bias.dtype.itemsize
    # A warpgroup's product reads its buffer in place, and from 10.0 on until the step after.
    buffers = max(sizes.stages - 1, 1)
    if by_warpgroups:
        buffers = sizes.stages + (_generation(options.hardware) >= 10)

    # Tiles that change hands between warps.
    scratch = (1 if kernel == "forward" and by_warpgroups else 2) * pairs * operand
    if inputs.bias is not None or masks.dense is not None or options.mods.ops:
        scratch += pairs * 4
    if by_warpgroups and dtype.itemsize == 4:
        scratch += brought * both * operand
    if kernel == "bwd_dkdv" and options.backward == "atomic":
        scratch += brought * columns * 4 + kept * columns * operand  # dQ, and the centred keys
    return resident + buffers * step + scratch
