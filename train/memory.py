"""What one device of a run would hold, from a trace of the real step. No weights or data are read."""

import dataclasses
import functools
import math
import os
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.architectures import read_config
from jaxattn.architectures.layout import slots
from jaxattn.checkpoints.opening import CONFIG_FILE, open_source
from jaxattn.checkpoints.source import Source, Weight
from jaxattn.errors import InputError
from jaxattn.model import GPT, GPTConfig
from jaxattn.model.splits import check_shards
from jaxattn.model.weights import abstract_model
from jaxattn.utils import hub
from jaxattn.utils.files import read_json
from jaxattn.utils.settings import Settings
from jaxattn.utils.terminal import quoted

from .compiling import state_shapes
from .config import TrainConfig
from .data.batches import Batch
from .data.corpus import PYTHON_MANUAL, named_tokenizer
from .data.kinds import hold_chats, hold_tokens
from .data.paths import files_named
from .data.reader import Reader
from .distributed.mesh import abstract_mesh
from .finetuning import open_pretrained
from .frozen import FrozenBase
from .job import check_fp8_sizes, make_learner, sequence_length, training_dtype
from .live_arrays import peak_bytes
from .runs.run_folder import History
from .step import Learner, TrainState

_VOCABULARIES = {"openai-community/gpt2": 50257, "characters": 256}  # the second is a guess


@dataclasses.dataclass(frozen=True)
class Subject:
    """What stays the same under the flags that save memory."""

    shape: GPTConfig
    length: int
    dtype: jnp.dtype
    source: Source | None
    base: FrozenBase | None
    chats: bool

    @classmethod
    def of(cls, config: TrainConfig) -> Self:
        dtype, reader = training_dtype(config)[0], Reader(config.text_field or "text")
        data = [files_named(name, reader) for name in config.data if name != PYTHON_MANUAL]
        texts = [files for files in data if not hold_tokens(files, reader)]
        if config.init_from:
            source, length = open_pretrained(config.init_from, config, History(), _open_shapes)
            shape = source.config
        else:
            source, shape = None, GPTConfig.from_dict(config.model)
            length = shape.context_length
            if "vocab_size" not in config.model:
                shape = dataclasses.replace(shape, vocab_size=_vocabulary(config.tokenizer, texts != data))
        check_fp8_sizes(config, shape)
        base = FrozenBase.of(config, source, dtype) if source and config.lora.rank else None
        chats = any(hold_chats(files, reader, config.text_field) for files in texts)
        return cls(shape, sequence_length(config, shape, default=length), dtype, source, base, chats)

    def footprint(self, config: TrainConfig, devices: int) -> "Footprint":
        """Refuses a mesh as the trainer would."""
        if config.tensor_parallel > 1:
            check_shards(self._model, config.tensor_parallel)
        mesh = abstract_mesh(config, devices, 1, length=self.length, heads=self.shape.num_heads)
        return Footprint(self, config, mesh)

    @functools.cached_property
    def _model(self) -> GPT:
        return abstract_model(self.shape)


def _vocabulary(tokenizer: str | None, has_token_files: bool) -> int:
    if tokenizer is None and has_token_files:
        raise InputError("A dry run does not read the tokens. State their number with --model.vocab-size.")
    return _VOCABULARIES.get(tokenizer or "") or named_tokenizer(tokenizer or "bytes").vocab_size


def _open_shapes(name: str) -> Source:
    """Of a hub id only the config is fetched. The float16 check, which runs the model, is left out."""
    path = os.path.expanduser(name)
    if not os.path.exists(path):
        path = str(hub.download(name, [CONFIG_FILE]) / CONFIG_FILE)
    if os.path.basename(path) != CONFIG_FILE:
        return dataclasses.replace(open_source(name), fits_fp16=True)
    if not os.path.isfile(path) or "quantization_config" in (stated := read_json(Path(path))):
        raise InputError(
            f"No {CONFIG_FILE} alone gives the weights' sizes of {quoted(name)}, and a dry run fetches no "
            "more. Name a folder that holds the model, as `hf download` makes one."
        )
    shape, layout = read_config(Settings(stated, quoted(path)))
    zero = np.zeros((), jnp.bfloat16)
    weights = {x.name: Weight.of(x.name, np.broadcast_to(zero, x.shape)) for x in slots(shape)}
    return Source(shape, weights, fits_fp16=True, layout=layout)


@dataclasses.dataclass(frozen=True)
class Footprint:
    """Bytes on the first device, which holds the most. Use it inside the `planning_for` that made it."""

    subject: Subject
    config: TrainConfig
    mesh: Any

    @functools.cached_property
    def learner(self) -> Learner:
        x = self.subject
        return make_learner(self.config, x.shape, x.dtype, self.mesh, x.source, x.base, chats=x.chats)

    @functools.cached_property
    def state(self) -> TrainState:
        return state_shapes(self.learner)

    @functools.cached_property
    def temporaries(self) -> float:
        """The step's gradients and activations, at their peak. Only this takes a trace."""
        ids = jax.ShapeDtypeStruct((self.config.batch_size, self.subject.length), jnp.int32)
        packs = self.subject.chats or self.config.pack_documents
        batch = Batch(ids, ids, ids if packs or self.learner.placement else None, ids if packs else None)
        inputs = self.state, batch, jax.eval_shape(jax.random.key, 0), ids.update(shape=())
        jaxpr = jax.make_jaxpr(self.learner.train_step)(*inputs).jaxpr
        return peak_bytes(jaxpr, [device_bytes(x) for x in jax.tree.leaves(inputs)])

    @property
    def step(self) -> float:
        return device_bytes(self.state) + self.temporaries

    @property
    def start(self) -> int:
        """A new model is drawn whole on one device, and then placed."""
        if self.subject.source is not None or self.learner.placement is None:
            return 0
        return device_bytes((self.learner.trained, self.state.weights))

    @property
    def sample(self) -> float:
        """Sharded weights are gathered for it, beside their shards."""
        if not self.config.sample_tokens or self.learner.placement is None or not self.config.fsdp:
            return 0
        whole = device_bytes((self.learner.trained, self.learner.frozen))
        return device_bytes(self.state.whole) + whole / self.config.tensor_parallel

    @property
    def peak(self) -> float:
        return max(self.step, self.start, self.sample)

    def fits(self, room: float) -> bool:
        """Most runs that are too large are known without a trace: gradients take at least 16 bits."""
        gradients = device_bytes(self.state.weights) / (1 if self.config.accumulation_steps > 1 else 2)
        return (
            max(device_bytes(self.state) + gradients, self.start, self.sample) <= room and self.step <= room
        )


def device_bytes(arrays: Any) -> int:
    return sum(
        math.prod(x.sharding.shard_shape(x.shape) if x.sharding else x.shape) * x.dtype.itemsize
        for x in jax.tree.leaves(arrays)
    )
