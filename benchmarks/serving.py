"""Times the engine on 256 requests that arrive at once."""

import collections
import dataclasses
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import tokenizers
import tyro

import jaxattn
from benchmarks import report, timing
from benchmarks.generate import random_model
from benchmarks.lora.inputs import LLAMA_8B
from benchmarks.train.profile import BYTES, OPERATIONS
from jaxattn.engine.request import Request
from jaxattn.hardware import current_hardware
from jaxattn.model.quantized import quantized
from jaxattn.text.model_tokenizer import ModelTokenizer
from jaxattn.text.tokenizer import TOKENIZER_FILE
from jaxattn.utils.compilation_cache import keep_compiled_programs
from jaxattn_train.utilisation import matrix_weights

SHAPES = {
    "llama-1b": LLAMA_8B | {"num_layers": 16, "width": 2048, "mlp_width": 8192, "tie_embeddings": True},
    "llama-8b": LLAMA_8B,
}


@dataclasses.dataclass(frozen=True)
class Options:
    """Times the engine. Run it twice for the start from the compilation cache."""

    model: Literal["llama-1b", "llama-8b"] = "llama-1b"
    requests: int = 256
    page_size: int = 16
    quantize: Literal["fp8", "int8", "int4"] | None = None
    cache_dtype: Literal["fp8"] | None = None
    """With either of these two, the floor is still that of bfloat16."""
    half_load: bool = False
    """Also report the latencies at half of the rate that was reached, which takes twice as long again."""
    http: bool = False
    """Also send the same requests through the server, for whole answers and for streams."""
    profile: bool = False
    """Also list the kernels of the same requests."""
    shape: str = "{}"
    """Keys of the model's config to change, as JSON."""


def floor_seconds(config: jaxattn.GPTConfig, prompts: np.ndarray, answers: np.ndarray) -> float:
    """The prompts' products, every step's read of the cache, and the weights for each step of the longest."""
    weights, head = matrix_weights(config), config.width * config.vocab_size
    keys = (prompts * answers + answers * (answers - 1) // 2).sum()
    cache = keys * config.num_layers * config.kv_heads * config.head_size * 4
    return 2 * (weights - head) * prompts.sum() / OPERATIONS + (cache + 2 * weights * answers.max()) / BYTES


def latencies(engine: jaxattn.Engine, requests: list[Request], per_second: float) -> list[str]:
    """Under Poisson arrivals: median and 99th percentile of the time to the first token, and between two."""
    gaps = np.random.default_rng(0).exponential(1 / per_second, len(requests))
    arrivals = collections.deque(zip(time.perf_counter() + np.cumsum(gaps), requests, strict=True))
    times = {request: [due] for due, request in arrivals}
    while arrivals or engine.is_busy:
        while arrivals and arrivals[0][0] <= time.perf_counter():
            engine.add(arrivals.popleft()[1])
        progressed, now = engine.step(), time.perf_counter()
        for request in progressed:
            times[request] += [now] * (len(request.logprobs) + 1 - len(times[request]))
    waits = [np.diff(x) * 1e3 for x in times.values()]
    kinds = [x[0] for x in waits], np.concatenate([x[1:] for x in waits])
    return ["{:.1f} / {:.1f}".format(*np.percentile(kind, (50, 99))) for kind in kinds]


def numbered_words(size: int) -> ModelTokenizer:
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(size)}, "w0"))
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        backend.save(file.name)
        return ModelTokenizer({TOKENIZER_FILE: Path(file.name)}, None)


def through_http(url: str, prompts: list[np.ndarray], answers: np.ndarray, *, stream: bool) -> float:
    """Seconds."""
    fields = {"temperature": 0, "ignore_eos": True, "stream": stream}
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    bodies = (
        json.dumps({"prompt": prompt.tolist(), "max_tokens": int(count), **fields, **usage})
        for prompt, count in zip(prompts, answers, strict=True)
    )
    client = [sys.executable, "-m", "benchmarks.serving_client", url]
    seconds, tokens = subprocess.check_output(client, input="\n".join(bodies), text=True).split()
    assert int(tokens) == answers.sum()
    return float(seconds)


def main(options: Options) -> None:
    keep_compiled_programs()
    config = jaxattn.GPTConfig(**SHAPES[options.model] | json.loads(options.shape))
    model = random_model(config)
    if options.quantize:  # through the host, as in `load`: the cache would not fit the 16-bit weights' holes
        model = jax.device_get(quantized(model, options.quantize))
    model = jax.block_until_ready(jax.device_put(model))
    sizes: Any = {"page_size": options.page_size, "cache_dtype": options.cache_dtype}
    started = time.perf_counter()
    if not options.http:
        measure(options, jaxattn.Engine(model, **sizes), time.perf_counter() - started)
        return
    from jaxattn.server.running import serving  # an extra

    with serving(model, numbered_words(config.vocab_size), **sizes) as server:
        # Between requests, the server leaves its engine alone.
        measure(options, server.engine, time.perf_counter() - started, server.url)


def measure(options: Options, engine: jaxattn.Engine, start: float, url: str | None = None) -> None:
    config = engine.config
    rng = np.random.default_rng(0)
    lengths, answers = rng.integers(100, 1025, (2, 256))[:, : options.requests]

    def prompts() -> list[np.ndarray]:
        """New ones each time, so that none is found in the cache."""
        return [rng.integers(0, config.vocab_size, length) for length in lengths]

    def seconds() -> float:
        given, started = prompts(), time.perf_counter()
        completions = engine.generate(given, max_new_tokens=answers.tolist())
        assert [len(x.tokens) for x in completions] == answers.tolist()
        return time.perf_counter() - started

    # Loads the kernels. Half of these answers end in each step, so that every bucket has one.
    counts = 20 + np.log2(len(lengths) / np.arange(len(lengths), 0, -1)).astype(int)
    engine.generate([x[:16] for x in prompts()], max_new_tokens=counts)
    engine.generate(prompts()[:8], max_new_tokens=1)
    spent = seconds()
    cells = [
        options.model,
        f"{answers.sum() / spent:,.0f}",
        f"{floor_seconds(config, lengths, answers) / spent:.0%}",
    ]
    waits = ["-"] * 2
    if options.half_load:
        requests = [engine.request(x, max_new_tokens=n) for x, n in zip(prompts(), answers, strict=True)]
        waits = latencies(engine, requests, len(requests) / spent / 2)
    header = ["Shape", "Tokens/s", "Of the floor's rate", "First token, ms", "Between tokens, ms", "Start, s"]
    title = f"{current_hardware().name}; jax {jax.__version__}."
    print(report.table(title, header, [[*cells, *waits, f"{start:.0f}"]]), flush=True)
    if url is not None:
        shares = [spent / through_http(url, prompts(), answers, stream=stream) for stream in (False, True)]
        print("Through HTTP, whole answers reach {:.0%} of that rate, and streams {:.0%}.".format(*shares))
    if options.profile:
        print(f"In a run of {spent:.3f} s:\n{timing.by_kernel(timing.jax_trace(seconds))}")


if __name__ == "__main__":
    main(tyro.cli(Options))
