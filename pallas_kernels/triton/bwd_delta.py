"""A float32 call's delta = rowsum(dO out), as the diagonal of a product.

dP - delta cancels in a row with one large weight, so both must round dO alike. The tensor cores do not round
as XLA's sum does, neither in TF32 nor in six bfloat16 products.
"""

import dataclasses

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pallas_kernels.common.contract import Inputs, Masks, Options, Upstream
from pallas_kernels.triton.launch import Launch
from pallas_kernels.triton.memory import at_head, load_rows
from pallas_kernels.triton.params import Params
from pallas_kernels.triton.products import product, row_products, to_tf32
from pallas_kernels.triton.tile_scheduler import own_tile
from pallas_kernels.triton.tiles import Tiles

ROWS = constexpr(16)  # the least that a product takes: all but its diagonal is wasted


def with_delta(upstream: Upstream, inputs: Inputs, masks: Masks, options: Options) -> Upstream:
    """Folds it into `d_lse`."""
    call = Params.of("bwd_dq", inputs, masks, options)
    call = dataclasses.replace(
        call, tiles=Tiles(ROWS.value, ROWS.value, warps=4, stages=1), ragged_queries=True
    )
    shapes = {"delta": jax.ShapeDtypeStruct(upstream.lse.shape, jnp.float32)}
    launch = Launch(
        attention_delta, call, options.hardware, call.batch * call.heads * call.query_tiles, shapes
    )
    delta = launch({"out": upstream.out, "d_out": upstream.d_out})["delta"]
    return upstream._replace(out=None, d_lse=upstream.d_lse - delta)


@triton.jit
def attention_delta(out: tensor, d_out: tensor, delta: tensor, call: constexpr) -> None:
    batch, head, tile = own_tile(call.heads, call)
    layout: constexpr = call.layouts.out
    first, rows = tile * ROWS, tl.arange(0, ROWS)
    o = load_rows(at_head(out, layout, batch, head), layout, first, call.queries, call, of_keys=False)
    do = load_rows(
        at_head(d_out, call.layouts.d_out, batch, head), layout, first, call.queries, call, of_keys=False
    )
    square = row_products(do, o, None, call)
    if call.precision == "tf32":  # out itself must stay unrounded
        for part in tl.static_range(layout.parts):
            square = product(do[part], tl.trans(o[part] - to_tf32(o[part])), square, call)
    sums = tl.sum(tl.where(rows[:, None] == rows[None, :], square, 0.0), 1)
    tl.store(
        at_head(delta, call.layouts.delta, batch, head) + first + rows, sums, first + rows < call.queries
    )
