"""The model families, a file each, and the translation between their configs and `GPTConfig`."""

from jaxattn.architectures import (
    deepseek,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    llama,
    mistral,
    mixtral,
    olmo2,
    phi3,
    qwen,
    qwen_moe,
    rope,
    smollm3,
    torchtitan,
)
from jaxattn.architectures.family import Family, Values
from jaxattn.architectures.layout import Layout, slots
from jaxattn.errors import CheckpointError, InputError
from jaxattn.model.config import GPTConfig
from jaxattn.utils.settings import Settings
from jaxattn.utils.terminal import quoted

# Where several fit a model equally well, export takes the first.
FAMILIES = (
    *(gpt2.FAMILY, llama.FAMILY, mistral.FAMILY, mistral.MINISTRAL, qwen.QWEN2, qwen.QWEN3),
    *(gemma.GEMMA, gemma.GEMMA2, gemma.GEMMA3, gemma.GEMMA3_MULTIMODAL),
    *(phi3.FAMILY, olmo2.FAMILY, smollm3.FAMILY),
    *(mixtral.FAMILY, qwen_moe.QWEN2, qwen_moe.QWEN3, gpt_oss.FAMILY, deepseek.FAMILY),
    *(deepseek.KIMI, *gemma4.FAMILIES),
)
LAYOUTS = (*(family.layout for family in FAMILIES), torchtitan.LAYOUT)
MODEL_TYPES = ", ".join(family.model_type for family in FAMILIES)

# Bookkeeping, sampling defaults, other tasks' heads, and other orders of the same arithmetic.
_HARMLESS = frozenset(
    """attn_implementation chunk_size_feed_forward dtype gradient_checkpointing id2label initializer_range
    is_decoder is_llama_config label2id max_length min_length n_ctx num_labels output_attentions
    output_hidden_states output_past pad_token_id pretraining_tp reorder_and_upcast_attn return_dict
    summary_activation summary_first_dropout summary_proj_to_labels summary_type summary_use_proj
    task_specific_params tie_encoder_decoder torch_dtype transformers.js_config transformers_version
    use_cache max_window_layers tokenizer_class auto_map""".split()  # noqa: SIM905
)
# Export compares all other fields, so an option that is added to GPTConfig is never dropped silently.
# Biases are compared by the weights' names, and the rest of these is compared with its default filled in.
_NOT_COMPARED = frozenset(
    """bias qkv_bias mlp_bias dropout attention_dropout embedding_dropout bos_id eos_ids mlp_width
    num_kv_heads head_dim attention_scale sliding_window window_layers rope_dim""".split()  # noqa: SIM905
)


def read_config(settings: Settings, stored_vocab_size: int | None = None) -> tuple[GPTConfig, Layout]:
    """Return the model that a config describes, and the tensor names that usually come with it."""
    if "model_type" not in settings and "dim" in settings:
        fields, layout = torchtitan.read(settings, stored_vocab_size), torchtitan.LAYOUT
    elif "model_type" not in settings and "block_size" in settings:
        fields, layout = gpt2.read_nanogpt(settings), gpt2.LAYOUT
    else:
        family = _family_of(settings)
        fields, layout = _read_transformers(settings, family), family.layout
    try:
        return GPTConfig(**fields), layout
    except InputError as error:
        raise CheckpointError(f"{settings.origin} describes no valid model: {error}") from error


def _family_of(settings: Settings) -> Family:
    classes = settings.take("architectures", list, [])
    implied = [family.model_type for family in FAMILIES if family.class_name in classes]
    implied += [*map(str, classes), *(["gpt2"] if "n_embd" in settings else [])]
    name = settings.take("model_type", str, *implied[:1])
    if family := next((family for family in FAMILIES if family.model_type == name), None):
        return family
    raise CheckpointError(
        f"The architecture {quoted(name)} in {settings.origin} is unsupported. "
        f"The supported ones are {MODEL_TYPES}."
    )


def _read_transformers(settings: Settings, family: Family) -> Values:
    settings.take("quantization_config", dict, None)  # it describes the tensors, and is read with them
    fields = family.read(settings)
    bos, eos = (
        settings.take_ids("bos_token_id", family.bos_id),
        settings.take_ids("eos_token_id", family.eos_id),
    )
    fields["bos_id"] = next((token for token in bos if token < fields["vocab_size"]), None)
    fields["eos_ids"] = [token for token in eos if token < fields["vocab_size"]]
    settings.require("is_causal", True)
    settings.require("is_encoder_decoder", False)
    settings.finish(_HARMLESS, rope=fields.get("position_encoding") == "rope")
    return fields


def to_transformers(config: GPTConfig, tokenizer: Values | None = None) -> tuple[Values, GPTConfig, Layout]:
    """Return the config.json of the family that does the same arithmetic and keeps that tokenizer.json.

    With it come the model that it describes, which is ours with any zero biases that it needs, and its names.
    """
    idle = rope.idle_fields(config)
    wanted = {key: value for key, value in _arithmetic(config).items() if key not in idle}
    ours = {slot.name for slot in slots(config)}
    fitting, misfits = [], []
    for family in FAMILIES:
        if (written := family.write(config)) is None:
            continue
        eos = list(config.eos_ids)
        values = {"architectures": [family.class_name], "model_type": family.model_type, **written}
        values |= {"bos_token_id": config.bos_id, "eos_token_id": eos if eos[1:] else next(iter(eos), None)}
        try:
            theirs, layout = read_config(Settings(values, "the exported config"))
        except InputError:  # such as GPT-2 with a width that its heads do not divide
            continue
        offered = _arithmetic(theirs)
        lacking = [f"{key} = {value!r}" for key, value in wanted.items() if offered.get(key) != value]
        if lacking := lacking or sorted(ours - {slot.name for slot in slots(theirs)})[:1]:
            misfits.append((len(lacking), family.model_type, lacking))
        elif tokenizer is None or family.keeps_tokenizer(tokenizer):
            fitting.append((values, theirs, layout))
    if fitting:
        return min(fitting, key=lambda fit: len(slots(fit[1])))
    _, nearest, lacking = min(misfits, default=(0, "gpt2", ["these sizes"]))
    raise CheckpointError(
        f"No architecture of transformers has this model's combination of options. The nearest, {nearest}, "
        f"cannot have {', '.join(lacking)}. `jaxattn convert` stores any model."
    )


def changed_arithmetic(before: GPTConfig, after: GPTConfig) -> list[str]:
    """The options by which the same weights give other logits."""
    old = _arithmetic(before) | {"context_length": after.context_length}
    return [key for key, value in _arithmetic(after).items() if old[key] != value]


def _arithmetic(config: GPTConfig) -> Values:
    """The options that decide the logits, with their defaults filled in."""
    fields = {key: value for key, value in config.to_dict().items() if key not in _NOT_COMPARED}
    windows = {layer: window for layer in range(config.num_layers) if (window := config.window_of(layer))}
    dense = [layer for layer in range(config.num_layers) if not config.has_experts(layer)]
    return fields | {
        "mlp_width": config.inner_width if dense or config.experts_beside_mlp else None,
        "expert_width": config.num_experts and config.expert_inner_width,
        "dense_layers": config.num_experts and dense,
        "num_kv_heads": config.kv_heads,
        "head_dim": config.head_size,
        "global_head_dim": config.global_head_dim if config.global_head_dim != config.head_size else None,
        "global_kv_heads": config.global_kv_heads if config.global_kv_heads != config.kv_heads else None,
        "value_head_dim": config.kv_latent_dim and config.value_size_of(0),
        "attention_scale": float(f"{config.attention_scale_of(0):.10g}"),  # far finer than float32
        "sliding_window": max(windows.values(), default=None),
        "window_layers": list(windows),
        "no_rope_layers": sorted(set(config.no_rope_layers)),
        "rope_dim": config.rope_size,
    }


def default_tokenizer_class(config: GPTConfig) -> str:
    """A stored model does not record its family, so the first that recognises the config decides."""
    return next(filter(None, (family.tokenizer_class(config) for family in FAMILIES)), "")
