"""`--quantize`: a source whose matrices are rounded as they are read, a strip of rows at a time."""

import dataclasses
import functools
import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.checkpoints.quantized.packed import BITS, Form, Packed, Rows, concatenated, strips
from jaxattn.checkpoints.source import Source, Weight
from jaxattn.errors import CheckpointError
from jaxattn.model.quantized import Coded, scheme_of
from jaxattn.model.rounding import Scheme, group_of, quantize
from jaxattn.utils.terminal import listed, quoted
from pallas_kernels.matmul.quantized import Quantized, pack

_RANGES = {"int4": (0, 15), "int8": (-128, 127), "fp8": (-448, 448)}


def rounded(source: Source, scheme: Scheme | None, errors: dict[str, float] | None = None) -> Source:
    """As each weight is read, `errors` gains the norm of its change over its own."""
    if scheme is None:
        return source
    errors = {} if errors is None else errors
    weights, misfits, again, others = dict(source.weights), [], [], []
    for name, weight in source.weights.items():
        if (own := scheme_of(name, weight.shape, scheme)) is None:
            continue
        base = weight.joined_pieces() if weight.updates else None
        if base and base.form.kind == base.scheme == own:
            read = functools.partial(_merge, name, weight, base, errors)
            weights[name] = Weight.of_packed(name, dataclasses.replace(base, read=read))
            again.append(name)
        elif weight.packed and BITS[weight.packed.scheme] <= BITS[own]:
            others += [] if weight.packed.scheme == own else [name]
        elif (group := group_of(weight.shape[-1], own)) is None:
            misfits.append(name)
        else:
            form = Form(own, group, "bfloat16", True) if own == "int4" else Form(own, group, "float32")
            read = functools.partial(_round, name, weight, own, errors)
            weights[name] = Weight.of_packed(name, Packed(form, weight.shape, read))
            again += [name] if weight.was_quantised else []
    warnings = source.warnings
    if misfits:
        warnings += (f"These stay as they are, since int4 takes a multiple of 64 inputs: {listed(misfits)}.",)
    if others:
        warnings += (f"These keep their own scheme, since {scheme} has no fewer bits: {listed(others)}.",)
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


def _merge(name: str, weight: Weight, base: Packed, errors: dict[str, float]) -> Rows:
    """The base's scales, with codes of the sum. Those are rounded stochastically, with a fixed seed.

    The base lies exactly on this grid, and an update is mostly far below a step: to nearest, none would stay.
    """
    rows, matrix, (kind, group, *_) = base.read(), weight.read(np.float32), base.form
    noise, codes, sums = np.random.default_rng(zlib.crc32(name.encode())), [], np.zeros(2)
    for strip in strips(range(len(matrix)), inputs := matrix.shape[1]):
        exact = matrix[strip] if rows.columns is None else matrix[strip][:, rows.columns[0]]
        scales = rows.scales[strip].astype(np.float32).repeat(group, 1)[:, :inputs]
        zeros = 8 * (kind == "int4") if rows.zeros is None else rows.zeros[strip].repeat(group, 1)[:, :inputs]
        with np.errstate(over="ignore"):
            wanted = np.clip(exact / np.where(scales, scales, np.inf) + zeros, *_RANGES[kind])
        # e4m3 has 3 bits of fraction, and is subnormal below 2**-6.
        step = np.ldexp(np.float32(1), np.frexp(np.abs(wanted).clip(2**-6))[1] - 4) if kind == "fp8" else 1
        fraction, below = (wanted / step) % 1, np.floor(wanted / step)
        own = (below + (noise.random(exact.shape, np.float32) < fraction)) * step
        codes.append(pack(own) if kind == "int4" else own.astype(rows.codes.dtype))
        sums += [np.square(x).sum() for x in ((own - zeros) * scales - exact, exact)]
    errors[name] = math.sqrt(sums[0] / sums[1]) if sums[1] else 0.0
    return rows._replace(codes=np.concatenate(codes))


@functools.partial(jax.jit, static_argnums=1)
def _round_strip(matrix: jax.Array, scheme: Scheme) -> tuple[Quantized, jax.Array]:
    codes, exact = quantize(matrix, scheme), matrix.astype(jnp.float32)
    return codes, jnp.stack([jnp.square(x).sum() for x in (codes.dequantize(jnp.float32) - exact, exact)])
