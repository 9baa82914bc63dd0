"""From gradients to new weights in two passes over the parameters, which XLA fuses.

    the norm     reads each gradient; it serves clipping, the metrics and the decision to skip a step
    the update   reads gradient, weight and moments, and writes weight, moments and the 16-bit copy

A matrix's gradient stays in the 16 bits in which its product left it; both passes widen it in registers.
"""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxattn.model import GPT
from jaxattn.model.experts import ExpertLinear
from jaxattn.model.layers import Linear
from jaxattn.model.weights import stored_dtype

Weights = dict[str, jax.Array]


def copy_dtypes(model: GPT) -> dict[str, jnp.dtype]:
    """The weights that the model reads only after rounding: the matrices of its blocks' plain layers."""
    names = [
        ".".join(map(str, ("blocks", *path, "weight")))
        for path, layer in nnx.iter_modules(model.blocks)
        if (isinstance(layer, Linear) and layer.is_plain) or type(layer) is ExpertLinear
    ]
    dtypes = {name: stored_dtype(name, model.dtype, model.float32_parts) for name in names}
    return {name: dtype for name, dtype in dtypes.items() if dtype != jnp.float32}


def widened(grads: Weights) -> Weights:
    """The barrier keeps XLA from having a product write its gradient in float32."""
    return {
        name: grad if grad.dtype == jnp.float32 else jax.lax.optimization_barrier(grad).astype(jnp.float32)
        for name, grad in grads.items()
    }


def global_norm(grads: Weights) -> jax.Array:
    """Gradients of one shape are added up first, so that one kernel reads them all."""
    squares = collections.defaultdict(list)
    for grad in grads.values():
        squares[grad.shape].append(jnp.square(grad))
    return jnp.sqrt(sum(sum(group[1:], group[0]).sum() for group in squares.values()))


def clip_to_norm(limit: float) -> optax.GradientTransformationExtraArgs:
    """`optax.clip_by_global_norm`, which takes the norm as `norm=` where it is known. 0 clips nothing."""

    def update(grads: Any, state: Any, params: Any = None, *, norm: Any = None, **_: Any) -> tuple[Any, Any]:
        norm = global_norm(grads) if norm is None else norm
        # XLA joins kernels that read the same array, so a model's many vectors take a few launches.
        shapes = sorted({grad.shape for grad in grads.values() if grad.ndim == 1})
        shared = {shape: jax.lax.optimization_barrier(jnp.full(shape, norm)) for shape in shapes}

        def clip(grad: jax.Array) -> jax.Array:
            its_norm = shared.get(grad.shape, norm)
            return jnp.where(its_norm < limit, grad, grad / its_norm * limit)

        return jax.tree.map(clip, grads) if limit else grads, state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
