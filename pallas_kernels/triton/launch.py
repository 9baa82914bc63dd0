"""Runs a kernel from JAX, under `vmap` and in `shard_map` too.

Every array leads with a batch axis, which a kernel indexes modulo its length. So `vmap` only lines its
examples up along that axis and starts more programs, and an operand that they share is not copied.
"""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from triton.language import constexpr

from pallas_kernels.common.contract import Hardware
from pallas_kernels.common.varying import vary_like
from pallas_kernels.triton import toolchain
from pallas_kernels.triton.params import Layout, Layouts, Params

type Arrays = dict[str, jax.Array]
type Shapes = Mapping[str, jax.ShapeDtypeStruct]


def _import_jax_triton() -> Any:
    """It empties TRITON_CACHE_DIR, which it never reads and the process's other users of Triton do."""
    name = "TRITON_CACHE_DIR"
    before = os.environ.get(name)
    try:
        import jax_triton
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if before is None else {name: before})
    return jax_triton


jax_triton = _import_jax_triton()


@dataclasses.dataclass(frozen=True)
class Launch:
    kernel: Any  # takes its operands, then its results, then `call`
    call: Params
    hardware: Hardware
    programs: int  # the batch is their slowest axis
    results: Shapes
    zeroed: Sequence[str] = ()  # the results that the kernel adds to
    pooled: Sequence[str] = ()  # the operands that lead with the examples, as all rows of one share them
    examples: int = 1

    def __call__(self, operands: Mapping[str, Any]) -> Arrays:
        """Operands and results go by the kernel's names for them. One that is left out is absent."""
        present = {
            name: jnp.asarray(operands[name])
            for name in self.kernel.arg_names
            if operands.get(name) is not None
        }
        return vary_like(self._mappable(present), present)

    def _mappable(self, operands: Arrays) -> Arrays:
        run = jax.custom_batching.custom_vmap(self._run)
        run.def_vmap(self._run_mapped)
        return run(operands)

    def _run_mapped(self, size: int, is_mapped: list[dict[str, bool]], operands: Arrays) -> Any:
        def lined_up(name: str, x: jax.Array) -> jax.Array:
            batch = self.examples * (1 if name in self.pooled else self.call.batch)
            return jnp.tile(x, (1, batch // x.shape[1], *[1] * (x.ndim - 2))).reshape(
                size * batch, *x.shape[2:]
            )

        longer = {name: x.update(shape=(size * x.shape[0], *x.shape[1:])) for name, x in self.results.items()}
        whole = dataclasses.replace(
            self, programs=size * self.programs, results=longer, examples=size * self.examples
        )
        results = whole._mappable(
            {name: lined_up(name, x) if is_mapped[0][name] else x for name, x in operands.items()}
        )
        results = {name: x.reshape(size, *self.results[name].shape) for name, x in results.items()}
        return results, dict.fromkeys(results, True)

    def _run(self, operands: Arrays) -> Arrays:
        if not self.programs:
            return {name: jnp.zeros(x.shape, x.dtype) for name, x in self.results.items()}
        arrays: dict[str, Any] = {**operands, **self.results}
        least_width = self.call.tiles.least_width
        # Triton 3.6 hands an object from one function to the next only if it is marked as a constant.
        layouts = {name: constexpr(Layout.of(name, x.shape, least_width)) for name, x in arrays.items()}
        names = self.kernel.arg_names[:-1]
        first_result = min(map(names.index, self.results))
        # jax-triton passes arrays by position, so an absent one needs a stand-in. No kernel touches it.
        arguments = [operands.get(name, operands[names[0]]) for name in names[:first_result]]
        shapes = [
            self.results.get(name, jax.ShapeDtypeStruct((1,), jnp.float32)) for name in names[first_result:]
        ]
        results = jax_triton.triton_call(
            *arguments,
            kernel=self.kernel,
            name=self.kernel.__name__,
            out_shape=shapes,
            grid=self.programs,
            zeroed_outputs=tuple(names.index(name) - first_result for name in self.zeroed),
            num_warps=self.call.tiles.warps,
            num_stages=self.call.tiles.stages,
            compute_capability=toolchain.target(self.hardware.capability or (0, 0)),
            call=dataclasses.replace(self.call, layouts=Layouts(**layouts)),
        )
        return {
            name: x for name, x in zip(names[first_result:], results, strict=True) if name in self.results
        }
