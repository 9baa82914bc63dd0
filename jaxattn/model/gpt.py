"""The whole model: embeddings, blocks and head."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxattn import ops
from jaxattn.attention import arguments
from jaxattn.attention.dispatch import Request
from jaxattn.dtypes import float_dtype
from jaxattn.errors import InputError
from jaxattn.model import layers
from jaxattn.model.attention import Attention
from jaxattn.model.backends import AttentionBackend, Context, LayerCache, WholeSequence
from jaxattn.model.block import Block, Kept, RunBlock, run_block, run_layers
from jaxattn.model.config import PLAIN_HEAD_FIELDS, GPTConfig
from jaxattn.model.experts import MixtureOfExperts
from jaxattn.model.experts_beside_mlp import ExpertsBesideMLP
from jaxattn.model.latent_attention import LatentAttention
from jaxattn.model.layer_inputs import LayerInput, LayerInputs
from jaxattn.model.layers import TENSOR, Embedding, Linear, Norm, Precision, Residual, Stream
from jaxattn.model.mlp import MLP
from jaxattn.model.rope import highest_in_document
from jaxattn.ops.cross_entropy import shard_losses
from jaxattn.ops.quantized import widened_for

Ids = Int[Array | np.ndarray, "batch length"]


def sublayer_names(config: GPTConfig) -> list[str]:
    return ["attention", "mlp", *(["layer_input"] if config.layer_input_width else [])]


def part_names(config: GPTConfig) -> list[str]:
    """The parts that can be kept in float32. Each name is the prefix of that part's weights."""
    return [
        "token_embedding",
        *(["position_embedding"] if config.position_encoding == "learned" else []),
        *(["layer_inputs"] if config.layer_input_width else []),
        *(f"blocks.{layer}.{part}" for layer in range(config.num_layers) for part in sublayer_names(config)),
        *([] if config.tie_embeddings else ["head"]),
    ]


class GPT(nnx.Module):
    """A decoder-only transformer. It is a pytree, so it passes through `jax.jit` and `jax.grad`.

    Public are the call, `hidden_states`, `logits`, `config`, `dtype`, `param_dtype` and the weights' names.
    The other methods and attributes, and the classes of the layers, may change.

    Args:
        config: The architecture.
        rngs: Draws the initial weights, as GPT-2 does.
        dtype: Matrix products and attention run in it. Norms and softmax are always float32, and
            in float16 so is the residual stream.
        param_dtype: The weights are kept in it.
        implementation: The attention family; by default the best for the device. With "xla", the whole
            model is plain JAX: the norms, the activation and the biases' gradients too.
        backward: Attention's backward strategy, as in `dot_product_attention`.
        float32_parts: Parts such as "blocks.3.mlp" that are kept and run in float32 all the same.
    """

    shards = 1
    """Above 1, this is one of so many shards, inside `shard_map`. Its logits are its own tokens'."""

    def __init__(
        self,
        config: GPTConfig,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike = jnp.float32,
        implementation: str | None = None,
        backward: str = "auto",
        float32_parts: Collection[str] = (),
    ) -> None:
        _check_arguments(config, rngs, float32_parts)
        Request.of(implementation, backward)  # refuses a misspelt name now, and not at the first call
        self.config = config
        self.dtype = float_dtype(dtype)
        self.param_dtype = float_dtype(param_dtype)
        self.implementation, self.backward = implementation, backward
        self.float32_parts = tuple(part for part in part_names(config) if part in float32_parts)

        def table(name: str, rows: int) -> Embedding:
            dtype = self._precision(name).params
            return Embedding(config.width, rows, bias=False, dtype=dtype, key=rngs.params())

        def part(name: str) -> tuple[Precision, str | None, nnx.Rngs]:
            return self._precision(name), implementation, rngs

        def block(layer: int) -> Block:
            kind = LatentAttention if config.kv_latent_dim else Attention
            attention = kind(config, layer, *part(f"blocks.{layer}.attention"))
            mlp = _mlp(config, layer, *part(f"blocks.{layer}.mlp"))
            third = (
                LayerInput(config, *part(f"blocks.{layer}.layer_input")) if config.layer_input_width else None
            )
            return Block(config, attention, mlp, third, self.param_dtype)

        learned = config.position_encoding == "learned"
        self.token_embedding = table("token_embedding", config.vocab_size)
        self.position_embedding = table("position_embedding", config.context_length) if learned else None
        self.layer_inputs = LayerInputs(config, *part("layer_inputs")) if config.layer_input_width else None
        self.blocks = nnx.List([block(layer) for layer in range(config.num_layers)])
        self.final_norm = Norm(config, config.width, dtype=self.param_dtype)
        self.head = None if config.tie_embeddings else table("head", config.vocab_size)

    def __call__(
        self,
        tokens: Ids,
        *,
        positions: Ids | None = None,
        segment_ids: Ids | None = None,
        dropout_rng: Array | None = None,
    ) -> Float[Array, "batch length vocab"]:
        """Return the float32 logits of each next token.

        Args:
            tokens: Token ids, [batch, length].
            positions: Each token's position, [batch, length] or [1, length]; by default 0, 1, 2...
                Under LongRoPE a document's highest one chooses its factors, so give padding a low one.
            segment_ids: Only tokens with equal ids see each other, as in packed documents.
            dropout_rng: A key turns dropout on.
        """
        hidden = self.hidden_states(
            tokens, positions=positions, segment_ids=segment_ids, dropout_rng=dropout_rng
        )
        return self.logits(hidden)

    def hidden_states(
        self,
        tokens: Ids,
        *,
        positions: Ids | None = None,
        segment_ids: Ids | None = None,
        dropout_rng: Array | None = None,
    ) -> Stream:
        """Everything before the head, the final norm included. The arguments are those of a call."""
        tokens = _checked_ids("tokens", tokens, self.config.vocab_size)
        is_counted, positions = positions is None, self._checked_positions(positions, tokens.shape)
        if segment_ids is not None:  # here, since the blocks' jit would wrap large ids around
            segment_ids = arguments.integers("segment_ids", segment_ids, tokens.shape, "[batch, length]")
            if is_counted and self.config.rope_switch:  # or the documents before it would make one long
                positions += highest_in_document(-positions, segment_ids)
        if dropout_rng is not None:
            dropout_rng = arguments.dropout_key(dropout_rng)
        backend = WholeSequence(segment_ids, self.backward)
        return self.normalise(self.forward(tokens, positions, backend, dropout_rng=dropout_rng)[0])

    def forward(
        self,
        tokens: Array,
        positions: Array,
        backend: AttentionBackend,
        *,
        cache: Sequence[LayerCache] | None = None,
        dropout_rng: Array | None = None,
        run: RunBlock[Any] = run_block,
    ) -> tuple[Any, list[Kept]]:
        """The embeddings and the blocks, with no checks. Returns what `run_layers` does."""
        context = Context.at(self.config, positions, backend, cache=cache, dropout_rng=dropout_rng)
        key = backend.shard_key(layers.subkey(dropout_rng, 0))
        x = layers.dropout(self.embed(tokens, positions), self.config.embedding_dropout_rate, key)
        if self.layer_inputs is not None:
            context = context._replace(layer_input=self.layer_inputs(tokens, x))
        return run_layers(self.blocks, Residual(x), context, run)

    def embed(self, tokens: Array, positions: Array) -> Stream:
        """Return the residual stream as the first block reads it."""
        x = self.token_embedding.lookup(tokens).astype(jnp.float32) * self.config.embedding_scale
        if self.position_embedding is not None:
            x = x + self.position_embedding.lookup(positions).astype(jnp.float32)
        return x.astype(layers.wide_if_fp16(self.dtype))

    def normalise(self, x: Residual) -> Stream:
        """Turn the last block's output into what the head reads."""
        dtype = self._precision("token_embedding" if self.head is None else "head").compute
        return self.final_norm.add_and_norm(x, dtype, self.implementation)[1]

    @property
    def output_layer(self) -> Linear:
        return self.token_embedding if self.head is None else self.head

    def logits(self, hidden: Float[Array, "... width"]) -> Float[Array, "... vocab"]:
        """Apply the head to any slice of `hidden_states`. The result is float32."""
        hidden = arguments.as_array("hidden", hidden)
        if not jnp.issubdtype(hidden.dtype, jnp.floating) or hidden.shape[-1:] != (self.config.width,):
            raise InputError(
                f"hidden is {hidden.dtype}{list(hidden.shape)}; pass floats of shape "
                f"[..., {self.config.width}], as hidden_states returns. For tokens, call the model itself."
            )
        return self._head(hidden)

    def _head(self, hidden: Float[Array, "... width"]) -> Float[Array, "... vocab"]:
        logits, cap = self.output_layer(hidden, self.implementation, jnp.float32), self.config.logit_soft_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)

    def summed_loss(
        self, hidden: Stream, targets: Array, factor: Array | float = 1.0, *, sparse: bool = False
    ) -> Array:
        """`factor` times the cross-entropy of `logits(hidden)` in nats, summed over the targets from 0 up.

        `sparse` says that many may be below 0, so that it pays to gather the others.
        """
        head, coded = self.plain_head(), self.output_layer.quantized_weights()
        if coded is not None and coded[1] is None and self._has_bare_head:
            # The loss forms its gradient at once, so this copy is brief, and smaller than all the logits.
            hidden, head = widened_for(hidden, jax.lax.stop_gradient(coded[0]), hidden.dtype)
        shard = (TENSOR, self.config.vocab_size) if self.shards > 1 else None
        if head is not None:
            options: Any = {"sparse": sparse, "shard": shard, "implementation": self.implementation}
            return ops.cross_entropy(hidden, head, targets, factor=factor, **options)
        if shard is not None:
            losses = shard_losses(self.logits(hidden), targets, *shard)[0]
            return jax.lax.psum(factor * losses.sum(where=targets >= 0), TENSOR)
        losses = optax.softmax_cross_entropy_with_integer_labels(self.logits(hidden), jnp.maximum(targets, 0))
        return factor * losses.sum(where=targets >= 0)

    def plain_head(self) -> Float[Array, "vocab width"] | None:
        """For a kernel that stands in for `logits`: the matrix, if that is known to be just its product."""
        matrix, bias = self.output_layer.plain_weights() or (None, None)
        return matrix if self._has_bare_head and bias is None else None

    @property
    def _has_bare_head(self) -> bool:
        return type(self) is GPT and self.config.sets_only(PLAIN_HEAD_FIELDS)

    def _precision(self, part: str) -> Precision:
        if part in self.float32_parts:
            return Precision(jnp.dtype(jnp.float32), jnp.dtype(jnp.float32))
        return Precision(self.dtype, self.param_dtype)

    def _checked_positions(self, positions: Ids | None, shape: tuple[int, ...]) -> Array:
        # RoPE is defined at any position, while a learned table ends.
        limit = None if self.position_embedding is None else self.config.context_length
        if positions is None:
            if limit is not None and shape[1] > limit:
                raise InputError(
                    f"The input has {shape[1]} tokens a row, and the model's context_length is {limit}. "
                    "Pass fewer tokens."
                )
            return jnp.arange(shape[1])[None]
        checked = _checked_ids("positions", positions, limit)
        if checked.shape not in (shape, (1, shape[1])):
            raise InputError(f"positions has shape {checked.shape}; it must have the tokens' shape {shape}.")
        return checked


def _mlp(config: GPTConfig, layer: int, *rest: Any) -> MLP | MixtureOfExperts:
    if not config.has_experts(layer):
        return MLP(config, config.inner_width_of(layer), *rest)
    if config.experts_beside_mlp:
        return ExpertsBesideMLP(config, config.inner_width_of(layer), *rest)
    return MixtureOfExperts(config, *rest)


def _check_arguments(config: object, rngs: object, float32_parts: Collection[str]) -> None:
    if not isinstance(config, GPTConfig):
        raise InputError(
            f"config is of type {type(config).__name__}; pass a GPTConfig. "
            "GPTConfig.from_dict makes one from a dict."
        )
    if not isinstance(rngs, nnx.Rngs):
        raise InputError(f"rngs is of type {type(rngs).__name__}; pass flax.nnx.Rngs(seed).")
    if isinstance(float32_parts, str):
        raise InputError(f"float32_parts is one string; pass a list, as in [{float32_parts!r}].")
    if not isinstance(float32_parts, Collection):  # this check would use up an iterator
        raise InputError(f"float32_parts is of type {type(float32_parts).__name__}; pass a list of names.")
    if unknown := sorted(set(float32_parts) - set(part_names(config))):
        raise InputError(
            f"float32_parts names {unknown[0]!r}, which this model lacks. "
            "Parts are named like 'token_embedding', 'blocks.0.attention' and 'blocks.0.mlp'."
        )


def _checked_ids(name: str, ids: Any, limit: int | None) -> Array:
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(ids))
    if not isinstance(ids, jax.Array):
        try:
            ids = jnp.asarray(ids) if traced else np.asarray(ids)
        except (TypeError, ValueError) as error:
            raise InputError(f"The rows of {name} differ in length. Pad them to one length.") from error
    if ids.ndim != 2 or ids.size == 0 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise InputError(
            f"{name} is {ids.dtype}{list(ids.shape)}; it must be integers of shape [batch, length], "
            "with at least one of each."
        )
    if limit is not None and not traced:
        with jax.ensure_compile_time_eval():
            lowest, highest = int(ids.min()), int(ids.max())
        if lowest < 0 or highest >= limit:
            outside = lowest if lowest < 0 else highest
            raise InputError(f"{name} holds {outside}, and this model takes 0 to {limit - 1}.")
    arguments.refuse_beyond_int32(name, ids)
    return jnp.asarray(ids, jnp.int32)
