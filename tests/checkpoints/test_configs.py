"""A config's keys are honoured or refused by name, wherever the config lies and however it was saved."""

import json
import shutil

import pytest

from jaxattn import CheckpointError
from jaxattn.architectures import read_config
from jaxattn.checkpoints.opening import open_source
from jaxattn.utils.settings import Settings
from tests.checkpoints.samples import DROP, copy_of, edit_json, source_of

LLAMA, GPT2, QWEN, TITAN = "llama3_rope_tied", "gpt2_bf16_safetensors", "qwen2_qkv_bias", "meta_consolidated"


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        (LLAMA, {"rope_parameters": {"rope_type": "longrope", "factor": 4.0}}, "short_factor"),
        (LLAMA, {"rope_parameters": DROP, "rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        (LLAMA, {"rope_parameters": {"rope_type": "linear"}}, "factor"),
        (LLAMA, {"rope_parameters": {"mrope_section": [2, 2, 2]}}, "mrope_section"),
        (LLAMA, {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        (LLAMA, {"rope_scaling": {"type": "linear", "factor": 2}}, "both rope_scaling and rope_parameters"),
        (LLAMA, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (LLAMA, {"rope_interleaved": True}, "rope_interleaved"),
        (LLAMA, {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        (LLAMA, {"residual_multiplier": 0.22}, "residual_multiplier"),
        (LLAMA, {"sliding_window": 4}, "sliding_window"),
        (LLAMA, {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        (LLAMA, {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        (LLAMA, {"is_causal": False}, "is_causal"),
        (LLAMA, {"hidden_act": "xielu"}, "hidden_act.*xielu"),
        (LLAMA, {"hidden_size": "60"}, "hidden_size is '60'"),
        (LLAMA, {"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        (LLAMA, {"num_key_value_heads": 3}, "num_kv_heads 3"),
        (LLAMA, {"rms_norm_eps": float("nan")}, "norm_eps"),
        (LLAMA, {"num_hidden_layers": 10**12}, "1000000000000"),
        (LLAMA, {"vocab_size": 2**31 - 1}, "2147483647"),
        (LLAMA, {"model_type": "olmoe"}, "olmoe.*unsupported"),
        (LLAMA, {"model_type": "gpt2", "rope_parameters": DROP}, "attention|head_dim|hidden_act"),
        (QWEN, {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        (GPT2, {"add_cross_attention": True}, "add_cross_attention"),
        (GPT2, {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        (GPT2, {"n_inner": 100}, r"c_fc.*\[60, 240\].*\[60, 100\]"),
        (TITAN, {"use_scaled_rope": True}, "use_scaled_rope.*scaling_factor"),
        (TITAN, {"moe": {"num_experts": 8}}, "moe"),
        (TITAN, {"multiple_of": 0}, "multiple_of"),
        (TITAN, {"n_heads": DROP}, "n_heads"),
        (TITAN, {"norm_type": "layernorm"}, "norm_type"),
        (TITAN, {"use_rope": False}, "use_rope"),
        (TITAN, {"weight_tying": True, "tie_weights": False}, "ties and unties"),
        (LLAMA, {"scale_attn_weights": False}, "scale_attn_weights"),
        (LLAMA, {"use_dynamic_ntk": True}, "use_dynamic_ntk"),
        (GPT2, {"causal": False}, "causal"),
        (GPT2, {"nonlinearity": "relu"}, "nonlinearity"),
        (GPT2, {"pos_emb": "sinusoid"}, "pos_emb"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(case, changes, named, tmp_path):
    with pytest.raises(CheckpointError, match=named):
        open_source(copy_of(case, tmp_path, **changes))


def test_keys_without_effect_pass_and_unknown_ones_are_reported(tmp_path):
    extras = {
        "unsloth_version": "1",
        "rope_interleaved": False,
        "partial_rotary_factor": 1.0,
        "_name_or_path": "x",
    }
    source = open_source(
        copy_of(LLAMA, tmp_path, **extras, pretraining_tp=2, sliding_window=None, eos_token_id=2.0)
    )
    assert source.config == open_source(source_of(LLAMA)).config
    assert source.notes == ("Unknown config keys, taken to have no effect: 'unsloth_version'.",)


def test_a_default_that_no_weight_can_check_is_reported(tmp_path):
    source = open_source(copy_of(LLAMA, tmp_path, rope_parameters=DROP, rms_norm_eps=None))
    assert (source.config.norm_eps, source.config.rope_theta) == (1e-6, 10000)
    values = "rms_norm_eps = 1e-06, rope_theta = 10000.0"
    assert source.notes == (f"Not in the config, so taken at the defaults: {values}.",)


def test_transformers_4_and_5_spell_the_same_rope(tmp_path):
    rope = json.loads((source_of(LLAMA) / "config.json").read_text())["rope_parameters"]
    old = copy_of(LLAMA, tmp_path, rope_parameters=DROP, rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
    assert open_source(old).config == open_source(source_of(LLAMA)).config


@pytest.mark.parametrize(
    ("case", "changes", "window"),
    [
        (QWEN, {"sliding_window": 4, "max_window_layers": 0, "layer_types": DROP}, None),
        ("mistral_sliding_window", {"sliding_window": None}, None),
        ("mistral_sliding_window", {"sliding_window": DROP}, 4096),
    ],
)
def test_windows_follow_transformers_defaults(case, changes, window, tmp_path):
    assert open_source(copy_of(case, tmp_path, **changes)).config.sliding_window == window


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_and_crlf_change_nothing(encoding, tmp_path):
    source = copy_of("llama_gqa_sharded", tmp_path / "my modèls")
    for path in source.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert open_source(source).config == open_source(source_of("llama_gqa_sharded")).config


@pytest.mark.parametrize(
    "text", ["", "{", "[]", '{"n_embd": 60, "n_embd": 6}', pytest.param("[" * 100_000, id="deeply nested")]
)
def test_a_broken_config_is_named(text, tmp_path):
    source = copy_of(GPT2, tmp_path)
    (source / "config.json").write_text(text)
    with pytest.raises(CheckpointError, match=r"config\.json.*JSON"):
        open_source(source)


def test_a_config_that_lies_elsewhere_can_be_given(tmp_path):
    source = copy_of("ddp_strided_views", tmp_path)
    elsewhere = shutil.move(source.with_name("config.json"), tmp_path / "sizes.txt")
    with pytest.raises(CheckpointError, match="--config"):
        open_source(source)
    assert open_source(source, elsewhere).config.width == 50
    with pytest.raises(CheckpointError, match=r"absent\.json"):
        open_source(source, tmp_path / "absent.json")


def test_a_given_config_wins_over_the_one_inside(tmp_path):
    sizes = {"vocab_size": 113, "block_size": 48, "n_layer": 2, "n_head": 2, "n_embd": 40, "bias": False}
    (tmp_path / "args.json").write_text(json.dumps(sizes))
    assert open_source(source_of("nanogpt_compiled")).config.num_heads == 5
    assert open_source(source_of("nanogpt_compiled"), tmp_path / "args.json").config.num_heads == 2


def test_a_config_of_another_architecture_is_refused():
    with pytest.raises(CheckpointError, match=r"GPT-2.*another architecture"):
        open_source(source_of(GPT2), source_of(LLAMA))


def test_the_generation_config_adds_its_end_tokens(tmp_path):
    source = copy_of(LLAMA, tmp_path)
    edit_json(source / "generation_config.json", eos_token_id=[7, 2])
    assert open_source(source).config.eos_ids == (2, 7)


@pytest.mark.parametrize(
    ("case", "extras"),
    [
        (LLAMA, {"use_flash_attention": True, "hidden_dropout_prob": 0.1, "attn_pdrop": 0.1}),
        (GPT2, {"use_rope": False, "flash_attn": True}),
        (TITAN, {"norm_type": "rmsnorm"}),
    ],
)
def test_keys_that_only_sound_like_arithmetic_pass(case, extras, tmp_path):
    assert open_source(copy_of(case, tmp_path, **extras)).config == open_source(source_of(case)).config


@pytest.mark.parametrize(
    ("extras", "activation", "tied"),
    [
        ({}, "gelu_tanh", True),  # all that build-nanogpt saves
        ({"bias": True}, "gelu", True),
        ({"bias": True, "activation_function": "gelu_new"}, "gelu_tanh", True),
        ({"bias": True, "tie_word_embeddings": False}, "gelu", False),
        ({"bias": True, "tie_weights": False}, "gelu", False),
    ],
)
def test_nanogpt_and_its_kin_get_their_own_gelu_and_head(extras, activation, tied):
    sizes = {"vocab_size": 113, "block_size": 48, "n_layer": 2, "n_head": 2, "n_embd": 40}
    config, _ = read_config(Settings(sizes | extras, "the config"))
    assert (config.activation, config.tie_embeddings) == (activation, tied)


def test_a_torchtitan_config_that_is_silent_on_rope_scaling_gets_a_warning(tmp_path):
    source = copy_of("dcp_torchtitan", tmp_path)
    assert "rope_scaling_args" in open_source(source).warnings[0]
    for said, scaling in ((None, "none"), ({}, "llama3")):
        edit_json(source.with_name("params.json"), rope_scaling_args=said)
        assert (open_source(source).config.rope_scaling, open_source(source).warnings) == (scaling, ())


def test_end_tokens_beside_the_weights_count_with_a_config_from_elsewhere(tmp_path):
    source = copy_of(LLAMA, tmp_path)
    edit_json(source / "generation_config.json", eos_token_id=[7, 2])
    assert open_source(source, shutil.move(source / "config.json", tmp_path)).config.eos_ids == (2, 7)
