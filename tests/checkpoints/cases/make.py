"""Write the test checkpoints in this folder, each with its right answer.

Run `python make.py` on Linux with Python 3.11, torch 2.13.0, transformers 5.27.1,
safetensors and numpy. README.md describes the cases.
"""

from __future__ import annotations

import copy
import hashlib
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

State = dict[str, Tensor]
Case = Callable[[Path], None]

ROOT = Path(__file__).resolve().parent
BATCH, PROMPT_LENGTH, NEW_TOKENS = 2, 24, 8
MIN_MARGIN = 0.1  # every greedy token beats the runner-up by at least this much
GPT2_MATRICES = ("c_attn.weight", "c_proj.weight", "c_fc.weight")
LLMC_MAGIC = 20240326
LLMC_LAYER_ORDER = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
GPT2_SIZES = {"vocab_size": 131, "n_positions": 48, "n_embd": 60, "n_head": 5, "n_layer": 2}
LLAMA_SIZES = {
    "vocab_size": 173,
    "hidden_size": 60,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "max_position_embeddings": 64,
}
TITAN_NAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "lm_head": "output",
}
CASES: list[Case] = []


def case(function: Case) -> Case:
    """Register a case; its folder takes the function's name."""
    CASES.append(function)
    return function


# Models and their right answers


def random_weight(name: str, shape: torch.Size) -> Tensor:
    """Draw values large enough for every tensor to matter to the logits."""
    noise = torch.randn(shape)
    if name.endswith(".bias"):
        return 0.15 * noise
    if len(shape) == 1:
        return 1.0 + 0.3 * noise
    if "wpe" in name:
        return 0.8 * noise  # keeps a tied model from repeating its last token
    if re.search("wte|embed_tokens|lm_head", name):
        return 0.3 * noise
    fan_in = shape[0] if name.endswith(GPT2_MATRICES) else shape[1]
    gain = 1.3 if re.search("c_attn|q_proj|k_proj", name) else 1.0
    return gain * noise / fan_in**0.5


def build(model_type: str, stored: torch.dtype, **settings: Any) -> PreTrainedModel:
    """Return a float32 model whose weights are exactly representable in `stored`."""
    config = AutoConfig.for_model(model_type, bos_token_id=1, eos_token_id=2, **settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.copy_(random_weight(name, parameter.shape).to(stored))
    return model


def gpt2(stored: torch.dtype, **settings: Any) -> PreTrainedModel:
    return build("gpt2", stored, **(GPT2_SIZES | settings))


def llama(stored: torch.dtype, model_type: str = "llama", **settings: Any) -> PreTrainedModel:
    return build(model_type, stored, **(LLAMA_SIZES | settings))


def continue_greedily(model: PreTrainedModel, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the new tokens and, per row, the smallest lead over the runner-up."""
    margins = []
    for _ in range(NEW_TOKENS):
        best = model(ids, use_cache=False).logits[:, -1].topk(2)
        margins.append(best.values[:, 0] - best.values[:, 1])
        ids = torch.cat([ids, best.indices[:, :1]], dim=1)
    return ids[:, -NEW_TOKENS:], torch.stack(margins).amin(0)


def write_expected(model: PreTrainedModel, folder: Path) -> None:
    """Pick prompts whose continuation is varied and free of near ties; save the answers."""
    prompts = torch.randint(model.config.vocab_size, (512, PROMPT_LENGTH))
    greedy, margins = continue_greedily(model, prompts)
    variety = torch.tensor([len(row.unique()) for row in greedy])
    rows = torch.nonzero((margins >= MIN_MARGIN) & (variety >= 4)).flatten()[:BATCH]
    if len(rows) < BATCH:
        raise RuntimeError(f"{folder.name}: too few prompts with a clear continuation")
    np.savez(
        folder / "expected.npz",
        input_ids=prompts[rows].int().numpy(),
        logits=model(prompts[rows], use_cache=False).logits.numpy(),
        greedy=greedy[rows].int().numpy(),
    )


# Writers


def cast(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """Cast a copy, since casting in place would round the reference's RoPE frequencies."""
    return copy.deepcopy(model).to(dtype)


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")


def write_config(model: PreTrainedModel, dtype: torch.dtype, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], dtype
    config.save_pretrained(folder)


def edit_config(folder: Path, drop: tuple[str, ...] = (), **changes: Any) -> None:
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", {k: v for k, v in config.items() if k not in drop} | changes)


def save_as_if_on_gpu(value: object, path: Path) -> None:
    """torch.save with every storage tagged cuda:0, as a GPU training run leaves it."""
    path.parent.mkdir(exist_ok=True)
    with mock.patch("torch.serialization.location_tag", return_value="cuda:0"):
        torch.save(value, path)


def as_module(state: State) -> nn.Module:
    """Build a module tree with the given parameter names."""
    root = nn.Module()
    for name, tensor in state.items():
        *parents, leaf = name.split(".")
        node = root
        for parent in parents:
            if not hasattr(node, parent):
                node.add_module(parent, nn.Module())
            node = node.get_submodule(parent)
        node.register_parameter(leaf, nn.Parameter(tensor.clone()))
    return root


def warmed_adamw(module: nn.Module) -> torch.optim.AdamW:
    """Return an optimizer that has moments to save, leaving the weights as they are."""
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.0, betas=(0.9, 0.95))
    for parameter in module.parameters():
        parameter.grad = 0.01 * parameter.detach().sin()
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 6e-4
    return optimizer


def linear_layout(model: PreTrainedModel) -> State:
    """GPT-2 weights as nn.Linear holds them, [out, in]."""
    state = model.state_dict()
    return {k: v.T.contiguous() if k.endswith(GPT2_MATRICES) else v for k, v in state.items()}


def causal_mask(size: int, dtype: torch.dtype) -> Tensor:
    return torch.ones(1, 1, size, size, dtype=dtype).tril()


def nanogpt_checkpoint(module: nn.Module, model: PreTrainedModel, bias: bool) -> dict[str, Any]:
    c = model.config
    args = {"n_layer": c.n_layer, "n_head": c.n_head, "n_embd": c.n_embd}
    args |= {"block_size": c.n_positions, "bias": bias, "dropout": 0.1}
    return {
        "model": module.state_dict(),
        "optimizer": warmed_adamw(module).state_dict(),
        "model_args": args | {"vocab_size": c.vocab_size},
        "iter_num": 250,
        "best_val_loss": torch.tensor(2.5),
        "config": args | {"out_dir": "out", "dtype": "bfloat16", "learning_rate": 6e-4},
    }


def write_llmc(model: PreTrainedModel, dtype: torch.dtype, version: int, path: Path) -> None:
    c = model.config
    state = {k.removeprefix("transformer."): v for k, v in linear_layout(model).items()}
    padding = -c.vocab_size % 128
    state["wte.weight"] = nn.functional.pad(state["wte.weight"], (0, 0, 0, padding))
    sizes = [c.n_positions, c.vocab_size, c.n_layer, c.n_head, c.n_embd, c.vocab_size + padding]
    header = np.zeros(256, "<i4")
    header[:8] = [LLMC_MAGIC, version, *sizes]
    kinds = [f"{part}.{leaf}" for part in LLMC_LAYER_ORDER for leaf in ("weight", "bias")]
    layers = [f"h.{i}.{kind}" for kind in kinds for i in range(c.n_layer)]
    names = ["wte.weight", "wpe.weight", *layers, "ln_f.weight", "ln_f.bias"]
    body = torch.cat([state[name].flatten() for name in names]).to(dtype)
    path.write_bytes(header.tobytes() + body.view(torch.uint8).numpy().tobytes())


def join_group(rank: int, size: int, scratch: str) -> None:
    """Join a gloo group whose members talk over the loopback interface."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(f"{scratch}/store", size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def run_two_ranks(worker: Callable[[int, str, State], None], state: State, folder: Path) -> None:
    """Run inside `folder`, since DCP records the path it was given in .metadata."""
    with tempfile.TemporaryDirectory() as scratch, chdir(folder):
        torch.multiprocessing.spawn(worker, args=(scratch, state), nprocs=2)


def write_early_gpt2_config(model: PreTrainedModel, folder: Path) -> None:
    """Write only the keys that the first published GPT-2 configs had."""
    keys = [*GPT2_SIZES, "model_type", "activation_function", "layer_norm_epsilon"]
    config = {key: getattr(model.config, key) for key in keys}
    extras = {"architectures": ["GPT2LMHeadModel"], "n_ctx": model.config.n_positions}
    write_json(folder / "config.json", config | extras)


def scatter_into_views(state: State) -> None:
    """Make each tensor a view into one shared buffer, with the same values but odd strides."""
    buffer = torch.randn(sum(2 * t.numel() + 3 for t in state.values())).bfloat16()
    offset = 3
    for index, (name, tensor) in enumerate(state.items()):
        if tensor.ndim == 1:
            strides = (1 + index % 2,)
        else:
            rows, columns = tensor.shape
            strides = [(1, rows), (columns + 5, 1), (columns, 1)][index % 3]
        state[name] = buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)
        offset += 2 * tensor.numel() + 3


def interleave_heads(weight: Tensor, head_size: int) -> Tensor:
    """Reorder each head's rows so that RoPE pairs (2i, 2i + 1), not (i, i + half)."""
    order = torch.arange(head_size).reshape(2, -1).T.flatten()
    return weight.unflatten(0, (-1, head_size))[:, order].flatten(0, 1)


def titan_state(model: PreTrainedModel) -> State:
    state = {}
    for name, tensor in model.state_dict().items():
        if re.search("[qk]_proj", name):
            tensor = interleave_heads(tensor, model.config.head_dim)
        for old, new in TITAN_NAMES.items():
            name = name.replace(old, new)
        state[name] = tensor.bfloat16()
    return state


def save_titan_shard(rank: int, scratch: str, state: State) -> None:
    join_group(rank, 2, scratch)
    module = fully_shard(as_module(state), mesh=init_device_mesh("cpu", (2,)))
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    optimizer = get_optimizer_state_dict(module, warmed_adamw(module), options=options)
    extras = {"optimizer": optimizer, "train_state": {"step": 500, "ntokens_seen": 64000}}
    dcp.save(module.state_dict() | extras, checkpoint_id="model")
    dist.destroy_process_group()


def save_hf_bf16(model: PreTrainedModel, folder: Path, **options: Any) -> None:
    cast(model, torch.bfloat16).save_pretrained(folder / "model", **options)


def rope(theta: float, rope_type: str = "default", **scaling: float) -> dict[str, Any]:
    return {"rope_type": rope_type, "rope_theta": theta, **scaling}


# Checkpoints that must load


@case
def gpt2_bf16_safetensors(folder: Path) -> None:
    model = gpt2(torch.bfloat16)
    save_hf_bf16(model, folder)
    write_expected(model, folder)


@case
def gpt2_bin_old_layout(folder: Path) -> None:
    model = gpt2(torch.float32, vocab_size=157, n_embd=50)
    state = model.transformer.state_dict()
    for i in range(model.config.n_layer):
        state[f"h.{i}.attn.bias"] = causal_mask(model.config.n_positions, torch.float32)
    state["lm_head.weight"] = state["wte.weight"].detach()
    write_early_gpt2_config(model, folder / "model")
    torch.save(state, folder / "model/pytorch_model.bin")
    write_expected(model, folder)


@case
def gpt2_legacy_format(folder: Path) -> None:
    model = gpt2(torch.float32, vocab_size=101, n_embd=42, n_head=3)
    state = model.state_dict()
    for i in range(model.config.n_layer):
        state[f"transformer.h.{i}.attn.bias"] = causal_mask(model.config.n_positions, torch.uint8)
        state[f"transformer.h.{i}.attn.masked_bias"] = torch.tensor(-1e4)
    write_early_gpt2_config(model, folder / "model")
    torch.save(state, folder / "model/pytorch_model.bin", _use_new_zipfile_serialization=False)
    write_expected(model, folder)


@case
def llama_gqa_sharded(folder: Path) -> None:
    heads = {"hidden_size": 72, "num_attention_heads": 6, "num_key_value_heads": 2}
    model = llama(torch.bfloat16, **heads)
    save_hf_bf16(model, folder, max_shard_size="70KB")
    write_expected(model, folder)


@case
def llama3_rope_tied(folder: Path) -> None:
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    model = llama(
        torch.bfloat16,
        vocab_size=257,
        num_key_value_heads=1,
        tie_word_embeddings=True,
        rms_norm_eps=1e-5,
        max_position_embeddings=512,
        rope_parameters=rope(5e3, "llama3", factor=8.0, original_max_position_embeddings=64, **bands),
    )
    save_hf_bf16(model, folder)
    write_expected(model, folder)


@case
def mistral_sliding_window(folder: Path) -> None:
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3}
    model = llama(torch.bfloat16, "mistral", sliding_window=7, rms_norm_eps=1e-3, **heads)
    save_hf_bf16(model, folder)
    write_expected(model, folder)


@case
def qwen2_qkv_bias(folder: Path) -> None:
    heads = {"hidden_size": 56, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = llama(torch.bfloat16, "qwen2", vocab_size=199, rope_parameters=rope(1e6), **heads)
    save_hf_bf16(model, folder)
    write_expected(model, folder)


@case
def nanogpt_compiled(folder: Path) -> None:
    model = gpt2(torch.float32, vocab_size=113, n_embd=40, activation_function="gelu")
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.zero_()
    module = as_module({k: v for k, v in linear_layout(model).items() if k.endswith(".weight")})
    module.transformer.wte.weight = module.lm_head.weight
    checkpoint = nanogpt_checkpoint(torch.compile(module), model, bias=False)
    save_as_if_on_gpu(checkpoint, folder / "model/ckpt.pt")
    write_expected(model, folder)


@case
def ddp_strided_views(folder: Path) -> None:
    model = llama(torch.bfloat16, vocab_size=109, hidden_size=50, intermediate_size=86)
    with tempfile.TemporaryDirectory() as scratch:
        join_group(0, 1, scratch)
        trainable = cast(model, torch.bfloat16).requires_grad_(True)
        state = nn.parallel.DistributedDataParallel(trainable).state_dict()
        dist.destroy_process_group()
    scatter_into_views(state)
    save_as_if_on_gpu(state, folder / "model.pt")
    write_config(model, torch.bfloat16, folder)
    write_expected(model, folder)


@case
def llmc_bf16(folder: Path) -> None:
    model = gpt2(torch.bfloat16, vocab_size=203, n_positions=40)
    write_llmc(model, torch.bfloat16, 5, folder / "model.bin")
    write_expected(model, folder)


@case
def dcp_torchtitan(folder: Path) -> None:
    params = {"dim": 48, "n_layers": 2, "n_heads": 6, "n_kv_heads": 3, "vocab_size": 149}
    params |= {"multiple_of": 24, "ffn_dim_multiplier": 1.3, "max_seq_len": 64}
    model = llama(
        torch.bfloat16,
        vocab_size=149,
        hidden_size=48,
        intermediate_size=168,
        num_attention_heads=6,
        num_key_value_heads=3,
        rms_norm_eps=1e-5,
        rope_parameters=rope(5e5),
    )
    run_two_ranks(save_titan_shard, titan_state(model), folder)
    write_json(folder / "params.json", params | {"norm_eps": 1e-5, "rope_theta": 5e5})
    write_expected(model, folder)


@case
def llama_outside_fp16_range(folder: Path) -> None:
    model = llama(torch.bfloat16)
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight[:16] *= 2.0**-25  # a power of two, so the values stay exact in bf16
    mlp.down_proj.weight[3, 0] = 2.0**25  # brings the first of those rows back into play
    save_hf_bf16(model, folder)
    write_expected(model, folder)


# Checkpoints that must be refused


class PrintsWhenUnpickled:
    def __reduce__(self) -> tuple[Callable[..., None], tuple[str]]:
        return print, ("PICKLE_GLOBAL_WAS_CALLED",)


def small_gpt2() -> PreTrainedModel:
    return gpt2(torch.bfloat16, vocab_size=101, n_embd=20)


def small_llama(model_type: str = "llama", **settings: Any) -> PreTrainedModel:
    sizes = {"vocab_size": 101, "hidden_size": 20, "intermediate_size": 36}
    return llama(torch.bfloat16, model_type, **sizes, **settings)


def truncate(path: Path) -> None:
    os.truncate(path, path.stat().st_size * 2 // 3)


def must_name(folder: Path, what: str) -> None:
    (folder / "expected.txt").write_text(f"The error must name {what}.\n")


@case
def refuse_truncated_safetensors(folder: Path) -> None:
    save_hf_bf16(small_gpt2(), folder)
    truncate(folder / "model/model.safetensors")
    must_name(folder, "`model.safetensors` and say that it is truncated")


@case
def refuse_truncated_zip(folder: Path) -> None:
    model = small_gpt2()
    torch.save(cast(model, torch.bfloat16).state_dict(), folder / "model.pt")
    write_config(model, torch.bfloat16, folder)
    truncate(folder / "model.pt")
    must_name(folder, "`model.pt` and say that it is truncated")


@case
def refuse_lfs_pointer(folder: Path) -> None:
    save_hf_bf16(small_gpt2(), folder)
    path = folder / "model/model.safetensors"
    data = path.read_bytes()
    digest = hashlib.sha256(data).hexdigest()
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize {len(data)}\n")
    must_name(folder, "`model.safetensors` and say that it is a Git `LFS` pointer, not weights")


@case
def refuse_missing_shard(folder: Path) -> None:
    save_hf_bf16(small_llama(), folder, max_shard_size="10KB")
    shard = sorted(folder.glob("model/*.safetensors"))[1]
    shard.unlink()
    must_name(folder, f"the missing shard `{shard.name}`")


@case
def refuse_shape_mismatch(folder: Path) -> None:
    save_hf_bf16(small_llama(), folder)
    edit_config(folder / "model", intermediate_size=44)
    must_name(folder, "an `mlp` tensor, its stored size `36` and the size `44` that the config gives")


@case
def refuse_unsupported_architecture(folder: Path) -> None:
    save_hf_bf16(small_llama("granite", residual_multiplier=0.22), folder)
    must_name(folder, "the architecture `granite` (in any letter case) and say that it is unsupported")


@case
def refuse_pickle_global(folder: Path) -> None:
    model = small_gpt2()
    state = cast(model, torch.bfloat16).state_dict()
    state["transformer.ln_f.bias"] = PrintsWhenUnpickled()
    torch.save(state, folder / "model.pt")
    write_config(model, torch.bfloat16, folder)
    must_name(folder, "the global `print`, which must never be called (it would write to stdout)")


def main() -> None:
    transformers.logging.disable_progress_bar()
    for function in CASES:
        folder = ROOT / function.__name__
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        torch.manual_seed(zlib.crc32(folder.name.encode()))
        function(folder)
        print(folder.name)


if __name__ == "__main__":
    main()
