"""What is the turing family's own. The contract suites hold it to the reference."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from pallas_kernels.common.contract import Hardware, Inputs, Masks, Options, Upstream
from pallas_kernels.mosaic import launching
from pallas_kernels.turing import backward, copies, decode, decode_refusal, forward
from pallas_kernels.turing.mainloop import Mainloop
from tests.kernels.conftest import ON_GPU
from tests.kernels.reference import check, operands
from tests.kernels.test_contract import documents

Shape = jax.ShapeDtypeStruct
OPTIONS = Options(hardware=Hardware("gpu", "T4", (7, 5), 40), scale=1.0)


@pytest.mark.parametrize(
    ("shape", "dtype", "capability", "reason"),
    [
        ((1, 8, 1, 64), "float16", (7, 0), "7.5 or more"),
        ((1, 8, 1, 64), "bfloat16", (7, 5), "no bfloat16; float16 is the fast way"),
        ((1, 8, 1, 64), "float32", (8, 0), "not float32"),
        ((1, 8, 1, 136), "float16", (7, 5), "up to 128, not 136"),
        ((1, 8, 1, 20), "float16", (7, 5), "multiples of 8"),
        ((2, 2**20, 16, 64), "float16", (7, 5), "not 2147483648"),
    ],
)
def test_attention_and_decoding_refuse_with_the_same_reason(shape, dtype, capability, reason):
    x = Shape(shape, dtype)
    assert reason in jaxattn.explain(x, x, x, capability=capability).rejected["turing"]
    options = dataclasses.replace(OPTIONS, hardware=Hardware("gpu", "card", capability))
    assert reason in decode_refusal(x.update(shape=(shape[0], 1, *shape[2:])), x, options)


def test_a_bias_of_two_billion_elements_is_refused():
    x, bias = Shape((1, 16384, 9, 16), "float16"), Shape((1, 9, 16384, 16384), "float16")
    assert "fewer than 2**31" in jaxattn.explain(x, x, x, bias, capability=(7, 5)).rejected["turing"]


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("greedy", [False, True])
def test_eight_warps_fit_the_shared_memory_of_a_t4(monkeypatch, dim, greedy):
    """With four, each of its schedulers would idle whenever its one warp waits."""
    used = {}

    def launch(body, results, scratch, programs, warpgroups, *, name):
        sizes = [math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in jax.tree.leaves(scratch)]
        used[name] = sum(size + -size % 1024 for size in sizes) * 2 // warpgroups
        return lambda *_: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), results)

    def both_passes(inputs, masks):
        out, lse, *_ = forward(inputs, masks, OPTIONS, jnp.float16, True)
        upstream = Upstream(lse, out, lse, out, out, centre=out[:, 0])
        return backward(inputs, masks, OPTIONS, upstream, jnp.float16)

    monkeypatch.setattr(launching, "launch", launch)
    x, ids = Shape((1, 1024, 2, dim), "float16"), Shape((1, 1024), "int32")
    masks = Masks(query_segments=ids, key_segments=ids, dropout_seeds=Shape((1, 2, 4), "uint32"))
    bias = Shape((1, 2, 1024, 1024), "float32")
    jax.eval_shape(both_passes, *((Inputs(x, x, x, bias), masks) if greedy else (Inputs(x, x, x), Masks())))
    assert len(used) == 3 + greedy
    assert max(used.values()) < 65536, used


@pytest.mark.parametrize(
    ("kernel", "transposed"), [("forward", False), ("bwd_dq", False), ("bwd_dkdv", True)]
)
def test_a_route_visits_only_the_blocks_of_its_own_document(kernel, transposed):
    """Document 7 comes back after document 2, so a tile's blocks are no range."""
    ids = documents(256, 512, 256, ids=(7, 2, 7))
    x = jnp.zeros((1, 1024, 1, 64), jnp.float16)
    masks = Masks(query_segments=jnp.asarray(ids), key_segments=jnp.asarray(ids))
    loop = Mainloop.of(Inputs(x, x, x), masks, OPTIONS, kernel, transposed=transposed)
    for tile, route in enumerate(np.asarray(loop.route[0, 0])):
        entries = sorted(set(route) - {2 * (len(route) - 1)})
        same = ids[0, :: loop.tiles.block] == ids[0, tile * loop.tiles.program_rows]
        assert entries == list(2 * np.flatnonzero(same))  # even: none needs a mask


@pytest.mark.parametrize(
    ("unsplit_programs", "reach", "splits"), [(8, 32768, 15), (8, 100, 2), (512, 8192, 8), (512, 1024, 1)]
)
def test_decoding_splits_to_fill_a_t4_and_to_share_out_a_long_row(unsplit_programs, reach, splits):
    assert decode._splits(unsplit_programs, reach, 40) == splits


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="only the interpreter reports races")
def test_the_interpreter_notices_a_missing_barrier(monkeypatch, request):
    from tests.kernels.interpreter import interpreted_turing

    monkeypatch.setattr(copies, "sync", lambda: None)
    attend = functools.partial(jaxattn.dot_product_attention, implementation="turing")
    request.addfinalizer(jax.clear_caches)  # which hold the broken kernel
    errors = AssertionError, jax.errors.JaxRuntimeError  # jax 0.12 stops at the race itself
    with pytest.raises(errors, match=r"found a race|RACE DETECTED"), interpreted_turing():
        attend(**operands(1, 131, 131, 1, 1, 120, jnp.float16)).block_until_ready()


@pytest.mark.gpu
@pytest.mark.parametrize("dim", range(8, 129, 8))
def test_every_head_dim(turing, dim):
    """Each has its own padding in shared memory, and its own mix of loads."""
    check("turing", **operands(2, 333, 333, 4, 2, dim, jnp.float16), is_causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", range(8, 129, 8))
def test_every_value_dim(turing, dim):
    check("turing", **operands(2, 333, 333, 4, 2, (136 - dim, dim), jnp.float16), is_causal=True)
