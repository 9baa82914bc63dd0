"""Generation: the KV cache, prefill, sampling, and the loop that runs on the device."""

from jaxattn.inference.cache import KVCache
from jaxattn.inference.generation import Generation, generate, stream
from jaxattn.inference.scoring import score
from jaxattn.inference.steps import decode_step, prefill

__all__ = ["Generation", "KVCache", "decode_step", "generate", "prefill", "score", "stream"]
