"""The interface as released. Add to it freely; a line that has to change here breaks users' code."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import jax.numpy as jnp
import pytest

import jaxattn
from jaxattn import cli
from jaxattn.attention import dot_product
from jaxattn.model.weights import abstract_model
from jaxattn_train.config import TrainConfig, flat_settings

SIGNATURES = {
    "dot_product_attention": """query, key, value, bias=None, mask=None, *, scale=None, is_causal=False,
        query_seq_lengths=None, key_value_seq_lengths=None, local_window_size=None, implementation=None,
        return_residual=False, query_offset=0, segment_ids=None, logits_soft_cap=None, sinks=None,
        dropout_rate=0.0, dropout_rng=None, backward="auto", workspace_limit=None""",
    "explain": "query, key, value, bias=None, mask=None, *, capability=None, **options",
    "attention_weights": "query, key, bias=None, mask=None, **options",
    "flax_attention": """query, key, value, bias=None, mask=None, *, broadcast_dropout=True, dropout_rng=None,
        dropout_rate=0.0, deterministic=False, dtype=None, precision=None, module=None,
        force_fp32_for_softmax=True, qk_attn_weights_einsum=None, attn_weights_value_einsum=None,
        **options""",
    "decode_attention": """query, key_cache, value_cache, lengths, *, scale=None, local_window_size=None,
        logits_soft_cap=None, implementation=None""",
    "context_parallel_attention": 'query, key, value, *, mesh, axis_name, strategy="ring", **options',
    "ring_attention": 'query, key, value, *, axis_name, layout="contiguous", **options',
    "to_zigzag": "x, shards, *, axis=1",
    "from_zigzag": "x, shards, *, axis=1",
    "bias_grad": "x, *, num_rows=None, implementation=None",
    "add_bias": "x, bias",
    "with_loss_scale": """inner, *, init_scale=2.0**15, growth_factor=2.0, backoff_factor=0.5,
        growth_interval=2000, min_scale=1.0, max_scale=2.0**24, axis_name=None""",
    "scale_loss": "loss, opt_state",
    "supports_native_bf16": "device=None",
    "GPT.__init__": """self, config, *, rngs, dtype=jnp.float32, param_dtype=jnp.float32, implementation=None,
        backward="auto", float32_parts=()""",
    "GPT.__call__": "self, tokens, *, positions=None, segment_ids=None, dropout_rng=None",
    "GPT.hidden_states": "self, tokens, *, positions=None, segment_ids=None, dropout_rng=None",
    "GPT.logits": "self, hidden",
    # These are also the keys of [model], and a stored model that lacks one means its default.
    "GPTConfig": """*, vocab_size=50257, context_length=1024, num_layers=12, num_heads=12, width=768,
        num_kv_heads=None, head_dim=None, qk_norm=False, sliding_window=None, window_layers=None,
        attention_scale=None, scale_attention_by_layer=False, mlp_width=None, gated_mlp=False,
        activation="gelu_tanh", norm="layer", norm_eps=1e-5, bias=True, qkv_bias=None, mlp_bias=None,
        tie_embeddings=True, position_encoding="learned", rope_theta=10000.0, rope_scaling="none",
        rope_factor=1.0, rope_low_freq_factor=1.0, rope_high_freq_factor=4.0, rope_original_context=8192,
        dropout=0.0, attention_dropout=None, embedding_dropout=None, bos_id=None, eos_ids=()""",
    "GPTConfig.to_dict": "self",
    "GPTConfig.from_dict": "values",
    "load": 'source, *, dtype="auto", config=None, keep_float32=False, implementation=None',
    "load_tokenizer": "source",
    "grouped_matmul": "x, weights, group_sizes, *, implementation=None",
    "paged_attention": """query, key_pages, value_pages, page_table, lengths, query_lengths, *, scale=None,
        local_window_size=None, logits_soft_cap=None, sinks=None, implementation=None""",
    "Engine.__init__": "self, model, *, max_requests=256, cache_tokens=None",
    "Engine.generate": """self, prompts, *, max_new_tokens, temperature=0.0, top_k=None, top_p=None,
        eos_id=None, seed=0""",
    "score": "model, sequences",
    "save": "model, directory, *, tokenizer=None, force=False",
    **dict.fromkeys(
        ("generate", "stream"),
        """model, prompts, *, max_new_tokens, temperature=0.0, top_k=None, top_p=None, eos_id=None, pad_id=0,
        cache_size=None, seed=0""",
    ),
    "KVCache.empty": "model, *, batch, size",
    "prefill": "model, prompts, cache",
    "decode_step": "model, tokens, cache, *, active=None",
}
# Users unpack these and save them by position, so they cannot grow either.
TUPLES = {
    "Completion": "tokens logprobs finish_reason",
    "Generation": "tokens lengths",
    "LossScaleState": "scale skipped finite_streak inner_state",
}
ATTRIBUTES = {
    "Plan": "device implementation backward deterministic workspace_bytes rejected",
    "KVCache": "keys values lengths size overflowed",
}
ERRORS = {
    "InputError": ValueError,
    "UnsupportedError": jaxattn.InputError,
    "CheckpointError": jaxattn.InputError,
}

TRAINING_KEYS = """data text_field out steps dtype implementation init_from tokenizer seed deterministic
    batch_size accumulation_steps sequence_length pack_documents end_of_document
    context_parallel context_strategy data_parallel fsdp remat validation_fraction eval_every eval_tokens
    save save_every keep_checkpoints tensorboard prompt sample_tokens temperature
    optimizer.learning_rate optimizer.warmup_steps optimizer.decay_steps optimizer.final_fraction
    optimizer.beta1 optimizer.beta2 optimizer.eps optimizer.weight_decay optimizer.clip_norm
    loss_scale.init_scale loss_scale.growth_factor loss_scale.backoff_factor loss_scale.growth_interval
    loss_scale.min_scale loss_scale.max_scale
    processes.coordinator processes.count processes.rank processes.local_rank"""
FLAGS = {
    "train": TRAINING_KEYS.replace("_", "-"),
    "plot": "out force",
    "generate": """prompt max-new-tokens temperature top-k top-p seed chat system ignore-eos dtype
        keep-float32 tokenizer config""",
    "chat": "system max-new-tokens temperature top-k top-p seed dtype keep-float32 tokenizer config base",
    "serve": "host port name max-requests max-queue cache-tokens dtype keep-float32 tokenizer config base",
    "perplexity": "data text-field window stride dtype keep-float32 tokenizer config base",
    "convert": "dtype config keep-float32 force",
    "export": "dtype config force",
    "doctor": "capability json",
}


def parameters(function):
    """The (name, default) of each positional parameter, and the (kind, default) of the others by name."""
    found = inspect.signature(function).parameters.values()
    positional = [(x.name, x.default) for x in found if x.kind < x.KEYWORD_ONLY]
    return positional, {x.name: (x.kind, x.default) for x in found if x.kind >= x.KEYWORD_ONLY}


def test_nothing_is_public_that_is_not_described_here():
    described = {name.partition(".")[0] for name in (*SIGNATURES, *TUPLES, *ATTRIBUTES, *ERRORS)}
    assert set(jaxattn.__all__) == described
    assert set(dir(jaxattn)) == {*described, "__version__"}
    assert re.match(r"\d+\.\d+", jaxattn.__version__)


def test_type_checkers_see_the_same_names():
    tree = ast.parse(Path(jaxattn.__file__).read_text(encoding="utf-8"))
    block = next(node for node in tree.body if isinstance(node, ast.If))
    imports = [node for node in block.body if isinstance(node, ast.ImportFrom)]
    assert {alias.name for node in imports for alias in node.names} == set(jaxattn.__all__)
    _, keywords = parameters(jaxattn.dot_product_attention)
    assert {*dot_product._Keywords.__annotations__, "return_residual"} == keywords.keys()


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_released_call_still_means_the_same(name):
    owner, _, method = name.partition(".")
    function = getattr(getattr(jaxattn, owner), method) if method else getattr(jaxattn, owner)
    positional, keywords = parameters(function)
    released = eval(f"lambda {' '.join(SIGNATURES[name].split())}: None", {"jnp": jnp})
    released_positional, released_keywords = parameters(released)
    assert positional == released_positional
    assert {key: keywords.get(key) for key in released_keywords} == released_keywords
    assert all(keywords[key][1] is not inspect.Parameter.empty for key in keywords.keys() - released_keywords)


def test_results_keep_their_fields():
    assert {name: " ".join(getattr(jaxattn, name)._fields) for name in TUPLES} == TUPLES
    for name, attributes in ATTRIBUTES.items():
        kind = getattr(jaxattn, name)
        assert set(attributes.split()) <= {*dir(kind), *(field.name for field in dataclasses.fields(kind))}
    model = abstract_model(config := jaxattn.GPTConfig(num_layers=1), dtype="bfloat16")
    assert (model.config, model.dtype, model.param_dtype) == (config, jnp.bfloat16, jnp.float32)


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_is_caught_as_its_base(name):
    assert issubclass(getattr(jaxattn, name), ERRORS[name])


def test_the_training_keys_remain():
    assert set(TRAINING_KEYS.split()) - flat_settings(TrainConfig()).keys() == set()


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    text = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    listed = re.findall(r"^\W*?--([\w.-]+)", text, re.MULTILINE)
    assert set(FLAGS[command].split()) - set(listed) == set()
