"""With 64-bit types on, and strict promotion as in every test, the results are the same."""

import jax
import numpy as np
import pytest

import jaxattn
from tests.inference import tiny

PROMPTS = [[1, 2, 3, 1, 2], [4]]
SETTINGS = {"max_new_tokens": 6, "temperature": 0.8, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2}


def generate(model):
    return jaxattn.generate(model, PROMPTS, **SETTINGS).tokens


def stream(model):
    return list(jaxattn.stream(model, PROMPTS, **SETTINGS))


def engine(model):
    own = jaxattn.Engine(model, max_requests=2, cache_tokens=64, step_tokens=8, draft="ngram", draft_tokens=1)
    return [x.tokens for x in own.generate(PROMPTS, presence_penalty=0.5, **SETTINGS)]


@pytest.mark.parametrize("run", [generate, stream, engine])
def test_sampling_gives_the_tokens_of_32_bit_mode(run):
    model = tiny.model()
    with jax.enable_x64():
        wide = run(model)
    np.testing.assert_array_equal(wide, run(model))


def test_scores_are_those_of_32_bit_mode():
    model = tiny.model()
    with jax.enable_x64():
        wide = jaxattn.score(model, PROMPTS[:1])
    np.testing.assert_allclose(wide, jaxattn.score(model, PROMPTS[:1]), rtol=1e-6)
