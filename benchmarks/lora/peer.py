"""The same steps in transformers, with peft, Liger's kernels, cuDNN attention and fused AdamW.

It takes its fastest ways: its adapter is bfloat16, and attention is causal over the whole sequence,
since documents would need a dense mask. Its arguments are a JSON file that describes the run, and one for the
results. It imports nothing of JAX.
"""

import importlib.metadata
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers
from torch.nn import attention

from benchmarks.train.peer import DEVICE, ON_GPU, clock
from benchmarks.train.sides import WARM_UP_STEPS, wait_for_the_card


def loss_of(model: Any, batch: torch.Tensor) -> torch.Tensor:
    tokens, labels = batch
    with attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION if ON_GPU else attention.SDPBackend.MATH):
        return model(input_ids=tokens, labels=labels, use_cache=False).loss


def train(model: Any, batches: torch.Tensor, learning_rate: float = 2e-4) -> dict[str, Any]:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, learning_rate, weight_decay=0, fused=True)

    def step(batch: torch.Tensor) -> torch.Tensor:
        loss = loss_of(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        return loss.detach()

    losses = list(map(step, batches[:WARM_UP_STEPS]))
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    started = clock()
    losses += map(step, batches[WARM_UP_STEPS:])
    return {
        "step_seconds": (clock() - started) / (len(batches) - WARM_UP_STEPS),
        "losses": [loss.item() for loss in losses],
        "peak_bytes": torch.cuda.max_memory_allocated() if ON_GPU else 0,
    }


def main(run: dict[str, Any]) -> dict[str, Any]:
    versions = {x.__name__: x.__version__ for x in (torch, transformers, peft)}
    if ON_GPU:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
        versions["liger-kernel"] = importlib.metadata.version("liger-kernel")
    wait_for_the_card()
    base = transformers.AutoModelForCausalLM.from_pretrained(
        run["model"], dtype=torch.bfloat16, device_map=DEVICE
    )
    config = peft.LoraConfig(r=run["rank"], lora_alpha=2 * run["rank"], target_modules="all-linear")
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=False).train()
    results = {}
    for case, file in run["batches"].items():
        results[case] = train(model, torch.from_numpy(np.load(file)).to(DEVICE))
    return {"cases": results, "version": ", ".join(f"{name} {x}" for name, x in versions.items())}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
