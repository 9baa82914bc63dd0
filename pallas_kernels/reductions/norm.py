"""Fused residual add and LayerNorm or RMSNorm. The backward also gives the weight's and biases' gradients.

A program holds a block of whole rows in registers, so each array is read once. In the backward a program
takes every n-th block and leaves one row of partial sums, which XLA adds up. Nothing is atomic.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.common.masking import Index, divide
from pallas_kernels.mosaic.refs import Ref
from pallas_kernels.reductions import NormSetting, NormVectors
from pallas_kernels.reductions.strips import Strips, launch

BLOCK = 4096  # elements, at most, unless a row has more
PROGRAMS_PER_MULTIPROCESSOR = 3


class Moments(NamedTuple):
    """Each is float32 [rows]. An RMSNorm has no mean."""

    mean: Any
    inverse_deviation: Any


def forward(
    stream: jax.Array, update: jax.Array | None, vectors: NormVectors, setting: NormSetting
) -> tuple[jax.Array, jax.Array, Moments]:
    """`stream + update + update_bias` in the stream's dtype, its norm, and what the backward needs."""
    strips = _strips(stream)
    starts = [strips.start(strip) for strip in range(strips.count)]

    def norm_forward(operands: tuple[Ref, Ref, NormVectors], outputs: tuple[Ref, Ref, Moments]) -> None:
        (stream, update, vectors), (total, normed, moments) = operands, outputs
        block = lax.axis_index("program")
        x = [strips.load(stream, block, at) for at in starts]
        if update is not None:
            x = [
                add_update(*place, block, update, vectors.update_bias)
                for place in zip(x, starts, strict=True)
            ]
            for strip, at in zip(x, starts, strict=True):
                strips.store(total, block, at, strip)
        x = [strip.astype(jnp.float32) for strip in x]
        if setting.centred:
            mean = strips.row_means(x)
            strips.store_for_rows(moments.mean, block, mean)
            x = [strip - strips.each_column(mean) for strip in x]
        factor = lax.rsqrt(strips.row_means([strip * strip for strip in x]) + setting.eps)
        results = [
            scale_and_shift(strip * strips.each_column(factor), at, vectors)
            for strip, at in zip(x, starts, strict=True)
        ]
        strips.store_for_rows(moments.inverse_deviation, block, factor)
        for strip, at in zip(results, starts, strict=True):
            strips.store(normed, block, at, strip)

    def add_update(strip: jax.Array, at: Index, block: Index, update: Ref, bias: Ref) -> jax.Array:
        addend = strips.load(update, block, at).astype(jnp.float32)
        if bias is not None:
            addend += strips.load_for_columns(bias, at)
        return (strip.astype(jnp.float32) + addend).astype(strip.dtype)

    def scale_and_shift(strip: jax.Array, at: Index, vectors: NormVectors) -> jax.Array:
        strip *= strips.load_for_columns(vectors.weight, at)
        return strip if vectors.bias is None else strip + strips.load_for_columns(vectors.bias, at)

    for_rows = jax.ShapeDtypeStruct(stream.shape[:1], jnp.float32)
    out_type = (
        None if update is None else jax.ShapeDtypeStruct(stream.shape, stream.dtype),
        jax.ShapeDtypeStruct(stream.shape, setting.dtype),
        Moments(for_rows if setting.centred else None, for_rows),
    )
    operands = stream, update, vectors
    total, normed, moments = launch(norm_forward, len(stream) // strips.rows, out_type, operands)
    return stream if update is None else total, normed, moments


def backward(
    total: jax.Array,
    moments: Moments,
    vectors: NormVectors,
    cotangents: tuple[jax.Array, jax.Array],
    setting: NormSetting,
) -> tuple[jax.Array, jax.Array | None, NormVectors]:
    """From the cotangents of the sum and of its norm: those of stream, update and vectors.

    The stream's has the dtype of the sum's.
    """
    strips = _strips(total)
    starts, blocks = [strips.start(strip) for strip in range(strips.count)], len(total) // strips.rows
    programs = min(blocks, setting.hardware.multiprocessors * PROGRAMS_PER_MULTIPROCESSOR)
    summed = [name for name, vector in vectors._asdict().items() if vector is not None]

    def norm_backward(
        operands: tuple[Ref, Moments, Ref, tuple[Ref, Ref]], outputs: tuple[list[Ref], Ref]
    ) -> None:
        (total, moments, weight, (d_total, d_normed)), (results, partial) = operands, outputs
        program = lax.axis_index("program")
        weights = [strips.load_for_columns(weight, at) for at in starts]

        def load(ref: Ref, block: Index) -> list[jax.Array]:
            return [strips.load(ref, block, at).astype(jnp.float32) for at in starts]

        def step(turn: Index, sums: dict[str, list[jax.Array]]) -> dict[str, list[jax.Array]]:
            block = program + turn * programs
            x, d_out, passing = load(total, block), load(d_normed, block), load(d_total, block)
            mean, factor = jax.tree.map(
                lambda ref: strips.each_column(strips.load_for_rows(ref, block)), moments
            )
            unit = [(strip if mean is None else strip - mean) * factor for strip in x]
            d_x = _through_norm(strips, unit, _times(d_out, weights), setting.centred)
            d_x = [strip * factor + other for strip, other in zip(d_x, passing, strict=True)]
            for result in results:
                for strip, at in zip(d_x, starts, strict=True):
                    strips.store(result, block, at, strip)
            terms = NormVectors(d_x, _times(d_out, unit), d_out)._asdict()
            return jax.tree.map(lambda old, new: old + new.sum(0), sums, {name: terms[name] for name in sums})

        zeros = {name: [strips.column_zeros() for _ in starts] for name in summed}
        sums = lax.fori_loop(np.int32(0), divide(blocks - 1 - program, programs) + 1, step, zeros)
        for index, name in enumerate(summed):
            for strip, at in zip(sums[name], starts, strict=True):
                strips.store_for_columns(partial.at[program, index], at, strip)

    dtypes = cotangents[0].dtype, setting.update_dtype  # if they are equal, one array serves both
    out_type = (
        [jax.ShapeDtypeStruct(total.shape, dtype) for dtype in dict.fromkeys(dtypes) if dtype is not None],
        jax.ShapeDtypeStruct((programs, len(summed), strips.width), jnp.float32),
    )
    results, partial = launch(norm_backward, programs, out_type, (total, moments, vectors.weight, cotangents))
    gradients = dict(zip(summed, partial.sum(0), strict=True))
    return (
        results[0],
        None if setting.update_dtype is None else results[-1],
        NormVectors(*map(gradients.get, NormVectors._fields)),
    )


def _through_norm(
    strips: Strips, unit: list[jax.Array], d_unit: list[jax.Array], centred: bool
) -> list[jax.Array]:
    """The norm's Jacobian: removes from `d_unit` its component along `unit` and, if `centred`, its mean."""
    along = strips.each_column(strips.row_means(_times(d_unit, unit)))
    if centred:
        mean = strips.each_column(strips.row_means(d_unit))
        d_unit = [strip - mean for strip in d_unit]
    return [strip - direction * along for strip, direction in zip(d_unit, unit, strict=True)]


def _times(left: list[jax.Array], right: list[jax.Array]) -> list[jax.Array]:
    return jax.tree.map(jnp.multiply, left, right)


def _strips(x: jax.Array) -> Strips:
    rows, width = x.shape
    most_rows = max(count for count in (1, 2, 4) if count == 1 or count * width <= BLOCK)
    return Strips(width, Strips.vector_for(width, most=4, overlap=0.15), math.gcd(rows, most_rows))
