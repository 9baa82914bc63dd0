"""In float16, the stream's gradient passes from norm to norm in 16 bits. The step is only compiled."""

import re

import pytest

from tests.kernels import absent_gpu
from tests.train.test_absent_gpus import compile_step


@pytest.mark.exhaustive
def test_only_the_embeddings_gradient_is_float32():
    flags = "--dtype float16 --model.num-layers 2 --model.width 256 --tensor-parallel 2"
    with absent_gpu.process_for("H100") as run:
        _, text, _ = run(compile_step, "H100", 2, flags)
    results = re.findall(r"= (\(.*?\)) custom-call\(.*norm_backward", text)
    assert [re.findall(r"(\w+)\[1024,256\]", x) for x in results] == [["f16"]] * 4 + [["f32"]]
