"""Tile sizes and pipeline depths, from the table in tiles.toml.

A kernel takes the first entry that fits in shared memory beside the call's bias, mask and labels.
"""

import dataclasses
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from pallas_kernels.common.contract import Inputs, Options

TABLE_FILE = Path(__file__).with_suffix(".toml")
TABLE: dict[str, dict[str, list[dict[str, Any]]]] = tomllib.loads(TABLE_FILE.read_text(encoding="utf-8"))
MAX_HEAD_DIM, MAX_DECODE_DIM = 512, 256
CHUNK = 128  # columns of a wide head that two consumers share
DELTA_DIM = 128  # up to which `bwd_dq` has shared memory for out
LONG_KEYS = 8192  # from which wider steps repay the loss of a second buffer for Q
LIGHT_OPERANDS = 4  # of a `mask_mod`, for which the tall tile still has registers
STEP_OVERHEAD = 24  # what a step costs beside its products, in columns of scores
ACCUMULATOR_REGISTERS = 208  # of a thread's 240


class Dims(NamedTuple):
    """The head dims that the products see: multiples of 16, or of `CHUNK` for wide heads."""

    key: int
    value: int

    @classmethod
    def of(cls, inputs: Inputs) -> "Dims":
        dims = cls(inputs.key.shape[3], inputs.value.shape[3])
        return cls(*(dim + -dim % (CHUNK if dims.is_wide else 16) for dim in dims))

    @property
    def is_wide(self) -> bool:
        """Then 64 rows of a result need the registers of two warpgroups."""
        return max(self) > 256

    @property
    def is_narrow(self) -> bool:
        return max(self) <= 64

    @property
    def splits_keys(self) -> bool:
        """Beyond dim 128, dK or dV alone fills a warpgroup's registers."""
        return max(self) > 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForwardTiles:
    warpgroups: int = 2  # that compute; each owns 64 queries
    split: bool = False  # both take the same 64 queries, and half of the value's columns
    keys: int  # a step
    stages: int
    query_stages: int = 2
    mod_stages: int = 2  # of the bias, the mask and the keys' labels
    slabs: int = 2  # of 8 KiB a warpgroup, through which results leave
    l2_mib: int = 8  # for the keys and values of the heads that run together

    @property
    def rows(self) -> int:
        return 64 if self.split else 64 * self.warpgroups


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeyTiles:
    split: bool  # both consumers take the same 64 keys, one for dK and one for dV
    queries: int = 64  # a step
    stages: int  # of queries
    key_stages: int = 1
    slabs: int = 2  # with none, results go straight from registers
    l2_mib: int = 12  # for Q, dO and dQ of the heads that run together


@dataclasses.dataclass(frozen=True, kw_only=True)
class QueryTiles:
    warpgroups: int = 2
    keys: int = 64
    stages: int
    value_stages: int
    query_stages: int = 1
    slabs: int = 2
    l2_mib: int = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class BiasTiles:
    keys: int
    stages: int
    bias_stages: int = 1


def _entries(kernel: str, dim: int) -> list[dict[str, Any]]:
    """Those of the first list that reaches `dim`, and then those for wider heads, which need less room."""
    return [entry for most, entries in TABLE[kernel].items() if dim <= int(most) for entry in entries]


def _fitted(step: int, length: int, options: Options) -> int:
    """Without a band, narrower steps may waste less past the end: 257 keys take three of 96."""
    if options.left is not None or options.right is not None:
        return step
    return min(range(step, 32, -16), key=lambda size: -(-length // size) * (size + STEP_OVERHEAD))


def keys_a_query(inputs: Inputs, options: Options) -> int:
    """Roughly, on average."""
    queries, keys = inputs.query.shape[1], inputs.key.shape[1]
    if options.right is None:
        return keys
    visible = keys - min(queries, keys) // 2
    return visible if options.left is None else min(visible, options.left + options.right + 1)


def forward_tiles(inputs: Inputs, options: Options, *, is_plain: bool) -> list[ForwardTiles]:
    """At dim 64 the exponentials take as long as the products, and a third warpgroup hides more of them.

    Its tall tile must not waste too much on the diagonal and at the end, unless a bias adds work.
    A soft cap, a `score_mod` or a large `mask_mod` leaves it no registers.
    """
    queries, keys, dims = inputs.query.shape[1], inputs.key.shape[1], Dims.of(inputs)
    if dims.is_wide:
        return [ForwardTiles(split=True, **entry) for entry in _entries("wide_forward", max(dims))]
    held = len(options.mods.operand_names(options.mods.mask))
    is_light = options.soft_cap is None and options.mods.score is None and held <= LIGHT_OPERANDS
    wastes_little = options.right is None and queries + -queries % 192 <= 1.1 * (queries + -queries % 128)
    is_tall = is_light and (wastes_little or queries > (4096 if inputs.bias is None else 512))
    entries = _entries("tall_forward", max(dims)) * is_tall + _entries("forward", dims.value)
    if is_plain and options.right is None and keys >= LONG_KEYS and dims.value > 64:
        entries = _entries("long_forward", max(dims)) + entries
    if is_plain:
        entries = [entry | {"keys": _fitted(entry["keys"], keys, options)} for entry in entries]
    return [ForwardTiles(**entry) for entry in entries]


def key_tiles(inputs: Inputs, options: Options, *, is_plain: bool) -> list[KeyTiles]:
    """A plain call that keeps no dS takes the widest step for which an unsplit tile has registers."""
    dims, queries = Dims.of(inputs), inputs.query.shape[1]
    plain = [
        KeyTiles(split=False, **entry | {"queries": _fitted(entry["queries"], queries, options)})
        for entry in _entries("plain_keys", max(dims))
        if sum(dims) // 2 + entry["queries"] <= ACCUMULATOR_REGISTERS
    ]
    takes_any_step = is_plain and options.backward == "recompute" and options.left is None
    return plain * takes_any_step + [
        KeyTiles(split=dims.splits_keys, **x) for x in _entries("keys", max(dims))
    ]


def has_room_for_delta(inputs: Inputs) -> bool:
    """Whether `bwd_dq` can hold out beside Q and dO."""
    return max(Dims.of(inputs)) <= DELTA_DIM and inputs.bias is None


def query_tiles(inputs: Inputs, options: Options, *, is_plain: bool) -> list[QueryTiles]:
    """Wide steps are for plain calls: they leave no registers for more, and overshoot a window's edges."""
    candidates = [QueryTiles(**entry) for entry in _entries("queries", Dims.of(inputs).key)]
    if not is_plain or options.left is not None:
        return [tiles for tiles in candidates if tiles.keys == 64]
    return [dataclasses.replace(x, keys=_fitted(x.keys, inputs.key.shape[1], options)) for x in candidates]


def bias_tiles(dims: Dims) -> list[BiasTiles]:
    return [BiasTiles(**entry) for entry in _entries("bias", max(dims))]
