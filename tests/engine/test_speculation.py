"""Speculation changes when tokens come, and nothing else."""

import dataclasses
import random
from unittest import mock

import numpy as np
import pytest

import jaxattn
from jaxattn.engine.drafts import NGrams
from jaxattn.engine.request import Request, Settings
from jaxattn.model.weights import abstract_model, named_weights, with_weights
from tests.engine.test_engine import check_any_traffic, logprobs_of, run, small_engine
from tests.inference import tiny

LONGROPE = {"rope_scaling": "longrope", "rope_original_context": 40}
LONGROPE |= {"rope_short_factors": (1.0,) * 4, "rope_long_factors": (7.0,) * 4}
FEW = dict.fromkeys(range(3), 9.0)  # a bias under which a text repeats itself


def blurred(model, **changes):
    """A draft model that is often right."""
    rng, shapes = np.random.default_rng(1), abstract_model(dataclasses.replace(model.config, **changes))
    weights = {name: np.asarray(x) * rng.normal(1, 0.05, x.shape) for name, x in named_weights(model).items()}
    rows = {name: len(x) for name, x in named_weights(shapes).items()}
    return with_weights(shapes, {name: np.float32(x[: rows[name]]) for name, x in weights.items()})


@pytest.fixture(scope="module")
def plain():
    return small_engine()


@pytest.fixture(scope="module")
def ngram():
    return small_engine(draft="ngram")


@pytest.fixture(scope="module")
def drafted():
    return small_engine(draft=blurred(tiny.model()))


def check_same_as_plain(plain, engine, turns):
    """Random traffic under all settings, with cancellations and too few pages."""
    draw, prefixes, pairs, before = random.Random(0), tiny.prompts(0, 20, 37), [], engine.stats
    extras = {
        "temperature": [0, 0, 0.7, 1.3],
        "top_k": [None, None, 5],
        "top_p": [None, None, 0.8],
        "min_p": [None, None, 0.1],
        "repetition_penalty": [1, 1, 1.1],
        "presence_penalty": [0, 0, 0.4],
        "frequency_penalty": [0, 0.15],
        "logit_bias": [None, FEW, FEW | {7: 7.0}],
        "eos_id": [None, 7],
        "min_new_tokens": [0, 0, 11],
        "top_logprobs": [0, 2],
        "prompt_logprobs": [False, False, True],
        "max_new_tokens": range(60),
        "seed": range(99),
    }
    with tiny.compilations() as compiled:
        for turn in range(turns):
            if draw.random() < 0.12:
                prompt = draw.choice(prefixes) + tiny.prompts(draw.randint(1, 30), seed=turn)[0]
                if pairs and draw.random() < 0.3:  # a next turn, which shares pages that drafts have filled
                    prompt = [*draw.choice(pairs[-8:])[0].tokens[:100], 1]
                settings = {name: draw.choice(values) for name, values in extras.items()}
                pairs.append([x.request(prompt, **settings) for x in (engine, plain)])
                engine.add(pairs[-1][0])
            if pairs and draw.random() < 0.02:
                engine.cancel(draw.choice(pairs[-5:])[0])
            progressed = engine.step()
            assert len(set(progressed)) == len(progressed)
        run(engine)
    stats = engine.stats
    assert (compiled, stats.free_pages) == ([], stats.pages)
    assert stats.preemptions > before.preemptions
    assert stats.drafted - before.drafted > stats.accepted - before.accepted > 50
    assert {x.finish_reason for x, _ in pairs} == {"length", "stop", "cancelled"}
    run(plain, *(wanted for _, wanted in pairs))
    for request, wanted in pairs:
        count = len(request.output) if request.finish_reason == "cancelled" else None
        assert request.finish_reason in (wanted.finish_reason, "cancelled")
        assert request.output == wanted.output[:count]
        np.testing.assert_allclose(request.logprobs, wanted.logprobs[:count], atol=1e-4)
        np.testing.assert_allclose(request.top_logprobs, wanted.top_logprobs[:count], atol=1e-4)


def test_ngrams_change_nothing_under_any_traffic(plain, ngram):
    check_same_as_plain(plain, ngram, 400)


@pytest.mark.slow
def test_nor_does_a_draft_model_and_its_pages_come_back_too(plain, drafted):
    check_same_as_plain(plain, drafted, 300)
    stats = drafted._speculator._drafter.engine.stats
    assert stats.free_pages == stats.pages


@pytest.mark.exhaustive
@pytest.mark.parametrize("has_model", [False, True])
@pytest.mark.parametrize(
    "changes", [{"window_layers": None}, {"sliding_window": None, "window_layers": None}, LONGROPE]
)
def test_nor_under_other_windows_or_longrope(changes, has_model):
    model = tiny.model(dataclasses.replace(tiny.CONFIG, **changes))
    draft = blurred(model, sliding_window=33, context_length=90) if has_model else "ngram"
    sizes = {"cache_tokens": 176 if changes != {"window_layers": None} else 96}
    check_same_as_plain(small_engine(model, **sizes), small_engine(model, draft=draft, **sizes), 600)


@pytest.mark.exhaustive
def test_greedy_tokens_are_those_of_a_whole_pass(drafted):
    check_any_traffic(drafted, tiny.model())


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["ngram", "drafted"])
def test_sampled_frequencies_are_the_models(request, name):
    """Of the third and fourth tokens, which drafts can bring, by Pearson's test at 1 in 10,000."""
    engine, prompt, count = request.getfixturevalue(name), [0, 0, 1, 1, 2, 2, 0, 2, 1, 0], 1800
    shares, before = {(): 1.0}, engine.stats.accepted
    for _ in range(4):
        weights = {x: np.exp(logprobs_of([*prompt, *x])[-1, :3].astype(float) / 2) for x in shares}
        shares = {(*x, y): shares[x] * own[y] / own.sum() for x, own in weights.items() for y in range(3)}
    wanted = count * np.reshape(list(shares.values()), (9, 9)).sum(0)
    settings = {"max_new_tokens": 4, "temperature": 2, "logit_bias": dict.fromkeys(range(3), 100)}
    rows = [
        x.tokens for seed in range(count // 6) for x in engine.generate([prompt] * 6, seed=seed, **settings)
    ]
    found = np.bincount([3 * x[2] + x[3] for x in rows], minlength=9)
    assert engine.stats.accepted - before > count / 10
    assert ((found - wanted) ** 2 / wanted).sum() < 31.8


@pytest.mark.exhaustive
def test_a_draft_model_shares_the_noise_and_may_be_padded_less(plain):
    engine = small_engine(draft=tiny.model())
    settings = {"max_new_tokens": 60, "temperature": 1.5, "frequency_penalty": 0.3}
    assert engine.generate([[1, 2]], **settings)[0].tokens == plain.generate([[1, 2]], **settings)[0].tokens
    assert engine.stats.accepted == engine.stats.drafted > 40
    engine = small_engine(draft=blurred(tiny.model(), vocab_size=200), vocab_size=200)
    assert len(engine.generate([[1, 250]], **settings)[0].tokens) == 60
    assert engine.stats.drafted == 0
    engine.generate([[1, 2]], **settings)
    assert engine.stats.accepted > 20


@pytest.mark.exhaustive
def test_wrong_drafts_are_soon_given_up_and_their_nans_harm_nothing():
    model = tiny.with_weight(tiny.model(), "token_embedding.weight", 255, np.nan)
    engine = small_engine(model, max_requests=1, draft="ngram", vocab_size=255)
    wrong = {
        "may_draft": lambda _, request, is_paused: not is_paused,
        "draft": lambda _, x: [[255] * n for n in x.values()],
    }
    with mock.patch.multiple(NGrams, **wrong):
        (completion,) = engine.generate([[1, 2]], max_new_tokens=180)
    assert completion.tokens == logprobs_of([1, 2, *completion.tokens])[1:-1, :255].argmax(1).tolist()
    assert (completion.finish_reason, engine.stats.accepted, engine.stats.drafted) == ("length", 0, 5 * 7)


@pytest.mark.parametrize(
    ("tokens", "wanted"),
    [
        ([1], None),
        ([1, 2, 3, 2], None),
        ([1, 2, 3, 4, 5, 6, 7, 1, 2], [3, 4, 5, 6]),
        ([1, 2, 3, 4, 5, 3, 4, 6, 1, 2, 3, 4], [5, 3, 4, 6]),  # the longer match, not the later
        ([9, 1, 2, 3, 1, 2], [3, 1, 2, 3]),
        ([55296, 2**21, 5, 55296, 2**21], [5, 55296, 2**21, 5]),
    ],
)
def test_an_ngram_draft_is_what_followed_the_same_ending(tokens, wanted):
    request, drafter = Request(tokens, 1, Settings(max_new_tokens=99)), NGrams()
    assert not drafter.may_draft(request, is_paused=True)
    assert (drafter.draft({request: 4})[0] if drafter.may_draft(request, is_paused=False) else None) == wanted


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft": "gpt2"}, "pass 'ngram', or a small GPT"),
        ({"draft_tokens": 3}, "needs a draft"),
        ({"draft": "ngram", "draft_tokens": 32}, "from 1 to 31"),
        ({"draft": 200}, "vocabulary of 200 tokens, and the model one of 256.*pass its vocab_size"),
        ({"draft": 300}, "vocabulary of 300 tokens"),
        ({"draft": 200, "vocab_size": 201}, "the model one of 201"),
    ],
)
def test_a_wrong_draft_is_refused_before_anything_compiles(options, message):
    if isinstance(size := options.get("draft"), int):
        options = options | {"draft": tiny.model(dataclasses.replace(tiny.CONFIG, vocab_size=size))}
    with mock.patch("jaxattn.engine.engine.Runner", None), pytest.raises(jaxattn.InputError, match=message):
        small_engine(**options)
