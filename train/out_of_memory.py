"""Turn an out-of-memory error into advice, which depends on what the run was doing."""

import contextlib
import re
from collections.abc import Iterator

from jaxattn.errors import InputError

from .config import TrainConfig

STATE_ADVICE = (
    "Weights and optimizer state take 12 bytes a parameter (8 under Muon) whatever the batch. Spread them "
    "over several devices with --fsdp, fine-tune with --lora.rank 16, which takes 2, or choose a smaller "
    "model (--model.num-layers, --model.width)."
)
VALIDATION_ADVICE = (
    "That was in a validation. Raise --accumulation-steps, which also splits its batches, or turn it off "
    "with --eval-tokens 0."
)
SAMPLE_ADVICE = (
    "That was in the sample, after the last step. It needs all the float32 weights on one device: leave it "
    "out with --sample-tokens 0, and use `jaxattn generate`."
)
_HOST_ADVICE = "Lower --batch-size or --eval-tokens, choose a smaller model, or give the process more memory."
_DRY_RUN = (
    "The same command with --dry-run prints what takes the memory, and the flags that would make it fit."
)
_SHARED_DEVICE = (
    "If nvidia-smi shows another program on the GPU, end it, or set XLA_CLIENT_MEM_FRACTION to the share "
    "that it leaves."
)

# The status is RESOURCE_EXHAUSTED only from XLA's allocator. The tuner, the driver and cuBLAS give INTERNAL,
# and TensorStore gives that same status for a full disk.
_DEVICE_IS_FULL = re.compile(r"(?i:out of memory)|OUT_OF_MEMORY|_ALLOC_FAILED|RESOURCE_EXHAUSTED")


def step_advice(config: TrainConfig, length: int) -> str:
    ways = []
    if config.micro_batch_size > 1:
        ways.append(f"raise --accumulation-steps (now {config.accumulation_steps}), which keeps the batch")
    if not config.remat:
        ways.append("add --remat")
    ways.append(f"lower --batch-size (now {config.batch_size}) or --sequence-length (now {length})")
    return (
        f"For fewer activations, {'; or '.join(ways)}. Weights, gradients and optimizer state take 16 bytes "
        "a parameter (12 under Muon) whatever the batch. With several devices, --fsdp spreads those, and "
        "--context-parallel the activations; --tensor-parallel spreads both."
    )


class _Explained(InputError):
    """Already has its advice, which outer `explaining_memory` blocks must not replace."""


@contextlib.contextmanager
def explaining_memory(device_advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, _Explained):  # Orbax wraps what its readers raise
            if isinstance(cause, MemoryError):
                raise _Explained(
                    f"The host is out of memory. {_first_line(cause)}\n{_HOST_ADVICE}"
                ) from error
            if _is_from_a_full_device(cause):
                problem = f"The device is out of memory. {_first_line(cause)}"
                raise _Explained(f"{problem}\n{device_advice}\n{_DRY_RUN}\n{_SHARED_DEVICE}") from error
            cause = cause.__cause__
        raise


def _is_from_a_full_device(error: BaseException) -> bool:
    """JAX raises a RuntimeError or a ValueError. An InputError only quotes a user's text."""
    if isinstance(error, InputError) or not isinstance(error, RuntimeError | ValueError):
        return False
    return "os_error_code" not in str(error) and bool(_DEVICE_IS_FULL.search(str(error)))


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]
