"""PEFT folders in both directions, and the merging of an update."""

import json
import re
import shutil
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import jaxattn
from jaxattn.checkpoints.adapters import fingerprint
from jaxattn.checkpoints.low_rank import LowRank
from jaxattn.checkpoints.opening import open_source
from jaxattn.checkpoints.source import Weight
from tests.checkpoints.samples import edit_json, logits_of, read_tensors, write_tensors
from tests.train.tiny import command
from tests.tuning.common import REFERENCES, succeed
from tests.tuning.styles import ADAPTERS, TOKENS

WEIGHTS, CONFIG = Path("all-adapter/adapter_model.safetensors"), Path("all-adapter/adapter_config.json")
QUERY = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


def assert_pefts_logits(name, source, **options):
    logits = logits_of(jaxattn.load(source, dtype="float32", **options), TOKENS)[0, -1]
    np.testing.assert_allclose(logits, REFERENCES[name]["logits"], rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", ADAPTERS)
def test_pefts_adapter_gives_pefts_logits_also_once_exported(name):
    assert_pefts_logits(name, f"{name}-adapter")
    succeed("export", f"{name}-adapter", "again", "--adapter")
    succeed("export", "again", "merged", "--dtype", "float32")
    assert_pefts_logits(name, "merged")
    shutil.move(ADAPTERS[name][0], "moved")
    assert_pefts_logits(name, "moved", adapter="again")


@pytest.mark.parametrize("name", ["all", "gpt2"])
def test_an_exported_adapter_is_the_one_that_peft_wrote(name):
    succeed("export", f"{name}-adapter", "ours", "--adapter")
    folders = Path("ours"), Path(f"{name}-adapter")
    ours, theirs = (safetensors.numpy.load_file(x / WEIGHTS.name) for x in folders)
    np.testing.assert_equal(ours, theirs)
    ours, theirs = (json.loads((x / CONFIG.name).read_text()) for x in folders)
    assert ours.pop("base_model_name_or_path") == str(Path(theirs["base_model_name_or_path"]).absolute())
    assert sorted(ours.pop("target_modules")) == sorted(
        {x.rpartition(".")[2] for x in theirs["target_modules"]}
    )
    assert ours.items() <= theirs.items()


def test_a_merged_export_has_the_bases_dtype_and_never_replaces_the_base():
    succeed("export", "all-adapter", "merged")
    assert {x.dtype.name for x in read_tensors(Path("merged")).values()} == {"bfloat16"}
    assert "would destroy the source" in command("export", "all-adapter", "llama", "--force").err
    assert "has no LoRA adapter" in command("export", "llama", "new", "--adapter").err


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_an_update_far_below_the_weights_last_bit_survives_the_merge(dtype):
    rng = np.random.default_rng(0)
    base = rng.normal(0, 0.2, (600, 512)).astype(dtype)
    size = 0.01 * float(ml_dtypes.finfo(dtype).eps)
    update = LowRank(
        range(88, 600), *(rng.normal(0, x, y).astype("f") for x, y in ((0.5, (4, 512)), (size, (512, 4))))
    )
    weight = Weight(Weight.of("w", base).pieces, (update,))
    change, wanted = weight.read(dtype).astype("f") - base.astype("f"), update.b @ update.a
    assert (change[88:] * wanted).sum() / (wanted**2).sum() == pytest.approx(1, abs=0.03)
    assert not change[:88].any()
    assert (abs(change[88:] - wanted) <= np.spacing(abs(weight.read(dtype)[88:])).astype("f")).all()
    assert weight.read(dtype).tobytes() == weight.read(dtype).tobytes()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "'use_dora' is True, and only plain LoRA"),
        ({"peft_type": "IA3"}, "'peft_type' is 'IA3'"),
        ({"modules_to_save": ["lm_head"]}, "'modules_to_save'"),
        ({"bias": "all"}, "'bias' is 'all'"),
        ({"init_lora_weights": "pissa"}, "'init_lora_weights' is 'pissa'"),
        ({"a_key_of_tomorrow": {"a": 1}}, "'a_key_of_tomorrow'"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern cannot be read"),
        ({"lora_alpha": "8"}, "lora_alpha is '8'"),
        ({"base_model_name_or_path": None}, "names no base model.* --base"),
        ({"base_model_name_or_path": "./gone"}, "base cannot be opened(.|\n)* --base"),
        ({"base_model_name_or_path": "all-adapter"}, "is itself an adapter"),
        ({"base_model_name_or_path": "gpt2"}, "no LoRA factor of the blocks' matrices"),
        ({"revision": "v2"}, "the revision 'v2'"),
    ],
)
def test_a_config_that_is_not_understood_is_refused_by_name(changes, message):
    edit_json(CONFIG, **changes)
    with pytest.raises(jaxattn.CheckpointError, match=message):
        jaxattn.load("all-adapter")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (QUERY, None, "has the factors none and float32"),
        (QUERY, np.zeros((4, 15), "f"), r"float32\[4, 15\] .* matrix is \[16, 16\]"),
        (QUERY, np.full((4, 16), np.nan, "f"), "holds NaN"),
        ("base_model.model.lm_head.lora_A.weight", np.zeros((4, 16), "f"), "'lm_head.lora_A.weight'"),
    ],
)
def test_every_tensor_of_an_adapter_is_accounted_for(name, tensor, message):
    tensors = safetensors.numpy.load_file(WEIGHTS) | {name: tensor}
    safetensors.numpy.save_file({key: x for key, x in tensors.items() if x is not None}, WEIGHTS)
    with pytest.raises(jaxattn.CheckpointError, match=re.compile(message)):
        jaxattn.load("all-adapter")


def test_an_adapter_beside_whole_weights_is_applied_only_by_name():
    shutil.copytree("all-adapter", "llama", dirs_exist_ok=True)
    assert "is not applied" in open_source("llama").warnings[0]
    assert_pefts_logits("all", "llama/adapter_config.json")
    with pytest.raises(jaxattn.CheckpointError, match="is a whole model"):
        jaxattn.load("llama", adapter="gpt2")


def test_the_fingerprint_follows_the_values_and_not_their_format():
    succeed("convert", "llama", "wide", "--dtype", "float32")
    own, tensors = fingerprint(open_source("llama")), read_tensors(Path("llama"))
    assert fingerprint(open_source("wide")) == own
    tensors = {name: x.astype("f") for name, x in tensors.items()}
    tensors["lm_head.weight"][200, 3] *= 1 + 2**-20
    write_tensors(Path("llama"), tensors)
    assert fingerprint(open_source("llama")) != own


def test_flaxs_own_lora_can_stand_in_for_a_linear():
    model, tokens = jaxattn.load("llama", dtype="float32"), np.array(TOKENS)
    before = logits_of(model, tokens)
    for owner, name in (
        (model.blocks[0].attention, "qkv"),
        (model.blocks[0].attention, "output"),
        (model.blocks[1].mlp, "down"),
    ):
        outputs, inputs = (base := getattr(owner, name)).weight.shape
        setattr(owner, name, nnx.LoRA(inputs, 2, outputs, base_module=base, rngs=nnx.Rngs(0)))
    np.testing.assert_allclose(logits_of(model, tokens), before, atol=1e-5)
    grads = nnx.jit(nnx.grad(lambda x: x(tokens).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam)))(model)
    assert sum(bool(x.any()) for x in jax.tree.leaves(grads)) == 3
    assert jaxattn.generate(model, TOKENS, max_new_tokens=2).tokens[0][0] == before[0, -1].argmax()
