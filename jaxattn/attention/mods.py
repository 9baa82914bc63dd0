"""Makes a kernel's program and its operands of a user's `score_mod` and `mask_mod`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from jaxattn.attention.mod_lowering import AS_FLOAT, Builder
from jaxattn.attention.mod_tracing import Node, argument, compute, trace
from jaxattn.errors import InputError
from pallas_kernels.common import block_map
from pallas_kernels.common.contract import Masks, Options
from pallas_kernels.common.mods import Op, Program

AXES = ("batch", "head", "query", "key")

type ScoreMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], Any]
type MaskMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], Any]


def lower(
    score_mod: Any, mask_mod: Any, scores: tuple[int, int, int, int], offset: jax.Array | None
) -> tuple[Program, dict[str, jax.Array] | None]:
    """`scores` is (batch, heads, queries, keys)."""
    if score_mod is None and mask_mod is None:
        return Program(), None
    arguments = {name: argument(name) for name in ("score", *AXES)}
    score, batch, head, row, key = arguments.values()
    query = (
        row
        if offset is None
        else trace(lambda batch, row: (offset[batch] if offset.ndim else offset) + row, batch, row)[0]
    )
    new_score = _trace_user("score_mod", score_mod, jnp.floating, score, batch, head, query, key)
    visible = _trace_user("mask_mod", mask_mod, jnp.bool, batch, head, query, key)
    program, operands = _Lowering(scores, arguments, in_float=True).lower(new_score, visible)
    if any(name + AS_FLOAT in operands for name in operands):  # a kernel would have to load both
        return _Lowering(scores, arguments, in_float=False).lower(new_score, visible)
    return program, operands


def with_mod_blocks(masks: Masks, options: Options, queries: int, keys: int) -> Masks:
    """Finds the blocks that `mask_mod` hides: while tracing, unless it depends on a traced value."""
    if options.mods.mask is None or masks.mods is None or masks.mod_blocks is not None:
        return masks
    used = {name: masks.mods[name] for name in options.mods.operand_names(options.mods.mask)}
    analyse = functools.partial(block_map.of_mask_mod, options.mods, queries, keys)
    if any(isinstance(x, jax.core.Tracer) for x in used.values()):
        return masks._replace(mod_blocks=analyse(jax.lax.stop_gradient(used)))
    with _now():
        kinds: Any = np.asarray(analyse(used))
    return masks._replace(mod_blocks=kinds)


@contextlib.contextmanager
def _now() -> Iterator[None]:
    """Computes on a device that is here, whatever is being traced and for whichever mesh."""
    with (
        jax.ensure_compile_time_eval(),
        jax.sharding.use_abstract_mesh(AbstractMesh((), ())),
        jax.default_device(jax.local_devices()[0]),
    ):
        yield


def _trace_user(name: str, function: Any, kind: Any, *args: Node) -> Node | None:
    if function is None:
        return None
    signature = f"({'score, ' * (name == 'score_mod')}batch, head, query_index, key_index)"
    if not callable(function):
        raise InputError(f"{name} is a {type(function).__name__}; pass a function of {signature}.")

    def checked(*scalars: jax.Array) -> jax.Array:
        result = function(*scalars)
        wanted = "one float" if kind == jnp.floating else "one boolean, True where the key is visible"
        if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float):
            raise InputError(f"{name} returned a {type(result).__name__}; return {wanted}.")
        if (result := jnp.asarray(result)).shape or not jnp.issubdtype(result.dtype, kind):
            raise InputError(
                f"{name} returned {result.dtype}{list(result.shape)} for one score; return {wanted}."
            )
        return result.astype(jnp.float32) if kind == jnp.floating else result

    try:
        return trace(checked, *args)[0]
    except InputError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"{name} failed on the traced scalars {signature}. It must be elementwise jax.numpy: use "
            f"jnp.where and & in place of `if` and `and`, and index JAX arrays, not NumPy's. ({error})"
        ) from error


class _Lowering:
    def __init__(self, scores: Sequence[int], arguments: dict[str, Node], *, in_float: bool) -> None:
        self.sizes, self.arguments = dict(zip(AXES, scores, strict=True)), arguments
        self.builder = Builder(in_float=in_float)
        self.operands = self.builder.operands
        self.leaves = {self.arguments["score"]: self.builder.add(Op("score", (), "float32"))}

    def lower(self, score: Node | None, mask: Node | None) -> tuple[Program, dict[str, jax.Array]]:
        """The program, and the operands that it uses."""
        program = self._program(score, mask)
        partials = (x for _, x in program.partials)
        used = program.operand_names(program.score, program.slope, program.mask, *partials)
        return program, {name: x for name, x in self.operands.items() if name in used}

    def _program(self, score: Node | None, mask: Node | None) -> Program:
        mask_op = None if mask is None else self._op(mask)
        if score is None:
            return Program(tuple(self.builder.ops), mask=mask_op)
        score_op, slope = self._op(score), self._op(score, by=self.arguments["score"])
        used = Program(tuple(self.builder.ops)).needs(score_op)
        partials = tuple(
            (leaf, self._op(score, by=node))
            for node, leaf in list(self.leaves.items())[1:]
            if self.builder.ops[leaf] in used and jnp.issubdtype(node.aval.dtype, jnp.floating)
        )
        is_additive = slope == self.builder.constant(np.float32(1))
        return Program(tuple(self.builder.ops), score_op, None if is_additive else slope, mask_op, partials)

    def _op(self, node: Node, by: Node | None = None) -> int:
        """The operation that gives `node`, or its derivative `by` a leaf."""
        self._find_leaves(node, set())
        nodes = list(self.leaves)

        def value(*leaves: jax.Array) -> jax.Array:
            return jnp.asarray(
                compute(node, {x: y.astype(x.aval.dtype) for x, y in zip(nodes, leaves, strict=True)})
            )

        def derivative(*leaves: jax.Array) -> jax.Array:
            at = nodes.index(by or node)
            one = np.ones((), leaves[at].dtype)
            return jax.jvp(lambda x: value(*leaves[:at], x, *leaves[at + 1 :]), [leaves[at]], [one])[1]

        return self.builder.call(value if by is None else derivative, list(self.leaves.values()))[0]

    def _find_leaves(self, node: Node, seen: set[Node]) -> None:
        if node in self.leaves or node in seen:
            return
        seen.add(node)
        queries, keys = self.sizes["query"], self.sizes["key"]
        if node.is_entry:
            self._lift(node, "table", node.inputs[0], 1, self._op(node.inputs[1]))
        elif node.by_distance:  # entry i is its value at query i - (keys - 1) and key 0
            [index] = trace(
                lambda row, key: row + (keys - 1) - key, self.arguments["query"], self.arguments["key"]
            )
            self._lift(node, "table", node, queries + keys - 1, self._op(index), first=1 - keys)
        elif node.on_tile:
            for x in node.inputs:
                self._find_leaves(x, seen)
        elif "key" in node.needs:
            self._lift(node, "key", node, keys)
        elif node.needs or node.aval.shape:
            self._lift(node, "query", node, queries if "query" in node.needs else 1)

    def _lift(self, leaf: Node, kind: str, source: Node, length: int, *args: int, first: int = 0) -> None:
        """Computes `source` for each batch row, head and `length` positions, as the operand of `leaf`."""
        dtype = source.aval.dtype
        if dtype.itemsize <= 4:
            dtype = jnp.dtype(jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32)

        def one(batch: jax.Array, head: jax.Array, position: jax.Array) -> jax.Array:
            at = batch, head, position + first, position if kind == "key" else np.int32(0)
            values = dict(zip(list(self.arguments.values())[1:], at, strict=True))
            return jnp.asarray(compute(source, values)).astype(dtype)

        def all_values() -> Any:
            sizes = [self.sizes[axis] if axis in source.needs else 1 for axis in ("batch", "head")]
            mapped = jax.vmap(jax.vmap(jax.vmap(one, (None, None, 0)), (None, 0, None)), (0, None, None))
            return mapped(*(jnp.arange(size, dtype=jnp.int32) for size in (*sizes, length))).reshape(
                *sizes, -1
            )

        name = f"{kind}{len(self.operands)}"
        if "tracer" in source.needs:
            self.operands[name] = all_values()
        else:
            with _now():
                self.operands[name] = jax.device_get(all_values())
        self.leaves[leaf] = self.builder.add(Op(kind, args, dtype.name, name))
