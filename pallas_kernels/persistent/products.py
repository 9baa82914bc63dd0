"""A program's share of the matrix-vector products, whose weights all pass through one ring buffer.

A program takes whole blocks of 16 weight rows, so no sum crosses programs. A stage has a line of 2 KiB from
each row of a block. Each consumer warp multiplies four pieces of 64 bytes of it, with the weights as the left
operand of `mma`. Columns 2j and 2j + 1 of the right operand are the input for piece j, so lane q of four
finds the sums of piece q, and applies that piece's scales.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.common.masking import Index, divide
from pallas_kernels.matmul.quantized import Quantized, widening
from pallas_kernels.persistent import BLOCK, PIECE, Linear, memory, piece_columns, simt
from pallas_kernels.persistent.grid import THREADS, WARPS, Grid, across_lanes, position
from pallas_kernels.persistent.memory import VECTOR, Array
from pallas_kernels.persistent.simt import LANES, Scalar

PIECES = 4 * WARPS  # of a line
LINE = PIECES * PIECE
PITCH = LINE + PIECE  # neighbouring rows then lie in different banks
HALF = BLOCK // 2
RUN = THREADS // BLOCK  # blocks that are finished together, a row a thread
SUMS_BYTES = 4 * WARPS * THREADS
PARTS = 4  # of a stage's rows, each with a barrier of its own
# Parts. So many keep the memory busy. More would only queue up, and delay what the programs tell each other.
IN_FLIGHT = 6

# Takes a thread's output, and whether it has one. It starts its loads, and returns what takes the sum.
type Epilogue = Callable[[Index, Scalar], Callable[[Scalar], None]]


class Stage(NamedTuple):
    rows: Index
    filled: list[Index]
    freed: Index
    parity: Index


@dataclasses.dataclass(frozen=True)
class Ring:
    """`turn` counts stages from the kernel's start. Each has its rows, any scales and any zero points."""

    start: Index
    stages: int
    scale_bytes: int  # of one scale, or 0 if no matrix is quantised

    @property
    def stage_bytes(self) -> int:
        return BLOCK * PITCH + PIECES * BLOCK * (self.scale_bytes + bool(self.scale_bytes)) + 128

    def stage(self, turn: Index) -> Stage:
        lap = divide(turn, self.stages)
        rows = self.start + (turn - lap * self.stages) * self.stage_bytes
        freed, *filled = (rows + (self.stage_bytes - 8 * i) for i in range(1, PARTS + 2))
        return Stage(rows, filled, freed, lap & 1)

    def pace(self, turn: Index, part: int) -> None:
        """Before that part is fetched, waits until few enough others are under way."""
        back, part = divmod(part - IN_FLIGHT, PARTS)
        earlier = self.stage(turn + (self.stages + back))  # a lap later, so that the first turns need no wait
        simt.wait(earlier.filled[part], earlier.parity ^ 1)

    def scale(self, stage: Stage, piece: Index, row: Index, dtype: Any) -> Index:
        return stage.rows + BLOCK * PITCH + (piece * BLOCK + row) * dtype.itemsize

    def zero(self, stage: Stage, piece: Index, row: Index) -> Index:
        return stage.rows + BLOCK * (PITCH + PIECES * self.scale_bytes) + piece * BLOCK + row

    def initialise(self) -> None:
        stage, wanted = self.stage(simt.thread()), simt.thread() < self.stages
        for part, filled in enumerate(stage.filled, 1):
            simt.init_barrier(filled, 1 + LANES * (part == PARTS and self.scale_bytes > 0), wanted)
        simt.init_barrier(stage.freed, WARPS, wanted)


class Product:
    def __init__(self, linear: Linear, dtype: Any, grid: Grid, ring: Ring, *, gated: bool = False) -> None:
        """`linear` has `Array`s. If `gated`, a block takes half its rows from each half of the matrix."""
        (self.matrix, self.bias), self.dtype, self.ring, self.gated = linear, dtype, ring, gated
        self.quantized: Quantized | None = self.matrix if isinstance(self.matrix, Quantized) else None
        self.stored: Array = self.quantized.codes if self.quantized else self.matrix
        self.outputs, self.columns = self.matrix.shape
        self.pieces = self.columns // piece_columns(self.matrix)  # of a row
        self.lines = -(-self.pieces // PIECES)
        self.first, self.end = grid.share(self.outputs // BLOCK)

    def row(self, block: Index, row: Index) -> Index:
        if not self.gated:
            return block * BLOCK + row
        return block * HALF + (row & HALF - 1) + (row >> 3) * (self.outputs // 2)

    def fetch(self, turn: Index) -> Index:
        """The producer's part. It needs no input, so it runs as far ahead as the ring allows."""
        lane, ring, start = simt.thread() - THREADS, self.ring, self.stored.start()

        def fetch_line(block: Index, line: Index, turn: Index) -> Index:
            stage, size = ring.stage(turn), jnp.minimum(self.pieces * PIECE - line * LINE, LINE)
            simt.wait(stage.freed, stage.parity ^ 1)
            if self.quantized:
                self.fetch_factors(self.quantized, stage, block, line)
            for part, filled in enumerate(stage.filled):
                row = part * (BLOCK // PARTS) + (lane >> 3)
                source = start.at(self.row(block, row), self.pieces * PIECE).at(line, LINE)
                ring.pace(turn, part)
                simt.arrive(filled, lane == 0, BLOCK // PARTS * size)
                simt.copy_line(stage.rows + row * PITCH, source, size, filled, lane & 7 == 0)
            if ring.scale_bytes:
                simt.arrive_after_pieces(stage.filled[-1])
            return turn + 1

        def fetch_block(block: Index, turn: Index) -> Index:
            return loop(0, self.lines, functools.partial(fetch_line, block), turn)

        return loop(self.first, self.end, fetch_block, turn)

    def fetch_factors(self, matrix: Quantized, stage: Stage, block: Index, line: Index) -> None:
        """A lane takes those of one piece."""
        piece, scales = simt.thread() - THREADS, matrix.scales
        exists = line * PIECES + piece < self.pieces
        first = divide((line * PIECES + piece) * piece_columns(matrix), matrix.group) * self.outputs
        for row in range(0, BLOCK, VECTOR // scales.dtype.itemsize):
            source = scales.at(first + self.row(block, row))
            simt.copy_piece(self.ring.scale(stage, piece, row, scales.dtype), source, VECTOR, exists)
        for row in () if matrix.zeros is None else (0, HALF):
            source = matrix.zeros.at(first + self.row(block, row))
            simt.copy_piece(self.ring.zero(stage, piece, row), source, HALF, exists)

    def multiply(self, x: Index, sums: Index, epilogue: Epilogue, turn: Index) -> Index:
        """The consumers' part. They have just written the input `x`, and `sums` is room for the warps'."""
        thread, (warp, r, q) = simt.thread(), position()

        def multiply_run(run: Index, turn: Index) -> Index:
            first = self.first + run * RUN
            end = jnp.minimum(first + RUN, self.end)
            output, exists = self.row(first + (thread >> 4), thread & 15), first + (thread >> 4) < end
            bias = [] if self.bias is None else self.bias.read(output, 1, exists)
            finish = epilogue(output, exists)
            simt.sync(THREADS)

            def multiply_block(block: Index, turn: Index) -> Index:
                start = turn, np.float32(0), np.float32(0)
                turn, *halves = loop(0, self.lines, functools.partial(self.add_line, x), start)
                upper, lower = (across_lanes(total, (1, 2)) for total in halves)
                place = sums + 4 * (warp * THREADS + (block - first) * BLOCK + r + q * HALF)
                memory.write(place, jnp.float32, [jnp.where(q == 0, upper, lower)], q < 2)
                return turn

            turn = loop(first, end, multiply_block, turn)
            simt.sync(THREADS)
            parts = [memory.read(sums + 4 * (i * THREADS + thread), jnp.float32, 1)[0] for i in range(WARPS)]
            finish(total([*parts, *bias]))
            return turn

        return loop(0, divide(self.end - self.first + (RUN - 1), RUN), multiply_run, turn)

    def add_line(self, x: Index, line: Index, state: tuple[Index, Scalar, Scalar]) -> Any:
        """`state` has the turn, and this lane's totals for rows r and r + 8."""
        (turn, *totals), (warp, r, q) = state, position()
        stage, first = self.ring.stage(turn), line * PIECES + 4 * warp
        size, piece = piece_columns(self.matrix) // 2, first + (r >> 1)  # a lane has a quarter of a piece
        inputs = [
            word
            for i in range(0, size, VECTOR)
            for word in simt.load(x + (4 * piece + q) * size + i, VECTOR, piece < self.pieces)
        ]
        for filled in stage.filled:
            simt.wait(filled, stage.parity)
        own = stage.rows + r * PITCH + warp * (4 * PIECE) + q * VECTOR
        codes = [[simt.load(own + (i * PITCH + j * PIECE), VECTOR) for i in (0, HALF)] for j in range(4)]
        factors = [self.factors(stage, 4 * warp + q, r + i) for i in (0, HALF)]
        simt.arrive(stage.freed, simt.thread() & 31 == 0)

        found: list[Scalar] = [np.float32(0)] * 2
        for j, halves in enumerate(codes):
            upper, lower = (
                self.widen(words, zero, j) for words, (_, zero) in zip(halves, factors, strict=True)
            )
            sums = [0.0] * 4
            for i in range(0, len(inputs), 2):
                left = upper[i], lower[i], upper[i + 1], lower[i + 1]
                sums = simt.mma(sums, left, inputs[i : i + 2], self.dtype)
            found = [jnp.where(q == j, new, old) for new, old in zip(sums[::2], found, strict=True)]
        exists = first + q < self.pieces  # or the stage holds anything
        added = zip(totals, found, factors, strict=True)
        return turn + 1, *(jnp.where(exists, old + new * scale, old) for old, new, (scale, _) in added)

    def factors(self, stage: Stage, piece: Index, row: Index) -> tuple[Scalar, Scalar]:
        """The scale, and for int4 the pair to subtract from widened codes."""
        if not (matrix := self.quantized):
            return np.float32(1), None
        [scale] = memory.read(self.ring.scale(stage, piece, row, matrix.scales.dtype), matrix.scales.dtype, 1)
        if matrix.kind != "int4":
            return scale, None
        [zero] = [jnp.int32(8)] if matrix.zeros is None else simt.load(self.ring.zero(stage, piece, row), 1)
        offset = np.array(widening.offset("int4", self.dtype), self.dtype).view(np.int16)
        return scale, (zero + int(offset)) * 0x10001  # the offset's last bit counts 1

    def widen(self, words: list[Scalar], zero: Scalar, piece: int) -> list[Scalar]:
        """Pairs of 16-bit weights, in the order of their columns."""
        if not (matrix := self.quantized):
            return words
        if matrix.kind != "int4":
            return [simt.widen(word, matrix.kind, self.dtype, half) for word in words for half in (0, 1)]
        zero = simt.shuffle(zero, simt.thread() & 28 | piece)
        pairs = (simt.widen(word, "int4", self.dtype, nibble) for nibble in range(4) for word in words)
        return [simt.subtract_pairs(pair, zero, self.dtype) for pair in pairs]


def loop[T](start: Index, end: Index, body: Callable[[Index, T], T], state: T) -> T:
    return lax.fori_loop(jnp.int32(start), jnp.int32(end), body, state)


def total(terms: Any) -> Scalar:
    return functools.reduce(operator.add, terms)
