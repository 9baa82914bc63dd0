"""Blockwise attention in `jax.numpy`: any device and any call, in memory linear in the length."""

from pallas_kernels.contract import Inputs, Masks, Options
from pallas_kernels.xla.backward_pass import backward
from pallas_kernels.xla.forward_pass import forward

__all__ = ["BACKWARD", "backward", "forward", "refusal"]

BACKWARD = "sequential"


def refusal(inputs: Inputs, masks: Masks, options: Options) -> str | None:
    return None
