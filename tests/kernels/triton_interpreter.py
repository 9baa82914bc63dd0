"""Runs the real Triton kernels on the CPU, in Triton's interpreter.

It mends what that gets wrong (bfloat16, and loops with run-time bounds under NumPy 2.5), and stands in for
libdevice and inline PTX. Every access is checked against the operands' bounds, and results start as NaN.
Triton is patched only while a kernel runs, so the same process can still compile.
"""

import contextlib
import dataclasses
import functools
import threading
import warnings
from unittest import mock

import jax
import ml_dtypes
import numpy as np
import pytest

from pallas_kernels.common.contract import Hardware

triton = pytest.importorskip("triton", reason="Triton is for Linux only")

import triton.language as tl  # noqa: E402
from triton.language import core  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402
from triton.runtime import interpreter  # noqa: E402

from pallas_kernels.triton import launch  # noqa: E402

HARDWARE = Hardware("cpu", "interpreted A100", (8, 0), multiprocessors=2)

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
BUILDER = interpreter.interpreter_builder
_CODES = {"fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}

_one_at_a_time = threading.Lock()  # the interpreter's state is global, and each CPU device has a thread


@contextlib.contextmanager
def interpreted_triton(hardware=HARDWARE):
    """Makes jaxattn take the CPU for a card of capability 8.0."""
    with (
        mock.patch("jaxattn.hardware.hardware_of", return_value=hardware),
        mock.patch("jaxattn.hardware._find", return_value=hardware),
        mock.patch.object(launch.jax_triton, "triton_call", _triton_call),
    ):
        yield
        jax.effects_barrier()


def _triton_call(*operands, kernel, out_shape, grid, zeroed_outputs, call, **_):
    def run(*operands):
        results = [
            np.full(x.shape, 0 if index in zeroed_outputs else np.nan, x.dtype)
            for index, x in enumerate(out_shape)
        ]
        arrays = [*map(np.ascontiguousarray, operands), *results]
        with _one_at_a_time, _interpreting(arrays, results), np.errstate(all="ignore"):
            BUILDER.set_grid_dim(grid, 1, 1)
            for program in range(grid):
                BUILDER.set_grid_idx(program, 0, 0)
                kernel.fn(*map(_pointer, arrays), call)
        return results

    return jax.pure_callback(run, out_shape, *operands)


def _pointer(array):
    name = next((name for name, dtype in _CODES.items() if dtype == array.dtype), None)
    kind = tl.pointer_type(tl.dtype(name) if name else getattr(tl, array.dtype.name))
    return tl.tensor(Handle(np.array([array.ctypes.data], np.uint64), kind), kind)


@contextlib.contextmanager
def _interpreting(arrays, results):
    stand_ins = [
        (triton.JITFunction, "__call__", lambda self, *args, **kwargs: self.fn(*args, **kwargs)),
        (tl.constexpr, "__getattr__", lambda self, name: getattr(self.value, name)),
        (BUILDER, "options", dataclasses.replace(BUILDER.options, **_OPTIONS)),
        (interpreter, "_get_np_dtype", _numpy_dtype),
        (Builder, "cast_impl", _cast),
        (Builder, "create_fp_to_fp", _cast),
        (Builder, "create_dot", _dot),
        (Builder, "create_masked_load", _checked(Builder.create_masked_load, arrays, mask_at=0)),
        (Builder, "create_masked_store", _checked(Builder.create_masked_store, results, mask_at=1)),
        (libdevice, "tanh", functools.partial(_elementwise, np.tanh)),
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "All-NaN slice")  # NumPy's, on the maximum of a NaN query's scores
        assert core  # Triton patches the modules that it finds among a function's globals
        stack.callback(interpreter._patch_lang(_pointer).restore)
        for owner, name, value in [*stand_ins, (tl, "range", _range), (tl, "inline_asm_elementwise", _ptx)]:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        yield


_OPTIONS = {"sanitize_overflow": False, "allowed_dot_input_precisions": ("tf32", "bf16x6")}


def _checked(access, arrays, *, mask_at):
    bounds = [(x.ctypes.data, x.ctypes.data + x.nbytes) for x in arrays]

    def checked(builder, pointers, *rest):
        touched = pointers.data[np.broadcast_to(rest[mask_at].data.astype(bool), pointers.data.shape)]
        if touched.size:
            low, high = int(touched.min()), int(touched.max())
            assert any(first <= low and high < end for first, end in bounds), "an access is out of bounds"
        return access(builder, pointers, *rest)

    return checked


def _numpy_dtype(kind):
    """Triton's own builds a table on every call."""
    names = {"int1": "bool", "fp16": "float16", "bf16": "uint16", "fp32": "float32", "fp64": "float64"}
    names |= _CODES
    return np.dtype(np.uint64 if kind.scalar.is_ptr() else names.get(kind.scalar.name, kind.scalar.name))


def _numbers(handle):
    """The interpreter keeps bfloat16 as its bits."""
    return handle.data.view(ml_dtypes.bfloat16) if handle.dtype.scalar == tl.bfloat16 else handle.data


def _cast(_, source, kind, rounding=None):
    if kind.scalar == tl.bfloat16:
        return Handle(_numbers(source).astype(ml_dtypes.bfloat16).view(np.uint16), kind.scalar)
    return Handle(_numbers(source).astype(_numpy_dtype(kind)), kind.scalar)


def _dot(_, a, b, total, *precision):
    """By einsum, since waking BLAS's threads takes far longer than a tile's product."""
    a, b = (_numbers(x).astype(np.float64) for x in (a, b))
    return Handle((np.einsum("ij,jk->ik", a, b) + total.data).astype(np.float32), tl.float32)


def _range(*bounds):
    """Its steps are tensors, as they are in a compiled kernel."""
    bounds = [x.handle.data.item() if isinstance(x, tl.tensor) else x for x in bounds]
    return (tl.tensor(BUILDER.get_int32(step), tl.int32) for step in range(*bounds))


def _elementwise(function, x):
    return tl.tensor(Handle(function(x.handle.data), x.dtype), x.type)


def _ptx(text, constraints, operands, *_):
    assert text.startswith("cvt.rna.tf32.f32")
    half, kept = np.uint32(0x1000), np.uint32(0xFFFFE000)
    return _elementwise(lambda x: ((x.view(np.uint32) + half) & kept).view(np.float32), *operands)
