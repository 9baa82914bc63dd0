"""The `quantization_config` of a config.json. A key that may change the arithmetic is honoured or refused."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jaxattn.errors import CheckpointError
from jaxattn.utils.files import read_json
from jaxattn.utils.settings import REQUIRED, Settings
from jaxattn.utils.terminal import quoted

type Block = tuple[int | None, int | None]  # the outputs and inputs that share a scale; None for all

TENSOR: Block = (None, None)
CHANNEL: Block = (1, None)

METHOD_FILES = ("quantize_config.json", "quant_config.json")
"""Where early AutoGPTQ and AutoAWQ keep it."""

# By these keys, tools are known that do not always write a quant_method.
_UNNAMED = {"load_in_8bit": "bitsandbytes", "load_in_4bit": "bitsandbytes", "quant_algo": "modelopt"}

# These choose the layers, which the tensors show anyway, a kernel, or how the codes were found.
_HARMLESS = frozenset(
    """modules_to_not_convert modules_to_convert ignored_layers ignore dequantize lm_head meta backend
    damp_percent damp_auto_increment static_groups true_sequential act_group_aware hyb_act sym dataset
    tokenizer batch_size pad_token_id model_seqlen max_input_length block_name_to_quantize cache_block_outputs
    module_name_preceding_first_block modules_in_block_to_quantize model_name_or_path model_file_base_name
    use_cuda_fp16 use_exllama disable_exllama exllama_config do_fuse fuse_max_seq_len modules_to_fuse
    pack_impl global_compression_ratio version targets observer observer_kwargs scale_dtype zp_dtype
    autoround_version provider amp iters lr minmax_lr nsamples seqlen gradient_accumulate_steps train_bs
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input low_gpu_mem_usage quant_block_list
    to_quant_block_names static_attention_granularity static_kv_granularity act_data_type act_dynamic
    act_group_size act_sym""".split()  # noqa: SIM905
)


class Method(NamedTuple):
    """What the tensors do not show."""

    name: str
    blocks: tuple[Block, ...] = ()
    bits: tuple[int, ...] = (8,)
    zeros_less_one: bool = False
    is_symmetric: bool = False
    needs_zeros: bool = False
    needs_order: bool = False
    rounds_activations: bool = False
    """Its own tool does, or the keys and values. Here they stay in the model's dtype."""


def read_method(settings: Settings) -> Method | None:
    values = settings.take("quantization_config", dict, None)
    if (text := settings.take("text_config", dict, None)) is not None:  # a multimodal model's may lie there
        settings.put("text_config", {key: x for key, x in text.items() if key != "quantization_config"})
        values = values or Settings(text, settings.origin).take("quantization_config", dict, None)
    # compressed-tensors' earlier name. Beside plain weights it may only describe their sparsity.
    if (earlier := settings.take("compression_config", dict, {})).get("format") in _FORMATS:
        values = values or earlier
    if values and "quantization" in settings:  # MLX writes its settings under both keys, and no name
        values = {"quant_method": "mlx"} | values
    return _read(Settings(values, f"the quantization_config of {settings.origin}")) if values else None


def read_method_file(path: Path) -> Method:
    """One of `METHOD_FILES`, which may not name its method."""
    values = {"quant_method": "awq" if "w_bit" in (stated := read_json(path)) else "gptq"} | stated
    names = {"w_bit": "bits", "q_group_size": "group_size"}
    return _read(Settings({names.get(key, key): x for key, x in values.items()}, quoted(path)))


def _read(own: Settings) -> Method:
    name = own.take("quant_method", str, next((x for key, x in _UNNAMED.items() if key in own), REQUIRED))
    if name not in _READERS:
        raise CheckpointError(
            f"The quant_method {quoted(name)} in {own.origin} is unsupported. The supported ones are "
            f"{', '.join(_READERS)}. Or take the model in 16 bits, and pass --quantize."
        )
    own.require("method", name)
    own.require("data_type", "int")  # these two are AutoRound's
    own.require("act_bits", 16, 32)
    method = _READERS[name](own)
    own.finish(_HARMLESS, strict=True)
    return method


def _one_of(settings: Settings, key: str, *supported: Any, default: Any = None) -> Any:
    value = settings.take(key, type(supported[0]), default)
    if (value := value.lower() if isinstance(value, str) else value) not in supported:
        raise settings.unsupported(key, value, [str(x) for x in supported])
    return value


def _block(settings: Settings, key: str) -> Block | None:
    sizes = settings.take(key, list, None)
    if sizes is not None and not (len(sizes) == 2 and all(type(x) is int and x > 0 for x in sizes)):
        raise CheckpointError(f"In {settings.origin}, {key} is {quoted(sizes)}; it must be two sizes.")
    return sizes and tuple(sizes)


def _group(settings: Settings) -> Block:
    if (size := settings.take("group_size", int, 128)) < 1 and size != -1:
        raise CheckpointError(f"In {settings.origin}, group_size is {size}; it must be above 0, or -1.")
    return CHANNEL if size == -1 else (1, size)


def _fp8(settings: Settings) -> Method:
    settings.require("activation_scheme", "dynamic", "static")
    settings.require("kv_cache_scheme", "static")
    settings.require("fmt", "e4m3")
    settings.require("scale_fmt", "float", "ue8m0")
    block = _block(settings, "weight_block_size")
    # Without the key, AutoFP8 means one scale, and transformers its usual blocks.
    return Method("fp8", (block,) if block else (TENSOR, (128, 128)), rounds_activations=True)


def _fbgemm(settings: Settings) -> Method:
    settings.take("activation_scale_ub", float, None)
    return Method("fbgemm_fp8", (CHANNEL,), rounds_activations=True)


def _awq(settings: Settings) -> Method:
    for key in ("version", "format", "checkpoint_format"):
        _one_of(settings, key, "gemm", default="gemm")
    if (backend := settings.take("backend", str, None)) == "llm-awq":
        raise settings.unsupported("backend", backend)
    settings.require("pack_dtype", "int32")
    settings.take("zero_point", bool, True)  # the zeros are stored either way
    settings.take("desc_act", bool, False)
    return Method("awq", (_group(settings),), (_one_of(settings, "bits", 4, default=4),))


def _gptq(settings: Settings) -> Method:
    version = _one_of(settings, "format", "gptq", "gptq_v2", default="gptq")
    version = _one_of(settings, "checkpoint_format", "gptq", "gptq_v2", default=version)
    settings.require("pack_dtype", "int32")
    for pattern, changes in settings.take("dynamic", dict, {}).items():
        if changes and not pattern.startswith("-:"):  # those leave a layer unquantised
            raise settings.unsupported("dynamic", {pattern: changes})
    blocks, bits = (_group(settings),), (_one_of(settings, "bits", 4, 8),)
    is_symmetric, is_ordered = settings.take("sym", bool, True), settings.take("desc_act", bool, False)
    return Method("gptq", blocks, bits, version == "gptq", is_symmetric, needs_order=is_ordered)


_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


def _compressed_tensors(settings: Settings) -> Method:
    _one_of(settings, "format", *_FORMATS, "mixed-precision")
    settings.require("quantization_status", "compressed", "frozen")
    if (sparsity := settings.take("sparsity_config", dict, {})).get("format", "dense") != "dense":
        raise settings.unsupported("sparsity_config", sparsity)
    rounds = bool(settings.take("kv_cache_scheme", dict, None))
    groups, found = Settings(values := settings.take("config_groups", dict, {}), settings.origin), []
    for name in values:
        group = Settings(groups.take(name, dict), f"{quoted(name)} of {settings.origin}")
        group.require("format", *_FORMATS)
        for key in ("input_activations", "output_activations"):
            rounds |= bool(group.take(key, dict, None))
        if weights := group.take("weights", dict, None):
            found.append(_compressed_weights(weights, f"the weights in {group.origin}"))
        group.finish(_HARMLESS, strict=True)
    return Method(
        "compressed-tensors",
        tuple(x.blocks[0] for x in found),
        tuple(x.bits[0] for x in found),
        needs_zeros=all(x.needs_zeros for x in found),
        needs_order=all(x.needs_order for x in found),
        rounds_activations=rounds,
    )


def _compressed_weights(values: dict[str, Any], origin: str) -> Method:
    settings = Settings(values, origin)
    is_float = _one_of(settings, "type", "int", "float", default="int") == "float"
    bits = _one_of(settings, "num_bits", *((8,) if is_float else (4, 8)), default=8)
    implied = "group" if values.get("group_size") else "tensor"
    strategy = _one_of(settings, "strategy", "tensor", "channel", "group", "block", default=implied)
    blocks = {"tensor": TENSOR, "channel": CHANNEL, "group": _group(settings)}
    block = blocks.get(strategy) or _block(settings, "block_structure") or (128, 128)
    is_ordered = values.get("actorder") in (True, "group", "dynamic")
    settings.require("actorder", True, False, "group", "dynamic", "weight", "static")
    needs_zeros = not settings.take("symmetric", bool, True)
    settings.finish(_HARMLESS, strict=True)
    return Method("", (block,), (bits,), needs_zeros=needs_zeros, needs_order=is_ordered)


_READERS: dict[str, Callable[[Settings], Method]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": lambda _: Method("mxfp4"),
}
