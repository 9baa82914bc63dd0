import dataclasses
import itertools
import json
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn.errors import InputError
from jaxattn.inference import loop
from jaxattn.inference.cache import default_size, spare_bytes
from jaxattn.model.weights import abstract_model
from tests.checkpoints.samples import LOADABLE, expected, source_of
from tests.inference import tiny

PROMPTS = tiny.prompts(5, 1, 40)
SAMPLED = {"temperature": 1.3, "top_k": 40, "top_p": 0.95, "seed": 7}
# Each case compiles for some seconds. Those not named here differ mostly in their files, and run with a GPU.
CASE_MARKS = {
    "gpt2_bf16_safetensors": (),
    **dict.fromkeys(("llama3_rope_tied", "qwen2_qkv_bias", "mistral_sliding_window"), pytest.mark.slow),
    **dict.fromkeys(
        (
            *("dcp_torchtitan", "ddp_strided_views", "gpt2_bin_old_layout", "gpt2_legacy_format"),
            *("llmc_bf16", "llama_gqa_sharded", "llama_outside_fp16_range", "nanogpt_compiled"),
        ),
        pytest.mark.exhaustive,
    ),
}


def generate(prompts=PROMPTS, model=None, **options):
    return jaxattn.generate(model or tiny.model(), prompts, **{"max_new_tokens": 12, **options})


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=CASE_MARKS.get(case, pytest.mark.gpu)) for case in LOADABLE]
)
def test_greedy_tokens_match_transformers(case):
    answer = expected(case)
    result = generate(answer["input_ids"], jaxattn.load(source_of(case), dtype="float32"), max_new_tokens=8)
    np.testing.assert_array_equal(result.tokens, answer["greedy"], strict=True)
    np.testing.assert_array_equal(result.lengths, np.int32([8, 8]), strict=True)


@pytest.mark.slow
def test_penalties_and_least_lengths_match_transformers():
    answers = json.loads(Path(__file__).with_name("references.json").read_bytes())["greedy"]
    model = jaxattn.load(source_of(answers["model"]), dtype="float32")
    for options, tokens in answers["runs"]:
        options |= {"max_new_tokens": 24, "eos_id": options.pop("eos_token_id", None)}
        result = generate([answers["prompt"]] * 2, model, **options)
        assert result.tokens[1, : result.lengths[1]].tolist() == tokens
        assert [step[1] for step in jaxattn.stream(model, [answers["prompt"]] * 2, **options)] == tokens


@pytest.mark.slow
@pytest.mark.parametrize(("vocab_size", "penalty"), [(200, 1), (3, 1), (256, 1.5)])
def test_each_row_takes_its_best_token_under_padding_and_a_penalty(vocab_size, penalty):
    result = generate(max_new_tokens=loop.ROUND + 9, vocab_size=vocab_size, repetition_penalty=penalty)
    for prompt, new in zip(PROMPTS, result.tokens, strict=True):
        whole = [*prompt, *new]
        logits = tiny.logits_after_each(tiny.model(), whole)
        seen = np.eye(tiny.VOCAB)[whole].cumsum(0) > 0
        logits = np.where(seen, np.minimum(logits * penalty, logits / penalty), logits)
        logits = logits[len(prompt) - 1 : -1, :vocab_size]
        assert (logits.max(1) - logits[np.arange(len(new)), new]).max() < 1e-4


def test_no_padding_is_sampled_but_an_eos_among_it():
    result = generate(temperature=1e9, vocab_size=20, eos_id=250, max_new_tokens=200)
    assert set(result.tokens.ravel()) <= {*range(20), 250}
    assert result.tokens[range(3), result.lengths - 1].tolist() == [250] * 3


def test_ragged_rows_follow_the_plain_model_over_several_rounds_to_the_contexts_end():
    count = tiny.CONTEXT - 40
    assert count > loop.ROUND + 1
    result = generate(max_new_tokens=count)
    for prompt, new in zip(PROMPTS, result.tokens, strict=True):
        assert tiny.shortfall(tiny.model(), prompt, new).max() < 1e-4
        assert len(set(new)) > 30


@pytest.mark.parametrize("options", [{}, SAMPLED])
def test_a_row_gives_what_it_gives_alone(options):
    together = generate(**options).tokens
    for prompt, row in zip(PROMPTS, together, strict=True):
        np.testing.assert_array_equal(generate([prompt], **options).tokens[0], row)


def test_seeds_and_copies_of_a_prompt_give_other_samples():
    copies = generate([PROMPTS[0]] * 3, **SAMPLED).tokens
    reseeded = generate([PROMPTS[0]] * 3, **SAMPLED | {"seed": -(2**70)}).tokens
    assert len({tuple(row) for row in (*copies, *reseeded)}) == 6
    np.testing.assert_array_equal(generate([PROMPTS[0]] * 3, **SAMPLED).tokens, copies)


def test_each_step_draws_anew_among_the_top_k():
    new = generate(temperature=1e9, top_k=3, max_new_tokens=270).tokens[0]
    logits = tiny.logits_after_each(tiny.model(), [*PROMPTS[0], *new])[4:-1]
    ranks = (logits > logits[np.arange(270), new][:, None]).sum(1)
    assert ranks.max() == 2
    assert np.bincount(ranks).min() > 60  # 90 each, give or take 8


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 1e-300}, {"min_p": 1}, {"temperature": 1e-300}])
def test_the_narrowest_sampling_is_greedy(options):
    np.testing.assert_array_equal(generate(**{"temperature": 2} | options).tokens, generate().tokens)


def test_a_row_ends_with_its_first_eos_and_the_others_go_on():
    free = generate().tokens
    for eos in (int(free[0, 0]), free[1, 4], [free[0, 7], free[2, 11]], {*free[:, 2]}, free[:, 0], ()):
        hits = np.isin(free, list(eos) if isinstance(eos, set) else eos)
        lengths = np.where(hits.any(1), hits.argmax(1) + 1, 12)
        result = generate(eos_id=eos, pad_id=-7)
        np.testing.assert_array_equal(result.lengths, lengths)
        np.testing.assert_array_equal(result.tokens, np.where(np.arange(12) < lengths[:, None], free, -7))


def test_the_device_leaves_the_loop_when_every_row_has_stopped(monkeypatch):
    eos, held = generate().tokens[:, 2], []
    run_round = loop.run_round

    def watched(*arguments):
        result = run_round(*arguments)
        held.append(np.array(result[-1].lengths))
        return result

    monkeypatch.setattr(loop, "run_round", watched)
    result = generate(eos_id=eos, max_new_tokens=280)
    np.testing.assert_array_equal(held[-1], np.add([5, 1, 40], result.lengths) - 1)


def test_stream_yields_generates_columns_until_the_last_row_ends():
    options = SAMPLED | {"eos_id": generate(**SAMPLED).tokens[[0, 1, 2], [1, 6, 3]], "pad_id": 999}
    whole = generate(**options)
    columns = list(jaxattn.stream(tiny.model(), PROMPTS, max_new_tokens=12, **options))
    assert whole.lengths.min() < whole.lengths.max() < 12
    np.testing.assert_array_equal(np.stack(columns, 1), whole.tokens[:, : whole.lengths.max()], strict=True)


@pytest.mark.parametrize(("seconds", "sizes"), [(1.0, [1] * 19), (0.0035, [1, 2, 3, 6, 7])])
def test_a_streams_rounds_follow_its_pace_and_change_no_token(monkeypatch, seconds, sizes):
    wanted, rounds, run_round = generate(max_new_tokens=20, **SAMPLED).tokens, [], loop.run_round

    def watched(*arguments):
        rounds.append(arguments[-1] - arguments[-2])
        return run_round(*arguments)

    monkeypatch.setattr(loop, "run_round", watched)
    monkeypatch.setattr(loop, "time", mock.Mock(perf_counter=itertools.count(0, seconds).__next__))
    columns = list(jaxattn.stream(tiny.model(), PROMPTS, max_new_tokens=20, **SAMPLED))
    np.testing.assert_array_equal(np.stack(columns, 1), wanted)
    assert rounds == sizes


def test_a_stream_ends_or_fails_at_its_own_token_within_a_round(monkeypatch):
    monkeypatch.setattr(loop, "STREAM_SECONDS", 1e6)  # rounds of 1, 2, 4 and 8 follow the first token
    tokens = generate().tokens
    assert len(list(jaxattn.stream(tiny.model(), PROMPTS, max_new_tokens=12, eos_id=tokens[:, 4]))) == 5
    poison = min(set(tokens[:, 5]).difference(tokens[:, :5].ravel(), *PROMPTS))
    broken, columns = tiny.with_weight(tiny.model(), "token_embedding.weight", poison, np.nan), []
    with pytest.raises(InputError, match="new token 7 of row"):
        columns.extend(jaxattn.stream(broken, PROMPTS, max_new_tokens=12))
    np.testing.assert_array_equal(np.stack(columns, 1), tokens[:, :6])


def test_no_new_tokens_and_one():
    assert generate(max_new_tokens=0).tokens.shape == (3, 0)
    assert list(jaxattn.stream(tiny.model(), PROMPTS, max_new_tokens=0)) == []
    np.testing.assert_array_equal(generate(max_new_tokens=1).tokens, generate().tokens[:, :1])


def test_only_the_first_call_compiles():
    # On a device of its own where there is one: arrays that are bound to one are another case for jit.
    config = dataclasses.replace(tiny.CONFIG, context_length=5000, num_layers=1)
    model = jax.device_put(tiny.model(config), jax.devices()[-1])
    on_device = jax.device_put(np.int32([[1, 2, 3]]))
    with tiny.compilations() as first:
        generate(tiny.prompts(5), model, max_new_tokens=2)
    with tiny.compilations() as later, jax.transfer_guard_device_to_device("disallow"):
        for length in (6, 7, 1, 64):
            generate(tiny.prompts(length), model)
        for options in (
            SAMPLED,
            {"temperature": np.float64(0.5), "top_k": None, "top_p": 1, "seed": 2**40},
            {"temperature": 1, "top_k": 10**12, "top_p": None},
            {"temperature": 1, "min_p": 0.1, "repetition_penalty": 2, "vocab_size": 200, "min_new_tokens": 4},
            {"eos_id": 3, "pad_id": 5},
            {"eos_id": [3, 4, 5]},
            {"max_new_tokens": 1},
            {"max_new_tokens": 300},
            {"max_new_tokens": 2500, "eos_id": range(tiny.VOCAB)},
        ):
            generate(on_device, model, **options)
        list(jaxattn.stream(model, [[1]], max_new_tokens=3))
    assert len(first) == 4  # the cache, a chunk of the prompt, the first token and the loop
    assert later == []


@pytest.mark.parametrize(
    ("batch", "needed", "spare_gib", "size"),
    [
        (1, 9, 8, 16384),
        (1, 9, 128, 131072),
        (16, 9, 8, 1024),
        (16, 1025, 8, 2048),
        (16, 8193, 8, 8193),  # doubled, it would take all that there is
        (1, 9, 0.25, 512),
        (1, 9, 0, 9),
    ],
)
def test_the_default_cache_takes_its_share_and_doubles_when_it_must_and_can(batch, needed, spare_gib, size):
    shape = {"num_layers": 16, "num_heads": 32, "num_kv_heads": 8, "width": 2048}
    model = abstract_model(jaxattn.GPTConfig(**shape, context_length=131072), dtype="bfloat16")
    assert default_size(model, batch, needed, int(spare_gib * 2**30)) == size


def test_spare_memory_is_what_the_weights_leave():
    weights = [jax.device_put(np.ones((5, 10), np.float32))]
    stats = {"bytes_limit": 1000, "bytes_in_use": 900}
    with mock.patch.object(jax.Device, "memory_stats", return_value=stats):
        assert spare_bytes(weights) == 800


@pytest.mark.parametrize("options", [{}, SAMPLED])
def test_logits_that_are_not_finite_are_an_error(options):
    third = generate(**options).tokens[1, 2]
    assert all(third not in prompt for prompt in PROMPTS)
    broken = tiny.with_weight(tiny.model(), "token_embedding.weight", third, np.nan)
    with pytest.raises(InputError, match=r"new token 4 of row 1 are not finite.*weights may hold NaN"):
        generate(model=broken, **options)


def test_an_overflow_of_float16_names_its_cure():
    model = tiny.with_weight(tiny.model(dtype="float16"), "blocks.1.mlp.up.weight", ..., 300)
    with pytest.raises(InputError, match=r"new token 1 of row 0 .*65504.*keep_float32"):
        generate(model=model, max_new_tokens=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": []}, "prompts is empty"),
        ({"seed": jax.random.key(0)}, "(?s)seed is .*pass a whole number"),
        ({"prompts": [[1], []]}, r"prompts\[1\] is empty"),
        ({"prompts": [1, 2]}, "list of token lists"),
        ({"prompts": None}, "list of token lists"),
        ({"prompts": "Hello"}, "encode it"),
        ({"prompts": ["Hello"]}, "encode it"),
        ({"prompts": [[1.5]]}, "whole numbers"),
        ({"prompts": [[[1]]]}, "flat list"),
        ({"prompts": [[1, 256]]}, "holds 256.*0 to 255"),
        ({"prompts": [[-1]]}, "holds -1"),
        ({"prompts": np.array([[2**32 + 1]])}, "holds 4294967297"),
        ({"max_new_tokens": 281}, "make 321, and the model's context_length is 320. Ask for at most 280"),
        ({"max_new_tokens": 281, "cache_size": 999}, "context_length is 320"),
        ({"prompts": [[1] * 320]}, "Shorten the prompt"),
        ({"cache_size": 51}, "make 52, and cache_size is 51.*raise cache_size"),
        ({"cache_size": 0}, "cache_size is 0"),
        ({"max_new_tokens": -1}, "max_new_tokens is -1"),
        ({"max_new_tokens": 2.5}, "max_new_tokens is 2.5"),
        ({"temperature": -0.1}, "temperature is -0.1"),
        ({"temperature": np.nan}, "temperature is nan"),
        ({"temperature": np.inf}, "temperature is inf"),
        ({"top_k": 0}, "top_k is 0"),
        ({"top_k": True}, "top_k is True"),
        ({"top_p": 0}, "top_p is 0"),
        ({"top_p": 1.01}, "top_p is 1.01"),
        ({"min_p": 1.5}, "min_p is 1.5"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"min_new_tokens": -1}, "min_new_tokens is -1"),
        ({"vocab_size": 0}, "vocab_size is 0"),
        ({"eos_id": [1, 256]}, "eos_id holds 256"),
        ({"eos_id": "</s>"}, "eos_id is text"),
        ({"pad_id": 2**31}, "pad_id is 2147483648"),
        ({"seed": None}, "seed is None"),
        ({"model": "gpt2"}, "model is a str"),
    ],
)
@pytest.mark.parametrize("function", [jaxattn.generate, jaxattn.stream])
def test_bad_input_is_refused_before_any_work(function, options, message):
    arguments = {"model": tiny.model(), "prompts": PROMPTS, "max_new_tokens": 12} | options
    with jax.transfer_guard_host_to_device("disallow_explicit"), pytest.raises(InputError, match=message):
        function(**arguments)


def test_a_model_without_weights_is_refused():
    with pytest.raises(InputError, match="shapes in place of weights"):
        generate(model=abstract_model(tiny.CONFIG))


def test_generate_inside_jit_says_what_to_use():
    for function, argument in [
        (lambda prompts: generate(prompts), np.ones((1, 2), np.int32)),
        (lambda model: generate(model=model), tiny.model()),
        (lambda _: generate(), 0),
    ]:
        with pytest.raises(InputError, match=r"outside jax\.jit"):
            jax.jit(function)(argument)
