"""Decoding from fp8 pages. TMA brings a block's codes, and the warpgroup widens them in shared memory.

The products are those of a 16-bit cache. Keys and values take turns in one buffer of widened panels:

    wait        the codes have landed
    barrier     every warp's last product is done with the panels
    widen       codes to registers to panels, exactly
    commit      a proxy fence and a barrier, after which the tensor cores may read the panels

The interpreter cannot run `widen`; tests/kernels/decode_twins.py has its plain form.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common.contract import FP8
from pallas_kernels.common.jax_internals import inline_ptx, shared_address
from pallas_kernels.common.masking import Index
from pallas_kernels.hopper.pages import Pieces
from pallas_kernels.hopper.pipeline import WARPGROUP
from pallas_kernels.hopper.wgmma import SLAB, SLAB_BYTES
from pallas_kernels.mosaic.refs import Ref, swizzled


class Codes(NamedTuple):
    """A ring of blocks of K or V. A row is a whole head with no swizzle, so a piece is one copy."""

    buffers: Ref  # [stage, row, column]
    filled: Ref

    @classmethod
    def of(cls, stages: int, panels: int, rows: int) -> "Codes":
        """The scratch types."""
        return cls(plgpu.SMEM((stages, rows, panels * SLAB), FP8), plgpu.Barrier(num_barriers=stages))

    def fetch_pieces(self, stage: Index, pieces: Pieces) -> None:
        pieces.copy([self.buffers.at[stage]], self.filled.at[stage], swizzled=False)

    def widened(self, stage: Index, panels: Ref) -> list[Ref]:
        """The stage's panels. This warp must have waited for its last product that read them."""
        plgpu.barrier_wait(self.filled.at[stage])
        widen(self.buffers.at[stage], panels)
        plgpu.commit_smem()
        return [panels.at[i] for i in range(panels.shape[0])]


def widen(codes: Ref, panels: Ref) -> None:
    """[rows, 64 n] into a swizzled [n, rows, 64], once all warps are here."""
    code = widening_code(panels.shape[0], panels.shape[1], panels.dtype)

    def emit(_: Any, source: Any, target: Any) -> None:
        mgpu.warpgroup_barrier()
        inline_ptx(code, shared_address(source), shared_address(target), has_side_effects=True)

    types = plgpu.RefType(), plgpu.RefType(swizzled(panels.shape, panels.dtype).transforms)
    plgpu.inline_mgpu(arg_types=types)(emit)(codes, panels)


def widening_code(panels: int, rows: int, dtype: DTypeLike) -> str:
    """PTX from the codes at $0 to the panels at $1. A thread makes 16 bytes at a time of 8 codes.

    No banks conflict: 8 neighbours fill one line of a panel, and the 16 that load together take 128 bytes
    of one row, or with an odd number of panels 64 bytes of two.
    """
    together = 1 if panels % 2 else 2  # panels
    across, width = 8 * together, panels * SLAB
    corners = [(x, y) for x in range(0, rows, WARPGROUP // across) for y in range(0, panels, together)]
    lines = [
        f".reg .b32 row, piece, from, to, low, high, codes<{2 * len(corners)}>, pair<4>;",
        ".reg .b16 half<2>, first, second;",
        f"mov.u32 row, %tid.x; and.b32 row, row, {WARPGROUP - 1};",
        f"and.b32 piece, row, {across - 1}; shr.u32 row, row, {across.bit_length() - 1};",
        f"mad.lo.s32 from, row, {width}, $0; mad.lo.s32 from, piece, 8, from;",
        f"shr.u32 to, piece, 3; mad.lo.s32 to, to, {rows}, row; mad.lo.s32 to, to, {SLAB_BYTES}, $1;",
        "xor.b32 piece, piece, row; and.b32 piece, piece, 7; mad.lo.s32 to, piece, 16, to;",
    ]
    # All loads come first, since ptxas cannot know that no store touches them.
    for i, (row, panel) in enumerate(corners):
        lines += [
            f"ld.shared.v2.b32 {{codes{2 * i}, codes{2 * i + 1}}}, [from + {row * width + panel * SLAB}];"
        ]
    for i, (row, panel) in enumerate(corners):
        for pair in range(4):
            lines += [f"mov.b32 {{half0, half1}}, codes{2 * i + pair // 2};"] * (pair % 2 == 0)
            lines += [f"cvt.rn.f16x2.e4m3x2 pair{pair}, half{pair % 2};"]
            if dtype == jnp.bfloat16:  # the upper halves of float32s, whose lower halves are 0
                lines += [
                    f"mov.b32 {{first, second}}, pair{pair};",
                    "cvt.f32.f16 low, first; cvt.f32.f16 high, second;",
                    f"prmt.b32 pair{pair}, low, high, 0x7632;",
                ]
        lines += [
            f"st.shared.v4.b32 [to + {(panel * rows + row) * SLAB_BYTES}], {{pair0, pair1, pair2, pair3}};"
        ]
    return "{ " + "\n".join(lines) + " }"
