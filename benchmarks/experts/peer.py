"""The same steps in transformers, with `torch.compile`, `torch._grouped_mm`, cuDNN and fused AdamW.

It takes its fastest ways: weights and AdamW's moments are bfloat16, and there is no balancing loss. Its
arguments are a JSON file that describes the run, and one for the results. It imports nothing of JAX.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.lora.peer import loss_of, train
from benchmarks.train.peer import DEVICE, ON_GPU
from benchmarks.train.sides import wait_for_the_card


def main(run: dict[str, Any]) -> dict[str, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        run["model"], dtype=torch.bfloat16, device_map=DEVICE, experts_implementation="grouped_mm"
    ).train()
    if ON_GPU:
        model = torch.compile(model)
    batches = torch.from_numpy(np.load(run["batches"])).to(DEVICE)
    loss_of(model, batches[0]).backward()  # compiles
    model.zero_grad(set_to_none=True)
    if ON_GPU:
        torch.cuda.empty_cache()
    wait_for_the_card()
    version = ", ".join(f"{x.__name__} {x.__version__}" for x in (torch, transformers))
    return train(model, batches, run["learning_rate"]) | {"version": version}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
