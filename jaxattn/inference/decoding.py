"""The decode step: one token a row through the model, reading and extending the KV cache.

Its fused form is a chain of matrix-vector kernels: four and attention for a block, and one for the head.
Biases, RoPE, the cache write, activations, residual sums and bfloat16 RMSNorms happen inside those. A
mixture of experts adds one for its router. They stand in only for what this module recognises completely;
anything else runs as the plain block. For a single row, one persistent kernel runs all blocks if it can.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxattn.hardware import current_hardware
from jaxattn.inference.cache import CachedAttention, KVCache, run_cached
from jaxattn.model.attention import Attention
from jaxattn.model.backends import Context
from jaxattn.model.block import Block, Kept, run_block
from jaxattn.model.config import FUSABLE_FIELDS, GPTConfig
from jaxattn.model.experts import ExpertLinear, Experts, MixtureOfExperts
from jaxattn.model.gpt import GPT
from jaxattn.model.layers import Linear, Norm, Residual, value_of
from jaxattn.model.mlp import MLP
from jaxattn.model.router import Router
from jaxattn.model.tensor_parallel import TensorParallelGPT
from jaxattn.ops import asks_for_xla
from pallas_kernels import persistent
from pallas_kernels.matmul.matvec import layers, tiles
from pallas_kernels.matmul.matvec.layers import Heads, Setting
from pallas_kernels.matmul.matvec.product import Rows, Weights
from pallas_kernels.persistent import kernel

_FUSABLE_MODULES = (Block, Attention, MLP)  # and no subclass; a Linear answers for itself

_mlp_sublayer = jax.jit(Block.mlp_sublayer)

type Reader = tuple[Norm | None, Linear]  # what reads the stream next


def decode_token(
    model: GPT, tokens: Int[Array, "batch"], cache: KVCache, active: Bool[Array, "batch"]
) -> tuple[Float[Array, "batch vocab"], KVCache]:
    """The float32 logits that follow `tokens`, and the cache with them written, but with its old lengths.

    A row that is not active, or whose cache is full, writes nothing, and its logits mean nothing.
    """
    writes = active & (cache.lengths >= 0) & (cache.lengths < cache.keys[0].shape[1])
    backend = CachedAttention(jnp.where(writes, cache.lengths + 1, 0), writes.astype(jnp.int32), span=None)
    step = FusedStep(model, backend, tokens, cache, active)
    x, cache = run_cached(step.forward, tokens[:, None], cache.lengths[:, None], cache, backend)
    return step.logits(x), cache


class StepBackend(Protocol):
    """An attention backend whose cache the kernels write themselves."""

    def places(self, window: int | None) -> tuple[Array, Array | None]:
        """`Heads.counts` and `Heads.pages`, for a layer with that window."""

    def row_pages(self, window: int | None) -> tuple[Array, Array | None]:
        """Each row's tokens with the new one, or 0 if it is idle, and its page table if there are pages."""

    def read(self, query: Array, keys: Array, values: Array, **options: Any) -> Array: ...


class KernelResidual(NamedTuple):
    """The residual stream between two kernels."""

    stream: Array  # [padded rows, width]
    normed: Rows | None = None  # its next norm, if the last kernel has prepared that


class FusedStep:
    """Runs each block of a decode step, and its head, on the kernels if they take it."""

    def __init__(
        self, model: GPT, backend: StepBackend, tokens: Int[Array, "batch"], *operands: object
    ) -> None:
        """`operands` are the step's other arrays, which may lie on several devices."""
        self.model, self.backend, self.batch = model, backend, len(tokens)
        on_one_device = not isinstance(model, TensorParallelGPT) and _on_one_device(model, tokens, operands)
        self.setting = Setting(current_hardware(jax.tree.leaves(model)[0]), model.config.norm_eps)
        allowed = on_one_device and not asks_for_xla(model.implementation) and _knows(model.config)
        allowed &= not jax.config.jax_enable_x64  # the kernels count in int32
        self.is_fused = [allowed and self._takes_block(block) for block in model.blocks]
        head, is_known = model.output_layer, type(model) is GPT and self._takes_norm(model.final_norm)
        self.is_fused.append(
            self.is_fused[-1] and is_known and head.bias is None and self._takes(head, model.dtype)
        )
        self.readers = [(block.attention_norm, block.attention.qkv) for block in model.blocks]
        self.readers.append((model.final_norm, model.output_layer))

    def forward(self, tokens: Array, positions: Array, backend: Any, *, cache: Any) -> tuple[Any, list[Kept]]:
        """As `GPT.forward`. `logits` takes its first result."""
        model, config = self.model, self.model.config
        if (stack := self._persistent_layers(cache)) is None:
            return model.forward(tokens, positions, backend, cache=cache, run=self.run_block)
        rotation = Context.at(config, positions, backend).rotation
        token = persistent.Token(self.backend.row_pages(None)[0], [x.ravel() for x in rotation or ()])
        scales, windows = zip(*((x.attention.scale, x.attention.window) for x in model.blocks), strict=True)
        setting = persistent.Setting(
            self.setting.hardware, config.norm_eps, config.activation, scales, windows
        )
        stream = model.embed(tokens, positions).astype(jnp.float32).ravel()
        stream, caches = kernel.run_layers(stream, token, stack, setting)
        return KernelResidual(stream[None]), list(map(Kept, caches))

    def _persistent_layers(self, cache: Any) -> list[persistent.Layer] | None:
        """The blocks as the persistent kernel takes them, if it does."""
        model, stack = self.model, []
        if self.batch > 1 or not all(self.is_fused[:-1]) or type(model) is not GPT:
            return None
        for block, (keys, values) in zip(model.blocks, cache, strict=True):
            attention, mlp = block.attention, block.mlp
            if not isinstance(mlp, MLP) or jax.tree.leaves(keys)[0].dtype != attention.dtype:
                return None
            norms = block.attention_norm, block.mlp_norm
            if mlp.config.activation != model.config.activation or any(x and x.centred for x in norms):
                return None
            linears = attention.qkv, attention.output, mlp.up, mlp.down
            qkv, output, up, down = (persistent.Linear(*_weights(x)[:2]) for x in linears)
            before, after = (norm and norm.weight[...] for norm in norms)
            cached = keys, values, self.backend.row_pages(attention.window)[1]
            stack.append(
                persistent.Layer(before, qkv, _head_gains(attention), output, after, up, down, *cached)
            )
        return stack if persistent.refusal(stack, self.setting.hardware) is None else None

    def run_block(
        self, layer: int, block: Block, x: Residual | KernelResidual, context: Context
    ) -> tuple[Residual | KernelResidual, Kept]:
        if not self.is_fused[layer]:
            return run_block(layer, block, self._plain(x), context)
        if isinstance(x, Residual):
            x = KernelResidual(_padded(x.added()[:, 0]))
        attention, mlp, setting = block.attention, block.mlp, self.setting
        attended, cache = self._attend(attention, _normed(x, block.attention_norm, attention.dtype), context)
        attended, output, kept = attended.reshape(self.batch, -1), _weights(attention.output), Kept(cache)
        if not (isinstance(mlp, MLP) or self._takes_experts(mlp)):
            stream = self._plain(self._add(x, Rows(attended), output, None))
            return _mlp_sublayer(block, stream, context._replace(cache=None))[0], kept
        first = mlp.up if isinstance(mlp, MLP) else mlp.router.logits
        x = self._add(x, Rows(attended), output, (block.mlp_norm, first))

        normed, shares = _normed(x, block.mlp_norm, mlp.dtype), None
        if isinstance(mlp, MLP):
            up, down = _weights(mlp.up, mlp.down), _weights(mlp.down)
        else:  # the chosen experts are one MLP, whose weights lie apart
            logits = layers.logits(normed, _weights(first).matrix, setting)
            experts, shares, _ = mlp.router.route(logits[: self.batch, : mlp.config.num_experts])
            up, down = (
                _weights(y)._replace(experts=experts.ravel()) for y in (mlp.experts.up, mlp.experts.down)
            )
        inner = layers.activate(normed, up, mlp.config.activation, mlp.config.gated_mlp, setting, shares)
        return self._add(x, inner, down, self.readers[layer + 1] if self.is_fused[layer + 1] else None), kept

    def _attend(self, attention: Attention, normed: Rows, context: Context) -> tuple[Array, Any]:
        counts, pages = self.backend.places(attention.window)
        heads, cache = Heads(counts, pages=pages), context.cache
        # The kernel writes only the model's dtype. For a cache in fp8 it fills a slot that stands apart.
        if is_apart := jax.tree.leaves(cache)[0].dtype != attention.dtype:
            heads, shape = Heads(jnp.ones_like(counts)), attention.cache_shapes[0]
            # Of unlike sizes, or XLA could give the two one buffer.
            cache = [jax.lax.empty((self.batch, slots, *shape), attention.dtype) for slots in (1, 2)]
        if context.rotation is not None:
            cos, sin = (_padded(table[:, 0, 0]) for table in context.rotation)
            heads = heads._replace(rotation=(cos, sin))
        heads = heads._replace(gains=_head_gains(attention))
        weights = _weights(attention.qkv, attention.output)
        query, keys, values = layers.project_heads(normed, weights, heads, cache[0], cache[1], self.setting)
        if is_apart:
            return context.backend.attend(query, keys, values[:, :1], context.cache, **attention.options)
        return self.backend.read(query, keys, values, **attention.options), (keys, values)

    def logits(self, x: Residual | KernelResidual) -> Float[Array, "batch vocab"]:
        model = self.model
        if not (self.is_fused[-1] and isinstance(x, KernelResidual)):
            return model.logits(model.normalise(self._plain(x)))[:, 0]
        normed, head = _normed(x, model.final_norm, model.dtype), _weights(model.output_layer).matrix
        return layers.logits(normed, head, self.setting)[: self.batch, : model.config.vocab_size]

    def hidden_and_logits(self, x: Residual | KernelResidual) -> tuple[Float[Array, "batch width"], Array]:
        """Also what the head reads. It is rounded first, so that the plain head gives the same logits."""
        hidden = self.model.normalise(self._plain(x))[:, 0]
        if self.is_fused[-1] and isinstance(x, KernelResidual):
            return hidden, self.logits(x._replace(normed=Rows(hidden)))
        return hidden, self.model.logits(hidden)

    def _add(self, x: KernelResidual, rows: Rows, weights: Weights, reader: Reader | None) -> KernelResidual:
        """The stream plus the product."""
        norm, following = reader or (None, None)
        gain, weights = (
            None,
            weights._replace(prefetched=None if following is None else _weights(following).matrix),
        )
        # A mean subtracted after the product would cancel digits, and an undivided norm can overflow float16.
        if norm is not None and not norm.centred and rows.values.dtype == jnp.bfloat16:
            gain = norm.weight[...]
        return KernelResidual(*layers.add_to_stream(rows, weights, x.stream, gain, self.setting))

    def _plain(self, x: Residual | KernelResidual) -> Residual:
        return x if isinstance(x, Residual) else Residual(x.stream[: self.batch, None])

    def _takes_block(self, block: Block) -> bool:
        if not _knows(block.attention.config) or (dtype := block.attention.dtype) != block.mlp.dtype:
            return False
        return all(
            type(module) in _FUSABLE_MODULES
            or (self._takes(module, dtype) if isinstance(module, Linear) else self._takes_norm(module))
            for path, module in nnx.iter_modules(block)
            if type(block.mlp) is not MixtureOfExperts or path[:1] != ("mlp",)
        )

    def _takes_norm(self, norm: object) -> bool:
        """One that comes from another model may differ from this one's config."""
        return type(norm) is Norm and norm.eps == self.setting.eps and not norm.unit_offset

    def _takes_experts(self, mlp: MixtureOfExperts) -> bool:
        """An expert is read once for each row that chose it, which pays only while few share one."""
        config, router, linears = mlp.config, mlp.router, (mlp.experts.up, mlp.experts.down)
        if (type(router), type(mlp.experts)) != (Router, Experts):
            return False
        return (
            (self.batch == 1 or 4 * self.batch * config.experts_per_token <= (config.num_experts or 0))
            and not (
                config.shared_expert_width or config.swiglu_limit or config.has_mlp_bias or config.router_bias
            )
            and all(self._takes(x, mlp.dtype) for x in (router.logits, *linears))
        )

    def _takes(self, layer: object, dtype: jnp.dtype) -> bool:
        found = _known_weights(layer)
        return found is not None and tiles.refusal(self.batch, found[0], dtype, self.setting.hardware) is None


def _knows(config: GPTConfig) -> bool:
    return (
        config.sets_only({*FUSABLE_FIELDS, "qk_norm"})
        and config.norm in (("rms",) if config.qk_norm else ("rms", "layer"))
        and config.position_encoding in ("learned", "rope")
        and config.activation in layers.ACTIVATIONS
        and config.head_size in layers.HEAD_SIZES
    )


def _on_one_device(*trees: object) -> bool:
    """XLA can split its own products among devices, but not the kernels."""
    meshes = {jax.typeof(x).sharding.mesh for x in jax.tree.leaves(trees)}
    meshes.add(jax.sharding.get_abstract_mesh())
    return all(mesh.size <= 1 and not mesh.explicit_axes and not mesh.manual_axes for mesh in meshes)


def _known_weights(layer: object) -> tuple[tiles.Matrix, Array | None] | None:
    """The matrix and the bias, if the layer's call is known to be just their product and sum."""
    if type(layer) is ExpertLinear:
        return layer.weight[...], value_of(layer.bias)
    if isinstance(layer, Linear):
        return layer.plain_weights() or layer.quantized_weights()
    return layer.quantized_weights() if isinstance(layer, ExpertLinear) else None


def _weights(linear: Linear | ExpertLinear, prefetched: Linear | None = None) -> Weights:
    known = _known_weights(linear)
    assert known is not None
    return Weights(*known, None if prefetched is None else _weights(prefetched).matrix)


def _head_gains(attention: Attention) -> tuple[Array, Array] | None:
    query, key = attention.query_norm, attention.key_norm
    return None if query is None or key is None else (query.weight[...], key.weight[...])


def _padded(x: Array) -> Array:
    return jnp.pad(x, ((0, tiles.padded(len(x)) - len(x)), (0, 0)))


def _normed(x: KernelResidual, norm: Norm | None, dtype: jnp.dtype) -> Rows:
    assert norm is not None, "norm_placement is not fusable"
    return Rows(norm(x.stream).astype(dtype)) if x.normed is None else x.normed
