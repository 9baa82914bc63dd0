"""The architecture of a GPT. Its fields are a stored format: add to them, never rename them."""

import dataclasses
import difflib
import types
import typing
from collections.abc import Collection, Mapping
from typing import Any, Literal, Self

from jaxattn.errors import InputError
from jaxattn.model.config_checks import check_config

Activation = Literal["gelu_tanh", "gelu", "quick_gelu", "silu", "relu", "relu_squared", "tanh"]

EXPERT_FIELDS = (
    *("num_experts", "experts_per_token", "expert_width", "dense_layers", "swiglu_limit"),
    *("shared_expert_width", "shared_expert_gate", "router_scores", "router_normalise", "router_scale"),
    *("router_bias", "selection_bias", "router_groups", "router_groups_per_token"),
)
# The fields that packed attention and the fused decode step both handle, or that do not concern them. A
# model that sets any other runs on the plain block, so a new field is safe before it is listed here.
FUSABLE_FIELDS = (
    *("vocab_size", "context_length", "num_layers", "num_heads", "width", "num_kv_heads", "head_dim"),
    *("sliding_window", "window_layers", "attention_scale", "scale_attention_by_layer"),
    *("mlp_width", "gated_mlp", "activation", "norm", "norm_eps", "bias", "qkv_bias", "mlp_bias"),
    *("tie_embeddings", "position_encoding", "rope_theta", "rope_scaling", "rope_factor"),
    *("rope_low_freq_factor", "rope_high_freq_factor", "rope_original_context"),
    *("rope_beta_fast", "rope_beta_slow", "rope_truncate", "rope_attention_factor", "embedding_scale"),
    *("rope_short_factors", "rope_long_factors"),
    *("dropout", "attention_dropout", "embedding_dropout", "bos_id", "eos_ids"),
    *EXPERT_FIELDS,
)
# Those with which the logits are just the head's product.
PLAIN_HEAD_FIELDS = (
    *FUSABLE_FIELDS,
    *("qk_norm", "qk_norm_across_heads", "attention_soft_cap", "norm_placement", "norm_unit_offset"),
    *("rope_dim", "no_rope_layers", "window_rope_theta", "rope_share", "rope_interleaved"),
    *("attention_sinks", "value_norm", "kv_latent_dim", "query_latent_dim", "value_head_dim"),
    *("global_head_dim", "global_kv_heads", "global_keys_as_values", "shared_kv_layers"),
    *("shared_kv_mlp_width", "experts_beside_mlp", "layer_input_width", "layer_scale"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPTConfig:
    """The shape and arithmetic of a GPT. The defaults are GPT-2 124M.

    Public are the fields, `to_dict` and `from_dict`. The properties and methods derived from them may change.
    """

    vocab_size: int = 50257
    context_length: int = 1024
    num_layers: int = 12
    num_heads: int = 12
    width: int = 768

    num_kv_heads: int | None = None
    """Key and value heads; by default one for each query head."""
    head_dim: int | None = None
    """By default width / num_heads."""
    qk_norm: bool = False
    """Normalise each query and key head, as Qwen3 does."""
    qk_norm_across_heads: bool = False
    """That norm takes all of a token's heads as one vector, as OLMo 2's does."""
    sliding_window: int | None = None
    """How many tokens a query sees, itself included; by default all before it."""
    window_layers: tuple[int, ...] | None = None
    """The layers that use the window; by default all."""
    attention_scale: float | None = None
    """The factor on q.k; by default 1 / sqrt(head_dim)."""
    scale_attention_by_layer: bool = False
    """Also divide the scores of layer i by i + 1."""
    attention_soft_cap: float | None = None
    """The scores become cap * tanh(scores / cap)."""
    attention_sinks: bool = False
    """Each head has a learned logit that joins its softmax and has no value, as in gpt-oss."""
    value_norm: bool = False
    """Normalise each value head, with no gain."""
    global_head_dim: int | None = None
    """It and the next two are for the layers without a window, as in Gemma 4."""
    global_kv_heads: int | None = None
    global_keys_as_values: bool = False
    """The keys' projection, before its norm and RoPE, is the values' too."""
    shared_kv_layers: int = 0
    """So many last layers read the keys and values of the last one before them with the same window."""

    kv_latent_dim: int | None = None
    """Latent attention, as in DeepSeek-V3: a token's keys and values come from one vector of this size."""
    query_latent_dim: int | None = None
    """Its queries come from another."""
    value_head_dim: int | None = None
    """In latent attention; by default head_dim."""

    mlp_width: int | None = None
    """By default 4 * width."""
    gated_mlp: bool = False
    activation: Activation = "gelu_tanh"
    shared_kv_mlp_width: int | None = None
    """Replaces mlp_width in the shared_kv_layers."""
    layer_input_width: int | None = None
    """Each token has an embedding of this size for each layer, which a third sublayer adds, as in Gemma 4."""
    layer_scale: bool = False
    """Each block ends by multiplying the stream by a stored number, which is not trained."""

    num_experts: int | None = None
    """The MLPs are mixtures of so many experts."""
    experts_per_token: int = 2
    expert_width: int | None = None
    """By default mlp_width."""
    dense_layers: tuple[int, ...] = ()
    """The layers that keep a dense MLP."""
    swiglu_limit: float | None = None
    """As in gpt-oss: an expert's gate is at most this, and its value is clipped to it and raised by 1."""
    shared_expert_width: int | None = None
    """Of a dense MLP that every token also passes."""
    shared_expert_gate: bool = False
    """A sigmoid of the token weighs that MLP."""
    router_scores: Literal["softmax", "sigmoid"] = "softmax"
    router_normalise: bool = True
    """The scores of a token's experts are divided by their sum."""
    router_scale: float = 1.0
    """And then multiplied by this."""
    router_bias: bool = False
    selection_bias: bool = False
    """A bias on the scores that counts only for the choice, as in DeepSeek-V3."""
    router_groups: int = 1
    router_groups_per_token: int = 1
    """The experts form equal groups, and a token chooses within its best few."""
    experts_beside_mlp: bool = False
    """As in Gemma 4: the dense MLP stays, and the experts and their router have norms of their own."""

    norm: Literal["layer", "rms"] = "layer"
    norm_eps: float = 1e-5
    norm_placement: Literal["pre", "post", "both"] = "pre"
    """On a sublayer's input, on its output before that joins the residual stream, or on both."""
    norm_unit_offset: bool = False
    """A norm's gain is 1 + weight, as in Gemma."""

    bias: bool = True
    """Biases in the linear layers and in LayerNorm. The head never has one."""
    qkv_bias: bool | None = None
    """Overrides `bias` for the query, key and value projection."""
    mlp_bias: bool | None = None
    """Overrides `bias` for the MLP."""
    tie_embeddings: bool = True
    """The head shares the token embedding's matrix."""
    embedding_scale: float = 1.0
    """Multiplies the tokens' embeddings, but not a tied head."""
    logit_soft_cap: float | None = None

    position_encoding: Literal["learned", "rope"] = "learned"
    rope_theta: float = 10000.0
    rope_scaling: Literal["none", "linear", "llama3", "yarn", "longrope"] = "none"
    rope_factor: float = 1.0
    rope_low_freq_factor: float = 1.0
    rope_high_freq_factor: float = 4.0
    rope_original_context: int = 8192
    rope_beta_fast: float = 32.0
    rope_beta_slow: float = 1.0
    rope_truncate: bool = True
    """YaRN's ramp starts and ends at a whole pair."""
    rope_attention_factor: float | None = None
    """On queries and on keys, under YaRN and LongRoPE; by default it follows from rope_factor."""
    rope_short_factors: tuple[float, ...] = ()
    """LongRoPE divides each pair's frequency by its own, in a sequence within rope_original_context."""
    rope_long_factors: tuple[float, ...] = ()
    """And by these for all tokens of a longer sequence."""
    rope_dim: int | None = None
    """RoPE turns only so many leading values of a head (in latent attention, trailing); by default all."""
    rope_share: float = 1.0
    """Only this share of the pairs turns, the fastest. The layers with window_rope_theta ignore it."""
    rope_interleaved: bool = False
    """Latent attention pairs values 2i and 2i + 1."""
    no_rope_layers: tuple[int, ...] = ()
    window_rope_theta: float | None = None
    """The layers with a window take this theta, and no scaling."""

    dropout: float = 0.0
    attention_dropout: float | None = None
    """Overrides `dropout` for the attention weights."""
    embedding_dropout: float | None = None
    """Overrides `dropout` for the embeddings."""

    bos_id: int | None = None
    eos_ids: tuple[int, ...] = ()
    """The tokens with which the model ends a text."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _typed(field.name, getattr(self, field.name), field.type))
        check_config(self)
        if self.num_experts is None:
            for name in (name for name in EXPERT_FIELDS if getattr(self, name) != getattr(GPTConfig, name)):
                raise InputError(f"{name} is set, which needs num_experts.")

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.width // self.num_heads

    @property
    def rope_size(self) -> int:
        return self.rope_dim or self.global_head_dim or self.head_size

    @property
    def rope_switch(self) -> int | None:
        """Under LongRoPE, the most tokens of a sequence that takes the short factors."""
        return self.rope_original_context if self.rope_scaling == "longrope" else None

    @property
    def inner_width(self) -> int:
        return self.mlp_width or 4 * self.width

    @property
    def expert_inner_width(self) -> int:
        return self.expert_width or self.inner_width

    @property
    def has_qkv_bias(self) -> bool:
        return self.bias if self.qkv_bias is None else self.qkv_bias

    @property
    def has_mlp_bias(self) -> bool:
        return self.bias if self.mlp_bias is None else self.mlp_bias

    @property
    def attention_dropout_rate(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout

    @property
    def embedding_dropout_rate(self) -> float:
        return self.dropout if self.embedding_dropout is None else self.embedding_dropout

    def has_experts(self, layer: int) -> bool:
        return self.num_experts is not None and layer not in self.dense_layers

    def window_of(self, layer: int) -> int | None:
        return self.sliding_window if self.window_layers is None or layer in self.window_layers else None

    def head_size_of(self, layer: int) -> int:
        return (None if self.window_of(layer) else self.global_head_dim) or self.head_size

    def kv_heads_of(self, layer: int) -> int:
        return (None if self.window_of(layer) else self.global_kv_heads) or self.kv_heads

    def value_size_of(self, layer: int) -> int:
        return self.value_head_dim or self.head_size_of(layer)

    def kv_source_of(self, layer: int) -> int | None:
        """The earlier layer whose keys and values this one reads."""
        if layer < (own := self.num_layers - self.shared_kv_layers):
            return None
        return next(x for x in reversed(range(own)) if self.window_of(x) == self.window_of(layer))

    def qkv_rows_of(self, layer: int) -> tuple[int, ...]:
        """Of the queries, keys and values in the packed projection, or of latent attention's two latents."""
        if self.kv_latent_dim:
            return self.query_latent_dim or 0, self.kv_latent_dim + self.rope_size
        size = self.head_size_of(layer)
        keys = self.kv_heads_of(layer) * size if self.kv_source_of(layer) is None else 0
        has_values = self.window_of(layer) or not self.global_keys_as_values
        return self.num_heads * size, keys, keys if has_values else 0

    def inner_width_of(self, layer: int) -> int:
        return (None if self.kv_source_of(layer) is None else self.shared_kv_mlp_width) or self.inner_width

    def attention_scale_of(self, layer: int) -> float:
        scale = self.attention_scale or self.head_size_of(layer) ** -0.5
        return scale / (layer + 1) if self.scale_attention_by_layer else scale

    def sets_only(self, fields: Collection[str]) -> bool:
        """Whether every other field has GPTConfig's default, which keeps the arithmetic from before it."""
        defaults = {field.name: field.default for field in dataclasses.fields(GPTConfig)}
        others = (field.name for field in dataclasses.fields(self) if field.name not in fields)
        return all(name in defaults and getattr(self, name) == defaults[name] for name in others)

    def to_dict(self) -> dict[str, Any]:
        """Return every field as JSON holds it."""
        fields = dataclasses.asdict(self)
        return {name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. Absent keys take their defaults, and unknown ones are refused."""
        return cls(**cls.checked_fields(values))

    @classmethod
    def checked_fields(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values` in their fields' types, without asking whether they fit together."""
        if not isinstance(values, Mapping):
            raise InputError(f"The model config is a {type(values).__name__}; pass a dict of its keys.")
        known = {field.name: field.type for field in dataclasses.fields(cls)}
        for key in values:
            if key not in known:
                close = difflib.get_close_matches(str(key), known, n=1)
                cure = f"Did you mean {close[0]!r}?" if close else f"The keys are: {', '.join(known)}."
                raise InputError(f"The model config has an unknown key {key!r}. {cure}")
        return {key: _typed(key, value, known[key]) for key, value in values.items()}


def _plain(value: Any) -> Any:
    """A NumPy or JAX scalar as Python's."""
    return value.item() if hasattr(value, "item") and getattr(value, "shape", None) == () else value


def _is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (_is_integer(value) and abs(value) < 2**64)


def _typed(name: str, value: Any, kind: Any) -> Any:
    """Return `value` as the field's type. JSON and TOML give lists for tuples and 1 for 1.0."""
    if isinstance(kind, types.UnionType):
        return None if value is None else _typed(name, value, typing.get_args(kind)[0])
    value = _plain(value)
    if typing.get_origin(kind) is Literal:
        fits, wanted = value in typing.get_args(kind), f"one of {', '.join(typing.get_args(kind))}"
        kind = str
    elif typing.get_origin(kind) is tuple:
        item = typing.get_args(kind)[0]
        is_item, items = (_is_integer, "whole numbers") if item is int else (_is_number, "numbers")
        if isinstance(value, list | tuple) and all(is_item(_plain(x)) for x in value):
            return tuple(map(item, value))
        fits, wanted = False, f"a list of {items}"
    elif kind is bool:
        fits, wanted = isinstance(value, bool), "true or false"
    elif kind is int:
        fits, wanted = _is_integer(value), "a whole number"
    else:
        fits, wanted = _is_number(value), "a number"
    if not fits:
        raise InputError(f"{name} is {value!r:.80}; it must be {wanted}.")
    return kind(value)
