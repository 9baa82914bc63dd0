"""What all Mosaic GPU kernels share."""

from typing import Any

import jax
from jax.typing import DTypeLike

type Ref = Any  # memory or a barrier, inside a kernel


def output(shape: tuple[int, ...], dtype: DTypeLike, like: jax.Array) -> jax.ShapeDtypeStruct:
    """The type of a kernel's output that varies over the same mesh axes as `like`."""
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=jax.typeof(like).manual_axis_type)
