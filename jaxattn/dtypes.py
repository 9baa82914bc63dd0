"""Which floating-point type suits a device, and why."""

import functools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxattn.errors import InputError
from jaxattn.hardware import Hardware, current_hardware, hardware_of

FLOAT_NAMES = ("float32", "bfloat16", "float16")
FIRST_BF16_CAPABILITY = (8, 0)
FIRST_FLOAT16_CAPABILITY = (5, 3)
# x86's two extensions and Arm's, as Linux names them.
_CPU_BF16_FLAGS = frozenset({"avx512_bf16", "amx_bf16", "bf16"})


def supports_native_bf16(device: jax.Device | None = None) -> bool:
    """Say whether `device` multiplies bfloat16 in hardware. No kernel is launched.

    NVIDIA GPUs do from compute capability 8.0, and CPUs with AVX-512 BF16, AMX or Arm's BF16.
    Elsewhere bf16 is widened to float32 first, or not supported at all.
    """
    if device is not None and not hasattr(device, "device_kind"):
        raise InputError(f"device is {device!r:.80}; pass one device, such as jax.devices()[0], or None.")
    return _has_bf16(current_hardware() if device is None else hardware_of(device))


def choose_dtype(name: DTypeLike = "auto") -> tuple[jnp.dtype, str]:
    """Return the dtype that `name` stands for on the current device, and the reason as a phrase."""
    hardware = current_hardware()
    if not (isinstance(name, str) and name == "auto"):
        dtype = float_dtype(name)
        if widens(dtype, hardware):
            return dtype, f"as asked, though {hardware.name} has no bf16 and float16 is faster there"
        return dtype, "as asked"
    return preferred_dtype(hardware)


def preferred_dtype(hardware: Hardware) -> tuple[jnp.dtype, str]:
    """What "auto" stands for, and the reason as a phrase."""
    if hardware.platform == "cpu":
        return jnp.dtype(jnp.float32), "16-bit types gain little or nothing on a CPU"
    if _has_bf16(hardware):
        return jnp.dtype(jnp.bfloat16), f"{hardware.name} has native bf16"
    if hardware.capability is None:
        return jnp.dtype(jnp.float32), f"{hardware.name} is not known to have bf16"
    capability = ".".join(map(str, hardware.capability))
    return jnp.dtype(jnp.float16), f"{hardware.name} has compute capability {capability}, and bf16 needs 8.0"


def widens(dtype: DTypeLike, hardware: Hardware) -> bool:
    """Whether this is bfloat16 on a GPU that has none, and so computes in float32."""
    return dtype == jnp.bfloat16 and hardware.capability is not None and not _has_bf16(hardware)


def native_dtypes(hardware: Hardware) -> list[str]:
    """The types that the device multiplies as they are."""
    has_float16 = hardware.capability is not None and hardware.capability >= FIRST_FLOAT16_CAPABILITY
    return ["float32"] + ["bfloat16"] * _has_bf16(hardware) + ["float16"] * has_float16


def float_dtype(dtype: DTypeLike) -> jnp.dtype:
    """Return `dtype` if a model can run in it."""
    try:
        if dtype is not None and jnp.dtype(dtype).name in FLOAT_NAMES:
            return jnp.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):  # NumPy parses a string as a record's layout
        pass
    raise InputError(f"The dtype {dtype!r} is not supported. Use one of {', '.join(FLOAT_NAMES)}.")


def _has_bf16(hardware: Hardware) -> bool:
    if hardware.platform == "cpu":
        return _cpu_has_bf16()
    if hardware.capability is not None:
        return hardware.capability >= FIRST_BF16_CAPABILITY
    return hardware.platform == "tpu"


@functools.cache
def _cpu_has_bf16() -> bool:
    try:
        if sys.platform == "darwin":
            command = ["/usr/sbin/sysctl", "-n", "hw.optional.arm.FEAT_BF16"]
            return subprocess.run(command, capture_output=True, check=False).stdout.strip() == b"1"
        return cpuinfo_has_bf16(Path("/proc/cpuinfo").read_text(errors="replace"))
    except OSError:
        return False


def cpuinfo_has_bf16(cpuinfo: str) -> bool:
    """Read the text of Linux's /proc/cpuinfo."""
    fields = (line.partition(":") for line in cpuinfo.splitlines())
    return any(
        key.strip() in ("flags", "Features") and not _CPU_BF16_FLAGS.isdisjoint(value.split())
        for key, _, value in fields
    )
