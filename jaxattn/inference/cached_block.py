"""A block whose attention reads and extends a KV cache, for a prompt's chunk and for one token alike."""

from collections.abc import Callable

from jaxtyping import Array

from jaxattn.model.block import Block
from jaxattn.model.layers import Stream
from jaxattn.model.rope import Rotation

# Takes the new tokens' query, key and value. Returns attention's output, and the extended keys and values.
type Attend = Callable[[Array, Array, Array], tuple[Array, Array, Array]]


def run_cached(
    block: Block, x: Stream, rotation: Rotation | None, attend: Attend
) -> tuple[Stream, Array, Array]:
    """The stream after the block, and the layer's keys and values."""
    attended, keys, values = attend(*block.attention.project(block.attention_norm(x), rotation))
    x += block.attention.output(attended.reshape(*x.shape[:2], -1)).astype(x.dtype)
    return x + block.mlp(block.mlp_norm(x)).astype(x.dtype), keys, values
