"""Mods compile into the kernels, which stay pipelined and need no memory of the length squared."""

import functools
import os
import re
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jaxattn
from jaxattn.hardware import hardware_with
from tests.kernels import absent_gpu
from tests.kernels.test_mods import MASK_MODS, SCORE_MODS

Shape = jax.ShapeDtypeStruct
pytestmark = pytest.mark.slow


def both_passes(query, key, value, **options):
    out, pull = jax.vjp(lambda *x: jaxattn.dot_product_attention(*x, **options), query, key, value)
    return out, pull(out)


def program_and_shapes(family, number):
    def step(query, key, arrays):
        score_mod, mask_mod = SCORE_MODS[number], MASK_MODS[number % len(MASK_MODS)]
        mods = {"score_mod": lambda *x: score_mod(arrays, *x), "mask_mod": lambda *x: mask_mod(arrays, *x)}
        return both_passes(query, key, key, implementation=family, **mods)

    shapes = {"heads": (4,), "queries": (1024,), "keys": (2, 4, 1024), "table": (4, 5, 4)}
    arrays = {name: Shape(x, "float32") for name, x in shapes.items()} | {"ids": Shape((2, 1024), "int32")}
    return step, Shape((2, 1024, 4, 64), "float16"), Shape((2, 1024, 2, 64), "float16"), arrays


def report(family, number):
    absent_gpu.compile_program(*program_and_shapes(family, number))
    return absent_gpu.take_ptxas_report()


@pytest.mark.parametrize("number", [2, *(x for x in range(len(SCORE_MODS)) if x != 2)])
@pytest.mark.parametrize("family", ["hopper", "turing", "triton"])
def test_every_inlined_operation_compiles(family, number):
    if family == "triton":
        pytest.importorskip("triton")
        from tests.kernels import triton_compiler

        hardware = hardware_with((8, 6))
        launches = triton_compiler.launches(hardware, *program_and_shapes(family, number))
        assert len(launches) == 3
        assert all(
            triton_compiler.compile_kernel(x).shared_memory <= hardware.shared_memory for x in launches
        )
        return
    with absent_gpu.process_for("H100" if family == "hopper" else "T4") as run:
        ptxas = run(report, family, number)
    assert len(re.findall("entry function", ptxas)) >= 2
    assert "Performance Loss" not in ptxas


def recipe_report(name, causal):
    x = Shape((4, 4096, 16, 128), "bfloat16")
    mods = {
        "alibi": {"score_mod": lambda s, b, h, q, k: s + jnp.exp2(-h / 2) * (k - q)},
        "prefix": {"mask_mod": lambda b, h, q, k: (k <= q) | (k < 1000)},
    }
    absent_gpu.compile_program(functools.partial(both_passes, is_causal=causal, **mods[name]), x, x, x)
    return absent_gpu.take_ptxas_report()


@pytest.mark.parametrize(("name", "causal"), [("prefix", False), ("alibi", True)])
def test_hopper_stays_pipelined_where_registers_are_scarcest(name, causal):
    with absent_gpu.process_for("H100") as run:
        ptxas = run(recipe_report, name, causal)
    assert "bwd_dkdv" in ptxas
    assert "Performance Loss" not in ptxas


def conversions_to_float():
    def step(x):
        return jaxattn.dot_product_attention(x, x, x, score_mod=lambda s, b, h, q, k: s + 3 * (k - q))

    with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTX="1"):
        absent_gpu.compile_program(step, Shape((1, 256, 1, 64), "float16"))
    ptx = "".join(file.read_text() for file in Path(os.environ["MOSAIC_GPU_DUMP_TO"]).glob("*.ptx"))
    return set(re.findall(r"cvt\.rn\.f32\.([su]32)", ptx))


def test_indices_are_signed_in_mosaic_kernels():
    """The interpreter goes by the dtype, so only the machine code shows it."""
    with absent_gpu.process_for("T4") as run:
        assert run(conversions_to_float) == {"s32"}


def peak_bytes(with_mods):
    def step(query, key, value, slopes, prefix):
        if not with_mods:
            return both_passes(query, key, value, is_causal=True)
        return both_passes(
            query,
            key,
            value,
            score_mod=lambda s, b, h, q, k: s + slopes[h] * (k - q),
            mask_mod=lambda b, h, q, k: (k <= q) | (k < prefix[b]),
        )

    x = Shape((1, 65536, 16, 128), jnp.bfloat16)
    memory = absent_gpu.compile_program(
        step, x, x, x, Shape((16,), "float32"), Shape((1,), "int32")
    ).memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


@pytest.mark.exhaustive
def test_alibi_with_a_prefix_takes_the_memory_of_causal_attention():
    with absent_gpu.process_for("H100") as run:
        plain, modded = (run(peak_bytes, with_mods) for with_mods in (False, True))
    assert modded <= 1.1 * plain
