"""A round: several decode steps of the same requests in one launch, as one CUDA graph.

A launch can take the host longer than a step takes an H100. With rounds, the device stays ahead of it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxattn.engine import programs
from jaxattn.engine.programs import Cache, Habits, Pool
from jaxattn.engine.request import ON_DEVICE
from jaxattn.inference.cache import KeysAndValues
from jaxattn.inference.loop import STOPPED
from jaxattn.model.weights import FlatModel
from pallas_kernels.common.contract import LEAST_PAGE

MOST_STEPS = LEAST_PAGE  # so that a row writes only the pages of its first step and of its last
MOST_STOPS = 8
"""The EOS ids of a request that the device knows. They only spare it steps: the host ends a request."""

_decode_rows = jax.jit(programs.decode_rows)  # traced once for both kinds of round


class Plan(NamedTuple):
    """It travels as one int32 array with a column for each row, since each array costs a transfer."""

    steps: Any
    stops: Any  # filled with NOT_FINITE
    choices: Any  # of the first step, as `programs.choose` takes them
    last_pages: Any  # in each pool
    rows: Any  # of the first step, as `programs.decode` takes them

    @classmethod
    def of(cls, array: Array, pools: int) -> "Plan":
        steps, *others = lax.split(array, _fields(pools))
        return cls(steps[0, 0], *others)


def plan_fields(pools: int) -> int:
    return sum(_fields(pools))


def _fields(pools: int) -> Plan:
    return Plan(1, MOST_STOPS, 2 + programs.CHOICE_FIELDS, pools, 4 + pools)


class _State(NamedTuple):
    done: Array  # steps
    results: Int[Array, "steps 2 rows"]
    ids: Int[Array, "rows"]  # the newest, or NOT_FINITE
    layers: list[KeysAndValues]
    hidden: Float[Array, "rows width"]
    habits: Habits


def run(
    model: FlatModel,
    cache: Cache,
    newest: Int[Array, "slots"],
    habits: Habits,
    packed_plan: Int[Array, "fields rows"],
    *,
    pools: tuple[Pool, ...],
    hidden: jax.ShapeDtypeStruct,
    vocab_size: int,
    has_drafts: bool,
    is_plain: bool,
) -> tuple[Float[Array, "budget width"], Cache, Int[Array, "slots"], Habits, Int[Array, "steps 2 rows"]]:
    """`programs.decode` in a loop, which stops early once every row has ended.

    Unless `is_plain`, `programs.choose` follows each. That is static, since a branch in a CUDA graph is slow.
    Returns what the head read last, typed as `hidden`; its arguments anew; and each step's `Chosen.result`.
    """
    plan, page_size = Plan.of(packed_plan, len(pools)), cache.page_size
    (given, positions, slots), rows = plan.rows[:3], packed_plan.shape[1]
    tables = [
        table.at[slots, (positions + plan.steps - 1) // page_size].set(pages, mode="drop")
        for table, pages in zip(cache.page_tables, plan.last_pages, strict=True)
    ]
    cache = cache._replace(page_tables=tables)
    ids, backend, tables = programs.prepare_rows(model.whole(), cache, newest, plan.rows, pools)
    has_ended = (slots == len(newest)) | ((given == ON_DEVICE) & (ids == plan.stops).any(0))

    def goes_on(state: _State) -> Array:
        has_stopped = (state.results[:, :1] == plan.stops).any((0, 1))
        return (state.done < plan.steps) & ~(has_ended | has_stopped).all()

    def step(state: _State) -> _State:
        done, habits, own = state.done, state.habits, backend.after(state.done, page_size)
        read, raw, layers = _decode_rows(
            model, jnp.maximum(state.ids, 0), positions + done, own, state.layers
        )
        logits, chosen = programs.likeliest(raw, newest, slots, vocab_size)
        if not is_plain:
            options: Any = {"vocab_size": vocab_size, "has_drafts": has_drafts, "later": done}
            chosen, habits = programs.choose(logits, newest, habits, plan.choices, **options)
        results = lax.dynamic_update_index_in_dim(state.results, chosen.result, done, 0)
        return _State(done + 1, results, chosen.result[0], layers, read, habits)

    results = jnp.full((MOST_STEPS, 2, rows), STOPPED, jnp.int32)
    blank = jnp.zeros((rows, hidden.shape[1]), hidden.dtype)
    state = lax.while_loop(goes_on, step, _State(jnp.int32(0), results, ids, cache.layers, blank, habits))
    newest = newest.at[slots].set(jnp.maximum(state.ids, 0), mode="drop")
    padded = programs.to_budget(state.hidden, len(hidden))
    return padded, Cache(state.layers, tables), newest, state.habits, state.results
