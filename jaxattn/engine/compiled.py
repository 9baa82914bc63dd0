"""The engine's programs, compiled ahead, with their large arrays at fixed addresses.

Before a launch, XLA records again each kernel of a CUDA graph whose buffers have moved, which can take longer
than the step. A large result that is allocated anew moves the next launch's scratch, and so all kernels.
"""

import concurrent.futures
import functools
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.inference.loop import COMPILER_OPTIONS


class Compiled:
    """Each program is traced in `add`, under the caller's settings, and compiled on a thread of `pool`."""

    def __init__(self, pool: concurrent.futures.Executor, sharding: jax.sharding.Sharding) -> None:
        """`sharding` is that of every result but the cache."""
        self._pool, self._sharding = pool, sharding
        self._programs: dict[Hashable, tuple[concurrent.futures.Future[Any], Mapping[int, Hashable]]] = {}
        self._buffers: dict[Hashable, Any] = {}

    def add(
        self,
        name: Hashable,
        function: Any,
        *arguments: Any,
        donated: tuple[int, ...] = (),
        into: Mapping[int, Hashable] = {},
        **static: Any,
    ) -> Any:
        """Returns the results' types. Those numbered in `into` overwrite the last result of that name."""

        def program(buffers: Any, *arguments: Any) -> Any:
            return traced(*arguments)

        traced = jax.jit(functools.partial(function, **static))
        results = jax.tree.map(lambda x: x.update(sharding=self._sharding), traced.eval_shape(*arguments))
        for index, buffer in into.items():
            if buffer not in self._buffers:
                self._buffers[buffer] = jax.tree.map(
                    lambda x: jnp.zeros_like(x, device=x.sharding), results[index]
                )
        program.__name__ = function.__name__
        options: Any = {"keep_unused": bool(into), "compiler_options": COMPILER_OPTIONS}
        jitted = jax.jit(program, donate_argnums=(0, *(1 + index for index in donated)), **options)
        lowered = jitted.lower([self._buffers[x] for x in into.values()], *arguments)
        self._programs[name] = self._pool.submit(lowered.compile), into
        return results

    def wait(self) -> None:
        for job, _ in self._programs.values():
            job.result()

    def __call__(self, name: Hashable, *arguments: Any) -> Any:
        job, into = self._programs[name]
        results = job.result()([self._buffers[x] for x in into.values()], *arguments)
        self._buffers |= {buffer: results[index] for index, buffer in into.items()}
        return results
