"""`--dry-run`: its estimate against the compiler's count and measured peaks, and the flags that it finds."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.hardware import current_hardware, hardware_with, tracing_for
from jaxattn.utils import hub
from jaxattn_train import job, trainer
from jaxattn_train.cards import GIB, choose_cards, planning_for
from jaxattn_train.command import parse_arguments
from jaxattn_train.compiling import state_shapes
from jaxattn_train.config import compiler_options
from jaxattn_train.data.batches import Batch
from jaxattn_train.distributed.placement import BATCH_SPEC
from jaxattn_train.live_arrays import peak_bytes
from jaxattn_train.memory import Subject, device_bytes
from tests.kernels import absent_gpu
from tests.train.tiny import as_users_run_it, command, exhaustive, write_llmc

LLAMA = Path(__file__).parents[1] / "tuning" / "samples" / "llama"
# In plain JAX, which traces fastest.
SMALL = "gpt2-124m --model.num-layers 1 --implementation xla"
SHAPE_8B = {
    **{"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 8192, "num_hidden_layers": 32},
    **{"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8},
}


def dry_run(flags, status=0):
    result = command("train", *flags.split(), "--dry-run")
    assert result.status == status, result.out + result.err
    return result.out + result.err


def row(text, name):
    return float(re.search(rf"^  {name} .* ([\d.]+)$", text, re.MULTILINE)[1])


def footprint(flags, measure):
    config = parse_arguments([*flags.split(), "--dry-run"])
    with as_users_run_it(), planning_for((cards := choose_cards(config)).hardware):
        return measure(Subject.of(config).footprint(config, cards.devices))


@pytest.fixture
def config_of_8b(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(SHAPE_8B))
    return path


def with_dead_code(x):
    jnp.tile(x, (4, 4)) @ jnp.tile(x, (4, 4))
    return (x @ x) @ x


def in_a_loop(x):
    return jax.lax.scan(lambda y, _: (((y @ x) @ x) @ x, None), x @ x, length=5)[0] @ x


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (lambda x: jnp.tanh(2 * x) + x, 0),  # one fusion, into the argument's place
        (lambda x: (((x @ x) @ x) @ x) @ x, 2),  # each product frees the one before it
        (lambda x: jnp.tanh(x) @ x, 1),  # a product reads from memory
        (lambda x: jax.jit(lambda y: y.T @ y)(x).reshape(x.shape) @ x, 1),
        (with_dead_code, 1),
        (in_a_loop, 3),  # the carry, and two in the body
    ],
)
def test_the_arrays_that_a_program_holds(function, arrays):
    x = jax.ShapeDtypeStruct((64, 64), jnp.float32)
    assert peak_bytes(jax.make_jaxpr(function)(x).jaxpr) == arrays * 4 * 64 * 64


def test_a_trace_for_one_card_is_not_taken_for_another():
    here, seen = current_hardware(), []
    traced = jax.jit(lambda: seen.append(current_hardware().capability))
    for capability in ((7, 5), (9, 0)):
        with tracing_for(hardware_with(capability)):
            traced.eval_shape()
    assert seen == [(7, 5), (9, 0)]
    assert current_hardware() == here


def test_the_flags_that_it_finds_are_the_least_that_fit(tmp_path):
    flags = f"{SMALL} --card t4 --card-memory 5.5 --batch-size 4 --out {tmp_path / 'run'}"
    text = dry_run(flags)
    assert "dtype      float16" in text
    assert row(text, "trained weights") == round(4 * 46_473_216 / GIB, 2)
    assert row(text, "JAX may use 92% of") == 5.06
    assert text.endswith("It fits.\n")
    text = dry_run(f"{flags} --batch-size 32 --card-memory 4")
    assert "It does not fit." in text
    parts, peak = re.search(r"It fits with: --accumulation-steps (\d+) \(a peak of (\S+) GiB", text).groups()
    half = footprint(f"{flags} --batch-size 32 --accumulation-steps {int(parts) // 2}", lambda x: x.peak)
    assert float(peak) <= 0.9 * 0.92 * 4 < half / GIB
    assert not list(tmp_path.iterdir())


@pytest.mark.exhaustive
def test_the_lora_that_it_suggests_goes_without_fp8_products(config_of_8b):
    config_of_8b.write_text(json.dumps(SHAPE_8B | {"num_hidden_layers": 4}))
    text = dry_run(f"--init-from {config_of_8b} --card L4 --matmul-dtype fp8")
    assert re.search(r"It would fit with: --matmul-dtype None .*--lora\.rank 16", text)


def test_the_peaks_outside_the_step():
    def sizes(run):
        return device_bytes(run.learner.trained), device_bytes(run.state.weights), run.start, run.sample

    whole, own, start, sample = footprint(f"{SMALL} --card T4 --devices 8 --fsdp", sizes)
    assert own == pytest.approx(whole / 8, rel=0.01)
    assert start == sample == whole + own
    assert footprint(f"--init-from {LLAMA} --card T4 --devices 2 --fsdp --sample-tokens 0", sizes)[2:] == (
        0,
        0,
    )


def test_fsdp_scatters_each_blocks_gradients_before_the_backward_pass_ends():
    flags = f"{SMALL} --model.num-layers 8 --model.vocab-size 256 --sequence-length 16 --batch-size 8"
    held, whole = footprint(
        f"{flags} --card H100 --devices 8 --fsdp --remat",
        lambda run: (run.temporaries, device_bytes(run.learner.trained)),
    )
    assert held < whole / 2


def test_the_sample_takes_no_second_copy_of_weights_that_are_whole(run):
    with as_users_run_it():
        prepared = job.prepare(parse_arguments([*map(str, run.argv[1:]), "--remat", "--sample-tokens", "1"]))
        shapes = prepared.learner.trained
        weights = prepared.place({name: np.zeros(x.shape, x.dtype) for name, x in shapes.items()})
        with mock.patch.object(trainer, "sample_text", return_value="") as sample:
            trainer._sample(prepared, weights)
    for name, taken in sample.call_args.args[2].items():
        assert taken.unsafe_buffer_pointer() == weights[name].unsafe_buffer_pointer()


def test_of_a_hub_id_only_the_config_is_fetched():
    def state(source):
        flags = f"--init-from {source} --lora.rank 4 --quantize int8 --card T4"
        return footprint(flags, lambda run: run.state)

    with mock.patch.object(hub, "download", return_value=LLAMA) as download:
        assert state("some/model") == state(LLAMA)
    download.assert_called_once_with("some/model", ["config.json"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--card V100", "it must be one of T4, "),
        ("--card-memory 0", "card_memory is 0"),
        ("--matmul-dtype fp8 --model.width 24", "multiples of 16"),
        ("--card T4 --devices 4 --context-parallel 3", "--context-parallel 2 or 4"),
        ("--card T4 --data {folder}/tokens.bin", "--model.vocab-size"),
        ("--card T4 --init-from {folder}/config.json", "Name a folder that holds the model"),
    ],
)
def test_what_it_refuses(flags, message, tmp_path):
    write_llmc(tmp_path / "tokens.bin", range(1000))
    (tmp_path / "config.json").write_text(json.dumps(SHAPE_8B | {"quantization_config": {}}))
    assert message in dry_run(flags.format(folder=tmp_path), status=2)


def test_a_real_run_refuses_its_flags(run):
    assert "are for --dry-run" in run.refusal("--devices", 2)


def test_the_users_share_of_the_card_holds(monkeypatch):
    config = parse_arguments(["--dry-run", "--card", "A100", "--card-memory", "40"])
    monkeypatch.delenv("XLA_CLIENT_MEM_FRACTION", raising=False)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".5")
    assert choose_cards(config).limit == 20 * GIB
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "half")
    assert "must be a share" in dry_run("--card T4", status=2)


@pytest.mark.parametrize(
    ("flags", "measured"),
    [
        ("gpt2-124m", 14.2),
        exhaustive("gpt2-124m --dtype float16", 15.4),
        exhaustive("llama-1b", 40.2),
        exhaustive("gpt2-xl", 41.0),
        exhaustive("--init-from {} --lora.rank 16 --batch-size 2 --sequence-length 4096", 47.1),
    ],
)
def test_it_is_within_a_tenth_of_the_peaks_in_the_docs(flags, measured, config_of_8b):
    text = dry_run(f"{flags.format(config_of_8b)} --accumulation-steps 1 --card H100")
    assert row(text, "peak") == pytest.approx(measured, rel=0.1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("--model.num-layers 8 --batch-size 1 --card-memory 14", ["It fits with: --remat ("]),
        ("--batch-size 4 --sequence-length 512 --devices 4 --card-memory 9", ["It fits with: --fsdp ("]),
        ("--batch-size 1 --devices 2 --card-memory 9", ["It fits with: --tensor-parallel 2"]),
        ("--batch-size 4 --sequence-length 512 --card-memory 5", ["No flags", "--fsdp", "--devices"]),
        ("--card-memory 1", ["No flags", "float32 weights must fit one card"]),
    ],
)
def test_each_kind_of_advice(flags, wanted):
    flags = f"llama-1b --model.num-layers 8 --model.vocab-size 8192 --card H100 {flags}"
    text = dry_run(flags)
    assert all(words in text for words in wanted), text
    for found, peak in re.findall(r"with: (.*) \(a peak of (\S+) GiB", text):
        followed = dry_run(f"{flags} {found}")
        assert followed.endswith("It fits.\n")
        assert row(followed, "peak") == float(peak)


@pytest.mark.exhaustive
def test_lora_and_quantising_are_the_last_resort(config_of_8b):
    config_of_8b.write_text(json.dumps(SHAPE_8B | {"num_hidden_layers": 8, "vocab_size": 8192}))
    with mock.patch("jaxattn_train.dry_run._MOST_DEVICES", 1):
        text = dry_run(f"--init-from {config_of_8b} --card T4 --card-memory 3.5")
    assert re.search(r"It would fit with: --quantize int8 .*--lora.rank 16", text), text


@pytest.mark.exhaustive
def test_it_needs_no_cuda_plugin():
    words = [sys.executable, "-m", "jaxattn", "train", "--dry-run", "--card", "A100"]
    assert subprocess.run(words, capture_output=True, text=True, check=True).stdout.endswith("It fits.\n")


def compilers_count(flags):
    config = parse_arguments([*flags.split(), "--dry-run"])
    with mock.patch.object(job, "available_devices", return_value=absent_gpu.devices("H100", config.devices)):
        learner = (prepared := job.prepare(config)).learner
    state, placement = state_shapes(learner), learner.placement
    rows = jax.NamedSharding(placement.mesh, BATCH_SPEC)
    ids = jax.ShapeDtypeStruct((config.batch_size, prepared.batches.length), jnp.int32, sharding=rows)
    key = jax.ShapeDtypeStruct((2,), jnp.uint32, sharding=placement.everywhere)
    step = jax.jit(
        learner.train_step,
        donate_argnums=0,
        out_shardings=(placement.shardings(state), placement.everywhere),
        compiler_options=compiler_options(config),
    )
    memory = step.lower(state, Batch(ids, ids, ids), key, key.update(shape=())).compile().memory_analysis()
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "flags",
    [
        "--devices 1 --remat",
        "--devices 4 --tensor-parallel 4",
        "--devices 2 --fsdp",
        "--devices 2 --matmul-dtype fp8",
    ],
)
def test_it_is_within_a_tenth_of_the_compilers_count(flags):
    flags = (
        f"llama-1b --model.num-layers 2 --data pydoc --tokenizer bytes --eval-tokens 0 --card H100 {flags}"
    )
    with absent_gpu.process_for("H100") as run:
        counted = run(compilers_count, flags)
    assert footprint(flags, lambda x: x.step) == pytest.approx(counted, rel=0.1)


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("preset", ["gpt2-124m", "modern-124m", "llama-1b", "gpt2-xl"])
def test_it_is_within_a_tenth_of_a_real_runs_peak(preset, tmp_path):
    vocabulary = 128256 if preset == "llama-1b" else 50257
    flags = f"{preset} --data pydoc --tokenizer bytes --model.vocab-size {vocabulary} --data-parallel 1"
    flags += f" --steps 3 --no-save --sample-tokens 1 --out {tmp_path / 'run'}"
    as_a_user = {name: value for name, value in os.environ.items() if not name.startswith("XLA_")}

    def train(*more):
        words = [sys.executable, "-m", "jaxattn", "train", *flags.split(), *more]
        return subprocess.run(words, env=as_a_user, stdout=subprocess.PIPE, text=True, check=True).stdout

    if "It fits." not in (plan := train("--dry-run")):
        pytest.skip("needs a larger card")
    measured = float(re.search(r"peak memory ([\d.]+) GiB", train())[1])
    print(f"{preset}: estimated {row(plan, 'peak')} GiB, measured {measured}")
    assert row(plan, "peak") == pytest.approx(measured, rel=0.1)
