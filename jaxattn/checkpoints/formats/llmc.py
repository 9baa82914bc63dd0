"""llm.c's GPT-2 files: 256 int32 values, then every tensor in a fixed order."""

import functools
import math
import struct
from pathlib import Path

from jaxattn.checkpoints.formats.tensor import FLOATS, Contents, Shape, StoredTensor, require_length, view
from jaxattn.errors import CheckpointError
from jaxattn.model.config_checks import MAX_LAYERS
from jaxattn.utils.terminal import quoted

LLMC_MAGIC = 20240326

_HEADER_BYTES = 1024
_VERSIONS = {3: "float32", 5: "bfloat16"}


def read_llmc(path: Path, data: memoryview) -> Contents:
    require_length(path, data, _HEADER_BYTES, "its header alone")
    _, version, *sizes = struct.unpack_from("<8i", data)
    context, vocab, layers, heads, width, padded_vocab = sizes
    if version not in _VERSIONS:
        raise CheckpointError(
            f"{quoted(path)} is an llm.c file of version {version}, and only 3 (float32) and 5 (bf16) "
            "are supported. Write it again with a current llm.c."
        )
    if min(sizes) < 1 or layers > MAX_LAYERS or vocab > padded_vocab:
        raise ValueError(f"its header gives the impossible sizes {sizes}")

    dtype = _VERSIONS[version]
    tensors, position = {}, _HEADER_BYTES
    for name, shape in _shapes(context, padded_vocab, layers, width).items():
        start, position = position, position + math.prod(shape) * FLOATS[dtype].itemsize
        used = (vocab, width) if name == "wte.weight" else shape  # the padding rows are no tokens
        tensors[name] = StoredTensor(dtype, used, functools.partial(view, data[start:position], dtype, used))
    require_length(path, data, position, "its last tensor")
    if position < len(data):
        raise ValueError(f"{len(data) - position:,} bytes follow its last tensor")

    settings = {"model_type": "gpt2", "vocab_size": vocab, "n_positions": context}
    settings |= {"n_layer": layers, "n_head": heads, "n_embd": width}
    return Contents(tensors, settings | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0})


def _shapes(context: int, vocab: int, layers: int, width: int) -> dict[str, Shape]:
    per_layer = {
        "ln_1": (width,),
        "attn.c_attn": (3 * width, width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (4 * width, width),
        "mlp.c_proj": (width, 4 * width),
    }
    shapes: dict[str, Shape] = {"wte.weight": (vocab, width), "wpe.weight": (context, width)}
    for module, shape in per_layer.items():
        shapes |= {f"h.{layer}.{module}.weight": shape for layer in range(layers)}
        shapes |= {f"h.{layer}.{module}.bias": shape[:1] for layer in range(layers)}
    return shapes | {"ln_f.weight": (width,), "ln_f.bias": (width,)}
