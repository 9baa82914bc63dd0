"""Attention for compute capability 9.x in Pallas Mosaic GPU: wgmma, TMA and warp specialisation."""

from pallas_kernels.contract import Inputs, Masks, Options


def refusal(inputs: Inputs, masks: Masks, options: Options) -> str | None:
    return "it needs an NVIDIA GPU of compute capability 9.x"
