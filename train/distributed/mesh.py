"""Choose the data x context x tensor mesh, or say what would fit."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from jaxattn.errors import InputError
from jaxattn.hardware import current_hardware
from jaxattn.model.layers import TENSOR

from ..config import TrainConfig

DATA, CONTEXT = AXES = ("data", "context")  # those that split the tokens


def available_devices() -> list[jax.Device]:
    """Ordered by process, so that the later axes cross hosts as little as they can."""
    hardware = current_hardware()
    devices = sorted(jax.devices(hardware.platform), key=lambda device: (device.process_index, device.id))
    alike = [device for device in devices if device.device_kind == hardware.name]
    if len(alike) < len(devices) and jax.process_count() > 1:
        kinds = " and ".join(sorted({device.device_kind for device in devices}))
        raise InputError(
            f"The processes have {kinds}, and all must run one program. "
            "Choose GPUs of one kind with CUDA_VISIBLE_DEVICES."
        )
    return alike


def choose_mesh(config: TrainConfig, devices: Sequence[jax.Device], *, length: int, heads: int) -> Mesh:
    processes = len({device.process_index for device in devices})
    mesh = abstract_mesh(config, len(devices), processes, length=length, heads=heads)
    grid = np.array(devices[: mesh.size]).reshape(mesh.axis_sizes)
    return Mesh(grid, mesh.axis_names, axis_types=mesh.axis_types)


def abstract_mesh(
    config: TrainConfig, devices: int, processes: int, *, length: int, heads: int
) -> AbstractMesh:
    """It has a tensor axis only if that splits something."""
    context, tensor = config.context_parallel, config.tensor_parallel
    data = _data_size(config, devices, processes)
    _check_sequence(config, devices // tensor, length, heads // tensor)
    _check_batch(config, data, devices)
    sizes = {DATA: data, CONTEXT: context} | ({TENSOR: tensor} if tensor > 1 else {})
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def describe_grid(data: int, context: int, tensor: int) -> str:
    return f"{data} (data) x {context} (context)" + (f" x {tensor} (tensor)" if tensor > 1 else "")


def layout_of(strategy: str) -> str:
    """Ulysses attends over whole sequences, so its causal work is balanced without the zigzag order."""
    return "contiguous" if strategy == "ulysses" else "zigzag"


def _data_size(config: TrainConfig, devices: int, processes: int) -> int:
    data, context, tensor = config.data_parallel, config.context_parallel, config.tensor_parallel
    has = f"this run has {devices} device{'s' if devices > 1 else ''}"
    if data is None and context == 1 and tensor == 1 and processes == 1 and not config.fsdp:
        # No mesh was asked for, so any host will do.
        return _largest_divisor(config.micro_batch_size, devices)
    groups = devices
    for axis, size in (("tensor", tensor), ("context", context)):
        if size > groups or (groups % size and (data is None or processes > 1)):
            inner = f" in {groups} groups of {tensor}" if groups < devices else ""
            raise InputError(
                f"{axis}_parallel is {size}, and {has}{inner}, which is no multiple of that. "
                f"The nearest that would fit: --{axis}-parallel {_nearest(size, divisors(groups))}."
            )
        groups //= size
    if data is not None and (data > groups or (processes > 1 and data < groups)):
        raise InputError(
            f"A mesh of {describe_grid(data, context, tensor)} takes {data * context * tensor} devices, and "
            f"{has}{', all of which several processes must use' if processes > 1 else ''}. "
            f"The nearest that would fit: --data-parallel {groups}."
        )
    return data or groups


def _check_sequence(config: TrainConfig, devices: int, length: int, heads: int) -> None:
    context, strategy = config.context_parallel, config.context_strategy
    chunks = 2 if layout_of(strategy) == "zigzag" else 1

    def splits_length(size: int) -> bool:
        return size == 1 or length % (chunks * size) == 0

    def splits_heads(size: int) -> bool:
        return strategy != "ulysses" or heads % size == 0

    sizes = _nearest(context, filter(splits_heads, filter(splits_length, divisors(devices))))
    if not splits_heads(context):
        raise InputError(
            f"The ulysses strategy cannot split {heads} heads over {context} devices. The nearest that would "
            f"fit: --context-parallel {sizes}. --context-strategy ring takes any number of heads."
        )
    if not splits_length(context):
        raise InputError(
            f"The {strategy} strategy over {context} devices cuts a sequence into {chunks * context} equal "
            f"chunks, and the length is {length}. The nearest that would fit: --sequence-length "
            f"{_multiples_around(length, chunks * context)}, or --context-parallel {sizes}."
        )


def _check_batch(config: TrainConfig, data: int, devices: int) -> None:
    if config.micro_batch_size % data == 0:
        return
    parts = config.accumulation_steps
    fewer = _largest_divisor(config.micro_batch_size, data)
    used = fewer * config.context_parallel * config.tensor_parallel
    idle = f", or --data-parallel {fewer}, which leaves {devices - used} idle"
    raise InputError(
        f"batch_size {config.batch_size}{f', in {parts} parts,' if parts > 1 else ''} does not split over "
        f"the {data} devices of the data axis. The nearest that would fit: --batch-size "
        f"{_multiples_around(config.batch_size, data * parts)}{idle if jax.process_count() == 1 else ''}."
    )


def _largest_divisor(number: int, most: int) -> int:
    return max(size for size in range(1, most + 1) if number % size == 0)


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _nearest(wanted: int, ascending: Iterable[int]) -> str:
    fitting = list(ascending)
    below, above = [n for n in fitting if 0 < n < wanted], [n for n in fitting if n > wanted]
    return " or ".join(map(str, below[-1:] + above[:1]))


def _multiples_around(wanted: int, unit: int) -> str:
    return _nearest(wanted, (wanted // unit * unit, (wanted // unit + 1) * unit))
