"""`score_mod` and `mask_mod` as the kernels get them: a program of elementwise operations on a score tile.

All that depends on less than a query and a key was computed beforehand, into operands of shape
[batch or 1, heads or 1, n]. Their names say what n runs over: "query0" (or n is 1), "key0" and "table0".
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.common.varying import vary_together

type Operands = Mapping[str, jax.Array]

LEAVES = ("score", "query", "key", "table", "constant")
# What the kernel families inline. `xla` takes any elementwise primitive.
ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "div",
    "rem",
    "neg",
    "abs",
    "max",
    "min",
    "convert_element_type",
    "select_n",
)
LOGIC = (
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "and",
    "or",
    "xor",
    "not",
    "shift_left",
    "shift_right_arithmetic",
)
FUNCTIONS = ("exp", "log", "tanh", "sqrt", "rsqrt")
DTYPES = ("float32", "int32", "bool")
MOST_OPERANDS = 8  # of the queries, and of the keys
# ptxas 13 drops an integer negation when it fuses two maxima, as in `(abs(x) <= 2) & (abs(y) <= 2)`. So a
# program subtracts from this operand instead, which no compiler knows to be 0.
ZERO = "query_zero"


class Op(NamedTuple):
    name: str  # one of LEAVES, or a primitive's
    args: tuple[int, ...]  # other operations; a table's is its index, which lies within it
    dtype: str
    value: Any = None  # an operand's name, a constant, or (primitive, parameters)


class Program(NamedTuple):
    """The results are indices into `ops`."""

    ops: tuple[Op, ...] = ()
    score: int | None = None
    slope: int | None = None  # of that by the incoming score; None where it is 1
    mask: int | None = None
    partials: tuple[tuple[int, int], ...] = ()  # (an operand's op, the score's derivative by it)

    def evaluate(self, results: Sequence[int | None], apply: Callable[..., Any]) -> list[Any]:
        """Calls `apply(op, *arguments)` once for each operation that the results need."""

        @functools.cache
        def value(index: int) -> Any:
            return apply(self.ops[index], *map(value, self.ops[index].args))

        return [None if index is None else value(index) for index in results]

    def needs(self, *results: int | None) -> list[Op]:
        found: list[Op] = []
        self.evaluate(results, lambda op, *_: found.append(op))
        return found

    def operand_names(self, *results: int | None) -> list[str]:
        """Of the operands that these results read."""
        return [op.value for op in self.needs(*results) if op.name in ("query", "key", "table")]

    def refusal(self) -> str | None:
        """Why a kernel cannot inline it."""
        ops = self.needs(self.score, self.slope, self.mask)
        for op in ops:
            if op.name not in (*LEAVES, *ARITHMETIC, *LOGIC, *FUNCTIONS) or op.dtype not in DTYPES:
                return f"it cannot inline {op.name} in {op.dtype} for score_mod or mask_mod"
        for side in ("query", "key"):
            if (count := sum(op.name == side for op in ops)) > MOST_OPERANDS:
                return f"it holds {MOST_OPERANDS} values of a {side} for score_mod and mask_mod, not {count}"
        return None


def named(operands: Operands | None, kind: str) -> dict[str, jax.Array]:
    return {name: x for name, x in sorted((operands or {}).items()) if name.startswith(kind)}


def in_whole_tiles(operands: Operands | None, kind: str, length: int, tile: int) -> dict[str, jax.Array]:
    """Those of the queries or the keys. Padding repeats the last, so that it indexes within the tables."""
    return {
        name: jnp.pad(x, [(0, 0), (0, 0), (0, length + -length % tile - x.shape[2])], "edge")
        for name, x in named(operands, kind).items()
    }


def bind(op: Op, *args: Any) -> jax.Array:
    primitive, parameters = op.value
    return primitive.bind(*args, **dict(parameters))


def on_arrays(
    program: Program, results: Sequence[int | None], operands: Operands, score: Any = None
) -> list[Any]:
    """In plain JAX, on operands of [..., queries, 1], [..., 1, keys] and [..., 1, entries]."""

    def apply(op: Op, *args: jax.Array) -> jax.Array:
        if op.name == "table":
            return look_up(operands[op.value], *args)
        if op.name == "constant":
            return jnp.asarray(op.value, op.dtype)
        if op.value == ZERO:
            return jax.lax.optimization_barrier(operands[ZERO])
        if op.name in LEAVES:
            return score if op.name == "score" else operands[op.value]
        return bind(op, *vary_together(jnp.broadcast_arrays(*args)))

    return program.evaluate(results, apply)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def modified(program: Program, operands: Operands, score: jax.Array) -> jax.Array:
    """The new scores. Their derivatives are the program's own, which follow the user's custom rules."""
    return on_arrays(program, [program.score], operands, score)[0] + jnp.zeros_like(score)


@modified.defjvp
def _(program: Program, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    def times(tangent: jax.Array, derivative: jax.Array) -> jax.Array:  # which may be NaN where it is hidden
        return (tangent * jnp.where(jnp.isfinite(derivative), derivative, 0)).astype(jnp.float32)

    [slope] = on_arrays(program, [program.slope], *primals)
    total = tangents[1] if slope is None else times(tangents[1], slope)
    for leaf, partial in program.partials:
        op = program.ops[leaf]
        derivative, *index = on_arrays(program, [partial, *op.args], *primals)
        total += times(look_up(tangents[0][op.value], *index) if index else tangents[0][op.value], derivative)
    return modified(program, *primals), total


def look_up(table: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take_along_axis(table, index, -1, mode="promise_in_bounds")
