"""The KV cache: every layer's keys and values, and the attention backend that extends and reads them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxattn.attention.decode import decode_attention
from jaxattn.attention.dot_product import dot_product_attention
from jaxattn.errors import InputError
from jaxattn.inference import checks
from jaxattn.model.backends import AttentionBackend, Heads
from jaxattn.model.gpt import GPT
from jaxattn.model.tensor_parallel import TensorParallelGPT

type KeysAndValues = tuple[Array, ...]  # of one layer, as its `cache_shapes` lists them

_SLOT_MULTIPLE = 8  # the kernels copy 8 slots at a time; any other count would be padded on each call
_ASSUMED_SPARE = 8 * 2**30  # bytes, on a device that does not tell its memory, such as a CPU


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """What a model has read so far. It is a pytree; `prefill` and `decode_step` update it in place.

    Attributes:
        keys: For each layer, [batch, slots, kv_heads, head_dim]. Slots past a row's length hold anything.
        values: Like `keys`. None where the keys are the values too; both, if the layer has none.
        lengths: int32 [batch], the tokens that each row was given. Lower one to forget its last tokens.
        size: The most tokens that a row can hold.
        is_long: Under LongRoPE, bool [batch]: the rows that were computed with the long factors.
    """

    keys: tuple[Array, ...] = dataclasses.field(repr=False)
    values: tuple[Array, ...] = dataclasses.field(repr=False)
    lengths: Int[Array, "batch"]
    size: int = dataclasses.field(metadata={"static": True})
    is_long: Bool[Array, "batch"] | None = None

    @classmethod
    def empty(cls, model: GPT, *, batch: int, size: int) -> Self:
        """A cache for `batch` rows of up to `size` tokens, or the model's context_length if that is less."""
        checks.check_model(model)
        batch = checks.whole_number("batch", batch, 1)
        size = min(checks.whole_number("size", size, 1), model.config.context_length)
        beside = model.final_norm.weight.get_value()
        layers, lengths = _allocate(beside, _types(model, batch, size), batch, cache_sharding(model))
        return cls(
            *_keys_and_values(layers), lengths, size, lengths > 0 if model.config.rope_switch else None
        )

    @property
    def _layers(self) -> list[KeysAndValues]:
        return [tuple(x for x in pair if x is not None) for pair in zip(self.keys, self.values, strict=False)]

    @property
    def overflowed(self) -> Bool[Array, "batch"]:
        """The rows that were given tokens that do not fit under `jax.jit`, where nothing can raise."""
        return self.lengths > self.size


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CachedAttention(AttentionBackend):
    """Writes each row's first `counts` new tokens to the cache, and attends to it."""

    lengths: Int[Array, "batch"]
    """The keys that each row sees, the new ones last. 0 for a row with no new token."""
    counts: Int[Array, "batch"]
    span: int | None = dataclasses.field(metadata={"static": True})
    """The slots that a prompt's chunk reads. None for one token a row, where the lengths set the cost."""
    lasts: Int[Array, "batch"] | None = None
    """Each row's last position, if later chunks may follow."""

    fuses_norms = False

    def present(self, length: int) -> Array:
        return jnp.arange(length, dtype=jnp.int32) < self.counts[:, None]

    def last_positions(self, positions: Array) -> Array:
        return (self.lengths - 1 if self.lasts is None else self.lasts)[:, None]

    def attend(
        self, query: Heads, key: Heads | None, value: Heads | None, cache: KeysAndValues, **options: Any
    ) -> tuple[Heads, KeysAndValues]:
        rows, steps = (jnp.arange(size, dtype=jnp.int32) for size in query.shape[:2])
        first, end = (self.lengths - self.counts)[:, None], cache[0].shape[1]
        slots = steps + jnp.where(steps < self.counts[:, None], first, end)  # padding falls off the end
        cache = tuple(
            old if new is None else old.at[rows[:, None], slots].set(new, mode="drop", unique_indices=True)
            for old, new in zip(cache, (key, value), strict=False)
        )
        return self.read(query, cache[0], cache[-1], **options), cache

    def places(self, window: int | None) -> tuple[Array, None]:
        return self.lengths, None

    def row_pages(self, window: int | None) -> tuple[Array, None]:
        return self.lengths, None

    def read(self, query: Heads, keys: Array, values: Array, **options: Any) -> Heads:
        """Attention to a cache that already holds the new tokens."""
        if self.span is None:
            return decode_attention(query, keys, values, self.lengths, **options)
        return dot_product_attention(
            query,
            keys[:, : self.span],
            values[:, : self.span],
            is_causal=True,
            query_offset=self.lengths - self.counts,
            query_seq_lengths=self.counts,
            key_value_seq_lengths=self.lengths,
            **options,
        )


def run_cached(
    forward: Callable[..., Any], tokens: Array, positions: Array, cache: KVCache, backend: CachedAttention
) -> tuple[Any, KVCache]:
    """`GPT.forward` or its like, with the new keys and values in the cache, but its old lengths."""
    x, kept = forward(tokens, positions, backend, cache=cache._layers)
    keys, values = _keys_and_values([layer.cache for layer in kept])
    return x, dataclasses.replace(cache, keys=keys, values=values)


# `beside` is a weight: the cache is allocated on the model's devices, where it would otherwise be copied to.
@functools.partial(jax.jit, static_argnums=(1, 2, 3), keep_unused=True)
def _allocate(beside: Array, types: Any, batch: int, split: Any) -> tuple[list[KeysAndValues], Array]:
    def allocate(x: jax.ShapeDtypeStruct) -> Array:
        if split is None:
            return jax.lax.empty(x.shape, x.dtype)
        return jax.lax.with_sharding_constraint(jnp.zeros(x.shape, x.dtype), split)

    return jax.tree.map(allocate, types), jnp.zeros(batch, jnp.int32)


def _keys_and_values(layers: list[KeysAndValues]) -> tuple[Any, Any]:
    keys, values = zip(*((*layer, None, None)[:2] for layer in layers), strict=True)
    return keys, values


def _types(model: GPT, batch: int, size: int) -> tuple[tuple[jax.ShapeDtypeStruct, ...], ...]:
    return cache_types(model, batch, size + -size % _SLOT_MULTIPLE)


def cache_types(model: GPT, *leading: int, dtype: Any = None) -> tuple[tuple[jax.ShapeDtypeStruct, ...], ...]:
    """Of each layer's arrays, by default in that layer's dtype."""
    return tuple(
        tuple(jax.ShapeDtypeStruct((*leading, *shape), dtype or x.dtype) for shape in x.cache_shapes)
        for x in (block.attention for block in model.blocks)
    )


def cache_sharding(model: GPT) -> jax.NamedSharding | None:
    return model.cache_sharding if isinstance(model, TensorParallelGPT) else None


def token_bytes(model: GPT, dtype: Any = None, *, windowed: bool = False) -> int:
    """On one device, in all layers or in those with a window."""
    types = cache_types(model, 1, 1, dtype=dtype)
    layers = [x for i, x in enumerate(types) if not windowed or model.config.window_of(i)]
    shape = tuple if (split := cache_sharding(model)) is None else split.shard_shape
    return sum(math.prod(shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(layers))


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def spare_bytes(weights: list[Array]) -> int:
    """What the weights leave of a device's memory. What is free now would vary, and each size compiles."""
    placed = [x for x in weights if isinstance(x, jax.Array)]
    device = next(iter(placed[0].sharding.addressable_devices if placed else jax.local_devices()))
    if not (limit := (device.memory_stats() or {}).get("bytes_limit")):
        return _ASSUMED_SPARE
    return max(limit - sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in placed), 0)


def default_size(model: GPT, batch: int, needed: int, spare: int) -> int:
    """A size that most requests share, since each new one compiles: a power of two, where there is room."""
    config = model.config
    a_slot = batch * token_bytes(model)
    usual = power_of_two(spare // 16 // a_slot + 1) // 2
    size = min(max(usual, power_of_two(needed)), config.context_length)
    return size if size * a_slot <= spare // 2 else needed


def checked_cache(model: GPT, cache: KVCache, batch: int) -> KVCache:
    """Refuse a cache that is not for this model and batch, or that an earlier call has used up.

    The result has its own copy of the lengths to donate, since a caller may keep them to go back later.
    """
    if not isinstance(cache, KVCache):
        raise InputError(f"cache is a {type(cache).__name__}; make one with KVCache.empty.")
    arrays = (*cache.keys, *cache.values)
    if any(not checks.is_traced(x) and isinstance(x, jax.Array) and x.is_deleted() for x in arrays):
        raise InputError(
            "This cache was given to an earlier call, which updated it in place. Use the one that the call "
            "returned, or keep a copy with jax.tree.map(jnp.copy, cache)."
        )
    lengths = cache.lengths if isinstance(cache.lengths, jax.Array) else np.asarray(cache.lengths)
    if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise InputError(
            f"There are tokens for {batch} rows, and the cache's lengths are {lengths.dtype}"
            f"{list(lengths.shape)}. Use a cache of batch {batch}, with a whole number for each row."
        )
    wanted = _keys_and_values(list(_types(model, batch, cache.size)))  # type: ignore[arg-type]
    found = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (cache.keys, cache.values))
    has_same_rope = (cache.is_long is None) == (model.config.rope_switch is None)
    if tuple(map(tuple, found)) != wanted or cache.size > model.config.context_length or not has_same_rope:
        raise InputError(
            "The cache was made for another model, dtype or batch. Make one with KVCache.empty(model, ...)."
        )
    if isinstance(lengths, np.ndarray):
        lengths = lengths.clip(-checks.INT32_MAX, checks.INT32_MAX)
    return dataclasses.replace(cache, lengths=jnp.array(lengths, jnp.int32, copy=True))


def changes_factors(switch: int | None, held: Any, is_long: Any, ends: Any) -> Any:
    """The rows whose `held` tokens have other LongRoPE factors than a sequence of length `ends` takes."""
    return (held > 0) & (ends > held) & (is_long != (ends > switch))


def lengthened(
    model: GPT, cache: KVCache, counts: Int[Array, "batch"], ends: Int[Array, "batch"] | None = None
) -> tuple[dict[str, Any], Bool[Array, "batch"]]:
    """The cache's fields after `counts` more tokens, and the rows that fit. A wrong length stays wrong.

    `ends` has the rows' lengths after their last chunks, if this may not be the last.
    """
    lengths, is_long = jnp.where(cache.lengths < 0, cache.lengths, cache.lengths + counts), cache.is_long
    if switch := model.config.rope_switch:
        ends = lengths if ends is None else ends
        is_stale = changes_factors(switch, cache.lengths, is_long, ends)
        lengths = jnp.where(is_stale, jnp.maximum(lengths, cache.size + 1), lengths)
        is_long = jnp.where(cache.lengths == 0, ends > switch, jnp.asarray(is_long))
    return {"lengths": lengths, "is_long": is_long}, (lengths >= 0) & (lengths <= cache.size)
