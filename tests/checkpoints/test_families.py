"""The newer families through the cache, the engine and training, and the configs that they really ship."""

import json

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn import CheckpointError, GPTConfig, architectures
from jaxattn.checkpoints.matching import StateDict
from jaxattn.checkpoints.opening import open_source
from jaxattn.checkpoints.source import Weight
from jaxattn.cli import main
from jaxattn.cli.export import main as export_main
from jaxattn.model.weights import named_weights
from jaxattn.utils.settings import Settings
from tests.checkpoints.samples import (
    CASES,
    DROP,
    FAMILY_CASES,
    copy_of,
    expected,
    further,
    read_tensors,
    source_of,
)

OWN_CACHES = ("gemma2_soft_caps", "deepseek_v3_latent", "gemma4_shared_layers")


def config_of(source):
    return open_source(source).config


@pytest.mark.slow
@pytest.mark.parametrize("case", [x if x in OWN_CACHES else further(x) for x in FAMILY_CASES])
def test_the_cache_and_the_engine_give_transformers_tokens(case):
    answer, model = expected(case), jaxattn.load(source_of(case), dtype="float32")
    prompts, wanted = answer["input_ids"].tolist(), answer["greedy"].tolist()
    assert jaxattn.generate(model, prompts, max_new_tokens=8).tokens.tolist() == wanted
    engine = jaxattn.Engine(model, max_requests=2, step_tokens=16)
    assert [x.tokens for x in engine.generate(prompts, max_new_tokens=8)] == wanted


@pytest.mark.parametrize("case", ["gemma2_soft_caps", "deepseek_v3_latent", further("gpt_oss_sinks")])
def test_gradients_match_transformers(case):
    source, ids = open_source(source_of(case)), expected(case)["input_ids"]

    def loss(model):
        return model.summed_loss(model.hidden_states(ids[:, :-1]), ids[:, 1:], 1 / ids[:, 1:].size)

    ours = named_weights(jax.jit(jax.grad(loss))(jaxattn.load(source_of(case), dtype="float32")))
    tensors = {
        name: Weight.of(name, x).pieces[0].stored
        for name, x in np.load(CASES / case / "gradients.npz").items()
    }
    tensors |= {  # transformers has no gradient for these
        name: Weight.of(name, np.zeros_like(x)).pieces[0].stored
        for name, x in read_tensors(source_of(case)).items()
        if name.endswith("correction_bias")
    }
    for name, weight in StateDict(tensors, "they").match(source.config, source.layout, "it").weights.items():
        wanted = weight.read(np.float32)
        np.testing.assert_allclose(ours[name], wanted, rtol=0, atol=1e-4 * np.abs(wanted).max(), err_msg=name)


@pytest.mark.parametrize("case", ["gemma3_multimodal", "gemma4_multimodal"])
def test_a_multimodal_checkpoint_gives_its_text_model_and_says_so(case):
    source = open_source(source_of(case))
    assert "is multimodal. This is its text model" in source.warnings[0]
    assert (source.config.eos_ids, source.config.window_layers) == ((1, 6), (0,))


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("gemma_tied", {"hidden_act": "gelu", "hidden_activation": None}),
        (
            "gemma2_soft_caps",
            {"layer_types": DROP, "sliding_window_size": 5, "cache_implementation": "hybrid"},
        ),
        (
            "gemma3_two_ropes",
            {"rope_parameters": DROP, "rope_theta": 500, "rope_local_base_freq": 30, "layer_types": DROP}
            | {"rope_scaling": {"rope_type": "linear", "factor": 4}, "sliding_window_pattern": 2},
        ),
        ("phi3_partial_rope", {"rope_parameters": DROP, "partial_rotary_factor": 0.75, "rope_theta": 1e4}),
        ("phi3_partial_rope", {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}}),
        ("phi3_partial_rope", {"full_attn_mod": 1, "interpolate_factor": 1}),
        ("qwen3_moe_yarn", {"use_qk_norm": True}),
        ("deepseek_v3_whole_queries", {"model_type": "kimi_k2"}),
        ("smollm3_no_rope", {"layer_types": DROP, "no_rope_layers": DROP}),
        ("ministral_mixed_windows", {"model_type": "mistral"}),
        ("qwen3_yarn", {"max_position_embeddings": 20}),
        ("qwen2_moe_shared_expert", {"layer_types": DROP, "qkv_bias": DROP, "mlp_only_layers": DROP}),
        ("qwen3_moe_yarn", {"num_local_experts": DROP, "num_experts": 6, "max_window_layers": 1}),
        ("gpt_oss_sinks", {"experts_per_token": 2, "initial_context_length": 16, "swiglu_limit": 7.0}),
        (
            "gemma4_shared_layers",
            {"per_layer_config": DROP, "global_head_dim": 12, "num_global_key_value_heads": 1},
        ),
        ("gemma4_shared_layers", {"per_layer_config": {key: {"head_dim": 12} for key in ("01", "03")}}),
    ],
)
def test_an_older_spelling_gives_the_same_model(case, changes, tmp_path):
    source = open_source(copy_of(case, tmp_path, **changes))
    notes = [note for note in source.notes if not note.startswith("Skipped")]
    assert (source.config, notes) == (config_of(source_of(case)), [])


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        ("gemma_tied", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2_soft_caps", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar"),
        ("gemma2_soft_caps", {"sliding_window_size": 9}, "sliding_window_size"),
        ("gemma3_two_ropes", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_two_ropes", {"rope_parameters": {"sliding_attention": {"rope_type": "yarn"}}}, "yarn"),
        ("gemma3_two_ropes", {"rope_parameters": {"rope_theta": 5.0}}, "rope_theta"),
        ("gemma3_multimodal", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("phi3_partial_rope", {"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "short_factor"),
        ("phi3_partial_rope", {"rope_parameters": {"rope_type": "linear", "factor": 2}}, "linear"),
        ("smollm3_no_rope", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("smollm3_no_rope", {"use_sliding_window": False}, "layer_types"),
        ("olmo2_post_norms", {"clip_qkv": 8.0}, "clip_qkv"),
        ("qwen3_moe_yarn", {"use_qk_norm": False}, "use_qk_norm"),
        ("mixtral_window", {"num_experts": 5}, "num_experts"),
        ("mixtral_window", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen2_moe_shared_expert", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("qwen3_moe_yarn", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("gpt_oss_sinks", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt_oss_sinks", {"hidden_act": "gelu"}, "hidden_act"),
        ("gpt_oss_sinks", {"quantization_config": {"quant_method": "mxfp4"}}, "quantization_config.*mxfp4"),
        ("deepseek_v3_latent", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config.*fp8"),
        ("deepseek_v3_latent", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3_latent", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek_v3_latent", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3_latent", {"num_key_value_heads": 2}, "grouped heads"),
        ("deepseek_v3_latent", {"num_hidden_layers": 1}, r"layers\.1\..*left over"),
        ("gemma4_shared_layers", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_shared_layers", {"vocab_size_per_layer_input": 50}, "vocab_size_per_layer_input"),
        ("gemma4_shared_layers", {"num_kv_shared_layers": 3}, "shared_kv_layers"),
        ("gemma4_shared_layers", {"per_layer_config": {"1": {"head_dim": 12}}}, "per_layer_config"),
        (
            "gemma4_shared_layers",
            {"per_layer_config": {key: {"rms_norm_eps": 0} for key in "13"}},
            "rms_norm_eps",
        ),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(case, changes, named, tmp_path):
    with pytest.raises(CheckpointError, match=named):
        open_source(copy_of(case, tmp_path, **changes))


def test_a_mix_of_families_is_not_exported_as_one_of_them():
    values = json.loads((source_of("olmo2_post_norms") / "config.json").read_text())
    fields = architectures.read_config(Settings(values, "it"))[0].to_dict()
    with pytest.raises(CheckpointError, match=r"olmo2, cannot have logit_soft_cap = 3\.0"):
        architectures.to_transformers(GPTConfig.from_dict(fields | {"logit_soft_cap": 3.0}))


def tuned(case, tmp_path, *flags):
    (np.arange(40_000) % 53).astype("<u2").tofile(tmp_path / "tokens.bin")
    sizes = "--steps", "2", "--batch-size", "8", "--accumulation-steps", "1", "--sequence-length", "32"
    where = "--init-from", source_of(case), "--data", tmp_path / "tokens.bin", "--out", tmp_path / "run"
    with jax.numpy_dtype_promotion("standard"):  # for optax
        main(["train", *map(str, where), *sizes, *flags])
    return str(tmp_path / "run")


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", FAMILY_CASES)
def test_each_trains_sharded_in_float16(case, tmp_path):
    run = tuned(case, tmp_path, "--context-parallel", "2", "--fsdp", "--dtype", "float16")
    before, after = (named_weights(jaxattn.load(x, dtype="float32")) for x in (source_of(case), run))
    assert all(np.isfinite(after[name]).all() for name in before)
    unchanged = [name for name in before if np.array_equal(before[name], after[name])]
    assert unchanged == [name for name in before if name.endswith(("selection_bias", "layer_scale"))]


@pytest.mark.slow
def test_an_adapter_of_phi3_has_its_packed_modules(tmp_path):
    main(
        [
            "export",
            tuned("phi3_partial_rope", tmp_path, "--lora.rank", "2"),
            str(tmp_path / "out"),
            "--adapter",
        ]
    )
    targets = json.loads((tmp_path / "out/adapter_config.json").read_text())["target_modules"]
    assert targets == ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["gemma3_multimodal", "gemma4_multimodal"])
def test_an_adapter_of_a_multimodal_base_names_only_its_text_model(case, tmp_path):
    run, out = tuned(case, tmp_path, "--lora.rank", "2", "--lora.targets", "q_proj"), tmp_path / "out"
    export_main([run, str(out), "--adapter"])
    targets = json.loads((out / "adapter_config.json").read_text())["target_modules"]
    layers = range(config_of(source_of(case)).num_layers)
    assert targets == [f"model.language_model.layers.{layer}.self_attn.q_proj" for layer in layers]
    tokens = expected(case)["input_ids"]
    np.testing.assert_allclose(*(jaxattn.load(x, dtype="float32")(tokens) for x in (run, out)), atol=1e-5)


@pytest.mark.exhaustive
def test_an_adapter_that_peft_would_not_find_in_the_base_is_refused(tmp_path):
    run = tuned("phi3_partial_rope", tmp_path, "--lora.rank", "2", "--lora.targets", "q_proj")
    with pytest.raises(CheckpointError, match=r"has no module .*q_proj"):
        export_main([run, str(tmp_path / "out"), "--adapter"])
