"""Small tokenizers, models and texts, and the jobs that the command makes of them. Nothing compiles."""

import json

import tokenizers
from flax import nnx
from tokenizers import models, pre_tokenizers, processors

import jaxattn
from jaxattn_train.command import parse_arguments
from jaxattn_train.data.batches import TrainingBatches
from jaxattn_train.data.sampling import validation_batches
from jaxattn_train.data.windows import TextSequences
from jaxattn_train.job import prepare
from tests.train.tiny import as_users_run_it

BOS, TEXT_END, TURN_END, A, B, C = range(6)
SPECIALS = ["<s>", "<|endoftext|>", "<|im_end|>"]


def letters(start=None):
    """A token for each character, after three special ones. Prompts begin with the token `start`."""
    vocabulary = {token: index for index, token in enumerate([*SPECIALS, *"abc<>s\n"])}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    backend.add_special_tokens(SPECIALS)
    if start is not None:
        name = SPECIALS[start]
        backend.post_processor = processors.TemplateProcessing(f"{name} $A", special_tokens=[(name, start)])
    return backend


def write_model(folder, tokenizer=None, **fields):
    shape = {"vocab_size": 10, "context_length": 8, "num_layers": 1, "num_heads": 2, "width": 16} | fields
    with as_users_run_it():
        model = jaxattn.GPT(jaxattn.GPTConfig(**shape), rngs=nnx.Rngs(0))
        jaxattn.save(model, folder, tokenizer=tokenizer or letters())
    return folder


def write_rows(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def job_of(run, *flags):
    with as_users_run_it():
        return prepare(parse_arguments([str(word) for word in (run.config, "--out", run.folder, *flags)]))


def text_batches(shards, *, batch_size, **options):
    return TrainingBatches(TextSequences(shards, **options), batch_size=batch_size)


def held_out_batches(shards, *, length, packing=None, **options):
    return validation_batches(TextSequences(shards, length=length, seed=0, packing=packing), **options)


def tokens_of(shards):
    return [token for shard in shards for token in shard[:].tolist()]
