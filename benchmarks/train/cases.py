"""The runs that are compared. Each is a preset of the trainer."""

import dataclasses
import functools

from jaxattn.model import GPTConfig
from jaxattn_train.command import parse_arguments
from jaxattn_train.config import TrainConfig
from jaxattn_train.presets import read_config


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    preset: str
    steps: int
    """About three seconds of them on an H100."""
    dtype: str = "bfloat16"
    start_is_timed: bool = False
    """Cold, and again from the compilation cache."""
    flags: tuple[str, ...] = ()
    fp8: bool = False

    @property
    def has_peer(self) -> bool:
        return self.dtype == "bfloat16" and not self.fp8

    @property
    def arguments(self) -> list[str]:
        fixed = (
            f"--steps {self.steps} --dtype {self.dtype} --data-parallel 1{' --matmul-dtype fp8' * self.fp8}"
        )
        timed_only = "--no-save --eval-tokens 0 --sample-tokens 0"
        vocabulary = GPTConfig.from_dict(read_config(self.preset).model).vocab_size  # whatever the tokenizer
        return [self.preset, *f"{fixed} {timed_only} --model.vocab-size {vocabulary}".split(), *self.flags]

    @functools.cached_property
    def config(self) -> TrainConfig:
        """Read it once before threads do: only one may parse at a time."""
        return parse_arguments(self.arguments)

    @property
    def shape(self) -> GPTConfig:
        return GPTConfig.from_dict(self.config.model)

    @property
    def length(self) -> int:
        return self.config.sequence_length or self.shape.context_length

    @property
    def tokens(self) -> int:
        return self.config.batch_size * self.length


# By the memory that they take: the processes that still wait for the card hold some of it.
CASES = (
    Case("gpt2-124m", "gpt2-124m", 60),
    Case("gpt2-124m-fp16", "gpt2-124m", 60, "float16"),
    Case("llama-1b-fp8", "llama-1b", 17, fp8=True),
    Case("llama-1b", "llama-1b", 17),
    Case("gpt2-xl", "gpt2-xl", 24, start_is_timed=True),
)
