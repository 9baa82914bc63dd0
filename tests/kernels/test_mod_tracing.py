"""What `score_mod` and `mask_mod` become before a kernel is built, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn.attention import arguments
from jaxattn.attention.mods import lower, with_mod_blocks
from jaxattn.hardware import hardware_with
from tests.kernels import mod_reference
from tests.kernels.mod_recipes import RECIPES, bucket
from tests.kernels.reference import draw, operands

X = np.zeros((2, 200, 2, 16), jnp.bfloat16)
TABLE = np.ones((200, 4), np.float32)


def parsed(**options):
    return arguments.parse(hardware_with((9, 0)), X, X, X, **options)


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("score_mod", 3, "is a int; pass a function"),
        ("score_mod", lambda b, h, q, k: q, r"failed on .*\(score, batch"),
        ("score_mod", lambda s, b, h, q, k: None, "returned a NoneType; return one float"),
        ("score_mod", lambda s, b, h, q, k: q >= k, r"returned bool\[\] .* one float"),
        ("score_mod", lambda s, b, h, q, k: s + jnp.ones(3), r"returned float32\[3\]"),
        ("mask_mod", lambda b, h, q, k: q - k, r"returned int32\[\] .* one boolean"),
        ("mask_mod", lambda b, h, q, k: q > k and k > 0, "in place of `if` and `and`"),
        ("score_mod", lambda s, b, h, q, k: s + TABLE[q, h], "index JAX arrays, not NumPy's"),
        ("score_mod", lambda s, b, h, q, k: s - s.max(), "elementwise, and reduce_max is not"),
        ("score_mod", lambda s, b, h, q, k: s + k / k.sum(), "elementwise, and reduce_sum is not"),
        ("score_mod", lambda s, b, h, q, k: s - s.mean(-1), "must be elementwise"),
        ("score_mod", lambda s, b, h, q, k: jnp.cumsum(s)[0], "elementwise, and cumsum is not"),
        ("score_mod", lambda s, b, h, q, k: jax.lax.cond(q > k, jnp.sin, jnp.cos, s), "and cond is not"),
        ("score_mod", lambda s, b, h, q, k: s + jnp.array(TABLE)[q][k], r"in one step .* table\[i, j\]"),
        ("score_mod", lambda s, b, h, q, k: jnp.array(TABLE)[q] @ jnp.array(TABLE)[k], "elementwise"),
    ],
)
def test_a_wrong_function_is_named_and_explained(name, function, message):
    with pytest.raises(jaxattn.InputError, match=message):
        jaxattn.dot_product_attention(X, X, X, **{name: function})


def test_a_kernel_refuses_what_it_cannot_inline_by_its_name():
    def mods(_):
        return {"score_mod": lambda s, b, h, q, k: jnp.sin(s) + jnp.cos(q - k) + jnp.arctan(q)}

    plan = jaxattn.explain(X, X, X, capability=(9, 0), **mods(None))
    assert plan.implementation == "xla"
    assert all("cannot inline sin" in plan.rejected[name] for name in ("hopper", "turing"))
    mod_reference.check("xla", mods, **operands(1, 20, 20, 1, 1, 8, jnp.float32))
    with pytest.raises(jaxattn.UnsupportedError, match="cudnn: it takes no mask_mod"):
        jaxattn.explain(X, X, X, capability=(9, 0), implementation="cudnn", mask_mod=lambda b, h, q, k: q > k)


def test_only_what_needs_a_query_and_a_key_is_left_on_the_tile():
    slopes, table = jnp.ones(2), jnp.ones((2, 16), jnp.bfloat16)
    call = parsed(
        score_mod=lambda s, b, h, q, k: s + jnp.sin(slopes[h]) * (k // 7) + table[h, bucket(abs(q - k))]
    )
    program = call.options.mods
    assert program.slope is None
    assert {op.name for op in program.needs(program.score)} == {
        "score",
        "query",
        "key",
        "table",
        "add",
        "sub",
    }
    assert sorted(x.shape for x in call.masks.mods.values()) == [
        (1, 1, 200),
        (1, 1, 200),
        (1, 2, 200),
        (1, 2, 399),
    ]


@pytest.mark.parametrize("name", ["prefix", "neighbourhood", "block_sparse"])
@pytest.mark.parametrize("offset", [0, 37])
def test_a_mask_of_known_values_is_analysed_exactly_while_tracing(name, offset):
    mask_mod, found = RECIPES[name]()[0]({})["mask_mod"], []

    def trace():
        call = parsed(mask_mod=mask_mod, query_offset=offset)
        found.append(with_mod_blocks(call.masks, call.options, 200, 200).mod_blocks)

    jax.eval_shape(trace)
    assert isinstance(found[0], np.ndarray)
    dense = np.asarray(mod_reference.over_pairs(mask_mod, (2, 1, 200, 200), offset))
    blocks = np.pad(dense, [(0, 0), (0, 0), (0, 56), (0, 56)], "edge").reshape(2, 1, 4, 64, 4, 64)
    want = blocks.any((3, 5)) + 2 * blocks.all((3, 5))
    np.testing.assert_array_equal(np.broadcast_to(found[0], want.shape), want)


def test_layers_with_equal_functions_and_their_own_arrays_share_one_program():
    def layer(slopes):
        return parsed(score_mod=lambda s, b, h, q, k: s * slopes[h] + 0.5 * jnp.abs(q - k)).options

    assert len({layer(jnp.ones(2)), layer(jnp.zeros(2))}) == 1


def test_a_functions_own_derivative_holds():
    @jax.custom_jvp
    def straight_through(x):
        return jnp.floor(x)

    straight_through.defjvps(lambda tangent, *_: tangent)

    def mods(arrays):
        return {
            "score_mod": lambda s, b, h, q, k: straight_through(s * arrays["gain"]) + jax.lax.stop_gradient(s)
        }

    mod_reference.check("xla", mods, {"gain": np.float32(0.1)}, **operands(1, 20, 20, 1, 1, 8, jnp.float32))


def test_nan_where_the_mask_hides_reaches_nothing():
    def loss(arrays):
        def score_mod(s, b, h, q, k):
            return s * jnp.log(arrays["base"] + q - k)

        inputs = arrays["query"], arrays["key"], arrays["value"]
        return jaxattn.dot_product_attention(
            *inputs, is_causal=True, score_mod=score_mod, implementation="xla"
        ).sum()

    gradients = jax.jit(jax.grad(loss))(operands(1, 20, 20, 1, 1, 8, jnp.float32) | {"base": 2.0})
    assert all(np.isfinite(x).all() and np.any(x) for x in gradients.values())


def test_vmap_maps_the_closed_over_arrays():
    query, slopes = draw((1, 20, 2, 8), jnp.float32, 0), draw((3, 2), jnp.float32, 1)

    @jax.value_and_grad
    def loss(slopes):
        return (
            jaxattn.dot_product_attention(
                query,
                query,
                query,
                implementation="xla",
                score_mod=lambda s, b, h, q, k: s + slopes[h] * (k - q),
            )
            ** 2
        ).sum()

    for got, want in zip(jax.jit(jax.vmap(loss))(slopes), jax.lax.map(loss, slopes), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want).max())


@pytest.mark.parametrize(("start", "dtype"), [(0, np.float32), (2**24, np.int32)])
def test_a_difference_is_formed_in_float32_only_where_that_is_exact(start, dtype):
    def mask_mod(b, h, q, k):
        return abs((q // 2 + start) - (k // 3 + start)) <= 1

    assert {x.dtype for x in lower(None, mask_mod, (1, 1, 20, 20), None)[1].values()} == {np.dtype(dtype)}
    mod_reference.check("xla", lambda _: {"mask_mod": mask_mod}, **operands(1, 20, 20, 1, 1, 8, jnp.float32))


def test_no_operand_is_held_both_as_an_integer_and_as_a_float():
    table = jnp.ones((7, 7))

    def score_mod(s, b, h, q, k):
        return s + table[q // 4 - k // 4 + 3, q % 4 - k % 4 + 3]

    assert sorted(name[:3] for name in lower(score_mod, None, (1, 1, 16, 16), None)[1]) == [
        *["key"] * 2,
        *["que"] * 2,
        "tab",
    ]
