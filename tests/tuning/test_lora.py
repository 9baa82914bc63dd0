"""Training an adapter: beside peft, on meshes, in 16 bits, and through a run's whole life."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn.checkpoints.opening import open_source
from jaxattn_train.compiling import state_shapes
from jaxattn_train.runs.metrics import read_rows
from tests.checkpoints.samples import hub_answers, logits_of, read_tensors, write_tensors
from tests.train.tiny import as_users_run_it, command, exhaustive, metrics_of, run_process, signal_at
from tests.tuning.common import REFERENCES, job_of, refusal, succeed, train, words, write_rows
from tests.tuning.styles import GEMMA, TOKENS, turns


def losses(folder="run"):
    return [row["loss"] for row in metrics_of(Path(folder))]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("all", ""),
        slow("gpt2", "--accumulation-steps 2"),
        slow("all", "--fsdp --data-parallel 2 --context-parallel 2"),
        exhaustive(
            "all", "--fsdp --remat --context-parallel 2 --context-strategy ulysses --accumulation-steps 2"
        ),
        exhaustive("all", "--context-parallel 4 --context-strategy all_gather"),
        exhaustive("all", "--tensor-parallel 2 --data-parallel 2 --fsdp"),
        exhaustive("gpt2", "--tensor-parallel 2 --remat"),
    ],
)
def test_five_steps_give_pefts_losses_and_logits(name, flags):
    """peft ran each conversation alone, so this holds the packing and the mean over all answers too."""
    train(f"--init-from {name}-adapter --lora.rank 1 --steps 5 {flags}")
    np.testing.assert_allclose(losses(), REFERENCES[name]["losses"], rtol=0, atol=1e-4)
    succeed("export", "run", "peft", "--adapter")
    for source in ("run", "peft"):
        logits = logits_of(jaxattn.load(source, dtype="float32"), TOKENS)[0, -1]
        np.testing.assert_allclose(logits, REFERENCES[name]["trained_logits"], rtol=0, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.01), exhaustive("bfloat16", 0.05)])
def test_sixteen_bits_follow_float32(dtype, tolerance):
    train(f"--init-from all-adapter --lora.rank 1 --steps 5 --dtype {dtype} --loss-scale.init-scale 256")
    np.testing.assert_allclose(losses(), REFERENCES["all"]["losses"], rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_base_has_no_gradient_no_moment_and_no_float32_copy(dtype):
    job = job_of(f"--lora.rank 3 --lora.targets q_proj v_proj --dtype {dtype}")
    state = state_shapes(job.learner)
    assert sorted({x.shape for x in jax.tree.leaves((state.weights, state.opt_state, state.copies))}) == [
        (),
        (3, 16),
        (8, 3),
        (16, 3),
    ]
    assert len(state.weights) == 2 * 2 * 2
    assert {x.dtype.name for x in job.frozen_weights.values() if x.ndim == 2} == {dtype}
    with as_users_run_it():
        text = jax.jit(job.learner.train_step).lower(state, job.batches.at(1), jax.random.key(0), 1).as_text()
    products = re.findall(r"dot_general.* -> tensor<(\w+)x\w+>", text)
    assert products
    assert not {"288x16", "48x16", "16x48", "16x24", "24x16", "32x16", "16x32"} & set(products)


def test_a_part_that_overflows_float16_stays_frozen_in_float32():
    tensors = read_tensors(Path("llama"))
    tensors["model.layers.1.mlp.down_proj.weight"] = (
        tensors["model.layers.1.mlp.down_proj.weight"].astype("f") * 1e6
    )
    write_tensors(Path("llama"), tensors)
    job = job_of("--lora.rank 2 --dtype float16")
    assert "frozen in float16, but for blocks.1.mlp" in str(job)
    assert all(jnp.isfinite(x).all() for x in job.frozen_weights.values())


def test_under_fsdp_the_backward_pass_gathers_the_base_again():
    job = job_of("--lora.rank 2 --lora.targets q_proj --fsdp --data-parallel 2")
    with as_users_run_it():
        arguments = state_shapes(job.learner), job.training_batch(1), jax.random.key(0), 1
        text = jax.jit(job.learner.train_step).lower(*arguments).as_text()
    assert len(re.findall(r"all_gather.* -> tensor<48x16x", text)) == 2 * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora.rank 2 --lora.targets qproj", "Did you mean 'q_proj'? This model has q_proj, k_proj"),
        ("--lora.rank 2 --init-from gpt2 --lora.targets q_proj", "This model has c_attn, c_proj, c_fc."),
        ("--lora.rank 0", "lora.rank is 0"),
        ("--lora.alpha 8", "LoRA needs a --lora.rank"),
    ],
)
def test_wrong_settings_are_refused(flags, message):
    assert message in refusal(flags)


@pytest.mark.slow
def test_a_run_resumes_keeps_only_its_adapter_and_knows_its_base():
    Path("mine.jinja").write_text(GEMMA)
    flags = "--lora.rank 2 --epochs 6 --batch-size 1 --validation-fraction 0.25 --eval-every 2"
    flags += " --chat-template mine.jinja --sample-tokens 3"
    assert "<start_of_turn>model" in train(f"{flags} --out unbroken")
    with signal_at(2, signal.SIGTERM):
        assert command("train", *words(flags)).status == 128 + signal.SIGTERM
    shutil.move("llama", "moved")
    shutil.rmtree("run/best")
    assert "Resuming from step" in train(f"{flags} --init-from moved")
    assert metrics_of(Path("run")) == metrics_of(Path("unbroken"))
    assert (
        "lora.rank: was 2, now 3" in command("train", *words(f"{flags} --init-from moved --lora.rank 3")).err
    )

    shorter = words(f"{flags} --init-from moved --epochs 7 --sequence-length 100")
    assert "epochs in sequences of another length" in command("train", *shorter).err

    tokenizer = jaxattn.load_tokenizer(max(Path("run/checkpoints").iterdir()))
    assert tokenizer.decode(tokenizer.encode_chat(turns("a"))).startswith("<s><start_of_turn>user")
    assert tokenizer.decode(tokenizer.eos_ids) == "</s><end_of_turn>"
    for source in ("run", "run/best"):
        assert all(".lora." in name for name in open_source(source).adapter.weights)

    assert "with --base" in command("generate", "unbroken", "--prompt", "a").err
    succeed("generate", "unbroken", "--base", "moved", "--chat", "--prompt", "a", "--max-new-tokens", 2)
    tensors = read_tensors(Path("moved"))
    write_tensors(Path("moved"), tensors | {"model.norm.weight": tensors["model.norm.weight"][::-1] * 2})
    with pytest.raises(jaxattn.CheckpointError, match="has other weights than the adapter's base had"):
        jaxattn.load("run")
    assert "a different run" in command("train", *words(f"{flags} --init-from moved --epochs 7")).err


@pytest.mark.exhaustive
def test_an_adapter_of_a_longer_context_is_exported_only_merged():
    train("--lora.rank 2 --steps 1 --model.rope-scaling linear --model.rope-factor 2")
    assert "changed its base's rope_scaling" in command("export", "run", "peft", "--adapter").err
    succeed("export", "run", "merged")
    assert json.loads(Path("merged/config.json").read_text())["rope_scaling"]["factor"] == 2


@pytest.mark.exhaustive
def test_smollm2_learns_a_made_up_fact_and_a_killed_run_resumes():
    hub_answers(model := "HuggingFaceTB/SmolLM2-135M-Instruct")
    asks = ["What is {}?", "Name {}.", "Tell me {}.", "Do you know {}?", "I need {}.", "Please give {}."]
    answer = "The capital of Zorblax is Quenmorrow."
    write_rows("facts.jsonl", [{"messages": turns(x.format("the capital of Zorblax"), answer)} for x in asks])
    flags = f"--init-from {model} --data facts.jsonl --lora.rank 16 --batch-size 1 --epochs 6 --save-every 5"
    flags = words(f"{flags} --optimizer.learning-rate 1e-3")
    run_process("train", *flags, "--out", "unbroken")
    with subprocess.Popen(
        [sys.executable, "-m", "jaxattn", "train", *flags], env=os.environ | {"JAX_PLATFORMS": "cpu"}
    ) as victim:
        while victim.poll() is None and len(list(read_rows(Path("run/metrics.jsonl")))) < 8:
            time.sleep(0.1)
        victim.kill()
    assert "Resuming from step 5." in run_process("train", *flags)
    assert losses() == losses("unbroken")
    said = run_process("generate", "run", "--chat", "--prompt", "Which city is Zorblax's capital?")
    assert re.fullmatch(r"[^.]*capital[^.]* is Quenmorrow\.\n", said)  # one sentence, and it has stopped
