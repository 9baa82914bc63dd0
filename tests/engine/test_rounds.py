"""Rounds change when tokens come, and nothing else. Only an H100 has them by itself."""

import dataclasses
import re
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

from jaxattn.engine import rounds
from jaxattn.engine.programs import Cache, Habits, Pool
from jaxattn.engine.sizes import has_rounds
from jaxattn.inference.cache import cache_types
from jaxattn.inference.loop import COMPILER_OPTIONS, STOPPED
from jaxattn.model.quantized import quantized
from jaxattn.model.weights import FlatModel, abstract_model
from tests.engine import test_engine
from tests.engine.test_engine import check_any_traffic, small_engine
from tests.engine.test_speculation import LONGROPE, blurred, check_same_as_plain
from tests.inference import tiny
from tests.inference.test_decoding import REAL
from tests.kernels import absent_gpu

EXPERTS = {"num_experts": 128, "experts_per_token": 8, "expert_width": 768}


def in_rounds(model=None, *, rounds=True, **options):
    with mock.patch("jaxattn.engine.sizes.has_rounds", return_value=rounds):
        return small_engine(model, **options)


@pytest.fixture(scope="module")
def engine():
    return in_rounds()


@pytest.fixture
def no_hurry(monkeypatch):
    """Each round may be twice as long as the one before, on any machine."""
    monkeypatch.setattr("jaxattn.engine.engine.ROUND_SECONDS", 1e6)


def counts_of_steps(engine, *requests):
    """Of each launch, until all have ended."""
    for request in requests:
        engine.add(request)
    steps = [engine.stats.steps]
    while engine.is_busy:
        engine.step()
        steps.append(engine.stats.steps)
    return [count for count in np.diff(steps).tolist() if count]


@pytest.mark.usefixtures("no_hurry")
def test_any_traffic_gives_each_request_what_it_gives_alone(engine):
    check_any_traffic(engine, tiny.model())


@pytest.mark.parametrize(
    "check",
    [
        test_engine.test_copies_differ_and_a_preemption_changes_no_draw_or_penalty,
        test_engine.test_penalties_and_biases_are_openais,
        *(
            pytest.param(x, marks=pytest.mark.exhaustive)
            for x in (
                test_engine.test_each_prompt_has_its_own_settings_and_draws_as_in_generate,
                test_engine.test_no_eos_comes_before_min_new_tokens,
            )
        ),
    ],
)
def test_settings_mean_the_same(engine, check):
    check(engine)


@pytest.mark.usefixtures("no_hurry")
def test_a_round_ends_with_its_shortest_request_and_fits_the_time(engine, monkeypatch):
    def requests(*counts, **settings):
        return [engine.request([1, 2], max_new_tokens=count, **settings) for count in counts]

    counts_of_steps(engine, *requests(1))
    counts = counts_of_steps(engine, *requests(160))
    assert (max(counts), sum(counts)) == (rounds.MOST_STEPS, 160)
    counts = counts_of_steps(engine, *requests(20, 45))
    assert (20 in np.cumsum(counts), sum(counts), max(counts) > 4) == (True, 45, True)
    assert counts_of_steps(engine, *requests(9, top_logprobs=1)) == [1] * 9
    monkeypatch.setattr("jaxattn.engine.engine.ROUND_SECONDS", 0)
    assert set(counts_of_steps(engine, *requests(30))[2:]) == {1}


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0}])
def test_the_device_takes_no_step_after_an_eos(engine, settings):
    (prompt,), send, results = tiny.prompts(5), engine._runner.send, []
    tokens = engine.generate([prompt], max_new_tokens=12, **settings)[0].tokens
    last = max(map(tokens.index, tokens))

    def watched(step):
        results.append((sent := send(step)).choices)
        return sent

    before = engine.stats.steps
    with mock.patch.object(engine._runner, "send", watched):
        (completion,) = engine.generate([prompt], max_new_tokens=99, eos_id=tokens[last], **settings)
    assert (completion.tokens, completion.finish_reason) == (tokens[: last + 1], "stop")
    assert [int((np.asarray(x)[:, 0, 0] != STOPPED).sum()) for x in results[1:]] == [last, 0]
    assert engine.stats.steps - before == len(completion.tokens)


@pytest.mark.exhaustive
def test_more_eos_ids_than_the_device_knows(engine):
    (prompt,) = tiny.prompts(5)
    tokens = engine.generate([prompt], max_new_tokens=12)[0].tokens
    last = max(map(tokens.index, tokens))
    ids = tuple(set(range(tiny.VOCAB)) - set(tokens[:last]))
    assert engine.generate([prompt], max_new_tokens=99, eos_id=ids)[0].tokens == tokens[: last + 1]


@pytest.mark.exhaustive
@pytest.mark.usefixtures("no_hurry")
@pytest.mark.parametrize(
    "check",
    [
        test_engine.test_a_nan_ends_its_own_request_alone_even_through_a_shared_prefix,
        test_engine.test_windows_serve_more_than_the_cache_holds_whatever_the_freed_pages_hold,
    ],
)
def test_nans_stay_where_they_are(check, monkeypatch, caplog):
    monkeypatch.setattr("jaxattn.engine.sizes.has_rounds", lambda *_: True)
    check(*[caplog][: check.__code__.co_argcount])


@pytest.mark.exhaustive
@pytest.mark.usefixtures("no_hurry")
@pytest.mark.parametrize(
    ("changes", "has_model"),
    [({}, False), ({"window_layers": None}, True), (LONGROPE, False)],
)
def test_drafts_and_all_settings_give_the_tokens_of_single_steps(changes, has_model):
    model = tiny.model(dataclasses.replace(tiny.CONFIG, **changes))
    draft, sizes = blurred(model) if has_model else "ngram", {"cache_tokens": 96 if has_model else 176}
    check_same_as_plain(in_rounds(model, rounds=False, **sizes), in_rounds(model, draft=draft, **sizes), 600)


def compile_for_absent_gpu(size, changes, scheme):
    """Return whether it has rounds, a round's runtime operations, and its scratch over the habits' counts."""
    config = dataclasses.replace(REAL["llama-1b"], num_layers=1, vocab_size=4096, **changes)
    device, shape, pages, slots = jax.config.jax_default_device, jax.ShapeDtypeStruct, 2**16, 2**14
    with jax.default_device(None):
        model = abstract_model(config, dtype="bfloat16", param_dtype="bfloat16")
        model = jax.eval_shape(lambda x: quantized(x, scheme), model) if scheme else model
    table, newest, plan = (shape(x, "int32") for x in ((slots, 512), (slots,), (rounds.plan_fields(1), size)))
    habits = Habits(*(shape((slots, 4096), x) for x in ("int32", "float32", "bool")))
    whole = jax.NamedSharding(jax.sharding.Mesh([device], ("x",)), jax.P())
    arguments = FlatModel.of(model), Cache(list(cache_types(model, pages, 16)), [table]), newest, habits, plan
    arguments = jax.tree.map(lambda x: shape(x.shape, x.dtype, sharding=whole), arguments)
    static = {"pools": (Pool(pages, None),), "hidden": shape((256, config.width), "bfloat16")}
    static |= {"vocab_size": 4096, "has_drafts": size > 1, "is_plain": size == 1}
    options = {"static_argnames": tuple(static), "compiler_options": COMPILER_OPTIONS}
    lowered = jax.jit(rounds.run, donate_argnums=(1, 2, 3), **options).lower(*arguments, **static)
    with tempfile.TemporaryDirectory() as folder:
        program = lowered.compile({"xla_dump_to": folder})
        operations = "".join(path.read_text() for path in Path(folder).glob("*after_thunk_passes.txt"))
    return (
        has_rounds(model, device),
        operations,
        program.memory_analysis().temp_size_in_bytes / (4 * slots * 4096),
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("size", "changes", "scheme"), [(1, {}, None), (8, {}, "fp8"), (1, EXPERTS, None), (8, EXPERTS, "int4")]
)
def test_a_round_is_one_command_buffer_and_copies_neither_cache_nor_habits(size, changes, scheme):
    with absent_gpu.process_for("H100") as run:
        is_used, operations, scratch = run(compile_for_absent_gpu, size, changes, scheme)
    assert is_used
    assert re.findall(r"^\d+: (\w+)", operations, re.MULTILINE) == ["kCommandBuffer"]
    assert scratch < 0.25
