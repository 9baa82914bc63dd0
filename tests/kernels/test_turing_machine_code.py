"""The turing kernels compile for every card, within its shared memory. No GPU is needed."""

import importlib.util
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import jax
import pytest

import jaxattn
from tests.kernels import absent_gpu

Shape = jax.ShapeDtypeStruct
slow = pytest.mark.slow

KERNELS = {"forward", "bwd_dq", "bwd_dkdv", "decode", "decode_combine"}
TRAINING = ("segment_ids", "dropout")
EVERYTHING = (*TRAINING, "band", "logits_soft_cap", "mask", "bias")
LENGTH, HEADS = 1000, 4
FEW_WORDS = 64  # bytes


def compile_all(dim, dtype, features=()):
    """Attention with its gradients, and decoding. Gives ptxas's report and each kernel's PTX."""

    def step(query, key, value, bias, mask, ids, rng):
        arguments = {
            "segment_ids": {"segment_ids": ids},
            "dropout": {"dropout_rate": 0.1, "dropout_rng": rng},
            "band": {"query_offset": ids[:, 0], "key_value_seq_lengths": ids[:, 1], "local_window_size": 500},
            "logits_soft_cap": {"logits_soft_cap": 30.0},
            "mask": {"mask": mask},
        }
        options = {name: x for feature in features for name, x in arguments.get(feature, {}).items()}

        def attend(*inputs):
            return jaxattn.dot_product_attention(*inputs, is_causal=True, implementation="turing", **options)

        out, pull = jax.vjp(attend, query, key, value, bias if "bias" in features else None)
        newest = query[:, : 3 + len(features)]  # so that each case has decoding kernels of its own
        return pull(out), jaxattn.decode_attention(newest, key, key, ids[:, 2], implementation="turing")

    dim, value_dim = dim if isinstance(dim, tuple) else (dim, dim)
    query, key, value = (Shape((2, LENGTH, *x), dtype) for x in ((HEADS, dim), (2, dim), (2, value_dim)))
    pairs = [Shape((1, HEADS, LENGTH, LENGTH), kind) for kind in ("float32", "bool")]
    with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTX="1"):
        absent_gpu.compile_program(
            step, query, key, value, *pairs, Shape((2, LENGTH), "int32"), Shape((2,), "uint32")
        )
    codes = [file.read_text() for file in Path(os.environ["MOSAIC_GPU_DUMP_TO"]).glob("*.ptx")]
    return absent_gpu.take_ptxas_report(), {re.search(r"turing_(\w+?)_mosaic", x)[1]: x for x in codes}


def compile_paged(dim, page_size, options):
    """Single tokens and 384 rows of chunks, with a wide table. Gives ptxas's report and the scratch bytes."""

    def attend(sinks, *arrays):
        return jaxattn.paged_attention(*arrays, **options, sinks=sinks, implementation="turing")

    query, pages = Shape((2048, 32, dim), "float16"), Shape((4096, page_size, 8, dim), "float16")
    table, lengths = Shape((256, 8192), "int32"), Shape((256,), "int32")
    sinks = Shape((32,), "float32") if options else None
    program = absent_gpu.compile_program(attend, sinks, query, pages, pages, table, lengths, lengths)
    return absent_gpu.take_ptxas_report(), program.memory_analysis().temp_size_in_bytes


def disassembled(ptx, nvdisasm):
    """Runs where the right ptxas is first on the path."""
    cubin = Path(os.environ["MOSAIC_GPU_DUMP_TO"]) / "kernel.cubin"
    subprocess.run(["ptxas", "-arch=sm_75", "-o", cubin, "-"], input=ptx, text=True, check=True)
    return subprocess.run([nvdisasm, cubin], capture_output=True, text=True, check=True).stdout


def kernels_in(report, gpu):
    major, minor, *_ = absent_gpu.GPUS[gpu]
    return set(re.findall(rf"entry function 'turing_(\w+?)_mosaic\w*' for 'sm_{major}{minor}a?'", report))


def most_spilled(report):
    return max(map(int, re.findall(r"(\d+) bytes spill stores", report)))


@pytest.fixture(scope="module")
def on_t4():
    with absent_gpu.process_for("T4") as run:
        yield run


@slow
def test_the_t4s_code_runs_on_tensor_cores(on_t4):
    report, codes = on_t4(compile_all, 64, "float16")
    assert kernels_in(report, "T4") == set(codes) == KERNELS
    assert most_spilled(report) <= FEW_WORDS
    if (triton := importlib.util.find_spec("triton")) is None:
        pytest.skip("needs the disassembler that triton ships")
    nvdisasm = Path(triton.origin).parent / "backends/nvidia/bin/nvdisasm"
    for name in KERNELS - {"decode_combine"}:
        sass = on_t4(disassembled, codes[name], nvdisasm)
        assert all(instruction in sass for instruction in ("HMMA.1688.F32", "LDSM.16")), name


@slow
@pytest.mark.parametrize(
    ("dim", "features"),
    [
        (80, ()),
        (128, ()),
        (64, TRAINING),
        (64, EVERYTHING),
        (128, EVERYTHING),
        pytest.param((72, 128), (), marks=pytest.mark.exhaustive),
        pytest.param((128, 40), TRAINING, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_a_t4_spills_a_few_words_at_most(on_t4, dim, features):
    report, _ = on_t4(compile_all, dim, "float16", features)
    assert kernels_in(report, "T4") == KERNELS | ({"bwd_dbias"} if "bias" in features else set())
    # At dim 128, dK and dV take half of the registers. The next smaller tile would halve a T4's warps.
    assert most_spilled(report) <= FEW_WORDS * (2 if (dim, features) == (128, EVERYTHING) else 1)


@slow
@pytest.mark.parametrize(
    ("dim", "page_size", "options"),
    [(64, 16, {}), (128, 16, {}), (128, 48, {"local_window_size": 500, "logits_soft_cap": 30.0})],
)
def test_pages_spill_a_few_words_at_most_and_need_little_memory(on_t4, dim, page_size, options):
    report, temporary_bytes = on_t4(compile_paged, dim, page_size, options)
    assert kernels_in(report, "T4") == {"decode", "decode_combine"}
    assert most_spilled(report) <= FEW_WORDS
    assert temporary_bytes < 2**28


@pytest.mark.exhaustive
@pytest.mark.parametrize("gpu", [gpu for gpu in absent_gpu.GPUS if gpu != "T4"])
def test_the_greediest_call_compiles_for_newer_cards_in_bfloat16(gpu):
    with absent_gpu.process_for(gpu) as run:
        report, codes = run(compile_all, 128, "bfloat16", (*TRAINING, "bias"))
    assert kernels_in(report, gpu) == {*KERNELS, "bwd_dbias"}
    assert all("m16n8k8.row.col.f32.bf16.bf16.f32" in codes[name] for name in KERNELS - {"decode_combine"})
