"""Write a test checkpoint for each newer family, with its special options on and large enough to matter.

Run `python make_families.py` in the environment that make.py needs.
"""

import shutil
import sys
import zlib

import make
import numpy as np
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
    "qwen3_yarn": ("qwen3", {"head_dim": 16, "rope_parameters": make.rope(100.0, "yarn", **YARN)}),
}


def special_weight(name, shape):
    """For the tensors that `make.random_weight` does not know."""
    if len(shape) == 3:
        return (torch.randn(shape) / shape[2] ** 0.5).to(BF16)
    return None


def one_family(folder, model_type, settings):
    model = make.llama(BF16, model_type, **SIZES | settings)
    for name, weight in model.state_dict().items():
        if (values := special_weight(name, weight.shape)) is not None:
            weight.copy_(values)
    if model_type == "gemma":  # or a tied model with scaled embeddings only repeats its last token
        model.model.embed_tokens.weight.mul_(1 / 8)
    make.save_hf_bf16(model, folder)
    make.write_expected(model, folder)
    return model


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


def main():
    transformers.logging.disable_progress_bar()
    for name in sys.argv[1:] or (*CASES, "gemma3_multimodal"):
        shutil.rmtree(folder := make.ROOT / name, ignore_errors=True)
        folder.mkdir()
        torch.manual_seed(zlib.crc32(name.encode()))
        model = one_family(folder, *CASES[name]) if name in CASES else gemma3_multimodal(folder)
        if name == "gemma2_soft_caps":
            write_gradients(model, folder)
        print(name)


if __name__ == "__main__":
    main()
