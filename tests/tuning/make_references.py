"""Write samples/: two tiny models, peft's adapters for them, and what transformers and peft make of these.

Run it as a script where torch, transformers and peft are installed. Given a folder that `jaxattn export
--adapter` wrote, it prints peft's logits for that one instead.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import peft
import styles
import torch
import transformers

SAMPLES = Path(__file__).with_name("samples")
SIZES = {"vocab_size": 288, "bos_token_id": 260, "eos_token_id": 261, "initializer_range": 0.2}
CONFIGS = {
    "llama": transformers.LlamaConfig(
        **SIZES,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        attention_bias=True,
    ),
    "gpt2": transformers.GPT2Config(**SIZES, n_embd=16, n_layer=1, n_head=2, n_positions=128),
}


def tokenizer_of(style):
    with tempfile.TemporaryDirectory() as folder:
        return transformers.AutoTokenizer.from_pretrained(
            styles.write_tokenizer(Path(folder), styles.TEMPLATES[style])
        )


def chat_ids(style, row, **options):
    messages, tools = styles.ROWS[row]["messages"], styles.ROWS[row].get("tools")
    return tokenizer_of(style).apply_chat_template(messages, tools=tools, return_dict=True, **options)[
        "input_ids"
    ]


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.tensor(styles.TOKENS)).logits[0, -1].tolist()


def five_steps(model):
    """Each conversation runs alone, and the loss is the mean over the answers of all."""
    encode, examples = tokenizer_of("chatml").encode, []
    for messages in styles.LESSONS:
        ids, labels = [], []
        for message in messages:
            head, body = encode(f"<|im_start|>{message['role']}\n"), encode(f"{message['content']}<|im_end|>")
            ids += head + body + encode("\n")
            labels += (
                [-100] * len(head) + (body if message["role"] == "assistant" else [-100] * len(body)) + [-100]
            )
        examples.append((torch.tensor([ids]), torch.tensor(labels)))
    count = sum((labels >= 0).sum() for _, labels in examples)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, losses = torch.optim.AdamW(weights, styles.LEARNING_RATE, (0.9, 0.95), weight_decay=0), []
    for _ in range(5):
        terms = [
            torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], labels[1:], reduction="sum")
            for ids, labels in examples
        ]
        (loss := sum(terms) / count).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main():
    torch.manual_seed(0)
    references = {}
    for style, row in styles.CASES:
        references[f"{style} {row}"] = chat_ids(style, row)
    references["prompt"] = chat_ids("qwen3", "spaces", add_generation_prompt=True, enable_thinking=False)
    for name, config in CONFIGS.items():
        transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(name)
        styles.write_tokenizer(Path(name), styles.CHATML)
    for name, (base, options) in styles.ADAPTERS.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
        )
        model.save_pretrained(folder := Path(f"{name}-adapter"))
        (folder / "README.md").unlink()
        references[name] = {
            "logits": logits(model),
            "losses": five_steps(model),
            "trained_logits": logits(model),
        }
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in references.items())
    Path("references.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(logits(peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)))
    else:
        SAMPLES.mkdir(exist_ok=True)
        with contextlib.chdir(SAMPLES):
            main()
