"""Multi-head latent attention: all heads' keys and values are projections of one small vector a token."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxattn.model.attention import Attention
from jaxattn.model.backends import Context, Heads, LayerCache
from jaxattn.model.layers import Linear, Norm, Stream, project
from jaxattn.ops.quantized import widened_for

_LATENT_EPS = 1e-6  # DeepSeek's, whatever that of its other norms


class LatentAttention(Attention):
    """The rows of `qkv` are any query latent, the key and value latent, and the keys' shared RoPE part.

    For each head, `kv_up` has the rows of the rest of its key, and then those of its value.
    """

    def _add_inner_layers(self, stored: jnp.dtype, rngs: nnx.Rngs) -> None:
        config, norms = self.config, dataclasses.replace(self.config, norm_eps=_LATENT_EPS)
        self.query_rank, self.kv_rank = config.query_latent_dim or 0, config.kv_latent_dim or 0
        self.plain_size = self.head_size - config.rope_size

        def to_heads(inputs: int, size: int) -> Linear:
            return Linear(inputs, config.num_heads * size, bias=False, dtype=stored, key=rngs.params())

        self.query_latent_norm = Norm(norms, self.query_rank, dtype=stored) if self.query_rank else None
        self.query_up = to_heads(self.query_rank, self.head_size) if self.query_rank else None
        self.query = None if self.query_rank else to_heads(config.width, self.head_size)
        self.kv_latent_norm = Norm(norms, self.kv_rank, dtype=stored)
        self.kv_up = to_heads(self.kv_rank, self.plain_size + (config.value_head_dim or self.head_size))

    @property
    def cache_shapes(self) -> tuple[tuple[int, int], ...]:
        return ((1, self.kv_rank + self.config.rope_size),)

    def _attend(self, x: Stream, context: Context, **options: Any) -> tuple[Heads, LayerCache]:
        latents = project(self.qkv, x, self.implementation).added(self.implementation)
        low, latent, key_rope = jnp.split(latents, [self.query_rank, self.query_rank + self.kv_rank], axis=2)
        if self.query_latent_norm is None:
            query = self._heads(self.query, x)
        else:
            query = self._heads(self.query_up, self.query_latent_norm(low).astype(self.dtype))
        query, query_rope = jnp.split(query, [self.plain_size], axis=3)
        query_rope, key_rope = (self._rotated(part, context) for part in (query_rope, key_rope[:, :, None]))
        latent = self.kv_latent_norm(latent).astype(self.dtype)

        def attend(query: Heads, key: Heads, value: Any) -> tuple[Heads, LayerCache]:
            shared = jnp.broadcast_to(key_rope, (*key.shape[:3], key_rope.shape[3]))
            query, key = jnp.concatenate([query, query_rope], 3), jnp.concatenate([key, shared], 3)
            with jax.named_scope("attention"):
                return context.backend.attend(query, key, value, context.cache, **options)

        if context.cache is None:
            return attend(query, *jnp.split(self._heads(self.kv_up, latent), [self.plain_size], axis=3))
        # The cache holds only latents, so the queries and the output absorb the projection.
        to_keys, to_values = jnp.split(self._kv_up_matrices(latent), [self.plain_size], axis=1)
        out, cache = attend(jnp.einsum("blhd,hdr->blhr", query, to_keys), latent[:, :, None], None)
        return jnp.einsum("blhr,hdr->blhd", out[..., : self.kv_rank], to_values), cache

    def _heads(self, layer: Any, x: Array) -> Heads:
        values = project(layer, x, self.implementation).added(self.implementation)
        return values.reshape(*x.shape[:-1], self.heads[0], -1)

    def _rotated(self, x: Heads, context: Context) -> Heads:
        if self.config.rope_interleaved:  # queries and keys get the same order, which their product ignores
            x = x.reshape(*x.shape[:3], -1, 2).swapaxes(3, 4).reshape(x.shape)
        return self._prepared(x, None, context)

    def _kv_up_matrices(self, latent: Array) -> Float[Array, "heads outputs rank"]:
        """A layer that is not plain, such as one with LoRA, shows its matrix on the identity."""
        if isinstance(self.kv_up, Linear) and (plain := self.kv_up.plain_weights()):
            return plain[0].astype(self.dtype).reshape(self.heads[0], -1, self.kv_rank)
        if isinstance(self.kv_up, Linear) and (coded := self.kv_up.quantized_weights()):
            matrix = widened_for(latent, coded[0], self.dtype)[1]
            return matrix.reshape(self.heads[0], -1, self.kv_rank)
        return self._heads(self.kv_up, jnp.eye(self.kv_rank, dtype=self.dtype)).transpose(1, 2, 0)
