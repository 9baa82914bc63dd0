"""What is the triton family's own: its toolchain, its launches, its tiles and its float32 products."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn.attention import dispatch
from jaxattn.hardware import current_hardware, hardware_with
from pallas_kernels.common.contract import Hardware, Inputs, Masks, Options, Upstream
from pallas_kernels.triton import tiles, toolchain
from tests.kernels import decode_reference, reference
from tests.kernels.conftest import need_a_card
from tests.kernels.families import slow_without_gpu
from tests.kernels.reference import check, draw, operands
from tests.kernels.test_contract import BF16, CAUSAL, F16, F32, blocky_mask, documents, every_option, ints

Shape = jax.ShapeDtypeStruct


def slow(test):
    return functools.reduce(lambda test, mark: mark(test), slow_without_gpu, test)


def reason(capability=(8, 0), shape=(1, 64, 2, 64), dtype=BF16, **more):
    x = Shape(shape, dtype)
    return jaxattn.explain(x, x, x, capability=capability, **more).rejected.get("triton")


@pytest.mark.parametrize(
    ("capability", "target"),
    [((8, 0), 80), ((8, 7), 86), ((8, 9), 89), ((9, 0), 90), ((10, 3), 103), ((12, 1), 121)],
)
def test_a_card_gets_code_that_it_can_run(capability, target):
    assert toolchain.target(capability) == target


@pytest.mark.parametrize("capability", [(9, 1), (11, 0), (13, 0), (8, 0)])
def test_only_a_capability_that_triton_lacks_is_refused(capability):
    pytest.importorskip("triton")
    wanted = "Triton has no code generator for compute capability {}.{}".format(*capability)
    assert reason(capability) == (None if capability == (8, 0) else wanted)


@pytest.mark.parametrize(
    ("package", "version", "usable"),
    [
        ("jax-triton", "0.4.1", False),
        ("jax-triton", "0.3.0", False),
        ("triton", "3.5.1", False),
        ("triton", "3.10.0", False),
        ("triton", "3.7.1+git1234", True),
        ("triton", None, True),
    ],
)
def test_a_version_that_does_not_work_is_named_with_the_cure(monkeypatch, package, version, usable):
    pytest.importorskip("triton")
    monkeypatch.setattr(toolchain, "installed_version", {package: version}.get)
    wanted = f"it does not work with {package} {version}; run {toolchain.INSTALL}"
    assert reason() == (None if usable else wanted)


@pytest.mark.parametrize(("nvcc", "usable"), [(None, False), ("13.0.88", False), ("13.1.80", True)])
def test_blackwell_needs_a_compiler_as_new_as_tritons_ptx(monkeypatch, nvcc, usable):
    pytest.importorskip("triton")
    monkeypatch.setattr(toolchain, "installed_version", {"triton": "3.7.1", "nvidia-cuda-nvcc": nvcc}.get)
    assert reason((9, 0)) is None
    assert reason((12, 0)) is None if usable else 'pip install "triton>=3.6,<3.7"' in reason((12, 0))


@pytest.mark.parametrize(
    ("nvcc", "plugin", "refused"),
    [("12.6.85", None, [8, 12]), ("12.8.93", None, [12]), ("12.9.86", None, []), ("12.6.85", "0.11.2", [])],
)
def test_cuda_12_needs_a_compiler_as_new_as_tritons_ptx(monkeypatch, nvcc, plugin, refused):
    pytest.importorskip("triton")
    versions = {"nvidia-cuda-nvcc-cu12": nvcc, "jax-cuda13-plugin": plugin}
    monkeypatch.setattr(toolchain, "installed_version", versions.get)
    reasons = {major: why for major in (8, 12) if (why := reason((major, 0)))}
    assert list(reasons) == refused
    assert all(why.endswith("pip install --upgrade nvidia-cuda-nvcc-cu12") for why in reasons.values())


@pytest.mark.parametrize("module", ["jax_triton", "triton"])
def test_a_missing_package_is_named_with_the_cure(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    assert reason().endswith(f"triton is not installed; run {toolchain.INSTALL}")


def test_what_32_bit_offsets_cannot_reach_is_refused():
    pytest.importorskip("triton")
    assert reason(shape=(64, 2**14, 32, 128)) is None
    assert "2**31" in reason(shape=(1, 2**19, 32, 128))
    assert reason(shape=(1, 2**14, 9, 8), bias=Shape((1, 9, 2**14, 2**14), BF16)) is None
    for name, dtype in (("bias", BF16), ("mask", bool)):
        assert name in reason(shape=(1, 2**16, 1, 8), **{name: Shape((1, 1, 2**16, 2**16), dtype)})
    x, options = Shape((1, 2**16, 1, 8), BF16), Options(hardware=hardware_with((8, 0)), scale=1.0)
    offered = dispatch.family("triton").strategies(Inputs(x, x, x), Masks(), options)
    assert {strategy.name for strategy in offered} == {"atomic", "recompute"}


@pytest.mark.slow
def test_planning_imports_no_triton_and_importing_it_leaves_the_environment_alone():
    pytest.importorskip("triton")
    script = """
import os, sys, jax, jaxattn
x = jax.ShapeDtypeStruct((1, 64, 2, 64), "bfloat16")
assert jaxattn.explain(x, x, x, capability=(8, 0)).implementation == "triton"
assert not {"triton", "jax_triton"} & set(sys.modules)
import pallas_kernels.triton.fwd
assert os.environ["TRITON_CACHE_DIR"] == "mine"
"""
    environment = os.environ | {"TRITON_CACHE_DIR": "mine", "JAX_PLATFORMS": "cpu"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # with the CUDA plugin, which jax-triton imports
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_a_head_is_held_in_at_most_two_parts():
    wanted = {8: (16,), 40: (32, 16), 64: (64,), 72: (64, 16), 96: (64, 32), 104: (128,), 192: (128, 64)}
    assert {dim: tiles.widths(dim, None) for dim in wanted} == wanted


@pytest.mark.gpu
@pytest.mark.parametrize("dim", range(8, 257, 8))
def test_every_head_dim(triton, dim):
    """With a value dim that runs the other way, so that all kinds of parts meet."""
    backward = ("atomic", "workspace", "recompute")[dim % 3]
    check("triton", **operands(2, 333, 333, 4, 2, (dim, 264 - dim), BF16), **CAUSAL, backward=backward)


@slow
@pytest.mark.parametrize("backward", ["recompute", "workspace"])
@pytest.mark.parametrize("sides", [(128, 32), (16, 128)], ids=str)
def test_tiles_larger_and_smaller_than_the_block_map(triton, monkeypatch, sides, backward):
    """The two sweeps get different ones, so the second reads where the first did not write."""

    def choose(kernel, *_):
        return tiles.Tiles(*(reversed(sides) if kernel == "bwd_dkdv" else sides), warps=4, stages=2)

    monkeypatch.setattr(tiles, "choose", choose)
    masks = {"mask": blocky_mask(1, 1, 150, 270), "segment_ids": (documents(130, 20), documents(200, 70))}
    jax.clear_caches()
    check("triton", **operands(1, 150, 270, 1, 1, 8, BF16), **masks, backward=backward)
    jax.clear_caches()


@slow
@pytest.mark.parametrize("shares", [1, 2, 4])
def test_a_groups_heads_may_go_to_several_programs(triton, monkeypatch, shares):
    wanted = shares / current_hardware().multiprocessors
    monkeypatch.setattr("pallas_kernels.triton.bwd.PROGRAMS_A_MULTIPROCESSOR", wanted * 0.99)
    check("triton", **operands(1, 20 + shares, 16, 4, 1, 8, BF16), **CAUSAL)


@slow
@pytest.mark.parametrize("mapped", ["query", "key", "bias"])
def test_vmap_of_vmap_with_a_bias_that_the_batch_shares(triton, mapped):
    """The inner one maps the values, and the outer one another operand."""
    arrays = operands(2, 20, 24, 2, 1, 8, BF16) | {"bias": draw((1, 2, 20, 24), F32, 5)}
    cotangents, lengths = reference.cotangents_for(arrays["query"]), {"key_value_seq_lengths": ints(24, 9)}
    outer, inner = (jnp.stack([arrays[name], -arrays[name]]) for name in (mapped, "value"))

    def attend(arrays):
        return jaxattn.dot_product_attention(
            **arrays, **lengths, implementation="triton", return_residual=True
        )

    def gradients(x, value):
        return reference.with_gradients(attend, arrays | {mapped: x, "value": value}, cotangents)

    got = jax.device_get(jax.jit(jax.vmap(jax.vmap(gradients, (None, 0)), (0, None)))(outer, inner))
    for i, j in np.ndindex(2, 2):
        call = arrays | lengths | {mapped: outer[i], "value": inner[j]}
        one = {name: x[i, j] for name, x in got.items()}
        reference.assert_within_contract(one, *reference.references(call, cotangents))


@slow
def test_the_gradient_of_a_bias_for_each_query_is_that_of_lse(triton):
    """The public call takes this short cut, so only the family's own result shows its sums along rows."""
    kernels = dispatch.family("triton")
    inputs = Inputs(**operands(2, 70, 140, 1, 1, 8, F32), bias=draw((1, 1, 70, 1), F32, 5))
    options = Options(hardware=current_hardware(), scale=0.3, precision="highest", backward="recompute")
    d_out, d_lse = draw(inputs.query.shape, F32, 3), draw((2, 1, 70), F32, 4)
    out, lse, *_ = kernels.forward(inputs, Masks(), options, F32, False)
    upstream = Upstream(lse, d_out, d_lse, out, centre=jnp.zeros_like(out[:, 0]))
    d_bias = kernels.backward(inputs, Masks(), options, upstream, F32).bias
    np.testing.assert_allclose(d_bias[0, ..., 0], d_lse.sum(0), atol=1e-5)


@slow
def test_float32_products_follow_the_default_precision_and_round_without_bias(triton):
    arrays = operands(1, 64, 64, 1, 1, 32, F32)
    arrays["value"] = jnp.abs(arrays["value"])

    def attend(precision):
        with jax.default_matmul_precision(precision):
            return np.asarray(jaxattn.dot_product_attention(**arrays, implementation="triton"), np.float64)

    error = attend("default") / attend("highest") - 1
    assert 1e-5 < np.abs(error).max() < 2e-3
    assert abs(error.mean()) < 1e-4  # cutting the operands to TF32 would give -7e-4


@pytest.mark.gpu
def test_a_bias_of_over_two_billion_elements_is_right_to_its_last_head(triton):
    arrays = operands(1, 16384, 16384, 9, 9, 16, BF16)
    rows, columns = (draw(shape, BF16, 5) for shape in ((1, 9, 16384, 1), (1, 9, 1, 16384)))
    attend = functools.partial(jaxattn.dot_product_attention, implementation="triton")
    got = attend(**arrays, bias=jax.jit(jnp.multiply)(rows, columns))
    want = attend(**{name: x[:, :, 8:] for name, x in arrays.items()}, bias=rows[:, 8:] * columns[:, 8:])
    np.testing.assert_array_equal(got[:, :, 8:], want)


@pytest.fixture(params=[(8, 0), (8, 6)], ids=["A100", "A10"])
def code_for_ampere(request, triton, monkeypatch):
    """Those cards' own tiles and PTX, assembled for this one. A newer card otherwise runs other products."""
    from pallas_kernels.triton.launch import jax_triton

    need_a_card(request.param)
    here, library = current_hardware(), jax_triton.triton_lib.triton_kernel_call_lib
    kernel, older = library.TritonKernel, Hardware("gpu", here.name, request.param, here.multiprocessors)
    monkeypatch.setattr(
        library, "TritonKernel", lambda *x: kernel(*x[:-1], toolchain.target(here.capability))
    )
    monkeypatch.setattr("jaxattn.hardware.hardware_of", lambda device: older)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "dtype", "backward", "plain"),
    [
        (64, BF16, "recompute", True),
        (128, F16, "recompute", True),
        (256, BF16, "atomic", True),
        (64, F32, "recompute", True),
        (80, BF16, "workspace", False),
        (72, F16, "atomic", True),
        (96, BF16, "recompute", True),
        (192, BF16, "recompute", True),
    ],
)
def test_the_code_for_ampere_matches_the_reference(code_for_ampere, dim, dtype, backward, plain):
    call = (
        operands(2, 1100, 1100, 8, 2, dim, dtype) | CAUSAL if plain else every_option(600, 1100, dim, dtype)
    )
    check("triton", **call, backward=backward)
    arrays = decode_reference.problem([1100, 0, 131], 1100, queries=3, dim=dim, dtype=dtype)
    out = jaxattn.decode_attention(*arrays, implementation="triton")
    decode_reference.assert_close(out, decode_reference.expected(*arrays))
