"""Whether the fields of a `GPTConfig` are in range, and fit together."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from jaxattn.errors import InputError

if TYPE_CHECKING:
    from jaxattn.model.config import GPTConfig

# Far above any real model, and low enough that a damaged config is refused before anything is built.
MAX_LAYERS = 4096
MAX_HEAD_DIM = 2**16
MAX_SIZE = 2**31 - 1

_SIZES = (
    *("vocab_size", "context_length", "num_layers", "num_heads", "width"),
    *("num_kv_heads", "head_dim", "mlp_width", "sliding_window", "rope_original_context", "rope_dim"),
    *("num_experts", "experts_per_token", "expert_width", "shared_expert_width"),
    *("router_groups", "router_groups_per_token", "kv_latent_dim", "query_latent_dim", "value_head_dim"),
    *("global_head_dim", "global_kv_heads", "shared_kv_mlp_width", "layer_input_width"),
)
_POSITIVE = (
    *("norm_eps", "attention_scale", "attention_soft_cap", "logit_soft_cap", "embedding_scale"),
    *("rope_theta", "rope_factor", "rope_low_freq_factor", "rope_high_freq_factor"),
    *("rope_beta_fast", "rope_beta_slow", "rope_attention_factor", "window_rope_theta"),
    *("router_scale", "swiglu_limit"),
)
_RATES = ("dropout", "attention_dropout", "embedding_dropout")

# An option, and one without which it means nothing.
_NEEDS = (
    *(("shared_expert_gate", "shared_expert_width"), ("swiglu_limit", "gated_mlp")),
    *(("experts_beside_mlp", "num_experts"), ("shared_kv_mlp_width", "shared_kv_layers")),
    *((name, "kv_latent_dim") for name in ("query_latent_dim", "value_head_dim", "rope_interleaved")),
)
_NOT_WITH_LATENT = ("qk_norm", "value_norm", "global_head_dim", "global_kv_heads", "global_keys_as_values")
_EXCLUDES = (
    *(("kv_latent_dim", name) for name in (*_NOT_WITH_LATENT, "shared_kv_layers")),
    *(("experts_beside_mlp", "shared_expert_width"), ("global_head_dim", "rope_dim")),
)


def check_config(config: GPTConfig) -> None:
    _check_ranges(config)
    _check_attention(config)
    _check_layer_kinds(config)
    _check_rope(config)
    _check_longrope(config)
    _check_experts(config)
    for name, needed in _NEEDS:
        if getattr(config, name) and not getattr(config, needed):
            raise InputError(f"{name} is set, which needs {needed}.")
    for name, other in _EXCLUDES:
        if getattr(config, name) and getattr(config, other):
            raise InputError(f"{name} and {other} are both set. Keep one.")


def _check_ranges(config: GPTConfig) -> None:
    for name in _SIZES:
        limit = MAX_LAYERS if name == "num_layers" else MAX_SIZE
        if (size := getattr(config, name)) is not None and not 1 <= size <= limit:
            raise InputError(f"{name} is {size}; it must be between 1 and {limit}.")
    for name in _POSITIVE:
        if (value := getattr(config, name)) is not None and not 0 < value < math.inf:
            raise InputError(f"{name} is {value}; it must be positive and finite.")
    for name in _RATES:
        if (rate := getattr(config, name)) is not None and not 0 <= rate < 1:
            raise InputError(f"{name} is {rate}; it must be at least 0 and below 1.")


def _check_attention(config: GPTConfig) -> None:
    if config.head_dim is None and config.width % config.num_heads:
        raise InputError(
            f"width {config.width} is no multiple of num_heads {config.num_heads}. "
            "Change one of them, or set head_dim."
        )
    if (size := max(config.head_size, config.global_head_dim or 0)) > MAX_HEAD_DIM:
        raise InputError(f"The head dim is {size}; it must be at most {MAX_HEAD_DIM}.")
    if config.num_heads % config.kv_heads:
        raise InputError(
            f"num_heads {config.num_heads} is no multiple of num_kv_heads {config.kv_heads}. "
            "Choose a num_kv_heads that divides it."
        )
    for name in ("window_layers", "window_rope_theta"):
        if getattr(config, name) is not None and config.sliding_window is None:
            raise InputError(f"{name} is set without a sliding_window. Set both, or neither.")
    for name in ("window_layers", "no_rope_layers", "dense_layers"):
        if outside := [layer for layer in getattr(config, name) or () if not 0 <= layer < config.num_layers]:
            raise InputError(f"{name} names layer {outside[0]}; the layers are 0 to {config.num_layers - 1}.")
    if config.qk_norm_across_heads and not config.qk_norm:
        raise InputError("qk_norm_across_heads is set without qk_norm. Set both, or neither.")


def _check_experts(config: GPTConfig) -> None:
    if config.num_experts is None:
        return
    size, rest = divmod(config.num_experts, config.router_groups)
    if rest or config.router_groups_per_token > config.router_groups or size < min(config.router_groups, 2):
        raise InputError(
            f"router_groups is {config.router_groups}; it must divide the {config.num_experts} experts into "
            "groups of 2 or more, and be at least router_groups_per_token."
        )
    if config.experts_per_token > (choices := size * config.router_groups_per_token):
        raise InputError(f"experts_per_token is {config.experts_per_token}, and there are {choices}.")


def _check_rope(config: GPTConfig) -> None:
    if config.rope_dim is not None and (config.rope_dim % 2 or config.rope_dim > config.head_size):
        raise InputError(f"rope_dim is {config.rope_dim}; it must be even, and at most {config.head_size}.")
    for name in ("rope_dim", "no_rope_layers", "window_rope_theta"):
        if getattr(config, name) and config.position_encoding != "rope":
            raise InputError(f"{name} is set, which needs position_encoding 'rope'.")
    if config.rope_share != 1 and (
        not 0 <= config.rope_share < 1
        or config.position_encoding != "rope"
        or config.rope_scaling not in ("none", "linear")
    ):
        raise InputError(
            f"rope_share is {config.rope_share}; it must be between 0 and 1, and needs position_encoding "
            "'rope' with no scaling or a linear one."
        )
    if config.rope_scaling == "yarn" and (
        config.rope_theta <= 1 or config.rope_beta_fast < config.rope_beta_slow
    ):
        raise InputError("YaRN needs a rope_theta above 1, and a rope_beta_fast of at least rope_beta_slow.")
    if config.position_encoding == "rope" and config.rope_size % 2:
        raise InputError(f"RoPE turns pairs of values, so the head dim {config.head_size} must be even.")
    if config.position_encoding != "rope" and config.rope_scaling != "none":
        raise InputError(f"rope_scaling is {config.rope_scaling!r}, which needs position_encoding 'rope'.")
    if config.rope_scaling == "none" and config.rope_factor != 1:
        raise InputError(f"rope_factor is {config.rope_factor}, which needs a rope_scaling.")
    if config.rope_low_freq_factor >= config.rope_high_freq_factor:
        raise InputError(
            f"rope_low_freq_factor {config.rope_low_freq_factor} must be below "
            f"rope_high_freq_factor {config.rope_high_freq_factor}."
        )


def _check_longrope(config: GPTConfig) -> None:
    for name in ("rope_short_factors", "rope_long_factors"):
        factors, pairs = getattr(config, name), config.rope_size // 2
        if factors and not config.rope_switch:
            raise InputError(f"{name} is set, which needs rope_scaling 'longrope'.")
        if config.rope_switch and (len(factors) != pairs or not all(0 < x < math.inf for x in factors)):
            raise InputError(
                f"{name} is {factors!r:.80}; LongRoPE needs {pairs} positive numbers, one for each pair."
            )
    if config.rope_switch == 1:
        raise InputError("rope_original_context is 1; LongRoPE needs at least 2.")


def _check_layer_kinds(config: GPTConfig) -> None:
    if config.num_heads % (config.global_kv_heads or 1):
        raise InputError(f"global_kv_heads is {config.global_kv_heads}; it must divide num_heads.")
    if (size := config.global_head_dim) and config.position_encoding == "rope":
        if size % 2 or config.head_size % 2:
            raise InputError("RoPE turns pairs of values, so head_dim and global_head_dim must be even.")
        if size != config.head_size and config.sliding_window and config.window_rope_theta is None:
            raise InputError("global_head_dim is set, which needs window_rope_theta.")
    own = range(config.num_layers - config.shared_kv_layers)
    kinds = [{config.window_of(layer) for layer in layers} for layers in (own, range(config.num_layers))]
    if config.shared_kv_layers < 0 or kinds[0] != kinds[1]:
        raise InputError(
            f"shared_kv_layers is {config.shared_kv_layers}; it must be at least 0, and each of those last "
            "layers needs one before them with the same window."
        )
    if config.kv_latent_dim and (config.rope_size >= config.head_size or config.kv_heads != config.num_heads):
        raise InputError("kv_latent_dim is set, which needs a rope_dim below head_dim, and no grouped heads.")
