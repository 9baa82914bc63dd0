"""LongRoPE, against a Phi-3 that transformers wrote. Its original context is 24 tokens."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxattn
from jaxattn import architectures
from jaxattn.cli.export import main as export_main
from jaxattn.inference import prefilling
from jaxattn.model.backends import ContextParallel, WholeSequence
from jaxattn.model.weights import abstract_model, named_weights, with_weights
from jaxattn.utils.settings import Settings

SOURCE = Path(__file__).with_name("longrope") / "model"
IDS, SHORT, LONG = map(np.load(SOURCE.with_name("expected.npz")).get, ("ids", "short", "long"))
VALUES = json.loads((SOURCE / "config.json").read_text())
FACTORS = {key: VALUES["rope_parameters"][key] for key in ("short_factor", "long_factor")}


@pytest.fixture(scope="module")
def model():
    return jaxattn.load(SOURCE, dtype="float32")


def config_of(values):
    return architectures.read_config(Settings(values, "it"))[0]


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-4)


def test_each_row_has_transformers_logits_on_its_own_side_of_the_switch(model):
    assert np.abs(LONG[:, :24] - SHORT).max() > 1
    positions = np.minimum(np.arange(28), [[23], [24]])
    short, long = jax.jit(lambda model: model(IDS, positions=positions))(model)
    assert_close(short[:24], SHORT[0])
    assert_close(long[:25], LONG[1])


def test_a_packed_document_has_the_factors_of_its_own_length(model):
    tokens, ids = np.r_[IDS[0, :25], IDS[1, :24], 0, 0], np.repeat([2**31 - 1, -5, 0], [25, 24, 2])
    (logits,) = jax.jit(lambda model: model(tokens[None], segment_ids=ids[None]))(model)
    assert_close(logits[:49], np.r_[LONG[0], SHORT[1]])


@pytest.mark.parametrize("ids", [None, np.array([[3] * 5 + [1] * 20 + [3] * 7, [0] * 12 + [1] * 20])])
def test_shards_turn_as_the_whole_sequence_does(model, ids):
    positions, spec = np.array([range(32), [*range(12), *range(20)]]), P("data", "context")
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("data", "context"))
    options = {"batch_axis": "data", "context_axis": "context", "strategy": "ring", "layout": "contiguous"}

    def on_shard(positions, ids):
        return ContextParallel(ids, **options).rotation(model.config, positions)

    sharded = jax.jit(jax.shard_map(on_shard, mesh=mesh, in_specs=spec, out_specs=spec))(positions, ids)
    assert_close(sharded, jax.jit(lambda x: WholeSequence(ids).rotation(model.config, x))(positions))


def test_score_is_one_pass_over_each_sequence_whatever_its_padding(model):
    for scores, logits in zip(jaxattn.score(model, [IDS[0, :24], IDS[0, :25]]), (SHORT, LONG), strict=True):
        wanted = np.asarray(jax.nn.log_softmax(logits[0]))[
            np.arange(logits.shape[1] - 1), IDS[0, 1 : logits.shape[1]]
        ]
        assert_close(scores, wanted)


@pytest.mark.slow
def test_rows_that_cross_at_different_tokens_give_transformers_tokens(model, monkeypatch):
    monkeypatch.setattr(prefilling, "NARROWEST", 8)
    monkeypatch.setattr(prefilling, "WIDEST", 8)
    starts = [(0, 20), (1, 22), (0, 24), (1, 25), (1, 20), (0, 22)]
    prompts, settings = [IDS[row, :end] for row, end in starts], {"max_new_tokens": 8, "cache_size": 40}
    tokens = jaxattn.generate(model, prompts, **settings).tokens
    for (row, end), new in zip(starts, tokens, strict=True):
        assert new[: 28 - end].tolist() == IDS[row, end:].tolist()
    np.testing.assert_array_equal(np.stack(list(jaxattn.stream(model, prompts, **settings)), 1), tokens)
    ended = jaxattn.generate(model, prompts, eos_id=IDS[0, 21], **settings)
    assert ended.lengths.min() <= 2 < ended.lengths.max()
    for new, length, whole in zip(*ended, tokens, strict=True):
        assert new[:length].tolist() == whole[:length].tolist()


@pytest.mark.parametrize(
    "window", [pytest.param(None, marks=pytest.mark.slow), pytest.param(7, marks=pytest.mark.exhaustive)]
)
def test_the_engine_gives_each_token_as_a_whole_pass_does(model, window):
    config = dataclasses.replace(model.config, sliding_window=window)
    model = with_weights(abstract_model(config), named_weights(model))
    engine = jaxattn.Engine(model, max_requests=3, step_tokens=12, cache_tokens=112)
    prompts = [IDS[row, :end].tolist() for end in (17, 28, 24, 20, 25, 23) for row in (0, 1)]
    forward = jax.jit(lambda model, tokens, positions: jax.nn.log_softmax(model(tokens, positions=positions)))
    for prompt, completion in zip(prompts, engine.generate(prompts, max_new_tokens=10), strict=True):
        tokens, lasts = (
            np.tile(np.resize(prompt + completion.tokens, 40), (10, 1)),
            np.arange(10) + len(prompt) - 1,
        )
        logprobs = np.asarray(forward(model, tokens, np.minimum(np.arange(40), lasts[:, None])))[
            range(10), lasts
        ]
        assert completion.tokens == logprobs.argmax(1).tolist()
        assert_close(completion.logprobs, logprobs.max(1))
    assert engine.stats.free_pages == engine.stats.pages


@pytest.mark.slow
def test_a_cache_is_never_read_with_the_other_factors(model):
    logits, cache = jaxattn.prefill(
        model, [IDS[0, :23], IDS[1, :25]], jaxattn.KVCache.empty(model, batch=2, size=40)
    )
    assert_close(logits, [SHORT[0, 22], LONG[1, 24]])
    cache = dataclasses.replace(cache, lengths=np.array([23, 24]))
    logits, cache = jaxattn.decode_step(model, [IDS[0, 23], IDS[1, 24]], cache)
    assert_close(logits, [SHORT[0, 23], LONG[1, 24]])
    with pytest.raises(jaxattn.InputError, match=r"Row 0 would have 25 tokens.* LongRoPE"):
        jaxattn.decode_step(model, IDS[:, 24], cache)
    cache = dataclasses.replace(cache, lengths=np.array([24, 23]))
    with pytest.raises(jaxattn.InputError, match="Row 1 would have 24 tokens"):
        jaxattn.decode_step(model, IDS[:, 23], cache, active=[False, True])
    step = jax.jit(jaxattn.decode_step)
    for _ in range(2):
        logits, cache = step(model, IDS[:, 24], cache)
        assert np.isnan(logits).all()
        assert cache.overflowed.all()
    cache = dataclasses.replace(cache, lengths=np.array([0, 0]))
    logits, cache = jaxattn.prefill(model, [IDS[0, :25], IDS[1, :24]], cache)
    assert_close(logits, [LONG[0, 24], SHORT[1, 23]])


@pytest.mark.parametrize("name", ["longrope", "su", "yarn"])
def test_microsofts_spellings_give_the_same_model(model, name):
    older = {"rope_parameters": None, "rope_theta": 100, "partial_rotary_factor": 0.75}
    assert config_of(VALUES | older | {"rope_scaling": FACTORS | {"type": name}}) == model.config


@pytest.mark.parametrize(
    "changes", [{"rope_factor": 9.0}, {"rope_attention_factor": 1.5}, {"rope_dim": None, "head_dim": 6}]
)
def test_other_gains_and_families_are_exported(model, changes):
    config = dataclasses.replace(model.config, **changes)
    assert architectures.changed_arithmetic(config, config_of(architectures.to_transformers(config)[0])) == []


def test_the_export_is_the_same_model(model, tmp_path):
    """tests/checkpoints/cases/check_exports.py puts what is left here to transformers."""
    export_main([str(SOURCE), str(tmp_path / "exported")])
    values = json.loads((tmp_path / "exported/config.json").read_text())
    assert values["rope_scaling"] == FACTORS | {"type": "longrope"}
    assert architectures.changed_arithmetic(model.config, config_of(values)) == []
    np.savez(tmp_path / "jaxattn_answer.npz", input_ids=IDS[:, :25], logits=LONG)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_long_factors": (1, 2)}, "needs 3 positive numbers"),
        ({"rope_short_factors": (1, 0, 2)}, "needs 3 positive numbers"),
        ({"rope_short_factors": (1, "2", 3)}, "a list of numbers"),
        ({"rope_scaling": "linear"}, "needs rope_scaling 'longrope'"),
        ({"rope_original_context": 1}, "at least 2"),
    ],
)
def test_wrong_factors_are_refused(model, changes, message):
    with pytest.raises(jaxattn.InputError, match=message):
        dataclasses.replace(model.config, **changes)
