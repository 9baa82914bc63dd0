"""The differentiable operations beside attention: a kernel where one can run, else plain JAX."""

from jaxattn.ops.activation import activate
from jaxattn.ops.cross_entropy import cross_entropy
from jaxattn.ops.dispatch import asks_for_xla
from jaxattn.ops.grouped import Groups, grouped_product
from jaxattn.ops.mlp import fused_mlp
from jaxattn.ops.norm import add_and_norm, add_xla, norm_xla
from jaxattn.ops.quantized import gated_product, quantized_product

__all__ = [
    "Groups",
    "activate",
    "add_and_norm",
    "add_xla",
    "asks_for_xla",
    "cross_entropy",
    "fused_mlp",
    "gated_product",
    "grouped_product",
    "norm_xla",
    "quantized_product",
]
