"""What a kernel knows while it is compiled. Triton gets it as one constant, and folds every branch on it."""

import dataclasses
import itertools
import math
from typing import Any, Self

import jax
from triton.language import constexpr

from pallas_kernels.common import dropout
from pallas_kernels.common.contract import Inputs, Masks, Options, adds_to_logits
from pallas_kernels.common.mods import Op, Program, in_whole_tiles, named
from pallas_kernels.triton import tiles
from pallas_kernels.triton.tiles import Tiles

LOG2E = math.log2(math.e)

# These are [batch, length, heads, dim]. All others are [batch, heads, rows, columns], or end sooner.
_HEADS_THIRD = ("query", "key", "value", "out", "out_remainder", "d_query", "d_key", "d_value", "d_out")

# A section's heads run together, so what they stream should stay in L2.
_SECTION_BYTES, _SECTION_PROGRAMS_A_MULTIPROCESSOR = 16 * 2**20, 4


@dataclasses.dataclass(frozen=True)
class Layout:
    """An operand's extents and strides. A broadcast axis has a stride of 0."""

    batches: int
    rows: int
    columns: int
    batch: int
    head: int
    row: int
    column: int
    widths: tuple[int, ...]  # of the tiles that hold a head's columns

    @classmethod
    def of(cls, name: str, shape: tuple[int, ...], least_width: int | None) -> Self:
        shape += (1,) * (4 - len(shape))
        strides = [math.prod(shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shape)]
        head, row = (2, 1) if name in _HEADS_THIRD else (1, 2)
        widths = tiles.widths(shape[3], least_width) if name in _HEADS_THIRD else ()
        return cls(
            shape[0], shape[row], shape[3], strides[0], strides[head], strides[row], strides[3], widths
        )

    @property
    def parts(self) -> Any:
        return constexpr(len(self.widths))

    def start(self, part: int) -> int:
        return sum(self.widths[:part])

    def width(self, part: int) -> int:
        return self.widths[part]


@dataclasses.dataclass(frozen=True)
class Layouts:
    """Of each operand and result, under its name in the kernels. None where the call has none."""

    query: Layout | None = None
    key: Layout | None = None
    value: Layout | None = None
    bias: Layout | None = None
    mask: Layout | None = None
    band: Layout | None = None
    visits: Layout | None = None
    page_table: Layout | None = None
    sinks: Layout | None = None
    scales: Layout | None = None
    query_segments: Layout | None = None
    key_segments: Layout | None = None
    query_words: Layout | None = None
    key_words: Layout | None = None
    mod_queries: Layout | None = None
    mod_keys: Layout | None = None
    mod_tables: Layout | None = None
    out: Layout | None = None
    out_remainder: Layout | None = None
    lse: Layout | None = None
    lse_remainder: Layout | None = None
    row_max: Layout | None = None
    delta: Layout | None = None
    centre: Layout | None = None
    centre_slope: Layout | None = None
    d_out: Layout | None = None
    d_query: Layout | None = None
    d_key: Layout | None = None
    d_value: Layout | None = None
    d_bias: Layout | None = None
    workspace: Layout | None = None


@dataclasses.dataclass(frozen=True)
class Counts:
    """Of blocks of scores, along each axis."""

    batch: int = 1
    heads: int = 1
    queries: int = 1
    keys: int = 1


def mod_parts(masks: Masks, queries: int, keys: int) -> dict[str, dict[str, jax.Array]]:
    """The operands of `Options.mods`. Those of a group lie end to end in one array."""
    return {
        "queries": in_whole_tiles(masks.mods, "query", queries, tiles.LARGEST),
        "keys": in_whole_tiles(masks.mods, "key", keys, tiles.LARGEST),
        "tables": named(masks.mods, "table"),
    }


@dataclasses.dataclass(frozen=True)
class Step:
    """A `mods.Op`. `number` is a constant, or where an operand starts in its array."""

    name: str
    dtype: str
    number: Any
    first: int | None = None
    second: int | None = None
    third: int | None = None


@dataclasses.dataclass(frozen=True)
class Steps:
    """The part of a `mods.Program` that a result and its slope need, in order."""

    steps: tuple[Step, ...] = ()
    result: int | None = None
    slope: int | None = None

    @classmethod
    def of(cls, program: Program, results: list[int | None], starts: dict[str, int]) -> Self:
        steps: list[Step] = []

        def note(op: Op, *args: int) -> int:
            value = op.value if op.name == "constant" else starts.get(op.value)
            steps.append(Step(op.name, op.dtype, value, *args))
            return len(steps) - 1

        indices = program.evaluate(results, note)
        return cls(tuple(steps), *indices)

    @property
    def count(self) -> int:
        return len(self.steps)

    def at(self, index: int) -> Any:
        return constexpr(self.steps[index])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Params:
    tiles: Tiles
    batch: int  # of one example: `vmap` lines several up
    heads: int
    group: int  # query heads on a key/value head
    queries: int
    keys: int
    widest: int  # of a head's parts
    scale: float
    soft_cap: float | None
    score_mod: Any  # `Steps`, marked as a constant
    mask_mod: Any
    dropout_rate: float
    precision: str | None  # of float32 products, in Triton's words; None for 16 bits
    # Else the logits are a positive multiple of the scores, and the scale folds into a base-2 exponential.
    forms_logits: bool
    windowed: bool
    listed: bool  # a `BlockMap` decides which blocks are visited
    ragged_queries: bool  # a tile may reach past the last one
    ragged_keys: bool
    transposed: bool  # keys are a tile's rows
    section: int  # heads whose tiles run together, longest first
    heads_a_program: int = 1  # in `bwd_dkdv`
    splits: int = 1  # of the keys, in decoding
    page_size: int | None = None  # in decoding with a page table
    owned: Counts = Counts()  # in `bwd_dbias`: the programs, and the steps of each
    summed: Counts = Counts()
    layouts: Layouts = Layouts()

    @classmethod
    def of(cls, kernel: str, inputs: Inputs, masks: Masks, options: Options) -> Self:
        (batch, queries, heads, dim), (_, keys, kv_heads, value_dim) = inputs.query.shape, inputs.value.shape
        chosen, transposed = tiles.choose(kernel, inputs, masks, options), kernel == "bwd_dkdv"
        precision = tiles.precision(inputs.query.dtype, options.precision)
        tile_count = -(-keys // chosen.keys) if transposed else -(-queries // chosen.queries)
        streamed = (queries if transposed else keys) * (dim + value_dim) * inputs.query.dtype.itemsize
        filling = -(-_SECTION_PROGRAMS_A_MULTIPROCESSOR * options.hardware.multiprocessors // tile_count)
        is_plain = not adds_to_logits(inputs, options) and options.soft_cap is None and options.scale > 0
        program, starts = options.mods, dict[str, int]()
        for parts in jax.eval_shape(lambda: mod_parts(masks, queries, keys)).values():
            ends = itertools.accumulate((x.shape[2] for x in parts.values()), initial=0)
            starts.update(zip(parts, ends, strict=False))
        return cls(
            tiles=chosen,
            batch=batch,
            heads=heads,
            group=heads // kv_heads,
            queries=queries,
            keys=keys,
            widest=tiles.widths(max(dim, value_dim), chosen.least_width)[0],
            scale=float(options.scale),
            soft_cap=None if options.soft_cap is None else float(options.soft_cap),
            score_mod=constexpr(Steps.of(program, [program.score, program.slope], starts)),
            mask_mod=constexpr(Steps.of(program, [program.mask], starts)),
            dropout_rate=0.0 if masks.dropout_seeds is None else float(options.dropout_rate),
            precision=precision,
            forms_logits=not is_plain or precision is not None,  # float32 would show the fold's rounding
            windowed=options.left is not None,
            listed=masks.is_irregular,
            ragged_queries=masks.query_lengths is not None or queries % chosen.queries > 0,
            ragged_keys=masks.key_lengths is not None or keys % chosen.keys > 0,
            transposed=transposed,
            section=max(min(filling, _SECTION_BYTES // streamed), 1),
        )

    @property
    def query_tiles(self) -> int:
        return -(-self.queries // self.tiles.queries)

    @property
    def key_tiles(self) -> int:
        return -(-self.keys // self.tiles.keys)

    @property
    def boost(self) -> float:
        """Of the weights that dropout keeps."""
        return 1 / (1 - self.dropout_rate)

    @property
    def dropout_threshold(self) -> int:
        return dropout.threshold(self.dropout_rate)

    @property
    def folded_scale(self) -> float:
        return self.scale * LOG2E
