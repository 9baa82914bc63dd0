"""The attention layer: its projections, query and key norms and RoPE, around the backend's attention."""

from typing import Any

import jax
from flax import nnx

from jaxattn.attention.packed import split_heads
from jaxattn.model.backends import Context, Heads, LayerCache, WholeSequence
from jaxattn.model.config import FUSABLE_FIELDS, GPTConfig
from jaxattn.model.layers import DeferredBias, Linear, Norm, Precision, Stream, project, residual_std, subkey
from jaxattn.model.rope import Rotation, rotate, rotate_leading


class Attention(nnx.Module):
    """Causal self-attention. The rows of `qkv` are all query heads, then the key heads, then the values."""

    def __init__(
        self, config: GPTConfig, layer: int, precision: Precision, implementation: str | None, rngs: nnx.Rngs
    ) -> None:
        self.config, self.implementation = config, implementation
        self.dtype, stored = precision
        # Not the layer's index: blocks whose static fields are equal share one trace.
        self.window = config.window_of(layer)
        self.scale = config.attention_scale_of(layer)
        self.has_rope = layer not in config.no_rope_layers

        width, size, std = config.width, config.head_size, residual_std(config)
        inner, packed = config.num_heads * size, (config.num_heads + 2 * config.kv_heads) * size
        self.qkv = Linear(width, packed, bias=config.has_qkv_bias, dtype=stored, key=rngs.params())
        self.query_norm, self.key_norm = (
            Norm(config, size * (heads if config.qk_norm_across_heads else 1), dtype=stored)
            if config.qk_norm
            else None
            for heads in (config.num_heads, config.kv_heads)
        )
        self.output = Linear(inner, width, bias=config.bias, dtype=stored, key=rngs.params(), std=std)

    @property
    def cache_shapes(self) -> tuple[tuple[int, int], ...]:
        """The heads and dim of what it caches: keys and values, or one array that is both, or nothing."""
        return ((self.config.kv_heads, self.config.head_size),) * 2

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that every backend takes from this layer."""
        return {
            "scale": self.scale,
            "local_window_size": None if self.window is None else (self.window - 1, 0),
            "logits_soft_cap": self.config.attention_soft_cap,
            "implementation": self.implementation,
        }

    def __call__(self, x: Stream, context: Context) -> tuple[DeferredBias, LayerCache]:
        options = self.options
        if context.dropout_rng is not None and (rate := self.config.attention_dropout_rate):
            options |= {"dropout_rate": rate, "dropout_rng": subkey(context.dropout_rng, 0)}
        backend, is_known = context.backend, self.config.sets_only(FUSABLE_FIELDS)
        if is_known and isinstance(backend, WholeSequence) and backend.takes_packed:
            out, cache = self._attend_packed(x, context.rotation, backend, **options), None
        else:
            out, cache = self._attend(x, context, **options)
        return project(self.output, out.reshape(*x.shape[:2], -1), self.implementation), cache

    def _attend(self, x: Stream, context: Context, **options: Any) -> tuple[Heads, LayerCache]:
        qkv = project(self.qkv, x, self.implementation).added(self.implementation)
        query, key, value, _ = split_heads(qkv, self.config.num_heads, self.config.kv_heads)
        if self.query_norm is not None and self.key_norm is not None:
            query, key = (
                norm(x.reshape(*x.shape[:2], -1, len(norm.gain))).reshape(x.shape)
                for norm, x in ((self.query_norm, query), (self.key_norm, key))
            )
        rotation = (context.window_rotation if self.window else None) or context.rotation
        if rotation is not None and self.has_rope:
            query, key = rotate_leading(query, rotation), rotate_leading(key, rotation)
        query, key = query.astype(self.dtype), key.astype(self.dtype)
        with jax.named_scope("attention"):
            return context.backend.attend(query, key, value, context.cache, **options)

    def _attend_packed(
        self, x: Stream, rotation: Rotation | None, backend: WholeSequence, **options: Any
    ) -> Heads:
        """The fused form of `_attend`, in which the projection is never split and so never copied."""
        heads, kv_heads = self.config.num_heads, self.config.kv_heads
        qkv, bias = projected = project(self.qkv, x, self.implementation)
        if rotation is not None:  # the bias is rotated too, so attention cannot add it
            qkv, bias = rotate(projected.added(self.implementation), rotation, heads + kv_heads), None
        with jax.named_scope("attention"):
            return backend.attend_packed(qkv, bias, heads=heads, kv_heads=kv_heads, **options)
