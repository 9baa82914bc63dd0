"""Tensor parallelism: one shard of a model, and the model that runs its shards inside `shard_map`.

The residual stream is whole on every shard. A sublayer ends in one all-reduce, and so does its gradient.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jaxtyping import Array, Float

from jaxattn.errors import InputError
from jaxattn.model.backends import AttentionBackend, LayerCache
from jaxattn.model.block import Kept, RunBlock, run_block
from jaxattn.model.config import GPTConfig
from jaxattn.model.experts import MixtureOfExperts
from jaxattn.model.gpt import GPT
from jaxattn.model.layers import TENSOR, Embedding
from jaxattn.model.lora import LoRALinear
from jaxattn.model.quantized import QuantizedLinear
from jaxattn.model.splits import Split, check_shards, dense_mlp, plan_splits, token_tables
from jaxattn.model.weights import abstract_model, map_weights, named_modules


def own_shard(model: GPT, weights: Mapping[str, Split]) -> GPT:
    """The model that one shard runs. Each of `weights` leads with the shards' axis, of which it takes one."""

    def first(x: Any) -> Any:
        return jax.ShapeDtypeStruct(x.shape[1:], x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x[0]

    if not weights:
        return model
    model = _as(GPT, map_weights(model, lambda name, x: first(x) if name in weights else x))
    model.shards = shards = next(iter(weights.values())).shards
    for table in token_tables(model).values():
        if isinstance(table, Embedding):
            table.whole_rows = model.config.vocab_size
    for block in model.blocks:
        block.attention.shards, mlp = shards, dense_mlp(block.mlp)
        if isinstance(block.mlp, MixtureOfExperts):
            block.mlp.experts.shards = shards
        for layer in [block.attention.output, *([] if mlp is None else [mlp.down])]:
            layer.is_row_parallel = True
            if isinstance(layer, QuantizedLinear):
                layer.group = min(layer.group, layer.coded.matrix.shape[1])
    for path, module in named_modules(model).items():
        for name, factors in module.lora.items() if isinstance(module, LoRALinear) else ():
            if f"{path}.lora.{name}.b" in weights:
                factors.first_row //= shards
    return model


class TensorParallelGPT(GPT):
    """A `GPT` whose weights lie on the devices of `mesh`. Its calls take and give whole arrays."""

    mesh: Mesh
    splits: tuple[tuple[str, Split], ...]

    @classmethod
    def of(cls, model: GPT, devices: Sequence[jax.Device]) -> "TensorParallelGPT":
        """`model` has shapes for weights, and so has the result. `place` makes those that fit them."""
        splits = plan_splits(model, len(devices))
        split = _as(cls, map_weights(model, lambda name, x: splits[name].apply(x) if name in splits else x))
        split.mesh = Mesh(np.array(devices), (TENSOR,), axis_types=(AxisType.Auto,))
        split.splits = tuple(splits.items())
        return map_weights(split, lambda name, x: x.update(sharding=split._sharding(name in splits)))

    def place(self, name: str, whole: np.ndarray) -> Array:
        """Each device gets its own share from the host."""
        split = dict(self.splits).get(name)
        return jax.device_put(split.apply(whole) if split else whole, self._sharding(split is not None))

    def on_host(self) -> GPT:
        """The same model with whole weights, as NumPy arrays."""
        splits = dict(self.splits)

        def whole(name: str, x: Array) -> np.ndarray:
            return splits[name].undo(np.asarray(x)) if name in splits else np.asarray(x)

        return _as(GPT, map_weights(self, whole))

    @property
    def cache_sharding(self) -> NamedSharding:
        """Keys and values are split by heads. All heads read latent attention's one."""
        return NamedSharding(self.mesh, jax.P() if self.config.kv_latent_dim else jax.P(None, None, TENSOR))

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
        # A caller's own `run` may hold tracers, which must not stay in jit's cache.
        forward = _jitted_forward if run is run_block else functools.partial(_forward, run=run)
        return forward(self, (tokens, positions, backend), cache, dropout_rng)

    def _head(self, hidden: Array) -> Float[Array, "... vocab"]:
        return _logits(self, hidden)

    def on_shards(self, function: Callable[..., Any], in_specs: tuple[Any, ...], out_specs: Any) -> Any:
        """`function` takes a shard of the model, and then the result's arguments."""
        self._refuse_replaced_layers()
        splits, (weights, structure) = dict(self.splits), jax.tree.flatten(self)
        own = jax.tree.leaves(map_weights(self, lambda name, _: self._sharding(name in splits)))

        def of_shard(weights: list[Array], *arguments: Any) -> Any:
            return function(own_shard(jax.tree.unflatten(structure, weights), splits), *arguments)

        specs = [sharding.spec for sharding in own], *in_specs
        return functools.partial(
            jax.shard_map(of_shard, mesh=self.mesh, in_specs=specs, out_specs=out_specs), weights
        )

    def _refuse_replaced_layers(self) -> None:
        """A user's module would take a shard for the whole layer, and add its bias once for each."""
        modules = named_modules(self)
        for layer in (name.rpartition(".")[0] for name, _ in self.splits):
            if not type(modules.get(layer)).__module__.startswith("jaxattn."):
                raise InputError(
                    f"{layer.partition('.lora.')[0]} is split over devices, so no other module can stand in "
                    "for it. Load the model without tensor_parallel, or pass a LoRA as load's adapter."
                )

    def _sharding(self, is_split: bool) -> NamedSharding:
        return NamedSharding(self.mesh, jax.P(TENSOR) if is_split else jax.P())


def _forward(model: TensorParallelGPT, inputs: Any, cache: Any, key: Any, run: Any = run_block) -> Any:
    def of_shard(shard: GPT, inputs: Any, cache: Any, key: Any) -> Any:
        return shard.forward(*inputs, cache=cache, dropout_rng=key, run=run)

    heads: Any = model.cache_sharding.spec
    whole: Any = jax.P()
    kept = [Kept(heads, whole)] * len(model.blocks)
    return model.on_shards(of_shard, (whole, heads, whole), (whole, kept))(inputs, cache, key)


_jitted_forward = jax.jit(_forward)


@jax.jit
def _logits(model: TensorParallelGPT, hidden: Array) -> Array:
    def of_shard(shard: GPT, hidden: Array) -> Array:
        return jax.lax.all_gather(
            shard._head(hidden), TENSOR, axis=hidden.ndim - 1, tiled=True, to="invarying"
        )

    return model.on_shards(of_shard, (jax.P(),), jax.P())(hidden)[..., : model.config.vocab_size]


def tensor_devices(config: GPTConfig, count: int) -> list[jax.Device]:
    """The default device and the next ones of its kind, to split such a model over. None for a count of 1."""
    if count == 1:
        return []
    check_shards(abstract_model(config), count)
    first = jax.numpy.zeros(()).devices().pop()
    alike = [x for x in jax.local_devices(backend=first.platform) if x.device_kind == first.device_kind]
    if count > len(alike):
        raise InputError(
            f"tensor_parallel is {count}, and this process has {len(alike)} x {first.device_kind}. "
            "Lower it, or see that CUDA_VISIBLE_DEVICES shows enough GPUs."
        )
    start = alike.index(first)
    return (alike[start:] + alike[:start])[:count]


def _as[M: GPT](kind: type[M], model: GPT) -> M:
    """`model` is a copy that nothing else holds."""
    for name in ("mesh", "splits"):
        if hasattr(model, name):
            delattr(model, name)
    object.__setattr__(model, "__class__", kind)
    return model  # type: ignore[return-value]
