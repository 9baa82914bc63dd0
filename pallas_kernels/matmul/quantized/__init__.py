"""Quantised matrices, as every kernel takes them. A weight is `(code - zero) * scale`."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

type Kind = Literal["int8", "fp8", "int4", "fp4"]

BLOCK = 32  # columns of 4 bits that are packed together
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A matrix of [outputs, inputs]. For experts, each array leads with their axis."""

    codes: Any
    """[outputs, inputs] of int8 or float8_e4m3fn, or 4 bits as `pack` lays them out."""
    scales: Any
    """[groups, outputs] of any float. Each is for `group` inputs; the last group may be short."""
    zeros: Any
    """For int4, uint8 like `scales`, or None for 8. Otherwise None, for 0."""
    kind: Kind = dataclasses.field(metadata={"static": True})
    group: int = dataclasses.field(metadata={"static": True})

    @property
    def codes_an_element(self) -> int:
        return 4 if self.kind in ("int4", "fp4") else 1

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * self.codes_an_element

    def dequantize(self, dtype: DTypeLike) -> jax.Array:
        def for_each_weight(x: jax.Array) -> jax.Array:
            return jnp.repeat(x.mT.astype(jnp.float32), self.group, axis=-1)[..., : self.shape[-1]]

        codes = self.codes if self.codes_an_element == 1 else unpack(self.codes)
        values = jnp.asarray(E2M1)[codes] if self.kind == "fp4" else codes.astype(jnp.float32)
        if self.kind == "int4":
            values -= 8 if self.zeros is None else for_each_weight(self.zeros)
        return (values * for_each_weight(self.scales)).astype(dtype)


def pack[A: (np.ndarray, jax.Array)](codes: A) -> A:
    """Codes of 0 to 15, as uint16 [..., inputs / 4]. Element c of a block has its columns c + 8j, low first.

    So a thread of the tensor cores finds its own codes in the elements that it would hold of a 16-bit matrix.
    """
    strips = codes.reshape(*codes.shape[:-1], -1, 4, BLOCK // 4).astype(np.uint16)
    packed = strips[..., 0, :] | strips[..., 1, :] << 4 | strips[..., 2, :] << 8 | strips[..., 3, :] << 12
    return packed.reshape(*codes.shape[:-1], -1)


def unpack[A: (np.ndarray, jax.Array)](packed: A) -> A:
    strips = packed.reshape(*packed.shape[:-1], -1, 1, BLOCK // 4)
    shifts = packed.__array_namespace__().arange(0, 16, 4, dtype=np.uint16).reshape(*[1] * packed.ndim, 4, 1)
    return (strips >> shifts & 15).reshape(*packed.shape[:-1], -1)
