"""Compiles the Triton kernels that a function launches to machine code, with no GPU.

jax-triton stops at PTX, which jaxlib assembles at the first launch. So compiling a program for a card that
is not there shows neither that its kernels assemble nor that they fit.
"""

import importlib.util
import os
import re
import subprocess
import tempfile
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from pallas_kernels.triton import launch

POINTERS = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
    "int8": "i8",
    "int32": "i32",
    "uint32": "u32",
}


class Launched(NamedTuple):
    kernel: Any
    dtypes: tuple[str, ...]
    call: Any
    architecture: int


class MachineCode(NamedTuple):
    shared_memory: int
    tensor_memory_columns: int
    registers: int
    spilled_bytes: int
    instructions: str


def launches(hardware, function, *shapes):
    """What `function` would launch on `hardware`."""
    seen = []

    def note(*operands, kernel, out_shape, call, compute_capability, **_):
        dtypes = tuple(x.dtype.name for x in (*operands, *out_shape))
        seen.append(Launched(kernel, dtypes, call, compute_capability))
        return [jnp.zeros(x.shape, x.dtype) for x in out_shape]

    with (
        mock.patch("jaxattn.hardware.hardware_of", return_value=hardware),
        mock.patch.object(launch.jax_triton, "triton_call", note),
    ):
        jax.clear_caches()  # a cached trace would launch nothing, and this one must serve nobody else
        jax.eval_shape(function, *shapes)
        jax.clear_caches()
    return list(dict.fromkeys(seen))


def _ptxas_of_jax():
    """The one that would run on a card. Triton's own is another release, and spills elsewhere."""
    nvidia = importlib.util.find_spec("nvidia")
    paths = [f"{root}/cu13/bin/ptxas" for root in (nvidia.submodule_search_locations if nvidia else [])]
    return next(filter(os.path.exists, paths), None)


def compile_kernel(launched):
    """With the signature and the alignment that jax-triton gives it."""
    kernel, dtypes, call, architecture = launched
    signature = dict(zip(kernel.arg_names, [*(f"*{POINTERS[x]}" for x in dtypes), "constexpr"], strict=True))
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(dtypes))}
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope(), triton.knobs.nvidia.scope():
        triton.knobs.cache.dir = folder
        if ptxas := _ptxas_of_jax():
            triton.knobs.nvidia.ptxas = triton.knobs.nvidia.ptxas_blackwell = ptxas
        compiled = triton.compile(
            ASTSource(kernel, signature, {"call": call}, aligned),
            target=GPUTarget("cuda", architecture, 32),
            options={"num_warps": call.tiles.warps, "num_stages": call.tiles.stages},
        )
        [cubin] = (path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    assert not compiled.metadata.global_scratch_size  # jax-triton passes none
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    return MachineCode(
        compiled.metadata.shared, compiled.metadata.tmem_size, registers, stack, compiled.asm["ptx"]
    )
