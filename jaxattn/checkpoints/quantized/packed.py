"""A quantised weight that has not been read yet. Until it is used, every array has a row for each output."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.checkpoints.copying import aligned_empty
from jaxattn.checkpoints.formats.tensor import Shape, StoredTensor
from jaxattn.model.quantized import Coded
from pallas_kernels.matmul.quantized import Kind, Quantized

CODE_DTYPES: dict[Kind, str] = {"int8": "int8", "fp8": "float8_e4m3fn", "int4": "uint16", "fp4": "uint16"}
BITS: dict[Kind, int] = {"int8": 8, "fp8": 8, "int4": 4, "fp4": 4}
_STRIP_VALUES = 2**24  # what the device holds at a time


class Form(NamedTuple):
    """With a weight's shape, it gives the shapes of its arrays."""

    kind: Kind
    group: int
    scales: str
    """Their dtype."""
    has_zeros: bool = False
    columns: int = 0
    """How many there are, if they are not the inputs in order."""

    @classmethod
    def of(cls, coded: Coded) -> Self:
        matrix, columns = coded.matrix, 0 if coded.columns is None else coded.columns.shape[-1]
        return cls(matrix.kind, matrix.group, matrix.scales.dtype.name, matrix.zeros is not None, columns)

    def shapes(self, shape: Shape) -> Coded:
        *experts, outputs, inputs = shape
        columns, like = self.columns or inputs, jax.ShapeDtypeStruct
        elements = columns // 4 if BITS[self.kind] == 4 else columns
        codes = like((*experts, outputs, elements), CODE_DTYPES[self.kind])
        scales = like((*experts, math.ceil(columns / self.group), outputs), self.scales)
        zeros = like(scales.shape, np.uint8) if self.has_zeros else None
        order = like((*experts, columns), np.int32) if self.columns else None
        return Coded(Quantized(codes, scales, zeros, self.kind, self.group), order)


class Rows(NamedTuple):
    """The arrays of a `Coded`. The experts' rows follow each other."""

    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray | None = None
    columns: np.ndarray | None = None
    """This one has a row for each matrix."""

    @classmethod
    def of(cls, coded: Coded) -> Self:
        matrix = coded.matrix
        arrays = matrix.codes, matrix.scales.mT, None if matrix.zeros is None else matrix.zeros.mT
        return cls(*jax.tree.map(lambda x: np.asarray(x).reshape(-1, x.shape[-1]), (*arrays, coded.columns)))

    def take(self, rows: slice | np.ndarray) -> Self:
        return type(self)(*jax.tree.map(lambda x: x[rows], self[:3]), self.columns)  # type: ignore[call-arg]


@dataclasses.dataclass(frozen=True)
class Packed:
    form: Form
    shape: Shape
    read: Callable[[], Rows]
    order: int = 0
    """A hash of the columns' order. Only pieces with the same can be one matrix."""

    @property
    def scheme(self) -> Kind:
        """As the user knows it: 8-bit integers with zero points are held as two 4-bit columns each."""
        return "int8" if self.form.columns > self.shape[-1] else self.form.kind

    def coded(self) -> Coded:
        """Copies, in the model's layout."""
        return jax.tree.map(_copy, _as_coded(self.read(), self.form, self.shape[:-2]))

    def widened(self) -> np.ndarray:
        rows, (outputs, inputs) = self.read(), self.shape[-2:]
        whole = aligned_empty((len(rows.codes), inputs), np.float32)
        for index, first in enumerate(range(0, len(whole), outputs)):
            own = rows._replace(columns=None if rows.columns is None else rows.columns[index])
            for strip in strips(range(first, first + outputs), inputs):
                whole[strip] = _widen(_as_coded(own.take(strip), self.form, ()), inputs)
        return whole.reshape(self.shape)

    def tensor(self, *, turned: bool = False) -> "PackedTensor":
        if turned:
            shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
            return PackedTensor("float32", shape, lambda: self.widened().mT, packed=self, turned=True)
        return PackedTensor("float32", self.shape, self.widened, packed=self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedTensor(StoredTensor):
    """To all that do not know of quantisation, it is a tensor of the dequantised values."""

    packed: Packed
    turned: bool = False
    """It poses as [inputs, outputs], since that is how its family stores a plain one."""


def joined(parts: Sequence[Packed], shape: Shape) -> Packed | None:
    """The parts' rows in turn, each with its own scales. None if no one matrix can hold them."""
    is_apart = len(parts[0].shape) < len(shape)
    if not parts[1:] and not is_apart:
        return parts[0]
    each = len(parts) // (shape[0] if is_apart else 1)
    if any(len({x.order for x in own}) > 1 for own in itertools.batched(parts, each)):
        return None
    # An expert that no calibration token chose may have kept its inputs in order.
    form = max((x.form for x in parts), key=lambda x: x.columns)
    if any(x.form._replace(columns=x.form.columns or (form.columns and shape[-1])) != form for x in parts):
        return None

    def read() -> Rows:
        pieces, in_order = [x.read() for x in parts], np.arange(shape[-1], dtype=np.int32)[None]
        orders = [in_order if x.columns is None else x.columns for x in pieces[::each]]
        whole = concatenated([x._replace(columns=None) for x in pieces])
        return whole._replace(columns=np.concatenate(orders)) if form.columns else whole

    return Packed(form, shape, read)


def concatenated(pieces: Sequence[Rows]) -> Rows:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *pieces)


def strips(rows: range, inputs: int) -> list[slice]:
    step = max(_STRIP_VALUES // inputs, 1)
    return [slice(first, min(first + step, rows.stop)) for first in rows[::step]]


def _as_coded(rows: Rows, form: Form, experts: Shape) -> Coded:
    def split(x: Any) -> Any:
        return x.reshape(*experts, -1, x.shape[-1])

    zeros = None if rows.zeros is None else split(rows.zeros).mT
    matrix = Quantized(split(rows.codes), split(rows.scales).mT, zeros, form.kind, form.group)
    return Coded(matrix, None if rows.columns is None else rows.columns.reshape(*experts, -1))


def _copy(x: np.ndarray) -> np.ndarray:
    copy, plain = aligned_empty(x.shape, x.dtype), f"u{x.itemsize}"  # NumPy is quick only with its own types
    copy.view(plain)[...] = x.view(plain)
    return copy


@functools.partial(jax.jit, static_argnums=1)
def _widen(coded: Coded, inputs: int) -> jax.Array:
    matrix = coded.matrix.dequantize(jnp.float32)
    if coded.columns is None:
        return matrix
    return matrix[:, jnp.argsort(coded.columns)].reshape(len(matrix), inputs, -1).sum(2)
