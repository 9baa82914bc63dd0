"""Split-K decoding (Flash-Decoding): attention over one split of the keys.

A program is one warpgroup and serves one key/value head. All queries of the head's group are the rows of
one tile, so they share a read of K and V; more than 64 take several programs. Memory sets the pace, so a
step is plain: S = Q K', an online softmax, O += P V, and then it refills its stage of the ring buffer,
which prefetches across the ends of rows.

A paged block is fetched in pieces that each lie in one page. A row's last piece moves back to end with the
row, so that no unused slot is read, and the keys that it then repeats are hidden. `decode_fp8`
widens a block in fp8 before each product.

A whole row goes straight to the output, and a partial result to `decode_combine`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.contract import Options, cache_slots
from pallas_kernels.common.masking import Index, divide
from pallas_kernels.common.varying import vary_like
from pallas_kernels.hopper import decode_memory as memory
from pallas_kernels.hopper.decode_combine import Partials, combine
from pallas_kernels.hopper.decode_fp8 import Codes
from pallas_kernels.hopper.decode_memory import PANEL, Stream
from pallas_kernels.hopper.decode_splits import Cursor, Splits
from pallas_kernels.hopper.pages import Pieces
from pallas_kernels.hopper.prefill import prefill as prefill
from pallas_kernels.hopper.wgmma import opaque
from pallas_kernels.mosaic.fragments import LOG2E, NO_LOGIT, ROWS, STRIP, TILE, along_rows, strips, tanh
from pallas_kernels.mosaic.online_softmax import OnlineSoftmax
from pallas_kernels.mosaic.refs import Ref, swizzled

# By panels in a head: the keys of a block, the stages of the ring, and the programs on a multiprocessor.
RING = {1: (128, 3, 1), 2: (128, 2, 1), 3: (64, 3, 1), 4: (64, 2, 1)}
# At dim 64, one program cannot issue a paged block's many copies and still keep up with the memory.
PAGED_RING = RING | {1: (128, 2, 2)}
# In fp8 a step has more to do for half the bytes, so as many programs as fit overlap their steps.
FP8_RING = {1: (128, 3, 3), 2: (64, 2, 3), 3: (64, 2, 2), 4: (64, 3, 1)}


def decode(
    query: jax.Array,
    key_cache: jax.Array,
    value_cache: jax.Array,
    lengths: jax.Array,
    options: Options,
    page_table: jax.Array | None = None,
    sinks: jax.Array | None = None,
    scales: jax.Array | None = None,
) -> jax.Array:
    batch, queries, heads, dim = query.shape
    _, page_size, kv_heads, _ = key_cache.shape
    panels, group = pl.cdiv(dim, PANEL), heads // kv_heads
    tile_heads = min(group, ROWS // queries)
    split_size = kv_heads * pl.cdiv(group, tile_heads)
    ring = RING if page_table is None else PAGED_RING if scales is None else FP8_RING
    block, stages, together = ring[panels]
    most = together * options.hardware.multiprocessors // split_size
    piece = block if page_table is None else math.gcd(page_size, block)
    slots = cache_slots(key_cache, page_table)
    splits = Splits.of(query, slots, options, block, most, 1 if page_table is None else piece)
    lengths = splits.with_starts(lengths)
    partial_rows = (batch + splits.count - 1) * queries * heads
    programs, multiprocessors = splits.count * split_size, options.hardware.multiprocessors
    if scales is None:
        cache_stream = Stream.of(stages, panels, block, query.dtype, page_table is not None)
        scratch: Any = [Stream.of(2, panels, ROWS, query.dtype), cache_stream, cache_stream, None]
        grid: Any = {"grid": (splits.count, split_size), "grid_names": ("split", "member")}
    else:
        # A multiprocessor's programs share a thread block, or ptxas would give each too many registers.
        # They have room for one stage of queries each. The first splits go to different multiprocessors.
        codes = Codes.of(together * stages, panels, block)
        wide = swizzled((together, panels, block, PANEL), query.dtype)
        scratch = [Stream.of(together, panels, ROWS, query.dtype), codes, codes, wide]
        blocks = max(min(programs, multiprocessors), pl.cdiv(programs, together))
        grid = {"grid": (blocks,), "grid_names": ("block",), "num_threads": together, "thread_name": "seat"}

    def decode_attention(*refs: Ref) -> None:
        def run(member: Index, split: Index, seat: Index) -> None:
            _Program(options, splits, tile_heads, stages, member, split, seat, *refs).run()

        if scales is None:
            return run(lax.axis_index("member"), lax.axis_index("split"), 0)
        seat = lax.axis_index("seat")
        number = seat * blocks + lax.axis_index("block")
        split = divide(number, split_size)
        pl.when(number < programs)(lambda: run(number - split * split_size, split, seat))

    out, partials = plgpu.kernel(
        decode_attention,
        out_type=(
            jax.ShapeDtypeStruct((query.size,), query.dtype),
            Partials(*(jax.ShapeDtypeStruct((partial_rows * width,), jnp.float32) for width in (dim, 2))),
        ),
        scratch_types=scratch,
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane, reduction_scratch_bytes=0
        ),
        **grid,
    )(query, key_cache, value_cache, lengths, page_table, sinks, scales)
    if splits.may_split_a_row:
        out = combine(out, partials, lengths, splits, dim)
    return vary_like(out.reshape(query.shape), (query, key_cache, value_cache, lengths, page_table))


@dataclasses.dataclass
class _Program:
    options: Options
    splits: Splits
    tile_heads: int
    stages: int
    member: Index  # among the split's programs
    split: Index
    seat: Index  # among the programs of a thread block, each of which has its own stages of every buffer
    query: Ref
    key_cache: Ref
    value_cache: Ref
    lengths: Ref
    page_table: Ref | None
    sinks: Ref | None
    scales: Ref | None
    out: Ref
    partials: Partials
    queries: Stream
    keys: Any  # a `Stream`, or in fp8 `Codes`
    values: Any
    wide: Ref | None  # the panels that `Codes` are widened into

    def __post_init__(self) -> None:
        _, self.tokens, self.heads, self.dim = self.query.shape
        kv_heads = self.key_cache.shape[2]
        group, tile = self.heads // kv_heads, divide(self.member, kv_heads)
        self.kv_head = self.member - tile * kv_heads
        self.first_head = self.kv_head * group + tile * self.tile_heads
        self.is_fp8, self.first_stage = self.scales is not None, self.seat * self.stages
        # The tile's rows run over (token, head). Those that are not present hold anything, and stay apart.
        row, self.column = (plgpu.broadcasted_iota(jnp.int32, (ROWS, STRIP), i, layout=TILE) for i in (0, 1))
        self.token = divide(row, self.tile_heads)
        self.head = self.first_head + row - self.token * self.tile_heads
        self.present = (self.token < self.tokens) & (self.head < (self.kv_head + 1) * group)

    def run(self) -> None:
        plgpu.griddepcontrol_wait()
        self.key_scale = 1.0 if self.scales is None else self.scales[0, self.kv_head]
        start, self.count, _ = self.splits.range_of(self.lengths, self.split)
        pl.when(self.count > 0)(lambda: self.fetch_query(start.row))

        def fill(stage: Index, ahead: Cursor) -> Cursor:
            self.find(ahead)(self.first_stage + stage)
            return self.splits.after(self.lengths, ahead, 1)

        ahead = lax.fori_loop(np.int32(0), jnp.minimum(self.count, self.stages), fill, start)
        lax.while_loop(
            lambda state: state[0] < self.count, lambda x: self.partial(*x), (np.int32(0), start, ahead)
        )

    def query_stage(self, row: Index) -> Index:
        return self.seat if self.is_fp8 else row & 1

    def fetch_query(self, row: Index) -> None:
        stage = self.query_stage(row)
        self.queries.fetch(stage, self.query, (row, 0, self.first_head), (self.tokens, self.tile_heads))

    def find(self, place: Cursor) -> Callable[[Index], None]:
        """Looks a block up, and returns what fetches it into a stage. `place` may be past the last."""
        first, block, table = self.splits.first_key(place), self.splits.block, self.page_table
        streams = (self.keys, self.key_cache), (self.values, self.value_cache)
        if table is None:

            def fetch(stage: Index) -> None:
                for stream, cache in streams:
                    stream.fetch(stage, cache, (place.row, first, self.kv_head), (block, 1))

            return fetch

        def locate(offset: Index) -> tuple[Index, Index]:
            """Before a page's start, TMA gives 0."""
            key, page_size = first + offset, self.key_cache.shape[1]
            index = divide(jnp.maximum(key, 0), page_size)
            page = table[jnp.minimum(place.row, self.splits.batch - 1), index]
            return page, jnp.minimum(key, place.length - self.splits.piece) - index * page_size

        def fetch_pieces(stage: Index) -> None:
            plgpu.commit_smem()  # all warps are done with the stage
            for stream, cache in streams:
                stream.fetch_pieces(stage, pieces._replace(cache=cache))

        pieces = Pieces.of(self.key_cache, self.kv_head, block, locate)
        return fetch_pieces

    def partial(self, done: Index, place: Cursor, ahead: Cursor) -> tuple[Index, Cursor, Cursor]:
        """This split's part of one row. `done` counts earlier blocks, and `ahead` is the next to fetch."""
        steps = jnp.minimum(place.remaining, self.count - done)

        def fetch_next_query() -> None:
            pl.when(done + steps < self.count)(lambda: self.fetch_query(place.row + 1))

        if not self.is_fp8:
            fetch_next_query()
        query = self.queries.wait(self.query_stage(place.row))

        def attend(*accumulators: Ref) -> Cursor:
            def step(index: Index, state: tuple[OnlineSoftmax, Cursor]) -> tuple[OnlineSoftmax, Cursor]:
                softmax, ahead = state
                turn = done + index
                stage = self.first_stage + turn - divide(turn, self.stages) * self.stages
                here = place._replace(remaining=place.remaining - index)
                refill = self.find(ahead)
                logits = self.hide(self.scores(query, place.row, stage), here)
                softmax = self.accumulate(logits, softmax, accumulators, stage)
                pl.when(turn + self.stages < self.count)(lambda: refill(stage))
                return softmax, self.splits.after(self.lengths, ahead, 1)

            softmax, later = lax.fori_loop(np.int32(0), steps, step, (self.first_softmax(place), ahead))
            if self.is_fp8:  # every warp's last Q K' ended before the values were widened
                fetch_next_query()
            whole = steps == self.splits.blocks(place.length)
            self.store(place.row, whole, [acc[...] for acc in accumulators], softmax)
            return later

        later = pl.run_scoped(attend, *[plgpu.ACC((ROWS, PANEL), jnp.float32)] * len(query))
        return done + steps, self.splits.after(self.lengths, place, steps), later

    def first_softmax(self, place: Cursor) -> OnlineSoftmax:
        """The sinks join the part that starts a row."""
        softmax = OnlineSoftmax.empty(ROWS)
        if self.sinks is None:
            return softmax
        logits = plgpu.layout_cast(jnp.full((ROWS, STRIP), -math.inf, jnp.float32), TILE)
        is_first = place.remaining == self.splits.blocks(place.length)
        for head in (jnp.minimum(self.first_head + i, self.heads - 1) for i in range(self.tile_heads)):
            sink = jnp.where(is_first, self.sinks[head] * LOG2E, jnp.float32(-math.inf))
            logits = jnp.where((self.head == head) & (self.column == 0), sink, logits)
        return softmax.update(logits, 1.0)[0]

    def panels(self, stream: Any, stage: Index) -> list[Ref]:
        if self.wide is None:
            return stream.wait(stage)
        return stream.widened(stage, self.wide.at[opaque(self.seat, stage)])

    def scores(self, query: list[Ref], row: Index, stage: Index) -> jax.Array:
        def multiply(acc: Ref) -> jax.Array:
            for panel, key in zip(query, keys, strict=True):
                plgpu.wgmma(acc, panel, key.T)
            return acc[...]

        keys = self.panels(self.keys, stage)
        # Where registers are short, the panels are opaque, or their hoisted descriptors would spill.
        if self.is_fp8 or (self.page_table is not None and len(query) == 4):
            query = self.queries.panels(opaque(self.query_stage(row), stage))
        scores = pl.run_scoped(multiply, plgpu.ACC((ROWS, self.splits.block), jnp.float32))
        if (cap := self.options.soft_cap) is not None:
            return tanh(scores * (self.options.scale / cap * self.key_scale)) * (cap * LOG2E)
        return scores * (self.options.scale * LOG2E * self.key_scale)

    def hide(self, logits: jax.Array, place: Cursor) -> jax.Array:
        left, right = self.options.left, self.options.right or 0
        position = self.token + (place.length - self.tokens)
        key = self.splits.first_key(place) + self.column
        start = -key if left is None else jnp.maximum(position - left, 0) - key
        stop = position + (right + 1) - key
        last = logits.shape[1] - self.splits.piece  # where the last piece starts
        hidden = []
        for first, strip in zip(range(0, logits.shape[1], STRIP), strips(logits), strict=True):
            if first == last:  # never without pages
                moved = jnp.where(place.remaining == 1, self.splits.end(place.length) - place.length, 0)
                start, stop = jnp.maximum(start, last - self.column) + moved, stop + moved
            visible = start <= first
            if first + STRIP > last + 1 - (self.tokens - 1 - right):  # blocks end with the row
                visible &= stop > first
            hidden.append(jnp.where(visible, strip, jnp.float32(-math.inf)))
        return self.if_used(jnp.concatenate(hidden, axis=1), -math.inf)

    def if_used(self, tile: jax.Array, otherwise: float = 0) -> jax.Array:
        """A thread holds rows r and r + 8. Told that the second is unused, the compiler drops its softmax."""
        if self.tokens * self.tile_heads > 8:
            return tile
        row = plgpu.broadcasted_iota(jnp.int32, tile.shape, 0, layout=TILE)
        return jnp.where((row & 8) == 0, tile, jnp.float32(otherwise))

    def accumulate(
        self, logits: jax.Array, before: OnlineSoftmax, accumulators: tuple[Ref, ...], stage: Index
    ) -> OnlineSoftmax:
        softmax, weights, rescale = before.update(logits, 1.0, prune=self.if_used)  # already in log2 units
        rounded = weights.astype(self.query.dtype)
        for acc in accumulators:
            acc[...] = acc[...] * along_rows(rescale, PANEL)
        for acc, value in zip(accumulators, self.panels(self.values, stage), strict=True):
            plgpu.wgmma(acc, rounded, value)
        plgpu.wgmma_wait(0)
        return softmax

    def store(self, row: Index, whole: Index, panels: list[jax.Array], softmax: OnlineSoftmax) -> None:
        factor, [lse] = softmax.finish(1.0)
        if self.scales is not None:
            factor *= self.scales[1, self.kv_head]
        offsets = range(0, self.dim, STRIP)
        out = [strip * along_rows(factor, STRIP) for panel in panels for strip in strips(panel)][
            : len(offsets)
        ]

        def pairs(row: Index, width: int) -> memory.Neighbours:
            """The tile's first strip, in an array of [rows, tokens, heads, width]."""
            element = ((row * self.tokens + self.token) * self.heads + self.head) * width + self.column
            return memory.Neighbours(element, self.present & (self.column < width), TILE)

        def store_partial() -> None:
            memory.write(self.partials.out, pairs(self.split + row, self.dim), out, offsets)
            log2_lse = along_rows(jnp.maximum(lse * LOG2E, NO_LOGIT), STRIP)
            memory.write(self.partials.lse, pairs(self.split + row, 2), [log2_lse])

        lax.cond(whole, lambda: memory.write(self.out, pairs(row, self.dim), out, offsets), store_partial)
