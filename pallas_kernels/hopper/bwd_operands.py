"""A backward call's operands, in the form that all of its kernels read."""

from typing import Any, NamedTuple, Self

import jax
from jax import lax

from pallas_kernels.common import softmax
from pallas_kernels.common.contract import Inputs, Masks, Options, Upstream
from pallas_kernels.common.masking import Index
from pallas_kernels.hopper.memory import Matrices, Rows
from pallas_kernels.hopper.packing import Packing
from pallas_kernels.hopper.scores import StagedMods
from pallas_kernels.hopper.tile_scheduler import TileScheduler, plan
from pallas_kernels.hopper.tiles import Dims, has_room_for_delta
from pallas_kernels.mosaic import operands
from pallas_kernels.mosaic.fragments import LOG2E, ROWS
from pallas_kernels.mosaic.operands import PerPosition
from pallas_kernels.mosaic.refs import Ref
from pallas_kernels.mosaic.scores import forms_logits


class Arrays(NamedTuple):
    query: Ref
    key: Ref
    value: Ref
    d_out: Ref

    def of_queries(self, at: tuple[Index, Index, Index], count: int, length: Index) -> list[Rows]:
        return [Rows.of(x, at, count, length) for x in (self.query, self.d_out)]

    def of_keys(self, at: tuple[Index, Index, Index], count: int, length: Index) -> list[Rows]:
        """`at` names the query's head."""
        at = *at[:2], operands.kv_head(at[2], self.query, self.key)
        return [Rows.of(x, at, count, length) for x in (self.key, self.value)]


class BackwardCall(NamedTuple):
    inputs: Inputs
    masks: Masks
    options: Options
    arrays: Arrays
    lse: jax.Array  # as `ScoreTile.weights` wants it
    delta: jax.Array
    out: list[jax.Array]  # out's summands while `delta` lacks their sum with dO, which `bwd_dq` will add
    centre: jax.Array  # of the keys, padded to whole slabs
    centre_slope: PerPosition
    lse_remainder: PerPosition
    packing: Packing | None  # if the gradients share one array

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        masks: Masks,
        options: Options,
        upstream: Upstream,
        packing: Packing | None = None,
    ) -> Self:
        arrays = Arrays(inputs.query, inputs.key, inputs.value, upstream.d_out)
        out = []
        if options.backward == "recompute" and has_room_for_delta(inputs):
            out = [x for x in (upstream.out, upstream.out_remainder) if x is not None]
            lse, delta = softmax.backward_rows(upstream._replace(out=None))
        else:  # without the barrier XLA fuses delta into `Stacked.of`, at a fifth of the speed
            lse, delta = lax.optimization_barrier(softmax.backward_rows(upstream))
        if not forms_logits(options, inputs.bias):
            lse *= LOG2E
        centre = operands.pad(upstream.centre, 2, ROWS)
        per_query = operands.centre_slope(upstream), operands.lse_remainder(upstream)
        return cls(inputs, masks, options, arrays, lse, delta, out, centre, *per_query, packing)

    @property
    def dims(self) -> Dims:
        return Dims.of(self.inputs)

    def buffers(self, stages: int, rows: int) -> list[Matrices]:
        """The scratch types of K and V, or of Q and dO."""
        return [Matrices.of((stages, rows, dim), self.inputs.query.dtype) for dim in self.dims]

    @property
    def group(self) -> int:
        return self.inputs.query.shape[2] // self.inputs.key.shape[2]

    def scheduler(self, tile: tuple[int, int], together: int, **how: Any) -> TileScheduler:
        arrays = (self.delta, self.arrays.d_out) if self.out else self.delta
        return plan(self.inputs, self.masks, self.options, tile, together, operands=arrays, **how)

    def mods(
        self, tile: tuple[int, int], more: PerPosition | None = None, *, transposed: bool = False
    ) -> StagedMods:
        per_query = {"lse": self.lse, "delta": self.delta, **self.lse_remainder, **(more or {})}
        return StagedMods.of(self.inputs, self.masks, self.options, tile, per_query, transposed=transposed)
