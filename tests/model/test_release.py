"""A model that is dropped frees its device at once. The cycle collector comes too late for the next one."""

import gc
from pathlib import Path

import jax
import pytest

import jaxattn
from jaxattn.model.quantized import quantized

SAMPLES = Path(__file__).parents[1] / "tuning" / "samples"


def llama(**options):
    return jaxattn.load(SAMPLES / "llama", **options)


def serve(_):
    jaxattn.Engine(llama(), max_requests=2, cache_tokens=64).generate([[1, 2]], max_new_tokens=2)


USES = {
    "load": lambda _: llama(),
    "float16": lambda _: llama(dtype="float16"),
    "int8": lambda _: llama(quantize="int8"),
    "quantised later": lambda _: quantized(llama(), "fp8"),
    "split": lambda _: llama(tensor_parallel=min(2, jax.device_count())),
    "adapter": lambda _: jaxattn.load(SAMPLES / "gpt2", adapter=SAMPLES / "gpt2-adapter"),
    "save": lambda folder: jaxattn.save(llama(), folder / "model"),
    "generate": lambda _: jaxattn.generate(llama(), [[1, 2]], max_new_tokens=2),
    "engine": serve,
}


@pytest.mark.parametrize("use", USES)
def test_no_array_outlives_its_model(use, tmp_path):
    before = {id(x): x for x in jax.live_arrays()}
    gc.disable()
    try:
        USES[use](tmp_path)
        left = [x.shape for x in jax.live_arrays() if id(x) not in before]
    finally:
        gc.enable()
    assert left == []
