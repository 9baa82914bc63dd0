"""A T4 user's whole way, compiled for that card: convert to float16, fine-tune, generate. Nothing runs."""

import re
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxattn
from jaxattn.inference import loop, prefilling
from jaxattn.inference.generation import Request
from jaxattn.model.weights import FlatModel
from jaxattn_train import job as jobs
from jaxattn_train.command import parse_arguments
from jaxattn_train.compiling import state_shapes
from jaxattn_train.config import compiler_options
from jaxattn_train.data.batches import Batch
from tests.inference.tiny import LLAMA
from tests.kernels import absent_gpu
from tests.kernels.families import traced_passes
from tests.train.tiny import TEXT, as_users_run_it, command, write_llmc

pytestmark = pytest.mark.slow

Shape = jax.ShapeDtypeStruct
T4_BYTES = 15 * 2**30


@pytest.fixture(scope="module")
def on_t4():
    with absent_gpu.process_for("T4") as run:
        yield run


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t4")
    shape = jaxattn.GPTConfig(
        **LLAMA, vocab_size=256, context_length=512, num_layers=1, num_heads=2, num_kv_heads=1, width=128
    )
    with as_users_run_it():
        jaxattn.save(jaxattn.GPT(shape, rngs=nnx.Rngs(0), param_dtype="bfloat16"), folder / "saved")
    assert command("export", folder / "saved", folder / "bf16", "--dtype", "bfloat16").status == 0
    assert command("convert", folder / "bf16", folder / "fp16", "--dtype", "float16").status == 0
    return folder / "fp16"


def compile_on_the_card(jitted, *arguments, static=()):
    """The program, and the passes of attention that it holds. A fallback's warning is an error."""
    whole = jax.NamedSharding(jax.sharding.Mesh([jax.config.jax_default_device], ("x",)), jax.P())
    shapes = jax.tree.map(lambda x: Shape(x.shape, x.dtype, sharding=whole), arguments)
    with traced_passes("turing", "xla") as passes, warnings.catch_warnings():
        warnings.filterwarnings("error", "No fused kernel")
        program = jitted.lower(*shapes, *static).compile()
    kernels = set(re.findall(r"entry function '(\w+)' for 'sm_75'", absent_gpu.take_ptxas_report()))
    assert not re.search(r"\bbf16\[", program.as_text())
    return program, {x[:2] for x in passes}, " ".join(kernels)


def compile_training_step(words):
    with mock.patch.object(jobs, "available_devices", return_value=absent_gpu.devices("T4")):
        job = jobs.prepare(parse_arguments([*map(str, words), "--eval-tokens", "0", "--sample-tokens", "0"]))
    ids = Shape((job.config.batch_size, job.batches.length), jnp.int32)
    arguments = (
        state_shapes(job.learner),
        Batch(*[ids] * (4 if job.corpus.has_chats else 2)),
        Shape((2,), jnp.uint32),
        Shape((), jnp.int32),
    )
    step = jax.jit(job.learner.train_step, donate_argnums=0, compiler_options=compiler_options(job.config))
    program, *attention = compile_on_the_card(step, *arguments)
    memory = program.memory_analysis()
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    total = memory.argument_size_in_bytes + outputs + memory.temp_size_in_bytes
    return *attention, set(program.out_info[1]), job.learner.model.dtype, total


@pytest.mark.exhaustive
def test_a_converted_model_is_fine_tuned_in_float16_with_loss_scaling(on_t4, converted, tmp_path):
    (data := tmp_path / "text.txt").write_text(TEXT * 4)
    words = ["--init-from", converted, "--data", data, "--tokenizer", "bytes"]
    passes, kernels, metrics, dtype, _ = on_t4(compile_training_step, words)
    assert passes == {("turing", "forward"), ("turing", "backward")}
    assert all(f"turing_{name}" in kernels for name in ("forward", "bwd_dq", "bwd_dkdv"))
    assert dtype == jnp.float16
    assert {"loss_scale", "skipped"} <= metrics


def test_lora_on_chats_compiles_in_float16_with_loss_scaling(on_t4, converted, tmp_path):
    (data := tmp_path / "chats.jsonl").write_text('{"prompt": "a", "completion": "b"}')
    words = [
        "--init-from",
        converted,
        "--data",
        data,
        "--tokenizer",
        "bytes",
        "--lora.rank",
        8,
    ]
    passes, kernels, metrics, dtype, _ = on_t4(compile_training_step, words)
    assert passes == {("turing", "forward"), ("turing", "backward")}
    assert "cross_entropy" in kernels
    assert (dtype, {"loss_scale", "skipped"} <= metrics) == (jnp.float16, True)


def compile_generation(source):
    with jax.default_device(jax.devices("cpu")[0]):
        gpt = jaxattn.load(source, dtype="float16")
        cache = jax.eval_shape(lambda: jaxattn.KVCache.empty(gpt, batch=2, size=512))
        model, rules = FlatModel.of(gpt), Request.of(gpt.config, [[1]] * 2, 5).rules
    ids, prompts = np.zeros(2, np.int32), np.zeros((2, 64), np.int32)
    prefill = compile_on_the_card(prefilling._run_chunk, model, prompts, ids, cache, static=[64])
    rounds = compile_on_the_card(loop.run_round, model, loop.Rows(ids, ids > 0), cache, rules, ids[0], ids[0])
    return prefill[1:], rounds[1:]


def test_a_converted_model_generates_through_the_turing_kernels(on_t4, converted):
    (prefill, prefill_kernels), (rounds, loop_kernels) = on_t4(compile_generation, converted)
    assert (prefill, rounds) == ({("turing", "forward")}, {("turing", "decode")})
    assert "turing_forward" in prefill_kernels
    assert "turing_decode" in loop_kernels


@pytest.mark.exhaustive
def test_gpt2_trains_at_a_context_of_8192_within_the_cards_memory(on_t4, tmp_path):
    write_llmc(data := tmp_path / "tokens.bin", np.arange(20000) * 50256 // 19999)
    words = ["gpt2-124m", "--data", data, "--tokenizer", "None", "--model.vocab-size", 50257]
    passes, *_, total = on_t4(
        compile_training_step, [*words, "--batch-size", 1, "--model.context-length", 8192]
    )
    print(f"{total / 2**30:.2f} GiB")
    assert passes == {("turing", "forward"), ("turing", "backward")}
    assert 12 * 124e6 < total < T4_BYTES  # the weights and AdamW's moments alone take the first
