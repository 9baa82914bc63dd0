"""The settings of a run. Each field is a TOML key and a flag; its docstring is the flag's help.

Nothing here imports JAX, so that `--help` and a mistyped key are answered at once.
"""

import dataclasses
import math
from typing import Annotated, Any, Literal

import tyro

from jaxattn.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """The optimizer, and its learning rate: a linear warm-up, and later a decay."""

    name: Literal["adamw", "muon"] = "adamw"
    """muon takes the blocks' matrices, and leaves the other weights to AdamW."""
    learning_rate: float = 6e-4
    """The peak, reached at the end of the warm-up."""
    schedule: Literal["cosine", "wsd"] = "cosine"
    """After the warm-up, a cosine decay; or wsd, which holds the peak and then decays linearly."""
    warmup_steps: int = 100
    decay_steps: int | None = None
    """The step at which the decay ends; by default the last."""
    decay_fraction: float = 0.2
    """Under wsd, the share of decay_steps that the decay takes."""
    final_fraction: float = 0.1
    """The learning rate after the decay, as a fraction of the peak."""
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    momentum: float = 0.95
    """Muon's. The betas and eps are AdamW's."""
    weight_decay: float = 0.1
    """For matrices and embeddings; biases and norms do not decay."""
    clip_norm: float = 1.0
    """The largest global gradient norm; 0 turns clipping off."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoRAConfig:
    """LoRA: the weights of --init-from stay frozen, and an update of low rank is trained."""

    rank: int | None = None
    """Turns it on. 16 is usual."""
    alpha: float | None = None
    """The update is multiplied by alpha / rank. By default it is twice the rank."""
    targets: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME")] = ()
    """The matrices to adapt, by transformers' names, as in q_proj v_proj. By default all the blocks'."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossScaleConfig:
    """Loss scaling, which is on in float16 only."""

    init_scale: float = 2.0**15
    growth_factor: float = 2.0
    """Multiplies the scale after growth_interval finite steps in a row."""
    backoff_factor: float = 0.5
    """Multiplies the scale after an overflow."""
    growth_interval: int = 2000
    min_scale: float = 1.0
    max_scale: float = 2.0**24


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProcessConfig:
    """Several processes. Under srun, mpirun and torchrun these come from the launcher's variables."""

    coordinator: str | None = None
    """HOST:PORT, where rank 0 listens for the others."""
    count: int | None = None
    """The processes in all; 1 ignores a launcher's variables."""
    rank: int | None = None
    """This process's number, from 0."""
    local_rank: int | None = None
    """Take only the GPU at this index. By default a host's processes divide its GPUs."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig:
    data: Annotated[tuple[str, ...], tyro.conf.arg(metavar="PATH")] = ()
    """Text, chats, tables or token files: a file, a folder or a glob. Repeat it for several. "pydoc" is
    Python's own manual."""
    data_weights: Annotated[tuple[float, ...], tyro.conf.arg(metavar="WEIGHT")] = ()
    """Each --data's share of the sequences, as in 3 1. By default each counts by its size."""
    chat_template: str | None = None
    """The template for chats: a .jinja file, or a model that has one. By default the model's own."""
    show_data: bool = False
    """Print an example of each --data with the trained tokens marked, and stop."""
    text_field: str | None = None
    """The field or column that holds each row's text; by default "text"."""
    split_special_tokens: bool = False
    """Read a special token that the data spells, such as <s>, as ordinary text and not as that token."""
    out: str | None = None
    """The run's folder; by default runs/PRESET. A run that is already there resumes."""
    steps: int = 1000
    """Optimizer steps in all, those before a resume included."""
    epochs: float | None = None
    """In place of --steps: as many steps as pass over the data so many times."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """What the model computes in. Trained weights and optimizer state are always float32."""
    matmul_dtype: Literal["fp8"] | None = None
    """Run the matrix products in fp8, for speed. It needs bfloat16 and compute capability 8.9."""
    implementation: str | None = None
    """The attention family; by default the best for the device."""
    init_from: str | None = None
    """A model to fine-tune, with its tokenizer: a file, a folder, a hub id or another run."""
    quantize: Literal["fp8", "int8", "int4"] | None = None
    """Under LoRA, round the frozen matrices to 8 or 4 bits, to save memory."""
    tokenizer: str | None = None
    """bytes, characters, a tokenizer.json or a hub id. Text is read as bytes by default."""
    seed: int = 0
    """Decides the first weights, the batches and dropout."""
    deterministic: bool = False
    """Repeat bit for bit on the same GPUs and software, at some cost in speed. A CPU always does."""
    balance_weight: float | None = None
    """Of the loss that spreads tokens over a mixture's experts. By default 0.01, and 0 under LoRA."""

    batch_size: int = 16
    """Sequences in one optimizer step."""
    accumulation_steps: int = 1
    """Split each batch into this many parts, to save memory."""
    sequence_length: int | None = None
    """By default the model's context_length; at most 1024 of it when fine-tuning does not extend it."""
    pack_documents: bool = False
    """Each document in a sequence starts at position 0 and sees no other."""
    end_of_document: int | None = None
    """The token id that ends each document; by default the model's EOS, else the tokenizer's."""

    context_parallel: int = 1
    """Split each sequence over this many devices."""
    context_strategy: Literal["ring", "all_gather", "ulysses"] = "ring"
    """How attention reaches across those devices."""
    tensor_parallel: int = 1
    """Split each layer's heads, MLP columns or experts, and the vocabulary, over this many devices."""
    data_parallel: int | None = None
    """Split each batch over this many groups of such devices; by default all there are."""
    fsdp: bool = False
    """Shard the weights and the optimizer's state over all devices."""
    remat: bool = False
    """Save memory: the backward pass computes each block again, all but its attention."""

    dry_run: bool = False
    """Print what each device would hold, and the flags that would make it fit, and stop."""
    card: str | None = None
    """For --dry-run, a GPU that need not be here, such as T4, A100 or H100. By default this host's."""
    card_memory: float | None = None
    """For --dry-run, the card's GiB, if it is not the usual size."""
    devices: int | None = None
    """For --dry-run, how many cards there are. By default this host's, or with --card one."""

    validation_fraction: float = 0.1
    """The end of each --data that is held out, unless a file or a folder in it is named "val"."""
    eval_every: int = 250
    """Steps between validations, beside the one at the end; 0 for that one alone."""
    eval_tokens: int = 2**17
    """About how many held-out tokens a validation reads at most; 0 turns validation off."""

    save: bool = True
    """Write checkpoints. Without them the run can be neither resumed nor loaded."""
    save_every: int = 500
    """Steps between checkpoints, beside the one at the end; 0 for that one alone."""
    keep_checkpoints: int = 2
    """Older ones are removed once a newer one is whole."""
    tensorboard: bool = False
    """Also write the metrics as TensorBoard's event files, into tensorboard/ in the run's folder."""
    wandb: bool = False
    """Also send the metrics and settings to Weights & Biases, as its WANDB_ variables direct."""

    prompt: str = ""
    """The start of the sample that is printed at the end; by default the data's first words. After
    chats, it is the user's message."""
    sample_tokens: int = 300
    """The sample's length; 0 for no sample."""
    temperature: float = 0.7
    """The sample's temperature; 0 takes the likeliest token."""

    model: tyro.conf.Suppress[dict[str, Any]] = dataclasses.field(default_factory=dict)
    """Those fields of `jaxattn.GPTConfig` that were given; it checks them itself."""
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoRAConfig = LoRAConfig()
    loss_scale: LossScaleConfig = LossScaleConfig()
    processes: ProcessConfig = ProcessConfig()

    @property
    def micro_batch_size(self) -> int:
        """The sequences in one step of gradient accumulation, on all devices together."""
        return self.batch_size // self.accumulation_steps


CONTEXT_KEYS = (
    *("context_length", "rope_theta", "rope_scaling", "rope_factor"),
    *("rope_low_freq_factor", "rope_high_freq_factor", "rope_original_context"),
    *("rope_beta_fast", "rope_beta_slow", "rope_truncate", "rope_attention_factor"),
)
"""The keys of `model` with which fine-tuning extends the context."""

# Each key's least value, and the value that it must stay below.
_COUNT, _SIZE, _AMOUNT, _FRACTION = (0, 2**31), (1, 2**31), (0, math.inf), (0, 1)
_RANGES: dict[str, tuple[float, float]] = {
    "steps": _SIZE,
    "epochs": (1e-9, 2**31),
    "seed": _COUNT,
    "batch_size": _SIZE,
    "accumulation_steps": _SIZE,
    "sequence_length": _SIZE,
    "end_of_document": _COUNT,
    "context_parallel": _SIZE,
    "tensor_parallel": _SIZE,
    "data_parallel": _SIZE,
    "card_memory": (0.01, 2**20),
    "devices": (1, 2**16),
    "validation_fraction": _FRACTION,
    "eval_every": _COUNT,
    "eval_tokens": _AMOUNT,
    "save_every": _COUNT,
    "keep_checkpoints": _SIZE,
    "sample_tokens": _COUNT,
    "temperature": _AMOUNT,
    "balance_weight": _AMOUNT,
    "optimizer.learning_rate": _AMOUNT,
    "optimizer.warmup_steps": _COUNT,
    "optimizer.decay_steps": _SIZE,
    "optimizer.decay_fraction": _FRACTION,
    "optimizer.final_fraction": _AMOUNT,
    "optimizer.beta1": _FRACTION,
    "optimizer.beta2": _FRACTION,
    "optimizer.eps": (1e-30, math.inf),
    "optimizer.momentum": _FRACTION,
    "optimizer.weight_decay": _AMOUNT,
    "optimizer.clip_norm": _AMOUNT,
    "lora.rank": (1, 2**16),
    "lora.alpha": (1e-9, math.inf),
    "processes.count": _SIZE,
    "processes.rank": _COUNT,
    "processes.local_rank": _COUNT,
}


def flat_settings(config: TrainConfig) -> dict[str, Any]:
    """Return every setting under its dotted name, such as "optimizer.beta1"."""
    flat: dict[str, Any] = {}
    for name, value in dataclasses.asdict(config).items():
        if isinstance(value, dict):
            flat |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            flat[name] = value
    return {key: list(x) if isinstance(x, tuple) else x for key, x in flat.items()}  # as JSON holds them


def check_config(config: TrainConfig) -> None:
    settings = flat_settings(config)
    for key, (least, limit) in _RANGES.items():
        if (value := settings[key]) is not None and not least <= value < limit:
            upper = "finite" if limit == math.inf else f"below {limit}"
            raise InputError(f"{key} is {value}; it must be at least {least} and {upper}.")
    paths = [(key, settings[key]) for key in ("out", "init_from", "tokenizer", "chat_template")]
    for key, path in [*(("data", path) for path in config.data), *paths]:
        if path == "":
            raise InputError(f"{key} is empty. Give it a value, or leave it out.")
        if "\0" in (path or ""):
            raise InputError(f"{key} is {path!r}, and no path holds a NUL. Remove it.")
    if (weights := config.data_weights) and (
        len(weights) != len(config.data) or not all(0 < weight < math.inf for weight in weights)
    ):
        raise InputError(
            f"data_weights is {list(weights)}; it must have a number above 0 for each of the "
            f"{len(config.data)} --data."
        )
    if not config.dry_run and (config.card, config.card_memory, config.devices) != (None, None, None):
        raise InputError(
            "--card, --card-memory and --devices are for --dry-run. A run takes the GPUs that "
            "CUDA_VISIBLE_DEVICES leaves it."
        )
    if config.lora != LoRAConfig() and (config.lora.rank is None or config.init_from is None):
        raise InputError("LoRA needs a --lora.rank, such as 16, and a model to adapt, with --init-from.")
    if config.optimizer.name == "muon" and config.lora.rank is not None:
        raise InputError("Muon trains whole matrices, and LoRA freezes them. Pass --optimizer.name adamw.")
    if config.quantize is not None and config.lora.rank is None:
        raise InputError("Quantised weights cannot be trained. Add --lora.rank 16, or leave --quantize out.")
    if config.matmul_dtype is not None and config.dtype not in ("auto", "bfloat16"):
        raise InputError(f"fp8 products go with bfloat16, not {config.dtype}. Pass --dtype bfloat16.")
    if config.matmul_dtype is not None and config.lora.rank is not None:
        raise InputError("LoRA has no fp8 products. Leave out --matmul-dtype, or --lora.rank.")
    if config.batch_size % config.accumulation_steps:
        raise InputError(
            f"batch_size {config.batch_size} does not split into {config.accumulation_steps} equal parts. "
            "Choose an accumulation_steps that divides it."
        )


def compiler_options(config: TrainConfig) -> dict[str, bool | int]:
    """XLA's options for every program that runs the model."""
    # cuBLAS fuses a product's bias, and picks good tiles by heuristics where XLA's own need autotuning.
    options: dict[str, bool | int] = {"xla_gpu_enable_triton_gemm": False}
    if config.deterministic:
        options |= {
            "xla_gpu_exclude_nondeterministic_ops": True,  # no atomic additions
            # An embedding's gradient is then a sort and a scan. Without this it is a loop over the tokens.
            "xla_gpu_enable_scatter_determinism_expander": True,
            "xla_gpu_autotune_level": 0,  # autotuning picks other tiles, and so other sums, in each process
        }
    return options
