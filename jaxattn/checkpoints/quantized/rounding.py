"""`--quantize`: a source whose matrices are rounded as they are read, a strip of rows at a time."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.checkpoints.quantized.packed import Form, Packed, Rows, concatenated, strips
from jaxattn.checkpoints.source import Source, Weight
from jaxattn.errors import CheckpointError
from jaxattn.model.quantized import Coded, scheme_of
from jaxattn.model.rounding import Scheme, group_of, quantize
from jaxattn.utils.terminal import listed, quoted
from pallas_kernels.matmul.quantized import Quantized


def rounded(source: Source, scheme: Scheme | None, errors: dict[str, float] | None = None) -> Source:
    """As each weight is read, `errors` gains the norm of its change over its own."""
    if scheme is None:
        return source
    weights, misfits, again = dict(source.weights), [], []
    for name, weight in source.weights.items():
        if (own := scheme_of(name, weight.shape, scheme)) is None:
            continue
        if (group := group_of(weight.shape[-1], own)) is None:
            misfits += [] if weight.packed else [name]
            continue
        form = Form(own, group, "bfloat16", True) if own == "int4" else Form(own, group, "float32")
        if weight.packed is None or weight.packed.form.bits > form.bits:
            read = functools.partial(_round, name, weight, own, {} if errors is None else errors)
            weights[name] = Weight.of_packed(name, Packed(form, weight.shape, read))
            again += [name] if weight.was_quantised else []
    warnings = source.warnings
    if misfits:
        warnings += (f"These stay as they are, since int4 takes a multiple of 64 inputs: {listed(misfits)}.",)
    if again:
        warnings += (
            f"These were quantised before, and rounding again adds to their error: {listed(again)}.",
        )
    return dataclasses.replace(source, weights=weights, warnings=warnings)


def _round(name: str, weight: Weight, scheme: Scheme, errors: dict[str, float]) -> Rows:
    stored = {piece.stored.dtype for piece in weight.pieces} - {"float64"}
    matrix = weight.read(stored.pop() if len(stored) == 1 and not weight.updates else np.float32)
    matrix, pieces, sums = matrix.reshape(-1, matrix.shape[-1]), [], np.zeros(2)
    for strip in strips(range(len(matrix)), matrix.shape[1]):
        codes, squares = jax.device_get(_round_strip(matrix[strip], scheme))
        if not np.isfinite(codes.scales).all():
            raise CheckpointError(
                f"The weight {quoted(name)}, from {listed([x.name for x in weight.pieces])}, holds NaN or "
                "infinity, so it cannot be quantised. Use an earlier checkpoint of the run."
            )
        pieces.append(Rows.of(Coded(codes)))
        sums += squares
    errors[name] = math.sqrt(sums[0] / sums[1]) if sums[1] else 0.0
    return concatenated(pieces)


@functools.partial(jax.jit, static_argnums=1)
def _round_strip(matrix: jax.Array, scheme: Scheme) -> tuple[Quantized, jax.Array]:
    codes, exact = quantize(matrix, scheme), matrix.astype(jnp.float32)
    return codes, jnp.stack([jnp.square(x).sum() for x in (codes.dequantize(jnp.float32) - exact, exact)])
