"""An exported model is the same model. cases/check_exports.py puts what is left here to transformers."""

import json

import numpy as np
import pytest
from tokenizers import Regex, normalizers, pre_tokenizers

import jaxattn
from jaxattn import CheckpointError, InputError
from jaxattn.architectures import to_transformers
from jaxattn.checkpoints import export
from jaxattn.checkpoints.opening import open_source
from jaxattn.cli import convert
from jaxattn.cli.export import main
from jaxattn.text.tokenizer import Tokenizer
from tests.checkpoints.samples import (
    HUB_MODELS,
    assert_same_bits,
    copy_of,
    expected,
    further,
    hub_answers,
    loadable_cases,
    logits_of,
    random_model,
    read_tensors,
    source_of,
    weights_of,
)

SIZES = {"vocab_size": 256, "context_length": 32, "num_layers": 2, "num_heads": 4, "width": 16}
LLAMA = {"norm": "rms", "gated_mlp": True, "position_encoding": "rope", "activation": "silu", "bias": False}
GEMMA = LLAMA | {"norm_unit_offset": True, "embedding_scale": 4.0}
QWEN_MOE = LLAMA | {"num_experts": 4, "dense_layers": (0,)}
GPT_OSS = LLAMA | {"num_experts": 4, "activation": "quick_gelu", "swiglu_limit": 7, "router_bias": True}
GPT_OSS |= {"attention_sinks": True}
LATENT = LLAMA | {"kv_latent_dim": 6, "head_dim": 8, "rope_dim": 4}
GEMMA4 = LLAMA | {"norm_placement": "both", "qk_norm": True, "value_norm": True, "layer_scale": True}
GEMMA4 |= {"attention_scale": 1, "embedding_scale": 4}


def exported(source, tmp_path, *options):
    main([str(source), str(tmp_path / "exported"), *options])
    return tmp_path / "exported"


def qwens_tokenizer():
    """Bytes, split into words as Qwen's tokenizer.json does."""
    words = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
        r"|\s+(?!\S)|\s+"
    )
    backend = Tokenizer.for_bytes().backend
    backend.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(Regex(words), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, backend.pre_tokenizer])
    return Tokenizer(backend)


def json_in(folder, name):
    return json.loads((folder / name).read_text())


def leave_answer(tmp_path, **answer):
    np.savez(tmp_path / "jaxattn_answer.npz", **answer)


def leave_text(tmp_path, source, text):
    ids = open_source(source).tokenizer().encode(text)[None]
    logits = logits_of(jaxattn.load(source, dtype="float32"), ids)
    leave_answer(tmp_path, input_ids=ids, logits=logits, text=text)


@pytest.mark.parametrize("case", loadable_cases())
def test_weights_come_back_bit_for_bit(case, tmp_path):
    folder = exported(source_of(case), tmp_path)
    before, after = weights_of(source_of(case)), weights_of(folder)
    assert_same_bits({name: after[name] for name in before}, before)
    assert not any(after[name].any() for name in after.keys() - before.keys())  # biases that nanoGPT lacks
    assert (
        to_transformers(open_source(folder).config)[0]
        == to_transformers(open_source(source_of(case)).config)[0]
    )
    leave_answer(tmp_path, **expected(case))


@pytest.mark.parametrize("case", ["gpt2_bf16_safetensors", "qwen3_qk_norm", "mistral_sliding_window"])
def test_the_tensors_are_those_that_transformers_saved(case, tmp_path):
    folder = exported(source_of(case), tmp_path)
    assert_same_bits(read_tensors(folder), read_tensors(source_of(case)))
    theirs, ours = (json.loads((path / "config.json").read_text()) for path in (source_of(case), folder))
    shared = theirs.keys() & ours.keys() - {"max_window_layers"}  # layer_types overrides it
    assert {key: ours[key] for key in shared} == {key: theirs[key] for key in shared}


@pytest.mark.parametrize(
    ("options", "architecture", "tokenizer"),
    [
        ({"bias": False}, "gpt2", Tokenizer.for_characters("Fog until noon.\né ")),
        further(LLAMA | {"qkv_bias": True, "mlp_bias": True}, "llama", Tokenizer.for_bytes()),
        further(
            LLAMA | {"sliding_window": 3, "window_layers": (0,), "width": 18, "head_dim": 4},
            "ministral",
            None,
        ),
        (LLAMA | {"qkv_bias": True}, "llama", Tokenizer.for_characters("Fog until noon.\né ")),
        (LLAMA | {"qkv_bias": True}, "qwen2", qwens_tokenizer()),
        (LLAMA | {"qkv_bias": True, "sliding_window": 3}, "smollm3", Tokenizer.for_bytes()),
        further(LLAMA | {"qkv_bias": True, "sliding_window": 3}, "qwen2", None),
        further(
            LLAMA | {"rope_scaling": "yarn", "rope_factor": 2, "rope_original_context": 24}, "llama", None
        ),
        further(LLAMA | {"rope_dim": 2}, "phi3", Tokenizer.for_characters("Fog until noon.\né ")),
        further(GEMMA, "gemma", Tokenizer.for_characters("Fog until noon.\né ")),
        further(GEMMA | {"norm_placement": "both"}, "gemma2", Tokenizer.for_bytes()),
        further(GEMMA | {"norm_placement": "both", "qk_norm": True}, "gemma3_text", Tokenizer.for_bytes()),
        further(LLAMA | {"num_experts": 4, "expert_width": 8}, "mixtral", Tokenizer.for_bytes()),
        further(QWEN_MOE | {"qk_norm": True}, "qwen3_moe", Tokenizer.for_characters("Fog until noon.\né ")),
        further(
            QWEN_MOE | {"shared_expert_width": 8, "shared_expert_gate": True},
            "qwen2_moe",
            Tokenizer.for_characters("Fog until noon.\né "),
        ),
        further(GPT_OSS, "gpt_oss", Tokenizer.for_characters("Fog until noon.\né ")),
        further(LATENT, "deepseek_v3", Tokenizer.for_characters("Fog until noon.\né ")),
        further(
            LATENT | {"rope_scaling": "yarn", "rope_factor": 3, "attention_scale": 0.7}, "deepseek_v3", None
        ),
        further(GEMMA4, "gemma4_text", Tokenizer.for_characters("Fog until noon.\né ")),
        further(
            GEMMA4
            | {"sliding_window": 3, "window_layers": (0,), "window_rope_theta": 20, "global_kv_heads": 2}
            | {"global_head_dim": 8, "rope_scaling": "yarn", "rope_factor": 2, "rope_original_context": 16},
            "gemma4_text",
            None,
        ),
        further(LLAMA | {"qk_norm": True}, "qwen3", Tokenizer.for_characters("Fog until noon.\né ")),
        further(LLAMA | {"sliding_window": 3}, "mistral", Tokenizer.for_characters("Fog until noon.\né ")),
    ],
)
def test_a_model_of_our_own_keeps_its_logits_and_tokenizer(options, architecture, tokenizer, tmp_path):
    model = random_model(**SIZES | options)
    jaxattn.save(model, tmp_path / "saved", tokenizer=tokenizer and tokenizer.backend)
    folder = exported(tmp_path / "saved", tmp_path)
    assert json.loads((folder / "config.json").read_text())["model_type"] == architecture
    assert open_source(folder).tokenizer() == tokenizer

    text = "Fog  until\nnoon . é"
    ids = (tokenizer or Tokenizer.for_bytes()).encode(text)[None]
    logits = logits_of(model, ids)
    np.testing.assert_allclose(logits_of(jaxattn.load(folder, dtype="float32"), ids), logits, atol=1e-5)
    leave_answer(tmp_path, input_ids=ids, logits=logits, **({"text": text} if tokenizer else {}))


@pytest.mark.parametrize("case", ["gpt2_bf16_safetensors", further("qwen3_qk_norm")])
@pytest.mark.parametrize("settings", [{}, {"tokenizer_class": "GPT2Tokenizer"}])
def test_no_familys_class_gets_to_rebuild_the_tokenizer(settings, case, tmp_path):
    source, backend = copy_of(case, tmp_path), Tokenizer.for_characters("Fog ").backend
    backend.add_special_tokens(["<|endoftext|>"])
    backend.save(str(source / "tokenizer.json"))
    (source / "tokenizer_config.json").write_text(json.dumps(settings | {"model_max_length": 9}))
    written = json_in(exported(source, tmp_path), "tokenizer_config.json")
    assert (written["tokenizer_class"], written["model_max_length"]) == ("PreTrainedTokenizerFast", 9)
    assert written["eos_token"] == "<|endoftext|>"  # the default of the class that it replaces
    leave_text(tmp_path, source, "Fog go<|endoftext|>")


def test_settings_that_name_no_class_stay_as_they_are(tmp_path):
    source, tokenizer = copy_of("gpt2_bf16_safetensors", tmp_path), Tokenizer.for_characters("Fog ")
    tokenizer.backend.save(str(source / "tokenizer.json"))
    (source / "tokenizer_config.json").write_text(settings := '{"model_max_length": 99}')
    folder = exported(source, tmp_path)
    assert (folder / "tokenizer_config.json").read_text() == settings
    assert json_in(folder, "config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    leave_text(tmp_path, source, "Fog go")


@pytest.mark.parametrize(
    ("generation", "merged"),
    [
        (None, {"bos_token_id": None, "eos_token_id": [2, 0]}),
        ({"eos_token_id": [7, 2], "top_k": 3}, {"eos_token_id": [7, 2, 0], "top_k": 3}),
    ],
)
def test_every_end_id_stops_transformers_too(generation, merged, tmp_path):
    jaxattn.save(random_model(**SIZES, eos_ids=(2, 0)), saved := tmp_path / "saved")
    if generation is not None:
        (saved / "generation_config.json").write_text(json.dumps(generation))
    folder = exported(saved, tmp_path)
    convert.main([str(saved), str(tmp_path / "converted"), "--dtype", "float32"])
    for written in (folder, tmp_path / "converted"):
        assert json_in(written, "generation_config.json") == merged
    assert sorted(json_in(folder, "config.json")["eos_token_id"]) == sorted(merged["eos_token_id"])


def test_a_config_without_end_ids_gets_the_tokenizers(tmp_path):
    (backend := Tokenizer.for_characters("Fog ").backend).add_special_tokens(["<|endoftext|>"])
    jaxattn.save(random_model(**SIZES), tmp_path / "saved", tokenizer=backend)
    assert json_in(exported(tmp_path / "saved", tmp_path), "generation_config.json")["eos_token_id"] == 4


def test_a_large_model_is_sharded(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 8000)
    folder = exported(source_of("qwen3_qk_norm"), tmp_path)
    assert len(list(folder.glob("model-*-of-*.safetensors"))) > 2
    assert_same_bits(weights_of(folder), weights_of(source_of("qwen3_qk_norm")))
    leave_answer(tmp_path, **expected("qwen3_qk_norm"))


@pytest.mark.parametrize(
    ("options", "named"),
    [({"num_kv_heads": 2}, "num_kv_heads = 2"), (LLAMA | {"attention_scale": 0.3}, "attention_scale = 0.3")],
)
def test_options_that_transformers_lacks_are_refused_by_name(options, named, tmp_path):
    jaxattn.save(random_model(**SIZES | options), tmp_path / "saved")
    with pytest.raises(CheckpointError, match=named):
        exported(tmp_path / "saved", tmp_path)
    assert not (tmp_path / "exported").exists()


def test_export_refuses_overflow_and_replaces_only_with_force(tmp_path):
    with pytest.raises(CheckpointError, match=r"down_proj.*bfloat16"):
        exported(source_of("llama_outside_fp16_range"), tmp_path, "--dtype", "float16")
    exported(source_of("llmc_float32"), tmp_path)
    with pytest.raises(InputError, match="--force"):
        exported(source_of("llmc_float32"), tmp_path)
    folder = exported(source_of("llmc_float32"), tmp_path, "--force", "--dtype", "bfloat16")
    assert open_source(folder).stored_dtypes == {"bfloat16"}


@pytest.mark.slow
@pytest.mark.parametrize("name", [HUB_MODELS[0], further(HUB_MODELS[1])])
def test_a_hub_model_comes_back_with_its_tokenizer(name, tmp_path):
    answer = hub_answers(name)
    folder = exported(name, tmp_path)
    assert_same_bits(weights_of(folder), weights_of(name))
    assert open_source(folder).tokenizer() == open_source(name).tokenizer()
    logits = logits_of(jaxattn.load(folder, dtype="float32"), answer["input_ids"])
    leave_answer(tmp_path, input_ids=answer["input_ids"], logits=logits, text=answer["prompt"])
