"""Compile the training step, from shapes alone."""

from typing import Any

import jax
import numpy as np

from .config import compiler_options
from .data.batches import Batch
from .job import Job
from .step import Learner, TrainState


def state_shapes(learner: Learner) -> TrainState:
    """The state as the step takes it, each leaf with its place on the mesh if there is one."""
    weights = learner.trained, learner.frozen or None
    trained, frozen = weights if learner.placement is None else learner.placement.split_shapes(weights)
    state = jax.eval_shape(
        lambda weights: TrainState(weights, learner.optimizer.init(weights), learner.copies_of(weights)),
        trained,
    )._replace(frozen=frozen)
    if learner.placement is None:
        return state
    return jax.tree.map(lambda x, its: x.update(sharding=its), state, learner.placement.shardings(state))


def step_inputs(job: Job, key: jax.Array, step: int, signal: int) -> tuple[Any, ...]:
    """What the step takes after the state. Several processes tell each other of a signal through it."""
    placement = job.learner.placement
    signals = placement.place_vote(signal) if placement and jax.process_count() > 1 else None
    return job.training_batch(step), key, np.int32(step), signals


def compile_step(job: Job, key: jax.Array) -> jax.stages.Compiled:
    """The program writes the next state into the buffers of the last."""
    learner, placement = job.learner, job.learner.placement

    def train_step(
        state: TrainState, batch: Batch, key: jax.Array, step: jax.Array, signals: jax.Array | None
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        state, metrics = learner.train_step(state, batch, key, step)
        return state, metrics if signals is None else metrics | {"signal": signals.max()}

    state = state_shapes(learner)
    shardings = None if placement is None else (placement.shardings(state), placement.everywhere)
    options = compiler_options(job.config)
    jitted = jax.jit(train_step, donate_argnums=0, out_shardings=shardings, compiler_options=options)
    return jitted.lower(state, *step_inputs(job, key, 0, 0)).compile()
