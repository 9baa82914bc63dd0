"""Attention for the one new token, as in Flash-Decoding: a program takes a split of one key head's keys.

It applies the norms and RoPE to its queries and the new key, and the first split takes that key. Each warp
reads 16 older keys a step straight into the registers of `mma`, whose rows are the group's query heads. The
first step's loads start before the wait for the projection. The next product's programs merge the splits.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.common.masking import Index, divide
from pallas_kernels.mosaic.fragments import LOG2E, NO_LOGIT
from pallas_kernels.persistent import MOST_GROUP, WARP_KEYS, Layer, memory, simt
from pallas_kernels.persistent.grid import THREADS, WARPS, Grid, across_lanes, position, reciprocal
from pallas_kernels.persistent.memory import VECTOR, Array, Tagged
from pallas_kernels.persistent.products import loop, total
from pallas_kernels.persistent.simt import LANES, Scalar

STEP = WARPS * WARP_KEYS
MOST_SPLITS = 32
MERGED = 8  # splits whose loads are under way together
PANEL = 64  # dims of which a lane has 8 for a value
_F32, _HIDDEN = jnp.float32, np.float32(-math.inf)

type Rows = list[list[Scalar]]  # the words that a lane has of some keys or values


def shared_bytes(group: int, size: int) -> int:
    return MOST_GROUP * 2 * size + (WARPS + 1) * group * (4 * size + 64)


class Softmax(NamedTuple):
    peak: Scalar  # in log2 units
    denominator: Scalar
    sums: list[Scalar]


@dataclasses.dataclass
class Attention:
    layer: Layer  # of `Array`s
    rotation: Sequence[Array]  # cos and sin, or nothing
    projected: Tagged
    parts: Array  # [splits, heads x size]: each split's output
    lses: Array  # [splits, heads], in log2 units
    shared: Index
    length: Index  # with the new token. At 0 nothing is written.
    window: Index
    scale: Scalar
    eps: float

    def __post_init__(self) -> None:
        (_, self.page_size, self.kv_heads, self.size), self.dtype = (
            self.layer.keys.shape,
            self.layer.keys.dtype,
        )
        most, self.heads = self.lses.shape
        self.group = self.heads // self.kv_heads
        self.newest = jnp.maximum(self.length - 1, 0)
        self.oldest = jnp.maximum(self.length - self.window, 0)
        self.origin = self.oldest & -WARP_KEYS  # so that a warp's keys lie in one page
        self.all_steps = divide(jnp.maximum(self.newest - self.origin - 1, 0), STEP) + 1
        # Merging a split costs time too, so there are many only once each has a few steps.
        few, many = (divide(self.all_steps + (count - 1), count) for count in (2 * MERGED, most))
        self.steps = jnp.maximum(jnp.minimum(few, 4), many)  # of a split
        self.splits = lax.div(self.all_steps + self.steps - 1, self.steps)

    def run(self, grid: Grid) -> None:
        count = self.splits * self.kv_heads

        def attend(round_: Index, _: None) -> None:
            item = grid.rank + round_ * grid.size
            split = divide(item, self.kv_heads)
            self.attend(item - split * self.kv_heads, split, item < count)

        loop(0, lax.div(count + grid.size - 1, grid.size), attend, None)

    def attend(self, kv_head: Index, split: Index, exists: Scalar) -> None:
        (warp, r, q), layer, size = position(), self.layer, self.size
        first = self.origin + split * self.steps * STEP + warp * WARP_KEYS
        steps = jnp.clip(self.all_steps - split * self.steps, 0, self.steps)
        stop = jnp.minimum(self.origin + (split + 1) * self.steps * STEP, self.newest)
        # A lane's keys among the warp's, and its first byte and further ones of each.
        lanes = [
            (layer.keys, [r, r + 8], q * VECTOR, range(0, 2 * size, 4 * VECTOR)),
            (layer.values, [2 * q + i for i in (0, 1, 8, 9)], r * VECTOR, range(0, 2 * size, 2 * PANEL)),
        ]

        def fetch(which: int, key: Index, slot: Index) -> Rows:
            cache, rows, byte, further = lanes[which]
            start, found = cache.start().at(kv_head * (2 * size) + byte, 1), []
            for row in rows:
                place = start.at(slot + row, 2 * size * self.kv_heads)
                wanted = (key + row >= self.oldest) & (key + row < stop)
                found.append([x for i in further for x in simt.load(place + i, VECTOR, wanted)])
            return found

        slot, following = (self.slot(key, key < stop) for key in (first, first + STEP))
        held = [fetch(which, first, slot) for which in (0, 1)]
        self.stage(kv_head, exists & (split == 0) & (self.length > 0))
        place = self.query(r) + q * VECTOR
        query = [x for i in lanes[0][3] for x in simt.load(place + i, VECTOR, r < self.group)]

        def step(index: Index, state: tuple[Softmax, list[Rows], Index]) -> Any:
            (softmax, (keys, values), slot), key = state, first + index * STEP
            scores = [x for row in keys for x in self.multiply([0.0] * 2, query, row)]
            keys = fetch(0, key + STEP, slot)
            visible = [(key + row >= self.oldest) & (key + row < stop) for row in lanes[1][1]]
            softmax = self.accumulate(softmax, scores, visible, values)
            later = key + 2 * STEP
            return softmax, [keys, fetch(1, key + STEP, slot)], self.slot(later, later < stop)

        empty = Softmax(np.float32(NO_LOGIT), np.float32(0), [np.float32(0)] * (size // 4))
        self.merge_warps(loop(0, steps, step, (empty, held, following))[0], kv_head, split, exists)

    def slot(self, key: Index, wanted: Scalar) -> Index:
        """Counted over all pages."""
        if (table := self.layer.page_table) is None:
            return key
        index = divide(key, self.page_size)
        return key + (simt.load(table.at(index), 4, wanted)[0] - index) * self.page_size

    def query(self, head: Index) -> Index:
        return self.shared + head * (2 * self.size)

    def part(self, warp: Index, head: Index) -> Index:
        """A warp's sums, and after them its maximum and denominator. One more has the new value and logit."""
        return self.query(MOST_GROUP) + (warp * self.group + head) * (4 * self.size + 64)

    def stage(self, kv_head: Index, appends: Scalar) -> None:
        """A warp prepares a query, and attends to the new key. A lane has the same dims of both halves."""
        (warp, _, _), layer, size = position(), self.layer, self.size
        count = size // 2 // LANES
        dims = [(simt.thread() & LANES - 1) * count + half for half in (0, size // 2)]
        rotation = [table.read(dims[0], count) for table in self.rotation]
        gains = [[x for dim in dims for x in gain.read(dim, count)] for gain in layer.head_gains or ()]
        slot = self.slot(self.newest, appends)
        simt.sync(THREADS)  # all are done with the shared memory
        query_head = kv_head * self.group + jnp.minimum(warp, self.group - 1)
        heads = query_head, self.heads + kv_head, self.heads + self.kv_heads + kv_head
        halves = self.projected.read([head * size + dim for head in heads for dim in dims], count)
        vectors = [first + second for first, second in zip(halves[::2], halves[1::2], strict=True)]
        for i, gain in enumerate(gains):
            factor = lax.rsqrt(across_lanes(total(x * x for x in vectors[i])) * (1 / size) + self.eps)
            vectors[i] = [x * factor * g for x, g in zip(vectors[i], gain, strict=True)]
        for i in range(2 if rotation else 0):
            pairs = list(zip(vectors[i][:count], vectors[i][count:], *rotation, strict=True))
            vectors[i] = [a * c - b * s for a, b, c, s in pairs] + [b * c + a * s for a, b, c, s in pairs]
        score = across_lanes(total(x * y for x, y in zip(*vectors[:2], strict=True)))
        own, exists = self.part(WARPS, warp), warp < self.group
        memory.write(own + 4 * size, _F32, [score * self.scale * LOG2E], exists)
        for half, dim in enumerate(dims):
            query, key, value = (vector[half * count :][:count] for vector in vectors)
            memory.write(self.query(warp) + 2 * dim, self.dtype, query)
            memory.write(own + 4 * dim, _F32, value, exists)
            for i, (cache, new) in enumerate([(layer.keys, key), (layer.values, value)]):
                place = cache.at(kv_head * size + dim).at(slot, 2 * size * self.kv_heads)
                memory.write(place, self.dtype, new, appends & (warp == i))
        simt.sync(THREADS)

    def multiply(self, sums: Sequence[Scalar], left: Sequence[Scalar], right: Sequence[Scalar]) -> Any:
        """Only the first 8 rows of `mma` are heads."""
        for i in range(0, len(left), 2):
            sums = simt.mma([*sums, 0.0, 0.0], (left[i], 0, left[i + 1], 0), right[i : i + 2], self.dtype)[:2]
        return sums

    def accumulate(
        self, before: Softmax, scores: list[Scalar], visible: list[Scalar], values: Rows
    ) -> Softmax:
        """A lane's sums are, for each 8 dims of a panel, those from 16q and from 16q + 8."""
        factor = self.scale * LOG2E
        logits = [jnp.where(wanted, x * factor, _HIDDEN) for x, wanted in zip(scores, visible, strict=True)]
        peak = across_lanes(functools.reduce(jnp.maximum, logits, before.peak), (1, 2), jnp.maximum)
        rescale, *weights = (jnp.exp2(x - peak) for x in (before.peak, *logits))
        rounded, sums = simt.words(weights, self.dtype), list[Scalar]()
        for a, b, c, d in zip(*values, strict=True):
            for half in (0, 1):
                old = [x * rescale for x in before.sums[len(sums) :][:2]]
                sums += self.multiply(old, rounded, [simt.same_halves(*x, half) for x in ((a, b), (c, d))])
        return Softmax(peak, before.denominator * rescale + total(weights), sums)

    def merge_warps(self, softmax: Softmax, kv_head: Index, split: Index, exists: Scalar) -> None:
        """Through shared memory, in vectors of 4 dims. Their order there spares bank conflicts."""
        thread, (warp, r, q), size = simt.thread(), position(), self.size

        for vector in range(size // 16):
            first = vector // 4 * 16 + vector % 2 * 8 + vector // 2 % 2
            place = self.part(warp, r) + (4 * vector + q) * VECTOR
            memory.write(place, _F32, softmax.sums[first : first + 8 : 2], r < self.group)
        statistics = softmax.peak, across_lanes(softmax.denominator, (1, 2))
        memory.write(self.part(warp, r) + 4 * size, _F32, statistics, (r < self.group) & (q == 0))
        simt.sync(THREADS)

        head, vector = divide(thread, size // 4), thread & size // 4 - 1
        wanted, dim = exists & (head < self.group), (vector >> 4) * PANEL + q * 16 + (vector & 12)
        parts = []
        for place in (self.part(i, head) for i in range(WARPS)):
            peak, denominator = memory.read(place + 4 * size, _F32, 2, wanted)
            parts.append(Softmax(peak, denominator, memory.read(place + vector * VECTOR, _F32, 4, wanted)))
        [logit], value = (
            memory.read(self.part(WARPS, head) + 4 * i, _F32, n, wanted) for i, n in ((size, 1), (dim, 4))
        )
        parts.append(Softmax(jnp.where(split == 0, logit, _HIDDEN), np.float32(1), value))
        merged, head = _merge(parts), split * self.heads + kv_head * self.group + head
        self.parts.write(head * size + dim, _divided(merged), wanted)
        self.lses.write(head, [merged.peak + jnp.log(merged.denominator) * LOG2E], wanted & (vector == 0))

    def merge_splits(self, x: Index) -> None:
        """Writes the output of all heads to shared memory."""
        columns = self.heads * self.size
        for first in range(0, columns, 2 * 8 * THREADS):
            starts = range(first, min(first + 2 * 8 * THREADS, columns), 8 * THREADS)
            self.merge_columns(x, [start + 8 * simt.thread() for start in starts])

    def merge_columns(self, x: Index, own: list[Index]) -> None:
        columns = self.heads * self.size

        def add(chunk: Index, before: list[Softmax]) -> list[Softmax]:
            def part(column: Index, split: Index) -> Softmax:
                wanted = (split < self.splits) & (column < columns)
                [lse] = self.lses.read(split * self.heads + divide(column, self.size), 1, wanted)
                out = self.parts.read(split * columns + column, 8, wanted)
                return Softmax(jnp.where(wanted, lse, _HIDDEN), np.float32(1), out)

            parts = [[part(column, chunk * MERGED + i) for i in range(MERGED)] for column in own]
            return [_merge([old, *new]) for old, new in zip(before, parts, strict=True)]

        empty = Softmax(np.float32(NO_LOGIT), np.float32(0), [np.float32(0)] * 8)
        merged = loop(0, divide(self.splits + (MERGED - 1), MERGED), add, [empty] * len(own))
        for column, softmax in zip(own, merged, strict=True):
            memory.write(x + 2 * column, self.dtype, _divided(softmax), column < columns)


def _merge(parts: Sequence[Softmax]) -> Softmax:
    peak = functools.reduce(jnp.maximum, (part.peak for part in parts))
    factors = [jnp.exp2(part.peak - peak) for part in parts]
    columns = zip(*((part.denominator, *part.sums) for part in parts), strict=True)
    denominator, *sums = (total(x * f for x, f in zip(column, factors, strict=True)) for column in columns)
    return Softmax(peak, denominator, sums)


def _divided(softmax: Softmax) -> list[Scalar]:
    factor = reciprocal(softmax.denominator)
    return [x * factor for x in softmax.sums]
