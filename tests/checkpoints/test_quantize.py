"""`quantize=` and `--quantize`, and storing the result."""

import json
import re

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn.checkpoints.opening import open_source
from jaxattn.checkpoints.quantized import packed
from jaxattn.checkpoints.quantized.rounding import rounded
from jaxattn.checkpoints.reporting import describe_source
from jaxattn.model.quantized import coded_weights, quantized
from jaxattn.model.weights import named_weights, with_weights
from jaxattn.text.tokenizer import Tokenizer
from tests.checkpoints.samples import DROP, assert_same_bits, edit_json, further, logits_of, random_model
from tests.checkpoints.test_quantized_layouts import CASES
from tests.train.tiny import TEXT, command

SHAPE = {"vocab_size": 256, "context_length": 32, "num_layers": 1, "num_heads": 2, "width": 64}
SHAPE |= {"num_experts": 2, "expert_width": 64, "shared_expert_width": 24, "tie_embeddings": False}


@pytest.fixture(scope="module")
def model():
    return random_model(**SHAPE)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    jaxattn.save(model, folder := tmp_path_factory.mktemp("plain") / "model")
    return folder


@pytest.mark.exhaustive
@pytest.mark.parametrize("scheme", ["int4", "int8", "fp8"])
def test_load_convert_and_save_give_the_same_model(scheme, model, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "_STRIP_VALUES", 48 * 64)  # which straddle the experts
    small = quantized(model, scheme)
    report = command("convert", saved, tmp_path / "converted", "--quantize", scheme).out
    jaxattn.save(small, tmp_path / "saved")
    assert_same_bits(named_weights(jaxattn.load(saved, quantize=scheme)), named_weights(small))
    for name in ("converted", "saved"):
        assert_same_bits(named_weights(jaxattn.load(tmp_path / name, quantize=scheme)), named_weights(small))
    versions = [
        json.loads((x / "jaxattn.json").read_text())["format_version"] for x in (saved, tmp_path / "saved")
    ]
    assert versions == [2, 3]

    name = "blocks.0.mlp.experts.up.weight"
    exact, back = named_weights(model)[name], coded_weights(small)[name].matrix.dequantize(np.float32)
    header, row = (line.split() for line in re.search(r"  layer.*\n.*", report)[0].splitlines())
    assert (
        row[header.index("mlp.experts.up")] == f"{np.linalg.norm(back - exact) / np.linalg.norm(exact):.2%}"
    )
    assert ("multiple of 64 inputs: 'blocks.0.mlp.shared.down.weight'" in report) == (scheme == "int4")
    np.testing.assert_array_equal(open_source(tmp_path / "saved").weights[name].read(np.float32), back)


@pytest.mark.exhaustive
def test_float16_is_checked_and_then_rounded(saved, tmp_path):
    report = command("convert", saved, tmp_path / "half", "--quantize", "int4", "--dtype", "float16").out
    assert "fp16 activations" in report
    tokens, half = np.arange(8)[None], jaxattn.load(tmp_path / "half", dtype="float16")
    exact = logits_of(jaxattn.load(saved, quantize="int4"), tokens)
    assert np.abs(logits_of(half, tokens) - exact).max() < 0.02 * np.abs(exact).max()


@pytest.mark.exhaustive
def test_only_fewer_bits_round_a_quantised_source_again(caplog):
    source = CASES / "fbgemm_fp8" / "model"
    for scheme, kind in (("int8", "fp8"), ("int4", "int4")):
        coded = coded_weights(jaxattn.load(source, quantize=scheme))
        assert [coded[x].matrix.kind for x in ("blocks.0.mlp.up.weight", "head.weight")] == [kind, "int8"]
        assert ("rounding again" in caplog.text) == (scheme == "int4")
        assert ("keep their own scheme" in caplog.text) == (scheme == "int8")
        caplog.clear()


@pytest.mark.parametrize("case", ["gptq_v2_8_bits_zeros", "compressed_w8a16"])
def test_int4_halves_any_8_bit_source_and_names_what_stays(case):
    source, name = open_source(CASES / case / "model"), "blocks.0.mlp.up.weight"
    assert " and int8;" in describe_source(source)
    small = rounded(source, "int4")
    assert small.packed[name].form == packed.Form("int4", 64, "bfloat16", has_zeros=True)
    assert "multiple of 64 inputs: 'blocks.0.mlp.down.weight'" in small.warnings[0]
    same = rounded(source, "int8")
    assert (same.packed[name], same.warnings) == (source.packed[name], ())


@pytest.mark.exhaustive
def test_the_change_in_perplexity_is_that_between_the_two_models(model, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT[:200])
    jaxattn.save(model, plain := tmp_path / "plain", tokenizer=Tokenizer.for_bytes().backend)
    report = command("convert", plain, tmp_path / "small", "--quantize", "int4", "--perplexity", text).out
    before, after = (
        command("perplexity", x, "--data", text).out.split()[1] for x in (plain, tmp_path / "small")
    )
    assert before != after
    assert f"Perplexity {after}" in report
    assert f"it is {before[:-1]}: a change of {float(after[:-1]) / float(before[:-1]) - 1:+.2%}" in report
    generate = "generate", "--prompt", "a", "--max-new-tokens", 8
    stored, anew = command(*generate, tmp_path / "small"), command(*generate, plain, "--quantize", "int4")
    assert (anew.status, anew.out) == (0, stored.out)


@pytest.mark.exhaustive
def test_nan_is_refused_and_nothing_is_written(model, tmp_path):
    weights = jax.tree.map(np.array, named_weights(model))
    weights["blocks.0.attention.qkv.weight"][5, 5] = np.nan
    jaxattn.save(with_weights(model, weights), tmp_path / "bad")
    result = command("convert", tmp_path / "bad", tmp_path / "small", "--quantize", "int8")
    assert "'blocks.0.attention.qkv.weight', holds NaN" in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["bad"]


@pytest.mark.parametrize(
    "changes", [{"group": 16}, *map(further, [{"kind": "int3"}, {"has_zeros": False}, {"scales": "float32"}])]
)
def test_a_description_that_does_not_fit_the_arrays_is_refused(changes, tmp_path):
    assert command("convert", CASES / "awq" / "model", tmp_path / "ours").status == 0
    forms = json.loads((path := tmp_path / "ours" / "jaxattn.json").read_text())["quantized"]
    edit_json(path, quantized={name: x | changes for name, x in forms.items()}, description_crc32=DROP)
    with pytest.raises(jaxattn.CheckpointError, match="damaged"):
        open_source(tmp_path / "ours")


def test_an_error_of_the_scoring_names_converts_own_flag(saved, tmp_path):
    result = command("convert", saved, tmp_path / "new", "--quantize", "int8", "--perplexity", "absent.txt")
    assert re.search("--perplexity runs.*No file matches 'absent.txt'", result.err)
    assert not (tmp_path / "new").exists()


def test_wrong_arguments_are_refused_before_the_source_is_opened():
    with pytest.raises(jaxattn.InputError, match="quantize is 'int3'; it must be one of fp8, int8, int4"):
        jaxattn.load("absent", quantize="int3")
    assert "--quantize" in command("convert", "absent", "new", "--perplexity", "text").err
    assert "--quantize" in command("perplexity", "absent", "--data", "text", "--compare").err
    assert "--lora.rank" in command("train", "--init-from", "absent", "--quantize", "int4").err
