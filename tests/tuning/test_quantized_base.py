"""LoRA over a quantised base."""

import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn.model.lora import is_factor
from jaxattn.model.quantized import coded_weights
from jaxattn.model.weights import named_weights, with_weights
from tests.checkpoints.samples import logits_of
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
