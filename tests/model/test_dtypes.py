"""The choice of dtype on each kind of device."""

import jax
import pytest

from jaxattn import dtypes, supports_native_bf16
from jaxattn.errors import InputError
from jaxattn.hardware import Hardware


@pytest.mark.parametrize(
    ("hardware", "native", "dtype", "reason"),
    [
        (Hardware("gpu", "Tesla V100", (7, 0)), False, "float16", "7.0"),
        (Hardware("gpu", "Tesla T4", (7, 5)), False, "float16", "Tesla T4 has compute capability 7.5"),
        (Hardware("gpu", "A100", (8, 0)), True, "bfloat16", "A100 has native bf16"),
        (Hardware("gpu", "RTX 5090", (12, 0)), True, "bfloat16", "native"),
        (Hardware("tpu", "TPU v5"), True, "bfloat16", "native"),
        (Hardware("gpu", "another make"), False, "float32", "not known"),
    ],
)
def test_auto_follows_the_device(hardware, native, dtype, reason, monkeypatch):
    monkeypatch.setattr(dtypes, "current_hardware", lambda: hardware)
    assert supports_native_bf16() is native
    chosen, why = dtypes.choose_dtype("auto")
    assert chosen == dtype
    assert reason in why
    assert dtypes.choose_dtype("bfloat16")[0] == "bfloat16"


@pytest.mark.parametrize("native", [False, True])
def test_a_cpu_gets_float32_whatever_it_has(native, monkeypatch):
    monkeypatch.setattr(dtypes, "_cpu_has_bf16", lambda: native)
    with jax.default_device(cpu := jax.devices("cpu")[0]):
        assert dtypes.choose_dtype("auto")[0] == "float32"
    assert supports_native_bf16(cpu) is native


@pytest.mark.parametrize(
    ("cpuinfo", "native"),
    [
        ("flags\t\t: fpu avx2 f16c avx512f avx512_fp16", False),
        ("model name\t: bf16\nflags\t\t: fpu", False),
        ("flags\t\t: fpu avx512f avx512_bf16", True),
        ("flags\t\t: amx_bf16 amx_tile", True),
        ("Features\t: fp asimd i8mm bf16", True),
        ("", False),
    ],
)
def test_cpu_flags(cpuinfo, native):
    assert dtypes.cpuinfo_has_bf16(cpuinfo) is native


@pytest.mark.parametrize("name", ["fp16", "int8", "float64", "a,b(", None])
def test_other_dtypes_are_refused(name):
    with pytest.raises(InputError, match="float32, bfloat16, float16"):
        dtypes.choose_dtype(name)
