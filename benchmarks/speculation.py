"""One request's time a token: `generate`, `stream` and the engine, and what speculation gains and costs.

Random weights do not copy. So the Llama-1B shape gets a loud embedding, and as its head the same rows moved
by one: it answers each id with the next, at the cost of any model of its shape. The prompt then decides which
drafts are right. `--source` takes a real chat model and real tasks instead.

Times are wall clock and greedy: those of a whole answer, less those of one that stops at its first token.
"""

import dataclasses
import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import jaxattn
from benchmarks.generate import LLAMA_1B, random_model
from jaxattn.model.weights import named_weights, with_weights
from jaxattn.utils.compilation_cache import keep_compiled_programs

PROMPT, REPEATS = 512, 3
LONE_REQUEST: dict[str, Any] = {"max_requests": 1, "cache_tokens": 8192, "step_tokens": 256}  # few programs
PASSAGE = (
    "The lighthouse at Karsk Point was built in 1874, after two grain ships had run aground in one winter. "
    "Its first keeper, Ingrid Vale, stayed for thirty-one years and wrote down the weather every morning. "
    "She carried oil up the ninety steps twice a night, and cleaned the lens with a cloth of soft leather. "
    "When the lamp was made electric, the village bought her cottage and turned it into a small library. "
    "Visitors can still read her notebooks there, although the ink of the oldest pages has faded to brown."
)
TASKS = {
    "Repeat a passage": f"Repeat the following text exactly, word for word.\n\n{PASSAGE}",
    "Write a story": "Write a long story about a fox who learns to sail.",
}

type Answer = Callable[[list[int], int], list[int]]  # from a prompt and a count to the new tokens


@dataclasses.dataclass(frozen=True)
class Options:
    tokens: int = 128
    draft_model: bool = False
    """Also try a draft model of 4 layers and width 1,024, which takes longer to compile."""
    source: str | None = None
    """A real chat model."""
    tiny: bool = False
    """Shrink the model, to try the benchmark itself. This needs no GPU."""


def counting_model(config: jaxattn.GPTConfig, wrong_from: int | None = None) -> jaxattn.GPT:
    """It answers each id with the next. From `wrong_from` on, it skips one."""
    model = random_model(dataclasses.replace(config, tie_embeddings=False))
    weights, ids = named_weights(model), np.arange(config.vocab_size)
    table = weights["token_embedding.weight"]
    head = jnp.take(table, ids - 1 - (ids >= (wrong_from or len(ids))), axis=0, mode="wrap")
    return with_weights(model, weights | {"token_embedding.weight": 1024 * table, "head.weight": head})


def counting_prompts(tokens: int, vocab: int) -> dict[str, list[int]]:
    """Each ends in the first two ids of `answer`. The last case lies where the draft model is wrong."""
    answer, noise = np.arange(tokens + 3), np.random.default_rng(0).integers(vocab // 4, vocab // 2, PROMPT)
    edited, far = np.where(answer % 16 == 15, noise[0], answer), answer + vocab // 2
    misleading = np.stack([far, far + 1, np.resize(noise, len(far))], 1).ravel()
    endings = {
        "The prompt holds the answer": np.r_[answer, answer[:2]],
        "It does, but for every 16th token": np.r_[edited, answer[:2]],
        "No n-gram matches": answer[:2],
        "Every draft is wrong": np.r_[misleading, far[:2]],
    }
    return {name: np.r_[noise[len(ending) :], ending].tolist() for name, ending in endings.items()}


def compare(answers: dict[str, Answer], prompt: list[int], tokens: int) -> dict[str, tuple[float, list[int]]]:
    """Each one's seconds a token, and its tokens. They take turns, so that a drift reaches all."""

    def seconds(answer: Answer, count: int) -> float:
        start = time.perf_counter()
        answer(prompt, count)
        return time.perf_counter() - start

    made = {name: answer(prompt, 1 + tokens) for name, answer in answers.items()}  # compiles, and caches
    times = [
        {name: seconds(x, 1 + tokens) - seconds(x, 1) for name, x in answers.items()} for _ in range(REPEATS)
    ]
    return {name: (statistics.median(x[name] for x in times) / tokens, made[name]) for name in answers}


def engine_answer(engine: jaxattn.Engine, prompt: list[int], count: int) -> list[int]:
    return engine.generate([prompt], max_new_tokens=count)[0].tokens


def stepped_answer(engine: jaxattn.Engine, prompt: list[int], count: int) -> list[int]:
    """As the commands drive it, with room for a new request between steps."""
    engine.add(request := engine.request(prompt, max_new_tokens=count))
    while engine.is_busy:
        engine.step()
    return request.output


def report_paths(model: jaxattn.GPT, engine: jaxattn.Engine, prompt: list[int], tokens: int) -> list[Any]:
    """Returns the tokens of each."""
    options: dict[str, Any] = {"cache_size": engine.max_length}
    paths: dict[str, Answer] = {
        "generate": lambda x, n: jaxattn.generate(model, [x], max_new_tokens=n, **options).tokens[0].tolist(),
        "stream": lambda x, n: [int(y[0]) for y in jaxattn.stream(model, [x], max_new_tokens=n, **options)],
        "Engine.generate": functools.partial(engine_answer, engine),
        "The engine in a server": functools.partial(stepped_answer, engine),
    }
    results = compare(paths, prompt, tokens)
    print(f"| Batch 1 | ms a token | Time over generate |\n|{' --- |' * 3}")
    for name, (seconds, _) in results.items():
        print(f"| {name} | {seconds * 1e3:.3f} | {seconds / results['generate'][0] - 1:+.1%} |", flush=True)
    return [made for _, made in results.values()]


def report_speculation(
    engines: dict[str, jaxattn.Engine], prompts: dict[str, list[int]], tokens: int
) -> None:
    print("\n| Case | Draft | Plain, ms a token | With drafts | Speed over plain | Accepted | Same tokens |")
    print(f"|{' --- |' * 7}")
    for case, prompt in prompts.items():
        before = {name: engine.stats for name, engine in engines.items()}
        results = compare(
            {name: functools.partial(engine_answer, x) for name, x in engines.items()}, prompt, tokens
        )
        plain, wanted = results.pop("plain")
        for name, (seconds, made) in results.items():
            old, new = before[name], engines[name].stats
            counts = (
                f"{x / (1 + REPEATS):.0f}" for x in (new.accepted - old.accepted, new.drafted - old.drafted)
            )
            print(
                f"| {case} | {name} | {plain * 1e3:.3f} | {seconds * 1e3:.3f} | {plain / seconds:.2f} "
                f"| {' of '.join(counts)} | {'yes' if made == wanted else 'no'} |",
                flush=True,
            )


def main(options: Options) -> None:
    keep_compiled_programs()  # the engines share most of theirs
    drafts: dict[str, Any] = {"plain": None, "ngram": "ngram"}
    if options.source:
        model, tokenizer = jaxattn.load(options.source), jaxattn.load_tokenizer(options.source)
        prompts = {name: tokenizer.encode_chat([{"role": "user", "content": x}]) for name, x in TASKS.items()}
    else:
        config, small = LLAMA_1B, {"num_layers": 4, "num_heads": 16, "width": 1024, "mlp_width": 4096}
        if options.tiny:
            small = {"num_layers": 1, "num_heads": 8, "width": 128, "mlp_width": 128}
            config = dataclasses.replace(config, **small | {"num_layers": 2, "vocab_size": 1024})  # type: ignore[arg-type]
        model, prompts = counting_model(config), counting_prompts(options.tokens, config.vocab_size)
        if options.draft_model:
            drafts["model"] = counting_model(dataclasses.replace(config, **small), config.vocab_size // 2)  # type: ignore[arg-type]
    engines = {name: jaxattn.Engine(model, draft=draft, **LONE_REQUEST) for name, draft in drafts.items()}
    print(f"{jax.devices()[0].device_kind}, {model.dtype}: {options.tokens} tokens\n")
    if not options.source:
        prompt = prompts["No n-gram matches"]
        for made in report_paths(model, engines["plain"], prompt, options.tokens):
            if made != [*range(prompt[-1] + 1, prompt[-1] + 2 + options.tokens)]:
                sys.exit(f"The model did not count: {made}")
    report_speculation(engines, prompts, options.tokens)


if __name__ == "__main__":
    main(tyro.cli(Options))
