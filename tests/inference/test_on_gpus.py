"""Generation as a GPU runs it: compiled for an H100 that is not here, and on a card where there is one."""

import dataclasses
import re
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn.inference import loop, prefilling
from jaxattn.inference.generation import Request
from jaxattn.model.weights import FlatModel, abstract_model
from tests.inference import tiny
from tests.kernels import absent_gpu

CONFIG = dataclasses.replace(tiny.CONFIG, width=512, num_heads=8, context_length=2600, sliding_window=200)
SLOTS = 2**21  # of all rows


def compile_for_absent_gpu(batch):
    """Return the loop's runtime operations, and the scratch bytes of the loop and of a prompt's chunk."""
    slots = SLOTS // batch
    config = dataclasses.replace(CONFIG, num_layers=1, context_length=slots)
    with jax.default_device(None):
        model = FlatModel.of(abstract_model(config, dtype="bfloat16", param_dtype="bfloat16"))
    whole = jax.NamedSharding(jax.sharding.Mesh([jax.config.jax_default_device], ("x",)), jax.P())

    def shapes(*arguments):
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), arguments)

    ids, layers = np.zeros(batch, np.int32), (jax.ShapeDtypeStruct((batch, slots, 2, 64), "bfloat16"),)
    cache, rules = jaxattn.KVCache(layers, layers, ids, slots), Request.of(config, [[1]] * batch, 5).rules
    chunk = prefilling._run_chunk.lower(
        *shapes(model, np.zeros((batch, 64), np.int32), ids, cache), 64
    ).compile()
    lowered = loop.run_round.lower(*shapes(model, loop.Rows(ids, ids > 0), cache, rules, ids[0], ids[0]))
    with tempfile.TemporaryDirectory() as folder:
        programs = lowered.compile({"xla_dump_to": folder}), chunk
        operations = "".join(path.read_text() for path in Path(folder).glob("*after_thunk_passes.txt"))
    return operations, [program.memory_analysis().temp_size_in_bytes for program in programs]


@pytest.mark.slow
@pytest.mark.parametrize("batch", [2, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_the_whole_loop_is_one_command_buffer_and_nothing_copies_the_cache(batch):
    with absent_gpu.process_for("H100") as run:
        operations, scratch_bytes = run(compile_for_absent_gpu, batch)
    assert re.findall(r"^\d+: (\w+)", operations, re.MULTILINE) == ["kCommandBuffer"]
    assert "kWhile" in operations
    assert batch > 1 or operations.count(": kCustomCall") == 2  # all blocks, and the head
    a_layers_keys = SLOTS * 2 * 64 * 2
    assert max(scratch_bytes) < a_layers_keys / 10


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "slack"), [("bfloat16", 0.25), ("float16", 0.04)])
def test_16_bit_tokens_are_the_float32_models_best_but_for_rounding(dtype, slack):
    """Logits spread over about 8, so a wrong key or position would fall short by several."""
    model, prompts = tiny.model(CONFIG, dtype), tiny.prompts(2100, 1, 700)
    tokens = jaxattn.generate(model, prompts, max_new_tokens=300).tokens
    for prompt, new in zip(prompts, tokens, strict=True):
        assert tiny.shortfall(tiny.model(CONFIG), prompt, new).max() < slack
    options = {"max_new_tokens": 20, "temperature": 1, "top_k": 30, "top_p": 0.9}
    streamed = np.stack(list(jaxattn.stream(model, prompts, **options)), 1)
    np.testing.assert_array_equal(streamed, jaxattn.generate(model, prompts, **options).tokens)
    assert (streamed != tokens[:, :20]).mean() > 0.5
