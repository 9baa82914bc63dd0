"""Rounds each row of x to e4m3 with a scale of its own, in one pass. A program holds a row in registers."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.activations import ACTIVATIONS
from pallas_kernels.common.contract import FP8
from pallas_kernels.mosaic.refs import Ref
from pallas_kernels.reductions.strips import Strips, launch

LARGEST, LEAST_SCALE = float(jnp.finfo(FP8).max), float(jnp.finfo(jnp.float32).tiny)


def round_rows(x: jax.Array, gate: str | None = None) -> tuple[jax.Array, jax.Array]:
    """The codes, and float32 [rows]. An infinity or a NaN stays in its row's scale.

    With a `gate`, they are of that activation of a row's first half, times its second half.
    """
    width = x.shape[1] // 2 if gate else x.shape[1]
    strips = Strips(width, Strips.vector_for(width, most=8, overlap=0.25), 1)
    starts = [strips.start(strip) for strip in range(strips.count)]

    def round_row(x: Ref, outputs: tuple[Ref, Ref]) -> None:
        (codes, scales), row = outputs, lax.axis_index("program")
        parts = [strips.load(x, row, at) for at in starts]
        if gate:
            values = [strips.load(x, row, width + at) for at in starts]
            parts = [
                (ACTIVATIONS[gate](a.astype(jnp.float32)).value * b.astype(jnp.float32)).astype(x.dtype)
                for a, b in zip(parts, values, strict=True)
            ]
        largest = functools.reduce(jnp.maximum, map(jnp.abs, parts)).astype(jnp.float32).max(1)
        scale = jnp.maximum(largest * (1 / LARGEST), LEAST_SCALE)
        scales[row] = scale.max()
        factor = strips.each_column(1 / scale)
        for part, at in zip(parts, starts, strict=True):
            strips.store(codes, row, at, part.astype(jnp.float32) * factor)

    out_type = jax.ShapeDtypeStruct((len(x), width), FP8), jax.ShapeDtypeStruct(x.shape[:1], jnp.float32)
    return launch(round_row, len(x), out_type, x, exact=gate == "tanh")
