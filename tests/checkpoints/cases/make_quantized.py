"""Write ../quantized_cases: each tool's own code packs the weights, and unpacks them for the answer.

Run `python make_quantized.py` in the environment that make.py needs, with autoawq 0.2.9, GPTQModel 7.7.0 and
compressed-tensors 0.21.0. No calibration runs, since only the layout matters.
"""

import functools
import importlib.util
import json
import shutil
import sys
import tempfile
import types
from pathlib import Path

import make
import make_families
import numpy as np
import safetensors.torch
import torch
import transformers
from compressed_tensors.compressors.naive_quantized.base import NaiveQuantizationCompressor
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization.config import GPTQConfig
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FOLDER = Path(__file__).parent.parent / "quantized_cases"
SIZES = make_families.SIZES | {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 96}
LLAMA = "llama", {}
QWEN = "qwen2", {}
MOE = "qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 16}
OSS = "gpt_oss", {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 32, "head_dim": 16}
LATENT = make_families.LATENT | {"first_k_dense_replace": 0, "q_lora_rank": 24, "kv_lora_rank": 20}
DEEPSEEK = "deepseek_v3", LATENT | {"n_routed_experts": 6, "moe_intermediate_size": 24}


def ranges(weight, rows, columns):
    """The least and the largest of each block."""
    blocks = [strip.split(columns, 1) for strip in weight.split(rows)]
    return (torch.tensor([[pick(x) for x in strip] for strip in blocks]) for pick in (torch.min, torch.max))


def scales_and_zeros(weight, bits, group, symmetric=False):
    low, high = ranges(weight, 1, group)
    low, high = (-torch.maximum(-low, high), torch.maximum(-low, high)) if symmetric else (low, high)
    scales = (1.15 * (high - low) / (2**bits - 1)).half().float()
    return scales, torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-1.07 * low / scales).round()


def linear_of(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight.clone()
    return linear


def order_of(name, inputs):
    """Matrices that read the same input have the same order. The first expert keeps its inputs in theirs."""
    owner, module = name.split(".")[-3:-1]
    seed = sum(owner.encode()) + (module in ("o_proj", "down_proj"))
    return torch.arange(inputs) if owner == "0" else torch.randperm(inputs, generator=torch.manual_seed(seed))


def awq():
    # The package's own start imports models that transformers 5 no longer has.
    sys.modules["awq"] = importlib.util.module_from_spec(importlib.util.find_spec("awq"))
    from awq.modules.linear.gemm import WQLinear_GEMM, dequantize_gemm

    def pack(name, weight):
        scales, zeros = scales_and_zeros(weight, 4, 32)
        own = WQLinear_GEMM.from_linear(linear_of(weight), 4, 32, scales=scales.T, zeros=zeros.T)
        return own.state_dict(), dequantize_gemm(own.qweight, own.qzeros, own.scales.float(), 4, 32).T

    return {"quant_method": "awq", "zero_point": True, "group_size": 32, "bits": 4, "version": "gemm"}, pack


def gptq(bits, group, version, *, symmetric=False, ordered=False, zero_biases=False):
    config = GPTQConfig(bits=bits, group_size=group, desc_act=ordered, sym=symmetric, format=version)

    def pack(name, weight):
        outputs, inputs = weight.shape
        size, order = (
            group if group > 0 else inputs,
            order_of(name, inputs) if ordered else torch.arange(inputs),
        )
        scales, zeros = scales_and_zeros(weight[:, order], bits, size, symmetric)
        zeros[0, 0] = zeros[0, 0] if symmetric else 0  # version 1 then borrows from its neighbour
        own = TorchLinear(bits, group, symmetric, ordered, inputs, outputs)
        own.pack_original(linear_of(weight), scales, zeros, (order.argsort() // size).int())
        stored, own.scales = own.scales, own.scales.float()
        widened, own.scales = own.dequantize_weight().T, stored
        if version == "gptq":
            convert_gptq_v2_to_v1_format_module(own, config)
        return own.state_dict() | ({"bias": torch.zeros(outputs).half()} if zero_biases else {}), widened

    return json.loads(json.dumps(config.to_dict() | {"meta": {}})), pack


def compressed(stored_as, activations=None, *, ordered=False, **arguments):
    args = QuantizationArgs(**arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=args, input_activations=activations)
    tool = PackedQuantizationCompressor if stored_as == "pack-quantized" else NaiveQuantizationCompressor

    def pack(name, weight):
        order = order_of(name, weight.shape[1]) if ordered else torch.arange(weight.shape[1])
        block = args.block_structure or (1, args.group_size or weight.shape[1])
        block = weight.shape if args.strategy == "tensor" else block
        scales, zeros = calculate_qparams(*ranges(weight[:, order], *block), args)
        scales, zeros = (x.reshape(1) if args.strategy == "tensor" else x for x in (scales.bfloat16(), zeros))
        state = {"weight": weight[:, order], "weight_scale": scales.float(), "weight_zero_point": zeros}
        widened = tool.decompress(state := tool.compress(state, scheme), scheme)["weight"][:, order.argsort()]
        state |= {"weight_scale": scales} | ({"input_scale": torch.ones(1)} if activations else {})
        if ordered:  # as earlier releases store it
            codes = unpack_from_int32(state["weight_packed"], 4, weight.shape)[:, order.argsort()]
            state |= {"weight_packed": pack_to_int32(codes, 4), "weight_g_idx": (order.argsort() // 32).int()}
        return state, widened

    config = QuantizationConfig(config_groups={"group_0": scheme}, format=stored_as, ignore=["lm_head"])
    values = json.loads(json.dumps(config.model_dump(), default=str)) | {"quantization_status": "compressed"}
    values["config_groups"]["group_0"]["weights"] |= {"actorder": "group"} if ordered else {}
    return values | {"sparsity_config": {}, "transform_config": {}}, pack


def fp8(block, **options):
    config = transformers.FineGrainedFP8Config(weight_block_size=block, **options)
    owner = types.SimpleNamespace(quantization_config=config)

    def pack(name, weight):
        """DeepSeek's last blocks are short. transformers writes only whole ones, so they are padded here."""
        rows, columns = weight.shape[-2:]
        padding = (0, -columns % block[1], 0, -rows % block[0]) if block else (0, 0)
        codes, scales = Fp8Quantize(owner).convert({name: torch.nn.functional.pad(weight, padding)}).values()
        widened = Fp8Dequantize(owner)._dequantize_one(codes, scales, torch.float32)
        state = {"weight": codes[..., :rows, :columns], "weight_scale_inv": scales if block else scales[0, 0]}
        return state, widened[..., :rows, :columns]

    return config.to_dict(), pack


def fbgemm():
    def pack(name, weight):
        """Its kernel needs a GPU. The names and shapes are those of transformers' FbgemmFp8Linear."""
        scales = weight.abs().amax(1, keepdim=True) / 448
        codes = (weight / scales).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scales}, codes.float() * scales

    return transformers.FbgemmFp8Config().to_dict(), pack


def mxfp4():
    def pack(name, weight):
        """Any bytes are valid codes."""
        if weight.ndim == 2:
            return {"weight": weight.bfloat16()}, weight
        shape = weight.shape[0], weight.shape[2], weight.shape[1] // 32
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = torch.randint(3, shape, dtype=torch.uint8) + (123 if "gate_up" in name else 118)
        widened = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {"weight_blocks": blocks, "weight_scales": scales}, widened

    return transformers.Mxfp4Config().to_dict(), pack


PACKED, GROUPS = functools.partial(compressed, "pack-quantized"), {"strategy": "group", "group_size": 32}
FLOAT = functools.partial(compressed, "float-quantized", QuantizationArgs(type="float"), type="float")
CASES = {
    "awq": (QWEN, awq()),
    "gptq_v1_act_order_experts": (MOE, gptq(4, 32, "gptq", ordered=True)),
    "gptq_v2": (QWEN, gptq(4, 64, "gptq_v2")),
    "gptq_v1_8_bits_zero_biases": (LLAMA, gptq(8, -1, "gptq", symmetric=True, zero_biases=True)),
    "gptq_v2_8_bits_zeros": (LLAMA, gptq(8, 32, "gptq_v2", ordered=True)),
    "compressed_w4a16": (MOE, PACKED(num_bits=4, **GROUPS)),
    "compressed_w4a16_zeros_act_order": (LLAMA, PACKED(num_bits=4, symmetric=False, ordered=True, **GROUPS)),
    "compressed_w4a16_odd_sizes": (DEEPSEEK, PACKED(num_bits=4, symmetric=False, strategy="channel")),
    "compressed_w8a16": (LLAMA, PACKED(num_bits=8, strategy="channel")),
    "compressed_w8a8": (LLAMA, compressed("int-quantized", QuantizationArgs(), strategy="channel")),
    "compressed_fp8_tensor": (LLAMA, FLOAT(strategy="tensor")),
    "compressed_fp8_blocks": (LLAMA, FLOAT(strategy="block", block_structure=[16, 32])),
    "fp8_deepseek_blocks": (DEEPSEEK, fp8((16, 16))),
    "fp8_stacked_powers_of_two": (MOE, fp8((32, 32), scale_fmt="ue8m0")),
    "fp8_tensor": (QWEN, fp8(None)),
    "fbgemm_fp8": (LLAMA, fbgemm()),
    "mxfp4": (OSS, mxfp4()),
}


def write(folder, family, method):
    (model_type, sizes), (config, pack) = family, method
    torch.manual_seed(0)
    model = make.llama(torch.bfloat16, model_type, **SIZES | sizes)
    make_families.randomise_special_weights(model)
    make.save_hf_bf16(model, folder, save_original_format="stacked" not in folder.name)
    plain, stored = safetensors.torch.load_file(path := folder / "model" / "model.safetensors"), {}
    for name, weight in plain.items():
        if "proj" not in name or name.endswith("bias"):
            stored[name] = weight
            continue
        state, plain[name] = pack(name, weight.float())
        layer = name.removesuffix("weight")
        stored |= {
            layer + (key if layer != name else key.removeprefix("weight")): x for key, x in state.items()
        }
    with tempfile.TemporaryDirectory() as twin:
        shutil.copy(folder / "model" / "config.json", twin)
        safetensors.torch.save_file(
            {k: x.float().contiguous() for k, x in plain.items()}, f"{twin}/{path.name}"
        )
        options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
        model = transformers.AutoModelForCausalLM.from_pretrained(twin, **options).requires_grad_(False)
        ids = torch.randint(SIZES["vocab_size"], (1, 12))
        np.savez(folder / "expected.npz", input_ids=ids.int().numpy(), logits=model(ids).logits.numpy())
    safetensors.torch.save_file({name: x.contiguous() for name, x in stored.items()}, path, {"format": "pt"})
    make.edit_config(folder / "model", quantization_config=config)
    (folder / "model" / "generation_config.json").unlink()


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        shutil.rmtree(FOLDER / case, ignore_errors=True)
        write(FOLDER / case, *CASES[case])
