"""The options that the commands which run a model share."""

import dataclasses
from typing import Annotated, Any, Literal

import tyro

FILTERS = ("top_k", "top_p", "min_p")


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    source: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="SOURCE")]
    """A training run, a converted model, a Hugging Face hub id, or a PyTorch file or folder."""
    _: dataclasses.KW_ONLY
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """auto is bfloat16 on GPUs that have it, float16 on older GPUs, and float32 on CPUs."""
    keep_float32: bool = False
    """In float16, keep the parts that overflow, come near it or lose precision in float32."""
    quantize: Literal["fp8", "int8", "int4"] | None = None
    """Round the matrices to 8 or 4 bits as they are read."""
    tensor_parallel: Annotated[int, tyro.conf.arg(metavar="N")] = 1
    """Split the model and its cache over so many GPUs."""
    tokenizer: Annotated[str | None, tyro.conf.arg(metavar="SOURCE")] = None
    """A tokenizer.json, or a folder or hub id that has one; by default the model's own."""
    base: Annotated[str | None, tyro.conf.arg(metavar="SOURCE")] = None
    """For a LoRA run or a PEFT folder, the model that it adapts; by default the one that it names."""
    config: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None
    """A config.json or params.json, if there is none inside or beside the weights."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineOptions(ModelOptions):
    cache_dtype: Literal["fp8"] | None = None
    """Round the KV cache to 8 bits, so that twice as many tokens fit."""
    draft: Annotated[str | None, tyro.conf.arg(metavar="ngram|SOURCE")] = None
    """Speculative decoding, from the text's own n-grams or from a small model with the same tokenizer."""
    draft_tokens: Annotated[int | None, tyro.conf.arg(metavar="N")] = None
    """The most tokens of one draft; by default 7 from n-grams, and 3 from a model."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    temperature: Annotated[float | None, tyro.conf.arg(metavar="T")] = None
    """0 takes the likeliest token; above 0, tokens are sampled. By default the model's, or else 0."""
    top_k: Annotated[int | None, tyro.conf.arg(metavar="K")] = None
    """Sample only among this many of the likeliest tokens; 0 keeps all."""
    top_p: Annotated[float | None, tyro.conf.arg(metavar="P")] = None
    """Sample only among the likeliest tokens whose probability reaches this share."""
    min_p: Annotated[float | None, tyro.conf.arg(metavar="P")] = None
    """Sample only among tokens that are at least this share as likely as the likeliest."""
    repetition_penalty: Annotated[float | None, tyro.conf.arg(metavar="R")] = None
    """Above 1, tokens that the text already holds become less likely."""
    seed: Annotated[int, tyro.conf.arg(metavar="N")] = 0
    """Another seed gives another sample."""

    def sampling_flags(self) -> dict[str, Any]:
        """Those that were given, as `generate` takes them."""
        names = ("temperature", *FILTERS, "repetition_penalty", "seed")
        flags = {name: value for name in names if (value := getattr(self, name)) is not None}
        return flags | {"top_k": None} if self.top_k == 0 else flags


def with_texts_attached(argv: list[str]) -> list[str]:
    """A text that starts with a dash would otherwise be read as an option."""
    words, attached = iter(argv), []
    for word in words:
        if word in ("--prompt", "--system") and (text := next(words, None)) is not None:
            word = f"{word}={text}"
        attached.append(word)
    return attached
