"""A model that has been opened and checked, but whose weights have not been read yet."""

import dataclasses
import itertools
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
from jax.typing import DTypeLike

from jaxattn.architectures.layout import AS_OURS, Layout, Order
from jaxattn.checkpoints.copying import aligned_empty, copy_values, reorder
from jaxattn.checkpoints.formats.tensor import Shape, StoredTensor
from jaxattn.checkpoints.low_rank import LowRank
from jaxattn.checkpoints.quantized.packed import Packed, PackedTensor, joined
from jaxattn.model.config import GPTConfig
from jaxattn.model.weights import is_always_float32
from jaxattn.text.tokenizer import TOKENIZER_FILE, TOKENIZER_FILES, Tokenizer

Progress = Callable[[str, float], None]
"""A callback that takes the name of a stage and the fraction of it that is done."""


@dataclasses.dataclass(frozen=True)
class Piece:
    """A tensor of the source under its name there, and how its layout differs from ours."""

    name: str
    stored: StoredTensor
    order: Order = AS_OURS

    @property
    def shape(self) -> Shape:
        return self.order.turned(self.stored.shape)

    @property
    def packed(self) -> Packed | None:
        """With its rows in our order."""
        if not isinstance(self.stored, PackedTensor) or self.stored.turned != self.order.transposed:
            return None
        packed, run = self.stored.packed, self.order.interleaved
        if run is None:
            return packed
        rows = np.arange(math.prod(packed.shape[:-1])).reshape(-1, run // 2, 2).mT.ravel()
        return dataclasses.replace(packed, read=lambda: packed.read().take(rows))


@dataclasses.dataclass(frozen=True)
class Weight:
    """One of our weights: the source's pieces, concatenated along their rows, plus any updates."""

    pieces: tuple[Piece, ...]
    updates: tuple[LowRank, ...] = ()
    stack: Shape | None = None
    """The shape, if the pieces are single experts'."""
    packed: Packed | None = None
    """The same in the quantised form in which a model takes it."""

    @classmethod
    def of(cls, name: str, values: np.ndarray) -> Self:
        return cls((Piece(name, StoredTensor(values.dtype.name, values.shape, lambda: values)),))

    @classmethod
    def of_packed(cls, name: str, packed: Packed) -> Self:
        return cls((Piece(name, packed.tensor()),), packed=packed)

    @property
    def was_quantised(self) -> bool:
        return any(isinstance(piece.stored, PackedTensor) for piece in self.pieces)

    @property
    def shape(self) -> Shape:
        return self.stack or (sum(piece.shape[0] for piece in self.pieces), *self.pieces[0].shape[1:])

    @property
    def num_values(self) -> int:
        return math.prod(self.shape)

    def joined_pieces(self) -> Packed | None:
        """The pieces as one quantised matrix, without the updates. None if they make none."""
        parts = [packed for piece in self.pieces if (packed := piece.packed)]
        return joined(parts, self.shape) if len(parts) == len(self.pieces) else None

    def read(self, dtype: DTypeLike, *, copy: bool = False) -> np.ndarray:
        """Without `copy` it may be a view of a mapped file. Values beyond `dtype` become infinite."""
        if self.updates:
            return self._merged(np.dtype(dtype))
        first, *others = self.pieces
        unchanged = not (copy or others or self.stack or first.order.transposed or first.order.interleaved)
        if unchanged and first.stored.dtype == np.dtype(dtype).name:
            return first.stored.read()
        whole, row = aligned_empty(self.shape, dtype), 0
        rows = whole.reshape(-1, *first.shape[1:])
        for piece in self.pieces:
            reorder(piece.stored.read(), rows[row : row + piece.shape[0]], piece.order)
            row += piece.shape[0]
        return whole

    def _merged(self, dtype: np.dtype[Any]) -> np.ndarray:
        stored = {piece.stored.dtype for piece in self.pieces}
        base = Weight(self.pieces).read(stored.pop() if len(stored) == 1 else np.float32)
        whole = aligned_empty(self.shape, dtype)
        if sum(len(update.rows) for update in self.updates) < len(whole):
            copy_values(base, whole)
        for update in self.updates:
            update.add(base, whole)
        return whole


@dataclasses.dataclass(frozen=True)
class Source:
    """`weights` has every weight of `config`, in the model's order and of the right shape."""

    config: GPTConfig
    weights: dict[str, Weight]
    folders: tuple[Path, ...] = ()
    """Where the model's other files may be. An entry may also be one such file."""
    notes: tuple[str, ...] = ()
    """What was skipped."""
    warnings: tuple[str, ...] = ()
    float32_parts: tuple[str, ...] = ()
    fits_fp16: bool = False
    """It was converted to fp16 with `float32_parts`, and checked then."""
    layout: Layout | None = None
    """Of another library's checkpoint."""

    @property
    def num_values(self) -> int:
        return sum(weight.num_values for weight in self.weights.values())

    @property
    def stored_dtypes(self) -> set[str]:
        """Of all but the weights that are quantised, or float32 in any model."""
        weights = (x for name, x in self.weights.items() if not (is_always_float32(name) or x.was_quantised))
        return {piece.stored.dtype for weight in weights for piece in weight.pieces} or {"float32"}

    @property
    def packed(self) -> dict[str, Packed]:
        return {name: weight.packed for name, weight in self.weights.items() if weight.packed}

    @property
    def adapts_quantised_weights(self) -> bool:
        return any(weight.updates and weight.was_quantised for weight in self.weights.values())

    def tokenizer_files(self) -> dict[str, Path]:
        """By name, each from the first folder that has it."""
        places = itertools.product(TOKENIZER_FILES, reversed(self.folders))
        paths = (place if place.name == name else place / name for name, place in places)
        return {path.name: path for path in paths if path.is_file()}

    def tokenizer(self) -> Tokenizer | None:
        files = self.tokenizer_files()
        return Tokenizer.from_files(files) if TOKENIZER_FILE in files else None

    def copy_tokenizer_files(self, folder: Path) -> None:
        for name, path in self.tokenizer_files().items():
            shutil.copyfile(path, folder / name)


def no_progress(stage: str, done: float) -> None:
    """For callers that show none."""


def group_by_size(sizes: dict[str, int], limit: int) -> list[list[str]]:
    """Split the names, in order, into groups of at most `limit`. A larger one is a group of its own."""
    groups: list[list[str]] = []
    total = 0
    for name, size in sizes.items():
        if not groups or total + size > limit:
            groups.append([])
            total = 0
        groups[-1].append(name)
        total += size
    return groups
