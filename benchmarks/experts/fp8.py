"""Times one layer's routed experts with their gradients, in bfloat16 and in fp8.

Run `python -m benchmarks.experts.fp8`.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks import report, timing
from benchmarks.floor import QWEN3_30B
from benchmarks.jax_contenders import relative_error
from jaxattn.hardware import current_hardware
from jaxattn.model import GPTConfig
from jaxattn.model.experts import Experts
from jaxattn.model.fp8 import Fp8ExpertLinear
from jaxattn.model.router import Routing

QWEN = GPTConfig.from_dict(QWEN3_30B)
MIXTRAL = dataclasses.replace(QWEN, width=4096, num_experts=4, experts_per_token=2, expert_width=14336)
CASES = {"qwen3-30b": (QWEN, 16384), "half of mixtral": (MIXTRAL, 8192)}  # the shape, and tokens


def operands(config: GPTConfig, tokens: int) -> tuple[Experts, jax.Array, Routing]:
    rng, count, shape = np.random.default_rng(0), config.num_experts or 0, (tokens, config.experts_per_token)
    experts = jnp.asarray(rng.choice(count, shape, p=rng.dirichlet(np.full(count, 4.0))), jnp.int32)
    routing = Routing(experts, jnp.asarray(rng.random(shape), jnp.float32), jnp.zeros((tokens, count)))
    x = jax.random.normal(jax.random.key(0), (tokens, config.width), jnp.bfloat16)
    return Experts(config, jnp.bfloat16, None, nnx.Rngs(0)), x, routing


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(fp8: bool, layer: Experts, x: jax.Array, routing: Routing) -> Any:
    def run(layer: Experts, x: jax.Array, weights: jax.Array) -> jax.Array:
        for linear in (layer.up, layer.down) if fp8 else ():
            object.__setattr__(linear, "__class__", Fp8ExpertLinear)
        return layer(x, routing._replace(weights=weights), None)

    out, pull = jax.vjp(run, layer, x, routing.weights)
    return out, pull(x)


def row(case: str) -> list[str]:
    given = operands(*CASES[case])
    plain, fp8 = (functools.partial(with_gradients, x, *given) for x in (False, True))
    pairs = zip(jax.tree.leaves(fp8()), jax.tree.leaves(plain()), strict=True)
    error = max(relative_error(got.astype(jnp.float32), wanted.astype(jnp.float32)) for got, wanted in pairs)
    before, after = (timing.time_jax(call).seconds * 1e3 for call in (plain, fp8))
    return [case, f"{before:.2f}", f"{after:.2f}", f"{before / after:.2f}", f"{error:.1%}"]


def main() -> None:
    title = f"{current_hardware().name}; jax {jax.__version__}. Kernel time in ms:"
    header = ["Case", "bfloat16", "fp8", "Speed-up", "Largest difference"]
    print(report.table(title, header, [*map(row, CASES)]))


if __name__ == "__main__":
    main()
