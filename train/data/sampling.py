"""From a corpus to a run's batches: the mix of its sources, and each one's validation."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxattn.errors import InputError
from jaxattn.utils.terminal import quoted, say

from ..config import TrainConfig
from ..runs.run_folder import History
from .batches import ALL_ROWS, IGNORED, Batch, Mixture, TrainingBatches, stacked
from .chats import ChatSequences, Conversations
from .corpus import Corpus
from .documents import Packing
from .token_files import Tokens
from .windows import RandomBatches, TextSequences, check_length


class HeldOut(NamedTuple):
    """One source's validation."""

    name: str
    batches: list[Batch]
    """This process's rows of each batch."""
    weight: float
    """Of its loss in the mean of all."""


class Sampling:
    def __init__(self, config: TrainConfig, corpus: Corpus, length: int, packing: Packing | None) -> None:
        self._config, self._corpus, self._length, self.packing = config, corpus, length, packing
        self._weights = dict(zip(config.data, config.data_weights, strict=False))
        self.train = {name: self._sequences(x.train) for name, x in corpus.sources.items() if x.train}
        self.held_out = {
            name: self._sequences(x.validation) for name, x in corpus.sources.items() if x.validation
        }
        for name in corpus.sources:
            self._report_too_long(name)

    def training_batches(self, history: History) -> TrainingBatches:
        """Without weights, each source counts by its size, and all text is shuffled as one."""
        sources = list(self.train.values())
        texts = [source for source in sources if isinstance(source, TextSequences)]
        if len(texts) == len(sources):
            check_length(sum(map(len, self._corpus.train)), self._length)
        if self._weights:
            for name in (name for name, source in self.train.items() if not source.count()):
                raise InputError(f"No token of {quoted(name)} would be trained on: it is too short.")
            weights = [self._weights[name] for name in self.train]
        else:
            text = self._sequences([shard for source in texts for shard in source.shards])
            sources = [x for x in (text, *(x for x in sources if x not in texts)) if x.count()]
            weights = [source.count() for source in sources]
        if not sources:
            raise InputError(
                "No token would be trained on. Give more data, or a smaller --validation-fraction."
            )
        return (TrainingBatches if history.format_version > 1 else RandomBatches)(
            Mixture(sources, weights) if sources[1:] else sources[0],
            batch_size=self._config.batch_size,
            size_changes=history.size_changes,
        )

    def validation(self, rows: slice) -> list[HeldOut]:
        """The sources share `eval_tokens` equally."""
        config, found = self._config, []
        with_documents = any(x.has_documents for x in self.held_out.values())
        for name, source in self.held_out.items():
            batches = validation_batches(
                source,
                batch_size=config.micro_batch_size,
                max_tokens=-(-config.eval_tokens // len(self.held_out)),
                rows=rows,
                with_documents=with_documents,
            )
            if batches:
                found.append(HeldOut(name, batches, self._weights.get(name, source.targets)))
        return found

    def _sequences(self, shards: Sequence[Tokens]) -> TextSequences | ChatSequences:
        if chats := [shard for shard in shards if isinstance(shard, Conversations)]:
            return ChatSequences(chats, length=self._length, seed=self._config.seed)
        return TextSequences(list(shards), length=self._length, seed=self._config.seed, packing=self.packing)

    def _report_too_long(self, name: str) -> None:
        splits = [x for x in (self.train.get(name), self.held_out.get(name)) if isinstance(x, ChatSequences)]
        if not (count := sum(split.too_long for split in splits)):
            return
        total, longest = count + sum(x.conversations for x in splits), max(x.longest for x in splits)
        known = self._corpus.sources[name].longest
        places = ", ".join(f"{where} ({size:,})" for size, where in known if size > self._length)
        text = (
            f"{count:,} of the {total:,} conversations in {quoted(name)} {'have' if count > 1 else 'has'} "
            f"more than {self._length:,} tokens{places and f', most of all {places}'}. "
            f"--sequence-length {longest} would keep all."
        )
        if not splits[0].conversations:
            raise InputError(f"No token of {quoted(name)} would be used. {text}")
        say(f"Left out, since none is ever cut: {text}")


def validation_batches(
    sequences: TextSequences | ChatSequences,
    *,
    batch_size: int,
    max_tokens: int,
    rows: slice = ALL_ROWS,
    with_documents: bool = False,
) -> list[Batch]:
    """Sequences that hold each target once. Beyond `max_tokens`, an evenly spread subset."""
    total, length = sequences.count(), sequences.length
    count = min(total, -(-max_tokens // length))
    chosen = [number * total // count for number in range(count)]
    if all((sequences.in_order(index).targets == IGNORED).all() for index in chosen):
        return []  # no target, so no mean loss
    groups = (chosen[first : first + batch_size][rows] for first in range(0, count, batch_size))
    size, with_documents = len(range(batch_size)[rows]), with_documents or sequences.has_documents
    return [stacked(list(map(sequences.in_order, group)), size, length, with_documents) for group in groups]
