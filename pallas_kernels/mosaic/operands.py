"""Brings a call's operands into the form that the Mosaic kernels read."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.common import masking
from pallas_kernels.common.contract import Inputs, Options, Outputs, Upstream, adds_to_logits
from pallas_kernels.common.masking import Band, Index
from pallas_kernels.mosaic.fragments import LOG2E, ROWS, load_per_row
from pallas_kernels.mosaic.refs import Ref

type PerPosition = dict[str, jax.Array]  # 32-bit [batch, heads or 1, length]


def static() -> Any:
    """A field of a kernel operand that stays a Python value inside the kernel."""
    return dataclasses.field(metadata={"static": True})


def at_head(ref: Ref, batch: Index, head: Index, *rest: Index) -> Ref:
    """Indexes an array whose batch and head axes may be broadcast."""
    return ref.at[batch if ref.shape[0] > 1 else 0, head if ref.shape[1] > 1 else 0, *rest]


def kv_head(head: Index, query: Ref, key: Ref) -> Index:
    return masking.divide(head, query.shape[2] // key.shape[2])


def pad(x: jax.Array, axis: int, multiple: int, fill: float = 0) -> jax.Array:
    widths = [(0, -size % multiple if i == axis else 0) for i, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=fill) if x.shape[axis] % multiple else x


def output_types(
    inputs: Inputs, options: Options, tile_rows: int, out_dtype: DTypeLike, with_remainder: bool
) -> Outputs:
    """Of a forward kernel, which writes lse in whole tiles."""
    batch, queries, heads, _ = inputs.query.shape
    out: Any = jax.ShapeDtypeStruct(inputs.out_shape, out_dtype)
    lse: Any = jax.ShapeDtypeStruct((batch, heads, queries + -queries % tile_rows), jnp.float32)
    return Outputs(
        out, lse, out if with_remainder else None, lse if adds_to_logits(inputs, options) else None
    )


def out_tiles(outputs: Outputs, out: jax.Array) -> list[tuple[jax.Array, Ref]]:
    """In a forward kernel: a float32 tile of out, and perhaps what it loses to rounding, with their refs."""
    if outputs.out_remainder is None:
        return [(out, outputs.out)]
    # Without the barrier, LLVM rounds each element a second time, and singly.
    rounded = lax.optimization_barrier(out.astype(outputs.out.dtype))
    return [(rounded, outputs.out), (out - rounded.astype(out.dtype), outputs.out_remainder)]


def cut_to(outputs: Outputs, queries: int) -> Outputs:
    """Drops the padding of lse and its remainder."""
    return jax.tree.map(lambda x: x[:, :, :queries] if x.ndim == 3 else x, outputs)


def lse_remainder(upstream: Upstream) -> PerPosition:
    """In log2 units."""
    return {} if upstream.lse_remainder is None else {"lse_remainder": upstream.lse_remainder * LOG2E}


def centre_slope(upstream: Upstream) -> PerPosition:
    return {} if upstream.centre_slope is None else {"centre_slope": upstream.centre_slope}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bands:
    """Each batch row's band, as a kernel operand."""

    traced: dict[str, Any]  # int32 [batch]
    fixed: tuple[tuple[str, int], ...] = static()

    @classmethod
    def of(cls, band: Band) -> Self:
        traced = {name: field for name, field in band._asdict().items() if not isinstance(field, int)}
        return cls(traced, tuple(item for item in band._asdict().items() if item[0] not in traced))

    def at(self, batch: Index) -> Band:
        return Band(**dict(self.fixed), **{name: ref[batch] for name, ref in self.traced.items()})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stacked:
    """A few numbers for each position in one array, so that one copy brings them all."""

    bits: Any  # uint32 [batch, heads or 1, names, length], an array or a ref; None if there are no names
    names: tuple[str, ...] = static()

    @classmethod
    def of(cls, numbers: PerPosition, block: int) -> "Stacked":
        # An lse of +inf gives the queries past the end a weight of 0 without a mask.
        padded = [pad(x, 2, block, jnp.inf if name == "lse" else 0) for name, x in numbers.items()]
        rows = [lax.bitcast_convert_type(x, jnp.uint32) for x in padded]
        return cls(jnp.stack(jnp.broadcast_arrays(*rows), axis=2) if rows else None, tuple(numbers))

    def block(self, batch: Index, head: Index, positions: Index) -> Ref:
        return at_head(self.bits, batch, head, slice(None), positions)

    def named(self, block: Ref) -> dict[str, Ref]:
        return {name: block.at[row] for row, name in enumerate(self.names)}

    def load_rows(self, batch: Index, head: Index, first: Index, count: int = ROWS) -> dict[str, jax.Array]:
        """A warpgroup's positions, straight from global memory."""
        refs = self.named(self.block(batch, head, pl.ds(first, count))) if self.names else {}
        return {name: load_per_row(ref) for name, ref in refs.items()}
