"""Greedy decoding of Qwen3-30B-A3B's shape with random weights, beside the floor. It needs an 80 GB card.

Run `XLA_PYTHON_CLIENT_MEM_FRACTION=0.9 python -m benchmarks.experts.decode`.
"""

import dataclasses

import jax
import numpy as np
import tyro

import jaxattn
from benchmarks import generate, report, timing
from benchmarks.train.profile import BYTES
from jaxattn.architectures import llama
from jaxattn.hardware import current_hardware
from jaxattn.inference.cache import token_bytes
from jaxattn_train.utilisation import matrix_weights

QWEN3_30B = llama.BLOCK | {
    **{"vocab_size": 151936, "context_length": 8192, "num_layers": 48, "width": 2048, "activation": "silu"},
    **{"num_heads": 32, "num_kv_heads": 4, "head_dim": 128, "qk_norm": True, "tie_embeddings": False},
    **{"num_experts": 128, "experts_per_token": 8, "expert_width": 768, "rope_theta": 1e6, "norm_eps": 1e-6},
}


@dataclasses.dataclass(frozen=True)
class Options:
    layers: int = 48
    profile: bool = False
    """Also list the kernels."""


def main(options: Options) -> None:
    config, lengths = (
        jaxattn.GPTConfig.from_dict(QWEN3_30B | {"num_layers": options.layers}),
        generate.Options(),
    )
    model = generate.random_model(config)
    prompt = np.random.default_rng(0).integers(config.vocab_size, size=(1, lengths.prompt))
    seconds = generate.Case(model, prompt, lengths).ours(lengths.slots)
    floor = (2 * matrix_weights(config) + token_bytes(model) * (lengths.prompt + lengths.tokens / 2)) / BYTES
    row = [f"{seconds * 1e3:.2f}", f"{floor * 1e3:.2f}", f"{floor / seconds:.0%}"]
    header = ["A token, ms", "Floor, ms", "Of the floor's rate"]
    print(report.table(f"{current_hardware().name}; jax {jax.__version__}.", header, [row]), flush=True)
    if options.profile:
        settings = {"max_new_tokens": 1 + lengths.tokens, "cache_size": lengths.slots}
        print(timing.by_kernel(timing.jax_trace(lambda: jaxattn.generate(model, prompt, **settings).tokens)))


if __name__ == "__main__":
    main(tyro.cli(Options))
