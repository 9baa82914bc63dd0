"""What a run prints of itself before it starts."""

import math
from typing import TYPE_CHECKING

import jax

from jaxattn.hardware import current_hardware
from jaxattn.model.fp8 import fp8_layers, has_fp8_head
from jaxattn.ops import asks_for_xla
from jaxattn.ops.bias import bias_grad_implementation

from .data.showing import describe_chats
from .muon import iteration_dtype, packings_of
from .runs.run_folder import name_tokenizer
from .update import Weights

if TYPE_CHECKING:
    from .job import Job


def summarise(job: "Job") -> str:
    config, model = job.config, job.learner.model
    shape = model.config
    parameters = job.base.source.num_values if job.base else count_values(job.learner.trained)
    indent = "\n" + " " * 11
    scaling = ", with loss scaling" if model.dtype.name == "float16" else ""
    parts = f", in {config.accumulation_steps} parts" if config.accumulation_steps > 1 else ""
    packing = job.sampling.packing
    packed = f", of documents that end at token {packing.end_id}" if packing else ""
    remat = ", with rematerialisation" if config.remat else ""
    origin = f", from {config.init_from}" if config.init_from else ""
    rows = {
        "device": str(current_hardware()),
        "dtype": f"{model.dtype.name}{scaling} ({job.dtype_reason})",
        "products": _describe_fp8(job) if job.learner.fp8 else "",
        "attention": str(job.plan).replace("\n  ", indent),
        "bias grad": "xla" if asks_for_xla(config.implementation) else bias_grad_implementation(),
        "mesh": _describe_mesh(job),
        "model": f"{parameters:,} parameters: {shape.num_layers} layers, {shape.num_heads} heads, "
        f"width {shape.width}, vocabulary {shape.vocab_size}{origin}",
        "LoRA": f"{count_values(job.learner.trained):,} parameters: {job.base}" if job.base else "",
        "optimizer": _describe_muon(job) if config.optimizer.name == "muon" else "",
        "data": f"{', '.join(config.data)} ({name_tokenizer(job.corpus.tokenizer)}): "
        f"{sum(map(len, job.corpus.train)):,} tokens to train on, "
        f"{sum(map(len, job.corpus.validation)):,} held out",
        "tokens": indent.join(map(str, job.corpus.cached_at)),
        "chats": indent.join(describe_chats(job.sampling)),
        "epochs": f"{job.epochs:,.2f}".removesuffix(".00"),
        "steps": f"{config.steps} of {config.batch_size} x {job.batches.length} tokens"
        f"{packed}{parts}{remat}{', deterministic' * config.deterministic}",
        "folder": f"{config.out}{'' if config.save else ' (no checkpoints)'}",
    }
    return "\n".join(f"{name:<11}{text}" for name, text in rows.items() if text)


def _describe_muon(job: "Job") -> str:
    taken = count_values({name: job.learner.trained[name] for name in packings_of(job.learner.model)})
    return f"Muon in {iteration_dtype().name} for {taken:,} parameters, and AdamW for the rest"


def _describe_mesh(job: "Job") -> str:
    if job.devices == 1:
        return ""
    placement, processes = job.learner.placement, jax.process_count()
    used = 1 if placement is None else placement.mesh.size
    text = f"{used} of {job.devices} devices" + (f" in {processes} processes" if processes > 1 else "")
    if used < job.devices and job.config.data_parallel is None:
        text += f" ({job.config.micro_batch_size} sequences at a time split evenly over no more)"
    return f"{text}: {placement}" if used > 1 else text


def _describe_fp8(job: "Job") -> str:
    model = job.learner.model
    taken = count_values({name: layer.weight.get_value() for name, layer in fp8_layers(model).items()})
    emulated = ", emulated," * (current_hardware().platform == "cpu")
    head = " and the head" * (has_fp8_head(model) and not job.learner.sparse_targets)
    return f"fp8{emulated} for {taken:,} parameters{head}; bfloat16 for all else, and in validation"


def count_values(weights: Weights) -> int:
    return sum(math.prod(weight.shape) for weight in weights.values())
