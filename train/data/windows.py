"""Cut running text into sequences."""

import bisect
import itertools
import math

import numpy as np

from jaxattn.errors import InputError

from .batches import ALL_ROWS, IGNORED, Batch, TrainingBatches, permuted, random_below, stacked
from .documents import Packing, positions_and_documents
from .token_files import Ids, Tokens


class TextSequences:
    """Each epoch cuts the shards into sequences and shuffles them, so every target comes once.

    The first epoch cuts at multiples of the length. Later ones shift the cuts, so that a token is seen in
    other contexts, which takes one more sequence a shard. The sequences at a shard's ends are padded.
    """

    def __init__(
        self, shards: list[Tokens], *, length: int, seed: int, packing: Packing | None = None
    ) -> None:
        self.shards, self.length, self.seed, self._packing = shards, length, seed, packing
        self.has_documents = packing is not None
        targets = [max(len(shard) - 1, 0) for shard in shards]
        self.targets = sum(targets)
        aligned = [-(-count // length) for count in targets]
        shifted = (min(sequences + 1, count) for sequences, count in zip(aligned, targets, strict=True))
        self._aligned, self._shifted = (list(itertools.accumulate(x, initial=0)) for x in (aligned, shifted))

    def count(self, epochs: float = 1) -> int:
        return math.ceil(
            round(min(epochs, 1) * self._aligned[-1] + max(epochs - 1, 0) * self._shifted[-1], 6)
        )

    def at(self, number: int) -> Batch:
        epoch, firsts = 0, self._aligned
        if number >= firsts[-1]:
            epoch, number = divmod(number - firsts[-1] + self._shifted[-1], self._shifted[-1])
            firsts = self._shifted
        return self._cut(firsts, permuted(number, firsts[-1], self.seed, epoch), epoch)

    def in_order(self, index: int) -> Batch:
        return self._cut(self._aligned, index, epoch=0)

    def of_window(self, window: Ids) -> Batch:
        tokens, targets = np.zeros(self.length, np.int32), np.full(self.length, IGNORED, np.int32)
        tokens[: len(window) - 1], targets[: len(window) - 1] = window[:-1], window[1:]
        if self._packing is None:
            return Batch(tokens, targets)
        ends = self._packing.ends(tokens, targets)
        if not self._packing.ends_predict:
            targets[ends] = IGNORED
        return Batch(tokens, targets, *(x[0] for x in positions_and_documents(ends[None])))

    def _cut(self, firsts: list[int], number: int, epoch: int) -> Batch:
        owner, index = _locate(firsts, number)
        shard, count = self.shards[owner], firsts[owner + 1] - firsts[owner]
        shift = random_below(self.length, self.seed, epoch, owner) if epoch else 0
        last = len(shard) - 1

        def cut(index: int) -> int:
            """Where sequence `index` starts, so that each later one still has a target."""
            return last if index == count else min(max(index * self.length - shift, 0), last - count + index)

        return self.of_window(shard[cut(index) : cut(index + 1) + 1])


class RandomBatches(TrainingBatches):
    """Sequences that start at uniformly random places, as a run of format 1 draws them."""

    sequences: TextSequences

    def at(self, step: int, rows: slice = ALL_ROWS) -> Batch:
        text, length = self.sequences, self.length
        check_length(max(map(len, text.shards)), length)
        firsts = list(itertools.accumulate((max(len(x) - length, 0) for x in text.shards), initial=0))
        drawn = np.random.default_rng([text.seed, step]).integers(firsts[-1], size=self.batch_size)
        places = (_locate(firsts, int(index)) for index in drawn[rows])
        found = [text.of_window(text.shards[owner][start : start + length + 1]) for owner, start in places]
        return stacked(found, len(found), length, text.has_documents)


def check_length(tokens: int, length: int) -> None:
    if tokens <= length:
        raise InputError(
            f"The data is too short: it has {tokens} training tokens, and one sequence takes {length + 1}. "
            "Give more text, or a smaller --sequence-length."
        )


def _locate(firsts: list[int], index: int) -> tuple[int, int]:
    """Turn an index that counts through all shards into a shard's number and an index within it."""
    owner = bisect.bisect_right(firsts, index) - 1
    return owner, index - firsts[owner]
