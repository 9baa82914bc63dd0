"""All that we use of JAX's private interface. It may change in any release, so it is named nowhere else.

Mosaic GPU is imported on first use, since some platforms lack it.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src.distributed import global_state
from jax.extend.core import Primitive

_FOR_INLINE_PTX = ("dtype_to_ir_type", "getelementptr", "inline_ptx", "memref_ptr")


def __getattr__(name: str) -> Any:
    if name in _FOR_INLINE_PTX:
        return getattr(importlib.import_module("jax.experimental.mosaic.gpu.utils"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def from_registers(registers: np.ndarray, layout: Any, *, is_signed: bool | None = None) -> Any:
    """A warpgroup's array, of which this thread holds `registers`. `is_signed` is None for floats."""
    from jax.experimental.mosaic import gpu as mgpu

    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)


def shared_address(buffer: Any) -> Any:
    """The 32-bit address of a memref in shared memory."""
    from jax.experimental.mosaic.gpu.utils import memref_ptr
    from jax.extend.mlir import ir
    from jaxlib.mlir.dialects import llvm

    return llvm.ptrtoint(ir.IntegerType.get_signless(32), memref_ptr(buffer))


def barrier_address(barrier: Any) -> jax.Array:
    """In a kernel: that of a barrier, or of `barriers.at[i]`, which `plgpu.inline_mgpu` cannot take."""
    [index] = barrier.transforms[0].indices if hasattr(barrier, "transforms") else [0]
    return _barrier_address().bind(getattr(barrier, "ref", barrier)) + 8 * index


@functools.cache
def _barrier_address() -> Primitive:
    from jax._src.pallas.mosaic_gpu import lowering
    from jax.experimental.mosaic import gpu as mgpu
    from jax.extend.mlir import ir
    from jaxlib.mlir.dialects import llvm

    primitive = Primitive("barrier_address")
    primitive.def_abstract_eval(lambda _: jax.core.ShapedArray((), np.int32))

    @lowering.register_lowering_rule(primitive, mgpu.LoweringSemantics.Lane)
    def _(_: Any, barriers: Any) -> Any:
        address = llvm.ptrtoint(ir.IntegerType.get_signless(32), barriers.base_address)
        return mgpu.FragmentedArray.splat(address, (), is_signed=True)

    return primitive


def barrier_at(address: Any) -> Any:
    """In inline code: the barrier at a `barrier_address`, for a copy to signal."""
    from jax.experimental.mosaic import gpu as mgpu
    from jax.extend.mlir import ir
    from jaxlib.mlir.dialects import llvm

    no_phases: Any = None
    pointer = llvm.inttoptr(ir.Type.parse("!llvm.ptr<3>"), address)
    return mgpu.BarrierRef(pointer, mgpu.c(0, address.type), no_phases, 1)


def cluster_axis() -> Any:
    """That of a cluster with one axis, as inline code names it."""
    from jaxlib.mlir.dialects import gpu

    return gpu.Dimension.x


def accumulator_primitive(name: str, write: Callable[..., str]) -> Primitive:
    """Inline PTX on a wgmma accumulator, which `plgpu.inline_mgpu` cannot take.

    It binds the accumulator's ref and further operands. `write` takes the names of the accumulator's
    registers, a list of the names of each other operand's 32-bit registers, and the primitive's parameters.
    """
    from jax._src import state
    from jax._src.pallas.mosaic_gpu import core, lowering
    from jax._src.state import discharge
    from jax.experimental.mosaic import gpu as mgpu
    from jax.extend.mlir import ir
    from jaxlib.mlir.dialects import llvm

    on_ref, on_value, in_order = Primitive(f"{name}_ref"), Primitive(name), {core._wgmma_pipeline_effect}
    on_ref.multiple_results = True
    on_ref.def_effectful_abstract_eval(
        lambda *_, **__: ((), {*in_order, state.ReadEffect(0), state.WriteEffect(0)})
    )
    on_value.def_effectful_abstract_eval(lambda accumulator, *_, **__: (accumulator, in_order))

    @discharge.register_discharge_rule(on_ref)
    def _(_: Any, *args: jax.Array, **parameters: Any) -> Any:
        return (on_value.bind(*args, **parameters), *[None] * (len(args) - 1)), []

    def names(first: int, registers: Sequence[Any]) -> list[str]:
        return [f"${first + i}" for i in range(len(registers))]

    @lowering.register_lowering_rule(on_value, mgpu.LoweringSemantics.Lane)
    def _(ctx: Any, accumulator: Any, *operands: Any, **parameters: Any) -> Any:
        sums, word = accumulator._value, ir.IntegerType.get_signless(32)
        own, others, other_names = list(sums.registers.flat), list[Any](), []
        for x, aval in zip(operands, ctx.avals_in[1:], strict=True):
            registers = [llvm.bitcast(word, r) for r in lowering._ensure_fa(x, aval.dtype).registers.flat]
            other_names.append(names(2 * len(own) + len(others), registers))
            others += registers
        results = llvm.inline_asm(
            llvm.StructType.get_literal([x.type for x in own]),
            [*own, *others],
            write(names(0, own), *other_names, **parameters),
            ",".join(["=f"] * len(own) + [str(i) for i in range(len(own))] + ["r"] * len(others)),
            has_side_effects=True,
        )
        new = np.array([llvm.extractvalue(x.type, results, [i]) for i, x in enumerate(own)], object)
        value = from_registers(new.reshape(sums.registers.shape), sums.layout)
        return mgpu.WGMMAAccumulator(_value=value, _original_layout=accumulator._original_layout, _sync=False)

    return on_ref


def cudnn_attention(*inputs: jax.Array, scale: float, is_causal: bool) -> jax.Array:
    """For the benchmark: it takes values of another head dim, which `jax.nn`'s call refuses."""
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    attend: Any = dot_product_attention
    return attend(*inputs, scale=scale, mask_type=MaskType.CAUSAL if is_causal else MaskType.NO_MASK)


def key_value_store() -> Any:
    """That of `jax.distributed`: the only way to the other processes before the devices start."""
    return global_state.client


def allow_refs_in_custom_jvp() -> None:
    """JAX lowers a `custom_vjp` function that makes mutable arrays, but lacks that rule for `custom_jvp`."""
    from jax._src.custom_derivatives import custom_jvp_call_p
    from jax._src.state import discharge

    def rule(ctx: Any, *args: Any, **parameters: Any) -> Any:
        unused = dict.fromkeys(("fwd_jaxpr_thunk", "bwd", "out_trees", "symbolic_zeros", "num_consts"))
        return discharge.custom_vjp_call_discharge(ctx, *args, call_jaxpr=parameters["call_jaxpr"], **unused)

    discharge._discharge_rules.setdefault(custom_jvp_call_p, rule)
