"""Batches of sequences. A batch depends on the seed and the step alone, so resuming needs no state."""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

import numpy as np

IGNORED = -1
"""A target that the loss ignores."""

ALL_ROWS = slice(None)
_FEISTEL_ROUNDS = 6


class Batch(NamedTuple):
    """int32 arrays [sequences, length], on the host or on the device. A single sequence is [length]."""

    tokens: Any
    targets: Any
    positions: Any = None
    """None stands for 0, 1, 2..."""
    documents: Any = None
    """None when each sequence is one document."""


class Sequences(Protocol):
    """An endless run of sequences, one shuffled epoch after another."""

    length: int
    has_documents: bool

    def count(self, epochs: float = 1) -> int:
        """How many there are in so many epochs."""

    def at(self, number: int) -> Batch: ...


class Mixture:
    """Takes from each source in proportion to its weight, as evenly as can be, and so with no state."""

    def __init__(self, sources: Sequence[Sequences], weights: Sequence[float]) -> None:
        self._sources, self.length = sources, sources[0].length
        self.has_documents = any(source.has_documents for source in sources)
        exact = [Fraction(str(weight)) for weight in weights]
        self._shares = [weight / sum(exact[index:]) for index, weight in enumerate(exact)]

    def count(self, epochs: float = 1) -> int:
        return sum(source.count(epochs) for source in self._sources)

    def at(self, number: int) -> Batch:
        """Each source takes its share of the places that those before it leave."""
        for source, share in zip(self._sources, self._shares, strict=True):
            if math.floor((number + 1) * share) > (taken := math.floor(number * share)):
                return source.at(taken)
            number -= taken
        raise AssertionError("The last source's share is all that is left.")


class TrainingBatches:
    def __init__(
        self, sequences: Sequences, *, batch_size: int, size_changes: Sequence[Sequence[int]] = ()
    ) -> None:
        """`size_changes` lists (first step, batch size) for a run whose batch size changed at a resume."""
        self.sequences, self.batch_size, self.length = sequences, batch_size, sequences.length
        self._sizes = size_changes or [(1, batch_size)]

    def at(self, step: int, rows: slice = ALL_ROWS) -> Batch:
        """Only the sequences in `rows` are read. They are the same however the batch is shared out."""
        drawn = self.drawn_before(step)
        found = [self.sequences.at(drawn + row) for row in range(self.batch_size)[rows]]
        return stacked(found, len(found), self.length, self.sequences.has_documents)

    def drawn_before(self, step: int) -> int:
        drawn = 0
        for first, size in reversed(self._sizes):
            drawn, step = drawn + max(step - first, 0) * size, min(step, first)
        return drawn

    def steps_for(self, epochs: float) -> int:
        """The last step is filled up from the next epoch."""
        first = self._sizes[-1][0]
        return max(
            first - 1 - (self.drawn_before(first) - self.sequences.count(epochs)) // self.batch_size, 1
        )


def stacked(sequences: Sequence[Batch], size: int, length: int, with_documents: bool) -> Batch:
    """Empty rows fill it up: every batch has one shape, so that one compiled program serves all."""
    tokens, targets, positions, documents = arrays = np.zeros((4, size, length), np.int32)
    targets[:], positions[:] = IGNORED, np.arange(length)
    for row, sequence in enumerate(sequences):
        for array, values in zip(arrays, sequence, strict=True):
            if values is not None:
                array[row] = values
    return Batch(tokens, targets, positions, documents) if with_documents else Batch(tokens, targets)


def random_below(limit: int, *key: object) -> int:
    """A hash of `key`. NumPy's generators may draw other numbers in a later version."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) % limit


def permuted(index: int, count: int, *key: object) -> int:
    """Element `index` of the permutation of range(count) that `key` picks, computed without a table.

    A Feistel network permutes the smallest square that holds the range, and cycle walking leads back into it.
    """
    side = math.isqrt(count - 1) + 1
    while True:
        left, right = divmod(index, side)
        for number in range(_FEISTEL_ROUNDS):
            left, right = right, (left + random_below(side, *key, number, right)) % side
        if (index := left * side + right) < count:
            return index
