"""The transformer block, and the loop over layers. Training, generation and the fp16 report all run these."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jaxattn.model import layers
from jaxattn.model.attention import Attention
from jaxattn.model.backends import AttentionBackend, Context, LayerCache
from jaxattn.model.config import GPTConfig
from jaxattn.model.experts import MixtureOfExperts
from jaxattn.model.experts_beside_mlp import ExpertsBesideMLP
from jaxattn.model.layer_inputs import LayerInput
from jaxattn.model.layers import DeferredBias, Norm, Normed, Residual
from jaxattn.model.mlp import MLP
from jaxattn.model.router import Routing


class Kept(NamedTuple):
    """What a block leaves besides the residual stream."""

    cache: LayerCache = None
    """With no cache, the keys and values that later layers share."""
    routing: Routing | None = None


class Block(nnx.Module):
    """Two sublayers, or three. The names of a sublayer's weights, norms included, start with its own."""

    def __init__(
        self,
        config: GPTConfig,
        attention: Attention,
        mlp: MLP | MixtureOfExperts,
        layer_input: LayerInput | None,
        param_dtype: jnp.dtype,
    ) -> None:
        self.dropout, self.implementation = config.dropout, attention.implementation

        def norm(place: str) -> Norm | None:
            is_there = config.norm_placement in (place, "both")
            return Norm(config, config.width, dtype=param_dtype) if is_there else None

        self.attention_norm, self.attention, self.attention_post_norm = norm("pre"), attention, norm("post")
        self.mlp_norm = None if isinstance(mlp, ExpertsBesideMLP) else norm("pre")
        self.mlp, self.mlp_post_norm = mlp, norm("post")
        self.layer_input = layer_input
        self.layer_scale = (
            nnx.Param(jnp.ones(1, layers.wide_if_fp16(param_dtype))) if config.layer_scale else None
        )

    def input_norm(self, x: Residual, backend: AttentionBackend) -> Normed:
        """Apart from the call, so that the first block, with no update to add, shares the others' trace."""
        return self._norm(self.attention_norm, x, self.attention.dtype, backend)

    def __call__(self, x: Normed, context: Context) -> tuple[Residual, Kept]:
        attended, cache = self.attention_sublayer(x, context)
        out, routing = self.mlp_sublayer(attended, context)
        return self.scaled(self.layer_input_sublayer(out, context)), Kept(cache, routing)

    def attention_sublayer(self, x: Normed, context: Context) -> tuple[Residual, LayerCache]:
        stream, normed = x
        update, cache = self.attention(normed, context)
        return self._residual(stream, update, self.attention_post_norm, context, key_index=1), cache

    def mlp_sublayer(self, x: Residual, context: Context) -> tuple[Residual, Routing | None]:
        stream, normed = self._norm(self.mlp_norm, x, self.mlp.dtype, context.backend)
        if isinstance(self.mlp, MixtureOfExperts):
            read = stream if isinstance(self.mlp, ExpertsBesideMLP) else normed
            update, routing = self.mlp(read, context.backend.present(normed.shape[1]))
        else:
            update, routing = self.mlp(normed), None
        return self._residual(stream, update, self.mlp_post_norm, context, key_index=2), routing

    def layer_input_sublayer(self, x: Residual, context: Context) -> Residual:
        if self.layer_input is None:
            return x
        update = self.layer_input(stream := x.added(), context.layer_input)
        return self._residual(stream, update, self.layer_input.post_norm, context, key_index=3)

    def scaled(self, x: Residual) -> Residual:
        if self.layer_scale is None:
            return x
        stream, scale = x.added(), jax.lax.stop_gradient(self.layer_scale[...]).astype(jnp.float32)
        return Residual((stream.astype(jnp.float32) * scale).astype(stream.dtype))

    def _norm(self, norm: Norm | None, x: Residual, dtype: jnp.dtype, backend: AttentionBackend) -> Normed:
        if norm is None:
            return (stream := x.added()), stream.astype(dtype)
        return norm.add_and_norm(x, dtype, self.implementation if backend.fuses_norms else "xla")

    def _residual(
        self, stream: Array, update: DeferredBias, norm: Norm | None, context: Context, key_index: int
    ) -> Residual:
        if norm is not None:
            update = DeferredBias(norm(update.added(self.implementation)).astype(stream.dtype), None)
        drops = context.dropout_rng is not None and self.dropout > 0
        if context.backend.fuses_norms and not drops:
            return Residual(stream, *update)
        key = context.backend.shard_key(layers.subkey(context.dropout_rng, key_index))
        values = layers.dropout(update.added(self.implementation).astype(stream.dtype), self.dropout, key)
        return Residual(stream, values) if context.backend.fuses_norms else Residual(stream + values)


# A block is a pytree, so all blocks of one structure share these functions' traces and lowerings.
_input_norm, _call = jax.jit(Block.input_norm), jax.jit(Block.__call__)

type RunBlock[X] = Callable[[int, Block, X, Context], tuple[X, Kept]]


def run_block(layer: int, block: Block, x: Residual, context: Context) -> tuple[Residual, Kept]:
    return _call(block, _input_norm(block, x, context.backend), context)


def run_layers[X](blocks: Sequence[Block], x: X, context: Context, run: RunBlock[X]) -> tuple[X, list[Kept]]:
    """Pass `x` through the blocks, and collect what they keep.

    `context.cache` and `context.layer_input`, if any, have one for each.
    `run` is `run_block`, or stands in for it: to gather a block's weights first, or to use fused kernels.
    """
    kept: list[Kept] = []
    for layer, block in enumerate(blocks):
        cache, layer_input = (None if y is None else y[layer] for y in (context.cache, context.layer_input))
        if (source := block.attention.kv_source) is not None:
            cache = kept[source].cache
        key = layers.subkey(context.dropout_rng, 1 + layer)
        x, its = run(layer, block, x, context._replace(cache=cache, dropout_rng=key, layer_input=layer_input))
        kept.append(its)
    return x, kept
