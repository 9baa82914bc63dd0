"""Other tools' quantised tensors. Their codes and scales are only moved, never rounded again."""

import math
import re
import zlib
from collections.abc import Callable, Collection, Mapping

import ml_dtypes
import numpy as np

from jaxattn.checkpoints.copying import copy_values
from jaxattn.checkpoints.formats.tensor import Shape, StoredTensor
from jaxattn.checkpoints.quantized.methods import Method
from jaxattn.checkpoints.quantized.packed import Form, Packed, Rows
from jaxattn.errors import CheckpointError
from jaxattn.utils.terminal import quoted
from pallas_kernels.matmul.quantized import BLOCK, pack

_SCALES = ("float16", "bfloat16", "float32")
_EXPONENTS = ("uint8", "float8_e8m0fnu")
_FOR_ACTIVATIONS = re.compile(
    r"[._](activation_scale|(input|output|[qkv]|kv|prob)_(scale(_ub)?|zero_point))$"
)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs in their word

type Read = Callable[[], np.ndarray]


def unpacked(tensors: Mapping[str, StoredTensor], method: Method, origin: str) -> dict[str, StoredTensor]:
    """The state dict with a `PackedTensor`, under the plain weight's name, for each set of tensors."""
    left = {name: x for name, x in tensors.items() if not _FOR_ACTIVATIONS.search(name)}
    reader, found = _Reader(left, method, origin), {}
    for name, tensor in tensors.items():
        if name not in left:
            continue
        if method.name in ("awq", "gptq"):
            if (layer := name.removesuffix("qweight")) != name:
                found[f"{layer}weight"] = (reader.awq if method.name == "awq" else reader.gptq)(
                    layer
                ).tensor()
        elif method.name == "mxfp4":
            if (weight := name.removesuffix("_blocks")) != name:
                found[weight] = reader.mxfp4(weight).tensor(turned=True)
        elif (weight := name.removesuffix("_packed")) != name and method.name == "compressed-tensors":
            found[weight] = reader.words(weight).tensor()
        elif tensor.dtype in ("float8_e4m3fn", "int8") and not name.endswith("_zero_point"):
            found[name] = reader.bytes(name).tensor()
    if not found:
        raise CheckpointError(
            f"The config has a quantization_config for {method.name}, and no tensor in {origin} has that "
            "layout. If they have been dequantised, remove the key, or give a copy without it as --config."
        )
    if both := sorted(found.keys() & left.keys()):
        raise CheckpointError(f"{origin} has {quoted(both[0])} both plain and quantised. Keep one.")
    return left | found


class _Reader:
    """Each layout takes its tensors out of `left`, checks their shapes now, and their values when read."""

    def __init__(self, left: dict[str, StoredTensor], method: Method, origin: str) -> None:
        self.left, self.method, self.origin = left, method, origin

    def awq(self, layer: str) -> Packed:
        """Words of eight outputs, shuffled: [inputs, outputs / 8]."""
        words = self._take(name := f"{layer}qweight", ["int32"], ranks=[2])
        shape = outputs, inputs = 8 * words.shape[1], words.shape[0]
        group = min(self.method.blocks[0][1] or inputs, inputs)
        scales = self._scales(f"{layer}scales", (groups := math.ceil(inputs / group), outputs))
        zeros = self._take(f"{layer}qzeros", ["int32"], (groups, outputs // 8))

        def by_output(tensor: StoredTensor) -> np.ndarray:
            turned = _turned(tensor.read())
            fields = np.empty((len(turned), 8, turned.shape[1]), np.uint8)
            for output, place in enumerate(_AWQ_PLACES):
                np.right_shift(turned, 4 * place, out=fields[:, output], casting="unsafe")
            return np.bitwise_and(fields, 15, out=fields).reshape(outputs, -1)

        arrays = lambda: by_output(words), lambda: scales().T, lambda: by_output(zeros)
        return self._integers(name, shape, 4, group, scales().dtype.name, *arrays)

    def gptq(self, layer: str) -> Packed:
        """Words of inputs, [inputs x bits / 32, outputs]. The zeros' words are of outputs."""
        words, bits = self._take(name := f"{layer}qweight", ["int32"], ranks=[2]), self.method.bits[0]
        shape = outputs, inputs = words.shape[1], words.shape[0] * 32 // bits
        group = min(self.method.blocks[0][1] or inputs, inputs)
        scales = self._scales(f"{layer}scales", (groups := math.ceil(inputs / group), outputs))
        stored = self._take(f"{layer}qzeros", ["int32"], (groups, math.ceil(outputs * bits / 32)))
        # Version 1 takes 1 from each zero, in one subtraction a word: a zero of 0 borrows from the next.
        ones = np.uint32(self.method.zeros_less_one * (2**32 - 1) // (2**bits - 1))

        def zeros() -> np.ndarray:
            values = _fields(stored.read().view(np.uint32) + ones, bits)[:, :outputs].T
            # Marlin's kernels skip a symmetric matrix's zeros, so a wrong version can go unnoticed there.
            if self.method.is_symmetric and values.min() == values.max() != 2 ** (bits - 1):
                raise CheckpointError(
                    f"The tensor {quoted(f'{layer}qzeros')} in {self.origin} gives every zero point as "
                    f"{values.min()}, and symmetric codes have {2 ** (bits - 1)}. Check the config's "
                    'checkpoint_format: "gptq" stores them less 1, and "gptq_v2" as they are.'
                )
            return values

        arrays = lambda: _fields(_turned(words.read()), bits), lambda: scales().T, zeros
        order = self._order(f"{layer}g_idx", inputs, group)
        return self._integers(name, shape, bits, group, scales().dtype.name, *arrays, order)

    def words(self, weight: str) -> Packed:
        """compressed-tensors' words of inputs, [outputs, inputs x bits / 32]. The zeros' are of outputs."""
        words = self._take(name := f"{weight}_packed", ["int32"], ranks=[2])
        shape = outputs, inputs = tuple(
            self._take(f"{weight}_shape", ["int64", "int32"], (2,)).read().tolist()
        )
        fitting = [x for x in self.method.bits if words.shape == (outputs, math.ceil(inputs * x / 32))]
        if not fitting or inputs < 1:
            raise self._damaged(name, f"has the shape {list(words.shape)}, for a matrix of {list(shape)}")
        bits, (group, grid, dtype, scales) = fitting[0], self._grid(f"{weight}_scale", shape)
        zeros = self._zeros(f"{weight}_zero_point", shape, grid, bits)
        arrays = lambda: _fields(words.read(), bits)[:, :inputs], scales, zeros
        order = self._order(f"{weight}_g_idx", inputs, group)
        return self._integers(name, shape, bits, group, dtype, *arrays, order)

    def bytes(self, name: str) -> Packed:
        """A code a byte, [..., outputs, inputs]. Despite its name, a `scale_inv` multiplies them too."""
        is_compressed = self.method.name == "compressed-tensors"
        codes = self._take(name, ["float8_e4m3fn", *["int8"] * is_compressed], ranks=[2, 3])
        shape, suffix = codes.shape, "_scale_inv" if f"{name}_scale_inv" in self.left else "_scale"
        group, grid, dtype, scales = self._grid(name + suffix, shape)

        def read() -> np.ndarray:
            return codes.read().reshape(-1, shape[-1]).view(np.uint8)

        if codes.dtype == "int8":
            zeros = self._zeros(f"{name}_zero_point", shape, grid, 8)
            order = self._order(f"{name}_g_idx", shape[-1], group)
            return self._integers(name, shape, 8, group, dtype, lambda: read() ^ 128, scales, zeros, order)
        if (zero := f"{name}_zero_point") in self.left and self._take(zero, [codes.dtype]).read().any():
            raise self._damaged(zero, "is not zero, as it must be for fp8")

        def rows() -> Rows:
            if ((values := read()) & 127).max() == 127:
                raise self._damaged(name, "holds NaN")
            return Rows(values.view(ml_dtypes.float8_e4m3fn), scales())

        return Packed(Form("fp8", group, dtype), shape, rows)

    def mxfp4(self, weight: str) -> Packed:
        """[experts, outputs, inputs / 32, 16] bytes of two codes, and a power of two for each 32."""
        blocks = self._take(name := f"{weight}_blocks", ["uint8"], ranks=[4])
        if blocks.shape[3] != 16:
            raise self._damaged(name, f"has blocks of {blocks.shape[3]} bytes, and not 16")
        scales = self._scales(f"{weight}_scales", blocks.shape[:3], _EXPONENTS)
        experts, outputs, groups, _ = blocks.shape

        def rows() -> Rows:
            codes = [pack(_fields(own.reshape(outputs, -1), 4)) for own in blocks.read()]
            return Rows(np.concatenate(codes), scales().reshape(-1, groups))

        return Packed(Form("fp4", 32, "bfloat16"), (experts, outputs, 32 * groups), rows)

    def _integers(
        self,
        name: str,
        shape: Shape,
        bits: int,
        group: int,
        dtype: str,
        codes: Read,
        scales: Read,
        zeros: Read | None,
        order: np.ndarray | None = None,
    ) -> Packed:
        """Codes and zeros are unsigned, and have a row for each output. No zeros means the middle code."""
        inputs, middle = shape[-1], 2 ** (bits - 1)
        is_split = bits == 8 and zeros is not None and bool((zeros() != middle).any())
        if is_split and (inputs % group or inputs % BLOCK):
            raise CheckpointError(
                f"The tensor {quoted(name)} in {self.origin} has 8 bits with zero points, which is supported "
                f"only where {BLOCK} and the group's size divide the inputs, and it has {inputs}."
            )
        is_int4 = is_split or (bits == 4 and inputs % BLOCK == 0)
        columns = np.tile(np.arange(inputs, dtype=np.int32) if order is None else order, 1 + is_split)
        count = len(columns) * (is_split or order is not None)

        def rows() -> Rows:
            own = codes() if order is None else np.take(codes(), order, axis=1)
            factors, offsets = scales(), None if zeros is None else zeros()
            orders = np.tile(columns, (math.prod(shape[:-2]), 1)) if count else None
            if is_split and offsets is not None:
                # No kernel has a zero point for 8 bits. The upper and the lower 4 are two columns.
                own, offsets = (np.hstack([x >> 4, x & 15]) for x in (own, offsets))
                factors = np.hstack([factors.astype(np.float32) * 16, factors.astype(np.float32)])
            if is_int4:
                return Rows(pack(own), factors, offsets, orders)
            if bits == 4 and offsets is not None:
                return Rows((own - offsets.repeat(group, 1)[:, :inputs]).view(np.int8), factors, None, orders)
            return Rows((own - np.uint8(middle)).view(np.int8), factors, None, orders)

        dtype = "float32" if is_split else dtype
        form = Form("int4" if is_int4 else "int8", group, dtype, is_int4 and zeros is not None, count)
        return Packed(form, shape, rows, zlib.crc32(columns.data) if count else 0)

    def _grid(self, name: str, shape: Shape) -> tuple[int, tuple[int, Shape], str, Read]:
        """The inputs that share a scale, the outputs that do and the scales' shape, their dtype, and them."""
        *experts, outputs, inputs = shape
        found, dtype = (self.left[name].shape, self.left[name].dtype) if name in self.left else ((), "")
        scales = self._scales(name, None, (*_SCALES, *_EXPONENTS))
        blocks = {(min(x or outputs, outputs), min(y or inputs, inputs)) for x, y in self.method.blocks}
        grids = {x: (*experts, math.ceil(outputs / x[0]), math.ceil(inputs / x[1])) for x in sorted(blocks)}
        fitting = [
            x for x, grid in grids.items() if [n for n in grid if n > 1] == [n for n in found if n > 1]
        ]
        if len(fitting) != 1 or (len(found) == len(shape) and found != grids[fitting[0]]):
            wanted = " or ".join(str(list(grid)) for grid in grids.values())
            raise self._damaged(name, f"has the shape {list(found)}, and the config gives {wanted}")
        grid = fitting[0][0], grids[fitting[0]]
        dtype = dtype if dtype in _SCALES else "bfloat16"
        return fitting[0][1], grid, dtype, lambda: _for_each_output(scales(), shape, *grid)

    def _zeros(self, name: str, shape: Shape, grid: tuple[int, Shape], bits: int) -> Read | None:
        if name not in self.left and not self.method.needs_zeros:
            return None
        stored, (_, (*_, rows, groups)) = self._take(name, ["int8", "int32"]), grid
        if stored.dtype == "int32" and stored.shape == (math.ceil(rows * bits / 32), groups):
            return lambda: _for_each_output(_fields(stored.read().T, bits)[:, :rows].T, shape, *grid)
        if stored.dtype != "int8" or math.prod(stored.shape) != math.prod(grid[1]):
            raise self._damaged(name, f"has the shape {list(stored.shape)}, which does not fit its scales")
        if (signed := stored.read().view(np.uint8) + np.uint8(2 ** (bits - 1))).max() >= 2**bits:
            raise self._damaged(name, f"holds more than {bits} bits")
        return lambda: _for_each_output(signed, shape, *grid)

    def _order(self, name: str, inputs: int, group: int) -> np.ndarray | None:
        """Act-order gives each input a group. Sorted by that, the inputs lie in plain groups."""
        if name not in self.left and not (self.method.needs_order and group < inputs):
            return None
        groups, plain = self._take(name, ["int32", "int64"], (inputs,)).read(), np.arange(inputs) // group
        if (groups == plain).all() or ((groups == -1).all() and not self.method.needs_order):  # -1 is unset
            return None
        if (groups[order := np.argsort(groups, kind="stable")] != plain).any():
            raise self._damaged(name, f"does not put the inputs into groups of {group}")
        return order.astype(np.int32)

    def _scales(self, name: str, shape: Shape | None, dtypes: Collection[str] = _SCALES) -> Read:
        stored = self._take(name, dtypes, shape)

        def read() -> np.ndarray:
            values = stored.read()
            if stored.dtype in _EXPONENTS:
                values = values.view(ml_dtypes.float8_e8m0fnu).astype(np.float32).astype(ml_dtypes.bfloat16)
            if not np.isfinite(values).all():
                raise self._damaged(name, "holds NaN or infinity")
            return values

        return read

    def _take(
        self, name: str, dtypes: Collection[str], shape: Shape | None = None, ranks: Collection[int] = ()
    ) -> StoredTensor:
        if (tensor := self.left.pop(name, None)) is None:
            raise self._damaged(name, f"is missing, and {self.method.name} needs it")
        if tensor.dtype not in dtypes:
            raise self._damaged(name, f"has the dtype {quoted(tensor.dtype)}, and not {' or '.join(dtypes)}")
        if (
            shape not in (None, tensor.shape)
            or 0 in tensor.shape
            or (ranks and len(tensor.shape) not in ranks)
        ):
            wanted = f", and the config gives {list(shape)}" if shape else ""
            raise self._damaged(name, f"has the shape {list(tensor.shape)}{wanted}")
        return tensor

    def _damaged(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(
            f"The tensor {quoted(name)} in {self.origin} {problem}. Check that the checkpoint is whole and "
            "the config is its own."
        )


def _turned(words: np.ndarray) -> np.ndarray:
    copy_values(words.T, turned := np.empty(words.shape[::-1], words.dtype))
    return turned


def _fields(words: np.ndarray, bits: int) -> np.ndarray:
    """The fields of the last axis's words as uint8, low first."""
    both = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return both
    wide = both.astype(np.uint16)
    return ((wide | wide << 4) & 0x0F0F).view(np.uint8)


def _for_each_output(values: np.ndarray, shape: Shape, height: int, grid: Shape) -> np.ndarray:
    return values.reshape(grid).repeat(height, -2)[..., : shape[-2], :].reshape(-1, grid[-1])
