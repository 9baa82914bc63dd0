"""A model that is split over virtual devices gives what it gives on one."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

import jaxattn
from jaxattn import InputError
from jaxattn.checkpoints.adapters import LoRA
from jaxattn.checkpoints.opening import open_source
from jaxattn.inference.cache import token_bytes
from jaxattn.model.layers import Linear
from jaxattn.model.lora import is_factor, with_lora
from jaxattn.model.quantized import coded_weights, quantized, with_coded
from jaxattn.model.splits import Split
from jaxattn.model.tensor_parallel import TensorParallelGPT
from jaxattn.model.weights import map_weights, named_weights, with_weights
from tests.checkpoints.samples import FAMILY_CASES, TOLERANCE, expected, further, logits_of, source_of
from tests.inference import tiny

EVEN = {  # what these samples need to split in two
    "gemma4_multimodal": {"global_kv_heads": 2},
    "gemma4_unified": {"global_kv_heads": 2},
    "deepseek_v3_latent": {"num_experts": 12},
    "deepseek_v3_whole_queries": {"num_experts": 12},
    "gpt2_scaling_keys": {"num_heads": 2},
}
FAMILIES = [
    *(x for x in FAMILY_CASES if x not in EVEN),
    *("llama_biases_head_dim", "qwen2_window_in_later_layers", "qwen3_qk_norm"),
]
WIDE = dataclasses.replace(tiny.CONFIG, num_heads=16, num_kv_heads=8, head_dim=4, vocab_size=tiny.VOCAB + 3)


def split(model, shards):
    shapes = map_weights(model, lambda _, x: jax.ShapeDtypeStruct(x.shape, x.dtype))
    empty = TensorParallelGPT.of(shapes, jax.devices()[:shards])
    return with_weights(
        empty, {name: empty.place(name, np.asarray(x)) for name, x in named_weights(model).items()}
    )


def test_each_shard_takes_its_share_of_each_part_and_gives_it_back():
    whole = np.arange(16).reshape(2, 8)
    packed = Split(2, 1, (4, 2, 2))
    assert packed.apply(whole)[:, 0].tolist() == [[0, 1, 4, 6], [2, 3, 5, 7]]
    padded = Split(3, 1, (8,), multiple=4)
    assert padded.apply(whole)[:, 1].tolist() == [[8, 9, 10, 11], [12, 13, 14, 15], [0, 0, 0, 0]]
    for own in (packed, padded, Split(2, 0, (2,))):
        assert own.apply(whole).shape == own.shape(whole.shape)
        np.testing.assert_array_equal(own.undo(own.apply(whole)), whole)


@pytest.mark.parametrize("case", [x if x == "gpt_oss_sinks" else further(x) for x in FAMILIES])
def test_each_family_gives_transformers_logits(case):
    answer, model = expected(case), jaxattn.load(source_of(case), dtype="float32", tensor_parallel=2)
    np.testing.assert_allclose(
        logits_of(model, answer["input_ids"]), answer["logits"], rtol=0, atol=TOLERANCE
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "case",
    ["gemma2_soft_caps", "gemma4_shared_layers", "gpt_oss_sinks", "olmo2_post_norms"],
)
def test_the_cache_and_the_engine_give_transformers_tokens(case):
    answer, model = expected(case), jaxattn.load(source_of(case), dtype="float32", tensor_parallel=2)
    prompts, wanted = answer["input_ids"].tolist(), answer["greedy"].tolist()
    assert jaxattn.generate(model, prompts, max_new_tokens=8).tokens.tolist() == wanted
    engine = jaxattn.Engine(model, max_requests=2, step_tokens=16)
    assert [x.tokens for x in engine.generate(prompts, max_new_tokens=8)] == wanted


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", EVEN)
def test_the_other_families_give_what_one_device_does(case):
    config = dataclasses.replace(open_source(source_of(case)).config, **EVEN[case])
    whole, prompts = tiny.model(config), expected(case)["input_ids"].tolist()
    model = split(whole, 2)
    np.testing.assert_allclose(logits_of(model, prompts), logits_of(whole, prompts), atol=TOLERANCE)
    wanted = jaxattn.generate(whole, prompts, max_new_tokens=8).tokens.tolist()
    assert jaxattn.generate(model, prompts, max_new_tokens=8).tokens.tolist() == wanted
    engine = jaxattn.Engine(model, max_requests=2, step_tokens=16)
    assert [x.tokens for x in engine.generate(prompts, max_new_tokens=8)] == wanted


@pytest.mark.slow
@pytest.mark.parametrize("shards", [further(2), further(4), 8])
def test_the_engine_gives_one_devices_tokens_and_compiles_nothing(shards):
    whole, prompts = tiny.model(WIDE), tiny.prompts(20, 3, 20)
    model = split(whole, shards)
    engine = jaxattn.Engine(model, max_requests=2, step_tokens=16, cache_tokens=128)
    with tiny.compilations() as compiled:
        answers = engine.generate(prompts, max_new_tokens=12, repetition_penalty=[1, 1, 1.0001])
    assert not compiled
    for prompt, answer in zip(prompts, answers, strict=True):
        assert tiny.shortfall(whole, prompt, answer.tokens).max() < 1e-3
    assert token_bytes(model) * shards == token_bytes(whole)
    for pages in jax.tree.leaves(engine._runner._cache.layers):
        assert pages.addressable_shards[0].data.size * shards == pages.size


@pytest.mark.exhaustive
@pytest.mark.parametrize("shards", [2, 4, 8])
def test_every_call_gives_what_one_device_does(shards):
    whole, prompts = tiny.model(WIDE), tiny.prompts(20, 3)
    model, options = split(whole, shards), {"max_new_tokens": 12, "temperature": 1.0, "top_k": 20}
    wanted = jaxattn.generate(whole, prompts, **options).tokens
    np.testing.assert_array_equal(jaxattn.generate(model, prompts, **options).tokens, wanted)
    np.testing.assert_array_equal(np.stack(list(jaxattn.stream(model, prompts, **options)), 1), wanted)
    engine = jaxattn.Engine(model, max_requests=2, step_tokens=16, draft=whole)
    assert [x.tokens for x in engine.generate(prompts, **options)] == wanted.tolist()
    np.testing.assert_allclose(jaxattn.score(model, prompts)[0], jaxattn.score(whole, prompts)[0], atol=2e-5)

    def own_loop(model):
        _, cache = jaxattn.prefill(model, prompts, jaxattn.KVCache.empty(model, batch=2, size=32))
        return jaxattn.decode_step(model, [5, 7], cache)

    logits, cache = own_loop(model)
    np.testing.assert_allclose(logits, own_loop(whole)[0], atol=2e-5)
    assert cache.keys[0].addressable_shards[0].data.shape[2] == 8 // shards
    np.testing.assert_allclose(model([prompts[0]]), whole([prompts[0]]), atol=2e-5)
    assert np.isnan(logits_of(model, [[1, WIDE.vocab_size]])[0, 1]).all()  # not a padding row's


@pytest.mark.exhaustive
@pytest.mark.parametrize("scheme", ["int8", "fp8", "int4", "act-order"])
@pytest.mark.parametrize("experts", [None, 4])
def test_quantised_weights_and_an_adapter_over_them(scheme, experts):
    config = dataclasses.replace(
        tiny.CONFIG, width=64, head_dim=64, mlp_width=256, num_experts=experts, bias=True, vocab_size=259
    )
    whole, random = (
        quantized(tiny.model(config), scheme.replace("act-order", "int4")),
        np.random.default_rng(0),
    )
    if scheme == "act-order":
        orders = {
            name: x._replace(
                columns=random.random(x.matrix.shape[:-2] + x.matrix.shape[-1:]).argsort().astype("i4")
            )
            for name, x in coded_weights(whole).items()
        }
        whole = with_coded(whole, orders)
    whole = with_lora(whole, LoRA(2, 2.0).resolve(config)[1], 2, 1.0)
    whole = map_weights(
        whole, lambda name, x: random.normal(0, 0.1, x.shape).astype("f4") if is_factor(name) else x
    )
    tokens = tiny.prompts(9, 9)
    np.testing.assert_allclose(logits_of(split(whole, 2), tokens), logits_of(whole, tokens), atol=1e-4)


def test_each_device_holds_its_share_and_save_writes_whole_weights(tmp_path):
    jaxattn.save(whole := tiny.model(WIDE), tmp_path / "whole")
    model = jaxattn.load(tmp_path / "whole", tensor_parallel=4)
    for name, weight in named_weights(model).items():
        assert weight.addressable_shards[0].data.size * (1 if "norm" in name else 4) == weight.size
    jaxattn.save(model, tmp_path / "again")
    again = named_weights(jaxattn.load(tmp_path / "again"))
    for name, weight in named_weights(whole).items():
        np.testing.assert_array_equal(again[name], weight)


@pytest.mark.parametrize(
    ("case", "shards", "message"),
    [
        ("gemma_tied", 4, "does not divide the model's 2 key and value heads. These would fit: 1, 2."),
        ("gemma_tied", 3, "4 query heads. These would fit: 1, 2."),
        ("gemma_tied", 0, "tensor_parallel is 0; pass a whole number from 1"),
    ],
)
def test_a_size_that_does_not_divide_names_those_that_would(case, shards, message):
    with pytest.raises(InputError, match=message):
        jaxattn.load(source_of(case), tensor_parallel=shards)


def test_groups_of_quantised_inputs_stay_whole():
    with pytest.raises(InputError, match=r"96 quantised inputs in groups of 32\. These would fit: 1\."):
        jaxattn.load(source_of("gemma_tied").parents[2] / "quantized_cases/awq/model", tensor_parallel=2)


class OwnLinear(Linear):
    def __init__(self, layer):
        self.weight, self.bias = layer.weight, layer.bias


@pytest.mark.parametrize("name", ["up", "down"])
@pytest.mark.parametrize(
    "stand_in", [OwnLinear, lambda x: nnx.LoRA(32, 2, 32, base_module=x, rngs=nnx.Rngs(0))]
)
def test_a_users_module_in_place_of_a_split_layer_is_refused(stand_in, name):
    """A subclass in place of `down` would add its bias on each shard."""
    model = split(tiny.model(dataclasses.replace(tiny.CONFIG, bias=True)), 2)
    setattr(model.blocks[1].mlp, name, stand_in(getattr(model.blocks[1].mlp, name)))
    with pytest.raises(InputError, match=f"blocks.1.mlp.{name} is split over devices"):
        model([[1, 2]])
