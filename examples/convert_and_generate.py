"""Convert a PyTorch checkpoint once, then continue several texts with it in one batch.

python examples/convert_and_generate.py openai-community/gpt2 gpt2

SOURCE is a hub id, which is downloaded, or a folder with a model and its tokenizer.json, such as the
runs/default that `jaxattn train` leaves.
"""

import argparse
from pathlib import Path

import jaxattn

PROMPTS = ("The lighthouse keeper", "Once")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("dest", metavar="DEST", type=Path, help="the folder for the converted model")
    arguments = parser.parse_args()

    if not arguments.dest.exists():
        # `load` picks the dtype that suits this device. `jaxattn convert` does the same in less memory.
        jaxattn.save(jaxattn.load(arguments.source), arguments.dest, tokenizer=arguments.source)

    model = jaxattn.load(arguments.dest)
    tokenizer = jaxattn.load_tokenizer(arguments.dest)
    prompts = [tokenizer.encode(text) for text in PROMPTS]
    result = jaxattn.generate(
        model, prompts, max_new_tokens=20, eos_id=tokenizer.eos_ids, vocab_size=tokenizer.vocab_size
    )
    for prompt, tokens, length in zip(prompts, result.tokens, result.lengths, strict=True):
        print(repr(tokenizer.decode([*prompt, *tokens[:length]])))


if __name__ == "__main__":
    main()
