"""Name tables: what each of our modules is called elsewhere, and the shapes that a config asks for."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxattn.checkpoints.formats.tensor import Shape
from jaxattn.model.config import GPTConfig


class Slot(NamedTuple):
    """One of our weights. A packed one has a shape for each piece: q, k and v, or gate and value."""

    module: str
    layer: int | None
    leaf: str
    shapes: tuple[Shape, ...]

    @property
    def name(self) -> str:
        return f"{'' if self.layer is None else f'blocks.{self.layer}.'}{self.module}.{self.leaf}"

    @property
    def shape(self) -> Shape:
        return (sum(shape[0] for shape in self.shapes), *self.shapes[0][1:])


def slots(config: GPTConfig) -> Iterator[Slot]:
    """List the weights of `GPT(config)` without building it, so that absurd sizes cost nothing."""
    width, size, inner = config.width, config.head_size, config.inner_width
    queries, keys = config.num_heads * size, config.kv_heads * size
    norm_bias = config.bias and config.norm == "layer"

    def module(name: str, layer: int | None, bias: bool, *shapes: Shape) -> Iterator[Slot]:
        yield Slot(name, layer, "weight", shapes)
        if bias:
            yield Slot(name, layer, "bias", tuple(shape[:1] for shape in shapes))

    yield from module("token_embedding", None, False, (config.vocab_size, width))
    if config.position_encoding == "learned":
        yield from module("position_embedding", None, False, (config.context_length, width))
    for i in range(config.num_layers):
        yield from module("attention_norm", i, norm_bias, (width,))
        yield from module(
            "attention.qkv", i, config.has_qkv_bias, *[(n, width) for n in (queries, keys, keys)]
        )
        if config.qk_norm:
            yield from module("attention.query_norm", i, norm_bias, (size,))
            yield from module("attention.key_norm", i, norm_bias, (size,))
        yield from module("attention.output", i, config.bias, (width, queries))
        yield from module("mlp_norm", i, norm_bias, (width,))
        yield from module("mlp.up", i, config.has_mlp_bias, *[(inner, width)] * (1 + config.gated_mlp))
        yield from module("mlp.down", i, config.has_mlp_bias, (width, inner))
    yield from module("final_norm", None, norm_bias, (width,))
    if not config.tie_embeddings:
        yield from module("head", None, False, (config.vocab_size, width))


@dataclasses.dataclass(frozen=True)
class Layout:
    """Another library's names for our modules; several names are the pieces of a packed one."""

    title: str
    layers: str
    modules: Mapping[str, str]
    sign: str
    """A pattern that follows the layer's number in this layout's names alone."""
    trunk: str = ""
    """What transformers puts before every name but the head's."""
    interleaved_rope: bool = False

    def root_of(self, name: str) -> str | None:
        """Return what precedes this layout's part of `name`, if it names a weight of a block."""
        match = re.search(rf"(?<![^.]){self.layers}\.\d+\.({self.sign})\.", name)
        return name[: match.start()] if match else None

    def pieces(self, slot: Slot) -> list[tuple[str, Shape]]:
        """Return the name, with no prefix, and the [out, in] shape of each tensor that makes up `slot`."""
        block = "" if slot.layer is None else f"{self.layers}.{slot.layer}."
        names = [f"{block}{module}.{slot.leaf}" for module in self.modules[slot.module].split()]
        return list(zip(names, slot.shapes if len(names) > 1 else [slot.shape], strict=True))

    def serves(self, config: GPTConfig) -> bool:
        learned = "position_embedding" in self.modules
        return (
            learned == (config.position_encoding == "learned")
            and config.gated_mlp == (" " in self.modules["mlp.up"])
            and (not config.qk_norm or "attention.query_norm" in self.modules)
        )


GPT2 = Layout(
    title="GPT-2",
    layers="h",
    sign="attn|ln_1",
    trunk="transformer.",
    modules={
        "token_embedding": "wte",
        "position_embedding": "wpe",
        "attention_norm": "ln_1",
        "attention.qkv": "attn.c_attn",
        "attention.output": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
        "final_norm": "ln_f",
        "head": "lm_head",
    },
)
LLAMA = Layout(
    title="transformers' Llama",
    layers="layers",
    sign="self_attn|input_layernorm",
    trunk="model.",
    modules={
        "token_embedding": "embed_tokens",
        "attention_norm": "input_layernorm",
        "attention.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "attention.query_norm": "self_attn.q_norm",
        "attention.key_norm": "self_attn.k_norm",
        "attention.output": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": "mlp.gate_proj mlp.up_proj",
        "mlp.down": "mlp.down_proj",
        "final_norm": "norm",
        "head": "lm_head",
    },
)
TITAN = Layout(
    title="torchtitan's Llama",
    layers="layers",
    sign="attention|feed_forward",
    interleaved_rope=True,
    modules={
        "token_embedding": "tok_embeddings",
        "attention_norm": "attention_norm",
        "attention.qkv": "attention.wq attention.wk attention.wv",
        "attention.output": "attention.wo",
        "mlp_norm": "ffn_norm",
        "mlp.up": "feed_forward.w1 feed_forward.w3",
        "mlp.down": "feed_forward.w2",
        "final_norm": "norm",
        "head": "output",
    },
)
LAYOUTS = (GPT2, LLAMA, TITAN)
