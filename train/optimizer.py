"""AdamW or Muon with its schedule, loss scaling in float16, and the part of their state that is stored."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxattn.errors import InputError
from jaxattn.loss_scale import LossScaleState, with_loss_scale
from jaxattn.model import GPT
from jaxattn.model.weights import named_weights

from .config import TrainConfig
from .distributed.placement import Placement
from .muon import Muon, iteration_dtype, packings_of
from .update import Weights, clip_to_norm


def make_schedule(config: TrainConfig) -> optax.Schedule:
    """The learning rate after a number of applied steps. A short run may end within its warm-up."""
    settings = config.optimizer
    peak, warmup = settings.learning_rate, settings.warmup_steps
    first, last = peak / (warmup + 1), peak * settings.final_fraction  # 0 would waste the first step
    end = max(settings.decay_steps or config.steps, warmup + 1)
    if settings.schedule == "cosine":
        return optax.warmup_cosine_decay_schedule(first, peak, warmup, end, last)
    length = min(max(round(end * settings.decay_fraction), 1), end - warmup)
    hold_and_decay = optax.linear_schedule(peak, last, length, transition_begin=end - length - warmup)
    return optax.join_schedules([optax.linear_schedule(first, peak, warmup), hold_and_decay], [warmup])


def make_optimizer(
    config: TrainConfig, dtype: jnp.dtype, model: GPT | None = None, placement: Placement | None = None
) -> optax.GradientTransformationExtraArgs:
    """`model`'s shapes decide which weights decay and which go to Muon. AdamW can go by the arrays' own."""
    settings = config.optimizer
    shapes = {} if model is None else named_weights(model)

    def decaying(weights: Weights) -> dict[str, bool]:
        return {name: (shapes or weights)[name].ndim >= 2 and not name.endswith(".bias") for name in weights}

    adam = optax.scale_by_adam(settings.beta1, settings.beta2, settings.eps)
    directions = {"adam": adam}
    if settings.name == "muon":
        assert model is not None
        muon = Muon(packings_of(model), iteration_dtype(), placement)
        directions = {
            "adam": _only_for(lambda name: name not in muon.packings, adam),
            "muon": _only_for(lambda name: name in muon.packings, muon.transformation(settings.momentum)),
        }
    chain = optax.named_chain(
        ("clip", clip_to_norm(settings.clip_norm)),
        *directions.items(),
        ("decay", optax.add_decayed_weights(settings.weight_decay, mask=decaying)),
        ("schedule", optax.scale_by_learning_rate(make_schedule(config))),
    )
    return with_loss_scale(chain, **dataclasses.asdict(config.loss_scale)) if dtype == jnp.float16 else chain


def check_loss_scale(config: TrainConfig, dtype: jnp.dtype) -> None:
    try:
        if dtype == jnp.float16:
            with_loss_scale(optax.identity(), **dataclasses.asdict(config.loss_scale))
    except ValueError as error:
        raise InputError(f"In loss_scale: {error}") from error


def applied_steps(opt_state: Any) -> jax.Array:
    """Steps so far, less those that loss scaling skipped."""
    return _chain_state(opt_state)["schedule"].count


def stored_parts(opt_state: Any) -> dict[str, Any]:
    """Plain dicts, so that the stored format does not follow optax's nesting, nor the dtype."""
    chain = _chain_state(opt_state)
    adam = chain["adam"]
    parts = {"optimizer": {"count": adam.count, "mu": adam.mu, "nu": adam.nu}}
    if "muon" in chain:
        parts["optimizer"]["momentum"] = chain["muon"].trace
    if isinstance(opt_state, LossScaleState):
        parts["loss_scale"] = {
            "scale": opt_state.scale,
            "skipped": opt_state.skipped,
            "finite_streak": opt_state.finite_streak,
        }
    return parts


def from_stored_parts(optimizer: optax.GradientTransformation, parts: dict[str, Any]) -> Any:
    """The inverse of `stored_parts`. A run that moves to float16 starts at the initial scale."""
    fresh: Any = optimizer.init({})
    stored = parts["optimizer"]
    adam = optax.ScaleByAdamState(stored["count"], stored["mu"], stored["nu"])
    schedule = optax.ScaleByScheduleState(jnp.copy(adam.count))  # a buffer can be donated only once
    chain = _chain_state(fresh) | {"adam": adam, "schedule": schedule}
    if "muon" in chain:
        chain["muon"] = optax.TraceState(stored["momentum"])
    if isinstance(fresh, LossScaleState):
        return fresh._replace(inner_state=chain, **parts.get("loss_scale", {}))
    return chain


def _chain_state(opt_state: Any) -> Any:
    return opt_state.inner_state if isinstance(opt_state, LossScaleState) else opt_state


def _only_for(
    takes: Callable[[str], bool], inner: optax.GradientTransformation
) -> optax.GradientTransformation:
    """As `optax.masked`, but with no placeholders in the state for the weights that it passes on."""

    def own(weights: Any) -> Weights:
        return {name: weight for name, weight in weights.items() if takes(name)}

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = inner.update(own(grads), state)
        return grads | updates, state

    return optax.GradientTransformation(lambda weights: inner.init(own(weights)), update)
