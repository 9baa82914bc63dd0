"""The GPT: GPT-2's architecture by default, and the Llama family as options of its config."""

from jaxattn.model.config import GPTConfig
from jaxattn.model.gpt import GPT

__all__ = ["GPT", "GPTConfig"]
