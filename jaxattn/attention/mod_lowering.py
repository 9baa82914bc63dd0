"""Turns a function of scalars into the operations of a `mods.Program`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params

from jaxattn.attention.mod_tracing import AXIS_PARAMETERS, not_elementwise
from pallas_kernels.common.mods import ZERO, Op


def _power(x: Any, y: int) -> Any:
    product = functools.reduce(lax.mul, [x] * abs(y), jnp.ones_like(x))
    return product if y >= 0 else 1 / product


def _floor(x: Any, **_: Any) -> Any:
    """From 2^23 on, every float32 is whole."""
    whole = x.astype(jnp.int32).astype(x.dtype)
    return jnp.where(jnp.abs(x) < 2**23, jnp.where(whole > x, whole - 1, whole), x)


# In terms of fewer operations, so that each kernel language needs only those.
_REWRITES: dict[str, Callable[..., Any]] = {
    "add_any": lax.add,
    "stop_gradient": lambda x: x,
    "copy": lambda x: x,
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -1, x)),
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "integer_pow": _power,
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "exp2": lambda x, **_: jnp.exp(x * float(np.log(2))),
    "expm1": lambda x, **_: jnp.exp(x) - 1,
    "log2": lambda x, **_: jnp.log(x) * float(1 / np.log(2)),
    "log1p": lambda x, **_: jnp.log(1 + x),
    "logistic": lambda x, **_: 0.5 + 0.5 * jnp.tanh(0.5 * x),
}
_REWRITES_OF_BOOLEANS: dict[str, Callable[..., Any]] = {
    "ne": lambda x, y: x ^ y,
    "eq": lambda x, y: ~(x ^ y),
    "select_n": lambda which, no, yes: (which & yes) | (~which & no),
    "convert_element_type": lambda x, new_dtype, **_: lax.select(x, new_dtype.type(1), new_dtype.type(0)),
}
AS_FLOAT = "_float"  # ends the name of an integer operand's copy
_SUMS, _COMPARISONS = ("add", "sub", "abs"), ("lt", "le", "gt", "ge", "eq", "ne")


class Builder:
    """Equal operations become one.

    `in_float`, sums of small integers are compared or converted as float32, in which they are exact.
    A GPU does that with fewer instructions: it has `abs` for free, and nothing is left to convert.
    """

    def __init__(self, *, in_float: bool) -> None:
        self.in_float = in_float
        self.ops: list[Op] = []
        self.operands: dict[str, Any] = {}
        self._sums: dict[int, tuple[Any, list[int]]] = {}  # an integer's primitive and arguments

    def add(self, op: Op) -> int:
        if op not in self.ops:
            self.ops.append(op)
        return self.ops.index(op)

    def constant(self, x: Any) -> int:
        return self.add(Op("constant", (), jnp.result_type(x).name, np.asarray(x).item()))

    def call(self, function: Callable[..., Any], args: Sequence[int]) -> list[int]:
        shapes = [jax.ShapeDtypeStruct((), self.ops[x].dtype) for x in args]
        return self._inline(jax.make_jaxpr(function)(*shapes), args)

    def _inline(self, closed: Any, args: Sequence[int]) -> list[int]:
        jaxpr = closed.jaxpr
        known = dict(
            zip((*jaxpr.constvars, *jaxpr.invars), (*map(self.constant, closed.consts), *args), strict=True)
        )

        def read(atom: Any) -> int:
            is_literal = isinstance(atom, Literal)
            return self.constant(np.asarray(atom.val, atom.aval.dtype)) if is_literal else known[atom]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self._apply(eqn, list(map(read, eqn.invars))), strict=True))
        return list(map(read, jaxpr.outvars))

    def _apply(self, eqn: Any, args: list[int]) -> list[int]:
        name, parameters, dtype = eqn.primitive.name, eqn.params, eqn.outvars[0].aval.dtype
        if name in ("jit", "custom_jvp_call"):
            return self._inline(parameters.get("jaxpr") or parameters["call_jaxpr"], args)
        if (
            AXIS_PARAMETERS & set(parameters)
            or any(jaxprs_in_params(parameters))
            or eqn.outvars[0].aval.shape
        ):
            raise not_elementwise(name)
        source = self.ops[args[-1]].dtype
        if name == "convert_element_type" and source == dtype.name:
            return args
        if all(self.ops[x].name == "constant" for x in args):
            with jax.ensure_compile_time_eval(), jax.default_device(jax.local_devices()[0]):
                values = (np.asarray(self.ops[x].value, self.ops[x].dtype) for x in args)
                return [self.constant(np.asarray(eqn.primitive.bind(*values, **parameters)))]
        if name == "convert_element_type" and dtype == jnp.bool:
            return self.call(lambda x: x != 0, args)
        is_last = name in _COMPARISONS or (name == "convert_element_type" and dtype == jnp.float32)
        if is_last and any(x in self._sums for x in args) and max(map(self._magnitude, args)) <= 2**24:
            return self._apply_to(eqn.primitive, parameters, list(map(self._as_float, args)))
        results = self._rewritten(eqn, args)
        if self.in_float and name in _SUMS and dtype == jnp.int32:
            self._sums[results[0]] = eqn.primitive, args
        return results

    def _apply_to(self, primitive: Any, parameters: dict[str, Any], args: list[int]) -> list[int]:
        return self.call(functools.partial(primitive.bind, **parameters), args)

    def _magnitude(self, index: int) -> float:
        """Of an int32, as far as it is known while tracing."""
        op = self.ops[index]
        if index in self._sums:
            return sum(map(self._magnitude, self._sums[index][1]))
        value = self.operands.get(op.value) if op.name in ("query", "key") else op.value
        return float(np.abs(value, dtype=float).max()) if isinstance(value, np.ndarray | int) else np.inf

    def _as_float(self, index: int) -> int:
        op = self.ops[index]
        if index in self._sums:
            primitive, args = self._sums[index]
            return self._apply_to(primitive, {}, list(map(self._as_float, args)))[0]
        if op.name == "constant":
            return self.constant(np.float32(op.value))
        self.operands[op.value + AS_FLOAT] = self.operands[op.value].astype(np.float32)
        return self.add(Op(op.name, (), "float32", op.value + AS_FLOAT))

    def _rewritten(self, eqn: Any, args: list[int]) -> list[int]:
        name, parameters, dtype = eqn.primitive.name, eqn.params, eqn.outvars[0].aval.dtype
        source = self.ops[args[-1]].dtype
        if dtype == jnp.int32 and (x := self._negated(name, args)) is not None:
            self.operands[ZERO] = np.zeros((1, 1, 1), np.int32)
            zero = self.add(Op("query", (), "int32", ZERO))
            return self.call(lambda x, zero: lax.max(x, zero - x) if name == "abs" else zero - x, [x, zero])
        if rewrite := (_REWRITES_OF_BOOLEANS if source == "bool" else _REWRITES).get(name):
            return self.call(functools.partial(rewrite, **parameters), args)
        return [self.add(Op(name, tuple(args), dtype.name, (eqn.primitive, tuple(parameters.items()))))]

    def _negated(self, name: str, args: list[int]) -> int | None:
        """The argument that this operation negates, if any."""
        values = [self.ops[x].value if self.ops[x].name == "constant" else None for x in args]
        if name == "mul" and -1 in values:
            return args[1 - values.index(-1)]
        return args[-1] if name in ("neg", "abs") or (name == "sub" and values[0] == 0) else None
