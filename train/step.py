"""The training step and the validation loss, as pure functions of arrays.

The loss is a sum over the batch divided by a count over the batch, and nothing here names a device,
so the arrays' shardings alone decide where it runs.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxattn.loss_scale import LossScaleState, scale_loss
from jaxattn.model import GPT
from jaxattn.model.weights import with_weights

from .batches import IGNORED, Batch
from .optimizer import Weights, applied_steps


class TrainState(NamedTuple):
    weights: Weights
    """The float32 master copy; the model casts each to its own dtype as it uses it."""
    opt_state: Any


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Learner:
    """What stays the same from step to step."""

    model: GPT
    """Its weights are shapes only; the real ones are in the state."""
    optimizer: optax.GradientTransformation
    schedule: optax.Schedule
    accumulation_steps: int

    def train_step(
        self, state: TrainState, batch: Batch, run_key: jax.Array, step: jax.Array
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        loss, grads = self._loss_and_grads(state, batch, jax.random.fold_in(run_key, step))
        updates, opt_state = self.optimizer.update(grads, state.opt_state, state.weights)
        metrics = {
            "loss": loss,
            "grad_norm": optax.tree.norm(grads),
            "learning_rate": jnp.asarray(self.schedule(applied_steps(state.opt_state))),
        }
        if isinstance(opt_state, LossScaleState):
            metrics["grad_norm"] /= state.opt_state.scale
            metrics |= {"loss_scale": state.opt_state.scale, "skipped": opt_state.skipped}
        weights: Any = optax.apply_updates(state.weights, updates)
        return TrainState(weights, opt_state), metrics

    def loss_sum(self, weights: Weights, batch: Batch, dropout_rng: jax.Array | None = None) -> jax.Array:
        """The cross-entropy in nats, summed over the targets that count."""
        model = with_weights(self.model, weights)
        hidden = model.hidden_states(batch.tokens, dropout_rng=dropout_rng)
        logits = model.logits(hidden, dtype=model.dtype).astype(jnp.float32)
        # A comparison fuses with the softmax in both passes, where a gather's gradient is a scatter.
        is_target = jnp.arange(logits.shape[-1]) == batch.targets[..., None]
        losses = jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_target, logits, 0).sum(axis=-1)
        return jnp.where(batch.targets == IGNORED, 0, losses).sum()

    def _loss_and_grads(self, state: TrainState, batch: Batch, key: jax.Array) -> tuple[jax.Array, Weights]:
        """Return the mean loss, and its gradient times the loss scale."""
        count = jnp.maximum((batch.targets != IGNORED).sum(), 1).astype(jnp.float32)
        scaling = isinstance(state.opt_state, LossScaleState)

        def of_part(part: Batch, key: jax.Array) -> tuple[jax.Array, Weights]:
            def objective(weights: Weights) -> tuple[jax.Array, jax.Array]:
                loss = self.loss_sum(weights, part, key) / count
                return scale_loss(loss, state.opt_state) if scaling else loss, loss

            grads, loss = jax.grad(objective, has_aux=True)(state.weights)
            return loss, grads

        if self.accumulation_steps == 1:
            return of_part(batch, key)

        def accumulate(total: Any, inputs: tuple[Batch, jax.Array]) -> tuple[Any, None]:
            return optax.tree.add(total, of_part(*inputs)), None

        # Each part takes every n-th sequence, so a batch that is sharded by rows stays where it is.
        n = self.accumulation_steps
        parts = jax.tree.map(lambda rows: rows.reshape(-1, n, rows.shape[1]).swapaxes(0, 1), batch)
        zero = (jnp.zeros(()), optax.tree.zeros_like(state.weights))
        return jax.lax.scan(accumulate, zero, (parts, jax.random.split(key, n)))[0]
