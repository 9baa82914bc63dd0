"""AdamW with its schedule, loss scaling in float16, and the part of their state that is stored."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxattn.errors import InputError
from jaxattn.loss_scale import LossScaleState, with_loss_scale

from .config import TrainConfig
from .update import Weights, clip_to_norm


def make_schedule(config: TrainConfig) -> optax.Schedule:
    """The learning rate after a number of applied steps. A short run may end within its warm-up."""
    settings = config.optimizer
    return optax.warmup_cosine_decay_schedule(
        init_value=settings.learning_rate / (settings.warmup_steps + 1),  # 0 would waste the first step
        peak_value=settings.learning_rate,
        warmup_steps=settings.warmup_steps,
        decay_steps=max(settings.decay_steps or config.steps, settings.warmup_steps + 1),
        end_value=settings.learning_rate * settings.final_fraction,
    )


def make_optimizer(config: TrainConfig, dtype: jnp.dtype) -> optax.GradientTransformationExtraArgs:
    settings = config.optimizer
    adamw = optax.named_chain(
        ("clip", clip_to_norm(settings.clip_norm)),
        ("adam", optax.scale_by_adam(settings.beta1, settings.beta2, settings.eps)),
        ("decay", optax.add_decayed_weights(settings.weight_decay, mask=_matrices)),
        ("schedule", optax.scale_by_learning_rate(make_schedule(config))),
    )
    if dtype != jnp.float16:
        return adamw
    try:
        return with_loss_scale(adamw, **dataclasses.asdict(config.loss_scale))
    except ValueError as error:
        raise InputError(f"In loss_scale: {error}") from error


def applied_steps(opt_state: Any) -> jax.Array:
    """Steps so far, less those that loss scaling skipped."""
    return _adamw_state(opt_state)["schedule"].count


def stored_parts(opt_state: Any) -> dict[str, Any]:
    """Plain dicts, so that the stored format does not follow optax's nesting, nor the dtype."""
    adam = _adamw_state(opt_state)["adam"]
    parts = {"optimizer": {"count": adam.count, "mu": adam.mu, "nu": adam.nu}}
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
    adam = optax.ScaleByAdamState(**parts["optimizer"])
    schedule = optax.ScaleByScheduleState(jnp.copy(adam.count))  # a buffer can be donated only once
    adamw = _adamw_state(fresh) | {"adam": adam, "schedule": schedule}
    if isinstance(fresh, LossScaleState):
        return fresh._replace(inner_state=adamw, **parts.get("loss_scale", {}))
    return adamw


def _adamw_state(opt_state: Any) -> Any:
    return opt_state.inner_state if isinstance(opt_state, LossScaleState) else opt_state


def _matrices(weights: Weights) -> dict[str, bool]:
    return {name: weight.ndim >= 2 and not name.endswith(".bias") for name, weight in weights.items()}
