"""The attention layer: its projections, query and key norms and RoPE, around the backend's attention."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxattn import ops
from jaxattn.model.backends import Context, Heads, LayerCache, WholeSequence
from jaxattn.model.config import FUSABLE_FIELDS, GPTConfig
from jaxattn.model.layers import (
    TENSOR,
    DeferredBias,
    Linear,
    Norm,
    Precision,
    Stream,
    project,
    residual_std,
    subkey,
)
from jaxattn.model.rope import Rotation, rotate_leading, rotate_packed
from jaxattn.ops.head_norm import norm_and_rotate


class Attention(nnx.Module):
    """Causal self-attention. The rows of `qkv` are all query heads, then any key heads, then any values."""

    shards = 1
    """Above 1, this is a shard with that share of the heads."""

    def __init__(
        self, config: GPTConfig, layer: int, precision: Precision, implementation: str | None, rngs: nnx.Rngs
    ) -> None:
        self.config, self.implementation = config, implementation
        self.dtype, stored = precision
        # Not the layer's index: blocks whose static fields are equal share one trace.
        self.window = config.window_of(layer)
        self.scale = config.attention_scale_of(layer)
        self.has_rope = layer not in config.no_rope_layers
        self.head_size, self.kv_heads = config.head_size_of(layer), config.kv_heads_of(layer)
        self.kv_source = config.kv_source_of(layer)
        sharers = range(config.num_layers - config.shared_kv_layers, config.num_layers)
        self.is_kv_source = layer in map(config.kv_source_of, sharers)

        width, packed = config.width, sum(config.qkv_rows_of(layer))
        self.qkv = Linear(width, packed, bias=config.has_qkv_bias, dtype=stored, key=rngs.params())
        self._add_inner_layers(stored, rngs)
        self.sinks = nnx.Param(jnp.zeros(config.num_heads, stored)) if config.attention_sinks else None
        inner, std = config.num_heads * config.value_size_of(layer), residual_std(config)
        self.output = Linear(inner, width, bias=config.bias, dtype=stored, key=rngs.params(), std=std)

    def _add_inner_layers(self, stored: jnp.dtype, rngs: nnx.Rngs) -> None:
        """Those between `qkv` and attention itself."""
        config = self.config
        self.query_norm, self.key_norm = (
            Norm(config, self.head_size * (heads if config.qk_norm_across_heads else 1), dtype=stored)
            if config.qk_norm and heads
            else None
            for heads in (config.num_heads, self.kv_heads if self.kv_source is None else 0)
        )

    @property
    def heads(self) -> tuple[int, int]:
        """The query heads and the key heads that are here."""
        return self.config.num_heads // self.shards, self.kv_heads // self.shards

    @property
    def cache_shapes(self) -> tuple[tuple[int, int], ...]:
        """The heads and dim of what it caches: keys and values, or one array that is both, or nothing."""
        return ((self.kv_heads, self.head_size),) * 2 if self.kv_source is None else ()

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that every backend takes from this layer."""
        return {
            "scale": self.scale,
            "local_window_size": None if self.window is None else (self.window - 1, 0),
            "logits_soft_cap": self.config.attention_soft_cap,
            "implementation": self.implementation,
            **({} if self.sinks is None else {"sinks": self.sinks[...].astype(jnp.float32)}),
        }

    @property
    def _packs(self) -> bool:
        """Whether `_attend_packed` does all that this config asks for."""
        config = self.config
        takes_norms = config.norm == "rms" and config.position_encoding == "rope"
        return config.sets_only({*FUSABLE_FIELDS, "qk_norm"} if takes_norms else FUSABLE_FIELDS)

    def __call__(self, x: Stream, context: Context) -> tuple[DeferredBias, LayerCache]:
        options = self.options
        if context.dropout_rng is not None and (rate := self.config.attention_dropout_rate):
            key = subkey(context.dropout_rng, 0)
            key = key if self.shards == 1 else subkey(key, jax.lax.axis_index(TENSOR))
            options |= {"dropout_rate": rate, "dropout_rng": key}
        backend = context.backend
        if self._packs and isinstance(backend, WholeSequence) and backend.takes_packed:
            out, cache = self._attend_packed(x, context.rotation, backend, **options), None
        else:
            out, cache = self._attend(x, context, **options)
        return project(self.output, out.reshape(*x.shape[:2], -1), self.implementation), cache

    def _attend(self, x: Stream, context: Context, **options: Any) -> tuple[Heads, LayerCache]:
        qkv = project(self.qkv, x, self.implementation).added(self.implementation)
        qkv, (heads, kv_heads) = qkv.reshape(*x.shape[:2], -1, self.head_size), self.heads
        if self.kv_source is not None:
            query = self._prepared(qkv, self.query_norm, context)
            with jax.named_scope("attention"):
                return context.backend.attend_shared(query, context.cache, **options), ()
        query, key, value = jnp.split(qkv, [heads, heads + kv_heads], axis=2)
        value = value if value.size else key
        if self.config.value_norm:
            gain, eps = jnp.ones(self.head_size), self.config.norm_eps
            value = ops.norm_xla(value, gain, None, centred=False, eps=eps).astype(self.dtype)
        query, key = (
            self._prepared(query, self.query_norm, context),
            self._prepared(key, self.key_norm, context),
        )
        with jax.named_scope("attention"):
            out, cache = context.backend.attend(query, key, value, context.cache, **options)
        return out, (key, value) if cache is None and self.is_kv_source else cache

    def _prepared(self, x: Heads, norm: Norm | None, context: Context) -> Heads:
        """Queries or keys, normed and rotated."""
        if norm is not None and self.shards > 1 and self.config.qk_norm_across_heads:
            whole, own = jax.lax.all_gather(x, TENSOR, axis=2), jax.lax.axis_index(TENSOR)
            x = norm(whole.reshape(*x.shape[:2], -1)).reshape(whole.shape)[:, :, own]
        elif norm is not None:
            x = norm(x.reshape(*x.shape[:2], -1, len(norm.gain))).reshape(x.shape)
        rotation = (context.window_rotation if self.window else None) or context.rotation
        if rotation is not None and self.has_rope:
            x = rotate_leading(x, rotation)
        return x.astype(self.dtype)

    def _attend_packed(
        self, x: Stream, rotation: Rotation | None, backend: WholeSequence, **options: Any
    ) -> Heads:
        """The fused form of `_attend`, in which the projection is never split and so never copied."""
        heads, kv_heads = self.heads
        qkv, bias = projected = project(self.qkv, x, self.implementation)
        if rotation is not None:  # the bias is rotated too, so attention cannot add it
            qkv, bias = self._prepared_packed(projected.added(self.implementation), rotation), None
        with jax.named_scope("attention"):
            return backend.attend_packed(qkv, bias, heads=heads, kv_heads=kv_heads, **options)

    def _prepared_packed(self, qkv: Stream, rotation: Rotation) -> Stream:
        if self.query_norm is None or self.key_norm is None:
            return rotate_packed(qkv, rotation, *self.heads)
        (heads, kv_heads), gains = self.heads, jnp.stack([self.query_norm.gain, self.key_norm.gain])
        options: Any = {"eps": self.config.norm_eps, "implementation": self.implementation}
        return norm_and_rotate(qkv, gains, rotation, heads=heads, kv_heads=kv_heads, **options)
