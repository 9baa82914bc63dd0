"""Other tools' quantised checkpoints, as cases/make_quantized.py has those tools write them."""

import json
import shutil
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest

import jaxattn
from jaxattn import CheckpointError
from jaxattn.checkpoints.formats.detect import read_checkpoint
from jaxattn.checkpoints.opening import open_source
from jaxattn.model.quantized import coded_weights
from jaxattn.model.weights import named_weights
from tests.checkpoints.samples import (
    DROP,
    TOLERANCE,
    assert_same_bits,
    copy_of,
    edit_json,
    expected,
    further,
    logits_of,
    read_tensors,
    source_of,
    weights_of,
    write_tensors,
)
from tests.train.tiny import command

CASES = Path(__file__).parent / "quantized_cases"
ALL = sorted(path.name for path in CASES.iterdir())
ORDERED, GPTQ, W4, FP8 = "gptq_v1_act_order_experts", "gptq_v2", "compressed_w4a16", "fp8_deepseek_blocks"
SYMMETRIC = "gptq_v1_8_bits_zero_biases"


def edited(case, tmp_path, change=None, **keys):
    """`change` is the end of a tensor's name, and a function of that tensor."""
    source = shutil.copytree(CASES / case / "model", tmp_path / "copy")
    config = json.loads((source / "config.json").read_text())["quantization_config"]
    if weights := keys.pop("weights", None):
        config["config_groups"]["group_0"]["weights"] |= weights
    edit_json(source / "config.json", quantization_config=config | keys)
    if change:
        stored = read_checkpoint(CASES / case / "model" / "model.safetensors").tensors
        tensors = {name: x.read().copy() for name, x in stored.items()}
        name = next(name for name in tensors if name.endswith(change[0]))
        write_tensors(source, tensors | {name: change[1](tensors[name])})
    return source


@pytest.mark.parametrize("case", [x if x in ("awq", ORDERED, "mxfp4") else further(x) for x in ALL])
def test_a_checkpoint_gives_the_logits_of_its_dequantised_weights(case):
    model, answer = jaxattn.load(CASES / case / "model", dtype="float32"), expected(CASES / case)
    np.testing.assert_allclose(
        logits_of(model, answer["input_ids"]), answer["logits"], rtol=0, atol=TOLERANCE
    )
    source = open_source(CASES / case / "model")
    assert (
        coded_weights(model).keys()
        == {name for name, x in source.weights.items() if x.was_quantised}
        != set()
    )
    assert any("activations" in x for x in source.warnings) == ("fp8" in case or "a8" in case)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ALL)
def test_converting_keeps_the_bits_and_exporting_the_logits(case, tmp_path):
    source, answer = CASES / case / "model", expected(CASES / case)
    assert command("convert", source, tmp_path / "ours", "--dtype", "float32").status == 0
    assert_same_bits(*(named_weights(jaxattn.load(x, dtype="float32")) for x in (source, tmp_path / "ours")))
    assert "dequantised" in command("export", source, tmp_path / "plain", "--dtype", "float32").out
    logits = logits_of(jaxattn.load(tmp_path / "plain", dtype="float32"), answer["input_ids"])
    np.testing.assert_allclose(logits, answer["logits"], rtol=0, atol=TOLERANCE)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", [FP8, ORDERED, "mxfp4"])
def test_it_generates_as_it_scores_and_runs_in_float16(case):
    source, answer = CASES / case / "model", expected(CASES / case)
    model, prompt = jaxattn.load(source, dtype="float32"), answer["input_ids"][0].tolist()
    (completion,) = jaxattn.Engine(model, max_requests=1, cache_tokens=256).generate(
        [prompt], max_new_tokens=4
    )
    logprobs = jax.nn.log_softmax(logits_of(model, [prompt + list(completion.tokens)]))[
        0, len(prompt) - 1 : -1
    ]
    np.testing.assert_allclose(completion.logprobs, logprobs.max(1), rtol=0, atol=TOLERANCE)
    half = logits_of(jaxattn.load(source, dtype="float16"), answer["input_ids"])
    assert np.abs(half - answer["logits"]).max() < 0.02 * np.abs(answer["logits"]).max()


def assert_same_weights(source, case):
    found, wanted = (
        {key: x for name, own in open_source(y).packed.items() for key, x in own.coded().named(name).items()}
        for y in (source, CASES / case / "model")
    )
    assert wanted
    assert_same_bits(found, wanted)


def without_method(case, tmp_path):
    source = shutil.copytree(CASES / case / "model", tmp_path / "copy")
    method = json.loads((source / "config.json").read_text())["quantization_config"]
    edit_json(source / "config.json", quantization_config=DROP)
    return source, method


@pytest.mark.parametrize(
    ("case", "file", "values"),
    [
        (ORDERED, "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True, "sym": True}),
        ("awq", "quant_config.json", {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}),
    ],
)
def test_the_method_may_have_a_file_of_its_own(case, file, values, tmp_path):
    source, _ = without_method(case, tmp_path)
    with pytest.raises(CheckpointError, match=f"qweight.*is quantised.*{file}"):
        open_source(source)
    (source / file).write_text(json.dumps(values))
    assert_same_weights(source, case)


def test_compressed_tensors_may_have_its_earlier_key(tmp_path):
    source, method = without_method(W4, tmp_path)
    edit_json(source / "config.json", compression_config=method)
    assert_same_weights(source, W4)


def test_what_is_left_beside_plain_weights_is_not_read(tmp_path):
    source = copy_of("qwen2_qkv_bias", tmp_path, compression_config={"sparsity_config": {"format": "dense"}})
    (source / "quantize_config.json").write_text('{"per_channel": true}')
    assert_same_bits(weights_of(source), weights_of(source_of("qwen2_qkv_bias")))


@pytest.mark.parametrize("is_outside_too", [False, True])
def test_a_multimodal_config_may_have_the_method_in_its_text_config(is_outside_too, tmp_path):
    source, method = copy_of("gemma3_multimodal", tmp_path), {"quantization_config": {"quant_method": "fp8"}}
    text = json.loads((source / "config.json").read_text())["text_config"]
    edit_json(source / "config.json", text_config=text | method, **(method if is_outside_too else {}))
    tensors = read_tensors(source)
    name = next(name for name in tensors if name.endswith("layers.0.mlp.down_proj.weight"))
    codes = tensors[name].astype(ml_dtypes.float8_e4m3fn)
    write_tensors(source, tensors | {name: codes, f"{name}_scale": np.float32([2])})
    matrix = open_source(source).packed["blocks.0.mlp.down.weight"].widened()
    np.testing.assert_array_equal(matrix, 2 * codes.astype(np.float32))


def test_the_keys_of_autorounds_tuning_change_nothing(tmp_path):
    keys = {"act_bits": 16, "act_data_type": "int", "act_dynamic": True, "act_group_size": 128, "amp": True}
    keys |= {"data_type": "int", "enable_minmax_tuning": True, "enable_quanted_input": True, "iters": 1000}
    keys |= {"lr": 1e-3, "minmax_lr": 1e-3, "nsamples": 512, "seqlen": 2048, "provider": "auto-round"}
    assert_same_weights(edited(GPTQ, tmp_path, **keys), GPTQ)


def test_one_group_needs_no_order(tmp_path):
    assert_same_weights(edited(SYMMETRIC, tmp_path, ("g_idx", lambda x: DROP), desc_act=True), SYMMETRIC)


def test_a_quantised_head_keeps_its_codes(tmp_path):
    source, layer = edited(GPTQ, tmp_path, lm_head=True), "model.layers.0.self_attn.q_proj."
    edit_json(source / "config.json", vocab_size=64)
    tensors = read_tensors(source)
    head = {name.replace(layer, "lm_head."): x for name, x in tensors.items() if name.startswith(layer)}
    embedding = {(name := "model.embed_tokens.weight"): np.resize(tensors[name], (64, 64))}
    write_tensors(source, tensors | head | embedding | {"lm_head.weight": DROP, "lm_head.bias": DROP})
    packed = open_source(source).packed
    wanted = packed["blocks.0.attention.qkv.weight"].widened()[:64]
    np.testing.assert_array_equal(packed["head.weight"].widened(), wanted)


@pytest.mark.exhaustive
def test_pieces_in_different_orders_are_dequantised(tmp_path):
    source = edited(ORDERED, tmp_path, ("k_proj.g_idx", lambda x: x[::-1]))
    opened, name = open_source(source), "blocks.0.attention.qkv.weight"
    assert name in opened.warnings[0]
    matrix = named_weights(jaxattn.load(source, dtype="float32"))[name]
    np.testing.assert_array_equal(
        matrix[:64], open_source(CASES / ORDERED / "model").packed[name].widened()[:64]
    )


@pytest.mark.parametrize(
    ("case", "keys", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ("awq", {"version": "GEMV"}, "'version' is 'gemv'"),
        ("awq", {"backend": "llm-awq"}, "'backend'"),
        ("awq", {"group_size": 16}, r"scales.*has the shape \[\d, \d+\], and the config gives"),
        (GPTQ, {"bits": 3}, "'bits' is 3"),
        (GPTQ, {"checkpoint_format": "marlin"}, "'checkpoint_format'"),
        (GPTQ, {"rotation": "hadamard"}, "'rotation'"),
        (GPTQ, {"dynamic": {"+:.*": {"bits": 8}}}, "'dynamic'"),
        (GPTQ, {"act_bits": 8}, "'act_bits' is 8"),
        (GPTQ, {"data_type": "mx_fp"}, "'data_type'"),
        (SYMMETRIC, {"checkpoint_format": "gptq_v2"}, "every zero point as 127.*checkpoint_format"),
        (GPTQ, {"group_size": 0}, "group_size is 0"),
        (FP8, {"fmt": "e5m2"}, "'fmt'"),
        (FP8, {"weight_block_size": [32, 32]}, "weight_scale_inv.*has the shape"),
        (W4, {"format": "nvfp4-pack-quantized"}, "'format'"),
        (W4, {"transform_config": {"config_groups": {}}}, "'transform_config'"),
        (W4, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparsity_config'"),
        (W4, {"weights": {"type": "float"}}, "'num_bits' is 4"),
        (W4, {"weights": {"num_bits": 8}}, "weight_packed.*has the shape"),
        (W4, {"weights": {"symmetric": False}}, "weight_zero_point.*is missing"),
        (W4, {"weights": {"actorder": "group"}}, "weight_g_idx.*is missing"),
    ],
)
def test_other_arithmetic_is_refused_by_name(case, keys, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        open_source(edited(case, tmp_path, **keys))


@pytest.mark.parametrize(
    ("method", "others", "message"),
    [
        ({"group_size": 64, "bits": 4}, {"quantization": {"group_size": 64, "bits": 4}}, "'mlx'"),
        ({"quant_algo": "FP8"}, {}, "'modelopt'"),
        ({"load_in_4bit": True}, {}, "'bitsandbytes'"),
        ({"bits": 4}, {}, "lacks the key 'quant_method'"),
    ],
)
def test_a_tool_that_does_not_name_itself_is_refused_by_name(method, others, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        open_source(copy_of("qwen2_qkv_bias", tmp_path, quantization_config=method, **others))


def test_gpt2_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"unsupported for .*GPT-2"):
        open_source(copy_of("gpt2_bf16_safetensors", tmp_path, quantization_config={"quant_method": "awq"}))


@pytest.mark.parametrize(
    ("case", "name", "change", "message"),
    [
        ("awq", "qzeros", lambda x: DROP, "is missing"),
        ("awq", "scales", lambda x: x * np.nan, "holds NaN"),
        ("awq", "qweight", lambda x: x.astype(np.int16), "has the dtype"),
        (ORDERED, "g_idx", lambda x: DROP, "is missing"),
        (GPTQ, "g_idx", lambda x: x + 1, "does not put the inputs into groups"),
        (
            "fbgemm_fp8",
            "k_proj.weight",
            lambda x: np.full(x.shape, np.nan, ml_dtypes.float8_e4m3fn),
            "holds NaN",
        ),
        ("fbgemm_fp8", "k_proj.weight_scale", lambda x: x.T, "has the shape"),
        ("fbgemm_fp8", "k_proj.weight", lambda x: x.astype(np.float16), "left over"),
        ("mxfp4", "down_proj_scales", lambda x: x | 255, "holds NaN"),
        (SYMMETRIC, "o_proj.bias", lambda x: x + 1, "left over"),
    ],
)
def test_a_damaged_tensor_is_named(case, name, change, message, tmp_path):
    with pytest.raises(CheckpointError, match=f"{name}.*{message}"):
        [x.read() for x in open_source(edited(case, tmp_path, (name, change))).packed.values()]
