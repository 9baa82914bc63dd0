"""The transformer block, and the loop over layers. Training, generation and the fp16 report all run these."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jaxattn import ops
from jaxattn.model import layers
from jaxattn.model.attention import Attention
from jaxattn.model.backends import AttentionBackend, Context, LayerCache
from jaxattn.model.config import GPTConfig
from jaxattn.model.layers import DeferredBias, Linear, Norm, Normed, Precision, Residual, Stream


class MLP(nnx.Module):
    """In a gated MLP, the rows of `up` are the gate's and then the value's: one product serves both."""

    def __init__(
        self, config: GPTConfig, precision: Precision, implementation: str | None, rngs: nnx.Rngs
    ) -> None:
        self.config, self.implementation = config, implementation
        self.dtype, stored = precision
        width, inner, bias = config.width, config.inner_width, config.has_mlp_bias
        rows, std = 2 * inner if config.gated_mlp else inner, layers.residual_std(config)
        self.up = Linear(width, rows, bias=bias, dtype=stored, key=rngs.params())
        self.down = Linear(inner, width, bias=bias, dtype=stored, key=rngs.params(), std=std)

    def __call__(self, x: Stream) -> DeferredBias:
        config, implementation = self.config, self.implementation

        def finish(down: Linear, up: DeferredBias) -> DeferredBias:
            inner = ops.activate(
                *up, config.activation, gated=config.gated_mlp, implementation=implementation
            )
            return layers.project(down, inner, implementation)

        up = layers.project(self.up, x, implementation)
        if getattr(self.down, "reads_input_little", False):  # that array is a fifth of a block's memory
            return jax.checkpoint(finish, policy=jax.checkpoint_policies.dots_saveable)(self.down, up)
        return finish(self.down, up)


class Block(nnx.Module):
    """Two sublayers. The names of a sublayer's weights, norms included, start with its own."""

    def __init__(self, config: GPTConfig, attention: Attention, mlp: MLP, param_dtype: jnp.dtype) -> None:
        self.dropout, self.implementation = config.dropout, attention.implementation

        def norm(place: str) -> Norm | None:
            is_there = config.norm_placement in (place, "both")
            return Norm(config, config.width, dtype=param_dtype) if is_there else None

        self.attention_norm, self.attention, self.attention_post_norm = norm("pre"), attention, norm("post")
        self.mlp_norm, self.mlp, self.mlp_post_norm = norm("pre"), mlp, norm("post")

    def input_norm(self, x: Residual, backend: AttentionBackend) -> Normed:
        """Apart from the call, so that the first block, with no update to add, shares the others' trace."""
        return self._norm(self.attention_norm, x, self.attention.dtype, backend)

    def __call__(self, x: Normed, context: Context) -> tuple[Residual, LayerCache]:
        attended, cache = self.attention_sublayer(x, context)
        return self.mlp_sublayer(attended, context), cache

    def attention_sublayer(self, x: Normed, context: Context) -> tuple[Residual, LayerCache]:
        stream, normed = x
        update, cache = self.attention(normed, context)
        return self._residual(stream, update, self.attention_post_norm, context, key_index=1), cache

    def mlp_sublayer(self, x: Residual, context: Context) -> Residual:
        stream, normed = self._norm(self.mlp_norm, x, self.mlp.dtype, context.backend)
        return self._residual(stream, self.mlp(normed), self.mlp_post_norm, context, key_index=2)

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

type RunBlock[X] = Callable[[int, Block, X, Context], tuple[X, LayerCache]]


def run_block(layer: int, block: Block, x: Residual, context: Context) -> tuple[Residual, LayerCache]:
    return _call(block, _input_norm(block, x, context.backend), context)


def run_layers[X](
    blocks: Sequence[Block], x: X, context: Context, run: RunBlock[X]
) -> tuple[X, list[LayerCache]]:
    """Pass `x` through the blocks, and collect their caches. `context.cache`, if any, has one for each.

    `run` is `run_block`, or stands in for it: to gather a block's weights first, or to use fused kernels.
    """
    caches = []
    for layer, block in enumerate(blocks):
        cache = None if context.cache is None else context.cache[layer]
        own = context._replace(cache=cache, dropout_rng=layers.subkey(context.dropout_rng, 1 + layer))
        x, cache = run(layer, block, x, own)
        caches.append(cache)
    return x, caches
