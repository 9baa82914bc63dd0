"""With an fp8 cache, the engine is the model with its keys and values rounded."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn.engine.fp8_pages import calibrated_scales
from jaxattn.engine.sizes import choose_sizes
from jaxattn.model.backends import WholeSequence
from jaxattn.model.weights import map_weights
from tests.checkpoints.samples import expected, source_of
from tests.inference import tiny
from tests.inference.test_tensor_parallel import split

FP8 = jnp.float8_e4m3fn


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rounding(WholeSequence):
    """Its cache is the layer's scales."""

    def attend(self, query, key, value, cache, **options):
        pairs = zip((key, value), cache, strict=True)
        key, value = ((x / scale).astype(FP8).astype(x.dtype) * scale for x, scale in pairs)
        return super().attend(query, key, value, None, **options)


@jax.jit
def rounded_logprobs(model, scales, tokens):
    x, _ = model.forward(tokens[None], jnp.arange(len(tokens))[None], Rounding(), cache=scales)
    return jax.nn.log_softmax(model.logits(model.normalise(x))[0])


def fp8_engine(model):
    return jaxattn.Engine(model, max_requests=2, cache_tokens=96, step_tokens=16, cache_dtype="fp8")


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_it_gives_the_log_probabilities_of_rounded_keys_and_values(shards):
    model, prompts = tiny.model(), tiny.prompts(30, 30, 30)
    engine = fp8_engine(model if shards == 1 else split(model, shards))
    with tiny.compilations() as compiled:
        answers = engine.generate(prompts, max_new_tokens=24)
    assert not compiled
    assert engine.stats.preemptions
    scales = calibrated_scales(model)
    for prompt, (tokens, logprobs, _) in zip(prompts, answers, strict=True):
        text, chosen = np.int32(prompt + tokens), (np.arange(29, 53), tokens)
        error = np.abs(np.asarray(rounded_logprobs(model, scales, text))[chosen] - logprobs)
        unrounded = np.abs(
            np.asarray(jax.nn.log_softmax(tiny.logits_after_each(model, text)))[chosen] - logprobs
        )
        assert error.max() < 1e-4 < 0.01 < unrounded.mean()


def test_each_head_has_a_scale_that_follows_its_size():
    def changed(name, x):  # the first key head, and the second value head
        factors = np.repeat(np.float32([1, 1, 1, 1, 2**12, 1, 1, 2**-12]), 8)[:, None]
        return x * factors if name == "blocks.0.attention.qkv.weight" else x

    before, after = (
        np.ravel(calibrated_scales(x)[0]) for x in (tiny.model(), map_weights(tiny.model(), changed))
    )
    assert (after / before).tolist() == [2**12, 1, 1, 2**-12]


def test_the_same_memory_holds_more_tokens():
    model = tiny.model(
        dataclasses.replace(tiny.CONFIG, context_length=2**20, sliding_window=None, window_layers=None)
    )
    plain, small = (
        choose_sizes(model, jax.devices("cpu")[0], 64, None, None, 16, None, cache_dtype=x)
        for x in (None, FP8)
    )
    assert small.pools[0].pages == 4 * plain.pools[0].pages  # of float32


@pytest.mark.parametrize("name", ["int8", FP8, ""])
def test_another_dtype_is_refused(name):
    with pytest.raises(jaxattn.InputError, match="pass 'fp8', or None"):
        jaxattn.Engine(tiny.model(), cache_dtype=name)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "case", ["deepseek_v3_latent", "gemma4_shared_layers", "gemma4_unified", "gpt_oss_sinks"]
)
def test_each_kind_of_cache_stays_near_the_unrounded_one(case):
    model, prompts = jaxattn.load(source_of(case), dtype="float32"), expected(case)["input_ids"].tolist()
    answers = fp8_engine(model).generate(prompts, max_new_tokens=8)
    scores = jaxattn.score(model, [prompt + x.tokens for prompt, x in zip(prompts, answers, strict=True)])
    errors = np.abs([x.logprobs - wanted[-8:] for x, wanted in zip(answers, scores, strict=True)])
    print(case, np.median(errors), errors.max())
    assert 1e-4 < np.median(errors) < 0.15
