"""Stored conversations, and the sequences into which whole ones are packed."""

import bisect
import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from jaxattn.text.chat import Example

from .batches import IGNORED, Batch, permuted
from .token_files import FLAG_BITS, Ids, StoredTokens

_TRAINED, _STARTS = 1, 2  # a stored token's flags
_SCANNED_TOKENS = 2**20  # at a time


def with_flags(example: Example) -> Ids:
    """A conversation as a token file holds it."""
    stored = example.ids.astype(np.int64) << FLAG_BITS | example.trained * _TRAINED
    stored[0] |= _STARTS
    return stored


@dataclasses.dataclass(frozen=True, eq=False)
class Conversations:
    """Sliced, it gives token ids, like any other shard."""

    stored: StoredTokens
    starts: NDArray[np.int64]
    """Of each conversation, and then the end of the last."""
    targets: NDArray[np.int64]
    """How many of each one's tokens are trained on."""

    @classmethod
    def scan(cls, stored: StoredTokens) -> Self:
        starts, trained_before, total = [], [], 0
        for first in range(0, len(stored), _SCANNED_TOKENS):
            block = stored[first : first + _SCANNED_TOKENS]
            counts, found = (
                total + np.cumsum(block & _TRAINED, dtype=np.int64),
                np.flatnonzero(block & _STARTS),
            )
            starts.append(first + found)
            trained_before.append(counts[found])  # a first token is never trained on
            total = counts[-1]
        return cls(
            stored,
            np.concatenate([*starts, [len(stored)]]),
            np.diff(np.concatenate([*trained_before, [total]])),
        )

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, part: slice, /) -> Ids:
        return self.stored[part] >> FLAG_BITS

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.starts)

    def conversation(self, index: int) -> tuple[Ids, NDArray[np.bool_]]:
        """Its ids, and whether each is trained on."""
        stored = self.stored[int(self.starts[index]) : int(self.starts[index + 1])]
        return (stored >> FLAG_BITS).astype(np.int32), stored & _TRAINED > 0

    def split(self, count: int) -> tuple[Self, Self]:
        """After `count` conversations."""
        first, rest = self.stored.split(cut := int(self.starts[count]))
        return (
            type(self)(first, self.starts[: count + 1], self.targets[:count]),
            type(self)(rest, self.starts[count:] - cut, self.targets[count:]),
        )


class ChatSequences:
    """The conversations that fit `length`, packed once. Each epoch shuffles the sequences."""

    has_documents = True

    def __init__(self, shards: Sequence[Conversations], *, length: int, seed: int) -> None:
        self.length, self._shards, self._seed = length, shards, seed
        self._firsts = np.cumsum([0, *(len(shard.targets) for shard in shards)])
        lengths = np.concatenate([np.zeros(0, int), *(shard.lengths for shard in shards)])
        fitting = np.flatnonzero(lengths <= length)
        self.conversations, self.too_long = len(fitting), len(lengths) - len(fitting)
        self.tokens, self.longest = int(lengths[fitting].sum()), int(lengths.max(initial=0))
        self.targets = sum(int(shard.targets[shard.lengths <= length].sum()) for shard in shards)
        # Neighbours in a file are often alike, and should not share a sequence for being as long.
        scattered = fitting[np.argsort(fitting * 2654435761 % 2**32)]
        self._members = scattered[np.argsort(-lengths[scattered], kind="stable")]
        places = best_fit(lengths[self._members].tolist(), length)
        self._members = self._members[np.argsort(places, kind="stable")]
        self._cuts = np.cumsum([0, *np.bincount(places)])

    def count(self, epochs: float = 1) -> int:
        return math.ceil(round(epochs * (len(self._cuts) - 1), 6))

    def at(self, number: int) -> Batch:
        epoch, number = divmod(number, self.count())
        return self.in_order(permuted(number, self.count(), self._seed, epoch))

    def in_order(self, index: int) -> Batch:
        """The padding is a document of its own."""
        tokens, positions, documents = np.zeros((3, self.length), np.int32)
        targets, start = np.full(self.length, IGNORED, np.int32), 0
        for member in self._members[self._cuts[index] : self._cuts[index + 1]]:
            owner = bisect.bisect_right(self._firsts, member) - 1
            ids, trained = self._shards[owner].conversation(member - self._firsts[owner])
            stop = start + len(ids)
            tokens[start:stop], positions[start:stop] = ids, np.arange(len(ids))
            targets[start : stop - 1] = np.where(trained, ids, IGNORED)[1:]
            documents[(start := stop) :] += 1
        return Batch(tokens, targets, positions, documents)


def best_fit(sizes: list[int], capacity: int) -> NDArray[np.int64]:
    """The bin of each item: the fullest that still takes it. Falling sizes leave the least room."""
    rooms: list[int] = []  # sorted, and each the key of some bins
    bins_with: dict[int, list[int]] = {}
    places, count = np.zeros(len(sizes), np.int64), 0
    for index, size in enumerate(sizes):
        if (found := bisect.bisect_left(rooms, size)) == len(rooms):
            room, place, count = capacity, count, count + 1
        else:
            place = bins_with[room := rooms[found]].pop()
            if not bins_with[room]:
                del bins_with[room], rooms[found]
        if room - size not in bins_with:
            bisect.insort(rooms, room - size)
        bins_with.setdefault(room - size, []).append(place)
        places[index] = place
    return places
