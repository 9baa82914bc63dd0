"""Tile sizes. With each, 8 warps fit a T4 multiprocessor: 64K registers and 64 KB of shared memory."""

from typing import NamedTuple

from pallas_kernels.common.contract import Inputs, Masks, Options


class Tiles(NamedTuple):
    rows: int  # of a warpgroup. With 128, each matrix read from shared memory serves two products.
    block: int  # columns of a step
    warpgroups: int
    stages: int  # buffers for each streamed array; two save a barrier in each step
    parked: int  # how many of the operands that stay for the whole loop wait in shared memory

    @property
    def program_rows(self) -> int:
        return self.rows * self.warpgroups


NARROW = {64: Tiles(64, 32, 1, 2, 0), 128: Tiles(64, 32, 2, 2, 0)}

# By kernel, and by the largest head dim that an entry serves. They were timed on an H100, not on a T4.
TABLE = {
    "forward": {64: Tiles(128, 64, 1, 1, 0), 128: Tiles(64, 64, 2, 1, 0)},
    "bwd_dq": {64: Tiles(128, 32, 1, 2, 0), 128: NARROW[128]},
    "bwd_dkdv": {64: NARROW[64], 128: Tiles(64, 32, 2, 1, 1)},
    "bwd_dbias": NARROW,  # it must park nothing, as it keeps new rows for each head
}


def tiles_for(kernel: str, inputs: Inputs, masks: Masks, options: Options) -> Tiles:
    # A bias, a soft cap or a mod takes more registers, and only the tiles of `bwd_dkdv` cannot shrink.
    is_modified = inputs.bias is not None or options.soft_cap is not None or bool(options.mods.ops)
    crowded = is_modified and kernel != "bwd_dkdv"
    # Beside its sums for the keys' centre, `bwd_dq` has no room for labels either.
    crowded |= kernel == "bwd_dq" and (masks.query_segments is not None or masks.dropout_seeds is not None)
    by_dim = NARROW if crowded else TABLE[kernel]
    dim = max(inputs.key.shape[3], inputs.value.shape[3])
    return next(tiles for largest, tiles in by_dim.items() if dim <= largest)
