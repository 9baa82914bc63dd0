"""Turn a config into a job: data, model and optimizer, checked against each other. Nothing compiles here."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxattn.attention.dispatch import Plan
from jaxattn.attention.dot_product import explain
from jaxattn.checkpoints.source import Source
from jaxattn.dtypes import choose_dtype
from jaxattn.errors import InputError
from jaxattn.hardware import current_hardware
from jaxattn.model import GPT, GPTConfig
from jaxattn.model.fp8 import fp8_layers
from jaxattn.model.lora import first_factors
from jaxattn.model.splits import check_shards, plan_splits
from jaxattn.model.weights import abstract_model, named_weights
from jaxattn.ops.fp8 import check_hardware
from jaxattn.text.tokenizer import Tokenizer

from .config import TrainConfig, check_config
from .data.batches import Batch, TrainingBatches
from .data.corpus import Corpus
from .data.loading import choose_packing, choose_tokenizer, ends_of_turns, find_end_ids, own_eos, read_corpus
from .data.sampling import HeldOut, Sampling
from .distributed.mesh import available_devices, choose_mesh
from .distributed.placement import Placement
from .distributed.processes import failing_together, gather
from .finetuning import open_pretrained, pretrained_weights
from .frozen import FrozenBase
from .optimizer import Weights, check_loss_scale, make_optimizer, make_schedule
from .runs.run_folder import read_history
from .sample import prompt_tokens
from .step import Learner, TrainState
from .summary import count_values, summarise
from .utilisation import operations_per_token, peak_operations


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    config: TrainConfig
    corpus: Corpus
    batches: TrainingBatches
    sampling: Sampling
    validation: list[HeldOut]
    learner: Learner
    source: Source | None
    """The model to fine-tune."""
    base: FrozenBase | None
    """The same under LoRA."""
    prompt: list[int]
    """Empty when there will be no sample."""
    plan: Plan
    dtype_reason: str
    today: str
    """The date that a chat template writes."""
    devices: int
    """How many there are; the mesh may leave some idle."""

    @property
    def peak_tokens_per_second(self) -> float | None:
        """The rate at an MFU of 100%, if the devices' peak is known."""
        model, placement = self.learner.model, self.learner.placement
        if (peak := peak_operations(current_hardware().name, model.dtype)) is None:
            return None
        devices = 1 if placement is None else placement.mesh.size
        adapter = count_values(self.learner.trained) if self.base else 0
        fp8, sparse = self.learner.fp8, self.learner.sparse_targets
        operations = operations_per_token(model.config, self.batches.length, adapter, fp8=fp8, sparse=sparse)
        return devices * peak / operations

    @property
    def epochs(self) -> float:
        return self.batches.drawn_before(self.config.steps + 1) / self.batches.sequences.count()

    @functools.cached_property
    def frozen_weights(self) -> Weights | None:
        """Read when they are first needed. The step takes their buffers over."""
        return self.base.weights(self.place_weight) if self.base else None

    def first_weights(self) -> Weights:
        if self.base is not None and self.base.earlier is None:
            return self.place(first_factors(self.learner.trained, self.config.seed))
        if (source := self.base.earlier if self.base else self.source) is not None:
            return pretrained_weights(source, self.place_weight)
        # Not under jit: each shape compiles once, where one program would hold a generator for each layer.
        return self.place(named_weights(GPT(self.learner.model.config, rngs=nnx.Rngs(self.config.seed))))

    def first_state(self) -> TrainState:
        weights, init, placement = self.first_weights(), self.learner.optimizer.init, self.learner.placement
        if placement is not None:
            init = jax.jit(init, out_shardings=placement.shardings(jax.eval_shape(init, weights)))
        return TrainState(weights, init(weights))

    def place[T](self, state: T) -> T:
        return state if self.learner.placement is None else self.learner.placement.place(state)

    def place_weight(self, name: str, weight: np.ndarray) -> jax.Array:
        """A copy: the step overwrites its weights, and `weight` may be a view of a file."""
        if self.learner.placement is None:
            return jnp.array(weight, copy=True).block_until_ready()
        return self.place({name: weight})[name].block_until_ready()  # type: ignore[attr-defined]

    def as_stored[T](self, state: T, *, use_up: bool) -> T:
        placement = self.learner.placement
        return state if placement is None else placement.as_stored(state, use_up=use_up)

    def training_batch(self, step: int) -> Batch:
        if (placement := self.learner.placement) is None:
            return self.batches.at(step)
        size = self.config.batch_size
        return placement.place_batch(self.batches.at(step, placement.own_rows(size)), size)

    def validation_batches(self, source: HeldOut) -> Iterator[Batch]:
        placement, size = self.learner.placement, self.config.micro_batch_size
        return (
            batch if placement is None else placement.place_batch(batch, size) for batch in source.batches
        )

    def __str__(self) -> str:
        return summarise(self)


def prepare(config: TrainConfig) -> Job:
    history = read_history(config)
    with failing_together():
        devices = available_devices()
        dtype, dtype_reason = training_dtype(config)
        check_loss_scale(config, dtype)  # before the data is read
        source, length = open_pretrained(config.init_from, config, history) if config.init_from else (None, 0)
        shape = source.config if source else GPTConfig.from_dict(config.model)
        check_fp8_sizes(config, shape)
        length = sequence_length(config, shape, default=length or shape.context_length)
        if config.tensor_parallel > 1:
            check_shards(abstract_model(shape), config.tensor_parallel)
        mesh = choose_mesh(config, devices, length=length, heads=shape.num_heads)
        plan = attention_plan(config, shape, dtype, mesh, length)
        base = FrozenBase.of(config, source, dtype) if source and config.lora.rank else None
        tokenizer = choose_tokenizer(config, source, history)
        eos_id = own_eos(shape, source, tokenizer) if history.format_version > 1 else None
        corpus = read_corpus(config, source, shape, tokenizer, eos_id, history)  # last: it may take long

    largest, checksums = zip(*gather(corpus.scan(jax.process_index(), jax.process_count())), strict=True)
    corpus = dataclasses.replace(corpus, checksum=None if None in checksums else sum(checksums))
    with failing_together():
        fixed = source is not None or "vocab_size" in config.model
        shape = _fit_vocabulary(shape, corpus.tokenizer, max(largest), fixed=fixed)
        end_ids = find_end_ids(config, corpus, eos_id, shape.vocab_size)
        start_ids = next((x.start_ids for x in corpus.descriptions if x and x.start_ids), ())
        eos_ids = dict.fromkeys((*shape.eos_ids, *end_ids, *ends_of_turns(corpus)))
        shape = dataclasses.replace(shape, eos_ids=tuple(eos_ids))
        if shape.bos_id is None and start_ids:
            shape = dataclasses.replace(shape, bos_id=start_ids[0])
        packing = choose_packing(corpus, end_ids, history) if config.pack_documents else None
        if corpus.has_chats:
            plan = attention_plan(
                dataclasses.replace(config, pack_documents=True), shape, dtype, mesh, length
            )
        sampling = Sampling(config, corpus, length, packing)
        batches = sampling.training_batches(history)
        if config.epochs is not None:
            config = dataclasses.replace(config, steps=batches.steps_for(config.epochs))
            check_config(config)
        prompt = prompt_tokens(config.prompt, corpus, shape.eos_ids) if config.sample_tokens else []

    learner = make_learner(config, shape, dtype, mesh, source, base, chats=corpus.has_chats)
    return Job(
        config=config,
        corpus=corpus,
        batches=batches,
        sampling=sampling,
        validation=sampling.validation(Placement(mesh).own_rows(config.micro_batch_size)),
        learner=learner,
        source=source,
        base=base,
        today=history.today,
        prompt=prompt,
        plan=plan,
        dtype_reason=dtype_reason,
        devices=len(devices),
    )


def make_learner(
    config: TrainConfig,
    shape: GPTConfig,
    dtype: jnp.dtype,
    mesh: jax.sharding.Mesh,
    source: Source | None,
    base: FrozenBase | None,
    *,
    chats: bool,
) -> Learner:
    options = {"implementation": config.implementation, **_attention_options(config)}
    kept_wide = source.float32_parts if source and dtype == jnp.float16 else ()
    model = (
        base.model(shape, **options)
        if base
        else abstract_model(shape, dtype=dtype, float32_parts=kept_wide, **options)
    )
    placement = Placement(
        mesh, config.context_strategy, config.fsdp, plan_splits(model, config.tensor_parallel)
    )
    return Learner(
        model=model,
        optimizer=make_optimizer(config, dtype, model, placement),
        schedule=make_schedule(config),
        accumulation_steps=config.accumulation_steps,
        placement=placement if mesh.size > 1 or config.remat else None,
        remat=config.remat,
        fp8=config.matmul_dtype == "fp8",
        sparse_targets=chats or base is not None,  # its smaller chunks save LoRA's memory too
        balance_weight=0.01 * (base is None) if config.balance_weight is None else config.balance_weight,
    )


def training_dtype(config: TrainConfig) -> tuple[jnp.dtype, str]:
    if config.matmul_dtype is None:
        return choose_dtype(config.dtype)
    check_hardware(current_hardware())
    return jnp.dtype(jnp.bfloat16), "it goes with fp8 products"


def check_fp8_sizes(config: TrainConfig, shape: GPTConfig) -> None:
    if config.matmul_dtype and not fp8_layers(abstract_model(shape, dtype=jnp.bfloat16)):
        raise InputError("fp8 products take sides that are multiples of 16, and no layer has those.")


def sequence_length(config: TrainConfig, shape: GPTConfig, *, default: int) -> int:
    if config.sequence_length is None:
        return default
    if config.sequence_length > shape.context_length:
        raise InputError(
            f"sequence_length is {config.sequence_length}, and the model's context_length is "
            f"{shape.context_length}. Lower it, or raise --model.context-length."
        )
    return config.sequence_length


def _fit_vocabulary(shape: GPTConfig, tokenizer: Tokenizer | None, largest: int, *, fixed: bool) -> GPTConfig:
    """A model's vocabulary may be larger than its tokenizer's; by default it is just large enough."""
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


def _attention_options(config: TrainConfig) -> dict[str, Any]:
    return {"backward": "deterministic"} if config.deterministic else {}


def attention_plan(
    config: TrainConfig, shape: GPTConfig, dtype: jnp.dtype, mesh: jax.sharding.Mesh, length: int
) -> Plan:
    """What dispatch picks for the first layer's attention, on one device's shard of a micro-batch."""
    (data, context), tensor = mesh.axis_sizes[:2], config.tensor_parallel
    shard = (config.micro_batch_size // data, length // context)
    heads, size = shape.kv_heads_of(0) // tensor, shape.head_size_of(0)
    query, key, value = (
        jax.ShapeDtypeStruct((*shard, *own), dtype)
        for own in ((shape.num_heads // tensor, size), (heads, size), (heads, shape.value_size_of(0)))
    )
    window, rate = shape.window_of(0), shape.attention_dropout_rate
    return explain(
        query,
        key,
        value,
        is_causal=True,
        local_window_size=None if window is None else (window - 1, 0),
        segment_ids=jax.ShapeDtypeStruct(shard, jnp.int32) if config.pack_documents else None,
        dropout_rate=rate,
        dropout_rng=jax.eval_shape(jax.random.key, 0) if rate else None,
        implementation=config.implementation,
        **_attention_options(config),
    )
