"""The VJP that the strategies share: it adds the sinks, rounds once, and names its residuals."""

import dataclasses
import functools
from typing import Protocol

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jaxattn.context_parallel.layouts import Shard
from jaxattn.context_parallel.partial_sums import Kernels, Result
from pallas_kernels import softmax
from pallas_kernels.contract import Inputs, Masks, Options
from pallas_kernels.varying import vary_like

# A remat policy that saves this name keeps out and lse, and so never runs the forward pass twice.
RESIDUAL_NAME = "attention"

type Saved = tuple[Inputs, jax.Array | None, Masks, Result]


class Strategy(Protocol):
    """One rank's two passes. It is hashable, and its results may still be in float32."""

    def queries(self, inputs: Inputs) -> Shard: ...

    def forward(self, inputs: Inputs, masks: Masks) -> Result: ...

    def backward(self, inputs: Inputs, masks: Masks, result: Result, cotangents: Result) -> Inputs: ...


@dataclasses.dataclass(frozen=True)
class Unsplit:
    """The whole sequence is here, so each pass is one kernel call."""

    kernels: Kernels
    options: Options
    out_dtype: DTypeLike

    def queries(self, inputs: Inputs) -> Shard:
        return Shard(inputs.query.shape[1])

    def forward(self, inputs: Inputs, masks: Masks) -> Result:
        return self.kernels.forward(inputs, masks, self.options, self.out_dtype)

    def backward(self, inputs: Inputs, masks: Masks, result: Result, cotangents: Result) -> Inputs:
        return self.kernels.backward(inputs, masks, self.options, result, cotangents, inputs.query.dtype)


# Both passes are jitted, so a model traces each once for all of its layers.
@functools.partial(jax.jit, static_argnums=0)
def _forward(strategy: Strategy, inputs: Inputs, sinks: jax.Array | None, masks: Masks) -> Result:
    out, lse = strategy.forward(inputs, vary_like(masks, inputs))
    if sinks is not None:
        local_lengths = jax.tree.map(strategy.queries(inputs).whole().count_below, masks.query_lengths)
        out, lse = softmax.add_sinks(out, lse, sinks, local_lengths)
    return out.astype(inputs.query.dtype), lse


def _forward_and_save(
    strategy: Strategy, inputs: Inputs, sinks: jax.Array | None, masks: Masks
) -> tuple[Result, Saved]:
    out, lse = (checkpoint_name(x, RESIDUAL_NAME) for x in _forward(strategy, inputs, sinks, masks))
    return (out, lse), (inputs, sinks, masks, (out, lse))


@functools.partial(jax.jit, static_argnums=0)
def _backward(strategy: Strategy, saved: Saved, cotangents: Result) -> tuple[Inputs, jax.Array | None, None]:
    inputs, sinks, masks, result = saved
    gradients = strategy.backward(inputs, vary_like(masks, inputs), result, cotangents)
    gradients = jax.tree.map(lambda x: x.astype(inputs.query.dtype), gradients)
    if sinks is None:
        return gradients, None, None
    d_sinks = softmax.sinks_gradient(sinks, *result, *cotangents)
    shared_over = jax.typeof(d_sinks).manual_axis_type.varying - jax.typeof(sinks).manual_axis_type.varying
    return gradients, jax.lax.psum(d_sinks, tuple(sorted(shared_over, key=str))), None


attend = jax.custom_vjp(_forward, nondiff_argnums=(0,))
attend.defvjp(_forward_and_save, _backward)
