"""Checks and times the MLP and the loss with their gradients: with epilogues, and with cuBLAS and a pass.

Run `python -m benchmarks.epilogues` on an H100. It times a sustained loop, as the card then lowers its clock.
"""

import math
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from benchmarks import report
from jaxattn import ops
from jaxattn.hardware import current_hardware

# rows, width, inner width, gated, vocabulary
CASES = {
    "gpt2-124m": (32768, 768, 3072, False, 50257),
    "gpt2-xl": (8192, 1600, 6400, False, 50257),
    "llama-1b": (16384, 2048, 8192, True, 128256),
}
SECONDS, TOLERANCE = 0.5, 2e-2

type Pass = tuple[Callable[..., Any], list[Any]]  # a function, and its operands' shapes


def mlp(rows: int, width: int, inner: int, gated: bool) -> Pass:
    activation = "silu" if gated else "gelu_tanh"

    def either(x: jax.Array, up: jax.Array, bias: jax.Array | None, down: jax.Array) -> jax.Array:
        fused = ops.fused_mlp(x, up, bias, down, activation, gated=gated)
        return ops.activate(x @ up.T, bias, activation, gated=gated) @ down.T if fused is None else fused

    def with_gradients(*operands: jax.Array) -> Any:
        out, pull = jax.vjp(either, *operands)
        return out, pull(operands[0])

    return with_gradients, [
        (rows, width),
        (inner * (1 + gated), width),
        None if gated else (inner,),
        (width, inner),
    ]


def loss(rows: int, width: int, vocab: int) -> Pass:
    def of(hidden: jax.Array, head: jax.Array) -> jax.Array:
        return ops.cross_entropy(hidden, head, jnp.arange(rows) % vocab)

    return jax.value_and_grad(of, (0, 1)), [(rows, width), (vocab, width)]


def draw(shapes: list[Any]) -> list[Any]:
    """The first is an activation, and the others are weights."""
    return [
        x and jax.random.normal(jax.random.key(i), x, jnp.bfloat16) * (x[-1] ** -0.5 if i else 1)
        for i, x in enumerate(shapes)
    ]


def compile_both(function: Callable[..., Any], operands: list[Any]) -> list[Any]:
    def with_least(tiles: float) -> Any:
        with mock.patch("jaxattn.ops.mlp.LEAST_TILES", tiles):
            return jax.jit(lambda *x: function(*x)).lower(*operands).compile()

    return [with_least(0), with_least(math.inf)]


@jax.jit
def error(ours: Any, theirs: Any) -> jax.Array:
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True)
    wide = [(a.astype(jnp.float32), b.astype(jnp.float32)) for a, b in pairs]
    return jnp.stack([jnp.abs(a - b).max() / jnp.abs(b).max() for a, b in wide]).max()


def sustained(program: Any, operands: list[Any], seconds: float = SECONDS) -> float:
    """The first loop warms up, and the second brings the card to its power limit."""
    calls = 2
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(calls - 1):
            program(*operands)
        jax.block_until_ready(program(*operands))
        each = (time.perf_counter() - start) / calls
        calls = math.ceil(seconds / each)
    return each


def row(name: str, function: Callable[..., Any], shapes: list[Any]) -> list[str]:
    programs = compile_both(function, operands := draw(shapes))
    if not (wrong := float(error(*(x(*operands) for x in programs)))) <= TOLERANCE:
        sys.exit(f"{name}: wrong by {wrong:.1e}.")
    fused, apart = (sustained(x, operands) for x in programs)
    return [name, f"{fused * 1e3:.2f}", f"{apart * 1e3:.2f}", f"{apart / fused:.2f}"]


def main() -> None:
    if ((hardware := current_hardware()).capability or (0, 0))[0] != 9:
        sys.exit(f"The epilogues need compute capability 9.x, and this is {hardware}.")
    rows = []
    for name, (count, width, inner, gated, vocab) in CASES.items():
        rows += [row(f"{name}, MLP", *mlp(count, width, inner, gated))]
        rows += [row(f"{name}, loss", *loss(count, width, vocab))]
    title = f"{hardware.name}; jax {jax.__version__}. ms in bfloat16, with all gradients:"
    print(report.table(title, ["Case", "With epilogues", "With passes", "Speed-up"], rows))


if __name__ == "__main__":
    main()
