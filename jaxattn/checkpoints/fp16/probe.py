"""A short forward pass in float32 and in fp16 side by side, holding one part of the model at a time."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxattn.checkpoints.source import Progress, Source
from jaxattn.errors import InputError
from jaxattn.model.backends import Context, LayerCache, WholeSequence
from jaxattn.model.block import Block, Kept, run_layers
from jaxattn.model.experts import ExpertLinear
from jaxattn.model.gpt import GPT, sublayer_names
from jaxattn.model.layer_inputs import LayerInputs
from jaxattn.model.layers import Linear, Residual
from jaxattn.model.router import Router, Routing
from jaxattn.model.weights import abstract_model, part_of, stored_dtype

_TOKENS = 64
_HEAD_ROWS = 16384
_TEXT = (
    "The harbour was quiet that morning, and the first boats came in at 6:45. By noon, 312 crates of "
    "herring had been weighed and sold.\n\nQuestion: What is 17 times 23?\nAnswer: 391.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n"
)


@dataclasses.dataclass(frozen=True)
class PartProbe:
    """What one part of the model does to the probe's tokens."""

    peak: float
    """The largest magnitude, in float32, of the values that fp16 would have to hold."""
    error: float = 0.0
    """What fp16 in this part alone changes in the residual stream, as a share of a token's length."""


@dataclasses.dataclass(frozen=True)
class Probe:
    tokens: int
    parts: dict[str, PartProbe]
    residual_peak: float
    logit_difference: float
    logit_peak: float
    same_top_token: int


Judge = Callable[[str, PartProbe], bool]
"""Takes a part and its measurements, and says whether to keep it in float32."""

type Streams = tuple[Array, Array]  # the residual stream of the float32 model, and that of the fp16 model


def run_probe(source: Source, keeps_float32: Judge, progress: Progress) -> Probe:
    tokens = _probe_tokens(source)
    positions = np.arange(tokens.size)[None]
    passes = _TwoPasses(source, keeps_float32, progress)
    context = Context.at(source.config, jnp.asarray(positions), WholeSequence())
    with jax.default_matmul_precision("highest"):
        streams = passes.embed(tokens, positions)
        if source.config.layer_input_width:
            context = context._replace(layer_input=passes.layer_inputs(tokens, positions, streams))
        streams, _ = run_layers(passes.exact.blocks, streams, context, passes.run_block)
        exact, half = passes.logits(streams)
    progress("Probing fp16", 1.0)
    with np.errstate(invalid="ignore"):
        difference, peak = float(np.abs(exact - half).max()), float(np.abs(exact).max())
    same = int((exact.argmax(-1) == half.argmax(-1)).sum())
    return Probe(tokens.size, passes.parts, passes.residual_peak, difference, peak, same)


class _TwoPasses:
    """Runs each part of the model in both dtypes, and measures it."""

    def __init__(self, source: Source, keeps_float32: Judge, progress: Progress) -> None:
        self.source, self.keeps_float32, self.progress = source, keeps_float32, progress
        # The xla family serves any dtype and head dim on any device.
        self.exact = abstract_model(source.config, implementation="xla")
        self.half = abstract_model(source.config, implementation="xla", dtype=jnp.float16)
        self.parts: dict[str, PartProbe] = {}
        self.residual_peak = 0.0

    def embed(self, tokens: np.ndarray, positions: np.ndarray) -> Streams:
        ids = {"token_embedding.weight": tokens[0], "position_embedding.weight": positions[0]}
        exact = half = dict.fromkeys(ids, np.zeros((tokens.size, self.source.config.width), np.float32))

        def stream(tables: dict[str, np.ndarray]) -> Array:
            """Each table holds only the probe's rows, in their order."""
            return _embed(_holding(self.exact, tables), positions, positions)

        for name in filter(self.source.weights.__contains__, ids):
            rows = self._table(name)[ids[name]].astype(np.float32)
            exact = exact | {name: rows}
            error = _relative_error(stream(exact), stream(exact | {name: _rounded(rows)}))
            kept = self._judge(part_of(name), PartProbe(0.0, error))
            half = half | {name: rows if kept else _rounded(rows)}
        return stream(exact), stream(half)

    def layer_inputs(self, tokens: np.ndarray, positions: np.ndarray, streams: Streams) -> list[Streams]:
        weights = self._read("layer_inputs.projection")
        weights["layer_inputs.table.weight"] = jnp.asarray(
            self._table("layer_inputs.table.weight")[tokens[0]], jnp.float32
        )
        exact, half = (
            _holding(x, y).layer_inputs for x, y in ((self.exact, weights), (self.half, _narrowed(weights)))
        )
        wanted = _layer_inputs(exact, positions, streams[0])
        error = _relative_error(np.stack(wanted), np.stack(_layer_inputs(half, positions, streams[0])))
        peak = max(float(np.abs(x).max()) for x in (*wanted, streams[0]))
        kept = self._judge("layer_inputs", PartProbe(peak, error))
        return list(zip(wanted, _layer_inputs(exact if kept else half, positions, streams[1]), strict=True))

    def run_block(self, layer: int, block: Block, streams: Streams, context: Context) -> tuple[Streams, Kept]:
        """Like the streams, a layer's input and any shared keys and values come as one for each model."""
        self.progress("Probing fp16", layer / self.source.config.num_layers)
        pairs = zip(context.cache or (None, None), context.layer_input or (None, None), strict=True)
        contexts = [context._replace(cache=cache, layer_input=own) for cache, own in pairs]
        kept = {}
        for sublayer in sublayer_names(self.source.config):
            streams, kept[sublayer] = self._run_part(layer, sublayer, streams, contexts)
        if block.layer_scale is not None:
            block = _holding(block, {"layer_scale": self._table(f"blocks.{layer}.layer_scale")})
            streams = block.scaled(Residual(streams[0])).stream, block.scaled(Residual(streams[1])).stream
        return streams, Kept(kept["attention"])

    def _run_part(
        self, layer: int, sublayer: str, streams: Streams, contexts: list[Context]
    ) -> tuple[Streams, Any]:
        part = f"blocks.{layer}.{sublayer}"
        weights = {name.split(".", 2)[2]: x for name, x in self._read(part).items()}
        exact = _holding(self.exact.blocks[layer], weights)
        half = _holding(self.half.blocks[layer], _narrowed(weights))
        after, own, peak = _run_watched(exact, sublayer, streams[0], contexts[0])
        error = _relative_error(after, _run_sublayer(half, sublayer, streams[0], contexts[0], own.routing)[0])
        self.residual_peak = max(self.residual_peak, float(np.abs(after).max()))
        if self._judge(part, PartProbe(float(peak), error)):
            other, (cache, _), _ = _run_watched(exact, sublayer, streams[1], contexts[1])
        else:
            other, cache = _run_sublayer(half, sublayer, streams[1], contexts[1], None)
        return (after, other), (own.cache, cache)

    def logits(self, streams: Streams) -> tuple[np.ndarray, np.ndarray]:
        part = "token_embedding" if self.source.config.tie_embeddings else "head"
        model = _holding(self.exact, self._read("final_norm"))
        exact, half = (np.asarray(_normalise(model, Residual(x))) for x in streams)
        so_far = self.parts.get(part, PartProbe(0.0))
        kept = self._judge(part, PartProbe(float(np.abs(exact).max()), so_far.error))
        table, pairs = self._table(name := f"{part}.weight"), []
        for start in range(0, len(table), _HEAD_ROWS):
            rows = table[start : start + _HEAD_ROWS].astype(np.float32)
            operands = (rows, exact), (rows, half) if kept else (_rounded(rows), _rounded(half))
            pairs.append([_logits(_holding(self.exact, {name: head}), hidden) for head, hidden in operands])
        both = np.concatenate(pairs, axis=-1)
        return both[0], both[1]

    def _judge(self, part: str, probe: PartProbe) -> bool:
        self.parts[part] = probe
        return self.keeps_float32(part, probe)

    def _table(self, name: str) -> np.ndarray:
        weight = self.source.weights[name]
        return weight.read(weight.pieces[0].stored.dtype)

    def _read(self, prefix: str) -> dict[str, Array]:
        found = {name: weight for name, weight in self.source.weights.items() if name.startswith(prefix)}
        return {name: jnp.asarray(weight.read(np.float32)) for name, weight in found.items()}


def _holding[M: nnx.Module](module: M, weights: Mapping[str, ArrayLike]) -> M:
    """A copy of `module` with only these weights, of any shapes, and None for the others."""
    name_of = functools.partial(jax.tree_util.keystr, simple=True, separator=".")
    return jax.tree.map_with_path(lambda path, _: weights.get(name_of(path[:-1])), module)


def _narrowed(weights: dict[str, Array]) -> dict[str, Array]:
    return {name: x.astype(stored_dtype(name, jnp.float16, ())) for name, x in weights.items()}


def _sublayer(block: Block, sublayer: str, stream: Array, context: Context) -> tuple[Array, LayerCache]:
    x, cache = Residual(stream), None
    if sublayer == "attention":
        x, cache = block.attention_sublayer(block.input_norm(x, context.backend), context)
    elif sublayer == "mlp":
        x, _ = block.mlp_sublayer(x, context)
    else:
        x = block.layer_input_sublayer(x, context)
    return x.added(), cache


_embed, _normalise, _logits = jax.jit(GPT.embed), jax.jit(GPT.normalise), jax.jit(GPT.logits)
_layer_inputs = jax.jit(LayerInputs.__call__)


@functools.partial(jax.jit, static_argnums=1)
def _run_sublayer(
    block: Block, sublayer: str, stream: Array, context: Context, routing: Routing | None
) -> tuple[Array, LayerCache]:
    """A `routing` replaces the router's. Any rounding flips a near tie, which says nothing about fp16."""
    if routing is not None:
        block = nnx.recursive_map(lambda _, x: (lambda *_: routing) if isinstance(x, Router) else x, block)
    return _sublayer(block, sublayer, stream, context)


@functools.partial(jax.jit, static_argnums=1)
def _run_watched(block: Block, sublayer: str, stream: Array, context: Context) -> tuple[Array, Kept, Array]:
    """Also returns the largest magnitude of the values that the sublayer holds in its own dtype."""
    held: list[Array] = []
    routings: list[Routing] = []

    class WatchedExperts(ExpertLinear):
        def __init__(self, inner: ExpertLinear) -> None:
            self.weight, self.bias = inner.weight, inner.bias

        def __call__(self, x: Array, *arguments: Any, **options: Any) -> Array:
            held.extend([x, super().__call__(x, *arguments, **options)])
            return held[-1]

    class WatchedLinear(Linear):
        def __init__(self, inner: Linear) -> None:
            self.inner = inner

        def __call__(self, x: Array, implementation: str | None = None, out_dtype: Any = None) -> Array:
            result = self.inner.defer_bias(x, implementation)
            held.extend([x, result.values, result.added(implementation)])
            return held[-1]

    class WatchedAttention(WholeSequence):
        def attend(self, query: Array, key: Array, value: Array, cache: None, **options: Any) -> Any:
            held.extend([query, key, value])
            return super().attend(query, key, value, cache, **options)

    def route(router: Router, *arguments: Any) -> Routing:
        routings.append(router(*arguments))
        return routings[0]

    def watched(_: Any, x: Any) -> Any:
        if isinstance(x, ExpertLinear):
            return WatchedExperts(x)
        if isinstance(x, Router):
            return functools.partial(route, x)
        return WatchedLinear(x) if isinstance(x, Linear) else x

    block = nnx.recursive_map(watched, block)
    after, cache = _sublayer(block, sublayer, stream, context._replace(backend=WatchedAttention()))
    peak = jnp.stack([jnp.abs(values).max() for values in held]).max()
    kept = Kept(cache, *routings)
    del held[:], routings[:]  # the classes above live until Python collects cycles
    return after, kept, peak


def _rounded(x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return x.astype(np.float16).astype(np.float32)


def _relative_error(exact: ArrayLike, other: ArrayLike) -> float:
    with np.errstate(all="ignore"):
        wanted, got = np.asarray(exact, np.float64), np.asarray(other, np.float64)
        errors = np.linalg.norm(got - wanted, axis=-1) / (np.linalg.norm(wanted, axis=-1) + 1e-300)
    return float(np.where(np.isnan(errors), np.inf, errors).max())


def _probe_tokens(source: Source) -> np.ndarray:
    """Real text where the tokenizer allows it: a model's largest activations sit on particular tokens."""
    config = source.config
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=_TOKENS)
    if config.bos_id is not None and 0 <= config.bos_id < config.vocab_size:
        tokens[0] = config.bos_id
    with contextlib.suppress(InputError):
        if (tokenizer := source.tokenizer()) is not None:
            text = tokenizer.encode(_TEXT, special_tokens=True)[:_TOKENS]
            if text.size and text.max() < config.vocab_size:
                tokens = text.astype(tokens.dtype)
    return tokens[None, : config.context_length]
