"""Runs a kernel written with `persistent.simt` on the CPU, a warp at a time, with a value for each lane.

Warps take turns in a seeded random order, for random stretches. Memory starts as NaN, every access is checked
against its array's bounds and alignment, and a copy lands as late as it may. Only `resident` programs run at
once, so a wait for one that has not started is reported as a deadlock. Only a GPU runs the PTX itself.
"""

import collections
import contextlib
import functools
import inspect
import random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Primitive
from scipy import special

from pallas_kernels.matmul.quantized import widening
from pallas_kernels.persistent import simt
from pallas_kernels.persistent.simt import Pointer

INT, FLOAT, LANE = np.int32, np.float32, np.arange(32, dtype=np.int32)
R, Q = LANE >> 2, LANE & 3
SHARED_START = 1024
BLOCKED = "blocked"

instruction = Primitive("instruction")
instruction.multiple_results = True
instruction.def_abstract_eval(lambda *_, results, **__: [jax.core.ShapedArray((), x) for x in results])


def lanes(x):
    return np.broadcast_to(x, 32)


def unpacked(words, dtype):
    """[lanes, numbers] of float32."""
    return np.stack([lanes(x).astype(INT) for x in words], 1).view(dtype).astype(FLOAT)


def packed(numbers, dtype):
    return list(np.ascontiguousarray(numbers).astype(dtype).view(INT).T)


class Barrier:
    def __init__(self, arrivals):
        self.arrivals, self.pending, self.bytes, self.phase, self.copies = arrivals, arrivals, 0, 0, []

    def try_to_end(self):
        assert self.pending >= 0
        if self.pending == self.bytes == 0:
            for copy in self.copies:
                copy()
            self.pending, self.phase, self.copies = self.arrivals, self.phase + 1, []


class Program:
    def __init__(self, arrays, read_only, shared_bytes):
        self.arrays, self.read_only = arrays, read_only
        self.shared = np.full(shared_bytes, 255, np.uint8)
        self.barriers, self.synced = {}, collections.Counter()


class Warp:
    """Has a method for each of `simt`'s instructions. One that may wait is a generator."""

    def __init__(self, program, number):
        self.program, self.number, self.pieces = program, number, []

    def span(self, place, size, wanted, *, writes=False):
        """The memory, and the indices of the wanted lanes' bytes."""
        wanted = lanes(wanted)
        if isinstance(place, Pointer):  # its high word is the array's number
            [number] = set(lanes(place.high).tolist())
            memory, starts = self.program.arrays[number], lanes(place.low)[wanted] + place.offset
            assert not (writes and number < self.program.read_only)
        else:
            memory, starts = self.program.shared, lanes(place)[wanted] - SHARED_START
        assert ((starts >= 0) & (starts + size <= len(memory)) & (starts % min(size, 16) == 0)).all()
        return memory, starts[:, None] + np.arange(size)

    def thread(self):
        return [self.number * 32 + LANE]

    def warpgroup(self):
        return [INT(self.number // 4)]

    def set_registers(self, count, *, more):
        pass

    def note_address(self, place, array, *, written):
        assert written == (array.number >= self.program.read_only)
        self.store(place, 8, [0, array.number])

    def advance(self, low, high, index, stride):
        return [low + INT(index) * INT(stride), high]

    def load(self, place, size, wanted=True):
        memory, indices = self.span(place, size, wanted)
        found = np.zeros((32, -(-size // 4)), INT)
        found.view(np.uint8)[lanes(wanted), :size] = memory[indices]
        return list(found.T)

    def store(self, place, size, words, wanted=True):
        memory, indices = self.span(place, size, wanted, writes=True)
        memory[indices] = np.stack([lanes(x).astype(INT) for x in words], 1).view(np.uint8)[
            lanes(wanted), :size
        ]

    def floats(self, words, dtype):
        return list(unpacked(words, dtype).T)

    def words(self, numbers, dtype):
        return packed(np.stack([lanes(x) for x in numbers], 1), dtype)

    def widen(self, word, kind, dtype, part):
        if kind == "int4":
            codes = unpacked([word >> 4 * part & 0x000F000F], np.uint16) + widening.offset(kind, dtype)
        else:
            codes = unpacked([word], np.int8 if kind == "int8" else jnp.float8_e4m3fn)[:, 2 * part :][:, :2]
        return packed(codes, dtype)

    def subtract_pairs(self, a, b, dtype):
        return packed(unpacked([a], dtype) - unpacked([b], dtype), dtype)

    def same_halves(self, a, b, half):
        return [a >> 16 * half & 0xFFFF | b >> 16 * half << 16]

    def shuffle(self, x, lane):
        return [lanes(x)[lane & 31]]

    def any_lane(self, condition):
        """Only a wait for tags asks."""
        if found := condition.any():
            yield BLOCKED
        return [found]

    def mma(self, sums, left, right, dtype):
        a = unpacked(left, dtype).reshape(8, 4, 2, 2, 2).transpose(3, 0, 2, 1, 4).reshape(16, 16)
        b = unpacked(right, dtype).reshape(8, 4, 2, 2).transpose(2, 1, 3, 0).reshape(16, 8)
        product = a @ b
        return [FLOAT(x) + product[R + 8 * (i // 2), 2 * Q + i % 2] for i, x in enumerate(sums)]

    def sync(self, threads):
        assert self.number * 32 < threads
        synced, warps = self.program.synced, threads // 32
        end = (synced[threads] // warps + 1) * warps
        synced[threads] += 1
        while synced[threads] < end:
            yield BLOCKED

    def init_barrier(self, barrier, arrivals, wanted):
        self.program.barriers |= {int(x): Barrier(arrivals) for x in lanes(barrier)[wanted]}

    def barrier(self, address):
        [address] = set(lanes(address).tolist())
        return self.program.barriers[address]

    def arrive(self, barrier, wanted, copied_bytes=0):
        self.barrier(barrier).pending -= wanted.sum()
        self.barrier(barrier).bytes += lanes(copied_bytes)[wanted].sum()

    def wait(self, barrier, parity):
        while True:
            if self.barrier(barrier).phase & 1 == lanes(parity)[0]:
                self.barrier(barrier).try_to_end()
            if self.barrier(barrier).phase & 1 != lanes(parity)[0]:
                return
            yield BLOCKED

    def start_copy(self, target, source, size, wanted):
        (shared, into), (memory, indices) = (self.span(x, size, wanted) for x in (target, source))
        shared[into] = 255
        return functools.partial(shared.__setitem__, into, memory[indices])

    def copy_line(self, target, source, size, barrier, wanted):
        size = uniform(size)
        assert size % 16 == 0
        self.barrier(barrier).copies.append(self.start_copy(target, source, size, wanted))
        self.barrier(barrier).bytes -= size * wanted.sum()

    def copy_piece(self, target, source, size, wanted):
        self.pieces.append(self.start_copy(target, source, size, wanted))

    def arrive_after_pieces(self, barrier):
        self.barrier(barrier).copies += self.pieces
        self.barrier(barrier).pending -= 32
        self.pieces = []

    def count(self, counter, wanted):
        [before] = self.load(counter, 4, wanted)
        self.store(counter, 4, [before + 1], wanted)
        return [before]

    def set_if_zero(self, word, value, wanted):
        [before] = self.load(word, 4, wanted)
        self.store(word, 4, [value], wanted & (before == 0))
        return [before]

    def publish(self, counter, wanted):
        self.count(counter, wanted)

    def poll(self, counter, least, wanted, attempts=None):
        while ((seen := self.load(counter, 4, wanted)[0]) < least)[wanted].any() and attempts != 0:
            yield BLOCKED if attempts is None else None
            attempts = attempts and attempts - 1
        return [seen]

    def run(self, jaxpr, *arguments):
        jaxpr, constants = getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(variables):
            return [x.aval.dtype.type(x.val) if isinstance(x, Literal) else values[x] for x in variables]

        for eqn in jaxpr.eqns:
            name, inputs, params = eqn.primitive.name, read(eqn.invars), eqn.params
            if name == "instruction":
                found = params["call"](self, inputs)
                found = (yield from found) if inspect.isgenerator(found) else found
                yield params["name"]
            elif name == "jit":
                found = yield from self.run(params["jaxpr"], *inputs)
            elif name == "cond":
                found = yield from self.run(params["branches"][uniform(inputs[0])], *inputs[1:])
            elif name == "while":
                a, b = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
                found = inputs[b:]
                while uniform((yield from self.run(params["cond_jaxpr"], *inputs[:a], *found))[0]):
                    found = yield from self.run(params["body_jaxpr"], *inputs[a:b], *found)
            elif name == "scan":
                fixed, found = inputs[: -len(eqn.outvars)], inputs[-len(eqn.outvars) :]
                for _ in range(params["length"]):
                    found = yield from self.run(params["jaxpr"], *fixed, *found)
            else:
                found = [np.asarray(ARITHMETIC[name](*inputs)).astype(eqn.outvars[0].aval.dtype)[()]]
            values.update(zip(eqn.outvars, found or (), strict=True))
        return read(jaxpr.outvars)


def uniform(x):
    assert (x == lanes(x)[0]).all(), "a warp diverges"
    return int(lanes(x)[0])


ARITHMETIC = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "square": np.square},
    **{"max": np.maximum, "min": np.minimum, "exp": np.exp, "exp2": np.exp2, "log": np.log, "tanh": np.tanh},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "shift_left": np.left_shift},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal},
    **{"shift_right_arithmetic": np.right_shift, "div": np.divide, "erf": special.erf, "ne": np.not_equal},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, a, b: np.where(which, b, a),
    "convert_element_type": lambda x: x,
}


def twin(name):
    """Binds an instruction, with as many results as the method gives."""

    def bind(*arguments, **options):
        leaves, tree = jax.tree.flatten(arguments)
        traced = [i for i, x in enumerate(leaves) if isinstance(x, jax.Array)]

        def call(warp, values):
            given = dict(zip(traced, values, strict=True))
            return getattr(warp, name)(
                *tree.unflatten(given.get(i, x) for i, x in enumerate(leaves)), **options
            )

        results = RESULTS.get(name, lambda *_: [])(*arguments)
        found = instruction.bind(*(leaves[i] for i in traced), name=name, call=call, results=tuple(results))
        return found if name in LISTS else found[0] if found else None

    return bind


LISTS = {
    "advance": lambda *_: [INT] * 2,
    "load": lambda place, size, *_: [INT] * -(-size // 4),
    "floats": lambda words, dtype: [FLOAT] * (len(words) * 4 // jnp.dtype(dtype).itemsize),
    "words": lambda numbers, dtype: [INT] * (len(numbers) * jnp.dtype(dtype).itemsize // 4),
    "mma": lambda *_: [FLOAT] * 4,
}
RESULTS = LISTS | {"shuffle": lambda x, _: [x.dtype], "any_lane": lambda _: [np.bool]}
for _name in (
    "thread",
    "warpgroup",
    "widen",
    "subtract_pairs",
    "same_halves",
    "count",
    "set_if_zero",
    "poll",
):
    RESULTS[_name] = lambda *_: [INT]


class Handle:
    def __init__(self, number, array):
        self.number, self.shape, self.dtype = number, array.shape, array.dtype


def launch(resident, seed, body, read, written, programs, warpgroups, shared_bytes):
    arrays, tree = jax.tree.flatten((read, written))
    read_only, handles = len(jax.tree.leaves(read)), [Handle(i, x) for i, x in enumerate(arrays)]
    jaxpr = jax.make_jaxpr(lambda shared: body(*tree.unflatten(handles), shared))(INT(0))

    def emulate(*given):
        given, rng = [np.array(x) for x in given], random.Random(seed)
        idle = 0  # rounds in which no warp got on
        memory, waiting, running = [x.reshape(-1).view(np.uint8) for x in given], programs, {}
        while waiting or running:
            while waiting and len(set(running.values())) < (resident or programs):
                program, waiting = Program(memory, read_only, shared_bytes), waiting - 1
                running |= {
                    Warp(program, i).run(jaxpr, INT(SHARED_START)): program for i in range(4 * warpgroups)
                }
            idle += 1
            assert idle < 100, "deadlock"
            for warp in rng.sample(list(running), len(running)):
                for _ in range(rng.choice((1, 30, 1000))):
                    if (event := next(warp, "ended")) in ("store", "arrive", "ended"):
                        idle = 0
                    if event == "ended":
                        del running[warp]
                    if event in ("ended", BLOCKED):
                        break
        return given[read_only:]

    with_any_numbers = np.errstate(all="ignore")(emulate)  # lanes without work compute on anything
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays[read_only:]]
    return jax.tree.structure(written).unflatten(jax.pure_callback(with_any_numbers, types, *arrays))


@contextlib.contextmanager
def in_place(resident=None, seed=0):
    twins = {name: twin(name) for name in vars(Warp) if hasattr(simt, name) and name[0] != "_"}
    with mock.patch.multiple(simt, launch=functools.partial(launch, resident, seed), **twins):
        yield
