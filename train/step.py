"""The training step and the validation loss, as pure functions of arrays.

The loss is a sum over the whole batch divided by a count over the whole batch. On a mesh the model runs
inside one `shard_map`, so that each kernel sees a shard. The optimizer runs outside it, on global arrays:
the gradient's norm, and the decision to skip a step, are then one for all devices.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from jaxattn.attention.vjp import RESIDUAL_NAME
from jaxattn.loss_scale import LossScaleState
from jaxattn.model import GPT
from jaxattn.model.backends import Context, WholeSequence
from jaxattn.model.block import Block, Kept, run_block
from jaxattn.model.fp8 import with_fp8
from jaxattn.model.layers import Norm, Residual
from jaxattn.model.lora import is_factor
from jaxattn.model.tensor_parallel import own_shard
from jaxattn.model.weights import copy_of, map_weights, named_weights, with_weights
from pallas_kernels.common.varying import vary_like

from .balance import Balance, are_tokens
from .data.batches import IGNORED, Batch
from .distributed.mesh import AXES
from .distributed.placement import BATCH_SPEC, Placement
from .optimizer import applied_steps
from .update import Weights, copy_dtypes, global_norm, widened

_KEEP_ATTENTION = jax.checkpoint_policies.save_only_these_names(RESIDUAL_NAME)


class TrainState(NamedTuple):
    weights: Weights
    """The float32 master copy of those that are trained."""
    opt_state: Any
    copies: Weights | None = None
    """Some weights again, in the model's dtype. The update writes them; the model casts the others itself."""
    frozen: Weights | None = None
    """Under LoRA, the base, in the model's dtype."""

    @property
    def whole(self) -> Weights:
        return (self.frozen or {}) | self.weights


class Losses(NamedTuple):
    cross_entropy: jax.Array
    balance: Balance | None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Learner:
    """The model, the optimizer and the mesh: all that stays the same from step to step."""

    model: GPT
    """Its weights are shapes only; the real ones are in the state."""
    optimizer: optax.GradientTransformationExtraArgs
    schedule: optax.Schedule
    accumulation_steps: int
    placement: Placement | None = None
    """None on the default device alone."""
    remat: bool = False
    """Keep only each block's input and attention's out and lse. It needs a placement, if on one device."""
    fp8: bool = False
    """Steps run their products in fp8. `model`, and so validation, stays in 16 bits."""
    sparse_targets: bool = False
    """Many targets are ignored, as in chats."""
    balance_weight: float = 0.0

    @functools.cached_property
    def trained(self) -> Weights:
        """The shapes of the weights that are trained: an adapter's if there is one, else all."""
        shapes = named_weights(self.model)
        return {name: shape for name, shape in shapes.items() if is_factor(name)} or shapes

    @functools.cached_property
    def frozen(self) -> Weights:
        return {name: shape for name, shape in named_weights(self.model).items() if name not in self.trained}

    def train_step(
        self, state: TrainState, batch: Batch, run_key: jax.Array, step: jax.Array
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        scale = state.opt_state.scale if isinstance(state.opt_state, LossScaleState) else None
        readable = state.whole | (state.copies or {})
        losses, grads = self.losses_and_grads(readable, batch, jax.random.fold_in(run_key, step), scale)
        with jax.named_scope("optimizer"):
            norm = global_norm(grads) if scale is None else global_norm(grads) / scale
            updates, opt_state = self.optimizer.update(
                grads, state.opt_state, state.weights, norm=norm, grads_finite=jnp.isfinite(norm)
            )
            weights: Any = optax.apply_updates(state.weights, updates)
            copies = None if state.copies is None else self.copies_of(weights)
        metrics = {
            "loss": losses.cross_entropy,
            "grad_norm": norm,
            "learning_rate": jnp.asarray(self.schedule(applied_steps(state.opt_state))),
        }
        if losses.balance is not None:
            metrics |= losses.balance.metrics()
        if isinstance(opt_state, LossScaleState):
            metrics |= {"loss_scale": state.opt_state.scale, "skipped": opt_state.skipped}
        return TrainState(weights, opt_state, copies, state.frozen), metrics

    def copies_of(self, weights: Weights) -> Weights:
        """The 16-bit copies. None with remat, to save memory, or FSDP, which would sum 16-bit gradients."""
        if self.frozen or self.remat or (self.placement is not None and self.placement.fsdp):
            return {}
        return {name: weights[name].astype(dtype) for name, dtype in copy_dtypes(self.model).items()}

    def evaluate(self, weights: Weights, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """The summed loss without dropout, and the count of targets."""
        if self.placement is None:
            return self._losses(weights, batch, None).cross_entropy, _count(batch)

        def on_shard(weights: Weights, batch: Batch) -> jax.Array:
            return jax.lax.psum(self._losses(weights, batch, None).cross_entropy, AXES)

        in_specs = (self._weight_specs, BATCH_SPEC)
        sharded = jax.shard_map(on_shard, mesh=self.placement.mesh, in_specs=in_specs, out_specs=P())
        return sharded(weights, batch), _count(batch)

    def losses_and_grads(
        self, weights: Weights, batch: Batch, key: jax.Array, scale: jax.Array | None = None
    ) -> tuple[Losses, Weights]:
        """Return the mean losses, and their float32 gradient times `scale`."""
        count = jnp.maximum(_count(batch), 1).astype(jnp.float32)
        if (placement := self.placement) is None:
            return self._local_loss_and_grads(weights, batch, key, count, scale)
        specs = {name: self._weight_specs[name] for name in self.trained}
        replicated = [name for name, spec in specs.items() if AXES not in spec]

        def on_shard(weights: Weights, *rest: Any) -> tuple[Losses, Weights]:
            # Left to JAX, gradients would be summed over devices in 16 bits, and once for each microbatch.
            own = jax.lax.pcast({name: weights[name] for name in replicated}, AXES, to="varying")
            loss, grads = self._local_loss_and_grads(weights | own, *rest)
            loss, sums = jax.lax.psum((loss, {name: grads[name] for name in replicated}), AXES)
            return loss, placement.agreed(grads | sums)

        in_specs = (self._weight_specs, BATCH_SPEC, P(), P(), P())
        sharded = jax.shard_map(on_shard, mesh=placement.mesh, in_specs=in_specs, out_specs=(P(), specs))
        return sharded(weights, batch, key, count, scale)

    def _local_loss_and_grads(
        self, weights: Weights, batch: Batch, key: jax.Array, count: jax.Array, scale: jax.Array | None
    ) -> tuple[Losses, Weights]:
        """What this device's tokens add to the loss and to its gradient."""
        scale_or_one = 1.0 if scale is None else scale
        trained = {name: weights[name] for name in self.trained}
        model = with_fp8(self.model) if self.fp8 else copy_of(self.model)
        if scale is not None:
            model.set_attributes(Norm, narrow_gradient=True)
        learner = dataclasses.replace(self, model=model)

        def objective(trained: Weights, part: Batch, key: jax.Array) -> tuple[jax.Array, Losses]:
            total, balance = learner._losses(weights | trained, part, key, scale_or_one / count)
            mean = total / scale_or_one
            if balance is not None:
                balance = balance._replace(loss=balance.loss / self.accumulation_steps)
                total += scale_or_one * self.balance_weight * balance.loss
            return total, Losses(mean, balance)

        def of_microbatch(part: Batch, key: jax.Array) -> tuple[Losses, Weights]:
            grads, losses = jax.grad(objective, has_aux=True)(trained, part, key)
            return losses, widened(grads)

        if self.accumulation_steps == 1:
            return of_microbatch(batch, key)

        def accumulate(total: Any, inputs: tuple[Batch, jax.Array]) -> tuple[Any, None]:
            return optax.tree.add(total, of_microbatch(*inputs)), None

        # Each microbatch takes every n-th sequence, so it holds the same ones on any mesh.
        n = self.accumulation_steps
        parts = jax.tree.map(lambda rows: rows.reshape(-1, n, rows.shape[1]).swapaxes(0, 1), batch)
        config = self.model.config
        layers = sum(map(config.has_experts, range(config.num_layers)))
        balance = Balance(jnp.zeros(()), jnp.zeros((layers, config.num_experts))) if layers else None
        zero = vary_like((Losses(jnp.zeros(()), balance), optax.tree.zeros_like(trained, jnp.float32)), batch)
        return jax.lax.scan(accumulate, zero, (parts, jax.random.split(key, n)))[0]

    def _losses(
        self, weights: Weights, batch: Batch, key: jax.Array | None, factor: jax.Array | float = 1.0
    ) -> Losses:
        """The cross-entropy is in nats, times `factor`, and summed over this device's targets that count."""
        if batch.positions is None:
            batch = batch._replace(positions=jnp.arange(batch.tokens.shape[1])[None])
        if self.model.config.rope_switch:  # padding must not make a sequence long
            counts = are_tokens(batch, self.placement is not None) | (batch.tokens != 0)
            batch = batch._replace(positions=jnp.where(counts, batch.positions, 0))
        if self.placement is not None:
            model, (x, kept) = self._run_shard(self.placement, weights, batch, key)
        else:
            model = with_weights(self.model, weights)
            backend = WholeSequence(batch.documents, model.backward)
            x, kept = model.forward(batch.tokens, batch.positions, backend, dropout_rng=key)
        routings = [layer.routing for layer in kept if layer.routing is not None]
        summed_loss = type(self.model).summed_loss  # a shard is always a plain `GPT`
        return Losses(
            summed_loss(model, model.normalise(x), batch.targets, factor, sparse=self.sparse_targets),
            Balance.of(routings, batch, sharded=self.placement is not None) if routings else None,
        )

    def _run_shard(
        self, placement: Placement, weights: Weights, batch: Batch, key: jax.Array | None
    ) -> tuple[GPT, tuple[Residual, list[Kept]]]:
        """A model with its head gathered, and its pass over this shard. FSDP gathers one block at a time."""
        shapes, weights = named_weights(self._tensor_shard), dict(weights)

        def gather(name: str) -> jax.Array:
            part = weights[name][0] if name in placement.splits else weights[name]
            axis = placement.sharded_axis(shapes[name].shape)
            return part if axis is None else jax.lax.all_gather(part, AXES, axis=axis, tiled=True)

        def run_gathered(layer: int, block: Block, x: Residual, context: Context) -> tuple[Residual, Kept]:
            def run(x: Residual, context: Context) -> tuple[Residual, Kept]:
                whole = {name: gather(f"blocks.{layer}.{name}") for name in named_weights(block)}
                x, kept = run_block(layer, with_weights(block, whole), x, context)
                return Residual(x.added()) if self.remat else x, kept  # one array to keep, not two

            if placement.fsdp:
                names = [name for name in self.trained if name.startswith(f"blocks.{layer + 1}.")]
                stream, later = _gradients_together((x.stream, {name: weights[name] for name in names}))
                x = x._replace(stream=stream)
                weights.update(later)
            if self.remat or (self.frozen and placement.fsdp):
                run = jax.checkpoint(run, policy=_KEEP_ATTENTION if self.remat else _all_but_gathered)
            return run(x, context)

        outside = {name: gather(name) for name in weights if not name.startswith("blocks.")}
        model = with_weights(self._tensor_shard, shapes | outside)
        backend = dataclasses.replace(placement.backend, segment_ids=batch.documents, backward=model.backward)
        return model, model.forward(batch.tokens, batch.positions, backend, dropout_rng=key, run=run_gathered)

    @functools.cached_property
    def _tensor_shard(self) -> GPT:
        """The model that a device runs, with shapes for weights."""
        assert self.placement is not None
        shapes = self.placement.split_shapes(named_weights(self.model))
        return own_shard(map_weights(self.model, lambda name, _: shapes[name]), self.placement.splits)

    @functools.cached_property
    def _weight_specs(self) -> dict[str, P]:
        assert self.placement is not None
        shapes = self.placement.split_shapes(named_weights(self.model))
        return {name: self.placement.spec(name, weight.shape) for name, weight in shapes.items()}


@jax.custom_vjp
def _gradients_together(arrays: Any) -> Any:
    """A block's gradients must be scattered when the backward pass has gone one block further.

    XLA would put that off to the end, and hold the whole float32 gradients of most blocks meanwhile.
    """
    return arrays


_gradients_together.defvjp(
    lambda arrays: (arrays, None), lambda _, grads: (jax.lax.optimization_barrier(grads),)
)


def _all_but_gathered(primitive: Any, *_: Any, **__: Any) -> bool:
    """A frozen base is sharded only to save memory, so the backward pass gathers it again."""
    return primitive.name != "all_gather"


def _count(batch: Batch) -> jax.Array:
    return (batch.targets != IGNORED).sum()
