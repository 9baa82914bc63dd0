"""The persistent decoding kernel against float64: in the emulator, or on the card if there is one."""

import contextlib
import dataclasses
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.hardware import current_hardware
from pallas_kernels import persistent
from pallas_kernels.common.contract import Hardware
from pallas_kernels.persistent import attention, kernel
from tests.kernels import absent_gpu, simt_emulator
from tests.kernels.conftest import ON_GPU, need_a_card
from tests.kernels.persistent_cases import Case, check, reference, wide

H100 = Hardware("gpu", "H100", (9, 0), multiprocessors=132)
INT4 = "int4", {"group": 128, "zeros": True, "scales": "bfloat16"}
FP8 = "fp8", {}
LLAMA_1B = Case(2048, 8192, 32, 8, 64, length=640, windows=(None,) * 2)
LLAMA_8B = Case(4096, 14336, 32, 8, 128, length=640)


def run(case, programs=2, resident=None):
    """On a card, `programs` counts for each multiprocessor if some must wait."""
    if ON_GPU:
        need_a_card((9, 0), before=(10, 0))
        programs = current_hardware().multiprocessors * (programs if resident else 1)
    *operands, setting = case.operands(dataclasses.replace(H100, multiprocessors=programs))
    assert persistent.refusal(operands[2], setting.hardware) is None
    with contextlib.nullcontext() if ON_GPU else simt_emulator.in_place(resident):
        kernel._launch.clear_cache()  # a trace remembers the emulator's settings
        found = kernel.run_layers(*operands, setting)
    return jax.device_get(found), (*operands, setting)


def exhaustive(case):
    return pytest.param(case, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    "case",
    [
        Case(
            length=150, windows=(None, 20), page_size=16, formats=(INT4, FP8, None, ("int8", {"group": 64}))
        ),
        exhaustive(Case(length=1, gated=False, rope=False, biases=True)),
        exhaustive(Case(heads=8, size=128, length=530, head_norms=True, dtype=jnp.float16, biases=True)),
        exhaustive(Case(heads=9, kv_heads=3, inner=1120, length=129, page_size=48)),
        exhaustive(Case(inner=2176, formats=(FP8, ("int4", {}), INT4, FP8), dtype=jnp.float16)),
    ],
)
def test_layers_match_float64(case):
    found, operands = run(case)
    check(found, reference(*operands), case.dtype)


@pytest.mark.exhaustive
def test_more_splits_than_are_merged_at_once_and_more_arrays_than_a_launch_takes():
    case = Case(length=400, windows=(None, 300))
    with mock.patch.object(attention, "MERGED", 2), mock.patch.object(kernel, "MOST_ARRAYS", 8):
        found, operands = run(case, programs=4)
    check(found, reference(*operands), case.dtype)


@pytest.mark.slow
def test_programs_that_cannot_all_run_at_once_give_the_same_bits():
    case = Case(kv_heads=2, length=130)
    whole, _ = run(case, programs=4)
    crowded, _ = run(case, programs=4, resident=2)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(wide(a), wide(b)), crowded, whole)


@pytest.mark.exhaustive
def test_an_idle_row_writes_nothing():
    (_, [caches]), (_, _, [layer], _) = run(Case(length=0, page_size=16))
    np.testing.assert_array_equal(wide(np.stack(caches)), wide(np.stack([layer.keys, layer.values])))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        LLAMA_1B,
        dataclasses.replace(LLAMA_1B, length=9000, windows=(None, 4096), page_size=16, formats=(FP8,) * 4),
        dataclasses.replace(LLAMA_8B, formats=(INT4,) * 4, length=2500),
        Case(2048, 11008, 16, 2, 128, length=40000),
        Case(3584, 4736, 28, 4, 128, length=77, dtype=jnp.float16, biases=True, head_norms=True),
    ],
)
def test_real_sizes_are_right_and_repeat_their_bits(case):
    found, (*operands, setting) = run(case)
    check(found, reference(*operands, setting), case.dtype)
    operands = jax.device_put(operands)
    for _ in range(50):
        np.testing.assert_array_equal(kernel.run_layers(*operands, setting)[0], found[0])


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case(heads=9), "up to 8 query heads"),
        (Case(size=32), "heads of 64 or 128"),
        (Case(inner=136), "weights of"),
        (Case(page_size=8), "pages of 16n"),
        (Case(dtype=np.float32), "bfloat16 or float16"),
        (Case(formats=(("int4", {"group": 64}),) * 4), "groups of 64n bytes"),
    ],
)
def test_refusals(case, reason):
    assert reason in persistent.refusal(case.operands(H100)[2], H100)


def test_layers_that_differ_are_refused():
    layers = [case.operands(H100)[2][0] for case in (Case(), Case(formats=(None, FP8, None, None)))]
    assert "equal shapes" in persistent.refusal(layers, H100)


def compile_case(case):
    *operands, setting = case.operands(H100)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
    absent_gpu.compile_program(lambda *x: kernel.run_layers(*x, setting), *shapes)
    return absent_gpu.take_ptxas_report()


@pytest.mark.slow
def test_it_compiles_for_an_h100_without_spills():
    case = dataclasses.replace(LLAMA_8B, formats=(INT4, FP8, INT4, INT4), page_size=16, head_norms=True)
    with absent_gpu.process_for("H100") as run_there:
        report = run_there(compile_case, case)
    assert re.findall(r"(\d+) bytes spill", report) == ["0", "0"]
