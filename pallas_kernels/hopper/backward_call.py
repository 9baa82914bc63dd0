"""A backward call's operands, in the form that all of its kernels read."""

from typing import Any, NamedTuple, Self

import jax
from jax import lax

from pallas_kernels import softmax
from pallas_kernels.contract import Inputs, Masks, Options
from pallas_kernels.fragments import LOG2E
from pallas_kernels.hopper import memory
from pallas_kernels.hopper.packing import Packing
from pallas_kernels.hopper.pairs import Pairs
from pallas_kernels.hopper.schedule import Schedule, plan
from pallas_kernels.hopper.tiles import has_room_for_delta, padded_dim
from pallas_kernels.mosaic import Ref
from pallas_kernels.operands import forms_logits


class Arrays(NamedTuple):
    """Ready for TMA."""

    query: Ref
    key: Ref
    value: Ref
    d_out: Ref


class Call(NamedTuple):
    inputs: Inputs
    masks: Masks
    options: Options
    arrays: Arrays
    lse: jax.Array  # as `Block.weights` wants it
    delta: jax.Array
    out: jax.Array | None  # while `delta` lacks the sum of out x dO, which `query_sweep` will add
    packing: Packing | None  # if the gradients share one array

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        masks: Masks,
        options: Options,
        out: jax.Array,
        lse: jax.Array,
        d_out: jax.Array,
        d_lse: jax.Array,
        packing: Packing | None = None,
    ) -> Self:
        arrays = Arrays(
            memory.for_tma(inputs.query, masks.query_lengths),
            memory.for_tma(inputs.key, masks.key_lengths),
            memory.for_tma(inputs.value, masks.key_lengths),
            memory.for_tma(d_out, masks.query_lengths),
        )
        has_room = has_room_for_delta(inputs) and out.dtype == inputs.query.dtype
        if is_deferred := options.backward == "recompute" and has_room:  # so sum over no columns here
            lse, delta = softmax.backward_rows(out[..., :0], lse, d_out[..., :0], d_lse)
        else:  # without the barrier XLA fuses delta into `Stacked.of`, at a fifth of the speed
            lse, delta = lax.optimization_barrier(softmax.backward_rows(out, lse, d_out, d_lse))
        if not forms_logits(options, inputs.bias):
            lse *= LOG2E
        return cls(inputs, masks, options, arrays, lse, delta, out if is_deferred else None, packing)

    @property
    def dim(self) -> int:
        return padded_dim(self.inputs.query.shape[3])

    @property
    def group(self) -> int:
        return self.inputs.query.shape[2] // self.inputs.key.shape[2]

    def schedule(self, tile: tuple[int, int], together: int, **how: Any) -> Schedule:
        operands = self.delta if self.out is None else (self.delta, self.arrays.d_out)
        return plan(self.inputs, self.masks, self.options, tile, together, operands=operands, **how)

    def pairs(self, tile: tuple[int, int], *, transposed: bool = False) -> Pairs:
        per_query = {"lse": self.lse, "delta": self.delta}
        return Pairs.of(self.inputs, self.masks, self.options, tile, per_query, transposed=transposed)
