"""`score_mod` and `mask_mod` meet the numerical contract on every family."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.attention.mods import lower
from pallas_kernels.common.mods import on_arrays
from tests.kernels.conftest import ON_GPU
from tests.kernels.families import FAMILIES, KERNELS, dtype_for, on, within_scope
from tests.kernels.mod_recipes import HEADS, LENGTH, RECIPES
from tests.kernels.mod_reference import check
from tests.kernels.reference import draw, operands


@pytest.mark.parametrize(
    ("family", "name"), [on(x, name) for x in FAMILIES for name in RECIPES], indirect=["family"]
)
def test_a_recipe(family, name):
    mods, parameters, options = RECIPES[name]()
    call = operands(2 if name == "prefix" else 1, LENGTH, LENGTH, HEADS, 1, 32, dtype_for(family))
    check(family, mods, parameters, **call, **options)


@pytest.mark.parametrize(
    "negate", [jnp.abs, jnp.negative, lambda x: 0 - x, lambda x: x * -1, lambda x: -1 * x]
)
def test_no_integer_negation_is_left_for_ptxas_to_drop(negate):
    def mask(b, h, q, k):
        return jnp.maximum(negate(q // 2 - k), k) <= 2

    program, given = lower(None, mask, (1, 1, 9, 9), None)
    for op in program.needs(program.mask):
        assert op.name not in ("abs", "neg")
        assert not {0, -1} & {program.ops[x].value for x in op.args}
    tile = {name: x[0].T if name.startswith("query") else x[0] for name, x in given.items()}
    indices = jnp.arange(9)
    expected = mask(0, 0, indices[:, None], indices)
    np.testing.assert_array_equal(on_arrays(program, [program.mask], tile)[0], expected)


@pytest.mark.parametrize("family", [on(x, interpreted=False) for x in FAMILIES], indirect=True)
def test_integer_negations_survive_two_maxima(family):
    def mask_mod(b, h, q, k):
        return jnp.maximum(abs(q // 16 - k // 16), abs(q % 16 - k % 16)) <= 2

    check(family, lambda _: {"mask_mod": mask_mod}, **operands(1, 128, 128, 1, 1, 32, dtype_for(family)))


# Between them they hold every operation that a kernel inlines. `x` has the closed-over arrays.
SCORE_MODS = [
    lambda x, s, b, h, q, k: s * x["heads"][h] + x["keys"][b, h, k] * x["queries"][q],
    lambda x, s, b, h, q, k: 3 * jnp.tanh(s / 3) - jnp.abs(q - k) / 64,
    lambda x, s, b, h, q, k: s + x["table"][h, (q // 8 - k // 8) % 5, (3 * k - q) // 7 % 4],
    lambda x, s, b, h, q, k: jax.nn.softplus(s + x["heads"][h]) - jnp.log1p(jnp.abs(k - 2.0 * q)),
    lambda x, s, b, h, q, k: jnp.where((q ^ k) & 1 == 0, s, jnp.minimum(s, 1.5)) + x["heads"][b],
    lambda x, s, b, h, q, k: s * jax.lax.rsqrt(1 + s * s / 16) + jnp.sqrt(q * k + 1.0) / 50,
    lambda x, s, b, h, q, k: s + jnp.take(x["queries"], q + k, mode="fill", fill_value=0.5),
    lambda x, s, b, h, q, k: -s * jax.nn.sigmoid(x["keys"][b, 0, k]) + jnp.exp(-((q - k / 2) ** 2) / 999),
]
MASK_MODS = [
    lambda x, b, h, q, k: (q - k) % 3 != 1,
    lambda x, b, h, q, k: x["ids"][b, k] <= x["ids"][b, q % 100] + h,
    lambda x, b, h, q, k: ((q >> 4) + (k << 1) < 190) ^ ~(k > 5),
    lambda x, b, h, q, k: jnp.maximum(q, k) // 64 == jnp.minimum(q, k) // 64,
    lambda x, b, h, q, k: jnp.floor((q + k + 0.5) / 50) != 2,
    lambda x, b, h, q, k: k >= 70 * h,
]


def random_case(family, seed):
    rng = random.Random(seed)
    batch, heads = 2, 2
    queries, keys = (rng.choice([77, 128, 150] + [700] * ON_GPU) for _ in range(2))
    call = operands(
        batch, queries, keys, heads, rng.choice([1, 2]), rng.choice([32, 64, 128]), dtype_for(family)
    )
    options = {
        "is_causal": True,
        "local_window_size": (90, 20),
        "query_offset": np.int32([13, 0]),
        "key_value_seq_lengths": np.int32([keys, 50]),
        "segment_ids": tuple(
            np.arange(n, dtype=np.int32)[None].repeat(batch, 0) // 100 for n in (queries, keys)
        ),
        "logits_soft_cap": 5.0,
        "sinks": draw((heads,), jnp.float32, 5),
        "bias": draw((1, heads, queries, keys), jnp.float32, 6),
        "backward": rng.choice(["atomic", "workspace", "recompute"]),
        "dropout_rate": 0.2,
    }
    call |= {name: x for name, x in options.items() if rng.random() < 0.3}
    call |= {"dropout_rng": np.uint32([1, 2])} if "dropout_rate" in call else {}
    shapes = {
        "heads": (heads,),
        "queries": (queries + 13,),
        "keys": (batch, heads, keys),
        "table": (heads, 5, 4),
    }
    parameters = {name: draw(shape, jnp.float32, 8) for name, shape in shapes.items()}
    ids = jnp.asarray(np.random.default_rng(seed).integers(3, size=(batch, max(keys, 100))), jnp.int32)
    score_mod, mask_mod = SCORE_MODS[seed % len(SCORE_MODS)], MASK_MODS[(seed + seed // 8) % len(MASK_MODS)]

    def mods(arrays):
        return {
            "score_mod": lambda *x: score_mod(arrays, *x),
            "mask_mod": lambda *x: mask_mod({"ids": ids}, *x),
        }

    return mods, parameters, within_scope(family, call)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "seed"),
    [on("xla", seed) for seed in range(3)]
    + [pytest.param("xla", seed, marks=pytest.mark.exhaustive) for seed in range(3, 24)]
    + [on(family, seed, interpreted=seed < 8) for family in KERNELS for seed in range(24)],
    indirect=["family"],
)
def test_random_functions_with_random_options(family, seed):
    mods, parameters, call = random_case(family, seed)
    check(family, mods, parameters, **call)
