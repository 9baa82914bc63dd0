"""Checkpoints with experts, latent attention or shared keys: their tensors, float16, and adapters."""

import dataclasses
import json
import re

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn import CheckpointError, InputError
from jaxattn.architectures.layout import slots
from jaxattn.checkpoints.adapters import LoRA, names_of
from jaxattn.checkpoints.conversion import Conversion
from jaxattn.checkpoints.export import plan_export
from jaxattn.checkpoints.fp16.report import check_fp16
from jaxattn.checkpoints.opening import open_source
from jaxattn.cli import main
from jaxattn.model.lora import with_lora
from jaxattn.model.weights import named_weights, with_weights
from jaxattn_train.utilisation import attention_operations, matrix_weights
from tests.checkpoints.samples import (
    DROP,
    EXPERT_CASES,
    TOLERANCE,
    assert_same_bits,
    copy_of,
    expected,
    further,
    logits_of,
    read_tensors,
    source_of,
    weights_of,
    write_tensors,
)
from tests.checkpoints.test_families import config_of, tuned

CASES = (*EXPERT_CASES, "gemma4_shared_layers")


@pytest.mark.parametrize("case", ["mixtral_window", "qwen3_moe_yarn"])
def test_stacked_experts_are_the_same_model(case, tmp_path):
    source, tensors = copy_of(case, tmp_path), {}
    ours = weights_of(source, dtype="bfloat16")
    for name, tensor in read_tensors(source).items():
        if layer := re.match(r"model\.layers\.(\d)\..*experts", name):
            for own, theirs in (("up", "gate_up_proj"), ("down", "down_proj")):
                stack = ours[f"blocks.{layer[1]}.mlp.experts.{own}.weight"]
                tensors[f"model.layers.{layer[1]}.mlp.experts.{theirs}"] = stack
        else:
            tensors[name.replace("block_sparse_moe", "mlp")] = tensor
    write_tensors(source, tensors)
    assert_same_bits(weights_of(source), weights_of(source_of(case)))


def test_gemmas_experts_may_lie_apart(tmp_path):
    tensors = read_tensors(source := copy_of("gemma4_multimodal", tmp_path))
    for name in [name for name in tensors if ".experts." in name]:
        module, _, leaf = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for expert, matrix in enumerate(tensors.pop(name)):
            names = (f"{module}.{expert}.{part}.weight" for part in parts)
            tensors |= dict(zip(names, np.split(matrix, len(parts)), strict=True))
    write_tensors(source, tensors)
    assert_same_bits(weights_of(source), weights_of(source_of("gemma4_multimodal")))


def test_a_missing_expert_is_named(tmp_path):
    source, name = copy_of("qwen3_moe_yarn", tmp_path), "model.layers.0.mlp.experts.4.up_proj.weight"
    write_tensors(source, read_tensors(source) | {name: DROP})
    with pytest.raises(CheckpointError, match=rf"{name}.*is missing"):
        open_source(source)


def test_the_layer_for_later_tokens_is_skipped_and_reported(tmp_path):
    published = {"num_nextn_predict_layers": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    source = open_source(copy_of("deepseek_v3_latent", tmp_path, ep_size=1, moe_layer_freq=1, **published))
    (note,) = source.notes
    assert re.search(r"Skipped 4 tensors.*model\.layers\.2\.", note)


def test_only_a_sharing_layers_own_keys_are_skipped(tmp_path):
    tensors = read_tensors(source := copy_of("gemma4_shared_layers", tmp_path))
    write_tensors(source, tensors | {"model.layers.2.self_attn.k_proj.weight": np.ones((16, 32), "f4")})
    assert "layers.2.self_attn.k_proj" in open_source(source).notes[0]
    write_tensors(source, tensors | {"model.layers.1.self_attn.v_norm.weight": np.ones(12, "f4")})
    with pytest.raises(CheckpointError, match="left over"):
        open_source(source)


def test_a_float32_selection_bias_stays_so_and_widens_nothing_else():
    conversion = plan_export(open_source(source_of("deepseek_v3_latent")))
    wide = [name for name, weight in conversion.weights() if weight.dtype.name != "bfloat16"]
    assert wide == ["blocks.1.mlp.router.selection_bias"]


@pytest.mark.parametrize("case", ["mixtral_window", "gpt_oss_sinks", "gemma4_shared_layers"])
def test_export_writes_the_tensors_that_transformers_saved(case, tmp_path):
    main(["export", str(source_of(case)), str(tmp_path / "out")])
    assert_same_bits(read_tensors(tmp_path / "out"), read_tensors(source_of(case)))


@pytest.mark.parametrize("case", [x if x == "gemma4_shared_layers" else further(x) for x in CASES])
def test_the_fp16_probe_runs_the_model_itself(case, monkeypatch):
    answer = expected(case)
    monkeypatch.setattr("jaxattn.checkpoints.fp16.probe._probe_tokens", lambda _: answer["input_ids"][:1])
    report = check_fp16(open_source(source_of(case)), keep_float32=False)
    assert report.probe.logit_peak == pytest.approx(np.abs(answer["logits"][0]).max(), abs=TOLERANCE)
    assert 0 < report.probe.logit_difference < 0.02 * report.probe.logit_peak
    assert (report.overflow, report.warnings) == (None, [])


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES)
def test_each_converts_to_float16(case, tmp_path):
    main(["convert", str(source_of(case)), str(tmp_path / "out"), "--dtype", "float16"])
    answer, model = expected(case), jaxattn.load(tmp_path / "out", dtype="float16")
    errors = np.abs(logits_of(model, answer["input_ids"]) - answer["logits"]).max(-1)
    assert np.median(errors) < 0.005 * np.abs(answer["logits"]).max()  # a token may change its experts
    assert jaxattn.generate(model, answer["input_ids"].tolist(), max_new_tokens=1).tokens.tolist() == (
        answer["greedy"][:, :1].tolist()
    )


@pytest.mark.slow
def test_an_overflow_inside_an_expert_is_found(tmp_path):
    tensors = read_tensors(source := copy_of("mixtral_window", tmp_path))
    factors = {"w1": 2**9, "w3": 2**9, "w2": 2**-12}
    for name in (name for name in tensors if "layers.1.block_sparse_moe.experts.2" in name):
        tensors[name] = tensors[name].astype("f4") * factors[name.split(".")[-2]]
    write_tensors(source, tensors)
    assert "activations of blocks.1.mlp" in check_fp16(open_source(source), keep_float32=False).overflow
    assert check_fp16(open_source(source), keep_float32=True).float32_parts == ("blocks.1.mlp",)


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", ["blocks.0.attention", "blocks.2.attention", "layer_inputs"])
def test_layers_that_share_keys_may_differ_in_dtype(part):
    answer, source = expected("gemma4_shared_layers"), open_source(source_of("gemma4_shared_layers"))
    model = Conversion(source, np.dtype("float16"), (part,)).load()
    np.testing.assert_allclose(logits_of(model, answer["input_ids"]), answer["logits"], atol=0.1)
    tokens = jaxattn.generate(model, answer["input_ids"].tolist(), max_new_tokens=8).tokens
    assert tokens.tolist() == answer["greedy"].tolist()


@pytest.mark.parametrize(
    ("case", "target"),
    [
        *(("mixtral_window", x) for x in ("w1", "gate", "experts", "gate_up_proj")),
        *(("qwen3_moe_yarn", "layers.0.mlp.gate"), ("gpt_oss_sinks", "router")),
    ],
)
def test_lora_refuses_the_experts_and_the_router(case, target):
    with pytest.raises(InputError, match=r"leaves the experts and their router frozen.*q_proj"):
        LoRA(2, 4.0, (target,)).resolve(config_of(source_of(case)))


@pytest.mark.parametrize("case", CASES)
def test_lora_adapts_every_other_matrix_under_the_checkpoints_names(case):
    config = config_of(source_of(case))
    layout, targets = LoRA(2, 4.0).resolve(config)
    tensors = read_tensors(source_of(case))
    matrices = {
        name.replace("language_model.", "").removesuffix(".weight")
        for name, x in tensors.items()
        if x.ndim == 2
        and ".layers." in name
        and not re.search(r"\.experts|router|(\.|expert_)gate\.w|vision", name)
    }
    assert {target.name for target in targets} == matrices
    assert LoRA(2, 4.0, names_of(targets, config, layout)).resolve(config)[1] == targets


@pytest.mark.slow
def test_the_latent_cache_absorbs_an_adapter_too():
    base, rng = jaxattn.load(source_of("deepseek_v3_latent"), dtype="float32"), np.random.default_rng(0)
    model = with_lora(base, LoRA(2, 4.0, ("kv_b_proj",)).resolve(base.config)[1], 2, 1.0)
    noise = {name: rng.normal(0, 0.3, x.shape).astype("f4") for name, x in named_weights(model).items()}
    model, ids = with_weights(model, noise | named_weights(base)), expected("deepseek_v3_latent")["input_ids"]
    cache = jaxattn.KVCache.empty(model, batch=2, size=24)
    assert [x.shape for x in jax.tree.leaves((cache.keys, cache.values))] == [(2, 24, 1, 10 + 8)] * 2
    logits = jaxattn.prefill(model, ids, cache)[0]
    np.testing.assert_allclose(logits, logits_of(model, ids)[:, -1], rtol=0, atol=TOLERANCE)
    assert np.abs(logits - expected("deepseek_v3_latent")["logits"][:, -1]).max() > 0.1


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["gemma4_shared_layers", "gpt_oss_sinks", "deepseek_v3_latent"])
def test_a_text_of_many_windows_and_pages_decodes_as_it_is_scored(case, tmp_path):
    model = jaxattn.load(copy_of(case, tmp_path, max_position_embeddings=512), dtype="float32")
    prompts = [np.random.default_rng(0).integers(53, size=size).tolist() for size in (300, 7)]
    completions = jaxattn.Engine(model, max_requests=2, step_tokens=32).generate(prompts, max_new_tokens=80)
    generated = jaxattn.generate(model, prompts, max_new_tokens=80).tokens.tolist()
    for prompt, completion, tokens in zip(prompts, completions, generated, strict=True):
        logits = logits_of(model, [prompt + completion.tokens])[0, len(prompt) - 1 : -1]
        assert completion.tokens == tokens == logits.argmax(1).tolist()
        np.testing.assert_allclose(completion.logprobs, jax.nn.log_softmax(logits).max(1), atol=TOLERANCE)


def losses(run):
    with open(f"{run}/metrics.jsonl", encoding="utf-8") as file:
        return [[x["loss"], x["grad_norm"]] for x in map(json.loads, file) if "grad_norm" in x]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "case", ["gpt_oss_sinks", "deepseek_v3_latent", "gemma4_multimodal", "gemma4_shared_layers"]
)
def test_remat_fsdp_and_context_parallelism_change_nothing(case, tmp_path):
    found = []
    for flags in ([], ["--remat", "--fsdp", "--context-parallel", "2"]):
        (folder := tmp_path / str(len(flags))).mkdir()
        found.append(losses(tuned(case, folder, "--dtype", "float32", *flags)))
    assert len(found[0]) == 2
    np.testing.assert_allclose(*found, rtol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES)
def test_lora_trains_each_and_leaves_the_experts(case, tmp_path):
    run = tuned(case, tmp_path, "--lora.rank", "2", "--fsdp")
    before, after = weights_of(source_of(case)), weights_of(run)
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    targets = LoRA(2, 4.0).resolve(config_of(source_of(case)))[1]
    assert changed == {f"{target.layer}.weight" for target in targets}
    main(["export", run, str(tmp_path / "exported"), "--dtype", "float32"])
    assert_same_bits(weights_of(tmp_path / "exported"), after)


def test_utilisation_counts_what_a_token_uses():
    config = config_of(source_of("deepseek_v3_latent"))
    attention = 32 * (12 + 10 + 8) + 12 * 4 * 14 + 10 * 4 * (6 + 5) + 4 * 5 * 32
    routed = 9 * 32 + (3 + 2) * 3 * 32 * 8
    assert matrix_weights(config) == 2 * attention + 3 * 32 * 40 + routed + 53 * 32
    assert attention_operations(config, 1) == 2 * 2 * 4 * (14 + 5)


def test_tracing_stops_at_the_stored_layers_whatever_the_later_ones_share():
    config = dataclasses.replace(
        config_of(source_of("gemma4_shared_layers")), num_layers=40, shared_kv_layers=30
    )
    assert {slot.layer for slot in slots(config, ["layers.0.x", "layers.1.x"])} == {None, 0, 1, 2}
