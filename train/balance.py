"""The loss that spreads tokens evenly over a mixture's experts, and how evenly they are spread."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxattn.model.router import Routing

from .data.batches import IGNORED, Batch
from .distributed.mesh import AXES, CONTEXT


class Balance(NamedTuple):
    """Both add up over devices."""

    loss: jax.Array
    """Switch Transformer's, as the mean over the layers: 1 when even, and more when not."""
    counts: jax.Array
    """float32 [layers, experts]: the tokens that each got."""

    @classmethod
    def of(cls, routings: Sequence[Routing], batch: Batch, *, sharded: bool) -> "Balance":
        """An expert's share is that of all devices' tokens, so the loss is the same on any mesh."""
        counted, experts = are_tokens(batch, sharded).reshape(-1, 1), routings[0].probabilities.shape[1]
        chosen = (jax.nn.one_hot(x.experts, experts).sum(1) for x in routings)
        counts = jnp.stack([x.sum(0, where=counted) for x in chosen])
        wishes = jnp.stack([x.probabilities.sum(0, where=counted) for x in routings])
        whole = jax.lax.psum(counts, AXES) if sharded else counts
        choices = jnp.maximum(whole.sum(1, keepdims=True), 1)
        tokens = choices / routings[0].experts.shape[1]
        return cls(experts * (whole / choices * wishes / tokens).sum(1).mean(), counts)

    def metrics(self) -> dict[str, jax.Array]:
        load = self.counts / jnp.maximum(self.counts.mean(1, keepdims=True), 1e-30)
        return {"balance_loss": self.loss, "expert_load_max": load.max(), "expert_load_min": load.min()}


def are_tokens(batch: Batch, sharded: bool) -> jax.Array:
    """The positions up to each sequence's last target. Later ones reach no loss, and are mostly padding."""

    def last(values: jax.Array, among: jax.Array) -> jax.Array:
        found = jnp.where(among, values, -1).max(1, keepdims=True)
        return jax.lax.pmax(found, CONTEXT) if sharded else found

    documents = jnp.zeros_like(batch.tokens) if batch.documents is None else batch.documents
    is_target = batch.targets != IGNORED
    in_last = documents == (document := last(documents, is_target))
    return (documents < document) | (
        in_last & (batch.positions <= last(batch.positions, is_target & in_last))
    )
