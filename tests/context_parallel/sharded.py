"""Runs a call of `tests.kernels.reference` on a mesh of CPU devices, through each entry."""

import functools

import jax
import numpy as np
from jax.sharding import AxisType

import jaxattn
from jaxattn.context_parallel import attend_shards
from tests.kernels import reference


def mesh_of(kind=AxisType.Auto, **sizes):
    devices = jax.devices("cpu")[: np.prod(list(sizes.values()))]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices)


def through_shards(count, strategy, layout):
    """Attention on global arrays in natural order, by way of a caller's own `shard_map`."""
    split = jax.P(None, "context")
    there, back = (
        functools.partial(move, shards=count) if layout == "zigzag" else lambda x: x
        for move in (jaxattn.to_zigzag, jaxattn.from_zigzag)
    )
    entry = (
        jaxattn.ring_attention if strategy == "ring" else functools.partial(attend_shards, strategy=strategy)
    )

    def attend(query, key, value, segment_ids=None, **options):
        def on_shards(*shards):
            return entry(*shards[:3], axis_name="context", layout=layout, segment_ids=shards[3], **options)

        mapped = jax.shard_map(on_shards, mesh=mesh_of(context=count), in_specs=split, out_specs=split)
        return jax.tree.map(back, mapped(*jax.tree.map(there, (query, key, value, segment_ids))))

    return attend


def through_global_arrays(count, strategy):
    return functools.partial(
        jaxattn.context_parallel_attention,
        mesh=mesh_of(context=count),
        axis_name="context",
        strategy=strategy,
    )


def results(attend, call):
    """Out, lse and every gradient."""
    arrays, options = reference.split(call)

    def run(arrays, cotangents):
        return reference.with_gradients(
            lambda arrays: attend(**arrays, **options, return_residual=True), arrays, cotangents
        )

    return jax.device_get(jax.jit(run)(arrays, reference.cotangents_for(call["query"], call["value"])))


def check(attend, **call):
    got = results(attend, call)
    reference.assert_within_contract(
        got, *reference.references(call, reference.cotangents_for(call["query"], call["value"]))
    )
    return got
