"""The fields of a request. One that would be ignored to the client's surprise is refused by name."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from jaxattn.engine.programs import MOST_LIKELIEST
from jaxattn.errors import InputError
from jaxattn.server.errors import ApiError
from jaxattn.utils.files import parse_json
from jaxattn.utils.terminal import listed

# These only label a request, or qualify tools, which are refused themselves.
_IGNORED = ("user", "metadata", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
# Features that the server lacks, with the values at which they are off.
_OFF: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "best_of": (1,),
    "suffix": ("",),
}

type Count = Annotated[int, Field(ge=0)]
type Likeliest = Annotated[int, Field(ge=0, le=MOST_LIKELIEST)]
type Penalty = Annotated[float, Field(ge=-2, le=2)]
type Share = Annotated[float, Field(ge=0, le=1)]
type TokenId = Annotated[str, Field(pattern="^[0-9]{1,10}$")]


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Fields(_Strict):
    """What both endpoints take. Where a sampling setting is None, the model's default applies."""

    model: str | None = None
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=1024)]], Field(max_length=16, fail_fast=True)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[
        dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)
    ] = {}

    # Not OpenAI's, and named as in vLLM.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    ignore_eos: bool = False

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            given = parse_json(body.decode("utf-8-sig"), "The body")
        except UnicodeDecodeError as error:
            raise ApiError(400, f"The body is not valid UTF-8 at byte {error.start}.") from None
        except InputError as error:
            raise ApiError(400, str(error).removesuffix(" Mend it, or fetch it again.")) from None
        values = {
            name: value
            for name, value in given.items()
            if value is not None and name not in _IGNORED and value not in _OFF.get(name, ())
        }
        if others := [name for name in values if name not in cls.model_fields]:
            message = f"This endpoint does not support {listed(others, most=10)}. Leave that out."
            raise ApiError(400, message, param=others[0][:100], code="unsupported_parameter")
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            place = ".".join(f"{step!s:.40}" for step in first["loc"])
            raise ApiError(400, f"{place}: {first['msg']}.", param=str(first["loc"][0])) from None


class TextFields(Fields):
    prompt: Any
    echo: bool = False
    logprobs: Likeliest | None = None

    def prompts(self) -> list[str | list[int]]:
        """Checked here, since pydantic would report each element for each member of a union."""

        def is_one(x: Any) -> bool:
            return isinstance(x, str) or (isinstance(x, list) and set(map(type, x)) <= {int})

        if is_one(self.prompt):
            return [self.prompt]
        if isinstance(self.prompt, list) and all(map(is_one, self.prompt)):
            return self.prompt
        raise ApiError(
            400, "prompt must be a string, a list of token ids, or a list of those.", param="prompt"
        )


class ChatFields(Fields):
    messages: list[Any]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Likeliest = 0
