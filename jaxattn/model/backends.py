"""Attention backends: how a block's queries reach their keys. The cached one is in `jaxattn.inference`."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Bool, Float, Int

from jaxattn.attention.dot_product import dot_product_attention
from jaxattn.attention.packed import packed_attention
from jaxattn.context_parallel import attend_shards
from jaxattn.model.config import GPTConfig
from jaxattn.model.rope import (
    Rotation,
    highest_in_document,
    long_rotation_at,
    rotation_at,
    window_rotation_at,
)

type Heads = Float[Array, "batch length heads dim"]
type LayerCache = Any  # whatever a backend keeps for one layer, such as its keys and values; else None

_STATIC = {"static": True}


class AttentionBackend(abc.ABC):
    """Causal attention for every layer of one forward pass. A backend is a pytree: it goes through `jit`."""

    fuses_norms = True
    """Whether a kernel adds each update as it norms. With no backward pass, XLA does as well by itself."""

    @abc.abstractmethod
    def attend(
        self, query: Heads, key: Heads, value: Heads, cache: LayerCache, **options: Any
    ) -> tuple[Heads, LayerCache]:
        """The output, and the layer's updated cache. `options` are the layer's, such as its window.

        A cache has the arrays of `Attention.cache_shapes`. With one, a `value` of None says that the keys
        are the values too, and a `key` of None that nothing is new: the cache is an earlier layer's.
        """

    def attend_shared(self, query: Heads, cache: LayerCache, **options: Any) -> Heads:
        """Attention to what an earlier layer has kept in this pass, which may be in another dtype."""
        key: Any = None
        out, _ = self.attend(query.astype(jax.tree.leaves(cache)[0].dtype), key, key, cache, **options)
        return out.astype(query.dtype)

    def present(self, length: int) -> Bool[Array, "batch length"] | None:
        """Which positions hold a token, if some may be padding. Those go to no expert."""
        return None

    def rotation(self, config: GPTConfig, positions: Array) -> Rotation | None:
        """RoPE's angles for this pass."""
        if config.rope_switch:
            return long_rotation_at(config, positions, self.last_positions(positions))
        return rotation_at(config, positions)

    def last_positions(self, positions: Array) -> Int[Array, "#batch #length"]:
        """Where each token's sequence ends, which may be beyond this pass. Only LongRoPE asks."""
        return positions.max(1, keepdims=True)

    def shard_key(self, key: Array | None) -> Array | None:
        """The key for dropout outside attention, which must differ between shards."""
        return key


class Context(NamedTuple):
    """What a block is given besides the residual stream."""

    backend: AttentionBackend
    rotation: Rotation | None = None
    cache: LayerCache = None
    dropout_rng: Array | None = None
    window_rotation: Rotation | None = None
    layer_input: Any = None
    """Under `layer_input_width`, the tokens' embeddings for this layer."""

    @classmethod
    def at(cls, config: GPTConfig, positions: Array, backend: AttentionBackend, **rest: Any) -> "Context":
        windowed = window_rotation_at(config, positions)
        return cls(backend, backend.rotation(config, positions), window_rotation=windowed, **rest)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WholeSequence(AttentionBackend):
    """Attention among the given tokens, with no cache."""

    segment_ids: Int[Array, "batch length"] | None = None
    backward: str = dataclasses.field(default="auto", metadata=_STATIC)

    def attend(self, query: Heads, key: Heads, value: Heads, cache: None, **options: Any) -> Any:
        return dot_product_attention(query, key, value, **self._options, **options), None

    def attend_shared(self, query: Heads, cache: tuple[Heads, Heads], **options: Any) -> Heads:
        key, value = (x.astype(query.dtype) for x in cache)
        return self.attend(query, key, value, None, **options)[0]

    def last_positions(self, positions: Array) -> Array:
        ids = self.segment_ids
        return super().last_positions(positions) if ids is None else highest_in_document(positions, ids)

    @property
    def takes_packed(self) -> bool:
        """Whether `attend_packed` may stand in for `attend`. A subclass must say so itself."""
        return type(self) is WholeSequence

    def attend_packed(self, qkv: Array, bias: Array | None, **options: Any) -> Heads:
        """`attend` on the QKV projection in place, as `packed_attention` takes it."""
        return packed_attention(qkv, bias, **self._options, **options)

    @property
    def _options(self) -> dict[str, Any]:
        return {"is_causal": True, "segment_ids": self.segment_ids, "backward": self.backward}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class ContextParallel(WholeSequence):
    """Attention on one shard, inside `shard_map`. Its dropout goes by global indices and the shared key."""

    batch_axis: str = dataclasses.field(metadata=_STATIC)
    context_axis: str = dataclasses.field(metadata=_STATIC)
    strategy: str = dataclasses.field(metadata=_STATIC)
    layout: str = dataclasses.field(metadata=_STATIC)

    def attend(self, query: Heads, key: Heads, value: Heads, cache: None, **options: Any) -> Any:
        options |= {"axis_name": self.context_axis, "batch_axis_name": self.batch_axis, **self._options}
        return attend_shards(query, key, value, strategy=self.strategy, layout=self.layout, **options), None

    def last_positions(self, positions: Array) -> Array:
        axis, length = self.context_axis, positions.shape[1]
        if self.segment_ids is None:
            return jax.lax.pmax(super().last_positions(positions), axis)
        whole = jax.lax.all_gather((positions, self.segment_ids), axis, axis=1, tiled=True)
        own = jax.lax.axis_index(axis) * length
        return jax.lax.dynamic_slice_in_dim(highest_in_document(*whole), own, length, axis=1)

    @property
    def takes_packed(self) -> bool:
        return jax.lax.axis_size(self.context_axis) == 1

    def attend_packed(self, qkv: Array, bias: Array | None, **options: Any) -> Heads:
        axis = self.batch_axis
        first_batch = jax.lax.axis_index(axis) * len(qkv) if jax.lax.axis_size(axis) > 1 else None
        return super().attend_packed(qkv, bias, first_batch=first_batch, **options)

    def shard_key(self, key: Array | None) -> Array | None:
        axes = (self.batch_axis, self.context_axis)
        if key is None or jax.lax.axis_size(axes) == 1:
            return key
        return jax.random.fold_in(key, jax.lax.axis_index(axes))
