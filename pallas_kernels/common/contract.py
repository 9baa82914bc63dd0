"""What every attention family takes and gives.

Query, key, value and out are [batch, length, heads, dim], where value and out may have a dim of their own;
lse is float32 [batch, heads, length] in natural log. Every traced operand leads with the batch axis, so a
call can be cut or joined along it.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.common.mods import Program

# From each compute capability up to the next. A device tells its own, but a planned card is not there to ask.
_SHARED_MEMORY_KIB = {(0, 0): 48, (7, 0): 64, (8, 0): 163, (8, 6): 99, (9, 0): 227, (11, 0): 99}

LEAST_PAGE = 16
FP8 = jnp.float8_e4m3fn  # of quantised weights, and of pages beside a query of any dtype


@dataclasses.dataclass(frozen=True)
class Hardware:
    """What a kernel may assume about its device."""

    platform: str
    name: str
    capability: tuple[int, int] | None = None  # None unless it is an NVIDIA GPU
    multiprocessors: int = 1

    @property
    def shared_memory(self) -> int:
        """The bytes that one program may have. A generation that we do not know gets the least since 8.0."""
        capability = self.capability or (0, 0)
        return 1024 * next(kib for since, kib in reversed(_SHARED_MEMORY_KIB.items()) if capability >= since)

    def __str__(self) -> str:
        if self.capability is None:
            return self.name
        return "{} (compute capability {}.{})".format(self.name, *self.capability)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The part of a call that is fixed while tracing."""

    hardware: Hardware
    scale: float
    # How far a query sees to either side of its own position; None is no limit. Causal is `right=0`.
    left: int | None = None
    right: int | None = None
    soft_cap: float | None = None
    mods: Program = Program()  # noqa: RUF009
    dropout_rate: float = 0.0
    backward: str = "atomic"  # the name of one of the family's `strategies`
    precision: str | None = None  # of float32 products; a backward is traced outside the caller's context

    @property
    def has_slope(self) -> bool:
        """Whether the logits' gradient differs from the scaled scores'."""
        return self.soft_cap is not None or self.mods.slope is not None


class Masks(NamedTuple):
    """The traced operands that decide which query-key pairs count. None means no restriction."""

    query_offset: jax.Array | None = None  # int32 [batch]: the first query's position among the keys
    query_lengths: jax.Array | None = None  # int32 [batch]
    key_lengths: jax.Array | None = None  # int32 [batch]
    query_segments: jax.Array | None = None  # int32 [batch, queries]
    key_segments: jax.Array | None = None  # int32 [batch, keys]
    dense: jax.Array | None = None  # bool, broadcastable to [batch, heads, queries, keys]
    dropout_seeds: jax.Array | None = None  # uint32 [batch, heads, 4], from `dropout.seeds`
    mods: dict[str, jax.Array] | None = None  # the operands of `Options.mods`
    mod_blocks: jax.Array | None = None  # from `block_map.of_mask_mod`; a kernel needs it with a mask_mod

    @property
    def is_irregular(self) -> bool:
        """Whether blocks can be hidden anywhere in the band."""
        return any(x is not None for x in (self.query_segments, self.dense, self.mod_blocks))


class Inputs(NamedTuple):
    """The differentiable operands, and likewise their gradients."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None = None  # broadcastable to [batch, heads, queries, keys]

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.query.shape[:-1], self.value.shape[-1]


class Outputs(NamedTuple):
    """Of a forward pass. A remainder is what an array lost to rounding."""

    out: jax.Array
    lse: jax.Array
    out_remainder: jax.Array | None = None  # on request, in out's dtype
    lse_remainder: jax.Array | None = None  # if `adds_to_logits`; see `softmax.lse_and_remainder`


class Upstream(NamedTuple):
    """What a backward pass takes of the whole softmax, which may cover more keys than the pass has."""

    lse: jax.Array
    d_out: jax.Array
    d_lse: jax.Array
    out: jax.Array | None = None  # None where `d_lse` already holds all of -delta
    out_remainder: jax.Array | None = None
    lse_remainder: jax.Array | None = None
    centre: Any = None  # of each query head's keys: [batch, heads, key dim], from `centring.with_centre`
    centre_slope: jax.Array | None = None  # `Options.has_slope`'s there: float32 [batch, heads, length]


class Strategy(NamedTuple):
    """A way to run the backward pass."""

    name: str
    deterministic: bool
    workspace_bytes: int = 0  # memory that grows with queries x keys


def adds_to_logits(inputs: Inputs, options: Options) -> bool:
    """Then they may be huge, as under a mask of -1e9."""
    return inputs.bias is not None or options.mods.score is not None


def workspace_shape(inputs: Inputs) -> tuple[int, int, int, int]:
    """[batch, heads, keys, queries] of a workspace that holds all of dS, in the inputs' dtype."""
    (batch, queries, heads, _), keys = inputs.query.shape, inputs.key.shape[1]
    return batch, heads, keys + -keys % 64, queries + -queries % 64


def workspace_strategy(inputs: Inputs) -> Strategy:
    size = math.prod(workspace_shape(inputs)) * inputs.query.dtype.itemsize
    return Strategy("workspace", deterministic=True, workspace_bytes=size)


class Family(Protocol):
    """A module that implements attention for some devices."""

    def refusal(self, inputs: Inputs, masks: Masks, options: Options) -> str | None:
        """Why it cannot take this call, or None. Reads only shapes and dtypes."""

    def decode_refusal(self, query: jax.Array, key_cache: jax.Array, options: Options) -> str | None:
        """The same for its `Decoder`."""

    def strategies(self, inputs: Inputs, masks: Masks, options: Options) -> Sequence[Strategy]:
        """Its ways to run this call's backward, fastest first. Reads only shapes and dtypes."""

    def forward(
        self, inputs: Inputs, masks: Masks, options: Options, out_dtype: DTypeLike, with_remainder: bool
    ) -> Outputs:
        """`out_dtype` is the query's or float32, so a caller that merges several results rounds once."""

    def backward(
        self, inputs: Inputs, masks: Masks, options: Options, upstream: Upstream, out_dtype: DTypeLike
    ) -> Inputs:
        """These keys' exact summand of the gradients, in `out_dtype`; the bias's has the bias's dtype.

        The query's is that of keys less `upstream.centre`; see `centring`.
        """


class Decoder(Protocol):
    """A family's `decode` module: a few queries a row against a cache, at a cost that follows `lengths`.

    It may also have a `prefill` for long chunks over pages of the query's dtype, as hopper's does.
    """

    def decode(
        self,
        query: jax.Array,
        key_cache: jax.Array,
        value_cache: jax.Array,
        lengths: jax.Array,
        options: Options,
        page_table: jax.Array | None = None,
        sinks: jax.Array | None = None,
        scales: jax.Array | None = None,
    ) -> jax.Array:
        """The queries are a row's last tokens, and int32 `lengths` [batch] counts them too.

        The caches are [pages, page_size, kv_heads, dim]. With an int32 `page_table` [batch, most pages],
        which may hold anything, the size is a multiple of `LEAST_PAGE`. Without, row i has page i alone.
        `options.soft_cap` applies, and so do float32 `sinks` [heads]. A query that sees no key gives 0.

        Pages in `FP8` come with a table, and with float32 `scales` [2, kv_heads] of the keys and the values.
        The codes are widened exactly to the query's dtype, and the scales multiply float32 sums.
        """


def cache_slots(key_cache: jax.Array, page_table: jax.Array | None) -> int:
    """The most tokens that a `Decoder`'s row can have."""
    return key_cache.shape[1] * (1 if page_table is None else page_table.shape[1])
