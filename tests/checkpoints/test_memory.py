"""Loading holds no second copy of the weights, and converting not even one."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxattn.checkpoints.conversion import Conversion
from jaxattn.checkpoints.opening import open_source
from jaxattn.model.weights import named_weights
from tests.checkpoints.samples import copy_of, read_tensors, source_of, write_tensors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

PEAK = """
import re, sys, jax, jaxattn
from jaxattn.checkpoints.store import models
from jaxattn.cli import main

def resident(kind):
    return 1024 * int(re.search(kind + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

def run(source, out):
    if sys.argv[1] == "convert":
        return main(["convert", source, out, "--dtype", "bfloat16"])
    return jaxattn.load(source, dtype="bfloat16")

models._BATCH_BYTES = 2**24  # in proportion to this model
run(sys.argv[2], sys.argv[3] + ".small")  # imports, threads and compilers are not the weights
before = resident("VmRSS")
run(sys.argv[3], sys.argv[3] + ".out")
print(resident("VmHWM") - before)
"""


def grown(tmp_path, layers, width, *, stacked):
    """The Mixtral sample with more layers and wider experts, and the bytes of its weights."""
    source = copy_of("mixtral_window", tmp_path, num_hidden_layers=layers, intermediate_size=width)
    small, tensors = read_tensors(source), {}
    for name, x in small.items():
        if "experts" in name:
            x = np.ones([width if size == 12 else size for size in x.shape], x.dtype)
        if ".layers.1." not in name:
            tensors |= {name.replace("layers.0.", f"layers.{layer}."): x for layer in range(layers)}
    if stacked:
        dtype = small["lm_head.weight"].dtype
        stacks = {
            "gate_up_proj": np.ones((4, 2 * width, 32), dtype),
            "down_proj": np.ones((4, 32, width), dtype),
        }
        tensors = {k.replace("block_sparse_moe", "mlp"): x for k, x in tensors.items() if "experts" not in k}
        tensors |= {f"model.layers.{i}.mlp.experts.{k}": x for i in range(layers) for k, x in stacks.items()}
    write_tensors(source, tensors)
    return source, sum(x.nbytes for x in tensors.values())


def resident_bytes_of(path):
    mappings = re.findall(
        rf"{re.escape(str(path))}\n.*?Rss:\s+(\d+)", Path("/proc/self/smaps").read_text(), re.S
    )
    assert mappings
    return 1024 * sum(map(int, mappings))


@pytest.mark.parametrize("stacked", [False, True])
def test_the_files_pages_leave_memory_once_they_are_copied(stacked, tmp_path):
    path, size = grown(tmp_path, 2, 2**15, stacked=stacked)
    source = open_source(path)
    model = Conversion(source, np.dtype("bfloat16")).load()
    assert resident_bytes_of(path / "model.safetensors") < size / 4
    assert (np.asarray(named_weights(model)["blocks.1.mlp.experts.down.weight"]) == 1).all()


@pytest.mark.exhaustive
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(("command", "copies"), [("load", 1.2), ("convert", 0.5)])
def test_peak_memory(command, copies, stacked, tmp_path):
    path, size = grown(tmp_path, 40, 2**15, stacked=stacked)
    arguments = [sys.executable, "-c", PEAK, command, source_of("mixtral_window"), path]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert int(done.stdout.split()[-1]) < copies * size
