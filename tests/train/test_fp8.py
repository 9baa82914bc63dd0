"""`--matmul-dtype fp8`. Without a GPU the products are emulated, or only compiled."""

import dataclasses
import re

import jax
import numpy as np
import pytest

from jaxattn.hardware import hardware_with
from jaxattn_train import job
from jaxattn_train.utilisation import operations_per_token
from tests.kernels import absent_gpu
from tests.kernels.conftest import need_a_card
from tests.train.test_absent_gpus import compile_step
from tests.train.test_sharded_step import GPT2, KEY, learner_on, random_weights, uneven_batch
from tests.train.tiny import TinyRun, as_users_run_it, metrics_of, run_process

FP8 = ("--matmul-dtype", "fp8")


def test_what_cannot_run_in_fp8_is_refused(run, monkeypatch):
    assert "go with bfloat16, not float16" in run.refusal(*FP8, "--dtype", "float16")
    assert "LoRA has no fp8" in run.refusal(*FP8, "--lora.rank", 2, "--init-from", "nowhere")
    assert "multiples of 16" in run.refusal(*FP8, "--model.width", 24)
    monkeypatch.setattr(job, "current_hardware", lambda: hardware_with((8, 0)))
    assert re.search(r"capability 8\.9 or more.*capability 8\.0", run.refusal(*FP8))


def test_an_operation_in_fp8_counts_half():
    assert operations_per_token(GPT2, 8) - operations_per_token(GPT2, 8, fp8=True) == 3 * (12 * 16 + 11) * 16
    on_chats = operations_per_token(GPT2, 8, fp8=True, sparse=True)
    assert on_chats - operations_per_token(GPT2, 8, fp8=True) == 3 * 11 * 16
    sparse = dataclasses.replace(GPT2, num_experts=4, experts_per_token=2, expert_width=16)
    saved = operations_per_token(sparse, 8) - operations_per_token(sparse, 8, fp8=True)
    assert saved == pytest.approx(3 * (4 * 16 + 11) * 16 + 2 * 2 * 2 * 16 * 16, abs=2)


@pytest.mark.exhaustive
def test_a_run_learns_resumes_to_the_bit_and_goes_on_in_bfloat16(run, tmp_path):
    assert "fp8, emulated, for 3,072 parameters and the head" in run.train(*FP8).out
    for name in ("plain", "broken"):
        (tmp_path / name).mkdir()
    plain, broken = TinyRun(tmp_path / "plain", "--dtype", "bfloat16"), TinyRun(tmp_path / "broken", *FP8)
    plain.train()
    assert 0 < abs(run.rows()[-1]["loss"] / plain.rows()[-1]["loss"] - 1) < 0.02
    broken.train("--steps", 10)
    broken.train()
    assert broken.rows() == run.rows()
    assert "matmul_dtype: was 'fp8', now None" in run.train("--steps", 21, "--dtype", "bfloat16").out


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{}, {"fsdp": True, "remat": True}, {"parts": 2}], ids=str)
def test_a_mesh_gives_the_gradient_of_one_device_and_validation_is_in_bfloat16(options):
    shape, batch = dataclasses.replace(GPT2, attention_dropout=None), uneven_batch()
    weights, plain = random_weights(shape), learner_on(shape, 2, 1, dtype="bfloat16", **options)
    sharded = dataclasses.replace(plain, fp8=True)
    alone = dataclasses.replace(sharded, placement=None, remat=False, accumulation_steps=1)
    with as_users_run_it():
        placed = plain.placement.place(weights), plain.placement.place_batch(batch, len(batch.tokens))
        in_16_bits, got = (jax.jit(x.losses_and_grads)(*placed, KEY)[1] for x in (plain, sharded))
        wanted = jax.jit(alone.losses_and_grads)(weights, batch, KEY)[1]
        assert "f8" not in jax.jit(sharded.evaluate).lower(*placed).as_text()

    def error(grads):
        pairs = [(np.asarray(grads[name]), np.asarray(wanted[name])) for name in wanted]
        return np.sqrt(sum(((x - y) ** 2).sum() for x, y in pairs) / sum((y**2).sum() for _, y in pairs))

    assert error(got) < 0.01
    assert error(in_16_bits) > 0.05


@pytest.mark.exhaustive
@pytest.mark.parametrize(("count", "flags", "products"), [(1, "--remat", 18), (2, "--tensor-parallel 2", 15)])
def test_on_h100s_every_product_of_a_block_and_of_the_head_is_in_fp8(count, flags, products):
    with absent_gpu.process_for("H100") as run:
        lines, text, ptxas = run(compile_step, "H100", count, f"--matmul-dtype fp8 --model.width 256 {flags}")
    assert "fp8 for 786,432 parameters" in lines
    assert text.count('custom_call_target="__cublas$lt$matmul$f8"') == products
    assert "fp8_cast" in ptxas
    assert "activation_" not in ptxas


@pytest.mark.exhaustive
def test_with_experts_shards_of_the_tensor_axis_learn_alike(run, tmp_path):
    flags = *FP8, "--steps", 5, "--model.num-experts", 4, "--model.shared-expert-width", 32
    assert "for 10,240 parameters" in run.train(*flags).out
    run.train(*flags, "--tensor-parallel", 2, "--out", tmp_path / "split")
    losses = ([row["loss"] for row in rows] for rows in (metrics_of(tmp_path / "split"), run.rows()))
    np.testing.assert_allclose(*losses, rtol=0.01)


@pytest.mark.gpu
def test_on_the_card_the_loss_follows_that_in_bfloat16(tmp_path):
    """The MLP's arrays are large enough for their scales to be guessed."""
    need_a_card((8, 9))
    sizes = "--model.num-layers 2 --model.width 512 --model.num-heads 8 --model.context-length 512"
    common = f"train --data pydoc {sizes} --batch-size 16 --steps 200 --no-save --sample-tokens 0".split()
    losses = []
    for name, flags in (("plain", ()), ("fp8", FP8)):
        run_process(*common, *flags, "--out", tmp_path / name, JAX_PLATFORMS="cuda")
        losses.append(np.mean([row["loss"] for row in metrics_of(tmp_path / name)[-20:]]))
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
