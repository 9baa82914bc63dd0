"""The forward pass, as in FlashAttention-2: a program keeps a tile of queries, and streams K and V."""

import jax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.common.contract import Inputs, Masks, Options, Outputs
from pallas_kernels.common.varying import vary_like
from pallas_kernels.mosaic import operands
from pallas_kernels.mosaic.fragments import along_rows, zeros
from pallas_kernels.mosaic.online_softmax import OnlineSoftmax
from pallas_kernels.mosaic.operands import kv_head
from pallas_kernels.mosaic.refs import Ref, store_directly
from pallas_kernels.mosaic.scores import ScoreTile
from pallas_kernels.turing import products
from pallas_kernels.turing.mainloop import Mainloop, Program

type State = tuple[jax.Array, OnlineSoftmax]  # with the weighted values


def forward(
    inputs: Inputs, masks: Masks, options: Options, out_dtype: DTypeLike, with_remainder: bool
) -> Outputs:
    batch, queries, heads, _ = inputs.query.shape
    loop = Mainloop.of(inputs, masks, options, "forward")
    results = operands.output_types(inputs, options, loop.tiles.program_rows, out_dtype, with_remainder)
    outputs = loop.run(_attend, inputs[:3], results, (batch, heads))
    return vary_like(operands.cut_to(outputs, queries), (inputs, masks))


def _attend(program: Program, query: Ref, key: Ref, value: Ref, outputs: Outputs) -> None:
    batch, head, rows, log2_scale = (
        program.batch,
        program.head,
        program.tiles.rows,
        program.loop.mods.log2_scale,
    )
    [queries], dim = program.keep(batch, head, query), value.shape[3]

    def step(state: State, block: ScoreTile, keys: Ref, values: Ref) -> State:
        logits, _ = block.masked_logits(products.multiply(queries, keys, transposed=True))
        softmax, weights, rescale = state[1].update(logits, log2_scale, find_max=products.row_max)
        out = state[0] * along_rows(rescale, dim)
        return products.multiply(block.drop(weights)[0].astype(values.dtype), values, out), softmax

    streamed = [x.at[batch, :, kv_head(head, query, key)] for x in (key, value)]
    out, softmax = program.fold(batch, head, streamed, step, (zeros(rows, dim), OnlineSoftmax.empty(rows)))
    factor, lse = softmax.finish(log2_scale, program.options.dropout_rate)
    for tile, array in operands.out_tiles(outputs, out * along_rows(factor, dim)):
        program.store(array, tile)
    per_query: list[Ref] = [ref for ref in (outputs.lse, outputs.lse_remainder) if ref is not None]
    for ref, x in zip(per_query, lse, strict=False):
        store_directly(ref.at[batch, head, pl.ds(program.first_row, rows)], x)
