"""Copies of many small pieces. Pallas's own has every thread arrive at the barrier for each, which is slow.

Here each warp starts its own pieces, and the warpgroup arrives once for all. The interpreter runs none of
this; tests/kernels/copy_twins.py has the plain forms.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector

from pallas_kernels.common import jax_internals
from pallas_kernels.common.jax_internals import inline_ptx, memref_ptr
from pallas_kernels.common.masking import Index
from pallas_kernels.hopper.wgmma import SLAB, SLAB_BYTES, Matrix
from pallas_kernels.mosaic.fragments import TILE
from pallas_kernels.mosaic.refs import READ_ONLY, Ref

WARPS = 4
_SCALAR = plgpu.Layout.WG_SPLAT(())
_PLAIN = plgpu.RefType((plgpu.SwizzleTransform(SLAB_BYTES),))  # type: ignore[abstract]
_THREAD = "mov.u32 $0, %tid.x; and.b32 $0, $0, 127;"
_GATHERED = 16  # rows at a time: 8 threads take 16 bytes each of one


def _scalar(code: str) -> jax.Array:
    """One that differs between threads, which Pallas does not know. No branch may depend on it."""

    def emit(_: Any) -> Any:
        value = inline_ptx(code, result_types=ir.IntegerType.get_signless(32))
        return mgpu.FragmentedArray.splat(value, (), is_signed=True)

    return plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct((), jnp.int32, layout=_SCALAR))(emit)()


def _run(code: str, *scalars: Index) -> None:
    def emit(_: Any, *values: Any) -> None:
        inline_ptx(f"{{ {code} }}", *(x.registers.item() for x in values), has_side_effects=True)

    plgpu.inline_mgpu(arg_types=(_SCALAR,) * len(scalars))(emit)(*map(jnp.int32, scalars))


def own_pieces(count: int) -> list[Index]:
    """This warp's share of so many. The last may be past them."""
    warp = _scalar(f"{_THREAD} shr.u32 $0, $0, 5; shfl.sync.idx.b32 $0, $0, 0, 31, -1;")
    return [first + warp for first in range(0, count, WARPS)]


def copy(
    array: Ref,
    corner: Sequence[Index],
    target: Ref,
    barrier: Ref,
    wanted: Index,
    shared: bool = False,
    *,
    swizzled: bool = True,
) -> None:
    """This warp's TMA copy into `target`, a plain view. Its rows are axis 1 of `array`, or 0 of a matrix.

    Outside `array` it reads 0. If `shared`, each program of the cluster reads a part, and all get all.
    """

    def emit(context: Any, source: Any, into: Any, *scalars: Any) -> None:
        address, is_wanted, *starts = (x.registers.item() for x in scalars)
        box: list[Any] = [arith.index_cast(ir.IndexType.get(), x) for x in starts]
        for axis, size in zip((int(len(box) > 2), -1), target.shape, strict=True):
            box[axis] = mgpu.ds(box[axis], size)
        context.async_copy(
            src_ref=source,
            dst_ref=into,
            gmem_slice=tuple(box),
            barrier=jax_internals.barrier_at(address),
            swizzle=SLAB_BYTES if swizzled else None,
            arrive=False,
            collective=jax_internals.cluster_axis() if shared else None,
            predicate=arith.andi(is_wanted, mgpu.single_thread_predicate(mgpu.ThreadSubset.WARP)),
        )

    scalars = jax_internals.barrier_address(barrier), jnp.bool(wanted), *map(jnp.int32, corner)
    types = READ_ONLY, _PLAIN if swizzled else plgpu.RefType(), *[_SCALAR] * len(scalars)
    plgpu.inline_mgpu(arg_types=types)(emit)(array, target, *scalars)


def arrive(barrier: Ref, copied_bytes: Index, *, gathered: bool = False) -> None:
    """The warpgroup's one arrival. It counts once the bytes of `copy`, and all of `gather`, have landed."""
    code = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
    if gathered:
        code = "mbarrier.expect_tx.shared::cta.b64 [$0], $1;"
        code += "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];"
    _run(code, jax_internals.barrier_address(barrier), copied_bytes >> 7)


def look_up(sources: Ref | None, first: Index, present: Index, count: int) -> Any:
    """For `gather`: `count` entries of `sources` from `first`, or those rows themselves. Some are absent."""
    own = _scalar(_THREAD) >> 3

    def source(row: Index) -> Index:
        if sources is None:
            return first + row
        return sources[jnp.minimum(first + row, sources.shape[0] - 1)]

    return [jnp.where(own + i < present, source(own + i), -1) for i in range(0, count, _GATHERED)]


def gather(array: Ref, rows: Any, column: Index, target: Matrix, first: int = 0) -> None:
    """Fills `target` from `column` of the `rows` from `first` on, with 0 for what is absent."""
    thread, (height, width), stride = _scalar(_THREAD), target.shape, 2 * array.shape[1]
    rows, line = rows[first // _GATHERED :][: height // _GATHERED], thread >> 3
    address = target.address() + line * SLAB_BYTES + ((thread ^ line) & 7) * 16
    lines = [".reg .b64 from; .reg .pred absent, outside;"]
    for slab in range(width // SLAB):
        is_outside = f"setp.ge.s32 outside, $2, {array.shape[1] - slab * SLAB};"
        lines.append(is_outside if array.shape[1] % width else "mov.pred outside, 0;")
        for i in range(len(rows)):
            offset = (slab * target.height + i * _GATHERED) * SLAB_BYTES
            lines += [
                f"setp.lt.or.s32 absent, ${3 + i}, 0, outside; mad.wide.s32 from, ${3 + i}, {stride}, $0;",
                f"cp.async.cg.shared.global [$1 + {offset}], [from + {slab * SLAB_BYTES}], 16, absent;",
            ]

    def emit(_: Any, memory: Any, *scalars: Any) -> None:
        values = [x.registers.item() for x in scalars]
        start = jax_internals.getelementptr(memref_ptr(memory), [values[1]], memory.type.element_type)
        inline_ptx("{ " + "\n".join(lines) + " }", start, *values, has_side_effects=True)

    scalars = address, column + (thread & 7) * 8, *rows
    plgpu.inline_mgpu(arg_types=(READ_ONLY, *[_SCALAR] * len(scalars)))(emit)(array, *scalars)


def see_gathered() -> None:
    """After the barrier, before the tensor cores read what `gather` wrote."""
    _run("fence.proxy.async.shared::cta;")


def store_transposed(tile: jax.Array, target: Matrix) -> None:
    """A 16-bit [64, n] tile, into n rows of a slab."""
    thread = _scalar(_THREAD)
    row, chunk = (thread & 7) + (thread >> 1 & 8), (thread >> 4 & 6) + (thread >> 3 & 1)
    address = target.address() + row * SLAB_BYTES + (chunk ^ thread & 7) * 16

    def emit(_: Any, start: Any, values: Any) -> None:
        word = ir.VectorType.get((1,), ir.IntegerType.get_signless(32))
        words = [vector.extract(vector.bitcast(word, x), [], [0]) for x in values.registers.flat]
        for i in range(0, len(words), 4):
            code = f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0 + {4 * i * SLAB_BYTES}],"
            operands = start.registers.item(), *words[i : i + 4]
            inline_ptx(f"{code} {{$1, $2, $3, $4}};", *operands, has_side_effects=True)

    plgpu.inline_mgpu(arg_types=(_SCALAR, TILE))(emit)(address, tile)
