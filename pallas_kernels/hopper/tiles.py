"""Tile sizes and pipeline depths. `python -m benchmarks.tune` times them beside their neighbours."""

import dataclasses

HEAD_DIMS = (64, 128)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForwardTiles:
    warpgroups: int  # that compute; each owns 64 queries
    keys: int  # a step
    stages: int
    l2_mib: int = 8  # for the keys and values of the heads that run together

    @property
    def query_in_registers(self) -> bool:
        """Else it stays in shared memory, and the next tile's needs a second buffer."""
        return self.warpgroups == 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackwardTiles:
    stages: int  # of queries
    key_stages: int
    l2_mib: int = 12  # for Q, dO and dQ of the heads that run together


def forward_tiles(dim: int, queries: int) -> ForwardTiles:
    if dim == 128:
        return ForwardTiles(warpgroups=2, keys=128, stages=2)
    # At dim 64 the exponentials take as long as the products, and a third warpgroup hides more of them.
    # On short rows its taller tile wastes too much on the diagonal and at the end.
    return ForwardTiles(warpgroups=3 if queries > 4096 else 2, keys=128, stages=3)


def backward_tiles(dim: int) -> BackwardTiles:
    return BackwardTiles(stages=4, key_stages=2) if dim == 64 else BackwardTiles(stages=2, key_stages=1)
