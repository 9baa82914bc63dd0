"""An int4 model of the Llama-8B shape on a T4, by the compiler's count of its memory. Nothing runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from benchmarks import quantized_memory
from jaxattn.checkpoints.conversion import plan_conversion
from jaxattn.inference import loop, prefilling
from jaxattn.inference.generation import Request
from jaxattn.model.weights import FlatModel
from jaxattn_train.compiling import state_shapes
from jaxattn_train.config import compiler_options
from jaxattn_train.data.batches import Batch
from tests.kernels import absent_gpu

pytestmark = pytest.mark.exhaustive

OPTIONS = quantized_memory.Options(dtype="float16")


def gigabytes(jitted, *arguments, static=()):
    whole = jax.NamedSharding(jax.sharding.Mesh([jax.config.jax_default_device], ("x",)), jax.P())
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=getattr(x, "sharding", None) or whole),
        arguments,
    )
    memory = jitted.lower(*shapes, *static).compile().memory_analysis()
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return (memory.argument_size_in_bytes + outputs + memory.temp_size_in_bytes) / 1e9


def generation(options):
    with jax.default_device(jax.devices("cpu")[0]):
        source = quantized_memory.random_source(options)
        gpt = plan_conversion(source, jnp.dtype("float16"), quantize="int4").model(source.config)
        gpt.final_norm.weight.set_raw_value(jnp.ones(gpt.config.width))  # or it is refused as shapes
        cache = jax.eval_shape(lambda: jaxattn.KVCache.empty(gpt, batch=1, size=options.cache))
        rules = Request.of(gpt.config, [[1]], 5).rules
    model, rules = jax.eval_shape(lambda *x: x, FlatModel.of(gpt), jax.device_get(rules))
    model = jax.tree.map(lambda x: x.update(sharding=None), model)
    ids, prompts = np.zeros(1, np.int32), np.zeros((1, options.cache), np.int32)
    return (
        gigabytes(prefilling._run_chunk, model, prompts, ids, cache, static=[options.cache]),
        gigabytes(loop.run_round, model, loop.Rows(ids, ids > 0), cache, rules, ids[0], ids[0]),
    )


def training(options):
    config, _, learner = quantized_memory.lora(options, jax.config.jax_default_device)
    ids, mesh = np.zeros((1, options.length), np.int32), learner.placement
    rest = Batch(ids, ids, ids), np.zeros(2, np.uint32), np.int32(0)
    if mesh is not None:
        rest = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=mesh.everywhere), rest)
    step = jax.jit(learner.train_step, donate_argnums=0, compiler_options=compiler_options(config))
    return (gigabytes(step, state_shapes(learner), *rest),)


@pytest.mark.parametrize(
    ("part", "cap"), [(generation, OPTIONS.generation_cap), (training, OPTIONS.training_cap)]
)
def test_it_fits(part, cap):
    with absent_gpu.process_for("T4") as run:
        print(sizes := run(part, OPTIONS))
    assert 5 < min(sizes) <= max(sizes) < cap  # the weights alone take the first
