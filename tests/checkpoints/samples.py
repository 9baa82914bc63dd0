"""The sample checkpoints in cases/, and ways to make edited copies of them."""

import json
import shutil
from pathlib import Path

import jax
import ml_dtypes  # noqa: F401  (gives NumPy, and so safetensors, the name bfloat16)
import numpy as np
import pytest
import safetensors.numpy

from jaxattn import CheckpointError, GPTConfig
from jaxattn.checkpoints.opening import open_source
from jaxattn.model.weights import abstract_model, named_weights, with_weights
from jaxattn.utils.hub import HubUnreachableError

CASES = Path(__file__).parent / "cases"
LOADABLE = sorted(path.parent.name for path in CASES.glob("*/expected.npz"))
REFUSED = sorted(path.parent.name for path in CASES.glob("*/expected.txt"))
HUB_MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
TOLERANCE = 2e-4
EXPERT_CASES = (
    *("mixtral_window", "qwen2_moe_shared_expert", "qwen3_moe_yarn", "gpt_oss_sinks"),
    *("deepseek_v3_latent", "deepseek_v3_whole_queries", "gemma4_multimodal"),
)
FAMILY_CASES = (
    *("gemma_tied", "gemma2_soft_caps", "gemma3_two_ropes", "gemma3_multimodal", "phi3_partial_rope"),
    *("olmo2_post_norms", "smollm3_no_rope", "ministral_mixed_windows", "qwen3_yarn"),
    *("gemma4_shared_layers", "gemma4_unified", *EXPERT_CASES),
)
# One for each family, format and kind of config.
_REPRESENTATIVE = (
    *("gpt2_scaling_keys", "gpt2_legacy_format", "nanogpt_compiled", "llmc_bf16", "dcp_torchtitan"),
    *("llama3_rope_tied", "mistral_sliding_window", "qwen2_window_in_later_layers", "qwen3_qk_norm"),
    *(
        case
        for case in FAMILY_CASES
        if case not in ("mixtral_window", "deepseek_v3_whole_queries", "gemma4_unified")
    ),
)
DROP = object()


def further(*values):
    """A case of a matrix that only the exhaustive run takes."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def loadable_cases():
    return [case if case in _REPRESENTATIVE else further(case) for case in LOADABLE]


def random_model(**fields):
    """Its weights come from NumPy, which spares compiling the initialisers."""
    shell, rng = abstract_model(GPTConfig(**fields)), np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.4, w.shape).astype(w.dtype) for name, w in named_weights(shell).items()}
    return with_weights(shell, weights)


def source_of(case):
    """`case` is a name in cases/, or the folder of a copy."""
    return next((CASES / case).glob("model*"))


def expected(case):
    return dict(np.load(CASES / case / "expected.npz"))


def logits_of(model, tokens, **options):
    return np.asarray(_forward(model, np.asarray(tokens), **options))


@jax.jit
def _forward(model, tokens, **options):
    return model(tokens, **options)


def copy_of(case, tmp_path, **changes):
    """Copy a case, change or DROP keys of its config, and return the copy's source."""
    folder = shutil.copytree(CASES / case, tmp_path / "copy")
    if changes:
        edit_json([*folder.rglob("config.json"), *folder.rglob("params.json")][0], **changes)
    return source_of(folder)


def edit_json(path, **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not DROP}))


def read_tensors(source):
    return safetensors.numpy.load_file(source / "model.safetensors")


def write_tensors(source, tensors):
    kept = {name: np.ascontiguousarray(t) for name, t in tensors.items() if t is not DROP}
    safetensors.numpy.save_file(kept, source / "model.safetensors")


def weights_of(source, config=None, dtype=np.float32):
    return {name: weight.read(dtype) for name, weight in open_source(source, config).weights.items()}


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        a, b = np.asarray(first[name]), np.asarray(second[name])
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), name


def hub_answers(name):
    """Fetch a hub model, or skip the test, and return what transformers gives for it."""
    try:
        open_source(name)
    except CheckpointError as error:
        if not isinstance(error.__cause__, HubUnreachableError):
            raise
        pytest.skip(f"offline: {error}")
    return dict(np.load(CASES / f"{name.partition('/')[2]}.npz"))
