"""The kernel's instructions. Its code is that of one thread: every value is a JAX scalar.

A word is an int32 of any meaning. Loops and branches must be the same for a whole warp; what only some
threads do is `wanted`. tests/kernels/simt_emulator.py runs these functions on a CPU.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common import jax_internals
from pallas_kernels.common.masking import Index
from pallas_kernels.matmul.quantized import Kind, widening
from pallas_kernels.mosaic import launching
from pallas_kernels.mosaic.refs import READ_ONLY, Ref, updatable, updated

type Scalar = Any
type Place = Pointer | Index  # in global memory, or an address in shared memory

LANES, WARPGROUP = 32, 128
_SCALAR = plgpu.Layout.WG_SPLAT(())
_INT, _FLOAT = jnp.int32, jnp.float32


class Pointer(NamedTuple):
    """An address in global memory, `offset` bytes past that of its two words."""

    low: Scalar
    high: Scalar
    offset: int = 0

    def __add__(self, offset: int) -> "Pointer":  # type: ignore[override]
        return self._replace(offset=self.offset + offset)

    def at(self, index: Index, stride: int) -> "Pointer":
        return Pointer(*advance(self.low, self.high, index, stride), self.offset)  # type: ignore[call-arg]


def launch(
    body: Callable[..., None], read: Any, written: Any, programs: int, warpgroups: int, shared_bytes: int
) -> Any:
    """Returns `written` as the kernel leaves it. `body` takes both, and the address of shared memory."""

    def persistent_decode(operands: tuple[Any, Any], shared: Ref) -> None:
        def address(_: Any, memory: Any) -> Any:
            return mgpu.FragmentedArray.splat(jax_internals.shared_address(memory), (), is_signed=True)

        result = plgpu.ShapeDtypeStruct((), _INT, layout=_SCALAR)
        body(
            *operands,
            plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=result)(address)(shared),
        )

    refs = updatable(written)
    shared = plgpu.SMEM((shared_bytes,), jnp.int8)
    launching.launch(persistent_decode, (), shared, programs, warpgroups)((read, refs))
    return updated(refs)


def thread() -> Scalar:
    """Not pure, or all that follows from it would be hoisted out of the loop over layers, and spill."""
    return _ptx("mov.u32 $0, %tid.x;", [], [_INT])[0]


def warpgroup() -> Scalar:
    return lax.axis_index("warpgroup")


def set_registers(count: int, *, more: bool) -> None:
    plgpu.set_max_registers(count, action="increase" if more else "decrease")


def note_address(place: Index, array: Ref, *, written: bool) -> None:
    """Stores where an array of the kernel starts, as two words in shared memory."""

    def emit(_: Any, place: Any, memory: Any) -> None:
        operands = place.registers.item(), jax_internals.memref_ptr(memory)
        jax_internals.inline_ptx("st.shared.b64 [$0], $1;", *operands)

    plgpu.inline_mgpu(arg_types=(_SCALAR, plgpu.RefType() if written else READ_ONLY))(emit)(place, array)


def advance(low: Scalar, high: Scalar, index: Index, stride: int) -> list[Scalar]:
    code = f".reg .b64 p; mov.b64 p, {{$2, $3}}; mad.wide.s32 p, $4, {stride}, p; mov.b64 {{$0, $1}}, p;"
    return _ptx(code, [low, high, index], [_INT] * 2, pure=True)


def load(place: Place, size: int, wanted: Scalar = True) -> list[Scalar]:
    """The words of 1 to 16 bytes, or 0. In global memory, all programs agree on each word's history."""
    count = -(-size // 4)
    space, start, address, operands = _addressed(place, count + 1)
    start += "".join(f"mov.b32 ${i}, 0;" for i in range(count))
    code = f"@${count} ld.{space}{_type(size)} {_list(0, count)}, {address};"
    return _ptx(start + code, [jnp.bool(wanted), *operands], [_INT] * count)


def store(place: Place, size: int, words: Sequence[Scalar], wanted: Scalar = True) -> None:
    space, start, address, operands = _addressed(place, 1 + len(words))
    code = f"@$0 st.{space}{_type(size)} {address}, {_list(1, len(words))};"
    _ptx(start + code, [jnp.bool(wanted), *words, *operands])


def floats(words: Sequence[Scalar], dtype: DTypeLike) -> list[Scalar]:
    """The numbers in them, as float32."""
    if dtype == jnp.float16:
        code = ".reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b;"
        return [x for word in words for x in _ptx(code, [word], [_FLOAT] * 2, pure=True)]
    if dtype == jnp.bfloat16:
        words = [x for word in words for x in (word << 16, word & -(2**16))]
    return [_ptx("mov.b32 $0, $1;", [word], [_FLOAT], pure=True)[0] for word in words]


def words(numbers: Sequence[Scalar], dtype: DTypeLike) -> list[Scalar]:
    """float32 numbers, rounded to `dtype`. Those of 16 bits come in pairs."""
    if dtype == jnp.float32:
        return [_ptx("mov.b32 $0, $1;", [x], [_INT], pure=True)[0] for x in numbers]
    code, pairs = f"cvt.rn.{_name(dtype)}x2.f32 $0, $2, $1;", zip(numbers[::2], numbers[1::2], strict=True)
    return [_ptx(code, pair, [_INT], pure=True)[0] for pair in pairs]


def widen(word: Scalar, kind: Kind, dtype: DTypeLike, part: int) -> Scalar:
    """A pair of 16-bit floats from a word of codes; see `widening.pair_code`."""
    return _ptx(widening.pair_code(kind, dtype, part), [word], [_INT], pure=True)[0]


def subtract_pairs(a: Scalar, b: Scalar, dtype: DTypeLike) -> Scalar:
    return _ptx(f"sub.rn.{_name(dtype)}x2 $0, $1, $2;", [a, b], [_INT], pure=True)[0]


def same_halves(a: Scalar, b: Scalar, half: int) -> Scalar:
    """That half of `a`, and above it that of `b`."""
    return _ptx(f"prmt.b32 $0, $1, $2, {0x7632 if half else 0x5410};", [a, b], [_INT], pure=True)[0]


def shuffle(x: Scalar, lane: Index) -> Scalar:
    """The `x` of that lane of the warp."""
    return _ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", [x, lane], [x.dtype])[0]


def any_lane(condition: Scalar) -> Scalar:
    return _ptx("vote.sync.any.pred $0, $1, -1;", [condition], [jnp.bool])[0]


def mma(sums: Sequence[Scalar], left: Sequence[Scalar], right: Sequence[Scalar], dtype: DTypeLike) -> Any:
    """A warp's [16, 8] `sums` plus [16, 16] times [16, 8].

    Lane 4r + q has, of `sums`, columns 2q and 2q + 1 of row r and then of row r + 8. Of `left` it has the
    same, and then both 8 columns on. Of `right` it has rows 2q and 2q + 1 of column r, and then 8 rows on.
    """
    code = f"mma.sync.aligned.m16n8k16.row.col.f32.{_name(dtype)}.{_name(dtype)}.f32 "
    code += f"{_list(0, 4)}, {_list(4, 4)}, {_list(8, 2)}, {_list(10, 4)};"
    return _ptx(code, [*left, *right, *map(_FLOAT, sums)], [_FLOAT] * 4)


def sync(threads: int) -> None:
    """Waits for the program's first so many threads."""
    _ptx(f"bar.sync {8 + threads // WARPGROUP}, {threads};", [])  # Mosaic has the first few barriers


def init_barrier(barrier: Index, arrivals: int, wanted: Scalar) -> None:
    code = f"@$1 mbarrier.init.shared::cta.b64 [$0], {arrivals}; fence.proxy.async.shared::cta;"
    _ptx(code, [barrier, wanted])


def arrive(barrier: Index, wanted: Scalar, copied_bytes: Index | None = None) -> None:
    """After all lanes of the warp. The phase then also awaits so many bytes of `copy_line`."""
    kind, count = ("", "") if copied_bytes is None else (".expect_tx", ", $2")
    code = f"bar.warp.sync -1; @$1 mbarrier.arrive{kind}.shared::cta.b64 _, [$0]{count};"
    _ptx(code, [barrier, wanted, *([] if copied_bytes is None else [copied_bytes])])


def wait(barrier: Index, parity: Index) -> None:
    """For the latest phase of that parity. A new barrier counts as having ended an odd one."""
    attempt = "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
    _ptx(f".reg .pred done; AGAIN: {attempt} @!done bra AGAIN;", [barrier, parity])


def copy_line(target: Index, source: Pointer, size: Index, barrier: Index, wanted: Scalar) -> None:
    """By TMA, of bytes that are read only once."""
    _, code, address, operands = _addressed(source, 4)
    code += ".reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0;"
    code += "@$3 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
    code += f" [$0], {address}, $1, [$2], once;"
    _ptx(code, [target, size, barrier, wanted, *operands])


def copy_piece(target: Index, source: Pointer, size: int, wanted: Scalar) -> None:
    """Of 8 or 16 bytes. `arrive_after_pieces` says when they are there."""
    _, start, address, operands = _addressed(source, 2)
    code = f"@$1 cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], {address}, {size};"
    _ptx(start + code, [target, wanted, *operands])


def arrive_after_pieces(barrier: Index) -> None:
    _ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", [barrier])


def count(counter: Pointer, wanted: Scalar) -> Scalar:
    """Adds 1, and returns what was there."""
    _, start, address, operands = _addressed(counter, 2)
    code = f"mov.b32 $0, 0; @$1 atom.relaxed.gpu.global.add.s32 $0, {address}, 1;"
    return _ptx(start + code, [wanted, *operands], [_INT])[0]


def set_if_zero(word: Pointer, value: Scalar, wanted: Scalar) -> Scalar:
    """Returns what was there."""
    _, start, address, operands = _addressed(word, 3)
    code = f"mov.b32 $0, 0; @$1 atom.relaxed.gpu.global.cas.b32 $0, {address}, 0, $2;"
    return _ptx(start + code, [wanted, value, *operands], [_INT])[0]


def publish(counter: Pointer, wanted: Scalar) -> None:
    """Adds 1. Whoever then polls that sum sees what was written before."""
    _, start, address, operands = _addressed(counter, 1)
    _ptx(f"{start} @$0 red.release.gpu.global.add.s32 {address}, 1;", [wanted, *operands])


def poll(counter: Pointer, least: Index, wanted: Scalar, attempts: int | None = None) -> Scalar:
    """Reads it until it has reached `least`, and returns what it saw last."""
    _, start, address, operands = _addressed(counter, 3)
    patience = "sub.s32 left, left, 1; setp.gt.and.s32 more, left, 0, more;" if attempts else ""
    code = f""".reg .pred more; .reg .b32 seen, left; mov.b32 seen, 0; mov.b32 left, {attempts or 0};
        @!$1 bra DONE;
        AGAIN: ld.acquire.gpu.global.s32 seen, {address}; setp.lt.s32 more, seen, $2; {patience}
        @more bra AGAIN;
        DONE: mov.b32 $0, seen;"""
    return _ptx(start + code, [wanted, least, *operands], [_INT])[0]


def _ptx(code: str, operands: Sequence[Scalar], results: Sequence[Any] = (), *, pure: bool = False) -> Any:
    """The results are $0 and up, and the operands follow them."""
    values = [np.int32(x) if isinstance(x, int) else x for x in operands]
    return _inline(code, len(values), tuple(results), pure)(*values)


@functools.cache
def _inline(code: str, operands: int, results: tuple[Any, ...], pure: bool) -> Callable[..., Any]:
    def emit(_: Any, *values: Any) -> list[Any]:
        found = jax_internals.inline_ptx(
            f"{{ {code} }}",
            *(x.registers.item() for x in values),
            result_types=[jax_internals.dtype_to_ir_type(jnp.dtype(x)) for x in results],
            has_side_effects=not pure,
            convergent=not pure,
        )
        return [
            mgpu.FragmentedArray.splat(x, (), is_signed=None if dtype == _FLOAT else dtype == _INT)
            for x, dtype in zip(found or (), results, strict=True)
        ]

    types = [plgpu.ShapeDtypeStruct((), x, layout=_SCALAR) for x in results]
    return plgpu.inline_mgpu(arg_types=(_SCALAR,) * operands, return_type=types)(emit)


def _addressed(place: Place, first: int) -> tuple[str, str, str, list[Scalar]]:
    """Its order and state space, code to run first, its name, and their operands, from `$first` on."""
    if isinstance(place, Pointer):
        start = f".reg .b64 p; mov.b64 p, {_list(first, 2)};"
        return "relaxed.gpu.global", start, f"[p + {place.offset}]", [place.low, place.high]
    return "shared", "", f"[${first}]", [place]


def _type(size: int) -> str:
    return f".u{8 * size}" if size <= 4 else f".v{size // 4}.b32"


def _list(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _name(dtype: DTypeLike) -> str:
    return "bf16" if dtype == jnp.bfloat16 else "f16"
