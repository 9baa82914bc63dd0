"""An int4 model of the Llama-8B shape loads and generates under 8 GB, and LoRA trains over it under 10."""

import concurrent.futures
import dataclasses
import json
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import tyro

import jaxattn
from benchmarks.lora.inputs import LLAMA_8B
from jaxattn.architectures.layout import Slot, slots
from jaxattn.checkpoints.conversion import plan_conversion
from jaxattn.checkpoints.source import Source, Weight
from jaxattn.dtypes import choose_dtype
from jaxattn.model.lora import first_factors
from jaxattn_train.command import parse_arguments
from jaxattn_train.config import TrainConfig, compiler_options
from jaxattn_train.data.batches import Batch
from jaxattn_train.distributed.mesh import choose_mesh
from jaxattn_train.distributed.placement import Placement
from jaxattn_train.frozen import FrozenBase
from jaxattn_train.optimizer import make_optimizer, make_schedule
from jaxattn_train.step import Learner, TrainState

NEW_TOKENS, STEPS = 32, 3


@dataclasses.dataclass(frozen=True)
class Options:
    """Each part runs in a process whose allocator has only so many GB. The weights are random."""

    generation_cap: float = 8
    training_cap: float = 10
    cache: int = 4096
    length: int = 2048
    remat: bool = True
    dtype: str = "auto"
    shape: str = "{}"
    """Keys of the model's config to change, as JSON."""


def random_source(options: Options) -> Source:
    """Every matrix is a view of one array, so the host holds little."""
    config = jaxattn.GPTConfig(**LLAMA_8B | json.loads(options.shape))
    drawn = (0.02 * np.random.default_rng(0).standard_normal(2**22 + 1, np.float32)).astype(
        ml_dtypes.bfloat16
    )
    pool = np.resize(drawn, max(math.prod(slot.shape) for slot in slots(config)))

    def weight(slot: Slot) -> Weight:
        values = pool[: math.prod(slot.shape)].reshape(slot.shape) if slot.shape[1:] else np.ones(slot.shape)
        return Weight.of(slot.name, values)

    return Source(config, {slot.name: weight(slot) for slot in slots(config)}, fits_fp16=True)


def generate(options: Options) -> str:
    dtype, start = choose_dtype(options.dtype)[0], time.perf_counter()
    model = plan_conversion(random_source(options), dtype, quantize="int4").load()
    loading = time.perf_counter() - start
    prompt = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, options.cache - NEW_TOKENS))
    jax.block_until_ready(jaxattn.generate(model, prompt, max_new_tokens=NEW_TOKENS))
    return f"{dtype.name}, loaded in {loading:.0f} s, {prompt.size:,} + {NEW_TOKENS} tokens"


def lora(options: Options, device: Any) -> tuple[TrainConfig, FrozenBase, Learner]:
    """As `jaxattn train` puts them together."""
    flags = "--init-from random --lora.rank 16 --quantize int4 --batch-size 1 --accumulation-steps 1"
    config, dtype = parse_arguments(flags.split()), choose_dtype(options.dtype)[0]
    base = FrozenBase.of(config, source := random_source(options), dtype)
    mesh = choose_mesh(config, [device], length=options.length, heads=source.config.num_heads)
    learner = Learner(
        model=base.model(source.config),
        optimizer=make_optimizer(config, dtype),
        schedule=make_schedule(config),
        accumulation_steps=1,
        placement=Placement(mesh) if options.remat else None,
        remat=options.remat,
        sparse_targets=True,
    )
    return config, base, learner


def train(options: Options) -> str:
    config, base, learner = lora(options, jax.devices()[0])
    ids = np.random.default_rng(0).integers(learner.model.config.vocab_size, size=(1, options.length + 1))
    batch, placement = Batch(ids[:, :-1].astype(np.int32), ids[:, 1:].astype(np.int32)), learner.placement
    place = placement.place if placement else lambda x: x
    weights = first_factors(learner.trained, seed=0)
    state = place(
        TrainState(
            weights, learner.optimizer.init(weights), {}, base.weights(lambda _, x: place(jnp.array(x)))
        )
    )
    del weights
    batch, losses = placement.place_batch(batch, 1) if placement else batch, []
    step = jax.jit(learner.train_step, donate_argnums=0, compiler_options=compiler_options(config))
    compiled = step.lower(state, batch, key := jax.random.key(0), np.int32(0)).compile()
    for number in range(STEPS):
        start = time.perf_counter()
        state, metrics = compiled(state, batch, key, np.int32(number))
        losses.append(float(metrics["loss"]))
    if not np.isfinite(losses).all():
        raise ArithmeticError(f"The losses are {losses}.")
    remat = "with" if options.remat else "without"
    return f"1 x {options.length:,} tokens {remat} remat, {time.perf_counter() - start:.2f} s a step"


def _memory() -> dict[str, int]:
    return jax.devices()[0].memory_stats() or {}


def _measured(part: Callable[[Options], str], options: Options) -> str:
    start, result = time.perf_counter(), part(options)
    peak, limit = (_memory()[key] / 1e9 for key in ("peak_bytes_in_use", "bytes_limit"))
    seconds, card = time.perf_counter() - start, jax.devices()[0].device_kind
    return f"{part.__name__}: peak {peak:.2f} GB of {limit:.2f}; {result}; {seconds:.0f} s in all on {card}"


def _set_share(share: float) -> None:
    os.environ.pop("XLA_CLIENT_MEM_FRACTION", None)
    os.environ |= {"XLA_PYTHON_CLIENT_MEM_FRACTION": str(share), "XLA_PYTHON_CLIENT_PREALLOCATE": "true"}


def _with_share[T](share: float, function: Callable[..., T], *arguments: Any) -> T:
    """In a new process, which gets that share of the card."""
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, _set_share, (share,)) as pool:
        return pool.submit(function, *arguments).result()


def main(options: Options) -> None:
    if not (total := 20 * _with_share(0.05, _memory).get("bytes_limit", 0)):
        sys.exit("This needs a GPU.")
    caps = {generate: options.generation_cap * 1e9, train: options.training_cap * 1e9}
    with concurrent.futures.ThreadPoolExecutor(2 if total > 1.2 * sum(caps.values()) else 1) as pool:
        parts = [
            pool.submit(_with_share, cap / total, _measured, part, options) for part, cap in caps.items()
        ]
        for part in concurrent.futures.as_completed(parts):
            print(part.exception() or part.result(), flush=True)
    sys.exit(any(part.exception() for part in parts))


if __name__ == "__main__":
    main(tyro.cli(Options))
