"""The most bytes that a traced program holds at once on one device, by a simple model of XLA.

Calls are inlined, and dead code is dropped. Elementwise operations fuse into their readers, so their results
take no memory. The rest runs in the order of the trace, and an array is freed after its last reader.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

_CALLS = {"jit", "closed_call", "remat2", "shard_map", *(f"custom_{x}_call" for x in ("jvp", "vjp", "vmap"))}
_LOOPS = {"scan", "while", "cond"}
_VIEWS = {"reshape", "squeeze", "transpose", "pvary", "name", "stop_gradient", "copy", "freeze"}
_IN_PLACE = {"psum", "psum_invariant", "optimization_barrier", "new_ref", *_LOOPS}
# These read and write arrays in memory, as does whatever holds a program of its own, such as a kernel.
_UNFUSED = {
    *("dot_general", "ragged_dot_general", "triton_kernel_call", "sort", "top_k", "cumsum"),
    *("all_gather", "all_gather_invariant", "all_to_all", "reduce_scatter", "ppermute", *_IN_PLACE),
}
_FUSION_ROOTS = ("reduce", "arg", "scatter", "dynamic_update_slice")
_UPDATES = ("add", "scatter", "dynamic_update_slice")  # these fuse, and may also write in place


@dataclasses.dataclass(eq=False)
class _Array:
    size: float
    """Its bytes on one device."""
    is_given: bool = False
    """It lies in the caller's memory."""


@dataclasses.dataclass(eq=False)
class _Operation:
    name: str
    reads: list[_Array]
    writes: list[_Array]
    fuses: bool
    has_effects: bool
    scratch: float


def peak_bytes(jaxpr: Jaxpr, sizes: Sequence[float] | None = None) -> float:
    """Beyond the arguments, which its results overwrite. `sizes` are those of one device's parts of them."""
    operations: list[_Operation] = []
    arguments = [_Array(size, is_given=True) for size in sizes or map(_bytes, jaxpr.invars)]
    results = _inline(jaxpr, arguments, operations)
    for result in results:
        result.is_given = True
    return _peak(_scheduled(_fused(operations)))


def _bytes(variable: Any) -> int:
    aval = variable.aval
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def _inline(jaxpr: Jaxpr, arguments: list[_Array], operations: list[_Operation]) -> list[_Array]:
    """Append the program's operations, and return its results."""
    arrays = dict(zip(jaxpr.invars, arguments, strict=True))

    def find(variables: Sequence[Any]) -> list[_Array]:
        return [_Array(0) if isinstance(x, Literal) or x not in arrays else arrays[x] for x in variables]

    for equation in jaxpr.eqns:
        name, reads = equation.primitive.name, find(equation.invars)
        only_combines = name == "reduce" or name.startswith("scatter")
        inner = [] if only_combines else list(jaxprs_in_params(equation.params))
        if name in _VIEWS:
            writes = reads
        elif name in _CALLS or (name == "scan" and equation.params["length"] == 1):  # XLA drops such a loop
            writes = _inline(inner[0], reads, operations)
        elif platforms := equation.params.get("branches_platforms"):
            branches = (x for x, its in zip(inner, platforms, strict=True) if its is None or "cuda" in its)
            writes = _inline(next(branches), reads[1:], operations)
        else:
            # Outside shard_map shapes are global, and a result is split as its operands are.
            operands: Any = zip(equation.invars, reads, strict=True)
            share = min((x.size / _bytes(its) for its, x in operands if x.size and its.aval.ndim), default=1)
            writes = [_Array(share * _bytes(x)) for x in equation.outvars]
            scratch = max(map(peak_bytes, inner)) if name in _LOOPS else 0
            fuses = not inner and name not in _UNFUSED
            operations.append(_Operation(name, reads, writes, fuses, bool(equation.effects), scratch))
        arrays.update(zip(equation.outvars, writes, strict=True))
    return find(jaxpr.outvars)


def _fused(operations: list[_Operation]) -> list[_Operation]:
    """Those that write to memory, each with the arrays in memory that it reads."""
    readers: dict[_Array, list[_Operation]] = collections.defaultdict(list)
    needed = []
    for operation in reversed(operations):
        if operation.has_effects or any(x.is_given or x in readers for x in operation.writes):
            needed.append(operation)
            for x in set(operation.reads):
                readers[x].append(operation)
    sources: dict[_Array, list[_Array]] = {}
    kept = []
    for operation in reversed(needed):
        operation.reads = list(dict.fromkeys(y for x in operation.reads for y in sources.get(x, [x])))
        for x in operation.writes:
            if _fuses_into(operation, x, readers[x]):
                sources[x] = operation.reads
        operation.writes = [x for x in operation.writes if x not in sources]
        if operation.writes or operation.has_effects:
            kept.append(operation)
    return kept


def _fuses_into(writer: _Operation, array: _Array, readers: list[_Operation]) -> bool:
    if array.is_given or writer.name.startswith(_FUSION_ROOTS) or not all(x.fuses for x in readers):
        return False
    if writer.name == "dot_general":  # cuBLAS adds to a sum, or adds a bias, as it writes
        return [x.name for x in readers] == ["add"]
    # Each of several readers would compute it again, which pays only if that reads no more.
    return writer.fuses and (len(readers) < 2 or _own(writer.reads) <= 1.1 * array.size)


def _own(arrays: Sequence[_Array]) -> float:
    return sum(x.size for x in arrays if not x.is_given)


def _scheduled(operations: list[_Operation]) -> list[_Operation]:
    """A fusion that frees as much as it takes runs as early as it can, and a reduce-scatter as late."""
    last_reader = {x: operation for operation in operations for x in operation.reads}
    first_read = {x: turn for turn, operation in reversed([*enumerate(operations)]) for x in operation.reads}
    written: dict[_Array, int] = {}
    read: dict[_Array, int] = {}
    turns = {}
    for turn, operation in enumerate(operations):
        freed = [x for x in operation.reads if last_reader[x] is operation and not x.is_given]
        if operation.fuses and _own(freed) >= _own(operation.writes):
            turn = max([0, *(written.get(x, 0) for x in operation.reads), *(read.get(x, 0) for x in freed)])
        elif operation.name == "reduce_scatter":
            turn = first_read.get(operation.writes[0], turn)
        turns[operation] = turn
        written |= dict.fromkeys(operation.writes, turn)
        read |= {x: max(turn, read.get(x, 0)) for x in operation.reads}
    return sorted(operations, key=turns.__getitem__)


def _peak(operations: list[_Operation]) -> float:
    last_user = {x: operation for operation in operations for x in (*operation.writes, *operation.reads)}
    live = peak = 0.0
    for operation in operations:
        freed = [x for x in operation.reads if last_user[x] is operation and not x.is_given]
        new = collections.Counter(x.size for x in operation.writes if not x.is_given)
        if operation.name in _IN_PLACE or operation.name.startswith(_UPDATES):
            new -= collections.Counter(x.size for x in freed)
        peak = max(peak, live + sum(new.elements()) + operation.scratch)
        live += _own([x for x in operation.writes if last_user[x] is not operation]) - _own(freed)
    return peak
