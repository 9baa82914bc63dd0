"""The cases that the benchmarks measure."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

type Mod = Callable[..., Any]  # uses only operators, so NumPy, JAX and PyTorch all take it
type ToArray = Callable[[np.ndarray], Any]  # makes the library's own array
type Shape = tuple[int, int, int, int]

GRID = 64


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    batch: int
    length: int
    heads: int
    kv_heads: int
    dim: int
    value_dim: int | None = None  # if it is not the key's
    causal: bool = True
    window: int | None = None  # keys that a query sees, its own included
    documents: tuple[int, ...] = ()
    bias: bool = False  # [1, heads, length, length], with its gradient
    alibi: bool = False
    mask_mod: Mod | None = None  # the whole mask
    dtype: str = "bfloat16"

    def shapes(self) -> list[Shape]:
        """Of the query, key, value and perhaps the bias."""
        ends = (self.heads, self.dim), (self.kv_heads, self.dim), (self.kv_heads, self.value_dim or self.dim)
        arrays = [(self.batch, self.length, *end) for end in ends]
        return arrays + [(1, self.heads, self.length, self.length)] * self.bias

    def output_shape(self) -> Shape:
        return self.batch, self.length, self.heads, self.value_dim or self.dim

    def document_ids(self) -> np.ndarray:
        lengths = self.documents or (self.length,)
        return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)

    def first_keys(self) -> np.ndarray:
        """Where each query's document starts."""
        ids = self.document_ids()
        return np.searchsorted(ids, ids).astype(np.int32)

    def mask(self, to_array: ToArray) -> Mod | None:
        """Every mask of the case as one `mask_mod`."""
        if self.documents:
            first = to_array(self.first_keys())
            return lambda batch, head, query, key: (key <= query) & (key >= first[query])
        if window := self.window:
            return lambda batch, head, query, key: (key <= query) & (query - key < window)
        return self.mask_mod or (_causal if self.causal else None)

    def score_mod(self, to_array: ToArray) -> Mod | None:
        if not self.alibi:
            return None
        slopes = to_array(2 ** (-(np.arange(self.heads, dtype=np.float32) + 1) / 2))
        return lambda score, batch, head, query, key: score + slopes[head] * (key - query)

    def visible(self) -> np.ndarray:
        index = np.arange(self.length, dtype=np.int32)
        mask = self.mask(np.asarray)
        return np.broadcast_to(mask(0, 0, index[:, None], index) if mask else True, (self.length,) * 2)

    def operations(self, backward: bool) -> float:
        """2 for each visible pair and dim of the key and of the value; 3.5 times that with the backward."""
        pairs = int(np.count_nonzero(self.visible())) if self.mask(np.asarray) else self.length**2
        dims = self.dim + (self.value_dim or self.dim)
        return pairs * self.batch * self.heads * dims * (7 if backward else 2)


def _causal(batch: Any, head: Any, query: Any, key: Any) -> Any:
    return key <= query


def _prefix(batch: Any, head: Any, query: Any, key: Any) -> Any:
    return (key <= query) | (key < 1000)


def _near(batch: Any, head: Any, query: Any, key: Any) -> Any:
    return (abs(query // GRID - key // GRID) <= 8) & (abs(query % GRID - key % GRID) <= 8)


DENSE = (
    Case("gpt2-1k", 16, 1024, 12, 12, 64),
    Case("gpt2xl-1k", 8, 1024, 25, 25, 64),
    Case("qwen-2k", 8, 2048, 14, 2, 64),
    Case("d64-8k", 2, 8192, 32, 32, 64),
    Case("vit-257", 128, 257, 16, 16, 64, causal=False),
    Case("dit-d72", 32, 1024, 16, 16, 72, causal=False),
    Case("phi-d96", 4, 4096, 32, 32, 96),
    Case("llama-1k", 8, 1024, 32, 8, 128),
    Case("d128-4k", 4, 4096, 16, 16, 128),
    Case("gqa-8k", 2, 8192, 32, 8, 128),
    Case("full-16k", 1, 16384, 16, 16, 128, causal=False),
    Case("video-32k", 1, 32760, 12, 12, 128, causal=False),
    Case("mla-4k", 4, 4096, 16, 16, 192, value_dim=128),
    Case("d256-4k", 4, 4096, 8, 8, 256),
)
BUILT_IN = (
    *DENSE,
    Case("window-8k", 2, 8192, 32, 8, 128, window=1024),
    Case("packed-8k", 2, 8192, 32, 8, 128, documents=(300, 1900, 77, 1024, 2500, 611, 1280, 500)),
    Case("bias-2k", 8, 2048, 16, 16, 64, causal=False, bias=True),
)
MODS = (
    Case("alibi-4k", 4, 4096, 16, 16, 128, alibi=True),
    Case("prefix-4k", 4, 4096, 16, 16, 128, causal=False, mask_mod=_prefix),
    Case("near-2d", 4, GRID**2, 16, 16, 64, causal=False, mask_mod=_near),
)
ATTENTION = (*BUILT_IN, *MODS)

COLUMN_SUMS = ((32768, 768), (32768, 3072), (16384, 1600), (16384, 4800), (16384, 6400), (8192, 50257))
