"""The engine's largest programs for a split model, compiled for cards that are not here. Nothing runs."""

import collections
import math
import re
from unittest import mock

import jax
import numpy as np
import pytest

from benchmarks.lora.inputs import LLAMA_8B
from jaxattn import GPTConfig
from jaxattn.engine import programs, sizes
from jaxattn.inference.cache import cache_types
from jaxattn.inference.loop import COMPILER_OPTIONS
from jaxattn.model.quantized import quantized
from jaxattn.model.tensor_parallel import TensorParallelGPT
from jaxattn.model.weights import FlatModel, abstract_model
from tests.kernels import absent_gpu

SHAPE = LLAMA_8B | {
    "num_layers": 80,
    "width": 8192,
    "mlp_width": 28672,
    "num_heads": 64,
    "context_length": 2**17,
}
LIMIT = int(0.75 * 79 * 2**30)  # what JAX takes of an H100 by default


def compile_programs(gpu, count, shape, scheme=None, rows=256):
    """A device's bytes of weights, the cache's tokens, and each program's bytes, collectives and kernels."""
    devices, dtype = absent_gpu.devices(gpu, count), "float16" if gpu == "T4" else "bfloat16"
    with jax.default_device(None):
        whole = abstract_model(GPTConfig.from_dict(shape), dtype=dtype, param_dtype=dtype)
        whole = jax.eval_shape(lambda x: quantized(x, scheme), whole) if scheme else whole
    model = TensorParallelGPT.of(whole, devices)
    weights = sum(
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(model)
    )
    with mock.patch.object(sizes, "spare_bytes", return_value=LIMIT - weights):
        own = sizes.choose_sizes(model, devices[0], 256, None, None, 16, None)

    def integers(*shape):
        return jax.ShapeDtypeStruct(shape, np.int32, sharding=jax.NamedSharding(model.mesh, jax.P()))

    layers = cache_types(model, own.pools[0].stored, 16)
    layers = jax.tree.map(lambda x: x.update(sharding=model.cache_sharding), list(layers))
    state = FlatModel.of(model), programs.Cache(layers, [integers(256, own.most_pages)]), integers(256)
    layout, results = {"pools": own.pools, "budget": 2048}, []
    for function, inputs, static in (
        (programs.decode, [integers(5, rows)], layout | {"vocab_size": own.vocab_size}),
        (programs.forward, [integers(4, 2048), integers(4, 256)], layout | {"most_chunks": own.most_chunks}),
    ):
        options = {"static_argnames": tuple(static), "compiler_options": COMPILER_OPTIONS}
        program = jax.jit(function, donate_argnums=1, **options).lower(*state, *inputs, **static).compile()
        memory, text = program.memory_analysis(), program.as_text()
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        found = re.findall(
            r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\(", text
        )
        kernels = len(re.findall('custom_call_target="(mosaic_gpu|triton)', text))
        results.append((held + memory.temp_size_in_bytes, collections.Counter(found), kernels))
    return weights, own.pools[0].pages * 16, results


@pytest.mark.exhaustive
def test_llama_70b_fits_8_h100s_with_one_all_reduce_a_sublayer():
    with absent_gpu.process_for("H100") as run:
        weights, tokens, (decode, forward) = run(compile_programs, "H100", 8, SHAPE)
    print(
        f"{weights / 2**30:.1f} GiB of weights, {tokens} tokens, {max(decode[0], forward[0]) / 2**30:.1f} GiB"
    )
    assert 8 * weights == pytest.approx(2 * 70.55e9, rel=1e-3)
    assert tokens > 2**17
    assert max(decode[0], forward[0]) < LIMIT
    assert forward[1] == {"all-reduce": 2 * 80 + 1}  # and the embedding's
    assert decode[1] == {"all-reduce": 2 * 80 + 1, "all-gather": 1}  # of the logits
    assert min(decode[2], forward[2]) >= 80


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("gpu", "scheme", "experts", "rows"),
    [("H100", "fp8", 8, 8), ("H100", None, 8, 256), ("A100", "int4", 8, 128), ("T4", "int4", None, 128)],
)
def test_each_familys_kernels_take_a_shard(gpu, scheme, experts, rows):
    shape = LLAMA_8B | {"num_layers": 1, "width": 512, "mlp_width": 1024, "head_dim": 64, "vocab_size": 1001}
    with absent_gpu.process_for(gpu) as run:
        _, _, results = run(compile_programs, gpu, 2, shape | {"num_experts": experts}, scheme, rows)
    for (_, collectives, kernels), gathers in zip(results, (1, 0), strict=True):
        assert collectives == collections.Counter({"all-reduce": 3, "all-gather": gathers})
        assert kernels >= 1 + 2 * bool(experts)
