"""What is the ring's own: merging, the work that it skips, and the kernels that serve it."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from benchmarks import ring as benchmark
from jaxattn.context_parallel.partial_sums import merge
from pallas_kernels import xla
from pallas_kernels.common.contract import Outputs
from tests.context_parallel.sharded import check, results, through_global_arrays, through_shards
from tests.kernels import reference
from tests.kernels.reference import draw, operands


def part(value, lse):
    return Outputs(jnp.full((1, 1, 1, 1), value, jnp.float32), jnp.full((1, 1, 1), lse, jnp.float32))


@pytest.mark.parametrize(
    ("first", "second", "want"),
    [
        ((3, 100), (5, 0), (3, 100)),
        ((3, 1000), (5, 1000), (4, 1000 + np.log(2))),
        ((3, -200), (0, -np.inf), (3, -200)),
        ((0, -np.inf), (0, -np.inf), (0, -np.inf)),
    ],
)
def test_merging_parts_that_are_far_apart_or_empty(first, second, want):
    for pair in ((first, second), (second, first)):
        assert [x.item() for x in merge(*(part(*x) for x in pair))[:2]] == np.float32(want).tolist()


@pytest.mark.slow
def test_a_bfloat16_ring_of_8_is_as_exact_as_a_ring_of_1():
    call = operands(2, 128, 128, 4, 2, 16, jnp.bfloat16) | {"is_causal": True}
    # In the first row, the logits of one chunk lie 100 above the rest. In the second, no block has a key.
    call["query"] = call["query"].at[..., 0].set(4)
    call["key"] = call["key"].at[..., 0].set(0).at[0, 40:48, :, 0].set(100)
    call["key_value_seq_lengths"] = np.array([128, 0])
    exact, rounded = reference.references(call, reference.cotangents_for(call["query"]))
    eight, one = (results(through_shards(count, "ring", "zigzag"), call) for count in (8, 1))
    reference.assert_within_contract(eight, exact, rounded)
    assert exact["lse"][0, 40:].min() - exact["lse"][0, :40].max() > 90
    for name in ("out", "d_query", "d_key", "d_value"):
        error, single = (np.linalg.norm(x[name].astype(np.float64) - exact[name]) for x in (eight, one))
        assert error <= 1.05 * single, name  # each rounds other weights, so either may be the luckier
        assert not eight[name][1].any(), name


def test_nothing_past_a_length_reaches_a_result_and_absent_queries_have_no_sink():
    lengths = {"query_seq_lengths": np.array([9, 16]), "key_value_seq_lengths": np.array([14, 3])}
    call = operands(2, 16, 16, 2, 1, 8, jnp.float32) | lengths | {"sinks": draw((2,), jnp.float32, 5)}
    want = results(jaxattn.dot_product_attention, call)
    call["query"] = call["query"].at[0, 9:].set(jnp.nan)
    for name in ("key", "value"):
        call[name] = call[name].at[0, 14:].set(jnp.nan).at[1, 3:].set(jnp.nan)
    for name, got in results(through_shards(2, "ring", "zigzag"), call).items():
        np.testing.assert_allclose(got, want[name], atol=1e-5, equal_nan=False, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"is_causal": True, "query_offset": 22}, {"is_causal": True}], ids=str)
def test_fewer_queries_than_keys(options):
    check(through_global_arrays(4, "ring"), **operands(1, 7, 29, 2, 1, 8, jnp.float32), **options)


@pytest.fixture
def kernel_calls(monkeypatch):
    """For each rank, the (queries, keys, is causal) of each forward kernel call that it runs."""
    calls, real = [[] for _ in range(4)], xla.forward

    def recording(inputs, masks, options, *rest):
        call = inputs.query.shape[1], inputs.key.shape[1], options.right == 0
        jax.debug.callback(lambda rank: calls[rank].append(call), jax.lax.axis_index("context"))
        return real(inputs, masks, options, *rest)

    def run(layout, **options):
        attend = through_shards(4, "ring", layout)
        jax.jit(lambda arrays: attend(**arrays, **options))(operands(1, 40, 40, 1, 1, 4, jnp.float32))
        jax.effects_barrier()
        return calls

    monkeypatch.setattr(xla, "forward", recording)
    return run


def test_a_causal_zigzag_step_is_one_call_and_all_ranks_have_the_same_work(kernel_calls):
    for rank, calls in enumerate(kernel_calls("zigzag", is_causal=True)):
        assert sorted(calls) == [(5, 10, False)] * (3 - rank) + [(10, 5, False)] * rank + [(10, 10, True)]


@pytest.mark.parametrize(
    ("layout", "options", "counts"),
    [
        ("contiguous", {"is_causal": True}, [1, 2, 3, 4]),
        ("contiguous", {"segment_ids": np.arange(40)[None] // 20}, [2, 2, 2, 2]),
        ("contiguous", {"key_value_seq_lengths": [11]}, [2, 2, 3, 3]),  # a rank's own block always runs
        ("zigzag", {"local_window_size": (5, 0)}, [3, 4, 4, 4]),
    ],
    ids=["causal", "documents", "lengths", "window"],
)
def test_hidden_blocks_run_no_kernel(kernel_calls, layout, options, counts):
    assert [len(calls) for calls in kernel_calls(layout, **options)] == counts


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_a_hidden_step_adds_nothing_from_the_step_before(monkeypatch, layout):
    """Hopper's interpreter needs each rank to run each step, so the xla family plays its part."""
    starts = []

    def backward_into(inputs, masks, options, upstream, sums, first_row):
        starts.append(first_row)
        part = xla.backward(inputs, masks, options, upstream, jnp.float32)
        return part if sums is None else part._replace(query=sums.at[:, first_row:].add(part.query))

    monkeypatch.setattr(xla, "can_add_into", lambda *_: True, raising=False)
    monkeypatch.setattr(xla, "backward_into", backward_into, raising=False)
    monkeypatch.setattr(xla, "summed_d_query", lambda sums, *_: sums, raising=False)
    call = operands(1, 56, 56, 2, 1, 8, jnp.float32) | {"key_value_seq_lengths": np.array([17])}
    check(through_shards(4, "ring", layout), **call, is_causal=True)
    assert starts


@pytest.mark.slow
def test_the_benchmark_assembles_the_unsharded_result():
    options = benchmark.Options(tokens=64, heads=4, kv_heads=2, dim=16, ranks=4)
    arrays = benchmark.draw(options)
    ranks = benchmark.shards_of(arrays, options.ranks)
    assert max(benchmark.errors(arrays, ranks).values()) < jnp.finfo(jnp.bfloat16).eps
    ranks[1] = ranks[1]._replace(rank=ranks[2].rank)
    assert min(benchmark.errors(arrays, ranks).values()) > 0.05


@pytest.mark.slow
def test_the_hopper_kernels_serve_the_ring():
    from tests.kernels.interpreter import interpreted_hopper

    with interpreted_hopper(detect_races=False):  # the kernels' own tests look for races
        check(
            functools.partial(through_shards(2, "ring", "zigzag"), implementation="hopper"),
            **operands(1, 160, 160, 2, 1, 64, jnp.bfloat16),
            is_causal=True,
            segment_ids=np.arange(160)[None] // 70,
        )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("layout", "length", "dim", "is_causal", "starts"),
    [
        ("zigzag", 512, 64, True, {0, 128}),
        ("zigzag", 512, 128, True, {0, 128}),
        ("contiguous", 200, 72, False, {0}),  # the interpreter needs each rank to run each step
        ("zigzag", 200, 64, False, {0}),
        ("zigzag", 256, 64, True, set()),  # its second chunk starts inside a tile
    ],
)
def test_the_hopper_kernel_adds_to_one_dq_at_every_step(layout, length, dim, is_causal, starts):
    from pallas_kernels.hopper import bwd
    from tests.kernels.interpreter import interpreted_hopper

    attend = functools.partial(through_shards(2, "ring", layout), implementation="hopper", backward="atomic")
    with (
        interpreted_hopper(detect_races=False),
        mock.patch.object(bwd, "backward_into", wraps=bwd.backward_into) as calls,
    ):
        check(attend, **operands(1, length, length, 2, 1, dim, jnp.bfloat16), is_causal=is_causal)
    assert {call.args[-1] for call in calls.call_args_list} == starts


@pytest.mark.exhaustive
def test_one_dq_gathers_the_pieces_of_both_kinds_on_four_ranks():
    """The ranks play in turn, since the interpreter cannot run so many at once."""
    from pallas_kernels.hopper import bwd
    from tests.kernels.interpreter import interpreted_hopper

    arrays = benchmark.draw(benchmark.Options(tokens=1024, heads=1, kv_heads=1, dim=64, ranks=4))
    with (
        interpreted_hopper(detect_races=False),
        mock.patch("pallas_kernels.hopper.SHORT_ROWS", 0),  # which makes the backward atomic
        mock.patch.object(bwd, "backward_into", wraps=bwd.backward_into) as calls,
    ):
        assert (
            max(benchmark.errors(arrays, benchmark.shards_of(arrays, 4)).values())
            < jnp.finfo(jnp.bfloat16).eps
        )
    assert [call.args[-1] for call in calls.call_args_list] == [0, 0, 128]
