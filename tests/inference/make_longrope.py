"""Write longrope/: a Phi-3 with LongRoPE on a part of each head, and what transformers makes of it.

Run `python -m tests.inference.make_longrope` with torch and transformers 5.
"""

import shutil
from pathlib import Path

import numpy as np
import torch

from tests.checkpoints.cases import make

FOLDER = Path(__file__).with_name("longrope")
ORIGINAL, PROMPT = 24, 20
SIZES = {"vocab_size": 53, "hidden_size": 32, "intermediate_size": 40, "pad_token_id": None}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 96}
ROPE = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.75}
ROPE |= {"short_factor": [1.0, 1.3, 1.9], "long_factor": [1.5, 3.1, 6.0]}


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    torch.manual_seed(0)
    rope = {"rope_parameters": ROPE, "original_max_position_embeddings": ORIGINAL}
    model = make.llama(torch.bfloat16, "phi3", **SIZES, **rope)
    make.save_hf_bf16(model, FOLDER)
    prompts = torch.randint(SIZES["vocab_size"], (64, PROMPT))
    greedy, margins = make.continue_greedily(model, prompts)  # a whole pass for each token
    ids = torch.cat([prompts, greedy], dim=1)[margins.topk(2).indices]
    short, long = (model(ids[:, :end], use_cache=False).logits.numpy() for end in (ORIGINAL, ORIGINAL + 1))
    np.savez(FOLDER / "expected.npz", ids=ids.int().numpy(), short=short, long=long)


if __name__ == "__main__":
    main()
