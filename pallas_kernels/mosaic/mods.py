"""Evaluates `score_mod` and `mask_mod` on a warpgroup's score tile."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir.dialects import vector

from pallas_kernels.common import jax_internals, mods
from pallas_kernels.mosaic import fragments
from pallas_kernels.mosaic.fragments import TILE
from pallas_kernels.mosaic.refs import READ_ONLY, Ref


def apply(op: mods.Op, *args: jax.Array) -> jax.Array:
    """One operation that is no leaf."""
    own = _FOR_FLOATS.get(op.name) if op.dtype == "float32" else None
    return mods.bind(op, *args) if own is None else own(*args)


def keep(visible: jax.Array, tile: jax.Array, fill: float) -> jax.Array:
    """`jnp.where`, of which LLVM would make one selection for each `&` and `|` in the condition."""
    code = f"selp.f32 $0, $1, 0f{np.float32(fill).view(np.uint32):08X}, $2;"

    def emit(_: Any, visible: Any, tile: Any) -> Any:
        registers = np.empty_like(tile.registers)
        for place, pair in np.ndenumerate(tile.registers):
            both = zip(_elements(pair), _elements(visible.registers[place]), strict=True)
            kept = [jax_internals.inline_ptx(code, x, flag, result_types=x.type) for x, flag in both]
            registers[place] = vector.from_elements(pair.type, kept)
        return jax_internals.from_registers(registers, tile.layout)

    result = plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout=TILE)
    return plgpu.inline_mgpu(arg_types=(TILE, TILE), return_type=result)(emit)(visible, tile)


def _elements(pair: Any) -> list[Any]:
    return [vector.extract(pair, dynamic_position=[], static_position=[i]) for i in range(2)]


def look_up(table: Ref, index: jax.Array) -> jax.Array:
    """`table[index]` of 32-bit words in global memory, through L1. Pallas has no gather."""

    def emit(_: Any, memory: Any, index: Any) -> Any:
        start, word = jax_internals.memref_ptr(memory), memory.type.element_type
        registers = np.empty_like(index.registers)
        for place, pair in np.ndenumerate(index.registers):
            addresses = [jax_internals.getelementptr(start, [x], word) for x in _elements(pair)]
            words = [
                jax_internals.inline_ptx("ld.global.nc.b32 $0, [$1];", x, result_types=word)
                for x in addresses
            ]
            registers[place] = vector.from_elements(pair.type, words)
        return jax_internals.from_registers(registers, index.layout, is_signed=True)

    result = plgpu.ShapeDtypeStruct(index.shape, jnp.int32, layout=TILE)
    return plgpu.inline_mgpu(arg_types=(READ_ONLY, TILE), return_type=result)(emit)(table, index)


_FOR_FLOATS: dict[str, Callable[..., jax.Array]] = {
    "tanh": fragments.tanh,
    # A T4 has no maximum that keeps NaN.
    "max": lambda x, y: jnp.where((x > y) | ~(x == x), x, y),
    "min": lambda x, y: jnp.where((x < y) | ~(x == x), x, y),
}
