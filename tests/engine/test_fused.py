"""The engine's decode step on the matrix-vector kernels."""

import dataclasses
import re
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.engine import programs
from jaxattn.engine.fp8_pages import ScaledPages
from jaxattn.engine.programs import ON_DEVICE, Cache, Pool
from jaxattn.inference.loop import COMPILER_OPTIONS
from jaxattn.model.weights import FlatModel, abstract_model
from tests.inference.test_decoding import REAL, llama, plain, random_model, xla_attention  # noqa: F401
from tests.kernels import absent_gpu
from tests.kernels.conftest import hopper  # noqa: F401

WINDOWS = {"sliding_window": 4, "window_layers": (0,)}


@pytest.mark.usefixtures("hopper", "xla_attention")
@pytest.mark.parametrize(
    "changes",
    [
        pytest.param(WINDOWS, marks=pytest.mark.slow),
        pytest.param(
            WINDOWS
            | {"rope_original_context": 20, "rope_short_factors": (1.0,) * 32}
            | {"rope_scaling": "longrope", "rope_long_factors": (9.0,) * 32},
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_each_row_writes_its_own_slot_in_each_pool_and_padding_none(changes):
    model, rng = random_model(llama(**changes), jnp.bfloat16), np.random.default_rng(0)
    pools = Pool(5, None), Pool(4, 4)
    layers = rng.standard_normal((2, 2, 5, 16, 1, 64)).astype(jnp.bfloat16)
    tables = [np.int32([[3, 0], [2, 0]]), np.int32([[1, 0], [0, 0]])]
    # id, position, slot, pages, is_long. Two rows follow each other in one request, across a page's end.
    rows = np.int32(
        [[ON_DEVICE, 15, 1, 2, 0, 0], [7, 16, 1, 4, 3, 0], [9, 21, 0, 1, 2, 1], [0, 0, 2, 5, 5, 0]]
    )

    def run(model):
        def step(cache):
            static = {"pools": pools, "budget": 4, "vocab_size": 72}
            return programs.decode(FlatModel.of(model), cache, jnp.int32([3, 5]), jnp.array(rows.T), **static)

        traced = jax.jit(step).trace(cache := Cache([tuple(x) for x in layers.astype(model.dtype)], tables))
        _, cache, logits, _ = traced.lower().compile()(cache)
        kernels = sum(eqn.params.get("name") == "project_heads" for eqn in traced.jaxpr.eqns)
        return kernels, np.asarray(cache.layers).astype(np.float32), np.asarray(logits.raw)[:3]

    (_, *exact), (_, *rounded) = run(plain(model, jnp.float32)), run(plain(model, jnp.bfloat16))
    kernels, *fused = run(model)
    assert kernels == 2
    written = np.argwhere((fused[0] != layers.astype(np.float32)).any((1, 4, 5))).tolist()
    assert written == [[0, 0, 15], [0, 2, 5], [0, 3, 0], [1, 1, 5], [1, 2, 15], [1, 4, 0]]
    for ours, theirs, wanted in zip(fused, rounded, exact, strict=True):
        assert np.linalg.norm(ours - wanted) <= 1.5 * np.linalg.norm(theirs - wanted)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("hopper", "xla_attention")
def test_an_fp8_cache_gets_what_the_plain_block_writes():
    model, rng = random_model(llama(), jnp.bfloat16), np.random.default_rng(0)
    codes = rng.normal(0, 8, (2, 2, 5, 16, 1, 64)).astype(jnp.float8_e4m3fn)
    layers = [
        tuple(
            ScaledPages(x, np.full((1,) * 4, y, np.float32)) for x, y in zip(own, (0.25, 0.125), strict=True)
        )
        for own in codes
    ]
    rows = np.int32([[4, 15, 1, 2, 0], [7, 16, 1, 4, 0], [9, 21, 0, 1, 0], [0, 0, 2, 5, 0]])

    def run(model):
        def step(cache):
            static = {"pools": (Pool(5, None),), "budget": 4, "vocab_size": 72}
            return programs.decode(FlatModel.of(model), cache, jnp.int32([3, 5]), jnp.array(rows.T), **static)

        traced = jax.jit(step).trace(cache := Cache(layers, [np.int32([[3, 0], [2, 0]])]))
        _, cache, logits, _ = traced.lower().compile()(cache)
        kernels = sum(eqn.params.get("name") == "project_heads" for eqn in traced.jaxpr.eqns)
        written = np.asarray([[x.codes for x in layer] for layer in cache.layers]).astype(np.float32)
        return kernels, written, np.asarray(logits.raw)[:3]

    (_, *exact), (_, *rounded) = run(plain(model, jnp.float32)), run(plain(model, jnp.bfloat16))
    kernels, *fused = run(model)
    assert kernels == 2
    assert np.argwhere((fused[0] != codes.astype(np.float32)).any((0, 1, 4, 5))).tolist() == [
        [1, 5],
        [2, 15],
        [4, 0],
    ]
    for ours, theirs, wanted in zip(fused, rounded, exact, strict=True):
        assert np.linalg.norm(ours - wanted) <= 1.5 * np.linalg.norm(theirs - wanted)


def compile_for_absent_gpu(size, is_fp8):
    """Return the step's runtime operations, its fused products, and its scratch over a layer's keys."""
    config, pages = dataclasses.replace(REAL["llama-1b"], num_layers=1, vocab_size=4096), 2**16
    with jax.default_device(None):
        model = FlatModel.of(abstract_model(config, dtype="bfloat16", param_dtype="bfloat16"))
    whole = jax.NamedSharding(jax.sharding.Mesh([jax.config.jax_default_device], ("x",)), jax.P())
    keys = jax.ShapeDtypeStruct((pages, 16, 8, 64), "bfloat16")
    if is_fp8:
        keys = ScaledPages(keys.update(dtype=jnp.dtype("float8_e4m3fn")), np.ones((1, 1, 8, 1), np.float32))
    table, newest, rows = (np.zeros(shape, np.int32) for shape in ((256, 512), 256, (5, size)))
    arguments = model, Cache([(keys, keys)], [table]), newest, rows
    arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), arguments)
    static = {"pools": (Pool(pages, None),), "budget": 256, "vocab_size": 4096}
    options = {
        "donate_argnums": (1, 2),
        "static_argnames": tuple(static),
        "compiler_options": COMPILER_OPTIONS,
    }
    lowered = jax.jit(programs.decode, **options).lower(*arguments, **static)
    with tempfile.TemporaryDirectory() as folder:
        program = lowered.compile({"xla_dump_to": folder})
        operations = "".join(path.read_text() for path in Path(folder).glob("*after_thunk_passes.txt"))
    products = set(re.findall(r"matvec_[a-z]+|(?<=@)_launch", lowered.as_text()))
    return operations, products, program.memory_analysis().temp_size_in_bytes / (2 * pages * 16 * 8 * 64)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("size", "is_fp8"), [(1, False), (8, False), (32, False), (8, True)])
def test_a_step_is_one_command_buffer_and_nothing_copies_the_cache(size, is_fp8):
    with absent_gpu.process_for("H100") as run:
        operations, products, scratch = run(compile_for_absent_gpu, size, is_fp8)
    assert re.findall(r"^\d+: (\w+)", operations, re.MULTILINE) == ["kCommandBuffer"]
    blocks = {"_launch"} if size == 1 else {"matvec_heads", "matvec_add", "matvec_activate"}
    assert products == {*blocks, "matvec_logits"}
    assert scratch < 0.01
