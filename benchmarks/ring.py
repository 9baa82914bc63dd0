"""Plays each rank of a causal zigzag ring in turn on one GPU, beside the unsharded call.

Run `python -m benchmarks.ring`. With `--check` it only compares the results, at a size that suits a CPU.
The steps are the ring's own code. Only its links are replaced: a block is copied from the others' shards.
"""

import dataclasses
import functools
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import tyro

import jaxattn
from benchmarks.timing import Timing, time_jax
from jaxattn.attention import arguments, dispatch
from jaxattn.context_parallel.partial_sums import Kernels
from jaxattn.context_parallel.ring import Ring
from jaxattn.context_parallel.ring_buffer import KeyBlock, Pair, RingBuffer
from jaxattn.hardware import current_hardware
from pallas_kernels.common import centring, softmax
from pallas_kernels.common.contract import Inputs, Masks, Outputs, Upstream
from pallas_kernels.common.masking import Index

LIMIT = 1.08  # on the slowest rank's time, over an even share of the unsharded time
DTYPE = jnp.bfloat16
# Bytes a second in one direction, as published: NVLink 4 has 900 GB/s in both, InfiniBand NDR 400 Gb/s.
LINKS = {8: ("NVLink 4", 450e9), 64: ("InfiniBand NDR", 50e9)}


@dataclasses.dataclass(frozen=True)
class Options:
    tokens: int = 65536
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    ranks: int = 8
    check: bool = False
    """Compare the results at 32 tokens a rank, and time nothing. This needs no GPU."""


class Shards(NamedTuple):
    """What one rank is given. `keys` and `values` stack the shards of all ranks."""

    rank: jax.Array
    inputs: Inputs
    keys: jax.Array
    values: jax.Array
    d_out: jax.Array


@dataclasses.dataclass(frozen=True)
class LocalLinks:
    """Links with no other device. Gradients add up in `mailbox`; without one they stay where they are."""

    shards: Shards
    mailbox: Any = None  # two float32 refs, shaped like `shards.keys`

    @property
    def size(self) -> int:
        return len(self.shards.keys)

    @property
    def rank(self) -> Index:
        return self.shards.rank

    def pass_on(self, buffer: RingBuffer, step: Index) -> RingBuffer:
        source = (self.rank - step - 1) % self.size
        block = KeyBlock(self.shards.keys[source], self.shards.values[source], None)
        if not buffer.has_gradients:
            return RingBuffer.of(block)
        return RingBuffer.of(block, self.send_home(buffer.gradients(), step - 1))

    def send_home(self, gradients: Pair, step: Index) -> Pair:
        if self.mailbox is None:
            return gradients
        for box, gradient in zip(self.mailbox, gradients, strict=True):
            box[(self.rank - step) % self.size] += gradient
        return jnp.zeros_like(gradients[0]), jnp.zeros_like(gradients[1])


def ring_of(shards: Shards, mailbox: Any = None) -> Ring:
    call = arguments.parse(current_hardware(), *shards.inputs[:3], is_causal=True)
    request = dispatch.Request.of()
    family = dispatch.plan(call.inputs, call.masks, call.options, request).implementation
    return Ring(Kernels(family, request), call.options, LocalLinks(shards, mailbox), zigzag=True)


# The rank is an operand, so these programs serve all ranks.
@jax.jit
def forward(shards: Shards) -> Outputs:
    out, lse, *_ = ring_of(shards).forward(shards.inputs, Masks(), DTYPE, True)
    out, remainder = softmax.out_and_remainder(out, DTYPE)
    return Outputs(out, lse, remainder)


@jax.jit
def backward(shards: Shards, result: Outputs, mailbox: Any = None) -> Inputs:
    ring, (out, lse, remainder, _) = ring_of(shards, mailbox), result
    upstream = Upstream(lse, shards.d_out, jnp.zeros_like(lse), out, remainder)
    upstream = centring.with_centre(upstream, shards.inputs, Masks(), ring.options)
    gradients = ring.backward(shards.inputs, Masks(), upstream)
    return jax.tree.map(lambda x: x.astype(DTYPE), gradients)


def play(shards: Shards) -> Inputs:
    return backward(shards, forward(shards))


@jax.jit
def unsharded(query: jax.Array, key: jax.Array, value: jax.Array, d_out: jax.Array) -> tuple[jax.Array, ...]:
    out, pull = jax.vjp(functools.partial(jaxattn.dot_product_attention, is_causal=True), query, key, value)
    return out, *pull(d_out)


def draw(options: Options) -> list[jax.Array]:
    """Query, key, value and the cotangent of out."""
    heads = options.heads, options.kv_heads, options.kv_heads, options.heads
    shapes = [(1, options.tokens, count, options.dim) for count in heads]
    return [jax.random.normal(jax.random.key(seed), shape, DTYPE) for seed, shape in enumerate(shapes)]


def shards_of(arrays: list[jax.Array], ranks: int) -> list[Shards]:
    queries, keys, values, d_outs = (jnp.split(jaxattn.to_zigzag(x, ranks), ranks, axis=1) for x in arrays)
    stacked = jnp.stack(keys), jnp.stack(values)
    return [
        Shards(jnp.int32(rank), Inputs(queries[rank], keys[rank], values[rank]), *stacked, d_outs[rank])
        for rank in range(ranks)
    ]


def errors(arrays: list[jax.Array], ranks: list[Shards]) -> dict[str, float]:
    """How far the ranks' assembled results are from the unsharded call's, relative to its norm."""
    mailbox = [jax.new_ref(jnp.zeros(ranks[0].keys.shape, jnp.float32)) for _ in range(2)]
    results = [forward(shards) for shards in ranks]
    d_queries = [backward(*pair, mailbox).query for pair in zip(ranks, results, strict=True)]
    parts = [x.out for x in results], d_queries, *(list(box[...].astype(DTYPE)) for box in mailbox)
    found = {}
    for name, shards, whole in zip(("out", "dQ", "dK", "dV"), parts, unsharded(*arrays), strict=True):
        got = jaxattn.from_zigzag(jnp.concatenate(shards, axis=1), len(ranks)).astype(jnp.float32)
        want = whole.astype(jnp.float32)
        found[name] = float(jnp.linalg.norm(got - want) / jnp.linalg.norm(want))
    return found


def wall_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def print_projection(options: Options, forward_time: float, backward_time: float, whole_time: float) -> None:
    """Each GPU keeps the measured shard, so each step is a measured one; the sequence grows with the ring."""
    shard = options.tokens // options.ranks
    elements = 2 * shard * options.kv_heads * options.dim
    block, gradients = elements * jnp.dtype(DTYPE).itemsize, elements * 4
    steps = forward_time / options.ranks, backward_time / options.ranks
    print(f"\nA step takes {steps[0] * 1e3:.2f} ms forward and {steps[1] * 1e3:.2f} ms backward.")
    print("A projection, not a measurement, with the share of perfect scaling in brackets:\n")
    print("| GPUs | Tokens | Slowest link | Transfer a step | If transfers overlap | If they do not |")
    print("| --- | --- | --- | --- | --- | --- |")
    for gpus, (link, bandwidth) in LINKS.items():
        transfers = block / bandwidth, (block + gradients) / bandwidth
        perfect = whole_time * (gpus / options.ranks) ** 2 / gpus
        hidden = gpus * sum(map(max, steps, transfers)) + gradients / bandwidth  # the way home is exposed
        exposed = gpus * (sum(steps) + sum(transfers))
        times = " | ".join(f"{total * 1e3:.1f} ms ({perfect / total:.0%})" for total in (hidden, exposed))
        moved = " + ".join(f"{seconds * 1e3:.2f}" for seconds in transfers)
        print(f"| {gpus} | {gpus * shard:,} | {link}, {bandwidth / 1e9:.0f} GB/s | {moved} ms | {times} |")


def measure(options: Options, arrays: list[jax.Array], ranks: list[Shards]) -> bool:
    whole = time_jax(lambda: unsharded(*arrays))
    print(f"Unsharded: {whole.seconds * 1e3:.1f} ms on {current_hardware()}\n")
    print("| Rank | GPU time | Over an even share | Wall clock |\n| --- | --- | --- | --- |")
    timings: list[Timing] = []
    for rank, shards in enumerate(ranks):
        call = functools.partial(play, shards)
        timings.append(timing := time_jax(call))
        share, wall = timing.seconds * len(ranks) / whole.seconds, min(wall_seconds(call) for _ in range(3))
        print(f"| {rank} | {timing.seconds * 1e3:.2f} ms | {share:.3f} | {wall * 1e3:.2f} ms |")
    rank, slowest = max(enumerate(timings), key=lambda pair: pair[1].seconds)
    ratio = slowest.seconds * len(ranks) / whole.seconds
    print(f"\nThe slowest, rank {rank}, takes {ratio:.3f}/{len(ranks)} of the unsharded time; limit {LIMIT}.")
    for name, seconds in sorted(slowest.kernels.items(), key=lambda pair: -pair[1]):
        print(f"{seconds * 1e3:9.3f} ms  {name}")
    forward_time = time_jax(lambda: forward(ranks[rank])).seconds
    print_projection(options, forward_time, slowest.seconds - forward_time, whole.seconds)
    return ratio <= LIMIT


def main(options: Options) -> int:
    if options.check:
        options = dataclasses.replace(options, tokens=32 * options.ranks)
    elif current_hardware().platform != "gpu":
        sys.exit("Timing needs a GPU. Pass --check to compare the results on this device.")
    arrays = draw(options)
    ranks = shards_of(arrays, options.ranks)
    found = errors(arrays, ranks)
    print("Distance from the unsharded call:", ", ".join(f"{name} {x:.1e}" for name, x in found.items()))
    # Both sides round their weights and their result, each by at most half of this.
    if not all(error <= float(jnp.finfo(DTYPE).eps) for error in found.values()):
        sys.exit("The ring's results differ from the unsharded call's by more than rounding.")
    return 0 if options.check or measure(options, arrays, ranks) else 1


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Options, description=__doc__)))
