"""Whole training steps compile for cards that are not here. Nothing runs."""

import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from jaxattn_train import job as jobs
from jaxattn_train.command import parse_arguments
from jaxattn_train.compiling import state_shapes
from jaxattn_train.data.batches import Batch
from jaxattn_train.distributed.placement import BATCH_SPEC
from tests.kernels import absent_gpu
from tests.train.tiny import exhaustive

pytestmark = pytest.mark.slow

SMALL = "--model.num-layers 1 --model.num-heads 2 --model.context-length 512 --batch-size 2 --eval-tokens 0"


def compile_step(gpu, count, flags):
    """Return the start-up lines and the compiled program's text."""
    with mock.patch.object(jobs, "available_devices", return_value=absent_gpu.devices(gpu, count)):
        job = jobs.prepare(parse_arguments(f"{SMALL} {flags}".split()))
    lines = []
    jax.eval_shape(lambda: lines.append(str(job)))  # traced, since no array can be made on such a device

    learner, placement = job.learner, job.learner.placement
    state = state_shapes(learner)
    ids = jax.ShapeDtypeStruct((2, 512), jnp.int32, sharding=jax.NamedSharding(placement.mesh, BATCH_SPEC))
    key = jax.ShapeDtypeStruct((2,), jnp.uint32, sharding=placement.everywhere)
    program = absent_gpu.compile_program(
        learner.train_step, state, Batch(ids, ids, ids), key, key.update(shape=())
    )
    return lines[0], program.as_text(), absent_gpu.take_ptxas_report()


def test_two_t4s_get_float16_with_loss_scaling_and_the_ring_compiles():
    with absent_gpu.process_for("T4") as run:
        lines, text, ptxas = run(compile_step, "T4", 2, "--context-parallel 2")
    assert re.search(r"dtype +float16, with loss scaling \(.* capability 7\.5, and bf16 needs 8\.0\)", lines)
    assert re.search(r"mesh +2 of 2 devices: 1 \(data\) x 2 \(context\), ring", lines)
    assert re.search(r"column_sum\w*' for 'sm_75", ptxas)
    assert re.search(r"attention +turing attention on T4", lines)
    assert re.search(r"turing\w*forward\w*' for 'sm_75", ptxas)
    assert "collective-permute" in text
    assert "all-gather" not in text
    assert "bf16[" not in text
    sums = re.findall(r"= (.*) all-reduce(?:-start)?\(", text)
    assert sums
    assert not any("f16[" in shapes for shapes in sums)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("gpu", "kernel"), [("H100", "attention_bwd"), ("T4", "turing")])
def test_tensor_shards_run_the_kernels_and_exchange_only_what_they_must(gpu, kernel):
    with absent_gpu.process_for(gpu) as run:
        lines, text, ptxas = run(compile_step, gpu, 2, "--tensor-parallel 2")
    assert "x 2 (tensor)" in lines
    assert all(name in ptxas for name in (kernel, "norm", "activat"))
    found = re.findall(r"= (.*?) (all-\w+|reduce-scatter|collective-permute)(?:-start)?\(", text)
    sizes = {
        (kind, math.prod(map(int, re.findall(r"\d+", shape))))
        for shapes, kind in found
        for shape in re.findall(r"\[([\d,]*)\]", shapes)
    }
    # XLA joins the loss and the parts of the gradient's norm, also to the whole weights' gradients.
    whole = (512 + 8) * 128  # the positions, three norms with biases, and two other biases
    found = {(kind, size - size % 128) for kind, size in sizes if size > 8}
    assert found == {("all-reduce", 1024 * 128), ("all-gather", 2 * 1024), ("all-reduce", whole)}


@pytest.mark.parametrize("remat", [True, exhaustive(False)])
def test_remat_on_h100s_computes_the_projections_again_but_not_attention(remat):
    with absent_gpu.process_for("H100") as run:
        _, text, _ = run(compile_step, "H100", 2, "--fsdp" + " --remat" * remat)
    kernels = [line for line in text.splitlines() if 'custom_call_target="mosaic_gpu' in line]
    results = [line.partition("custom-call(")[0] for line in kernels]
    assert sum("bf16[1,512,2,64]" in x and "f32[1,2,512]" in x for x in results) == 1  # out and lse
    if remat:
        assert re.search(r"rematted_computation\S*/dot_general", text)
        assert re.search(r"rematted_computation\S*/all_gather", text)
    else:
        assert "rematted_computation" not in text
