"""Accounting for every tensor of a state dict: it is a weight of the model, a known buffer, or an error."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping

import numpy as np

from jaxattn.architectures import LAYOUTS, MODEL_TYPES
from jaxattn.architectures.layout import Layout, Slot, slots
from jaxattn.checkpoints.formats.tensor import FLOATS, Shape, StoredTensor
from jaxattn.checkpoints.quantized.packed import PackedTensor
from jaxattn.checkpoints.source import Piece, Source, Weight
from jaxattn.errors import CheckpointError
from jaxattn.model.config import GPTConfig
from jaxattn.model.quantized import can_be_coded
from jaxattn.utils.terminal import listed, quoted

# DDP, torch.compile, FSDP and activation checkpointing put these into a name, at any depth.
# qkv_linear is a level that newer torchtitan has around wq, wk and wv.
_WRAPPERS = frozenset(
    ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "qkv_linear")
)
_BUFFERS = re.compile(
    r"(^|\.)(attn\.(masked_)?bias|rotary_emb\.(original_)?inv_freq|rotary_emb\.(cos|sin)_cached"
    r"|rope\.(freqs|cache)|freqs_cis|rope_cache|position_ids)$"
)
_TRAINING_STATE = re.compile(
    r"(optimizers?|optim|train_state|lr_schedulers?|scheduler|dataloader)\."
    r"|(step|epoch|iter_num|global_step|loss|val_loss|best_val_loss|(\w+_)?rng(_state)?)$"
)
_OTHER_MODALITIES = frozenset(
    ("vision_tower", "multi_modal_projector", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")
)
_ROWS_A_COMPARISON = 4096


class StateDict:
    """A state dict under its layout's plain names. Errors give the names as they are in the file."""

    def __init__(self, tensors: Mapping[str, StoredTensor], origin: str) -> None:
        self.origin = origin
        self._left: dict[str, tuple[str, StoredTensor]] = {}
        self._no_text = {name for name in tensors if _OTHER_MODALITIES.intersection(name.split("."))}
        for name, tensor in tensors.items():
            if name in self._no_text:
                continue
            plain = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
            if plain in self._left:
                raise CheckpointError(
                    f"{origin} has both {quoted(self._left[plain][0])} and {quoted(name)}. Keep one."
                )
            self._left[plain] = name, tensor
        self.layout, self._root = self._recognise(LAYOUTS)

    @property
    def vocab_size(self) -> int | None:
        found = self._left.get(f"{self._root}{self.layout.modules['token_embedding']}.weight")
        return found[1].shape[0] if found and found[1].shape else None

    def match(self, config: GPTConfig, layout: Layout, config_origin: str) -> Source:
        """Give each weight of `config` its tensors. No tensor may be missing, misshapen or left over.

        Families that share a library's names differ in the details, so the config's `layout` comes first.
        """
        self.layout, self._root = self._recognise((layout, self.layout))
        stored, usual = list(self._left), self.layout
        if ("position_embedding" in usual.modules) != (config.position_encoding == "learned") or not all(
            usual.fits(slot, config) for slot in slots(config, stored)
        ):
            raise CheckpointError(
                f"{self.origin} has the tensors of {self.layout.title}, and {config_origin} describes "
                "another architecture. Give the model's own config with --config."
            )
        self._config_origin = config_origin
        self.layout = self._as_stored(slots(config, stored))
        warnings: tuple[str, ...] = ()
        if config.tie_embeddings and not self._tie(config):
            config = dataclasses.replace(config, tie_embeddings=False)
            warnings = (
                f"{config_origin} ties the head to the embedding, but {self.origin} has a different one, so "
                "both are kept. Set tie_word_embeddings to false there.",
            )
        coded = [name for name, (_, tensor) in self._left.items() if isinstance(tensor, PackedTensor)]
        weights = {slot.name: self._weight(slot, config) for slot in slots(config, stored)}
        if wide := [name for name, weight in weights.items() if weight.was_quantised and not weight.packed]:
            warnings += (
                "These are dequantised, since they are no matrices of a block or their pieces are quantised "
                f"in different ways: {listed(wide)}.",
            )
        for bias in (f"{name.removesuffix('weight')}bias" for name in coded):  # AutoGPTQ gives each one
            if bias in self._left and not self._left[bias][1].read().any():
                del self._left[bias]
        inner = [name.removeprefix(self._root) for name in self._left if name.startswith(self._root)]
        unused = [self._left.pop(self._root + name)[0] for name in usual.unused(config, inner)]
        buffers = [name for name in self._left if _BUFFERS.search(name) or _TRAINING_STATE.match(name)]
        if extra := [self._left[name][0] for name in sorted(self._left.keys() - buffers)]:
            others = f", as are {len(extra) - 1} more" if extra[1:] else ""
            raise CheckpointError(
                f"The tensor {quoted(extra[0])} in {self.origin} is left over{others}: the model of "
                f"{config_origin} has no place for it. Check that the config is this model's; adapters "
                "must be merged first, and other heads removed."
            )
        notes: tuple[str, ...] = (f"Skipped what are no weights: {listed(buffers)}.",) if buffers else ()
        if unused:
            notes += (
                f"Skipped {len(unused)} tensors that the next token does not depend on: {listed(unused)}.",
            )
        if self._no_text:
            warnings += (
                f"{self.origin} is multimodal. This is its text model, without {len(self._no_text)} tensors "
                "for other kinds of input.",
            )
        return Source(config, weights, notes=notes, warnings=warnings, layout=usual)

    def _recognise(self, layouts: Iterable[Layout]) -> tuple[Layout, str]:
        names = [name for name in self._left if not _TRAINING_STATE.match(name)]
        for layout in layouts:
            roots = collections.Counter(r for name in names if (r := layout.root_of(name)) is not None)
            if roots:
                return layout, roots.most_common(1)[0][0]
        examples = listed([name for name, _ in self._left.values()])
        raise CheckpointError(
            f"The architecture of {self.origin} is unsupported: its tensors ({examples or 'there are none'}) "
            f"have the names of none of {MODEL_TYPES}."
        )

    def _head_name(self) -> str:
        """The head lies beside the trunk, or in it. Newer torchtitan has transformers' name for it."""
        outside = self._root.removesuffix(".").rpartition(".")[0]
        roots = (f"{outside}." if outside else "", self._root)[:: 1 if self.layout.trunk else -1]
        names = [
            f"{root}{head}.weight" for root in roots for head in (self.layout.modules["head"], "lm_head")
        ]
        return next((name for name in names if name in self._left), names[0])

    def _as_stored(self, wanted: Iterable[Slot]) -> Layout:
        """The layout with this checkpoint's choices, where its library has two."""
        layout = dataclasses.replace(self.layout, transposed=self._stores_in_by_out())
        other = dataclasses.replace(layout, modules={**layout.modules, **layout.also})
        stack = next((slot for slot in wanted if slot.is_stack), None)
        return other if stack and self._root + other.names(stack)[0].format(0) in self._left else layout

    def _stores_in_by_out(self) -> bool:
        """transformers' GPT-2 does, nanoGPT and llm.c do not. The packed projection is never square."""
        qkv = f"{self._root}{self.layout.layers}.0.{self.layout.modules['attention.qkv']}.weight"
        shape = self._left[qkv][1].shape if self.layout.transposed and qkv in self._left else ()
        return len(shape) == 2 and shape[0] < shape[1]

    def _tie(self, config: GPTConfig) -> bool:
        """Leave one matrix for embedding and head, unless they differ. A saver may keep either, or both."""
        embedding = f"{self._root}{self.layout.modules['token_embedding']}.weight"
        if (head := self._left.get(head_name := self._head_name())) is None:
            return True
        shape = (config.vocab_size, config.width)
        name, tensor = self._left.setdefault(embedding, head)
        self._check(name, tensor, shape)
        self._check(*head, shape)
        if same := tensor is head[1] or _same_values(tensor.read(), head[1].read()):
            del self._left[head_name]
        return same

    def _weight(self, slot: Slot, config: GPTConfig) -> Weight:
        pieces, shape = [], self.layout.shape(slot)
        for index, (short, rows) in enumerate(self.layout.pieces(slot, config)):
            plain = self._head_name() if slot.module == "head" else self._root + short
            if plain not in self._left:
                tie = " If it shares the embedding, set tie_word_embeddings." if slot.module == "head" else ""
                raise CheckpointError(
                    f"The tensor {quoted(plain)} is missing from {self.origin}, and {self._config_origin} "
                    f"needs it. Check that the checkpoint is whole and the config is its own.{tie}"
                )
            name, tensor = self._left.pop(plain)
            order = self.layout.order(slot, index, config)
            self._check(name, tensor, order.turned((len(rows), *shape[1:])))
            pieces.append(Piece(name, tensor, order))
        weight = Weight(tuple(pieces), stack=None if shape == slot.shape else slot.shape)
        packed = weight.joined_pieces() if can_be_coded(slot.name, slot.shape) else None
        return dataclasses.replace(weight, packed=packed)

    def _check(self, name: str, tensor: StoredTensor, shape: Shape) -> None:
        if tensor.dtype not in FLOATS:
            raise CheckpointError(
                f"The tensor {quoted(name)} in {self.origin} has the dtype {quoted(tensor.dtype)}. "
                "Quantised weights need the quantization_config of a supported method in their config."
            )
        if tensor.shape != shape:
            raise CheckpointError(
                f"The tensor {quoted(name)} in {self.origin} has the shape {list(tensor.shape)}, and "
                f"{self._config_origin} gives {list(shape)}. Check that the config is this model's."
            )


def _same_values(first: np.ndarray, second: np.ndarray) -> bool:
    if first.__array_interface__ == second.__array_interface__:  # two views of one storage
        return True
    strips = (slice(row, row + _ROWS_A_COMPARISON) for row in range(0, len(first), _ROWS_A_COMPARISON))
    with np.errstate(over="ignore", invalid="ignore"):
        return all(
            np.array_equal(first[rows].astype(np.float32), second[rows].astype(np.float32), equal_nan=True)
            for rows in strips
        )
