"""The engine gives each request what it would get alone."""

import dataclasses
import random
import warnings
from unittest import mock

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn.engine.runner import Runner
from jaxattn.engine.sizes import choose_sizes
from jaxattn.model.weights import abstract_model
from tests.inference import tiny


def small_engine(model=None, **options):
    return jaxattn.Engine(
        model or tiny.model(), **{"max_requests": 6, "cache_tokens": 192, "step_tokens": 24} | options
    )


@pytest.fixture(scope="module")
def engine():
    return small_engine()


def run(engine, *requests):
    for request in requests:
        engine.add(request)
    while engine.is_busy:
        engine.step()


def logprobs_of(tokens, model=None):
    return np.asarray(jax.nn.log_softmax(tiny.logits_after_each(model or tiny.model(), tokens)))


def test_the_cache_leaves_its_memory_to_the_autotuner_until_all_is_compiled():
    def pools():
        return sum(x.shape[:2] == (37, 16) for x in jax.live_arrays())

    meanwhile = []
    with mock.patch.object(Runner, "_compile", side_effect=lambda *_: meanwhile.append(pools())):
        engine = small_engine(cache_tokens=37 * 16)
    assert meanwhile == [0]
    assert pools() > 0
    assert not engine.is_busy


@pytest.mark.parametrize("stage", ["zeros", "zeros.return_value.block_until_ready"])
def test_a_cache_that_does_not_fit_is_refused_at_its_first_array(stage):
    error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9.00GiB.")
    with (
        mock.patch("jaxattn.engine.runner.jnp", **{f"{stage}.side_effect": error}) as numpy,
        pytest.raises(jaxattn.InputError, match=r"A cache of 192 tokens does not fit.*Lower cache_tokens"),
    ):
        small_engine()
    assert numpy.zeros.call_count == 1


def test_any_traffic_gives_each_request_what_it_gives_alone_and_nothing_compiles(engine):
    check_any_traffic(engine, tiny.model())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "changes",
    [{"window_layers": None}, {"window_layers": None, "sliding_window": None}, {"sliding_window": 33}],
)
def test_any_traffic_with_windows_in_all_layers_or_in_none(changes):
    model = tiny.model(dataclasses.replace(tiny.CONFIG, **changes))
    check_any_traffic(small_engine(model, cache_tokens=128), model)


def check_any_traffic(engine, model):
    draw, prefixes, requests = random.Random(0), tiny.prompts(0, 20, 37), []
    before = engine.stats.preemptions
    with tiny.compilations() as compiled:
        for turn in range(400):
            if draw.random() < 0.15:
                prompt = draw.choice(prefixes) + tiny.prompts(draw.randint(1, 30), seed=turn)[0]
                extras = draw.choice(
                    [{}, {}, {"top_logprobs": 2, "prompt_logprobs": True}, {"temperature": 1.0, "top_k": 1}]
                )
                requests.append(engine.request(prompt, max_new_tokens=draw.randint(1, 60), **extras))
                engine.add(requests[-1])
            if requests and draw.random() < 0.03:
                engine.cancel(draw.choice(requests[-5:]))
            engine.step()
        run(engine)
    assert compiled == []
    assert engine.stats.preemptions > before
    assert engine.stats.free_pages == engine.stats.pages
    assert {x.finish_reason for x in requests} == {"length", "cancelled"}
    assert any(x.cached_tokens for x in requests)
    for request in (x for x in requests if x.output):
        prompt, logprobs = request.tokens[: request.prompt_length], logprobs_of(request.tokens, model)[:-1]
        chosen = logprobs[np.arange(len(logprobs)), request.tokens[1:]]
        assert request.output == logprobs[len(prompt) - 1 :].argmax(1).tolist()
        np.testing.assert_allclose(request.logprobs, chosen[len(prompt) - 1 :], atol=1e-4)
        if request.settings.prompt_logprobs:
            np.testing.assert_allclose(request.prompt_logprobs, chosen[: len(prompt) - 1], atol=1e-4)
            likeliest = np.array(request.prompt_top_logprobs + request.top_logprobs)
            np.testing.assert_array_equal(likeliest[..., 0], np.argsort(-logprobs)[:, :2])


def test_each_prompt_has_its_own_settings_and_draws_as_in_generate(engine):
    prompts = tiny.prompts(5, 40, 9, 17)
    eos = int(jaxattn.generate(tiny.model(), prompts[:1], max_new_tokens=30).tokens[0, 3])
    each = {
        "temperature": [0, 0.8, 1.5, 1.0],
        "top_k": [None, 7, None, None],
        "top_p": [None, None, 0.6, None],
        "min_p": [None, None, None, 0.05],
        "repetition_penalty": [1, 1, 1.4, 1],
        "eos_id": [eos, None, (), None],
        "seed": [0, 1, 2, 3],
    }
    completions = engine.generate(prompts, max_new_tokens=30, **each)
    assert [x.finish_reason for x in completions] == ["stop", "length", "length", "length"]
    for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        own = {name: values[index] for name, values in each.items()}
        tokens, lengths = jaxattn.generate(tiny.model(), [prompt], max_new_tokens=30, **own)
        assert completion.tokens == tokens[0, : lengths[0]].tolist()


def test_no_eos_comes_before_min_new_tokens(engine):
    prompts, settings = tiny.prompts(5), {"max_new_tokens": 30}
    settings["eos_id"] = engine.generate(prompts, **settings)[0].tokens[3]
    completions = engine.generate(prompts * 3, min_new_tokens=[3, 4, 99], **settings)
    assert len(completions[0].tokens) == 4 < len(completions[1].tokens)
    for least, completion in zip((3, 4, 99), completions, strict=True):
        tokens, lengths = jaxattn.generate(tiny.model(), prompts, min_new_tokens=least, **settings)
        assert completion.tokens == tokens[0, : lengths[0]].tolist()


def test_copies_differ_and_a_preemption_changes_no_draw_or_penalty(engine):
    settings = {"max_new_tokens": 70, "temperature": 1.0, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    prompts, before = tiny.prompts(8) * 2 + tiny.prompts(30, 20, seed=1), engine.stats.preemptions
    crowded = [x.tokens for x in engine.generate(prompts, **settings)]
    assert engine.stats.preemptions > before
    assert crowded[0] != crowded[1]
    assert crowded[2:] == [engine.generate([x], **settings)[0].tokens for x in prompts[2:]]


def test_a_prompts_own_seed_draws_the_same_beside_a_copy_with_another(engine):
    prompts, settings = tiny.prompts(8), {"max_new_tokens": 9, "temperature": 1.5}
    together = engine.generate(prompts * 2, seed=[1, 2], **settings)
    assert together[1].tokens == engine.generate(prompts, seed=2, **settings)[0].tokens


def test_penalties_and_biases_are_openais(engine):
    (tokens,), bias = tiny.prompts(6), {3: 4.0, 5: -100.0, 9: 5.0}
    (completion,) = engine.generate(
        [tokens], max_new_tokens=25, presence_penalty=0.7, frequency_penalty=0.3, logit_bias=bias
    )
    logits = tiny.logits_after_each(tiny.model(), tokens + completion.tokens)[5:-1].copy()
    logits[:, list(bias)] += list(bias.values())
    for index, row in enumerate(logits):
        counts = np.bincount(completion.tokens[:index], minlength=tiny.VOCAB)
        assert completion.tokens[index] == (row - 0.3 * counts - 0.7 * (counts > 0)).argmax()
    assert completion.tokens.count(9) > 1


def test_ctrl_c_in_the_middle_of_a_step_leaves_the_engine_sound(engine, ctrl_c):
    (prompt,), send = tiny.prompts(40, seed=77), Runner.send

    def interrupted(*arguments):
        ctrl_c()
        return send(*arguments)

    with mock.patch.object(Runner, "send", interrupted), pytest.raises(KeyboardInterrupt):
        engine.generate([prompt], max_new_tokens=9)
    assert engine.stats.free_pages == engine.stats.pages
    (completion,) = engine.generate([prompt], max_new_tokens=9)
    assert tiny.shortfall(tiny.model(), prompt, completion.tokens).max() == 0


def test_hidden_states_and_logits_stay_where_they_are(engine):
    def addresses():
        engine.generate(tiny.prompts(30, 3), max_new_tokens=4, temperature=1.0)
        held = jax.tree.leaves(list(engine._runner._run._buffers.values()))
        return held, [x.unsafe_buffer_pointer() for x in held]

    (old, before), (_, after) = addresses(), addresses()
    assert before == after
    assert [x.is_deleted() for x in old] == [True] * 3


def test_no_new_tokens_still_scores_the_prompt(engine):
    (prompt,) = tiny.prompts(192)
    run(engine, request := engine.request(prompt, max_new_tokens=0, prompt_logprobs=True, top_logprobs=1))
    assert (request.output, request.logprobs, request.top_logprobs, request.finish_reason) == (
        [],
        [],
        [],
        "length",
    )
    np.testing.assert_allclose(
        request.prompt_logprobs, logprobs_of(prompt)[np.arange(191), prompt[1:]], atol=1e-4
    )


def test_a_nan_ends_its_own_request_alone_even_through_a_shared_prefix(caplog):
    poison = 0  # also the padding's token
    model = tiny.with_weight(tiny.model(), "token_embedding.weight", poison, np.nan)
    engine, prefix = small_engine(model, cache_tokens=96, vocab_size=200), list(range(1, 17))
    prompts = [[*prefix, 5, 6, poison], [*prefix, 7], [poison] * 40, [8, 9]]
    settings = {"max_new_tokens": 12, "logit_bias": {poison: -100}}
    for _ in range(2):
        completions = engine.generate(prompts, **settings)
        assert [x.finish_reason for x in completions] == ["error", "length", "error", "length"]
        allowed = logprobs_of(prompts[1] + completions[1].tokens)[16:-1, 1:200]
        assert completions[1].tokens == (allowed.argmax(1) + 1).tolist()
    assert "prompt 2 are not finite" in caplog.text
    engine.generate(prompts[1:2], **settings)
    engine.add(sharer := engine.request(prompts[0], **settings))
    reasons = []
    while engine.is_busy:
        reasons += [x.finish_reason for x in engine.step()]
    assert (sharer.shares, reasons) == (False, ["error"])  # its second try is no token
    assert engine.stats.free_pages == engine.stats.pages


@pytest.mark.slow
def test_windows_serve_more_than_the_cache_holds_whatever_the_freed_pages_hold():
    model = tiny.model(dataclasses.replace(tiny.CONFIG, window_layers=None))
    engine, prompts = small_engine(model, max_requests=2, cache_tokens=112), tiny.prompts(250, 100)
    (pool,), send = engine._scheduler.pools, Runner.send

    def poisoned(runner, step):
        free = np.array([pool.is_free(page) for page in range(pool.size + 1)])[:, None, None, None]
        layers = jax.tree.map(
            lambda x: jax.device_put(np.where(free, np.nan, x), x.sharding), runner._cache.layers
        )
        runner._cache = runner._cache._replace(layers=layers)
        return send(runner, step)

    with mock.patch.object(Runner, "send", poisoned):
        completions = engine.generate(prompts, max_new_tokens=40)
    assert (engine.stats.preemptions, engine.stats.free_pages) == (0, 7)
    for prompt, completion in zip(prompts, completions, strict=True):
        assert completion.finish_reason == "length"
        assert tiny.shortfall(model, prompt, completion.tokens).max() == 0


@pytest.mark.parametrize(
    ("changes", "cache_tokens", "pools", "most_pages"),
    [
        ({"window_layers": (0, 1, 2)}, 2**20, [(2**16, None), (2 * (8 * 65 + 16), 1024)], 2**13),
        ({"window_layers": (0, 1, 2)}, 800, [(50, None), (50, 1024)], 50),
        ({"window_layers": None}, 1600, [(100, 1024)], 2**13),
        ({"sliding_window": 2**17}, 1600, [(100, None)], 100),
        ({"window_layers": (0, 1, 2)}, None, [(4976, None), (1072, 1024)], 4976),
        ({"window_layers": (0, 1, 2), "sliding_window": 4096}, None, [(4097, None), (1365, 4096)], 4097),
        ({"window_layers": None, "sliding_window": 4096}, None, [(2048, 4096)], 2**13),
    ],
)
def test_the_pools_sizes(changes, cache_tokens, pools, most_pages):
    """A layer's page has 128 KiB, so the default of 1 GiB is 8,192 of them."""
    shape = {"context_length": 2**17, "num_layers": 4, "head_dim": 512, "sliding_window": 1024}
    model = abstract_model(dataclasses.replace(tiny.CONFIG, **shape | changes))
    sizes = choose_sizes(model, jax.devices("cpu")[0], 8, cache_tokens, None, 16, None)
    assert (list(sizes.pools), sizes.most_pages) == (pools, most_pages)


@pytest.mark.slow
def test_learned_positions_biases_and_the_default_sizes():
    config = jaxattn.GPTConfig(vocab_size=tiny.VOCAB, context_length=300, num_layers=1, num_heads=2, width=32)
    prompts, model = tiny.prompts(280, 1, *[3] * 40), tiny.model(dataclasses.replace(config, qk_norm=True))
    for prompt, completion in zip(
        prompts, jaxattn.Engine(model).generate(prompts, max_new_tokens=20), strict=True
    ):
        assert tiny.shortfall(model, prompt, completion.tokens).max() < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("draft", [None, "ngram"])
def test_sixteen_bits_on_the_cards_kernels(draft):
    dtype = "bfloat16" if jaxattn.supports_native_bf16() else "float16"
    model = tiny.model(dataclasses.replace(tiny.CONFIG, width=256), dtype)
    prompts = [[7] * 40 + x for x in tiny.prompts(200, 1, 77, *range(2, 30))]
    with warnings.catch_warnings(action="error"):  # no fallback
        completions = jaxattn.Engine(model, max_requests=16, cache_tokens=640, draft=draft).generate(
            prompts, max_new_tokens=50
        )
    for prompt, completion in zip(prompts, completions, strict=True):
        assert tiny.shortfall(model, prompt, completion.tokens).max() < 0.15


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_new_tokens": 191}, "the engine's cache_tokens is 192"),
        ({"max_new_tokens": 400}, "context_length is 320"),
        ({"temperature": [1, 2, 3]}, "has 3 values; pass one, or one for each of the 2"),
        ({"eos_id": [1, 2, 3]}, "pass a tuple"),
        ({"top_p": [0.5, 2]}, "top_p is 2"),
        ({"logit_bias": {999: 1}}, "logit_bias holds 999"),
        ({"presence_penalty": float("nan")}, "pass a finite number"),
    ],
)
def test_a_wrong_setting_is_refused_before_anything_runs(engine, settings, message):
    with pytest.raises(jaxattn.InputError, match=message):
        engine.generate([[1], [2, 3]], **{"max_new_tokens": 2} | settings)
    assert not engine.is_busy


@pytest.mark.parametrize(
    "options", [{"max_requests": 0}, {"page_size": 24}, {"step_tokens": 5}, {"cache_tokens": 1.5}]
)
def test_wrong_sizes_are_refused(options):
    with pytest.raises(jaxattn.InputError, match=next(iter(options))):
        small_engine(**options)
