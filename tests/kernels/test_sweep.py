"""Seeded random combinations of every feature. `pytest tests/kernels/test_sweep.py -k case017` runs one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn import hardware
from tests.kernels import host_reference, reference
from tests.kernels.families import KERNELS, dtype_for, on, within_scope
from tests.kernels.test_contract import BF16, CAUSAL, DROPOUT, F16, F32, documents

OWN_VALUE_DIM, WIDE = 400, 500  # the first cases with a value dim of their own, and with a dim above 256
NUMBERS = {
    "hopper": [*range(320), *range(OWN_VALUE_DIM, OWN_VALUE_DIM + 60), *range(WIDE, WIDE + 36)],
    "triton": [*range(96), *range(OWN_VALUE_DIM, OWN_VALUE_DIM + 32)],
    "turing": [*range(96), *range(OWN_VALUE_DIM, OWN_VALUE_DIM + 24)],
}
ON_XLA = range(8, 15)
INTERPRETED = {"triton": (27, 28, 63, 409), "turing": (20, 28, 48)}  # small ones


class Dice:
    """NumPy promises that RandomState's stream never changes, so a case keeps its number."""

    def __init__(self, number):
        self.stream = np.random.RandomState(number)

    def chance(self, probability):
        return self.stream.random_sample() < probability

    def pick(self, *choices):
        return choices[self.stream.randint(len(choices))]

    def integers(self, low, high, shape=None):
        """Both ends included."""
        values = self.stream.randint(low, high + 1, shape)
        return values if shape is None else values.astype(np.int32)

    def normal(self, shape, dtype):
        return self.stream.standard_normal(shape).astype(np.float32).astype(dtype)

    def length(self):
        near_a_tile = self.pick(64, 128, 192, 256, 384, 512, 640) + self.pick(-1, 0, 0, 1)
        return self.pick(self.integers(1, 16), *self.integers(17, 700, 3).tolist(), near_a_tile, near_a_tile)

    def broadcast(self, scores):
        return tuple(
            size if self.chance(odds) else 1 for size, odds in zip(scores, (0.5, 0.5, 0.8, 0.85), strict=True)
        )


def dense_mask(dice, scores):
    """Noise, with blocks that are all hidden and blocks that are all visible."""
    shape, block = dice.broadcast(scores), dice.pick(64, 128, 256)
    kinds = dice.integers(0, 2, (*shape[:2], *(-(-size // block) for size in shape[2:])))
    kinds = kinds.repeat(block, 2)[:, :, : shape[2]].repeat(block, 3)[..., : shape[3]]
    return (kinds == 2) | ((kinds == 1) & (dice.integers(0, 3, shape) > 0))


def segments(dice, batch, length, order):
    if order == "scattered":
        return dice.integers(-1, 2, (batch, length))
    ends = dice.integers(0, length, (batch, 1, 4))
    runs = (np.arange(length)[:, None] >= ends).sum(-1, dtype=np.int32)
    return runs if order == "sorted" else dice.integers(-2, 1, 5)[runs]


def visibility(dice, scores):
    batch, _, queries, keys = scores
    options = {"is_causal": dice.chance(0.5)}
    if dice.chance(0.3):
        options["local_window_size"] = dice.integers(0, keys), dice.pick(0, dice.integers(0, keys))
    if dice.chance(0.3):
        options["query_offset"] = dice.pick(keys - queries, dice.integers(-(queries // 2), keys - 1, batch))
    for name, limit in (("query_seq_lengths", queries), ("key_value_seq_lengths", keys)):
        if dice.chance(0.25):
            options[name] = dice.integers(-(limit // 8), limit + limit // 8, batch).clip(0, limit)
    if dice.chance(0.3):
        order = dice.pick("sorted", "runs", "scattered")
        ids = segments(dice, batch, keys, order)
        options["segment_ids"] = ids if queries == keys else (segments(dice, batch, queries, order), ids)
    if dice.chance(0.3):
        options["mask"] = dense_mask(dice, scores)
    return options


def random_call(number, family):
    """The arguments of a call and its cotangents, all on the host."""
    dice = Dice(number)
    batch, queries, kv_heads = dice.integers(1, 3), dice.length(), dice.integers(1, 3)
    keys, heads = dice.pick(queries, dice.length()), kv_heads * dice.pick(1, 1, 2, 3)
    dim, dtype = (
        dice.pick(64, 128, *(8 * dice.integers(1, 32, 3)).tolist(), dice.pick(8, 256)),
        dice.pick(BF16, F16),
    )
    value_dim = dim
    if number >= WIDE:
        dim = dice.pick(320, 512, 8 * dice.integers(33, 64))
        dim, value_dim = dice.pick((dim, dim), (dim, dim), (dim, value_dim), (value_dim, dim))
    elif number >= OWN_VALUE_DIM:
        other = 8 * dice.integers(1, 32)
        dim, value_dim = dice.pick((192, 128), (64, 128), (72, 40), (dim, other), (other, dim))
    dtype = F32 if family == "triton" and number % 8 == 7 else dtype_for(family, dtype)
    scores = batch, heads, queries, keys
    call = visibility(dice, scores) | {"backward": ("atomic", "workspace", "recompute")[number % 3]}
    if dice.chance(0.4):
        call["bias"] = dice.normal(dice.broadcast(scores), dice.pick(dtype, dtype, F32, F32, BF16, F16))
        if dice.chance(0.25):
            call["bias"][dice.integers(0, 7, call["bias"].shape) == 0] = -np.inf
    if dice.chance(0.3):
        call |= {
            "dropout_rate": dice.pick(0.1, 0.5),
            "dropout_rng": dice.integers(0, 2**20, 2).astype(np.uint32),
        }
    if dice.chance(0.25):
        call["logits_soft_cap"] = dice.pick(1.0, 5.0, 30.0)
    if dice.chance(0.25):
        call["sinks"] = dice.normal((heads,), F32)
    if dice.chance(0.3):
        call["scale"] = dice.pick(-1.5, -1.0, -0.3, 0.0, 0.3, 1.5) * dim**-0.5
    call["query"] = dice.normal((batch, queries, heads, dim), dtype)
    call["key"], call["value"] = (dice.normal((batch, keys, kv_heads, x), dtype) for x in (dim, value_dim))
    call = within_scope(family, call)
    d_out = dice.normal((batch, queries, heads, call["value"].shape[3]), dtype)
    return call, (d_out, dice.normal((batch, queries, heads), F32))


def use_few_multiprocessors(monkeypatch, count):
    """On a whole card a small case gives each program one tile, and no buffer passes on to the next."""
    real = hardware.hardware_of
    monkeypatch.setattr(
        hardware, "hardware_of", lambda device: dataclasses.replace(real(device), multiprocessors=count)
    )


@pytest.mark.parametrize(
    ("family", "number"),
    [
        *(
            pytest.param("xla", n, id=f"xla-case{n:03}", marks=pytest.mark.slow if n < 13 else ())
            for n in ON_XLA
        ),
        *(
            on(family, n, id=f"{family}-case{n:03}", interpreted=n in INTERPRETED.get(family, ()))
            for family, numbers in NUMBERS.items()
            for n in numbers
        ),
    ],
    indirect=["family"],
)
def test_matches_the_reference(family, number, monkeypatch):
    if number % 2:
        use_few_multiprocessors(monkeypatch, 1 + number // 6 % 3)
    if number % 4 < 2:
        monkeypatch.setattr("pallas_kernels.hopper.fwd.LAZY_KEYS", 0)
    call, cotangents = random_call(number, family)
    print(
        jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}" if np.size(x) > 3 else x, call)
    )  # shown on failure
    got = reference.ours(family, call, cotangents)
    with jax.default_device(jax.devices("cpu")[0]):  # for dropout's pattern
        reference.assert_within_contract(got, *host_reference.references(call, cotangents))


@pytest.mark.slow
def test_the_two_references_agree():
    call = reference.operands(2, 30, 40, 4, 2, 16, BF16) | CAUSAL | DROPOUT
    call |= {"bias": reference.draw((1, 4, 1, 40), F32, 5), "sinks": reference.draw((4,), F32, 6)}
    call |= {"logits_soft_cap": 2.0, "query_offset": -2, "query_seq_lengths": np.array([30, 20])}
    cotangents = reference.cotangents_for(call["query"])
    with jax.default_device(jax.devices("cpu")[0]):  # on a GPU, XLA leaves some of the roundings out
        (exact, rounded), (want, plain) = (
            module.references(*jax.device_get((call, cotangents))) for module in (host_reference, reference)
        )
    for name, x in want.items():
        np.testing.assert_allclose(exact[name], x, atol=1e-6, err_msg=name)
        errors = [
            np.linalg.norm(y[name].astype(float)[np.isfinite(x)] - x[np.isfinite(x)])
            for y in (rounded, plain)
        ]
        assert errors[0] < 1.2 * errors[1], name  # so the bound is no looser


REPEATED = {
    "grouped-bias": ((4, 2048, 2048, 16, 4, 64, BF16), (1, 16, 2048, 2048), {}),
    "causal-128": ((2, 4096, 4096, 16, 2, 128, F16), None, CAUSAL),
    "documents-256": (
        (1, 3001, 3001, 8, 4, 256, BF16),
        (1, 1, 1, 3001),
        DROPOUT | {"segment_ids": documents(900, 77, 2024)},
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("backward", ["workspace", "recompute"])
@pytest.mark.parametrize("name", REPEATED)
@pytest.mark.parametrize("family", KERNELS, indirect=True)
def test_a_deterministic_strategy_gives_the_same_bits_in_100_runs(family, name, backward):
    (*shape, dtype), bias_shape, options = REPEATED[name]
    call = reference.operands(*shape, dtype_for(family, dtype)) | options
    call |= {"bias": reference.draw(bias_shape, F32, 5)} if bias_shape else {}
    call = within_scope(family, call | {"backward": backward, "workspace_limit": 2**31})
    arrays, options = reference.split(call | {"implementation": family})
    cotangents = reference.cotangents_for(arrays["query"])

    def attend(arrays):
        return jaxattn.dot_product_attention(**arrays, **options, return_residual=True)

    def bits(x):
        return jax.lax.bitcast_convert_type(x, jnp.uint32 if x.dtype == F32 else jnp.uint16)

    run = jax.jit(lambda arrays, cotangents: reference.with_gradients(attend, arrays, cotangents))
    compare = jax.jit(lambda *both: jax.tree.map(lambda a, b: (bits(a) == bits(b)).all(), *both))
    first = run(arrays, cotangents)
    assert all(np.isfinite(x).all() and x.any() for x in jax.device_get(first).values())
    for _ in range(99):
        same = jax.device_get(compare(first, run(arrays, cotangents)))
        assert all(same.values()), same
