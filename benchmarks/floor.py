"""Greedy decoding at batch 1 with random weights, beside the time to read what a token uses.

Run `python -m benchmarks.floor`. qwen3-30b needs an 80 GB card, and XLA_PYTHON_CLIENT_MEM_FRACTION=0.9.
"""

import concurrent.futures
import dataclasses
import functools
import json
from typing import Literal

import jax
import numpy as np
import tyro

import jaxattn
from benchmarks import generate, report, serving, speculation, timing
from benchmarks.train.profile import BYTES
from jaxattn.architectures import llama
from jaxattn.hardware import current_hardware
from jaxattn.inference.cache import token_bytes
from jaxattn.model.quantized import quantized
from jaxattn.utils.compilation_cache import keep_compiled_programs
from jaxattn_train.utilisation import matrix_weights

QWEN3_30B = llama.BLOCK | {
    **{"vocab_size": 151936, "context_length": 8192, "num_layers": 48, "width": 2048, "activation": "silu"},
    **{"num_heads": 32, "num_kv_heads": 4, "head_dim": 128, "qk_norm": True, "tie_embeddings": False},
    **{"num_experts": 128, "experts_per_token": 8, "expert_width": 768, "rope_theta": 1e6, "norm_eps": 1e-6},
}
SHAPES = serving.SHAPES | {"qwen3-30b": QWEN3_30B}


@dataclasses.dataclass(frozen=True)
class Options:
    model: Literal["llama-1b", "llama-8b", "qwen3-30b"] = "llama-1b"
    quantize: tuple[Literal["fp8", "int8", "int4"], ...] = ()
    """Also time these."""
    engine: bool = False
    """Also time `stream` and the engine, in bfloat16."""
    profile: bool = False
    """Also list the kernels of 32 tokens."""
    shape: str = "{}"
    """Keys of the model's config to change, as JSON."""


def main(options: Options) -> None:
    keep_compiled_programs()
    config = jaxattn.GPTConfig.from_dict(SHAPES[options.model] | json.loads(options.shape))
    model, lengths = generate.random_model(config), generate.Options()
    models = {"bfloat16": model} | {scheme: quantized(model, scheme) for scheme in options.quantize}
    prompt = np.random.default_rng(0).integers(config.vocab_size, size=(1, lengths.prompt))

    def run(model: jaxattn.GPT, count: int = 2) -> np.ndarray:
        return jaxattn.generate(model, prompt, max_new_tokens=count, cache_size=lengths.slots).tokens

    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiled = pool.map(run, models.values())
        engine = jaxattn.Engine(model, **speculation.LONE_REQUEST) if options.engine else None
        list(compiled)
    seconds = {name: generate.Case(x, prompt, lengths).ours(lengths.slots) for name, x in models.items()}
    floor = (2 * matrix_weights(config) + token_bytes(model) * (lengths.prompt + lengths.tokens / 2)) / BYTES
    rows = [[name, f"{x * 1e3:.2f}", f"{seconds['bfloat16'] / x:.2f}"] for name, x in seconds.items()]
    title = (
        f"{current_hardware().name}; jax {jax.__version__}. In bfloat16 the floor is {floor * 1e3:.2f} ms,"
    )
    title += f" and {options.model} reaches {floor / seconds['bfloat16']:.0%} of its rate."
    print(report.table(title, ["Weights", "A token, ms", "Speed over bfloat16"], rows), flush=True)
    if engine is not None:
        speculation.report_paths(model, engine, prompt[0].tolist(), lengths.tokens)
    for name, own in models.items() if options.profile else ():
        prefill, whole = (sorted(timing.jax_trace(functools.partial(run, own, count))) for count in (1, 33))
        print(name, timing.by_kernel(whole[len(prefill) :]), flush=True)


if __name__ == "__main__":
    main(tyro.cli(Options))
