"""Write transformers' float32 answers for two hub models. Run it in the environment that make.py needs.

Only some columns of the logits are kept: every 101st, and the best token of each position.
"""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
PROMPT = "The lighthouse keeper counted 214 steps, then wrote in her log:\n“Fog until noon; the"
NEW_TOKENS = 16


@torch.no_grad()
def main():
    for name in MODELS:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
        prompt = ids = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids
        logits = model(prompt).logits.numpy()
        for _ in range(NEW_TOKENS):
            ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], dim=1)
        columns = np.union1d(np.arange(0, logits.shape[-1], 101), logits.argmax(-1))
        np.savez_compressed(
            Path(__file__).with_name(f"{name.partition('/')[2]}.npz"),
            prompt=PROMPT,
            input_ids=prompt.int().numpy(),
            columns=columns.astype(np.int32),
            logits=logits[..., columns],
            best=logits.argmax(-1).astype(np.int32),
            greedy=ids[:, -NEW_TOKENS:].int().numpy(),
        )


if __name__ == "__main__":
    main()
