"""Write a test checkpoint for each newer family, with its special options on and large enough to matter.

Run `python make_families.py` in the environment that make.py needs.
"""

import copy
import shutil
import sys
import zlib

import make
import numpy as np
import safetensors.torch
import torch
import transformers

BF16 = torch.bfloat16
SIZES = {"vocab_size": 53, "hidden_size": 32, "intermediate_size": 40, "pad_token_id": None}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-2}
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = {"head_dim": 12, "attention_bias": True, "tie_word_embeddings": False}
GEMMA2 = GEMMA | MIXED | {"query_pre_attn_scalar": 20, "final_logit_softcapping": 8.0}
GEMMA3_ROPE = {"full_attention": make.rope(500.0, "linear", factor=4.0), "sliding_attention": make.rope(30.0)}
YARN = {"factor": 4.0, "original_max_position_embeddings": 16}
RAMP = {"beta_fast": 2.0, "beta_slow": 0.2, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
QWEN_MOE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
QWEN_MOE |= {"use_sliding_window": True, "sliding_window": 6}
LATENT = {"kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 5}
LATENT |= {"num_key_value_heads": 4, "attention_bias": True, "first_k_dense_replace": 1}
LATENT |= {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
LATENT |= {"n_shared_experts": 2, "moe_intermediate_size": 8}
GEMMA4_ROPE = GEMMA3_ROPE | {
    "full_attention": make.rope(50.0, "proportional", partial_rotary_factor=0.5, factor=2.0)
}
GEMMA4 = GEMMA | MIXED | {"head_dim": 8, "global_head_dim": 12, "rope_parameters": GEMMA4_ROPE}
GEMMA4 |= {"vocab_size_per_layer_input": SIZES["vocab_size"], "final_logit_softcapping": 8.0}
CASES = {
    "gemma_tied": ("gemma", GEMMA | {"tie_word_embeddings": True}),
    "gemma2_soft_caps": ("gemma2", GEMMA2 | {"attn_logit_softcapping": 1.5}),
    "gemma3_two_ropes": ("gemma3_text", GEMMA2 | {"rope_parameters": GEMMA3_ROPE}),
    "phi3_partial_rope": ("phi3", {"sliding_window": 7, "partial_rotary_factor": 0.75}),
    "olmo2_post_norms": (
        "olmo2",
        {"attention_bias": True, "rope_parameters": make.rope(100.0, "yarn", **YARN, **RAMP)},
    ),
    "smollm3_no_rope": (
        "smollm3",
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5, "mlp_bias": True},
    ),
    "ministral_mixed_windows": ("ministral", MIXED | {"head_dim": 10}),
    "mixtral_window": ("mixtral", {"num_local_experts": 4, "intermediate_size": 12, "sliding_window": 7}),
    "qwen2_moe_shared_expert": (
        "qwen2_moe",
        QWEN_MOE | {"shared_expert_intermediate_size": 20, "decoder_sparse_step": 2},
    ),
    "qwen3_moe_yarn": (
        "qwen3_moe",
        QWEN_MOE
        | {"norm_topk_prob": True, "mlp_only_layers": [1], "head_dim": 12, "attention_bias": True}
        | {"rope_parameters": make.rope(100.0, "yarn", **YARN)},
    ),
    "gpt_oss_sinks": (
        "gpt_oss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 12, "head_dim": 12}
        | {"sliding_window": 5, "rope_parameters": make.rope(100.0, "yarn", **YARN, truncate=False)},
    ),
    "deepseek_v3_latent": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": 12, "rope_parameters": make.rope(100.0, "yarn", **YARN, **RAMP)},
    ),
    "deepseek_v3_whole_queries": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    ),
    "gemma4_shared_layers": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": 2 * MIXED["layer_types"], "intermediate_size": 16}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 6},
    ),
    "qwen3_yarn": ("qwen3", {"head_dim": 16, "rope_parameters": make.rope(100.0, "yarn", **YARN)}),
}


def randomise_special_weights(model):
    """Those that `make.random_weight` does not know."""
    for name, weight in model.state_dict().items():
        noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        if name.endswith("e_score_correction_bias"):  # which is float32 in any checkpoint
            weight.copy_(0.2 * noise)
        elif name.endswith(("sinks", "_proj_bias", "router.bias")):
            weight.copy_(noise.to(BF16))
        elif name.endswith("layer_scalar"):
            weight.copy_((0.7 + 0.1 * noise).to(BF16))
        elif model.config.model_type == "gpt_oss" and weight.ndim == 3:  # large enough to be clipped
            weight.copy_((noise * (0.8 if "gate_up" in name else 0.02)).to(BF16))
        elif weight.ndim == 3:
            weight.copy_((noise / weight.shape[2] ** 0.5).to(BF16))
        elif "gemma4" in model.config.model_type and name.endswith(
            "q_norm.weight"
        ):  # its scores have no scale
            weight.mul_(0.5)


def one_family(folder, model_type, settings):
    model = make.llama(BF16, model_type, **SIZES | settings)
    randomise_special_weights(model)
    if model_type == "gemma":  # or a tied model with scaled embeddings only repeats its last token
        model.model.embed_tokens.weight.mul_(1 / 8)
    make.save_hf_bf16(model, folder)
    if model_type == "deepseek_v3":
        as_deepseek_publishes(model, folder / "model" / "model.safetensors")
    make.write_expected(model, folder)
    return model


def as_deepseek_publishes(model, path):
    """With the routers' biases in float32, and a layer for multi-token prediction."""
    tensors = safetensors.torch.load_file(path)
    tensors |= {name: x for name, x in model.state_dict().items() if name.endswith("correction_bias")}
    for name in ("eh_proj", "enorm", "shared_head.norm", "self_attn.o_proj"):
        tensors[f"model.layers.2.{name}.weight"] = torch.ones(2, dtype=BF16)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def write_gradients(model, folder):
    """Of the mean loss on the expected prompts, in float32, under the model's own names."""
    ids = torch.tensor(np.load(folder / "expected.npz")["input_ids"]).long()
    model.requires_grad_(True)(ids, labels=ids).loss.backward()
    np.savez(folder / "gradients.npz", **{name: x.grad.numpy() for name, x in model.named_parameters()})


def gemma3_multimodal(folder):
    """With the config as Google publishes it: in the keys of transformers 4, and without the defaults."""
    text = make.LLAMA_SIZES | SIZES | {"head_dim": 12, "sliding_window": 5, "sliding_window_pattern": 2}
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "model_type": "gemma3_text"}
    vision = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 3, "num_attention_heads": 1}
    vision |= {"image_size": 4, "patch_size": 2, "vision_use_head": False}
    values = {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 4, "eos_token_id": [1, 6]}
    model = transformers.Gemma3ForConditionalGeneration(transformers.Gemma3Config(**values))
    model.eval().requires_grad_(False).set_attn_implementation("eager")
    for name, parameter in model.named_parameters():
        scale = 1 / 8 if "embed_tokens" in name else 1
        parameter.copy_(scale * make.random_weight(name, parameter.shape).to(BF16))
    make.save_hf_bf16(model, folder)
    make.edit_config(folder / "model", text_config=text)
    model.config.vocab_size = SIZES["vocab_size"]
    make.write_expected(model, folder)


def save_gemma4(model, folder):
    model.eval().requires_grad_(False).set_attn_implementation("eager")
    for name, parameter in model.named_parameters():
        scale = 1 / 4 if "embed_tokens" in name else 1
        parameter.copy_(scale * make.random_weight(name, parameter.shape).to(BF16))
    randomise_special_weights(model)
    make.save_hf_bf16(model, folder)


def gemma4_multimodal(folder):
    """With experts, and with the keys for the global layers' heads as Google publishes them."""
    text = make.LLAMA_SIZES | SIZES | GEMMA4 | {"tie_word_embeddings": True, "pad_token_id": 0}
    text |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
    text |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
    text |= {"use_bidirectional_attention": "vision", "model_type": "gemma4_text", "attention_bias": False}
    vision = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"num_key_value_heads": 1, "head_dim": 4, "patch_size": 2, "position_embedding_size": 4}
    config = transformers.Gemma4Config(
        text_config=copy.deepcopy(text), vision_config=vision, eos_token_id=[1, 6]
    )
    model = transformers.Gemma4ForConditionalGeneration(config)
    save_gemma4(model, folder)
    make.edit_config(folder / "model", text_config=text)
    model.config.vocab_size = SIZES["vocab_size"]
    make.write_expected(model, folder)


def gemma4_unified(folder):
    text = make.LLAMA_SIZES | SIZES | GEMMA4 | {"tie_word_embeddings": True, "pad_token_id": 0}
    text |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    text = {key: value for key, value in text.items() if "per_layer_input" not in key}
    model = transformers.Gemma4UnifiedForConditionalGeneration(
        transformers.Gemma4UnifiedConfig(text_config=text)
    )
    save_gemma4(model, folder)
    model.config.vocab_size = SIZES["vocab_size"]
    make.write_expected(model, folder)


MULTIMODAL = {x.__name__: x for x in (gemma3_multimodal, gemma4_multimodal, gemma4_unified)}


def main():
    transformers.logging.disable_progress_bar()
    for name in sys.argv[1:] or (*CASES, *MULTIMODAL):
        shutil.rmtree(folder := make.ROOT / name, ignore_errors=True)
        folder.mkdir()
        torch.manual_seed(zlib.crc32(name.encode()))
        model = one_family(folder, *CASES[name]) if name in CASES else MULTIMODAL[name](folder)
        if name in ("gemma2_soft_caps", "deepseek_v3_latent", "gpt_oss_sinks"):
            write_gradients(model, folder)
        print(name)


if __name__ == "__main__":
    main()
