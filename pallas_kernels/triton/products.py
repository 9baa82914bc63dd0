"""Inside a kernel: products, and the arithmetic of rows that are a head wide.

A tile's sides are powers of two, so such rows are `Parts`: tiles side by side, as `tiles.widths` says.
"""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language import constexpr, tensor

Parts: TypeAlias = tl.tuple  # noqa: UP040  # Triton cannot read a `type` statement's alias


@triton.jit
def zeros(rows: constexpr, layout: constexpr) -> Parts:
    parts: Parts = ()
    for part in tl.static_range(layout.parts):
        parts += (tl.full((rows, layout.width(part)), 0, tl.float32),)
    return parts


@triton.jit
def scaled(x: Parts, factor: tensor) -> Parts:
    parts: Parts = ()
    for part in tl.static_range(len(x)):
        parts += (x[part] * factor,)
    return parts


@triton.jit
def row_products(a: Parts, b: Parts, total: tensor, call: constexpr) -> tensor:
    """`total + a @ b.T`. `total` may be None."""
    for part in tl.static_range(len(a)):
        total = product(a[part], tl.trans(b[part]), total, call)
    return total


@triton.jit
def weighted_rows(weights: tensor, b: Parts, total: Parts, call: constexpr) -> Parts:
    """`total + weights @ b`. `total` may be None."""
    parts: Parts = ()
    for part in tl.static_range(len(b)):
        parts += (product(weights, b[part], None if total is None else total[part], call),)
    return parts


@triton.jit
def product(a: tensor, b: tensor, total: tensor, call: constexpr) -> tensor:
    """`total + a @ b` in float32, with `a` rounded to the dtype of `b`. `total` may be None."""
    if call.precision == "tf32":
        a, b = to_tf32(a), to_tf32(b)
    return tl.dot(a.to(b.dtype), b, total, input_precision=call.precision)


@triton.jit
def to_tf32(x: tensor) -> tensor:
    """The tensor cores would cut the low bits off, which shrinks every product a little."""
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
