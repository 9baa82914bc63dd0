"""The experts' product, and its input's gradient, in fp8. All experts of a layer share one scale.

The weights' gradient stays in bfloat16. It sums over a group's rows, and the tensor cores sum 8-bit operands
only along their contiguous axis, so both sides would have to be gathered, padded and transposed first.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxattn.ops.dispatch import as_rows, asks_for_xla
from jaxattn.ops.fp8 import cast
from jaxattn.ops.grouped import MIRRORED, Groups, Tokens, grouped_product
from pallas_kernels.common.varying import vary_together
from pallas_kernels.reductions.fp8 import E4M3, E5M2, Cast, Scaled, Source


def fp8_grouped_product(
    x: Float[Array, "rows inputs"],
    weights: Float[Array, "groups outputs inputs"],
    groups: Groups,
    tokens: Tokens,
    implementation: str | None = None,
) -> Array:
    """`grouped_product` of bfloat16 arrays. `implementation` is the model's."""
    return _grouped(tokens, implementation, *vary_together((x, weights, groups)))


def _product(tokens: Tokens, implementation: str | None, x: Array, weights: Array, groups: Groups) -> Array:
    family = "xla" if asks_for_xla(implementation) else "auto"
    return grouped_product(x, weights, groups, transposed=True, tokens=tokens, implementation=family)


def _cast(x: Array, dtype: jnp.dtype, implementation: str | None) -> Scaled:
    matrix, _ = cast(Source(as_rows(x)), Cast(dtype, transposes=False), implementation)
    return matrix._replace(codes=matrix.codes.reshape(x.shape))


def _scaled_product(
    tokens: Tokens, implementation: str | None, x: Scaled, y: Scaled, groups: Groups
) -> Array:
    return _product(
        tokens, implementation, x.codes, y.codes, groups._replace(scale=(x.scale * y.scale)[None])
    )


def _forward(tokens: Tokens, implementation: str | None, x: Array, weights: Array, groups: Groups) -> Any:
    rows, matrices = (_cast(y, E4M3, implementation) for y in (x, weights))
    return _scaled_product(tokens, implementation, rows, matrices, groups), (x, matrices, groups)


def _backward(tokens: Tokens, implementation: str | None, saved: Any, d_out: Array) -> Any:
    x, matrices, groups = saved
    operands = _cast(d_out, E5M2, implementation), matrices._replace(codes=matrices.codes.mT), groups
    any_weights = matrices.codes.astype(x.dtype)  # their gradient does not depend on them
    _, pull = jax.vjp(lambda weights: _product(tokens, implementation, x, weights, groups), any_weights)
    return _scaled_product(MIRRORED[tokens], implementation, *operands), *pull(d_out), None


_grouped = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0, 1))
_grouped.defvjp(_forward, _backward)
