"""In a worker: the devices that JAX finds, and the kernels that dispatch picks for common calls."""

import collections
from collections.abc import Iterator
from typing import Any

import jax

from jaxattn.attention import decode as decoding
from jaxattn.attention import dispatch
from jaxattn.doctor.report import PEER, CallPlan, Device, KernelPlan, Subject, Survey
from jaxattn.dtypes import FLOAT_NAMES, native_dtypes, preferred_dtype
from jaxattn.errors import InputError, UnsupportedError
from jaxattn.hardware import current_hardware, hardware_of, hardware_with
from pallas_kernels import reductions
from pallas_kernels.common.contract import Hardware, Inputs, Masks, Options
from pallas_kernels.matmul.matvec import tiles as matvec

BATCH, LENGTH, HEADS = 4, 2048, 8


def run(capability: tuple[int, int] | None) -> Iterator[Survey]:
    if capability is None:
        present = list(map(hardware_of, jax.local_devices()))  # first, so that JAX's own error is reported
        hardware = current_hardware()
    else:
        hardware, present = hardware_with(capability), []
    problems = []
    if len({each.capability for each in present}) > 1:
        problems.append(
            f"The GPUs differ in compute capability, and only {hardware} is examined. "
            "Choose the GPUs of one kind with CUDA_VISIBLE_DEVICES."
        )
    try:
        request = dispatch.Request.of()
    except InputError as error:
        request = dispatch.Request()
        problems.append(str(error))
    yield Survey(
        devices=[_device(*kind) for kind in (collections.Counter(present) or {hardware: 0}).items()],
        planned_for=str(hardware),
        calls=common_calls(hardware, request),
        passes=passes(hardware, request),
        subjects=subjects(hardware),
        problems=problems,
    )


def common_calls(hardware: Hardware, request: dispatch.Request) -> list[CallPlan]:
    def call(name: str, reasons: dispatch.Reasons, request: dispatch.Request) -> CallPlan:
        try:
            return CallPlan(
                name=name, family=dispatch.select(reasons, request, hardware), refusals=dict(reasons)
            )
        except UnsupportedError:
            return CallPlan(name=name, family=None, refusals=dict(reasons))

    def attention(dtype: str, detail: str = "", **more: Any) -> CallPlan:
        return call(f"attention in {dtype}{detail}", _refusals(hardware, dtype, request, **more), request)

    def decode(dtype: str) -> CallPlan:
        query, cache = (_shape(dtype, BATCH, length, HEADS, 64) for length in (1, LENGTH))
        reasons = decoding.refusals(query, cache, Options(hardware=hardware, scale=1.0, right=0))
        applies = request.implementation in reasons
        return call(f"decoding in {dtype}", reasons, request if applies else dispatch.Request())

    usual, ids = preferred_dtype(hardware)[0].name, _shape("int32", BATCH, LENGTH)
    return [
        *map(attention, FLOAT_NAMES),
        attention(usual, ", packed documents", masks=Masks(query_segments=ids, key_segments=ids)),
        attention(usual, ", with a bias", bias=_shape(usual, 1, HEADS, LENGTH, LENGTH)),
        attention(usual, ", with a dense mask", masks=Masks(dense=_shape("bool", BATCH, 1, LENGTH, LENGTH))),
        attention(usual, ", head dim 256", dim=256),
        *map(decode, FLOAT_NAMES),
    ]


def passes(hardware: Hardware, request: dispatch.Request) -> list[KernelPlan]:
    weight = _shape("float16", 1024, 1024)
    turned_off = "JAXATTN_IMPLEMENTATION is xla" if request.implementation == "xla" else None
    refusals = {
        "bias gradients": reductions.refusal(weight, hardware),
        "the model's fused passes": reductions.refusal(weight, hardware) or turned_off,
        "the matrix-vector products of generation": matvec.refusal(1, weight, weight.dtype, hardware)
        or turned_off,
    }
    return [
        KernelPlan(name=name, implementation="xla" if refusal else "pallas", refusal=refusal)
        for name, refusal in refusals.items()
    ]


def subjects(hardware: Hardware) -> list[Subject]:
    """Each usable family in the device's usual dtype, a kernel for float32, cuDNN and the column sum."""

    def usable(dtype: str) -> list[str]:
        return [name for name, no in _refusals(hardware, dtype, dispatch.Request()).items() if no is None]

    usual = preferred_dtype(hardware)[0].name
    pairs = [(name, usual) for name in usable(usual)]
    pairs += [(name, "float32") for name in usable("float32") if name != "xla" and usual != "float32"]
    found = [
        Subject(name=name, dtype=dtype, parts=["forward", "gradients", "decode"]) for name, dtype in pairs
    ]
    if _refusals(hardware, usual, dispatch.Request(PEER))[PEER] is None:
        found.append(Subject(name=PEER, dtype=usual, parts=["forward", "gradients"]))
    if reductions.refusal(_shape(usual, 1024, 1024), hardware) is None:
        found.append(Subject(name="bias_grad", dtype=usual, parts=["forward"]))
    return found


def _refusals(
    hardware: Hardware,
    dtype: str,
    request: dispatch.Request,
    *,
    dim: int = 64,
    bias: Any = None,
    masks: Masks | None = None,
) -> dispatch.Reasons:
    x, options = _shape(dtype, BATCH, LENGTH, HEADS, dim), Options(hardware=hardware, scale=1.0, right=0)
    return dispatch.refusals(Inputs(x, x, x, bias), masks or Masks(), options, request, needs_lse=False)


def _shape(dtype: str, *shape: int) -> Any:
    """A refusal reads only shapes and dtypes, so this passes for an array."""
    return jax.ShapeDtypeStruct(shape, dtype)


def _device(hardware: Hardware, count: int) -> Device:
    capability = hardware.capability
    return Device(
        name=hardware.name,
        count=count,
        platform=hardware.platform,
        capability=None if capability is None else "{}.{}".format(*capability),
        multiprocessors=hardware.multiprocessors if capability and count else None,
        shared_memory_bytes=hardware.shared_memory if capability else None,
        native_dtypes=native_dtypes(hardware),
    )
