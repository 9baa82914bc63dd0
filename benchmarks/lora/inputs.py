"""The model and the data that both sides train on."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np

from jaxattn.architectures import llama
from jaxattn.architectures.layout import slots
from jaxattn.checkpoints.conversion import Conversion
from jaxattn.checkpoints.export import export
from jaxattn.checkpoints.source import Source, Weight
from jaxattn.model import GPTConfig
from jaxattn.text.template import TEMPLATE_FILE
from jaxattn.text.tokenizer import TOKENIZER_FILE, Tokenizer
from jaxattn_train.command import parse_arguments
from jaxattn_train.data.batches import IGNORED
from jaxattn_train.data.reader import python_manual
from jaxattn_train.job import prepare

LLAMA_8B = llama.BLOCK | {
    **{"vocab_size": 128256, "context_length": 8192, "num_layers": 32, "width": 4096, "mlp_width": 14336},
    **{"num_heads": 32, "num_kv_heads": 8, "activation": "silu", "tie_embeddings": False, "rope_theta": 5e5},
}
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_POOL = 2**26


def write_model(folder: Path, config: GPTConfig) -> None:
    """Random weights in bfloat16, as transformers stores them, with a tokenizer of bytes."""
    rng, dtype = np.random.default_rng(0), np.dtype(ml_dtypes.bfloat16)
    largest = max(int(np.prod(slot.shape)) for slot in slots(config))
    # Drawing them all would take minutes, so each matrix starts at another place in one long run.
    drawn = (0.02 * rng.standard_normal(min(largest, _POOL) + 1, np.float32)).astype(dtype)
    pool = np.resize(drawn, largest + len(drawn))

    def weight(shape: tuple[int, ...]) -> np.ndarray:
        start = rng.integers(len(drawn))
        return pool[start : start + np.prod(shape)].reshape(shape) if shape[1:] else np.ones(shape, dtype)

    (files := folder.with_name("tokenizer")).mkdir()
    (backend := Tokenizer.for_bytes().backend).add_special_tokens(["<|start|>", "<|end|>"])
    backend.save(str(files / TOKENIZER_FILE))
    (files / TEMPLATE_FILE).write_text(_TEMPLATE)
    weights = {slot.name: Weight.of(slot.name, weight(slot.shape)) for slot in slots(config)}
    export(Conversion(Source(config, weights, (files,)), dtype), folder)


def write_data(folder: Path, length: int) -> dict[str, Path]:
    """Running text, in which every token counts, and chats of 1 to 3 rounds, whose answers are two thirds."""
    text, rng = python_manual().encode("ascii", "ignore").decode(), np.random.default_rng(0)

    def turn(role: str, longest: int) -> dict[str, str]:
        start = rng.integers(len(text) - longest)
        return {"role": role, "content": text[start : start + rng.integers(longest // 8, longest)] + "."}

    def conversation() -> list[dict[str, str]]:
        rounds = range(rng.integers(1, 4))
        return [x for _ in rounds for x in (turn("user", length // 12), turn("assistant", length // 6))]

    files = {"text": folder / "text.txt", "chats": folder / "chats.jsonl"}
    files["text"].write_text(text)
    files["chats"].write_text("".join(json.dumps({"messages": conversation()}) + "\n" for _ in range(400)))
    return files


def peer_batches(arguments: list[str], steps: int) -> np.ndarray:
    """The trainer's own, as [steps, tokens and labels, sequences, length]. transformers shifts its labels."""
    drawn = prepare(parse_arguments(arguments)).batches
    batches = np.array([drawn.at(1 + step)[:2] for step in range(steps)], np.int64)
    batches[:, 1] = np.roll(np.where(batches[:, 1] == IGNORED, -100, batches[:, 1]), 1, axis=-1)
    return batches
