"""Check that transformers loads exported models with the right logits and tokenizer.

Run it in the environment that make.py needs, on the folder that the export tests leave:

    pytest tests/checkpoints/test_export.py -m "slow or not slow" --basetemp /tmp/exports
    python tests/checkpoints/cases/check_exports.py /tmp/exports
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

TOLERANCE = 2e-4  # of logits that reach 10; larger ones get as much more


@torch.no_grad()
def main():
    transformers.logging.disable_progress_bar()
    answers = sorted({path.resolve() for path in Path(sys.argv[1]).glob("*/jaxattn_answer.npz")})
    assert answers, "no exported models there"
    for path in answers:
        answer, folder = np.load(path), path.with_name("exported")
        model, info = AutoModelForCausalLM.from_pretrained(  # the default attention ignores a soft cap
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not any(info.values()), info
        logits = model(torch.tensor(answer["input_ids"]).long()).logits.numpy()
        difference = np.abs(logits - answer["logits"]).max()
        print(f"{path.parent.name:36} {type(model).__name__:20} {difference:.1e}")
        assert difference < TOLERANCE * max(1, np.abs(logits).max() / 10)
        if "text" in answer:
            tokenizer, text = AutoTokenizer.from_pretrained(folder), str(answer["text"])
            assert tokenizer(text).input_ids == answer["input_ids"][0].tolist()
            assert tokenizer.decode(answer["input_ids"][0]) == text


if __name__ == "__main__":
    main()
