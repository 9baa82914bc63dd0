"""Block ranges against dense masks, and the dealing of tiles to programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels import masking
from pallas_kernels.contract import Hardware, Masks, Options
from pallas_kernels.hopper.schedule import deal
from tests.kernels import reference

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)
sizes, sides = st.integers(1, 9), st.none() | st.integers(0, 45)


def tiles_of(dense, rows, columns):
    """For each tile, whether any and whether all of its pairs are visible. Pairs past an end are not."""
    padded = np.pad(dense, [(0, -dense.shape[0] % rows), (0, -dense.shape[1] % columns)])
    tiles = padded.reshape(-1, rows, padded.shape[1] // columns, columns)
    return tiles.any((1, 3)), tiles.all((1, 3))


def claims(blocks, count):
    block = np.arange(count)
    blocks = masking.Blocks(*(np.asarray(field).reshape(-1, 1) for field in blocks))
    return (block >= blocks.first) & (block < blocks.end), ~blocks.needs_mask(block)


@seeded
@given(st.data(), st.integers(1, 40), st.integers(1, 40), sides, sides, sizes, sizes, st.booleans())
def test_a_band_visits_exactly_the_visible_blocks(data, queries, keys, left, right, rows, columns, transpose):
    offset = data.draw(st.integers(-50, 50) | st.sampled_from([-(2**31), 2**31 - 1]))
    lengths = data.draw(st.integers(0, queries)), data.draw(st.integers(0, keys))
    options = {
        "query_offset": offset,
        "query_seq_lengths": lengths[0],
        "key_value_seq_lengths": lengths[1],
        "local_window_size": tuple(2**40 if side is None else side for side in (left, right)),
    }
    dense = reference.visible(1, queries, keys, options)[0, 0]
    static = Options(hardware=Hardware("cpu", "cpu"), scale=1.0, left=left, right=right)
    band = masking.band(Masks(offset, *lengths), static, queries, keys)
    if transpose:
        band, dense = band.transposed(), dense.T
    np.testing.assert_array_equal(band.visible(*np.indices(dense.shape)), dense)
    some, every = tiles_of(dense, rows, columns)
    visited, whole = claims(band.blocks(np.arange(0, len(dense), rows), rows, columns), some.shape[1])
    np.testing.assert_array_equal(visited, some)
    np.testing.assert_array_equal(whole, every)


def test_traced_ranges_equal_those_on_the_host():
    rng = np.random.default_rng(0)
    offsets = np.append(rng.integers(-50, 50, 500), [-(2**31), 2**31 - 1])
    masks = Masks(offsets, rng.integers(-2, 35, 502), rng.integers(-2, 45, 502))

    def ranges(masks, left):
        options = Options(hardware=Hardware("cpu", "cpu"), scale=1.0, left=left, right=3)
        return masking.band(masks, options, 30, 40).blocks(8, 8, 5)

    for left in (7, masking.MAX_POSITION - 1):
        traced = jax.jit(ranges, static_argnums=1)(jax.tree.map(jnp.int32, masks), left)
        np.testing.assert_array_equal(traced, ranges(masks, left))


def ids(length):
    return st.lists(st.integers(-1, 2), min_size=length, max_size=length).map(np.array)


segment_blocks = jax.jit(masking.segment_blocks, static_argnums=(2, 3))


@seeded
@given(ids(11), ids(18), st.sampled_from([(1, 2), (3, 4)]), st.booleans())
def test_segment_ranges_hide_nothing_and_unmask_nothing(row_ids, column_ids, tile, in_order):
    if in_order:  # as packed documents are
        column_ids = np.sort(column_ids)
        row_ids = column_ids[:11]
    dense = row_ids[:, None] == column_ids
    some, _ = tiles_of(dense, *tile)
    any_hidden, _ = tiles_of(~dense, *tile)  # the band masks the pairs past an end
    visited, whole = claims(segment_blocks(row_ids[None], column_ids[None], *tile), some.shape[1])
    assert (visited >= some).all()
    assert not (whole & any_hidden).any()
    if in_order:
        np.testing.assert_array_equal(visited, some)
        np.testing.assert_array_equal(whole, ~any_hidden)


def hands(table):
    return [row[1 : 1 + row[0]] for row in table]


@seeded
@given(st.lists(st.integers(1, 30), min_size=1, max_size=12), st.integers(1, 20), sizes, st.integers(1, 16))
def test_every_tile_is_dealt_once(costs, heads, together, programs):
    table = deal(np.array(costs, float), heads, together, programs)
    assert len(table) <= programs
    assert sorted(np.concatenate(hands(table))) == list(range(heads * len(costs)))


@pytest.mark.parametrize(("tiles", "heads", "together"), [(8, 192, 24), (64, 64, 1), (32, 64, 3)])
def test_causal_work_is_dealt_evenly(tiles, heads, together):
    costs = np.arange(tiles) + 2.0
    work = [costs[hand % tiles].sum() for hand in hands(deal(costs, heads, together, 132))]
    assert max(work) <= 1.05 * np.mean(work)
