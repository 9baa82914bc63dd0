"""What the persistent decoding kernel takes: one token, and transformer blocks that are all alike."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.common.contract import Hardware
from pallas_kernels.matmul.quantized import Quantized

BLOCK = 16  # weight rows of one `mma`
PIECE = 64  # bytes of a weight row that are summed before a scale is applied
WARP_KEYS = 16
MOST_GROUP = 8  # query heads for a key head
MOST_COLUMNS = 2**15  # a product's input lies in shared memory


class Linear(NamedTuple):
    matrix: Any  # [outputs, columns], in the cache's dtype or `Quantized`
    bias: Any = None


class Layer(NamedTuple):
    """A block with RMSNorms before attention and before the MLP."""

    attention_gain: Any
    qkv: Linear  # its rows are the query heads, the key heads and the value heads
    head_gains: tuple[Any, Any] | None  # [head_size]: of an RMSNorm on queries, and on keys
    output: Linear
    mlp_gain: Any
    up: Linear  # if gated, the gates and then the values
    down: Linear
    keys: Any  # [pages, page_size, kv_heads, head_size]
    values: Any
    page_table: Any  # int32 [1, most pages], or None if the cache is one page


class Token(NamedTuple):
    length: Any  # int32 [1]: the cached tokens and this one. At 0 nothing is written.
    rotation: Sequence[Any]  # float32 [head_size / 2]: cos and sin, or nothing


@dataclasses.dataclass(frozen=True)
class Setting:
    hardware: Hardware
    eps: float  # of every RMSNorm
    activation: str
    scales: tuple[float, ...]  # of each layer's scores
    windows: tuple[int | None, ...]  # each layer's most visible keys


def piece_columns(matrix: Any) -> int:
    if isinstance(matrix, Quantized):
        return PIECE * matrix.codes_an_element // matrix.codes.dtype.itemsize
    return PIECE // matrix.dtype.itemsize


def refusal(layers: list[Layer], hardware: Hardware) -> str | None:
    first = layers[0]
    dtype, (_, page_size, kv_heads, size) = first.keys.dtype, first.keys.shape
    if hardware.capability is None or hardware.capability[0] != 9:
        return "it needs an NVIDIA GPU of compute capability 9.x"
    if any(_kind(layer) != _kind(first) for layer in layers):
        return "it takes layers of equal shapes and dtypes"
    if dtype not in (jnp.bfloat16, jnp.float16) or size not in (64, 128):
        return "it takes a cache of bfloat16 or float16, with heads of 64 or 128"
    if first.output.matrix.shape[1] > MOST_GROUP * kv_heads * size:
        return f"it takes up to {MOST_GROUP} query heads for a key head"
    if first.page_table is not None and page_size % WARP_KEYS:
        return f"it takes pages of {WARP_KEYS}n slots"
    for matrix, _ in (first.qkv, first.output, first.up, first.down):
        (outputs, columns), piece = matrix.shape, piece_columns(matrix)
        if outputs % BLOCK or columns % piece or columns > MOST_COLUMNS:
            return f"it takes weights of [{BLOCK}m, {piece}n up to {MOST_COLUMNS}], not {list(matrix.shape)}"
        if not isinstance(matrix, Quantized):
            if matrix.dtype != dtype:
                return "it takes weights of the cache's dtype, or quantised"
        elif matrix.kind == "fp4" or (matrix.group < columns and matrix.group % piece):
            return f"it takes int8, fp8 or int4 in groups of {PIECE}n bytes"
        elif matrix.scales.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
            return "it takes scales of float32, bfloat16 or float16"
    return None


def _kind(layer: Layer) -> Any:
    """What the kernel's code depends on. Layers with a window may have fewer pages than the others."""
    weights, tree = jax.tree.flatten(layer._replace(keys=None, values=None, page_table=None))
    return tree, [(x.shape, x.dtype) for x in weights], layer.keys.shape[1:], layer.keys.dtype
