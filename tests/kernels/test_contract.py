"""The numerical contract, which every family passes. Without a GPU, the kernels run in interpreters."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn.attention import dispatch
from jaxattn.hardware import current_hardware
from pallas_kernels.common import centring, softmax
from pallas_kernels.common.contract import Inputs, Masks, Options, Upstream
from pallas_kernels.hopper.tiles import TABLE
from tests.kernels import reference
from tests.kernels.conftest import ON_GPU
from tests.kernels.families import FAMILIES, KERNELS, dim_for, dtype_for, every_family, on, within_scope
from tests.kernels.reference import check, draw, operands

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


def ints(*values):
    return np.array(values, np.int32)


def documents(*lengths, ids=None):
    return np.repeat(ints(*(ids or range(len(lengths)))), lengths)[None]


def blocky_mask(*shape, seed=0):
    """Blocks of 64 x 128 that are hidden, whole or random."""
    rng = np.random.default_rng(seed)
    share = rng.choice([0, 0.5, 1], (*shape[:2], -(-shape[2] // 64), -(-shape[3] // 128)))
    return rng.random(shape) < share.repeat(64, 2).repeat(128, 3)[:, :, : shape[2], : shape[3]]


CAUSAL = {"is_causal": True}
WORKSPACE, RECOMPUTE = {"backward": "workspace"}, {"backward": "recompute"}
DROPOUT = {"dropout_rate": 0.25, "dropout_rng": np.array([7, 11], np.uint32)}
# (batch, queries, keys, heads, kv heads, dim or (key dim, value dim), dtype), options
CASES = {
    "causal": ((1, 384, 384, 2, 2, 64, BF16), CAUSAL),
    "causal-grouped-128": ((1, 200, 200, 2, 1, 128, F16), CAUSAL),
    "unmasked": ((2, 128, 256, 1, 1, 64, F16), {}),
    "unmasked-128": ((1, 136, 300, 1, 1, 128, BF16), {"scale": 0.2}),
    "length-1": ((2, 1, 1, 2, 1, 64, BF16), CAUSAL),
    "length-127": ((1, 127, 127, 1, 1, 128, BF16), {}),
    "length-129": ((1, 129, 129, 2, 2, 64, F16), CAUSAL),
    "six-heads-on-two": ((1, 70, 70, 6, 2, 64, BF16), CAUSAL),
    "more-queries-than-keys": ((1, 600, 77, 1, 1, 64, BF16), CAUSAL),
    "more-keys-than-queries": ((1, 77, 600, 1, 1, 128, BF16), CAUSAL),
    "one-query-at-the-end": ((1, 1, 300, 2, 1, 64, BF16), CAUSAL | {"query_offset": 299}),
    "offset-for-each-row": (
        (3, 150, 300, 1, 1, 64, BF16),
        CAUSAL | {"query_offset": ints(150, -140, 2**31 - 1)},
    ),
    "offset-128": ((1, 200, 330, 1, 1, 128, F16), CAUSAL | {"query_offset": np.array(-70, np.int32)}),
    "causal-window": ((1, 640, 640, 1, 1, 64, BF16), CAUSAL | {"local_window_size": (260, 5)}),
    "two-sided-window": ((1, 300, 530, 1, 1, 128, BF16), {"local_window_size": (3, 200), "query_offset": 40}),
    "window-in-the-past": ((1, 200, 200, 1, 1, 64, BF16), CAUSAL | {"local_window_size": (70, -3)}),
    "lengths": (
        (3, 150, 200, 1, 1, 64, F16),
        {"query_seq_lengths": ints(150, 65, 9), "key_value_seq_lengths": ints(129, 200, 0)},
    ),
    "documents": ((1, 700, 700, 1, 1, 64, BF16), CAUSAL | {"segment_ids": documents(30, 400, 1, 269)}),
    "segments-in-any-order": (
        (1, 280, 600, 1, 1, 128, BF16),
        {"segment_ids": (documents(128, 100, 52, ids=(5, -1, 9)), documents(128, 200, 272, ids=(5, -1, 5)))},
    ),
    "dropout": ((2, 140, 260, 2, 1, 64, BF16), CAUSAL | DROPOUT | {"query_offset": ints(120, 3)}),
    "dropout-documents-128": ((1, 150, 150, 2, 1, 128, F16), DROPOUT | {"segment_ids": documents(100, 50)}),
    "dim-8": ((1, 70, 131, 2, 1, 8, BF16), {"scale": -0.3}),
    "dim-80-workspace": ((1, 260, 260, 2, 1, 80, F16), CAUSAL | WORKSPACE),
    "dim-96-atomic": ((1, 200, 260, 1, 1, 96, BF16), CAUSAL | {"backward": "atomic", "query_offset": 60}),
    "dim-136-atomic": ((1, 130, 100, 2, 1, 136, BF16), CAUSAL | DROPOUT | {"backward": "atomic"}),
    "dim-256-recompute": ((1, 140, 140, 1, 1, 256, BF16), CAUSAL | RECOMPUTE | {"logits_soft_cap": 2.0}),
    "dim-256-workspace": ((1, 200, 140, 1, 1, 256, F16), WORKSPACE | {"local_window_size": (10, 10)}),
    "values-192-128": ((1, 140, 140, 2, 1, (192, 128), BF16), CAUSAL),
    "values-64-128-workspace": ((1, 130, 200, 1, 1, (64, 128), F16), WORKSPACE | DROPOUT),
    "values-72-40-lengths": (
        (2, 75, 131, 2, 1, (72, 40), BF16),
        RECOMPUTE | {"query_seq_lengths": ints(75, 9), "key_value_seq_lengths": ints(70, 131)},
    ),
    "values-40-200-atomic": ((1, 131, 70, 1, 1, (40, 200), F16), CAUSAL | {"backward": "atomic"}),
    "window-of-nothing": ((1, 200, 200, 1, 1, 64, BF16), CAUSAL | WORKSPACE | {"local_window_size": (3, -9)}),
    "large-soft-cap": ((1, 100, 100, 1, 1, 64, F16), CAUSAL | {"logits_soft_cap": 50.0}),
    "mask-workspace": ((1, 260, 390, 2, 1, 64, BF16), WORKSPACE | {"mask": blocky_mask(1, 2, 260, 390)}),
    "key-mask-recompute": ((2, 140, 260, 1, 1, 128, BF16), RECOMPUTE | {"mask": blocky_mask(2, 1, 1, 260)}),
    "query-mask": ((1, 200, 140, 1, 1, 64, F16), {"mask": blocky_mask(1, 1, 200, 1)}),
}
QUICK = ("causal", "causal-grouped-128")
TYPICAL = (
    *QUICK,
    *(
        "unmasked-128",
        "length-1",
        "more-queries-than-keys",
        "offset-for-each-row",
        "two-sided-window",
        "lengths",
    ),
    *("documents", "segments-in-any-order", "dropout", "dim-8", "dim-256-recompute", "mask-workspace"),
    *("values-192-128", "values-72-40-lengths"),
)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        on(family, name, quick=name in QUICK, typical=name in TYPICAL)
        for family, name in itertools.product(FAMILIES, CASES)
    ],
    indirect=["family"],
)
def test_matches_the_reference(family, name):
    (*shape, dtype), options = CASES[name]
    check(family, **within_scope(family, operands(*shape, dtype_for(family, dtype)) | options))


@pytest.mark.slow
@pytest.mark.parametrize("turing", [(8, 0)], indirect=True, ids=["8.0"])
@pytest.mark.parametrize("name", ["six-heads-on-two", "length-127", "dropout"])
def test_turing_takes_bf16_on_cards_that_have_it(turing, name):
    shape, options = CASES[name]
    check("turing", **operands(*shape), **options)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        on(
            "triton",
            name,
            interpreted=name in ("causal-grouped-128", "dim-8", "lengths", "values-72-40-lengths"),
        )
        for name in CASES
        if not name.startswith(("length-", "offset", "window", "more"))
    ],
    indirect=["family"],
)
def test_float32_matches_the_reference(family, name):
    (*shape, _), options = CASES[name]
    check(family, **operands(*shape, F32), **options)


@every_family
def test_sinks_join_the_denominator(family):
    """The first three queries see the sink alone, and the last ten are not there."""
    options = CAUSAL | {"query_offset": -3, "query_seq_lengths": ints(130)}
    check(family, **operands(1, 140, 140, 2, 1, 128, dtype_for(family)), sinks=draw((2,), F32, 5), **options)


@pytest.mark.slow
def test_hopper_with_three_computing_warpgroups(hopper, monkeypatch):
    """Long rows at dim 64 choose them, which would take the interpreter minutes."""
    monkeypatch.setitem(TABLE, "forward", TABLE["tall_forward"])
    check("hopper", **operands(1, 450, 450, 1, 1, 64, BF16), **CAUSAL)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"logits_soft_cap": 30.0}], ids=["scores", "logits"])
def test_hopper_with_lazy_rescaling(hopper, monkeypatch, options):
    """Long rows choose it. The later steps' keys are larger, so some maxima move and others stay."""
    monkeypatch.setattr("pallas_kernels.hopper.fwd.LAZY_KEYS", 0)
    call = operands(1, 70, 370, 1, 1, 64, F16)
    call["key"] = (np.asarray(call["key"]) * np.linspace(3, 1, 370).reshape(1, -1, 1, 1)).astype(F16)
    check("hopper", **call, **options)


@every_family
def test_out_alone_is_differentiated_as_in_training(family):
    """With no cotangent of lse, each row of dS sums to 0 and shows any error in delta."""
    call = operands(1, 200, 200, 1, 1, 64, dtype_for(family)) | CAUSAL
    d_out, d_lse = reference.cotangents_for(call["query"])
    cotangents = d_out, 0 * d_lse
    reference.assert_within_contract(
        reference.ours(family, call, cotangents), *reference.references(call, cotangents)
    )


@every_family
@pytest.mark.parametrize("kind", ["keys-with-a-mean", "peaked-rows"])
def test_cancelling_gradients_stay_near_those_of_16_bit_attention(family, kind):
    """dS is rounded for the tensor cores, so the peer here is attention whose every array has 16 bits."""
    arrays = operands(1, 200, 200, 1, 1, 64, dtype_for(family))
    arrays |= {"key": arrays["key"] + 8} if kind == "keys-with-a-mean" else {"query": arrays["query"] * 8}
    d_out, d_lse = reference.cotangents_for(arrays["query"])
    cotangents = d_out, 0 * d_lse

    def narrow(arrays):
        logits = jnp.einsum("bqhd,bkhd->bhqk", arrays["query"], arrays["key"]) / 8
        logits = jnp.where(jnp.tri(200, dtype=bool), logits, -jnp.inf).astype(F32)
        weights = jax.nn.softmax(logits).astype(dtype_for(family))
        out = jnp.einsum("bhqk,bkhd->bqhd", weights, arrays["value"])
        return out, jax.nn.logsumexp(logits, axis=-1).swapaxes(1, 2)

    exact, _ = reference.references(arrays | CAUSAL, cotangents)
    rounded = reference.with_gradients(narrow, arrays, cotangents)
    reference.assert_within_contract(reference.ours(family, arrays | CAUSAL, cotangents), exact, rounded)


def test_the_backward_keeps_the_forwards_precision():
    def loss(x):
        with jax.default_matmul_precision("highest"):
            return jaxattn.dot_product_attention(x, x, x, implementation="xla").sum()

    with jax.default_matmul_precision("default"):
        text = jax.jit(jax.grad(loss)).lower(jnp.zeros((1, 8, 1, 8))).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) == 7
    assert all("HIGHEST" in line for line in products)


@every_family
@pytest.mark.parametrize("dim", [64, (72, 40)], ids=["64", "values-72-40"])
def test_nothing_past_a_length_reaches_a_result(family, dim):
    lengths = {"query_seq_lengths": ints(2, 3, 0), "key_value_seq_lengths": ints(1, 3, 2)}
    clean = operands(3, 3, 3, 1, 1, dim, F16) | lengths
    cotangents = reference.cotangents_for(clean["query"], clean["value"])

    def poison(x, name):
        past = np.arange(3) >= lengths[name][:, None]
        return jnp.where(past.reshape(3, 3, *[1] * (x.ndim - 2)), jnp.nan, x)

    dirty = {name: poison(clean[name], "key_value_seq_lengths") for name in ("key", "value")}
    dirty["query"] = poison(clean["query"], "query_seq_lengths")
    got = reference.ours(family, clean | dirty, [poison(x, "query_seq_lengths") for x in cotangents])
    reference.assert_within_contract(got, *reference.references(clean, cotangents))
    assert not got["out"][2].any()
    assert not got["d_query"][2].any()
    assert not got["d_key"][0, 1:].any()


@every_family
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_beyond_fp16_stay_finite(family, sign):
    call = operands(1, 40, 40, 1, 1, 64, F16)
    call |= {"query": jnp.full_like(call["query"], 32 * sign), "key": jnp.full_like(call["key"], 32)}
    got = reference.ours(family, call, reference.cotangents_for(call["query"]))
    assert all(np.isfinite(x).all() for x in got.values())
    mean = np.asarray(call["value"], np.float64).mean(1, keepdims=True)
    np.testing.assert_allclose(got["out"], np.broadcast_to(mean, got["out"].shape), atol=1e-3)
    np.testing.assert_allclose(got["lse"], sign * 8192 + np.log(40), rtol=3e-7)


@every_family
def test_blocks_of_keys_give_exact_summands(family):
    """A ring relies on it: float32 outputs merge by lse, and a backward uses the out and lse it gets."""
    dtype = dtype_for(family)
    call = operands(1, 128, 128, 1, 1, 64, dtype)
    cotangents = reference.cotangents_for(call["query"])
    kernels, hardware = dispatch.family(family), current_hardware()
    options = Options(hardware=hardware, scale=0.125, right=0)
    options = dispatch.with_strategy(family, Inputs(**call), Masks(), options, dispatch.Request())
    forward = jax.jit(lambda *args: kernels.forward(*args, options, F32, False)[:2])
    backward = jax.jit(lambda inputs, masks, *rest: kernels.backward(inputs, masks, options, *rest, F32))
    halves = [
        (
            Inputs(call["query"], call["key"][:, at : at + 64], call["value"][:, at : at + 64]),
            Masks(ints(-at)),
        )
        for at in (0, 64)
    ]
    parts = [forward(*half) for half in halves]
    assert parts[0][0].dtype == F32
    lse = jnp.logaddexp(parts[0][1], parts[1][1])
    out = sum(out * softmax.share(part, lse).swapaxes(1, 2)[..., None] for out, part in parts).astype(dtype)
    upstream = Upstream(lse, cotangents[0], cotangents[1].swapaxes(1, 2), out)
    upstream = centring.with_centre(upstream, Inputs(**call), Masks(), options)
    first, second = (backward(*half, upstream) for half in halves)
    got = {
        "out": out,
        "lse": lse.swapaxes(1, 2),
        "d_query": centring.restore(first.query + second.query, upstream, upstream.d_lse, options),
        "d_key": jnp.concatenate([first.key, second.key], axis=1),
        "d_value": jnp.concatenate([first.value, second.value], axis=1),
    }
    assert first.key.dtype == F32
    got = {name: x if name == "lse" else x.astype(dtype) for name, x in got.items()}
    reference.assert_within_contract(got, *reference.references(call | CAUSAL, cotangents))


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        (2, 1100, 700, 2, 1, 5, F32),
        (1, 513, 1025, 1, 1, 300, F32),
    ],
    ids=str,
)
def test_xla_takes_any_dim_and_float32(shape):
    check("xla", **operands(*shape), **CAUSAL)


@pytest.mark.parametrize("family", [on(family, interpreted=False) for family in FAMILIES], indirect=True)
def test_many_narrow_heads(family):
    check(family, **operands(1, 192, 192, 8, 8, 16, dtype_for(family)), **CAUSAL)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["xla", "triton"], indirect=True)
def test_float32_at_a_length_just_short_of_whole_tiles(family):
    check(family, **operands(1, 4092, 4092, 24, 24, 32, F32), **CAUSAL)


BROADCASTS = ["".join(full) for full in itertools.product("1b", "1h", "1q", "1k")]


@pytest.mark.parametrize(
    ("family", "axes"),
    [
        on(family, axes, interpreted=axes in ("1hqk", "b11k"), typical=axes in ("1hqk", "b11k", "1hq1"))
        for family in FAMILIES
        for axes in BROADCASTS
    ],
    indirect=["family"],
)
def test_a_bias_gradient_is_summed_over_its_broadcast_axes(family, axes):
    """Each family gets several blocks along both lengths."""
    sizes = (2, 4, 520, 530) if family == "xla" or ON_GPU else (2, 2, 130, 140)
    shape = tuple(1 if axis == "1" else size for size, axis in zip(sizes, axes, strict=True))
    call = operands(sizes[0], *sizes[2:], sizes[1], sizes[1] // 2, 8, dtype_for(family))
    check(family, **call, bias=draw(shape, F32, 5))


def every_option(queries, keys, dim, dtype):
    mask = np.random.default_rng(0).random((2, 1, queries, keys)) < 0.8
    mask[..., keys // 3 : 2 * keys // 3 + 3] = False  # a whole block
    arrays = operands(2, queries, keys, 2, 1, dim, dtype)
    return {
        **arrays,
        **DROPOUT,
        "bias": draw((2, queries, keys), F32, 5),
        "mask": mask,
        "scale": -0.4 * (8 / arrays["key"].shape[3]) ** 0.5,
        "logits_soft_cap": 1.5,
        "sinks": draw((2,), F32, 6),
        "local_window_size": (keys - 200, 40),
        "query_offset": ints(keys - queries, 100),
        "key_value_seq_lengths": ints(keys - 10, 300),
        "segment_ids": tuple(draw((2, n), F32, n).astype(jnp.int32) for n in (queries, keys)),
    }


@pytest.mark.slow
def test_xla_takes_every_option_at_once():
    check("xla", **every_option(600, 1100, 8, F32))


@pytest.mark.parametrize(
    ("family", "dim", "backward"),
    [
        on(family, dim, backward, interpreted=(dim, backward) == (64, "recompute"))
        for family in KERNELS
        for dim in ((64, 96, 128) if family == "turing" else (64, 128, 192, 256))
        for backward in (("recompute",) if family == "turing" else ("atomic", "workspace", "recompute"))
    ],
    indirect=["family"],
)
def test_a_kernel_takes_every_option_at_once(family, dim, backward):
    """These calls also need the most shared memory."""
    call = every_option(*((600, 1100) if ON_GPU else (70, 384)), dim, dtype_for(family))
    check(family, **call, backward=backward)


@pytest.mark.parametrize(
    ("family", "dim", "value_dim", "backward"),
    [
        on(family, *dims, backward, interpreted=(dims, backward) == ((72, 40), "recompute"), typical=False)
        for family in KERNELS
        for dims in ((192, 128), (64, 128), (72, 40))
        for backward in (("recompute",) if family == "turing" else ("atomic", "workspace", "recompute"))
    ],
    indirect=["family"],
)
def test_values_of_another_dim_go_with_every_option(family, dim, value_dim, backward):
    dims = dim_for(family, dim), value_dim
    call = every_option(*((600, 1100) if ON_GPU else (70, 384)), dims, dtype_for(family))
    check(family, **call, backward=backward)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 80, 256, (192, 128)], ids=str)
def test_triton_takes_every_option_at_once_in_float32(triton, dim):
    check("triton", **every_option(600, 1100, dim, F32))


@every_family
@pytest.mark.parametrize("how", ["mask", "bias"])
def test_a_row_that_sees_nothing_gives_zeros(family, how):
    mask = np.array([True, False])[:, None, None, None].repeat(9, axis=3)
    hiding = {"mask": mask} if how == "mask" else {"bias": np.where(mask, 0, -np.inf).astype(np.float32)}
    call = operands(2, 7, 9, 1, 1, 8, F32 if family == "xla" else dtype_for(family))
    got = check(family, **call, **hiding)
    assert (got.pop("lse")[1] == -np.inf).all()
    assert not any(x[1].any() for x in got.values())


@pytest.mark.parametrize(
    ("family", "sinks"),
    [("xla", True), *(on(family, False) for family in FAMILIES)],
    indirect=["family"],
)
def test_a_row_wholly_at_the_lowest_float_has_the_gradients_of_an_even_softmax(family, sinks):
    """Its lse is too large to hold the log of the number of keys."""
    bias = np.array(draw((1, 1, 9, 40), F32, 5))
    bias[:, :, 3] = np.finfo(np.float32).min
    call = operands(1, 9, 40, 1, 1, 8, F32 if family == "xla" else dtype_for(family)) | {"bias": bias}
    check(family, **call, **({"sinks": draw((1,), F32, 6)} if sinks else {}))


@every_family
def test_a_bias_may_hide_keys_with_the_lowest_float_and_hold_nan_past_a_length(family):
    call = operands(1, 9, 12, 1, 1, 8, dtype_for(family)) | {
        "query_seq_lengths": ints(7),
        "key_value_seq_lengths": ints(10),
    }
    bias = np.where(np.tri(9, 12, dtype=bool), draw((9, 12), F32, 5), np.finfo(np.float32).min)[None, None]
    cotangents, dirty = reference.cotangents_for(call["query"]), bias.copy()
    dirty[..., 7:, :] = dirty[..., 10:] = np.nan
    got = reference.ours(family, call | {"bias": dirty}, cotangents)
    reference.assert_within_contract(got, *reference.references(call | {"bias": bias}, cotangents))
