"""One request: what it asks for, what it has been given so far, and its place in the cache."""

import dataclasses
from typing import Any, Literal

ON_DEVICE = -1
"""In place of a token that the step before is still choosing."""

type FinishReason = Literal["stop", "length", "error", "cancelled"]
type Likeliest = list[tuple[int, float]]  # tokens and their log-probabilities, the likeliest first


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    max_new_tokens: int
    eos_ids: frozenset[int] = frozenset()
    min_new_tokens: int = 0
    sampling: Any = None
    """An `inference.sampling.Sampling` for one row."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = dataclasses.field(default_factory=dict)
    top_logprobs: int = 0
    prompt_logprobs: bool = False


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    """Every log-probability is the model's own, before penalties and temperature."""

    tokens: list[int]
    """The prompt, and then the new tokens that have come back from the device."""
    prompt_length: int
    settings: Settings

    logprobs: list[float] = dataclasses.field(default_factory=list)
    top_logprobs: list[Likeliest] = dataclasses.field(default_factory=list)
    """Of each new token, if the settings ask for them."""
    prompt_logprobs: list[float] = dataclasses.field(default_factory=list)
    prompt_top_logprobs: list[Likeliest] = dataclasses.field(default_factory=list)
    """Likewise, of each of the prompt's tokens but the first."""
    finish_reason: FinishReason | None = None
    """"error" if the model's logits were not finite."""
    cached_tokens: int = 0
    """How many of the prompt's tokens were found in the cache."""

    # The scheduler's own.
    slot: int | None = None
    pages: list[list[int]] = dataclasses.field(default_factory=list)  # in each pool, by their place
    dropped: int = 0  # leading pages that lie behind the window, and are no longer its own in that pool
    room: int = 0  # up to this length, its pages need no attention
    is_long: bool = False  # whether its pages have LongRoPE's long factors
    keys: list[bytes] = dataclasses.field(default_factory=list)  # of its full pages
    computed: int = 0  # tokens that the cache holds once all steps sent have run
    published: int = 0  # pages that it has offered to others
    pending: int = 0  # new tokens that those steps will bring
    shares: bool = True  # whether it may take pages from others
    has_shared: bool = False
    has_run: bool = False
    attempt: int = 0  # what an earlier one still brings is dropped

    # Speculation's own.
    misses: int = 0  # tries in a row that gained nothing
    resumes: int = 0  # the step at which its pause ends
    text: str = ""  # its tokens as characters
    shadow: "Request | None" = None  # what the draft model last made of it

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_length :]
