"""The cards that a dry run plans for, and how much of their memory JAX may use."""

import contextlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jaxattn.errors import InputError
from jaxattn.hardware import default_hardware, tracing_for
from pallas_kernels.common.contract import Hardware

from .config import TrainConfig
from .distributed.mesh import available_devices

GIB = 2**30
# Capability, multiprocessors, and the GiB that CUDA offers, which are fewer than the card's nominal size.
CARDS = {
    "T4": ((7, 5), 40, 14.5),
    "A100-40GB": ((8, 0), 108, 39.3),
    "A100": ((8, 0), 108, 79.1),
    "A10": ((8, 6), 72, 22.0),
    "RTX3090": ((8, 6), 82, 23.5),
    "L4": ((8, 9), 58, 21.9),
    "L40S": ((8, 9), 142, 44.3),
    "RTX4090": ((8, 9), 128, 23.5),
    "H100": ((9, 0), 132, 79.1),
    "H200": ((9, 0), 132, 139.7),
    "B200": ((10, 0), 148, 178.3),
    "RTX5090": ((12, 0), 170, 31.3),
}


class Cards(NamedTuple):
    hardware: Hardware
    devices: int
    memory: float
    """The bytes of each."""
    share: float
    """Of them, what JAX takes."""
    is_assumed: bool = False
    """None was named, and there is no GPU here."""

    @property
    def limit(self) -> float:
        return self.share * self.memory


def choose_cards(config: TrainConfig) -> Cards:
    share, stated = _share(), config.card_memory and config.card_memory * GIB
    if config.card is None and (hardware := default_hardware()).platform != "cpu":
        limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
        if not (memory := stated or limit / share):
            raise InputError(f"JAX does not tell the memory of {hardware.name}. State it with --card-memory.")
        return Cards(hardware, config.devices or len(available_devices()), memory, share)
    name = "H100" if config.card is None else config.card.upper().replace(" ", "")
    if name not in CARDS:
        raise InputError(
            f"card is {config.card!r:.80}; it must be one of {', '.join(CARDS)}. For another, name one of "
            "its generation, and give its GiB with --card-memory."
        )
    capability, multiprocessors, size = CARDS[name]
    hardware = Hardware("gpu", name, capability, multiprocessors)
    return Cards(hardware, config.devices or 1, stated or size * GIB, share, config.card is None)


@contextlib.contextmanager
def planning_for(hardware: Hardware) -> Iterator[None]:
    """jax-triton fails to import without JAX's CUDA plugin. It then counts as absent, and others stand in."""
    modules: dict[str, Any] = sys.modules
    with tracing_for(hardware), contextlib.ExitStack() as stack:
        has_plugin = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
        if not has_plugin and "jax_triton" not in modules:
            modules["jax_triton"] = None
            stack.callback(modules.pop, "jax_triton")
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "No fused kernel")  # the card's own host may have one
        yield


def _share() -> float:
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        if text := os.environ.get(name):
            try:
                if 0 < (share := float(text)) < float("inf"):
                    return share
            except ValueError:
                pass
            raise InputError(f"{name} is {text!r:.80}; it must be a share of the card, such as 0.9.")
    return 0.75  # JAX's own default
