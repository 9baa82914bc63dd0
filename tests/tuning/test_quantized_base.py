"""LoRA over a quantised base."""

import dataclasses
import re
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn.checkpoints.adapters import Adapter, LoRA, Record, merged
from jaxattn.checkpoints.opening import open_source
from jaxattn.checkpoints.quantized.rounding import rounded
from jaxattn.checkpoints.reporting import describe_source
from jaxattn.checkpoints.source import Weight
from jaxattn.model.lora import is_factor
from jaxattn.model.quantized import coded_weights
from jaxattn.model.weights import named_weights, with_weights
from tests.checkpoints.samples import further, logits_of
from tests.checkpoints.test_quantized_layouts import CASES, ORDERED
from tests.train.tiny import TEXT, as_users_run_it, command, exhaustive, metrics_of, signal_at
from tests.tuning.common import job_of, succeed, train, words
from tests.tuning.styles import TOKENS
from tests.tuning.test_lora import losses

OTHERS = "--data text.txt --tokenizer characters --sequence-length 32"


@pytest.fixture(autouse=True)
def _text(_among_the_samples):
    Path("text.txt").write_text(TEXT)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("source", "scheme", "flags"),
    [
        ("llama", "int8", ""),
        ("llama", "int8", "--tensor-parallel 2 --data-parallel 2 --fsdp"),
        ("llama", "fp8", "--fsdp --remat --data-parallel 2"),
        (CASES / ORDERED / "model", None, OTHERS),
        (CASES / "compressed_w8a8" / "model", "int4", f"{OTHERS} --fsdp --data-parallel 2"),
    ],
)
def test_it_learns_as_over_the_dequantised_base(source, scheme, flags):
    rounding, tokens = ["--quantize", scheme] if scheme else [], np.array(TOKENS) % 53
    succeed("convert", source, "small", *rounding)
    succeed("export", "small", "wide", "--dtype", "float32")
    flags += " --lora.rank 2 --steps 4"
    train(f"--init-from wide {flags} --out plain")
    train(f"--init-from {source} {flags} {' '.join(rounding)}")
    np.testing.assert_allclose(losses(), losses("plain"), rtol=0, atol=1e-4)

    model, wanted = jaxattn.load("run"), logits_of(jaxattn.load("plain"), tokens)
    assert coded_weights(model).keys() == coded_weights(jaxattn.load("small")).keys()
    succeed("export", "run", "merged", "--dtype", "float32")
    assert "dequantised to float32" in succeed("convert", "run", "converted")
    for other in (model, jaxattn.load("merged"), jaxattn.load("converted")):
        np.testing.assert_allclose(logits_of(other, tokens), wanted, rtol=0, atol=2e-4)
    with pytest.raises(jaxattn.InputError, match="adapter beside its quantised weights"):
        jaxattn.save(model, "saved")


@pytest.mark.parametrize(
    ("case", "scheme"),
    [
        (ORDERED, "int4"),
        further("compressed_w4a16", "int4"),
        further("compressed_w8a8", "int8"),
        further("fp8_deepseek_blocks", "fp8"),
        *(further(None, scheme) for scheme in ("int4", "int8", "fp8")),
    ],
)
def test_rounding_again_keeps_an_update_that_is_far_below_a_step(case, scheme):
    base, rng = open_source(CASES / (case or "compressed_w8a8") / "model"), np.random.default_rng(0)
    if case is None:  # rounded here, as by `train --quantize`
        plain = {name: Weight.of(name, x.read(np.float32)) for name, x in base.weights.items()}
        base = dataclasses.replace(base, weights=plain)
    record = Record(LoRA(1, 1.0), "base", None, None if case else scheme)
    size = {"int4": 0.03, "fp8": 0.005, "int8": 0.003}[scheme] ** 0.5
    size *= np.std(base.weights["blocks.0.attention.output.weight"].read(np.float32)) ** 0.5
    shapes = record.lora.shapes(base.config).items()
    factors = {name: Weight.of(name, np.float32(rng.choice([-size, size], x))) for name, x in shapes}
    source = merged(base, Adapter(base.config, factors, record=record))
    assert f" and {scheme}" in describe_source(source)
    again, kept, whole = rounded(source, scheme, errors := {}), 0, 0
    for name in (name for name in source.frozen.packed if source.weights[name].updates):
        before, exact, after = (x.weights[name].read(np.float32) for x in (source.frozen, source, again))
        assert again.packed[name].form == source.frozen.packed[name].form
        assert errors[name] == pytest.approx(np.linalg.norm(after - exact) / np.linalg.norm(exact), 1e-3)
        np.testing.assert_array_equal(again.weights[name].read(np.float32), after)
        kept, whole = kept + np.vdot(after - before, exact - before), whole + np.square(exact - before).sum()
    assert kept / whole == pytest.approx(1, abs=0.1)  # rounding to nearest keeps next to nothing


@pytest.mark.exhaustive
def test_convert_scores_the_merged_model_that_it_wrote():
    train("--lora.rank 2 --steps 4 --quantize int8")
    Path("text.txt").write_text(TEXT[:200])
    report = succeed("convert", "run", "small", "--quantize", "int8", "--perplexity", "text.txt")
    before, after = (succeed("perplexity", x, "--data", "text.txt").split()[1] for x in ("run", "small"))
    assert before != after
    assert re.findall(r"Perplexity (\S+)", report) == [before, after]
    assert "undo the adapter" not in report
    for name in ("convert", "export"):
        assert "undo the adapter" in succeed(name, "run", f"by-{name}")


@pytest.mark.exhaustive
def test_a_run_resumes_only_with_the_same_rounding():
    flags = (
        "--lora.rank 2 --steps 5 --validation-fraction 0.25 --eval-every 2 --sample-tokens 3 --dtype float16"
    )
    assert "frozen in int8 and float16" in train(f"{flags} --quantize int8 --out unbroken")
    with signal_at(2, signal.SIGTERM):
        assert command("train", *words(f"{flags} --quantize int8")).status == 128 + signal.SIGTERM
    assert "quantize: was 'int8', now None" in command("train", *words(flags)).err
    shutil.move("llama", "moved")
    assert "Resuming from step" in train(f"{flags} --quantize int8 --init-from moved")
    assert metrics_of(Path("run")) == metrics_of(Path("unbroken"))
    assert coded_weights(jaxattn.load("moved", adapter="run/best"))
    assert job_of("--init-from run --lora.rank 2 --out further").base.record.quantize == "int8"
    assert succeed("generate", "run", "--prompt", "a", "--max-new-tokens", 3)
    succeed("export", "run", "peft", "--adapter")


@pytest.mark.parametrize("source", ["llama --quantize int8", exhaustive(f"{CASES / ORDERED}/model {OTHERS}")])
def test_the_backward_pass_keeps_no_widened_matrix(source):
    learner = job_of(f"--init-from {source} --lora.rank 3").learner
    shapes, ids = named_weights(learner.model), np.zeros((1, 5), np.int32)

    def residuals(weights):
        def loss(factors):
            model = with_weights(learner.model, weights | factors)
            return model.summed_loss(model.hidden_states(ids), ids)

        return jax.vjp(loss, {name: x for name, x in weights.items() if is_factor(name)})[1]

    with as_users_run_it():
        kept = [x for x in jax.tree.leaves(jax.eval_shape(residuals, shapes)) if x.dtype == np.float32]
    matrices = {x.matrix.shape for x in coded_weights(learner.model).values()}
    assert kept
    assert matrices
    assert matrices.isdisjoint(x.shape for x in kept)


@pytest.mark.exhaustive
def test_full_training_starts_from_the_dequantised_weights():
    succeed("convert", "llama", "small", "--quantize", "int8")
    succeed("export", "small", "wide", "--dtype", "float32")
    assert "small is quantised, and is trained in float32" in train("--init-from small --steps 2")
    train("--init-from wide --steps 2 --out plain")
    assert losses() == losses("plain")
