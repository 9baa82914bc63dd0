"""Turn a config into a job: data, model and optimizer, checked against each other. Nothing compiles here."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from flax import nnx

from jaxattn.attention import explain
from jaxattn.bias import bias_grad_implementation
from jaxattn.checkpoints.source import Source
from jaxattn.dispatch import Plan
from jaxattn.dtypes import choose_dtype
from jaxattn.errors import InputError
from jaxattn.hardware import current_hardware
from jaxattn.model import GPT, GPTConfig
from jaxattn.model.weights import abstract_model, named_weights

from .batches import Batch, TrainingBatches, validation_batches
from .config import TrainConfig
from .corpus import Corpus, load_corpus
from .finetuning import DEFAULT_LENGTH, open_pretrained, pretrained_weights
from .optimizer import Weights, make_optimizer, make_schedule
from .run_folder import name_tokenizer
from .sample import prompt_tokens
from .step import Learner


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    config: TrainConfig
    corpus: Corpus
    batches: TrainingBatches
    validation: list[Batch]
    learner: Learner
    source: Source | None
    """The model to fine-tune."""
    prompt: list[int]
    """Empty when there will be no sample."""
    plan: Plan
    dtype_reason: str

    def first_weights(self) -> Weights:
        if self.source is not None:
            return pretrained_weights(self.source)
        # Not under jit: each shape compiles once, where one program would hold a generator for each layer.
        return named_weights(GPT(self.learner.model.config, rngs=nnx.Rngs(self.config.seed)))

    def __str__(self) -> str:
        config, model = self.config, self.learner.model
        shape = model.config
        parameters = sum(math.prod(weight.shape) for weight in named_weights(model).values())
        scaling = ", with loss scaling" if model.dtype.name == "float16" else ""
        parts = f", in {config.accumulation_steps} parts" if config.accumulation_steps > 1 else ""
        origin = f", from {config.init_from}" if config.init_from else ""
        rows = {
            "device": str(current_hardware()),
            "dtype": f"{model.dtype.name}{scaling} ({self.dtype_reason})",
            "attention": str(self.plan).replace("\n  ", "\n" + " " * 11),
            "bias grad": bias_grad_implementation(),
            "model": f"{parameters:,} parameters: {shape.num_layers} layers, {shape.num_heads} heads, "
            f"width {shape.width}, vocabulary {shape.vocab_size}{origin}",
            "data": f"{config.data} ({name_tokenizer(self.corpus.tokenizer)}): "
            f"{sum(map(len, self.corpus.train)):,} tokens to train on, "
            f"{sum(map(len, self.corpus.validation)):,} held out",
            "steps": f"{config.steps} of {config.batch_size} x {self.batches.length} tokens{parts}",
            "folder": f"{config.out}{'' if config.save else ' (no checkpoints)'}",
        }
        return "\n".join(f"{name:<11}{text}" for name, text in rows.items())


def prepare(config: TrainConfig) -> Job:
    dtype, dtype_reason = choose_dtype(config.dtype)
    optimizer = make_optimizer(config, dtype)
    source = open_pretrained(config.init_from, config) if config.init_from else None
    shape = source.config if source else GPTConfig.from_dict(config.model)
    length = _sequence_length(config, shape)
    part_size = config.batch_size // config.accumulation_steps
    plan = _attention_plan(shape, dtype, config.implementation, part_size, length)

    # The data comes last, since tokenising may take long.
    corpus = _load_corpus(config, source)
    batches = TrainingBatches(corpus.train, batch_size=config.batch_size, length=length, seed=config.seed)
    shape = _fit_vocabulary(shape, corpus, fixed=source is not None or "vocab_size" in config.model)
    model = abstract_model(shape, dtype=dtype, implementation=config.implementation)
    sampler = corpus.tokenizer if config.sample_tokens else None
    return Job(
        config=config,
        corpus=corpus,
        batches=batches,
        validation=validation_batches(
            corpus.validation, batch_size=part_size, length=length, max_tokens=config.eval_tokens
        ),
        learner=Learner(
            model=model,
            optimizer=optimizer,
            schedule=make_schedule(config),
            accumulation_steps=config.accumulation_steps,
        ),
        source=source,
        prompt=prompt_tokens(config.prompt, sampler, corpus.train[0]) if sampler else [],
        plan=plan,
        dtype_reason=dtype_reason,
    )


def _load_corpus(config: TrainConfig, source: Source | None) -> Corpus:
    tokenizer = (source.tokenizer() if source else None) or config.tokenizer
    corpus = load_corpus(config.data, tokenizer, config.validation_fraction)
    if source and tokenizer is None and corpus.tokenizer is not None and corpus.tokenizer.kind == "bytes":
        raise InputError(
            f"{config.init_from} has no tokenizer.json, and a guess would feed it the wrong tokens. "
            "Name the model's tokenizer with --tokenizer: a tokenizer.json, a hub id, or bytes."
        )
    return corpus


def _sequence_length(config: TrainConfig, shape: GPTConfig) -> int:
    if config.sequence_length is None:
        return min(shape.context_length, DEFAULT_LENGTH) if config.init_from else shape.context_length
    if config.sequence_length > shape.context_length:
        raise InputError(
            f"sequence_length is {config.sequence_length}, and the model's context_length is "
            f"{shape.context_length}. Lower it, or for a new model raise --model.context-length."
        )
    return config.sequence_length


def _fit_vocabulary(shape: GPTConfig, corpus: Corpus, *, fixed: bool) -> GPTConfig:
    """A model's vocabulary may be larger than its tokenizer's; by default it is just large enough."""
    largest, tokenizer = corpus.largest_id(), corpus.tokenizer
    if tokenizer is not None and largest >= tokenizer.vocab_size:
        raise InputError(
            f"The data holds the token id {largest}, past the tokenizer's vocabulary of "
            f"{tokenizer.vocab_size}. Pass the one that made the files with --tokenizer, or None for none."
        )
    needed = tokenizer.vocab_size if tokenizer else largest + 1
    if not fixed:
        return dataclasses.replace(shape, vocab_size=needed)
    if shape.vocab_size < needed:
        holder = "tokenizer has" if tokenizer else "data holds"
        raise InputError(
            f"The {holder} the token id {needed - 1}, past the model's vocab_size of {shape.vocab_size}. "
            f"Use data and a tokenizer that fit the model, or for a new one pass --model.vocab-size {needed}."
        )
    return shape


def _attention_plan(
    shape: GPTConfig, dtype: jnp.dtype, implementation: str | None, batch_size: int, length: int
) -> Plan:
    """The first layer's call, as a training step makes it."""
    query, key = (
        jax.ShapeDtypeStruct((batch_size, length, heads, shape.head_size), dtype)
        for heads in (shape.num_heads, shape.kv_heads)
    )
    window, rate = shape.window_of(0), shape.attention_dropout_rate
    return explain(
        query,
        key,
        key,
        is_causal=True,
        local_window_size=None if window is None else (window - 1, 0),
        dropout_rate=rate,
        dropout_rng=jax.eval_shape(jax.random.key, 0) if rate else None,
        implementation=implementation,
    )
