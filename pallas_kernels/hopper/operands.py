"""Brings a call's operands into the form that the kernels read."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import dropout, masking
from pallas_kernels.contract import Masks
from pallas_kernels.hopper.fragments import ROWS, load_per_row
from pallas_kernels.masking import Index
from pallas_kernels.mosaic import Ref

TMA_ROWS = 8  # TMA reads zeros past an array's end and drops writes there, but moves 8 rows at a time

type PerPosition = dict[str, jax.Array]  # 32-bit [batch, heads or 1, length]


def pad(x: jax.Array, axis: int, multiple: int, fill: float = 0) -> jax.Array:
    widths = [(0, -size % multiple if i == axis else 0) for i, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=fill) if x.shape[axis] % multiple else x


def for_tma(x: jax.Array, lengths: jax.Array | None) -> jax.Array:
    return pad(masking.zero_past(x, lengths), 1, TMA_ROWS)


def labels(masks: Masks, queries: int, keys: int) -> tuple[PerPosition, PerPosition]:
    """The segment id and the dropout word of each query and each key, where the call has them."""
    of_queries, of_keys = {}, {}
    if masks.query_segments is not None and masks.key_segments is not None:
        of_queries["segment"], of_keys["segment"] = masks.query_segments[:, None], masks.key_segments[:, None]
    if masks.dropout_seeds is not None:
        of_queries["dropout"], of_keys["dropout"] = dropout.words(masks.dropout_seeds, queries, keys)
    return of_queries, of_keys


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A few numbers for each position in one array, so that one copy brings them all."""

    bits: Any  # uint32 [batch, heads or 1, names, length], an array or a ref; None if there are no names
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, numbers: PerPosition, block: int) -> "Packed":
        rows = [pad(lax.bitcast_convert_type(x, jnp.uint32), 2, block) for x in numbers.values()]
        return cls(jnp.stack(jnp.broadcast_arrays(*rows), axis=2) if rows else None, tuple(numbers))

    def block(self, batch: Index, head: Index, positions: Index) -> Ref:
        return self.bits.at[batch, head if self.bits.shape[1] > 1 else 0, :, positions]

    def named(self, block: Ref) -> dict[str, Ref]:
        return {name: block.at[row] for row, name in enumerate(self.names)}

    def load_rows(self, batch: Index, head: Index, first: Index) -> dict[str, jax.Array]:
        """A warpgroup's 64 positions, straight from global memory."""
        refs = self.named(self.block(batch, head, pl.ds(first, ROWS))) if self.names else {}
        return {name: load_per_row(ref) for name, ref in refs.items()}
