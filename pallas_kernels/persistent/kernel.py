"""One token through many layers in one kernel, after Hazy Research's "no bubbles" design.

Between two kernels the memory idles. Here a program stays on each multiprocessor, and its producer warp
fetches weights in the order of their use, whatever the two consumer warpgroups are waiting for. Those take a
layer in five phases: the projection, attention, its output, and the MLP's two products. Each needs all of the
one before, and gets it from a workspace that stays in L2: as a `Tagged` vector, or after a barrier.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common.activations import ACTIVATIONS
from pallas_kernels.common.masking import MAX_POSITION, Index
from pallas_kernels.matmul.quantized import Quantized
from pallas_kernels.persistent import Layer, Setting, Token, attention, memory, products, simt
from pallas_kernels.persistent.attention import Attention
from pallas_kernels.persistent.grid import CONTROL_BYTES, THREADS, WARPS, Grid, across_lanes, position
from pallas_kernels.persistent.memory import POINTER, VECTOR, Array, Tagged
from pallas_kernels.persistent.products import HALF, Product, Ring, loop, total
from pallas_kernels.persistent.simt import WARPGROUP, Scalar

SHARED_BYTES = 227 * 1024 - 1024  # Mosaic keeps a little
MOST_ARRAYS = 500  # before CUDA 12.1, a kernel's arguments had 4 KiB
_F32 = jnp.dtype(jnp.float32)


class Workspace(NamedTuple):
    control: Any
    stream: Any
    projected: Any
    parts: Any
    lses: Any
    inner: Any


def run_layers(
    stream: jax.Array, token: Token, layers: list[Layer], setting: Setting
) -> tuple[jax.Array, list[tuple[jax.Array, jax.Array]]]:
    """The float32 `stream` [width] after the layers, and their caches with the token's keys and values."""
    launches = math.ceil(len(layers) / (MOST_ARRAYS // len(jax.tree.leaves(layers[0]))))
    caches = []
    for numbers in itertools.batched(range(len(layers)), math.ceil(len(layers) / launches)):
        own = slice(numbers[0], numbers[-1] + 1)
        part = dataclasses.replace(setting, scales=setting.scales[own], windows=setting.windows[own])
        stream, written = _launch(stream, token, layers[own], part)
        caches += written
    return stream, caches


@functools.partial(jax.jit, static_argnames="setting")
def _launch(stream: jax.Array, token: Token, layers: list[Layer], setting: Setting) -> tuple[jax.Array, Any]:
    return _Kernel(layers, setting)(stream, token)


class _Kernel:
    def __init__(self, layers: list[Layer], setting: Setting) -> None:
        self.layers, self.setting, first = layers, setting, layers[0]
        self.dtype, (kv_heads, size) = first.keys.dtype, first.keys.shape[2:]
        matrices = [x.matrix for x in (first.qkv, first.output, first.up, first.down)]
        (projected, self.width), (_, attended), (up, _), (_, inner) = (x.shape for x in matrices)
        self.gated, self.programs = up > inner, setting.hardware.multiprocessors
        splits = min(max(self.programs // kv_heads, 1), attention.MOST_SPLITS)
        self.vectors = Workspace(
            control=((CONTROL_BYTES // 4,), _F32),
            stream=((self.width,), _F32),
            projected=((projected,), _F32),
            parts=((splits, attended), self.dtype),
            lses=((splits, attended // size), _F32),
            inner=((inner,), self.dtype),
        )
        self.offsets = _offsets([math.prod(shape) * dtype.itemsize for shape, dtype in self.vectors])
        # In the table, the token's arrays have a row. A layer's ends with its window and its scale.
        self.row_bytes = POINTER * (len(jax.tree.leaves(first)) + 1)
        inputs = max(
            2 * max(self.width, attended, inner), attention.shared_bytes(attended // size // kv_heads, size)
        )
        self.places = _offsets([8, self.row_bytes * (1 + len(layers)), inputs, products.SUMS_BYTES])
        scales = [x.scales.dtype.itemsize for x in matrices if isinstance(x, Quantized)]
        ring = Ring(0, 0, max(scales, default=0))
        self.ring = dataclasses.replace(ring, stages=(SHARED_BYTES - self.places[-1]) // ring.stage_bytes)

    def __call__(self, stream: jax.Array, token: Token) -> tuple[jax.Array, Any]:
        first = self.offsets[1] // 4
        workspace = jnp.pad(
            (stream.view(jnp.int32) & -2).view(_F32), (first, self.offsets[-1] // 4 - first - self.width)
        )
        read = token, [layer._replace(keys=None, values=None) for layer in self.layers]
        written = workspace, [(layer.keys, layer.values) for layer in self.layers]
        workspace, caches = simt.launch(self.body, read, written, self.programs, 3, SHARED_BYTES)
        return workspace[first : first + self.width], caches

    def body(self, read: Any, written: Any, shared: Index) -> None:
        (token, layers), (workspace, caches) = read, written
        scratch, table, x, sums, stages = (shared + place for place in self.places)
        layers = [own._replace(keys=k, values=v) for own, (k, v) in zip(layers, caches, strict=True)]
        ring = dataclasses.replace(self.ring, start=stages)
        mutable = set(map(id, jax.tree.leaves(written)))

        @pl.when(simt.warpgroup() == 0)
        def _() -> None:
            for row, arrays in enumerate([(workspace, token), *layers]):
                for i, array in enumerate(jax.tree.leaves(arrays)):
                    place = table + (row * self.row_bytes + i * POINTER)
                    simt.note_address(place, array, written=id(array) in mutable)
            for row, (window, scale) in enumerate(
                zip(self.setting.windows, self.setting.scales, strict=True)
            ):
                constants = [window or MAX_POSITION, int(np.float32(scale).view(np.int32))]
                simt.store(table + ((row + 2) * self.row_bytes - POINTER), POINTER, constants)
            ring.initialise()

        simt.sync(THREADS + WARPGROUP)
        workspace, token = _in_table((workspace, token), table)
        parts = zip(self.vectors, self.offsets, strict=False)
        vectors = Workspace(*(Array(workspace.entry, shape, dtype, at) for (shape, dtype), at in parts))
        grid = Grid(vectors.control, scratch)
        grid.call_roll(self.programs)
        count = jnp.where(grid.rank < grid.size, len(layers), 0)

        def layer_at(number: Index) -> tuple[Layer, list[Product], Index]:
            layer = _in_table(layers[0], row := table + (number + 1) * self.row_bytes)
            linears = (layer.qkv, False), (layer.output, False), (layer.up, self.gated), (layer.down, False)
            own = [Product(linear, self.dtype, grid, ring, gated=gated) for linear, gated in linears]
            return layer, own, row + (self.row_bytes - POINTER)

        def produce() -> None:
            def fetch(number: Index, turn: Index) -> Index:
                return functools.reduce(lambda turn, product: product.fetch(turn), layer_at(number)[1], turn)

            simt.set_registers(40, more=False)
            warp = simt.shuffle(position()[0], 0)  # so that ptxas knows that its lanes agree
            loop(0, jnp.where(warp == WARPS, count, 0), fetch, np.int32(0))

        def consume() -> None:
            simt.set_registers(232, more=True)
            consumer = _Consumer(self.setting, grid, vectors, token.rotation, x, sums)
            [length] = simt.load(token.length.start(), 4)
            loop(0, count, lambda i, turn: consumer.run(i, *layer_at(i), length, turn), np.int32(0))

        lax.cond(simt.warpgroup() == THREADS // WARPGROUP, produce, consume)


@dataclasses.dataclass
class _Consumer:
    setting: Setting
    grid: Grid
    vectors: Workspace
    rotation: Sequence[Array]
    x: Index  # the present product's input, in shared memory; attention borrows the room
    sums: Index

    def run(
        self, number: Index, layer: Layer, own: list[Product], constants: Index, length: Index, turn: Index
    ) -> Index:
        (qkv, output, up, down), vectors, grid = own, self.vectors, self.grid
        # A layer takes the stream with a tag of 0. At first the workspace holds zeros.
        before, between = (Tagged(vectors.stream, tag) for tag in (0, 1))
        projected = Tagged(vectors.projected, (number + 1) & 1)

        def multiply(product: Product, epilogue: products.Epilogue, turn: Index) -> Index:
            return product.multiply(self.x, self.sums, epilogue, turn)

        self.normalise(before, layer.attention_gain)
        turn = multiply(qkv, lambda i, exists: lambda y: projected.write(i, y, exists), turn)

        window, scale = simt.load(constants, POINTER)
        operands = layer, self.rotation, projected, vectors.parts, vectors.lses, self.x, length, window
        heads = Attention(*operands, simt.floats([scale], _F32)[0], self.setting.eps)
        heads.run(grid)
        grid.barrier(2 * number)

        heads.merge_splits(self.x)
        turn = multiply(output, functools.partial(_add_to, between), turn)

        self.normalise(between, layer.mlp_gain)
        turn = multiply(up, functools.partial(self.activate, up.gated), turn)
        grid.barrier(2 * number + 1)

        self.load_inner()
        return multiply(down, functools.partial(_add_to, before), turn)

    def normalise(self, source: Tagged, gain: Array) -> None:
        """Makes the input from the stream. Every program does all of it."""
        [width], thread = gain.shape, simt.thread()
        own = [(first + 4 * thread, first + 4 * thread < width) for first in range(0, width, 4 * THREADS)]
        gains = [gain.read(i, 4, exists) for i, exists in own]
        simt.sync(THREADS)  # all are done with the sums
        stream = source.read([i for i, _ in own], 4)
        squares = across_lanes(total(x * x for four in stream for x in four))
        memory.write(self.sums + 4 * position()[0], _F32, [squares], thread & 31 == 0)
        simt.sync(THREADS)
        factor = lax.rsqrt(total(memory.read(self.sums, _F32, WARPS)) * (1 / width) + self.setting.eps)
        for (i, exists), four, its in zip(own, stream, gains, strict=True):
            normed = [x * factor * g for x, g in zip(four, its, strict=True)]
            memory.write(self.x + 2 * i, self.vectors.inner.dtype, normed, exists)

    def load_inner(self) -> None:
        size, byte = 2 * self.vectors.inner.shape[0], VECTOR * simt.thread()
        source, firsts = self.vectors.inner.start().at(byte, 1), range(0, size, VECTOR * THREADS)
        found = [simt.load(source + first, VECTOR, first + byte < size) for first in firsts]
        for first, words in zip(firsts, found, strict=True):
            simt.store(self.x + byte + first, VECTOR, words, first + byte < size)

    def activate(self, gated: bool, output: Index, exists: Scalar) -> Callable[[Scalar], None]:
        def finish(y: Scalar) -> None:
            result, wanted, thread = ACTIVATIONS[self.setting.activation](y).value, exists, simt.thread()
            if gated:
                result, wanted = result * simt.shuffle(y, thread ^ HALF), exists & (thread & HALF == 0)
            self.vectors.inner.write(output, [result], wanted)

        return finish


def _add_to(stream: Tagged, output: Index, exists: Scalar) -> Callable[[Scalar], None]:
    """The same thread wrote the version before."""
    [before] = stream.array.read(output, 1, exists)
    return lambda update: stream.write(output, before + update, exists)


def _in_table(tree: Any, row: Index) -> Any:
    arrays, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(
        structure, [Array(row + i * POINTER, x.shape, x.dtype) for i, x in enumerate(arrays)]
    )


def _offsets(sizes: Sequence[int]) -> list[int]:
    """Of so many bytes each, at whole lines, and then their end."""
    return list(itertools.accumulate((size + -size % 128 for size in sizes), initial=0))
